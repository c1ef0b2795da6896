#!/usr/bin/env python3
"""Run candle-tune and its Python peers in turn, and print the table of docs/performance.md.

Both sides get the same threads. Run nothing else on the machine meanwhile.
"""

import argparse
import csv
import json
import os
import statistics
import string
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

from support import (
    MODELS,
    ORDERS,
    OUR_JOB_FLAGS,
    Command,
    Figures,
    binary,
    candle_tune,
    figures,
    job_flags,
    python,
    read_pairs,
    split_orders,
)

RULES = string.ascii_uppercase[:23]


@dataclass
class Row:
    name: str
    ours: Command
    peer: Command
    figure: Callable[[Figures], float]


def step_rows(name: str, *flags: str, ours: tuple[str, ...] = ()) -> Iterator[Row]:
    commands = candle_tune("bench", *(ours or flags)), python("peft_step.py", *flags)
    yield Row(f"{name}: tokens/s", *commands, itemgetter("tokens_per_second"))
    yield Row(f"{name}: peak MiB", *commands, itemgetter("peak_rss_mib"))


def step(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    for model in args.model or MODELS:
        name, flags = f"{Path(model).name} step", ("--model", model)
        nf4 = (*flags, "--quantize", "nf4")
        yield from step_rows(name, *flags)
        yield from step_rows(f"{name}, NF4", *nf4)
        # PEFT is slower in int8 than in NF4.
        yield from step_rows(f"{name}, int8 beside NF4", *nf4, ours=(*flags, "--quantize", "int8"))


def best(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    """Beside each of PEFT's faster forms. Which is the fastest depends on the CPU."""
    for model in args.model or MODELS[:1]:
        for flags in ["--dtype bfloat16", "--compile", "--dtype bfloat16 --compile"]:
            name, ours = f"{Path(model).name} step beside {flags}", ("--model", model)
            yield from step_rows(name, *ours, *flags.split(), ours=ours)


def checkpointing(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    for model in args.model or MODELS[:1]:
        flags = ["--model", model, "--quantize", "nf4", "--gradient-checkpointing"]
        yield from step_rows(f"{Path(model).name} step, NF4, checkpointing", *flags)


def long(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    for model in args.model or MODELS[:1]:
        flags = ["--model", model, "--batch", "1", "--seq", "2048"]
        yield from step_rows(f"{Path(model).name} step, 1 × 2,048", *flags)


def start(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    def seconds(run: Figures) -> float:
        return run["wall_seconds"] - run["seq"] / run["tokens_per_second"]

    for model in args.model or MODELS:
        flags = ["--model", model, *"--batch 1 --seq 16 --warmup 0 --steps 1".split()]
        commands = candle_tune("bench", *flags), python("peft_step.py", *flags)
        yield Row(f"{Path(model).name} start to first step: seconds", *commands, seconds)


def generate(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    for index, model in enumerate(args.model or MODELS):
        adapter = folder / f"adapter-{index}"
        lora = "--rank 16 --targets all-linear --steps 2 --samples 0 --max-length 1024".split()
        lora += "--prompt-column prompt --completion-column completion --no-chat".split()
        lora += "--lr 2e-4 --batch-size 8 --eval-split 0".split()
        figures(candle_tune("train", "--model", model, "--data", ORDERS, *lora, "--out", adapter))
        flags = ["--adapter", adapter, "--prompt", "Once upon a time", "--max-tokens", "128"]
        commands = candle_tune("generate", "--raw", *flags), python("peft_generate.py", *flags)
        name = f"{Path(model).name} generation: tokens/s"
        yield Row(name, *commands, lambda run: run["tokens"] / run["seconds"])


def job(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    data = (args.data, args.eval_data) if args.data else split_orders(folder)
    for model in args.model or MODELS[:1]:
        for quantize, label in [("none", ""), ("nf4", ", NF4")]:
            both = job_flags(model, quantize, *data)
            ours = [*OUR_JOB_FLAGS, "--out", folder / "job", "--overwrite"]
            peer = python("trl_sft.py", *both)
            for key, what in [
                ("train_seconds", "seconds"),
                ("eval_loss_before", "loss before"),
                ("eval_loss_after", "loss after"),
                ("peak_rss_mib", "peak MiB"),
            ]:
                name = f"{Path(model).name} job{label}: {what}"
                yield Row(name, candle_tune("train", *both, *ours), peer, itemgetter(key))


def shared(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    """The job, with 300 tokens of the same instructions before each prompt."""
    rules = " ".join(f"Rule {letter}: be brief, and name only what you know." for letter in RULES)
    data = [folder / "shared-train.csv", folder / "shared-eval.csv"]
    sources = (args.data, args.eval_data) if args.data else split_orders(folder)
    for path, source, count in zip(data, sources, [128, 16], strict=True):
        rows = [(f"{rules}\n{prompt.strip()}", text) for prompt, text in read_pairs(source)[:count]]
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("mr", "ref"), *rows])
    for model in args.model or MODELS[:1]:
        both = job_flags(model, "none", *data, steps=4)
        ours = candle_tune("train", *both, *OUR_JOB_FLAGS, "--out", folder / "job", "--overwrite")
        for key in ["train_seconds", "eval_loss_before", "peak_rss_mib"]:
            name = f"{Path(model).name} with a shared prompt: {key}"
            yield Row(name, ours, python("trl_sft.py", *both), itemgetter(key))


def ranks(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    """Here the peer is one rank of ours. It needs Open MPI."""
    for model in args.model or MODELS[:1]:
        one = (binary("mpi"), "bench", "--json", "--threads", "1", "--model", model)
        name = f"{Path(model).name} step, two ranks beside one: tokens/s"
        yield Row(name, ("mpirun", "-n", "2", *one), one, itemgetter("tokens_per_second"))


WORKS = {
    work.__name__: work
    for work in [step, best, checkpointing, long, start, generate, job, shared, ranks]
}


def measure(rows: list[Row], rounds: int) -> None:
    """Each round runs every command once, with ours next to its peer."""
    commands = dict.fromkeys(command for row in rows for command in (row.ours, row.peer))
    runs: dict[Command, list[Figures]] = {command: [] for command in commands}
    for _ in range(rounds):
        for command, done in runs.items():
            done.append(figures(command))
            print(json.dumps(done[-1]), file=sys.stderr, flush=True)
    for row in rows:
        ours, peer = ([row.figure(run) for run in runs[side]] for side in (row.ours, row.peer))
        ratios = [own / other for own, other in zip(ours, peer, strict=True)]
        medians = " | ".join(f"{statistics.median(values):.5g}" for values in (ours, peer))
        ratio = f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
        print(f"| {row.name} | {medians} | {ratio} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "works", nargs="*", help=f"some of {', '.join(WORKS)}; by default not ranks"
    )
    parser.add_argument("--model", action="append", help="may be repeated")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--data", type=Path, help="for the job: a CSV file with mr and ref")
    parser.add_argument("--eval-data", type=Path)
    args = parser.parse_args()
    if unknown := set(args.works) - set(WORKS):
        parser.error(f"there is no work {unknown.pop()}")
    if bool(args.data) != bool(args.eval_data):
        parser.error("--data and --eval-data go together")
    if args.rounds < 1 or args.threads < 1:
        parser.error("--rounds and --threads must be at least 1")
    for variable in ["RAYON_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"]:
        os.environ[variable] = str(args.threads)

    print("| Work | candle-tune | Peer | Ratio (range) |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.works or list(WORKS)[:-1]:
            measure(list(WORKS[name](args, Path(folder))), args.rounds)


if __name__ == "__main__":
    main()
