"""Token ids beside transformers: from published files, and from those that we save."""

import json
import shutil
import sys

import pytest
from support import FIXTURES, GPT2, ROOT, SMOL, tune, write_jsonl
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

sys.path.append(str(FIXTURES))
from generate_tokenizers import TEXTS, cases, lay_out

PUBLISHED = [
    GPT2,
    SMOL,
    f"{SMOL}-Instruct",
    "google-bert/bert-base-cased",
    "google-bert/bert-base-uncased",
    "dslim/bert-base-NER",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
SETTINGS = ["config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
OLDER = ["vocab.txt", "vocab.json", "merges.txt", "sentencepiece.bpe.model"]
ODD = ["Zażółć İstanbul ǅ ß ½ ①\u00a0x\u200by", "Привет, नमस्ते 한국어 \x07 a<cup>b <cup> c"]
LINES = [line for line in (ROOT / "README.md").read_text().splitlines() if line.strip()][:40]
ROWS = [{"text": text, "label": "a"} for text in TEXTS + ODD + LINES]
PAIRS = [row | {"text_pair": ODD[0], "label": "ab"[i % 2]} for i, row in enumerate(ROWS[:8])]
DECODERS = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "granite"]
BUILT_IN = [*DECODERS, "bert", "roberta", "xlm-roberta", "deberta-v2"]
TINY = {
    name: one
    for name, one in cases().items()
    if one["written"]["config.json"]["model_type"] in BUILT_IN and name != "mistral fixed regex"
}


def fetch(name, files, folder):
    folder.mkdir()
    for file in files:
        if path := cached_file(name, file, _raise_exceptions_for_missing_entries=False):
            shutil.copyfile(path, folder / file)
    return folder


def ours(flag, source, rows, folder):
    data = write_jsonl(folder / "shown.jsonl", rows)
    flags = ["--task", "classify", "--data", data, "--show", len(rows)]
    return [row["input_ids"] for row in tune("preview", flag, source, *flags)["shown"]]


def theirs(source, rows):
    tokenizer = AutoTokenizer.from_pretrained(source)
    return [tokenizer(row["text"], row.get("text_pair")).input_ids for row in rows]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_tokenizer(name, tmp_path):
    expected = theirs(name, ROWS)
    if name.startswith(SMOL):
        # transformers drops the rule that isolates digits, with which the model was trained.
        trained = Tokenizer.from_pretrained(name)
        rebuilt, expected = expected, [trained.encode(row["text"]).ids for row in ROWS]
        assert rebuilt != expected
    else:
        assert ours("--model", name, PAIRS, tmp_path) == theirs(name, PAIRS)
    assert ours("--model", name, ROWS, tmp_path) == expected


@pytest.mark.parametrize("name", PUBLISHED[:-1])
def test_the_older_files_alone(name, tmp_path):
    model = fetch(name, SETTINGS + OLDER, tmp_path / "model")
    for rows in [ROWS, PAIRS]:
        assert ours("--model", model, rows, tmp_path) == theirs(model, rows)


def add_weights(folder):
    """Turns a config into that of a tiny random model with the same vocabulary."""
    old = json.loads((folder / "config.json").read_text())
    kept = {key: old[key] for key in old if key.endswith(("_token_id", "vocab_size", "_class"))}
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 32}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = AutoConfig.for_model(old["model_type"], **sizes, **heads, **kept)
    is_decoder = old["model_type"] in DECODERS
    (AutoModelForCausalLM if is_decoder else AutoModel).from_config(config).save_pretrained(folder)
    return is_decoder


def assert_saved_copies_agree(model, folder):
    is_decoder, rows = add_weights(model), ROWS[:8]
    adapter, merged, quantized = folder / "adapter", folder / "merged", folder / "quantized"
    data = write_jsonl(folder / "data.jsonl", [{"text": "a<cup>", "label": name} for name in "ab"])
    flags = ["--model", model, "--task", "classify", "--add-tokens", "<cup>"]
    tune("train", *flags, "--data", data, "--steps", 1, "--out", adapter)
    tune("merge", "--adapter", adapter, "--out", merged)
    shown = tune("preview", *flags, "--data", write_jsonl(data, rows), "--show", 99)["shown"]
    learned = [row["input_ids"] for row in shown]
    assert ours("--adapter", adapter, rows, folder) == learned
    assert ours("--model", merged, rows, folder) == learned
    assert theirs(adapter, rows) == learned
    # Beside a Qwen2 config, transformers rebuilds any tokenizer by Qwen's rules.
    if folder.name != "qwen2 other words":
        assert theirs(merged, rows) == learned
    if is_decoder:
        tune("quantize", "--model", model, "--quantize", "int8", "--out", quantized)
        assert ours("--model", quantized, rows, folder) == ours("--model", model, rows, folder)
        assert theirs(quantized, rows) == theirs(model, rows)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_tokenizer_once_saved(name, tmp_path):
    model = fetch(name, [*SETTINGS, *OLDER, "tokenizer.json"], tmp_path / "model")
    assert_saved_copies_agree(model, tmp_path)


@pytest.mark.parametrize("name", TINY)
def test_each_setting_once_saved(name, tmp_path):
    model = tmp_path / name / "model"
    model.mkdir(parents=True)
    lay_out(TINY[name], model)
    assert_saved_copies_agree(model, model.parent)
