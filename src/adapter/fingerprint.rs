//! Tells one base model's weights from another's.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::kernels::Values;
use crate::kernels::random::derive;
use crate::nn::{ModuleTree, Part, for_each_part};
use crate::ops::Floats;

/// Checksums of every value that came from the checkpoint, but for a classifier's head. Sharding,
/// the file format, a copy in `bf16` and quantizing while loading do not change them.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Fingerprint {
    vectors: String,
    /// None if the checkpoint is stored quantized.
    matrices: Option<String>,
}

impl Fingerprint {
    pub fn of(model: &impl ModuleTree) -> Result<Self> {
        let (info, mut vectors, mut matrices, mut is_new) = (model.info(), 0, Some(0), false);
        let mut last = String::new();
        for_each_part(model, |path, _, part| {
            if path != last {
                (last, is_new) =
                    (path.into(), matches!(part, Part::Matrix(weight) if weight.is_new));
            }
            match part {
                _ if is_new || info.is_classifier(path) => {}
                Part::Matrix(weight) => {
                    matrices = matrices.and_then(|sum| Some(derive(sum, weight.base.checksum()?)))
                }
                Part::Vector(vector) => {
                    vectors =
                        derive(vectors, Values::F32(Floats::of(&vector.base).to_vec()).checksum())
                }
            }
            Ok(())
        })?;
        let text = |sum: u64| format!("{sum:016x}");
        Ok(Self { vectors: text(vectors), matrices: matrices.map(text) })
    }

    pub fn agrees_with(&self, other: &Self) -> bool {
        let matrices = self.matrices.as_ref().zip(other.matrices.as_ref());
        self.vectors == other.vectors && matrices.is_none_or(|(own, other)| own == other)
    }
}
