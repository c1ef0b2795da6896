//! Quantized layers as bitsandbytes and transformers store them.
//!
//! The tensors that are present decide how a layer is read, because the config's skip list and
//! defaults have changed between versions.

use safetensors::Dtype;
use serde_json::{Value, json};

use super::{Entry, Weights};
use crate::error::{ErrorKind, Result, ensure};
use crate::json::Json;
use crate::kernels::quantized::{Format, FourBit, Int8, Nested, Quantization, Quantized, Scales};

/// The key in `config.json`.
pub(crate) const CONFIG_KEY: &str = "quantization_config";

/// That of the quantized checkpoints that this crate writes. Those from transformers have none.
pub(super) const VERSION: u64 = 1;

/// The tensor that only a layer of this method has, after the layer's path.
fn mark(method: Quantization) -> &'static str {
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

/// How the layer at `path` is stored quantized, if it is.
fn method(weights: &Weights, path: &str) -> Result<Option<Quantization>> {
    let marked = |&method: &Quantization| weights.contains(&format!("{path}{}", mark(method)));
    let (method, name) = (Quantization::ALL.into_iter().find(marked), format!("{path}.weight"));
    let lacking = match weights.dtype(&name) {
        _ if method.is_some() => return Ok(method),
        Some(Dtype::I8) => "SCB",
        _ if weights.contains(&format!("{name}.absmax")) => "quant_state",
        _ => return Ok(None),
    };
    let (file, name) = weights.find(&name)?;
    Err(file.fault(&name, &format!("is quantized, but its `{lacking}` is missing")))
}

/// `[out, in]` of the layer at `path`, if it is stored quantized.
pub(super) fn shape(weights: &mut Weights, path: &str) -> Result<Option<[usize; 2]>> {
    let (file, name) = weights.find(&format!("{path}.weight"))?;
    let fault = file.fault(&name, "is quantized, but is no matrix");
    let shape = match method(weights, path)? {
        None => return Ok(None),
        Some(Quantization::Int8) => file.shape(&name).and_then(|shape| shape.try_into().ok()),
        Some(method) => Some(
            state(weights, path, method)?.require::<[u32; 2]>("shape")?.map(|size| size as usize),
        ),
    };
    shape.filter(|shape| !shape.contains(&0)).ok_or(fault).map(Some)
}

fn state(weights: &mut Weights, path: &str, method: Quantization) -> Result<Json> {
    let (file, name) = weights.claim(&format!("{path}{}", mark(method)))?;
    let place = format!("{}: tensor `{name}`", file.path().display());
    Json::parse(&file.read_bytes(&name)?, place, ErrorKind::Model)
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
            "the method `{}` is not supported; bitsandbytes is, and so is quantizing the original model here",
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

/// The weight of the layer at `path`, if it is stored quantized.
pub(super) fn read(
    weights: &mut Weights,
    path: &str,
    shape: [usize; 2],
) -> Result<Option<Quantized>> {
    Ok(match method(weights, path)? {
        Some(Quantization::Int8) => Some(Quantized::Int8(read_int8(weights, path, shape)?)),
        Some(method) => Some(Quantized::FourBit(read_four_bit(weights, path, shape, method)?)),
        None => None,
    })
}

fn read_int8(weights: &mut Weights, path: &str, shape: [usize; 2]) -> Result<Int8> {
    let layout = format!("{path}.weight_format");
    if weights.contains(&layout) {
        let (file, name) = weights.claim(&layout)?;
        if file.read_bytes::<u8>(&name)?.iter().any(|&byte| byte != 0) {
            return Err(
                file.fault(&name, "names a layout for GPUs; only row-major (0) is supported")
            );
        }
    }
    let (file, name) = weights.claim_shaped(&format!("{path}.weight"), &shape)?;
    if file.dtype(&name) != Some(Dtype::I8) {
        return Err(file.fault(&name, "has int8 scales (`SCB`) beside it, but is not I8"));
    }
    let codes = file.read_bytes(&name)?;
    Ok(Int8 { codes, absmax: weights.take(&format!("{path}.SCB"), &shape[..1])?.to_f32() })
}

fn read_four_bit(
    weights: &mut Weights,
    path: &str,
    shape: [usize; 2],
    method: Quantization,
) -> Result<FourBit> {
    let state = state(weights, path, method)?;
    let (found, block): (Vec<usize>, usize) =
        (state.require("shape")?, state.require("blocksize")?);
    if found != shape {
        return Err(
            state.error(format!("`shape` is {found:?}, but config.json calls for {shape:?}"))
        );
    } else if state.require::<String>("quant_type")? != method.to_string() {
        return Err(state.error("`quant_type` contradicts the tensor's name"));
    } else if !Format::allows_block(block) {
        return Err(
            state.error(format!("`blocksize` is {block}, not a power of two from 32 to 4096"))
        );
    }

    let len = shape[0] * shape[1];
    let blocks = len.div_ceil(block);
    let key = |part: &str| format!("{path}.weight.{part}");
    // The codes may be stored under any type, which only reinterprets their bytes.
    let codes = bytes(weights, &format!("{path}.weight"), len.div_ceil(2))?;
    let scales = if let Some(group) = state.get::<usize>("nested_blocksize")? {
        if group != Nested::GROUP {
            return Err(
                state.error(format!("`nested_blocksize` is {group}, not {}", Nested::GROUP))
            );
        }
        Scales::Nested(Nested {
            codes: bytes(weights, &key("absmax"), blocks)?,
            table: Box::new(table(weights, &key("nested_quant_map"))?),
            absmax: weights.take(&key("nested_absmax"), &[blocks.div_ceil(group)])?.to_f32(),
            offset: state.require("nested_offset")?,
        })
    } else {
        Scales::Plain(weights.take(&key("absmax"), &[blocks])?.to_f32())
    };
    ensure!(
        (0..blocks).all(|block| scales.get(block).is_finite()),
        Model,
        "the scales of tensor `{path}.weight` hold NaN or infinity"
    );
    Ok(FourBit { method, codes, table: table(weights, &key("quant_map"))?, block, scales })
}

fn bytes(weights: &mut Weights, name: &str, len: usize) -> Result<Vec<u8>> {
    let (file, name) = weights.claim(name)?;
    match file.read_bytes(&name)? {
        bytes if bytes.len() == len => Ok(bytes),
        bytes => {
            Err(file.fault(&name, &format!("has {} bytes, but its layer needs {len}", bytes.len())))
        }
    }
}

fn table<const LEN: usize>(weights: &mut Weights, name: &str) -> Result<[f32; LEN]> {
    let values = weights.take(name, &[LEN])?.to_f32();
    Ok(std::array::from_fn(|i| values[i]))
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
