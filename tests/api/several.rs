//! Several adapters on one base.

use candle_tune::CausalLm;
use candle_tune::adapter::{self, Adapters, SaveOptions};
use candle_tune::data::Example;
use candle_tune::lora::{self, Combination, Init, LoraConfig};
use candle_tune::nn::Pass;
use candle_tune::train::{TrainConfig, Trainer};

use crate::support::*;

fn adapters() -> Adapters<CausalLm> {
    let mut adapters = Adapters::new(base("stock/llama")).unwrap();
    for name in ["blocks", "attention", "ends"] {
        adapters.load(name, fixture("stock/llama").join(name)).unwrap();
    }
    adapters
}

fn last(model: &CausalLm) -> Vec<f32> {
    values(&model.logits(&STOCK_IDS, &Pass::eval()).unwrap().get(STOCK_IDS.len() - 1).unwrap())
}

#[track_caller]
fn assert_as_peft(model: &CausalLm, name: &str) {
    assert_close(name, &last(model), &reference("stock", name)[""], 1e-4);
}

fn reloaded(model: &CausalLm) -> CausalLm {
    let (folder, mut reloaded) = (tempfile::tempdir().unwrap(), base("stock/llama"));
    adapter::save(model, &folder, SaveOptions::new()).unwrap();
    adapter::load(&mut reloaded, &folder).unwrap();
    reloaded
}

fn train(model: &mut CausalLm) {
    let mut trainer = Trainer::new(TrainConfig::new().steps(3).lr(0.05));
    trainer.fit(model, &[Example::new(STOCK_IDS.into())]).unwrap();
}

#[test]
fn switching_disabling_and_unloading() {
    let (mut adapters, bare) = (adapters(), last(&base("stock/llama")));
    assert_eq!(last(adapters.active()), bare);
    for name in ["ends", "blocks"] {
        adapters.switch(name).unwrap();
        assert_as_peft(adapters.active(), &format!("llama/{name}"));
    }
    adapters.disable();
    assert_eq!(last(adapters.active()), bare);
    adapters.switch("ends").unwrap();
    adapters.unload("ends").unwrap();
    assert_eq!(last(adapters.active()), bare);

    assert_fails(adapters.switch("ends"), &["`ends`", "`attention`, `blocks`"]);
    assert_fails(adapters.load("blocks", fixture("stock/llama/ends")), &["`blocks` already"]);
    assert_fails(adapters.load("other", fixture("llama/adapter")), &["does not fit"]);
    assert_eq!(Vec::from_iter(adapters.names()), ["attention", "blocks"]);
    assert_fails(Adapters::new(adapted("llama")), &["has an adapter already"]);
}

#[test]
fn threads_choose_their_adapters_at_once() {
    let adapters = &adapters();
    std::thread::scope(|scope| {
        for first in 0..4 {
            scope.spawn(move || {
                for name in
                    Vec::from_iter(adapters.names()).into_iter().cycle().skip(first).take(30)
                {
                    assert_as_peft(adapters.get(name).unwrap(), &format!("llama/{name}"));
                }
            });
        }
    });
}

#[test]
fn training_or_merging_one_leaves_the_others() {
    let mut adapters = adapters();
    adapters.combine("copy", &[("attention", 1.0)], Combination::Concatenate).unwrap();
    let before = last(adapters.get("attention").unwrap());
    train(adapters.get_mut("attention").unwrap());
    lora::merge(adapters.get_mut("ends").unwrap()).unwrap();
    assert_ne!(last(adapters.get("attention").unwrap()), before);
    assert_as_peft(adapters.get("copy").unwrap(), "llama/attention");
    assert_as_peft(adapters.get("blocks").unwrap(), "llama/blocks");
    assert_eq!(last(adapters.base()), last(&base("stock/llama")));
}

#[test]
fn a_scale_is_that_of_peft_and_survives_saving_and_merging() {
    let mut adapters = adapters();
    let model = adapters.get_mut("attention").unwrap();
    for scale in [3.0, 0.25] {
        lora::set_scale(model, scale).unwrap();
    }
    assert_as_peft(model, "combined/attention");
    assert_as_peft(&reloaded(model), "combined/attention");
    assert_fails(lora::set_scale(model, f64::NAN), &["NaN"]);
    lora::merge(model).unwrap();
    assert_as_peft(model, "combined/attention");
    assert_fails(lora::set_scale(model, 1.0), &["unmerge"]);
}

#[test]
fn combinations_agree_with_peft_and_reload() {
    let (mut adapters, weights) = (adapters(), [("blocks", 0.5), ("attention", -1.5)]);
    for (name, how, peft) in [
        ("side by side", Combination::Concatenate, "combined/cat"),
        ("two", Combination::Svd(2), "combined/svd"),
        ("ample", Combination::Svd(64), "combined/cat"),
    ] {
        let lost = adapters.combine(name, &weights, how).unwrap();
        assert!(if name == "two" { (0.1..0.9).contains(&lost) } else { lost == 0.0 }, "{lost}");
        assert_as_peft(adapters.get(name).unwrap(), peft);
        assert_as_peft(&reloaded(adapters.get(name).unwrap()), peft);
    }
    let ranks = ranks(adapters.get("two").unwrap());
    assert!(ranks.iter().all(|&rank| rank == 2), "{ranks:?}");
}

fn ranks(model: &CausalLm) -> Vec<usize> {
    let all = lora::parameters(model).unwrap().into_iter();
    all.filter(|(name, _)| name.contains("lora_A")).map(|(_, var)| var.dims()[0]).collect()
}

#[test]
fn what_is_more_than_factors_comes_along_from_one_adapter_only() {
    let mut adapters = adapters();
    let config = LoraConfig::new(2).init(Init::Pissa).train_fully(["norm"]);
    for name in ["full", "also"] {
        adapters.add(name, |model| lora::inject(model, &config)).unwrap();
        train(adapters.get_mut(name).unwrap());
    }
    let mut combine = |weights: &[_]| adapters.combine("new", weights, Combination::Concatenate);
    assert_fails(combine(&[("ends", 1.0)]), &["`ends`", "DoRA"]);
    assert_fails(
        combine(&[("full", 1.0), ("also", 1.0)]),
        &["`full`", "`also`", "model.norm.weight"],
    );
    assert_fails(combine(&[("full", 0.5)]), &["weight must be 1"]);
    assert_fails(combine(&[]), &["no adapters"]);
    combine(&[("blocks", 0.0), ("full", 1.0)]).unwrap();
    assert_close(
        "logits",
        &last(adapters.get("new").unwrap()),
        &last(adapters.get("full").unwrap()),
        1e-5,
    );
}
