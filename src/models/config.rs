//! Settings that the architectures' configs spell alike.

use super::LoadOptions;
use crate::checkpoint::label_name;
use crate::data::Labels;
use crate::error::Result;
use crate::json::Json;
use crate::kernels::activation::Function;

/// A size, which must be positive, and small enough that products of two cannot overflow.
pub(super) fn size(config: &Json, key: &str, default: usize) -> Result<usize> {
    match config.get_or(key, default)? {
        size @ 1..=0x0fff_ffff => Ok(size),
        size => Err(config.error(format!("`{key}` cannot be {size}"))),
    }
}

/// A number that must be above zero.
pub(super) fn positive(config: &Json, key: &str, default: Option<f64>) -> Result<f64> {
    let value =
        default.map_or_else(|| config.require(key), |default| config.get_or(key, default))?;
    if value > 0.0 {
        Ok(value)
    } else {
        Err(config.error(format!("`{key}` must be positive, not {value}")))
    }
}

/// One of the model's own dropout probabilities, unless the options replace them.
pub(super) fn dropout(
    config: &Json,
    key: &str,
    default: f64,
    options: &LoadOptions,
) -> Result<f64> {
    match options.dropout.map_or_else(|| config.get_or(key, default), Ok)? {
        probability @ 0.0..1.0 => Ok(probability),
        other => Err(config.error(format!("`{key}` must be at least 0 and below 1, not {other}"))),
    }
}

pub(super) fn activation(config: &Json, key: &str, default: &str) -> Result<Function> {
    match config.get_or(key, default.to_owned())?.as_str() {
        "gelu" | "gelu_python" => Ok(Function::Gelu),
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Function::GeluTanh),
        "relu" => Ok(Function::Relu),
        "silu" | "swish" => Ok(Function::Silu),
        "tanh" => Ok(Function::Tanh),
        other => Err(config.error(format!(
            "`{key}` is `{other}`; the supported ones are gelu, gelu_new, relu, silu and tanh"
        ))),
    }
}

/// Refuses options that would change the computation and that we lack.
pub(super) fn refuse(config: &Json, keys: &[&str]) -> Result<()> {
    match keys.iter().find(|key| config.is_set(key)) {
        Some(key) => {
            Err(config.error(format!("`{key}` is set, and candle-tune does not support it")))
        }
        None => Ok(()),
    }
}

/// The names of `count` labels.
pub(super) fn labels(config: &Json, count: usize) -> Result<Labels> {
    let Some(names) = config.object("id2label")? else { return Labels::new(0..count) };
    let name = |index: usize| Ok(label_name(index, &names.require(&index.to_string())?));
    Labels::new((0..count).map(name).collect::<Result<Vec<_>>>()?)
        .map_err(|fault| names.error(fault.to_string()))
}
