//! A plain candle model as one that the trainer takes.

use std::fmt;

use candle_core::{DType, Device};
use candle_nn::VarBuilder;

use super::check;
use super::shadow::Shadow;
use crate::arch::HEAD;
use crate::error::{Result, ensure, error};
use crate::nn::{
    ModelInfo, ModuleTree, Pass, Visitor, VisitorMut, for_each_part, for_each_weight, join_path,
};
use crate::train::{Loss, Model};

type Constructor<M> = dyn Fn(VarBuilder<'static>) -> candle_core::Result<M> + Send + Sync;
type LossOf<M, E> = dyn Fn(&mut M, &[&E], &Pass) -> Result<Loss> + Send + Sync;

/// A candle model `M` that trains on examples `E`. It is a [`Model`], so injecting, training,
/// saving and loading an adapter work as for any other.
///
/// For each batch the model is constructed anew, from weights `W + s·B·A` that are part of
/// candle's graph. So there is no LoRA dropout, and a step costs as much as one of full
/// fine-tuning; a model that is built from [this crate's layers](crate::nn) has neither limit.
///
/// candle's fused norms, softmax and RoPE cut gradients and say nothing. So before the first step
/// the gradients are compared with finite differences, and a model that fails is refused.
pub struct Hosted<M, E> {
    shadow: Shadow,
    constructor: Box<Constructor<M>>,
    loss: Box<LossOf<M, E>>,
    dtype: DType,
    device: Device,
    info: ModelInfo,
    is_checked: bool,
}

impl<M, E> Hosted<M, E> {
    /// Runs `constructor` once on `base`, and keeps the tensors that it asks for. A matrix named
    /// `PATH.weight` becomes the layer `PATH`: an embedding if `candle_nn::embedding` made it, and
    /// otherwise a linear layer, `[out, in]`.
    ///
    /// `loss` gives the loss of a batch. It must have no randomness unless the pass
    /// [is training](Pass::is_training).
    pub fn new(
        base: VarBuilder<'static>,
        constructor: impl Fn(VarBuilder<'static>) -> candle_core::Result<M> + Send + Sync + 'static,
        loss: impl Fn(&mut M, &[&E], &Pass) -> Result<Loss> + Send + Sync + 'static,
    ) -> Result<Self> {
        let (dtype, device) = (base.dtype(), base.device().clone());
        let shadow = Shadow::of(base, &constructor)?;
        let has_head = shadow.layers.iter().any(|(path, _)| path == HEAD);
        let info = if has_head { ModelInfo::new().head(HEAD) } else { ModelInfo::new() };
        let (constructor, loss) = (Box::new(constructor), Box::new(loss));
        Ok(Self { shadow, constructor, loss, dtype, device, info, is_checked: true })
    }

    /// Names the model's head and its default targets. Without this, only `lm_head` is a head.
    #[must_use]
    pub fn with_info(self, info: ModelInfo) -> Self {
        Self { info, ..self }
    }

    /// Leaves out the comparison with finite differences, for a loss that stops or bends gradients
    /// on purpose.
    #[must_use]
    pub fn without_gradient_check(self) -> Self {
        Self { is_checked: false, ..self }
    }

    /// The candle model, with the adapter as it is now in its weights.
    pub fn build(&self) -> Result<M> {
        self.build_for(&Pass::eval())
    }

    fn build_for(&self, pass: &Pass) -> Result<M> {
        let mut tensors = self.shadow.others.clone();
        for_each_part(self, |path, name, part| {
            tensors.insert(join_path(path, name), part.in_graph(pass)?);
            Ok(())
        })?;
        Ok((self.constructor)(VarBuilder::from_tensors(tensors, self.dtype, &self.device))?)
    }
}

impl<M, E> ModuleTree for Hosted<M, E> {
    fn visit(&self, path: &str, visitor: Visitor<'_>) -> Result<()> {
        let mut layers = self.shadow.layers.iter();
        layers.try_for_each(|(name, layer)| layer.visit(&join_path(path, name), visitor))
    }

    fn visit_mut(&mut self, path: &str, visitor: VisitorMut<'_>) -> Result<()> {
        let mut layers = self.shadow.layers.iter_mut();
        layers.try_for_each(|(name, layer)| layer.visit_mut(&join_path(path, name), visitor))
    }

    fn info(&self) -> ModelInfo {
        self.info.clone()
    }
}

impl<M, E> Model for Hosted<M, E> {
    type Example = E;

    fn loss(&self, batch: &[&E], pass: &Pass) -> Result<Loss> {
        (self.loss)(&mut self.build_for(pass)?, batch, pass)
    }

    fn check_gradients(&self, batch: &[&E]) -> Result<()> {
        ensure!(
            matches!(self.dtype, DType::F32 | DType::F64),
            Config,
            "weights in {} would round the adapter's first steps away; give the VarBuilder the dtype f32",
            self.dtype.as_str()
        );
        for_each_weight(self, |_, weight| {
            ensure!(
                weight.lora().is_none_or(|lora| lora.settings.dropout == 0.0),
                Config,
                "a hosted model gets the adapter inside its weights, so it can have no LoRA dropout; set that to 0"
            );
            Ok(())
        })?;
        if !self.is_checked || batch.is_empty() {
            return Ok(());
        }
        // The model itself is in evaluation either way, so that its dropout is off. DoRA's
        // gradient takes its lengths for constants, so they must stay as they are first found.
        for pair in batch.chunks(2) {
            let pass = Pass::frozen();
            let loss = |is_tracked| {
                let mut model =
                    self.build_for(&if is_tracked { pass.tracking() } else { pass.clone() })?;
                (self.loss)(&mut model, pair, &pass)
            };
            if check::gradients(self, &loss)? {
                return Ok(());
            }
        }
        Err(error!(
            Data,
            "the first {} examples give no gradient, so the model's cannot be checked; put one first that does, \
             or use `Hosted::without_gradient_check`",
            batch.len()
        ))
    }
}

impl<M, E> fmt::Debug for Hosted<M, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hosted")
            .field("dtype", &self.dtype)
            .field("info", &self.info)
            .finish_non_exhaustive()
    }
}
