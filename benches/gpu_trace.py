"""The part of gpu.py that says where a training step's time goes on the GPU."""

import sysconfig
from collections import Counter
from itertools import pairwise
from pathlib import Path

from gpu_runner import Failure, Runner
from gpu_speed import STEPS
from support import HERE

# The CUDA libraries that come with PyTorch.
TORCH_CUDA = Path(sysconfig.get_path("purelib")) / "nvidia/cu13"
# The optimizer's kernels of two steps lie further apart than this, and those of one step nearer.
LAUNCHES_BETWEEN_UPDATES = 20
KERNELS_SHOWN = 12
# One step that the products bound, and one that the launches bound.
TRACED = ["8b", "1b"]


def trace(runner: Runner) -> None:
    if runner.args.device != "cuda":
        runner.record("skipped", "trace", "it needs --device cuda")
        return
    tracer, cupti = runner.work / "trace.so", runner.args.cupti
    build = "nvcc -O2 -shared -cudart none -Xcompiler -fPIC -l:libcupti.so.13".split()
    paths = [f"-I{cupti}/include", f"-L{cupti}/lib", "-Xlinker", f"-rpath={cupti}/lib"]
    runner.run((*build, *paths, HERE / "trace.cpp", "-o", tracer))
    runner.wait_until_idle()
    for name in TRACED:
        with runner.attempt(name):
            file = runner.args.out / f"trace-{name}.txt"
            file.write_text("")
            flags = (*STEPS[name].flags(runner), *"--device cuda --warmup 2 --steps 1".split())
            env = {"CUDA_INJECTION64_PATH": str(tracer), "TRACE_FILE": str(file)}
            runner.run(runner.ours("bench", *flags), env)
            runner.record("ok", name, summarize(file.read_text().splitlines()))


def summarize(lines: list[str]) -> str:
    """Describes the last step in the lines that trace.cpp wrote. A step ends with AdamW."""
    fields = (line.split(" ", 3) for line in lines)
    events = sorted((int(start), int(end), name) for start, end, _, name in fields)
    updates = [i for i, (_, _, name) in enumerate(events) if "adam" in name.lower()]
    ends = [i for i, after in pairwise(updates) if after - i > LAUNCHES_BETWEEN_UPDATES]
    if not ends:
        raise Failure(f"the trace has no whole step in its {len(events)} launches")
    step = events[ends[-1] + 1 : updates[-1] + 1]
    wall = step[-1][1] - events[ends[-1]][1]
    times, counts = Counter(), Counter()
    for start, end, name in step:
        times[name] += end - start
        counts[name] += 1
    text = f"{wall / 1e6:.1f} ms, {len(step)} launches, GPU idle {1 - times.total() / wall:.0%}"
    for name, time in times.most_common(KERNELS_SHOWN):
        text += f"\n{time / 1e6:14.2f} ms {time / wall:4.0%} {counts[name]:5} x {name[:60]}"
    return text
