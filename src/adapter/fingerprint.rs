//! Tells one base model's weights from another's.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::kernels::random::derive;
use crate::kernels::{Checksum, Values};
use crate::models::{Pretrained, for_each_pretrained};
use crate::nn::{ModuleTree, Part, for_each_part};
use crate::ops::Floats;

/// Checksums of every value that came from the checkpoint, but for a classifier's head. They
/// still agree after sharding, in another file format, in 16 bits, and if quantized while loading.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    #[serde(flatten)]
    plain: Sums,
    /// Those that a copy in `f16` has.
    #[serde(default)]
    in_f16: Sums,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Sums {
    vectors: Option<String>,
    /// None if the checkpoint is stored quantized.
    matrices: Option<String>,
    /// Of the matrices that have factors, which can be found in a checkpoint of any architecture.
    adapted: Option<String>,
}

/// Those of some tensors, if known. Neither their order nor a tied copy changes the sum.
#[derive(Default)]
pub(crate) struct Checksums(Vec<Option<Checksum>>);

impl Checksums {
    pub fn add(&mut self, checksum: Option<Checksum>) {
        self.0.push(checksum);
    }

    fn sum(&self, part: fn(Checksum) -> u64) -> Option<String> {
        let distinct: Option<HashSet<_>> = self.0.iter().map(|one| one.map(part)).collect();
        let sum = distinct?.into_iter().fold(0_u64, |sum, one| sum.wrapping_add(derive(0, one)));
        Some(format!("{sum:016x}"))
    }
}

impl Fingerprint {
    fn new([vectors, matrices, adapted]: [Option<&Checksums>; 3]) -> Self {
        let sums = |part: fn(Checksum) -> u64| {
            let [vectors, matrices, adapted] =
                [vectors, matrices, adapted].map(|checksums| checksums?.sum(part));
            Sums { vectors, matrices, adapted }
        };
        Self { plain: sums(|checksum| checksum.plain), in_f16: sums(|checksum| checksum.in_f16) }
    }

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
        Ok(Self::new([Some(&vectors), Some(&matrices), Some(&adapted)]))
    }

    /// That of the model that the checkpoint would load as, if its architecture is built in.
    pub fn of_checkpoint(checkpoint: &Checkpoint, is_classifier: bool) -> Result<Option<Self>> {
        let [mut vectors, mut matrices] = <[Checksums; 2]>::default();
        let is_built_in = for_each_pretrained(checkpoint, is_classifier, |tensor| match tensor {
            Pretrained::Vector(values) => vectors.add(Some(values.checksum())),
            Pretrained::Matrix(values) => matrices.add(values.map(|values| values.checksum())),
        })?;
        Ok(is_built_in.then(|| Self::new([Some(&vectors), Some(&matrices), None])))
    }

    /// Where only the matrices that have factors are known.
    pub fn of_adapted(matrices: &Checksums) -> Self {
        Self::new([None, None, Some(matrices)])
    }

    /// In all that both know.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let agree = |part: fn(&Sums) -> Option<&String>| {
            let [own, other] = [self, other].map(|one| [part(&one.plain), part(&one.in_f16)]);
            own[0].is_none()
                || other[0].is_none()
                || own.iter().any(|sum| sum.is_some() && other.contains(sum))
        };
        let by_factors = self.plain.vectors.is_none() || other.plain.vectors.is_none();
        if by_factors {
            agree(|sums| sums.adapted.as_ref())
        } else {
            agree(|sums| sums.vectors.as_ref()) && agree(|sums| sums.matrices.as_ref())
        }
    }
}
