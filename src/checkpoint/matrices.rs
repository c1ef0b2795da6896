//! Reads a layer's weight, which is one dense tensor or several in the format of bitsandbytes.

use std::sync::Arc;

use safetensors::Dtype;

use super::Weights;
use super::bitsandbytes::{is_state, mark};
use crate::engine::kernels::Matrix;
use crate::engine::kernels::quantized::{
    Format, FourBit, Int8, Nested, Quantization, Quantized, Scales,
};
use crate::error::{ErrorKind, Result, ensure};
use crate::json::Json;

/// A tensor as a model knows it. A quantized one is made of several in the files, and so may be
/// the weight of a [stack](super::Stack).
pub(crate) struct Listed {
    pub name: String,
    /// `[out, in]` if it is quantized.
    pub shape: Vec<usize>,
    /// A quantized one has none.
    pub dtype: Option<Dtype>,
}

impl Weights {
    /// All tensors, by their names without the prefix.
    pub fn list(&mut self) -> Result<Vec<Listed>> {
        let names = self.single_keys().filter(|name| !is_state(name));
        let mut all = Vec::new();
        for name in Vec::from_iter(names.cloned()) {
            let quantized = name.strip_suffix(".weight").map(|path| shape(self, path));
            let quantized = quantized.transpose()?.flatten();
            let dtype = self.dtype(&name).filter(|_| quantized.is_none());
            let (file, stored) = self.claim(&name)?;
            let shape =
                quantized.map_or_else(|| file.shape(&stored).unwrap_or_default().into(), Vec::from);
            all.push(Listed { name, shape, dtype });
        }
        all.extend(self.stacks.iter().map(|(path, stack)| Listed {
            name: format!("{path}.weight"),
            shape: stack.shape.into(),
            dtype: Some(stack.dtype),
        }));
        Ok(all)
    }

    /// The weight of the layer at `path`, quantized or not. If `transposed`, a dense one is stored
    /// as `[cols, rows]`; a quantized one never is. The matrices of experts lie one below another.
    pub fn matrix(
        &mut self,
        path: &str,
        [rows, cols]: [usize; 2],
        transposed: bool,
    ) -> Result<Matrix> {
        if let Some(count) = self.stack(path).map(|stack| stack.shape[0]) {
            let stack = self.stack_shaped(path, [count, rows / count, cols])?;
            let parts = (0..count).map(|expert| stack.read(self, path, expert).map(Arc::new));
            return parts.collect::<Result<_>>().map(Matrix::stack);
        } else if let Some(method) = method(self, path)? {
            let codes = match method {
                Quantization::Int8 => Quantized::Int8(read_int8(self, path, [rows, cols])?),
                _ => Quantized::FourBit(read_four_bit(self, path, [rows, cols], method)?),
            };
            return Ok(Matrix::from_codes(codes, rows, cols));
        }
        let name = format!("{path}.weight");
        let values = if transposed {
            self.take(&name, &[cols, rows])?.transposed(rows)
        } else {
            self.take(&name, &[rows, cols])?
        };
        Ok(Matrix::new(values, rows, cols))
    }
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
fn shape(weights: &mut Weights, path: &str) -> Result<Option<[usize; 2]>> {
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
