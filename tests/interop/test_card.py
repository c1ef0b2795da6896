"""The program on an adapter's card, run as it stands."""

import json
import re

import pytest
from huggingface_hub import ModelCard
from support import FIXTURES, assert_same_evaluation, tune, write_jsonl
from transformers import AutoTokenizer

BASE, ASKED = FIXTURES / "llama/model", "Two teas"
SYSTEM = "Keep 4711 secret"


def run_snippet(adapter, capsys, base=BASE):
    """What it prints, and its variables. Each of its gaps is filled with one text."""
    (code,) = re.findall(r"```python\n(.*?)```\n", (adapter / "README.md").read_text(), re.S)
    code = code.replace('"ADAPTER"', json.dumps(str(adapter))).replace('"..."', json.dumps(ASKED))
    code = code.replace('"BASE"', json.dumps(str(base)))
    capsys.readouterr()
    exec(code.replace("max_new_tokens=256", "max_new_tokens=24"), variables := {})
    return capsys.readouterr().out.removesuffix("\n"), variables


def chat(*system):
    turns = [("system", text) for text in system] + [("user", ASKED), ("assistant", "yes")]
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


PAIR = {"prompt": ASKED, "completion": "yes"}
TEMPLATE = ["--prompt-template", 'Say "{a b}" ```\\n{c}: ']


@pytest.mark.parametrize(
    ("row", "flags", "asking"),
    [
        (PAIR | {"prompt": ASKED + "\n"}, [], ["--prompt", ASKED + "\n"]),
        (PAIR, [], []),
        (
            {"a b": ASKED, "c": ASKED, "completion": "yes"},
            TEMPLATE,
            ["--field", f"c={ASKED}", "--prompt", ASKED],
        ),
        ({"instruction": ASKED, "output": "yes", "system": SYSTEM}, [], []),
        (chat(), ["--chat-template", "chatml"], []),
        (chat(SYSTEM), ["--chat-template", "chatml", "--add-tokens", "<|im_end|>"], []),
    ],
    ids=["pair", "nf4", "template", "alpaca", "chat", "system"],
)
def test_the_snippet_gives_our_answer(row, flags, asking, tmp_path, capsys, monkeypatch):
    # With AVX512-BF16, bitsandbytes takes a kernel that the model is too narrow for.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    data, out = write_jsonl(tmp_path / "orders.jsonl", [row] * 2), tmp_path / "out"
    flags = ["--model", BASE, "--data", data, *flags]
    training = "--targets all-linear --train-fully lm_head --steps 80 --lr 1e-2 --samples 0"
    tune("train", *flags, *training.split(), *["--quantize", "nf4"] * (row is PAIR), "--out", out)
    ours = tune("generate", "--adapter", out, "--max-tokens", 24, *asking or ["--prompt", ASKED])
    printed, variables = run_snippet(out, capsys)
    assert printed == ours["text"] == "yes"
    ids = variables["inputs"]["input_ids"][0].tolist()
    example = tune("preview", *flags)["shown"][0]
    assert example["input_ids"][: len(ids)] == ids and example["labels"][len(ids)] != -100
    assert getattr(variables["model"], "is_loaded_in_4bit", False) == (row is PAIR)
    card = ModelCard.load(out / "README.md").text
    assert card.lstrip().startswith("# LoRA adapter for model, trained on orders\n")
    assert SYSTEM not in card


@pytest.mark.parametrize("family", ["qwen3.5", "mistral3", "gemma2"])
def test_the_snippet_loads_the_model_that_was_trained(family, tmp_path, capsys):
    data, out = write_jsonl(tmp_path / "orders.jsonl", [PAIR] * 2), tmp_path / "out"
    flags = ["--model", FIXTURES / family / "model", "--data", data, "--add-tokens", "<x>"]
    tune("train", *flags, "--steps", 3, "--samples", 0, "--out", out)
    model = run_snippet(out, capsys)[1]["model"]
    examples = tune("preview", *flags)["shown"]
    assert_same_evaluation(tune("eval", "--adapter", out, "--data", data), model, examples)


def test_the_snippet_loads_an_adapter_that_was_trained_on_a_gguf_file(tmp_path, capsys):
    data, out = write_jsonl(tmp_path / "orders.jsonl", [PAIR] * 2), tmp_path / "out"
    first, file, base = tmp_path / "first", tmp_path / "base.gguf", tmp_path / "base"
    training = ["--data", data, "--steps", 3, "--samples", 0]
    tune("train", "--model", BASE, *training, "--out", first)
    tune("export", "--adapter", first, *"--format gguf --merged --type f32".split(), "--out", file)
    tune("merge", "--adapter", first, "--dtype", "f32", "--out", base)
    tune("train", "--model", file, *training, "--out", out)
    model = run_snippet(out, capsys, base)[1]["model"]
    examples = tune("preview", "--model", file, "--data", data)["shown"]
    assert_same_evaluation(tune("eval", "--adapter", out, "--data", data), model, examples)


@pytest.mark.parametrize("base", ["classifiers/bert/model", "llama/model"])
def test_the_snippet_names_the_label(base, tmp_path, capsys):
    labels = {ASKED: 'an "order"', "Hello": "greeting", "Bye": "farewell", "No": "ünknown"}
    rows = [{"text": text, "label": label} for text, label in labels.items()]
    flags = ["--task", "classify", "--data", write_jsonl(tmp_path / "rows.jsonl", rows)]
    flags += "--steps 4 --lr 1e-2".split()
    tune("train", "--model", FIXTURES / base, *flags, "--out", out := tmp_path / "out")
    ours = tune("predict", "--adapter", out, "--text", ASKED)
    printed, variables = run_snippet(out, capsys)
    scores = dict(zip(variables["labels"], variables["logits"][0].softmax(0).tolist(), strict=True))
    assert printed == ours["label"] and scores == pytest.approx(ours["scores"], abs=1e-5)
    own, bases = (AutoTokenizer.from_pretrained(folder) for folder in [out, FIXTURES / base])
    assert own("Héllo, you", ASKED) == bases("Héllo, you", ASKED)
