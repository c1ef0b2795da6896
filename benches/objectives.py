#!/usr/bin/env python3
"""Time DPO and GRPO beside TRL, and try each objective's default learning rate against others.

The pairs are made from E2E NLG's CSV files: a row's own description is chosen, and that of another
row about the same restaurant is rejected. Run nothing else on the machine while timing.
"""

import argparse
import csv
import json
import random
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from support import (
    CHAT_MODEL,
    HERE,
    Command,
    Figures,
    candle_tune,
    figures,
    python,
    turn,
    write_jsonl,
)

NUMBERS = HERE.parent / "examples/data/numbers.jsonl"
REWARD = ("--reward", "final-number", "--max-tokens", "16")


def pairs(source: Path) -> list[dict[str, Any]]:
    with source.open(newline="", encoding="utf-8") as file:
        rows = [(row["mr"], row["ref"]) for row in csv.DictReader(file)]
    chance, made = random.Random(0), []
    for facts, text in rows:
        others = [row for row in rows if row[0] != facts]
        alike = [row for row in others if row[0].split("]")[0] == facts.split("]")[0]]
        pair = {"prompt": turn("user", f"Describe this restaurant: {facts}")}
        pair["chosen"] = turn("assistant", text)
        made.append(pair | {"rejected": turn("assistant", chance.choice(alike or others)[1])})
    chance.shuffle(made)
    return made


def train(folder: Path, *flags: str | Path) -> Figures:
    more = ("--out", folder / "out", "--overwrite", "--samples", "0")
    return figures(candle_tune("train", *flags, *more))


def compare(folder: Path, flags: Command, ours: Command, keys: list[str]) -> None:
    flags = ("--model", CHAT_MODEL, *flags)
    sides = train(folder, *flags, *ours), figures(python("trl_objectives.py", *flags))
    for key in ["train_seconds", "peak_rss_mib", *keys]:
        one, other = (side[key] for side in sides)
        print(f"| {flags[3]}: {key} | {one:.4g} | {other:.4g} | {one / other:.3f} |", flush=True)


def try_rates(folder: Path, flags: Command, keys: list[str], factors: list[float]) -> None:
    """The first run chooses its rate, and the others take multiples of that."""
    rate = None
    for factor in [1, *factors]:
        run = train(folder, *flags, *(("--lr", f"{rate * factor:.2g}") if rate else ()))
        used = tomllib.loads((folder / "out/resolved-settings.toml").read_text())["lr"]
        rate = rate or used
        shown = " | ".join(f"{key} {run[key]:.4g}" for key in ["steps", "train_seconds", *keys])
        print(f"| {flags[1]} | lr {used:g} | {shown} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "work", nargs="+", choices=["dpo", "grpo", "dpo-rates", "kto-rates", "grpo-rates"]
    )
    parser.add_argument("--data", type=Path, help="E2E's rows to train on")
    parser.add_argument("--eval-data", type=Path, help="and to evaluate on")
    parser.add_argument("--factors", type=float, nargs="*", default=[1 / 3, 3])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for work in args.work:
            task = ("--task", work.removesuffix("-rates"))
            if work == "grpo":
                rows = map(json.loads, NUMBERS.read_text().splitlines())
                chats = [row | {"prompt": turn("user", row["prompt"])} for row in rows]
                flags = (*task, "--data", write_jsonl(folder / "chats.jsonl", chats), *REWARD[2:])
                flags += tuple("--lr 2e-4 --batch-size 4 --steps 6".split())
                compare(folder, flags, (*REWARD[:2], "--warmup", "0", "--eval-split", "8"), [])
                continue
            if work == "grpo-rates":
                flags = (*task, "--model", CHAT_MODEL, "--data", NUMBERS, *REWARD)
                try_rates(folder, flags, ["reward_before", "reward_after"], args.factors)
                continue
            # KTO makes two examples of a pair.
            count = 100 if work == "kto-rates" else 200
            held_out = count if work == "dpo" else count // 3
            data = ("--data", write_jsonl(folder / "train.jsonl", pairs(args.data)[:count]))
            data += (
                "--eval-data",
                write_jsonl(folder / "eval.jsonl", pairs(args.eval_data)[:held_out]),
            )
            if work == "dpo":
                flags = (*task, *data, *"--lr 2e-4 --batch-size 8 --steps 16".split())
                ours = ("--warmup", "0", "--eval-every", "16")
                compare(folder, flags, ours, ["eval_loss_after", "eval_accuracy"])
            else:
                keys = ["eval_loss_after", "eval_accuracy"][: 1 + (work == "dpo-rates")]
                try_rates(folder, (*task, "--model", CHAT_MODEL, *data), keys, args.factors)


if __name__ == "__main__":
    main()
