//! AdamW's update of one tensor, as PyTorch computes it.

/// The constants of one update.
#[derive(Clone, Copy)]
pub(crate) struct Rule {
    /// What the gradient is multiplied by first.
    pub factor: f32,
    /// One minus each beta.
    pub new1: f32,
    pub new2: f32,
    /// The root of the second moment's correction.
    pub root: f32,
    pub epsilon: f32,
    /// What weight decay leaves.
    pub keep: f32,
    /// The rate, over the first moment's correction.
    pub step: f32,
}

impl Rule {
    /// `state` has the two moments and then room for the values before the update.
    pub fn apply(self, values: &mut [f32], state: &mut [f32], gradient: &[f32]) {
        let (means, rest) = state.split_at_mut(values.len());
        let (squares, previous) = rest.split_at_mut(values.len());
        previous.copy_from_slice(values);
        for (((value, gradient), mean), square) in
            values.iter_mut().zip(gradient).zip(means).zip(squares)
        {
            let gradient = gradient * self.factor;
            *mean += self.new1 * (gradient - *mean);
            // A difference, as for the mean, could cancel to zero and leave only epsilon to divide by.
            *square = (1.0 - self.new2) * *square + self.new2 * gradient * gradient;
            *value =
                *value * self.keep - self.step * *mean / (square.sqrt() / self.root + self.epsilon);
        }
    }
}
