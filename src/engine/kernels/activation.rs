//! Activation functions and their derivatives, plain and gated.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::ops::{Add, Div, Mul, Sub};

use pulp::Simd;

use super::simd::dispatched;
use super::vector::exp_negative;
use super::{Buffer, lanes};

/// In the order of `Function` in kernels.cu.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Function {
    Gelu,
    GeluTanh,
    Relu,
    Silu,
    Tanh,
    Sigmoid,
    /// For a plain product, when gated.
    Identity,
}

/// A register with the usual operators, so that formulas read as formulas.
#[derive(Clone, Copy)]
struct Lanes<S: Simd>(S, S::f32s);

macro_rules! operators {
    ($($name:ident $method:ident $operation:ident),*) => {$(
        impl<S: Simd> $name for Lanes<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, self.0.$operation(self.1, other.1))
            }
        }

        impl<S: Simd> $name<f32> for Lanes<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.$method(self.all(other))
            }
        }
    )*};
}
operators!(Add add add_f32s, Sub sub sub_f32s, Mul mul mul_f32s, Div div div_f32s);

impl<S: Simd> Lanes<S> {
    #[inline(always)]
    fn all(self, value: f32) -> Self {
        Self(self.0, self.0.splat_f32s(value))
    }

    #[inline(always)]
    fn abs(self) -> Self {
        Self(self.0, self.0.abs_f32s(self.1))
    }

    #[inline(always)]
    fn exp_negative(self) -> Self {
        Self(self.0, exp_negative(self.0, self.1))
    }

    /// `low` where this is zero or less, and elsewhere `high`.
    #[inline(always)]
    fn by_sign(self, low: Self, high: Self) -> Self {
        let is_low = self.0.less_than_or_equal_f32s(self.1, self.0.splat_f32s(0.0));
        Self(self.0, self.0.select_f32s(is_low, low.1, high.1))
    }

    #[inline(always)]
    fn sigmoid(self) -> Self {
        let e = (self.abs() * -1.0).exp_negative();
        self.by_sign(e, self.all(1.0)) / (e + 1.0)
    }

    /// Near zero the exponential would lose digits, so there it is the polynomial from Cephes.
    #[inline(always)]
    fn tanh(self) -> Self {
        let (square, e) = (self * self, (self.abs() * -2.0).exp_negative());
        let series = (square * -5.704_988_7e-3 + 2.063_908_8e-2) * square - 5.373_971_5e-2;
        let series = (series * square + 1.333_144_2e-1) * square - 3.333_328e-1;
        let far = (self.all(1.0) - e) / (e + 1.0);
        (self.abs() - 0.625).by_sign(series * square * self + self, self.by_sign(far * -1.0, far))
    }
}

impl Function {
    /// The value and the slope.
    #[inline(always)]
    fn at<S: Simd>(self, x: Lanes<S>) -> (Lanes<S>, Lanes<S>) {
        let (zero, one) = (x.all(0.0), x.all(1.0));
        match self {
            Self::Silu => {
                let s = x.sigmoid();
                (x * s, s + x * s * (one - s))
            }
            // (1 + tanh z) / 2 = sigmoid(2z)
            Self::GeluTanh => {
                const LINEAR: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
                const CUBIC: f32 = LINEAR * 0.044_715;
                let s = (x * (x * CUBIC * x + LINEAR)).sigmoid();
                (x * s, s + x * s * (one - s) * (x * (3.0 * CUBIC) * x + LINEAR))
            }
            // The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7.
            Self::Gelu => {
                let bell = (x * -0.5 * x).exp_negative();
                let t = one / (x.abs() * (0.327_591_1 * FRAC_1_SQRT_2) + 1.0);
                let series =
                    (((t * 1.061_405_4 - 1.453_152_1) * t + 1.421_413_8) * t - 0.284_496_72) * t;
                let tail = t * 0.5 * (series + 0.254_829_6) * bell;
                let below = x.by_sign(tail, one - tail);
                (x * below, below + x * bell * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2))
            }
            Self::Relu => (x.by_sign(zero, x), x.by_sign(zero, one)),
            Self::Tanh => {
                let y = x.tanh();
                (y, one - y * y)
            }
            Self::Sigmoid => {
                let s = x.sigmoid();
                (s, s * (one - s))
            }
            Self::Identity => (x, one),
        }
    }
}

/// Runs `$body` once per register of a row of `$len` values, with `$at` as its start and `$f` as a
/// constant function: choosing it inside the loop would cost more than some of them do.
macro_rules! for_registers {
    ($function:expr, $len:expr, |$f:ident, $at:ident| $body:block) => {
        for_registers!(@each $function, $len, $f, $at, $body, Gelu GeluTanh Relu Silu Tanh Sigmoid Identity)
    };
    (@each $function:expr, $len:expr, $f:ident, $at:ident, $body:block, $($name:ident)*) => {
        match $function {
            $(Function::$name => for $at in (0..$len).step_by(S::F32_LANES) {
                let $f = Function::$name;
                $body
            })*
        }
    };
}

/// As many of `values` as fit, and then zeros.
#[inline(always)]
fn read<S: Simd>(simd: S, values: &[f32]) -> Lanes<S> {
    Lanes(simd, lanes::load_part(simd, values))
}

#[inline(always)]
fn write<S: Simd>(out: &mut [f32], Lanes(simd, values): Lanes<S>) {
    lanes::store_part(simd, out, values);
}

dispatched! {
    /// Replaces `x` by `cap · tanh(x / cap)`, and writes the slope of that to `slopes` unless it is empty.
    pub(super) fn softcap<'a, S>(simd, x: &'a mut [f32], cap: f32, slopes: &'a mut [f32]) {
        for at in (0..x.len()).step_by(S::F32_LANES) {
            let (value, slope) = Function::Tanh.at(read(simd, &x[at..]) / cap);
            write(&mut x[at..], value * cap);
            if !slopes.is_empty() {
                write(&mut slopes[at..], slope);
            }
        }
    }
}

/// `f(x)`, or if `gated`, `f(gate) * up` for rows `[gate | up]`.
pub(crate) fn forward(function: Function, gated: bool, x: &Buffer) -> Buffer {
    dispatched! {
        fn row<'a, S>(simd, function: Function, x: &'a [f32], y: &'a mut [f32]) {
            let (x, up) = x.split_at(y.len());
            for_registers!(function, x.len(), |f, at| {
                let value = f.at(read(simd, &x[at..])).0;
                write(&mut y[at..], if up.is_empty() { value } else { value * read(simd, &up[at..]) });
            });
        }
    }
    let mut y = x.with_cols(if gated { x.cols() / 2 } else { x.cols() });
    y.for_each_row(|i, y| row(function, x.row(i), y));
    y
}

/// Replaces the input `x` of [`forward`] by its gradient.
pub(crate) fn backward(function: Function, x: &mut Buffer, dy: &Buffer) {
    dispatched! {
        fn row<'a, S>(simd, function: Function, x: &'a mut [f32], dy: &'a [f32]) {
            let (x, up) = x.split_at_mut(dy.len());
            for_registers!(function, dy.len(), |f, at| {
                let ((value, slope), mut dy) = (f.at(read(simd, &x[at..])), read(simd, &dy[at..]));
                if !up.is_empty() {
                    let factor = read(simd, &up[at..]);
                    write(&mut up[at..], dy * value);
                    dy = dy * factor;
                }
                write(&mut x[at..], dy * slope);
            });
        }
    }
    x.for_each_row(|i, x| row(function, x, dy.row(i)));
}

/// gpt-oss's `(up + 1) · gate · sigmoid(alpha · gate)`, for rows in which gate and up take turns.
/// First the gate is kept below the `limit`, and up within it on both sides.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ClampedSwiglu {
    pub alpha: f32,
    pub limit: f32,
}

/// The most values in a register.
const WIDEST: usize = 16;

impl ClampedSwiglu {
    /// For as many of the `pairs` as fit a register: the value, and its slopes along gate and up.
    #[inline(always)]
    fn at<S: Simd>(self, simd: S, pairs: &[[f32; 2]]) -> [Lanes<S>; 3] {
        let (mut gate, mut up) = ([0.0; WIDEST], [0.0; WIDEST]);
        for (i, pair) in pairs.iter().take(S::F32_LANES).enumerate() {
            [gate[i], up[i]] = *pair;
        }
        let (gate, up) = (read(simd, &gate), read(simd, &up));
        // A NaN must not be clamped away.
        let (zero, limit) = (gate.all(0.0), (gate + up) * 0.0 + self.limit);
        let (above, outside) = (gate - limit, up.abs() - limit);
        let gate = above.by_sign(gate, limit);
        let up = outside.by_sign(up, up.by_sign(limit * -1.0, limit)) + 1.0;
        let (value, slope) = Function::Silu.at(gate * self.alpha);
        let value = value / self.alpha;
        [value * up, above.by_sign(slope * up, zero), outside.by_sign(value, zero)]
    }

    pub fn forward(self, x: &Buffer) -> Buffer {
        dispatched! {
            fn row<'a, S>(simd, how: ClampedSwiglu, x: &'a [[f32; 2]], y: &'a mut [f32]) {
                for at in (0..y.len()).step_by(S::F32_LANES) {
                    write(&mut y[at..], how.at(simd, &x[at..])[0]);
                }
            }
        }
        let mut y = x.with_cols(x.cols() / 2);
        y.for_each_row(|i, y| row(self, x.row(i).as_chunks().0, y));
        y
    }

    /// Replaces the input `x` of [`forward`](Self::forward) by its gradient.
    pub fn backward(self, x: &mut Buffer, dy: &Buffer) {
        dispatched! {
            fn row<'a, S>(simd, how: ClampedSwiglu, x: &'a mut [[f32; 2]], dy: &'a [f32]) {
                let (mut gate, mut up) = ([0.0; WIDEST], [0.0; WIDEST]);
                for (pairs, dy) in x.chunks_mut(S::F32_LANES).zip(dy.chunks(S::F32_LANES)) {
                    let (slopes, dy) = (how.at(simd, pairs), read(simd, dy));
                    write(&mut gate, slopes[1] * dy);
                    write(&mut up, slopes[2] * dy);
                    pairs.iter_mut().enumerate().for_each(|(i, pair)| *pair = [gate[i], up[i]]);
                }
            }
        }
        x.for_each_row(|i, x| row(self, x.as_chunks_mut().0, dy.row(i)));
    }
}
