"""What the parts of gpu.py share: commands under time limits, models, and the record of results."""

import argparse
import json
import os
import shlex
import signal
import subprocess
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from support import Command, Figures, python

RESULTS, FIGURES, LOG = "results.txt", "results.jsonl", "log.txt"
T = TypeVar("T")


class Failure(Exception):
    """A check has no result."""


class Runner:
    """Commands run in the temporary folder `work`."""

    def __init__(self, args: argparse.Namespace, binary: str, work: Path) -> None:
        self.args, self.binary, self.work = args, binary, work
        self.start = time.monotonic()
        self.part, self.deadline = "", self.start
        self.statuses: dict[str, list[str]] = {}
        self.models: dict[str, Future[Path]] = {}
        self.pool = ThreadPoolExecutor()
        self.background: list[Future] = []
        self.is_closed = False
        args.out.mkdir(parents=True, exist_ok=True)
        for name in [RESULTS, FIGURES, LOG]:
            (args.out / name).write_text("")

    def close(self) -> None:
        """Kills the commands in the background."""
        self.is_closed = True
        self.pool.shutdown(cancel_futures=True)

    def in_background(self, work: Callable[..., T], *args: object) -> Future[T]:
        """For work whose time is not measured."""
        self.background.append(self.pool.submit(work, *args))
        return self.background[-1]

    def wait_until_idle(self) -> None:
        wait(self.background)

    def append(self, name: str, text: str) -> None:
        with (self.args.out / name).open("a", encoding="utf-8") as file:
            print(text, file=file)

    def say(self, text: str) -> None:
        print(text, flush=True)
        self.append(RESULTS, text)

    def record(self, status: str, name: str, text: str, **figures: object) -> None:
        """`ok` and `skipped` are fine. `MISSED` is a result below its bar, and `FAILED` is none."""
        self.statuses.setdefault(self.part, []).append(status)
        self.say(f"{time.monotonic() - self.start:4.0f} s  {status:7}  {name}: {text}")
        row = {"part": self.part, "status": status, "name": name, "text": text}
        self.append(FIGURES, json.dumps(row | figures))

    def judge(self, is_met: bool, name: str, text: str, **figures: object) -> None:
        self.record("ok" if is_met else "MISSED", name, text, **figures)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Records an error in the block as a failure of `name`, and goes on after the block."""
        try:
            yield
        except Failure as failure:
            self.record("FAILED", name, str(failure))
        except Exception as error:
            self.append(LOG, traceback.format_exc())
            self.record("FAILED", name, repr(error))

    def run_part(self, name: str, part: Callable[["Runner"], None]) -> None:
        self.part = name
        end = self.start + self.args.seconds
        self.deadline = min(time.monotonic() + self.args.part_seconds, end)
        self.say(f"\n{name}")
        with self.attempt(name):
            self.limit()
            part(self)

    def limit(self) -> float:
        """The seconds that the next command may take."""
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise Failure("no time is left")
        return min(left, self.args.command_seconds)

    def run(
        self,
        command: Command,
        env: dict[str, str] | None = None,
        kill_when: Callable[[], bool] | None = None,
    ) -> tuple[str, str]:
        """Its stdout and stderr. With `kill_when`, the command must not end by itself."""
        limit, start = self.limit(), time.monotonic()
        with (
            tempfile.TemporaryFile("w+", errors="replace") as stdout,
            tempfile.TemporaryFile("w+", errors="replace") as stderr,
        ):
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                cwd=self.work,
                env=os.environ | (env or {}),
                process_group=0,
            )
            is_late = False
            try:
                while process.poll() is None and not (kill_when and kill_when()):
                    if is_late := self.is_closed or time.monotonic() - start > limit:
                        break
                    time.sleep(0.001 if kill_when else 0.05)
            finally:
                # Its children go too. One that is stuck in the GPU's driver may never end.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)
            stdout.seek(0)
            stderr.seek(0)
            output, errors = stdout.read(), stderr.read()
        status, seconds = process.returncode, time.monotonic() - start
        line = shlex.join(map(str, command))
        self.append(LOG, f"$ {line}\n{errors}{output}[status {status} after {seconds:.1f} s]\n")
        last_words = (errors.strip() or output.strip() or "no output").splitlines()[-1][:400]
        if is_late:
            raise Failure(f"stopped after {limit:.0f} s: {last_words}")
        if status != (-signal.SIGKILL if kill_when else 0):
            raise Failure(f"ended with status {status}: {last_words}")
        return output, errors

    def figures(self, command: Command) -> Figures:
        """The command's last line of JSON. Unsloth prints other lines too."""
        output, _ = self.run(command)
        lines = [line for line in output.splitlines() if line.startswith("{")]
        if not lines:
            raise Failure("it printed no figures")
        return json.loads(lines[-1])

    def ours(self, *args: str | Path) -> Command:
        return (self.binary, *args, "--json")

    def start_model(self, size: str) -> Future[Path]:
        """Starts to write a model of these shapes, unless that has begun."""
        size = "tiny" if self.args.tiny else size

        def write() -> Path:
            self.run(python("shapes.py", size, self.work / size, "--data", self.args.data))
            return self.work / size

        if size not in self.models:
            self.models[size] = self.in_background(write)
        return self.models[size]

    def random_model(self, size: str) -> Path:
        return self.start_model(size).result()

    def job_model(self) -> str | Path:
        model = self.args.model or self.random_model("135m")
        self.say(f"the model is {self.args.model or f'{model.name}, with random weights'}")
        return model

    @property
    def torch_device(self) -> str:
        return "mps" if self.args.device == "metal" else self.args.device
