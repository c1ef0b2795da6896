//! What other tools mark as not to be learned is not learned.

use candle_tune::Result;
use candle_tune::data::ReadOptions;
use serde_json::{Value, json};

use crate::chats::{replies, tokenizer};
use crate::data::{contents, read, read_with};
use crate::support::*;

pub fn with(mut object: Value, more: Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

pub fn user(text: &str) -> Value {
    json!({ "role": "user", "content": text })
}

pub fn assistant(content: impl Into<Value>) -> Value {
    json!({ "role": "assistant", "content": content.into() })
}

/// All that is learned of the rows, without the ends of turns.
fn learned(rows: &[Value], options: ReadOptions) -> Result<String> {
    let (lines, llama): (String, _) =
        (rows.iter().map(|row| format!("{row}\n")).collect(), tokenizer("llama3"));
    let examples = read_with("a.jsonl", lines, &options, &llama)?;
    Ok(examples
        .iter()
        .flat_map(|example| replies(example, &llama))
        .collect::<String>()
        .replace("<|eot_id|>", "|"))
}

fn retried(first: Value) -> Value {
    json!({ "messages": [user("Sum?"), first, user("Again."), assistant("Four.")] })
}

fn marks() -> Vec<Value> {
    let falsy = [
        "loss",
        "train",
        "trainable",
        "training",
        "learn",
        "compute_loss",
        "label",
        "Is Trainable",
        "computeLoss",
    ];
    let zero = ["weight", "loss_weight", "loss_mask", "step_loss_mask", "loss_scale"];
    let truthy = ["masked", "ignore", "skip", "exclude", "do_not_train"];
    let falsy = falsy.into_iter().flat_map(|key| [json!({ key: false }), json!({ key: "False" })]);
    let zero = zero.into_iter().flat_map(|key| [json!({ key: 0 }), json!({ key: 0.0 })]);
    falsy.chain(zero).chain(truthy.map(|key| json!({ key: true }))).collect()
}

#[test]
fn a_marked_row_message_or_part_is_not_learned() {
    for mark in marks() {
        let part = |text: &str| json!({ "type": "text", "text": text });
        let [wrong, right] =
            ["Five.", "Four."].map(|text| json!({ "messages": [user("Sum?"), assistant(text)] }));
        let [wrong_pair, right_pair] =
            ["Five.", "Four."].map(|text| json!({ "prompt": "Sum?", "completion": text }));
        let files = [
            vec![retried(with(assistant("Five."), mark.clone()))],
            vec![retried(assistant(json!([with(part("Five."), mark.clone())])))],
            vec![
                json!({ "messages": [user("Sum?"), assistant(json!([with(part("Five.\n"), mark.clone()), part("Four.")]))] }),
            ],
            vec![with(wrong, mark.clone()), right],
            vec![right_pair, with(wrong_pair, mark.clone())],
        ];
        for rows in files {
            assert_eq!(
                learned(&rows, ReadOptions::new()).unwrap().trim_start(),
                "Four.|",
                "{rows:?}"
            );
        }
    }
    for mark in [
        json!({ "train": true }),
        json!({ "weight": 1.0 }),
        json!({ "loss": null }),
        json!({ "skip": false }),
    ] {
        assert_eq!(
            learned(&[retried(with(assistant("Five."), mark))], ReadOptions::new()).unwrap(),
            "Five.|Four.|"
        );
    }
}

#[test]
fn lists_mark_messages_replies_and_characters() {
    for mask in [json!([0, 0, 0, 1]), json!([false, true]), json!("[0, 1]")] {
        let row = with(retried(assistant("Five.")), json!({ "loss_mask": mask }));
        assert_eq!(learned(&[row], ReadOptions::new()).unwrap(), "Four.|");
    }
    let short = with(retried(assistant("Five.")), json!({ "loss_mask": [0, 0, 1] }));
    assert_fails(learned(&[short], ReadOptions::new()), &["3 values", "4 messages"]);

    let span =
        |first, last, train| json!({ "begin_offset": first, "end_offset": last, "train": train });
    let details = json!({ "train_detail": [span(0, 4, false), span(5, 7, true)] });
    let row = json!({ "messages": [user("Sum?"), with(assistant("Fünf\nyes"), details)] });
    assert_eq!(learned(&[row], ReadOptions::new()).unwrap(), "\nyes|");
}

#[test]
fn masks_beside_token_ids_are_obeyed() {
    for name in ["loss_mask", "assistant_mask", "response_mask", "loss_weights", "train_mask"] {
        let row = json!({ "input_ids": [0, 5, 6, 7], "attention_mask": [0, 1, 1, 1], name: [1, 1, 0, 1] });
        assert_eq!(
            contents(&read("a.jsonl", row.to_string()).unwrap()),
            [(vec![5, 6, 7], vec![7])],
            "{name}"
        );
    }
    let unclear = json!({ "input_ids": [5, 6], "mask": [1, 0] });
    assert_fails(read("a.jsonl", unclear.to_string()), &["`mask`", ".ignore_columns([\"mask\"])"]);
    for (name, value) in [("label_ids", json!([-100, 6])), ("prompt_length", json!(1))] {
        let row = json!({ "input_ids": [5, 6], name: value });
        assert_fails(
            read("a.jsonl", row.to_string()),
            &[&format!(".ignore_columns([\"{name}\"])")],
        );
    }
}

#[test]
fn naming_or_ignoring_columns_does_not_switch_marks_off() {
    let named = ReadOptions::new().prompt_column("q").completion_column("a");
    assert_fails(learned(&[json!({ "q": "Sum?", "a": "Five.", "label": 0 })], named), &["`label`"]);
    let row =
        with(retried(with(assistant("Five."), json!({ "weight": 0 }))), json!({ "weight": 0.7 }));
    assert_eq!(learned(&[row], ReadOptions::new().ignore_columns(["weight"])).unwrap(), "Four.|");
    let row = with(retried(assistant("Five.")), json!({ "is_train": false }));
    assert_fails(learned(&[row], ReadOptions::new()), &[".ignore_columns([\"is_train\"])"]);
}

#[test]
fn a_mark_that_cannot_be_obeyed_is_refused_unless_it_is_to_be_ignored() {
    for (key, value) in [
        ("weight", json!(0.5)),
        ("mask", json!(true)),
        ("label", json!(0)),
        ("train_this_turn", json!(false)),
        ("label", json!("undesirable")),
        ("train_on_what", json!("last_assistant_message")),
        ("metadata", json!({ "train": false })),
    ] {
        let mark = json!({ key: value });
        for row in [
            retried(with(assistant("Five."), mark.clone())),
            with(retried(assistant("Five.")), mark.clone()),
        ] {
            let rows = [row];
            assert_fails(
                learned(&rows, ReadOptions::new().skip_bad_rows(true)),
                &[&format!(".ignore_columns([\"{key}\"])")],
            );
            assert_eq!(
                learned(&rows, ReadOptions::new().ignore_columns([key])).unwrap(),
                "Five.|Four.|"
            );
        }
    }
}
