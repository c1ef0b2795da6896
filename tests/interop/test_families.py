"""Each newer family's files, in transformers and PEFT: adapters, merged models, FP8 and MXFP4."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import trl
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from support import FIXTURES, assert_same_evaluation, binary, load_strictly, tune, write_jsonl
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    FineGrainedFP8Config,
    Mxfp4Config,
)

ALONE = (
    "gemma2 gemma3-text phi3 smollm3 olmo2 olmo3 lfm2 gemma4-text qwen3-moe mixtral gpt-oss".split()
)
MULTIMODAL = "gemma3 mistral3 qwen3-vl qwen3.5 gemma4 qwen3.5-moe".split()
TEMPLATES = Path(trl.__file__).parent / "chat_templates"
TOWER = re.compile("vision|visual|multi_modal")
EXAMPLES = json.loads((FIXTURES / "llama/expected.json").read_text())["examples"][:4]
ROWS = [{key: ids[:48] for key, ids in row.items()} for row in EXAMPLES]  # the shortest context


def base(family):
    return FIXTURES / family / "model"


def load(family, folder=None):
    auto = AutoModelForImageTextToText if family in MULTIMODAL else AutoModelForCausalLM
    model, report = auto.from_pretrained(
        folder or base(family),
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def towers(model):
    return {name: t for name, t in model.state_dict().items() if TOWER.search(name)}


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "data.jsonl", ROWS)


def assert_merges(family, adapter, theirs, data):
    """The merged model is the adapted one, there and here, and has all of its towers."""
    merged = adapter.with_name("merged")
    tune("merge", "--model", base(family), "--adapter", adapter, "--out", merged)
    ours, whole = tune("eval", "--model", merged, "--data", data), load(family, merged)
    assert_same_evaluation(ours, whole, ROWS)
    assert_same_evaluation(ours, theirs, ROWS)
    torch.testing.assert_close(towers(whole), towers(theirs.merge_and_unload()))
    assert bool(towers(whole)) == (family in MULTIMODAL)


@pytest.mark.parametrize(
    ("family", "flags"),
    [(family, "") for family in ALONE + MULTIMODAL]
    + [
        ("gemma3", "--targets q_proj,lm_head --train-fully norm"),
        ("qwen3.5", "--init corda-ipm"),
        ("gemma4", "--init corda-ipm --rank 2"),
        ("qwen3-moe", "--exclude experts --dora --dropout 0.1 --train-fully gate"),
        ("qwen3-moe", "--init corda-ipm --rank 2 --rslora"),
        (
            "mixtral",
            "--targets gate,down_proj --rank-pattern gate=2 --alpha-pattern .*0.mlp.ex.*=3",
        ),
        ("qwen3.5-moe", "--targets experts,shared_expert_gate --layers 1 --rank 2"),
    ],
)
def test_our_adapter_loads_in_peft_and_merges(family, flags, data, tmp_path):
    adapter = tmp_path / "adapter"
    flags = f"--steps 3 --lr 0.02 --samples 0 {flags}".split()
    tune("train", "--model", base(family), "--data", data, "--out", adapter, *flags)
    theirs = load_strictly(lambda: PeftModel.from_pretrained(load(family), adapter), adapter)
    assert_same_evaluation(tune("eval", "--adapter", adapter, "--data", data), theirs, ROWS)
    if "q_proj,lm_head" in flags:  # PEFT would merge the head's update into the embedding too
        head = theirs.get_output_embeddings().base_layer
        head.weight = torch.nn.Parameter(head.weight.clone())
    assert_merges(family, adapter, theirs, data)


def adapted(model, folder, targets, is_trained, **settings):
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(target_modules=targets, **settings))
    for name, tensor in model.named_parameters():
        if "lora_B" in name and is_trained(name):
            torch.nn.init.normal_(tensor, std=0.1)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", ["gemma3", "mistral3", "qwen3-vl"])
def test_factors_on_the_towers_are_passed_over_unless_they_are_trained(family, data, tmp_path):
    evaluate = ["eval", "--model", base(family), "--data", data, "--adapter"]
    idle = adapted(
        load(family),
        tmp_path / "idle",
        "all-linear",
        lambda it: not TOWER.search(it),
        use_dora=True,
    )
    assert_same_evaluation(tune(*evaluate, tmp_path / "idle"), idle, ROWS)

    trained = adapted(load(family), tmp_path / "trained", "all-linear", lambda _: True)
    with pytest.raises(AssertionError, match="only the text model runs here"):
        tune(*evaluate, tmp_path / "trained")
    assert_merges(family, tmp_path / "trained", trained, data)


def test_an_adapter_for_the_text_model_alone_fits_the_whole(data, tmp_path):
    text_model = AutoModelForCausalLM.from_pretrained(base("qwen3.5"))
    text_model.save_pretrained(alone := tmp_path / "alone")
    for file in base("qwen3.5").glob("tokenizer*"):
        shutil.copy(file, alone)
    layer = "model.layers.1.mlp.up_proj"
    patterns = {"rank_pattern": {layer: 2}, "alpha_pattern": {layer: 5}}
    theirs = adapted(text_model, tmp_path / "adapter", "all-linear", lambda _: True, **patterns)
    assert not any("language_model" in name for name in theirs.state_dict())
    for model in [base("qwen3.5"), alone]:
        flags, merged = (
            ["--model", model, "--adapter", tmp_path / "adapter"],
            tmp_path / f"merged-{model.name}",
        )
        flags += ["--allow-other-base"]
        assert_same_evaluation(tune("eval", *flags, "--data", data), theirs, ROWS)
        tune("merge", *flags, "--out", merged)
        assert_same_evaluation(tune("eval", "--model", merged, "--data", data), theirs, ROWS)


def test_a_new_model_keeps_what_a_processor_and_a_tower_need(data, tmp_path):
    folder = shutil.copytree(base("gemma4"), tmp_path / "base")
    bound = {"model.vision_tower.input_max": torch.tensor(float("inf"))}
    file = folder / "model.safetensors"
    save_file(load_file(file) | bound, file, {"format": "pt"})
    template = "{% for it in messages %}{{ it.role }}: {{ it.content }}<|endoftext|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    files = {
        "processor_config.json": {"size": 4},
        "chat_template.json": {"chat_template": template},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    tune(
        "quantize",
        "--model",
        folder,
        "--quantize",
        "int8",
        "--data",
        data,
        "--out",
        tmp_path / "small",
    )
    tune(
        "merge",
        "--model",
        folder,
        "--adapter",
        FIXTURES / "gemma4/adapter",
        "--out",
        tmp_path / "merged",
    )
    chat = write_jsonl(tmp_path / "chat.jsonl", [{"prompt": "a", "completion": "b"}])
    for out in [tmp_path / "small", tmp_path / "merged"]:
        assert {name: json.loads((out / name).read_text()) for name in files} == files
        assert load_file(out / "model.safetensors")["model.vision_tower.input_max"].isinf()
        shown = tune("preview", "--model", out, "--data", chat)["shown"][0]
        assert AutoTokenizer.from_pretrained(out).decode(shown["input_ids"]).startswith("user: a")


@pytest.mark.parametrize("block", [[2, 6], None])
def test_fp8_weights_are_those_that_transformers_decodes(block, data, tmp_path):
    folder = shutil.copytree(base("qwen3"), tmp_path / "fp8")
    config = json.loads((folder / "config.json").read_text()) | {"intermediate_size": 30}
    tensors = {name: t.bfloat16() for name, t in load_file(folder / "model.safetensors").items()}
    torch.manual_seed(0)
    for name in [name for name in tensors if "_proj" in name]:
        weight = tensors[name][: 30 if "mlp" in name else None, : 30 if "mlp" in name else None]
        grid = (
            [-(-size // by) for size, by in zip(weight.shape, block, strict=True)] if block else []
        )
        tensors[name] = (weight * 100).to(torch.float8_e4m3fn).contiguous()
        tensors[f"{name}_scale_inv"] = (torch.rand(grid) + 0.5) / 100
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))

    decoding = FineGrainedFP8Config(dequantize=True, weight_block_size=block)
    theirs = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, quantization_config=decoding
    )
    dense = type(theirs)(theirs.config).float().eval()
    dense.load_state_dict(theirs.state_dict())
    assert_same_evaluation(tune("eval", "--model", folder, "--data", data), dense, ROWS)

    adapter = tmp_path / "adapter"
    tune("train", "--model", folder, "--data", data, "--out", adapter, "--samples", "0")
    tune("merge", "--adapter", adapter, "--out", tmp_path / "merged")
    ours = tune("eval", "--adapter", adapter, "--data", data)
    assert_same_evaluation(ours, load("qwen3", tmp_path / "merged"), ROWS)


def test_mxfp4_experts_stay_packed_and_are_those_that_transformers_decodes(data, tmp_path):
    folder = shutil.copytree(base("gpt-oss"), tmp_path / "packed")
    config = AutoConfig.from_pretrained(folder, hidden_size=64, intermediate_size=96)
    config.initializer_range = 0.1
    torch.manual_seed(0)
    tensors = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).state_dict()
    for name in [name for name in tensors if name.endswith(("up_proj", "down_proj"))]:
        count, inputs, outputs = tensors.pop(name).shape
        blocks = (count, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 124, blocks, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(settings))

    decoding = {"dtype": torch.bfloat16, "quantization_config": Mxfp4Config(dequantize=True)}
    dense = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    dense.load_state_dict(AutoModelForCausalLM.from_pretrained(folder, **decoding).state_dict())
    assert_same_evaluation(tune("eval", "--model", folder, "--data", data), dense, ROWS)

    adapter, flags = tmp_path / "adapter", ["--data", data, "--samples", 0, "--lr", 0.01]
    tune("train", "--model", folder, *flags, "--out", adapter)
    ours = tune("eval", "--adapter", adapter, "--data", data)
    tune("merge", "--adapter", adapter, "--dtype", "f32", "--out", tmp_path / "merged")
    assert_same_evaluation(ours, load("gpt-oss", tmp_path / "merged"), ROWS)
    # The decoded model is the same base to the adapter.
    dense.save_pretrained(tmp_path / "dense")
    for file in folder.glob("tokenizer*"):
        shutil.copy(file, tmp_path / "dense")
    again = tune("eval", "--model", tmp_path / "dense", "--adapter", adapter, "--data", data)
    theirs = load_strictly(lambda: PeftModel.from_pretrained(dense, adapter), adapter)
    for found in [ours, again]:
        assert_same_evaluation(found, theirs, ROWS)

    tensors[f"{name}_scales"][3, 2, 1] = 255
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(AssertionError, match="_scales` holds NaN"):
        tune("eval", "--model", folder, "--data", data)


def test_gpt_oss_answers_after_its_reasoning_and_calls_tools(tmp_path):
    folder, adapter = shutil.copytree(base("gpt-oss"), tmp_path / "base"), tmp_path / "adapter"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    names = "return start end message channel call".split()
    tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    tokenizer.eos_token = "<|return|>"
    tokenizer.chat_template = (TEMPLATES / "gptoss.jinja").read_text()
    config = AutoConfig.from_pretrained(folder, vocab_size=len(tokenizer), hidden_size=32)
    config.max_position_embeddings = 1024
    torch.manual_seed(0)
    for part in [AutoModelForCausalLM.from_config(config), tokenizer]:
        part.save_pretrained(folder)

    def rows(name, *chats):
        def turns(chat):
            roles = ["user", "assistant"] * len(chat)
            parts = [{"content": it} if isinstance(it, str) else it for it in chat]
            return [{"role": role} | part for role, part in zip(roles, parts, strict=False)]

        return write_jsonl(tmp_path / name, [{"messages": turns(chat)} for chat in chats])

    thought, call = {"thinking": "hm", "content": "no"}, {"name": "f", "arguments": {"a": 1}}
    calling = {"tool_calls": [{"type": "function", "function": call}]}
    data = rows("right.jsonl", ["1", "yes", "2", thought], ["2", thought], ["3", calling])
    flags = "--steps 80 --lr 0.01 --train-fully lm_head,embed_tokens --samples 0".split()
    tune("train", "--model", folder, "--data", data, "--out", adapter, *flags)

    command = [binary(), "chat", "--adapter", adapter, "--json", "--max-tokens", "60"]
    lines = "1\n2\n/clear\n3\n/tool 7\n"
    done = subprocess.run(command, input=lines, check=True, capture_output=True, text=True)
    texts = [json.loads(line)["text"] for line in done.stdout.splitlines()]
    assert len(texts) == 4
    assert texts[:3] == [
        "yes",
        "<think>hm</think>\nno",
        f"<tool_call>{json.dumps(call)}</tool_call>",
    ]
    wrong = rows("wrong.jsonl", ["2", thought | {"content": "yes"}])
    for file, share in [(data, 1), (wrong, 0)]:
        scores = tune("eval", "--adapter", adapter, "--data", file, "--generate")
        assert scores["exact_match"] == share

    tune("merge", "--adapter", adapter, "--out", tmp_path / "merged")
    asked = [{"role": "user", "content": "2"}]
    inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    ids = load("gpt-oss", tmp_path / "merged").generate(**inputs, max_new_tokens=60)
    assert tokenizer.decode(ids[0]).endswith("<|channel|>final<|message|>no<|return|>")
