//! A user's model: our layers with candle's ops between them.

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::candle_core::{Device, Tensor};
use candle_tune::data::Example;
use candle_tune::lora::{self, LoraConfig, Targets};
use candle_tune::nn::{Embedding, Linear, ModelInfo, Norm, Pass};
use candle_tune::train::{FitOptions, Loss, Model, RunFolder, TrainConfig, Trainer};
use candle_tune::{CausalLm, Result, module_tree};

use crate::support::*;

struct Net {
    embed: Embedding,
    blocks: Vec<Block>,
    fc: Linear,
    detach: bool,
}

struct Block {
    norm: Option<Norm>,
    fc: Linear,
}

module_tree!(Net { embed, blocks, fc }, |_| ModelInfo::new().head("fc"));
module_tree!(Block { norm, fc });

impl Model for Net {
    type Example = ([u32; 2], f32);

    fn loss(&self, batch: &[&Self::Example], pass: &Pass) -> Result<Loss> {
        let ids = Tensor::from_iter(batch.iter().flat_map(|(ids, _)| *ids), &Device::Cpu)?;
        let mut x = self.embed.forward(&ids.reshape(((), 2))?, pass)?;
        for Block { norm, fc } in &self.blocks {
            let normed = norm.as_ref().map_or(Ok(x.clone()), |norm| norm.forward(&x, pass))?;
            x = (x + fc.forward(&normed, pass)?.tanh()?)?;
        }
        let x = if self.detach { x.detach() } else { x };
        let wanted = Tensor::from_iter(batch.iter().map(|(_, y)| *y), &Device::Cpu)?;
        let guess = self.fc.forward(&x.sum(1)?, pass)?.squeeze(1)?;
        Ok(Loss::new((guess - wanted)?.sqr()?.sum_all()?, batch.len()))
    }
}

fn net() -> Net {
    let matrix = |rows: usize, cols: usize| {
        let values = (0..rows * cols).map(|i| ((i * i + rows) as f32).sin() / 2.0).collect();
        Tensor::from_vec(values, (rows, cols), &Device::Cpu).unwrap()
    };
    let vector = matrix(1, 6).squeeze(0).unwrap();
    let block = |norm| Block { norm, fc: Linear::new(&matrix(6, 6), Some(&vector)).unwrap() };
    Net {
        embed: Embedding::new(&matrix(5, 6)).unwrap(),
        blocks: vec![block(Some(Norm::rms(&vector, 1e-5).unwrap())), block(None)],
        fc: Linear::new(&matrix(1, 6), None).unwrap(),
        detach: false,
    }
}

const DATA: [([u32; 2], f32); 4] = [([0, 1], 1.0), ([2, 3], -1.0), ([4, 4], 0.5), ([1, 2], 0.0)];

#[test]
fn it_trains_saves_and_reloads() {
    let mut model = net();
    // `fc` is also the end of `blocks.0.fc`, which the saved config must not take in.
    lora::inject(
        &mut model,
        &LoraConfig::new(2).targets(Targets::Regex(r"embed|fc|blocks\.1\.fc".into())),
    )
    .unwrap();
    let mut trainer = Trainer::new(TrainConfig::new().steps(150).lr(0.02));
    let summary = trainer.fit_with(&mut model, &DATA, FitOptions::new().eval_data(&DATA)).unwrap();
    let (before, after) = (summary.before.unwrap(), summary.after.unwrap());
    assert!(after.loss < before.loss / 100.0 && after.accuracy.is_none(), "{summary:?}");

    let folder = tempfile::tempdir().unwrap();
    adapter::save(&model, &folder, SaveOptions::new().base_model("me/net")).unwrap();
    let mut reloaded = net();
    adapter::load(&mut reloaded, &folder).unwrap();
    assert_eq!(trainer.evaluate(&reloaded, &DATA).unwrap(), after);
    assert_eq!(adapter::inspect(&folder).unwrap().base_model.as_deref(), Some("me/net"));
}

#[test]
fn a_layer_that_gets_no_gradient_is_named() {
    let mut model = Net { detach: true, ..net() };
    lora::inject(&mut model, &LoraConfig::new(2).targets(Targets::names(["fc"]))).unwrap();
    assert_fails(
        Trainer::new(TrainConfig::new()).fit(&mut model, &DATA),
        &["no gradient", "blocks.0.fc.lora_A.weight"],
    );
}

#[test]
fn all_linear_leaves_out_the_declared_head() {
    let plan = lora::plan(&net(), &LoraConfig::new(2).targets(Targets::AllLinear)).unwrap();
    assert_eq!(
        plan.layers().iter().map(|layer| &layer.path).collect::<Vec<_>>(),
        ["blocks.0.fc", "blocks.1.fc"]
    );
}

#[test]
fn misuse_is_an_error_and_no_panic() {
    let (model, pass) = (net(), Pass::eval());
    assert_fails(lora::plan(&model, &LoraConfig::new(2)), &["no default targets", "`fc`"]);
    assert_fails(model.loss(&[&([0, 5], 0.0)], &pass), &["token id 5"]);
    assert_fails(
        model.fc.forward(&Tensor::new(&[1f32, 2.0], &Device::Cpu).unwrap(), &pass),
        &["width 6", "[2]"],
    );
}

#[test]
fn a_wrapped_model_has_its_own_loss_and_the_adapter_of_the_plain_one() {
    struct Doubled {
        inner: CausalLm,
    }
    module_tree!(Doubled { inner as "" }, |doubled| doubled.inner.info());
    impl Model for Doubled {
        type Example = Example;

        fn loss(&self, batch: &[&Example], pass: &Pass) -> Result<Loss> {
            let loss = self.inner.loss(batch, pass)?;
            Ok(Loss::new((loss.sum() * 2.0)?, loss.count()).with_guesses(vec![(0, 0), (1, 0)]))
        }
    }

    let (mut model, data) = (Doubled { inner: base("llama") }, &examples("llama")[..1]);
    let plan = lora::inject(&mut model, &LoraConfig::new(2).targets(Targets::AllLinear)).unwrap();
    assert!(plan.layers().iter().all(|layer| layer.path.starts_with("model.layers.")));
    let mut trainer = Trainer::new(TrainConfig::new().steps(2).lr(0.01));
    trainer.fit(&mut model, data).unwrap();
    let (folder, mut plain) = (tempfile::tempdir().unwrap(), base("llama"));
    adapter::save(&model, &folder, SaveOptions::new()).unwrap();
    adapter::load(&mut plain, &folder).unwrap();

    let doubled = trainer.evaluate(&model, data).unwrap();
    assert_eq!(doubled.loss, 2.0 * trainer.evaluate(&plain, data).unwrap().loss);
    assert_eq!(doubled.macro_f1, Some(1.0 / 3.0));
}

#[test]
fn metrics_of_ones_own_reach_the_events_and_the_log_and_survive_resuming() {
    struct Measured {
        inner: CausalLm,
        name: &'static str,
    }
    module_tree!(Measured { inner as "" }, |measured| measured.inner.info());
    impl Model for Measured {
        type Example = Example;

        fn loss(&self, batch: &[&Example], pass: &Pass) -> Result<Loss> {
            let tokens: usize = batch.iter().map(|example| example.ids().len()).sum();
            let loss = self.inner.loss(batch, pass)?;
            Ok(loss.with_metric(self.name, tokens as f64, batch.len()).with_metric("none", 0.0, 0))
        }
    }

    // The mean of batches of three and of one is not the mean of their means.
    let (data, mean) = (&examples("llama")[..4], (53 + 2 + 17 + 9) as f64 / 4.0);
    let (path, config) =
        (tempfile::tempdir().unwrap(), TrainConfig::new().steps(2).batch_size(3).grad_accum(2));
    let mut model = Measured { inner: adapted("llama"), name: "length" };
    let mut fit = |mut folder: RunFolder| {
        let options = FitOptions::new().eval_data(data).folder(&mut folder);
        let summary = Trainer::new(config.clone()).fit_with(&mut model, data, options).unwrap();
        assert_eq!(folder.curve("length"), [(1, mean), (2, mean)]);
        assert!(folder.curves().contains(&("length".into(), folder.curve("length"))));
        assert_eq!(folder.curve("eval_length"), [(0, mean), (2, mean)]);
        assert_eq!(Vec::from_iter(summary.after.unwrap().metrics.iter()), [("length", mean)]);
    };
    fit(RunFolder::create(&path).unwrap());
    fit(RunFolder::resume(&path).unwrap());
    let events = std::fs::read_dir(path.path().join("tensorboard")).unwrap().next().unwrap();
    let events = std::fs::read(events.unwrap().path()).unwrap();
    assert_mentions(&String::from_utf8_lossy(&events), &["train/length", "eval/length"]);

    let step = Trainer::new(config.clone()).step(&mut model, data).unwrap();
    assert_eq!((step.metrics.get("length"), step.metrics.get("none")), (Some(mean), None));
    model.name = "loss";
    assert_fails(
        Trainer::new(config).step(&mut model, data),
        &["a metric cannot be called `loss`"],
    );
}
