//! Trains an adapter on a model that is written with plain `candle_nn` layers, without changing it.
//!
//! # Train a candle model as it is
//!
//! ```
//! use candle_tune::candle_core::{DType, Device, Module, Tensor};
//! use candle_tune::candle_nn::{Linear, VarBuilder, VarMap, linear};
//! use candle_tune::host::Hosted;
//! use candle_tune::lora::{self, LoraConfig, Targets};
//! use candle_tune::train::{FitOptions, Loss, TrainConfig, Trainer};
//!
//! struct Net { hidden: Linear, out: Linear }
//!
//! // Any VarBuilder will do, such as `from_buffered_safetensors`. This one draws random weights.
//! let vb = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu);
//! let mut model = Hosted::new(
//!     vb,
//!     |vb| Ok(Net { hidden: linear(1, 16, vb.pp("hidden"))?, out: linear(16, 1, vb.pp("out"))? }),
//!     |net: &mut Net, batch: &[&(f32, f32)], _pass| {
//!         let (x, y): (Vec<f32>, Vec<f32>) = batch.iter().copied().copied().unzip();
//!         let column = |values| Tensor::from_vec(values, (batch.len(), 1), &Device::Cpu);
//!         let guess = net.out.forward(&net.hidden.forward(&column(x)?)?.tanh()?)?;
//!         Ok(Loss::new((guess - column(y)?)?.sqr()?.sum_all()?, batch.len()))
//!     },
//! )?;
//! lora::inject(&mut model, &LoraConfig::new(2).targets(Targets::AllLinear))?;
//!
//! let data = [(-1.0, 0.5), (0.0, 0.0), (1.0, -0.5)];
//! let mut trainer = Trainer::new(TrainConfig::new().steps(200).lr(0.01));
//! let summary = trainer.fit_with(&mut model, &data, FitOptions::new().eval_data(&data))?;
//! assert!(summary.after.unwrap().loss < summary.before.unwrap().loss);
//! let net: Net = model.build()?; // with the adapter in its weights
//! # Ok::<(), candle_tune::Error>(())
//! ```

mod check;
mod hosted;
mod shadow;

pub use hosted::Hosted;
