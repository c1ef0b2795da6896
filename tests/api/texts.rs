//! Files of texts to classify.

use candle_tune::Checkpoint;
use candle_tune::data::{Examples, Labels, ProblemType, ReadOptions, TextExample, Texts};

use crate::support::*;

fn read(name: &str, text: &str, options: ReadOptions) -> candle_tune::Result<Texts> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), text).unwrap();
    Texts::from_file_with(folder.path().join(name), options)
}

/// This tokenizer loses no character.
fn tokenized(texts: &Texts) -> Examples<TextExample> {
    let base = Checkpoint::open(fixture("classifiers/roberta/model")).unwrap();
    texts.tokenize(&base.tokenizer().unwrap()).unwrap()
}

/// The ids and labels.
fn contents(texts: &Texts) -> Vec<(Vec<u32>, Option<String>)> {
    tokenized(texts)
        .iter()
        .map(|example| (example.ids().into(), example.label().map(Into::into)))
        .collect()
}

#[test]
fn the_usual_columns_and_quoting_give_the_same_texts() {
    let singles = Texts::from_texts(["\"Oh\" no, 007", "NA\""]).with_labels([1, 0]).unwrap();
    let files = [
        (
            "a.jsonl",
            "{\"text\": \"\\\"Oh\\\" no, 007\", \"label\": 1}\n{\"label\": \"0\", \"text\": \"NA\\\"\"}",
        ),
        ("a.csv", "idx,Label,Sentence\r\n0,1,\"\"\"Oh\"\" no, 007\"\r\n1, 0,\"NA\"\"\""),
        ("quoted.tsv", "\treview\tlabels\n0\t\"\"\"Oh\"\" no, 007\"\t1\n1\t\"NA\"\"\"\t0\n"),
        ("bare.TSV", "A title\nsentence\tlabel\n\"Oh\" no, 007\t1\n\nNA\"\t0\n"),
    ];
    for (name, text) in files {
        assert_eq!(
            contents(&read(name, text, ReadOptions::new()).unwrap()),
            contents(&singles),
            "{name}"
        );
    }
    // An open quote that swallowed the next row, and a quoted cell that does span lines.
    for (text, expected) in
        [("\"a\t1\nb\"\t0", ["\"a", "b\""]), ("\"a\nb\"\t1\nc\t0", ["a\nb", "c"])]
    {
        let found = read("a.tsv", &format!("text\tlabel\n{text}"), ReadOptions::new()).unwrap();
        assert_eq!(
            contents(&found),
            contents(&Texts::from_texts(expected).with_labels([1, 0]).unwrap())
        );
    }

    let pairs = Texts::from_pairs([("a", "b")]).with_labels(["yes"]).unwrap();
    let named = ReadOptions::new().text_column("x").text_pair_column("y").label_column("z");
    for (header, options) in [
        ("text,text_pair,label", ReadOptions::new()),
        ("question,sentence,label", ReadOptions::new()),
        ("x,y,z", named),
    ] {
        assert_eq!(
            contents(&read("a.csv", &format!("{header}\na,b,yes"), options).unwrap()),
            contents(&pairs),
            "{header}"
        );
    }
    let ids = read(
        "a.jsonl",
        r#"{"input_ids": [0, 9, 2, 1], "attention_mask": [1, 1, 1, 0], "labels": true}"#,
        ReadOptions::new(),
    );
    assert_eq!(contents(&ids.unwrap()), [(vec![0, 9, 2], Some("true".into()))]);
}

#[test]
fn labels_are_ordered_by_value_or_by_name() {
    let labels = |labels: &[&str]| {
        Labels::of(&tokenized(&Texts::from_texts(labels.iter().map(|_| "a")).with_labels(labels)?))
    };
    assert_eq!(*labels(&["10", "2.0", "-2", "2"]).unwrap(), ["-2", "2", "10"]);
    assert_eq!(*labels(&["pos", "neg", "1", "pos"]).unwrap(), ["1", "neg", "pos"]);
    assert_eq!(*labels(&["1E+00", "0.00"]).unwrap(), ["0", "1"]);
    assert_eq!(*labels(&["007", "7"]).unwrap(), ["007", "7"]);
    assert_fails(labels(&["pos", "pos"]), &["at least two"]);
    assert_eq!(labels(&["0.5", "1"]).unwrap().problem_type(), ProblemType::Regression);
    for marker in ["-1", "-1.0", "-100", "nan", "<NA>", "None", "n/a", "-999"] {
        assert_fails(labels(&["0", "1", marker]), &[marker, ".skip_bad_rows(true)", ".labels(..)"]);
    }
    assert_fails(labels(&["0", "1", "2", "label"]), &["most labels are numbers", ".labels(..)"]);
    assert_fails(labels(&["Good", "bad", "good"]), &["`Good` and `good`", ".labels(..)"]);
}

#[test]
fn rows_without_a_label_are_skipped_on_request_and_marked_rows_always() {
    let text = "text,label,train\na,0,1\nb,-1,1\nc,,1\nd,1,0\ne,1,1";
    let lines = |options| {
        Vec::from_iter(
            tokenized(&read("a.csv", text, options).unwrap()).iter().flat_map(TextExample::line),
        )
    };
    let skipping = || ReadOptions::new().skip_bad_rows(true);
    assert_eq!(lines(ReadOptions::new()), [2, 3, 4, 6]);
    assert_eq!(lines(skipping()), [2, 6]);
    assert_eq!(lines(skipping().labels(Labels::new([-1, 0, 1]).unwrap())), [2, 3, 6]);
    assert_eq!(lines(skipping().unlabelled(true)), [2, 3, 4, 5, 6]);
}

#[test]
fn a_huge_text_gives_the_tokens_of_its_start() {
    let [huge, start] = [12_000_000, 2_000].map(|words| Texts::from_texts(["word ".repeat(words)]));
    assert_eq!(contents(&huge), contents(&start));
}

#[test]
fn files_that_cannot_be_classified_are_refused() {
    let cases = [
        ("a.csv", "title,body,label\na,b,1", ReadOptions::new(), "`title`, `body`, `label`"),
        ("a.csv", "text,kind\na,1", ReadOptions::new().label_column("class"), "no column `class`"),
        ("a.csv", "text,kind\na,1", ReadOptions::new(), "have no labels"),
        (
            "a.csv",
            "text,label\na,1",
            ReadOptions::new().text_column("label").label_column("Label"),
            "named twice",
        ),
        ("a.csv", "text,label\na,1", ReadOptions::new().prompt_column("text"), "no prompts"),
        (
            "a.jsonl",
            "{\"text\": \"a\", \"label\": 0}\n{\"text\": \"a\", \"label\": [0, 1]}",
            ReadOptions::new(),
            "line 2: the label is a list",
        ),
        (
            "a.csv",
            "text,label\na,\"[0, 1]\"\nb,[1]",
            ReadOptions::new(),
            "line 2: the label is a list",
        ),
        (
            "a.csv",
            "text,label\na,['x']\nb,['y']",
            ReadOptions::new(),
            "line 2: the label is a list",
        ),
        ("a.csv", "ID,label\n7,1", ReadOptions::new(), "the columns are `ID`"),
        ("a.csv", "hypothesis,label\na,1", ReadOptions::new(), "the columns are `hypothesis`"),
        ("a.csv", "text,label\n,1\n ,0", ReadOptions::new(), "every text is empty"),
        (
            "a.jsonl",
            "{\"text\": \"a\"}\n{\"text\": \"a\", \"text_pair\": \"b\"}",
            ReadOptions::new(),
            "line 2: this row has a pair",
        ),
        (
            "a.csv",
            "text,context,label\na,b,1",
            ReadOptions::new(),
            ".text_pair_column(\"context\")",
        ),
        ("a.csv", "tokens,ner_tags\na,b", ReadOptions::new(), "a tagger"),
        ("a.txt", "some text", ReadOptions::new(), "no columns"),
    ];
    for (name, text, options, words) in cases {
        assert_fails(
            read(name, text, options)
                .and_then(|texts| Labels::of_problem(&tokenized(&texts), ProblemType::SingleLabel)),
            &[words],
        );
    }
}
