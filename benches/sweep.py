#!/usr/bin/env python3
"""Search for the best settings on five tasks and two models, and compare the defaults with them.

`search` moves one setting at a time from the best run so far, on the task with the fewest runs.
`defaults` trains each task with no tuning flags. `table` prints the comparison.
Each run appends a line to RESULTS and is never repeated, so a search can be stopped and resumed.

DATA is a folder with e2e-{train,eval}.csv, gsm8k-{train,eval}.jsonl, and seed_tasks.jsonl of
Self-Instruct. A task whose files are missing is left out. CANDLE_TUNE names the command to run.
"""

import argparse
import csv
import json
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from support import MODELS, ORDERS, candle_tune, figures

Rows = list[dict]
Point = dict[str, float | str]

START: Point = {"lr": 1e-3, "epochs": 2, "batch-size": 4, "rank": 16, "targets": "all-linear"}
START |= {"warmup": 0.05}  # as a share of the steps
AXES: dict[str, list] = {
    "lr": [1.25e-4, 2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3, 8e-3],
    "epochs": [1, 2, 3, 5, 8],
    "batch-size": [1, 2, 4, 8, 16],
    "rank": [4, 8, 16, 32, 64],
    "warmup": [0, 0.05, 0.2],
    "targets": ["all-linear", "queries and values"],
}


def read(path: Path) -> Rows:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def pairs(rows: Rows, prompt: str, completion: str) -> Rows:
    return [{"prompt": f"{row[prompt]}\n", "completion": row[completion]} for row in rows]


def sample(path: Path, count: int) -> Rows:
    return random.Random(0).sample(read(path), count)


def orders(_: Path) -> tuple[Rows, Rows]:
    rows = read(ORDERS)
    return rows[:-32], rows[-32:]


def e2e(data: Path) -> tuple[Rows, Rows]:
    train, held_out = sample(data / "e2e-train.csv", 128), sample(data / "e2e-eval.csv", 48)
    return pairs(train, "mr", "ref"), pairs(held_out, "mr", "ref")


def gsm8k(data: Path) -> tuple[Rows, Rows]:
    """The shortest problems, which cost the least."""

    def shortest(name: str, count: int) -> Rows:
        rows = sorted(read(data / name), key=lambda row: len(row["question"] + row["answer"]))
        return pairs(rows[:count], "question", "answer")

    return shortest("gsm8k-train.jsonl", 96), shortest("gsm8k-eval.jsonl", 24)


def chat(data: Path) -> tuple[Rows, Rows]:
    """The shortest of the instructions and replies that people wrote for Self-Instruct."""
    turns = [
        (f"{row['instruction']}\n{instance['input']}".strip(), instance["output"])
        for row in read(data / "seed_tasks.jsonl")
        for instance in row["instances"]
    ]
    turns = sorted(turns, key=lambda turn: len("".join(turn)))[:120]
    random.Random(0).shuffle(turns)
    rows = [
        {"messages": [{"role": "user", "content": user}, {"role": "assistant", "content": reply}]}
        for user, reply in turns
    ]
    return rows[:80], rows[80:]


def fifty(data: Path) -> tuple[Rows, Rows]:
    """E2E backwards: from a description to its facts."""
    rows = pairs(sample(data / "e2e-train.csv", 90), "ref", "mr")
    return rows[:50], rows[50:]


TASKS: dict[str, Callable[[Path], tuple[Rows, Rows]]] = {
    task.__name__: task for task in [orders, fifty, e2e, gsm8k, chat]
}


def available(data: Path) -> Iterator[str]:
    for name, task in TASKS.items():
        try:
            task(data)
        except FileNotFoundError:
            continue
        yield name


def settings(point: Point, rows: int) -> str:
    """A settings file of version 2, under which a run chooses nothing and holds out nothing."""
    steps = point["epochs"] * -(-rows // point["batch-size"])
    values = point | {"version": 2, "warmup": round(point["warmup"] * steps)}
    if point["targets"] != "all-linear":
        del values["targets"]
    return "".join(f"{name} = {json.dumps(value)}\n" for name, value in values.items())


def run(data: Path, results: Path, task: str, model: str, point: Point | None) -> None:
    """Trains at `point`, or with the defaults, and evaluates on rows that the run never sees."""
    train, held_out = TASKS[task](data)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, rows in [("train.jsonl", train), ("eval.jsonl", held_out)]:
            (folder / file).write_text("".join(json.dumps(row) + "\n" for row in rows))
        tuned = model == MODELS[0] and task == "chat"
        job = ["--model", f"{model}-Instruct" if tuned else model, "--out", folder / "out"]
        job += ["--data", folder / "train.jsonl", "--samples", "0", "--score-rows", "0"]
        if task == "chat" and not tuned:
            job += ["--chat-template", "plain"]
        if point:
            (folder / "run.toml").write_text(settings(point, len(train)))
            job += ["--config", folder / "run.toml"]
        trained = figures(candle_tune("train", *job))
        adapter = ["--adapter", folder / "out", "--data", folder / "eval.jsonl"]
        scores = figures(candle_tune("eval", *adapter))
    result = {"task": task, "model": model, "point": point, "loss": scores["loss"]}
    result |= {"token_accuracy": scores["accuracy"]}
    result |= {key: trained[key] for key in ["steps", "train_loss"]}
    with results.open("a") as file:
        print(json.dumps(result), file=file)


def runs(results: Path, task: str, model: str) -> Rows:
    rows = read(results) if results.exists() else []
    return [row for row in rows if (row["task"], row["model"]) == (task, model)]


def searched(done: Rows) -> Rows:
    return [row for row in done if row["point"]]


def next_point(done: Rows) -> Point | None:
    """A neighbour of the best point that has not been run, if there is one."""
    done = searched(done)
    if not done:
        return START
    best = min(done, key=lambda row: row["loss"])["point"]
    tried = [row["point"] for row in done]
    for name, values in AXES.items():
        at = values.index(best[name])
        for value in values[at + 1 : at + 2] + values[max(at - 1, 0) : at]:
            # A value that lost beside other settings waits until every setting has been moved.
            if all(point[name] != value for point in tried):
                return best | {name: value}
    for name, values in AXES.items():
        at = values.index(best[name])
        for value in values[max(at - 1, 0) : at + 2]:
            if best | {name: value} not in tried:
                return best | {name: value}
    return None


def table(results: Path, cells: list[tuple[str, str]]) -> None:
    print("| Task | Model | Runs | Best loss | Its settings | Loss with defaults | Near the best |")
    print("|---|---|---|---|---|---|---|")
    for task, model in cells:
        done = runs(results, task, model)
        best = min(searched(done), key=lambda row: row["loss"], default=None)
        ours = next((row["loss"] for row in reversed(done) if not row["point"]), None)
        row = [task, model.split("/")[1], str(len(searched(done))), "", "", "", ""]
        if best:
            moved = [f"{key} {it}" for key, it in best["point"].items() if it != START[key]]
            row[3:5] = f"{best['loss']:.4f}", ", ".join(moved) or "the start"
        if ours is not None:
            row[5] = f"{ours:.4f}"
        if ours is not None and best:
            row[6] = "yes" if ours - best["loss"] <= max(0.02, 0.03 * best["loss"]) else "no"
        print(f"| {' | '.join(row)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["search", "defaults", "table"])
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("results", type=Path, metavar="RESULTS")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--runs", type=int, default=sys.maxsize, help="stop after so many")
    args = parser.parse_args()
    tasks = [task for task in available(args.data) if task in args.tasks]
    cells = [(task, model) for task in tasks for model in args.models]
    if args.work == "table":
        return table(args.results, cells)
    for _ in range(args.runs):
        done = {cell: runs(args.results, *cell) for cell in cells}
        if args.work == "search":
            wanted = {cell: point for cell in cells if (point := next_point(done[cell]))}
        else:
            wanted = {cell: None for cell in cells if done[cell] == searched(done[cell])}
        if not wanted:
            break
        cell = min(wanted, key=lambda cell: len(searched(done[cell])))
        run(args.data, args.results, *cell, wanted[cell])


if __name__ == "__main__":
    main()
