//! Who computes what, and what rank 0 hands to the others.

use std::ops::Range;

use candle_core::{Tensor, Var};

use super::Cluster;
use crate::error::{Result, ensure};
use crate::nn::{ModuleTree, for_each_weight};
use crate::train::pins::Pins;

impl Cluster {
    /// This rank's examples among some of these sizes. The shares follow one another, and have about
    /// as many tokens each.
    pub(in crate::train) fn share(&self, sizes: impl Iterator<Item = usize>) -> Range<usize> {
        let sizes = Vec::from_iter(sizes.map(|size| size.max(1)));
        let total: usize = sizes.iter().sum();
        // An example goes to the rank in whose part of the tokens its middle lies.
        let owners = sizes.iter().scan(0, |before, size| {
            let middle = 2 * std::mem::replace(before, *before + size) + size;
            Some(middle * self.size() / (2 * total))
        });
        let owners = Vec::from_iter(owners);
        owners.partition_point(|&owner| owner < self.rank())
            ..owners.partition_point(|&owner| owner <= self.rank())
    }

    /// Refuses ranks that would not compute the same thing.
    pub(in crate::train) fn check_alike(&self, pins: Pins) -> Result<()> {
        let all = self.exchange("starting", pins)?;
        (1..).zip(&all[1..]).try_for_each(|(rank, other)| all[0].check_rank(other, rank))
    }

    /// Gives every rank the adapter of rank 0. Initializers can differ between kinds of CPU.
    pub(in crate::train) fn share_adapter(
        &self,
        model: &impl ModuleTree,
        parameters: &[(String, Var)],
    ) -> Result<()> {
        let mut tensors =
            Vec::from_iter(parameters.iter().map(|(_, var)| var.as_detached_tensor()));
        for_each_weight(model, |_, weight| {
            tensors
                .extend(weight.lora().and_then(|lora| lora.initial.clone()).into_iter().flatten());
            Ok(())
        })?;
        let own = flattened(&tensors)?;
        let bytes = self.broadcast(bytemuck::cast_slice(&own).to_vec())?;
        ensure!(
            bytes.len() == size_of_val(&*own),
            Config,
            "its adapter has other shapes than that of rank 0"
        );
        for (tensor, values) in
            tensors.iter().zip(shaped(bytemuck::pod_collect_to_vec(&bytes), &tensors)?)
        {
            tensor.slice_set(&values, 0, 0)?;
        }
        Ok(())
    }
}

/// The values of tensors on one device, in one copy from there.
pub(in crate::train) fn flattened(tensors: &[Tensor]) -> Result<Vec<f32>> {
    let flat = tensors.iter().map(Tensor::flatten_all).collect::<candle_core::Result<Vec<_>>>()?;
    Ok(if flat.is_empty() { Vec::new() } else { Tensor::cat(&flat, 0)?.to_vec1()? })
}

/// The way back, to the shapes and the device of `like`.
pub(in crate::train) fn shaped(values: Vec<f32>, like: &[Tensor]) -> Result<Vec<Tensor>> {
    let (len, mut end) = (values.len(), 0);
    let all = Tensor::from_vec(values, len, like[0].device())?;
    let next = |like: &Tensor| {
        end += like.elem_count();
        Ok(all.narrow(0, end - like.elem_count(), like.elem_count())?.reshape(like.shape())?)
    };
    like.iter().map(next).collect()
}
