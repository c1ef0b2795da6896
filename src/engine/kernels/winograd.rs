//! The [integer product](super::integer) with a third fewer multiplications, and the same bits.
//!
//! Winograd (1968) takes `a₀b₀ + a₁b₁` as `(a₀ + b₁)(a₁ + b₀) − a₀a₁ − b₀b₁`. The last two terms
//! belong to one side each, and are summed beforehand. A word holds two 16-bit integers, a line of a
//! [`Packed`] block has a word for each column, and a couple is two lines that are taken so. Of every
//! six lines, four are in couples. That makes as many additions as multiplications, which pays on a
//! CPU that has separate units for them.
//!
//! The 32-bit sums may wrap on the way, since the true sum fits. The 16-bit ones must not. So large
//! words on the left are multiplied apart, and a panel with one on the right is taken plainly.

use bytemuck::{cast, cast_slice};
use pulp::Simd;

use super::lanes::{self, Vnni};
use super::packed::Packed;
use super::simd::{self, Pairing, dispatched};

/// Rows of a tile, which is one panel wide.
pub(super) const TILE_ROWS: usize = 10;
const LANES: usize = 16;
/// Those that a piece of a row fills.
const MAX_REGISTERS: usize = 24;
/// Two couples of lines, and two plain ones.
pub(super) const GROUP: usize = 6;
/// All bits for a line that is in a couple.
const IN_COUPLES: [[i32; GROUP]; 4] = [[-1, -1, -1, -1, 0, 0]; 4];

/// Proof that the chosen path takes this form. It then has AVX-512 with VNNI.
#[derive(Clone, Copy)]
pub(super) struct Winograd(Vnni);

impl Winograd {
    pub fn detect() -> Option<Self> {
        Vnni::detect().filter(|_| simd::pairing() == Pairing::Winograd).map(Self)
    }

    #[inline(always)]
    pub fn add_pairs<S: Simd>(self, simd: S, sums: S::i32s, a: S::f32s, b: S::f32s) -> S::i32s {
        self.0.add_pairs(simd, sums, cast(a), cast(b))
    }
}

/// What one piece of a row on the left adds to its sums.
#[derive(Default)]
pub(super) struct RowTerms {
    /// `Σ a₀a₁`
    pub product: i32,
    /// Words that were replaced by zero, with their lines.
    pub large: Vec<(usize, f32)>,
}

impl RowTerms {
    /// Leaves no magnitude above `limit` in the couples of a row.
    pub fn take(form: Winograd, row: &mut [f32], limit: u16) -> Self {
        let (mut found, mut large) = ([0; MAX_REGISTERS], Vec::new());
        let product = scan(form, row.as_chunks::<GROUP>().0.as_flattened(), limit, &mut found);
        for (at, mut bits) in found.into_iter().enumerate() {
            while bits != 0 {
                let line = at * LANES + bits.trailing_zeros() as usize;
                large.push((line, std::mem::take(&mut row[line])));
                bits &= bits - 1;
            }
        }
        Self { product, large }
    }
}

dispatched! {
    /// Sets a bit for each large word in a couple, and returns `Σ a₀a₁` without these.
    fn scan<'a, S>(simd, form: Winograd, row: &'a [f32], limit: u16, found: &'a mut [u16]) -> i32 {
        let (whole, rest) = S::as_simd_f32s(row);
        let (last, most) = (simd.partial_load_f32s(rest), simd.splat_u16s(2 * limit));
        let mut sums = simd.splat_i32s(0);
        for (at, found) in found[..row.len().div_ceil(LANES)].iter_mut().enumerate() {
            let mask = lanes::load::<S>(&cast_slice(&IN_COUPLES)[at * LANES % GROUP..]);
            let words = simd.and_f32s(whole.get(at).copied().unwrap_or(last), mask);
            let raised = simd.add_u16s(cast(words), simd.splat_u16s(limit));
            let excess = cast(simd.sub_u16s(simd.max_u16s(raised, most), most));
            let is_small = simd.equal_u32s(excess, simd.splat_u32s(0));
            let words = simd.select_f32s(is_small, words, simd.splat_f32s(0.0));
            sums = form.add_pairs(simd, sums, words, cast(simd.swap_re_im_c32s(cast(words))));
            *found = lanes::nonzero(simd, excess);
        }
        // Both lanes of a couple have its product.
        cast_slice(&[sums]).iter().fold(0, |sum: i32, both: &[i32; 2]| sum.wrapping_add(both[0]))
    }
}

/// What a panel on the right adds to its sums.
pub(super) struct PanelTerms {
    /// `Σ b₀b₁` for each column.
    pub products: [[f32; LANES]; 2],
    /// The largest magnitude in its couples.
    pub largest: u16,
}

/// The lines of each panel.
#[inline(always)]
pub(super) fn panels<S: Simd>(block: &Packed) -> impl Iterator<Item = &[[S::f32s; 2]]> {
    S::as_simd_f32s(block.words()).0.as_chunks().0.chunks(block.lines)
}

dispatched! {
    pub(super) fn panel_terms<'a, S>(simd, form: Winograd, block: &'a Packed) -> Vec<PanelTerms> {
        let mut terms = Vec::new();
        for panel in panels::<S>(block).take(block.cols.div_ceil(2 * S::F32_LANES)) {
            let (mut sums, mut ends) = ([simd.splat_i32s(0); 2], [simd.splat_i16s(0); 2]);
            for group in panel.as_chunks::<GROUP>().0 {
                for (k, j) in [(0, 0), (0, 1), (2, 0), (2, 1)] {
                    let (first, second) = (group[k][j], group[k + 1][j]);
                    sums[j] = form.add_pairs(simd, sums[j], first, second);
                    ends[0] = simd.min_i16s(ends[0], simd.min_i16s(cast(first), cast(second)));
                    ends[1] = simd.max_i16s(ends[1], simd.max_i16s(cast(first), cast(second)));
                }
            }
            let mut products = [[0.0; LANES]; 2];
            for j in 0..2 {
                lanes::store::<S>(&mut products[j], cast(sums[j]));
            }
            let larger = |all: u16, end: &i16| all.max(end.unsigned_abs());
            terms.push(PanelTerms { products, largest: cast_slice(&ends).iter().fold(0, larger) });
        }
        terms
    }
}
