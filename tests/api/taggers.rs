//! Taggers, against transformers' results for the fixtures, and the files that they read.

use candle_tune::data::{Labels, ReadOptions, TaggedText, TaggedTexts};
use candle_tune::lora::{self, LoraConfig, Targets};
use candle_tune::nn::Pass;
use candle_tune::train::{Model, TrainConfig, Trainer};
use candle_tune::{LoadOptions, Result, Tagger, Tokenizer, adapter};

use crate::support::*;

fn tokenizer() -> Tokenizer {
    checkpoint("classifiers/bert").tokenizer().unwrap()
}

fn read_with(name: &str, text: &str, options: ReadOptions) -> Result<Vec<TaggedText>> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), text).unwrap();
    let texts = TaggedTexts::from_file_with(folder.path().join(name), options)?;
    Ok(texts.tokenize(&tokenizer())?.to_vec())
}

fn read(name: &str, text: &str) -> Result<Vec<TaggedText>> {
    read_with(name, text, ReadOptions::new())
}

#[test]
fn logits_loss_and_every_gradient_agree_with_peft() {
    for body in ["bert", "distilbert", "modernbert", "mpnet"] {
        let (base, case) = (checkpoint(&format!("classifiers/{body}")), format!("tag-{body}"));
        let labels = Labels::new(["O", "B-PET", "I-PET", "B-FILM"]).unwrap();
        let options = LoadOptions::new().labels(labels).model_dropout(0.0);
        let (mut model, folder) =
            (Tagger::load(&base, options).unwrap(), format!("encoders/{case}"));
        adapter::load(&mut model, fixture(&folder).join("adapter")).unwrap();
        let texts = TaggedTexts::from_file(fixture(&folder).join("data.jsonl")).unwrap();
        let texts = texts.tokenize(&base.tokenizer().unwrap()).unwrap();
        let logits = model.outputs(&Vec::from_iter(&texts), &Pass::eval()).unwrap();
        assert_close(body, &values(&logits), &reference(&folder, "outputs")[""], 1e-5);
        assert_learns_as_the_peer(&case, &model, &texts);
    }
}

#[test]
fn every_form_of_a_sentence_gives_the_same_tags() {
    let forms = [
        (
            "a.jsonl",
            r#"{"tokens": ["é", "dull", "cat", "ran"], "tags": ["O", "B-PET", "I-PET", "O"]}"#,
        ),
        ("a.jsonl", r#"{"text": "é dull cat ran", "entities": [[2, 10, "PET"]]}"#),
        (
            "a.jsonl",
            r#"{"text": "é dull cat ran", "spans": [{"start": 2, "end": 10, "label": "PET"}]}"#,
        ),
        ("a.conll", "-DOCSTART- -X- O\r\n\r\né DT O\r\ndull JJ B-PET\r\ncat NN I-PET\r\nran VB O"),
        ("a.txt", "# id = 1\né\tO\ndull\tB-PET\ncat\tI-PET\nran\tO\n\t\n\n"),
        (
            "a.csv",
            "tokens,ner_tags\n\"['é', 'dull', 'cat', 'ran']\",\"['O', 'B-PET', 'I-PET', 'O']\"\n",
        ),
    ];
    let expected = [("é", "O"), ("dull", "B-PET"), ("cat", "I-PET"), ("ran", "O")];
    for (name, text) in forms {
        let [found] = &read(name, text).unwrap()[..] else { panic!("{text}") };
        assert_eq!(Vec::from_iter(found.tags()), expected, "{text}");
    }
    let numbered = r#"{"tokens": ["é", "dull", "cat", "ran"], "ner_tags": [0, 1, 2, 0]}"#;
    assert_fails(read("a.jsonl", numbered), &["is a number", "labels"]);
    let names = ReadOptions::new().labels(Labels::new(["O", "B-PET", "I-PET"]).unwrap());
    assert_eq!(Vec::from_iter(read_with("a.jsonl", numbered, names).unwrap()[0].tags()), expected);
}

#[test]
fn a_bad_row_names_its_fault() {
    let rows = [
        (r#"{"tokens": ["a", "cat"], "tags": ["O"]}"#, "2 words"),
        (r#"{"text": "a cat", "entities": [[2, 9, "PET"]]}"#, "9"),
        (r#"{"text": "a cat", "entities": [[0, 5, "PET"], [2, 5, "CAT"]]}"#, "overlap"),
        (
            r#"{"text": "a cat", "spans": [{"start": 0, "end": 3, "label": "P", "text": "cat"}]}"#,
            "\"a c\"",
        ),
    ];
    for (row, word) in rows {
        assert_fails(read("a.jsonl", row), &["line 1", word]);
    }
    assert_fails(read("a.conll", "a O\ncat\n"), &["line 2"]);
    assert_fails(read("a.jsonl", r#"{"text": "a", "entities": [[0, 1, "B-X"]]}"#), &["`X`"]);
    for (first, second) in [("PET", "o"), ("O", "B_PET"), ("B-PET", "FILM"), ("B-PET", "B-pet")] {
        let texts = read("a.conll", &format!("a {first}\ncat {second}\n")).unwrap();
        assert_fails(Labels::of_tags(&texts), &[second, "labels"]);
    }
}

#[test]
fn a_long_text_is_learned_and_tagged_in_windows() {
    let (tokenizer, words) = (tokenizer().with_max_length(12), ["the", "cat", "ran", "rain"]);
    let words = Vec::from_iter((0..90_usize).map(|at| words[at * at % 7 % 4]));
    let tags = Vec::from_iter(words.iter().map(|&word| if word == "cat" { "B-PET" } else { "O" }));
    let texts = [TaggedText::from_words(&words, &tags, &tokenizer).unwrap()];
    assert!(texts[0].windows().len() > 9 && texts[0].windows().iter().all(|ids| ids.len() <= 12));

    let options = LoadOptions::new().labels(Labels::of_tags(&texts).unwrap()).model_dropout(0.0);
    let mut model = Tagger::load(&checkpoint("classifiers/bert"), options).unwrap();
    assert_fails(model.predict(&tokenizer, ["cat"]), &["untrained"]);
    model.fit_head(&texts).unwrap();
    lora::inject(&mut model, &LoraConfig::new(2).targets(Targets::AllLinear)).unwrap();
    let mut trainer = Trainer::new(TrainConfig::new().steps(40).lr(0.01).micro_batch_tokens(30));
    trainer.fit(&mut model, &texts).unwrap();
    let evaluation = trainer.evaluate(&model, &texts).unwrap();
    assert_eq!((evaluation.tokens, evaluation.metrics.get("f1").unwrap()), (90, 1.0));

    let text = words.join(" ");
    let found = model.predict(&tokenizer, [&text, ""]).unwrap();
    let starts = Vec::from_iter(text.match_indices("cat").map(|it| it.0));
    assert_eq!(Vec::from_iter(found[0].iter().map(|it| it.start)), starts);
    assert!(found[1].is_empty() && starts.len() > 9);
}

#[test]
fn a_name_within_an_untagged_word_is_not_learned_as_no_name() {
    let base = checkpoint("classifiers/bert");
    let labels = Labels::new(["O", "B-PET", "I-PET"]).unwrap();
    let model = Tagger::load(&base, LoadOptions::new().labels(labels)).unwrap();
    let learned = |word: &str, tag: &str| {
        let text = TaggedText::from_words(&[word], &[tag], &tokenizer()).unwrap();
        model.outputs(&[&text], &Pass::eval()).unwrap().dims()[0]
    };
    assert_eq!(learned("dull.cat", "B-PET"), 3);
    assert_eq!(learned("dull.cat", "O"), 2);
}

#[test]
fn a_new_head_starts_near_the_shares_of_the_tags_even_with_new_tokens() {
    let tokenizer = tokenizer().add_tokens(["catfish"]).unwrap();
    let words = ["the", "cat", "ran", "catfish"];
    let tags = ["O", "B-PET", "O", "O"];
    let text = |len| TaggedText::from_words(&words[..len], &tags[..len], &tokenizer).unwrap();
    let texts = [3, 4].map(text);
    let options = LoadOptions::new().labels(Labels::of_tags(&texts).unwrap()).model_dropout(0.0);
    let mut model = Tagger::load(&checkpoint("classifiers/bert"), options).unwrap();
    model.fit_head(&texts).unwrap();
    let logits = values(&model.outputs(&[&texts[0]], &Pass::eval()).unwrap());
    let odds = Vec::from_iter(logits.chunks(3).map(|row| row[1] - row[0]));
    // Five words to two, and each tag counts once more.
    assert!(odds.iter().all(|odds| (odds + 2_f32.ln()).abs() < 0.5), "{odds:?}");
    assert!(odds[1] > odds[0].max(odds[2]), "{odds:?}");
}
