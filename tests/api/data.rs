//! Data files, and which tokens are learned.

use candle_tune::data::{Dataset, Example, Examples, ReadOptions};
use candle_tune::{Checkpoint, Result, Tokenizer};
use serde_json::json;

use crate::support::*;

const END: u32 = 0;

pub fn tokenizer() -> Tokenizer {
    checkpoint("llama").tokenizer().unwrap()
}

pub fn read_with(
    name: &str,
    content: impl AsRef<[u8]>,
    options: &ReadOptions,
    tokenizer: &Tokenizer,
) -> Result<Examples> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), content).unwrap();
    Dataset::from_file_with(folder.path().join(name), options.clone())?.tokenize(tokenizer)
}

pub fn read(name: &str, content: impl AsRef<[u8]>) -> Result<Examples> {
    read_with(name, content, &ReadOptions::new(), &tokenizer())
}

pub fn learned(example: &Example) -> Vec<u32> {
    example.targets().map(|(_, id)| id).collect()
}

pub fn contents(examples: &[Example]) -> Vec<(Vec<u32>, Vec<u32>)> {
    examples.iter().map(|example| (example.ids().to_vec(), learned(example))).collect()
}

#[test]
fn the_loss_covers_the_completion_and_one_end_token() {
    let tokenizer = tokenizer();
    let pairs = [
        ("the cat\n", "sat"),
        ("the cat\n", "sat<|endoftext|>"),
        ("sat on ", "the mat"),
        ("the<|endoftext|>", ""),
    ];
    let examples = Dataset::from_pairs(pairs).tokenize(&tokenizer).unwrap();
    let with_end = |text| [tokenizer.encode(text).unwrap(), vec![END]].concat();
    assert_eq!(contents(&examples[..1]), [(with_end("the cat\nsat"), with_end("sat"))]);
    assert_eq!(examples[1], examples[0]);
    assert_eq!(learned(&examples[2]), with_end(" the mat"), "a token across the seam is learned");
    assert_eq!((examples.len(), examples.dropped()), (3, 1));
}

#[test]
fn tokens_that_the_tokenizer_adds_appear_once_and_its_stored_limits_do_not_apply() {
    let folder = copy("llama/model");
    let special = |id: &str| json!({ "SpecialToken": { "id": id, "type_id": 0 } });
    let text = json!({ "Sequence": { "id": "A", "type_id": 0 } });
    let changes = json!({
        "truncation": { "max_length": 3, "strategy": "LongestFirst", "stride": 0 },
        "post_processor": {
            "type": "TemplateProcessing", "single": [special("s"), text, special("e")], "pair": [text],
            "special_tokens": { "s": { "id": "s", "ids": [9], "tokens": ["s"] }, "e": { "id": "e", "ids": [END], "tokens": ["e"] } },
        },
    });
    edit_json(folder.path().join("tokenizer.json"), changes);
    let framing = Checkpoint::open(&folder).unwrap().tokenizer().unwrap();
    let data = Dataset::from_pairs([("the cat sat\n", "on the mat"), ("no", " rain<|endoftext|>")]);
    let plain = contents(&data.tokenize(&tokenizer()).unwrap());
    let expected: Vec<_> =
        plain.into_iter().map(|(ids, learned)| ([vec![9], ids].concat(), learned)).collect();
    assert_eq!(contents(&data.tokenize(&framing).unwrap()), expected);
}

#[test]
fn token_ids_are_used_as_given_and_labels_are_shifted_here() {
    let examples =
        read("a.jsonl", r#"{"input_ids": [5, 6, 7, 0], "labels": [5, -100, 9, 0]}"#).unwrap();
    assert_eq!(examples[0].targets().collect::<Vec<_>>(), [(1, 9), (2, 0)]);
    for (row, ids, learned) in [
        (r#"{"input_ids": [5, 0], "position_ids": [0, 1]}"#, vec![5, 0], vec![0]),
        (r#"{"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}"#, vec![5, 6, 7], vec![7]),
        (r#"{"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0]}"#, vec![5, 6], vec![6]),
    ] {
        assert_eq!(contents(&read("a.jsonl", row).unwrap()), [(ids, learned)]);
    }
    let csv = read("a.csv", "input_ids,labels\n\"[5, 6, 7, 0]\",\"[5,-100,9,0]\"\n").unwrap();
    assert_eq!(contents(&csv), contents(&examples[..1]));
}

#[test]
fn the_maximum_length_keeps_the_start_and_appends_nothing() {
    let rows = r#"{"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}
        {"input_ids": [1, 2, 3, 4], "labels": [-100, -100, -100, 4]}
        {"input_ids": [1, 2, 3], "labels": [1, 2, 3]}"#;
    let examples =
        read_with("a.jsonl", rows, &ReadOptions::new(), &tokenizer().with_max_length(3)).unwrap();
    assert_eq!(contents(&examples), vec![(vec![1, 2, 3], vec![2, 3]); 2]);
    assert_eq!((examples.truncated(), examples.dropped()), (1, 1));
}

#[test]
fn plain_text_is_cut_into_windows_of_the_models_context() {
    let text = "the cat sat on the mat.\n\n".repeat(40);
    let windows = read("a.txt", text.replace('\n', "\r\n")).unwrap();
    assert_eq!(windows[0].ids().len(), 128);
    assert_eq!(
        windows.iter().flat_map(Example::ids).copied().collect::<Vec<_>>(),
        tokenizer().encode(&text).unwrap()
    );
}

#[test]
fn ordinary_variants_read_like_the_clean_file() {
    let clean = contents(
        &Dataset::from_pairs([("a, \"b\"\nç ", "007"), ("NA", "12")])
            .tokenize(&tokenizer())
            .unwrap(),
    );
    let csv = "prompt,completion\n\"a, \"\"b\"\"\nç \",007\nNA,12\n";
    let jsonl = "{\"prompt\": \"a, \\\"b\\\"\\nç \", \"completion\": \"007\"}\n\n{\"completion\": 12, \"id\": 2, \"prompt\": \"NA\"}";
    let utf16 = |text: &str| {
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()
    };
    let variants: [(&str, Vec<u8>); 13] = [
        ("a.csv", format!("Orders,third quarter\n{csv}").into()),
        ("a.csv", csv.replace("completion", "response").into()),
        ("a.csv", "size, prompt, completion\n5\" wide, \"a, \"\"b\"\"\nç \", 007\n, NA, 12".into()),
        ("a.csv", csv.into()),
        ("A.CSV", format!("\u{feff}{}", csv.replace('\n', "\r\n")).into()),
        ("a.csv", utf16(csv)),
        ("a.csv", " Prompt ;COMPLETION\n\"a, \"\"b\"\"\nç \";007\n;\n\nNA;12".into()),
        ("a.csv", "id\tprompt\tcompletion\t\n1\t\"a, \"\"b\"\"\nç \"\t007\t\n2\tNA\t12\n".into()),
        ("a.csv", format!("Exported orders\n\n{csv}").into()),
        ("a.csv", csv.replace("NA,", "prompt,completion\nNA,").into()),
        ("a.jsonl", jsonl.into()),
        ("a.json", format!("\u{feff}{}", jsonl.replace('\n', "\r\n")).into()),
        ("a.jsonl", utf16(jsonl)),
    ];
    for (name, content) in variants {
        assert_eq!(
            contents(&read(name, &content).unwrap()),
            clean,
            "{}",
            String::from_utf8_lossy(&content)
        );
    }
    assert_eq!(read("a.csv", "text\nimage\ntext\n").unwrap().len(), 2, "a value, not a header");
    let renamed = read_with(
        "a.csv",
        csv.replace("prompt,completion", "q,a"),
        &ReadOptions::new().prompt_column("q").completion_column("a"),
        &tokenizer(),
    );
    assert_eq!(contents(&renamed.unwrap()), clean);
}

#[test]
fn broken_files_are_refused_with_the_line_and_the_cause() {
    let cases: [(&str, &[u8], &[&str]); 28] = [
        (
            "a.csv",
            b"prompt,completion\na,b\nthe cat,\n",
            &["line 3", "`completion` is empty", ".skip_bad_rows(true)"],
        ),
        ("a.json", br#"{"text": {"0": "a", "1": "b"}}"#, &["orient=\"records\""]),
        ("a.json", br#"{"data": [{"text": "a"}]}"#, &["within `data`"]),
        ("a.csv", b"input_ids\n[1 2 ... 8 9]", &["line 2", "NumPy has shortened"]),
        ("a.csv", b"instruction,output,history\na,b,[[1]]", &["line 2", "`history`"]),
        (
            "a.jsonl",
            b"{\"text\": \"a\"}\n{\"text\": \"ab\", \"prompt\": \"a\", \"completion\": \"b\"}",
            &["line 2", "the first holds text"],
        ),
        ("a.csv", b"question,format\nWho?,text\nWhy?,text\n", &["`question`, `format`"]),
        ("a.csv", b"kind\nimage\ntext\nsound\n", &["`kind`"]),
        (
            "a.jsonl",
            b"{\"input_ids\": [1, 2], \"labels\": [1, 2]}\n{\"input_ids\": [1, 2]}",
            &["line 2", "`labels` is missing"],
        ),
        (
            "a.jsonl",
            b"{\"input_ids\": [1, 2]}\n{\"input_ids\": [1, 2], \"labels\": [1, 2]}",
            &["line 2", "first row"],
        ),
        ("a.jsonl", br#"{"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}"#, &["packed"]),
        ("a.jsonl", b" \n", &["nothing to learn", "empty"]),
        ("a.csv", b"text\n", &["no rows"]),
        ("a.jsonl", br#"{"text": ""}"#, &["nothing to learn"]),
        (
            "a.jsonl",
            br#"{"prompt": "the cat", "completion": ""}"#,
            &["nothing to learn", "every completion is empty"],
        ),
        (
            "a.jsonl",
            br#"{"input_ids": [1, 2], "labels": [1, -100]}"#,
            &["nothing to learn", "-100"],
        ),
        ("a.jsonl", b"{\"text\": \"a\"}\n\n{\"text\": \"b\"", &["line 3", "not a JSON object"]),
        ("a.jsonl", b"{\"text\": \"a\"}\n{\"txt\": \"b\"}", &["line 2", "`text` is missing"]),
        ("a.jsonl", br#"{"prompt": {"role": "user"}, "completion": "a"}"#, &["line 1", "not text"]),
        ("a.jsonl", br#"{"input_ids": [1, 2], "labels": [1]}"#, &["2 `input_ids` but 1 `labels`"]),
        ("a.jsonl", br#"{"input_ids": [1, -2], "labels": [1, 2]}"#, &["-2", "not a token id"]),
        ("a.jsonl", br#"{"input_ids": [1, 2], "labels": [1, -1]}"#, &["-1", "-100"]),
        ("a.csv", b"mr;ref\na;b\n", &["`mr`, `ref`", "`prompt` and `completion`"]),
        ("a.csv", b"text\n\"a\nb\"\n\nc,d\n", &["line 5", "2 cells"]),
        ("a.csv", b"text\na\n\"b\nc\n", &["line 3", "never closed"]),
        ("a.csv", b"text,Text\na,b\n", &["two columns"]),
        ("a.csv", b"text\ncaf\xc3\xa9\ncaf\xe9\n", &["line 3", "UTF-8"]),
        ("a.xlsx", b"PK", &[".csv, .tsv, .parquet or .txt"]),
    ];
    for (name, content, words) in cases {
        assert_fails(read(name, content), &[words, &[name]].concat());
    }
    let cut =
        Dataset::from_pairs([("the cat sat on", " it")]).tokenize(&tokenizer().with_max_length(2));
    assert_fails(cut, &["nothing to learn", "maximum length of 2"]);
}

#[test]
fn a_prompt_template_and_alpacas_rows_become_pairs() {
    let pairs = |pairs: &[(&str, &str)]| {
        contents(&Dataset::from_pairs(pairs.to_vec()).tokenize(&tokenizer()).unwrap())
    };
    let templated = |template: &str| {
        let options = ReadOptions::new().prompt_template(template).completion_column("ref");
        read_with("a.csv", "MR,id,ref\n{id},007,yes", &options, &tokenizer())
    };
    assert_eq!(contents(&templated("{{{id}}} {mr}\n").unwrap()), pairs(&[("{007} {id}\n", "yes")]));
    assert_fails(templated("{name}"), &["no column `name`"]);
    assert_fails(templated("{mr"), &["stray brace"]);
    assert_fails(templated("{mr} {ref}"), &["same column"]);

    let rows = json!([{ "instruction": "Add.", "input": "1 2", "output": 3 }, { "instruction": "Hi", "input": "", "output": "Ho" }]);
    let alpaca = read_with(
        "a.json",
        format!("{rows:#}"),
        &ReadOptions::new(),
        &tokenizer().with_max_length(999),
    )
    .unwrap();
    let ending = "Write a response that appropriately completes the request.\n\n### Instruction:\n";
    let expected = [
        format!(
            "Below is an instruction that describes a task, paired with an input that provides further context. {ending}Add.\n\n### Input:\n1 2\n\n### Response:\n"
        ),
        format!("Below is an instruction that describes a task. {ending}Hi\n\n### Response:\n"),
    ];
    let spelled = |example: &Example| {
        [example.ids(), &learned(example)].map(|ids| tokenizer().decode(ids).unwrap())
    };
    for ((example, prompt), output) in alpaca.iter().zip(expected).zip(["3", "Ho"]) {
        assert_eq!(spelled(example), [prompt + output, output.into()]);
    }
    assert_mentions(alpaca.form(), &["Alpaca"]);
}

#[test]
fn bad_rows_are_skipped_only_on_request_and_counted() {
    let skipping =
        |name, text| read_with(name, text, &ReadOptions::new().skip_bad_rows(true), &tokenizer());
    let clean = contents(&read("a.csv", "text\na\nb").unwrap());
    for (name, text) in [
        ("a.jsonl", "{\"tex\n{\"text\": \"a\"}\n{\"text\": null}\n{\"text\": \"b\"}"),
        ("a.csv", "id,text\n1\n2,a\n3,c,d\n4,b"),
    ] {
        assert_fails(read(name, text), &["line"]);
        let examples = skipping(name, text).unwrap();
        assert_eq!((contents(&examples), examples.skipped()), (clean.clone(), 2));
        assert_mentions(&examples.warnings()[0], &["first bad row is at line"]);
    }
    assert_fails(skipping("a.csv", "id,text\n1\n2"), &["every row is bad"]);
    assert_fails(skipping("a.csv", "text\na\n\"b\nc"), &["line 3", "never closed"]);
}

#[test]
fn rows_beyond_the_limits_are_refused() {
    let nested = format!("{{\"text\": \"a\", \"x\": {}}}", "[".repeat(100_000));
    assert_fails(read("a.jsonl", nested), &["line 1", "limit of 127 levels"]);
    assert_fails(
        read("a.jsonl", format!("\n{{\"text\": \"{}", "a".repeat(64 << 20))),
        &["line 2", "limit of 64 MiB"],
    );
}

#[test]
fn a_split_and_a_mixture_follow_their_seeds_and_lose_nothing() {
    let numbered = |range: std::ops::Range<u32>| {
        read(
            "a.jsonl",
            range.map(|id| format!("{}\n", json!({ "input_ids": [1, id] }))).collect::<String>(),
        )
        .unwrap()
    };
    let ids =
        |examples: &[Example]| examples.iter().map(|example| example.ids()[1]).collect::<Vec<_>>();
    let split = |seed| {
        let mut rest = numbered(0..40);
        [ids(&rest.hold_out(10, seed).unwrap()), ids(&rest)]
    };
    let mut all = split(1).concat();
    all.sort();
    assert_eq!((split(1)[0].len(), all), (10, Vec::from_iter(0..40)));
    assert_eq!(split(1), split(1));
    assert_ne!(split(1), split(2));
    assert_fails(numbered(0..3).hold_out(3, 0), &["none to train on"]);

    let mixed =
        ids(&Examples::mix([(numbered(0..30), 3.0), (numbered(100..104), 1.0)], 0).unwrap());
    let times = |id| mixed.iter().filter(|&&other| other == id).count();
    assert!(
        mixed.len() == 40
            && (0..30).all(|id| times(id) == 1)
            && (100..104).all(|id| [2, 3].contains(&times(id)))
    );
    assert_fails(Examples::mix([(numbered(0..3), 0.0)], 0), &["weight"]);
}

#[cfg(feature = "parquet")]
#[test]
fn parquet_from_pyarrow_reads_like_json() {
    let tokenizer = crate::chats::tokenizer("qwen");
    let from = |name: &str| {
        contents(
            &Dataset::from_file(fixture("chats").join(name)).unwrap().tokenize(&tokenizer).unwrap(),
        )
    };
    assert_eq!(from("conversations.parquet"), from("conversations.jsonl"));
    let bytes = std::fs::read(fixture("chats/conversations.parquet")).unwrap();
    assert_fails(read("a.parquet", &bytes[..bytes.len() / 2]), &["a.parquet", "Parquet"]);
}

#[test]
fn a_table_is_not_taken_for_running_text_unless_its_name_insists() {
    for (content, kind) in
        [("q\ta\nb\tc\n", "a table"), (r#"{"text": "a"}"#, "JSON"), ("[\n {\"a\": 1}]", "JSON")]
    {
        assert_fails(read("a.txt", content), &["looks like", kind, ".text"]);
        assert_eq!(read("a.text", content).unwrap()[0].ids(), tokenizer().encode(content).unwrap());
    }
    let unasked = read("a.csv", "prompt,completion\na,b\n,the cat").unwrap();
    assert_eq!(unasked.warnings(), ["a prompt is empty (line 3)"]);
}

#[test]
fn other_encodings_are_refused_and_right_once_they_are_named() {
    for (name, text) in [
        ("windows-1250", "Poproszę małą kawę"),
        ("windows-1254", "Teşekkürler ışık"),
        ("windows-1252", "café"),
        ("macintosh", "Très bien déjà"),
        ("shift_jis", "港はどこ"),
    ] {
        let encoding = encoding_rs::Encoding::for_label(name.as_bytes()).unwrap();
        for (file, content) in [
            ("a.csv", format!("text\n{text}")),
            ("a.jsonl", json!({ "text": text }).to_string()),
            ("a.txt", text.into()),
        ] {
            let (bytes, named) = (encoding.encode(&content).0, ReadOptions::new().encoding(name));
            assert_fails(read(file, &bytes), &["line", ".encoding("]);
            let clean = contents(&read(file, &content).unwrap());
            assert_eq!(contents(&read_with(file, bytes, &named, &tokenizer()).unwrap()), clean);
            let marked = format!("\u{feff}{content}");
            assert_eq!(contents(&read_with(file, marked, &named, &tokenizer()).unwrap()), clean);
        }
    }
    let unknown = read_with("a.txt", "a", &ReadOptions::new().encoding("ansi"), &tokenizer());
    assert_fails(unknown, &["no encoding `ansi`"]);
}
