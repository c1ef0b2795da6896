//! The forms of rows for DPO, KTO and GRPO.

use candle_tune::Tokenizer;
use candle_tune::data::{Dataset, Example, ReadOptions};
use candle_tune::prompt::{ChatTemplate, Request};
use serde_json::{Value, json};

use crate::support::*;

fn tokenizer() -> Tokenizer {
    checkpoint("llama").tokenizer().unwrap()
}

fn chats() -> ReadOptions {
    ReadOptions::new().chat_template(ChatTemplate::plain())
}

fn data(rows: impl IntoIterator<Item = Value>, options: ReadOptions) -> Dataset {
    Dataset::from_rows(rows, options).unwrap()
}

/// The example that supervised training makes of the row, with all after its prompt learned.
fn supervised(row: Value, options: ReadOptions) -> Vec<Vec<u32>> {
    let example = data([row], options).tokenize(&tokenizer()).unwrap()[0].clone();
    let start = example.targets().next().unwrap().0 + 1;
    vec![example.ids().into(), example.ids()[start..].into()]
}

/// Its tokens, and those that are learned.
fn tokens(example: &Example) -> Vec<Vec<u32>> {
    vec![example.ids().into(), example.targets().map(|(_, id)| id).collect()]
}

fn said(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

#[test]
fn every_form_of_a_conversation_gives_the_examples_of_its_two_completions() {
    let prompt =
        [said("system", "Be"), said("user", "Hi"), said("assistant", "Ho"), said("user", "Tea?")];
    let [yes, no] = ["Yes", "No"].map(|text| said("assistant", text));
    let [all_yes, all_no] =
        [&yes, &no].map(|reply| [&prompt[..], std::slice::from_ref(reply)].concat());
    let turn = |from: &str, value: &str| json!({ "from": from, "value": value });
    let turns = [turn("human", "Hi"), turn("gpt", "Ho"), turn("human", "Tea?")];
    let wanted = [&yes, &no]
        .map(|reply| supervised(json!({ "prompt": prompt, "completion": [reply] }), chats()));
    for row in [
        json!({ "prompt": prompt, "chosen": [yes], "rejected": [no] }),
        json!({ "prompt": prompt, "chosen": "Yes", "rejected": "No" }),
        json!({ "prompt": prompt, "chosen": all_yes, "rejected": all_no }),
        json!({ "chosen": all_yes, "rejected": all_no }),
        json!({ "chosen": all_yes, "rejected": all_no, "messages": all_yes }),
        // UltraFeedback
        json!({ "prompt": "Tea?", "chosen": all_yes, "rejected": all_no, "messages": all_yes, "score_chosen": 8.5 }),
        // ShareGPT
        json!({ "system": "Be", "conversations": turns, "chosen": turn("gpt", "Yes"), "rejected": turn("gpt", "No") }),
        json!({ "system": "Be", "history": [["Hi", "Ho"]], "question": "Tea?", "chosen_response": [yes], "rejected_response": [no] }),
        // As pandas writes lists into CSV.
        json!({ "chosen": json!(all_yes).to_string(), "rejected": json!(all_no).to_string() }),
    ] {
        let pairs = data([row.clone()], chats()).preferences(&tokenizer()).unwrap();
        assert_eq!([pairs[0].chosen(), pairs[0].rejected()].map(tokens), wanted, "{row}");
        assert!(pairs.prompt_format().unwrap().chat_template().is_some());
    }
}

#[test]
fn texts_are_joined_as_completions_and_may_hold_their_prompt() {
    let wanted = [" blue", " black"]
        .map(|it| supervised(json!({ "prompt": "é sky", "completion": it }), ReadOptions::new()));
    let explicit = json!({ "q": "sky", "chosen": " blue", "rejected": " black" });
    let pairs = data([explicit], ReadOptions::new().prompt_template("é {q}"))
        .preferences(&tokenizer())
        .unwrap();
    assert_eq!([pairs[0].chosen(), pairs[0].rejected()].map(tokens), wanted);

    let wanted = [" é", " è"]
        .map(|it| supervised(json!({ "prompt": "sky:", "completion": it }), ReadOptions::new()));
    let implicit = json!({ "chosen": "sky: é", "rejected": "sky: è" });
    let pairs = data([implicit], ReadOptions::new()).preferences(&tokenizer()).unwrap();
    assert_eq!([pairs[0].chosen(), pairs[0].rejected()].map(tokens), wanted);
}

#[test]
fn a_pair_is_dropped_whole_and_held_out_with_the_others_of_its_prompt() {
    let row = |prompt: &str, rejected: &str| json!({ "prompt": prompt, "chosen": "y", "rejected": rejected });
    let long = "z ".repeat(200);
    let rows = [
        row("a", "y"),
        row("a", &long),
        row("a", "n"),
        row("b", "n"),
        row("a", "m"),
        row("b", "m"),
    ];
    let mut pairs = data(rows, ReadOptions::new()).preferences(&tokenizer()).unwrap();
    assert_eq!((pairs.len(), pairs.dropped()), (4, 2));
    assert!(pairs.iter().all(|pair| pair.chosen().line() == pair.rejected().line()));
    let held_out = pairs.hold_out(2, 0).unwrap();
    assert_eq!(held_out[0].chosen().ids(), held_out[1].chosen().ids());
}

#[test]
fn rows_that_are_no_preferences_are_refused_by_their_cause() {
    let read = |row: Value| data([row], chats()).preferences(&tokenizer());
    let own = [said("user", "Hi"), said("assistant", "Ho")];
    let other = [said("user", "Hey"), said("assistant", "Hm")];
    assert_fails(read(json!({ "chosen": own, "rejected": other })), &["no replies to one prompt"]);
    let prompt = [said("system", "Be"), said("user", "Hi")];
    assert_fails(
        read(json!({ "prompt": prompt, "chosen": own, "rejected": own })),
        &["repeats only a part"],
    );
    assert_fails(
        read(json!({ "post": "Which?", "chosen": "The a", "rejected": "The b" })),
        &["`post`", ".prompt_column(..)"],
    );
    assert_fails(read(json!({ "chosen": "a", "rejected": "b" })), &["no `prompt`"]);
    assert_fails(
        read(json!({ "prompt": "a", "completion": "b" })),
        &["expected `chosen` and `rejected`"],
    );
    assert_fails(
        read(json!({ "prompt": "a", "chosen": "b", "rejected": null })),
        &["row 1", "`rejected` is missing"],
    );
    assert_fails(
        read(json!({ "prompt": "a", "chosen": "b", "rejected": "b" })),
        &["nothing to learn", "the same"],
    );
    assert_fails(
        read(json!({ "chosen": own, "rejected": "b" })),
        &["both be texts, or both messages"],
    );
    assert_fails(
        read(json!({ "prompt": "Tea?", "chosen": own, "rejected": own })),
        &["lacks `prompt`"],
    );
    assert_fails(
        read(json!({ "prompt": "a", "context": "c", "chosen": "b", "rejected": "d" })),
        &["never see the column `context`"],
    );
}

#[test]
fn feedback_keeps_each_label_with_its_row() {
    let row = |completion: &str, label: Value| json!({ "question": "a", "completion": completion, "label": label });
    let rows = [
        row("y", json!(true)),
        row(&"z ".repeat(200), json!(true)),
        row("n", json!(0)),
        row("m", json!("False")),
        row("j", json!(1)),
    ];
    let all = data(rows, ReadOptions::new()).feedback(&tokenizer()).unwrap();
    let labels = Vec::from_iter(all.iter().map(|it| (it.example.line().unwrap(), it.is_desirable)));
    assert_eq!(labels, [(1, true), (3, false), (4, false), (5, true)]);
    assert_fails(
        data([row("y", json!(3))], ReadOptions::new()).feedback(&tokenizer()),
        &["`label` is 3, not true or false"],
    );

    let pair = json!({ "prompt": "a", "chosen": "y", "rejected": "n" });
    let apart = data([pair], ReadOptions::new()).feedback(&tokenizer()).unwrap();
    let sides = Vec::from_iter(apart.iter().map(|it| (it.example.ids(), it.is_desirable)));
    assert_eq!(sides, [(all[0].example.ids(), true), (all[1].example.ids(), false)]);

    let messages = [
        said("user", "Hi"),
        said("assistant", "Ho"),
        said("user", "Tea?"),
        said("assistant", "No"),
    ];
    let chat = data([json!({ "messages": messages, "kto_tag": false })], chats())
        .feedback(&tokenizer())
        .unwrap();
    let last = supervised(json!({ "prompt": messages[..3], "completion": messages[3..] }), chats());
    assert_eq!((tokens(&chat[0].example), chat[0].is_desirable), (last, false));
}

#[test]
fn a_problem_is_worded_as_the_adapter_will_be_asked_and_keeps_its_row() {
    let asked = [said("system", "Be"), said("user", "Tea?")];
    let answered = [&asked[..], &[said("assistant", "4")]].concat();
    for (row, options) in [
        (json!({ "prompt": "Tea?", "answer": 4, "weight": 0, "context": [1] }), ReadOptions::new()),
        (
            json!({ "question": "Tea?", "answer": "5", "sum": "4" }),
            chats().chat(true).completion_column("sum").prompt_column("question"),
        ),
        (json!({ "question": "Tea?", "sum": "4" }), ReadOptions::new().completion_column("sum")),
        (
            json!({ "q": "Tea?", "solution": "4" }),
            ReadOptions::new().prompt_template("Q: {q}\nA: "),
        ),
        (json!({ "instruction": "Tea?", "output": "4" }), ReadOptions::new()),
        (json!({ "prompt": asked, "completion": answered[2..] }), chats()),
        (json!({ "messages": answered }), chats()),
    ] {
        let problems = data([row.clone()], options).problems(&tokenizer()).unwrap();
        let later =
            problems.prompt_format().unwrap().prompt(&tokenizer(), &Request::new().text("Tea?"));
        assert_eq!(problems[0].prompt(), &later.unwrap(), "{row}");
        assert_eq!(
            (problems[0].answer(), problems[0].row()),
            (Some("4"), row.as_object().unwrap())
        );
    }
}

#[test]
fn a_missing_answer_is_taken_from_nowhere_else() {
    let row = |answer: Value| json!({ "prompt": "a", "answer": answer, "label": 1 });
    let rows = [json!("42"), json!(" "), Value::Null].map(row);
    let problems = data(rows, ReadOptions::new()).problems(&tokenizer()).unwrap();
    assert_eq!(Vec::from_iter(problems.iter().map(|it| it.answer())), [Some("42"), None, None]);

    let turns = [said("user", "Tea?"), said("assistant", "Let me see")];
    let read = |column: &str| {
        data([json!({ column: turns, "answer": 42 })], chats()).problems(&tokenizer())
    };
    assert_eq!(read("messages").unwrap()[0].answer(), Some("42"));
    assert_fails(read("prompt"), &["`prompt` ends with the assistant's message"]);
}
