//! An adapter's factors multiplied out: for merging, and for the lengths that DoRA divides by.

use candle_core::{Device, Tensor};
use rayon::prelude::*;

use super::{Kind, Lora};
use crate::engine::Floats;
use crate::engine::kernels::gemm::{Write, product};
use crate::engine::kernels::{View, ViewMut, vector};
use crate::ops::Operand;

/// A matrix's whole change, as `left · right` in the layout of that matrix.
pub(crate) struct Update {
    /// `[rank, in]`
    pub a: Vec<f32>,
    /// `[out, rank]`, with the scale in it.
    pub b: Vec<f32>,
    pub rank: usize,
    is_table: bool,
}

impl Update {
    /// With initial factors it is `B·(A − A₀) + (B − B₀)·A₀`, which starts at exactly zero.
    pub fn new(lora: &Lora, kind: Kind) -> Self {
        let (mut a, mut b) = (Floats::of(&lora.a).to_vec(), Floats::of(&lora.b).to_vec());
        let mut rank = lora.rank();
        if let Some([a0, b0]) =
            lora.initial.as_ref().map(|initial| initial.each_ref().map(Floats::of))
        {
            vector::add_scaled(&mut a, -1.0, &a0);
            a.extend_from_slice(&a0);
            let rows = b.chunks(rank).zip(b0.chunks(rank));
            b = rows
                .flat_map(|(b, b0)| b.iter().copied().chain(b.iter().zip(b0).map(|(b, b0)| b - b0)))
                .collect();
            rank *= 2;
        }
        vector::scale(&mut b, lora.scale());
        Self { a, b, rank, is_table: kind == Kind::Embedding }
    }

    fn sides(&self) -> (View<'_>, View<'_>) {
        let a = View::new(&self.a, self.rank, self.a.len() / self.rank);
        let b = View::new(&self.b, self.b.len() / self.rank, self.rank);
        if self.is_table { (a.t(), b.t()) } else { (b, a) }
    }

    /// Adds it to the rows of the matrix from `first` on.
    pub fn add_to(&self, rows: &mut [f32], first: usize) {
        let (left, right) = self.sides();
        let count = rows.len() / right.cols();
        let left = left.block(first..first + count, 0..self.rank);
        product(ViewMut::new(rows, count, right.cols()), Write::Add, left, right);
    }

    /// The length of each output's weights in the changed `matrix`, which is never formed whole.
    /// Weights that are all zero get a length of 1, so that it can be divided by.
    pub fn lengths(&self, matrix: &Operand) -> Tensor {
        const BLOCK: usize = 96;
        let (rows, cols) = matrix.shape();
        let squares = |first: usize| {
            let mut block = matrix.rows(first..rows.min(first + BLOCK));
            self.add_to(&mut block, first);
            if !self.is_table {
                return block.chunks(cols).map(|row| f64::from(vector::dot(row, row))).collect();
            }
            let mut sums = vec![0.0; cols];
            for row in block.chunks(cols) {
                sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
            }
            sums
        };
        let parts: Vec<Vec<f64>> = (0..rows).into_par_iter().step_by(BLOCK).map(squares).collect();
        let squares = if self.is_table {
            (0..cols).map(|j| parts.iter().map(|part| part[j]).sum()).collect()
        } else {
            parts.concat()
        };
        let length = |square: f64| if square == 0.0 { 1.0 } else { square.sqrt() as f32 };
        Tensor::from_iter(squares.into_iter().map(length), &Device::Cpu)
            .expect("a vector in memory")
    }

    /// Multiplies each output's weights by its gain, in the rows of the matrix from `first` on.
    pub fn rescale(&self, rows: &mut [f32], first: usize, gains: &[f32]) {
        for (row, i) in rows.chunks_mut(self.sides().1.cols()).zip(first..) {
            if self.is_table {
                row.iter_mut().zip(gains).for_each(|(value, gain)| *value *= gain);
            } else {
                vector::scale(row, gains[i]);
            }
        }
    }
}
