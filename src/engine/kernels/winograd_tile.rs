//! The register tile of a product in [Winograd's form](super::winograd).
#![allow(unsafe_code)] // The loop is in assembly: LLVM reorders it until the sums no longer fit the registers.

use bytemuck::cast;
use pulp::Simd;

use super::arena::grow_aligned;
use super::packed::Packed;
use super::parallel::{Idle, with_idle};
use super::rounding::Piece;
use super::simd::{dispatched, prefetch_all};
use super::tile::Write;
use super::view::spans;
use super::winograd::{GROUP, PanelTerms, RowTerms, TILE_ROWS, Winograd, panels};
use super::{View, ViewMut, lanes};

thread_local! {
    static SUMS: Idle<Vec<f32>> = Idle::default();
}

/// Some rows of a left side.
#[derive(Clone, Copy)]
pub(super) struct Left<'a> {
    /// With enough more rows to fill the last tile.
    pub words: View<'a>,
    pub pieces: &'a [Piece],
    /// No magnitude in their couples is larger.
    pub limit: u16,
}

/// A block of a right side.
#[derive(Clone, Copy)]
pub(super) struct Right<'a> {
    pub words: &'a Packed,
    pub terms: &'a [PanelTerms],
    /// For each column, to the end of the last panel.
    pub steps: &'a [f32],
}

/// `out = left · right`
pub(super) fn multiply(
    form: Winograd,
    mut out: ViewMut<'_>,
    write: Write,
    left: Left<'_>,
    right: Right<'_>,
) {
    with_idle(&SUMS, |sums| {
        let len = TILE_ROWS * right.steps.len();
        let start = grow_aligned(sums, len);
        for rows in spans(out.rows(), TILE_ROWS) {
            let words = left.words.block(rows.start..rows.start + TILE_ROWS, 0..right.words.lines);
            let left = Left { words, pieces: &left.pieces[rows.clone()], ..left };
            let (out, sums) = (out.block(rows, 0..out.cols()), &mut sums[start..][..len]);
            band(form, out, write, left, right, sums);
        }
    });
}

dispatched! {
    /// One row of tiles.
    fn band<'a, S>(
        simd,
        form: Winograd,
        out: ViewMut<'a>,
        write: Write,
        left: Left<'a>,
        right: Right<'a>,
        sums: &'a mut [f32],
    ) {
        let tiles = S::as_mut_simd_f32s(sums).0.as_chunks_mut::<2>().0.as_chunks_mut::<TILE_ROWS>().0;
        let (lines, width) = (right.words.lines, 2 * S::F32_LANES);
        let has_couples = |terms: &PanelTerms| terms.largest <= i16::MAX as u16 - left.limit;
        let (words, stride, _) = left.words.raw();
        let mut next = words.wrapping_add(TILE_ROWS * stride);
        for (at, (tile, panel)) in tiles.iter_mut().zip(panels::<S>(right.words)).enumerate() {
            for i in 0..out.rows() {
                let row = &out.row(i)[at * width..];
                prefetch_all(&row[..row.len().min(width)]);
            }
            let groups = if has_couples(&right.terms[at]) { lines / GROUP } else { 0 };
            multiply_tile(form, simd, tile, left.words, panel, groups, &mut next);
        }
        for (i, Piece { step, terms: RowTerms { product, large }, .. }) in left.pieces.iter().enumerate() {
            for &(line, word) in large {
                for (tile, panel) in tiles.iter_mut().zip(panels::<S>(right.words)) {
                    for (sums, words) in tile[i].iter_mut().zip(panel[line]) {
                        *sums = cast(form.add_pairs(simd, cast(*sums), simd.splat_f32s(word), words));
                    }
                }
            }
            let (step, product) = (simd.splat_f32s(*step), simd.splat_i32s(*product));
            let steps = S::as_simd_f32s(right.steps).0.as_chunks::<2>().0;
            let mut out = out.row(i).chunks_mut(S::F32_LANES);
            for ((tile, terms), steps) in tiles.iter().zip(right.terms).zip(steps) {
                for j in 0..2 {
                    let Some(out) = out.next() else { break };
                    let mut sums = cast(tile[i][j]);
                    if has_couples(terms) {
                        let own = cast(lanes::load::<S>(&terms.products[j]));
                        sums = simd.sub_i32s(simd.sub_i32s(sums, product), own);
                    }
                    let sums = lanes::map::<S>(cast(sums), |sum| sum.to_bits() as i32 as f32);
                    let mut values = simd.mul_f32s(simd.mul_f32s(sums, steps[j]), step);
                    if write == Write::Add {
                        values = simd.add_f32s(lanes::load_part(simd, out), values);
                    }
                    lanes::store_part(simd, out, values);
                }
            }
        }
    }
}

/// The sums of a tile, of whose lines so many `groups` are taken in this form. Meanwhile it
/// fetches memory from `next` on, and moves that forward.
#[inline(always)]
fn multiply_tile<S: Simd>(
    _: Winograd,
    simd: S,
    sums: &mut [[S::f32s; 2]; TILE_ROWS],
    left: View<'_>,
    panel: &[[S::f32s; 2]],
    groups: usize,
    next: &mut *const f32,
) {
    assert!(left.is_row_major() && (left.rows(), left.cols()) == (TILE_ROWS, panel.len()));
    let rest = panel.len().checked_sub(GROUP * groups).expect("the groups are in the panel");
    #[cfg(target_arch = "x86_64")]
    if lanes::token::<pulp::x86::V4>(simd).is_some() {
        let (words, stride, _) = left.raw();
        // SAFETY: the form shows that the CPU has these instructions. They read each word of `left`
        // and of `panel`, whose shapes are checked above, and write only `sums`.
        unsafe {
            std::arch::asm!(
                r"
                // zmm0 to zmm19 are the sums, and 20 to 25 hold three lines of the panel.
                .macro plain x, y, row, k, unused
                    vpbroadcastd zmm30, dword ptr [\row+4*\k]
                    vpdpwssd zmm\x, zmm30, zmm24
                    vpdpwssd zmm\y, zmm30, zmm25
                .endm
                .macro triple x, y, row, k, couple
                    vpbroadcastd zmm26, dword ptr [\row+4*\couple]
                    vpbroadcastd zmm27, dword ptr [\row+4*\couple+4]
                    vpbroadcastd zmm30, dword ptr [\row+4*\k]
                    vpdpwssd zmm\x, zmm30, zmm24
                    vpaddw zmm28, zmm26, zmm22
                    vpaddw zmm29, zmm27, zmm20
                    vpdpwssd zmm\x, zmm28, zmm29
                    vpdpwssd zmm\y, zmm30, zmm25
                    vpaddw zmm26, zmm26, zmm23
                    vpaddw zmm27, zmm27, zmm21
                    vpdpwssd zmm\y, zmm26, zmm27
                .endm
                .macro line x, y, k
                    vmovups zmm\x, [{panel}+128*\k]
                    vmovups zmm\y, [{panel}+128*\k+64]
                .endm
                .macro each_row work, k, couple
                    line 24, 25, \k
                    \work 0, 1, {r0}, \k, \couple
                    \work 2, 3, {r0}+{s}, \k, \couple
                    \work 4, 5, {r0}+{s}*2, \k, \couple
                    \work 6, 7, {r1}, \k, \couple
                    \work 8, 9, {r1}+{s}, \k, \couple
                    \work 10, 11, {r1}+{s}*2, \k, \couple
                    \work 12, 13, {r2}, \k, \couple
                    \work 14, 15, {r2}+{s}, \k, \couple
                    \work 16, 17, {r2}+{s}*2, \k, \couple
                    \work 18, 19, {r3}, \k, \couple
                .endm
                .macro advance lines
                    .irp row, {r0}, {r1}, {r2}, {r3}
                        add \row, 4*\lines
                    .endr
                    add {panel}, 128*\lines
                .endm

                .irp x, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19
                    vpxord zmm\x, zmm\x, zmm\x
                .endr
                jmp 3f
                .p2align 6
            2:  prefetcht1 [{next}]
                add {next}, 64
                line 20, 21, 0
                line 22, 23, 1
                each_row triple, 4, 0
                line 20, 21, 2
                line 22, 23, 3
                each_row triple, 5, 2
                advance 6
            3:  dec {groups}
                jns 2b
                jmp 5f
            4:  each_row plain, 0, 0
                advance 1
            5:  dec {rest}
                jns 4b
                .irp x, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19
                    vmovups [{sums}+64*\x], zmm\x
                .endr
                .irp name, plain, triple, line, each_row, advance
                    .purgem \name
                .endr
                ",
                r0 = inout(reg) words => _,
                r1 = inout(reg) words.add(3 * stride) => _,
                r2 = inout(reg) words.add(6 * stride) => _,
                r3 = inout(reg) words.add(9 * stride) => _,
                s = in(reg) 4 * stride,
                panel = inout(reg) panel.as_ptr() => _,
                groups = inout(reg) groups => _,
                rest = inout(reg) rest => _,
                next = inout(reg) *next,
                sums = in(reg) sums.as_mut_ptr(),
                out("zmm0") _, out("zmm1") _, out("zmm2") _, out("zmm3") _,
                out("zmm4") _, out("zmm5") _, out("zmm6") _, out("zmm7") _,
                out("zmm8") _, out("zmm9") _, out("zmm10") _, out("zmm11") _,
                out("zmm12") _, out("zmm13") _, out("zmm14") _, out("zmm15") _,
                out("zmm16") _, out("zmm17") _, out("zmm18") _, out("zmm19") _,
                out("zmm20") _, out("zmm21") _, out("zmm22") _, out("zmm23") _,
                out("zmm24") _, out("zmm25") _, out("zmm26") _, out("zmm27") _,
                out("zmm28") _, out("zmm29") _, out("zmm30") _,
                options(nostack),
            );
        }
        return;
    }
    let _ = (simd, sums, rest, next);
    unreachable!("only AVX-512 has a path in this form")
}
