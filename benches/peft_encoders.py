#!/usr/bin/env python3
"""Train an encoder by a recipe of PEFT's or sentence-transformers', and print one line of JSON.

The classifier and the tagger follow PEFT's examples for these tasks. The embedder and the reranker
follow sentence-transformers' examples for STS-B, with the adapters of its example for PEFT.
`centroids` trains nothing: it gives a text the label whose mean embedding is nearest.
"""

import argparse
import json
import resource
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    DataCollatorForTokenClassification,
    Trainer,
    TrainingArguments,
)

COMMON = {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
SENTENCE_LORA = {"r": 64, "lora_alpha": 128, "lora_dropout": 0.1}

# A trainer, and what scores its model afterwards.
Recipe = tuple[Trainer, Callable[[], float]]


def settings(batch_size: int, epochs: int, lr: float, warmup: float = 0) -> dict[str, Any]:
    own = {"per_device_train_batch_size": batch_size, "num_train_epochs": epochs}
    return COMMON | own | {"learning_rate": lr, "warmup_steps": warmup}


def classify(name: str, train: Dataset, test: Dataset, out: str) -> Recipe:
    labels, tokenizer = sorted(set(train["label"])), AutoTokenizer.from_pretrained(name)
    train, test = (
        part.map(lambda row: tokenizer(row["text"]) | {"label": labels.index(row["label"])})
        for part in [train, test]
    )
    base = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(labels))
    model = get_peft_model(
        base, LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16, lora_dropout=0.1)
    )
    config = TrainingArguments(out, **settings(32, 20, 3e-4, 0.06))
    trainer = Trainer(model, config, train_dataset=train, processing_class=tokenizer)

    def accuracy() -> float:
        found = trainer.predict(test)
        return float((found.predictions.argmax(-1) == found.label_ids).mean())

    return trainer, accuracy


def tag(name: str, train: Dataset, test: Dataset, out: str) -> Recipe:
    from seqeval.metrics import f1_score

    tags = sorted({tag for row in train["tags"] for tag in row})
    tokenizer = AutoTokenizer.from_pretrained(name)

    def align(row: dict[str, list[str]]) -> dict[str, list[int]]:
        inputs = tokenizer(row["tokens"], is_split_into_words=True)
        words = inputs.word_ids()
        labels = [
            -100 if word in [None, before] else tags.index(row["tags"][word])
            for before, word in zip([None, *words], words, strict=False)
        ]
        return {**inputs, "labels": labels}

    base = AutoModelForTokenClassification.from_pretrained(name, num_labels=len(tags))
    lora = LoraConfig(task_type="TOKEN_CLS", r=16, lora_alpha=16, lora_dropout=0.1, bias="all")
    config = TrainingArguments(out, weight_decay=0.01, **settings(16, 10, 1e-3))
    collator = DataCollatorForTokenClassification(tokenizer)
    trainer = Trainer(get_peft_model(base, lora), config, collator, train.map(align))

    def f1() -> float:
        found = trainer.predict(test.map(align))
        truths, guesses = (
            [[tags[at] for at in row[own >= 0]] for row, own in zip(rows, found[1], strict=True)]
            for rows in [found.label_ids, found.predictions.argmax(-1)]
        )
        return float(f1_score(truths, guesses))

    return trainer, f1


def spearman(scores: torch.Tensor, test: Dataset) -> float:
    from scipy.stats import spearmanr

    return float(spearmanr(scores, list(test["score"])).statistic)


def embed(name: str, train: Dataset, test: Dataset, out: str) -> Recipe:
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss

    model = st.SentenceTransformer(name, device="cpu")
    model.add_adapter(LoraConfig(task_type="FEATURE_EXTRACTION", **SENTENCE_LORA))
    config = st.SentenceTransformerTrainingArguments(out, **settings(16, 4, 5e-5, 0.1))
    trainer = st.SentenceTransformerTrainer(model, config, train, loss=CosineSimilarityLoss(model))

    def score() -> float:
        sides = (model.encode(list(test[column])) for column in ["sentence1", "sentence2"])
        return spearman(model.similarity_pairwise(*sides), test)

    return trainer, score


def rerank(name: str, train: Dataset, test: Dataset, out: str) -> Recipe:
    import sentence_transformers.cross_encoder as ce
    from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss

    model = ce.CrossEncoder(name, device="cpu")
    model.add_adapter(LoraConfig(task_type="SEQ_CLS", **SENTENCE_LORA))
    config = ce.CrossEncoderTrainingArguments(out, **settings(64, 4, 5e-5, 0.1))
    trainer = ce.CrossEncoderTrainer(model, config, train, loss=BinaryCrossEntropyLoss(model))
    pairs = list(zip(test["sentence1"], test["sentence2"], strict=True))
    return trainer, lambda: spearman(model.predict(pairs), test)


def centroids(name: str, train: Dataset, test: Dataset) -> float:
    from sentence_transformers import SentenceTransformer

    model, labels = SentenceTransformer(name, device="cpu"), sorted(set(train["label"]))
    (known, classes), (asked, truths) = (
        (
            model.encode(list(part["text"]), convert_to_tensor=True),
            torch.tensor([labels.index(label) for label in part["label"]]),
        )
        for part in [train, test]
    )
    means = torch.stack([known[classes == at].mean(0) for at in range(len(labels))])
    return (model.similarity(asked, means).argmax(-1) == truths).float().mean().item()


def main() -> None:
    recipes = {recipe.__name__: recipe for recipe in [classify, tag, embed, rerank]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=[*recipes, "centroids"])
    for flag in ["--model", "--data", "--eval-data"]:
        parser.add_argument(flag, required=True)
    args = parser.parse_args()
    torch.manual_seed(0)
    train, test = Dataset.from_json(args.data), Dataset.from_json(args.eval_data)
    if args.recipe == "centroids":
        print(json.dumps({"score": centroids(args.model, train, test)}))
        return
    with tempfile.TemporaryDirectory() as out:
        trainer, score = recipes[args.recipe](args.model, train, test, out)
        start = time.perf_counter()
        trainer.train()
        figures = {"train_seconds": time.perf_counter() - start}
        figures["peak_rss_mib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(json.dumps(figures | {"epochs": trainer.args.num_train_epochs, "score": score()}))


if __name__ == "__main__":
    main()
