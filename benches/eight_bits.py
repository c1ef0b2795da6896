#!/usr/bin/env python3
"""Show how far a gradient moves if the inputs of frozen layers are rounded to 8 bits.

It is a simulation in PyTorch, and a hopeful one, since the weights stay exact. Each figure is the
distance from the gradient in f32, as a share of that gradient's length.
"""

import json
from functools import partial

import torch
from peft import LoraConfig, get_peft_model
from support import MODELS, ORDERS
from transformers import AutoModelForCausalLM, AutoTokenizer


def rounded(values: torch.Tensor, block: int) -> torch.Tensor:
    """With a scale for each block of a row, or for the whole row."""
    blocks = values.reshape(-1, block or values.shape[-1])
    step = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / step).round() * step).view(values.shape)


def round_input(block: int, _: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return inputs[0] + (rounded(inputs[0], block) - inputs[0]).detach()


def round_gradient(block: int, _: torch.nn.Module, __: object, y: torch.Tensor) -> torch.Tensor:
    if y.requires_grad:
        y.register_hook(partial(rounded, block=block))
    return y.clone()


def gradient(model: torch.nn.Module, ids: torch.Tensor, autocast: bool = False) -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        logits = model(ids).logits[0, :-1].double()
    loss = torch.nn.functional.cross_entropy(logits, ids[0, 1:])
    trained = [values for values in model.parameters() if values.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained)])


def main() -> None:
    rows = map(json.loads, ORDERS.read_text(encoding="utf-8").splitlines()[:3])
    text = "\n".join(row["prompt"] + row["completion"] for row in rows)
    for name in MODELS:
        torch.manual_seed(0)
        ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
        config = LoraConfig(r=8, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
        base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model = get_peft_model(base, config).eval()
        layers = [layer for path, layer in model.named_modules() if path.endswith("base_layer")]
        exact, found = gradient(model, ids), {"bf16 autocast": gradient(model, ids, autocast=True)}
        for block, label in [(0, "rows"), (64, "blocks of 64"), (32, "blocks of 32")]:
            hooks = [it.register_forward_pre_hook(partial(round_input, block)) for it in layers]
            hooks += [it.register_forward_hook(partial(round_gradient, block)) for it in layers]
            found[f"8 bits in {label}"] = gradient(model, ids)
            for hook in hooks:
                hook.remove()
        for label, other in found.items():
            print(f"{name}, {label}: {(other - exact).norm() / exact.norm():.1%}", flush=True)


if __name__ == "__main__":
    main()
