//! 4-bit codes into a table of sixteen levels, with one scale per block.

use pulp::Simd;
use rayon::prelude::*;

use super::{Format, Quantization, Scales};
use crate::engine::kernels::simd::vectorized;
use crate::engine::kernels::{Values, lanes, vector};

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

    #[inline(always)]
    pub(super) fn decode<S: Simd>(&self, simd: S, mut at: usize, mut out: &mut [f32]) {
        let (table, shift) = (self.table, self.block.trailing_zeros());
        // Most reads are made of whole blocks of the smallest size, which take no more checks.
        if S::F32_LANES > 1 && at.is_multiple_of(32) {
            let groups;
            (groups, out) = out.as_chunks_mut::<32>();
            for (group, bytes) in groups.iter_mut().zip(self.codes[at / 2..].as_chunks::<16>().0) {
                let scale = simd.splat_f32s(self.scales.get(at >> shift));
                for (i, values) in S::as_mut_simd_f32s(group).0.iter_mut().enumerate() {
                    let levels = lanes::look_up(simd, &table, &bytes[i * S::F32_LANES / 2..]);
                    *values = simd.mul_f32s(levels, scale);
                }
                at += 32;
            }
        }
        for (value, at) in out.iter_mut().zip(at..) {
            let code = (self.codes[at / 2] >> (4 - at % 2 * 4)) & 15;
            *value = table[usize::from(code)] * self.scales.get(at >> shift);
        }
    }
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
