"""Edits of a config that we take for harmless, in transformers."""

import json
import shutil

import pytest
import torch
from support import FIXTURES
from transformers import AutoModelForCausalLM


@torch.no_grad()
def logits(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.eval()(torch.arange(1, 41)[None], use_cache=False).logits


@pytest.mark.parametrize("edit", json.loads((FIXTURES / "same_configs.json").read_text()))
def test_another_spelling_gives_the_same_logits(edit, tmp_path):
    original = FIXTURES / edit["model"] / "model"
    config = shutil.copytree(original, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | edit["changes"]))
    assert torch.equal(logits(config.parent), logits(original))
