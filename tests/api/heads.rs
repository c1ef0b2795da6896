//! A classifier's head: its problem types and weights beside the peer's, its start, and new labels.

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::data::{Labels, ProblemType, TextExample, Texts};
use candle_tune::lora::{self, LoraConfig};
use candle_tune::nn::Pass;
use candle_tune::train::{TrainConfig, Trainer};
use candle_tune::{Classifier, LoadOptions, Pooling};

use crate::support::*;

#[test]
fn each_problem_types_loss_and_gradients_agree_with_peft() {
    let (base, weights) = (checkpoint("classifiers/distilbert"), [0.5, 3.0, 1.0]);
    let cases = [
        ("multi-label", ProblemType::MultiLabel),
        ("multi-label-weights", ProblemType::MultiLabel),
        ("class-weights", ProblemType::SingleLabel),
        ("regression", ProblemType::Regression),
        ("ranking", ProblemType::Ranking),
    ];
    for (case, problem) in cases {
        let folder = format!("encoders/{case}");
        let texts = Texts::from_file(fixture(&folder).join("data.jsonl")).unwrap();
        let texts = texts.tokenize(&base.tokenizer().unwrap()).unwrap();
        let labels = Labels::of_problem(&texts, problem).unwrap();
        let options = LoadOptions::new().labels(labels).model_dropout(0.0);
        let mut model = Classifier::load(&base, options).unwrap();
        adapter::load(&mut model, fixture(&folder).join("adapter")).unwrap();
        if case.ends_with("weights") {
            model.set_class_weights(weights).unwrap();
        }
        let logits = model.logits(&Vec::from_iter(&texts), &Pass::eval()).unwrap();
        assert_close(case, &values(&logits), &reference(&folder, "outputs")[""], 1e-5);
        assert_learns_as_the_peer(case, &model, &texts);
    }
}

/// Each label's texts have two tokens of their own, and one that varies.
fn texts(labels: u32) -> Vec<TextExample> {
    let text = |at: u32| {
        let label = at % labels;
        TextExample::new(vec![10 + label, 30 + label, 50 + at / labels]).with_label(label)
    };
    (0..8 * labels).map(text).collect()
}

fn accuracy(model: &Classifier, texts: &[TextExample]) -> f64 {
    Trainer::new(TrainConfig::new()).evaluate(model, texts).unwrap().accuracy.unwrap()
}

#[test]
fn a_fitted_head_is_right_before_training_and_takes_new_labels() {
    let (base, folder) = (checkpoint("encoders/several"), tempfile::tempdir().unwrap());
    let options = LoadOptions::new().pooling(Pooling::Sentence).model_dropout(0.0);
    let mut model = Classifier::load(&base, options.labels(Labels::new(0..3).unwrap())).unwrap();
    assert!(accuracy(&model, &texts(3)) < 0.7);
    model.fit_head(&texts(3)).unwrap();
    lora::inject(&mut model, &LoraConfig::new(2)).unwrap();
    assert_eq!(accuracy(&model, &texts(3)), 1.0);
    assert_fails(model.fit_head(&texts(3)), &["new head"]);

    let logits =
        |model: &Classifier| values(&model.logits(&[&texts(3)[0]], &Pass::eval()).unwrap());
    let before = logits(&model);
    assert_fails(model.add_labels([3], &texts(4)[3..4]), &["no row for", "`0`"]);
    model.add_labels([3], &texts(4)).unwrap();
    assert_close("the old outputs", &logits(&model)[..3], &before, 1e-6);
    assert!(accuracy(&model, &texts(4)) > 0.9);

    adapter::save(&model, &folder, SaveOptions::new()).unwrap();
    let mut stock = Classifier::load(&base, LoadOptions::new()).unwrap();
    assert_fails(adapter::load(&mut stock, &folder), &["pools otherwise"]);
    let options = adapter::inspect(&folder).unwrap().load_options();
    let mut reloaded = Classifier::load(&base, options).unwrap();
    adapter::load(&mut reloaded, &folder).unwrap();
    assert_eq!(logits(&reloaded), logits(&model));
}
