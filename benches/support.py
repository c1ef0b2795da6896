"""Run candle-tune and the Python scripts beside this file, and read their figures."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
MODELS = ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"]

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
