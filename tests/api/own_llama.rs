//! Llama, written as a user would from the public layers, against the results of PEFT.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use candle_nn::VarBuilder;
use candle_tune::candle_core::{D, DType, Device, Tensor};
use candle_tune::data::Example;
use candle_tune::nn::{self, Attention, Embedding, Linear, ModelInfo, Norm, Pass};
use candle_tune::train::{Loss, Model, Schedule, TrainConfig, Trainer};
use candle_tune::{Result, adapter, module_tree};

use crate::support::*;

struct Llama {
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: Norm,
    lm_head: Linear,
    calls: Arc<AtomicUsize>,
}

#[derive(Clone)]
struct Block {
    input_layernorm: Norm,
    q: Linear,
    k: Linear,
    v: Linear,
    o: Linear,
    post_attention_layernorm: Norm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

module_tree!(
    Llama { embedding as "model.embed_tokens", blocks as "model.layers", norm as "model.norm", lm_head },
    |_| ModelInfo::new().head("lm_head")
);
module_tree!(Block {
    input_layernorm, q as "self_attn.q_proj", k as "self_attn.k_proj", v as "self_attn.v_proj",
    o as "self_attn.o_proj", post_attention_layernorm, gate as "mlp.gate_proj", up as "mlp.up_proj",
    down as "mlp.down_proj",
});

impl Block {
    fn forward(&self, x: &Tensor, lengths: &[usize], pass: &Pass) -> Result<Tensor> {
        let h = self.input_layernorm.forward(x, pass)?;
        let [q, k, v] = [&self.q, &self.k, &self.v].map(|layer| layer.forward(&h, pass));
        let h = Attention::causal(6, 2, 10).rope(10_000.0).forward(&q?, &k?, &v?, lengths, pass)?;
        let x = (x + self.o.forward(&h, pass)?)?;
        let h = self.post_attention_layernorm.forward(&x, pass)?;
        let h = (self.gate.forward(&h, pass)?.silu()? * self.up.forward(&h, pass)?)?;
        Ok((x + self.down.forward(&h, pass)?)?)
    }
}

impl Model for Llama {
    type Example = Example;

    fn loss(&self, batch: &[&Example], pass: &Pass) -> Result<Loss> {
        let lengths = Vec::from_iter(batch.iter().map(|example| example.ids().len()));
        let (mut ids, mut rows, mut targets) = (Vec::new(), Vec::new(), Vec::new());
        for example in batch {
            for (at, target) in example.targets() {
                rows.push((ids.len() + at) as u32);
                targets.push(target);
            }
            ids.extend(example.ids());
        }
        let tensor = |values: &[u32]| Tensor::new(values, &Device::Cpu);
        let mut x = self.embedding.forward(&tensor(&ids)?, pass)?;
        for block in &self.blocks {
            let (block, lengths, calls) = (block.clone(), lengths.clone(), self.calls.clone());
            x = nn::checkpointed(&x, pass, move |x, pass| {
                calls.fetch_add(1, Relaxed);
                block.forward(x, &lengths, pass)
            })?;
        }
        let hidden = self.norm.forward(&x, pass)?.index_select(&tensor(&rows)?, 0)?;
        let log_probs =
            candle_nn::ops::log_softmax(&self.lm_head.forward(&hidden, pass)?, D::Minus1)?;
        let sum = log_probs.gather(&tensor(&targets)?.unsqueeze(1)?, 1)?.sum_all()?.neg()?;
        Ok(Loss::new(sum, rows.len()))
    }
}

fn llama() -> Llama {
    let file = std::fs::read(fixture("llama/model/model.safetensors")).unwrap();
    let weights = VarBuilder::from_buffered_safetensors(file, DType::F32, &Device::Cpu).unwrap();
    let weight = |path: &str| weights.get_unchecked(&format!("model.{path}.weight")).unwrap();
    let block = |index| {
        let weight = |name| weight(&format!("layers.{index}.{name}"));
        let linear = |name| Linear::new(&weight(name), None).unwrap();
        Block {
            input_layernorm: Norm::rms(&weight("input_layernorm"), 1e-6).unwrap(),
            q: linear("self_attn.q_proj"),
            k: linear("self_attn.k_proj"),
            v: linear("self_attn.v_proj"),
            o: linear("self_attn.o_proj"),
            post_attention_layernorm: Norm::rms(&weight("post_attention_layernorm"), 1e-6).unwrap(),
            gate: linear("mlp.gate_proj"),
            up: linear("mlp.up_proj"),
            down: linear("mlp.down_proj"),
        }
    };
    let mut model = Llama {
        embedding: Embedding::new(&weight("embed_tokens")).unwrap(),
        blocks: (0..2).map(block).collect(),
        norm: Norm::rms(&weight("norm"), 1e-6).unwrap(),
        lm_head: Linear::new(&weight("embed_tokens"), None).unwrap(),
        calls: Arc::default(),
    };
    adapter::load(&mut model, fixture("llama/adapter")).unwrap();
    model
}

#[test]
fn ten_steps_are_those_of_peft_with_and_without_checkpointing() {
    for checkpointing in [false, true] {
        let config = TrainConfig::new().steps(10).lr(0.01).warmup(2).schedule(Schedule::Cosine);
        let config = config.weight_decay(0.1).gradient_checkpointing(checkpointing);
        let (mut model, mut trainer, examples) = (llama(), Trainer::new(config), examples("llama"));
        for (index, wanted) in expected("llama")["steps"].as_array().unwrap().iter().enumerate() {
            let step = trainer.step(&mut model, &examples[index % 2 * 4..][..4]).unwrap();
            for (found, key) in [(step.loss, "loss"), (step.grad_norm, "grad_norm")] {
                assert!(
                    (found - wanted[key].as_f64().unwrap()).abs() < 1e-4,
                    "{key} {found}, {wanted}"
                );
            }
        }
        assert_eq!(model.calls.load(Relaxed), 10 * 2 * (1 + usize::from(checkpointing)));
    }
}

#[test]
fn bidirectional_attention_sees_its_own_sequence_and_misuse_is_an_error() {
    let pass = Pass::eval();
    let v = Tensor::new(&[[1f32, 2.0], [3.0, 6.0], [9.0, 9.0]], &Device::Cpu).unwrap();
    let zeros = v.zeros_like().unwrap();
    let run = |attention: Attention, lengths: &[usize]| {
        attention.forward(&zeros, &zeros, &v, lengths, &pass)
    };
    let means = run(Attention::bidirectional(1, 1, 2), &[2, 0, 1]).unwrap();
    assert_close("means", &values(&means), &[2.0, 4.0, 2.0, 4.0, 9.0, 9.0], 1e-6);
    assert_fails(run(Attention::causal(1, 1, 2), &[2]), &["[2, 2]", "[3, 2]"]);
    assert_fails(run(Attention::causal(1, 0, 2), &[3]), &["0 key/value heads"]);
    assert_fails(run(Attention::causal(2, 2, 1).rope(1e4), &[3]), &["even head size"]);
}
