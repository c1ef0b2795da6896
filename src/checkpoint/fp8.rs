//! Weights that are stored in FP8, with a scale for the whole matrix, for each row or for each block.
//! They are widened to `bf16` as they are read, as transformers does on hardware without FP8.

use std::collections::BTreeMap;

use half::bf16;
use safetensors::Dtype;

use super::TensorFile;
use super::bitsandbytes::CONFIG_KEY;
use crate::engine::kernels::{Values, parallel};
use crate::error::Result;
use crate::json::Json;

/// Each tensor's file, and its name there.
pub(super) type Places = BTreeMap<String, (usize, String)>;

/// Whatever its name says, a weight is its code times its scale.
const SCALES: [&str; 2] = ["weight_scale_inv", "weight_scale"];
/// These round a layer's input, which is not done here.
const INPUT_SCALES: [&str; 3] = ["activation_scale", "input_scale", "input_scale_ub"];

pub(super) fn is_declared(config: &Json) -> bool {
    let Some(settings) = config.fields.get(CONFIG_KEY) else { return false };
    match settings["quant_method"].as_str() {
        Some("fp8" | "fbgemm_fp8") => true,
        // Transforms and sparse layouts would change what the tensors mean.
        Some("compressed-tensors") => {
            let is_plain = |key: &str| settings[key].as_object().is_none_or(|it| it.is_empty());
            settings["format"] == "float-quantized"
                && is_plain("transform_config")
                && is_plain("sparsity_config")
        }
        _ => false,
    }
}

pub(super) fn block(config: &Json) -> Result<Option<[usize; 2]>> {
    let Some(settings) = config.object(CONFIG_KEY)?.filter(|_| is_declared(config)) else {
        return Ok(None);
    };
    let groups = settings.object("config_groups")?;
    let first = groups
        .and_then(|all| all.fields.values().next()?["weights"].get("block_structure").cloned());
    let block =
        settings.get("weight_block_size")?.or(first.and_then(|it| serde_json::from_value(it).ok()));
    Ok(block.filter(|block: &[usize; 2]| !block.contains(&0)))
}

/// Takes the scales out of `names`, and returns them by the names of their weights.
pub(super) fn take_scales(names: &mut Places, files: &[TensorFile]) -> Result<Places> {
    let mut scales = Places::new();
    let coded = names
        .iter()
        .filter(|(_, (file, stored))| files[*file].dtype(stored) == Some(Dtype::F8_E4M3));
    for (name, (file, stored)) in
        Vec::from_iter(coded.map(|(name, place)| (name.clone(), place.clone())))
    {
        let Some(path) = name.strip_suffix("weight") else { continue };
        let found = SCALES.iter().find_map(|end| names.remove(&format!("{path}{end}")));
        let found = found
            .ok_or_else(|| files[file].fault(&stored, "is in FP8, but its scale is missing"))?;
        INPUT_SCALES.iter().for_each(|end| _ = names.remove(&format!("{path}{end}")));
        scales.insert(name, found);
    }
    Ok(scales)
}

/// E4M3 has no infinity, and one code of each sign for NaN.
fn value(code: u8) -> f32 {
    let (exponent, fraction) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
    let size = match exponent {
        _ if code & 127 == 127 => f32::NAN,
        0 => fraction / 64.0,
        _ => (1.0 + fraction) * 2_f32.powi(exponent - 7),
    };
    if code < 128 { size } else { -size }
}

pub(super) fn decode(
    (file, name): (&TensorFile, &str),
    (scale_file, scale_name): (&TensorFile, &str),
    block: Option<[usize; 2]>,
) -> Result<Values> {
    let &[rows @ (1..), cols @ (1..)] = file.shape(name).unwrap_or_default() else {
        return Err(file.fault(name, "is in FP8, but is no matrix"));
    };
    let (scales, grid) =
        (scale_file.read(scale_name)?.to_f32(), scale_file.shape(scale_name).unwrap_or_default());
    let fits =
        |[height, width]: &[usize; 2]| grid == [rows.div_ceil(*height), cols.div_ceil(*width)];
    let [height, width] = match (block.filter(fits), grid) {
        (Some(block), _) => block,
        (None, [] | [1] | [1, 1]) => [rows, cols],
        (None, [len] | [len, 1]) if *len == rows => [1, cols],
        _ => {
            let what = format!(
                "has shape {grid:?}, which fits neither the rows nor the blocks of its weight"
            );
            return Err(scale_file.fault(scale_name, &what));
        }
    };
    let (codes, table) =
        (file.read_bytes::<u8>(name)?, std::array::from_fn::<_, 256, _>(|code| value(code as u8)));
    let mut values = vec![bf16::ZERO; codes.len()];
    parallel::for_each(
        values.chunks_mut(cols).zip(codes.chunks(cols)).enumerate(),
        |(row, (values, codes))| {
            let scales = &scales[row / height * cols.div_ceil(width)..];
            for ((values, codes), scale) in
                values.chunks_mut(width).zip(codes.chunks(width)).zip(scales)
            {
                for (value, &code) in values.iter_mut().zip(codes) {
                    *value = bf16::from_f32(table[usize::from(code)] * scale);
                }
            }
        },
    );
    Some(Values::Bf16(values))
        .filter(Values::is_finite)
        .ok_or_else(|| file.fault(name, "holds NaN or infinity"))
}
