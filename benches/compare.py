#!/usr/bin/env python3
"""Run candle-tune and its Python peers in turn, and print the table of docs/performance.md.

Both sides get the same threads. Run nothing else on the machine meanwhile.
"""

import argparse
import json
import os
import random
import statistics
import string
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

from support import (
    CHAT_MODEL,
    MODELS,
    ORDERS,
    OUR_ADAPTER_FLAGS,
    OUR_JOB_FLAGS,
    OUR_RUN_FLAGS,
    PEERS,
    Command,
    Figures,
    binary,
    candle_tune,
    figures,
    job_flags,
    python,
    read_pairs,
    split_orders,
    turn,
    write_jsonl,
    write_pairs,
)

RULES = string.ascii_uppercase[:23]
PROMPT = ("--prompt", "Once upon a time", "--max-tokens", "128")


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
    """Beside each form of PEFT's step."""
    for model in args.model or MODELS[:1]:
        for peer in args.peer or PEERS:
            name, ours = f"{Path(model).name} step beside {peer}", ("--model", model)
            yield from step_rows(name, *ours, *PEERS[peer], ours=ours)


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


def small_adapter(model: str, folder: Path) -> Path:
    adapter = folder / f"adapter-{Path(model).name}"
    flags = (
        "--steps 2 --samples 0 --max-length 1024 --lr 2e-4 --batch-size 8 --eval-split 0".split()
    )
    flags += "--prompt-column prompt --completion-column completion --no-chat --overwrite".split()
    flags += [*OUR_ADAPTER_FLAGS, "--data", ORDERS, "--out", adapter]
    figures(candle_tune("train", "--model", model, *flags))
    return adapter


def rate(run: Figures) -> float:
    """New tokens per second, from llama-bench or any other."""
    return run["avg_ts"] if "avg_ts" in run else run["tokens"] / run["seconds"]


def generate(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    for model in args.model or MODELS:
        flags = ["--adapter", small_adapter(model, folder), *PROMPT]
        commands = candle_tune("generate", "--raw", *flags), python("peft_generate.py", *flags)
        yield Row(f"{Path(model).name} generation: tokens/s", *commands, rate)


def llama(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    """Generation without an adapter, beside llama.cpp. It needs `llama-bench` on the PATH,
    built for this CPU: a generic build may use no AVX."""
    for model in args.model or MODELS[:1]:
        export = ("export", "--merged", "--adapter", small_adapter(model, folder))
        for ours, theirs in [("none", "f16"), ("int8", "q8_0"), ("nf4", "q4_k_m")]:
            file = folder / f"{Path(model).name}-{theirs}.gguf"
            figures(candle_tune(*export, "--type", theirs, "--out", file))
            # llama.cpp's files have a quantized head.
            head = ["--quantize-include", "lm_head"] * (ours != "none")
            flags = ["--raw", "--model", model, "--quantize", ours, *head, *PROMPT]
            peer = ("llama-bench", "-m", file, *f"-t {args.threads} -p 0 -n 128 -r 1".split())
            size = f"{theirs} of {file.stat().st_size >> 20} MiB"
            name = f"{Path(model).name} generation beside {size}: tokens/s"
            yield Row(name, candle_tune("generate", *flags), (*peer, "-o", "jsonl"), rate)


def job_rows(
    name: str, both: Command, ours: Command, forms: list[str] | None, folder: Path
) -> Iterator[Row]:
    """Both sides start from TRL's adapter, and take the examples in the order of the file."""
    start, out = Path(tempfile.mkdtemp(dir=folder)), ("--out", folder / "job", "--overwrite")
    ours = candle_tune("train", *both, "--no-shuffle", "--adapter", start, *ours, *out)
    # Compiling would count in TRL's time.
    for form in [form for form in forms or [] if "--compile" not in PEERS[form]] or ["f32"]:
        peer = python("trl_sft.py", *both, "--no-shuffle", "--save-start", start, *PEERS[form])
        for key, what in [
            ("train_seconds", "seconds"),
            ("eval_loss_before", "loss before"),
            ("eval_loss_after", "loss after"),
            ("peak_rss_mib", "peak MiB"),
        ]:
            yield Row(f"{name}, beside {form}: {what}", ours, peer, itemgetter(key))


def job_data(args: argparse.Namespace, folder: Path, seed: int) -> list[list[tuple[str, str]]]:
    """The rows to train on, shuffled, and those to evaluate on."""
    sources = (args.data, args.eval_data) if args.data else split_orders(folder)
    train, held_out = map(read_pairs, sources)
    return [random.Random(seed).sample(train, len(train)), held_out]


def job(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    for seed in args.seed or [0]:
        parts = enumerate(job_data(args, folder, seed))
        data = [write_pairs(folder / f"job-{seed}-{index}.csv", pairs) for index, pairs in parts]
        for model in args.model or MODELS[:1]:
            for quantize in args.quantize or ["none", "nf4"]:
                name = f"{Path(model).name} job, {quantize}, seed {seed}"
                both = (*job_flags(model, quantize, *data), "--seed", str(seed))
                yield from job_rows(name, both, OUR_JOB_FLAGS, args.peer, folder)


def shared(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    """The job's rows as chats, all with the same system prompt of 300 tokens. It always takes
    the same model, since `--model` may name one without a chat template."""
    rules = " ".join(f"Rule {letter}: be brief, and name only what you know." for letter in RULES)
    both = ("--model", CHAT_MODEL, *"--lr 5e-4 --batch-size 8 --steps 4".split())
    parts = zip(["data", "eval-data"], [32, 8], job_data(args, folder, 0), strict=True)
    for flag, count, pairs in parts:
        chats = [
            {
                "prompt": turn("system", rules) + turn("user", prompt.strip()),
                "completion": turn("assistant", reply),
            }
            for prompt, reply in pairs[:count]
        ]
        both += (f"--{flag}", write_jsonl(folder / f"shared-{flag}.jsonl", chats))
    name = f"{Path(CHAT_MODEL).name} with a shared system prompt"
    yield from job_rows(name, both, OUR_RUN_FLAGS, args.peer, folder)


def ranks(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    """Here the peer is one rank of ours. It needs Open MPI."""
    for model in args.model or MODELS[:1]:
        one = (binary("mpi"), "bench", "--json", "--threads", "1", "--model", model)
        name = f"{Path(model).name} step, two ranks beside one: tokens/s"
        yield Row(name, ("mpirun", "-n", "2", *one), one, itemgetter("tokens_per_second"))


WORKS = {
    work.__name__: work
    for work in [step, best, checkpointing, long, start, generate, job, shared, llama, ranks]
}


def measure(rows: list[Row], rounds: int) -> None:
    """Each round runs every command once, with ours after its peer."""
    commands = dict.fromkeys(command for row in rows for command in (row.peer, row.ours))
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
        "works", nargs="*", help=f"some of {', '.join(WORKS)}; by default not the last two"
    )
    parser.add_argument("--model", action="append", help="may be repeated")
    parser.add_argument("--peer", action="append", choices=PEERS, help="for best, job and shared")
    parser.add_argument("--seed", action="append", type=int, help="of the job's start and order")
    parser.add_argument("--quantize", action="append", choices=["none", "nf4"], help="for the job")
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
        for name in args.works or list(WORKS)[:-2]:
            measure(list(WORKS[name](args, Path(folder))), args.rounds)


if __name__ == "__main__":
    main()
