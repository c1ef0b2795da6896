#!/usr/bin/env python3
"""Train classifiers, an embedder, a reranker and a tagger with the defaults, beside their peers.

The folder must have these public files, which the project does not ship:

- data_full.json of CLINC150 (github.com/clinc/oos-eval);
- stsb-en-train.csv, -dev.csv and -test.csv of STS-B (github.com/PhilipMay/stsb-multi-mt);
- wnut17train.conll, emerging.dev.conll and emerging.test.annotated of WNUT-17
  (github.com/leondz/emerging_entities_17).

Other flags go to `candle-tune train`. Run nothing else on the machine while timing.
"""

import argparse
import csv
import json
import random
import re
import tempfile
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from support import candle_tune, figures, python, write_jsonl

MINI = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

Rows = list[dict[str, Any]]


def intents(each: int, folder: Path, part: str) -> Rows:
    """Of the training part, so many rows of each of the 150 intents."""
    rows = json.loads((folder / "data_full.json").read_text())[part.replace("dev", "val")]
    random.Random(0).shuffle(rows)
    if part == "train":
        labels = sorted({label for _, label in rows})
        rows = [row for label in labels for row in [it for it in rows if it[1] == label][:each]]
    return [{"text": text, "label": label} for text, label in rows]


def similarities(stride: int, folder: Path, part: str) -> Rows:
    """Of the training part, one row in so many."""
    with (folder / f"stsb-en-{part}.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file))[:: stride if part == "train" else 1]
    return [{"sentence1": a, "sentence2": b, "score": float(score) / 5} for a, b, score in rows]


def entities(folder: Path, part: str) -> Rows:
    names = {"train": "wnut17train.conll", "dev": "emerging.dev.conll"}
    text = (folder / names.get(part, "emerging.test.annotated")).read_text(encoding="utf-8")
    blocks = (block.split("\n") for block in re.split(r"\n\s*\n", text.strip()))
    columns = (zip(*(line.split("\t") for line in lines), strict=True) for lines in blocks)
    return [{"tokens": tokens, "tags": tags} for tokens, tags in columns]


class Work(NamedTuple):
    read: Callable[[Path, str], Rows]
    model: str
    task: str
    recipe: str
    metric: str


WORK = {
    "intents-10": Work(partial(intents, 10), MINI, "classify", "classify", "accuracy"),
    "intents-40": Work(partial(intents, 40), MINI, "classify", "classify", "accuracy"),
    "embed": Work(partial(similarities, 1), MINI, "embed", "embed", "spearman"),
    "rerank": Work(partial(similarities, 4), RANKER, "classify", "rerank", "spearman"),
    "tag": Work(entities, MINI, "tag", "tag", "f1"),
}


def run(name: str, args: argparse.Namespace, flags: list[str], folder: Path) -> None:
    work = WORK[name]
    both = ["--model", args.model or work.model]
    for flag, part in [("--data", "train"), ("--eval-data", args.part)]:
        both += [flag, write_jsonl(folder / f"{part}.jsonl", work.read(args.folder, part))]
    own = ("--task", work.task, "--out", folder / name, "--samples", "0", *flags)
    ours = figures(candle_tune("train", *both, *own))
    epochs = tomllib.loads((folder / name / "resolved-settings.toml").read_text())["epochs"]
    before = ours.get(f"eval_{work.metric}_before", float("nan"))
    line = f"{name}: {work.metric} {before:.4f} to {ours[f'eval_{work.metric}']:.4f}"
    seconds, memory = ours["train_seconds"], ours["peak_rss_mib"]
    print(f"{line}, {epochs} epochs, {seconds:.1f} s, {memory:.0f} MiB", flush=True)
    if work.recipe == "classify" and args.peers != "none":
        score = figures(python("peft_encoders.py", "centroids", *both))["score"]
        print(f"  nearest centroid: {score:.4f}", flush=True)
    if args.peers == "all":
        peer = figures(python("peft_encoders.py", work.recipe, *both))
        speed = (epochs / seconds) / (peer["epochs"] / peer["train_seconds"])
        line = "{score:.4f}, {epochs} epochs, {train_seconds:.1f} s, {peak_rss_mib:.0f} MiB"
        ratios = f"speed of an epoch {speed:.2f}, memory {memory / peer['peak_rss_mib']:.2f}"
        print(f"  peer: {line.format(**peer)}; {ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("work", nargs="+", choices=WORK)
    parser.add_argument("--model", help="instead of MiniLM")
    parser.add_argument("--part", choices=["dev", "test"], default="test", help="to evaluate on")
    parser.add_argument("--peers", choices=["all", "centroids", "none"], default="all")
    args, flags = parser.parse_known_args()
    for name in args.work:
        with tempfile.TemporaryDirectory() as folder:
            run(name, args, flags, Path(folder))


if __name__ == "__main__":
    main()
