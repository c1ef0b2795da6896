"""Classifiers that candle-tune trained, in real PEFT."""

import csv
import io
import json
import shutil

import pytest
import sentencepiece
import torch
from peft import AutoPeftModelForSequenceClassification
from support import FIXTURES, ORDERS, ROOT, load_strictly, tune, tune_lines, write_jsonl
from transformers import AutoTokenizer

with (ROOT / "examples" / "data" / "remarks.csv").open() as file:
    REMARKS = list(csv.DictReader(file))[:10]
ODD = [
    "Ünïcödé, ＷＩＤＥ ﬁ 日本語 🙂",
    "  spaces \t and\nlines  ",
    "<cup> and [MASK]",
    "long " * 90,
]
SINGLES = REMARKS + [{"text": text, "label": "order"} for text in ODD]
PAIRS = [
    row | {"text_pair": other["text"]} for row, other in zip(SINGLES, SINGLES[::-1], strict=True)
]
TINY = FIXTURES / "classifiers"
MAX_LENGTH = 40


def assert_peft_agrees(model, rows, flags, folder):
    data, out = write_jsonl(folder / "data.jsonl", rows), folder / "out"
    reading = ["--data", data, "--max-length", MAX_LENGTH]
    training = ["--task", "classify", "--steps", 4, "--lr", 2e-3, *flags.split()]
    tune("train", "--model", model, *reading, *training, "--out", out)
    ours = tune_lines("predict", "--adapter", out, *reading)
    labels = tune("inspect", out)["labels"]
    scores = torch.tensor([[line["scores"][label] for label in labels] for line in ours])

    tokenizer = AutoTokenizer.from_pretrained(out if "--add-tokens" in flags else model)
    for seed in range(3):
        torch.manual_seed(seed)
        peft = load_strictly(
            lambda: AutoPeftModelForSequenceClassification.from_pretrained(
                out, num_labels=len(labels), dtype=torch.float32
            ),
            out,
        )
        options = {"truncation": True, "max_length": MAX_LENGTH, "return_tensors": "pt"}
        inputs = [tokenizer(row["text"], row.get("text_pair"), **options) for row in rows]
        with torch.no_grad():
            logits = torch.cat([peft.eval()(**row).logits for row in inputs])
        torch.testing.assert_close(scores.log(), logits.log_softmax(-1), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "rows", "flags"),
    [
        ("FacebookAI/roberta-base", PAIRS, "--add-tokens <cup>"),
        ("google-bert/bert-base-uncased", PAIRS, "--targets all-linear --bias all"),
        (TINY / "bert" / "model", SINGLES, "--train-vectors --train-fully pooler"),
        (TINY / "roberta" / "model", SINGLES, "--targets dense,word_embeddings --bias lora-only"),
        (TINY / "deberta-v3" / "model", SINGLES, "--targets all-linear"),
        (TINY / "deberta-v3" / "model", PAIRS, "--add-tokens <cup> --train-fully rel_embeddings"),
        (TINY / "deberta-v2" / "model", PAIRS, "--train-fully conv"),
        (FIXTURES / "gpt2" / "model", PAIRS, "--add-tokens <cup>"),
        ("HuggingFaceTB/SmolLM2-135M", SINGLES, ""),
    ],
)
def test_peft_loads_our_classifier_under_any_seed(model, rows, flags, tmp_path):
    assert_peft_agrees(model, rows, flags, tmp_path)


def test_a_sentencepiece_model_with_the_usual_character_map(tmp_path):
    model, spm = shutil.copytree(TINY / "deberta-v3" / "model", tmp_path / "model"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(json.loads(line)["prompt"] for line in ORDERS),
        model_writer=spm,
        vocab_size=100,
        minloglevel=2,
        **{"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3},
        **{"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"},
    )
    (model / "spm.model").write_bytes(spm.getvalue())
    assert_peft_agrees(model, PAIRS, "", tmp_path)
