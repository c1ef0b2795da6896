//! Training models that are written with plain `candle_nn` layers.

use std::collections::HashMap;

use candle_transformers::models::llama::Llama;
use candle_tune::adapter::{self, SaveOptions};
use candle_tune::candle_core::{DType, Device, Module, Result, Tensor};
use candle_tune::candle_nn::{self as nn, VarBuilder, loss, ops};
use candle_tune::host::Hosted;
use candle_tune::lora::{self, Bias, Init, LoraConfig, Targets};
use candle_tune::nn::{ModelInfo, Pass};
use candle_tune::train::{Loss, Model, TrainConfig, Trainer};

use crate::stock::{builder, llama_config, llama_logits};
use crate::support::*;

type Example = ([u32; 3], u32);

const DATA: [Example; 4] = [([0, 1, 2], 3), ([2, 3, 1], 0), ([4, 4, 0], 1), ([1, 2, 4], 2)];

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    /// The residual connection goes around it, so that earlier layers keep a part of their gradient.
    FusedNorm,
    FusedSoftmax,
    Dropout,
}

struct Net {
    letters: nn::Embedding,
    blocks: Vec<(nn::RmsNorm, [nn::Linear; 3])>,
    out: nn::Linear,
}

impl Net {
    fn new(vb: VarBuilder) -> Result<Self> {
        let block = |i| {
            let vb = vb.pp("blocks").pp(i);
            let linear = |name| nn::linear(8, 8, vb.pp(name));
            Ok((
                nn::rms_norm(8, 1e-5, vb.pp("norm"))?,
                [linear("gate")?, linear("up")?, linear("down")?],
            ))
        };
        let letters = nn::embedding(5, 8, vb.pp("letters"))?;
        Ok(Self {
            letters,
            blocks: (0..2).map(block).collect::<Result<_>>()?,
            out: nn::linear_no_bias(8, 5, vb.pp("out"))?,
        })
    }

    fn loss(&self, batch: &[&Example], flaw: Flaw) -> Result<Tensor> {
        let ids = Tensor::from_iter(batch.iter().flat_map(|(ids, _)| *ids), &Device::Cpu)?;
        let mut x = self.letters.forward(&ids.reshape(((), 3))?)?.sum(1)?;
        for (norm, [gate, up, down]) in &self.blocks {
            let y = if flaw == Flaw::FusedNorm { norm.forward(&x) } else { norm.forward_diff(&x) }?;
            let y = if flaw == Flaw::Dropout { ops::dropout(&y, 0.5)? } else { y };
            let gate = gate.forward(&y)?;
            let gate = if flaw == Flaw::FusedSoftmax {
                ops::softmax_last_dim(&gate)
            } else {
                ops::softmax(&gate, 1)
            }?;
            x = (x + down.forward(&(gate * up.forward(&y)?.relu()?)?)?)?;
        }
        let labels = Tensor::from_iter(batch.iter().map(|(_, label)| *label), &Device::Cpu)?;
        loss::cross_entropy(&self.out.forward(&x)?, &labels)? * batch.len() as f64
    }
}

fn hosted(flaw: Flaw, dtype: DType) -> Hosted<Net, Example> {
    let mut shapes =
        vec![("letters.weight".to_owned(), vec![5, 8]), ("out.weight".into(), vec![5, 8])];
    for i in 0..2 {
        shapes.push((format!("blocks.{i}.norm.weight"), vec![8]));
        for name in ["gate", "up", "down"] {
            shapes.push((format!("blocks.{i}.{name}.weight"), vec![8, 8]));
            shapes.push((format!("blocks.{i}.{name}.bias"), vec![8]));
        }
    }
    let tensors = shapes.into_iter().enumerate().map(|(at, (name, shape))| {
        let values = (0..shape.iter().product()).map(|i: usize| ((i * i + 7 * at) as f32).sin());
        (name, Tensor::from_vec(values.collect(), shape, &Device::Cpu).unwrap())
    });
    let vb = VarBuilder::from_tensors(HashMap::from_iter(tensors), dtype, &Device::Cpu);
    Hosted::new(vb, Net::new, move |net: &mut Net, batch, _| {
        Ok(Loss::new(net.loss(batch, flaw)?, batch.len()))
    })
    .unwrap()
}

fn everything() -> LoraConfig {
    LoraConfig::new(2).targets(Targets::Regex(".*".into()))
}

fn fit<M: Model<Example = Example>>(model: &mut M, steps: usize) -> candle_tune::Result<f64> {
    let mut trainer = Trainer::new(TrainConfig::new().steps(steps).lr(0.03));
    trainer.fit(model, &DATA)?;
    Ok(trainer.evaluate(model, &DATA)?.loss)
}

#[test]
fn a_plain_candle_model_trains_and_its_adapter_reloads() {
    let configs = [
        (everything(), DType::F32),
        (everything().dora(true).bias(Bias::All).train_fully(["norm"]), DType::F32),
        (everything().init(Init::Pissa), DType::F64),
    ];
    for (config, dtype) in configs {
        let (mut model, mut reloaded) = (hosted(Flaw::None, dtype), hosted(Flaw::None, dtype));
        lora::inject(&mut model, &config).unwrap();
        assert!(weights(&model).contains_key("letters.lora_embedding_A"));
        let trainer = Trainer::new(TrainConfig::new());
        let (before, after) =
            (trainer.evaluate(&model, &DATA).unwrap().loss, fit(&mut model, 60).unwrap());
        assert!(after < before / 20.0, "{before} to {after}");

        let folder = tempfile::tempdir().unwrap();
        adapter::save(&model, &folder, SaveOptions::new()).unwrap();
        adapter::load(&mut reloaded, &folder).unwrap();
        assert_eq!(trainer.evaluate(&reloaded, &DATA).unwrap().loss, after);
        let built = reloaded.build().unwrap().loss(&Vec::from_iter(&DATA), Flaw::None).unwrap();
        assert!(!built.track_op());
        assert_eq!(built.to_dtype(DType::F64).unwrap().to_scalar::<f64>().unwrap() / 4.0, after);
    }
}

#[test]
fn the_check_leaves_no_trace() {
    let [mut checked, unchecked] = [(); 2].map(|()| hosted(Flaw::None, DType::F32));
    let mut unchecked = unchecked.without_gradient_check();
    for model in [&mut checked, &mut unchecked] {
        lora::inject(model, &everything()).unwrap();
        fit(model, 3).unwrap();
    }
    assert_eq!(weights(&checked), weights(&unchecked));
}

#[test]
fn missing_and_partial_gradients_are_told_apart_and_named() {
    let refusal = |flaw| {
        let mut model = hosted(flaw, DType::F32);
        lora::inject(&mut model, &everything()).unwrap();
        let before = weights(&model);
        let message = Trainer::new(TrainConfig::new().steps(1))
            .step(&mut model, &DATA)
            .unwrap_err()
            .to_string();
        assert_eq!(weights(&model), before);
        assert!(!message.contains("out.lora") && !message.contains("blocks.1.down"), "{message}");
        message
    };
    let message = refusal(Flaw::FusedNorm);
    assert_mentions(&message, &["wrong gradient", "blocks.0.down.lora_", "forward_diff"]);
    assert!(!message.contains("no gradient"), "{message}");

    let message = refusal(Flaw::FusedSoftmax);
    let (missing, wrong) = message.split_once("wrong gradient").unwrap();
    assert_mentions(
        missing,
        &["no gradient", "blocks.1.gate.lora_A.weight", "blocks.0.gate.lora_B.weight"],
    );
    assert_mentions(wrong, &["blocks.0.", "softmax_last_dim"]);
}

#[test]
fn what_cannot_work_is_refused() {
    for (flaw, dtype, config, words) in [
        (Flaw::None, DType::F32, everything().dropout(0.1), "no LoRA dropout"),
        (Flaw::None, DType::BF16, everything(), "dtype f32"),
        (Flaw::Dropout, DType::F32, everything(), "is_training"),
    ] {
        let mut model = hosted(flaw, dtype);
        lora::inject(&mut model, &config).unwrap();
        assert_fails(fit(&mut model, 1), &[words]);
    }
}

fn stock_llama() -> Hosted<Llama, Example> {
    let folder = fixture("stock/llama/model");
    let (config, own) = (llama_config(&folder), llama_config(&folder));
    let loss = move |model: &mut Llama, batch: &[&Example], _: &Pass| {
        let one = |(ids, label): &&Example| {
            loss::cross_entropy(
                &llama_logits(model, &config, ids)?,
                &Tensor::new(&[*label], &Device::Cpu)?,
            )
        };
        let losses = batch.iter().map(one).collect::<Result<Vec<_>>>()?;
        Ok(Loss::new(Tensor::stack(&losses, 0)?.sum_all()?, batch.len()))
    };
    Hosted::new(builder(&folder), move |vb| Llama::load(vb, &own), loss).unwrap()
}

#[test]
fn training_stock_llama_is_refused_with_the_cause() {
    let mut model = stock_llama();
    lora::inject(&mut model, &LoraConfig::new(2).targets(Targets::names(["q_proj", "v_proj"])))
        .unwrap();
    assert_fails(
        fit(&mut model, 1),
        &[
            "no gradient",
            "model.layers.0.self_attn.q_proj.lora_A.weight",
            "fused",
            "rms_norm_slow",
            "rope_slow",
        ],
    );
}

#[test]
fn the_weights_in_the_graph_are_those_of_peft() {
    let (mut model, config) = (stock_llama(), llama_config(fixture("stock/llama/model")));
    adapter::load(&mut model, fixture("stock/llama/blocks")).unwrap();
    let found = llama_logits(&model.build().unwrap(), &config, &STOCK_IDS).unwrap();
    assert_close("logits", &values(&found), &reference("stock", "llama/blocks")[""], 1e-4);

    // It has no layer for the tied head, and its own order, but it is the same base.
    let (mut ours, folder) = (base("stock/llama"), tempfile::tempdir().unwrap());
    adapter::save(&model, &folder, SaveOptions::new()).unwrap();
    adapter::load(&mut ours, &folder).unwrap();
}

/// Layers of width 16 with `between` after each, on a loss of which the first `flat` examples have none.
fn stack(
    seed: usize,
    flat: u32,
    between: fn(&Tensor) -> Result<Tensor>,
) -> Hosted<Vec<nn::Linear>, u32> {
    let waves = |key: usize, len: usize| {
        (0..len).map(move |i| ((i * i + 131 * key + i * key) as f32).sin())
    };
    let weight = |i| {
        Tensor::from_iter(waves(8 * seed + i, 256).map(|v| v / 2.0), &Device::Cpu)?
            .reshape((16, 16))
    };
    let tensors = (0..8).map(|i| (format!("l{i}.weight"), weight(i).unwrap())).collect();
    let mut model = Hosted::new(
        VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu),
        |vb| (0..8).map(|i| nn::linear_no_bias(16, 16, vb.pp(format!("l{i}")))).collect(),
        move |layers: &mut Vec<nn::Linear>, batch: &[&u32], _| {
            let x = batch.iter().flat_map(|&&at| waves(at as usize, 16));
            let x = Tensor::from_iter(x, &Device::Cpu)?.reshape(((), 16))?;
            let y = layers.iter().try_fold(x.clone(), |x, layer| between(&layer.forward(&x)?))?;
            let margins = Tensor::from_iter(
                batch.iter().map(|&&at| if at < flat { 1e9_f32 } else { 0.0 }),
                &Device::Cpu,
            )?;
            Ok(Loss::new(((y - x)?.sqr()?.sum(1)? - margins)?.relu()?.sum_all()?, batch.len()))
        },
    )
    .unwrap();
    lora::inject(&mut model, &LoraConfig::new(4).targets(Targets::AllLinear)).unwrap();
    model
}

#[test]
fn kinks_are_not_taken_for_cuts() {
    for seed in 0..40 {
        stack(seed, 0, Tensor::relu).check_gradients(&[&0, &1]).unwrap();
    }
}

#[test]
fn examples_without_a_gradient_do_not_hide_a_cut() {
    let cut = |x: &Tensor| x + x.detach().tanh()?;
    assert_fails(stack(0, 2, cut).check_gradients(&[&0, &1, &2, &3]), &["wrong gradient"]);
    assert_fails(stack(0, 2, cut).check_gradients(&[&0, &1]), &["give no gradient"]);
}

#[test]
fn its_info_names_the_default_targets() {
    let info = ModelInfo::new().default_targets(["k_proj"]);
    let plan = lora::plan(&stock_llama().with_info(info), &LoraConfig::new(2)).unwrap();
    let paths = Vec::from_iter(plan.layers().iter().map(|layer| layer.path.clone()));
    assert_eq!(paths, [0, 1].map(|block| format!("model.layers.{block}.self_attn.k_proj")));
}
