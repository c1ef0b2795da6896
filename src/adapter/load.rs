//! Loads an adapter, strictly: every tensor must land, and every target must get its tensors.

use std::collections::BTreeSet;
use std::path::Path;

use candle_core::{Device, Tensor};

use super::folder::{PICKLED_WEIGHTS, WEIGHTS};
use super::{PREFIX, read_config, record};
use crate::checkpoint::TensorFile;
use crate::error::{ErrorKind, Result, ensure, error, some_of};
use crate::kernels::Matrix;
use crate::lora::{self, Plan, Unmatched};
use crate::nn::{Kind, ModuleTree, for_each_weight};

/// Puts the adapter in `folder` on the model, ready to use or to train further, and returns the
/// layers that it covers.
///
/// # Errors
///
/// Tensors that are missing, left over or of another shape are listed together, and an option of
/// PEFT's that changes the maths and that this crate lacks is named. The model is then unchanged.
pub fn load(model: &mut impl ModuleTree, folder: impl AsRef<Path>) -> Result<Plan> {
    let folder = folder.as_ref();
    let json = read_config::open(folder)?;
    let config = read_config::lora_config(&json)?;
    let plan = lora::resolve(model, &config, Unmatched::Ignore)
        .map_err(|fault| json.error(fault.to_string()))?;

    if json.is_set("ensure_weight_tying")
        && plan.layers().iter().any(|layer| layer.kind == Kind::Embedding)
    {
        return Err(json
            .error("candle-tune does not support `ensure_weight_tying` on an adapted embedding"));
    }

    let path = [WEIGHTS, PICKLED_WEIGHTS]
        .map(|name| folder.join(name))
        .into_iter()
        .find(|path| path.exists());
    let path = path.ok_or_else(|| {
        error!(Adapter, "{} has no {WEIGHTS} or {PICKLED_WEIGHTS}", folder.display())
    })?;
    let file = TensorFile::open(&path, ErrorKind::Adapter)?;
    record::read(&file)?; // refuses the files of a later version
    let keys: Vec<_> = plan
        .layers()
        .iter()
        .map(|layer| {
            lora::factor_names(&layer.path, layer.kind).map(|name| format!("{PREFIX}{name}"))
        })
        .collect();

    let mut surplus = BTreeSet::from_iter(file.names());
    let (mut missing, mut misshapen) = (Vec::new(), Vec::new());
    for (key, shape) in
        keys.iter().flatten().zip(plan.layers().iter().flat_map(|layer| layer.shapes()))
    {
        surplus.remove(key);
        match file.shape(key) {
            None => missing.push(key.clone()),
            Some(found) if found != shape => {
                misshapen.push(format!("{key} is {found:?}, but the model needs {shape:?}"))
            }
            Some(_) => {}
        }
    }
    ignore_copies_of_the_base(model, &file, &mut surplus)?;
    let faults = [
        ("of another shape", misshapen),
        ("missing from the file", missing),
        ("with no place in the model", Vec::from_iter(surplus)),
    ];
    let faults: String = faults
        .iter()
        .filter(|(_, keys)| !keys.is_empty())
        .map(|(what, keys)| format!("\ntensors {what}:\n  {}", some_of(keys, "\n  ")))
        .collect();
    let trained_on = json
        .get::<String>("base_model_name_or_path")?
        .map_or(String::new(), |name| format!(", made for {name},"));
    ensure!(
        faults.is_empty(),
        Adapter,
        "the adapter in {}{trained_on} does not fit this model{faults}",
        folder.display()
    );
    ensure!(
        !keys.is_empty(),
        Adapter,
        "the adapter in {} has no tensors, and its targets match no layer",
        folder.display()
    );

    let read = |key: &str, shape: [usize; 2]| {
        Ok::<_, crate::Error>(Tensor::from_vec(file.read(key)?.to_f32(), &shape, &Device::Cpu)?)
    };
    let factors = plan
        .layers()
        .iter()
        .zip(&keys)
        .map(|(layer, [a, b])| Ok([read(a, layer.shapes()[0])?, read(b, layer.shapes()[1])?]));
    lora::attach(model, &plan, factors.collect::<Result<_>>()?)?;
    Ok(plan)
}

/// PEFT stores the base matrix beside an adapted embedding or head. A copy that equals the
/// model's own, once quantized like it, adds nothing; one that differs is refused.
fn ignore_copies_of_the_base(
    model: &impl ModuleTree,
    file: &TensorFile,
    surplus: &mut BTreeSet<String>,
) -> Result<()> {
    for_each_weight(model, |path, weight| {
        for key in ["base_layer.weight", "weight"].map(|name| format!("{PREFIX}{path}.{name}")) {
            if weight.kind != Kind::Conv1D
                && file.shape(&key) == Some(&[weight.base.rows(), weight.base.cols()])
            {
                let copy = Matrix::new(file.read(&key)?, weight.base.rows(), weight.base.cols());
                let rounded = weight.base.format().and_then(|format| copy.quantized(format));
                let same = rounded.unwrap_or(copy).to_f32() == weight.base.to_f32();
                ensure!(
                    same,
                    Adapter,
                    "the adapter's tensor {key} differs from the model's own weights; replacing base weights is not supported"
                );
                surplus.remove(&key);
            }
        }
        Ok(())
    })
}
