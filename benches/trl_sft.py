#!/usr/bin/env python3
"""Fine-tune on a prompt/completion file with TRL's SFTTrainer and print one line of JSON.

Loss is on the completion and its end-of-text token only. Adapters go on all linear layers
but the output head. Needs torch, transformers, peft, trl, accelerate and bitsandbytes.
"""

import argparse
import json
import resource
import tempfile
import time

import bitsandbytes
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", required=True)
    parser.add_argument("--eval-data", required=True)
    parser.add_argument("--prompt-column", default="mr")
    parser.add_argument("--completion-column", default="ref")
    parser.add_argument("--quantize", choices=["none", "nf4"], default="none")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-shuffle", action="store_true")
    parser.add_argument("--save-start", help="a folder for the adapter as it is before training")
    return parser.parse_args()


def read(path: str, args: argparse.Namespace) -> Dataset:
    """A CSV file with the two columns, or JSON in TRL's own form."""
    if not path.endswith(".csv"):
        return Dataset.from_json(path)
    rows = Dataset.from_csv(path)
    prompts = [prompt + "\n" for prompt in rows[args.prompt_column]]
    return Dataset.from_dict({"prompt": prompts, "completion": list(rows[args.completion_column])})


@torch.no_grad()
def eval_loss(trainer: SFTTrainer) -> float:
    """The mean over supervised tokens; the trainer's own figure is a mean of batch means."""
    trainer.model.eval()
    total, tokens = 0.0, 0
    for batch in trainer.get_eval_dataloader():
        count = int((batch["labels"][:, 1:] != -100).sum())
        total += trainer.model(**batch).loss.item() * count
        tokens += count
    return total / tokens


def main() -> None:
    args = parse_args()
    torch.manual_seed(args.seed)
    quantization = None
    if args.quantize == "nf4":
        # On a CPU with AVX512-BF16, the first evaluation would repack the 4-bit layers for a kernel
        # that passes no gradient on, and the run would learn next to nothing.
        bitsandbytes.nn.modules.has_avx512bf16 = lambda: False
        quantization = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=args.dtype, quantization_config=quantization, device_map="cpu"
    )
    with tempfile.TemporaryDirectory() as out:
        trainer = SFTTrainer(
            model,
            SFTConfig(
                out,
                max_steps=args.steps,
                per_device_train_batch_size=args.batch_size,
                learning_rate=args.lr,
                lr_scheduler_type="linear",
                gradient_checkpointing=False,
                bf16=args.dtype == "bfloat16",
                use_cpu=True,
                save_strategy="no",
                report_to=[],
                seed=args.seed,
                train_sampling_strategy="sequential" if args.no_shuffle else "random",
            ),
            train_dataset=read(args.data, args),
            eval_dataset=read(args.eval_data, args),
            processing_class=AutoTokenizer.from_pretrained(args.model),
            peft_config=LoraConfig(
                r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear"
            ),
        )
        if args.save_start:
            trainer.model.save_pretrained(args.save_start)
        before = eval_loss(trainer)
        start = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - start
        after = eval_loss(trainer)
    figures = {
        "train_seconds": round(seconds, 1),
        "examples_per_second": round(args.steps * args.batch_size / seconds, 2),
        "eval_loss_before": round(before, 4),
        "eval_loss_after": round(after, 4),
        "peak_rss_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    print(json.dumps({"model": args.model, "quantize": args.quantize} | figures))


if __name__ == "__main__":
    main()
