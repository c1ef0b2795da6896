//! Classifiers, against PEFT's results for the fixtures and on their own.

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::data::{Labels, ProblemType, TextExample, Texts};
use candle_tune::lora::{self, Choice, LoraConfig, Targets};
use candle_tune::nn::Pass;
use candle_tune::quant::Quantization;
use candle_tune::train::{TrainConfig, Trainer};
use candle_tune::{Checkpoint, Classifier, LoadOptions};
use serde_json::{Value, json};

use crate::support::*;

pub const CLASSIFIERS: [&str; 9] = [
    "bert",
    "roberta",
    "deberta-v3",
    "deberta-v2",
    "distilbert",
    "mpnet",
    "modernbert",
    "gpt2",
    "llama3",
];

/// The fixture folder of the case's model.
pub fn model_of(case: &str) -> String {
    if CASES.contains(&case) {
        format!("{case}/model")
    } else {
        format!("classifiers/{case}/model")
    }
}

fn open(
    folder: impl AsRef<std::path::Path>,
    options: LoadOptions,
) -> candle_tune::Result<Classifier> {
    Classifier::load(&Checkpoint::open(folder)?, options)
}

fn bare(case: &str, options: LoadOptions) -> Classifier {
    open(fixture(&model_of(case)), options).unwrap()
}

fn three_labels() -> LoadOptions {
    LoadOptions::new().labels(Labels::new(0..3).unwrap())
}

pub fn with_peft_adapter(case: &str, options: LoadOptions) -> Classifier {
    let mut model = bare(case, options);
    adapter::load(&mut model, fixture(&format!("classifiers/{case}/adapter"))).unwrap();
    model
}

pub fn texts(case: &str) -> Vec<TextExample> {
    let ids = |list: &Value| {
        serde_json::from_value::<Option<Vec<u32>>>(list.clone()).unwrap().unwrap_or_default()
    };
    let example = |row: &Value| {
        TextExample::new(ids(&row["input_ids"]))
            .with_types(ids(&row["token_type_ids"]))
            .with_label(&row["label"])
    };
    expected(&format!("classifiers/{case}"))["examples"]
        .as_array()
        .unwrap()
        .iter()
        .map(example)
        .collect()
}

pub fn scores(model: &Classifier, case: &str) -> Vec<f32> {
    values(&model.logits(&Vec::from_iter(&texts(case)), &Pass::eval()).unwrap())
}

#[test]
fn logits_loss_and_every_gradient_agree_with_peft() {
    for case in CLASSIFIERS {
        let (model, folder) = (
            with_peft_adapter(case, LoadOptions::new().model_dropout(0.0)),
            format!("classifiers/{case}"),
        );
        assert_eq!(**model.labels(), ["0", "1", "2"]);
        assert_close(case, &scores(&model, case), &reference(&folder, "logits")[""], 1e-5);
        let (loss, mut found) = gradients(&model, &texts(case), &Pass::train(0, 0));
        assert_close(case, &[loss], &[expected(&folder)["loss"].as_f64().unwrap() as f32], 1e-5);

        // A key's bias shifts all of a query's scores alike, so its gradient is only rounding.
        let mut peft = reference(&folder, "gradient.");
        for all in [&mut found, &mut peft] {
            let idle = all.extract_if(.., |name, _| name.ends_with("key.bias"));
            assert!(idle.flat_map(|(_, values)| values).all(|value| value.abs() < 1e-6));
        }
        assert_all_close(&found, &peft, 1e-4);
    }
}

#[test]
fn texts_and_pairs_get_the_tokens_of_transformers() {
    for case in &CLASSIFIERS[..7] {
        let tokenizer = Checkpoint::open(fixture(&model_of(case)))
            .unwrap()
            .tokenizer()
            .unwrap()
            .with_max_length(24);
        for row in expected(&format!("classifiers/{case}"))["texts"].as_array().unwrap() {
            let (first, second): (String, Option<String>) =
                serde_json::from_value(row["texts"].clone()).unwrap();
            let texts = second.map_or(Texts::from_texts([&first]), |second| {
                Texts::from_pairs([(&first, second)])
            });
            let found = &texts.tokenize(&tokenizer).unwrap()[0];
            assert_eq!(json!(found.ids()), row["ids"], "{case}: {}", row["texts"]);
        }
    }
    let tokenizer = Checkpoint::open(fixture(&model_of("bert"))).unwrap().tokenizer().unwrap();
    let pair = Texts::from_pairs([("a", "i")]);
    let found = &pair.tokenize(&tokenizer).unwrap()[0];
    assert_eq!(*found, TextExample::new(found.ids().into()).with_types(vec![0, 0, 0, 1, 1]));
    assert_fails(pair.tokenize(&tokenizer.with_max_length(3)), &["3 special tokens"]);
}

/// The masks cannot be PyTorch's, but each dropout must disturb the logits as much as there.
#[test]
fn each_dropout_has_the_effect_that_it_has_in_peft() {
    const DRAWS: usize = 1000;
    let example = TextExample::new((40..48).collect());
    for case in &CLASSIFIERS[..7] {
        for (setting, noise) in
            expected(&format!("classifiers/{case}"))["dropout"].as_object().unwrap()
        {
            let (base, folder) =
                (copy(&model_of(case)), copy(&format!("classifiers/{case}/adapter")));
            let keys = [
                "hidden_dropout_prob",
                "attention_probs_dropout_prob",
                "classifier_dropout",
                "cls_dropout",
                "pooler_dropout",
                "dropout",
                "attention_dropout",
                "seq_classif_dropout",
                "embedding_dropout",
            ];
            let probability = |key: &str| json!(if key == setting { 0.2 } else { 0.0 });
            edit_json(
                base.path().join("config.json"),
                keys.into_iter().map(|key| (key, probability(key))).collect(),
            );
            edit_json(
                folder.path().join("adapter_config.json"),
                json!({ "lora_dropout": probability("lora_dropout") }),
            );
            let mut model = open(&base, LoadOptions::new()).unwrap();
            adapter::load(&mut model, &folder).unwrap();

            let found =
                dropout_noise(DRAWS, |pass| values(&model.logits(&[&example; 8], pass).unwrap()));
            assert!(
                (found / noise.as_f64().unwrap() - 1.0).abs() < 0.08,
                "{case}, {setting}: {found} is not {noise}"
            );
        }
    }
}

#[test]
fn splitting_a_batch_and_recomputing_keep_the_dropout() {
    for case in CLASSIFIERS {
        let train = |config: TrainConfig| {
            let mut model = with_peft_adapter(case, LoadOptions::new().model_dropout(0.2));
            let step = Trainer::new(config.steps(1)).step(&mut model, &texts(case)).unwrap();
            ([step.loss as f32, step.grad_norm as f32], weights(&model))
        };
        let whole = train(TrainConfig::new());
        assert_eq!(train(TrainConfig::new().gradient_checkpointing(true)), whole, "{case}");
        assert_close(case, &train(TrainConfig::new().batch_size(1)).0, &whole.0, 1e-5);
    }
}

#[test]
fn every_architecture_learns_on_a_quantized_base_and_merges() {
    for case in CLASSIFIERS {
        let mut model = bare(case, three_labels().model_dropout(0.0).quantize(Quantization::Nf4));
        assert_fails(model.predict(&texts(case)), &["untrained"]);
        lora::inject(&mut model, &LoraConfig::new(2).targets(Targets::AllLinear)).unwrap();
        let mut trainer = Trainer::new(TrainConfig::new().steps(60).lr(0.02));
        trainer.fit(&mut model, &texts(case)).unwrap();
        let predictions = model.predict(&texts(case)).unwrap();
        assert_eq!(
            predictions.iter().map(|prediction| &prediction.label).collect::<Vec<_>>(),
            ["0", "1", "2", "0"],
            "{case}"
        );
        assert_close(case, &[predictions[1].scores.iter().sum()], &[1.0], 1e-6);

        let unmerged = scores(&model, case);
        lora::merge(&mut model).unwrap();
        assert_close(case, &scores(&model, case), &unmerged, 1e-5);
    }
}

#[test]
fn accuracy_and_macro_f1_count_every_class_that_occurs_or_is_guessed() {
    let mut model = bare("bert", three_labels().model_dropout(0.0));
    lora::inject(&mut model, &LoraConfig::new(2).targets(Targets::AllLinear)).unwrap();
    let mut trainer = Trainer::new(TrainConfig::new().steps(60).lr(0.02).batch_size(3));
    trainer.fit(&mut model, &texts("bert")).unwrap();
    // The guesses are 0, 1, 2, 0. Class 0 has an F1 of 4/5, class 1 of 1, and class 2 of 0.
    let relabelled: Vec<_> = texts("bert")
        .into_iter()
        .zip([0, 1, 0, 0])
        .map(|(text, label)| text.with_label(label))
        .collect();
    let evaluation = trainer.evaluate(&model, &relabelled).unwrap();
    assert_eq!(evaluation.accuracy, Some(0.75));
    assert!((evaluation.macro_f1.unwrap() - 0.6).abs() < 1e-12);
}

#[test]
fn the_head_and_a_missing_pooler_are_trained_fully_and_get_no_factors() {
    let configs = [
        LoraConfig::new(2).targets(Targets::AllLinear),
        LoraConfig::new(2).targets(Targets::names(["dense"])),
        LoraConfig::new(2).per_parameter(|name, _| {
            if name.ends_with("dense.weight") { Choice::Rank(2) } else { Choice::Frozen }
        }),
    ];
    for config in configs {
        let mut model = bare("deberta-v3", three_labels());
        lora::inject(&mut model, &config).unwrap();
        let outside: Vec<_> =
            weights(&model).into_keys().filter(|name| !name.starts_with("deberta.")).collect();
        assert_eq!(
            outside,
            ["classifier.bias", "classifier.weight", "pooler.dense.bias", "pooler.dense.weight"]
        );
    }
    let model = bare("deberta-v2", three_labels());
    for name in ["rel_embeddings", "conv"] {
        assert_fails(
            lora::plan(&model, &LoraConfig::new(2).targets(Targets::names([name]))),
            &["PEFT could not", name],
        );
    }
}

#[test]
fn an_adapter_that_lost_its_pooler_is_refused() {
    let folder = copy("classifiers/deberta-v3/adapter");
    edit_tensors(folder.path().join("adapter_model.safetensors"), |tensors| {
        tensors.retain(|name, _| !name.contains("pooler"))
    });
    let changes = json!({ "modules_to_save": ["rel_embeddings", "encoder.LayerNorm"] });
    edit_json(folder.path().join("adapter_config.json"), changes);
    let mut model = bare("deberta-v3", LoadOptions::new());
    assert_fails(
        adapter::load(&mut model, &folder),
        &["pooler.dense.weight", "pooler.dense.bias", "at random"],
    );
    assert_eq!(lora::count(&model).unwrap().trainable, 0);

    assert_fails(
        adapter::load(&mut base("gpt2"), fixture("classifiers/gpt2/adapter")),
        &["SEQ_CLS", "CAUSAL_LM"],
    );
    assert_fails(
        adapter::load(&mut bare("gpt2", LoadOptions::new()), fixture("gpt2/adapter")),
        &["SEQ_CLS", "CAUSAL_LM"],
    );
}

#[test]
fn label_names_travel_with_the_adapter() {
    let (labels, folder) = (
        Labels::new(["spam", "ham \"<b>\"", "größer", "7"]).unwrap(),
        tempfile::tempdir().unwrap(),
    );
    let mut model = bare("roberta", LoadOptions::new().labels(labels.clone()));
    lora::inject(&mut model, &LoraConfig::new(2)).unwrap();
    adapter::save(&model, &folder, SaveOptions::new()).unwrap();
    assert_eq!(adapter::inspect(&folder).unwrap().labels.as_ref(), Some(&labels));

    let mut reloaded = bare("roberta", LoadOptions::new());
    adapter::load(&mut reloaded, &folder).unwrap();
    assert_eq!(reloaded.labels(), &labels);
    assert_fails(
        Trainer::new(TrainConfig::new()).evaluate(&reloaded, &texts("roberta")),
        &["`0`", "`spam`"],
    );
    lora::remove(&mut reloaded).unwrap();
    assert_eq!((reloaded.labels().len(), scores(&reloaded, "roberta").len()), (2, 8));

    // PEFT records none, so they can be given.
    let named = Labels::new(["a", "b", "c"]).unwrap();
    assert_eq!(
        with_peft_adapter("bert", LoadOptions::new().labels(named.clone())).labels(),
        &named
    );
}

#[test]
fn a_checkpoints_own_head_keeps_its_order_and_is_replaced_for_other_labels() {
    let folder = copy(&model_of("bert"));
    edit_tensors(folder.path().join("model.safetensors"), |tensors| {
        for part in ["weight", "bias"] {
            let tensor = tensors[&format!("cls.seq_relationship.{part}")].clone();
            tensors.insert(format!("classifier.{part}"), tensor);
        }
    });
    let config = folder.path().join("config.json");
    edit_json(
        &config,
        json!({ "architectures": ["BertForSequenceClassification"], "id2label": { "0": "yes", "1": "no" } }),
    );
    let with = |names: &[&str]| {
        open(&folder, LoadOptions::new().labels(Labels::new(names).unwrap())).unwrap()
    };
    for model in
        [open(&folder, LoadOptions::new()).unwrap(), with(&["No", "YES"]), with(&["0", "1"])]
    {
        assert_eq!(**model.labels(), ["yes", "no"]);
        assert!(model.has_trained_head());
        let loss = |label| {
            Trainer::new(TrainConfig::new())
                .evaluate(&model, &[TextExample::new(vec![9]).with_label(label)])
                .unwrap()
                .loss
        };
        assert!(loss("no") == loss("1") && loss("no") != loss("yes"));
    }
    assert!(!with(&["a", "b", "c"]).has_trained_head());

    edit_json(&config, json!({ "problem_type": "multi_label_classification" }));
    assert_eq!(
        open(&folder, LoadOptions::new()).unwrap().labels().problem_type(),
        ProblemType::MultiLabel
    );
    edit_json(&config, json!({ "architectures": ["BertForTokenClassification"] }));
    assert!(!open(&folder, LoadOptions::new()).unwrap().has_trained_head());
}

#[test]
fn what_a_model_cannot_do_or_read_is_named() {
    let changes = [
        ("bert", "position_embedding_type", json!("relative_key")),
        ("roberta", "is_decoder", json!(true)),
        ("deberta-v2", "conv_groups", json!(2)),
    ];
    for (case, key, value) in changes {
        let folder = copy(&model_of(case));
        edit_json(folder.path().join("config.json"), json!({ key: value }));
        assert_fails(open(&folder, LoadOptions::new()), &[key]);
    }
    assert_fails(load(fixture(&model_of("bert"))), &["`bert`", "language model"]);

    let run = |case, example: TextExample| {
        bare(case, LoadOptions::new()).logits(&[&example], &Pass::eval())
    };
    assert_eq!(
        Checkpoint::open(fixture(&model_of("roberta"))).unwrap().context_length().unwrap(),
        Some(62)
    );
    run("roberta", TextExample::new(vec![9; 62])).unwrap();
    run("deberta-v3", TextExample::new(vec![9; 200])).unwrap();
    assert_fails(run("roberta", TextExample::new(vec![9; 63])), &["63 tokens", "holds 62"]);
    assert_fails(run("bert", TextExample::new(vec![283])), &["283"]);
    assert_fails(run("bert", TextExample::new(vec![9]).with_types(vec![2])), &["token type 2"]);
    assert_fails(run("gpt2", TextExample::new(Vec::new())), &["no tokens"]);

    let folder = copy(&model_of("deberta-v3"));
    let whole = std::fs::read(folder.path().join("spm.model")).unwrap();
    for len in (0..whole.len()).step_by(37) {
        std::fs::write(folder.path().join("spm.model"), &whole[..len]).unwrap();
        assert_fails(Checkpoint::open(&folder).unwrap().tokenizer(), &["spm.model"]);
    }
}
