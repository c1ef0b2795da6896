//! Writes a whole model in the layout of transformers.

use std::path::Path;
use std::sync::Arc;

use candle_core::Tensor;

use super::CausalLm;
use super::decoder::HEAD;
use crate::checkpoint::{Entry, bitsandbytes};
use crate::error::{Result, ensure};
use crate::kernels::{Storage, Values};
use crate::nn::{Adapter, Kind, Layer, ModuleTree, Weight, for_each_weight};
use crate::ops::Floats;
use crate::quant::{self, Shared};

impl CausalLm {
    /// Writes the model into a new or empty folder that [`Checkpoint`](crate::Checkpoint) and
    /// transformers open, with the tokenizer of its checkpoint. Quantized layers are stored as
    /// bitsandbytes stores them. For just an adapter, see [`adapter::save`](crate::adapter::save).
    ///
    /// # Errors
    ///
    /// An adapter must be merged or switched off, since it would be lost. Embeddings must be dense,
    /// since transformers has no quantized ones.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        for_each_weight(self, |path, weight| {
            ensure!(
                !weight.adapter.as_ref().is_some_and(Adapter::is_live),
                Config,
                "a saved model would lack the adapter on `{path}`; merge it or switch it off first, or save only the adapter"
            );
            Ok(())
        })?;
        let matrices = quant::matrices(self, Weight::matrix)?;
        let mut entries = Vec::new();
        for shared in &matrices {
            entries.extend(matrix_entries(shared)?);
        }
        self.visit("", &mut |path, layer| {
            let vectors = match layer {
                Layer::Linear(linear) => [None, linear.bias.as_ref()],
                Layer::Norm(norm) => norm.vectors(),
                Layer::Embedding(_) => [None; 2],
            };
            for (name, vector) in ["weight", "bias"].into_iter().zip(vectors) {
                entries.extend(vector.map(|vector| vector_entry(format!("{path}.{name}"), vector)));
            }
            Ok(())
        })?;
        self.checkpoint.save_as(folder.as_ref(), self.config_for(&matrices)?, entries)
    }

    /// The checkpoint's config, where it is still true of these matrices.
    fn config_for(
        &self,
        matrices: &[Shared],
    ) -> Result<serde_json::Map<String, serde_json::Value>> {
        let mut config = self.checkpoint.config().fields.clone();
        let outline = self.decoder.outline();
        let head = outline.head.weight.matrix();
        let tied = Arc::ptr_eq(outline.embedding.weight.matrix(), head);
        config.insert("tie_word_embeddings".into(), tied.into());
        // Or transformers would round merged weights to the base's 16 bits as it loads them.
        let is_f32 =
            |shared: &Shared| matches!(shared.matrix.storage(), Storage::Dense(Values::F32(_)));
        if matrices.iter().any(is_f32) {
            config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), "float32".into())));
        }

        config.shift_remove(bitsandbytes::CONFIG_KEY);
        let methods = quant::describe(matrices);
        ensure!(
            methods.len() <= 1,
            Config,
            "a checkpoint cannot hold both {} and {}",
            methods[0].method(),
            methods[1].method()
        );
        if let Some(quantization) = methods.into_iter().next() {
            let mut dense = quantization.skip;
            dense.extend(head.format().is_none().then(|| HEAD.into()));
            config.insert(
                bitsandbytes::CONFIG_KEY.into(),
                bitsandbytes::config(quantization.format, &dense),
            );
        }
        Ok(config)
    }
}

fn matrix_entries(Shared { matrix, paths, kind, .. }: &Shared) -> Result<Vec<Entry<'_>>> {
    let (path, rows, cols) = (&paths[0], matrix.rows(), matrix.cols());
    let name = format!("{path}.weight");
    Ok(match matrix.storage() {
        Storage::Quantized(codes) => {
            ensure!(
                *kind != Kind::Embedding,
                Config,
                "`{path}` is a quantized embedding, which transformers could not load; save the model with it dense, and include it when loading"
            );
            bitsandbytes::entries(path, codes, [rows, cols])
        }
        Storage::Dense(values) if *kind == Kind::Conv1D => {
            vec![Entry::values(name, &[cols, rows], &values.transposed(cols)).into_owned()]
        }
        Storage::Dense(values) => vec![Entry::values(name, &[rows, cols], values)],
    })
}

fn vector_entry(name: String, vector: &Tensor) -> Entry<'static> {
    Entry::floats(name, vector.dims(), &Floats::of(vector)).into_owned()
}
