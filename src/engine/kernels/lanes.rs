//! Operations on registers that `pulp` has no portable name for.
//!
//! Each has a form for AVX2, for AVX-512 and for NEON, and a plain one that defines it. The choice
//! folds away when the caller is compiled for one instruction set.
#![allow(unsafe_code)] // NEON's intrinsics, and VNNI.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64 as neon;

use bytemuck::{cast, cast_slice, cast_slice_mut, pod_read_unaligned};
use pulp::Simd;
#[cfg(target_arch = "aarch64")]
use pulp::aarch64::Neon;
#[cfg(target_arch = "x86_64")]
use pulp::x86::{V3, V4};

use super::simd::{Pairing, pairing};

/// The most `f32` values in a register.
pub(super) const MAX_LANES: usize = 16;

/// `simd`, if it is a `T`.
#[inline(always)]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) fn token<T: Simd>(simd: impl Simd) -> Option<T> {
    (&simd as &dyn std::any::Any).downcast_ref().copied()
}

/// The first values of `values`.
#[inline(always)]
pub(super) fn load<S: Simd>(values: &[f32]) -> S::f32s {
    pod_read_unaligned(cast_slice(&values[..S::F32_LANES]))
}

#[inline(always)]
pub(super) fn store<S: Simd>(out: &mut [f32], values: S::f32s) {
    out[..S::F32_LANES].copy_from_slice(cast_slice(&[values]));
}

/// As many of `values` as fit, and then zeros.
#[inline(always)]
pub(super) fn load_part<S: Simd>(simd: S, values: &[f32]) -> S::f32s {
    if values.len() >= S::F32_LANES { load::<S>(values) } else { simd.partial_load_f32s(values) }
}

/// As many of `values` as fit.
#[inline(always)]
pub(super) fn store_part<S: Simd>(simd: S, out: &mut [f32], values: S::f32s) {
    if out.len() >= S::F32_LANES {
        store::<S>(out, values)
    } else {
        simd.partial_store_f32s(out, values)
    }
}

/// `f` of each lane, for the compiler to vectorize.
#[inline(always)]
pub(super) fn map<S: Simd>(values: S::f32s, f: impl Fn(f32) -> f32) -> S::f32s {
    let mut values = [values];
    for lane in cast_slice_mut::<_, f32>(&mut values) {
        *lane = f(*lane);
    }
    values[0]
}

/// A bit for each lane that is not zero.
#[inline(always)]
pub(super) fn nonzero<S: Simd>(simd: S, values: S::u32s) -> u16 {
    #[cfg(target_arch = "x86_64")]
    if let Some(V4 { avx512f, .. }) = token(simd) {
        return avx512f._mm512_test_epi32_mask(cast(values), cast(values));
    }
    let _ = simd;
    cast_slice::<_, u32>(&[values]).iter().rfold(0, |bits, &lane| bits << 1 | u16::from(lane != 0))
}

/// The lanes of `a` and `b` in turn: those of their first halves, and those of their second.
#[inline(always)]
fn zip<S: Simd>(simd: S, a: S::f32s, b: S::f32s) -> [S::f32s; 2] {
    #[cfg(target_arch = "x86_64")]
    if let Some(V4 { avx512f, .. }) = token(simd) {
        let first = cast([0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23]);
        let second = cast([8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31]);
        return cast([
            avx512f._mm512_permutex2var_ps(cast(a), first, cast(b)),
            avx512f._mm512_permutex2var_ps(cast(a), second, cast(b)),
        ]);
    } else if let Some(V3 { avx, .. }) = token(simd) {
        let low = avx._mm256_unpacklo_ps(cast(a), cast(b));
        let high = avx._mm256_unpackhi_ps(cast(a), cast(b));
        return cast([
            avx._mm256_permute2f128_ps::<0x20>(low, high),
            avx._mm256_permute2f128_ps::<0x31>(low, high),
        ]);
    }
    #[cfg(target_arch = "aarch64")]
    if token::<Neon>(simd).is_some() {
        // SAFETY: the token shows that the CPU has NEON.
        let zipped = unsafe { neon::vzipq_f32(cast(a), cast(b)) };
        return cast([zipped.0, zipped.1]);
    }
    let (mut zipped, both) = ([simd.splat_f32s(0.0); 2], [a, b]);
    for (i, lane) in cast_slice_mut::<_, f32>(&mut zipped).iter_mut().enumerate() {
        *lane = cast_slice(&both)[i % 2 * S::F32_LANES + i / 2];
    }
    zipped
}

/// Transposes the square in the first registers, as many as a register has lanes.
#[inline(always)]
pub(super) fn transpose<S: Simd>(simd: S, square: &mut [S::f32s; MAX_LANES]) {
    // Each round moves the bits of an element's (row, column) one place to the left, in a ring.
    let half = S::F32_LANES / 2;
    for _ in 0..S::F32_LANES.ilog2() {
        let rows = *square;
        for i in 0..half {
            [square[2 * i], square[2 * i + 1]] = zip(simd, rows[i], rows[half + i]);
        }
    }
}

/// The sum of each register's lanes. All four are added up in the same order.
#[inline(always)]
pub(super) fn totals<S: Simd>(simd: S, registers: [S::f32s; 4]) -> [f32; 4] {
    #[inline(always)]
    fn halve<S: Simd>(simd: S, a: S::f32s, b: S::f32s) -> S::f32s {
        let [first, second] = zip(simd, a, b);
        simd.add_f32s(first, second)
    }
    if S::F32_LANES < 4 {
        return registers.map(|register| simd.reduce_sum_f32s(register));
    }
    let [a, b, c, d] = registers;
    let mut mixed = [halve(simd, halve(simd, a, c), halve(simd, b, d))];
    let (parts, mut len) = (cast_slice_mut::<_, [f32; 4]>(&mut mixed), S::F32_LANES / 4);
    while len > 1 {
        len /= 2;
        for i in 0..len {
            parts[i] = std::array::from_fn(|lane| parts[i][lane] + parts[len + i][lane]);
        }
    }
    parts[0]
}

/// The entries of `table` for the first 4-bit codes in `bytes`, the high half of a byte first.
/// It takes registers of two lanes or more.
#[inline(always)]
pub(super) fn look_up<S: Simd>(simd: S, table: &[f32; 16], bytes: &[u8]) -> S::f32s {
    let bytes = &bytes[..S::F32_LANES / 2];
    #[cfg(target_arch = "x86_64")]
    if let Some(V4 { avx512f, .. }) = token(simd) {
        let words = avx512f._mm512_set1_epi64(pod_read_unaligned(bytes));
        let places = cast([0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1]);
        let words = avx512f._mm512_permutexvar_epi32(places, words);
        let codes = avx512f._mm512_srlv_epi32(words, cast([[4, 0, 12, 8, 20, 16, 28, 24]; 2]));
        return cast(avx512f._mm512_permutexvar_ps(codes, cast(*table)));
    } else if let Some(V3 { avx, avx2, .. }) = token(simd) {
        // A code's low three bits pick a lane, and its top bit a half of the table.
        let [low, high]: [_; 2] = cast(*table);
        let word = avx._mm256_set1_epi32(pod_read_unaligned(bytes));
        let codes = avx2._mm256_srlv_epi32(word, cast([4, 0, 12, 8, 20, 16, 28, 24]));
        return cast(avx._mm256_blendv_ps(
            avx2._mm256_permutevar8x32_ps(low, codes),
            avx2._mm256_permutevar8x32_ps(high, codes),
            cast(avx2._mm256_slli_epi32::<28>(codes)),
        ));
    }
    #[cfg(target_arch = "aarch64")]
    if token::<Neon>(simd).is_some() {
        let [a, b, c, d]: [_; 4] = cast(*table);
        // SAFETY: the token shows that the CPU has NEON.
        return cast(unsafe {
            let word = neon::vdupq_n_u32(pod_read_unaligned::<u16>(bytes).into());
            let codes = neon::vshlq_u32(word, cast([-4, 0, -12, -8]));
            let codes = neon::vandq_u32(codes, neon::vdupq_n_u32(15));
            // The table is read by bytes: those of entry `c` are `4c` to `4c + 3`.
            let places = neon::vmlaq_n_u32(neon::vdupq_n_u32(0x0302_0100), codes, 0x0404_0404);
            neon::vqtbl4q_u8(neon::uint8x16x4_t(a, b, c, d), cast(places))
        });
    }
    let mut values = [simd.splat_f32s(0.0)];
    for (lanes, byte) in cast_slice_mut::<_, f32>(&mut values).chunks_exact_mut(2).zip(bytes) {
        (lanes[0], lanes[1]) = (table[usize::from(byte >> 4)], table[usize::from(byte & 15)]);
    }
    values[0]
}

/// [`look_up`] in the order of [`mixed`].
#[inline(always)]
pub(super) fn look_up_mixed<S: Simd>(simd: S, table: &[f32; 16], bytes: &[u8]) -> S::f32s {
    #[cfg(target_arch = "x86_64")]
    if let Some(V4 { avx512f, .. }) = token(simd) {
        let words = avx512f._mm512_set1_epi64(pod_read_unaligned(&bytes[..8]));
        let shifts = [[4; 2], [0; 2], [12; 2], [8; 2], [20; 2], [16; 2], [28; 2], [24; 2]];
        let codes = avx512f._mm512_srlv_epi32(words, cast(shifts));
        return cast(avx512f._mm512_permutexvar_ps(codes, cast(*table)));
    }
    look_up(simd, table, bytes)
}

/// The lanes in the order in which 4-bit codes are looked up soonest. With AVX-512 the two halves
/// take turns; elsewhere nothing moves.
#[inline(always)]
pub(super) fn mixed<S: Simd>(simd: S, values: S::f32s) -> S::f32s {
    reordered(simd, values, [0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15])
}

/// Undoes [`mixed`].
#[inline(always)]
pub(super) fn unmixed<S: Simd>(simd: S, values: S::f32s) -> S::f32s {
    reordered(simd, values, [0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15])
}

#[inline(always)]
fn reordered<S: Simd>(simd: S, values: S::f32s, order: [i32; 16]) -> S::f32s {
    #[cfg(target_arch = "x86_64")]
    if let Some(V4 { avx512f, .. }) = token(simd) {
        return cast(avx512f._mm512_permutexvar_ps(cast(order), cast(values)));
    }
    let _ = (simd, order);
    values
}

/// Adds to each lane of `sums` the dot product of the two 16-bit integers in that lane of `a` and `b`.
#[inline(always)]
pub(super) fn add_pairs<S: Simd>(simd: S, sums: S::i32s, a: S::i32s, b: S::i32s) -> S::i32s {
    #[cfg(target_arch = "x86_64")]
    if let Some(V4 { avx512bw, .. }) = token(simd) {
        return simd.add_i32s(sums, cast(avx512bw._mm512_madd_epi16(cast(a), cast(b))));
    } else if let Some(V3 { avx2, .. }) = token(simd) {
        return simd.add_i32s(sums, cast(avx2._mm256_madd_epi16(cast(a), cast(b))));
    }
    #[cfg(target_arch = "aarch64")]
    if token::<Neon>(simd).is_some() {
        let (a, b) = (cast(a), cast(b));
        // SAFETY: the token shows that the CPU has NEON.
        let products = unsafe {
            let low = neon::vmull_s16(neon::vget_low_s16(a), neon::vget_low_s16(b));
            neon::vpaddq_s32(low, neon::vmull_high_s16(a, b))
        };
        return simd.add_i32s(sums, cast(products));
    }
    let (mut products, a, b) = ([simd.splat_i32s(0)], [a], [b]);
    let pairs = cast_slice::<_, [i16; 2]>(&a).iter().zip(cast_slice::<_, [i16; 2]>(&b));
    for (product, (a, b)) in cast_slice_mut::<_, i32>(&mut products).iter_mut().zip(pairs) {
        *product = i32::from(a[0]) * i32::from(b[0]) + i32::from(a[1]) * i32::from(b[1]);
    }
    simd.add_i32s(sums, products[0])
}

/// Proof that the chosen instruction set includes VNNI.
#[derive(Clone, Copy)]
pub(super) struct Vnni(());

impl Vnni {
    pub fn detect() -> Option<Self> {
        matches!(pairing(), Pairing::Vnni | Pairing::Winograd).then_some(Self(()))
    }

    /// [`add_pairs`] in one instruction. It is written in assembly, because LLVM splits the
    /// intrinsic in two again unless it is tuned for one CPU.
    #[inline(always)]
    pub fn add_pairs<S: Simd>(self, simd: S, sums: S::i32s, a: S::i32s, b: S::i32s) -> S::i32s {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::asm;
            use std::arch::x86_64::{__m256i, __m512i};

            #[inline]
            #[target_feature(enable = "avx512f")]
            unsafe fn wide(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
                // SAFETY: it touches only these registers, and the caller vouches for the CPU.
                unsafe {
                    asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b,
                        options(pure, nomem, nostack, preserves_flags));
                }
                sums
            }

            #[inline]
            #[target_feature(enable = "avx")]
            unsafe fn narrow(mut sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
                // SAFETY: as above.
                unsafe {
                    asm!("{{vex}} vpdpwssd {}, {}, {}", inout(ymm_reg) sums, in(ymm_reg) a, in(ymm_reg) b,
                        options(pure, nomem, nostack, preserves_flags));
                }
                sums
            }

            if token::<V4>(simd).is_some() {
                // SAFETY: `simd` is the chosen instruction set, and `self` shows that it has VNNI.
                return cast(unsafe { wide(cast(sums), cast(a), cast(b)) });
            } else if token::<V3>(simd).is_some() {
                // SAFETY: as above.
                return cast(unsafe { narrow(cast(sums), cast(a), cast(b)) });
            }
        }
        add_pairs(simd, sums, a, b)
    }
}
