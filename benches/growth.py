#!/usr/bin/env python3
"""Measure how the time to read one row grows with its size."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import trl
from support import CHAT_MODEL, candle_tune, figures

INSTRUCT = ("--model", CHAT_MODEL)
CHAT = (*INSTRUCT, "--max-length", "1000000")
SHORT = (*INSTRUCT, "--max-length", "1024")
QWEN = ("--chat-template", Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja")


def words(megabytes: int) -> dict[str, str | int]:
    return {"text": "word " * 200_000 * megabytes, "label": 1}


def keys(count: int) -> dict[str, str]:
    return {"text": "A text."} | {f"key {number}": "value" for number in range(count)}


def turns(count: int) -> dict[str, list[dict[str, str]]]:
    roles = ["user", "assistant"] * (count // 2)
    return {"messages": [{"role": role, "content": f"Turn {at}."} for at, role in enumerate(roles)]}


def reasoned_turns(count: int) -> dict[str, list[dict[str, str]]]:
    row = turns(count)
    for reply in row["messages"][1::2]:
        reply["reasoning_content"] = "A thought."
    return row


CASES: list[tuple[str, Callable[[int], dict], int, tuple[str | Path, ...]]] = [
    ("MB of text to classify", words, 60, ("--model", "FacebookAI/roberta-base")),
    ("keys", keys, 10_000, CHAT),
    ("keys", keys, 1_000_000, CHAT),
    ("turns", turns, 5_000, CHAT),
    ("turns", turns, 50_000, CHAT),
    ("turns in Qwen3's template", turns, 5_000, (*CHAT, *QWEN)),
    ("turns with reasoning, cut to 1,024 tokens", reasoned_turns, 5_000, (*SHORT, *QWEN)),
]


def measure(row: dict, flags: tuple[str | Path, ...]) -> float:
    """The least seconds of three runs."""
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        json.dump(row, file)
        file.flush()
        command = candle_tune("preview", "--show", "0", "--data", file.name, *flags)
        return min(figures(command)["wall_seconds"] for _ in range(3))


if __name__ == "__main__":
    print("| One row | Seconds | Times that of a tenth |\n|---|---|---|")
    for name, make, size, flags in CASES:
        tenth, seconds = (measure(make(own), flags) for own in (size // 10, size))
        print(f"| {size:,} {name} | {seconds:.2f} | {seconds / tenth:.1f} |", flush=True)
