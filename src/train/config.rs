//! The settings of a run.

use super::Schedule;
use crate::error::{Result, ensure};

/// The settings of a [`Trainer`](super::Trainer).
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct TrainConfig {
    pub(super) lr: f64,
    pub(super) lr_ratio: f64,
    pub(super) schedule: Schedule,
    pub(super) warmup: usize,
    pub(super) epochs: usize,
    pub(super) steps: Option<usize>,
    pub(crate) batch_size: usize,
    pub(super) grad_accum: usize,
    pub(super) weight_decay: f64,
    pub(super) betas: (f64, f64),
    pub(super) epsilon: f64,
    pub(super) max_grad_norm: f64,
    pub(crate) gradient_checkpointing: bool,
    pub(crate) micro_batch_tokens: Option<usize>,
    pub(super) eval_every: Option<usize>,
    pub(super) keep_best: bool,
    pub(super) early_stopping: Option<usize>,
    pub(super) shuffle: bool,
    pub(super) seed: u64,
    pub(crate) freeze_tokens: bool,
}

impl Default for TrainConfig {
    fn default() -> Self {
        Self {
            lr: 2e-4,
            lr_ratio: 1.0,
            schedule: Schedule::Linear,
            warmup: 0,
            epochs: 1,
            steps: None,
            batch_size: 8,
            grad_accum: 1,
            weight_decay: 0.0,
            betas: (0.9, 0.999),
            epsilon: 1e-8,
            max_grad_norm: 1.0,
            gradient_checkpointing: false,
            micro_batch_tokens: None,
            eval_every: None,
            keep_best: false,
            early_stopping: None,
            shuffle: true,
            seed: 0,
            freeze_tokens: false,
        }
    }
}

macro_rules! setters {
    ($($(#[$doc:meta])+ $name:ident: $type:ty,)+) => {$(
        $(#[$doc])+
        pub fn $name(mut self, $name: $type) -> Self {
            self.$name = $name.into();
            self
        }
    )+};
}

impl TrainConfig {
    /// The defaults, which each setter names.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// The highest learning rate; 2e-4.
        #[doc(alias = "learning_rate")]
        lr: f64,
        /// The B factors of linear layers learn at this multiple of the rate (LoRA+); 1.
        lr_ratio: f64,
        /// How the rate moves after the warm-up; linearly to zero.
        schedule: Schedule,
        /// The steps over which the rate rises from zero; none.
        warmup: usize,
        /// The passes over the data; one.
        epochs: usize,
        /// The optimizer steps to take instead of whole epochs. The data repeats as needed.
        steps: usize,
        /// The examples in a batch, over all [ranks](super::Cluster); 8.
        batch_size: usize,
        /// The batches in one optimizer step; one. Trading batch size for this saves memory and
        /// changes the result only by rounding.
        grad_accum: usize,
        /// AdamW's weight decay, which spares biases and norms; 0.
        weight_decay: f64,
        /// AdamW's decay rates; `(0.9, 0.999)`.
        betas: (f64, f64),
        /// AdamW's epsilon; 1e-8.
        epsilon: f64,
        /// Gradients are scaled down to this total norm; 1. 0 turns clipping off.
        max_grad_norm: f64,
        /// Whether the built-in models compute each block again in the backward pass rather than
        /// keep its activations; off. The gradients are the same, bit for bit.
        gradient_checkpointing: bool,
        /// The most tokens of a batch that a language model takes at once; 768 on the CPU and 4,096
        /// on a GPU. Fewer save memory, and change the result only by rounding. No example is split.
        micro_batch_tokens: usize,
        /// Also evaluates after every so many steps, and not only before and after the run.
        eval_every: usize,
        /// Whether the run ends with the adapter that had the lowest evaluation loss, rather than
        /// the last; off. It needs [`eval_every`](Self::eval_every).
        keep_best: bool,
        /// Ends the run after so many evaluations in a row that bring no new lowest loss, and keeps
        /// the best adapter.
        early_stopping: usize,
        /// Whether each epoch has an order of its own; on.
        shuffle: bool,
        /// Seeds the order of the data and the dropout; 0.
        seed: u64,
        /// Whether to leave frozen the tokens of a chat template that the model has
        /// [never learned](crate::CausalLm::untrained_tokens); off. Its answers may then not stop.
        freeze_tokens: bool,
    }

    pub(crate) fn examples_per_step(&self) -> usize {
        self.batch_size.saturating_mul(self.grad_accum)
    }

    pub(super) fn keeps_best(&self) -> bool {
        self.keep_best || self.early_stopping.is_some()
    }

    /// Checks the settings now, as before loading a large model. A trainer checks them in any case.
    pub fn validate(&self) -> Result<()> {
        ensure!(
            self.eval_every.is_some() || !self.keeps_best(),
            Config,
            "keeping the best adapter and stopping early need evaluations during the run; say after how many steps"
        );
        let counts = [
            ("the number of epochs", Some(self.epochs)),
            ("the number of steps", self.steps),
            ("the batch size", Some(self.batch_size)),
            ("the number of batches to accumulate", Some(self.grad_accum)),
            ("the number of tokens in a micro-batch", self.micro_batch_tokens),
            ("the number of steps between evaluations", self.eval_every),
            ("the number of evaluations before stopping early", self.early_stopping),
        ];
        for (name, count) in counts {
            ensure!(count != Some(0), Config, "{name} must be at least 1");
        }
        let amounts = [
            ("the learning rate", self.lr),
            ("the weight decay", self.weight_decay),
            ("the maximum gradient norm", self.max_grad_norm),
        ];
        for (name, amount) in amounts {
            ensure!(
                amount >= 0.0 && amount.is_finite(),
                Config,
                "{name} must be 0 or more, not {amount}"
            );
        }
        ensure!(
            self.lr_ratio > 0.0 && self.lr_ratio.is_finite(),
            Config,
            "the ratio of B's learning rate must be above 0, not {}",
            self.lr_ratio
        );
        for beta in [self.betas.0, self.betas.1] {
            ensure!(
                (0.0..1.0).contains(&beta),
                Config,
                "AdamW's betas must be at least 0 and below 1, not {beta}"
            );
        }
        ensure!(
            self.epsilon > 0.0,
            Config,
            "AdamW's epsilon must be positive, not {}",
            self.epsilon
        );
        if let Schedule::Polynomial(power) = self.schedule {
            ensure!(power > 0.0, Config, "the schedule's power must be positive, not {power}");
        }
        Ok(())
    }
}
