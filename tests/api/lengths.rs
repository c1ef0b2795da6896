//! By default nothing is cut, and a split keeps copies together.

use std::collections::HashSet;

use candle_tune::data::{Dataset, Example, ReadOptions};
use candle_tune::{Checkpoint, Tokenizer};
use serde_json::json;

use crate::data::{read, read_with};
use crate::support::*;

fn with_context(tokens: usize) -> Tokenizer {
    let folder = copy("llama/model");
    edit_json(folder.path().join("config.json"), json!({ "max_position_embeddings": tokens }));
    Checkpoint::open(folder.keep()).unwrap().tokenizer().unwrap()
}

#[test]
fn what_fits_the_context_is_whole_and_more_than_a_few_others_are_refused() {
    let tokenizer = with_context(2000);
    let rows = |long: usize, options: ReadOptions, tokenizer: &Tokenizer| {
        let row = |at| json!({ "prompt": " the".repeat(if at < long { 2500 } else { 1100 }), "completion": " cat" });
        read_with(
            "a.jsonl",
            (0..20).map(|at| format!("{}\n", row(at))).collect::<String>(),
            &options,
            tokenizer,
        )
    };
    let few = rows(2, ReadOptions::new(), &tokenizer).unwrap();
    assert_eq!((few.len(), few.truncated(), few.dropped()), (18, 0, 2));
    assert!(few.iter().all(|example| example.ids().len() > 1100 && example.ids().ends_with(&[0])));
    assert_mentions(&few.warnings().concat(), &["context of 2000", "line 1"]);
    assert_fails(
        rows(4, ReadOptions::new(), &tokenizer),
        &["4 of 20 rows", ".max_length(2000)", ".skip_bad_rows(true)"],
    );
    assert_eq!(rows(19, ReadOptions::new().skip_bad_rows(true), &tokenizer).unwrap().len(), 1);
    assert_eq!(
        rows(19, ReadOptions::new(), &tokenizer.with_max_length(1500)).unwrap().dropped(),
        19
    );
}

#[test]
fn a_long_text_goes_in_windows_with_nothing_lost() {
    let tokenizer = with_context(4096);
    // The first leaves one token over, and the last is tokenized in pieces.
    for words in [2048, 3000, 40_000] {
        let text = " the".repeat(words);
        let windows = Dataset::from_texts([&text]).tokenize(&tokenizer).unwrap();
        let ids = Vec::from_iter(windows.iter().flat_map(Example::ids).copied());
        assert!(ids == [tokenizer.encode(&text).unwrap(), vec![0]].concat(), "{words}");
        assert_eq!(
            (windows[0].ids().len(), windows.len(), windows.truncated()),
            (1024, ids.len().div_ceil(1024), 0)
        );
    }
    let cut = Dataset::from_texts([" the".repeat(3000)])
        .tokenize(&tokenizer.with_max_length(1024))
        .unwrap();
    assert_eq!((cut.len(), cut.truncated()), (1, 1));
}

#[test]
fn copies_of_a_row_stay_on_one_side_of_a_split() {
    let rows = |ids: Vec<u32>| {
        read(
            "a.jsonl",
            String::from_iter(
                ids.iter().map(|id| format!("{}\n", json!({ "input_ids": [1, id] }))),
            ),
        )
        .unwrap()
    };
    let ids = |examples: &[Example]| {
        HashSet::<_>::from_iter(examples.iter().map(|example| example.ids()[1]))
    };
    for seed in 0..20 {
        let mut rest = rows((0..30).chain(0..20).chain([7; 50]).collect());
        let held_out = rest.hold_out(10, seed).unwrap();
        assert!(ids(&rest).is_disjoint(&ids(&held_out)) && rest.len() + held_out.len() == 100);
        assert!((9..=10).contains(&held_out.len()), "{}", held_out.len());

        let mut other = rows((0..30).collect());
        assert_eq!(ids(&other.take_copies_of(&held_out)), ids(&held_out));
        assert_eq!(ids(&other), ids(&rest));
    }
    assert_fails(rows(vec![3; 5]).hold_out(1, 0), &["copies of one row"]);
}
