#!/usr/bin/env python3
"""Time greedy generation in transformers or PEFT, after a warm-up, and print one line of JSON."""

import argparse
import json
import time

import torch
from peft import PeftConfig, PeftModel
from peft_step import load_base
from transformers import AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model")
    source.add_argument("--adapter")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()

    name = args.model or PeftConfig.from_pretrained(args.adapter).base_model_name_or_path
    model = load_base(name, "none", getattr(torch, args.dtype), args.device)
    if args.adapter:
        model = PeftModel.from_pretrained(model, args.adapter).eval()
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(args.prompt, return_tensors="pt").to(args.device)
    for count in [4, args.max_tokens]:
        start = time.perf_counter()
        ids = model.generate(**prompt, max_new_tokens=count, do_sample=False).cpu()
        seconds = time.perf_counter() - start
    new = ids[0, prompt["input_ids"].shape[1] :]
    print(json.dumps({"text": tokenizer.decode(new), "tokens": len(new), "seconds": seconds}))


if __name__ == "__main__":
    main()
