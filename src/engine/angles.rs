//! The angles of the rotary position embedding.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::OnceLock;

/// How far each token's pairs of values are turned.
pub(crate) struct Angles {
    pub(super) frequencies: Vec<f32>,
    pub(super) positions: Vec<u32>,
    /// YaRN's factor on the turned values.
    pub(super) gain: f32,
    /// The rows of each sequence that is so long that it has other frequencies, and those.
    pub(super) stretched: Vec<(Range<usize>, Vec<f32>)>,
    values: OnceLock<Vec<f32>>,
}

impl Angles {
    pub fn new(frequencies: &[f32], positions: &[u32]) -> Self {
        Self {
            frequencies: frequencies.into(),
            positions: positions.into(),
            gain: 1.0,
            stretched: Vec::new(),
            values: OnceLock::new(),
        }
    }

    pub fn scaled(self, gain: f32, stretched: Vec<(Range<usize>, Vec<f32>)>) -> Self {
        Self { gain, stretched, ..self }
    }

    /// How many values of a head are turned.
    pub(super) fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// `[cos | sin]` at one position.
    pub(super) fn row(&self, frequencies: &[f32], position: u32) -> Vec<f32> {
        // The angle is rounded to f32, as transformers does it.
        let pairs = frequencies.iter().map(|f| (position as f32 * f).sin_cos());
        let (sin, cos): (Vec<_>, Vec<_>) = pairs.unzip();
        cos.into_iter().chain(sin).map(|value| value * self.gain).collect()
    }

    /// The [`row`](Self::row) of each token.
    pub(super) fn values(&self) -> &[f32] {
        self.values.get_or_init(|| {
            // Every sequence has the same positions.
            let (mut known, mut values) = (HashMap::new(), Vec::new());
            for (token, &at) in self.positions.iter().enumerate() {
                let usual = || self.row(&self.frequencies, at);
                match self.stretched.iter().find(|(rows, _)| rows.contains(&token)) {
                    Some((_, own)) => values.extend(self.row(own, at)),
                    None => values.extend_from_slice(known.entry(at).or_insert_with(usual)),
                }
            }
            values
        })
    }
}
