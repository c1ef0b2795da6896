#!/usr/bin/env python3
"""Train with TRL's DPOTrainer or GRPOTrainer, and print one line of JSON.

Adapters of rank 16 go on all linear layers. GRPO's reward is whether the last number is `answer`.
"""

import argparse
import json
import re
import resource
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer


def final_number(completions: list[Any], answer: list[str], **_: object) -> list[float]:
    found = [re.findall(r"\d+", turns[0]["content"])[-1:] for turns in completions]
    return [float(own == [wanted]) for own, wanted in zip(found, answer, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=["dpo", "grpo"], required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--eval-data", help="for DPO")
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--batch-size", type=int, required=True, help="pairs or prompts")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--max-tokens", type=int, help="for GRPO")
    args = parser.parse_args()
    torch.manual_seed(0)
    parts = {
        "model": AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        "train_dataset": Dataset.from_json(args.data),
        "peft_config": LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    }
    # Without its default of gradient checkpointing, TRL is faster.
    settings = {"max_steps": args.steps, "learning_rate": args.lr, "gradient_checkpointing": False}
    settings |= {"bf16": False, "use_cpu": True, "save_strategy": "no", "report_to": []}
    with tempfile.TemporaryDirectory() as out:
        if args.task == "dpo":
            config = DPOConfig(out, per_device_train_batch_size=args.batch_size, **settings)
            trainer = DPOTrainer(args=config, **parts)
        else:
            settings["max_completion_length"] = args.max_tokens
            config = GRPOConfig(out, per_device_train_batch_size=8 * args.batch_size, **settings)
            trainer = GRPOTrainer(args=config, reward_funcs=final_number, **parts)
        start = time.perf_counter()
        trainer.train()
        figures = {"train_seconds": time.perf_counter() - start}
        figures["peak_rss_mib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        if args.eval_data:
            scores = trainer.evaluate(Dataset.from_json(args.eval_data))
            figures["eval_loss_after"] = scores["eval_loss"]
            figures["eval_accuracy"] = trainer.state.log_history[-1]["eval_rewards/accuracies"]
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
