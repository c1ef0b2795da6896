//! The walk over layers, as a walk over their tensors.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::{Tensor, Var};

use super::{
    Adapter, Embedding, Layer, LayerMut, Linear, ModuleTree, Norm, Pass, Vector, Vocabulary, Weight,
};
use crate::error::Result;

pub(crate) const WEIGHT: &str = "weight";
pub(crate) const BIAS: &str = "bias";
/// How the name of DoRA's magnitudes ends. PEFT reads it with or without `.weight` after it.
pub(crate) const MAGNITUDE: &str = ".lora_magnitude_vector";

/// A tensor of a layer.
#[derive(Clone, Copy)]
pub(crate) enum Part<M, V> {
    Matrix(M),
    Vector(V),
}

pub(crate) type PartRef<'a> = Part<&'a Weight, &'a Vector>;

impl<'a> PartRef<'a> {
    /// That of a matrix.
    pub fn adapter(self) -> Option<&'a Adapter> {
        let Self::Matrix(weight) = self else { return None };
        weight.adapter.as_ref()
    }

    /// Its own values that are trained: all, or some rows.
    pub fn trained(self) -> Option<&'a Var> {
        match self {
            Self::Matrix(_) => Some(&self.adapter()?.trained.as_ref()?.values),
            Self::Vector(vector) => vector.trained.as_ref(),
        }
    }

    /// The values that a forward pass amounts to, formed within candle's graph.
    pub fn in_graph(self, pass: &Pass) -> Result<Tensor> {
        match self {
            Self::Matrix(weight) => weight.in_graph(pass),
            Self::Vector(vector) => Ok(vector.resolve(pass)),
        }
    }
}

/// Visits each tensor, with its layer's path and its own name there. A weight precedes its bias.
pub(crate) fn for_each_part(
    model: &impl ModuleTree,
    mut visitor: impl FnMut(&str, &'static str, PartRef<'_>) -> Result<()>,
) -> Result<()> {
    model.visit("", &mut |path, layer| {
        let (weight, bias) = match layer {
            Layer::Linear(Linear { weight, bias }) => (Part::Matrix(weight), bias.as_ref()),
            Layer::Embedding(Embedding { weight, .. }) => (Part::Matrix(weight), None),
            Layer::Norm(Norm { weight, bias, .. }) => (Part::Vector(weight), bias.as_ref()),
        };
        visitor(path, WEIGHT, weight)?;
        bias.map_or(Ok(()), |bias| visitor(path, BIAS, Part::Vector(bias)))
    })
}

/// The same tensors in the same order, to change.
pub(crate) fn for_each_part_mut(
    model: &mut impl ModuleTree,
    mut visitor: impl FnMut(Part<&mut Weight, &mut Vector>),
) -> Result<()> {
    model.visit_mut("", &mut |_, layer| {
        let (weight, bias) = match layer {
            LayerMut::Linear(Linear { weight, bias }) => (Part::Matrix(weight), bias.as_mut()),
            LayerMut::Embedding(Embedding { weight, .. }) => (Part::Matrix(weight), None),
            LayerMut::Norm(Norm { weight, bias, .. }) => (Part::Vector(weight), bias.as_mut()),
        };
        [weight].into_iter().chain(bias.map(Part::Vector)).for_each(&mut visitor);
        Ok(())
    })
}

/// Visits the matrices alone.
pub(crate) fn for_each_weight(
    model: &impl ModuleTree,
    mut visitor: impl FnMut(&str, &Weight) -> Result<()>,
) -> Result<()> {
    for_each_part(model, |path, _, part| match part {
        Part::Matrix(weight) => visitor(path, weight),
        Part::Vector(_) => Ok(()),
    })
}

/// Clones of the matrices, by their index among all tensors, which is also that in a plan.
pub(crate) fn weights_by_index(model: &impl ModuleTree) -> Result<BTreeMap<usize, Weight>> {
    let (mut weights, mut index) = (BTreeMap::new(), 0);
    for_each_part(model, |_, _, part| {
        if let Part::Matrix(weight) = part {
            weights.insert(index, weight.clone());
        }
        index += 1;
        Ok(())
    })?;
    Ok(weights)
}

pub(crate) fn for_each_adapter_mut(
    model: &mut impl ModuleTree,
    mut visitor: impl FnMut(&mut Adapter),
) -> Result<()> {
    for_each_weight_mut(model, |weight| weight.adapter.iter_mut().for_each(&mut visitor))
}

pub(crate) fn for_each_weight_mut(
    model: &mut impl ModuleTree,
    mut visitor: impl FnMut(&mut Weight),
) -> Result<()> {
    for_each_part_mut(model, |part| {
        if let Part::Matrix(weight) = part {
            visitor(weight);
        }
    })
}

/// That of the model's adapter, if it has one that is on.
pub(crate) fn vocabulary_of(model: &impl ModuleTree) -> Option<Arc<Vocabulary>> {
    let mut found = None;
    let _ = for_each_weight(model, |_, weight| {
        found = found.take().or_else(|| Some(weight.active()?.vocabulary.clone()));
        Ok(())
    });
    found
}

/// Changes it in all of the adapter's layers.
pub(crate) fn change_vocabulary(
    model: &mut impl ModuleTree,
    change: impl Fn(&mut Vocabulary),
) -> Result<()> {
    let mut changed = None;
    for_each_adapter_mut(model, |adapter| {
        let new = changed.get_or_insert_with(|| {
            change(Arc::make_mut(&mut adapter.vocabulary));
            adapter.vocabulary.clone()
        });
        adapter.vocabulary = new.clone();
    })
}
