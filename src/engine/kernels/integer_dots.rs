//! The product of a few rows with a quantized weight, in 16-bit integers, for AVX2.
//!
//! AVX2 looks up 32 bytes in one instruction, but needs five for 8 `f32`. So a weight's codes become
//! integers, and only their sums become `f32`. Each lane of a register sums eight products, whose
//! activations have a step of their own. That disturbs an output by about 0.005%.

use std::arch::x86_64::{__m256, __m256i};
use std::ops::Range;

use bytemuck::{Zeroable, cast, pod_read_unaligned};
use pulp::Simd;
use pulp::x86::V3;

use super::dots::{ACROSS, FEW_ROWS, store};
use super::in_place::{AHEAD_BYTES, BAND, GROUP};
use super::integer::INTEGER_SIZE;
use super::parallel::{Idle, with_idle};
use super::quantized::{FourBit, Int8, Quantized};
use super::simd::{avx2, prefetch};
use super::tile::Write;
use super::view::spans;
use super::{Matrix, Storage, View, ViewMut, lanes};

/// The magnitudes of a lane's activations add up to this, so its sum fits in 32 bits.
const LANE_TOTAL: f32 = 32_760.0;
/// What the largest 4-bit level becomes. As a multiple of 192, it keeps the levels of FP4 exact.
const LEVEL_UNIT: f32 = 32_640.0;
/// So many rounded groups stay in the first-level cache.
const NEAR_GROUPS: usize = 128;

thread_local! {
    static ROUNDED: Idle<Vec<Rounded>> = Idle::default();
}

/// `out = lhs · weightᵀ`, for the weight's rows from `first` on, if it can be done here. Otherwise
/// it hands `out` back.
pub(super) fn multiply<'o>(
    out: ViewMut<'o>,
    write: Write,
    lhs: View<'_>,
    weight: &Matrix,
    first: usize,
) -> Option<ViewMut<'o>> {
    let fits = lhs.cols().is_multiple_of(GROUP) && lhs.cols().min(weight.rows()) >= INTEGER_SIZE;
    let (Some(simd), true, Storage::Quantized(codes)) = (avx2(), fits, weight.storage()) else {
        return Some(out);
    };
    let product = Product { simd, out, write, lhs, first };
    match codes {
        Quantized::Int8(codes) => product.with(codes),
        Quantized::FourBit(codes) if codes.block == GROUP => product.with(Levels::<1>::new(codes)),
        Quantized::FourBit(codes) if codes.block < GROUP => product.with(Levels::<2>::new(codes)),
        Quantized::FourBit(_) => return Some(product.out),
    }
    None
}

/// A weight in groups of values, each of four registers. The methods must be `#[inline(always)]`.
trait Weight {
    /// As it is stored.
    type Group;

    /// Where in a group the value lies that is the low or `high` half of a register's lane.
    fn place(register: usize, lane: usize, high: usize) -> usize;

    /// Comes before these groups of the flattened matrix are used.
    fn prepare(&mut self, _groups: Range<usize>) {}

    /// Each has a scale for each lane.
    fn groups(&self, range: Range<usize>) -> impl Iterator<Item = (&Self::Group, [f32; 8])>;

    fn integers(&self, simd: V3, group: &Self::Group) -> [__m256i; 4];

    /// An integer is worth its group's scale times this.
    fn row_scale(&self, row: usize) -> f32;
}

impl Weight for &Int8 {
    type Group = [i8; GROUP];

    #[inline(always)]
    fn place(register: usize, lane: usize, high: usize) -> usize {
        16 * register + 2 * lane + high
    }

    #[inline(always)]
    fn groups(&self, range: Range<usize>) -> impl Iterator<Item = (&Self::Group, [f32; 8])> {
        self.codes.as_chunks().0[range].iter().map(|group| (group, [1.0; 8]))
    }

    #[inline(always)]
    fn integers(&self, V3 { avx2, .. }: V3, group: &Self::Group) -> [__m256i; 4] {
        let mut integers = [Zeroable::zeroed(); 4];
        for (integers, &codes) in integers.iter_mut().zip(group.as_chunks::<16>().0) {
            *integers = avx2._mm256_cvtepi8_epi16(cast(codes));
        }
        integers
    }

    #[inline(always)]
    fn row_scale(&self, row: usize) -> f32 {
        Int8::value(1, self.absmax[row])
    }
}

/// 4-bit codes, with one or two blocks to a group.
struct Levels<'a, const BLOCKS: usize> {
    matrix: &'a FourBit,
    /// The low and the high byte of each level, in both halves of a register.
    bytes: [__m256i; 2],
    /// What one integer is worth.
    step: f32,
    /// Those of the groups from `first` on.
    scales: Vec<f32>,
    first: usize,
}

impl<'a, const BLOCKS: usize> Levels<'a, BLOCKS> {
    fn new(matrix: &'a FourBit) -> Self {
        let largest = matrix.table.iter().fold(f32::MIN_POSITIVE, |most, it| it.abs().max(most));
        let levels = matrix.table.map(|level| (level / largest * LEVEL_UNIT).round() as i16);
        let bytes = [0, 1].map(|byte| cast([levels.map(|level| level.to_le_bytes()[byte]); 2]));
        Self { matrix, bytes, step: largest / LEVEL_UNIT, scales: Vec::new(), first: 0 }
    }
}

impl<const BLOCKS: usize> Weight for Levels<'_, BLOCKS> {
    type Group = [u8; GROUP / 2];

    #[inline(always)]
    fn place(register: usize, lane: usize, high: usize) -> usize {
        let byte = 16 * (lane / 4) + 8 * (register % 2) + 2 * (lane % 4) + high;
        2 * byte + register / 2
    }

    #[inline(always)]
    fn prepare(&mut self, groups: Range<usize>) {
        self.first = groups.start;
        self.matrix.scales.read(groups.start * BLOCKS..groups.end * BLOCKS, &mut self.scales);
    }

    #[inline(always)]
    fn groups(&self, range: Range<usize>) -> impl Iterator<Item = (&Self::Group, [f32; 8])> {
        let scales = self.scales.as_chunks::<BLOCKS>().0[range.start - self.first..].iter();
        let scales = scales.map(|scales| cast([[scales[0]; 4], [scales[BLOCKS - 1]; 4]]));
        self.matrix.codes.as_chunks().0[range].iter().zip(scales)
    }

    #[inline(always)]
    fn integers(&self, V3 { avx2, .. }: V3, group: &Self::Group) -> [__m256i; 4] {
        let (pairs, mut integers) = (pod_read_unaligned(group), [Zeroable::zeroed(); 4]);
        for (i, codes) in [avx2._mm256_srli_epi16::<4>(pairs), pairs].into_iter().enumerate() {
            let codes = avx2._mm256_and_si256(codes, cast([15_u8; 32]));
            let low = avx2._mm256_shuffle_epi8(self.bytes[0], codes);
            let high = avx2._mm256_shuffle_epi8(self.bytes[1], codes);
            integers[2 * i] = avx2._mm256_unpacklo_epi8(low, high);
            integers[2 * i + 1] = avx2._mm256_unpackhi_epi8(low, high);
        }
        integers
    }

    #[inline(always)]
    fn row_scale(&self, _: usize) -> f32 {
        self.step
    }
}

/// A group of activations, in a weight's order.
#[derive(Clone, Copy)]
struct Rounded {
    integers: [__m256i; 4],
    /// What one integer is worth in each lane. NaN stays NaN, and so reaches the product.
    steps: __m256,
}

impl Rounded {
    #[inline(always)]
    fn new<W: Weight>(V3 { avx, avx2, .. }: V3, values: &[f32; GROUP]) -> Self {
        let (mut halves, mut totals) = ([[0.0_f32; 8]; 8], [0.0_f32; 8]);
        for (i, half) in halves.iter_mut().enumerate() {
            for (lane, (value, total)) in half.iter_mut().zip(&mut totals).enumerate() {
                *value = values[W::place(i / 2, lane, i % 2)];
                *total += value.abs();
            }
        }
        // A floor under the totals keeps the factors finite.
        let totals = avx._mm256_max_ps(cast([1e-30_f32; 8]), cast(totals));
        let factors = avx._mm256_div_ps(cast([LANE_TOTAL; 8]), totals);
        let mut integers = [Zeroable::zeroed(); 4];
        for (integers, &[low, high]) in integers.iter_mut().zip(halves.as_chunks().0) {
            let low = avx._mm256_cvtps_epi32(avx._mm256_mul_ps(cast(low), factors));
            let high = avx._mm256_cvtps_epi32(avx._mm256_mul_ps(cast(high), factors));
            *integers = avx2._mm256_blend_epi16::<0xaa>(low, avx2._mm256_slli_epi32::<16>(high));
        }
        Self { integers, steps: avx._mm256_mul_ps(totals, cast([LANE_TOTAL.recip(); 8])) }
    }

    /// Adds its dot products with a group of weights to `sums`.
    #[inline(always)]
    fn add_to(&self, simd: V3, sums: &mut __m256, weights: [__m256i; 4], scale: [f32; 8]) {
        let V3 { avx, avx2, fma, .. } = simd;
        let mut whole = Zeroable::zeroed();
        for (&left, right) in self.integers.iter().zip(weights) {
            whole = avx2._mm256_add_epi32(whole, avx2._mm256_madd_epi16(left, right));
        }
        let steps = avx._mm256_mul_ps(self.steps, cast(scale));
        *sums = fma._mm256_fmadd_ps(avx._mm256_cvtepi32_ps(whole), steps, *sums);
    }
}

/// The bound is there for the same reason as in [`run`](super::simd::run).
#[inline(always)]
fn compiled_for(simd: V3, body: impl FnOnce()) {
    simd.vectorize(body);
}

struct Product<'a, 'o> {
    simd: V3,
    out: ViewMut<'o>,
    write: Write,
    lhs: View<'a>,
    first: usize,
}

impl Product<'_, '_> {
    fn with<W: Weight>(mut self, mut weight: W) {
        let (simd, lhs) = (self.simd, self.lhs);
        with_idle(&ROUNDED, |rounded| {
            compiled_for(
                simd,
                #[inline(always)]
                || {
                    rounded.clear();
                    for at in 0..lhs.cols() / GROUP {
                        for row in 0..lhs.rows() {
                            rounded.push(Rounded::new::<W>(simd, &lhs.row(row).as_chunks().0[at]));
                        }
                    }
                    // A single row's sums stay in registers.
                    match lhs.rows() {
                        1 => self.tiles::<W, 1>(&mut weight, rounded, 1),
                        rows => self.tiles::<W, FEW_ROWS>(&mut weight, rounded, rows),
                    }
                },
            );
        });
    }

    /// `rounded` is `[group][row]`.
    #[inline(always)]
    fn tiles<W: Weight, const MOST: usize>(
        &mut self,
        weight: &mut W,
        rounded: &[Rounded],
        rows: usize,
    ) {
        let (simd, per_row) = (self.simd, self.lhs.cols() / GROUP);
        let mut sums = [[Zeroable::zeroed(); ACROSS]; MOST];
        for cols in spans(self.out.cols(), ACROSS) {
            if cols.start.is_multiple_of(BAND) {
                let end = self.out.cols().min(cols.start + BAND);
                weight.prepare((self.first + cols.start) * per_row..(self.first + end) * per_row);
            }
            let (sums, mut scales) = (&mut sums[..rows], [0.0; ACROSS]);
            sums.fill(Zeroable::zeroed());
            for depth in spans(per_row, NEAR_GROUPS / rows) {
                let left = &rounded[depth.start * rows..depth.end * rows];
                for j in 0..ACROSS {
                    let own = self.first + (cols.start + j).min(cols.end - 1);
                    let right =
                        weight.groups(own * per_row + depth.start..own * per_row + depth.end);
                    scales[j] = weight.row_scale(own);
                    for ((group, scale), left) in right.zip(left.chunks_exact(rows)) {
                        prefetch(std::ptr::from_ref(group).wrapping_byte_add(AHEAD_BYTES));
                        let integers = weight.integers(simd, group);
                        for (sums, left) in sums.iter_mut().zip(left) {
                            left.add_to(simd, &mut sums[j], integers, scale);
                        }
                    }
                }
            }
            for (row, &sums) in sums.iter().enumerate() {
                let mut totals = lanes::totals(simd, cast::<_, [<V3 as Simd>::f32s; ACROSS]>(sums));
                totals.iter_mut().zip(scales).for_each(|(total, scale)| *total *= scale);
                store(&mut self.out, (row, cols.clone()), self.write, [totals]);
            }
        }
    }
}
