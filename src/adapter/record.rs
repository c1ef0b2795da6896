//! What an adapter's files record beyond PEFT's config: how the base was quantized.
//!
//! It is JSON under one key of the weights' metadata. PEFT warns of unknown keys in its config,
//! and ignores them here.

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::checkpoint::TensorFile;
use crate::error::{ErrorKind, Result};
use crate::json::Json;
use crate::kernels::quantized::Format;
use crate::nn::ModuleTree;
use crate::quant::{self, QuantConfig, Quantization};

const KEY: &str = "candle_tune";
const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Quantized {
    method: String,
    block_size: usize,
    double_quant: bool,
    skip: Vec<String>,
    include: Vec<String>,
}

/// The metadata entry, if there is anything to record.
pub(super) fn write(model: &impl ModuleTree) -> Result<Option<(&'static str, String)>> {
    let configs = quant::describe(&quant::matrices(model, |weight| &weight.base)?);
    let stored = |QuantConfig { format, skip, include }| {
        let Format { method, block, double } = format;
        Quantized {
            method: method.to_string(),
            block_size: block,
            double_quant: double,
            skip,
            include,
        }
    };
    let quantization: Vec<_> = configs.into_iter().map(stored).collect();
    let record = json!({ "version": VERSION, "quantization": quantization });
    Ok((!quantization.is_empty()).then(|| (KEY, record.to_string())))
}

/// One config per method that the base used.
pub(super) fn read(file: &TensorFile) -> Result<Vec<QuantConfig>> {
    let Some(text) = file.metadata(KEY) else { return Ok(Vec::new()) };
    let place = format!("{}, in `{KEY}`", file.path().display());
    let record = Json::parse(text.as_bytes(), place, ErrorKind::Adapter)?;
    let version: u64 = record.require("version")?;
    if version > VERSION {
        return Err(record.error(format!(
            "version {version} needs a newer candle-tune; this one reads {VERSION}"
        )));
    }
    let config = |Quantized { method, block_size: block, double_quant, skip, include }| {
        let known = Quantization::ALL.into_iter().find(|known| known.to_string() == method);
        let method = known.filter(|_| Format::allows_block(block)).ok_or_else(|| {
            record.error(format!("there is no quantization `{method}` in blocks of {block}"))
        })?;
        Ok(QuantConfig { format: Format { method, block, double: double_quant }, skip, include })
    };
    record.list("quantization")?.into_iter().map(config).collect()
}
