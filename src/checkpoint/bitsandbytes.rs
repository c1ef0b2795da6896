//! Quantized layers as bitsandbytes and transformers store them.
//!
//! The tensors that are present decide how a layer is read, because the config's skip list and
//! defaults have changed between versions.

use safetensors::Dtype;
use serde_json::{Value, json};

use super::Entry;
use crate::engine::kernels::quantized::{
    Format, FourBit, Int8, Nested, Quantization, Quantized, Scales,
};
use crate::error::Result;
use crate::json::Json;

/// The key in `config.json`.
pub(crate) const CONFIG_KEY: &str = "quantization_config";

/// That of the quantized checkpoints that this crate writes. Those from transformers have none.
pub(super) const VERSION: u64 = 1;

/// The tensor that only a layer of this method has, after the layer's path.
pub(super) fn mark(method: Quantization) -> &'static str {
    match method {
        Quantization::Int8 => ".SCB",
        Quantization::Nf4 => ".weight.quant_state.bitsandbytes__nf4",
        Quantization::Fp4 => ".weight.quant_state.bitsandbytes__fp4",
    }
}

pub(super) fn is_mark(tensor: &str) -> bool {
    Quantization::ALL.into_iter().any(|method| tensor.ends_with(mark(method)))
}

/// Whether the tensor only helps to decode a weight.
pub(super) fn is_state(tensor: &str) -> bool {
    let parts = ["absmax", "quant_map", "nested_absmax", "nested_quant_map"];
    is_mark(tensor)
        || tensor.ends_with(".weight_format")
        || tensor.rsplit_once(".weight.").is_some_and(|(_, part)| parts.contains(&part))
}

/// Refuses the checkpoints of other quantizers.
pub(super) fn check_config(config: &Json) -> Result<()> {
    let Some(settings) = config.object(CONFIG_KEY)? else { return Ok(()) };
    // Early files name no method.
    let early = settings.is_set("load_in_4bit") || settings.is_set("load_in_8bit");
    match settings.get::<String>("quant_method")?.as_deref() {
        Some("bitsandbytes") => Ok(()),
        None if early => Ok(()),
        other => Err(settings.error(format!(
            "the method `{}` is not supported; bitsandbytes, FP8 and gpt-oss's MXFP4 are, and so is quantizing the original model here",
            other.unwrap_or("unnamed")
        ))),
    }
}

/// The value of [`CONFIG_KEY`] for a model whose linear layers are in `format`, all but `dense`.
pub(crate) fn config(format: Format, dense: &[String]) -> Value {
    let four_bit = format.method != Quantization::Int8;
    let mut config = json!({
        "quant_method": "bitsandbytes",
        "load_in_4bit": four_bit,
        "load_in_8bit": !four_bit,
        "llm_int8_skip_modules": dense,
    });
    if four_bit {
        config["bnb_4bit_quant_type"] = format.method.to_string().into();
        config["bnb_4bit_use_double_quant"] = format.double.into();
        config["bnb_4bit_compute_dtype"] = "float32".into();
        config["bnb_4bit_quant_storage"] = "uint8".into();
    }
    config
}

/// The tensors that store the weight of the layer at `path`.
pub(crate) fn entries<'a>(path: &str, codes: &'a Quantized, shape: [usize; 2]) -> Vec<Entry<'a>> {
    let key = |part: &str| format!("{path}{part}");
    let floats = |part, values: &'a [f32]| Entry::floats(key(part), &[values.len()], values);
    match codes {
        Quantized::Int8(Int8 { codes, absmax }) => vec![
            Entry::new(key(".weight"), Dtype::I8, &shape, bytemuck::cast_slice(codes)),
            floats(mark(Quantization::Int8), absmax),
            Entry::new(key(".weight_format"), Dtype::U8, &[], vec![0]),
        ],
        Quantized::FourBit(FourBit { method, codes, table, block, scales }) => {
            let mut state = json!({
                "quant_type": method.to_string(), "blocksize": block, "dtype": "float32", "shape": shape,
            });
            let mut entries = vec![
                Entry::new(key(".weight"), Dtype::U8, &[codes.len(), 1], codes),
                floats(".weight.quant_map", table),
            ];
            match scales {
                Scales::Plain(scales) => entries.push(floats(".weight.absmax", scales)),
                Scales::Nested(Nested { codes, table, absmax, offset }) => {
                    state["nested_blocksize"] = Nested::GROUP.into();
                    state["nested_dtype"] = "float32".into();
                    state["nested_offset"] = f64::from(*offset).into();
                    entries.extend([
                        Entry::new(key(".weight.absmax"), Dtype::U8, &[codes.len()], codes),
                        floats(".weight.nested_quant_map", &**table),
                        floats(".weight.nested_absmax", absmax),
                    ]);
                }
            }
            let state = state.to_string().into_bytes();
            entries.push(Entry::new(key(mark(*method)), Dtype::U8, &[state.len()], state));
            entries
        }
    }
}
