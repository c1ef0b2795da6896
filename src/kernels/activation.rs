//! Activation functions and their derivatives, plain and gated.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::Buffer;
use super::simd::vectorized;
use super::vector::exp_negative;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Function {
    Gelu,
    GeluTanh,
    Relu,
    Silu,
    Tanh,
}

/// Runs `$body` with `$f` bound to the function, which returns its value and its slope. Choosing
/// outside the loop lets the loop vectorize.
macro_rules! with_function {
    ($function:expr, |$f:ident| $body:block) => {
        match $function {
            Function::Gelu => vectorized! { let $f = gelu; $body },
            Function::GeluTanh => vectorized! { let $f = gelu_tanh; $body },
            Function::Relu => vectorized! { let $f = relu; $body },
            Function::Silu => vectorized! { let $f = silu; $body },
            Function::Tanh => vectorized! { let $f = tanh; $body },
        }
    };
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    let e = exp_negative(-x.abs());
    (if x < 0.0 { e } else { 1.0 }) / (1.0 + e)
}

#[inline(always)]
fn silu(x: f32) -> (f32, f32) {
    let s = sigmoid(x);
    (x * s, s + x * s * (1.0 - s))
}

/// Uses (1 + tanh z) / 2 = sigmoid(2z).
#[inline(always)]
fn gelu_tanh(x: f32) -> (f32, f32) {
    const LINEAR: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    const CUBIC: f32 = LINEAR * 0.044_715;
    let s = sigmoid(x * (LINEAR + CUBIC * x * x));
    (x * s, s + x * s * (1.0 - s) * (LINEAR + 3.0 * CUBIC * x * x))
}

/// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, good to 1.5e-7.
#[inline(always)]
fn gelu(x: f32) -> (f32, f32) {
    let bell = exp_negative(-0.5 * x * x);
    let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * x.abs());
    let series = 0.254_829_6
        + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4)));
    let tail = 0.5 * t * series * bell;
    let below = if x < 0.0 { tail } else { 1.0 - tail };
    (x * below, below + x * bell * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2))
}

#[inline(always)]
fn relu(x: f32) -> (f32, f32) {
    if x <= 0.0 { (0.0, 0.0) } else { (x, 1.0) }
}

#[inline(always)]
fn tanh(x: f32) -> (f32, f32) {
    let y = x.tanh();
    (y, 1.0 - y * y)
}

/// `f(x)`, or if `gated`, `f(gate) * up` for rows `[gate | up]`.
pub(crate) fn forward(function: Function, gated: bool, x: &Buffer) -> Buffer {
    let mut y = x.with_cols(if gated { x.cols() / 2 } else { x.cols() });
    y.for_each_row(|i, y| {
        let (x, up) = x.row(i).split_at(y.len());
        with_function!(function, |f| {
            if gated {
                for ((y, &x), up) in y.iter_mut().zip(x).zip(up) {
                    *y = f(x).0 * up;
                }
            } else {
                for (y, &x) in y.iter_mut().zip(x) {
                    *y = f(x).0;
                }
            }
        });
    });
    y
}

/// Replaces the input `x` of [`forward`] by its gradient.
pub(crate) fn backward(function: Function, gated: bool, x: &mut Buffer, dy: &Buffer) {
    x.for_each_row(|i, x| {
        let dy = dy.row(i);
        let (x, up) = x.split_at_mut(dy.len());
        with_function!(function, |f| {
            if gated {
                for ((x, up), dy) in x.iter_mut().zip(up).zip(dy) {
                    let (value, slope) = f(*x);
                    (*x, *up) = (dy * *up * slope, dy * value);
                }
            } else {
                for (x, dy) in x.iter_mut().zip(dy) {
                    *x = dy * f(*x).1;
                }
            }
        });
    });
}
