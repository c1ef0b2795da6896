"""Real chat templates beside transformers, and a run's files in the programs that read them."""

import json
from pathlib import Path

import pytest
import torch
import trl
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM
from support import FIXTURES, ROOT, SMOL, tune, write_jsonl
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

CHATS, INSTRUCT = FIXTURES / "chats", f"{SMOL}-Instruct"
ROWS = [json.loads(line) for line in (CHATS / "conversations.jsonl").read_text().splitlines()]
TOOLS = json.loads((CHATS / "tools.jsonl").read_text())
# TRL ships the templates of many models as they were published.
TEMPLATES = Path(trl.__file__).parent / "chat_templates"
NO_THOUGHT = "<|channel>thought\n<channel|>"


def shown(model, rows, tmp_path, *flags):
    data = write_jsonl(tmp_path / "data.jsonl", rows)
    return tune("preview", "--model", model, "--data", data, "--show", 99, *flags)["shown"]


def replies(row):
    return [message["content"] for message in row["messages"] if message["role"] == "assistant"]


def test_smollm2s_own_template(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(INSTRUCT)
    for row, ours in zip(ROWS, shown(INSTRUCT, ROWS, tmp_path), strict=True):
        assert ours["input_ids"] == tokenizer.apply_chat_template(row["messages"])["input_ids"]
        learned = tokenizer.decode([label for label in ours["labels"] if label != -100])
        assert learned == "".join(reply + "<|im_end|>" for reply in replies(row))


@pytest.mark.parametrize(
    ("name", "style", "end", "has_tools"),
    [
        ("llama3", "llama3", "<|eot_id|>", False),
        ("llama3_1", "llama3", "<|eot_id|>", True),
        ("llama3_2", "llama3", "<|eot_id|>", True),
        ("qwen2_5", "qwen", "<|im_end|>", True),
        ("qwen3", "qwen", "<|im_end|>", True),
        ("mistral", "mistral", "</s>", False),
    ],
)
@pytest.mark.parametrize("tagged", ["", "_training"])
def test_published_templates(name, style, end, has_tools, tagged, tmp_path):
    template = TEMPLATES / f"{name}{tagged}.jinja"
    tokenizer = AutoTokenizer.from_pretrained(CHATS / style)
    tokenizer.chat_template = template.read_text()
    rows = [*ROWS, *[TOOLS] * has_tools]
    if (name, tagged) == ("mistral", ""):
        # Its whole text loses the system message, which the next test covers.
        rows = [row for row in rows if row["messages"][0]["role"] != "system"]
    found = shown(CHATS / style, rows, tmp_path, "--chat-template", template, "--max-length", 9999)
    for row, ours in zip(rows, found, strict=True):
        theirs = tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"))
        assert ours["input_ids"] == theirs["input_ids"]
        for reply, text in zip(replies(row), ours["supervised"], strict=True):
            text = text.removeprefix("<think>\n\n</think>\n\n").removeprefix(" ")
            assert text == reply + end if reply else "Zürich" in text and text.endswith(end)


@pytest.mark.parametrize("name", ["chatml", "plain"])
def test_a_built_in_template_gives_the_same_text_in_transformers(name, tmp_path):
    system = {"role": "system", "content": "Be brief."}
    asked, call, *rest = TOOLS["messages"]
    twice = call | {"content": "One moment.", "tool_calls": 2 * call["tool_calls"]}
    rows = [*ROWS, TOOLS, TOOLS | {"messages": [system, asked, twice, *rest]}]
    model, out = FIXTURES / "llama3" / "model", tmp_path / "out"
    flags = ["--chat-template", name, "--max-length", 9999]
    found = shown(model, rows, tmp_path, *flags)
    data = ["--data", tmp_path / "data.jsonl", "--steps", 1, "--samples", 0]
    tune("train", "--model", model, *data, *flags, "--out", out)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = (out / "chat_template.jinja").read_text()
    for row, ours in zip(rows, found, strict=True):
        theirs = tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"))
        assert ours["input_ids"] == theirs["input_ids"]


def test_every_template_that_trl_ships_gives_the_text_of_transformers(tmp_path):
    # GLM's put no token after a reply, and the others take only lists of parts.
    refused = ("glm", "idefics", "llava_next", "smolvlm")
    templates = [one for one in TEMPLATES.glob("*.jinja") if not one.name.startswith(refused)]
    assert len(templates) > 150
    messages = [
        {"role": "user", "content": "Wie spät ist es?"},
        {"role": "assistant", "content": "Half past nine."},
    ]
    tokenizer = AutoTokenizer.from_pretrained(CHATS / "llama3")
    for template in templates:
        tokenizer.chat_template = template.read_text()
        flags = ["--chat-template", template, "--max-length", 9999]
        [ours] = shown(CHATS / "llama3", [{"messages": messages}], tmp_path, *flags)
        whole = tokenizer.apply_chat_template(messages, tokenize=False)
        asked = tokenizer.apply_chat_template(
            messages[:1], add_generation_prompt=True, tokenize=False
        )
        if asked.endswith(NO_THOUGHT) and not whole.startswith(asked):
            whole = asked + whole.removeprefix(asked.removesuffix(NO_THOUGHT)).rstrip()
        assert ours["text"] == whole, template
        [learned] = ours["supervised"]
        assert "Half past nine." in learned and "spät" not in learned, template


def test_a_large_gemma_4_learns_each_reply_and_call_after_its_empty_thought(tmp_path):
    template, tokenizer = (
        TEMPLATES / "gemma4_v10.jinja",
        AutoTokenizer.from_pretrained(CHATS / "llama3"),
    )
    tokenizer.chat_template = template.read_text()
    turns = [("user", "U1"), ("assistant", "A1"), ("user", "U2")]
    call = next(message for message in TOOLS["messages"] if message.get("tool_calls"))
    messages = [{"role": role, "content": text} for role, text in turns] + [call]
    row, flags = TOOLS | {"messages": messages}, ["--chat-template", template, "--max-length", 9999]
    found = tune(
        "preview",
        "--model",
        CHATS / "llama3",
        "--data",
        write_jsonl(tmp_path / "a.jsonl", [row]),
        *flags,
    )["shown"]
    for count, start, ours in zip([1, 3], ["A1", "<|tool_call>"], found, strict=True):
        asked = tokenizer.apply_chat_template(
            messages[:count], tools=row["tools"], add_generation_prompt=True, tokenize=False
        )
        [learned] = ours["supervised"]
        assert asked.endswith(NO_THOUGHT) and ours["text"].startswith(asked + learned)
        assert learned.startswith(start)


def thought(number):
    reasoning = {"reasoning_content": f"Thought {number}"}
    return {"role": "assistant", "content": f"Answer {number}", **reasoning}


@pytest.mark.parametrize(
    ("name", "style", "thinks"),
    [("qwen3", "qwen", True), ("deepseek_r1_distill", "qwen", True), ("mistral", "mistral", False)],
)
def test_each_reply_follows_the_prompt_that_transformers_gives(name, style, thinks, tmp_path):
    template = TEMPLATES / f"{name}.jinja"
    tokenizer = AutoTokenizer.from_pretrained(CHATS / style)
    tokenizer.chat_template = template.read_text()
    messages = [{"role": "system", "content": "Отвечай кратко."}]
    for number in (1, 2):
        reply = thought(number) if thinks else {"role": "assistant", "content": f"Answer {number}"}
        messages += [{"role": "user", "content": f"Question {number}"}, reply]
    found = shown(CHATS / style, [{"messages": messages}], tmp_path, "--chat-template", template)
    learned = [(ours["input_ids"], text) for ours in found for text in ours["supervised"]]
    for number, (whole, text) in zip((1, 2), learned, strict=True):
        asking = {"add_generation_prompt": True, "tokenize": False}
        prompt = tokenizer.apply_chat_template(messages[: 2 * number], **asking)
        ids = tokenizer(prompt + text, add_special_tokens=False)["input_ids"]
        assert whole[: len(ids)] == ids
        assert f"Answer {number}" in text and (f"Thought {number}" in text) == thinks


def test_chatml_on_a_base_model_learns_to_stop_also_in_peft(tmp_path):
    rows = [
        {"prompt": f"Shelf {number} is empty.", "completion": f"refill({number})"}
        for number in range(1, 41)
    ]
    data, out = write_jsonl(tmp_path / "data.jsonl", rows), tmp_path / "out"
    flags = ["--targets", "all-linear", "--lr", 2e-3, "--steps", 30, "--batch-size", 4]
    flags += ["--rank", 8, "--warmup", 0]
    tune(
        "train", "--model", SMOL, "--data", data, "--chat-template", "chatml", *flags, "--out", out
    )
    asking = ["generate", "--adapter", out, "--prompt", "Shelf 73 is empty.", "--temperature", 1]
    for seed in range(4):
        answer = tune(*asking, "--max-tokens", 20, "--seed", seed)
        assert (answer["text"], answer["stop"]) == ("refill(73)", "end_of_text")

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    text = "<|im_start|>user\nShelf 73 is empty.<|im_end|>\n<|im_start|>assistant\nrefill(73)"
    model = AutoPeftModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    with torch.no_grad():
        probabilities = model(**tokenizer(text, return_tensors="pt")).logits[0, -1].softmax(-1)
    assert probabilities[tokenizer.convert_tokens_to_ids("<|im_end|>")] > 0.99

    tuned = ["train", "--model", INSTRUCT, "--data", data, "--steps", 1, "--samples", 0]
    tune(*tuned, "--out", tmp_path / "tuned")
    config = json.loads((tmp_path / "tuned" / "adapter_config.json").read_text())
    assert not config.get("trainable_token_indices")


def test_tensorboard_and_the_hub_read_a_runs_files(tmp_path):
    data = ["--data", ROOT / "examples" / "data" / "orders.jsonl", "--eval-split", 2]
    steps = ["--steps", 3, "--warmup", 1, "--batch-size", 1, "--samples", 0]
    tune("train", "--model", SMOL, *data, *steps, "--out", tmp_path)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for key in ["loss", "learning_rate", "grad_norm", "eval_loss"]:
        tag = "eval/loss" if key == "eval_loss" else f"train/{key}"
        expected = {line["step"]: line[key] for line in lines if key in line}
        assert len(expected) >= 2
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(expected)
    card = ModelCard.load(tmp_path / "README.md").data
    assert (card.base_model, card.library_name) == (SMOL, "peft")
