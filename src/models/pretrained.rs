//! The tensors that a built-in model takes from its checkpoint, read without loading the model.

use super::{FAMILIES, HEAD};
use crate::checkpoint::{Checkpoint, Listed, Weights};
use crate::error::Result;
use crate::kernels::{Checksum, Matrix, Values};
use crate::nn::matching::root;

/// One of them, laid out as the model holds it.
pub(crate) enum Pretrained {
    Vector(Values),
    Matrix(Values),
    /// With the checksum of the dense matrix that it came from, if the files tell.
    Quantized(Box<Matrix>, Option<Checksum>),
}

/// Hands `take` one tensor at a time, but none of a classifier's head. Returns `false` at once if
/// the architecture is not built in.
pub(crate) fn for_each_pretrained(
    checkpoint: &Checkpoint,
    is_classifier: bool,
    mut take: impl FnMut(Pretrained),
) -> Result<bool> {
    let (json, model_type) = (checkpoint.config(), checkpoint.model_type());
    let (prefix, modules): (_, &[_]) = match model_type {
        "gpt2" => ("transformer.", &["wte", "wpe", "h", "ln_f", HEAD]),
        name if FAMILIES.contains(&name) => ("model.", &["embed_tokens", "layers", "norm", HEAD]),
        "bert" => ("bert.", &["embeddings", "encoder", "pooler"]),
        "roberta" | "xlm-roberta" => ("roberta.", &["embeddings", "encoder"]),
        "deberta-v2" => ("deberta.", &["embeddings", "encoder", "pooler"]),
        _ => return Ok(false),
    };
    // Files also hold buffers, and tables that the config switches off.
    let mut unused = vec![".inv_freq", ".attn.bias", ".attn.masked_bias", "_ids"];
    if model_type == "deberta-v2" {
        if !json.get_or("position_biased_input", true)? {
            unused.push(".position_embeddings.weight");
        }
        if json.get_or("type_vocab_size", 0)? == 0 {
            unused.push(".token_type_embeddings.weight");
        }
    }
    let is_used = |Listed { name, .. }: &Listed| match root(name) {
        HEAD => modules.contains(&HEAD) && !is_classifier && name.ends_with(".weight"),
        module => modules.contains(&module) && !unused.iter().any(|end| name.ends_with(end)),
    };

    let mut weights = Weights::open(checkpoint, prefix)?;
    let origins = weights.origins()?;
    for Listed { name, shape, dtype } in weights.list()?.into_iter().filter(is_used) {
        let is_conv1d = model_type == "gpt2" && root(&name) == "h";
        take(match shape[..] {
            [rows, cols] if dtype.is_none() => {
                let path = name.trim_end_matches(".weight");
                let origin = origins.get(path).or(origins.get(&format!("{prefix}{path}")));
                let matrix = weights.matrix(path, [rows, cols], false)?;
                Pretrained::Quantized(matrix.into(), origin.copied())
            }
            [] | [_] => Pretrained::Vector(weights.take(&name, &shape)?),
            [_, outputs] if is_conv1d && outputs > 0 => {
                Pretrained::Matrix(weights.take(&name, &shape)?.transposed(outputs))
            }
            _ => Pretrained::Matrix(weights.take(&name, &shape)?),
        });
    }
    Ok(true)
}
