//! Pairs of bf16 in place of [pairs of integers](super::integer), on the paths that ask for them.
//!
//! They are laid out alike, but need no steps. x86 multiplies them no faster than integers, which are
//! more exact. ARM has such an instruction only for bf16.
#![allow(unsafe_code)] // `pulp` has no name for the two instructions.

use bytemuck::cast_slice_mut;
use pulp::Simd;

use super::simd::{self, Pairing};
use super::tile::Arithmetic;

/// Proof that the chosen instruction set multiplies pairs of bf16.
#[derive(Clone, Copy)]
pub(super) struct Bf16(());

impl Bf16 {
    #[inline(always)]
    pub fn detect() -> Option<Self> {
        (simd::pairing() == Pairing::Bf16).then_some(Self(()))
    }
}

/// The bits of the nearest bf16, or of two the even one.
#[inline(always)]
fn nearest(value: f32) -> u32 {
    let bits = value.to_bits();
    if value.is_nan() { 0x7fc0 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16 }
}

/// Rounds neighbours into `pairs`, and pads these with zero.
#[inline(always)]
pub(super) fn round_values(values: &[f32], pairs: &mut [f32]) {
    let (out, padding) = cast_slice_mut::<_, u16>(pairs).split_at_mut(values.len());
    for (out, &value) in out.iter_mut().zip(values) {
        *out = nearest(value) as u16;
    }
    padding.fill(0);
}

/// Rounds two rows into one row of pairs.
#[inline(always)]
pub(super) fn round_pairs([low, high]: [&[f32]; 2], pairs: &mut [f32]) {
    for ((out, &low), &high) in cast_slice_mut::<_, u32>(pairs).iter_mut().zip(low).zip(high) {
        *out = nearest(low) | nearest(high) << 16;
    }
}

impl Arithmetic for Bf16 {
    #[inline(always)]
    fn add_product<S: Simd>(self, simd: S, sums: S::f32s, a: S::f32s, b: S::f32s) -> S::f32s {
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        use {super::lanes::token, bytemuck::cast};

        #[cfg(target_arch = "x86_64")]
        if token::<pulp::x86::V4>(simd).is_some() {
            use std::arch::x86_64::__m512;

            #[inline]
            #[target_feature(enable = "avx512f")]
            unsafe fn add(mut sums: __m512, a: __m512, b: __m512) -> __m512 {
                // SAFETY: it touches only these registers, and the caller vouches for the CPU.
                unsafe {
                    std::arch::asm!("vdpbf16ps {}, {}, {}",
                        inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b,
                        options(pure, nomem, nostack, preserves_flags));
                }
                sums
            }
            // SAFETY: `simd` is the chosen instruction set, and `self` shows that it has bf16.
            return cast(unsafe { add(cast(sums), cast(a), cast(b)) });
        }
        #[cfg(target_arch = "aarch64")]
        if token::<pulp::aarch64::Neon>(simd).is_some() {
            let [mut sums, a, b]: [std::arch::aarch64::float32x4_t; 3] = cast([sums, a, b]);
            // SAFETY: it touches only these registers, and `self` shows that the CPU has it.
            unsafe {
                std::arch::asm!(".arch_extension bf16", "bfdot {:v}.4s, {:v}.8h, {:v}.8h",
                    inout(vreg) sums, in(vreg) a, in(vreg) b,
                    options(pure, nomem, nostack, preserves_flags));
            }
            return cast(sums);
        }
        let _ = (simd, sums, a, b);
        unreachable!("only AVX-512 and NEON have a path in bf16")
    }

    #[inline(always)]
    fn finish<S: Simd>(self, _: S, sums: S::f32s, _: usize, _: usize) -> S::f32s {
        sums
    }
}

#[test]
fn a_product_is_that_of_both_sides_rounded_to_bf16() {
    use super::gemm::{Rhs, Write, product};
    use super::quantized::{Format, Quantization};
    use super::{Matrix, Values, View, ViewMut, transpose};

    let narrow = |value: f32| f64::from(half::bf16::from_f32(value));
    let waves = |len: usize| Vec::from_iter((0..len).map(|i| (1.3 * i as f32).sin()));
    simd::forced::on_paths_in_bf16(|| {
        let (m, k, n) = (29, 801, 147);
        let dense = Matrix::new(Values::F32(waves(k * n)), n, k);
        let codes = [Quantization::Int8, Quantization::Nf4]
            .map(|method| dense.quantized(Format::new(method)).unwrap());
        for weight in codes.iter().chain([&dense]) {
            let (rhs, values) = (Rhs::from(weight).in_integers(true), weight.to_f32());
            for (rhs, columns) in [(rhs.t(), values.clone()), (rhs, transpose(&values, k))] {
                let (depth, cols) = rhs.shape();
                let (mut a, mut out) = (waves(m * depth), vec![0.0; m * cols]);
                a[m * depth - 1] = f32::from_bits(u32::MAX);
                let lhs = View::new(&a, m, depth);
                product(ViewMut::new(&mut out, m, cols), Write::Replace, lhs, rhs);
                for (at, &found) in out.iter().enumerate() {
                    let pairs = lhs.row(at / cols).iter().zip(&columns[at % cols * depth..]);
                    let terms = pairs.map(|(&a, &b)| narrow(a) * narrow(b));
                    let (sum, size) = terms.fold((0.0, 0.0), |(s, t), x| (s + x, t + x.abs()));
                    let is_near = (f64::from(found) - sum).abs() < 1e-5 * size;
                    assert!(if sum.is_nan() { found.is_nan() } else { is_near }, "{found}, {sum}");
                }
            }
        }
    });
}
