//! Tells one base model's weights from another's.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::kernels::Values;
use crate::kernels::random::derive;
use crate::nn::{ModuleTree, Part, for_each_part};
use crate::ops::Floats;

/// Checksums of every value that came from the checkpoint, but for a classifier's head. Sharding,
/// the file format, a copy in `bf16` and quantizing while loading do not change them.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    vectors: Option<String>,
    /// None if the checkpoint is stored quantized.
    matrices: Option<String>,
    /// Of the matrices that have factors, which a reader that has no model can find too.
    adapted: Option<String>,
}

/// Those of some tensors, if known. Neither their order nor a tied copy changes the sum.
#[derive(Default)]
pub(crate) struct Checksums(HashSet<Option<u64>>);

impl Checksums {
    pub fn add(&mut self, checksum: Option<u64>) {
        self.0.insert(checksum);
    }

    fn sum(&self) -> Option<String> {
        let sum =
            self.0.iter().try_fold(0_u64, |sum, &one| Some(sum.wrapping_add(derive(0, one?))));
        Some(format!("{:016x}", sum?))
    }
}

fn agree(own: &Option<String>, other: &Option<String>) -> bool {
    own.is_none() || other.is_none() || own == other
}

impl Fingerprint {
    pub fn of(model: &impl ModuleTree) -> Result<Self> {
        let [mut vectors, mut matrices, mut adapted] = <[Checksums; 3]>::default();
        let (info, mut last, mut is_new) = (model.info(), String::new(), false);
        for_each_part(model, |path, _, part| {
            if path != last {
                (last, is_new) =
                    (path.into(), matches!(part, Part::Matrix(weight) if weight.is_new));
            }
            match part {
                _ if is_new || info.is_classifier(path) => {}
                Part::Matrix(weight) => {
                    let checksum = weight.base.checksum();
                    matrices.add(checksum);
                    weight.lora().iter().for_each(|_| adapted.add(checksum));
                }
                Part::Vector(vector) => {
                    vectors.add(Some(Values::F32(Floats::of(&vector.base).to_vec()).checksum()))
                }
            }
            Ok(())
        })?;
        Ok(Self { vectors: vectors.sum(), matrices: matrices.sum(), adapted: adapted.sum() })
    }

    pub fn agrees_with(&self, other: &Self) -> bool {
        agree(&self.vectors, &other.vectors) && agree(&self.matrices, &other.matrices)
    }

    pub fn agrees_with_adapted(&self, matrices: &Checksums) -> bool {
        agree(&self.adapted, &matrices.sum())
    }
}
