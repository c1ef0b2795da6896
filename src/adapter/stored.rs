//! An adapter's files, open but not yet on a model.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::fit::{Fit, Keys};
use super::record::Record;
use super::values::{self, Bases};
use super::{PREFIX, StoredTensor, folder, read_config};
use crate::arch::{HEAD, Purpose, TEXT_MODEL, in_whole_model, is_multimodal};
use crate::checkpoint::{
    Checkpoint, Modules, NAMED_TEMPLATES, TEMPLATE, TensorFile, Tokenizer, TokenizerFiles,
};
use crate::error::{ErrorKind, Result, ensure};
use crate::json::Json;
use crate::lora::{LoraConfig, Plan, Start, Targets};
use crate::models::POOLED_HEAD;
use crate::nn::matching::root;
use crate::nn::{Kind, MAGNITUDE, Vocabulary};
use crate::text;

/// It prints as the subject of a message.
pub(crate) struct Stored {
    /// As the user gave it.
    place: PathBuf,
    folder: PathBuf,
    pub(super) base_model: Option<String>,
    config: LoraConfig,
    file: TensorFile,
    pub json: Json,
    pub record: Record,
    pub tokenizer: Option<TokenizerFiles>,
    pub purpose: Purpose,
    pub modules: Option<Arc<Modules>>,
}

/// A plan in which each tensor of the file has a place, and each place its tensor.
pub(crate) struct Fitted {
    /// In its [stored](Plan::stored) form.
    pub plan: Plan,
    keys: Vec<Keys>,
}

impl Stored {
    pub fn open(id_or_folder: &Path) -> Result<Self> {
        let folder = super::locate(id_or_folder)?;
        let json = folder::open_config(&folder)?;
        let mut file = folder::open_weights(&folder)?;
        // A newer version would explain whatever else is strange.
        let record = Record::read(&file)?;
        let config = read_config::lora_config(&json)?;
        let tokenizer = folder::tokenizer_files(&folder, &record)?;
        let base_model = read_config::base_model(&json)?;
        let (place, purpose) = (id_or_folder.into(), record.purpose(&json)?);
        let modules = folder::modules(&folder, &record, purpose)?;
        folder::join_head(&folder, &mut file, purpose)?;
        let short = |key: &str| {
            Some(key.strip_suffix(".weight")?.to_owned()).filter(|it| it.ends_with(MAGNITUDE))
        };
        file.rename(|key| short(key).or_else(|| Some(key.into())));
        Ok(Self {
            place,
            folder,
            base_model,
            config,
            file,
            json,
            record,
            tokenizer,
            purpose,
            modules,
        })
    }

    /// Leaves out a head that lies among the [`modules`](Self::modules).
    pub fn without_pooled_head(mut self) -> Self {
        if self.purpose == Purpose::PooledClassifier {
            let stays = |name: &str| root(name.trim_start_matches(PREFIX)) != POOLED_HEAD;
            self.file.rename(|key| stays(key).then(|| key.into()));
            self.record.reasons.retain(|name, _| stays(name));
        }
        self
    }

    /// With the names that `base` gives its layers, and with the tokenizer from its training as its
    /// own, if `base` would now give other tokens.
    pub fn for_base(mut self, base: Option<&Checkpoint>) -> Result<Self> {
        if let Some(base) = base {
            let own = self.tokenizer.take();
            self.tokenizer =
                folder::tokenizer_from_training(&self.folder, &self.record, own, base)?;
            self.take_names_of(base)?;
        }
        Ok(self)
    }

    /// An adapter for a multimodal model may be from its text model alone, or from an older transformers.
    pub fn take_names_of(&mut self, base: &Checkpoint) -> Result<()> {
        let moved = |key: &str| match key.strip_prefix(PREFIX) {
            Some(name) => format!("{PREFIX}{}", in_whole_model(base.config(), name)),
            None => key.into(),
        };
        if self.file.names().iter().all(|key| moved(key) == *key) {
            return Ok(());
        }
        let parameters = self.config.parameters.iter_mut().flatten();
        let ranks = self.config.rank_patterns.iter_mut().map(|(pattern, _)| pattern);
        for pattern in ranks
            .chain(parameters)
            .chain(self.config.alpha_patterns.iter_mut().map(|(pattern, _)| pattern))
        {
            *pattern = in_whole_model(base.config(), pattern).into_owned();
        }
        // A rank that misses its layer shows in the shapes, but an alpha would not.
        let is_unsure =
            |pattern: &str| pattern.contains("model") && pattern.contains(['\\', '^', '*']);
        if self.config.alpha_patterns.iter().any(|(pattern, _)| is_unsure(pattern)) {
            return Err(self.json.error("`alpha_pattern` names layers by other paths than the whole model has; shorten them to begin at `layers`"));
        }
        self.file.rename(|key| Some(moved(key)));
        let paths = self.file.names().into_iter().filter_map(|key| {
            let name = key.strip_prefix(PREFIX)?;
            Some(
                name.strip_suffix(".lora_A.weight")
                    .or(name.strip_suffix(".lora_embedding_A"))?
                    .to_owned(),
            )
        });
        (self.config.targets, self.config.exclude, self.config.layers) =
            (Targets::Names(paths.collect()), None, None);
        self.config.layer_lists.clear();
        Ok(())
    }

    /// Leaves out the factors on a multimodal model's towers, which training on text leaves without effect.
    pub fn without_towers(mut self, base: Option<&Checkpoint>) -> Result<Self> {
        if !base.is_some_and(|base| is_multimodal(base.config())) {
            return Ok(self);
        }
        let is_text = |key: &str| {
            [TEXT_MODEL, HEAD].iter().any(|start| key.starts_with(&format!("{PREFIX}{start}")))
        };
        let is_factor =
            |key: &str| [".lora_A.weight", ".lora_B.weight"].iter().any(|end| key.ends_with(end));
        for key in self.file.names().into_iter().filter(|key| !is_text(key)) {
            let is_idle = key.ends_with(".lora_A.weight")
                || key.ends_with(MAGNITUDE)
                || (is_factor(&key)
                    && self.file.read(&key)?.to_f32().iter().all(|&value| value == 0.0));
            ensure!(
                is_idle,
                Adapter,
                "{self} has trained `{}`, but only the text model runs here; `merge` takes all of it, and the merged model loads",
                key.trim_start_matches(PREFIX).escape_debug()
            );
        }
        self.file.rename(|key| is_text(key).then(|| key.into()));
        Ok(self)
    }

    pub fn tensors(&self) -> Result<Vec<StoredTensor>> {
        self.record.tensors(&self.json, &self.file)
    }

    /// transformers' names for the adapter's model.
    pub fn classes(&self, base: &Checkpoint) -> Result<Vec<String>> {
        match read_config::class(&self.json)? {
            Some(class) => Ok(vec![class]),
            None => base.config().list("architectures"),
        }
    }

    /// The chat templates in its folder, by their paths there.
    pub fn template_files(&self) -> Result<Vec<(String, String)>> {
        let folder = self.folder.join(NAMED_TEMPLATES);
        let files = std::fs::read_dir(&folder).into_iter().flatten().flatten();
        let named = files
            .filter_map(|file| file.file_name().into_string().ok())
            .filter(|name| name.ends_with(".jinja"))
            .map(|name| (format!("{NAMED_TEMPLATES}/{name}"), folder.join(name)));
        let usual = folder::find(&self.folder, TEMPLATE).filter(|_| !self.record.is_copy(TEMPLATE));
        let usual = usual.map(|path| (TEMPLATE.into(), path));
        let read = |(name, path): (_, PathBuf)| Ok((name, text::read(&path, ErrorKind::Adapter)?));
        usual.into_iter().chain(named).map(read).collect()
    }

    pub fn load_tokenizer(&self, base: &Checkpoint) -> Result<Tokenizer> {
        Tokenizer::load(base, self.tokenizer.clone().map(|files| (&*self.folder, files)))
    }

    /// `bare` is the plan of the model without an adapter.
    pub fn fit(&self, bare: Plan) -> Result<Fitted> {
        let Self { config, json, file, record, tokenizer, .. } = self;
        self.check_purpose(bare.info.purpose)?;
        let fit = Fit::new(bare, config, json, file, record, tokenizer.is_some())?;
        check_options(&fit.plan, json)?;
        let has_experts =
            fit.plan.parameters.iter().any(|it| it.kind.is_some_and(Kind::is_experts));
        ensure!(
            !has_experts || !file.names().iter().any(|key| key.contains(".experts.0.")),
            Adapter,
            "{self} has tensors for each expert by itself, as from transformers 4; load it in a current PEFT, and save it again"
        );
        let faults = fit.faults();
        ensure!(faults.is_empty(), Adapter, "{self} does not fit this model{faults}");
        ensure!(
            !fit.plan.layers().is_empty(),
            Adapter,
            "{self} has no factors, and its targets match no layer"
        );
        let vocabulary = Arc::new(Vocabulary {
            tokenizer: tokenizer.clone(),
            labels: fit.labels()?,
            prompt_format: record.prompt_format.clone(),
            modules: self.modules.clone().or(fit.plan.info.modules.clone()),
            columns: record.columns.clone(),
        });
        Ok(Fitted { plan: Plan { vocabulary, ..fit.plan }, keys: fit.keys })
    }

    /// `own` is that of a built-in model.
    fn check_purpose(&self, own: Option<Purpose>) -> Result<()> {
        let (Some(own), Some(task)) = (own, self.json.get::<String>("task_type")?) else {
            return Ok(());
        };
        let advice = match self.purpose {
            purpose if purpose == own => return Ok(()),
            purpose if purpose.classifies() && own.classifies() => {
                return Err(self.json.error("the adapter pools otherwise than the model was loaded to; load that with the options that `adapter::inspect` gives"));
            }
            Purpose::LanguageModel => "`generate` takes a language model's adapter",
            Purpose::Embedder => "`embed` takes an embedder's adapter",
            Purpose::Tagger => "`predict` takes a tagger's adapter",
            Purpose::Classifier | Purpose::PooledClassifier => {
                "`predict` takes a classifier's adapter"
            }
        };
        let own = own.task_type();
        if task == own {
            return Err(self.json.error(format!("the adapter is for another task; {advice}")));
        }
        Err(self
            .json
            .error(format!("`task_type` is {task}, but the model was loaded for {own}; {advice}")))
    }

    /// The plan as a model has it, and its values.
    pub fn read(
        &self,
        Fitted { plan, keys }: Fitted,
        bases: Bases<'_>,
    ) -> Result<(Plan, Vec<Start>)> {
        Ok((plan.unstored(), values::read(&plan, &keys, &self.file, bases)?))
    }
}

impl fmt::Display for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the adapter in {}", self.place.display())?;
        self.base_model.as_ref().map_or(Ok(()), |name| write!(f, ", made for {name},"))
    }
}

fn check_options(plan: &Plan, json: &Json) -> Result<()> {
    if json.is_set("ensure_weight_tying")
        && plan.layers().iter().any(|layer| layer.kind == Kind::Embedding)
    {
        return Err(json
            .error("candle-tune does not support `ensure_weight_tying` on an adapted embedding"));
    }
    Ok(())
}
