"""The CPU's 16-bit products beside exact ones, and beside PyTorch's bf16 autocast."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from support import GPT2, ROWS, SMOL, tune, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_the_default_gradient_is_nearer_to_the_exact_one_than_autocasts(name, tmp_path):
    text = "\n".join(row["prompt"] + row["completion"] for row in ROWS[:3])
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    data = write_jsonl(tmp_path / "data.jsonl", [{"input_ids": ids[0].tolist()}])
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(base, config).eval()
    model.save_pretrained(tmp_path / "start")
    trained = {key: it for key, it in base.named_parameters() if it.requires_grad}

    def theirs(autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            logits = model(ids).logits[0, :-1].double()
        loss = torch.nn.functional.cross_entropy(logits, ids[0, 1:])
        return torch.cat([it.flatten() for it in torch.autograd.grad(loss, [*trained.values()])])

    def ours(*more):
        flags = "--steps 2 --save-every 1 --max-grad-norm 0 --model-dropout 0 --samples 0".split()
        flags += ["--adapter", tmp_path / "start", "--data", data, "--overwrite", *more]
        tune("train", "--model", name, *flags, "--batch-size", 1, "--out", tmp_path / "out")
        # After one step, AdamW's first moment is a tenth of the gradient.
        moments = load_file(tmp_path / "out/checkpoints/step-1/optimizer.safetensors")
        keys = [key.replace(".default", "") + ".exp_avg" for key in trained]
        return 10 * torch.cat([moments[key].flatten() for key in keys])

    found = [ours("--dtype", "f32"), theirs(False), ours(), theirs(True)]
    model.double()
    exact = theirs(False)
    errors = [((it - exact).norm() / exact.norm()).item() for it in found]
    print(name, "f32, PyTorch's f32, default, autocast:", errors)  # with `pytest -s`
    wide, _, default, autocast = errors
    assert wide < autocast / 100 and default < autocast / 2
