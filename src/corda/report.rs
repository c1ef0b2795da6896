//! What a calibration found.

use std::fmt;

use super::Calibration;
use crate::lora::Plan;
use crate::wording::grouped;

/// The outcome of [`inject`](super::inject). It prints as a summary with any warning, and with
/// `{:#}` layer by layer too.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The adapter's plan.
    pub plan: Plan,
    /// The examples that were taken.
    pub examples: usize,
    /// Their tokens.
    pub tokens: usize,
    /// The tokens that the widest layer needs.
    pub needed_tokens: usize,
    /// How often the model read them, to stay within the memory.
    pub passes: usize,
    /// How far the model's outputs moved, as a share of the largest.
    pub drift: f64,
    /// In the model's order.
    pub layers: Vec<LayerReport>,
}

/// The covariance of one layer's inputs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerReport {
    /// The layer's path.
    pub path: String,
    /// The width of its input.
    pub inputs: usize,
    /// The tokens that it read. A pooler reads one per example.
    pub tokens: usize,
    /// The share of the mean of the diagonal that was added to the diagonal.
    pub damping: f64,
    /// An estimate of the largest eigenvalue over the smallest, after damping.
    pub condition: f64,
}

impl Report {
    /// What to supply, if the data was too little or too uniform for the covariances.
    pub fn warning(&self) -> Option<String> {
        const RISK: &str = "so CorDA may do worse than plain LoRA";
        let (had, layers) = (grouped(self.tokens), || self.layers.iter());
        let needs = |layer: &LayerReport| {
            Calibration::needed_tokens(layer.inputs) * self.tokens / layer.tokens
        };
        let starved =
            layers().filter(|layer| layer.tokens < layer.inputs).max_by_key(|layer| needs(layer));
        // The condition is at its highest when all inputs point one way.
        let flat =
            layers().filter(|layer| layer.condition > 0.9 * layer.inputs as f64 / layer.damping);
        if self.tokens < self.needed_tokens {
            let needed = grouped(starved.map_or(0, needs).max(self.needed_tokens));
            Some(format!(
                "the calibration had {had} tokens, too few for the widest layer, {RISK}; supply at least {needed}"
            ))
        } else if let Some(layer @ LayerReport { path, tokens, inputs, .. }) = starved {
            let needed = grouped(needs(layer));
            Some(format!(
                "`{path}` has {inputs} inputs but read only {tokens} of the calibration's {had} tokens, {RISK}; \
                 leave it out, or calibrate on at least {needed}"
            ))
        } else {
            (4 * flat.count() > 3 * self.layers.len()).then(|| {
                format!("most layers' inputs hardly vary on the calibration data, {RISK}; supply more varied examples")
            })
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if f.alternate() {
            let width = self.layers.iter().map(|layer| layer.path.len()).fold(5, usize::max);
            writeln!(
                f,
                "{:width$}  {:>7}  {:>9}  {:>7}  {:>9}",
                "layer", "inputs", "tokens", "damping", "condition"
            )?;
            for LayerReport { path, inputs, tokens, damping, condition } in &self.layers {
                writeln!(
                    f,
                    "{path:width$}  {inputs:>7}  {tokens:>9}  {damping:>7}  {condition:>9.1e}"
                )?;
            }
        }
        let most = |of: fn(&LayerReport) -> f64| self.layers.iter().map(of).fold(0.0, f64::max);
        write!(
            f,
            "CorDA: layers {}, tokens {}, examples {}, passes {}; damping up to {}, condition up to {:.1e}; drift {:.0e}",
            self.layers.len(),
            grouped(self.tokens),
            grouped(self.examples),
            self.passes,
            most(|layer| layer.damping),
            most(|layer| layer.condition),
            self.drift
        )?;
        self.warning().map_or(Ok(()), |warning| write!(f, "\nwarning: {warning}"))
    }
}
