//! Arithmetic on single rows.

use super::simd::vectorized;

/// Sums run in this many interleaved parts, which the compiler maps onto registers.
const PARTS: usize = 32;

/// 1.5 * 2^23. Adding it rounds to the nearest integer, or the even one of two, which lands in the
/// low bits. Unlike a cast, that vectorizes.
pub(super) const ROUND: f32 = 12_582_912.0;

/// Folds `term(a[i], b[i])` with `join`, in a fixed order.
#[inline(always)]
fn reduce(
    a: &[f32],
    b: &[f32],
    start: f32,
    term: impl Fn(f32, f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    assert_eq!(a.len(), b.len());
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<PARTS>(), b.as_chunks::<PARTS>());
    let mut parts = [start; PARTS];
    for (a, b) in a.iter().zip(b) {
        for i in 0..PARTS {
            parts[i] = join(parts[i], term(a[i], b[i]));
        }
    }
    for ((part, &a), &b) in parts.iter_mut().zip(a_rest).zip(b_rest) {
        *part = join(*part, term(a, b));
    }
    let mut width = PARTS / 2;
    while width > 0 {
        for i in 0..width {
            parts[i] = join(parts[i], parts[i + width]);
        }
        width /= 2;
    }
    parts[0]
}

pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    vectorized! { reduce(a, b, 0.0, |a, b| a * b, |a, b| a + b) }
}

pub(crate) fn sum(x: &[f32]) -> f32 {
    vectorized! { reduce(x, x, 0.0, |x, _| x, |a, b| a + b) }
}

/// The largest value that is not NaN.
pub(crate) fn max(x: &[f32]) -> f32 {
    vectorized! { reduce(x, x, f32::NEG_INFINITY, |x, _| x, |a, b| if b > a { b } else { a }) }
}

/// The largest magnitude. Magnitudes are ordered as their bits are, and integers vectorize better.
pub(crate) fn absmax(x: &[f32]) -> f32 {
    f32::from_bits(vectorized! { x.iter().fold(0, |largest, x| x.abs().to_bits().max(largest)) })
}

/// The index of the first largest value.
pub(crate) fn argmax(x: &[f32]) -> usize {
    let largest = max(x);
    x.iter().position(|&value| value == largest).unwrap_or(0)
}

pub(crate) fn scale(y: &mut [f32], factor: f32) {
    vectorized! { for y in y { *y *= factor; } }
}

/// `y += factor * x`
pub(crate) fn add_scaled(y: &mut [f32], factor: f32, x: &[f32]) {
    assert_eq!(y.len(), x.len());
    vectorized! { for (y, x) in y.iter_mut().zip(x) { *y += factor * x; } }
}

/// `e^x` for `x <= 0`, to about one unit in the last place and without branches. Results under
/// 1e-30 become zero, because subnormals slow the products that follow. NaN stays NaN.
#[inline(always)]
pub(super) fn exp_negative(x: f32) -> f32 {
    // ln 2 in two parts, the first so short that its product with `n` is exact.
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    let shifted = x * std::f32::consts::LOG2_E + ROUND;
    let n = shifted - ROUND;
    let r = x - n * LN_2.0 - n * LN_2.1;
    // e^x = 2^n * e^r with |r| <= ln(2) / 2, where Taylor's series is done after r^7.
    let high = (1.0 / 24.0 + r * (1.0 / 120.0)) + r * r * (1.0 / 720.0 + r * (1.0 / 5040.0));
    let series = 1.0 + (r + r * r * ((0.5 + r * (1.0 / 6.0)) + r * r * high));
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -69.0 { 0.0 } else { series * power }
}

/// Replaces `x` by the softmax of `sharpness * x`. Returns the largest input and the logarithm
/// of the sum relative to it: apart, since a large maximum would swallow the other's digits.
pub(crate) fn softmax(x: &mut [f32], sharpness: f32) -> (f32, f32) {
    let largest = max(x);
    vectorized! { for x in x.iter_mut() { *x = exp_negative((*x - largest) * sharpness); } }
    // Two levels keep the rounding error of a vocabulary-sized sum small.
    let total: f64 = x.chunks(1024).map(|chunk| f64::from(sum(chunk))).sum();
    scale(x, total.recip() as f32);
    (largest, total.ln() as f32)
}

/// Turns the gradient of `p`, a result of [`softmax`], into the gradient of its input.
pub(super) fn softmax_backward(gradient: &mut [f32], p: &[f32], sharpness: f32) {
    let mean = dot(gradient, p);
    vectorized! { for (g, p) in gradient.iter_mut().zip(p) { *g = sharpness * p * (*g - mean); } }
}

/// In each head, turns value `i` of the two halves by the angle with `cos[i]` and `sign * sin[i]`.
pub(crate) fn rotate(heads: &mut [f32], cos: &[f32], sin: &[f32], sign: f32) {
    vectorized! {
        for head in heads.chunks_exact_mut(2 * cos.len()) {
            let (first, second) = head.split_at_mut(cos.len());
            for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
                (*a, *b) = (*a * cos - *b * sign * sin, *b * cos + *a * sign * sin);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_agrees_with_the_standard_library() {
        for i in 0..69_000 {
            let x = i as f32 / -1000.0;
            let error = f64::from(exp_negative(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2e-7, "e^{x} is off by {error}");
        }
        assert_eq!(exp_negative(-1e30), 0.0);
        assert_eq!(exp_negative(f32::NEG_INFINITY), 0.0);
    }

    #[test]
    fn softmax_does_not_hide_a_value_that_is_not_finite() {
        for bad in [f32::NAN, f32::INFINITY] {
            let mut row = [0.5; 70];
            row[41] = bad;
            assert!(softmax(&mut row, 1.0).1.is_nan());
        }
    }
}
