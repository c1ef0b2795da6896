#!/usr/bin/env python3
"""Check candle-tune on a GPU and time it beside its peers, in under ten minutes.

Each result is printed as it comes, and a failure or a hang does not end the rest. Nothing is
downloaded. The models with random weights take 19 GB in the temporary folder. Set CANDLE_TUNE to a
binary that is built already. docs/devices.md describes the parts.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from contextlib import closing
from importlib import metadata
from pathlib import Path

from gpu_job import doctor, job, sanitizer
from gpu_runner import LOG, Runner
from gpu_speed import PEERS, STEPS, cpu, generate
from gpu_trace import TORCH_CUDA, trace
from huggingface_hub import try_to_load_from_cache
from support import HERE, MODELS, binary, split_orders

# The most important come first.
PARTS = {"doctor": doctor, "job": job, **STEPS}
PARTS |= {"generate": generate, "trace": trace, "sanitizer": sanitizer, "cpu": cpu}
PACKAGES = ["torch", "transformers", "peft", "bitsandbytes", "liger-kernel", "unsloth"]


def absolute(path: str) -> Path:
    return Path(path).absolute()


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("parts", nargs="*", help=f"some of {', '.join(PARTS)}; by default all")
    add("--device", choices=["cuda", "metal", "cpu"], default="cuda")
    add("--model", type=absolute, help="the job's folder; by default a cached SmolLM2-135M, if any")
    add("--data", type=absolute, help="a CSV file with mr and ref; by default the example orders")
    add("--eval-data", type=absolute)
    add("--peer", dest="peers", action="append", choices=PEERS, help="by default all, on CUDA")
    add("--out", type=absolute, default=HERE.parent / "target/gpu", help="a folder for the results")
    add("--seconds", type=float, default=570, help="the limit for all parts together")
    add("--part-seconds", type=float, default=200, help="the limit for each part")
    add("--command-seconds", type=float, default=100, help="the limit for each command")
    add("--cupti", type=absolute, default=TORCH_CUDA, help="has CUPTI's include and lib")
    add("--tiny", action="store_true", help="rehearse on a tiny model; the speeds mean nothing")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; there are {', '.join(PARTS)}")
    if bool(args.data) != bool(args.eval_data):
        parser.error("--data and --eval-data go together")
    for path in [args.model, args.data, args.eval_data]:
        if path and not path.exists():
            parser.error(f"there is no {path}")
    if not args.model and not args.tiny:
        weights = try_to_load_from_cache(MODELS[0], "model.safetensors")
        args.model = Path(weights).parent if isinstance(weights, str) else None
    args.parts = list(dict.fromkeys(args.parts or PARTS))
    args.peers = args.peers or (PEERS if args.device == "cuda" else ["peft"])
    return args


def set_environment() -> None:
    os.environ |= {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
    threads = os.environ.get("RAYON_NUM_THREADS", str(os.cpu_count()))
    os.environ |= dict.fromkeys(
        ["RAYON_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"], threads
    )
    # A binary that was built elsewhere finds cuBLAS and cuRAND there.
    libraries = [os.environ.get("LD_LIBRARY_PATH"), str(TORCH_CUDA / "lib")]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, libraries))


def peer_versions() -> str:
    found = {
        package.name.replace("_", "-"): package.version for package in metadata.distributions()
    }
    return ", ".join(f"{name} {found.get(name, 'is missing')}" for name in PACKAGES)


def main() -> None:
    args = parse_args()
    name = binary("" if args.device == "cpu" else args.device)
    program = shutil.which(name)
    if not program:
        sys.exit(f"there is no program {name}")
    set_environment()
    # Unwinding ends the running commands, and removes the models.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory() as work:
        if not args.data:
            args.data, args.eval_data = split_orders(Path(work))
        with closing(Runner(args, os.path.abspath(program), Path(work))) as runner:
            runner.say(f"device {args.device}, data {args.data.name}, results in {args.out}")
            runner.say(peer_versions())
            for part in args.parts:
                runner.run_part(part, PARTS[part])

    runner.say("")
    for status in ["skipped", "MISSED", "FAILED"]:
        if parts := [part for part, found in runner.statuses.items() if status in found]:
            runner.say(f"{status}: {' '.join(parts)}")
    if any({"MISSED", "FAILED"} & set(found) for found in runner.statuses.values()):
        sys.exit(f"Every command and its output is in {args.out / LOG}.")
    runner.say("No check has failed or missed its bar.")


if __name__ == "__main__":
    main()
