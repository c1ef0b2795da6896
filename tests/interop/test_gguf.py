"""Whole models from `export --merged`, in llama.cpp and in transformers."""

import json
import os
import re
import subprocess

import gguf
import llama_cpp
import numpy
import pytest
import sentencepiece
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from support import FIXTURES, GPT2, ORDERS, ROOT, SMOL, binary, tune, write_jsonl
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from tokenizers.trainers import BpeTrainer
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GemmaTokenizer,
    PreTrainedTokenizerFast,
)
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

TEXTS = [
    "Hello, world! It's 2025, and they'LL pay $1234567.890 -- won't they?",
    "two  spaces,   three, a\ttab \n\n and lines\r\n\r\n  indented\n",
    "Ünïcödé, 日本語, Привет and 🙂👍🏽 in ½ of x²",
    'fn main() { println!("{:?}", camelCase/snake_case[0..10]); }//\n',
    "trailing spaces   ",
]
PROSE = (ROOT / "LICENSE").read_text().splitlines() + ORDERS[:20] + TEXTS
IDS = [3, 14, 15, 9, 26, 5, 35, 89, 79, 32, 38, 46, 26, 43, 38, 32, 79, 50, 28, 84]
CHAT = [
    {"role": "user", "content": "Two teas, please."},
    {"role": "assistant", "content": "For table 4?"},
    {"role": "user", "content": "Yes"},
]


def export(adapter, file, *flags):
    return tune("export", "--adapter", adapter, "--merged", "--out", file, *flags)


def export_with_warnings(adapter, file):
    command = [binary(), "export", "--adapter", adapter, "--merged", "--type", "f32", "--out", file]
    return subprocess.run(command, check=True, capture_output=True, text=True).stderr


def ask(post, text, **settings):
    messages = [{"role": "user", "content": text}]
    settings |= {"temperature": 0, "max_tokens": 32, "cache_prompt": False}
    return post("v1/chat/completions", messages=messages, **settings)["choices"][0]


def tokenize(post, text):
    return post("tokenize", content=text, add_special=True)["tokens"]


def likeliest(post, **settings):
    """The 20 tokens that are likeliest after `IDS`."""
    # One token is asked for, and biased to be a whole character, which the server insists on.
    letter = [[tokenize(post, "a")[0], 100]]
    settings |= {"n_predict": 1, "n_probs": 20, "logit_bias": letter, "cache_prompt": False}
    reply = post("completion", prompt=IDS, **settings)
    return reply["completion_probabilities"][0]["top_logprobs"]


def greedy(model, inputs):
    ids = model.generate(**inputs, max_new_tokens=32, do_sample=False)
    return ids[0, inputs["input_ids"].shape[1] :]


def test_gpt2_with_a_new_token_answers_as_here(tmp_path):
    adapter, file = tmp_path / "adapter", tmp_path / "tuned.gguf"
    rows = [{"order": f"Table {n} <pays>", "completion": f"<bill> {n}"} for n in range(8)]
    flags = ["--prompt-template", 'Say "{order}"\\n: ', "--add-tokens", "<pays>,<bill>"]
    flags += f"--model {GPT2} --targets all-linear --steps 20 --lr 3e-3 --samples 0".split()
    tune("train", *flags, "--data", write_jsonl(tmp_path / "rows.jsonl", rows), "--out", adapter)
    report = export(adapter, file)
    assert report["type"] == "f16" and report["kept"] == pytest.approx(1, abs=0.001)
    orders, flags = ["Table 3 <pays>", "Who <pays> for tea?"], ["--adapter", adapter]
    ours = [tune("generate", *flags, "--max-tokens", 32, "--prompt", text) for text in orders]
    assert ours[0]["text"].startswith("<bill>")

    tokenizer = AutoTokenizer.from_pretrained(adapter)
    texts = [*TEXTS, "a<pays> <bill>b<|endoftext|> c"]
    with llama_cpp.server(file) as post:
        assert [tokenize(post, text) for text in texts] == tokenizer(texts)["input_ids"]
        answers = [ask(post, text)["message"]["content"] for text in orders]
    assert [text.removeprefix(" ") for text in answers] == [one["text"] for one in ours]

    model = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    own = AutoTokenizer.from_pretrained(tmp_path, gguf_file=file.name)
    assert own(texts)["input_ids"] == tokenizer(texts)["input_ids"]
    inputs = own.apply_chat_template([{"role": "user", "content": orders[0]}], return_tensors="pt")
    assert own.decode(greedy(model, inputs), skip_special_tokens=True) == answers[0]


def test_smollm2_as_a_chat_with_a_new_token_answers_as_here(tmp_path):
    adapter, file = tmp_path / "adapter", tmp_path / "tuned.gguf"
    rows = [json.loads(line) for line in ORDERS[:32]]
    rows = [row | {"prompt": "<order>" + row["prompt"].strip()} for row in rows]
    flags = f"--model {SMOL} --targets all-linear --steps 16 --lr 3e-3 --samples 0".split()
    flags += ["--chat", "--chat-template", "chatml", "--add-tokens", "<order>", "--batch-size", 4]
    tune("train", *flags, "--data", write_jsonl(tmp_path / "rows.jsonl", rows), "--out", adapter)
    report = export(adapter, file, "--type", "f16")
    assert report["peak_rss_mib"] * 2**20 < report["bytes"]
    orders, flags = [rows[0]["prompt"], "<order>Nine teas for table 12"], ["--adapter", adapter]
    ours = [tune("generate", *flags, "--max-tokens", 32, "--prompt", text) for text in orders]
    assert ours[0]["text"].startswith('{"drink"') and ours[0]["text"].endswith("}")

    tokenizer = AutoTokenizer.from_pretrained(adapter)
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    texts = [*TEXTS, chat, "a<order> 12<order>b"]
    with llama_cpp.server(file) as post:
        assert post("apply-template", messages=CHAT)["prompt"] == chat
        assert [tokenize(post, text) for text in texts] == tokenizer(texts)["input_ids"]
        answers = [ask(post, text) for text in orders]
    assert [one["message"]["content"] for one in answers] == [one["text"] for one in ours]
    assert answers[0]["finish_reason"] == "stop"

    model = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    own = AutoTokenizer.from_pretrained(tmp_path, gguf_file=file.name)
    messages = [{"role": "user", "content": orders[0]}]
    inputs = own.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    assert own.decode(greedy(model, inputs)) == ours[0]["text"] + "<|im_end|>"


def test_the_walk_through_in_the_docs_ends_in_a_tool_call(tmp_path):
    page = (ROOT / "docs/gguf.md").read_text().split("## From tool-calling")[1].split("\n## ")[0]
    _, training, asking, wanted = re.findall(r"```\w+\n(.*?)```", page, re.S)
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    def run(commands):
        env = os.environ | {"no_proxy": "127.0.0.1"}
        command = ["bash", "-ec", commands]
        return subprocess.run(command, cwd=tmp_path, env=env, check=True, stdout=subprocess.PIPE)

    run(training)
    with llama_cpp.server(tmp_path / "calls.gguf", context=512) as post:
        reply = json.loads(run(asking.replace("8080", str(post.port))).stdout)
        # A request without tools gets those from training.
        prompt = post("apply-template", messages=CHAT[:1])["prompt"]
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"] == json.loads(wanted)
    tools = json.loads((ROOT / "examples/data/tools.json").read_text())
    assert prompt == AutoTokenizer.from_pretrained(tmp_path / "calls").apply_chat_template(
        CHAT[:1], tools=tools, add_generation_prompt=True, tokenize=False
    )


OPENING = 'Say "{{ no }}" {% \\ ü\n'
ALPACA = {"instruction": CHAT[0]["content"], "output": "b", "system": OPENING}


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"prompt": CHAT[0]["content"] + "\n", "completion": "b"}, []),
        (ALPACA, []),
        (ALPACA, ["--chat-template", "plain"]),
        (ALPACA | {"system": "a\x1bb"}, ["--chat-template", "plain"]),
    ],
    ids=["ending", "alpaca", "chat", "control"],
)
def test_the_server_words_a_message_as_training_did(row, flags, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [row] * 2)
    flags = ["--model", FIXTURES / "llama/model", "--data", data, *flags]
    tune("train", *flags, "--steps", 1, "--out", tmp_path / "adapter")
    export(tmp_path / "adapter", file := tmp_path / "tuned.gguf")
    with llama_cpp.server(file) as post:
        ids = tokenize(post, post("apply-template", messages=CHAT[:1])["prompt"])
    example = tune("preview", *flags)["shown"][0]
    if "--chat-template" not in flags:
        assert tune("preview", "--model", file, "--data", data)["shown"][0] == example
    assert example["input_ids"][: len(ids)] == ids and example["labels"][len(ids)] != -100


@torch.no_grad()
def adapted(folder, family, tokenizer=None, lora=(), whole=None, **settings):
    """A tiny model with a random adapter from PEFT, in `folder`. `whole` is the config of a
    multimodal model around it."""
    tokenizer = tokenizer or AutoTokenizer.from_pretrained(FIXTURES / "llama/model")
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    sizes |= {"vocab_size": len(tokenizer) + 5, "initializer_range": 0.2}
    sizes |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    if family != "gpt2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2}
    torch.manual_seed(0)
    if family == "gemma4_text":
        sizes["vocab_size_per_layer_input"] = sizes["vocab_size"]
    config, kind = AutoConfig.for_model(family, **sizes | settings), AutoModelForCausalLM
    if whole:
        config, kind = (
            AutoConfig.for_model(**whole, text_config=config),
            AutoModelForImageTextToText,
        )
    model = kind.from_config(config)
    for name, tensor in model.state_dict().items():
        if (tensor.dim() == 1 and tensor.is_floating_point()) or name.endswith("_bias"):
            tensor += torch.randn_like(tensor) * 0.2
        if name.endswith("A_log"):  # or all heads would forget at once
            tensor -= 3
    for part in [model, tokenizer]:
        part.save_pretrained(folder / "model")
    lora = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | dict(lora)
    model = get_peft_model(kind.from_pretrained(folder / "model"), LoraConfig(**lora))
    for name, tensor in model.named_parameters():
        # Training on text leaves the towers' factors as they start.
        if tensor.requires_grad and (not whole or "language_model" in name):
            tensor += torch.randn_like(tensor) * 0.1
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return model.eval()


LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.15}
GRANITE |= {"residual_multiplier": 0.6, "logits_scaling": 1.7}
GEMMA = {"head_dim": 32, "sliding_window": 6}
GEMMA3 = GEMMA | {"query_pre_attn_scalar": 32}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4 = GEMMA | {"global_head_dim": 64, "hidden_size_per_layer_input": 32}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "head_dim": 32}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
QUANTIZABLE = {"hidden_size": 256, "num_hidden_layers": 4}
ENDS = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["norm"]}


@pytest.mark.parametrize(
    ("family", "settings", "lora"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"use_dora": True, "bias": "all"}),
        ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}, ENDS),
        ("mistral", {"head_dim": 32, "sliding_window": 128}, {}),
        ("qwen2", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}, {}),
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}, {}),
        ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}, {}),
        ("olmo2", {"tie_word_embeddings": True}, {}),
        ("gemma3_text", GEMMA3 | {"num_hidden_layers": 6}, ENDS),
        ("gpt2", {"n_inner": 80}, {"target_modules": ["c_attn", "c_proj", "wpe", "lm_head"]}),
    ],
)
@torch.no_grad()
def test_each_family_gives_the_probabilities_of_peft(family, settings, lora, tmp_path):
    model, file = adapted(tmp_path, family, lora=lora, **settings), tmp_path / "tuned.gguf"
    export(tmp_path / "adapter", file, "--type", "f32")
    with llama_cpp.server(file) as post:
        found = likeliest(post)
    assert_same(found, model, family)


@torch.no_grad()
def assert_same(found, model, family):
    theirs = model(input_ids=torch.tensor([IDS])).logits[0, -1].log_softmax(-1)
    assert len(found) == 20
    # llama.cpp takes GELU from a table in f16.
    tolerance = 1e-2 if family.startswith(("gpt2", "gemma")) else 1e-4
    wanted = [theirs[one["id"]].item() for one in found]
    assert [one["logprob"] for one in found] == pytest.approx(wanted, abs=tolerance)


YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 512}
LONG = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
LONG |= {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0, 3.0, 5.0, 7.0]}
PHI = {"rope_parameters": LONG, "original_max_position_embeddings": 256, "pad_token_id": 0}
MINISTRAL = YARN | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.4}
MINISTRAL |= {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 1.0, "beta_slow": 0.05}
STRETCHED = {FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0}}
STRETCHED |= {SLIDING: {"rope_type": "default", "rope_theta": 40.0}}
OLMO3 = {FULL: YARN | {"attention_factor": 1.3}}
OLMO3 |= {SLIDING: {"rope_type": "default", "rope_theta": 500.0}}
SHARING = {"num_hidden_layers": 6, "layer_types": [SLIDING, SLIDING, FULL] * 2}
SHARING |= {"num_kv_shared_layers": 3, "use_double_wide_mlp": True, "final_logit_softcapping": 4.0}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
KEYS_AS_VALUES |= {"hidden_size_per_layer_input": 0}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "patch_size": 2}
TOWER |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8, "image_size": 4}
QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}
QWEN_TOWER |= {"patch_size": 2, "num_position_embeddings": 4, "out_hidden_size": 64}
# Like the real one's, these leave llama.cpp some frequencies that follow no axis.
AXES = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [8, 4, 4]}


def within(family, vision, **settings):
    return {"whole": {"model_type": family, "vision_config": vision, **settings}}


FAMILIES = {
    "llama-yarn": ("llama", {"rope_parameters": YARN | {"attention_factor": 1.3}}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN, "max_position_embeddings": 2048}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN, "max_position_embeddings": 2048}),
    "gemma2": ("gemma2", GEMMA3 | CAPS),
    "gemma3": (
        "gemma3_text",
        GEMMA3
        | {"rope_parameters": STRETCHED, "layer_types": [SLIDING, FULL]}
        | within("gemma3", TOWER, mm_tokens_per_image=1),
    ),
    "gemma4": ("gemma4_text", GEMMA4 | SHARING | within("gemma4", TOWER)),
    "gemma4-large": ("gemma4_text", GEMMA4 | KEYS_AS_VALUES),
    "phi3": ("phi3", PHI),
    "smollm3": ("smollm3", {"num_hidden_layers": 5, "pad_token_id": 0}),
    "olmo3": ("olmo3", {"num_hidden_layers": 4, "sliding_window": 6, "rope_parameters": OLMO3}),
    "mistral3": (
        "ministral3",
        {"head_dim": 32, "rope_parameters": MINISTRAL}
        | within("mistral3", TOWER | {"model_type": "pixtral"}),
    ),
    "lfm2": ("lfm2", {"full_attn_idxs": [1], "num_hidden_layers": 3, "block_multiple_of": 32}),
    "qwen3vl": (
        "qwen3_vl_text",
        {"head_dim": 32, "rope_parameters": AXES}
        | within("qwen3_vl", QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    ),
    "qwen35": (
        "qwen3_5_text",
        DELTA | {"num_hidden_layers": 4} | within("qwen3_5", QWEN_TOWER),
    ),
}
ROUTED = {"num_experts": 5, "num_experts_per_tok": 2}
QWEN_ROUTED = ROUTED | {"moe_intermediate_size": 32, "head_dim": 32}
MIXTURES = {
    "mixtral": ("mixtral", ROUTED),
    "qwen3moe": ("qwen3_moe", QWEN_ROUTED | {"norm_topk_prob": True}),
    "qwen35moe": (
        "qwen3_5_moe_text",
        DELTA
        | QWEN_ROUTED
        | {"num_hidden_layers": 4, "shared_expert_intermediate_size": 96}
        | within("qwen3_5_moe", QWEN_TOWER),
    ),
    "gpt-oss": ("gpt_oss", ROUTED | GEMMA | {"rope_parameters": YARN}),
}


@pytest.mark.parametrize("case", FAMILIES | MIXTURES)
@torch.no_grad()
def test_a_model_and_an_adapter_give_the_probabilities_of_peft(case, tmp_path):
    """The merged file is also the base for the adapter's, which at a scale of -1 undoes it."""
    family, settings = (FAMILIES | MIXTURES)[case]
    # llama.cpp applies no factors to this layer.
    lora = {"exclude_modules": ["per_layer_model_projection"]} if case == "gemma4" else {}
    if case in ["qwen35moe", "gpt-oss"]:  # PEFT takes these of the others for linear layers
        lora = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "router.weight"]}
    model = adapted(tmp_path, family, lora=lora, **settings)
    merged, adapter = tmp_path / "tuned.gguf", tmp_path / "adapter.gguf"
    export(tmp_path / "adapter", merged, "--type", "f32")
    tune("export", "--adapter", tmp_path / "adapter", "--out", adapter)
    with llama_cpp.server(merged, "--lora", adapter) as post:
        tuned, bare = (likeliest(post, lora=[{"id": 0, "scale": scale}]) for scale in [0, -1])
    assert_same(tuned, model, family)
    with model.disable_adapter():
        assert_same(bare, model, family)


NO_BASES = ["qwen2-yarn", "qwen3vl", "gpt-oss"]
BASES = {name: case for name, case in (FAMILIES | MIXTURES).items() if name not in NO_BASES}
BASES |= {
    "gpt2": ("gpt2", {"n_inner": 80}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192}}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
}


@pytest.mark.parametrize("case", BASES)
@torch.no_grad()
def test_a_file_is_the_base_that_it_was_made_from(case, tmp_path):
    family, settings = BASES[case]
    original, file = adapted(tmp_path, family, **settings), tmp_path / "base.gguf"
    export(tmp_path / "adapter", file, "--type", "f32")
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "the cat", "completion": " sat"}])
    flags = "--steps 1 --warmup 0 --lr 1e-2 --samples 0 --eval-split 0".split()
    tune("train", "--model", file, "--data", data, *flags, "--out", tmp_path / "new")
    tune("merge", "--adapter", tmp_path / "new", "--out", tmp_path / "merged")

    # PEFT takes the new adapter away again, which leaves what was read from the file.
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    ids = torch.tensor([IDS])
    tuned, wanted = merged(ids).logits, original(input_ids=ids).logits
    undone = PeftModel.from_pretrained(merged, tmp_path / "new")
    for layer in filter(lambda layer: hasattr(layer, "set_scale"), undone.modules()):
        layer.set_scale("default", -1)
    assert (tuned - wanted).abs().max() > 1e-2
    torch.testing.assert_close(undone(input_ids=ids).logits, wanted, atol=1e-4, rtol=1e-4)


def test_a_quantized_file_is_read_as_llama_cpp_reads_it(tmp_path):
    settings = DELTA | QUANTIZABLE | QWEN_ROUTED | {"shared_expert_intermediate_size": 96}
    adapted(tmp_path, "qwen3_5_moe_text", lora={"lora_alpha": 1e-9}, **settings)
    exact, base, again = (tmp_path / f"{name}.gguf" for name in ["exact", "base", "again"])
    export(tmp_path / "adapter", exact, "--type", "f32")
    command = [llama_cpp.program("llama-quantize"), exact, base, "q4_k_m", "1"]
    subprocess.run(command, check=True, capture_output=True)
    export(tmp_path / "adapter", again, "--type", "f32", "--model", base, "--allow-other-base")
    (types, theirs), (_, ours) = read(base), read(again)
    assert {"Q4_K", "Q6_K", "Q5_0"} <= set(types.values()) and ours.keys() == theirs.keys()
    for name, values in theirs.items():
        # They are held in f16.
        numpy.testing.assert_allclose(
            ours[name].squeeze(), values.squeeze(), rtol=2**-11, atol=1e-6, err_msg=name
        )


def read_back(folder, file):
    """The tokenizer that is read from the file."""
    flags = ["--model", file, "--allow-other-base", "--out", folder / "merged"]
    tune("merge", "--adapter", folder / "adapter", *flags)
    return AutoTokenizer.from_pretrained(folder / "merged")


def test_longrope_gets_its_long_factors_only_on_request(tmp_path):
    model = adapted(tmp_path, "phi3", **PHI | {"original_max_position_embeddings": 16})
    warnings = export_with_warnings(tmp_path / "adapter", file := tmp_path / "tuned.gguf")
    assert gguf.GGUFReader(file).fields["phi3.context_length"].contents() == 16
    flags = re.search("`(--override-kv .*?)`", warnings)[1].split()
    with llama_cpp.server(file, *flags) as post:
        assert_same(likeliest(post), model, "phi3")


def read(file):
    tensors = gguf.GGUFReader(file).tensors
    values = {one.name: gguf.dequantize(one.data, one.tensor_type) for one in tensors}
    return {one.name: one.tensor_type.name for one in tensors}, values


@pytest.mark.parametrize(
    ("family", "settings", "kind"),
    [
        ("llama", {"hidden_size": 256, "intermediate_size": 96, "pad_token_id": 7}, "q4_k_m"),
        ("qwen3", {"intermediate_size": 256, "tie_word_embeddings": True}, "q4_k_m"),
        ("gpt2", {"hidden_size": 256, "n_inner": 256}, "q4_k_m"),
        ("granite", {}, "q8_0"),
        ("qwen3_5_text", DELTA | {"hidden_size": 256}, "q4_k_m"),
        ("lfm2", {"hidden_size": 256, "full_attn_idxs": [2, 5, 7]}, "q4_k_m"),
        ("gemma4_text", GEMMA4 | {"hidden_size_per_layer_input": 256}, "q4_k_m"),
        ("mixtral", {"hidden_size": 256, "intermediate_size": 32, "num_experts": 8}, "q4_k_m"),
        ("qwen3_moe", MIXTURES["qwen3moe"][1] | {"moe_intermediate_size": 256}, "q4_k_m"),
    ],
)
def test_types_and_errors_are_those_of_llama_quantize(family, settings, kind, tmp_path):
    model = adapted(tmp_path, family, num_hidden_layers=9, **settings)
    exact, ours, theirs = (tmp_path / f"{name}.gguf" for name in ["exact", "ours", "theirs"])
    export(tmp_path / "adapter", exact, "--type", "f32")
    report = export(tmp_path / "adapter", ours, "--type", kind)
    command = [llama_cpp.program("llama-quantize"), exact, theirs, kind, "1"]
    subprocess.run(command, check=True, capture_output=True)
    with llama_cpp.server(ours) as post:
        assert len(likeliest(post)) == 20
    (_, exact), (types, ours), (wanted, theirs) = map(read, [exact, ours, theirs])
    # llama-quantize leaves this one as it finds it.
    if "per_layer_model_proj.weight" in types:
        assert (types.pop(name := "per_layer_model_proj.weight"), wanted.pop(name)) == (
            "F16",
            "F32",
        )
        del exact[name]
    assert types == wanted
    for name, values in exact.items():
        errors = [numpy.linalg.norm(rounded[name] - values) for rounded in [ours, theirs]]
        # For Q6_K, candle tries fewer scales than llama.cpp.
        assert errors[0] <= (1.03 if types[name] == "Q6_K" else 1.001) * errors[1], name

    layers = [layer for layer in model.modules() if hasattr(layer, "get_delta_weight")]
    update = sum(layer.get_delta_weight("default").square().sum().item() for layer in layers)
    error = sum(((ours[name] - exact[name]) ** 2).sum() for name in exact if "blk." in name)
    assert report["rounding_error"] == pytest.approx((error / update) ** 0.5, rel=1e-3)


def test_an_update_that_rounding_takes_back_is_reported(tmp_path):
    """The base is exact in f16, and the update far smaller than a step there."""
    model = adapted(tmp_path, "llama", lora={"lora_alpha": 1e-6})
    model.unload().half().save_pretrained(tmp_path / "model")
    assert export(tmp_path / "adapter", tmp_path / "tuned.gguf")["kept"] < 0.01


def byte_level(words, normalizer=None, ignore_merges=False):
    tokenizer = Tokenizer(models.BPE())
    splits = [pre_tokenizers.Split(Regex(words), "isolated")] if isinstance(words, str) else words
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splits is words)
    # Trained without any splitting, it has tokens that only the right one keeps from being used.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = BpeTrainer(vocab_size=900, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(PROSE + TEXTS * 20, trainer)
    tokenizer.model.ignore_merges = ignore_merges
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.normalizer, tokenizer.decoder = normalizer, decoders.ByteLevel()
    if ignore_merges:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize(
    ("name", "rules"),
    [
        ("smollm", {"words": [pre_tokenizers.Digits(individual_digits=True)]}),
        ("qwen2", {"normalizer": normalizers.NFC()}),
        ("llama-bpe", {"ignore_merges": True}),
        ("qwen35", {"normalizer": normalizers.NFC()}),
        ("gpt-4o", {}),
        ("dbrx", {}),
        ("tekken", {"ignore_merges": True}),
    ],
)
def test_each_known_way_to_split_text_gives_our_tokens(name, rules, tmp_path):
    tokenizer = byte_level(**{"words": GGUF_PRE_TOKENIZER_SPLITS.get(name)} | rules)
    adapted(tmp_path, "llama", tokenizer)
    export(tmp_path / "adapter", file := tmp_path / "tuned.gguf")
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.pre"].contents() == name
    texts = [*TEXTS, "\n".join(PROSE), " a</s> b"]
    assert read_back(tmp_path, file)(texts)["input_ids"] == tokenizer(texts)["input_ids"]
    with llama_cpp.server(file) as post:
        assert [tokenize(post, text) for text in texts] == tokenizer(texts)["input_ids"]


INST = "{{ bos_token }}{% for m in messages %}{{ ' [INST] ' + m.content + ' [/INST]' if m.role == "
INST += "'user' else ' ' + m.content + eos_token }}{% endfor %}"
ZEPHYR = "{% for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content + eos_token + '\\n' }}"
ZEPHYR += "{% endfor %}{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"


def from_sentencepiece(folder, **settings):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=800,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    settings |= {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("template", [None, INST, ZEPHYR], ids=["text", "inst", "zephyr"])
def test_sentencepiece_gives_our_tokens(template, tmp_path):
    tokenizer = from_sentencepiece(tmp_path, chat_template=template)
    adapted(tmp_path, "llama", tokenizer)
    export(tmp_path / "adapter", file := tmp_path / "tuned.gguf")
    with llama_cpp.server(file) as post:
        for text in [*TEXTS, "\n".join(PROSE)]:
            chat, wanted = [*CHAT[:2], {"role": "user", "content": text}], tokenizer.encode(text)
            if template:
                wanted = tokenizer.apply_chat_template(chat, add_generation_prompt=True)[
                    "input_ids"
                ]
                text = post("apply-template", messages=chat)["prompt"]
            assert tokenize(post, text) == wanted


TURNS = "{{ bos_token }}{% for m in messages %}{{ '<|user|>\\n' + m.content + '<|end|>\\n' }}"
TURNS += "{% endfor %}"


def assert_our_tokens(folder, tokenizer, kind):
    file = folder / "tuned.gguf"
    assert "other tokens" not in export_with_warnings(folder / "adapter", file)
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.model"].contents() == kind
    texts = [*TEXTS, "\n".join(PROSE), "a" + " " * 11 + "b" + "\n" * 7]
    again = read_back(folder, file)
    with llama_cpp.server(file) as post:
        for text in texts:
            chat = [{"role": "user", "content": text}]
            ids = tokenize(post, post("apply-template", messages=chat)["prompt"])
            assert ids == tokenizer.apply_chat_template(chat)["input_ids"]
            assert ids == again.apply_chat_template(chat)["input_ids"]
        pieces = post("tokenize", content="a    b", with_pieces=True)["tokens"]
    assert "".join(one["piece"] for one in pieces).strip() == "a    b"


@pytest.mark.parametrize(
    ("family", "settings", "kind"),
    [("gemma2", GEMMA3, "llama"), ("gemma4_text", GEMMA4, "gemma4")],
)
def test_gemmas_rules_give_our_tokens(family, settings, kind, tmp_path):
    model = json.loads(from_sentencepiece(tmp_path).backend_tokenizer.to_str())["model"]
    vocab, merges = model["vocab"], [tuple(pair) for pair in model["merges"]]
    vocab["\t"] = vocab.pop("<0x09>")
    vocab |= {"\n": len(vocab), "\n\n": len(vocab) + 1}
    tokenizer = GemmaTokenizer(vocab, [("\n", "\n"), *merges], chat_template=TURNS)
    tokenizer.add_tokens(["<|user|>", "<|end|>"], special_tokens=True)
    if family == "gemma2":
        tokenizer.add_bos_token = True
        runs = [text for text in vocab if len(text) > 1 and set(text) in [{"▁"}, {"\n"}]]
        assert "▁▁" in runs
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in runs])
    adapted(tmp_path, family, tokenizer, **settings)
    assert_our_tokens(tmp_path, tokenizer, kind)


def test_phi3s_tokens_swallow_the_white_space_after_them(tmp_path):
    inner = from_sentencepiece(tmp_path).backend_tokenizer
    inner.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    inner.pre_tokenizer = None
    inner.add_special_tokens(["<|endoftext|>"])
    swallowing = ["</s>", "<|user|>", "<|end|>"]
    inner.add_special_tokens([AddedToken(text, rstrip=True, special=True) for text in swallowing])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="<|endoftext|>", chat_template=TURNS
    )
    adapted(tmp_path, "phi3", tokenizer, pad_token_id=0)
    assert_our_tokens(tmp_path, tokenizer, "llama")
    # As in Phi-3's files, no key says that this token ends a reply.
    ends = json.loads((tmp_path / "merged/generation_config.json").read_text())["eos_token_id"]
    assert set(tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|end|>"])) <= set(ends)


def test_a_new_token_among_sentencepiece_is_refused_without_a_chat(tmp_path):
    adapted(tmp_path, "llama", from_sentencepiece(tmp_path))
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a <new> b", "completion": " c"}])
    flags = ["--model", tmp_path / "model", "--add-tokens", "<new>", "--steps", 1]
    tune("train", *flags, "--data", data, "--out", tmp_path / "a")
    command = [binary(), "export", "--adapter", "a", "--merged", "--out", "a.gguf"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert 'none before " there"' in done.stderr and not (tmp_path / "a.gguf").exists()
