//! Refuses a base model that is not the one from training.

use std::path::Path;

use super::{Fingerprint, Stored};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, ensure};
use crate::models::Maths;
use crate::nn::Origin;
use crate::quant::QuantConfig;
use crate::wording::some_of;

impl Stored {
    /// `base` is unknown for a model of the user's own. `fingerprint` gives that of its weights if
    /// there are any, and is called only if the adapter has one.
    pub fn check_base(
        &self,
        base: Option<&Checkpoint>,
        fingerprint: impl FnOnce() -> Result<Option<Fingerprint>>,
    ) -> Result<()> {
        if let Some((recorded, base)) = self.record.maths.as_ref().zip(base) {
            self.check_maths(&recorded.differences(&Maths::of(base)?))?;
        }
        if let Some(recorded) = &self.record.fingerprint {
            self.check_weights(fingerprint()?.is_none_or(|found| recorded.agrees_with(&found)))?;
        }
        match base.filter(|_| self.record.maths.is_none()) {
            Some(base) => self.compare_with_named(base),
            None => Ok(()),
        }
    }

    /// LoftQ's factors belong to the quantization that they began on.
    pub fn check_quantization(&self, quantization: &[QuantConfig]) -> Result<()> {
        ensure!(
            self.record.origin != Origin::Quantization || self.record.quantization == quantization,
            OtherBase,
            "{self} began by making up for the errors of {} (LoftQ), which this model does not have",
            some_of(&self.record.quantization, " and ")
        );
        Ok(())
    }

    /// Whether [`whole_fingerprint`](Self::whole_fingerprint) covers the same tensors as the
    /// recorded one. Only the built-in models name their task.
    pub fn is_from_built_in(&self) -> bool {
        self.json.is_set("task_type")
    }

    /// That of all of `base` that the adapter's model uses, if its architecture is built in.
    pub fn whole_fingerprint(&self, base: &Checkpoint) -> Result<Option<Fingerprint>> {
        Fingerprint::of_checkpoint(base, self.record.is_classifier(&self.json)?)
    }

    /// What the record lacks can be learned from the base model that the adapter names, if that is
    /// a folder here.
    fn compare_with_named(&self, base: &Checkpoint) -> Result<()> {
        let place = |name: &str| Path::new(name).canonicalize().ok().filter(|path| path.is_dir());
        let named = self.base_model.as_deref().and_then(place);
        let named = named.filter(|named| Some(named) != place(base.name()).as_ref());
        let Some(named) = named.and_then(|named| Checkpoint::open(named).ok()) else {
            return Ok(());
        };
        let Ok(maths) = Maths::of(&named) else { return Ok(()) };
        let differences = maths.differences(&Maths::of(base)?);
        let of_named = || self.whole_fingerprint(&named).ok().flatten();
        if let Some(recorded) = &self.record.fingerprint {
            // The folder may hold another model by now.
            let is_sure = !differences.is_empty()
                && of_named().is_some_and(|found| recorded.agrees_with(&found));
            return if is_sure { self.check_maths(&differences) } else { Ok(()) };
        }
        self.check_maths(&differences)?;
        let Some(then) = of_named() else { return Ok(()) };
        let now = base.has_weights()?.then(|| self.whole_fingerprint(base)).transpose()?.flatten();
        self.check_weights(now.is_none_or(|now| then.agrees_with(&now)))
    }

    fn check_maths(&self, differences: &[String]) -> Result<()> {
        ensure!(
            differences.is_empty(),
            OtherBase,
            "{self} was trained on a model whose config computes something else: {}",
            some_of(differences, "; ")
        );
        Ok(())
    }

    fn check_weights(&self, agree: bool) -> Result<()> {
        ensure!(
            agree,
            OtherBase,
            "{self} was trained on other weights than this model's, so its results would differ"
        );
        Ok(())
    }
}
