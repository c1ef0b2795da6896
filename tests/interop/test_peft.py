"""The release binary against real PEFT and TRL, on real models from the hub."""

import json
import os
import subprocess
import warnings
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import (
    AutoPeftModelForCausalLM,
    LoraConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
)
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
ORDERS = (ROOT / "examples" / "data" / "orders.jsonl").read_text().splitlines()
ROWS = [json.loads(line) for line in ORDERS[:8]] + [
    {"prompt": "A token spans this seam: ", "completion": "yes it does"},
    {"prompt": "Ünïcödé, 日本語 and 🙂\n\n", "completion": "stay as they are"},
    {"prompt": "The end is spelt out", "completion": " here<|endoftext|>"},
]


def tune(*args, threads=None):
    command = ["cargo", "run", "--quiet", "--release", "--", *map(str, args), "--json"]
    env = os.environ | ({"RAYON_NUM_THREADS": str(threads)} if threads else {})
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "data.jsonl", ROWS)


def as_trl_reads(rows, model, name, folder):
    config = SFTConfig(str(folder), use_cpu=True, bf16=False, report_to=[])
    tokenizer = AutoTokenizer.from_pretrained(name)
    dataset = Dataset.from_list(rows)
    return SFTTrainer(
        model, config, train_dataset=dataset, processing_class=tokenizer
    ).train_dataset


@torch.no_grad()
def assert_same_evaluation(ours, model, examples):
    total = right = count = 0
    for example in examples:
        labels = torch.tensor(example["labels"][1:])
        logits = model.eval()(torch.tensor([example["input_ids"]])).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits.double(), labels, reduction="sum").item()
        right += (logits.argmax(-1) == labels).sum().item()
        count += (labels != -100).sum().item()
    assert (ours["tokens"], ours["examples"]) == (count, len(examples))
    assert ours["loss"] == pytest.approx(total / count, abs=2e-5)
    assert ours["accuracy"] == pytest.approx(right / count)


def load_strictly(load, folder):
    """PEFT only warns of unknown settings and missing tensors, and ignores surplus ones."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = load()
    complaints = [str(warning.message) for warning in caught]
    assert not [text for text in complaints if "missing" in text or "Unexpected" in text]
    theirs = get_peft_model_state_dict(model, save_embedding_layers=False)
    ours = load_file(folder / "adapter_model.safetensors")
    assert ours.keys() == {key for key in theirs if "base_layer" not in key}
    assert all(torch.equal(ours[key], theirs[key]) for key in ours)
    return model


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (GPT2, "--targets all-linear --dropout 0.1"),
        (GPT2, "--targets wte,mlp.c_proj,lm_head --rslora --rank-pattern lm_head=3"),
        (SMOL, "--targets all-linear --gradient-checkpointing"),
        (SMOL, r"--layers 3,20-29 --alpha 12.5 --alpha-pattern 2\d.self_attn.v_proj=40"),
    ],
)
def test_peft_loads_our_adapter_and_gets_our_numbers(name, flags, data, tmp_path):
    out = tmp_path / "adapter"
    run = f"--model {name} --steps 4 --batch-size 4 --lr 1e-3 {flags}".split()
    trained = tune("train", *run, "--data", data, "--eval-data", data, "--out", out)
    assert trained["eval_loss_after"] < trained["eval_loss_before"] - 0.05

    load = AutoPeftModelForCausalLM.from_pretrained
    model = load_strictly(lambda: load(out, dtype=torch.float32), out)
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(ROWS[0]["prompt"], return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=24, do_sample=False)
    text = tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    ours = tune("generate", "--adapter", out, "--prompt", ROWS[0]["prompt"], "--max-tokens", 24)
    assert ours["text"] == text

    examples = as_trl_reads(ROWS, model.get_base_model(), name, tmp_path)
    assert_same_evaluation(tune("eval", "--adapter", out, "--data", data), model, examples)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_we_load_an_adapter_from_peft_and_get_its_numbers(name, tmp_path):
    rows = [{"text": row["prompt"] + row["completion"]} for row in ROWS]
    rows.append({"text": " ".join(ORDERS[:12])})  # several hundred positions
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    examples = as_trl_reads(rows, AutoModelForCausalLM.from_pretrained(name), name, tmp_path)
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(base, config)
    model.save_pretrained(tmp_path / "adapter")
    data = write_jsonl(tmp_path / "data.jsonl", rows)
    ours = tune("eval", "--adapter", tmp_path / "adapter", "--data", data)
    assert_same_evaluation(ours, model, examples)


@pytest.mark.parametrize("case", sorted(path.parent.name for path in FIXTURES.glob("*/adapter")))
def test_an_adapter_from_peft_trains_further_here_and_goes_back(case, tmp_path):
    folder, out = FIXTURES / case, tmp_path / "adapter"
    examples = json.loads((folder / "expected.json").read_text())["examples"]
    data = write_jsonl(tmp_path / "data.jsonl", examples)
    start = ["--model", folder / "model", "--adapter", folder / "adapter"]
    tune("train", *start, "--data", data, "--lr", 0.01, "--out", out)
    base = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)
    model = load_strictly(lambda: PeftModel.from_pretrained(base, out), out)
    assert_same_evaluation(tune("eval", "--adapter", out, "--data", data), model, examples)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_the_adapter_is_the_same_at_any_thread_count(name, data, tmp_path):
    run = f"--model {name} --targets all-linear --dropout 0.1 --steps 2 --batch-size 5".split()
    files = set()
    for threads, flags in [(1, []), (2, ["--gradient-checkpointing"]), (7, [])]:
        out = tmp_path / str(threads)
        tune("train", *run, *flags, "--data", data, "--out", out, threads=threads)
        files.add((out / "adapter_model.safetensors").read_bytes())
    assert len(files) == 1
