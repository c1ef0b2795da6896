//! Fits a head's last layer to features that stay as they are: logistic or linear regression with a
//! ridge penalty, by L-BFGS.

use std::collections::VecDeque;

use crate::data::{ProblemType, Target};
use crate::engine::kernels::gemm::{self, Write};
use crate::engine::kernels::{View, ViewMut, parallel, vector};

/// The penalty is `‖W‖² / (2 · FREEDOM)`, on features that are standardized to a length of about 1.
const FREEDOM: f32 = 30.0;
const ITERATIONS: usize = 40;
const REMEMBERED: usize = 8;
/// The constant feature that stands for the bias.
const CONSTANT: f32 = 0.25;

pub(super) struct Problem<'a> {
    pub kind: ProblemType,
    /// A row for each target.
    pub features: Vec<f32>,
    pub targets: &'a [Target],
    /// One for each label, or none.
    pub class_weights: &'a [f32],
    /// The logits of the first labels in each row, which are not fitted.
    pub fixed: Vec<f32>,
    /// The labels that follow those.
    pub outputs: usize,
    pub has_bias: bool,
}

impl Problem<'_> {
    /// The weights, `[outputs, features]`, and the biases.
    pub fn solve(mut self) -> (Vec<f32>, Vec<f32>) {
        let (means, scales) = self.standardize();
        let solution = minimize(self.outputs * (means.len() + 1), |at| self.loss(at));
        let (mut weights, mut biases) = (Vec::new(), Vec::new());
        for row in solution.chunks(means.len() + 1) {
            let own = Vec::from_iter(row.iter().zip(&scales).map(|(value, scale)| value * scale));
            biases.push(CONSTANT * row[means.len()] - vector::dot(&own, &means));
            weights.extend(own);
        }
        (weights, biases)
    }

    /// Also appends the constant. Returns what was subtracted from each feature, and its factor.
    fn standardize(&mut self) -> (Vec<f32>, Vec<f32>) {
        let (count, width) = (self.targets.len() as f32, self.features.len() / self.targets.len());
        let (mut means, mut variances) = (vec![0.0; width], vec![0.0; width]);
        let (share, constant) = if self.has_bias { (count.recip(), CONSTANT) } else { (0.0, 0.0) };
        self.features.chunks(width).for_each(|row| vector::add_scaled(&mut means, share, row));
        for row in self.features.chunks_mut(width) {
            vector::add_scaled(row, -1.0, &means);
            vector::add_product(&mut variances, row, row);
        }
        // A feature that hardly varies here must not get a weight that magnifies its later changes.
        let floor = 0.1 * vector::sum(&variances) / width as f32 + 1e-6 * count;
        let scales = Vec::from_iter(
            variances.iter().map(|own| (count / width as f32 / (own + floor)).sqrt()),
        );
        let rows = self.features.chunks(width);
        let scaled =
            rows.flat_map(|row| row.iter().zip(&scales).map(|(x, by)| x * by).chain([constant]));
        self.features = scaled.collect();
        (means, scales)
    }

    /// With its gradient.
    fn loss(&self, weights: &[f32]) -> (f64, Vec<f32>) {
        let (rows, outputs, width) =
            (self.targets.len(), self.outputs, weights.len() / self.outputs);
        let (features, fixed) = (View::new(&self.features, rows, width), self.fixed.len() / rows);
        let mut logits = vec![0.0; rows * outputs];
        let matrix = View::new(weights, outputs, width);
        gemm::product(
            ViewMut::new(&mut logits, rows, outputs),
            Write::Replace,
            features,
            matrix.t(),
        );
        let losses =
            parallel::map(logits.chunks_mut(256 * outputs).enumerate(), |(block, logits)| {
                let of_row = |(own, row): (&mut [f32], usize)| {
                    let mut all = [&self.fixed[row * fixed..][..fixed], own].concat();
                    let loss = self.kind.loss(&mut all, &self.targets[row], self.class_weights);
                    own.copy_from_slice(&all[fixed..]);
                    loss
                };
                logits.chunks_mut(outputs).zip(256 * block..).map(of_row).sum::<f64>()
            });
        let mut gradient = Vec::from_iter(weights.iter().map(|weight| weight / FREEDOM));
        gradient.chunks_mut(width).for_each(|row| row[width - 1] = 0.0);
        let penalty = f64::from(vector::dot(&gradient, weights)) / 2.0;
        let slopes = View::new(&logits, rows, outputs).t();
        gemm::product(ViewMut::new(&mut gradient, outputs, width), Write::Add, slopes, features);
        (losses.iter().sum::<f64>() + penalty, gradient)
    }
}

/// Moves the logits towards those that know only how common each class is, until the weights' root
/// mean square is at most `spread`.
pub(super) fn shrink(weights: &mut [f32], biases: &mut [f32], targets: &[Target], spread: f32) {
    let share = (spread / (vector::dot(weights, weights) / weights.len() as f32).sqrt()).min(1.0);
    let mut counts = vec![1.0_f32; biases.len()];
    targets.iter().flat_map(Target::classes).for_each(|class| counts[class] += 1.0);
    vector::scale(weights, share);
    for (bias, count) in biases.iter_mut().zip(counts) {
        *bias = share * *bias + (1.0 - share) * (count / targets.len() as f32).ln();
    }
}

/// From zero, with a line search that halves the step until the loss falls.
fn minimize(len: usize, loss: impl Fn(&[f32]) -> (f64, Vec<f32>)) -> Vec<f32> {
    let mut at = vec![0.0; len];
    let (mut value, mut gradient) = loss(&at);
    // Recent steps, each with the change of the gradient and the product of the two.
    let mut history = VecDeque::<(Vec<f32>, Vec<f32>, f32)>::new();
    for _ in 0..ITERATIONS {
        let (mut direction, mut shares) = (gradient.clone(), Vec::new());
        for (step, change, product) in history.iter().rev() {
            shares.push(vector::dot(step, &direction) / product);
            vector::add_scaled(&mut direction, -shares[shares.len() - 1], change);
        }
        let scale =
            history.back().map(|(_, change, product)| product / vector::dot(change, change));
        vector::scale(&mut direction, scale.unwrap_or(0.1));
        for ((step, change, product), share) in history.iter().zip(shares.into_iter().rev()) {
            let along = share - vector::dot(change, &direction) / product;
            vector::add_scaled(&mut direction, along, step);
        }
        let slope = f64::from(vector::dot(&gradient, &direction));
        let found = (0..20).map(|halvings| 0.5_f32.powi(halvings)).find_map(|length| {
            let mut next = at.clone();
            vector::add_scaled(&mut next, -length, &direction);
            let (lower, gradient) = loss(&next);
            (lower < value - 1e-4 * f64::from(length) * slope).then_some((next, lower, gradient))
        });
        let Some((next, lower, next_gradient)) = found else { break };
        let difference =
            |new: &[f32], old: &[f32]| Vec::from_iter(new.iter().zip(old).map(|(a, b)| a - b));
        let (step, change) = (difference(&next, &at), difference(&next_gradient, &gradient));
        let product = vector::dot(&step, &change);
        if product > 0.0 {
            history.push_back((step, change, product));
            history.drain(..history.len().saturating_sub(REMEMBERED));
        }
        (at, value, gradient) = (next, lower, next_gradient);
    }
    at
}

#[test]
fn the_fit_ends_where_the_gradient_vanishes() {
    let targets = Vec::from_iter((0..90).map(|row| Target::Class(row % 3)));
    let features = (0..90 * 5).map(|at| ((at * at) as f32).sin() + f32::from(at / 5 % 3 == at % 5));
    let (kind, features) = (ProblemType::SingleLabel, features.collect());
    let mut problem = Problem {
        kind,
        features,
        targets: &targets,
        class_weights: &[],
        fixed: Vec::new(),
        outputs: 3,
        has_bias: true,
    };
    problem.standardize();
    let [first, last] = [vec![0.0; 18], minimize(18, |at| problem.loss(at))]
        .map(|at| vector::absmax(&problem.loss(&at).1));
    assert!(last < 1e-3 * first, "{first} became {last}");
}
