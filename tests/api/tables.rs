//! What Arrow and pandas leave behind reads like the clean file.

use candle_tune::Result;
use candle_tune::data::{Dataset, Examples, ReadOptions};
use candle_tune::prompt::ChatTemplate;
use serde_json::{Value, json};

use crate::chats::{replies, tokenizer};
use crate::data::{contents, read_with};
use crate::support::*;

fn from_fixture(name: &str) -> Result<Examples> {
    Dataset::from_file(fixture("tables").join(name))?
        .tokenize(&tokenizer("qwen").with_max_length(999))
}

#[test]
fn every_way_to_save_a_table_of_calls_gives_the_same_examples() {
    let clean = from_fixture("clean.jsonl").unwrap();
    assert_mentions(
        &replies(&clean[0], &tokenizer("qwen"))[0],
        &[r#"{"heat": 900, "until": null}"#],
    );
    let parquet =
        ["structs.parquet", "json-typed.parquet"].into_iter().filter(|_| cfg!(feature = "parquet"));
    for name in ["padded.jsonl", "numpy.csv", "json-typed.csv"].into_iter().chain(parquet) {
        assert_eq!(contents(&from_fixture(name).unwrap()), contents(&clean), "{name}");
    }
}

#[cfg(feature = "parquet")]
#[test]
fn a_null_that_may_be_padding_is_not_guessed_at() {
    assert_fails(
        from_fixture("no-schema.parquet"),
        &["row 1", "`until` of `kiln` is null", "`tools`"],
    );
}

#[test]
fn a_null_that_the_schema_rules_out_is_dropped_only_in_a_padded_row() {
    let tools = json!([{ "name": "kiln", "parameters": { "properties": { "until": { "type": "string" } } } }]);
    let calling = json!({ "role": "assistant", "tool_calls": [{ "function": { "name": "kiln", "arguments": { "until": null } } }] });
    let padded = json!({ "role": "user", "content": "Go.", "tool_calls": null });
    for (request, arguments) in
        [(json!({ "role": "user", "content": "Go." }), r#"{"until": null}"#), (padded, "{}")]
    {
        let (row, qwen) =
            (json!({ "messages": [request, calling], "tools": tools }), tokenizer("qwen"));
        let examples = read_with("a.jsonl", row.to_string(), &ReadOptions::new(), &qwen).unwrap();
        assert_mentions(
            &replies(&examples[0], &qwen)[0],
            &[&format!(r#""arguments": {arguments}"#)],
        );
    }
}

/// What is learned of a call, where the template prints its arguments with `expression`.
fn learned_call(arguments: Value, expression: &str) -> String {
    let source = format!(
        "{{% for m in messages %}}<|im_start|>{{{{ m.content }}}}{{% for c in m.tool_calls or [] %}}{{{{ c.function.name }}}} \
         {{{{ {expression} }}}}{{% endfor %}}<|im_end|>{{% endfor %}}{{{{ '<|im_start|>' if add_generation_prompt }}}}"
    );
    let call =
        json!({ "type": "function", "function": { "name": "kiln", "arguments": arguments } });
    let row = json!({ "messages": [{ "role": "user", "content": "Warm it." }, { "role": "assistant", "tool_calls": [call] }] });
    let (options, qwen) =
        (ReadOptions::new().chat_template(ChatTemplate::new(source).unwrap()), tokenizer("qwen"));
    replies(&read_with("a.jsonl", row.to_string(), &options, &qwen).unwrap()[0], &qwen).remove(0)
}

#[test]
fn arguments_reach_a_template_in_the_form_that_it_takes() {
    let text = r#"{"heat": 900}"#;
    for given in [
        json!({ "heat": 900 }),
        json!(text),
        json!(json!(text).to_string()),
        json!("{'heat': 900}"),
    ] {
        for expression in ["c.function.arguments | tojson", "'' + c.function.arguments"] {
            assert_eq!(
                learned_call(given.clone(), expression),
                format!("kiln {text}<|im_end|>"),
                "{given} {expression}"
            );
        }
    }
    let typed = r#"{"heat":9.50}"#;
    assert_eq!(
        learned_call(json!(typed), "'' + c.function.arguments"),
        format!("kiln {typed}<|im_end|>")
    );
}

#[test]
fn lists_of_ids_may_be_written_as_numpy_prints_them() {
    let qwen = tokenizer("qwen");
    let read =
        |text: &str| contents(&read_with("a.csv", text, &ReadOptions::new(), &qwen).unwrap());
    assert_eq!(
        read("input_ids,completion_mask\n[ 5  6 17],[False False  True]"),
        [(vec![5, 6, 17], vec![17])]
    );
    assert_eq!(read("input_ids,labels\n\"array([5, 6])\",[-100.  6.]"), [(vec![5, 6], vec![6])]);
}
