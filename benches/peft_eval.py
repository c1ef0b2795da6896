#!/usr/bin/env python3
"""Load an adapter in PEFT, and print its loss on the job's CSV file as one line of JSON."""

import argparse
import json
import sys
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict
from peft_step import load_base
from safetensors.torch import load_file
from support import read_pairs
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

BATCH_SIZE = 16


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapter", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--quantize", choices=["none", "nf4"], default="none")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    name = PeftConfig.from_pretrained(args.adapter).base_model_name_or_path
    base = load_base(name, args.quantize, torch.float32, args.device)
    model = PeftModel.from_pretrained(base, args.adapter).eval()
    # PEFT only warns of missing tensors, and ignores surplus ones.
    stored = load_file(args.adapter / "adapter_model.safetensors")
    if strays := stored.keys() ^ get_peft_model_state_dict(model).keys():
        sys.exit(f"the file and PEFT differ in {len(strays)} tensors, such as {min(strays)}")

    tokenizer = AutoTokenizer.from_pretrained(name)
    rows, targets = [], []
    for prompt, completion in read_pairs(args.data):
        rows.append(torch.tensor(tokenizer.encode(prompt + completion + tokenizer.eos_token)))
        targets.append(rows[-1].clone())
        targets[-1][: len(tokenizer.encode(prompt))] = -100
    total, tokens = 0.0, 0
    for start in range(0, len(rows), BATCH_SIZE):
        # The padding comes last, where no real token attends to it.
        batch = slice(start, start + BATCH_SIZE)
        ids = pad_sequence(rows[batch], batch_first=True).to(args.device)
        labels = pad_sequence(targets[batch], batch_first=True, padding_value=-100).to(args.device)
        count = int((labels[:, 1:] != -100).sum())
        total += model(input_ids=ids, labels=labels).loss.item() * count
        tokens += count
    print(json.dumps({"loss": total / tokens, "tokens": tokens}))


if __name__ == "__main__":
    main()
