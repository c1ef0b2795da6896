//! Writes a whole model in the layout of transformers.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::{CausalLm, generation_file, record_format, template_files};
use crate::arch::{self, Architecture, HEAD};
use crate::checkpoint::{Contents, Entry, Listed, Tokenizer, Weights, bitsandbytes, precision_of};
use crate::engine::kernels::{Matrix, Precision, Storage, Values};
use crate::error::{Result, ensure};
use crate::nn::{Adapter, Kind, Part, Pass, Weight, for_each_part, for_each_weight};
use crate::ops::Operand;
use crate::quant::{self, TiedMatrix};

impl CausalLm {
    /// Writes the model into a new or empty folder that [`Checkpoint`](crate::Checkpoint) and
    /// transformers open, with its tokenizer. With a merged adapter it is in `f32`, which loses
    /// none of that, and has the adapter's prompt format. Quantized layers are stored as
    /// bitsandbytes stores them; but a merge that was not quantized again is saved dense throughout,
    /// so that it needs no bitsandbytes. For just an adapter, see [`adapter::save`](crate::adapter::save).
    ///
    /// # Errors
    ///
    /// An adapter must be merged or switched off, since it would be lost. Embeddings and experts
    /// must be dense, since transformers has no quantized ones. The checkpoint must not be a classifier's.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        ensure!(
            self.checkpoint.has_classifier() != Some(true),
            Config,
            "the checkpoint is a classifier's, and a language model would be saved without its head; use `Merged::save`"
        );
        let (mut merged_dense, mut vocabulary) = (false, None);
        for_each_weight(self, |path, weight| {
            vocabulary =
                weight.active().map(|adapter| adapter.vocabulary.clone()).or(vocabulary.take());
            merged_dense |= weight.is_merged() && weight.matrix().format().is_none();
            ensure!(
                !weight.adapter.as_ref().is_some_and(Adapter::is_live),
                Config,
                "a saved model would lack the adapter on `{path}`; merge it or switch it off first, or save only the adapter"
            );
            Ok(())
        })?;
        let mut matrices = quant::matrices(self, Weight::matrix)?;
        for TiedMatrix { matrix, .. } in &mut matrices {
            *matrix = matrix.on_host()?;
            if merged_dense && matrix.format().is_some() {
                let values = Values::F32(matrix.to_f32());
                *matrix = Arc::new(Matrix::new(values, matrix.rows(), matrix.cols()));
            }
        }
        let mut vectors = Vec::new();
        for_each_part(self, |path, name, part| {
            if let Part::Vector(vector) = part {
                vectors.push((format!("{path}.{name}"), vector.resolve(&Pass::eval()).to_vec1()?));
            }
            Ok(())
        })?;

        let precision = common_precision(&matrices, &vectors);
        let mut entries = Vec::new();
        let (experts, others): (Vec<_>, Vec<_>) =
            matrices.iter().partition(|it| it.kind.is_experts());
        for shared in others {
            entries.extend(matrix_entries(shared, precision)?);
        }
        self.add_experts(&experts, precision, &mut entries)?;
        entries.extend(vectors.into_iter().map(|(name, values)| {
            Entry::owned(name, &[values.len()], Values::rounded(&values, precision))
        }));
        let towers = self.copy_the_rest(precision, &mut entries)?;
        let tokenizer = vocabulary.as_ref().and_then(|vocabulary| vocabulary.tokenizer.as_ref());
        let (mut config, mut texts) = (self.config_for(&matrices, towers, precision)?, Vec::new());
        if let Some(format) = vocabulary.as_ref().map(|own| own.prompt_format.as_ref()) {
            record_format(&mut config, format);
            texts = template_files(format);
            if format.is_some() || tokenizer.is_some() {
                let own = tokenizer.map(|files| (folder.as_ref(), files.clone()));
                let tokenizer = Tokenizer::load(&self.checkpoint, own)?;
                texts.extend(generation_file(&self.checkpoint, format, &tokenizer)?);
            }
        }
        let quantized = matrices.iter().filter(|shared| shared.matrix.format().is_some());
        let origin =
            |shared: &TiedMatrix| Some((shared.paths[0].clone(), shared.matrix.checksum()?));
        let contents = Contents {
            origins: quantized.filter_map(origin).collect(),
            config,
            tensors: entries,
            shard_bytes: usize::MAX,
            tokenizer: tokenizer.cloned(),
            texts,
            modules: None,
        };
        self.checkpoint.save_as(folder.as_ref(), contents).map(drop)
    }

    /// Adds them in the form that the checkpoint has.
    fn add_experts<'a>(
        &self,
        all: &[&'a TiedMatrix],
        precision: Precision,
        entries: &mut Vec<Entry<'a>>,
    ) -> Result<()> {
        if all.is_empty() {
            return Ok(());
        }
        let weights = Weights::open(&self.checkpoint, &format!("{}.", self.body.0))?;
        for TiedMatrix { matrix, paths, kind, .. } in all {
            let (path, count, cols) = (&paths[0], kind.count(), matrix.cols());
            ensure!(
                matrix.format().is_none(),
                Config,
                "`{path}` holds quantized experts, which transformers could not load; quantize the model whenever you load it, or skip `experts`"
            );
            let rows = matrix.rows() / count;
            for piece in weights.stack_shaped(path, [count, rows, cols])?.pieces(path) {
                let values =
                    move |at| Ok(Operand::Frozen(matrix.clone()).rows(at * rows..(at + 1) * rows));
                let (name, shape) = (piece.name.clone(), piece.shape.clone());
                entries.push(Entry::later(name, &shape, precision, move || {
                    piece.fill(precision, values)
                }));
            }
        }
        Ok(())
    }

    /// Adds the checkpoint's tensors that the model has no layers for. Returns the towers among
    /// them, which are dense.
    fn copy_the_rest(
        &self,
        precision: Precision,
        entries: &mut Vec<Entry<'_>>,
    ) -> Result<BTreeSet<String>> {
        let (config, mut towers) = (self.checkpoint.config(), BTreeSet::new());
        let model = Architecture::to_run(config, Some(0.0))?;
        if !model.has_more_than_layers() {
            return Ok(towers);
        }
        let mut weights = Weights::open(&self.checkpoint, "")?;
        for Listed { name, shape, dtype } in weights.list()? {
            let (whole, mut weights) =
                (arch::in_whole_model(config, &name).into_owned(), weights.clone());
            if !model.has_no_layer_for(&whole) {
                continue;
            } else if !whole.starts_with(&model.names.path(model.names.blocks)) {
                let parts = if whole.starts_with("model.") { 2 } else { 1 };
                towers.insert(Vec::from_iter(whole.split('.').take(parts)).join("."));
            }
            entries.push(
                match dtype.map(|dtype| (dtype, precision_of(dtype).filter(|_| !shape.is_empty())))
                {
                    Some((dtype, None)) => {
                        Entry::new(name.clone(), dtype, &shape, weights.bytes(&name)?)
                    }
                    Some((_, Some(own))) => {
                        // Rounding it would change the model.
                        let precision = if own == precision { own } else { Precision::F32 };
                        Entry::later(name.clone(), &shape.clone(), precision, move || {
                            Ok(weights.take(&name, &shape)?.to(precision))
                        })
                    }
                    None => Entry::later(name.clone(), &shape.clone(), precision, move || {
                        let matrix = weights.matrix(
                            name.trim_end_matches(".weight"),
                            [shape[0], shape[1]],
                            false,
                        )?;
                        Ok(Values::rounded(&matrix.to_f32(), precision))
                    }),
                },
            );
        }
        Ok(towers)
    }

    /// The checkpoint's config, where it is still true of these matrices.
    fn config_for(
        &self,
        matrices: &[TiedMatrix],
        towers: BTreeSet<String>,
        precision: Precision,
    ) -> Result<Map<String, Value>> {
        let mut config = self.checkpoint.dense_config(precision)?;
        let head = self.lm_head.weight.matrix();
        let tied = Arc::ptr_eq(self.body.embeddings.tokens.weight.matrix(), head);
        arch::set_tied(&mut config, tied);
        arch::set_vocab_size(&mut config, self.vocab_size());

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
            dense.extend(towers);
            dense.extend(head.format().is_none().then(|| HEAD.into()));
            config.insert(
                bitsandbytes::CONFIG_KEY.into(),
                bitsandbytes::config(quantization.format, &dense),
            );
        }
        Ok(config)
    }
}

/// The one type of all dense tensors: that of the matrices if it holds everything exactly, and
/// otherwise `f32`. transformers does not convert the weights of a quantized checkpoint, and fails
/// on a mixture.
fn common_precision(matrices: &[TiedMatrix], vectors: &[(String, Vec<f32>)]) -> Precision {
    let dense = matrices.iter().filter(|shared| shared.matrix.format().is_none());
    let mut precisions = dense.map(|shared| shared.matrix.precision());
    let first = precisions.next().unwrap_or(Precision::F32);
    let exact = |(_, values): &(_, Vec<f32>)| Values::rounded(values, first).to_f32() == *values;
    if precisions.all(|other| other == first) && vectors.iter().all(exact) {
        first
    } else {
        Precision::F32
    }
}

fn matrix_entries(shared: &TiedMatrix, precision: Precision) -> Result<Vec<Entry<'_>>> {
    let TiedMatrix { matrix, paths, kind, .. } = shared;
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
            let values = Values::rounded(&values.to_f32(), precision).transposed(cols);
            vec![Entry::owned(name, &[cols, rows], values)]
        }
        Storage::Dense(values) if values.precision() != precision => {
            vec![Entry::owned(name, &[rows, cols], Values::F32(values.to_f32()))]
        }
        Storage::Dense(values) => vec![Entry::values(name, &[rows, cols], values)],
    })
}
