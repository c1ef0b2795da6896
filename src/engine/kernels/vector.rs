//! Arithmetic on single rows.

use bytemuck::cast;
use pulp::Simd;

use super::simd::{dispatched, vectorized};
use super::{View, lanes};

/// 1.5 * 2^23. Adding it rounds to the nearest integer, or the even one of two, which lands in the
/// low bits. Unlike a cast, that vectorizes.
pub(super) const ROUND: f32 = 12_582_912.0;

/// Runs `step(part, a, b)` over the registers of two rows, in four interleaved parts that begin at
/// `start`. Returns the parts, and what is left of each row.
#[inline(always)]
fn in_parts<S: Simd>(
    [a, b]: [&[f32]; 2],
    start: S::f32s,
    step: impl Fn(S::f32s, S::f32s, S::f32s) -> S::f32s,
) -> ([S::f32s; 4], [&[f32]; 2]) {
    assert_eq!(a.len(), b.len());
    let ((a, a_rest), (b, b_rest)) = (S::as_simd_f32s(a), S::as_simd_f32s(b));
    let (a, b, mut parts) = (a.as_chunks::<4>(), b.as_chunks::<4>(), [start; 4]);
    for (a, b) in a.0.iter().zip(b.0) {
        for i in 0..4 {
            parts[i] = step(parts[i], a[i], b[i]);
        }
    }
    for (&a, &b) in a.1.iter().zip(b.1) {
        parts[0] = step(parts[0], a, b);
    }
    (parts, [a_rest, b_rest])
}

/// A sum over two rows in a fixed order. `add(sum, a, b)` must add nothing for zeros.
#[inline(always)]
pub(super) fn fold<S: Simd>(
    simd: S,
    a: &[f32],
    b: &[f32],
    add: impl Fn(S::f32s, S::f32s, S::f32s) -> S::f32s + Copy,
) -> f32 {
    let (mut parts, [a, b]) = in_parts::<S>([a, b], simd.splat_f32s(0.0), add);
    if !a.is_empty() {
        parts[1] = add(parts[1], simd.partial_load_f32s(a), simd.partial_load_f32s(b));
    }
    let (first, second) = (simd.add_f32s(parts[0], parts[1]), simd.add_f32s(parts[2], parts[3]));
    simd.reduce_sum_f32s(simd.add_f32s(first, second))
}

#[inline(always)]
pub(super) fn dot_on<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    fold(
        simd,
        a,
        b,
        #[inline(always)]
        |sum, a, b| simd.mul_add_e_f32s(a, b, sum),
    )
}

#[inline(always)]
fn sum_on<S: Simd>(simd: S, x: &[f32]) -> f32 {
    fold(
        simd,
        x,
        x,
        #[inline(always)]
        |sum, x, _| simd.add_f32s(sum, x),
    )
}

/// The largest value that is not NaN.
#[inline(always)]
fn max_on<S: Simd>(simd: S, x: &[f32]) -> f32 {
    #[inline(always)]
    fn larger<S: Simd>(simd: S, largest: S::f32s, x: S::f32s) -> S::f32s {
        simd.select_f32s(simd.greater_than_f32s(x, largest), x, largest)
    }
    let start = simd.splat_f32s(f32::NEG_INFINITY);
    let ([a, b, c, d], [rest, _]) = in_parts::<S>(
        [x, x],
        start,
        #[inline(always)]
        |part, x, _| larger(simd, part, x),
    );
    let mut all = larger(simd, larger(simd, a, b), larger(simd, c, d));
    if x.len() < S::F32_LANES {
        return rest.iter().fold(f32::NEG_INFINITY, |largest, &x| largest.max(x));
    } else if !rest.is_empty() {
        all = larger(simd, all, lanes::load::<S>(&x[x.len() - S::F32_LANES..]));
    }
    simd.reduce_max_f32s(all)
}

/// The largest magnitude, or NaN. Magnitudes are ordered as their bits are, with NaN last.
#[inline(always)]
pub(super) fn absmax_on<S: Simd>(simd: S, x: &[f32]) -> f32 {
    let (whole, rest) = S::as_simd_f32s(x);
    let mut largest = [cast(simd.abs_f32s(simd.partial_load_f32s(rest)))];
    for &x in whole {
        largest[0] = simd.max_u32s(largest[0], cast(simd.abs_f32s(x)));
    }
    f32::from_bits(bytemuck::cast_slice(&largest).iter().fold(0, |a: u32, &b| a.max(b)))
}

dispatched! {
    pub(crate) fn dot<'a, S>(simd, a: &'a [f32], b: &'a [f32]) -> f32 { dot_on(simd, a, b) }
}

dispatched! {
    pub(crate) fn sum<'a, S>(simd, x: &'a [f32]) -> f32 { sum_on(simd, x) }
}

dispatched! {
    /// The largest value that is not NaN.
    pub(crate) fn max<'a, S>(simd, x: &'a [f32]) -> f32 { max_on(simd, x) }
}

dispatched! {
    /// The largest magnitude, or NaN.
    pub(crate) fn absmax<'a, S>(simd, x: &'a [f32]) -> f32 { absmax_on(simd, x) }
}

/// Replaces each value by `f` of it. The last ones are not left to a scalar loop, as the compiler
/// would leave them: in a short row they would take most of the time.
#[inline(always)]
fn update<S: Simd>(simd: S, x: &mut [f32], f: impl Fn(S::f32s) -> S::f32s) {
    let (whole, rest) = S::as_mut_simd_f32s(x);
    for x in whole {
        *x = f(*x);
    }
    if !rest.is_empty() {
        simd.partial_store_f32s(rest, f(simd.partial_load_f32s(rest)));
    }
}

/// The index of the first largest value.
pub(crate) fn argmax(x: &[f32]) -> usize {
    const CHUNK: usize = 512;
    let (mut start, mut largest) = (0, f32::NEG_INFINITY);
    for (i, value) in x.chunks(CHUNK).map(max).enumerate() {
        if value > largest {
            (start, largest) = (i * CHUNK, value);
        }
    }
    start + x[start..].iter().position(|&value| value == largest).unwrap_or(0)
}

pub(crate) fn scale(y: &mut [f32], factor: f32) {
    vectorized! { for y in y { *y *= factor; } }
}

/// `y += a ⊙ b`
pub(crate) fn add_product(y: &mut [f32], a: &[f32], b: &[f32]) {
    vectorized! { for ((y, a), b) in y.iter_mut().zip(a).zip(b) { *y += a * b; } }
}

#[inline(always)]
pub(super) fn add_scaled_on<S: Simd>(simd: S, y: &mut [f32], factor: f32, x: &[f32]) {
    assert_eq!(y.len(), x.len());
    let (y, x) = (S::as_mut_simd_f32s(y), S::as_simd_f32s(x));
    for (y, &x) in y.0.iter_mut().zip(x.0) {
        *y = simd.add_f32s(*y, simd.mul_f32s(simd.splat_f32s(factor), x));
    }
    for (y, x) in y.1.iter_mut().zip(x.1) {
        *y += factor * x;
    }
}

dispatched! {
    /// `y += factor * x`
    pub(crate) fn add_scaled<'a, S>(simd, y: &'a mut [f32], factor: f32, x: &'a [f32]) {
        add_scaled_on(simd, y, factor, x);
    }
}

/// `e^x` for `x <= 0`, to about one unit in the last place and without branches. Results under
/// 1e-30 become zero, because subnormals slow the products that follow. NaN stays NaN.
#[inline(always)]
pub(super) fn exp_negative<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // ln 2 in two parts, the first so short that its product with `n` is exact.
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    let round = simd.splat_f32s(ROUND);
    let shifted = simd.mul_add_e_f32s(x, simd.splat_f32s(std::f32::consts::LOG2_E), round);
    let n = simd.sub_f32s(shifted, round);
    let r = simd.mul_add_e_f32s(n, simd.splat_f32s(-LN_2.0), x);
    let r = simd.mul_add_e_f32s(n, simd.splat_f32s(-LN_2.1), r);
    // e^x = 2^n * e^r with |r| <= ln(2) / 2, where Taylor's series is done after r^7.
    let mut series = simd.splat_f32s(1.0 / 5040.0);
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = simd.mul_add_e_f32s(series, r, simd.splat_f32s(1.0 / factorial));
    }
    let exponent = simd.add_u32s(cast(shifted), simd.splat_u32s(127));
    let power = cast(simd.wrapping_dyn_shl_u32s(exponent, simd.splat_u32s(23)));
    let is_tiny = simd.less_than_f32s(x, simd.splat_f32s(-69.0));
    simd.select_f32s(is_tiny, simd.splat_f32s(0.0), simd.mul_f32s(series, power))
}

dispatched! {
    /// Replaces `x` by the softmax of `scale * x`. Returns the largest input and the sum
    /// relative to it: apart, since a large maximum would swallow the other's digits.
    pub(crate) fn softmax<'a, S>(simd, x: &'a mut [f32], scale: f32) -> (f32, f64) {
        let largest = max_on(simd, x);
        let (shift, scale) = (simd.splat_f32s(largest), simd.splat_f32s(scale));
        // Two levels keep the rounding error of a vocabulary-sized sum small.
        let mut total = 0.0;
        for chunk in x.chunks_mut(64 * S::F32_LANES) {
            update(simd, chunk, #[inline(always)] |x| {
                exp_negative(simd, simd.mul_f32s(simd.sub_f32s(x, shift), scale))
            });
            total += f64::from(sum_on(simd, chunk));
        }
        let factor = simd.splat_f32s(total.recip() as f32);
        update(simd, x, #[inline(always)] |x| simd.mul_f32s(x, factor));
        (largest, total)
    }
}

dispatched! {
    /// Turns the gradient of `p`, a result of [`softmax`], into the gradient of its input.
    pub(super) fn softmax_backward<'a, S>(simd, gradient: &'a mut [f32], p: &'a [f32], scale: f32) {
        let mean = dot_on(simd, gradient, p);
        for (g, p) in gradient.iter_mut().zip(p) {
            *g = scale * p * (*g - mean);
        }
    }
}

dispatched! {
    /// In each head of this `size`, turns the values `i` and `i + cos.len()` by the angle with `cos[i]`
    /// and `sign * sin[i]`.
    pub(crate) fn rotate<'a, S>(simd, heads: &'a mut [f32], size: usize, cos: &'a [f32], sin: &'a [f32], sign: f32) {
        let (half, signs) = (cos.len(), simd.splat_f32s(sign));
        let (cos, sin) = (S::as_simd_f32s(cos), S::as_simd_f32s(sin));
        for head in heads.chunks_exact_mut(size) {
            let (a, b) = head[..2 * half].split_at_mut(half);
            let (a, b) = (S::as_mut_simd_f32s(a), S::as_mut_simd_f32s(b));
            for ((a, b), (&cos, &sin)) in a.0.iter_mut().zip(b.0).zip(cos.0.iter().zip(sin.0)) {
                let sin = simd.mul_f32s(sin, signs);
                (*a, *b) = (
                    simd.sub_f32s(simd.mul_f32s(*a, cos), simd.mul_f32s(*b, sin)),
                    simd.add_f32s(simd.mul_f32s(*b, cos), simd.mul_f32s(*a, sin)),
                );
            }
            for ((a, b), (cos, sin)) in a.1.iter_mut().zip(b.1).zip(cos.1.iter().zip(sin.1)) {
                (*a, *b) = (*a * cos - *b * sign * sin, *b * cos + *a * sign * sin);
            }
        }
    }
}

dispatched! {
    /// The sum of the rows of `values`, each times its weight.
    pub(super) fn weighted_sum<'a, S>(simd, out: &'a mut [f32], weights: &'a [f32], values: View<'a>) {
        let width = 4 * S::F32_LANES;
        let whole = out.len() / width * width;
        for first in (0..whole).step_by(width) {
            let mut sums = [simd.splat_f32s(0.0); 4];
            for (i, &weight) in weights.iter().enumerate() {
                let row = &S::as_simd_f32s(&values.row(i)[first..][..width]).0[..4];
                for (sum, &value) in sums.iter_mut().zip(row) {
                    *sum = simd.mul_add_e_f32s(simd.splat_f32s(weight), value, *sum);
                }
            }
            for (out, sum) in out[first..].chunks_mut(S::F32_LANES).zip(sums) {
                lanes::store::<S>(out, sum);
            }
        }
        if whole < out.len() {
            out[whole..].fill(0.0);
            for (i, &weight) in weights.iter().enumerate() {
                add_scaled_on(simd, &mut out[whole..], weight, &values.row(i)[whole..]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::kernels::simd::forced::on_every_path;

    dispatched! {
        fn exp<'a, S>(simd, x: &'a mut [f32]) {
            update(simd, x, #[inline(always)] |x| exp_negative(simd, x));
        }
    }

    #[test]
    fn exp_agrees_with_the_standard_library() {
        let x = Vec::from_iter((0..69_000).map(|i| i as f32 / -1000.0));
        on_every_path(|| {
            let (mut y, mut tiny) = (x.clone(), [-1e30, f32::NEG_INFINITY]);
            exp(&mut y);
            for (&x, y) in x.iter().zip(y) {
                let error = f64::from(y) / f64::from(x).exp() - 1.0;
                assert!(error.abs() < 2e-7, "e^{x} is off by {error}");
            }
            exp(&mut tiny);
            assert_eq!(tiny, [0.0; 2]);
        });
    }

    #[test]
    fn reductions_see_every_place_of_a_row() {
        on_every_path(|| {
            for (len, at) in (1..100).flat_map(|len| (0..len).map(move |at| (len, at))) {
                let mut row = vec![-2.0; len];
                row[at] = -1.0;
                assert_eq!((max(&row), argmax(&row)), (-1.0, at));
                assert_eq!(sum(&row), 1.0 - 2.0 * len as f32);
                assert_eq!(dot(&row, &row), 4.0 * len as f32 - 3.0);
                row[at] = -3.0;
                assert_eq!(absmax(&row), 3.0);
                for bad in [f32::NAN, f32::INFINITY] {
                    row[at] = bad;
                    assert!(softmax(&mut row.clone(), 1.0).1.is_nan());
                }
            }
        });
    }
}
