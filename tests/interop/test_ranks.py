"""Data-parallel training on Open MPI, over loopback."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
from safetensors.torch import load_file, save_file
from support import FIXTURES, binary, write_jsonl

ENV = os.environ | {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
MPIRUN = "mpirun --oversubscribe --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"
# In batches of four, the last has one example, so that a rank is left without any.
LENGTHS = [30, 3, 17, 5, 2, 26, 9, 9, 12]


@pytest.fixture
def flags(tmp_path):
    rows = [{"input_ids": [(7 * n + i * i) % 200 for i in range(n)]} for n in LENGTHS]
    data = write_jsonl(tmp_path / "data.jsonl", rows)
    run = "--targets all-linear --dropout 0.2 --model-dropout 0.1 --batch-size 4 --samples 0"
    run += " --rank 8 --warmup 0"
    return ["--model", FIXTURES / "gpt2/model", "--data", data, "--eval-data", data, *run.split()]


def start(ranks, *args):
    launcher = [*MPIRUN.split(), "-n", ranks] if ranks > 1 else []
    command = map(str, [*launcher, binary(), "train", "--json", *args])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(list(command), env=ENV, text=True, **pipes)


def train(ranks, *args):
    process = start(ranks, *args)
    out, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return json.loads(out), errors


def assert_same_adapter(folder, other):
    found, expected = (load_file(one / "adapter_model.safetensors") for one in [folder, other])
    assert found.keys() == expected.keys()
    assert min(tensor.abs().max() for tensor in expected.values()) > 1e-3
    gap = max((found[key] - expected[key]).abs().max() for key in expected)
    print(f"the adapters differ by {gap:.1e}")  # with `pytest -s`
    assert gap < 1e-5


@pytest.mark.parametrize(("ranks", "more"), [(2, ""), (3, "--quantize nf4 --init olora")])
def test_several_ranks_give_the_adapter_of_one(ranks, more, flags, tmp_path):
    flags += ["--epochs", 4, "--lr", 2e-3, *more.split()]
    alone, _ = train(1, *flags, "--out", tmp_path / "one")
    together, log = train(ranks, *flags, "--out", tmp_path / "several")
    assert_same_adapter(tmp_path / "several", tmp_path / "one")
    for key in ["steps", "train_loss", "eval_loss_before", "eval_loss_after"]:
        assert together[key] == pytest.approx(alone[key], abs=1e-5)
    assert log.count("step 0: evaluation") == 1 and f"{ranks} ranks" in log


@pytest.mark.parametrize(
    "task", ["dpo --sft-weight 0.5", "kto", "grpo --reward regex:[a-m] --max-tokens 5"]
)
def test_ranks_share_each_objective(task, tmp_path):
    rows = [
        {"prompt": "a" * n, "chosen": f" {n}", "rejected": " no" * (n % 4 + 1)} for n in LENGTHS
    ]
    data = write_jsonl(tmp_path / "data.jsonl", rows)
    flags = ["--model", FIXTURES / "llama/model", "--adapter", FIXTURES / "llama/adapter"]
    flags += ["--data", data, "--eval-data", data, "--task", *task.split()]
    flags += "--batch-size 4 --epochs 2 --lr 1e-3 --samples 0".split()
    alone, _ = train(1, *flags, "--out", tmp_path / "one")
    together, _ = train(3, *flags, "--out", tmp_path / "several")
    assert_same_adapter(tmp_path / "several", tmp_path / "one")
    for key in ["train_loss", "reward_after" if "grpo" in task else "eval_loss_after"]:
        assert together[key] == pytest.approx(alone[key], abs=1e-5)


def test_ranks_share_their_negatives(tmp_path):
    rows = [{"anchor": "cat " * n, "positive": f"film {n}" + " rain" * (n % 4)} for n in LENGTHS]
    data = write_jsonl(tmp_path / "data.jsonl", rows)
    flags = ["--model", FIXTURES / "encoders/last-token/model", "--data", data, "--eval-data", data]
    flags += "--task embed --batch-size 4 --epochs 2 --lr 1e-3 --dropout 0.1 --samples 0".split()
    alone, _ = train(1, *flags, "--out", tmp_path / "one")
    together, _ = train(3, *flags, "--out", tmp_path / "several")
    assert_same_adapter(tmp_path / "several", tmp_path / "one")
    for key in ["train_loss", "eval_loss_after", "eval_mrr"]:
        assert together[key] == pytest.approx(alone[key], abs=1e-5)


def rank_of(launcher, rank):
    tasks = Path(f"/proc/{launcher.pid}/task").glob("*/children")
    children = [pid for task in tasks for pid in task.read_text().split()]
    mark = f"OMPI_COMM_WORLD_RANK={rank}\0".encode()
    return next(int(pid) for pid in children if mark in Path(f"/proc/{pid}/environ").read_bytes())


@pytest.mark.parametrize(
    ("rank", "how", "words", "ranks_after"),
    [
        (1, signal.SIGKILL, "signal 9", 3),
        (0, signal.SIGKILL, "signal 9", 1),
        (1, signal.SIGSTOP, "has waited 5 s", 2),
        (1, signal.SIGTERM, "is saved", 2),
    ],
)
def test_losing_a_rank_ends_the_job_and_it_resumes(rank, how, words, ranks_after, flags, tmp_path):
    flags += ["--steps", 600, "--lr", 1e-4, "--save-every", 20]
    out = tmp_path / "broken"
    job = start(2, *flags, "--out", out, "--rank-timeout", 5)
    while not (out / "adapter_model.safetensors").exists():
        assert job.poll() is None, job.communicate()[1]
        time.sleep(0.002)
    os.kill(rank_of(job, rank), how)
    result, errors = job.communicate(timeout=60)
    assert job.returncode != 0 and words in result + errors

    _, log = train(ranks_after, "--resume", "--out", out)
    assert "resuming after step" in log
    train(1, *flags, "--out", tmp_path / "whole")
    assert_same_adapter(out, tmp_path / "whole")


def test_a_rank_that_differs_or_fails_is_reported_once(flags, tmp_path):
    stale = shutil.copytree(FIXTURES / "gpt2/model", tmp_path / "stale")
    weights = load_file(stale / "model.safetensors")
    save_file({key: 1.5 * value for key, value in weights.items()}, stale / "model.safetensors")
    flags += ["--seed", 0, "--dtype", "f32", "--out", tmp_path / "out"]
    for flag, value, words in [
        ("--seed", 1, "the seed is 0 on rank 0, but 1 on rank 1"),
        ("--dtype", "bf16", "the device is the CPU in f32 on rank 0"),
        ("--model", stale, "the checksum of the base weights"),
        ("--model-dropout", 0.4, "the model's dropout is 0.1 on rank 0, but 0.4 on rank 1"),
        ("--data", tmp_path / "missing.jsonl", "rank 1: "),
    ]:
        other, rank = flags.copy(), ["-n", 1, binary(), "train"]
        other[other.index(flag) + 1] = value
        command = map(str, [*MPIRUN.split(), *rank, *flags, ":", *rank, *other])
        done = subprocess.run(list(command), env=ENV, capture_output=True, text=True, timeout=60)
        assert done.returncode != 0 and words in done.stderr and done.stderr.count("error: ") == 1


class SlowHub(BaseHTTPRequestHandler):
    """The weights take longer than hf-hub waits for its lock."""

    def do_HEAD(self):
        file = FIXTURES / "gpt2/model" / Path(self.path).name
        self.body = file.read_bytes() if file.is_file() else b""
        self.send_response(200 if self.body else 404)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("Content-Length", len(self.body))
        self.send_header("ETag", f'"{hashlib.sha256(self.body).hexdigest()}"')
        if not self.body:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.server.fetched.append(Path(self.path).name)
        size = len(self.body) // (12 if self.path.endswith(".safetensors") else 1) + 1
        for first in range(0, len(self.body), size):
            time.sleep(first > 0)
            self.wfile.write(self.body[first : first + size])


def test_ranks_share_a_long_download(flags, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowHub) as hub:
        hub.fetched, flags[1] = [], "someone/tiny"
        Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setitem(ENV, "HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setitem(ENV, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setitem(ENV, "NO_PROXY", "127.0.0.1")
        train(2, *flags, "--out", tmp_path / "out")
        hub.shutdown()
    assert hub.fetched.count("model.safetensors") == 1
