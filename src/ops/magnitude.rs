//! DoRA (Liu et al. 2024): each output of an adapted layer gets a trained length of its own.

use std::sync::Arc;

use candle_core::{Error, Result, Tensor};

use super::dropout::Complement;
use super::{
    AnyOp, Backward, Factors, Floats, Op, Projection, Projections, Value, chain, sum, tracked,
};
use crate::kernels::vector;

#[derive(Clone)]
pub(crate) struct Magnitude {
    /// One per output.
    pub values: Tensor,
    /// The lengths that the outputs' weights have with the factors added. They count as constants.
    pub lengths: Lengths,
}

/// A device may fail to compute them, which is told when the op runs.
pub(crate) type Lengths = std::result::Result<Tensor, Arc<Error>>;

impl Magnitude {
    pub fn lengths(&self) -> Result<&Tensor> {
        self.lengths.as_ref().map_err(Error::msg)
    }

    fn lengths_on_cpu(&self) -> Floats<'_> {
        Floats::of(self.lengths.as_ref().expect("the CPU does not fail"))
    }

    /// What each output is multiplied by.
    pub fn gains(&self) -> Vec<f32> {
        let lengths = self.lengths_on_cpu();
        Floats::of(&self.values)
            .iter()
            .zip(lengths.iter())
            .map(|(value, length)| value / length)
            .collect()
    }

    /// `gains ⊙ op(x) + bias`
    pub fn after(self, op: AnyOp, bias: Option<Tensor>) -> AnyOp {
        chain([op, Arc::new(Rescale { magnitude: self, bias })])
    }
}

/// One layer as an op. With dropout, as in PEFT, the gains apply to what the layer makes of the
/// dropped input, and the rest of the input passes through the base weight alone.
pub(super) fn alone(layer: Projection) -> AnyOp {
    let plain = |layer| Arc::new(Projections(vec![layer])) as AnyOp;
    let Some(Factors { magnitude: Some(magnitude), dropout, .. }) = layer.factors.clone() else {
        return plain(layer);
    };
    let bare = Projection { weight: layer.weight, bias: None, factors: None, probe: None };
    let factors =
        layer.factors.map(|factors| Factors { dropout: None, magnitude: None, ..factors });
    let scaled = magnitude.after(plain(Projection { factors, ..bare.clone() }), layer.bias);
    match dropout {
        None => scaled,
        Some(mask) => sum(
            chain([Arc::new(mask.clone()), scaled]),
            chain([Arc::new(Complement(mask)), plain(bare)]),
        ),
    }
}

pub(super) struct Rescale {
    pub magnitude: Magnitude,
    pub bias: Option<Tensor>,
}

impl Op for Rescale {
    fn fused(self: Arc<Self>, x: Value, needs_dx: bool) -> (Value, Option<Backward>) {
        let gains = self.magnitude.gains();
        let kept = self.magnitude.values.track_op().then(|| x.clone().keep());
        let (mut y, bias) =
            (x.into_owned(), self.bias.as_ref().map(|bias| Floats::of(bias).to_vec()));
        y.for_each_row(|_, y| {
            y.iter_mut().zip(&gains).for_each(|(y, gain)| *y *= gain);
            bias.iter().for_each(|bias| vector::add_scaled(y, 1.0, bias));
        });
        if !needs_dx && self.trainable().is_empty() {
            return (y.into(), None);
        }
        let backward: Backward = Box::new(move |dy, gradients| {
            gradients.add_to_bias(self.bias.as_ref(), dy.view());
            if let Some(x) = kept.map(|kept| kept()) {
                let mut sums = vec![0.0; gains.len()];
                for i in 0..x.rows() {
                    sums.iter_mut()
                        .zip(x.row(i))
                        .zip(dy.row(i))
                        .for_each(|((sum, x), dy)| *sum += x * dy);
                }
                let lengths = self.magnitude.lengths_on_cpu();
                sums.iter_mut().zip(lengths.iter()).for_each(|(sum, length)| *sum /= length);
                gradients.add(&self.magnitude.values, sums);
            }
            let mut dx = needs_dx.then(|| Arc::unwrap_or_clone(dy))?;
            dx.for_each_row(|_, dx| dx.iter_mut().zip(&gains).for_each(|(dx, gain)| *dx *= gain));
            Some(Arc::new(dx))
        });
        (y.into(), Some(backward))
    }

    fn trainable(&self) -> Vec<Tensor> {
        tracked([&self.magnitude.values].into_iter().chain(&self.bias))
    }
}
