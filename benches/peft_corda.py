#!/usr/bin/env python3
"""Measure PEFT's `preprocess_corda` on a file of `input_ids`, and print one line of JSON."""

import json
import re
import sys
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora.config import CordaConfig
from peft.tuners.lora.corda import preprocess_corda
from transformers import AutoModelForCausalLM

TARGETS = [f"{name}_proj" for name in ["q", "k", "v", "o", "gate", "up", "down"]]


@torch.no_grad()
def examine(model: torch.nn.Module, config: LoraConfig, ids: torch.Tensor) -> dict[str, float]:
    """How far the start moves the last logits, and how unequal its factors are."""
    before = model(ids).logits[:, -1]
    model = get_peft_model(model, config).eval()
    layers = [layer for layer in model.modules() if hasattr(layer, "lora_A")]

    def drift() -> float:
        return ((model(ids).logits[:, -1] - before).abs().max() / before.abs().max()).item()

    norms = [[f.default.weight.norm() for f in (layer.lora_A, layer.lora_B)] for layer in layers]
    figures = {"drift": drift(), "imbalance": max(max(a / b, b / a) for a, b in norms).item()}
    for layer in layers:
        layer.base_layer.weight.copy_(layer.base_layer.weight.bfloat16())
    return figures | {"drift_in_bf16": drift()}


def main(name: str, data: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    samples = [json.loads(line)["input_ids"] for line in Path(data).read_text().splitlines()]
    config = LoraConfig(
        r=16, target_modules=TARGETS, init_lora_weights="corda", corda_config=CordaConfig()
    )

    @torch.no_grad()
    def calibrate() -> None:
        for ids in samples:
            model.model(torch.tensor([ids]), use_cache=False)

    started = time.perf_counter()
    preprocess_corda(model, config, run_model=calibrate)
    seconds = time.perf_counter() - started
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024
    start = examine(model, config, torch.tensor(samples[:8]))
    print(json.dumps({"seconds": seconds, "peak": peak} | start))


if __name__ == "__main__":
    main(*sys.argv[1:])
