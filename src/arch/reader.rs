//! Reads a config's settings, and records those that change the model's outputs.

use super::maths::Maths;
use crate::engine::kernels::activation::Function;
use crate::error::{Error, Result};
use crate::json::Json;

const MAX_BLOCKS: usize = 1 << 12;

pub(super) struct Reader<'a> {
    pub json: &'a Json,
    pub maths: Maths,
    /// Whether the model is to be computed. Merging and exporting need only its names and shapes,
    /// so they accept settings that we cannot compute.
    pub will_run: bool,
    /// The probability that replaces all of the config's.
    pub dropout: Option<f64>,
}

impl Reader<'_> {
    /// A size, which must be positive, and small enough that products of two cannot overflow. It
    /// is not recorded, since the weights' shapes tell it.
    pub fn size(&self, key: &str, default: usize) -> Result<usize> {
        match self.json.get_or(key, default)? {
            size @ 1..=0x0fff_ffff => Ok(size),
            size => Err(self.json.error(format!("`{key}` cannot be {size}"))),
        }
    }

    /// A size that is recorded.
    pub fn count(&mut self, key: &str, default: usize) -> Result<usize> {
        self.size(key, default).inspect(|count| self.maths.set(key, count))
    }

    /// The number of blocks.
    pub fn blocks(&mut self, key: &str, default: usize) -> Result<usize> {
        match self.count(key, default)? {
            count @ ..=MAX_BLOCKS => Ok(count),
            count => Err(self.json.error(format!("`{key}` cannot be {count}"))),
        }
    }

    pub fn flag(&mut self, key: &str, default: bool) -> Result<bool> {
        self.json.get_or(key, default).inspect(|flag| self.maths.set(key, flag))
    }

    /// A positive number. It is recorded in `f32`, which models compute in, because converters
    /// leave numbers such as 9.999999974752427e-07.
    pub fn number(&mut self, key: &str, default: f64) -> Result<f64> {
        positive(self.json, key, Some(default)).inspect(|&value| self.maths.set(key, value as f32))
    }

    pub fn dropout(&self, key: &str, default: f64) -> Result<f64> {
        let probability = self.dropout.map_or_else(|| self.json.get_or(key, default), Ok)?;
        if !(0.0..1.0).contains(&probability) {
            let what = format!("`{key}` must be at least 0 and below 1, not {probability}");
            self.refuse(self.json.error(what))?;
        }
        Ok(probability)
    }

    pub fn activation(&mut self, key: &str, default: &str) -> Result<Function> {
        let given = self.json.get_or(key, default.to_owned())?;
        let (name, function) = match given.as_str() {
            "gelu" | "gelu_python" => ("gelu", Function::Gelu),
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => ("gelu_new", Function::GeluTanh),
            "relu" => ("relu", Function::Relu),
            "silu" | "swish" => ("silu", Function::Silu),
            "tanh" => ("tanh", Function::Tanh),
            other => {
                self.refuse(self.json.error(format!(
                    "`{key}` is `{other}`; the supported ones are gelu, gelu_new, relu, silu and tanh"
                )))?;
                (other, Function::Relu)
            }
        };
        self.maths.set(key, name);
        Ok(function)
    }

    /// The quotient of two sizes, each with its key, which must be whole.
    pub fn divide(&self, (key, size): (&str, usize), (by_key, by): (&str, usize)) -> Result<usize> {
        if size.is_multiple_of(by) {
            return Ok(size / by);
        }
        Err(self.json.error(format!("`{key}` ({size}) is no multiple of `{by_key}` ({by})")))
    }

    /// For a setting that we cannot compute. If the model will not run, reading goes on, and any
    /// value may stand in for the setting.
    pub fn refuse(&self, fault: Error) -> Result<()> {
        if self.will_run { Err(fault) } else { Ok(()) }
    }

    /// The result of reading a setting that only running needs.
    pub fn needed_to_run<T>(&self, read: Result<T>) -> Result<Option<T>> {
        read.map(Some).or_else(|fault| self.refuse(fault).map(|()| None))
    }

    /// A positive number, or `null`.
    pub fn optional(&mut self, key: &str) -> Result<Option<f32>> {
        let value = self.json.is_set(key).then(|| positive(self.json, key, None)).transpose()?;
        self.maths.set_all(key, value.map(|value| value as f32));
        Ok(value.map(|value| value as f32))
    }

    pub fn refuse_keys(&self, keys: &[&str]) -> Result<()> {
        let Some(key) = keys.iter().find(|key| self.json.is_set(key)) else { return Ok(()) };
        self.refuse(self.json.error(format!("`{key}` is set, and candle-tune does not support it")))
    }
}

/// A number that must be above zero.
pub(crate) fn positive(json: &Json, key: &str, default: Option<f64>) -> Result<f64> {
    match default.map_or_else(|| json.require(key), |default| json.get_or(key, default))? {
        value if value > 0.0 => Ok(value),
        value => Err(json.error(format!("`{key}` must be positive, not {value}"))),
    }
}

/// The ids under a key such as `eos_token_id`. Some configs write -1 for "none".
pub(crate) fn token_ids(json: &Json, key: &str) -> Result<Vec<u32>> {
    Ok(json.list::<i64>(key)?.into_iter().filter_map(|id| id.try_into().ok()).collect())
}
