//! Properties of the encodings and of products with them, on awkward matrices.

use proptest::prelude::*;

use super::*;
use crate::engine::kernels::gemm::{Rhs, Write, product};
use crate::engine::kernels::random::derive;
use crate::engine::kernels::simd::forced::{on_every_path, on_path, on_paths_in_bf16};
use crate::engine::kernels::{Matrix, Precision, Values, View, ViewMut, transpose};

fn uniform(len: usize, key: u64) -> Vec<f32> {
    (0..len as u64).map(|i| (derive(key, i) >> 40) as f32 / (1 << 23) as f32 - 1.0).collect()
}

fn quantized(values: &[f32], cols: usize, format: Format) -> Matrix {
    Matrix::new(Values::F32(values.into()), values.len() / cols, cols).quantized(format).unwrap()
}

fn largest(values: &[f32]) -> f64 {
    values.iter().fold(0.0, |largest, &value| f64::from(value).abs().max(largest))
}

/// Values and their width: at any scale, with stretches of zeros, subnormals and outliers.
fn awkward() -> impl Strategy<Value = (Vec<f32>, usize)> {
    let scale = prop::sample::select(vec![1.0, 0.02, 1e-20, 1e-39, 1e-44, 1e30, f32::MAX]);
    let filler = prop::sample::select(vec![0.0, -0.0, 1e-42, 50.0, -1e9, f32::MAX, f32::MIN]);
    let stretch = (any::<prop::sample::Index>(), prop_oneof![Just(1), 1..200_usize], filler);
    (1..140_usize, 1..200_usize, any::<u64>(), scale, prop::collection::vec(stretch, 0..4))
        .prop_map(|(rows, cols, key, scale, stretches)| {
            let mut values: Vec<_> = uniform(rows * cols, key).iter().map(|v| v * scale).collect();
            for (start, len, filler) in stretches {
                values
                    .iter_mut()
                    .skip(start.index(rows * cols))
                    .take(len)
                    .for_each(|v| *v = filler);
            }
            (values, cols)
        })
}

fn formats() -> impl Strategy<Value = Format> {
    let block = prop::sample::select(vec![32, 64, 256]);
    (prop::sample::select(Quantization::ALL.to_vec()), block, any::<bool>())
        .prop_map(|(method, block, double)| Format { method, block, double })
}

/// Checks that each value is within `share` of its block's largest, plus `slack`.
fn check_blocks(values: &[f32], decoded: &[f32], block: usize, share: f64, slack: f64) {
    for (values, decoded) in values.chunks(block).zip(decoded.chunks(block)) {
        let allowed = share * largest(values) + slack;
        for (&value, &found) in values.iter().zip(decoded) {
            assert!(
                (f64::from(value) - f64::from(found)).abs() <= allowed,
                "{value} became {found}"
            );
            assert!(value != 0.0 || found == 0.0, "zero became {found}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn int8_is_within_half_a_step((values, cols) in awkward()) {
        let decoded = quantized(&values, cols, Format::new(Quantization::Int8)).to_f32();
        check_blocks(&values, &decoded, cols, 0.5001 / 127.0, 1.5e-45);
    }

    /// Below 1e-38, bitsandbytes' floor under the divisor shrinks a block.
    #[test]
    fn four_bits_are_within_half_the_widest_step((values, cols) in awkward()) {
        for (method, share) in [(Quantization::Nf4, 0.152), (Quantization::Fp4, 0.1667)] {
            let decoded = quantized(&values, cols, Format { method, block: 64, double: false }).to_f32();
            check_blocks(&values, &decoded, 64, share, 1e-38);
        }
    }

    #[test]
    fn double_quantization_lets_no_block_drown_another((values, cols) in awkward()) {
        let mut scales: Vec<_> = values.chunks(64).map(largest).filter(|&scale| scale > 0.0).collect();
        scales.sort_by(f64::total_cmp);
        let median = scales.get(scales.len() / 2).copied().unwrap_or(0.0);
        let decoded = quantized(&values, cols, Format::new(Quantization::Nf4)).to_f32();
        check_blocks(&values, &decoded, 64, 0.152 + 0.5, median / 2.0 + 1e-38);
    }

    #[test]
    fn any_part_of_a_row_reads_as_in_the_whole(
        (values, cols) in awkward(),
        format in formats(),
        places in any::<[prop::sample::Index; 3]>(),
    ) {
        let matrix = quantized(&values, cols, format);
        let whole = matrix.to_f32();
        let (row, start) = (places[0].index(matrix.rows()), places[1].index(cols));
        let part = start..start + 1 + places[2].index(cols - start);
        on_every_path(|| {
            let mut scratch = vec![f32::NAN; part.len()];
            assert_eq!(matrix.read(row, part.clone(), &mut scratch), &whole[row * cols..][part.clone()]);
            assert!(quantized(&values, cols, format) == matrix);
        });
    }

    #[test]
    fn a_value_that_is_not_finite_is_refused(
        (mut values, cols) in awkward(),
        format in formats(),
        place in any::<prop::sample::Index>(),
        bad in prop::sample::select(vec![f32::NAN, f32::INFINITY, f32::NEG_INFINITY]),
    ) {
        *place.get_mut(&mut values) = bad;
        let rows = values.len() / cols;
        assert!(Matrix::new(Values::F32(values), rows, cols).quantized(format).is_none());
    }
}

#[test]
fn only_a_ruinous_outlier_turns_double_quantization_off() {
    let mut values = uniform(640 * 64, 1);
    for (outlier, double) in [(1.0, true), (20.0, true), (1e6, false)] {
        values[100] = outlier;
        let matrix = quantized(&values, 64, Format::new(Quantization::Nf4));
        assert_eq!(matrix.format().unwrap().double, double);
        let bits = 8.0 * matrix.bytes() as f64 / values.len() as f64;
        assert!(if double { bits < 4.35 } else { bits == 4.5 }, "{bits} bits a value");
    }
}

/// Twice `x · Wᵀ` or `x · W`: once written, and once added.
fn multiply(x: &[f32], weight: &Matrix, transposed: bool) -> Vec<f32> {
    multiply_as(x, weight, transposed, true)
}

fn multiply_as(x: &[f32], weight: &Matrix, transposed: bool, rounds: bool) -> Vec<f32> {
    let (depth, cols) = (weight.rows(), weight.cols());
    let (depth, cols) = if transposed { (cols, depth) } else { (depth, cols) };
    let (rhs, rows) = (Rhs::from(weight).in_integers(rounds), x.len() / depth);
    let mut out = vec![f32::NAN; rows * cols];
    let (lhs, rhs) = (View::new(x, rows, depth), if transposed { rhs.t() } else { rhs });
    for write in [Write::Replace, Write::Add] {
        product(ViewMut::new(&mut out, rows, cols), write, lhs, rhs);
    }
    out
}

/// Each row of the product, within `tolerance` of its length, as with the decoded matrix.
fn assert_product_is_close(
    x: &[f32],
    rows: usize,
    weight: &Matrix,
    transposed: bool,
    tolerance: f64,
) {
    let decoded = Matrix::new(Values::F32(weight.to_f32()), weight.rows(), weight.cols());
    let exact = multiply_as(x, &decoded, transposed, false);
    on_every_path(|| {
        let (found, cols) = (multiply(x, weight, transposed), exact.len() / rows);
        for (found, exact) in found.chunks(cols).zip(exact.chunks(cols)) {
            let length = |values: &mut dyn Iterator<Item = f32>| {
                values.map(|v| f64::from(v).powi(2)).sum::<f64>().sqrt()
            };
            let error = length(&mut found.iter().zip(exact).map(|(a, b)| a - b));
            let size = length(&mut exact.iter().copied());
            assert!(error <= tolerance * size, "a row of length {size} is off by {error}");
        }
    });
}

#[test]
fn products_agree_with_the_decoded_matrix() {
    // The first three stay in f32. The others are taken in integers, some in several pieces.
    let cases = [(9, 37, 51, 1e-6), (1, 130, 201, 1e-6), (2, 131, 257, 1e-6)].into_iter();
    let wide = [(27, 128, 128), (34, 131, 203), (41, 801, 129), (37, 150, 1537), (32, 768, 768)];
    for (rows, outputs, inputs, tolerance) in cases.chain(wide.map(|(m, n, k)| (m, n, k, 1e-3))) {
        for method in Quantization::ALL {
            let weight = quantized(&uniform(outputs * inputs, 1), inputs, Format::new(method));
            for (depth, transposed) in [(inputs, true), (outputs, false)] {
                let mut x = uniform(rows * depth, 2);
                // Rows of any size, as gradients have, and one with outliers.
                for (row, scale) in x.chunks_mut(depth).zip([1.0, 1e-25, 0.0, 1e25]) {
                    row.iter_mut().for_each(|value| *value *= scale);
                }
                (x[5], x[depth - 2]) = (3000.0, -2000.0);

                assert_product_is_close(&x, rows, &weight, transposed, tolerance);
            }
        }
    }
}

#[test]
fn products_of_a_few_rows_agree_with_the_decoded_matrix() {
    let small_blocks = Format { method: Quantization::Fp4, block: 32, double: false };
    for (rows, outputs, inputs) in [(1, 130, 128), (5, 201, 192), (24, 131, 2112)] {
        for format in Quantization::ALL.map(Format::new).into_iter().chain([small_blocks]) {
            let mut values = uniform(outputs * inputs, 1);
            values.chunks_mut(32).step_by(3).flatten().for_each(|value| *value *= 7.0);
            let mut x = uniform(rows * inputs, 2);
            for (row, scale) in x.chunks_mut(inputs).zip([1.0, 1e-25, 0.0, 1e25]) {
                row.iter_mut().for_each(|value| *value *= scale);
            }
            (x[5], x[inputs - 2]) = (3000.0, -2000.0);
            assert_product_is_close(&x, rows, &quantized(&values, inputs, format), true, 2e-4);
        }
    }
}

#[test]
fn massive_activations_do_not_drown_the_others() {
    let (size, places) = (300, [4, 77]);
    let mut values = uniform(size * size, 1);
    let mut x = uniform(27 * size, 2);
    for place in places {
        // Their weights are zero, so the whole output comes from the others.
        (0..size).for_each(|i| (values[i * size + place], values[place * size + i]) = (0.0, 0.0));
        x[6 * size + place] = 1e5;
    }
    for method in Quantization::ALL {
        for transposed in [true, false] {
            assert_product_is_close(
                &x,
                27,
                &quantized(&values, size, Format::new(method)),
                transposed,
                1e-3,
            );
        }
    }
}

#[test]
fn huge_weights_do_not_drown_the_others() {
    let size = 256;
    for huge in [200.0, 1e3, 1e5] {
        for transposed in [true, false] {
            // A row or a column of huge weights, which meets inputs that are as small.
            let (mut values, mut x) = (uniform(size * size, 1), uniform(28 * size, 2));
            (0..size)
                .for_each(|i| values[if transposed { i * size + 9 } else { 9 * size + i }] *= huge);
            x.iter_mut().skip(9).step_by(size).for_each(|x| *x /= huge);
            // Beside such a column, int8 itself has rounded every other weight to zero.
            let survives =
                |&method: &_| !(method == Quantization::Int8 && transposed && huge > 1e4);
            for method in Quantization::ALL.into_iter().filter(survives) {
                let weight = quantized(&values, size, Format::new(method));
                assert_product_is_close(&x, 28, &weight, transposed, 4e-3);
            }
        }
    }
}

#[test]
fn a_dense_weight_is_rounded_only_if_asked_and_if_that_loses_little() {
    let (rows, cols) = (256, 801);
    for precision in [Precision::F32, Precision::Bf16, Precision::F16] {
        for (depth, transposed) in [(cols, true), (rows, false)] {
            let (mut values, x) = (uniform(rows * cols, 1), uniform(27 * depth, 2));
            for is_uneven in [false, true] {
                values[9] = if is_uneven { 1e3 } else { 20.0 };
                let weight = Matrix::new(Values::rounded(&values, precision), rows, cols);
                assert_product_is_close(&x, 27, &weight, transposed, 1e-3);
                let [exact, asked] =
                    [false, true].map(|it| multiply_as(&x, &weight, transposed, it));
                assert_eq!(exact == asked, is_uneven);
            }
        }
    }
}

/// Equal vectors reach the bound that the rounding relies on.
#[test]
fn integer_sums_do_not_overflow() {
    for width in [128, 767, 768] {
        for used in [1, 4, 7, 100, width] {
            let row: Vec<_> = (0..width).map(|i| if i < used { -0.7 } else { 0.0 }).collect();
            let values: Vec<_> = row.iter().flat_map(|a| row.iter().map(move |b| a * b)).collect();
            let weight = quantized(&values, width, Format::new(Quantization::Int8));
            for transposed in [true, false] {
                assert_product_is_close(&row.repeat(25), 25, &weight, transposed, 1e-3);
            }
            let weight = quantized(&values, width, Format::new(Quantization::Nf4));
            assert_product_is_close(&row, 1, &weight, true, 2e-4);
        }
    }
}

/// Values of every size meet here: some too large for a couple, on either side, and some just not.
#[test]
fn winograds_form_gives_the_bits_of_the_plain_one() {
    let spiked = |len: usize, key: u64, every: usize| {
        let mut values = uniform(len, key);
        let heights = uniform(len, key + 1).into_iter().map(|it| 25.0 * it);
        values.iter_mut().zip(heights).step_by(every).for_each(|(value, height)| *value = height);
        values
    };
    for (rows, outputs, inputs) in [(25, 128, 128), (30, 131, 203), (41, 801, 129), (59, 600, 1537)]
    {
        for every in [97, 20_011] {
            let values = spiked(outputs * inputs, 1, every);
            let codes =
                Quantization::ALL.map(|method| quantized(&values, inputs, Format::new(method)));
            let dense = Matrix::new(Values::F32(values), outputs, inputs);
            for weight in codes.iter().chain([&dense]) {
                for (depth, transposed) in [(inputs, true), (outputs, false)] {
                    let mut x = spiked(rows * depth, 3, 151);
                    // For int8 these all become the largest integer.
                    x[..depth / 3].fill(-30.0);
                    let product = || multiply(&x, weight, transposed);
                    let [plain, other] =
                        ["avx512", "avx512-winograd"].map(|it| on_path(it, product));
                    assert!(other.is_none() || other == plain, "{rows} x {outputs} x {inputs}");
                }
            }
        }
    }
}

#[test]
fn integer_products_do_not_hide_a_value_that_is_not_finite() {
    let weight = quantized(&uniform(128 * 128, 1), 128, Format::new(Quantization::Nf4));
    on_every_path(|| {
        for (bad, others) in [(f32::NAN, 0.0), (f32::NAN, 1.0), (f32::INFINITY, 1.0)] {
            for rows in [3, 25] {
                let mut x = vec![others; rows * 128];
                x[130] = bad;
                let finite: Vec<_> =
                    multiply(&x, &weight, true).iter().map(|y| y.is_finite()).collect();
                assert_eq!(finite, Vec::from_iter((0..rows * 128).map(|at| at / 128 != 1)));
            }
        }
    });
}

#[test]
fn a_row_of_an_integer_product_depends_on_neither_threads_nor_other_rows() {
    let weight = quantized(&uniform(900 * 250, 1), 250, Format::new(Quantization::Nf4));
    for (depth, transposed) in [(250, true), (900, false)] {
        let x = uniform(131 * depth, 2);
        let few = multiply(&x[106 * depth..], &weight, transposed);
        for threads in [1, 2, 7] {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            assert!(pool.install(|| multiply(&x, &weight, transposed)).ends_with(&few));
        }
    }
}

#[test]
fn one_tile_of_rows_gets_the_bits_that_it_has_among_more() {
    let formats = [Quantization::Int8, Quantization::Nf4].map(Format::new);
    let fp4 = Format { method: Quantization::Fp4, block: 256, double: false };
    on_every_path(|| {
        for (k, n) in [(64, 7), (192, 70), (2112, 33), (2112, 131)] {
            let (a, b) = (uniform(9 * k, 1), uniform(n * k, 2));
            let dense = [Precision::F32, Precision::Bf16]
                .map(|precision| Matrix::new(Values::rounded(&b, precision), n, k));
            let codes = formats.into_iter().chain([fp4]).map(|format| quantized(&b, k, format));
            for weight in dense.into_iter().chain(codes) {
                let times = |a: &[f32]| {
                    let (m, rhs) = (a.len() / k, Rhs::from(&weight).t());
                    let mut out = vec![f32::NAN; m * n];
                    product(ViewMut::new(&mut out, m, n), Write::Replace, View::new(a, m, k), rhs);
                    out
                };
                for rows in 1..=4 {
                    assert!(a.chunks(rows * k).flat_map(times).eq(times(&a)), "{rows} x {k} x {n}");
                }
            }
        }
    });
}

#[test]
fn a_product_in_bf16_is_that_of_both_sides_rounded() {
    let narrow = |value: f32| f64::from(half::bf16::from_f32(value));
    let waves = |len: usize| Vec::from_iter((0..len).map(|i| (1.3 * i as f32).sin()));
    on_paths_in_bf16(|| {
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
