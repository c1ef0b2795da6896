"""The estimate of `train` beside the peak that the process really has."""

import json
import sys

import pytest
from support import GPT2, SMOL, tune


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.parametrize(
    ("model", "lengths", "flags"),
    [
        (SMOL, [300, 200, 350, 250], ""),
        (SMOL, [1024], "--gradient-checkpointing --quantize nf4"),
        (SMOL, [384], "--dora --dropout 0.1"),
        (SMOL, [16], "--init olora --rank 128"),
        (GPT2, [16], "--quantize nf4 --quantize-include lm_head"),
    ],
)
def test_the_estimate_is_near_the_peak(tmp_path, model, lengths, flags):
    data = tmp_path / "data.jsonl"
    data.write_text("".join(f"{json.dumps({'input_ids': [*range(n)]})}\n" for n in lengths))
    flags += " --targets all-linear --steps 2 --samples 0"
    run = tune("train", "--model", model, "--data", data, "--out", tmp_path / "o", *flags.split())
    assert 0.9 < run["estimated_peak_mib"] / run["peak_rss_mib"] < 1.3
