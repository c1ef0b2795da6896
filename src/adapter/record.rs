//! What an adapter's files record beyond PEFT's config.
//!
//! It is the [stamp] of the weights' file. PEFT warns of unknown keys in its config, and ignores
//! them there.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::fingerprint::Fingerprint;
use super::read_config::{self, Declared};
use super::{PREFIX, Reason, StoredTensor};
use crate::arch::{Maths, Purpose};
use crate::checkpoint::{TensorFile, stamp};
use crate::data::{Columns, Labels};
use crate::engine::kernels::quantized::Format;
use crate::error::Result;
use crate::json::Json;
use crate::nn::Origin;
use crate::prompt::PromptFormat;
use crate::quant::{QuantConfig, Quantization};

pub(super) const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Quantized {
    method: String,
    block_size: usize,
    double_quant: bool,
    skip: Vec<String>,
    include: Vec<String>,
}

impl Quantized {
    fn of(config: &QuantConfig) -> Self {
        let QuantConfig { format: Format { method, block, double }, skip, include } =
            config.clone();
        Self { method: method.to_string(), block_size: block, double_quant: double, skip, include }
    }
}

/// It is empty for PEFT's adapters.
#[derive(Default)]
pub(crate) struct Record {
    /// One config per method that the base used.
    pub quantization: Vec<QuantConfig>,
    pub fingerprint: Option<Fingerprint>,
    /// Of a built-in base.
    pub maths: Option<Maths>,
    /// The one that a base from the hub was at.
    pub commit: Option<String>,
    /// Whether release 0.1 wrote it, whose records have no key for the maths.
    pub is_of_first_release: bool,
    pub labels: Option<Labels>,
    /// Why a tensor is stored, where PEFT's config does not tell.
    pub reasons: BTreeMap<String, Reason>,
    /// The trained rows that lie within a layer's whole matrix.
    pub rows: BTreeMap<String, Vec<u32>>,
    /// The tokenizer's files that were saved with it.
    pub files: Vec<String>,
    /// Those that only repeat the base's tokenizer for other programs, and that we do not read.
    pub copies: Vec<String>,
    pub origin: Origin,
    pub prompt_format: Option<PromptFormat>,
    pub columns: Columns,
}

impl Record {
    pub fn has_file(&self, name: &str) -> bool {
        self.files.iter().any(|file| file == name)
    }

    pub fn is_copy(&self, name: &str) -> bool {
        self.copies.iter().any(|file| file == name)
    }

    /// `config` is PEFT's.
    pub fn purpose(&self, config: &Json) -> Result<Purpose> {
        let (task, class) = (config.get::<String>("task_type")?, read_config::class(config)?);
        let is = |purpose: Purpose, end: &str| {
            task.as_deref() == Some(purpose.task_type())
                || class.as_ref().is_some_and(|it| it.ends_with(end) && !it.contains("LMHead"))
        };
        Ok(match (is(Purpose::Embedder, "Model"), self.labels.is_some()) {
            _ if is(Purpose::Tagger, "TokenClassification") => Purpose::Tagger,
            (true, true) => Purpose::PooledClassifier,
            (true, false) => Purpose::Embedder,
            (_, has_labels) if has_labels || is(Purpose::Classifier, "SequenceClassification") => {
                Purpose::Classifier
            }
            _ => Purpose::LanguageModel,
        })
    }

    /// The tensors of the file that it is from, and why each is stored.
    pub fn tensors(&self, config: &Json, file: &TensorFile) -> Result<Vec<StoredTensor>> {
        let declared = Declared::read(config)?;
        let describe = |key: String| {
            let (name, shape) = (key.strip_prefix(PREFIX).unwrap_or(&key), file.shape(&key)?);
            let reason = self.reasons.get(name).copied();
            let reason = reason.unwrap_or_else(|| declared.reason(name, shape));
            Some(StoredTensor::new(name, shape, file.dtype(&key)?, reason))
        };
        Ok(file.names().into_iter().filter_map(describe).collect())
    }

    /// Its key and its text in the metadata.
    pub fn entry(&self) -> (&'static str, String) {
        let record = json!({
            "version": VERSION,
            "quantization": self.quantization.iter().map(Quantized::of).collect::<Vec<_>>(),
            "fingerprint": self.fingerprint,
            "maths": self.maths,
            "commit": self.commit,
            "labels": self.labels.as_deref(),
            "problem_type": self.labels.as_ref().map(Labels::problem_type),
            "reasons": self.reasons,
            "rows": self.rows,
            "files": self.files,
            "copies": self.copies,
            "origin": self.origin,
            "prompt_format": self.prompt_format,
            "columns": self.columns,
        });
        stamp(&record)
    }

    pub fn read(file: &TensorFile) -> Result<Self> {
        let Some(record) = file.stamp(VERSION)? else { return Ok(Self::default()) };
        let config = |Quantized { method, block_size: block, double_quant, skip, include }| {
            let known = method.parse::<Quantization>().ok();
            let method = known.filter(|_| Format::allows_block(block)).ok_or_else(|| {
                record.error(format!("there is no quantization `{method}` in blocks of {block}"))
            })?;
            let format = Format { method, block, double: double_quant };
            Ok(QuantConfig { format, skip, include })
        };
        let problem = record.get("problem_type")?.unwrap_or_default();
        let labels = record.get::<Vec<String>>("labels")?;
        let labels = labels.map(|names| Labels::for_problem(names, problem)).transpose();
        let quantization = record.list("quantization")?.into_iter().map(config);
        Ok(Self {
            quantization: quantization.collect::<Result<_>>()?,
            fingerprint: record.get("fingerprint")?,
            maths: record.get("maths")?,
            commit: record.get("commit")?,
            is_of_first_release: !record.fields.contains_key("maths"),
            labels: labels.map_err(|fault| record.error(fault.to_string()))?,
            reasons: record.get("reasons")?.unwrap_or_default(),
            rows: record.get("rows")?.unwrap_or_default(),
            files: record.list("files")?,
            copies: record.list("copies")?,
            origin: record.get("origin")?.unwrap_or_default(),
            prompt_format: record.get("prompt_format")?,
            columns: record.get("columns")?.unwrap_or_default(),
        })
    }
}
