"""Running the installed command, and comparing its results with those of a Python model."""

import json
import os
import shutil
import subprocess
import warnings
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoTokenizer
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


def binary():
    path = shutil.which("candle-tune")
    assert path, "install it first: cargo install --locked --path . --features mpi"
    return path


def tune(*args, threads=None):
    (line,) = tune_lines(*args, threads=threads)
    return line


def tune_lines(*args, threads=None):
    command = [binary(), *map(str, args), "--json"]
    env = os.environ | ({"RAYON_NUM_THREADS": str(threads)} if threads else {})
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def as_trl_reads(rows, model, name, folder):
    config = SFTConfig(str(folder), use_cpu=True, bf16=False, report_to=[])
    tokenizer = AutoTokenizer.from_pretrained(name)
    dataset = Dataset.from_list(rows)
    return SFTTrainer(
        model, config, train_dataset=dataset, processing_class=tokenizer
    ).train_dataset


@torch.no_grad()
def evaluate(model, examples):
    total = right = count = 0
    for example in examples:
        labels = torch.tensor(example["labels"][1:])
        logits = model.eval()(torch.tensor([example["input_ids"]])).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits.double(), labels, reduction="sum").item()
        right += (logits.argmax(-1) == labels).sum().item()
        count += (labels != -100).sum().item()
    return {"loss": total / count, "accuracy": right / count, "tokens": count}


def assert_same_evaluation(ours, model, examples):
    theirs = evaluate(model, examples)
    assert (ours["tokens"], ours["examples"]) == (theirs["tokens"], len(examples))
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=2e-5)
    assert ours["accuracy"] == pytest.approx(theirs["accuracy"])


def load_strictly(load, folder):
    """PEFT only warns of unknown settings and missing tensors, and ignores surplus ones."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = load()
    complaints = [str(warning.message) for warning in caught]
    assert not [text for text in complaints if "missing" in text or "Unexpected" in text]
    theirs = get_peft_model_state_dict(model, save_embedding_layers=False)
    ours = load_file(folder / "adapter_model.safetensors")
    assert {key for key in ours if "lora_" in key} == {key for key in theirs if "lora_" in key}
    landed = model.state_dict() | theirs
    assert all(torch.equal(ours[key].float(), landed[key]) for key in ours)
    return model
