#!/usr/bin/env python3
"""Write a model of a well-known Llama's shapes, with random weights in bf16 shards."""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from support import read_pairs
from tokenizers import ByteLevelBPETokenizer

# Width, inner width, layers, heads, heads of keys, vocabulary, and whether the head is tied.
SHAPES = {
    "tiny": (64, 128, 2, 2, 1, 512, True),
    "135m": (576, 1536, 30, 9, 3, 49_152, True),  # SmolLM2-135M
    "1b": (2048, 8192, 16, 32, 8, 128_256, True),  # Llama-3.2-1B
    "7b": (4096, 11_008, 32, 32, 32, 32_000, False),  # Llama-2-7B
    "8b": (4096, 14_336, 32, 32, 8, 128_256, False),  # Llama-3.1-8B
}
SPECIAL_TOKENS = {"eos_token": "<|endoftext|>", "pad_token": "<|pad|>"}


def write_llama(size: str, folder: Path, device: str = "cpu") -> None:
    """The weights are drawn on `device`."""
    hidden, inner, layers, heads, kv_heads, vocabulary, tied = SHAPES[size]
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    config |= {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    config |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    config |= {"vocab_size": vocabulary, "tie_word_embeddings": tied}
    config |= {"max_position_embeddings": 4096, "bos_token_id": 0, "eos_token_id": 0}
    block = {f"self_attn.{part}_proj": (hidden, hidden) for part in "qo"}
    block |= {f"self_attn.{part}_proj": (hidden // heads * kv_heads, hidden) for part in "kv"}
    block |= {f"mlp.{part}_proj": (inner, hidden) for part in ["gate", "up"]}
    block |= {"mlp.down_proj": (hidden, inner)}
    block |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shards = [{f"model.layers.{i}.{name}": block[name] for name in block} for i in range(layers)]
    ends = dict.fromkeys(["model.embed_tokens"] + ["lm_head"] * (not tied), (vocabulary, hidden))
    shards.append(ends | {"model.norm": (hidden,)})

    def weight(shape: tuple[int, ...]) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape).bfloat16()
        return torch.randn(shape, device=device).mul_(0.02).bfloat16().cpu()

    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    homes = {}
    for index, shapes in enumerate(shards, 1):
        file = f"model-{index:05}-of-{len(shards):05}.safetensors"
        tensors = {f"{name}.weight": weight(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / file, metadata={"format": "pt"})
        homes |= dict.fromkeys(tensors, file)
    index_of_shards = {"metadata": {}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index_of_shards))
    (folder / "config.json").write_text(json.dumps(config))


def write_tokenizer(size: str, folder: Path, data: Path) -> None:
    """A byte-level BPE, trained on the data. It may use fewer ids than the model has."""
    *_, vocabulary, _ = SHAPES[size]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        (prompt + completion for prompt, completion in read_pairs(data)),
        vocab_size=vocabulary,
        special_tokens=list(SPECIAL_TOKENS.values()),
        show_progress=False,
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **SPECIAL_TOKENS}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="to train the tokenizer on")
    args = parser.parse_args()
    write_llama(args.size, args.folder, "cuda" if torch.cuda.is_available() else "cpu")
    write_tokenizer(args.size, args.folder, args.data)


if __name__ == "__main__":
    main()
