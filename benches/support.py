"""Run candle-tune and the Python scripts beside this file, and read their figures."""

import csv
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
MODELS = ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ORDERS = HERE.parent / "examples/data/orders.jsonl"

# The forms of a step in PEFT, as peft_step.py takes them. Which is the fastest depends on the CPU.
PEERS = {"f32": [], "bf16": ["--dtype", "bfloat16"], "f32-compiled": ["--compile"]}
PEERS["bf16-compiled"] = [*PEERS["bf16"], "--compile"]

Command = tuple[str | Path, ...]
Figures = dict[str, float]


@functools.cache
def binary(features: str = "") -> str:
    """Builds the command as `cargo install` does, unless CANDLE_TUNE names one."""
    if "CANDLE_TUNE" in os.environ:
        return os.environ["CANDLE_TUNE"]
    build = ["cargo", "build", "--locked", "--release", "--message-format=json-render-diagnostics"]
    build += ["--features", features]
    lines = subprocess.check_output(build, cwd=HERE.parent, text=True).splitlines()
    return next(path for line in lines if (path := json.loads(line).get("executable")))


def candle_tune(*args: str | Path) -> Command:
    return (binary(), *args, "--json")


def python(script: str, *args: str | Path) -> Command:
    return (sys.executable, "-u", HERE / script, *args)


def figures(command: Command) -> Figures:
    """The command's last line of output, with the seconds until that line as `wall_seconds`."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
            lines = [(line, time.perf_counter() - start) for line in process.stdout]
        if process.returncode != 0:
            errors.seek(0)
            sys.exit(errors.read() or f"{command} ended with status {process.returncode}")
    line, seconds = lines[-1]
    return json.loads(line) | {"wall_seconds": seconds}


def write_jsonl(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def turn(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content}]


def split_orders(folder: Path) -> tuple[Path, Path]:
    """Writes the example orders as CSV files with the columns of E2E NLG, and holds out 32."""
    rows = [json.loads(line) for line in ORDERS.read_text(encoding="utf-8").splitlines()]
    pairs = [(row["prompt"], row["completion"]) for row in rows]
    train = write_pairs(folder / "train.csv", pairs[:-32])
    return train, write_pairs(folder / "eval.csv", pairs[-32:])


def read_pairs(path: Path) -> list[tuple[str, str]]:
    """The prompts and completions of a CSV file, as the job reads them."""
    with path.open(newline="", encoding="utf-8") as file:
        return [(f"{row['mr']}\n", row["ref"]) for row in csv.DictReader(file)]


def write_pairs(path: Path, pairs: list[tuple[str, str]]) -> Path:
    """As a CSV file that `read_pairs` reads."""
    rows = [(prompt.removesuffix("\n"), completion) for prompt, completion in pairs]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("mr", "ref"), *rows])
    return path


def job_flags(model: str | Path, quantize: str, data: Path, eval_data: Path) -> Command:
    """The real job, as both `candle-tune train` and trl_sft.py take it."""
    flags = ["--model", model, "--quantize", quantize, "--data", data, "--eval-data", eval_data]
    flags += "--completion-column ref --lr 5e-4 --batch-size 8 --steps 40".split()
    return tuple(flags)


# What trl_sft.py does unasked.
OUR_ADAPTER_FLAGS = ("--rank", "16", "--targets", "all-linear")
OUR_RUN_FLAGS = ("--max-length", "1024", "--warmup", "0", "--samples", "0", "--score-rows", "0")
OUR_RUN_FLAGS += ("--eval-every", "40")  # only after the last step
OUR_JOB_FLAGS = ("--prompt-template", "{mr}\n", "--no-chat", *OUR_RUN_FLAGS)
