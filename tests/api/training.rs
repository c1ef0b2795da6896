//! The laws of the trainer.

use std::collections::BTreeSet;

use candle_tune::data::Example;
use candle_tune::lora::{self, LoraConfig, Targets};
use candle_tune::nn::Pass;
use candle_tune::train::{Event, FitOptions, Model, Schedule, Step, TrainConfig, Trainer};
use candle_tune::{CausalLm, ErrorKind};

use crate::support::*;

/// GPT-2 with its own dropout and the adapter's, and adapters on the embedding and the head too.
fn noisy() -> CausalLm {
    let mut model = load(fixture("gpt2/model")).unwrap();
    lora::inject(&mut model, &LoraConfig::new(3).dropout(0.2).targets(Targets::Regex(".*".into())))
        .unwrap();
    model
}

fn steps(model: &mut CausalLm, config: TrainConfig, data: &[Example]) -> Vec<Step> {
    let mut steps = Vec::new();
    let record = |event, _: &CausalLm| {
        if let Event::Stepped(step) = event {
            steps.push(step);
        }
        Ok(())
    };
    Trainer::new(config).fit_with(model, data, FitOptions::new().on_event(record)).unwrap();
    steps
}

fn trained(change: impl FnOnce(TrainConfig) -> TrainConfig) -> Named {
    let mut model = noisy();
    steps(
        &mut model,
        change(TrainConfig::new().steps(4).batch_size(6).lr(0.01)),
        &examples("gpt2"),
    );
    weights(&model)
}

#[test]
fn checkpointing_gives_the_same_bits_with_dropout() {
    assert_eq!(trained(|config| config.gradient_checkpointing(true)), trained(|config| config));
}

#[test]
fn splitting_a_batch_keeps_its_weighting_and_its_dropout() {
    assert_all_close(
        &trained(|config| config.batch_size(2).grad_accum(3)),
        &trained(|config| config),
        1e-4,
    );
}

#[test]
fn a_batch_that_goes_in_parts_keeps_its_weighting_and_its_dropout() {
    let data: Vec<_> = examples("gpt2").into_iter().cycle().take(240).collect();
    assert!(data.iter().map(|example| example.ids().len()).sum::<usize>() > 2 * 768);
    let [whole, small] = [(240, 1), (8, 30)].map(|(size, accumulated)| {
        let config = TrainConfig::new().steps(3).batch_size(size).grad_accum(accumulated);
        let mut model = noisy();
        let steps = steps(&mut model, config.lr(0.01), &data);
        let figures = steps.iter().flat_map(|step| [step.loss as f32, step.grad_norm as f32]);
        (figures.collect::<Vec<_>>(), weights(&model))
    });
    assert_close("losses and norms", &whole.0, &small.0, 1e-5);
    assert_all_close(&whole.1, &small.1, 1e-4);
}

#[test]
fn a_part_without_supervised_tokens_adds_nothing() {
    let (model, pass, mut data) = (adapted("llama"), Pass::train(0, 0), examples("llama"));
    let expected = gradients(&model, &data, &pass);
    let silent = Example::with_labels(vec![3, 4], &[-100, -100]).unwrap();
    data.extend(vec![silent; 2000]);
    assert_eq!(gradients(&model, &data, &pass), expected);
}

#[test]
fn the_seed_alone_decides_the_result_at_any_thread_count() {
    let [one, rest @ ..] = [1, 2, 5].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| trained(|config| config.batch_size(8)))
    });
    assert!(rest.iter().all(|other| *other == one));
    assert_ne!(trained(|config| config.batch_size(8).seed(1)), one);
}

#[test]
fn a_short_last_step_is_divided_by_what_it_saw() {
    let data = vec![examples("llama")[2].clone(); 5];
    let steps =
        steps(&mut adapted("llama"), TrainConfig::new().batch_size(1).grad_accum(2).lr(0.0), &data);
    assert_eq!(
        steps.iter().map(|step| step.tokens / steps[2].tokens).collect::<Vec<_>>(),
        [2, 2, 1]
    );
    assert!(
        steps.iter().all(|step| (step.loss, step.grad_norm) == (steps[0].loss, steps[0].grad_norm))
    );
}

#[test]
fn each_epoch_sees_every_example_once_in_a_new_order() {
    let data: Vec<_> = (2..10).map(|len| Example::new(vec![7; len])).collect();
    let steps = steps(&mut adapted("llama"), TrainConfig::new().batch_size(1).epochs(2), &data);
    let mut lengths: Vec<_> = steps.iter().map(|step| step.tokens).collect();
    assert_ne!(lengths[..8], lengths[8..]);
    for epoch in lengths.chunks_mut(8) {
        epoch.sort();
        assert_eq!(epoch, [1, 2, 3, 4, 5, 6, 7, 8]);
    }
}

#[test]
fn only_the_adapter_gets_gradients_and_the_base_is_untouched() {
    let (mut model, data) = (adapted("llama3"), examples("llama3"));
    let store = model.loss(&[&data[0]], &Pass::train(0, 0)).unwrap().sum().backward().unwrap();
    let stored: usize = store.get_ids().map(|&id| store.get_id(id).unwrap().elem_count()).sum();
    let trainable = lora::count(&model).unwrap().trainable;
    assert!((trainable..trainable + 4).contains(&stored), "{stored} values for {trainable}");

    steps(&mut model, TrainConfig::new().weight_decay(0.5), &data);
    lora::remove(&mut model).unwrap();
    assert_eq!(logits(&model), logits(&base("llama3")));
}

#[test]
fn events_come_in_order() {
    let (mut seen, data) = (Vec::new(), examples("llama"));
    let mut trainer = Trainer::new(TrainConfig::new().steps(3).eval_every(2).batch_size(5));
    let record = |event, _: &CausalLm| {
        seen.push(match event {
            Event::Started { steps, .. } => format!("start {steps}"),
            Event::Stepped(step) => format!("step {}", step.step),
            Event::Evaluating { done, .. } => done.to_string(),
            Event::Evaluated { step, .. } => format!("eval {step}"),
            _ => unreachable!(),
        });
        Ok(())
    };
    trainer
        .fit_with(&mut adapted("llama"), &data, FitOptions::new().eval_data(&data).on_event(record))
        .unwrap();
    assert_eq!(
        seen.join(", "),
        "start 3, 5, 8, eval 0, step 1, step 2, 5, 8, eval 2, step 3, 5, 8, eval 3"
    );
}

#[test]
fn divergence_stops_the_run_on_the_last_adapter_that_worked() {
    let data = examples("llama");
    // With a warm-up the first step changes nothing, and the second is ruinous.
    for (rate, length, eval_data) in
        [(1e30, 5, None), (1e30, 2, None), (1e30, 2, Some(&data[..])), (1e300, 5, None)]
    {
        let mut model = adapted("llama");
        let mut trainer = Trainer::new(TrainConfig::new().lr(rate).warmup(1).steps(length));
        let options = eval_data.into_iter().fold(FitOptions::new(), FitOptions::eval_data);
        let error = trainer.fit_with(&mut model, &data, options).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NonFinite);
        assert_mentions(&error.to_string(), &["from step 1"]);
        assert_eq!(weights(&model), weights(&adapted("llama")));
        assert_fails(trainer.step(&mut model, &data), &["make a new one"]);
    }
}

#[test]
fn bad_settings_and_examples_are_refused_before_the_first_event() {
    let good = examples("gpt2");
    let with = |example| [good.clone(), vec![example]].concat();
    let cases: [(TrainConfig, Vec<Example>, &[&str]); 10] = [
        (TrainConfig::new(), with(Example::new(vec![1])), &["example 9", "no supervised token"]),
        (TrainConfig::new().warmup(1), good.clone(), &["learn nothing"]),
        (TrainConfig::new(), with(Example::new(vec![1, 283])), &["example 9", "283", "vocabulary"]),
        (
            TrainConfig::new(),
            with(Example::with_labels(vec![1, 2], &[1, 999]).unwrap()),
            &["999", "vocabulary"],
        ),
        (TrainConfig::new(), with(Example::new(vec![1; 65])), &["65 tokens", "64"]),
        (TrainConfig::new(), vec![], &["no examples"]),
        (TrainConfig::new().batch_size(0), good.clone(), &["batch size"]),
        (TrainConfig::new().lr(f64::NAN), good.clone(), &["learning rate"]),
        (TrainConfig::new().warmup(9), good.clone(), &["warm-up"]),
        (TrainConfig::new().eval_every(1), good.clone(), &["evaluation data"]),
    ];
    for (config, data, words) in cases {
        assert_fails(
            Trainer::new(config).fit_with(
                &mut adapted("gpt2"),
                &data,
                FitOptions::new().on_event(|_, _| panic!("started")),
            ),
            words,
        );
    }
}

#[test]
fn a_step_that_could_learn_nothing_is_refused() {
    let (mut model, data) = (adapted("gpt2"), examples("gpt2"));
    let mut trainer = Trainer::new(TrainConfig::new().schedule(Schedule::Constant));
    assert_fails(trainer.step(&mut base("gpt2"), &data), &["nothing to train"]);
    assert_fails(trainer.step(&mut model, &[Example::new(vec![4])]), &["no supervised token"]);
    assert_fails(Trainer::new(TrainConfig::new()).step(&mut model, &data), &["`steps`"]);
    trainer.step(&mut model, &data).unwrap();
    assert_fails(trainer.step(&mut adapted("gpt2"), &data), &["another adapter"]);

    let mut short = Trainer::new(TrainConfig::new().steps(1));
    short.step(&mut model, &data).unwrap();
    assert_fails(short.step(&mut model, &data), &["schedule ended"]);
    lora::merge(&mut model).unwrap();
    assert_fails(trainer.step(&mut model, &data), &["merged"]);
}

#[test]
fn without_betas_every_update_is_the_rate() {
    let mut model = adapted("gpt2");
    let config = TrainConfig::new().betas((0.0, 0.0)).epsilon(1e-30).schedule(Schedule::Constant);
    let (mut trainer, data) = (Trainer::new(config.lr(0.01).steps(2)), examples("gpt2"));
    let before = weights(&model);
    trainer.fit(&mut model, &data).unwrap();
    let after = weights(&model);
    let factors = before.iter().filter(|(name, _)| name.contains("lora_B"));
    let moves = factors.flat_map(|(name, old)| old.iter().zip(&after[name]));
    let rates = BTreeSet::from_iter(moves.map(|(old, new)| ((new - old) * 1e5).round() as i32));
    assert_eq!(rates, [-2000, 0, 2000].into());
}
