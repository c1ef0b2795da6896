//! Checks a [`Backend`] against the CPU, and times it.
//!
//! ```no_run
//! use candle_tune::{Backend, doctor};
//!
//! for check in doctor::checks(&Backend::gpu(0)?) {
//!     println!("{}: {}", check.name, if check.passes() { "ok" } else { "FAILED" });
//! }
//! # Ok::<(), candle_tune::Error>(())
//! ```

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};

use candle_core::{DType, Device, Tensor};

use crate::data::Example;
use crate::engine::kernels::gemm::{Rhs, Write, product};
use crate::engine::kernels::{Matrix, Values, View, ViewMut};
use crate::error::{Error, Result};
use crate::lora::{self, LoraConfig, Targets};
use crate::ops::cases::{self, Maker, numbers};
use crate::quant::Quantization;
use crate::train::{Schedule, TrainConfig, Trainer};
use crate::{Backend, CausalLm, Checkpoint, LoadOptions};

/// The comparison of one kind of op, forward and backward, or of a few training steps.
#[derive(Debug)]
#[non_exhaustive]
pub struct Check {
    /// What was compared.
    pub name: &'static str,
    /// The largest difference in any tensor, as a share of the reference's largest value there; or
    /// why the work failed.
    pub error: Result<f64>,
    /// What the error may be.
    pub tolerance: f64,
    /// The time of the work, once kernels are loaded. It is small, so this is mostly overhead.
    pub duration: Duration,
    /// The same on the reference.
    pub reference_duration: Duration,
}

impl Check {
    /// Whether the error is within the tolerance.
    pub fn passes(&self) -> bool {
        self.error.as_ref().is_ok_and(|error| *error <= self.tolerance)
    }
}

const TRAININGS: [(&str, Option<Quantization>); 3] = [
    ("training steps", None),
    ("training steps in int8", Some(Quantization::Int8)),
    ("training steps in NF4, with checkpointing", Some(Quantization::Nf4)),
];

/// The checks, each of which runs when it is asked for. The reference is the CPU's fused kernels,
/// and for these themselves the portable forms. Nothing is downloaded.
pub fn checks(backend: &Backend) -> impl Iterator<Item = Check> {
    let ops = cases::ALL.into_iter().map(|(name, make)| {
        compare(name, backend, cases::tolerance(backend.dtype()), |backend| {
            let all = make(&Maker::new(backend.device().clone()))?;
            let results = all.iter().map(|case| cases::results(case, backend));
            Ok(results.collect::<candle_core::Result<Vec<_>>>()?.concat())
        })
    });
    // Each step builds on the errors of the one before.
    let tolerance = if backend.dtype() == DType::F32 { 1e-4 } else { 1e-1 };
    let training =
        move |(name, method)| compare(name, backend, tolerance, |backend| train(backend, method));
    let narrow = backend.is_fused().then_some("16-bit products").into_iter();
    let narrow = narrow.map(|name| compare(name, backend, 1e-2, |it| Ok(products(it.is_fused()))));
    ops.chain(narrow).chain(TRAININGS.into_iter().map(training))
}

/// Forward and backward through a weight that is large enough to be rounded, if it `may_round`.
fn products(may_round: bool) -> Vec<Vec<f32>> {
    let (rows, weight) = (29, Matrix::new(Values::F32(numbers(801 * 147, 0)), 801, 147));
    let weight = Rhs::from(&weight).in_integers(may_round);
    let times = |rhs: Rhs<'_>| {
        let (depth, cols) = rhs.shape();
        let (x, mut y) = (numbers(rows * depth, 1), vec![0.0; rows * cols]);
        product(ViewMut::new(&mut y, rows, cols), Write::Replace, View::new(&x, rows, depth), rhs);
        y
    };
    vec![times(weight.t()), times(weight)]
}

fn compare(
    name: &'static str,
    backend: &Backend,
    tolerance: f64,
    work: impl Fn(&Backend) -> Result<Vec<Vec<f32>>>,
) -> Check {
    let timed = |backend: &Backend| {
        let start = Instant::now();
        (work(backend), start.elapsed())
    };
    let reference = if backend.is_fused() { Backend::cpu().portable() } else { Backend::cpu() };
    let (in_chunks, (found, duration)) = (work(&backend.in_small_chunks()), timed(backend));
    let (expected, reference_duration) = timed(&reference);
    let error = expected.and_then(|expected| {
        Ok(cases::error(&found?, &expected).max(cases::error(&in_chunks?, &expected)))
    });
    Check { name, error, tolerance, duration, reference_duration }
}

/// The losses, the gradients' norms and the adapter of a few steps. Only a quantized model has
/// adapter dropout, since that keeps layers from being stacked.
fn train(backend: &Backend, method: Option<Quantization>) -> Result<Vec<Vec<f32>>> {
    let folder = tempfile::tempdir().map_err(Error::io("write to", &std::env::temp_dir()))?;
    write_model(folder.path())?;
    let options = method.map_or_else(LoadOptions::new, |how| LoadOptions::new().quantize(how));
    let mut model = CausalLm::load_on(&Checkpoint::open(folder.path())?, options, backend)?;
    let dropout = if method.is_some() { 0.1 } else { 0.0 };
    lora::inject(&mut model, &LoraConfig::new(8).targets(Targets::AllLinear).dropout(dropout))?;

    // With a small epsilon, AdamW would turn the rounding of a gradient near zero into a whole step.
    let config = TrainConfig::new().lr(0.02).epsilon(0.01).weight_decay(0.1).batch_size(2);
    let config = config
        .schedule(Schedule::Constant)
        .gradient_checkpointing(method == Some(Quantization::Nf4));
    let mut trainer = Trainer::new(config);
    let example =
        |len: u32| Example::new((0..len).map(|at| (at * at + len) % VOCABULARY as u32).collect());
    let (data, mut results) = ([40, 7, 23].map(example), vec![Vec::new(); 2]);
    for _ in 0..4 {
        let step = trainer.step(&mut model, &data)?;
        results[0].push(step.loss as f32);
        results[1].push(step.grad_norm as f32);
    }
    for (_, var) in lora::parameters(&model)? {
        results.push(var.flatten_all()?.to_vec1()?);
    }
    Ok(results)
}

const VOCABULARY: usize = 300;

/// A Llama with random weights, too narrow for the CPU's integer products.
fn write_model(folder: &Path) -> Result<()> {
    let (hidden, kv_width, inner) = (96, 48, 120);
    let config = serde_json::json!({
        "model_type": "llama", "hidden_size": hidden, "intermediate_size": inner, "vocab_size": VOCABULARY,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "tie_word_embeddings": true, "attention_dropout": 0.1,
    });
    let block = [
        ("self_attn.q_proj", vec![hidden, hidden]),
        ("self_attn.k_proj", vec![kv_width, hidden]),
        ("self_attn.v_proj", vec![kv_width, hidden]),
        ("self_attn.o_proj", vec![hidden, hidden]),
        ("mlp.gate_proj", vec![inner, hidden]),
        ("mlp.up_proj", vec![inner, hidden]),
        ("mlp.down_proj", vec![hidden, inner]),
        ("input_layernorm", vec![hidden]),
        ("post_attention_layernorm", vec![hidden]),
    ];
    let blocks = (0..2)
        .flat_map(|i| block.clone().map(|(name, shape)| (format!("layers.{i}.{name}"), shape)));
    let ends = [("embed_tokens".into(), vec![VOCABULARY, hidden]), ("norm".into(), vec![hidden])];
    let mut tensors = HashMap::new();
    for ((name, shape), key) in blocks.chain(ends).zip(0..) {
        let tensor = Tensor::from_vec(numbers(shape.iter().product(), key), &*shape, &Device::Cpu)?;
        let tensor = tensor.affine(0.125, if shape.len() == 1 { 1.0 } else { 0.0 })?;
        tensors.insert(format!("model.{name}.weight"), tensor);
    }
    let path = folder.join("config.json");
    std::fs::write(&path, config.to_string()).map_err(Error::io("write", &path))?;
    Ok(candle_core::safetensors::save(&tensors, folder.join("model.safetensors"))?)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn the_cuda_kernels_train_on_the_host_as_the_cpu_does() {
        for (dtype, tolerance) in [(DType::F32, 1e-4), (DType::BF16, 1e-1)] {
            let backend = Backend::emulated().with_dtype(dtype).unwrap();
            for (name, method) in TRAININGS {
                let check = compare(name, &backend, tolerance, |backend| train(backend, method));
                assert!(check.passes(), "{backend}: {check:?}");
            }
        }
    }

    #[test]
    fn the_check_of_16_bit_products_rounds() {
        let error = cases::error(&products(true), &products(false));
        assert!(error > 1e-5 && error < 1e-3, "{error}");
    }

    #[test]
    fn a_wrong_result_or_a_failure_does_not_pass() {
        let portable = Backend::cpu().portable();
        let off = |backend: &Backend| Ok(vec![vec![if backend.is_fused() { 1.0 } else { 1.001 }]]);
        assert!(!compare("", &portable, 1e-4, off).passes());
        assert!(!compare("", &portable, 1e-4, |_| Err(crate::error::error!(Io, "no"))).passes());
    }
}
