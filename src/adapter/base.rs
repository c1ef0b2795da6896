//! Refuses a base model that is not the one from training.

use std::path::Path;

use super::{Fingerprint, Stored};
use crate::checkpoint::{Checkpoint, is_hub_id};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::nn::Origin;
use crate::quant::QuantConfig;
use crate::wording::some_of;

/// `fault`, which keeps a run from going on, with the way back to the commit that it began on.
/// `saved` is its adapter.
pub(crate) fn with_way_back(fault: Error, saved: &Path, base: Option<&Checkpoint>) -> Error {
    let stored = Stored::open(saved).ok().filter(|stored| stored.record.commit.is_some());
    match stored.zip(base).and_then(|(stored, base)| stored.way_back(base)) {
        Some(advice) => Error::new(fault.kind(), format!("{fault}. {advice}")),
        None => fault,
    }
}

impl Stored {
    /// `base` is unknown for a model of the user's own. `fingerprint` gives that of its weights if
    /// there are any, and is called only if the adapter has one.
    pub fn check_base(
        &self,
        base: Option<&Checkpoint>,
        fingerprint: impl FnOnce() -> Result<Option<Fingerprint>>,
    ) -> Result<()> {
        let compare = || {
            if let Some((recorded, base)) = self.record.maths.as_ref().zip(base) {
                self.check_maths(&recorded.differences(&base.maths()?))?;
            }
            if let Some(recorded) = &self.record.fingerprint {
                self.check_weights(
                    fingerprint()?.is_none_or(|found| recorded.agrees_with(&found)),
                )?;
            }
            let is_whole = self.record.maths.is_some()
                && self.record.fingerprint.as_ref().is_some_and(Fingerprint::knows_matrices);
            match base.filter(|_| !is_whole) {
                Some(base) => self.compare_with_named(base),
                None => Ok(()),
            }
        };
        compare().map_err(|fault| match base.and_then(|base| self.way_back(base)) {
            Some(advice) if fault.kind() == ErrorKind::OtherBase => {
                error!(OtherBase, "{fault}. {advice}")
            }
            _ => fault,
        })
    }

    /// What to do if `base` is the repository from training, but may be at another commit.
    fn way_back(&self, base: &Checkpoint) -> Option<String> {
        let (name, now) = (base.name(), base.commit().filter(|_| self.names(base))?);
        match self.record.commit.as_deref() {
            Some(then) if then == now => None,
            Some(then) => Some(format!(
                "{name} was at another commit then, which you get with `.revision(\"{}\")`",
                then.escape_debug()
            )),
            None => Some(format!(
                "If {name} has changed on the hub, give the commit from training as `.revision(..)`"
            )),
        }
    }

    fn names(&self, base: &Checkpoint) -> bool {
        self.base_model.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(base.name()))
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
        Fingerprint::of_checkpoint(base, self.purpose)
    }

    /// What the record lacks can be learned from the base model that the adapter names, if that is
    /// a folder here or in the hub's cache.
    fn compare_with_named(&self, base: &Checkpoint) -> Result<()> {
        let Some(name) = self.base_model.as_deref() else { return Ok(()) };
        let revision = self.json.get::<String>("revision")?.filter(|text| !text.is_empty());
        let place = |name: &str| Path::new(name).canonicalize().ok();
        let named = match place(name) {
            Some(folder) if Some(&folder) == place(base.name()).as_ref() => return Ok(()),
            Some(folder) => Checkpoint::open(folder).ok(),
            None if self.names(base) && revision.is_none() => return Ok(()),
            None => Checkpoint::cached(name, revision),
        };
        let is_settled = match named {
            Some(named) if named.commit().is_some() && named.commit() == base.commit() => true,
            Some(named) => self.compare_with(&named, base)?,
            None => false,
        };
        // A folder may be a copy of anything, but two ids on the hub are two models.
        let is_another_id = base.commit().is_some()
            && place(name).is_none()
            && is_hub_id(name)
            && !self.names(base);
        ensure!(
            is_settled || !is_another_id || self.record.fingerprint.is_some(),
            OtherBase,
            "{self} names another model than {}, and has no record to show that their weights are the same",
            base.name()
        );
        Ok(())
    }

    /// Returns whether the weights could be compared.
    fn compare_with(&self, named: &Checkpoint, base: &Checkpoint) -> Result<bool> {
        let Ok(maths) = named.maths() else { return Ok(false) };
        let differences = maths.differences(&base.maths()?);
        let recorded = self.record.fingerprint.as_ref();
        match recorded {
            None => self.check_maths(&differences)?,
            Some(recorded) if recorded.knows_matrices() && differences.is_empty() => {
                return Ok(true);
            }
            Some(_) => {}
        }
        // The name may stand for another model by now.
        let then = self.whole_fingerprint(named).ok().flatten();
        let Some(then) = then.filter(|then| recorded.is_none_or(|own| own.agrees_with(then)))
        else {
            return Ok(false);
        };
        self.check_maths(&differences)?;
        let now = base.has_weights()?.then(|| self.whole_fingerprint(base)).transpose()?.flatten();
        let Some(now) = now else { return Ok(false) };
        self.check_weights(then.agrees_with(&now)).map(|()| true)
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
