//! DPO, KTO and GRPO against TRL, and what does not change their steps.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use candle_tune::candle_core::{Device, safetensors};
use candle_tune::data::{Dataset, Example, Feedback, Preference, Problem, ReadOptions};
use candle_tune::lora::{self, Init, LoraConfig, Targets};
use candle_tune::nn::{self, ModuleTree, Pass};
use candle_tune::objective::{Dpo, DpoConfig, DpoLoss, Group, Grpo, GrpoConfig, Kto, KtoConfig};
use candle_tune::quant::Quantization;
use candle_tune::reward::Reward;
use candle_tune::train::{Event, FitOptions, Loss, Model, RunFolder, Step, TrainConfig, Trainer};
use candle_tune::{Backend, CausalLm, ErrorKind, Tokenizer, adapter};
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

fn tokenizer() -> Tokenizer {
    checkpoint("llama").tokenizer().unwrap()
}

fn rows(key: &str) -> Dataset {
    Dataset::from_rows(expected("objectives")[key].as_array().unwrap(), ReadOptions::new()).unwrap()
}

fn pairs() -> Vec<Preference> {
    rows("pairs").preferences(&tokenizer()).unwrap().to_vec()
}

fn marked() -> Vec<Feedback> {
    rows("marked").feedback(&tokenizer()).unwrap().to_vec()
}

fn problems() -> Vec<Problem> {
    rows("pairs").problems(&tokenizer()).unwrap().to_vec()
}

/// It differs between nearly any two completions.
fn letters() -> Reward {
    Reward::new("letters", |it| it.text.bytes().map(|byte| f64::from(byte % 7)).sum())
}

fn sampling() -> GrpoConfig {
    GrpoConfig::new([letters()]).generations(3).max_tokens(6)
}

fn grow(model: &impl ModuleTree) {
    let growth = expected("objectives")["growth"].as_f64().unwrap();
    for (name, var) in lora::parameters(model).unwrap() {
        if name.contains("lora_B") {
            var.set(&(var.as_detached_tensor() * growth).unwrap()).unwrap();
        }
    }
}

/// The policy and the reference of one of the fixture's cases.
fn started<M: Model>(case: &str, wrap: impl FnOnce(CausalLm) -> candle_tune::Result<M>) -> M {
    let is_fresh = case.contains("fresh");
    let mut model = wrap(if is_fresh { base("llama") } else { adapted("llama") }).unwrap();
    match is_fresh {
        true => drop(adapter::load(&mut model, fixture("llama/adapter")).unwrap()),
        false => grow(&model),
    }
    model
}

fn mean_and_gradients(model: &impl ModuleTree, loss: &Loss) -> (f32, Named) {
    let mean = (loss.sum() / loss.count() as f64).unwrap();
    let store = mean.backward().unwrap();
    let all = lora::parameters(model).unwrap().into_iter();
    (
        mean.to_scalar().unwrap(),
        all.map(|(name, var)| (name, values(store.get(&var).unwrap()))).collect(),
    )
}

#[track_caller]
fn assert_is_trls(case: &str, (loss, gradients): (f32, Named)) {
    let wanted = expected("objectives")["logs"][case]["loss"].as_f64().unwrap() as f32;
    assert!((loss - wanted).abs() < 2e-6 * wanted.max(1.0), "{case}: {loss}, not {wanted}");
    assert_all_close(&gradients, &reference("objectives", &format!("{case}/")), 2e-5);
}

#[track_caller]
fn assert_logs(case: &str, step: Step, names: &[(&str, &str)]) {
    for (ours, theirs) in names {
        let wanted = expected("objectives")["logs"][case][theirs].as_f64().unwrap();
        assert!(
            (step.metrics.get(ours).unwrap() - wanted).abs() < 1e-5,
            "{case}: {ours} in {step:?}"
        );
    }
}

fn one_step<M: Model>(model: &mut M, data: &[M::Example], config: TrainConfig) -> Step {
    Trainer::new(config.steps(1)).step(model, data).unwrap()
}

#[test]
fn dpo_has_trls_losses_gradients_and_rewards() {
    let usual = DpoConfig::new();
    for (case, config) in [
        ("dpo-fresh", usual),
        ("dpo-trained", usual),
        ("dpo-fresh-ipo", usual.loss(DpoLoss::Ipo).beta(0.3)),
        ("dpo-fresh-robust", usual.loss(DpoLoss::Robust).label_smoothing(0.2)),
        ("dpo-fresh-smoothed", usual.label_smoothing(0.2)),
        ("dpo-trained-sft", usual.sft_weight(0.4)),
    ] {
        let mut model = started(case, |model| Dpo::new(model, config));
        assert_is_trls(case, gradients(&model, &pairs(), &Pass::train(0, 0)));
        let names = [
            ("chosen_reward", "rewards/chosen"),
            ("rejected_reward", "rewards/rejected"),
            ("margin", "rewards/margins"),
            ("reward_accuracy", "rewards/accuracies"),
        ];
        assert_logs(case, one_step(&mut model, &pairs(), TrainConfig::new()), &names);
    }
}

#[test]
fn kto_has_trls_losses_gradients_and_rewards() {
    let weighted = KtoConfig::new().beta(0.3).desirable_weight(1.5).undesirable_weight(0.8);
    for (case, config) in [("kto-fresh", KtoConfig::new()), ("kto-trained", weighted)] {
        let mut model = started(case, |model| Kto::new(model, config));
        assert_is_trls(case, gradients(&model, &marked(), &Pass::train(0, 0)));
        let names = [
            ("desirable_reward", "rewards/chosen"),
            ("undesirable_reward", "rewards/rejected"),
            ("kl", "kl"),
        ];
        assert_logs(case, one_step(&mut model, &marked(), TrainConfig::new()), &names);
    }
}

#[test]
fn grpo_has_trls_losses_and_gradients_on_the_same_completions() {
    let clipped = sampling().beta(0.5).iterations(2).epsilon(0.05).epsilon_high(0.1);
    for (case, config) in [
        ("grpo-fresh", sampling()),
        ("grpo-fresh-kl", sampling().beta(0.5).temperature(0.7)),
        ("grpo-trained-clipped", clipped),
    ] {
        let model = started(case, |model| Grpo::new(model, &tokenizer(), config));
        let group = |(prompt, own): (&String, &serde_json::Value)| {
            let own: Vec<(Vec<u32>, f64)> = serde_json::from_value(own.clone()).unwrap();
            let prompt = tokenizer().encode(prompt).unwrap();
            Group::new(own.iter().map(|(ids, reward)| (Example::completion(&prompt, ids), *reward)))
                .unwrap()
        };
        let groups =
            Vec::from_iter(expected("objectives")["groups"].as_object().unwrap().iter().map(group));
        if case.contains("clipped") {
            model.loss_of(&groups, &Pass::eval()).unwrap();
            grow(&model);
        }
        assert_is_trls(
            case,
            mean_and_gradients(&model, &model.loss_of(&groups, &Pass::train(0, 0)).unwrap()),
        );
    }
}

/// Pairs that share a prompt, a part of one or nothing, and one whose reply begins the other.
fn branching() -> Vec<Preference> {
    let ids = |from: u32, len: u32| Vec::from_iter((from..from + len).map(|id| id * id % 89 + 3));
    let pair = |prompt: &[u32], [chosen, rejected]: [Vec<u32>; 2]| {
        Preference::new(
            Example::completion(prompt, &chosen),
            Example::completion(prompt, &rejected),
        )
    };
    vec![
        pair(&ids(0, 21), [ids(30, 9), ids(50, 2)]),
        pair(&ids(0, 13), [ids(40, 7), ids(40, 4)]),
        pair(&ids(7, 1), [ids(1, 1), ids(2, 12)]),
    ]
}

#[test]
fn a_shared_prompt_gives_the_loss_and_gradients_of_separate_sequences_in_every_family() {
    let (data, pass) = (branching(), Pass::train(0, 0));
    let backends = [Backend::cpu(), Backend::cpu().portable()];
    for (case, backend) in CASES.iter().flat_map(|case| backends.iter().map(move |it| (case, it))) {
        let mut base = base(case);
        nn::move_to(&mut base, backend).unwrap();
        let mut model = Dpo::new(base.clone(), DpoConfig::new()).unwrap();
        adapter::load(&mut model, fixture(case).join("adapter")).unwrap();
        let ratio = |example| {
            let of =
                |model: &CausalLm| model.log_probs(&[example], &pass).unwrap().sum_all().unwrap();
            (of(&model.model) - of(&base)).unwrap()
        };
        let losses = data.iter().map(|pair| {
            let margin = ((ratio(pair.chosen()) - ratio(pair.rejected())).unwrap() * -0.1).unwrap();
            (margin.exp().unwrap() + 1.0).unwrap().log().unwrap()
        });
        let apart = Loss::new(losses.reduce(|a, b| (a + b).unwrap()).unwrap(), data.len());
        let (apart, shared) = (mean_and_gradients(&model, &apart), gradients(&model, &data, &pass));
        assert_close(case, &[shared.0], &[apart.0], 2e-5);
        assert_all_close(&shared.1, &apart.1, 1e-4);
    }
}

#[test]
fn an_untrained_policy_has_exactly_its_references_log_probabilities() {
    let models = [
        candle_tune::CausalLm::load(
            &checkpoint("gpt2"),
            candle_tune::LoadOptions::new().model_dropout(0.3),
        )
        .unwrap(),
        quantized("llama", Quantization::Nf4).unwrap(),
        base("qwen3.5"),
    ];
    for (model, init) in models.iter().flat_map(|it| [(it, Init::Default), (it, Init::Pissa)]) {
        let mut model = model.clone();
        lora::inject(
            &mut model,
            &LoraConfig::new(2).targets(Targets::AllLinear).dropout(0.5).init(init),
        )
        .unwrap();
        let mut model = Dpo::new(model, DpoConfig::new()).unwrap();
        let step = one_step(&mut model, &branching(), TrainConfig::new().lr(0.01));
        assert!(step.metrics.iter().all(|(_, value)| value == 0.0), "{step:?}");
        assert!((step.loss - 2_f64.ln()).abs() < 1e-7 && step.grad_norm > 0.0);
        // The reference has stayed behind.
        let after = Trainer::new(TrainConfig::new()).evaluate(&model, &branching()).unwrap();
        assert!(after.loss < step.loss - 1e-3, "{after:?}");
    }
}

fn assert_any_split_agrees<M: Model>(model: impl Fn() -> M, data: &[M::Example]) {
    let config = TrainConfig::new().steps(4).lr(0.01).epsilon(1e-3);
    let run = |config: TrainConfig| {
        let (mut model, mut steps) = (model(), Vec::new());
        let options = FitOptions::new().on_event(|event, _| {
            if let Event::Stepped(step) = event {
                let metrics = step.metrics.iter().map(|(_, value)| value);
                steps.extend(metrics.chain([step.loss, step.grad_norm]).map(|value| value as f32));
            }
            Ok(())
        });
        Trainer::new(config).fit_with(&mut model, data, options).unwrap();
        (steps, weights(&model))
    };
    let whole = run(config.clone().batch_size(4));
    for other in [
        config.clone().batch_size(1).grad_accum(4),
        config.clone().batch_size(2).grad_accum(2).gradient_checkpointing(true),
        config.clone().batch_size(4).micro_batch_tokens(8),
    ] {
        let split = run(other);
        assert_close("the steps' figures", &split.0, &whole.0, 1e-5);
        assert_all_close(&split.1, &whole.1, 1e-5);
    }
}

#[test]
fn batches_of_any_split_give_the_same_steps() {
    let config = DpoConfig::new().sft_weight(0.5);
    assert_any_split_agrees(|| started("trained", |model| Dpo::new(model, config)), &pairs());
    assert_any_split_agrees(
        || started("trained", |model| Kto::new(model, KtoConfig::new())),
        &marked(),
    );
    let grpo = |model| Grpo::new(model, &tokenizer(), sampling().beta(0.1).iterations(2));
    assert_any_split_agrees(|| started("trained", grpo), &problems());
}

#[test]
fn a_failing_reward_leaves_a_checkpoint_from_which_the_run_ends_bit_identical() {
    let calls = Arc::new(AtomicUsize::new(0));
    let run = |folder: &TempDir, fails_at: usize, beta: f64| {
        let calls = calls.clone();
        calls.store(0, SeqCst);
        let flaky = Reward::new("flaky", move |_| {
            if calls.fetch_add(1, SeqCst) == fails_at { f64::NAN } else { 0.0 }
        });
        let config = GrpoConfig::new([letters(), flaky]).generations(3).max_tokens(6);
        let mut model =
            Grpo::new(adapted("llama"), &tokenizer(), config.iterations(2).beta(beta)).unwrap();
        let mut folder = RunFolder::resume(folder).unwrap();
        let mut trainer = Trainer::new(TrainConfig::new().batch_size(2).epochs(2).lr(0.01));
        trainer
            .fit_with(&mut model, &problems(), FitOptions::new().folder(&mut folder))
            .map(|summary| summary.steps)
    };
    let [whole, broken] = [(); 2].map(|()| TempDir::new().unwrap());
    assert_eq!(run(&whole, usize::MAX, 0.1).unwrap(), 8);
    // Each of the four rounds has sampled once.
    assert_eq!(calls.load(SeqCst), 4 * 2 * 3);
    let fault = run(&broken, 14, 0.1).unwrap_err();
    assert_eq!(fault.kind(), ErrorKind::Reward);
    assert_mentions(
        &fault.to_string(),
        &["`flaky` failed for line", "NaN", "saved after step 4 of 8"],
    );
    assert_fails(run(&broken, usize::MAX, 0.2), &["beta was 0.1, and is now 0.2"]);
    run(&broken, usize::MAX, 0.1).unwrap();
    let saved = |folder: &TempDir| {
        let tensors =
            safetensors::load(folder.path().join("adapter_model.safetensors"), &Device::Cpu)
                .unwrap();
        Named::from_iter(tensors.into_iter().map(|(name, tensor)| (name, values(&tensor))))
    };
    assert_eq!(saved(&whole), saved(&broken));
}

#[test]
fn grpo_learns_what_is_rewarded_and_nothing_without_spread() {
    let fit = |reward: Reward, steps: usize| {
        let config = GrpoConfig::new([reward]).max_tokens(3).generations(16);
        let (mut model, data) =
            (Grpo::new(base("llama"), &tokenizer(), config).unwrap(), problems());
        lora::inject(&mut model, &LoraConfig::new(8).targets(Targets::AllLinear)).unwrap();
        let (before, mut trainer) =
            (weights(&model), Trainer::new(TrainConfig::new().steps(steps).lr(0.02)));
        let summary =
            trainer.fit_with(&mut model, &data, FitOptions::new().eval_data(&data)).unwrap();
        let rewards =
            [summary.before, summary.after].map(|it| it.unwrap().metrics.get("reward").unwrap());
        (rewards, before == weights(&model))
    };
    let capitals = Reward::new("capitals", |it| {
        it.text.matches(|c: char| c.is_ascii_uppercase()).count() as f64 / 3.0
    });
    let ([before, after], _) = fit(capitals, 60);
    assert!(before < 0.3 && after > 0.7, "from {before} to {after}");
    assert_eq!(fit(Reward::new("same", |_| 0.1), 2), ([0.1; 2], true));
}

#[test]
fn the_built_in_rewards_judge_as_documented() {
    let row = json!({ "question": "How many?", "answer": "6 * 200 = 1200\n#### 1,200" });
    let problems =
        Dataset::from_rows([row], ReadOptions::new()).unwrap().problems(&tokenizer()).unwrap();
    for (name, text, tokens, wanted) in [
        ("exact-match", " 6 * 200 = 1200\n#### 1,200\n", 0, 1.0),
        ("exact_match", "1,200", 0, 0.0),
        ("final-number", "Not 5, but $1200.00.", 0, 1.0),
        ("final-number", "1200 or 5", 0, 0.0),
        ("final-number", "many", 0, 0.0),
        ("final-number", r"6*200=\(\boxed{1200}\)", 0, 1.0),
        ("final-number", r"\frac{1}{1200}", 0, 0.0),
        ("final-number", "x^1200", 0, 0.0),
        ("final-number", r"1200\pi", 0, 0.0),
        ("final-number", "1e1200", 0, 0.0),
        ("regex:^a{1,2}:$", " aa:\n", 0, 1.0),
        ("regex:^a{1,2}:$", "aaa:", 0, 0.0),
        ("valid-json", " [1, {}]", 0, 1.0),
        ("valid-json", "{} and so on", 0, 0.0),
        ("length:9", "", 9, 1.0),
        ("length:9", "", 19, 0.5),
        ("length:9", "", 4, 0.5),
        ("length", "", 3, 0.25),
    ] {
        assert_eq!(
            name.parse::<Reward>().unwrap().of(&problems[0], text, tokens).unwrap(),
            wanted,
            "{name}: {text}"
        );
    }
    for name in ["regex", "length:x", "bleu"] {
        assert_fails(name.parse::<Reward>(), &["there is no reward", "final-number"]);
    }
    assert_fails(Reward::regex("("), &["`(` is invalid"]);
}
