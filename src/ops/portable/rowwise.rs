//! Norms, activations, RoPE, dropout and DoRA's gains.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};

use super::{Context, Held, Outcome, Portable, by_formula, through};
use crate::device::{Draw, normalized};
use crate::ops::dropout::Complement;
use crate::ops::magnitude::Rescale;
use crate::ops::{Activation, Angles, Mask, Normalize, Op, Rope, Scale};

impl Portable for Normalize {
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, on: &Context) -> Result<Outcome> {
        let Self { normalizer, weight, bias } = (*self).clone();
        if !self.trainable().is_empty() {
            let formula =
                move |all: &[Tensor]| normalized(&all[0], normalizer, &all[1], all.get(2));
            return by_formula(x, [weight].into_iter().chain(bias).collect(), needs_dx, formula);
        }
        let (there, back) = (on.clone(), on.clone());
        let (y, x) = Held::cheap(x, move |x| {
            there.engine().normalize(x, normalizer, &weight, bias.as_ref())
        })?;
        let dx = move |dy| back.engine().normalize_back(&x()?, normalizer, &self.weight, &dy);
        Ok((y, through(needs_dx, dx)))
    }
}

impl Portable for Activation {
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, on: &Context) -> Result<Outcome> {
        let (Self { function, gated }, there, back) = (*self, on.clone(), on.clone());
        let (y, x) = Held::cheap(x, move |x| there.engine().activate(x, function, gated))?;
        Ok((
            y,
            through(needs_dx, move |dy| back.engine().activate_back(&x()?, function, gated, &dy)),
        ))
    }
}

impl Portable for Scale {
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, _: &Context) -> Result<Outcome> {
        // In bf16 the factor itself would be rounded.
        let scaled =
            move |x: &Tensor| (x.to_dtype(DType::F32)? * f64::from(self.0))?.to_dtype(x.dtype());
        Ok((scaled(&x.tensor)?.into(), through(needs_dx, move |dy| scaled(&dy))))
    }
}

impl Portable for Rope {
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, on: &Context) -> Result<Outcome> {
        let angles = on.once(&self, 0, || {
            let Angles { cos, sin, half } = &self.angles;
            let rows = cos.chunks(*half).zip(sin.chunks(*half)).flat_map(|(cos, sin)| [cos, sin]);
            Tensor::from_vec(Vec::from_iter(rows).concat(), ((), 2 * half), on.backend.device())
        })?;
        let on = on.clone();
        let turn = move |x: &Tensor, sign| on.engine().rotate(x, &angles, self.heads, sign);
        Ok((turn(&x.tensor, 1.0)?.into(), through(needs_dx, move |dy| turn(&dy, -1.0))))
    }
}

impl Mask {
    pub(super) fn draw(&self, on: &Context) -> Result<Draw> {
        let keys = self.row_keys.iter().map(|&key| key as i64);
        let placed = on.once(&self.row_keys, 0, || Tensor::from_iter(keys, on.backend.device()))?;
        let keys = (self.row_keys.clone(), (*placed).clone());
        Ok(Draw { keys, place: self.place, probability: self.probability })
    }

    pub(super) fn drop_out(&self, x: &Tensor, on: &Context) -> Result<Tensor> {
        on.engine().drop_out(x, &self.draw(on)?)
    }
}

impl Portable for Mask {
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, on: &Context) -> Result<Outcome> {
        let on = on.clone();
        let y = self.drop_out(&x.tensor, &on)?;
        Ok((y.into(), through(needs_dx, move |dy| self.drop_out(&dy, &on))))
    }
}

impl Portable for Complement {
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, on: &Context) -> Result<Outcome> {
        let on = on.clone();
        let rest = move |x: &Tensor| x - self.0.drop_out(x, &on)?;
        Ok((rest(&x.tensor)?.into(), through(needs_dx, move |dy| rest(&dy))))
    }
}

impl Portable for Rescale {
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, _: &Context) -> Result<Outcome> {
        let lengths = self.magnitude.lengths()?.clone();
        let tensors = [&self.magnitude.values].into_iter().chain(&self.bias).cloned().collect();
        by_formula(x, tensors, needs_dx, move |all| {
            let y = all[0].broadcast_mul(&(&all[1] / &lengths)?)?;
            all[2..].iter().try_fold(y, |y, bias| y.broadcast_add(bias))
        })
    }
}
