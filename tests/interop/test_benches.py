"""A rehearsal of benches/gpu.py without a GPU, so that it works when one is at hand."""

import json
import os
import subprocess
import sys

from support import ROOT, binary


def rehearse(folder, program, args, **stand_ins):
    """The exit status, and each result by its part and name. The programs are shell scripts."""
    for name, body in {"program": program, **stand_ins}.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (folder / name).chmod(0o755)
    command = [sys.executable, ROOT / "benches/gpu.py", "--tiny", "--out", folder, *args.split()]
    env = os.environ | {"CANDLE_TUNE": "program", "PATH": f"{folder}:{os.environ['PATH']}"}
    # Compiling transformers anew in each process would be half of the time.
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout == (folder / "results.txt").read_text(), done.stderr
    rows = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    return done.returncode, {(row["part"], row["name"]): row for row in rows}


def statuses(results):
    return {name: row["status"] for (_, name), row in results.items()}


def test_the_job_finds_planted_faults_and_no_others(tmp_path):
    program = f"""
        case "$*" in
        *cpu-nf4*) exec "{binary()}" "${{@/5e-4/1e-4}}" ;;
        *nf4*--resume) "{binary()}" "$@" && echo >>job-nf4-killed/adapter_model.safetensors ;;
        *) exec "{binary()}" "$@" ;;
        esac"""
    status, results = rehearse(tmp_path, program, "job --device cpu")
    checks = ["on cpu", "beside the CPU", "in PEFT", "killed and resumed"]
    expected = {f"{kind} {check}": "ok" for kind in ["dense", "NF4"] for check in checks}
    expected |= {"NF4 beside the CPU": "MISSED", "NF4 killed and resumed": "MISSED"}
    assert (status, statuses(results)) == (1, expected), results


def test_a_step_is_judged_beside_peft(tmp_path):
    _, results = rehearse(tmp_path, f'exec "{binary()}" "$@"', "8b-nf4 --device cpu")
    ours, peft, speed = (results["8b-nf4", name] for name in ["candle-tune", "peft", "speed"])
    ratio = ours["figures"]["tokens_per_second"] / peft["figures"]["tokens_per_second"]
    assert (speed["ratio"], speed["status"]) == (ratio, "ok" if ratio >= 1.1 else "MISSED")


def test_a_trace_and_the_sanitizer_are_read(tmp_path):
    # Three steps of 50 launches, each of which is busy for 3 ms in 4.
    program = """
        for ((i = 0; i < 150; i++)); do
            ((i % 50 < 45)) && name=product || name=adamw
            echo "$((4 * i))000000 $((4 * i + 3))000000 1 $name"
        done >"$TRACE_FILE" """
    sanitizer = '[ "$2" = memcheck ] || { echo "SUMMARY: 1 hazard"; exit 1; }'
    stand_ins = {"nvcc": "true", "compute-sanitizer": sanitizer}
    _, results = rehearse(tmp_path, program, "trace sanitizer", **stand_ins)
    assert statuses(results) == {"8b": "ok", "1b": "ok", "memcheck": "ok", "racecheck": "FAILED"}
    assert [" ".join(line.split()) for line in results["trace", "1b"]["text"].splitlines()] == [
        "200.0 ms, 50 launches, GPU idle 25%",
        "135.00 ms 68% 45 x product",
        "15.00 ms 8% 5 x adamw",
    ]
    assert results["sanitizer", "racecheck"]["text"] == "ended with status 1: SUMMARY: 1 hazard"


def test_a_hang_does_not_end_the_rest(tmp_path):
    args = "doctor trace --device cpu --command-seconds 1"
    status, results = rehearse(tmp_path, "echo stuck >&2; sleep 600", args)
    assert (status, statuses(results)) == (1, {"doctor": "FAILED", "trace": "skipped"})
    assert results["doctor", "doctor"]["text"] == "stopped after 1 s: stuck"


def test_a_part_beyond_the_time_limit_fails(tmp_path):
    status, results = rehearse(tmp_path, "sleep 600", "doctor job --seconds 1")
    assert (status, results["job", "job"]["text"]) == (1, "no time is left")
