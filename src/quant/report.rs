//! What quantizing saved, and what it cost.

use std::fmt;

use super::Quantization;
use super::distortion::weight_error;
use crate::engine::kernels::Matrix;
use crate::wording::size_text;

/// What quantizing saved, and what it cost. Of weights that arrived quantized there is no "before".
///
/// It prints as a summary, and with `{:#}` as a table of the layers too.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// The quantized layers, in the model's order. Tied ones count once.
    pub layers: Vec<LayerReport>,
    /// The bytes of all the model's matrices as they were stored.
    pub bytes_before: Option<usize>,
    /// Their bytes now.
    pub bytes_after: usize,
    /// The dense model's loss on the examples, if there were any.
    pub loss_before: Option<f64>,
    /// The quantized model's.
    pub loss_after: Option<f64>,
    /// The supervised tokens behind those losses.
    pub tokens: usize,
}

/// One layer of a [`Report`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerReport {
    /// The layer's path in the model.
    pub path: String,
    /// How it is quantized.
    pub method: Quantization,
    /// The bytes of its weight as it was stored.
    pub bytes_before: Option<usize>,
    /// Its bytes now, scales included.
    pub bytes_after: usize,
    /// The norm of the change in its weight, over the weight's norm.
    pub weight_error: Option<f64>,
    /// The same for its output on the dense model's activations, as a root mean square over
    /// tokens. It needs examples.
    pub output_error: Option<f64>,
}

impl LayerReport {
    fn error(&self) -> Option<f64> {
        self.output_error.or(self.weight_error)
    }
}

impl Report {
    /// The rise in perplexity above which there is a [`warning`](Self::warning).
    const TOLERATED: f64 = 1.5;

    pub(crate) fn new() -> Self {
        let (loss_before, loss_after) = (None, None);
        Self {
            layers: Vec::new(),
            bytes_before: Some(0),
            bytes_after: 0,
            loss_before,
            loss_after,
            tokens: 0,
        }
    }

    /// Counts a matrix, quantized or not. `dense` is what it was made from, if that is known.
    pub(crate) fn add(&mut self, path: &str, dense: Option<&Matrix>, matrix: &Matrix) {
        let (bytes_before, bytes_after) = (dense.map(Matrix::bytes), matrix.bytes());
        self.bytes_before = self.bytes_before.zip(bytes_before).map(|(so_far, more)| so_far + more);
        self.bytes_after += bytes_after;
        self.layers.extend(matrix.format().map(|format| LayerReport {
            path: path.into(),
            method: format.method,
            bytes_before,
            bytes_after,
            weight_error: dense.map(|dense| weight_error(dense, matrix)),
            output_error: None,
        }));
    }

    /// The perplexity after, over the perplexity before.
    pub fn perplexity_ratio(&self) -> Option<f64> {
        Some((self.loss_after? - self.loss_before?).exp())
    }

    /// If perplexity rose by more than half: a message that says so, and names the layers with the
    /// largest errors.
    pub fn warning(&self) -> Option<String> {
        let ratio =
            self.perplexity_ratio().filter(|&ratio| ratio > Self::TOLERATED || ratio.is_nan())?;
        let errors = self.errors();
        let (worst, median) = (errors.first()?.0, errors[errors.len() / 2].0);
        let advice = if worst <= 2.0 * median {
            "None stands out, so more bits will help more than skipping a few"
        } else {
            "Skip those that stand out"
        };
        Some(format!(
            "quantization multiplies the perplexity by {}; the worst layers are {}, and the median error is {}. {advice}",
            figure(ratio),
            self.worst(5),
            share(median)
        ))
    }

    /// The largest first, after any NaN.
    fn errors(&self) -> Vec<(f64, &str)> {
        let errors = self.layers.iter().filter_map(|one| Some((one.error()?.abs(), &*one.path)));
        let mut errors = Vec::from_iter(errors);
        errors.sort_by(|a, b| b.0.total_cmp(&a.0));
        errors
    }

    fn worst(&self, count: usize) -> String {
        let named = |(error, path)| format!("{path} ({})", share(error));
        self.errors().into_iter().take(count).map(named).collect::<Vec<_>>().join(", ")
    }

    fn table(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.layers.iter().map(|layer| layer.path.len()).max().unwrap_or(0).max(5);
        let mut line = |path: &str, [before, after, weight, output]: [&str; 4]| {
            writeln!(f, "{path:width$}  {before:>12}  {after:>12}  {weight:>12}  {output:>12}")
        };
        line("layer", ["before", "after", "weight error", "output error"])?;
        for layer in &self.layers {
            let before = layer.bytes_before.map_or("-".into(), size_text);
            let [weight, output] = [layer.weight_error, layer.output_error]
                .map(|error| error.map_or("-".into(), share));
            line(&layer.path, [&before, &size_text(layer.bytes_after), &weight, &output])?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = size_text(self.bytes_after);
        let Some(first) = self.layers.first() else {
            return write!(f, "no layer is quantized; the weights take {size}");
        };
        if f.alternate() {
            self.table(f)?;
        }
        match self.layers.len() {
            1 => write!(f, "1 layer is {}", first.method)?,
            count if self.layers.iter().all(|layer| layer.method == first.method) => {
                write!(f, "{count} layers are {}", first.method)?
            }
            count => write!(f, "{count} layers are quantized")?,
        }
        write!(f, "; the weights take {size}")?;
        if let Some(bytes) = self.bytes_before {
            write!(f, " instead of {}", size_text(bytes))?;
        }
        if let Some(loss) = self.loss_after {
            write!(f, "\nthe loss on {} tokens is {loss:.4}", self.tokens)?;
        }
        if let Some((loss, ratio)) = self.loss_before.zip(self.perplexity_ratio()) {
            write!(f, " instead of {loss:.4}, which is {} times the perplexity", figure(ratio))?;
        }
        if f.alternate() && self.layers.iter().any(|layer| layer.error().is_some()) {
            write!(f, "\nthe largest errors are in {}", self.worst(3))?;
        }
        Ok(())
    }
}

/// A ratio that may be huge.
fn figure(ratio: f64) -> String {
    if ratio < 1e5 { format!("{ratio:.3}") } else { format!("{ratio:.1e}") }
}

fn share(error: f64) -> String {
    format!("{:.1}%", 100.0 * error)
}
