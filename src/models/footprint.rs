//! What a model's weights will take in memory, from the headers of its files.

use super::LoadOptions;
use crate::arch::{Architecture, EXPERTS, HEAD, in_whole_model};
use crate::checkpoint::{Checkpoint, Weights};
use crate::engine::Backend;
use crate::error::Result;
use crate::nn::matching::{block_index, ends_in};
use crate::quant::Quantization;

impl LoadOptions {
    /// About the bytes that the checkpoint's weights take once they are loaded with these options.
    /// They are downloaded if need be, but not read.
    pub fn weight_bytes(&self, checkpoint: &Checkpoint) -> Result<usize> {
        self.weight_bytes_on(checkpoint, &Backend::cpu())
    }

    /// The same on a `backend`, which may hold dense weights in another type than their file.
    pub fn weight_bytes_on(&self, checkpoint: &Checkpoint, backend: &Backend) -> Result<usize> {
        let weights = Weights::open(checkpoint, "")?;
        let config = self.quantize.as_ref().filter(|_| !weights.is_quantized());
        let decoder =
            Architecture::describe(checkpoint.config())?.filter(|it| !it.family.is_encoder);
        let mut bytes = 0;
        // GPT-2's masks, which are not loaded, have four dimensions.
        for (name, shape, bits) in weights.sizes().filter(|(_, shape, _)| shape.len() < 4) {
            let name = in_whole_model(checkpoint.config(), name);
            if decoder.as_ref().is_some_and(|model| model.has_no_layer_for(&name)) {
                continue;
            }
            let path = name.trim_end_matches(".weight");
            let mut paths = vec![path.to_owned()];
            if decoder.as_ref().is_some_and(|model| ends_in(path, model.names.tokens))
                && !weights.has_matrix(HEAD)
            {
                paths.push(HEAD.into());
            }
            let is_end = block_index(path, &[])?.is_none()
                || decoder.as_ref().is_some_and(|model| model.is_router(path));
            let is_matrix = shape.len() == 2 || EXPERTS.iter().any(|end| ends_in(path, end));
            let config = config.filter(|config| is_matrix && config.selects_layers(&paths, is_end));
            let bits_in_64 = match config.map(|config| config.method()) {
                // MXFP4 has a byte for every 32 values.
                _ if bits == 4 => 64 * 4 + 16,
                Some(Quantization::Int8) => 64 * 8,
                Some(_) => 64 * 4 + 8,
                None if bits >= 16 && shape.len() > 1 && !backend.is_fused() => {
                    64 * 8 * backend.dtype().size_in_bytes()
                }
                None => 64 * bits,
            };
            bytes += shape.iter().product::<usize>() * bits_in_64 / 512;
        }
        Ok(bytes)
    }
}
