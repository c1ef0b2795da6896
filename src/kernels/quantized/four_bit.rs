//! 4-bit codes into a table of sixteen levels, with one scale per block.

use rayon::prelude::*;

use super::{Format, Quantization, Scales};
use crate::kernels::simd::vectorized;
use crate::kernels::{Values, vector};

/// Quantiles of the normal distribution, from the QLoRA paper (Dettmers et al. 2023).
#[rustfmt::skip]
const NF4: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

/// In twelfths: a sign, two bits of exponent and one of mantissa.
const FP4: [f32; 16] =
    [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0, 0.0, -0.0625, -8.0, -12.0, -4.0, -6.0, -2.0, -3.0];

/// Value `i` of the flattened matrix is `table[code i] * scales[i / block]`. Blocks may span rows.
#[derive(PartialEq)]
pub(crate) struct FourBit {
    pub method: Quantization,
    /// Two to a byte, the first in the high half.
    pub codes: Vec<u8>,
    pub table: [f32; 16],
    /// A power of two.
    pub block: usize,
    pub scales: Scales,
}

impl FourBit {
    pub(super) fn encode(values: &Values, Format { method, block, double }: Format) -> Self {
        let table = if method == Quantization::Fp4 { FP4.map(|level| level / 12.0) } else { NF4 };
        let (levels, len) = (Levels::new(&table), values.len());
        let mut codes = vec![0; len.div_ceil(2)];
        let blocks = codes.par_chunks_mut(block / 2).enumerate();
        let absmax = blocks.map_init(
            || (vec![0.0; block], vec![0; block]),
            |(scratch, ranks), (index, codes)| {
                let values = values.read(index * block..len.min((index + 1) * block), scratch);
                levels.encode(values, ranks, codes)
            },
        );
        let scales = Scales::new(absmax.collect(), double);
        Self { method, codes, table, block, scales }
    }

    pub(super) fn decode(&self, start: usize, out: &mut [f32]) {
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = crate::kernels::simd::avx2() {
            return simd.vectorize(
                #[inline(always)]
                || {
                    self.decode_with(
                        start,
                        out,
                        #[inline(always)]
                        |bytes, scale| look_up_avx2(simd, &self.table, bytes, scale),
                    )
                },
            );
        }
        self.decode_with(start, out, |bytes, scale| {
            std::array::from_fn(|i| self.table[code(&bytes, i)] * scale)
        });
    }

    /// `eight` makes the values of four bytes at one scale.
    #[inline(always)]
    fn decode_with(
        &self,
        mut at: usize,
        mut out: &mut [f32],
        eight: impl Fn([u8; 4], f32) -> [f32; 8],
    ) {
        while !out.is_empty() {
            let scale = self.scales.get(at >> self.block.trailing_zeros());
            // A start in the middle of a byte is a piece of its own.
            let room = if at % 2 == 1 { 1 } else { self.block - (at & (self.block - 1)) };
            let (piece, later) = out.split_at_mut(room.min(out.len()));
            let end = at + piece.len();
            let (groups, rest) = piece.as_chunks_mut::<8>();
            for (group, &bytes) in groups.iter_mut().zip(self.codes[at / 2..].as_chunks().0) {
                *group = eight(bytes, scale);
            }
            for (i, value) in (end - rest.len()..).zip(rest) {
                *value = self.table[code(&self.codes, i)] * scale;
            }
            (at, out) = (end, later);
        }
    }
}

#[inline(always)]
fn code(bytes: &[u8], index: usize) -> usize {
    usize::from((bytes[index / 2] >> (4 - index % 2 * 4)) & 15)
}

/// Each half of the table is a register. A code's low three bits pick a lane, and its top bit a half.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn look_up_avx2(simd: pulp::x86::V3, table: &[f32; 16], bytes: [u8; 4], scale: f32) -> [f32; 8] {
    use bytemuck::cast;
    let (avx, avx2) = (simd.avx, simd.avx2);
    let [low, high]: [_; 2] = cast(*table);
    let word = avx._mm256_set1_epi32(i32::from_le_bytes(bytes));
    let codes = avx2._mm256_srlv_epi32(word, cast([4, 0, 12, 8, 20, 16, 28, 24]));
    let levels = avx._mm256_blendv_ps(
        avx2._mm256_permutevar8x32_ps(low, codes),
        avx2._mm256_permutevar8x32_ps(high, codes),
        cast(avx2._mm256_slli_epi32::<28>(codes)),
    );
    cast(avx._mm256_mul_ps(levels, avx._mm256_set1_ps(scale)))
}

/// A table's levels in rising order.
struct Levels {
    codes: [u8; 16],
    midpoints: [f32; 15],
}

impl Levels {
    fn new(table: &[f32; 16]) -> Self {
        let mut codes: [u8; 16] = std::array::from_fn(|code| code as u8);
        codes.sort_by(|&a, &b| table[usize::from(a)].total_cmp(&table[usize::from(b)]));
        let level = |rank: usize| table[usize::from(codes[rank])];
        Self { codes, midpoints: std::array::from_fn(|i| (level(i) + level(i + 1)) / 2.0) }
    }

    /// The rank of the nearest level, or of the lower of two.
    #[inline(always)]
    fn rank(&self, value: f32) -> u32 {
        let mut rank = 0;
        for midpoint in self.midpoints {
            rank += u32::from(value > midpoint);
        }
        rank
    }

    /// Encodes a block, and returns its largest magnitude. `ranks` is scratch of a whole block's size.
    fn encode(&self, values: &[f32], ranks: &mut [u32], codes: &mut [u8]) -> f32 {
        let absmax = vector::absmax(values);
        // To land on the same side of every midpoint as bitsandbytes, this rounds as it does: a
        // floor under the divisor, its reciprocal for a whole block, and a division for a short one.
        let divisor = absmax.max(1e-38);
        if values.len() == ranks.len() {
            let factor = divisor.recip();
            vectorized! {
                for (rank, value) in ranks.iter_mut().zip(values) {
                    *rank = self.rank(value * factor);
                }
            }
        } else {
            for (rank, value) in ranks.iter_mut().zip(values.iter().chain([&0.0])) {
                *rank = self.rank(value / divisor);
            }
        }
        for (byte, pair) in codes.iter_mut().zip(ranks.as_chunks::<2>().0) {
            let [first, second] = pair.map(|rank| self.codes[rank as usize % 16]);
            *byte = (first << 4) | second;
        }
        absmax
    }
}
