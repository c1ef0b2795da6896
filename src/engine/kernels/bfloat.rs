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
