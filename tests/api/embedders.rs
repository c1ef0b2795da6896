//! Embedders, against the results of sentence-transformers for the fixtures and on their own.

use candle_tune::data::{Sentence, TextPair, TextPairs};
use candle_tune::nn::{self, Pass};
use candle_tune::objective::{Contrastive, ContrastiveConfig};
use candle_tune::train::{TrainConfig, Trainer};
use candle_tune::{Checkpoint, EmbedOptions, Embedder, LoadOptions, Result, Tokenizer, adapter};
use serde_json::json;

use crate::backends::backends;
use crate::support::*;

/// With their Matryoshka sizes.
const EMBEDDERS: [(&str, &[usize]); 5] = [
    ("mean", &[]),
    ("several", &[5]),
    ("without-prompt", &[]),
    ("last-token", &[9, 4]),
    ("both-directions", &[]),
];
const ANCHORS: [&str; 4] =
    ["The cat sat.", "A fine film: warm, funny and wise.", "Is it over yet?", "rain"];

fn tokenizer(case: &str) -> Tokenizer {
    checkpoint(&format!("encoders/{case}")).tokenizer().unwrap()
}

fn trained((case, sizes): (&str, &[usize]), dropout: f64) -> (Contrastive, Vec<TextPair>) {
    let (folder, options) = (format!("encoders/{case}"), LoadOptions::new().model_dropout(dropout));
    let mut model = Embedder::load(&checkpoint(&folder), options).unwrap();
    adapter::load(&mut model, fixture(&folder).join("adapter")).unwrap();
    let pairs = TextPairs::from_file(fixture(&folder).join("data.jsonl")).unwrap();
    let config = ContrastiveConfig::new().matryoshka(sizes.to_vec());
    (Contrastive::new(model, config).unwrap(), pairs.tokenize(&tokenizer(case)).unwrap().to_vec())
}

fn read(name: &str, text: &str) -> Result<Vec<TextPair>> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), text).unwrap();
    Ok(TextPairs::from_file(folder.path().join(name))?.tokenize(&tokenizer("mean"))?.to_vec())
}

#[test]
fn vectors_loss_and_every_gradient_agree_with_sentence_transformers() {
    for (case, sizes) in EMBEDDERS {
        let (mut model, pairs) = trained((case, sizes), 0.0);
        let options = EmbedOptions::new().prompt_name("query");
        let expected = &reference(&format!("encoders/{case}"), "outputs")[""];
        for backend in [&[candle_tune::Backend::cpu()], &backends()[..]].concat() {
            nn::move_to(&mut model, &backend).unwrap();
            let vectors = model.model.embed(&tokenizer(case), ANCHORS, &options).unwrap();
            assert_close(case, &vectors.concat(), expected, 1e-5);
            assert_learns_as_the_peer(case, &model, &pairs);
        }
    }
}

#[test]
fn cached_gradients_are_those_of_one_pass_under_dropout() {
    for case in EMBEDDERS {
        let step = |config: TrainConfig| {
            let (mut model, pairs) = trained(case, 0.2);
            let mut trainer = Trainer::new(config.steps(2).lr(1e-3));
            let steps = [0, 1].map(|_| trainer.step(&mut model, &pairs).unwrap());
            steps.map(|step| [step.loss as f32, step.grad_norm as f32]).concat()
        };
        let whole = step(TrainConfig::new());
        for config in [
            TrainConfig::new().micro_batch_tokens(1),
            TrainConfig::new().batch_size(1).grad_accum(4),
            TrainConfig::new().gradient_checkpointing(true),
        ] {
            assert_close(case.0, &step(config), &whole, 1e-4);
        }
    }
}

#[test]
fn copies_of_a_text_are_not_one_anothers_negatives() {
    let model = trained(EMBEDDERS[0], 0.0).0;
    let loss = |pairs: &[[u32; 2]]| {
        let pair = |ids: &[u32; 2]| {
            let [anchor, positive] = ids.map(|id| Sentence::new(vec![id, id + 1]));
            TextPair::new(anchor, positive, [])
        };
        gradients(&model, &Vec::from_iter(pairs.iter().map(pair)), &Pass::train(0, 0)).0
    };
    // One answer to two questions, two answers to one, and a pair in both orders.
    for pairs in [[[10, 30], [20, 30]], [[10, 30], [10, 40]], [[10, 30], [30, 10]]] {
        assert_eq!(loss(&pairs), 0.0, "{pairs:?}");
    }
    let (once, twice) = ([[10, 30], [20, 40]], [[10, 30], [20, 40], [10, 30], [20, 40]]);
    assert_close("the loss", &[loss(&twice)], &[loss(&once)], 1e-5);
}

#[test]
fn retrieval_is_scored_over_all_of_the_data_whatever_the_batch_size() {
    let (model, pairs) = trained(EMBEDDERS[0], 0.0);
    let vectors = |side: usize| {
        let texts = Vec::from_iter(pairs.iter().map(|pair| &pair.sentences()[side]));
        model.model.embeddings(&texts, &Pass::eval()).unwrap()
    };
    let cosines = vectors(0).matmul(&vectors(1).t().unwrap()).unwrap().to_vec2::<f32>().unwrap();
    let place = |at: usize| cosines[at].iter().filter(|&&it| it >= cosines[at][at]).count() as f64;
    let mrr = (0..4).map(|at| place(at).recip()).sum::<f64>() / 4.0;
    assert!(mrr < 1.0);
    for size in [1, 3, 8] {
        let trainer = Trainer::new(TrainConfig::new().batch_size(size));
        let found = trainer.evaluate(&model, &pairs).unwrap();
        assert!((found.metrics.get("mrr").unwrap() - mrr).abs() < 1e-9, "{found:?}");
        assert_close("loss", &[found.loss as f32], &reference("encoders/mean", "loss")[""], 1e-5);
    }
}

#[test]
fn rows_give_pairs_or_name_their_fault() {
    let shapes = |name, text| {
        let pairs = read(name, text).unwrap();
        Vec::from_iter(pairs.iter().map(|pair| (pair.sentences().len(), pair.score())))
    };
    let listed = r#"{"query": "a", "pos": ["cat", "dog"], "neg": ["mat", "rain", ""]}"#;
    assert_eq!(shapes("a.jsonl", listed), [(4, None); 2]);
    let numbered = "anchor,positive,negative_1,negative_2\na,cat,dog,\ni,cat,dog,mat\n";
    assert_eq!(shapes("a.csv", numbered), [(3, None), (4, None)]);
    assert_eq!(shapes("a.csv", "sentence1,sentence2,score\na,i,4.5\n"), [(2, Some(4.5))]);

    assert_fails(read("a.csv", "left,right\na,i\n"), &["`left`", "`anchor`"]);
    assert_fails(read("a.csv", "anchor,positive\na,i\na, \n"), &["line 3", "`positive`"]);
    assert_fails(read("a.csv", "text1,text2,label\na,i,same\n"), &["`label`", "not a number"]);
    let fit = |text, batch_size| {
        let mut trainer = Trainer::new(TrainConfig::new().batch_size(batch_size));
        trainer.fit(&mut trained(EMBEDDERS[0], 0.0).0, &read("a.csv", text).unwrap())
    };
    assert_fails(fit("anchor,positive\na,i\ncat,dog\n", 1), &["at least 2"]);
    assert_fails(fit("text1,text2,score\na,i,1\ncat,dog,1\n", 2), &["same score"]);
}

#[test]
fn modules_that_would_give_other_vectors_are_refused() {
    let changes = [
        ("1_Pooling/config.json", json!({ "pooling_mode": "median" }), "median"),
        ("2_Dense/config.json", json!({ "activation_function": "my.Own" }), "my.Own"),
        ("2_Dense/config.json", json!({ "out_features": 12 }), "shape"),
        ("sentence_bert_config.json", json!({ "query_length": 8 }), "query_length"),
        ("config_sentence_transformers.json", json!({ "model_type": "SparseEncoder" }), "Sparse"),
    ];
    for (file, change, word) in changes {
        let folder = copy("encoders/several/model");
        edit_json(folder.path().join(file), change);
        let base = Checkpoint::open(&folder).unwrap();
        assert_fails(Embedder::load(&base, LoadOptions::new()), &[word]);
    }
}
