#!/usr/bin/env python3
"""Check a GPU with `candle-tune doctor`, then time training steps beside PEFT, and print a table.

It needs no network: the models have Llama-3.2-1B's and Llama-2-7B's shapes and random weights,
which take up to 14 GB in the temporary folder. Set CANDLE_TUNE to a binary that is built already.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from shapes import SHAPES, write_llama
from support import Command, Figures, binary, figures, python

WORKS = {
    "bf16": [],
    "NF4": ["--quantize", "nf4"],
    "NF4, checkpointing": ["--quantize", "nf4", "--gradient-checkpointing"],
}


def attempt(command: Command) -> Figures:
    """One side may run out of memory, or lack bitsandbytes, without costing the other rows."""
    try:
        return figures(command)
    except SystemExit as failure:
        print(failure, file=sys.stderr)
        return {}


def cells(ours: Figures, peer: Figures, key: str) -> str:
    values = [run.get(key) for run in (ours, peer)]
    ratio = f"{values[0] / values[1]:.2f}" if all(values) else ""
    return " | ".join([*(f"{value:,.0f}" if value else "none" for value in values), ratio])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", action="append", choices=SHAPES, help="by default both")
    parser.add_argument("--device", choices=["cuda", "metal", "cpu"], default="cuda")
    parser.add_argument("--batch", default="4")
    parser.add_argument("--seq", default="1024")
    parser.add_argument("--steps", default="10")
    parser.add_argument("--warmup", default="3")
    args = parser.parse_args()
    ours = binary("" if args.device == "cpu" else args.device)
    if subprocess.run([ours, "doctor", "--device", args.device]).returncode != 0:
        sys.exit(1)

    both = ["--dtype", "bfloat16", "--batch", args.batch, "--seq", args.seq]
    both += ["--steps", args.steps, "--warmup", args.warmup]
    print(f"\n| {args.batch} × {args.seq} | Tokens/s | PEFT | Ratio | GPU MiB | PEFT | Ratio |")
    print("|---" * 7 + "|", flush=True)
    is_whole = True
    for size in args.size or SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            write_llama(size, model := Path(folder) / size)
            for name, flags in WORKS.items():
                flags = [*both, *flags, "--model", model, "--device"]
                own = attempt((ours, "bench", "--json", *flags, args.device))
                peer = attempt(python("peft_step.py", *flags, args.device.replace("metal", "mps")))
                row = [cells(own, peer, key) for key in ["tokens_per_second", "peak_gpu_mib"]]
                print(f"| {size.upper()}, {name} | {' | '.join(row)} |", flush=True)
                is_whole &= bool(own and peer)
    sys.exit(0 if is_whole else "Some runs failed; their errors are above.")


if __name__ == "__main__":
    main()
