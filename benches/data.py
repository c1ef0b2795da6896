#!/usr/bin/env python3
"""Measure reading and tokenizing 100,000 and 1,000,000 examples. It needs Linux.

CSV is a file with the columns `mr` and `ref`, whose rows are numbered and repeated.
"""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from support import CHAT_MODEL, candle_tune

COUNTS = [100_000, 1_000_000]


def pairs(source: Path, count: int) -> Iterator[dict[str, str]]:
    with source.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for number, row in enumerate(islice(cycle(rows), count)):
        yield {"prompt": f"{number} {row['mr']}\n", "completion": row["ref"]}


def write(rows: Iterator[dict[str, str]], name: str) -> None:
    if name.endswith(".parquet"):
        return pq.write_table(pa.Table.from_pylist(list(rows)), name)
    with open(name, "w", newline="", encoding="utf-8") as file:
        if name.endswith(".csv"):
            csv.writer(file).writerows([["prompt", "completion"], *(row.values() for row in rows)])
        elif name.endswith(".json"):
            json.dump(list(rows), file)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def measure(path: Path, *flags: str) -> tuple[int, float, float, int]:
    """Tokens, seconds, busy cores and peak bytes."""
    flags += tuple(
        "--prompt-column prompt --completion-column completion --max-length 1024".split()
    )
    command = candle_tune("preview", "--model", CHAT_MODEL, "--data", path, *flags)
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    peak = 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        status = Path(f"/proc/{process.pid}/status").read_text()
        if "VmHWM:" in status:
            peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
        time.sleep(0.005)
    seconds = time.perf_counter() - started
    cores = (ended[2].ru_utime + ended[2].ru_stime) / seconds
    return json.loads(process.stdout.read())["tokens"], seconds, cores, peak


def main(source: str) -> None:
    plain = [(f"a.{form}", "--no-chat") for form in ["jsonl", "json", "csv", "parquet"]]
    for name, flag in [*plain, ("a.jsonl", "--chat")]:
        results = []
        for count in COUNTS:
            with tempfile.TemporaryDirectory() as folder:
                write(pairs(Path(source), count), str(Path(folder) / name))
                results.append(measure(Path(folder) / name, flag))
        (few, short, _, small), (many, long, cores, large) = results
        print(
            f"{name} {flag}: {many / few:.1f} times the tokens in {long / short:.1f} "
            f"times the time; {many:,} tokens, {long:.1f} s, {cores:.2f} cores, {large >> 20} MiB; "
            f"{(large - small) / (many - few):.2f} bytes for each further token",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
