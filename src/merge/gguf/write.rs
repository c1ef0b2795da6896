//! Puts a GGUF model together: settings, tokenizer, chat template and tensors.

use std::path::Path;

use candle_core::quantized::GgmlDType;
use candle_core::quantized::gguf_file::Value;

use super::encode::{Loss, encode};
use super::prompting::Prompting;
use super::{GgufReport, GgufType, modelfile};
use crate::arch::{self, GgufModel, GgufWeight};
use crate::checkpoint::{GgufTensor, check_gguf_place, write_gguf};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::json::Json;
use crate::merge::Merged;
use crate::nn::Kind;

/// The key by which our files are known.
const WRITER: &str = "candle_tune.version";

/// Fails as [`Merged::save_gguf`] would if `file` may not be replaced. It changes nothing, so ask
/// it before a long download.
pub fn check_gguf_file(file: impl AsRef<Path>) -> Result<()> {
    let what = "GGUF model from an earlier export";
    check_gguf_place(file.as_ref(), what, |content| content.metadata.contains_key(WRITER))
}

impl Merged {
    /// Writes weights, tokenizer and chat template as one GGUF file, and Ollama's `Modelfile` beside
    /// it. One tensor is in memory at a time.
    ///
    /// # Errors
    ///
    /// A config or a tokenizer that llama.cpp would read as another is refused with the cause, and
    /// so is a classifier. A file is replaced only if this function wrote it.
    pub fn save_gguf(&self, file: impl AsRef<Path>, file_type: GgufType) -> Result<GgufReport> {
        self.save_gguf_with(file.as_ref(), file_type, |_, _| {})
    }

    /// `progress` is told how many tensors of how many are written.
    pub(crate) fn save_gguf_with(
        &self,
        file: &Path,
        file_type: GgufType,
        progress: impl Fn(usize, usize),
    ) -> Result<GgufReport> {
        check_gguf_file(file)?;
        let place = |path: &Path| path.canonicalize().ok();
        ensure!(
            !file.exists() || place(file) != place(self.checkpoint.name().as_ref()),
            Config,
            "{} is the base model, so it is not replaced; name another file",
            file.display()
        );
        let inventory = &self.tensors.inventory;
        ensure!(
            inventory.task.is_none() && !inventory.is_headless,
            Adapter,
            "{} is not for a language model, so it cannot be exported; `merge` takes it",
            self.stored
        );
        let place = format!("the config of {}", self.checkpoint.name());
        let config =
            Json::parse(&serde_json::to_vec(&self.config).expect("JSON"), place, ErrorKind::Model)?;
        let model = GgufModel::of(&config)?;
        let sources = self.slots(&model, &config)?;
        let Prompting { mut metadata, frame, stop, mut warnings } = Prompting::of(self, &model)?;
        warnings.extend(model.warning.clone());
        let general = [
            ("general.architecture", Value::String(model.architecture.into())),
            ("general.type", Value::String("model".into())),
            ("general.file_type", Value::U32(file_type.number())),
            ("general.quantization_version", Value::U32(2)),
            (WRITER, Value::String(env!("CARGO_PKG_VERSION").into())),
        ];
        let general = general.into_iter().map(|(key, value)| (key.into(), value));
        metadata.splice(..0, general.chain(model.settings.iter().cloned()));

        let heads: &[_] = match sources.len() == model.weights.len() {
            true => &["output"],
            false => &["token_embd", "per_layer_token_embd"],
        };
        let (mut tensors, mut fallbacks) = (Vec::new(), 0);
        for (weight, _) in &sources {
            let [wanted, dtype] = file_type.of(weight, &model, heads.contains(&weight.layer));
            fallbacks += usize::from(dtype != wanted);
            tensors.push(GgufTensor { name: weight.name(), shape: weight.shape.clone(), dtype });
        }
        tensors.extend(model.rope_factors.iter().map(|(name, factors)| GgufTensor {
            name: format!("{name}.weight"),
            shape: vec![factors.len()],
            dtype: GgmlDType::F32,
        }));
        let mut losses = Vec::new();
        let bytes = write_gguf(file, &metadata, &tensors, |at| {
            progress(at, tensors.len());
            let Some(&(weight, index)) = sources.get(at) else {
                return Ok(bytemuck::cast_slice(&model.rope_factors[at - sources.len()].1).into());
            };
            let (bytes, loss) = encode(&self.tensors, (weight, index), tensors[at].dtype)?;
            losses.push((&inventory.slots[index].name, loss));
            Ok(bytes)
        })?;

        let total = losses.iter().map(|(_, loss)| *loss).fold(Loss::default(), Loss::plus);
        if total.error_share() > 1.0 || total.kept_share() < 0.9 {
            warnings.push(format!(
                "the adapter's changes are small for {file_type}, so try this model on held-out rows, or take a finer type"
            ));
        }
        let modelfile = modelfile::write(file, frame.as_ref(), &stop)?;
        if modelfile.is_none() {
            warnings
                .push("the Modelfile beside it is yours, so it stays, and none is written".into());
        }
        let shares = losses.iter().map(|(name, loss)| ((*name).clone(), loss.error_share()));
        Ok(GgufReport {
            architecture: model.architecture.into(),
            file_type,
            bytes,
            tensors: tensors.len(),
            fallbacks,
            rounding_error: total.error_share(),
            worst: shares.filter(|(_, share)| *share > 0.0).max_by(|a, b| a.1.total_cmp(&b.1)),
            kept: total.kept_share(),
            modelfile,
            stop,
            warnings,
        })
    }

    /// Each weight that the file needs, with the index of its slot.
    fn slots<'a>(
        &self,
        model: &'a GgufModel,
        config: &Json,
    ) -> Result<Vec<(&'a GgufWeight, usize)>> {
        let (tensors, base) = (&*self.tensors, self.checkpoint.name());
        let (slots, mut found) = (&tensors.inventory.slots, Vec::new());
        let is_tied = tensors.tied_head().is_some()
            || (tensors.inventory.head.is_none() && model.spec.is_tied());
        let whole = Vec::from_iter(slots.iter().map(|it| arch::in_whole_model(config, &it.name)));
        let count = model.weights.len() - usize::from(is_tied && !model.needs_head);
        for weight in &model.weights[..count] {
            let is_twin = is_tied && weight.layer == "output";
            let name = if is_twin { &model.weights[0].source } else { &weight.source };
            let names = [name, name.strip_prefix(model.prefix).unwrap_or(name)];
            let index = whole.iter().position(|own| names.contains(&&**own));
            let index = index.ok_or_else(|| error!(Model, "{base} has no tensor `{name}`"))?;
            let mut shape = tensors.shapes[index].clone();
            if slots[index].kind == Some(Kind::Conv1D) {
                shape.reverse();
            }
            let wanted = weight.source_shape();
            ensure!(
                shape == wanted,
                Model,
                "`{name}` is {shape:?}, but the config of {base} says {wanted:?}"
            );
            found.push((weight, index));
        }
        for (index, slot) in slots.iter().enumerate() {
            let is_written =
                tensors.tied_head() == Some(index) || found.iter().any(|one| one.1 == index);
            ensure!(
                is_written || !self.changes(index)?,
                Adapter,
                "{} changes `{}`, which llama.cpp's `{}` does not have",
                self.stored,
                slot.name,
                model.architecture
            );
        }
        Ok(found)
    }

    /// PEFT also puts factors on a model's towers, and training on text leaves those without effect.
    fn changes(&self, index: usize) -> Result<bool> {
        let Some(adapter) = &self.tensors.adapters[index] else { return Ok(false) };
        let mut differs = adapter.lora.is_none();
        if !differs {
            self.tensors.merged_rows(index, |before, exact| {
                differs |= before != exact;
                Ok(())
            })?;
        }
        Ok(differs)
    }
}
