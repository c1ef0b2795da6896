"""The parts of gpu.py that time candle-tune beside its peers."""

import os
from dataclasses import dataclass

from gpu_runner import Failure, Runner
from support import Command, Figures, python

PEERS = ["peft", "liger", "unsloth"]


@dataclass
class Step:
    """A training step in bf16. `bar` and `goal` are multiples of the fastest peer's speed."""

    size: str
    batch: int
    seq: int
    bar: float
    goal: float
    is_qlora: bool = False

    def flags(self, runner: Runner) -> Command:
        seq = self.seq // 32 if runner.args.tiny else self.seq
        flags = f"--dtype bfloat16 --batch {self.batch} --seq {seq}"
        if self.is_qlora:
            flags += " --quantize nf4 --gradient-checkpointing"
        return ("--model", runner.random_model(self.size), *flags.split())

    def __call__(self, runner: Runner) -> None:
        flags = (*self.flags(runner), "--warmup", "3", "--steps", "8")
        runner.say(" ".join([flags[1].name, *flags[2:]]))
        commands = {"candle-tune": runner.ours("bench", *flags, "--device", runner.args.device)}
        for peer in runner.args.peers:
            device = ("--device", runner.torch_device)
            commands[peer] = python("peft_step.py", "--peer", peer, *flags, *device)
        runs = measure(runner, commands)
        ours, fastest = judge_speed(runner, runs, self.bar, self.goal)
        if self.is_qlora and runner.args.device == "cuda":
            own, other = ours["peak_gpu_mib"], runs[fastest]["peak_gpu_mib"]
            text = f"{own:,.0f} MiB beside {other:,.0f} for {fastest} (bar no more, goal 7,578)"
            runner.judge(own <= other, "memory", text)


STEPS = {
    "8b": Step("8b", 4, 1024, bar=1.1, goal=1.4),
    "8b-nf4": Step("8b", 2, 2048, bar=1.1, goal=1.4, is_qlora=True),
    "1b": Step("1b", 1, 512, bar=1.5, goal=3),
}


def measure(runner: Runner, commands: dict[str, Command]) -> dict[str, Figures | None]:
    """The figures of each command, or None where it fails."""
    runner.wait_until_idle()
    runs = dict.fromkeys(commands)
    for name, command in commands.items():
        with runner.attempt(name):
            run = runner.figures(command)
            if "tokens_per_second" not in run:
                run["tokens_per_second"] = run["tokens"] / run["seconds"]
            text = f"{run['tokens_per_second']:,.1f} tokens/s"
            if "tokens" in run:
                text += f" over {run['tokens']} tokens"
            if run.get("peak_gpu_mib"):
                text += f", {run['peak_gpu_mib']:,.0f} MiB on the GPU"
            runner.record("ok", name, text, figures=run)
            runs[name] = run
    return runs


def speed_ratio(runs: dict[str, Figures | None]) -> tuple[float, str]:
    """Our speed over that of the fastest peer that ran, and that peer."""
    peers = {name: run for name, run in runs.items() if run}
    ours = peers.pop("candle-tune", None)
    if not ours or not peers:
        raise Failure("there is no ratio without the figures of candle-tune and of a peer")
    for name, run in peers.items():
        for key in ["trainable", "tokens"]:
            if run.get(key) != ours.get(key):
                raise Failure(f"{name} did other work: {key} {run.get(key)}, not {ours.get(key)}")
    fastest = max(peers, key=lambda name: peers[name]["tokens_per_second"])
    return ours["tokens_per_second"] / peers[fastest]["tokens_per_second"], fastest


def judge_speed(
    runner: Runner, runs: dict[str, Figures | None], bar: float, goal: float
) -> tuple[Figures, str]:
    """Returns our figures and the fastest peer's name."""
    ratio, fastest = speed_ratio(runs)
    text = f"{ratio:.2f} times {fastest} (bar {bar}, goal {goal})"
    if missing := [name for name, run in runs.items() if not run]:
        text += f", but {' or '.join(missing)} may be faster"
        runner.record("FAILED", "speed", text, ratio=ratio)
    else:
        runner.judge(ratio >= bar, "speed", text, ratio=ratio)
    return runs["candle-tune"], fastest


def generate(runner: Runner) -> None:
    # Only the peer has a warm-up, so the text is long enough for our first token to count little.
    flags = ("--model", runner.random_model("1b"), "--dtype", "bfloat16")
    flags += ("--prompt", "Once upon a time", "--max-tokens", "16" if runner.args.tiny else "512")
    commands = {
        "candle-tune": runner.ours("generate", "--raw", *flags, "--device", runner.args.device),
        "transformers": python("peft_generate.py", *flags, "--device", runner.torch_device),
    }
    judge_speed(runner, measure(runner, commands), bar=2, goal=4)


def cpu(runner: Runner) -> None:
    flags = ("--model", runner.job_model(), "--device", "cpu")
    flags += ("--batch", "4", "--seq", "16" if runner.args.tiny else "256")
    runner.say(f"{' '.join(flags[2:])} on {os.environ['RAYON_NUM_THREADS']} threads")
    commands = {"candle-tune": runner.ours("bench", *flags)}
    for dtype in ["float32", "bfloat16"]:
        commands[f"peft in {dtype}"] = python("peft_step.py", *flags, "--dtype", dtype)
    ratio, fastest = speed_ratio(measure(runner, commands))
    runner.record("ok", "speed", f"{ratio:.2f} times {fastest}", ratio=ratio)
