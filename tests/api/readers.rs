//! Seeded properties of the readers: any rows, saved in any ordinary way, give the same tokens.

use std::io::Write;

use candle_tune::data::{Dataset, ReadOptions};
use flate2::{Compression, write::GzEncoder};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::data::{contents, read_with, tokenizer};

type Rows = Vec<(String, String)>;

fn check<S: Strategy>(strategy: S, property: impl Fn(S::Value)) {
    let config = Config {
        cases: 600,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let result = TestRunner::new(config).run(&strategy, |value| {
        property(value);
        Ok(())
    });
    result.unwrap();
}

fn rows() -> impl Strategy<Value = Rows> {
    let pieces = [
        "a", "cat", " ", ",", ";", "\t", "\n", "\"", "'", "\\", "007", "NA", "1.50", "é", "€", "{",
        "]", "#",
    ];
    let cell = || vec(select(pieces.to_vec()), 0..6).prop_map(|pieces| pieces.concat());
    vec((cell(), cell().prop_filter("a completion", |text| !text.trim().is_empty())), 1..5)
}

/// A file's name and its text.
fn container(
    rows: &Rows,
    kind: usize,
    [spaced, blank, titled, quoted]: [bool; 4],
) -> (&'static str, String) {
    let names = if spaced { [" Prompt ", "COMPLETION"] } else { ["prompt", "completion"] };
    let cell = |text: &str| if quoted && text == "1.50" { json!("@number") } else { json!(text) };
    let objects = || {
        rows.iter().map(|(prompt, completion)| json!({ names[0]: cell(prompt), "id": 1, names[1]: cell(completion) }))
    };
    let end = if blank { "\n\n" } else { "\n" };
    let lines = || objects().map(|object| object.to_string() + end).collect::<String>();
    let table = |separator: &str| {
        let cell =
            |text: &str| match quoted || text.contains(separator) || text.contains(['"', '\n']) {
                true => format!("\"{}\"", text.replace('"', "\"\"")),
                false => text.into(),
            };
        let lines: String = rows
            .iter()
            .map(|(prompt, completion)| cell(prompt) + separator + &cell(completion) + end)
            .collect();
        format!(
            "{}{}{end}{lines}",
            if titled { "My export\n\n" } else { "" },
            names.join(separator)
        )
    };
    let (name, text) = match kind {
        0 => ("a.jsonl", lines()),
        1 => ("a.json", lines()),
        2 => ("a.json", objects().collect::<Value>().to_string()),
        3 => ("A.JSON", format!("{:#}", objects().collect::<Value>())),
        4 => ("a.csv", table(",")),
        5 => ("a.CSV", table(";")),
        _ => ("a.tsv", table("\t")),
    };
    (name, text.replace("\"@number\"", "1.50"))
}

fn saved(text: &str, encoding: usize, [crlf, gzip]: [bool; 2]) -> Vec<u8> {
    let text = if crlf { text.replace('\n', "\r\n") } else { text.into() };
    let marked = format!("\u{feff}{text}");
    let bytes = match encoding {
        0 => text.into_bytes(),
        1 => marked.into_bytes(),
        2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        _ => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    };
    let mut zipped = GzEncoder::new(Vec::new(), Compression::fast());
    zipped.write_all(&bytes).unwrap();
    if gzip { zipped.finish().unwrap() } else { bytes }
}

fn files() -> impl Strategy<Value = (Rows, String, Vec<u8>)> {
    (rows(), 0..7_usize, any::<[bool; 4]>(), 0..4_usize, any::<[bool; 2]>()).prop_map(
        |(rows, kind, style, encoding, ways)| {
            let (name, text) = container(&rows, kind, style);
            (
                rows,
                format!("{name}{}", if ways[1] { ".gz" } else { "" }),
                saved(&text, encoding, ways),
            )
        },
    )
}

#[test]
fn every_ordinary_way_to_save_rows_gives_their_tokens() {
    let tokenizer = tokenizer();
    check(files(), |(rows, name, bytes)| {
        let found = read_with(&name, bytes, &ReadOptions::new(), &tokenizer).unwrap();
        assert_eq!(
            contents(&found),
            contents(&Dataset::from_pairs(rows).tokenize(&tokenizer).unwrap())
        );
    });
}

#[test]
fn damage_is_an_error_that_names_the_file_and_never_a_panic() {
    let tokenizer = tokenizer();
    check((files(), any::<Index>(), any::<Option<u8>>()), |((_, name, mut bytes), at, byte)| {
        let at = at.index(bytes.len());
        let must_fail = byte.is_none() && (name.ends_with(".gz") || name == "A.JSON");
        match byte {
            Some(byte) => bytes[at] = byte,
            None => bytes.truncate(at),
        }
        match read_with(&name, bytes, &ReadOptions::new(), &tokenizer) {
            Ok(_) => assert!(!must_fail, "a file that was cut off was read"),
            Err(fault) => assert!(fault.to_string().contains(&name), "{fault}"),
        }
    });
}

#[test]
fn long_running_text_has_the_tokens_of_the_whole() {
    let words = ["the", "cat", "  sat", "é€", "\n\n", "1984", "'s", "."];
    let text: String =
        (0_usize..90_000).map(|at| format!(" {}", words[at * at % 97 % words.len()])).collect();
    for tokenizer in [tokenizer(), crate::chats::tokenizer("mistral")] {
        let windows = read_with("a.txt", &text, &ReadOptions::new(), &tokenizer).unwrap();
        let ids: Vec<_> = windows.iter().flat_map(|window| window.ids()).copied().collect();
        assert!(ids == tokenizer.encode(&text).unwrap());
    }
}
