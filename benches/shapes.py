"""Write a model of a well-known Llama's shapes, with random weights in bf16 shards."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

# Width, inner width, layers, heads of keys, vocabulary, and whether the head is tied.
SHAPES = {"1b": (2048, 8192, 16, 8, 128_256, True), "7b": (4096, 11_008, 32, 32, 32_000, False)}
HEADS = 32


def write_llama(size: str, folder: Path) -> None:
    """`1b` is Llama-3.2-1B, and `7b` is Llama-2-7B."""
    hidden, inner, layers, shared, vocabulary, tied = SHAPES[size]
    config = {"model_type": "llama", "hidden_size": hidden, "intermediate_size": inner}
    config |= {"num_hidden_layers": layers, "vocab_size": vocabulary, "tie_word_embeddings": tied}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": shared}
    block = {f"self_attn.{part}_proj": (hidden, hidden) for part in "qo"}
    block |= {f"self_attn.{part}_proj": (hidden // HEADS * shared, hidden) for part in "kv"}
    block |= {f"mlp.{part}_proj": (inner, hidden) for part in ["gate", "up"]}
    block |= {"mlp.down_proj": (hidden, inner)}
    block |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shards = [{f"model.layers.{i}.{name}": block[name] for name in block} for i in range(layers)]
    ends = dict.fromkeys(["model.embed_tokens"] + ["lm_head"] * (not tied), (vocabulary, hidden))
    shards.append(ends | {"model.norm": (hidden,)})

    def weight(shape: tuple[int, ...]) -> torch.Tensor:
        return (torch.randn(shape).mul_(0.02) if len(shape) == 2 else torch.ones(shape)).bfloat16()

    torch.manual_seed(0)
    folder.mkdir()
    homes = {}
    for index, shapes in enumerate(shards, 1):
        file = f"model-{index:05}-of-{len(shards):05}.safetensors"
        tensors = {f"{name}.weight": weight(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / file, metadata={"format": "pt"})
        homes |= dict.fromkeys(tensors, file)
    index_of_shards = {"metadata": {}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index_of_shards))
    (folder / "config.json").write_text(json.dumps(config))
