//! Layers that read one input, such as q, k and v, computed as one layer.
//!
//! Their weights lie one below another, and so do their A. Their B lie along a diagonal, so that
//! each meets only its own part of the inner activation. However many layers there are, that takes
//! three products forward and five backward.

use std::collections::HashSet;
use std::sync::Arc;

use candle_core::DType::F32;
use candle_core::{DType, Result, Tensor};

use super::Tensors;
use crate::engine::args::{LinearBackward, LinearLayer, Saved, with_columns};
use crate::engine::kernels::Matrix;
use crate::engine::primitives::{Rhs, Sum, Term};
use crate::engine::stacked::Stacked;
use crate::engine::{Array, Gradients, Operand};

pub(super) struct Stack<'a> {
    weights: Vec<&'a Arc<Matrix>>,
    /// `[A, B]` and their scale, if any layer has factors.
    factors: Option<([Stacked; 2], f32)>,
    /// One row, if any layer has a bias.
    bias: Option<Stacked>,
}

impl<'a> Stack<'a> {
    /// The weights must be frozen. The factors must have one scale, and no initial factors. Nor
    /// can they have dropout, which gives each A another input.
    pub fn of(layers: &'a [LinearLayer]) -> Option<Self> {
        let (mut weights, mut scale) = (Vec::new(), None);
        let (mut a, mut b, mut biases) = (Vec::new(), Vec::new(), Vec::new());
        let (mut rank, mut outputs) = (0, 0);
        for (LinearLayer { weight, bias, factors }, cols) in with_columns(layers) {
            let Operand::Frozen(matrix) = weight else { return None };
            weights.push(matrix);
            outputs = cols.end;
            biases.extend(bias.clone().map(|bias| (bias, [0, cols.start])));
            let Some(factors) = factors else { continue };
            let is_plain = factors.dropout.is_none() && factors.initial.is_none();
            if !is_plain || *scale.get_or_insert(factors.scale) != factors.scale {
                return None;
            }
            a.push((factors.a.clone(), [rank, 0]));
            b.push((factors.b.clone(), [cols.start, rank]));
            rank += factors.a.dims()[0];
        }
        let a = Stacked { shape: (rank, weights[0].cols()), blocks: a };
        let b = Stacked { shape: (outputs, rank), blocks: b };
        let bias = (!biases.is_empty()).then_some(Stacked { shape: (1, outputs), blocks: biases });
        Some(Self { weights, factors: scale.map(|scale| ([a, b], scale)), bias })
    }

    /// Copies the factors and biases of all `stacks` into one buffer, in the type of products.
    pub fn pack(on: &Tensors, stacks: impl Iterator<Item = Self>) -> Result<()> {
        let mut all = Vec::new();
        for Self { weights, factors, bias } in stacks {
            all.extend(factors.into_iter().flat_map(|(both, _)| both));
            all.extend(bias.filter(|_| weights.len() > 1));
        }
        pack(on, &all)
    }

    /// `[out, in]`
    fn weight(&self, on: &Tensors) -> Result<Rhs> {
        let matrices = self.weights.iter().map(|matrix| on.upload(matrix));
        Ok(Rhs::Frozen { matrices: matrices.collect::<Result<_>>()?, transposed: false })
    }

    /// `u = s · x · Aᵀ`, if there are factors.
    pub fn inner(&self, on: &Tensors, x: &Tensor) -> Result<Saved> {
        let Some(([a, _], scale)) = &self.factors else { return Ok(Saved::new()) };
        Ok(vec![on.sum([Term::new(x, packed(on, a)?.t()?).times(*scale)], on.dtype)?.into()])
    }

    /// The update comes first, so that the far larger base product is rounded only once.
    pub fn forward(&self, on: &Tensors, x: &Tensor, dtype: DType) -> Result<(Array, Saved)> {
        let (saved, mut terms) = (self.inner(on, x)?, Vec::new());
        if let Some(([_, b], _)) = &self.factors {
            terms.push(Term::new(saved[0].tensor(), packed(on, b)?.t()?));
        }
        terms.push(Term::new(x, self.weight(on)?.t()?));
        let start = match &self.bias {
            // A head's bias is not rounded.
            Some(bias) if self.weights.len() == 1 => Some(bias.blocks[0].0.detach()),
            bias => bias.as_ref().map(|bias| packed(on, bias)).transpose()?,
        };
        Ok((on.primitives().products(&[Sum { start, terms }], dtype)?.into(), saved))
    }

    /// For all but the biases.
    pub fn backward(
        self,
        on: &Tensors,
        LinearBackward { x, waiting, saved, dy, needs_dx, .. }: LinearBackward<'_>,
        gradients: &mut Gradients,
    ) -> Result<Option<Array>> {
        let (dy, weight, mut terms) = (on.cast(dy.tensor())?, self.weight(on)?, Vec::new());
        if let Some(([a, b], scale)) = self.factors {
            let du = on.sum([Term::new(&dy, packed(on, &b)?).times(scale)], on.dtype)?;
            terms.push(Term::new(&du, packed(on, &a)?));
            if b.is_trained() {
                add_gradient(on, b, [&dy, saved[0].tensor()], gradients)?;
            }
            let on = on.clone();
            let add_to_a = move |x: &Array, to: &mut Gradients| {
                add_gradient(&on, a, [&du, &on.cast(x.tensor())?], to)
            };
            match (x, waiting) {
                (None, _) => {}
                (Some(_), Some(waiting)) => waiting.push(Box::new(add_to_a)),
                (Some(kept), None) => add_to_a(&kept()?, gradients)?,
            }
        }
        terms.push(Term::new(&dy, weight));
        needs_dx.then(|| Ok(on.sum(terms, on.dtype)?.into())).transpose()
    }
}

fn pack(on: &Tensors, all: &[Stacked]) -> Result<()> {
    let (mut known, mut seen) = (on.packed.lock(), HashSet::new());
    let new =
        Vec::from_iter(all.iter().filter(|one| !known.contains_key(one) && seen.insert(*one)));
    let wholes = on.zeros(&Vec::from_iter(new.iter().map(|one| one.shape)), on.dtype)?;
    let mut additions = Vec::new();
    for (stacked, whole) in new.iter().zip(&wholes) {
        additions.extend(stacked.additions(whole)?);
    }
    on.primitives().add_each(&additions, None)?;
    known.extend(new.into_iter().cloned().zip(wholes));
    Ok(())
}

/// The matrix itself, which is made now if it was not expected.
fn packed(on: &Tensors, stacked: &Stacked) -> Result<Tensor> {
    pack(on, std::slice::from_ref(stacked))?;
    Ok(on.packed.lock()[stacked].clone())
}

/// Adds `dyᵀ · x` to the gradient of a stack.
fn add_gradient(
    on: &Tensors,
    of: Stacked,
    [dy, x]: [&Tensor; 2],
    to: &mut Gradients,
) -> Result<()> {
    let Some(sum) = to.stacks.get(&of) else {
        to.stacks.insert(of, on.sum([Term::new(&dy.t()?, x.clone())], F32)?);
        return Ok(());
    };
    on.primitives().add_batched(&sum.unsqueeze(0)?, 0, &dy.t()?.unsqueeze(0)?, &x.unsqueeze(0)?)
}
