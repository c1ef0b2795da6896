"""The command against real PEFT and TRL, on real models from the hub."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from support import (
    FIXTURES,
    GPT2,
    ORDERS,
    ROWS,
    SMOL,
    as_trl_reads,
    assert_same_evaluation,
    load_strictly,
    tune,
    write_jsonl,
)
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "data.jsonl", ROWS)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (GPT2, "--targets all-linear --dropout 0.1"),
        (GPT2, "--targets wte,mlp.c_proj,lm_head --rslora --rank-pattern lm_head=3"),
        (SMOL, "--targets all-linear --gradient-checkpointing"),
        (
            SMOL,
            "--targets default --layers 3,20-29 --alpha 12.5"
            r" --alpha-pattern 2\d.self_attn.v_proj=40",
        ),
    ],
)
def test_peft_loads_our_adapter_and_gets_our_numbers(name, flags, data, tmp_path):
    out = tmp_path / "adapter"
    run = f"--model {name} --rank 8 --steps 4 --batch-size 4 --lr 1e-3 {flags}".split()
    run += ["--score-rows", 0]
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


CASES = [it.parent for it in FIXTURES.glob("*/expected.json") if (it.parent / "model").exists()]


@pytest.mark.parametrize("case", sorted(folder.name for folder in CASES))
def test_an_adapter_from_peft_trains_further_here_and_goes_back(case, tmp_path):
    folder, out = FIXTURES / case, tmp_path / "adapter"
    examples = json.loads((folder / "expected.json").read_text())["examples"]
    data = write_jsonl(tmp_path / "data.jsonl", examples)
    start = ["--model", folder / "model", "--adapter", folder / "adapter"]
    # Under dynamic RoPE, some examples are longer than the context in the config.
    data = ["--data", data, "--max-length", 1024]
    tune("train", *start, *data, "--lr", 0.01, "--epochs", 1, "--out", out)
    is_multimodal = "text_config" in json.loads((folder / "model/config.json").read_text())
    auto = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    base = auto.from_pretrained(
        folder / "model", dtype=torch.float32, experts_implementation="eager"
    )
    model = load_strictly(lambda: PeftModel.from_pretrained(base, out), out)
    assert_same_evaluation(tune("eval", "--adapter", out, *data), model, examples)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_the_adapter_is_the_same_at_any_thread_count(name, data, tmp_path):
    run = f"--model {name} --targets all-linear --dropout 0.1 --steps 2 --batch-size 5".split()
    files = set()
    for threads, flags in [(1, []), (2, ["--gradient-checkpointing"]), (7, [])]:
        out = tmp_path / str(threads)
        tune("train", *run, *flags, "--data", data, "--out", out, threads=threads)
        files.add((out / "adapter_model.safetensors").read_bytes())
    assert len(files) == 1
