//! Chat templates beside transformers, the forms of conversations, and which tokens are learned.

use candle_tune::data::{Dataset, Example, Examples, ReadOptions};
use candle_tune::prompt::{ChatTemplate, Request};
use candle_tune::{Checkpoint, Result, Tokenizer};
use serde_json::{Value, json};

use crate::data::{contents, read_with};
use crate::support::*;

pub fn tokenizer(style: &str) -> Tokenizer {
    Checkpoint::open(fixture("chats").join(style)).unwrap().tokenizer().unwrap()
}

fn from_fixture(name: &str, tokenizer: &Tokenizer) -> Result<Examples> {
    Dataset::from_file(fixture("chats").join(name))?.tokenize(tokenizer)
}

/// The text of each run of learned tokens.
pub fn replies(example: &Example, tokenizer: &Tokenizer) -> Vec<String> {
    let targets: Vec<_> = example.targets().collect();
    let runs = targets.chunk_by(|a, b| a.0 + 1 == b.0);
    runs.map(|run| tokenizer.spell(&run.iter().map(|target| target.1).collect::<Vec<_>>()).unwrap())
        .collect()
}

fn row(row: Value, options: ReadOptions) -> Result<Examples> {
    read_with("a.jsonl", row.to_string(), &options, &tokenizer("llama3"))
}

fn exchange() -> Value {
    json!([{ "role": "user", "content": "Hi" }, { "role": "assistant", "content": "007" }])
}

#[test]
fn chats_in_memory_read_like_their_file() {
    let (lines, tokenizer) =
        (std::fs::read_to_string(fixture("chats/conversations.jsonl")).unwrap(), tokenizer("qwen"));
    let mut rows =
        Vec::from_iter(lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let read = |rows: &[Value]| Dataset::from_rows(rows, ReadOptions::new())?.tokenize(&tokenizer);
    assert_eq!(
        contents(&read(&rows).unwrap()),
        contents(&from_fixture("conversations.jsonl", &tokenizer).unwrap())
    );
    rows[1] = json!({ "messages": [{ "role": "narrator", "content": "Hi" }] });
    assert_fails(read(&rows), &["row 2", "narrator"]);
    assert_fails(read(&[json!("Hi")]), &["row 1", "not a JSON object"]);
    assert_fails(read(&[]), &["the rows in memory"]);
}

#[test]
fn the_tokens_are_those_of_transformers_and_the_replies_with_their_ends_are_learned() {
    let lines = std::fs::read_to_string(fixture("chats/conversations.jsonl")).unwrap();
    for (style, end) in [("llama3", "<|eot_id|>"), ("qwen", "<|im_end|>"), ("mistral", "</s>")] {
        let (tokenizer, expected) = (tokenizer(style), expected(&format!("chats/{style}")));
        let examples = from_fixture("conversations.jsonl", &tokenizer).unwrap();
        for (index, line) in lines.lines().enumerate() {
            let own =
                Vec::from_iter(examples.iter().filter(|example| example.line() == Some(index + 1)));
            if (style, index) == ("mistral", 1) {
                // transformers' text lacks the system message, which this template shows only while it asks.
                let texts = own.iter().map(|example| tokenizer.spell(example.ids()).unwrap());
                let earlier = ["", "[INST] Hi [/INST] Hi</s>"];
                assert_eq!(
                    Vec::from_iter(texts),
                    earlier.map(|earlier| format!("<s>{earlier}[INST] Hi\n\nHi [/INST] Hi</s>"))
                );
                continue;
            }
            let [example] = own[..] else { panic!("{style}: {line} gives {own:?}") };
            assert_eq!(json!(example.ids()), expected["ids"][index], "{style}: {line}");
            let messages = serde_json::from_str::<Value>(line).unwrap()["messages"]
                .as_array()
                .unwrap()
                .clone();
            let reply = |(at, message): (usize, &Value)| {
                let opening = if style == "qwen" && at + 1 == messages.len() {
                    "<think></think>"
                } else {
                    ""
                };
                (message["role"] == "assistant")
                    .then(|| format!("{opening}{}{end}", message["content"].as_str().unwrap()))
            };
            assert_eq!(
                replies(example, &tokenizer),
                Vec::from_iter(messages.iter().enumerate().filter_map(reply)),
                "{style}"
            );
        }
        let prompt = examples
            .prompt_format()
            .unwrap()
            .prompt(&tokenizer, &Request::new().system("Be kind.").text("Hi"));
        assert_eq!(json!(prompt.unwrap().ids()), expected["request"], "{style}");
    }
}

#[test]
fn tool_calls_are_learned_and_their_results_are_not() {
    let qwen = tokenizer("qwen");
    let examples = from_fixture("tools.jsonl", &qwen).unwrap();
    assert_eq!(json!(examples[0].ids()), expected("chats/qwen")["ids"][4]);
    let call = r#"<tool_call>{"name": "weather", "arguments": {"city": "Zürich", "days": 2, "step": 0.5}}</tool_call><|im_end|>"#;
    assert_eq!(replies(&examples[0], &qwen), [call, "<think></think>It is sunny.<|im_end|>"]);

    let mut openai = read_json(fixture("chats/tools.jsonl"));
    openai["messages"][1]["content"] = Value::Null;
    let arguments = &mut openai["messages"][1]["tool_calls"][0]["function"]["arguments"];
    *arguments = arguments.to_string().into();
    assert_eq!(
        contents(&read_with("a.jsonl", openai.to_string(), &ReadOptions::new(), &qwen).unwrap()),
        contents(&examples)
    );
    assert_fails(
        from_fixture("tools.jsonl", &tokenizer("llama3")),
        &["line 1", "leaves out `tools`"],
    );
    assert_fails(
        row(openai, ReadOptions::new().ignore_columns(["tools"])),
        &["line 1", "leaves out the call of `weather`"],
    );
    assert_fails(
        from_fixture("tools.jsonl", &tokenizer("mistral")),
        &["line 1", "The roles must take turns."],
    );
}

#[test]
fn every_form_of_a_conversation_gives_the_same_example() {
    let usual = || ReadOptions::new();
    let clean = contents(&row(json!({ "messages": exchange() }), usual()).unwrap());
    let forms = [
        (
            json!({ "conversations": [{ "from": "human", "value": "Hi" }, { "from": "gpt", "value": "007" }] }),
            usual(),
            "ShareGPT",
        ),
        (json!({ "Messages": exchange().to_string() }), usual(), "conversations"),
        (json!({ "prompt": [exchange()[0]], "completion": "007" }), usual(), "prompt"),
        (
            json!({ "prompt": json!([exchange()[0]]).to_string(), "completion": json!([exchange()[1]]).to_string() }),
            usual(),
            "prompt",
        ),
        (json!({ "chat": exchange() }), usual().messages_column("chat"), "`chat`"),
        (
            json!({ "messages": [{ "role": "User", "content": [{ "type": "text", "text": "Hi" }] }, exchange()[1]] }),
            usual(),
            "conversations",
        ),
        (json!({ "prompt": [exchange()[0]], "completion": [exchange()[1]] }), usual(), "prompt"),
        (json!({ "prompt": "Hi", "completion": "007" }), usual().chat(true), "prompt"),
        (json!({ "instruction": "Hi", "output": "007" }), usual(), "Alpaca"),
    ];
    for (given, options, form) in forms {
        let examples = row(given, options).unwrap();
        assert_eq!(contents(&examples), clean, "{form}");
        assert_mentions(examples.form(), &[form, "chat template"]);
    }
    let weighted = json!({ "messages": [exchange()[0], { "role": "assistant", "content": "No", "weight": 0 }, exchange()[0], exchange()[1]] });
    assert_eq!(
        replies(&row(weighted, usual()).unwrap()[0], &tokenizer("llama3")),
        ["007<|eot_id|>"]
    );
}

#[test]
fn generation_tags_change_nothing_and_the_plain_template_ends_a_reply() {
    let with = |template| {
        row(json!({ "messages": exchange() }), ReadOptions::new().chat_template(template)).unwrap()
    };
    let source = "{% for m in messages %}{{ m.role }}\n{% if m.role == 'assistant' %}OPEN{{ m.content }}<|eot_id|>SHUT{% else %}{{ m.content }}<|eot_id|>{% endif %}{% endfor %}\
        {{ 'assistant\\n' if add_generation_prompt }}";
    let [bare, tagged] =
        [["", ""], ["{% generation %}", "{%- endgeneration %}"]].map(|[open, shut]| {
            with(ChatTemplate::new(source.replace("OPEN", open).replace("SHUT", shut)).unwrap())
        });
    assert_eq!(contents(&bare), contents(&tagged));
    assert_eq!(replies(&bare[0], &tokenizer("llama3")), ["007<|eot_id|>"]);
    assert_eq!(
        replies(&with(ChatTemplate::plain())[0], &tokenizer("llama3")),
        [" 007<|end_of_text|>"]
    );
}

#[test]
fn faults_of_conversations_and_templates_are_named() {
    let cases = [
        (json!([exchange()[0]]), "the assistant never speaks"),
        (
            json!([{ "role": "robot", "content": "a" }]),
            "message 1 of `messages`: the role \"robot\"",
        ),
        (
            json!([exchange()[0], { "role": "assistant" }]),
            "message 2 of `messages`: its `content` is missing",
        ),
        (json!([{ "role": "user", "content": [{ "type": "image" }] }]), "of type \"image\""),
    ];
    for (messages, words) in cases {
        assert_fails(row(json!({ "messages": messages }), ReadOptions::new()), &[words]);
    }
    let with = |source: &str| {
        row(
            json!({ "messages": exchange() }),
            ReadOptions::new().chat_template(ChatTemplate::new(source)?).skip_bad_rows(true),
        )
    };
    assert_fails(with("{% for m in messages %}"), &["not valid Jinja"]);
    assert_fails(with("Hello"), &["does not show the assistant's messages"]);
    assert_fails(
        with(
            "{% for a in range(9999) %}{% for b in range(9999) %}{% for c in range(9999) %}{% endfor %}{% endfor %}{% endfor %}",
        ),
        &["limit on its work"],
    );
    assert_fails(
        with(
            "{% set n = namespace(t='a') %}{% for a in range(60) %}{% set n.t = n.t + n.t %}{% endfor %}",
        ),
        &["limit on its work"],
    );
    for growth in [
        "n.t + n.t",
        "n.t * 2",
        "(n.t + n.t) | list",
        "n.t[:] + n.t[:]",
        "[n.t, n.t]",
        "(n.t, n.t)",
        "{'a': n.t, 'b': n.t}",
        "dict(a=n.t, b=n.t)",
        "[n.t, n.t] | sum(start=[])",
    ] {
        let source = format!(
            "{{% set n = namespace(t=[1]) %}}{{% for a in range(60) %}}{{% set n.t = {growth} %}}{{% endfor %}}{{{{ n.t }}}}"
        );
        assert_fails(with(&source), &["the chat template"]);
    }
    for source in [
        "{% set n = namespace(t=[]) %}{% for a in range(90000) %}{% set n.t = [n.t] %}{% endfor %}",
        "{% macro f(t, k) %}{{ f([t, t], k - 1) if k else t }}{% endmacro %}{{ f([1, 1, 1, 1] * 9999, 9) }}",
    ] {
        assert_fails(with(source), &["limit on its work"]);
    }
    assert_fails(
        with("{% for m in messages %}{{ m.content }}{% endfor %}"),
        &["could not learn to stop"],
    );
    assert_fails(
        crate::data::read("a.jsonl", json!({ "messages": exchange() }).to_string()),
        &["no chat template", "`plain`"],
    );
}

#[test]
fn nulls_in_a_call_stay_and_a_result_within_a_reply_is_not_learned() {
    let (mut given, qwen) = (read_json(fixture("chats/tools.jsonl")), tokenizer("qwen"));
    given["messages"][1]["tool_calls"][0]["function"]["arguments"] = json!({ "days": null });
    let read = |options| read_with("a.jsonl", given.to_string(), &options, &qwen);
    let usual = read(ReadOptions::new()).unwrap();
    assert_mentions(&replies(&usual[0], &qwen)[0], &[r#"{"days": null}"#]);
    assert!(usual.warnings().is_empty(), "{:?}", usual.warnings());

    let source = "{{ tools }}{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}<|im_start|>{% elif m.tool_calls %}{{ m.tool_calls[0].function.name }}: {{ messages[2].content if messages[2] }}<|im_end|>\
        {% elif m.role == 'assistant' %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}";
    let inline = read(ReadOptions::new().chat_template(ChatTemplate::new(source).unwrap()));
    let learned =
        Vec::from_iter(inline.unwrap().iter().flat_map(|example| replies(example, &qwen)));
    assert_eq!(learned, ["weather: <|im_end|>", "It is sunny.<|im_end|>"]);

    let echoing = source.replace("messages[2].content if messages[2]", "messages[0].content");
    let echoed = read(ReadOptions::new().chat_template(ChatTemplate::new(echoing).unwrap()));
    assert_fails(echoed, &["line 1", "the chat template", "message 2"]);
}
