#!/usr/bin/env python3
"""Time greedy generation with an adapter in PEFT, after a warm-up, and print one line of JSON."""

import argparse
import json
import time

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapter", required=True)
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()

    name = PeftConfig.from_pretrained(args.adapter).base_model_name_or_path
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, args.adapter).eval()
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(args.prompt, return_tensors="pt")
    for count in [4, args.max_tokens]:
        start = time.perf_counter()
        ids = model.generate(**prompt, max_new_tokens=count, do_sample=False)
        seconds = time.perf_counter() - start
    new = ids[0, prompt["input_ids"].shape[1] :]
    print(json.dumps({"text": tokenizer.decode(new), "tokens": len(new), "seconds": seconds}))


if __name__ == "__main__":
    main()
