//! Loads an adapter, strictly: every tensor must land, and every place must get its tensor.

use std::path::Path;

use super::{Fingerprint, Stored};
use crate::error::Result;
use crate::lora::{self, Plan};
use crate::nn::{ModuleTree, weights_by_index};
use crate::quant;

/// Puts an adapter from a folder or [the hub](super::fetch) on the model, ready to use or to train
/// further, and returns its plan. The model takes on the adapter's vocabulary and labels;
/// [`tokenizer`](super::tokenizer) gives the tokenizer to go with it. Load the model with
/// [`Info::load_options`](super::Info::load_options) to have it quantized as it was in training.
///
/// # Errors
///
/// Tensors that are missing, left over or of another shape are listed together, and an option of
/// PEFT's that changes the maths and that this crate lacks is named. If the adapter is known to be
/// trained on other weights or on a config with other maths, or began as LoftQ for another
/// quantization, the error is [`OtherBase`](crate::ErrorKind::OtherBase). The model is then unchanged.
pub fn load(model: &mut impl ModuleTree, id_or_folder: impl AsRef<Path>) -> Result<Plan> {
    load_checked(model, id_or_folder.as_ref(), true)
}

/// Like [`load`], but also on other weights or another config than in training, such as a
/// model's instruction-tuned version.
pub fn load_on_other_base(
    model: &mut impl ModuleTree,
    id_or_folder: impl AsRef<Path>,
) -> Result<Plan> {
    load_checked(model, id_or_folder.as_ref(), false)
}

fn load_checked(model: &mut impl ModuleTree, id_or_folder: &Path, same_base: bool) -> Result<Plan> {
    let base = model.info().checkpoint;
    let stored =
        Stored::open(id_or_folder)?.for_base(base.as_ref())?.without_towers(base.as_ref())?;
    let fitted = stored.fit(lora::bare(model)?)?;
    if same_base {
        stored.check_base(base.as_ref(), || Fingerprint::of(model).map(Some))?;
        stored.check_quantization(&quant::of_base(model)?)?;
    }
    let weights = weights_by_index(model)?;
    let (plan, starts) = stored.read(fitted, &|index| weights[&index].base.on_host())?;
    lora::attach(model, &plan, starts)?;
    lora::current(model)
}
