//! Tells one base model's weights from another's.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::arch::Purpose;
use crate::checkpoint::{Checkpoint, Weights};
use crate::engine::Floats;
use crate::engine::kernels::quantized::Format;
use crate::engine::kernels::random::derive;
use crate::engine::kernels::{Checksum, Matrix, Values};
use crate::error::Result;
use crate::models::{Pretrained, for_each_pretrained};
use crate::nn::{ModuleTree, Part, for_each_part};

/// Checksums of every value that came from the checkpoint, but for a classifier's head. They
/// still agree after sharding, in another file format, in 16 bits, and if quantized while loading.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    #[serde(flatten)]
    plain: Sums,
    /// Those that a copy in `f16` has.
    #[serde(default)]
    in_f16: Sums,
    /// How the checkpoint is stored quantized, if it is.
    stored_as: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
struct Sums {
    vectors: Option<String>,
    /// None if the checkpoint is stored quantized, and does not tell what it was made from.
    matrices: Option<String>,
    /// Of the matrices as they decode, if the checkpoint is stored quantized.
    decoded: Option<String>,
    /// Of the matrices that have factors, which can be found in a checkpoint of any architecture.
    adapted: Option<String>,
}

/// Those of some tensors, if known.
pub(crate) type Checksums = Vec<Option<Checksum>>;

/// Neither the tensors' order nor a tied copy changes it.
fn sum(checksums: &Checksums, part: fn(Checksum) -> u64) -> Option<String> {
    let distinct: Option<HashSet<_>> = checksums.iter().map(|one| one.map(part)).collect();
    let sum = distinct?.into_iter().fold(0_u64, |sum, one| sum.wrapping_add(derive(0, one)));
    Some(format!("{sum:016x}"))
}

/// Those of all of a model's matrices.
#[derive(Default)]
struct Matrices {
    dense: Checksums,
    decoded: Checksums,
    /// How many are stored in each quantization.
    formats: BTreeMap<String, usize>,
}

impl Matrices {
    fn add_dense(&mut self, checksum: Checksum) {
        self.dense.push(Some(checksum));
        self.decoded.push(Some(checksum));
    }

    /// One that is stored quantized. `origin` is that of the dense one that it was made from.
    fn add_quantized(&mut self, matrix: &Matrix, origin: Option<Checksum>) {
        self.dense.push(origin);
        self.decoded.push(Some(matrix.decoded_checksum()));
        if let Some(Format { method, block, double }) = matrix.format() {
            *self.formats.entry(format!("{method}/{block}/{double}")).or_default() += 1;
        }
    }
}

impl Fingerprint {
    fn new(whole: Option<(&Checksums, &Matrices)>, adapted: Option<&Checksums>) -> Self {
        let (vectors, matrices) = whole.unzip();
        let quantized = matrices.filter(|all| !all.formats.is_empty());
        let (dense, decoded) = (matrices.map(|all| &all.dense), quantized.map(|all| &all.decoded));
        let sums = |part: fn(Checksum) -> u64| {
            let [vectors, matrices, decoded, adapted] =
                [vectors, dense, decoded, adapted].map(|checksums| sum(checksums?, part));
            Sums { vectors, matrices, decoded, adapted }
        };
        let words = |(format, count)| format!("{count} in {format}");
        Self {
            plain: sums(|checksum| checksum.plain),
            in_f16: sums(|checksum| checksum.in_f16),
            stored_as: quantized
                .map(|all| Vec::from_iter(all.formats.iter().map(words)).join(", ")),
        }
    }

    pub fn of(model: &impl ModuleTree) -> Result<Self> {
        let ([mut vectors, mut adapted], mut matrices) = <([Checksums; 2], Matrices)>::default();
        let (info, mut last, mut is_new) = (model.info(), String::new(), false);
        // An adapter must be saved even if its base's files are gone by now.
        let stored = info.checkpoint.as_ref().filter(|checkpoint| checkpoint.is_quantized());
        let origins = stored.and_then(|stored| Weights::open(stored, "").ok()?.origins().ok());
        for_each_part(model, |path, _, part| {
            if path != last {
                (last, is_new) =
                    (path.into(), matches!(part, Part::Matrix(weight) if weight.is_new));
            }
            match part {
                _ if is_new || info.is_classifier(path) => {}
                Part::Matrix(weight) => {
                    let checksum = weight.base.checksum();
                    match checksum {
                        Some(checksum) => matrices.add_dense(checksum),
                        None => {
                            let origin = origins.as_ref().and_then(|all| all.get(path));
                            matrices.add_quantized(&weight.base, origin.copied())
                        }
                    }
                    if weight.lora().is_some() {
                        adapted.push(checksum);
                    }
                }
                Part::Vector(vector) => {
                    vectors.push(Some(Values::F32(Floats::of(&vector.base).to_vec()).checksum()))
                }
            }
            Ok(())
        })?;
        Ok(Self::new(Some((&vectors, &matrices)), Some(&adapted)))
    }

    /// That of the model that the checkpoint would load as, if its architecture is built in.
    pub fn of_checkpoint(checkpoint: &Checkpoint, purpose: Purpose) -> Result<Option<Self>> {
        let (mut vectors, mut matrices) = <(Checksums, Matrices)>::default();
        let is_built_in = for_each_pretrained(checkpoint, purpose, |tensor| match tensor {
            Pretrained::Vector(values) => vectors.push(Some(values.checksum())),
            Pretrained::Matrix(checksum) => matrices.add_dense(checksum),
            Pretrained::Quantized(matrix, origin) => matrices.add_quantized(&matrix, origin),
        })?;
        Ok(is_built_in.then(|| Self::new(Some((&vectors, &matrices)), None)))
    }

    /// Where only the matrices that have factors are known.
    pub fn of_adapted(matrices: &Checksums) -> Self {
        Self::new(None, Some(matrices))
    }

    pub fn knows_matrices(&self) -> bool {
        self.plain.matrices.is_some() || self.plain.decoded.is_some()
    }

    /// In all that both know.
    pub fn agrees_with(&self, other: &Self) -> bool {
        type Field = fn(&Sums) -> Option<&String>;
        let both_know = |field: Field| field(&self.plain).and(field(&other.plain)).is_some();
        let share = |fields: &[Field]| {
            let [own, other] = [self, other].map(|one| {
                let sums = fields.iter().flat_map(|field| [field(&one.plain), field(&one.in_f16)]);
                HashSet::<_>::from_iter(sums.flatten())
            });
            !own.is_disjoint(&other)
        };
        let agree = |field: Field| !both_know(field) || share(&[field]);
        let [vectors, dense, decoded, adapted]: [Field; 4] = [
            |sums| sums.vectors.as_ref(),
            |sums| sums.matrices.as_ref(),
            |sums| sums.decoded.as_ref(),
            |sums| sums.adapted.as_ref(),
        ];
        if !both_know(vectors) {
            return agree(adapted);
        }
        // Across quantizations, the noise is larger than what a fine-tune changes.
        let is_stored_alike = self.stored_as.is_some() && self.stored_as == other.stored_as;
        agree(vectors) && (share(&[dense, decoded]) || !(both_know(dense) || is_stored_alike))
    }
}
