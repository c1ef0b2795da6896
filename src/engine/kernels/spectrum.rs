//! Singular vectors and conditioning, in `f64`.
//!
//! Everything here runs on one thread, because faer's parallel sums depend on their number.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor as cholesky;
use faer::linalg::householder::{
    apply_block_householder_sequence_on_the_left_in_place_scratch as reflect_scratch,
    apply_block_householder_sequence_on_the_left_in_place_with_conj as reflect,
};
use faer::linalg::matmul::matmul;
use faer::linalg::qr::no_pivoting::factor as qr;
use faer::linalg::triangular_solve::{
    solve_lower_triangular_in_place as solve_lower, solve_upper_triangular_in_place as solve_upper,
};
use faer::{Accum, Conj, Mat, MatRef, Par, Side};

use super::heap;
use super::random::derive;

/// One end of a spectrum.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum End {
    Largest,
    Smallest,
}

fn times(lhs: MatRef<'_, f64>, rhs: MatRef<'_, f64>) -> Mat<f64> {
    let mut out = Mat::zeros(lhs.nrows(), rhs.ncols());
    matmul(&mut out, Accum::Replace, lhs, rhs, 1.0, Par::Seq);
    out
}

/// Uniform in -1..1.
fn random(rows: usize, cols: usize, key: u64) -> Mat<f64> {
    Mat::from_fn(rows, cols, |i, j| {
        derive(key, (j * rows + i) as u64) as i64 as f64 / i64::MAX as f64
    })
}

/// A matrix that is not wide, as `Q·R`.
struct Qr {
    /// R, above the reflections that make Q.
    packed: Mat<f64>,
    coefficients: Mat<f64>,
}

impl Qr {
    fn new(mut packed: Mat<f64>) -> Self {
        let (rows, cols) = packed.shape();
        let block = qr::recommended_block_size::<f64>(rows, cols);
        let mut coefficients = Mat::zeros(block, cols);
        let scratch =
            qr::qr_in_place_scratch::<f64>(rows, cols, block, Par::Seq, Default::default());
        let mut scratch = MemBuffer::new(scratch);
        let stack = MemStack::new(&mut scratch);
        qr::qr_in_place(
            packed.as_mut(),
            coefficients.as_mut(),
            Par::Seq,
            stack,
            Default::default(),
        );
        Self { packed, coefficients }
    }

    fn r(&self) -> Mat<f64> {
        let size = self.packed.ncols();
        let mut r = heap::zeros(size, size);
        r.copy_from_triangular_upper(self.packed.subrows(0, size));
        r
    }

    fn q_times(&self, mut vectors: Mat<f64>) -> Mat<f64> {
        let (rows, count) = (self.packed.nrows(), vectors.ncols());
        vectors.resize_with(rows, count, |_, _| 0.0);
        let mut scratch =
            MemBuffer::new(reflect_scratch::<f64>(rows, self.coefficients.nrows(), count));
        let (basis, stack) = (self.packed.as_ref(), MemStack::new(&mut scratch));
        reflect(basis, self.coefficients.as_ref(), Conj::No, vectors.as_mut(), Par::Seq, stack);
        vectors
    }
}

/// As many orthonormal columns, whose span holds those of `matrix`.
pub(crate) fn orthonormal(matrix: Mat<f64>) -> Mat<f64> {
    let count = matrix.ncols();
    Qr::new(matrix).q_times(Mat::identity(count, count))
}

/// The left singular vectors of `count` singular values at one end, from that end inward, or none
/// if the matrix is not finite. It is given as its transpose if it `is_wide`.
///
/// Squaring the matrix would lose its small singular values, so it is reduced to a triangle, which
/// is then only multiplied by or solved with.
pub(crate) fn left_vectors(
    tall: Mat<f64>,
    is_wide: bool,
    count: usize,
    end: End,
) -> Option<Mat<f64>> {
    let qr = Qr::new(tall);
    let r = qr.r();
    let triangle = if is_wide { r.transpose() } else { r.as_ref() };
    let size = r.nrows();
    let found = largest_eigenvectors(size, count, |x| match end {
        End::Largest => times(triangle, times(triangle.transpose(), x).as_ref()),
        End::Smallest => {
            let mut x = x.to_owned();
            for transposed in [is_wide, !is_wide] {
                if transposed {
                    solve_lower(r.transpose(), x.as_mut(), Par::Seq);
                } else {
                    solve_upper(r.as_ref(), x.as_mut(), Par::Seq);
                }
            }
            x
        }
    });
    // A matrix that is singular, or nearly, takes the whole decomposition.
    let vectors = found.or_else(|| {
        let svd = triangle.is_all_finite().then(|| triangle.svd().ok())??;
        let column = |j| if end == End::Largest { j } else { size - 1 - j };
        Some(Mat::from_fn(size, count, |i, j| svd.U()[(i, column(j))]))
    })?;
    Some(if is_wide { vectors } else { qr.q_times(vectors) })
}

/// Lanczos' method for a positive definite operator. It gives up if the wanted eigenvalues lie so
/// far apart that the last would drown in the rounding of the first.
fn largest_eigenvectors(
    size: usize,
    count: usize,
    apply: impl Fn(MatRef<'_, f64>) -> Mat<f64>,
) -> Option<Mat<f64>> {
    const TOLERANCE: f64 = 1e-8;
    const RANGE: f64 = 1e-13;
    let (mut basis, mut next) = (Mat::<f64>::zeros(size, 0), random(size, 1, 0));
    let (mut diagonal, mut beside, mut check_at) = (Vec::new(), Vec::new(), 2 * count + 16);
    // The second round removes the rounding of the first.
    let orthogonalize = |basis: &Mat<f64>, x: &mut Mat<f64>| {
        for _ in 0..2 {
            let along = times(basis.transpose(), x.as_ref());
            matmul(x.as_mut(), Accum::Add, basis, &along, -1.0, Par::Seq);
        }
    };
    for steps in 1..=size {
        let length = next.norm_l2();
        basis.resize_with(size, steps, |i, _| next[(i, 0)] / length);
        let last = basis.subcols(steps - 1, 1);
        next = apply(last);
        let before = Some(next.norm_l2()).filter(|length| length.is_finite())?;
        diagonal.push(times(last.transpose(), next.as_ref())[(0, 0)]);
        orthogonalize(&basis, &mut next);
        // If the operator leads nowhere new, the search goes on from a random vector.
        let is_closed = next.norm_l2() <= f64::EPSILON * before;
        beside.push(if is_closed { 0.0 } else { next.norm_l2() });
        if is_closed {
            next = random(size, 1, steps as u64);
            orthogonalize(&basis, &mut next);
        }
        if steps < check_at.min(size) {
            continue;
        }
        check_at += check_at / 4;
        let scale = diagonal.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
        let entry = |i: usize, j: usize| match i.abs_diff(j) {
            0 => diagonal[i] / scale,
            1 => beside[i.min(j)] / scale,
            _ => 0.0,
        };
        let eigen = Mat::from_fn(steps, steps, entry).self_adjoint_eigen(Side::Lower).ok()?;
        let value = |j: usize| eigen.S()[steps - 1 - j];
        let vectors = Mat::from_fn(steps, count, |i, j| eigen.U()[(i, steps - 1 - j)]);
        let residual = |j: usize| (vectors[(steps - 1, j)] * beside[steps - 1] / scale).abs();
        if value(count - 1) <= RANGE * value(0) {
            break;
        } else if steps == size || (0..count).all(|j| residual(j) <= TOLERANCE * value(j)) {
            return Some(times(basis.as_ref(), vectors.as_ref()));
        }
    }
    None
}

/// Nearly the left singular vectors of the `count` largest singular values, by subspace iteration
/// from a random start (Halko, Martinsson and Tropp 2011).
pub(crate) fn sketched_left_vectors(
    matrix: MatRef<'_, f64>,
    count: usize,
    iterations: usize,
    key: u64,
) -> Option<Mat<f64>> {
    const SPARE: usize = 8;
    let width = (count + SPARE).min(matrix.nrows()).min(matrix.ncols());
    let mut span = orthonormal(times(matrix, random(matrix.ncols(), width, key).as_ref()));
    for _ in 0..iterations {
        let other = orthonormal(times(matrix.transpose(), span.as_ref()));
        span = orthonormal(times(matrix, other.as_ref()));
    }
    let within = left_vectors(times(matrix.transpose(), span.as_ref()), true, count, End::Largest)?;
    Some(times(span.as_ref(), within.as_ref()))
}

/// The best approximation of `b · a` of at most `rank`, as `[U·Σ, Vᵀ]`, and the sum of the squares
/// that it leaves out. The product itself is never formed.
pub(crate) fn truncated(
    b: MatRef<'_, f64>,
    a: MatRef<'_, f64>,
    rank: usize,
) -> Option<([Mat<f64>; 2], f64)> {
    let (inner, inputs) = a.shape();
    let basis = if inner < inputs {
        orthonormal(a.transpose().to_owned())
    } else {
        Mat::identity(inputs, inputs)
    };
    let small = times(b, times(a, basis.as_ref()).as_ref());
    let svd = small.is_all_finite().then(|| small.thin_svd().ok())??;
    let (u, values) = (svd.U(), svd.S().column_vector());
    let rank = rank.min(u.ncols());
    let left = Mat::from_fn(u.nrows(), rank, |i, j| u[(i, j)] * values[j]);
    let right = times(svd.V().subcols(0, rank).transpose(), basis.transpose());
    Some(([left, right], values.iter().skip(rank).map(|value| value * value).sum()))
}

/// An estimate, from below, of the ratio of a symmetric matrix's largest eigenvalue to its
/// smallest; none unless it is positive definite.
pub(crate) fn condition(mut matrix: Mat<f64>) -> Option<f64> {
    const ROUNDS: usize = 12;
    let size = matrix.nrows();
    let growth = |apply: &dyn Fn(Mat<f64>) -> Mat<f64>| {
        let step = |x: Mat<f64>, _| apply(&x / x.norm_l2());
        (0..ROUNDS).fold(random(size, 1, 0), step).norm_l2()
    };
    let largest = growth(&|x| times(matrix.as_ref(), x.as_ref()));
    let scratch = cholesky::cholesky_in_place_scratch::<f64>(size, Par::Seq, Default::default());
    let mut scratch = MemBuffer::new(scratch);
    let stack = MemStack::new(&mut scratch);
    cholesky::cholesky_in_place(
        matrix.as_mut(),
        Default::default(),
        Par::Seq,
        stack,
        Default::default(),
    )
    .ok()?;
    let inverse = growth(&|mut x| {
        solve_lower(matrix.as_ref(), x.as_mut(), Par::Seq);
        solve_upper(matrix.transpose(), x.as_mut(), Par::Seq);
        x
    });
    Some(largest * inverse).filter(|ratio| ratio.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A matrix with these singular values, and its left singular vectors.
    fn with_values(rows: usize, cols: usize, values: &[f64]) -> (Mat<f64>, Mat<f64>) {
        let [u, v] =
            [(rows, 1), (cols, 2)].map(|(len, key)| orthonormal(random(len, values.len(), key)));
        let scaled = Mat::from_fn(rows, values.len(), |i, j| u[(i, j)] * values[j]);
        (times(scaled.as_ref(), v.transpose()), u)
    }

    fn vectors(matrix: &Mat<f64>, count: usize, end: End) -> Mat<f64> {
        let is_wide = matrix.ncols() > matrix.nrows();
        let tall = if is_wide { matrix.transpose() } else { matrix.as_ref() };
        let found = left_vectors(tall.to_owned(), is_wide, count, end).unwrap();
        let gram = times(found.transpose(), found.as_ref());
        assert!((gram - Mat::<f64>::identity(count, count)).norm_max() < 1e-10);
        found
    }

    #[track_caller]
    fn assert_same_span(found: &Mat<f64>, exact: MatRef<'_, f64>, tolerance: f64) {
        let missed = found - times(exact, times(exact.transpose(), found.as_ref()).as_ref());
        assert!(missed.norm_l2() < tolerance, "{}", missed.norm_l2());
    }

    #[test]
    fn both_ends_are_found_across_ten_orders_of_magnitude() {
        let values: Vec<_> = (0..150).map(|i| 1e-10_f64.powf(f64::from(i) / 149.0)).collect();
        for (rows, cols) in [(150, 150), (260, 150), (150, 260)] {
            let (matrix, u) = with_values(rows, cols, &values);
            assert_same_span(&vectors(&matrix, 5, End::Largest), u.subcols(0, 5), 1e-6);
            assert_same_span(&vectors(&matrix, 5, End::Smallest), u.subcols(145, 5), 1e-4);
            let sketch = sketched_left_vectors(matrix.as_ref(), 5, 4, 7).unwrap();
            assert_same_span(&sketch, u.subcols(0, 5), 1e-3);
        }
    }

    #[test]
    fn singular_and_repetitive_matrices_give_orthonormal_vectors() {
        for (rows, cols) in [(60, 60), (90, 60), (60, 90)] {
            let (matrix, u) = with_values(rows, cols, &[3.0, 3.0, 1.0]);
            assert_same_span(&u, vectors(&matrix, 5, End::Largest).as_ref(), 1e-8);
            let smallest = vectors(&matrix, 5, End::Smallest);
            assert!(times(smallest.transpose(), matrix.as_ref()).norm_l2() < 1e-10);
            for end in [End::Largest, End::Smallest] {
                vectors(&Mat::zeros(rows, cols), 4, end);
                vectors(&Mat::identity(rows, cols), 60, end);
            }
        }
        assert!(left_vectors(Mat::full(4, 4, f64::NAN), false, 1, End::Largest).is_none());
    }

    #[test]
    fn the_condition_is_that_of_the_eigenvalues() {
        let diagonal =
            |values: [f64; 3]| Mat::from_fn(3, 3, |i, j| if i == j { values[i] } else { 0.0 });
        assert!((condition(diagonal([2.0, 500.0, 0.1])).unwrap() - 5000.0).abs() < 1e-3);
        assert_eq!(condition(diagonal([2.0, -1.0, 0.1])), None);
    }
}
