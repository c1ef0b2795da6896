#!/usr/bin/env python3
"""Run candle-tune and its Python peer in turn, and print their figures with the ratios.

`step` times training steps beside peft_step.py; flags that it does not know go to both sides.
`quantized` times our own steps with --quantize beside our own dense ones.
`job` fine-tunes on a CSV file beside trl_sft.py. Run nothing else on the machine meanwhile.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
OURS = ["cargo", "run", "--quiet", "--release", "--manifest-path", HERE.parent / "Cargo.toml", "--"]
MODELS = ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"]


def figures(command: list[str | Path]) -> dict[str, float]:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def candle_tune(*args: str | Path) -> list[str | Path]:
    return [*OURS, *args, "--json"]


def python(script: str, *args: str | Path) -> list[str | Path]:
    return [sys.executable, HERE / script, *args]


def compare(ours: list[str | Path], peer: list[str | Path], keys: list[str], rounds: int) -> None:
    pairs = [(figures(ours), figures(peer)) for _ in range(rounds)]
    for key in keys:
        own, other = (statistics.median(pair[side][key] for pair in pairs) for side in (0, 1))
        ratios = [first[key] / second[key] for first, second in pairs]
        spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
        ratio = statistics.median(ratios)
        print(f"  {key}: {own:.5g} against {other:.5g}, ratio {ratio:.3f} ({spread})", flush=True)


def job(args: argparse.Namespace, model: str, folder: Path) -> None:
    both = ["--model", model, *"--rank 16 --lr 5e-4 --batch-size 8 --steps 40".split()]
    both += ["--quantize", args.quantize]
    both += ["--data", args.data, "--eval-data", args.eval_data]
    both += ["--completion-column", args.completion_column]
    ours = ["train", *both, "--targets", "all-linear", "--out", folder / "out", "--overwrite"]
    ours += ["--prompt-template", f"{{{args.prompt_column}}}\n", "--samples", "0"]
    peer = [*both, "--prompt-column", args.prompt_column]
    keys = ["eval_loss_before", "eval_loss_after", "train_seconds"]
    compare(candle_tune(*ours), python("trl_sft.py", *peer), keys, args.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("work", choices=["step", "quantized", "job"])
    parser.add_argument("--quantize", choices=["none", "int8", "nf4"], default="none")
    parser.add_argument("--model", action="append", help="may be repeated")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--eval-data", type=Path)
    parser.add_argument("--prompt-column", default="mr")
    parser.add_argument("--completion-column", default="ref")
    args, rest = parser.parse_known_args()
    if args.work == "job" and (rest or not args.data or not args.eval_data):
        parser.error("job needs --data and --eval-data, and takes no other flags than those above")

    if args.work == "quantized" and args.quantize == "none":
        parser.error("quantized needs --quantize")

    for model in args.model or (MODELS[:1] if args.work == "job" else MODELS):
        print(model, "--quantize", args.quantize, *rest, flush=True)
        if args.work == "job":
            with tempfile.TemporaryDirectory() as folder:
                job(args, model, Path(folder))
            continue
        dense = ["--model", model, *rest]
        flags = [*dense, "--quantize", args.quantize]
        peer = (
            python("peft_step.py", *flags) if args.work == "step" else candle_tune("bench", *dense)
        )
        keys = ["tokens_per_second", "peak_rss_mib"]
        compare(candle_tune("bench", *flags), peer, keys, args.rounds)


if __name__ == "__main__":
    main()
