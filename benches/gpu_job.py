"""The parts of gpu.py that ask whether the device computes the right thing."""

import re
import shutil
from pathlib import Path

from gpu_runner import Failure, Runner
from gpu_speed import STEPS
from support import OUR_ADAPTER_FLAGS, OUR_JOB_FLAGS, Command, job_flags, python

TOLERANCE = 0.01
WEIGHTS = "adapter_model.safetensors"


def doctor(runner: Runner) -> None:
    report = runner.figures(runner.ours("doctor", "--device", runner.args.device))
    text = f"all {len(report['checks'])} checks pass on {report['device']}"
    runner.record("ok", "doctor", text, figures=report)


def job(runner: Runner) -> None:
    args = runner.args
    # Nothing is timed here, so the models of later parts are written meanwhile.
    for name in STEPS.keys() & args.parts:
        runner.start_model(STEPS[name].size)
    model, jobs = runner.job_model(), []
    for quantize, label in [("none", "dense"), ("nf4", "NF4")]:
        flags = job_flags(model, quantize, args.data, args.eval_data)
        train = runner.ours("train", *flags, *OUR_ADAPTER_FLAGS, *OUR_JOB_FLAGS)
        on_cpu = (*train, "--device", "cpu", "--out", f"cpu-{quantize}")
        jobs.append((quantize, label, train, runner.in_background(runner.figures, on_cpu)))

    references = {}
    for quantize, label, train, cpu in jobs:
        on_device, adapter = (*train, "--device", args.device), runner.work / f"job-{quantize}"
        with runner.attempt(name := f"{label} on {args.device}"):
            loss = learn(runner, name, (*on_device, "--out", adapter))
            flags = ["--adapter", adapter, "--data", args.eval_data, "--quantize", quantize]
            in_peft = python("peft_eval.py", *flags, "--device", runner.torch_device)
            peft = runner.in_background(runner.figures, in_peft)
            references[f"{label} beside the CPU"] = loss, cpu, "eval_loss_after"
            references[f"{label} in PEFT"] = loss, peft, "loss"
            with runner.attempt(name := f"{label} killed and resumed"):
                kill_and_resume(runner, name, on_device, adapter)
    for name, (loss, reference, key) in references.items():
        with runner.attempt(name):
            compare_losses(runner, name, loss, reference.result()[key])


def learn(runner: Runner, name: str, train: Command) -> float:
    """Returns the evaluation loss after the run."""
    run = runner.figures(train)
    before, after = run["eval_loss_before"], run["eval_loss_after"]
    # Otherwise a run that learns nothing would pass the comparisons too.
    has_learned = after < before * (1 - 2 * TOLERANCE)
    runner.judge(has_learned, name, f"the loss goes from {before:.4f} to {after:.4f}", figures=run)
    return after


def compare_losses(runner: Runner, name: str, loss: float, reference: float) -> None:
    gap = abs(loss / reference - 1)
    text = f"{loss:.4f} beside {reference:.4f}, {gap:.2%} apart (bar {TOLERANCE:.0%})"
    runner.judge(gap <= TOLERANCE, name, text, loss=loss, reference=reference)


def kill_and_resume(runner: Runner, name: str, train: Command, unbroken: Path) -> None:
    folder = Path(f"{unbroken}-killed")
    command = (*train, "--out", folder, "--save-every", "10")
    runner.run(command, kill_when=(folder / "checkpoints/step-10").exists)
    _, notes = runner.run((*command, "--resume"))
    resumed = re.search(r"resuming after step \d+", notes)
    if not resumed:
        raise Failure("the second run did not take up a checkpoint")
    is_same = (folder / WEIGHTS).read_bytes() == (unbroken / WEIGHTS).read_bytes()
    text = f"{resumed[0]} gives {'the same' if is_same else 'other'} bits"
    runner.judge(is_same, name, text)


def sanitizer(runner: Runner) -> None:
    program = shutil.which("compute-sanitizer")
    if runner.args.device != "cuda" or not program:
        runner.record("skipped", "sanitizer", "it needs --device cuda and compute-sanitizer")
        return
    for tool in ["memcheck", "racecheck"]:
        with runner.attempt(tool):
            # Without --json its summary is the last thing printed, and is quoted on a failure.
            doctor = (runner.binary, "doctor", "--device", "cuda")
            runner.run((program, "--tool", tool, "--error-exitcode", "1", *doctor))
            runner.record("ok", tool, "no errors in doctor's checks")
