"""Whole runs of DPO and KTO beside TRL's, and the manual's pipeline."""

import re
import subprocess

import pytest
import torch
import trl
from datasets import Dataset
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from support import FIXTURES, ROOT, SMOL, tune, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, ADAPTER = FIXTURES / "llama/model", FIXTURES / "llama/adapter"
TEXTS = [("the sky is", " blue", " wet"), ("count: 1 2 ", "3 4 5", "2"), ("a", " b c", " b d e")]


def prepared(kind, model, name, rows, folder, **settings):
    config = getattr(trl, f"{kind}Config")(
        str(folder), use_cpu=True, bf16=False, report_to=[], save_strategy="no", **settings
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    trainer = getattr(trl, f"{kind}Trainer")
    return trainer(
        model, args=config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    )


@pytest.mark.parametrize("form", ["explicit", "implicit", "marked"])
def test_a_run_from_a_trained_adapter_ends_where_trls_does(form, tmp_path):
    rows = {
        "explicit": [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in TEXTS],
        "implicit": [{"chosen": p + c, "rejected": p + r} for p, c, r in TEXTS],
        # With two rows, each has the other's reply for KTO's baseline in any order.
        "marked": [{"prompt": p, "completion": c, "label": p == "a"} for p, c, _ in TEXTS[::2]],
    }[form]
    kind = "KTO" if form == "marked" else "DPO"
    flags = ["--task", kind.lower(), "--data", write_jsonl(tmp_path / "rows.jsonl", rows)]
    flags += "--steps 6 --lr 0.003 --warmup 0 --batch-size 4 --samples 0".split()
    ours = tune("train", "--model", MODEL, "--adapter", ADAPTER, *flags, "--out", tmp_path / "out")

    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, ADAPTER, is_trainable=True)
    settings = {"max_steps": 6, "learning_rate": 0.003, "per_device_train_batch_size": len(rows)}
    theirs = prepared(kind, model, MODEL, rows, tmp_path, **settings).train()
    assert ours["train_loss"] == pytest.approx(theirs.training_loss, abs=1e-5)
    found, start = (
        load_file(it / "adapter_model.safetensors") for it in [tmp_path / "out", ADAPTER]
    )
    for name, wanted in get_peft_model_state_dict(model).items():
        assert (found[name] - wanted).norm() < 2e-3 * (wanted - start[name]).norm(), name


def test_chats_have_trls_prompts_and_replies(tmp_path):
    name = f"{SMOL}-Instruct"
    earlier = [("user", "Hi"), ("assistant", "Hello"), ("user", "Tea?")]
    row = {
        side: [{"role": role, "content": text} for role, text in [*earlier, ("assistant", reply)]]
        for side, reply in [("chosen", "Yes, please."), ("rejected", "Yes, no.")]
    }
    data = write_jsonl(tmp_path / "rows.jsonl", [row])
    (ours,) = tune("preview", "--model", name, "--task", "dpo", "--data", data)["shown"]
    model = AutoModelForCausalLM.from_pretrained(name)
    (theirs,) = prepared("DPO", model, name, [row], tmp_path).train_dataset
    for side in row:
        assert ours[side]["input_ids"] == theirs["prompt_ids"] + theirs[f"{side}_ids"]
        learned = [label for label in ours[side]["labels"] if label != -100]
        assert learned == theirs[f"{side}_ids"]


def test_the_manuals_pipeline_runs(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs/preferences.md").read_text(), re.S)[1]
    # Scoring its answers would take as long as the rest.
    script = script.replace("--out sft", "--score-rows 0 --out sft")
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after, accuracy = re.findall(
        r"loss went from (\S+) to (\S+), and the accuracy is (\S+)%", done.stdout
    )[0]
    assert float(before) == 0.6931 > float(after) and float(accuracy) > 70
    assert (tmp_path / "dpo.gguf").read_bytes()[:4] == b"GGUF"
