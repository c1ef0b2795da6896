//! Writes an adapter.

use std::collections::HashMap;
use std::path::Path;

use candle_core::Tensor;

use super::fingerprint::Fingerprint;
use super::layout::{self, EmbeddingPolicy, Item, Source};
use super::record::Record;
use super::{PREFIX, Report, StoredTensor, folder, write_config};
use crate::checkpoint::{
    Dense, Entry, Modules, TEMPLATE, TOKENIZER_FILES, cross_encoder_files, dtype_of, write_tensors,
};
use crate::data::{Columns, ProblemType};
use crate::engine::Floats;
use crate::engine::kernels::activation::Function;
use crate::engine::kernels::{Matrix, Values};
use crate::error::{Result, ensure};
use crate::lora::{self, Plan};
use crate::models::POOLED_HEAD;
use crate::nn::{
    BIAS, Kind, Lora, MAGNITUDE, ModuleTree, Origin, Settings, WEIGHT, Weight, for_each_weight,
};
use crate::prompt::PromptFormat;
use crate::quant;

/// How [`save`] writes an adapter.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct SaveOptions {
    base_model: Option<String>,
    embeddings: EmbeddingPolicy,
    prompt_format: Option<PromptFormat>,
    tokenizer: bool,
    columns: Option<Columns>,
}

impl SaveOptions {
    /// Stores only what the base model cannot give back, and records that model under the name
    /// that it was opened with.
    pub fn new() -> Self {
        Self::default()
    }

    /// Records another name for the base model, such as the hub id of a local copy.
    pub fn base_model(self, name: impl Into<String>) -> Self {
        Self { base_model: Some(name.into()), ..self }
    }

    /// Records this format in place of the one that the adapter was
    /// [trained on](crate::data::Examples::prompt_format) or loaded with. A chat template is also
    /// written as `chat_template.jinja`.
    pub fn prompt_format(self, format: PromptFormat) -> Self {
        Self { prompt_format: Some(format), ..self }
    }

    /// Also writes the base's tokenizer, so that transformers' `AutoTokenizer` opens the folder. One
    /// with new tokens is written in any case.
    pub fn with_tokenizer(self, on: bool) -> Self {
        Self { tokenizer: on, ..self }
    }

    /// Records the columns that were named for the training data.
    pub(crate) fn columns(self, columns: Columns) -> Self {
        Self { columns: Some(columns), ..self }
    }

    /// When to store the token embedding and the head.
    pub fn embeddings(self, policy: EmbeddingPolicy) -> Self {
        Self { embeddings: policy, ..self }
    }
}

/// What [`save`] would store for a model with this plan. It fails as saving would if the options
/// lose trained values, so ask it before training.
pub fn forecast(plan: &Plan, options: &SaveOptions) -> Result<Report> {
    Ok(report(&layout::items(&plan.stored(), options.embeddings)?, None, plan.settings.origin))
}

/// Writes the model's adapter into `folder`, which is created if need be, and reports what it
/// stored. A tokenizer with new tokens is saved too, and so is what [`inspect`](super::inspect) reads.
///
/// An adapter already there is replaced with its tokenizer, and so is a tokenizer's file of which
/// this adapter has its own. Other files are left alone. If the write fails or is
/// interrupted, [`load`](super::load) finds the old adapter or the new one, never a mixture.
pub fn save(
    model: &impl ModuleTree,
    folder: impl AsRef<Path>,
    options: SaveOptions,
) -> Result<Report> {
    let (folder, mut plan) = (folder.as_ref(), lora::current(model)?.stored());
    ensure!(!plan.layers().is_empty(), Config, "the model has no adapter to save");
    let mut commit = plan.info.checkpoint.as_ref().and_then(|base| base.commit().map(Into::into));
    if options.base_model.is_some() {
        (plan.info.name, plan.info.revision, commit) = (options.base_model, None, None);
    }
    let items = layout::items(&plan, options.embeddings)?;
    let parameters = tensors(model, &plan)?;
    let trained: HashMap<_, _> =
        parameters.iter().map(|(name, var)| (name, Floats::of(var))).collect();
    for (name, _) in &parameters {
        ensure!(
            trained[name].iter().all(|value| value.is_finite()),
            NonFinite,
            "`{name}` holds NaN or infinity, so the adapter was not saved"
        );
    }

    let modules = plan.vocabulary.modules.as_deref().map(|own| with_head(own, &plan, &trained));
    let is_a_module = |name: &str| modules.is_some() && plan.info.is_classifier(name);
    let mut module_files = modules.as_ref().map(Modules::files).transpose()?.unwrap_or_default();
    module_files.extend(reranker_files(&plan));
    let mut entries = Vec::new();
    for Item { name, shape, source, .. } in items.iter().filter(|item| !is_a_module(&item.name)) {
        if let Source::Trained(source) = source {
            // sentence-transformers would drop DoRA's magnitudes under their usual name.
            let end =
                if !module_files.is_empty() && name.ends_with(MAGNITUDE) { ".weight" } else { "" };
            entries.push(Entry::floats(format!("{PREFIX}{name}{end}"), shape, &trained[source]));
        }
    }
    let kind = |settings: Settings| Settings { rank: 0, alpha: 0.0, ..settings };
    for_each_weight(model, |path, weight| {
        ensure!(
            weight.lora().is_none_or(|lora| kind(lora.settings) == kind(plan.settings)),
            Config,
            "`{path}` differs from earlier layers in rsLoRA, DoRA, dropout or the kind of start, which one adapter file cannot express"
        );
        let item = items
            .iter()
            .find(|item| matches!(&item.source, Source::Matrix(layer) if layer == path));
        entries.extend(item.map(|item| whole(weight, item)).transpose()?);
        Ok(())
    })?;

    let (config, declared) = write_config::describe(&plan);
    let tokenizer = plan.vocabulary.tokenizer.iter().flat_map(|files| files.iter());
    let mut files: Vec<_> = tokenizer.map(|(name, text)| (*name, text.as_str())).collect();
    let prompt_format = options.prompt_format.or_else(|| plan.vocabulary.prompt_format.clone());
    if let Some(chat) = prompt_format.as_ref().and_then(PromptFormat::chat_template) {
        files.retain(|(name, _)| *name != TEMPLATE);
        files.push((TEMPLATE, chat.source()));
    }
    let (attached, own) = (folder::attached(folder), files.len());
    // A tokenizer that the user has put there stays.
    let is_users = |name: &&str| {
        *name != TEMPLATE && !attached.contains(name) && folder::find(folder, name).is_some()
    };
    let lacks_one = plan.vocabulary.tokenizer.is_none() && !TOKENIZER_FILES.iter().any(is_users);
    let base = plan
        .info
        .checkpoint
        .as_ref()
        .filter(|_| (options.tokenizer || !module_files.is_empty()) && lacks_one);
    let copy = base.map(|base| base.tokenizer()?.copy()).transpose()?.flatten();
    for (name, text) in copy.iter().flat_map(|copy| copy.iter()) {
        let is_free = attached.contains(name) || folder::find(folder, name).is_none();
        if is_free && files.iter().all(|file| file.0 != *name) {
            files.push((name, text));
        }
    }
    let names = |files: &[(&str, &str)]| files.iter().map(|(name, _)| (*name).into()).collect();
    let mut needed: Vec<String> = names(&files[..own]);
    needed.extend(module_files.iter().map(|(name, _)| name.clone()));
    let unexplained =
        items.iter().filter(|item| declared.reason(&item.name, &item.shape) != item.reason);
    let rows_within = plan
        .owners()
        .filter(|owner| owner.indices().is_some() && !layout::has_own_rows(&plan, owner))
        .map(|owner| (owner.path.clone(), owner.trained_rows().to_vec()));
    let quantization = quant::of_base(model)?;
    // LoftQ's factors that went on to a dense base have no quantization to belong to.
    let origin = match plan.settings.origin {
        Origin::Quantization if quantization.is_empty() => Origin::Plain,
        origin => origin,
    };
    let record = Record {
        quantization,
        fingerprint: Some(Fingerprint::of(model)?),
        maths: plan.info.checkpoint.as_ref().map(|base| base.maths()).transpose()?,
        commit,
        is_of_first_release: false,
        labels: plan.vocabulary.labels.clone(),
        reasons: unexplained.map(|item| (item.name.clone(), item.reason)).collect(),
        rows: rows_within.collect(),
        files: needed,
        copies: names(&files[own..]),
        origin,
        prompt_format: prompt_format.clone(),
        columns: options.columns.unwrap_or_else(|| plan.vocabulary.columns.clone()),
    };
    let config = format!("{config:#}\n");
    files.push((folder::CONFIG, &config));
    let files = files.iter().map(|(name, text)| (*name, text.as_bytes()));
    let files =
        Vec::from_iter(files.chain(module_files.iter().map(|(name, bytes)| (&**name, &**bytes))));
    folder::prepare(folder)?;
    let bytes = folder::write(folder, &files, &attached, |out| {
        write_tensors(out, entries, [record.entry()])
    })?;
    Ok(report(&items, Some(bytes), record.origin))
}

/// Those with which sentence-transformers loads the adapter of a model that was a reranker already.
fn reranker_files(plan: &Plan) -> Vec<(String, Vec<u8>)> {
    let base = plan.info.checkpoint.as_ref().filter(|base| base.label_names().len() == 1);
    let labels = plan.vocabulary.labels.as_ref().filter(|labels| labels.len() == 1);
    let Some((base, labels)) = base.zip(labels).filter(|_| plan.vocabulary.modules.is_none())
    else {
        return Vec::new();
    };
    let is_number = labels.problem_type() == ProblemType::Regression;
    cross_encoder_files(is_number || crate::Classifier::ranks_by_logit(base.config()))
}

/// With a classifier's trained head, if the model has one.
fn with_head(modules: &Modules, plan: &Plan, trained: &HashMap<&String, Floats>) -> Modules {
    let [weight, bias] = [WEIGHT, BIAS].map(|part| trained.get(&format!("{POOLED_HEAD}.{part}")));
    let head = weight.zip(bias).filter(|_| plan.info.classifier.is_some()).map(|(weight, bias)| {
        let weight = Matrix::new(Values::F32(weight.to_vec()), bias.len(), modules.dimension());
        Dense { weight: weight.into(), bias: Some(bias.to_vec()), activation: Function::Identity }
    });
    Modules { head: head.map(Into::into), ..modules.clone() }
}

/// The trained tensors. As in PEFT's converted adapters, A₀ lies below A, and −B₀ beside B. A
/// [scale](lora::set_scale) goes into B. The B of experts is `[out, rank, experts]`.
fn tensors(model: &impl ModuleTree, plan: &Plan) -> Result<Vec<(String, Tensor)>> {
    let mut joined = HashMap::new();
    for_each_weight(model, |path, weight| {
        let layer = plan.layer_at(path);
        let Some((Lora { a, b, initial, strength, .. }, layer)) = weight.lora().zip(layer) else {
            return Ok(());
        };
        let (mut a, mut b) = (a.as_detached_tensor(), b.as_detached_tensor());
        if let Some([a0, b0]) = initial {
            (a, b) = (Tensor::cat(&[&a, a0], 0)?, Tensor::cat(&[b, b0.neg()?], 1)?.contiguous()?);
        }
        if *strength != 1.0 {
            b = (b * *strength)?;
        }
        if let Kind::Experts(count) = layer.kind {
            let by_output = b.reshape((count, layer.outputs, layer.rank))?.permute((1, 2, 0))?;
            b = by_output.force_contiguous()?.flatten_from(1)?;
        }
        joined.extend(plan.tensors_of(layer).into_iter().map(|(name, _)| name).zip([a, b]));
        Ok(())
    })?;
    let tensor = |(name, var): (String, candle_core::Var)| {
        let tensor = joined.remove(&name).unwrap_or_else(|| var.as_detached_tensor());
        Ok((name, tensor.to_device(&candle_core::Device::Cpu)?))
    };
    lora::parameters(model)?.into_iter().map(tensor).collect()
}

fn whole(weight: &Weight, Item { name, shape, precision, .. }: &Item) -> Result<Entry<'static>> {
    let matrix = weight.on_cpu()?.without_factors();
    let values = Values::rounded(&matrix.rows(0..matrix.shape().0), *precision);
    let values = if weight.kind == Kind::Conv1D { values.transposed(shape[0]) } else { values };
    Ok(Entry::owned(format!("{PREFIX}{name}"), shape, values))
}

fn report(items: &[Item], file_bytes: Option<u64>, origin: Origin) -> Report {
    let stored = |item: &Item| {
        StoredTensor::new(&item.name, &item.shape, dtype_of(item.precision), item.reason)
    };
    Report::new(items.iter().map(stored).collect(), file_bytes, origin)
}
