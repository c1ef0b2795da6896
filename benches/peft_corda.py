#!/usr/bin/env python3
"""Time PEFT's `preprocess_corda` on a file of `input_ids`, and print one line of JSON."""

import json
import sys
import time
from pathlib import Path

import torch
from peft import LoraConfig
from peft.tuners.lora.config import CordaConfig
from peft.tuners.lora.corda import preprocess_corda
from transformers import AutoModelForCausalLM

TARGETS = [f"{name}_proj" for name in ["q", "k", "v", "o", "gate", "up", "down"]]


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
    print(json.dumps({"seconds": time.perf_counter() - started}))


if __name__ == "__main__":
    main(*sys.argv[1:])
