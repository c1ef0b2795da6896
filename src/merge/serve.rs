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
        let indices = inventory.slots.iter().map(|slot| slot.name.clone()).zip(0..).collect();
        let backend = Backend { tensors: tensors.clone(), indices, asked: asked.clone() };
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

struct Backend {
    tensors: Arc<Tensors>,
    indices: HashMap<String, usize>,
    asked: Arc<[AtomicBool]>,
}

impl Backend {
    /// By its name in the merged model, or in the checkpoint.
    fn find(&self, name: &str) -> candle_core::Result<usize> {
        let prefixed = || self.indices.get(&format!("{}{name}", self.tensors.inventory.prefix));
        let missing = || candle_core::Error::CannotFindTensor { path: name.into() };
        self.indices.get(name).or_else(prefixed).copied().ok_or_else(missing)
    }

    fn tensor(&self, index: usize, dtype: DType, device: &Device) -> Result<Tensor> {
        let shape = &*self.tensors.shapes[index];
        let precision = precision_of(dtype).unwrap_or(Precision::F32);
        let tensor = match self.tensors.foreign(index)? {
            Some((own, bytes)) => Tensor::from_raw_buffer(&bytes, own.try_into()?, shape, device),
            None => match self.tensors.values(index, precision, None)? {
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
        let (own, wanted) = (&self.tensors.shapes[self.find(name)?], shape.dims());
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
