#!/usr/bin/env python3
"""Time a step beside PEFT at the shapes of newer models, with random weights in bf16, and compare
the peak memory of `train` with its estimate. Run nothing else on the machine meanwhile."""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

import torch
from memory import train
from support import HERE, PEERS, candle_tune, figures, python
from transformers import AutoConfig, AutoModelForCausalLM

GEMMA = {"hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 18}
GEMMA |= {"num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512}
QWEN = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
QWEN |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
MIXTURE = {"hidden_size": 1024, "num_hidden_layers": 24, "vocab_size": 49_152}
MIXTURE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True}
MIXTURE |= {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
SHAPES = {
    "Llama-3.2-1B": LLAMA | {"model_type": "llama", "vocab_size": 128_256},
    "Gemma-3-270M": GEMMA | {"model_type": "gemma3_text", "vocab_size": 262_144},
    "Qwen3.5-0.8B": QWEN | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "Mixture-1.3B": MIXTURE | {"model_type": "qwen3_moe", "norm_topk_prob": True},
}


def write_model(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPES[name])
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for file in (HERE.parent / "tests/fixtures/llama/model").glob("tokenizer*"):
        shutil.copy(file, folder)


def compare(name: str, folder: Path, args: argparse.Namespace) -> None:
    model = folder / "model"
    write_model(name, model)
    flags = ["--model", model, "--batch", str(args.batch), "--steps", str(args.steps)]
    peers = args.peer or ["f32"]
    commands = [candle_tune("bench", *flags)]
    commands += [python("peft_step.py", *flags, *PEERS[peer]) for peer in peers]
    rounds = [[figures(command) for command in commands] for _ in range(args.rounds)]
    for side, form in enumerate(peers, 1):
        for key, what in [("tokens_per_second", "tokens/s"), ("peak_rss_mib", "peak MiB")]:
            ours, peer = (statistics.median(runs[at][key] for runs in rounds) for at in (0, side))
            ratio = statistics.median(runs[0][key] / runs[side][key] for runs in rounds)
            print(f"| {name}, {form}: {what} | {ours:.0f} | {peer:.0f} | {ratio:.2f} |", flush=True)
    # The estimate is for a full micro-batch of 768 tokens. Four rows would make two smaller ones.
    run = figures(train(model, [256] * 3, folder, "--steps 2"))
    estimate, peak = run["estimated_peak_mib"], run["peak_rss_mib"]
    print(f"| {name}: estimate, peak | {estimate:.0f} | {peak:.0f} | {estimate / peak:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=SHAPES, help="may be repeated")
    parser.add_argument("--peer", action="append", choices=PEERS, help="likewise; by default f32")
    parser.add_argument("--batch", type=int, default=4, help="rows of 256 tokens")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| | candle-tune | PEFT | Ratio |\n|---|---|---|---|")
    for name in args.model or SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, Path(folder), args)


if __name__ == "__main__":
    main()
