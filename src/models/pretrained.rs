//! The tensors that a built-in model takes from its checkpoint, read without loading the model.

use crate::arch::{Architecture, HEAD, Purpose};
use crate::checkpoint::{Checkpoint, Listed, Weights};
use crate::engine::kernels::{Checksum, Matrix, Values};
use crate::error::Result;
use crate::nn::matching::root;

/// One of them, laid out as the model holds it.
pub(crate) enum Pretrained {
    Vector(Values),
    /// A dense one's.
    Matrix(Checksum),
    /// With the checksum of the dense matrix that it came from, if the files tell.
    Quantized(Box<Matrix>, Option<Checksum>),
}

/// Hands `take` one tensor at a time, but none of a classifier's head. Returns `false` at once if
/// the architecture is not built in.
pub(crate) fn for_each_pretrained(
    checkpoint: &Checkpoint,
    purpose: Purpose,
    mut take: impl FnMut(Pretrained),
) -> Result<bool> {
    let Some(model) = Architecture::describe(checkpoint.config())? else { return Ok(false) };
    let (Architecture { family, names, spec, .. }, prefix) = (&model, model.names.prefix);
    let pooler = names.pooler.strip_prefix(prefix).unwrap_or(names.pooler);
    let pooler = if purpose == Purpose::Classifier || purpose == Purpose::LanguageModel {
        pooler
    } else {
        ""
    };
    let modules = [names.tokens, names.positions, names.blocks, names.final_norm, pooler].map(root);
    let is_gemma4s = |module: &str| spec.gemma4.is_some() && module.contains("per_layer");
    // Files also hold buffers, and tables that the config switches off.
    let tables = [
        (names.positions, spec.embeddings.positions.is_some()),
        (names.token_types, spec.embeddings.token_types > 0),
    ];
    let is_used = |Listed { name, .. }: &Listed| match root(name) {
        HEAD => {
            !family.is_encoder && purpose == Purpose::LanguageModel && name.ends_with(".weight")
        }
        module => {
            (modules.contains(&module) || is_gemma4s(module))
                && !model.has_no_layer_for(&names.path(name))
                && !names.head_modules().contains(&module)
                && !names.buffers.iter().any(|end| name.ends_with(end))
                && !tables.contains(&(name.trim_end_matches(".weight"), false))
        }
    };

    let mut weights = Weights::open(checkpoint, prefix)?;
    let origins = weights.origins()?;
    for Listed { name, shape, dtype } in weights.list()?.into_iter().filter(is_used) {
        let is_conv1d = names.is_conv1d && root(&name) == names.blocks;
        let path = name.trim_end_matches(".weight");
        take(match shape[..] {
            [rows, cols] if dtype.is_none() => {
                let origin = origins.get(path).or(origins.get(&format!("{prefix}{path}")));
                let matrix = weights.matrix(path, [rows, cols], false)?;
                Pretrained::Quantized(matrix.into(), origin.copied())
            }
            [count, rows, cols] if weights.stack(path).is_some() => {
                let stack = weights.matrix(path, [count * rows, cols], false)?;
                Pretrained::Matrix(stack.checksum().expect("it is dense or packed"))
            }
            [] | [_] => Pretrained::Vector(weights.take(&name, &shape)?),
            [_, outputs] if is_conv1d && outputs > 0 => {
                Pretrained::Matrix(weights.take(&name, &shape)?.transposed(outputs).checksum())
            }
            _ => Pretrained::Matrix(weights.take(&name, &shape)?.checksum()),
        });
    }
    Ok(true)
}
