//! A model of your own on the fast path: a small gated network that learns to add two digits.
//! It is quantized, adapted, trained with its own loss, saved and loaded again.
//!
//! `cargo run --release --example own_model`

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::candle_core::{DType, Device, Tensor};
use candle_tune::candle_nn::{VarBuilder, VarMap, init};
use candle_tune::lora::{self, LoraConfig, Targets};
use candle_tune::nn::{Embedding, Linear, ModelInfo, Norm, Pass};
use candle_tune::quant::{self, Quantization};
use candle_tune::train::{Loss, Model, TrainConfig, Trainer};
use candle_tune::{Result, module_tree};

const WIDTH: usize = 128;

struct Adder {
    digits: Embedding,
    blocks: Vec<Block>,
    head: Linear,
}

struct Block {
    norm: Norm,
    gate: Linear,
    value: Linear,
}

// This is all that injecting, quantizing and saving need to know.
module_tree!(Adder { digits, blocks, head }, |_| ModelInfo::new().head("head"));
module_tree!(Block { norm, gate, value });

impl Adder {
    fn new(vb: &VarBuilder) -> Result<Self> {
        let matrix =
            |name: &str, rows| vb.get_with_hints((rows, WIDTH), name, init::DEFAULT_KAIMING_NORMAL);
        let block = |i: usize| {
            Ok(Block {
                norm: Norm::rms(&Tensor::ones(WIDTH, DType::F32, vb.device())?, 1e-5)?,
                gate: Linear::new(&matrix(&format!("gate{i}"), WIDTH)?, None)?,
                value: Linear::new(&matrix(&format!("value{i}"), WIDTH)?, None)?,
            })
        };
        Ok(Self {
            digits: Embedding::new(&matrix("digits", 10)?)?,
            blocks: (0..2).map(block).collect::<Result<_>>()?,
            head: Linear::new(&matrix("head", 1)?, None)?,
        })
    }

    fn sums(&self, pairs: &[&[u32; 2]], pass: &Pass) -> Result<Tensor> {
        let ids = Tensor::from_iter(pairs.iter().flat_map(|pair| **pair), &Device::Cpu)?;
        let mut x = self.digits.forward(&ids.reshape(((), 2))?, pass)?.sum(1)?;
        for Block { norm, gate, value } in &self.blocks {
            let y = norm.forward(&x, pass)?;
            x = (x + (gate.forward(&y, pass)?.silu()? * value.forward(&y, pass)?)?)?;
        }
        Ok(self.head.forward(&x, pass)?.squeeze(1)?)
    }
}

impl Model for Adder {
    type Example = [u32; 2];

    /// The pseudo-Huber loss, and how many sums round to the right one.
    fn loss(&self, batch: &[&[u32; 2]], pass: &Pass) -> Result<Loss> {
        let wanted = Tensor::from_iter(batch.iter().map(|[a, b]| (a + b) as f32), &Device::Cpu)?;
        let errors = (self.sums(batch, pass)? - wanted)?;
        let right = errors.to_vec1::<f32>()?.iter().filter(|error| error.abs() < 0.5).count();
        let losses = ((errors.sqr()? + 1.0)?.sqrt()? - 1.0)?;
        Ok(Loss::new(losses.sum_all()?, batch.len()).with_correct(right))
    }
}

fn main() -> Result<()> {
    // Random weights stand in for pretrained ones, which a VarBuilder would read from a file.
    let vb = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu);
    let base = || -> Result<Adder> {
        let mut model = Adder::new(&vb)?;
        quant::quantize(&mut model, Quantization::Nf4)?;
        Ok(model)
    };
    let mut model = base()?;
    println!("{}", lora::inject(&mut model, &LoraConfig::new(4).targets(Targets::AllLinear))?);

    let data = Vec::from_iter((0..100).map(|n| [n / 10, n % 10]));
    let mut trainer = Trainer::new(TrainConfig::new().steps(400).batch_size(25).lr(5e-3));
    let before = trainer.evaluate(&model, &data)?;
    trainer.fit(&mut model, &data)?;

    let folder = std::env::temp_dir().join("candle-tune-adder");
    println!("{}", adapter::save(&model, &folder, SaveOptions::new())?);
    let mut reloaded = base()?;
    adapter::load(&mut reloaded, &folder)?;
    let after = trainer.evaluate(&reloaded, &data)?;
    assert!(after == trainer.evaluate(&model, &data)? && after.loss < before.loss / 10.0);
    println!(
        "the loss went from {:.3} to {:.3}, and the adapter is in {}",
        before.loss,
        after.loss,
        folder.display()
    );
    println!("7 + 5 = {:.2}", reloaded.sums(&[&[7, 5]], &Pass::eval())?.to_vec1::<f32>()?[0]);
    Ok(())
}
