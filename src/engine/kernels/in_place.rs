//! The product of one tile of rows with a frozen weight, which goes straight from memory into
//! registers. A token's time is then that of reading the weights.
//!
//! Each value and each sum has the bits that it gets in [`dots`](super::dots).

use std::ops::Range;

use bytemuck::cast_slice_mut;
use half::bf16;
use pulp::{Simd, WithSimd};

use super::dots::{ACROSS, pieces, store, tile_height};
use super::quantized::{FourBit, Int8, Quantized};
use super::simd::{dispatch, prefetch, registers};
use super::tile::Write;
use super::view::spans;
use super::{Matrix, Storage, Values, View, ViewMut, lanes};

/// The values that are taken at a time. They share a scale.
pub(super) const GROUP: usize = 64;
/// The scales of so many rows of 4-bit codes are decoded at a time.
pub(super) const BAND: usize = 64;
/// How far the fetching runs ahead of the arithmetic, at least.
pub(super) const AHEAD_BYTES: usize = 4096;
const PAGE_BYTES: usize = 4096;

/// `out = lhs · weightᵀ`, for the weight's rows from `first` on, if it can be done here. Otherwise
/// it hands `out` back.
pub(super) fn multiply<'o>(
    mut out: ViewMut<'o>,
    write: Write,
    lhs: View<'_>,
    weight: &Matrix,
    first: usize,
) -> Option<ViewMut<'o>> {
    let (lanes, count) = registers();
    if lanes == 1 || lhs.rows() > tile_height(count) || !lhs.cols().is_multiple_of(GROUP) {
        return Some(out);
    }
    let tile_bytes = ACROSS * weight.bytes() / weight.rows();
    let ahead = AHEAD_BYTES.div_ceil(tile_bytes) * ACROSS * lhs.cols() / GROUP;
    macro_rules! run {
        ($weight:expr) => {
            dispatch(Multiply { out, write, lhs, weight: $weight, first, ahead })
        };
    }
    match weight.storage() {
        Storage::Dense(Values::F32(values)) => run!(&values[..]),
        Storage::Dense(Values::Bf16(values)) => run!(&values[..]),
        Storage::Quantized(Quantized::Int8(codes)) => run!(codes),
        Storage::Quantized(Quantized::FourBit(codes)) if codes.block == GROUP => {
            let (per_row, mut scales) = (lhs.cols() / GROUP, Vec::new());
            for cols in spans(out.cols(), BAND) {
                let (first, out) = (first + cols.start, out.columns(cols));
                codes.scales.read(first * per_row..(first + out.cols()) * per_row, &mut scales);
                let weight = (codes, first * per_row, &scales[..]);
                dispatch(Multiply { out, write, lhs, weight, first, ahead });
            }
        }
        _ => return Some(out),
    }
    None
}

/// A weight in groups of values. The methods must be `#[inline(always)]`.
trait Weight<'a>: Copy {
    /// As it is stored.
    type Group: 'a;
    /// Whether its registers have the order of [`lanes::mixed`].
    const IS_MIXED: bool = false;

    /// Those of the flattened matrix.
    fn groups(self) -> &'a [Self::Group];

    /// That of the group at `index`, which lies in `row`.
    #[inline(always)]
    fn scale(self, _row: usize, _index: usize) -> f32 {
        1.0
    }

    /// A group's values from `at` on.
    fn register<S: Simd>(self, simd: S, group: &Self::Group, scale: f32, at: usize) -> S::f32s;
}

/// `widen` of the first values, for the compiler to vectorize.
#[inline(always)]
fn widened<S: Simd, T: Copy>(simd: S, values: &[T], widen: impl Fn(T) -> f32) -> S::f32s {
    let mut wide = [simd.splat_f32s(0.0)];
    for (lane, &value) in cast_slice_mut(&mut wide).iter_mut().zip(&values[..S::F32_LANES]) {
        *lane = widen(value);
    }
    wide[0]
}

impl<'a> Weight<'a> for &'a [f32] {
    type Group = [f32; GROUP];

    #[inline(always)]
    fn groups(self) -> &'a [Self::Group] {
        self.as_chunks().0
    }

    #[inline(always)]
    fn register<S: Simd>(self, _: S, group: &Self::Group, _: f32, at: usize) -> S::f32s {
        lanes::load::<S>(&group[at..])
    }
}

impl<'a> Weight<'a> for &'a [bf16] {
    type Group = [bf16; GROUP];

    #[inline(always)]
    fn groups(self) -> &'a [Self::Group] {
        self.as_chunks().0
    }

    #[inline(always)]
    fn register<S: Simd>(self, simd: S, group: &Self::Group, _: f32, at: usize) -> S::f32s {
        widened(simd, &group[at..], |value| f32::from_bits(u32::from(value.to_bits()) << 16))
    }
}

impl<'a> Weight<'a> for &'a Int8 {
    type Group = [i8; GROUP];

    #[inline(always)]
    fn groups(self) -> &'a [Self::Group] {
        self.codes.as_chunks().0
    }

    #[inline(always)]
    fn scale(self, row: usize, _: usize) -> f32 {
        self.absmax[row]
    }

    #[inline(always)]
    fn register<S: Simd>(self, simd: S, group: &Self::Group, scale: f32, at: usize) -> S::f32s {
        widened(simd, &group[at..], |code| Int8::value(code, scale))
    }
}

/// With the scales of some blocks, from the first one's index on.
impl<'a> Weight<'a> for (&'a FourBit, usize, &'a [f32]) {
    type Group = [u8; GROUP / 2];
    const IS_MIXED: bool = true;

    #[inline(always)]
    fn groups(self) -> &'a [Self::Group] {
        self.0.codes.as_chunks().0
    }

    #[inline(always)]
    fn scale(self, _: usize, index: usize) -> f32 {
        self.2[index - self.1]
    }

    #[inline(always)]
    fn register<S: Simd>(self, simd: S, group: &Self::Group, scale: f32, at: usize) -> S::f32s {
        // The compiler scales the levels once for a group.
        let mut table = self.0.table;
        for level in &mut table {
            *level *= scale;
        }
        lanes::look_up_mixed(simd, &table, &group[at / 2..])
    }
}

struct Multiply<'a, 'o, W> {
    out: ViewMut<'o>,
    write: Write,
    lhs: View<'a>,
    weight: W,
    first: usize,
    /// In groups.
    ahead: usize,
}

impl<'a, W: Weight<'a>> WithSimd for Multiply<'_, '_, W> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        match self.lhs.rows() {
            _ if S::F32_LANES == 1 => unreachable!("registers have several lanes"),
            1 => self.tiles::<S, 1>(simd),
            2 => self.tiles::<S, 2>(simd),
            3 => self.tiles::<S, 3>(simd),
            _ => self.tiles::<S, 4>(simd),
        }
    }
}

impl<'a, W: Weight<'a>> Multiply<'_, '_, W> {
    #[inline(always)]
    fn tiles<S: Simd, const ROWS: usize>(&mut self, simd: S) {
        let all = pieces(self.lhs.cols());
        for cols in spans(self.out.cols(), ACROSS) {
            for depth in all.clone() {
                let write = if depth.start == 0 { self.write } else { Write::Add };
                let groups = depth.start / GROUP..depth.end / GROUP;
                let tile = self.tile::<S, ROWS>(simd, cols.clone(), groups);
                store(&mut self.out, (0, cols.clone()), write, tile);
            }
        }
    }

    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        cols: Range<usize>,
        groups: Range<usize>,
    ) -> [[f32; ACROSS]; ROWS] {
        let (per_row, len) = (self.lhs.cols() / GROUP, groups.len());
        let mut left: [&[[f32; GROUP]]; ROWS] = [&[]; ROWS];
        for (i, left) in left.iter_mut().enumerate() {
            *left = &self.lhs.row(i).as_chunks().0[groups.start..][..len];
        }
        let (mut right, mut rows): ([&[W::Group]; ACROSS], _) = ([&[]; ACROSS], [0; ACROSS]);
        for j in 0..ACROSS {
            rows[j] = self.first + (cols.start + j).min(cols.end - 1);
            right[j] = &self.weight.groups()[rows[j] * per_row + groups.start..][..len];
        }
        // Memory is slow to serve several places of one page in turns, so a later tile of short
        // rows is fetched in the order in which it lies.
        let is_short = per_row * size_of::<W::Group>() < PAGE_BYTES;
        let (along, across) = if is_short { (ACROSS, 1) } else { (1, per_row) };
        let later = rows[0] * per_row + self.ahead + groups.start * along;
        let later = self.weight.groups().as_ptr().wrapping_add(later);
        let mut sums = [[simd.splat_f32s(0.0); ACROSS]; ROWS];
        for at in 0..len {
            let mut scales = [0.0; ACROSS];
            for j in 0..ACROSS {
                scales[j] = self.weight.scale(rows[j], rows[j] * per_row + groups.start + at);
                let later = later.wrapping_add(at * along + j * across).cast::<u8>();
                for line in 0..size_of::<W::Group>().div_ceil(64) {
                    prefetch(later.wrapping_add(64 * line));
                }
            }
            for k in 0..GROUP / S::F32_LANES {
                let k = k * S::F32_LANES;
                for j in 0..ACROSS {
                    let right = self.weight.register(simd, &right[j][at], scales[j], k);
                    for (sums, left) in sums.iter_mut().zip(left) {
                        let left = lanes::load::<S>(&left[at][k..]);
                        let left = if W::IS_MIXED { lanes::mixed(simd, left) } else { left };
                        sums[j] = simd.mul_add_e_f32s(left, right, sums[j]);
                    }
                }
            }
        }
        let mut totals = [[0.0; ACROSS]; ROWS];
        for (totals, mut sums) in totals.iter_mut().zip(sums) {
            for sum in &mut sums {
                *sum = if W::IS_MIXED { lanes::unmixed(simd, *sum) } else { *sum };
            }
            *totals = lanes::totals(simd, sums);
        }
        totals
    }
}
