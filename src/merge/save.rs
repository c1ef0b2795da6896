//! Writes the merged model as a folder.

use std::cell::RefCell;
use std::path::Path;

use super::options::dtype_of;
use super::report::Rounding;
use super::{Merged, Report};
use crate::checkpoint::{Contents, Entry, precision_of};
use crate::error::Result;

impl Merged {
    /// Writes weights, config, tokenizer and chat template into a new or empty folder that
    /// transformers, candle-transformers and [`Checkpoint`](crate::Checkpoint) open. One tensor is
    /// in memory at a time. On an error the folder stays empty.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<Report> {
        let (tensors, losses) = (&*self.tensors, &RefCell::new(Vec::new()));
        let (usual, tied_head) =
            (self.precision.unwrap_or_else(|| tensors.usual_precision()), tensors.tied_head());
        let mut entries = Vec::new();
        for (index, slot) in tensors
            .inventory
            .slots
            .iter()
            .enumerate()
            .filter(|(index, _)| Some(*index) != tied_head)
        {
            let (name, shape) = (&slot.name, &tensors.shapes[index]);
            if let Some((dtype, bytes)) = tensors.foreign(index)? {
                entries.push(Entry::new(name.clone(), dtype, shape, bytes));
                continue;
            }
            // RoPE's frequencies are no weights, and need all their bits.
            let chosen = self.precision.filter(|_| !name.ends_with("inv_freq"));
            let precision = chosen.or(slot.dtype.and_then(precision_of)).unwrap_or(usual);
            entries.push(Entry::later(name.clone(), shape, precision, move || {
                let mut rounding = Rounding::default();
                let values = tensors.values(index, precision, Some(&mut rounding))?;
                losses.borrow_mut().push((name, rounding));
                Ok(values)
            }));
        }
        let bytes = entries.iter().map(Entry::bytes).sum();
        let contents = Contents {
            config: self.config.clone(),
            tensors: entries,
            shard_bytes: self.shard_bytes,
            tokenizer: self.tokenizer.clone(),
            texts: self.texts.clone(),
        };
        let shards = self.checkpoint.save_as(folder.as_ref(), contents)?;

        let losses = losses.borrow();
        let total =
            losses.iter().map(|(_, rounding)| *rounding).fold(Rounding::default(), Rounding::plus);
        let shares =
            losses.iter().map(|(name, rounding)| ((*name).clone(), rounding.error_share()));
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
        })
    }
}
