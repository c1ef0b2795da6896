//! A candle model's tensors as this crate's layers, which carry the adapter for it.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use parking_lot::Mutex;

use crate::error::{Result, ensure};
use crate::nn::matching::is_table;
use crate::nn::{BIAS, Embedding, Linear, ModuleTree, Norm, WEIGHT, join_path};

pub(super) struct Shadow {
    /// In the order that the model asks for them.
    pub layers: Vec<(String, Box<dyn ModuleTree + Send + Sync>)>,
    /// The tensors that no adapter can change.
    pub others: HashMap<String, Tensor>,
}

struct Request {
    name: String,
    tensor: Tensor,
    hint: Option<Init>,
}

/// Passes requests on, and keeps the answers.
struct Recorder(VarBuilder<'static>, Arc<Mutex<Vec<Request>>>);

impl Recorder {
    fn keep(&self, name: &str, hint: Option<Init>, tensor: Tensor) -> Tensor {
        let (mut requests, tensor) = (self.1.lock(), tensor.detach());
        if !requests.iter().any(|earlier| earlier.name == name) {
            requests.push(Request { name: name.into(), tensor: tensor.clone(), hint });
        }
        tensor
    }
}

impl SimpleBackend for Recorder {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        hint: Init,
        dtype: DType,
        _: &Device,
    ) -> candle_core::Result<Tensor> {
        Ok(self.keep(name, Some(hint), self.0.get_with_hints_dtype(shape, name, hint, dtype)?))
    }

    fn get_unchecked(&self, name: &str, dtype: DType, _: &Device) -> candle_core::Result<Tensor> {
        Ok(self.keep(name, None, self.0.get_unchecked_dtype(name, dtype)?))
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains_tensor(name)
    }
}

impl Shadow {
    pub fn of<M>(
        base: VarBuilder<'static>,
        constructor: impl Fn(VarBuilder<'static>) -> candle_core::Result<M>,
    ) -> Result<Self> {
        let (dtype, device, requests) = (base.dtype(), base.device().clone(), Arc::default());
        let recorder = Box::new(Recorder(base, Arc::clone(&requests)));
        constructor(VarBuilder::from_backend(recorder, dtype, device))?;
        let requests: Vec<Request> = std::mem::take(&mut *requests.lock());

        let (mut order, mut others) = (Vec::new(), HashMap::new());
        for Request { name, tensor, hint } in requests {
            let path = if name == WEIGHT { Some("") } else { name.strip_suffix(".weight") };
            if let Some(path) = path.filter(|_| tensor.dtype().is_float() && tensor.rank() <= 2) {
                order.push((path.to_owned(), hint));
            }
            others.insert(name, tensor);
        }
        let mut layers = Vec::<(_, Box<dyn ModuleTree + Send + Sync>)>::new();
        for (path, hint) in order {
            let [weight_name, bias_name] = [WEIGHT, BIAS].map(|part| join_path(&path, part));
            let Some(&outputs) = others[&weight_name].dims().first() else { continue };
            let weight = &others.remove(&weight_name).expect("it was asked for");
            let is_drawn_as_table = matches!(hint, Some(Init::Randn { mean: 0.0, stdev: 1.0 }));
            let has_bias = others.get(&bias_name).is_some_and(|bias| bias.dims() == [outputs]);
            let bias = if has_bias { others.remove(&bias_name) } else { None };
            let layer: Box<dyn ModuleTree + Send + Sync> = match weight.rank() {
                // It only holds the vectors. The model has its own norm.
                1 => Box::new(Norm::layer(weight, bias.as_ref(), 0.0)?),
                _ if !has_bias && (is_drawn_as_table || is_table(&path)) => {
                    Box::new(Embedding::new(weight)?)
                }
                _ => Box::new(Linear::new(weight, bias.as_ref())?),
            };
            layers.push((path, layer));
        }
        ensure!(
            !layers.is_empty(),
            Model,
            "the constructor asked its VarBuilder for no matrix named `weight`, so there is no layer to adapt"
        );
        Ok(Self { layers, others })
    }
}
