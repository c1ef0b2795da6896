//! Writes the merged model as a folder.

use std::cell::RefCell;
use std::path::Path;

use super::options::dtype_of;
use super::report::Rounding;
use super::{Avoided, Merged, Report};
use crate::checkpoint::{Contents, Entry, check_empty, set_dtype};
use crate::engine::kernels::Precision;
use crate::error::{ErrorKind, Result};

/// The largest rounding error, as a share of a tensor's update, at which a type keeps the adapter.
const TOLERATED: f64 = 0.01;

/// Fails as [`Merged::save`] and [`CausalLm::save`](crate::CausalLm::save) would if `folder` is no
/// place for a model. It changes nothing, so ask it before a long download.
pub fn check_folder(folder: impl AsRef<Path>) -> Result<()> {
    check_empty(folder.as_ref())
}

impl Merged {
    /// Tries each adapted tensor in the base's type, until one loses too much.
    fn too_coarse(&self) -> Result<Option<Avoided>> {
        let (tensors, usual) = (&*self.tensors, self.tensors.usual_precision());
        for (index, slot) in tensors.inventory.slots.iter().enumerate() {
            let precision = slot.precision().unwrap_or(usual);
            if precision == Precision::F32 || tensors.adapters[index].is_none() {
                continue;
            }
            let mut rounding = Rounding::default();
            let rounding_error = match tensors.values((index, None), precision, Some(&mut rounding))
            {
                Err(fault) if fault.kind() == ErrorKind::NonFinite => f64::INFINITY,
                outcome => outcome.map(|_| rounding.error_share())?,
            };
            if rounding_error > TOLERATED {
                let (dtype, tensor) = (dtype_of(precision), slot.name.clone());
                let erased = rounding.erased_share();
                return Ok(Some(Avoided { dtype, tensor, rounding_error, erased }));
            }
        }
        Ok(None)
    }

    /// Writes weights, config, tokenizer, chat template and prompt format into a new or empty folder
    /// that transformers, candle-transformers and [`Checkpoint`](crate::Checkpoint) open. One tensor
    /// is in memory at a time. On an error the folder stays empty, and what a killed save has left
    /// in it is cleared.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<Report> {
        check_empty(folder.as_ref())?;
        let avoided = if self.precision.is_none() { self.too_coarse()? } else { None };
        let chosen = self.precision.or(avoided.as_ref().map(|_| Precision::F32));
        let (tensors, losses) = (&*self.tensors, &RefCell::new(Vec::new()));
        let (usual, tied_head) =
            (chosen.unwrap_or_else(|| tensors.usual_precision()), tensors.tied_head());
        let mut entries = Vec::new();
        for (index, slot) in tensors.inventory.slots.iter().enumerate() {
            if Some(index) == tied_head {
                continue;
            }
            let (name, shape) = (&slot.name, &tensors.shapes[index]);
            if let Some((dtype, bytes)) = tensors.foreign(index)? {
                entries.push(Entry::new(name.clone(), dtype, shape, bytes));
                continue;
            }
            // RoPE's frequencies and the delta rule's rates are no weights, and need all their bits.
            let chosen = chosen.filter(|_| !name.ends_with("inv_freq") && !name.ends_with("A_log"));
            let precision = chosen.or(slot.precision()).unwrap_or(usual);
            for (name, shape, piece) in tensors.outputs(index) {
                entries.push(Entry::later(name.clone(), &shape, precision, move || {
                    let mut rounding = Rounding::default();
                    let values =
                        tensors.values((index, piece.as_ref()), precision, Some(&mut rounding))?;
                    losses.borrow_mut().push((name, rounding));
                    Ok(values)
                }));
            }
        }
        let bytes = entries.iter().map(Entry::bytes).sum();
        let mut config = self.config.clone();
        set_dtype(&mut config, usual);
        let contents = Contents {
            config,
            tensors: entries,
            shard_bytes: self.shard_bytes,
            tokenizer: self.stored.tokenizer.clone(),
            origins: Vec::new(),
            texts: self.texts.clone(),
            modules: self.modules.as_deref(),
        };
        let shards = self.checkpoint.save_as(folder.as_ref(), contents)?;

        let losses = losses.borrow();
        let total =
            losses.iter().map(|(_, rounding)| *rounding).fold(Rounding::default(), Rounding::plus);
        let shares = losses.iter().map(|(name, rounding)| (name.clone(), rounding.error_share()));
        Ok(Report {
            dtype: dtype_of(usual),
            bytes,
            shards,
            untied: tensors.unties(),
            rounding_error: total.error_share(),
            worst: shares
                .filter(|(_, share)| *share > 0.0)
                .max_by(|one, other| one.1.total_cmp(&other.1)),
            erased: total.erased_share(),
            avoided,
        })
    }
}
