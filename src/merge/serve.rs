//! Serves the merged tensors to a candle model's constructor.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use super::Merged;
use super::options::precision_of;
use super::tensors::Tensors;
use crate::checkpoint::Piece;
use crate::engine::kernels::{Precision, Values};
use crate::error::{Result, ensure};
use crate::wording::some_of;

impl Merged {
    /// Runs `constructor` on a `VarBuilder` that serves the merged tensors in `dtype`, and returns
    /// its model. Take the model's settings from [`config`](Self::config).
    ///
    /// # Errors
    ///
    /// The model must ask for every tensor that the adapter changes, or it would compute something
    /// else than PEFT does. A head that the adapter has untied is one of these.
    pub fn build<M>(
        &self,
        dtype: DType,
        device: &Device,
        constructor: impl FnOnce(VarBuilder<'static>) -> candle_core::Result<M>,
    ) -> Result<M> {
        let (tensors, inventory) = (&self.tensors, &self.tensors.inventory);
        let asked: Arc<[_]> = inventory.slots.iter().map(|_| AtomicBool::new(false)).collect();
        let outputs = (0..asked.len()).flat_map(|index| {
            let own = tensors.outputs(index).into_iter();
            own.map(move |(name, shape, piece)| (name, Served { index, shape, piece }))
        });
        let backend =
            Backend { tensors: tensors.clone(), served: outputs.collect(), asked: asked.clone() };
        let model =
            constructor(VarBuilder::from_backend(Box::new(backend), dtype, device.clone()))?;

        let is_asked = |index: usize| asked[index].load(Ordering::Relaxed);
        let ends = inventory.tied_ends();
        ensure!(
            !tensors.unties() || ends.is_none_or(|[_, head]| is_asked(head)),
            Adapter,
            "the adapter sets the head apart from the token embedding, but the model never asked for `lm_head.weight`; \
             give it a config in which they are not tied, such as the one from `Merged::config`"
        );
        let is_served = |index| match ends.filter(|ends| ends.contains(&index) && !tensors.unties())
        {
            Some(ends) => ends.into_iter().any(is_asked),
            None => is_asked(index),
        };
        let unused = (0..asked.len())
            .filter(|&index| tensors.adapters[index].is_some() && !is_served(index));
        let unused =
            some_of(unused.map(|index| inventory.slots[index].name.escape_debug()), "\n  ");
        ensure!(
            unused.is_empty(),
            Adapter,
            "the model never asked for these tensors, which the adapter changes:\n  {unused}"
        );
        Ok(model)
    }
}

/// A slot's tensor, or a piece of it.
struct Served {
    index: usize,
    shape: Vec<usize>,
    piece: Option<Piece>,
}

struct Backend {
    tensors: Arc<Tensors>,
    served: HashMap<String, Served>,
    asked: Arc<[AtomicBool]>,
}

impl Backend {
    /// By its name in the merged model, or in the checkpoint.
    fn find(&self, name: &str) -> candle_core::Result<&Served> {
        let prefixed = || self.served.get(&format!("{}{name}", self.tensors.inventory.prefix));
        let missing = || candle_core::Error::CannotFindTensor { path: name.into() };
        self.served.get(name).or_else(prefixed).ok_or_else(missing)
    }

    fn tensor(&self, served: &Served, dtype: DType, device: &Device) -> Result<Tensor> {
        let (index, shape) = (served.index, &*served.shape);
        let precision = precision_of(dtype).unwrap_or(Precision::F32);
        let tensor = match self.tensors.foreign(index)? {
            Some((own, bytes)) => Tensor::from_raw_buffer(&bytes, own.try_into()?, shape, device),
            None => match self.tensors.values((index, served.piece.as_ref()), precision, None)? {
                Values::F32(values) => Tensor::from_vec(values, shape, device),
                Values::Bf16(values) => Tensor::from_vec(values, shape, device),
                Values::F16(values) => Tensor::from_vec(values, shape, device),
            },
        };
        self.asked[index].store(true, Ordering::Relaxed);
        Ok(tensor?.to_dtype(dtype)?)
    }
}

impl SimpleBackend for Backend {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let (own, wanted) = (&self.find(name)?.shape, shape.dims());
        if own != wanted {
            return Err(candle_core::Error::Msg(format!(
                "`{name}` is {own:?} with the adapter, but the model asks for {wanted:?}; give it the config from `Merged::config`, and see that it reads every size there"
            )));
        }
        self.get_unchecked(name, dtype, device)
    }

    fn get_unchecked(
        &self,
        name: &str,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        Ok(self.tensor(self.find(name)?, dtype, device)?)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.find(name).is_ok()
    }
}
