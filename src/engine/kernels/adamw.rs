//! AdamW's update of one tensor, as PyTorch computes it.

/// The constants of one update.
#[derive(Clone, Copy)]
pub(crate) struct AdamWStep {
    /// What the gradient is multiplied by first.
    pub grad_scale: f32,
    /// One minus each beta.
    pub one_minus_beta1: f32,
    pub one_minus_beta2: f32,
    /// The root of the second moment's correction.
    pub bias_correction2_sqrt: f32,
    pub epsilon: f32,
    /// What weight decay leaves.
    pub decay: f32,
    /// The rate, over the first moment's correction.
    pub step_size: f32,
}

impl AdamWStep {
    /// `state` has the two moments and then room for the values before the update.
    pub fn apply(self, values: &mut [f32], state: &mut [f32], gradient: &[f32]) {
        let (means, rest) = state.split_at_mut(values.len());
        let (squares, previous) = rest.split_at_mut(values.len());
        previous.copy_from_slice(values);
        for (((value, gradient), mean), square) in
            values.iter_mut().zip(gradient).zip(means).zip(squares)
        {
            let gradient = gradient * self.grad_scale;
            *mean += self.one_minus_beta1 * (gradient - *mean);
            // A difference, as for the mean, could cancel to zero and leave only epsilon to divide by.
            *square =
                (1.0 - self.one_minus_beta2) * *square + self.one_minus_beta2 * gradient * gradient;
            *value = *value * self.decay
                - self.step_size * *mean
                    / (square.sqrt() / self.bias_correction2_sqrt + self.epsilon);
        }
    }
}
