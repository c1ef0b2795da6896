//! Columns that matter are used or refused, and the others are listed.

use candle_tune::data::{Examples, ReadOptions};
use candle_tune::prompt::ChatTemplate;
use candle_tune::{Checkpoint, Result};
use serde_json::{Value, json};

use crate::chats::{replies, tokenizer};
use crate::data::{contents, read_with};
use crate::exclusion::{assistant, user, with};
use crate::support::*;

fn read(row: &Value, options: ReadOptions) -> Result<Examples> {
    read_with("a.jsonl", row.to_string(), &options, &tokenizer("qwen"))
}

fn forms() -> [Value; 4] {
    [
        json!({ "prompt": "And Sunday?", "response": "Twice." }),
        json!({ "prompt": [user("And Sunday?")], "completion": [assistant("Twice.")] }),
        json!({ "instruction": "And Sunday?", "output": "Twice." }),
        json!({ "messages": [user("And Sunday?"), assistant("Twice.")] }),
    ]
}

#[test]
fn system_history_and_tools_are_used_in_every_form() {
    let (system, tools) =
        (json!({ "role": "system", "content": "Ferries." }), json!([{ "name": "times" }]));
    let earlier = with(assistant("Yes."), json!({ "weight": 0 }));
    let whole = json!({ "messages": [system, user("Today?"), earlier, user("And Sunday?"), assistant("Twice.")], "tools": tools });
    let whole = contents(&read(&whole, ReadOptions::new()).unwrap());
    for history in [
        json!([["Today?", "Yes."]]),
        json!([user("Today?"), assistant("Yes.")]),
        json!("[('Today?', 'Yes.')]"),
    ] {
        for (row, name) in
            forms().into_iter().zip(["system", "system_prompt", "System", "system_message"])
        {
            let row =
                with(row, json!({ name: "Ferries.", "history": history, "tools": tools, "id": 7 }));
            let examples = read(&row, ReadOptions::new()).unwrap();
            assert_eq!(contents(&examples), whole, "{row}");
            assert_eq!(examples.unused_columns(), ["id"]);
        }
    }
    let pair = json!({ "system": "Ferries.", "prompt": "a", "completion": "b" });
    assert_fails(
        read(&pair, ReadOptions::new().chat(false)),
        &["`system`", ".chat(true)", ".ignore_columns([\"system\"])"],
    );
}

#[test]
fn a_column_that_may_matter_is_refused_unless_columns_are_named() {
    for (name, value) in [
        ("context", json!("Ann pays.")),
        ("documents", json!(["a map"])),
        ("images", json!(["a.jpg"])),
        ("history", json!("long ago")),
        ("image_file", json!("a.jpg")),
        ("thought", json!("先算二加二")),
    ] {
        let forms = forms().into_iter().chain([json!({ "text": "Twice." })]);
        for row in forms.filter(|row| name != "context" || row.get("instruction").is_none()) {
            let row = with(row, json!({ name: value }));
            assert_fails(
                read(&row, ReadOptions::new()),
                &[&format!(".ignore_columns([\"{name}\"])")],
            );
            assert_eq!(
                read(&row, ReadOptions::new().ignore_columns([name])).unwrap().unused_columns(),
                [name]
            );
        }
    }
    let row = json!({ "prompt": "Who?", "input": "Ann pays.", "completion": "Ann", "images": [] });
    assert_fails(read(&row, ReadOptions::new().skip_bad_rows(true)), &["`input`"]);
    assert_eq!(
        read(&row, ReadOptions::new().prompt_column("prompt")).unwrap().unused_columns(),
        ["input", "images"]
    );
    let unseen = json!({ "prompt": "Who?", "context": "Ann pays.", "completion": "Ann pays." });
    assert_fails(read(&unseen, ReadOptions::new()), &["`.chat(true)` `.prompt_template("]);
    let templated = ReadOptions::new().prompt_template("{context} {prompt}");
    assert_fails(
        read(&with(unseen, json!({ "system": "Be brief." })), templated),
        &["`system`", ".chat(true)"],
    );
    let repeated = json!({ "text": "Q: Who? A: Ann", "question": "Who?", "answer": "Ann" });
    assert_eq!(
        read(&repeated, ReadOptions::new()).unwrap().unused_columns(),
        ["question", "answer"]
    );
}

#[test]
fn rows_of_another_task_are_refused_where_the_task_is_a_guess() {
    let guessing = || ReadOptions::new().refuse_other_tasks(true);
    let chat = forms()[3].clone();
    for (row, task) in [
        (json!({ "text": "Fine.", "label": 1 }), ".task(Task::Classify)"),
        (json!({ "text": "a", "text_pair": "b" }), ".task(Task::Classify)"),
        (json!({ "text": "a b", "tokens": ["a", "b"], "ner_tags": [0, 1] }), "tagger"),
        (json!({ "text": "a", "positive": "b" }), "embedding"),
        (
            with(chat.clone(), json!({ "chosen": chat["messages"], "rejected": chat["messages"] })),
            "Task::Dpo",
        ),
    ] {
        assert_fails(read(&row, guessing()), &[task, ".task(Task::CausalLm)"]);
        assert_eq!(read(&row, ReadOptions::new()).unwrap().len(), 1);
    }
    let preferences = json!({ "prompt": "a", "chosen": "b", "rejected": "c" });
    assert_fails(read(&preferences, guessing()), &["Task::Dpo", ".completion_column(..)"]);
    assert_eq!(
        read(&preferences, guessing().completion_column("chosen")).unwrap().unused_columns(),
        ["rejected"]
    );
    let repeating = json!({ "prompt": "And Sunday?", "chosen": chat["messages"] });
    assert_eq!(
        contents(&read(&repeating, guessing().completion_column("chosen")).unwrap()),
        contents(&read(&chat, guessing()).unwrap())
    );
    assert!(read(&json!({ "text": "News.", "tags": ["sport"] }), guessing()).is_ok());
}

#[test]
fn a_chat_model_gets_its_template_for_plain_pairs_but_not_twice() {
    let qwen = tokenizer("qwen");
    let pair = json!({ "prompt": "Hi", "completion": "Ho" });
    let chat =
        read(&json!({ "messages": [user("Hi"), assistant("Ho")] }), ReadOptions::new()).unwrap();
    assert_eq!(contents(&read(&pair, ReadOptions::new()).unwrap()), contents(&chat));
    let spelled = |row: &Value, options| qwen.spell(read(row, options).unwrap()[0].ids()).unwrap();
    for options in [ReadOptions::new().chat(false), ReadOptions::new().join_pairs(true)] {
        assert_eq!(spelled(&pair, options), "HiHo<|im_end|>");
    }

    let prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n";
    let rendered = json!({ "prompt": prompt, "completion": "Ho<|im_end|>" });
    assert_eq!(spelled(&rendered, ReadOptions::new()), format!("{prompt}Ho<|im_end|>"));
    let text = json!({ "text": format!("{prompt}Ho<|im_end|>") });
    assert_eq!(spelled(&text, ReadOptions::new()), format!("{prompt}Ho<|im_end|>"));
    for rows in [format!("{rendered}\n{pair}"), format!("{pair}\n{rendered}")] {
        assert_fails(
            read_with("a.jsonl", rows, &ReadOptions::new(), &qwen),
            &["line 2", ".chat(false)"],
        );
    }

    let odd = json!({ "prompt": "<|im_start|> is what?", "completion": "A token." });
    let skipping = ReadOptions::new().skip_bad_rows(true);
    assert_eq!(
        contents(&read_with("a.jsonl", format!("{odd}\n{pair}"), &skipping, &qwen).unwrap()),
        contents(&chat)
    );

    // A base model that only comes with a template does not stop where that ends a turn.
    let base = copy("llama/model");
    std::fs::write(base.path().join("chat_template.jinja"), ChatTemplate::chatml().source())
        .unwrap();
    let base = Checkpoint::open(&base).unwrap().tokenizer().unwrap();
    let joined = read_with("a.jsonl", pair.to_string(), &ReadOptions::new(), &base).unwrap();
    assert_eq!(base.spell(joined[0].ids()).unwrap(), "HiHo<|endoftext|>");
}

#[test]
fn parts_may_keep_their_text_under_value() {
    let parts = |text: &str| json!([{ "type": "text", "value": text }]);
    let row = json!({ "messages": [{ "role": "user", "content": parts("Free?") }, assistant(parts("Yes."))] });
    let examples = read(&row, ReadOptions::new()).unwrap();
    assert_eq!(replies(&examples[0], &tokenizer("qwen")), ["<think></think>Yes.<|im_end|>"]);
}
