//! Settings in TOML files: those that a user writes, and the one that a run leaves.

use std::path::Path;

use toml::{Table, Value};

use super::builder::{Job, note};
use super::setting::{Role, Setting};
use super::settings::Settings;
use super::values::Form;
use crate::error::{ErrorKind, Result, error};

/// The name under which a run leaves its settings.
pub(super) const RESOLVED: &str = "resolved-settings.toml";
const VERSION: i64 = 3;
/// A file may hold these for the command. They are only kept, for [`Job::get`].
const OF_THE_COMMAND: [&str; 2] = ["json", "threads"];
/// The first of a pair, given directly, sets the second aside in a file.
const REPLACES: [(&str, &str); 8] = [
    ("epochs", "steps"),
    ("chat", "no_chat"),
    ("no_chat", "chat"),
    ("no_chat", "chat_template"),
    ("eval_data", "eval_split"),
    ("eval_split", "eval_data"),
    ("resume", "overwrite"),
    ("overwrite", "resume"),
];
/// What PEFT, transformers and TRL call our settings. By spelling alone, `lora_dropout` would be
/// taken for `model_dropout`.
const OTHER_NAMES: [(&str, &str); 31] = [
    ("matryoshka", "matryoshka_dims"),
    ("rank", "r lora_r lora_rank"),
    ("alpha", "lora_alpha"),
    ("dropout", "lora_dropout"),
    ("targets", "target_modules lora_target_modules"),
    ("exclude", "exclude_modules"),
    ("layers", "layers_to_transform"),
    ("rslora", "use_rslora"),
    ("dora", "use_dora"),
    ("init", "init_lora_weights"),
    ("task", "task_type lora_task_type"),
    ("model", "model_name_or_path"),
    ("data", "dataset_name train_file"),
    ("out", "output_dir"),
    ("resume", "resume_from_checkpoint"),
    ("lr", "learning_rate"),
    ("schedule", "lr_scheduler_type"),
    ("warmup", "warmup_steps warmup_ratio"),
    ("epochs", "num_train_epochs"),
    ("steps", "max_steps"),
    ("batch_size", "per_device_train_batch_size"),
    ("grad_accum", "gradient_accumulation_steps"),
    ("eval_every", "eval_steps"),
    ("save_every", "save_steps"),
    ("keep_checkpoints", "save_total_limit"),
    ("keep_best", "load_best_model_at_end"),
    ("generations", "num_generations"),
    ("max_tokens", "max_completion_length"),
    ("iterations", "num_iterations"),
    ("reward", "reward_funcs"),
    ("quantize", "load_in_4bit load_in_8bit bnb_4bit_quant_type"),
];

impl Setting {
    /// The setting that PEFT, transformers or TRL knows by this name, such as `learning_rate`.
    pub fn known_elsewhere_as(name: &str) -> Option<&'static Self> {
        let is_it = |other: &str| other == name.replace('-', "_");
        Self::find(OTHER_NAMES.iter().find(|(_, others)| others.split(' ').any(is_it))?.0)
    }
}

impl Job {
    /// Reads [`config`](Self::config) now, beneath the settings given so far. A job that is to
    /// [resume](Self::resume) without both data and a model reads the file that its run left.
    /// Every call that does work begins with this.
    pub fn read_file(mut self) -> Result<Self> {
        if self.given.get("chat").is_some_and(Vec::is_empty) {
            self = self.no_chat(true);
        }
        let is_complete = self.has("data") && (self.has("model") || self.has("adapter"));
        let out = self.get("out").first().filter(|_| self.has("resume") && !is_complete);
        let left = out.map(|out| Path::new(out).join(RESOLVED)).filter(|path| path.exists());
        let path = self.get("config").first().map(Into::into).or(left);
        let Some(path) = path.filter(|_| self.file.is_none()) else { return Ok(self) };
        let (text, name) = (crate::text::read(&path, ErrorKind::Config)?, path.display());
        let job = self.over(&text, &path).map_err(|fault| error!(Config, "{name}: {fault}"))?;
        if !job.has("config") {
            note!(job, "taking {name}, whose paths are relative to where the run began");
        }
        Ok(Self { file: Some(path), ..job })
    }

    /// The settings file that has been read.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// With the file read, and all checked.
    pub(super) fn settings(&self) -> Result<Settings> {
        let job = self.clone().read_file()?;
        job.validate().and_then(|()| job.parsed())
    }

    pub(super) fn take_defaults_of(&mut self, version: i64) {
        (self.is_version_1, self.has_fixed_defaults) = (version == 1, version < 3);
    }

    fn over(&self, text: &str, path: &Path) -> Result<Self, String> {
        let mut table =
            text.parse::<Table>().map_err(|cause| cause.to_string().trim().to_owned())?;
        let (mut job, mut idle) = (self.clone(), Vec::new());
        match table.remove("version").unwrap_or(VERSION.into()) {
            Value::Integer(version @ 1..=VERSION) => job.take_defaults_of(version),
            Value::Integer(version) if version > VERSION => {
                return Err(format!(
                    "version {version} needs a newer candle-tune; this one reads up to {VERSION}"
                ));
            }
            other => return Err(format!("`version` is {other}; write `version = {VERSION}`")),
        }
        // Version 1 wrote its default out, which was no request to save samples.
        if job.is_version_1 && table.get("samples") == Some(&2.into()) {
            table.remove("samples");
        }
        for (written, mut value) in table {
            let mut key = written.to_lowercase();
            if key == "chat" && value == false.into() {
                (key, value) = ("no_chat".into(), true.into());
            }
            let expected = |wanted| format!("`{written}` must be {wanted}");
            if let Some(name) = OF_THE_COMMAND.into_iter().find(|name| *name == key) {
                let form = if name == "json" { Form::Switch } else { Form::One };
                job.given.insert(name, words(form, value).map_err(expected)?);
                continue;
            }
            let setting = Setting::find(&key).filter(|setting| setting.name != "config");
            let setting = setting.ok_or_else(|| unknown(&written, &value))?;
            let replaces = |&(own, other): &_| other == setting.name && self.has(own);
            let needs_evaluation =
                ["eval_every", "keep_best", "early_stopping"].contains(&setting.name);
            if needs_evaluation && self.get("eval_split") == ["0"] {
                continue;
            } else if self.has("adapter") && setting.is_for_new_adapters() {
                idle.push(written);
            } else if !self.given.contains_key(setting.name) && !REPLACES.iter().any(replaces) {
                if job.has(setting.name) {
                    return Err(format!("`{}` is set twice", setting.key()));
                }
                let words = words(setting.form, value).map_err(expected)?;
                // A switch that is off keeps a run from choosing it.
                let is_given = !words.is_empty() || setting.form == Form::Switch;
                job.given.extend(is_given.then_some((setting.name, words)));
            }
        }
        if !idle.is_empty() {
            let (path, idle) = (path.display(), idle.join(", "));
            note!(
                job,
                "`.adapter(..)` keeps its own settings, so these in {path} do not apply: {idle}"
            );
        }
        Ok(job)
    }

    /// The settings that a run stores, with their values or defaults.
    pub(super) fn stored(&self) -> impl Iterator<Item = (&'static Setting, Option<Value>)> {
        Self::SETTINGS.iter().filter(|setting| setting.role != Role::Local).map(|setting| {
            // Written out, the default would ask for the samples to be saved.
            let is_left_out = (setting.name == "samples" && !self.has("samples"))
                || (self.has("adapter") && setting.is_for_new_adapters());
            let words = if is_left_out { Vec::new() } else { setting.words(self) };
            let mut values = Vec::from_iter(words.iter().flat_map(|word| (setting.written)(word)));
            let is_one = values.is_empty() || [Form::Switch, Form::One].contains(&setting.form);
            (setting, if is_one { values.pop() } else { Some(values.into()) })
        })
    }

    /// What a resumed run must keep to, under the names that the stored format has for them.
    pub(super) fn pins(&self) -> impl Iterator<Item = (String, String)> {
        self.stored().filter(|(setting, _)| setting.role == Role::Pinned).map(|(setting, value)| {
            (format!("--{}", setting.key()), value.as_ref().map_or("not set".into(), shown))
        })
    }

    pub(super) fn to_toml(&self) -> String {
        let line =
            |(setting, value): (&Setting, _)| Some(format!("{} = {}\n", setting.key(), value?));
        let version = match (self.is_version_1, self.has_fixed_defaults) {
            (true, _) => 1,
            (_, true) => 2,
            _ => VERSION,
        };
        format!(
            "# To repeat the run: candle-tune train --config {RESOLVED} --out DIR\nversion = {}\n{}",
            version,
            self.stored().filter_map(line).collect::<String>()
        )
    }
}

/// One of the settings that the run in `out` left.
pub(super) fn left_in(out: &Path, key: &str) -> Option<Value> {
    std::fs::read_to_string(out.join(RESOLVED)).ok()?.parse::<Table>().ok()?.remove(key)
}

fn unknown(written: &str, value: &Value) -> String {
    if value.is_table() {
        return format!(
            "[{written}] is a section, and the file has none; put every setting at the top"
        );
    }
    let key = written.to_lowercase().replace('_', "-");
    let alike = |other: &String| (strsim::jaro(&key, other) * 1000.0) as u32;
    let keys = Job::SETTINGS.iter().map(Setting::key).chain(OF_THE_COMMAND.map(Into::into));
    let nearest = keys.max_by_key(alike).filter(|other| alike(other) > 800 && *other != key);
    match Setting::known_elsewhere_as(&key).map(Setting::key).or(nearest) {
        Some(key) => format!("there is no setting `{written}`; did you mean `{key}`?"),
        None => format!("there is no setting `{written}`; the keys are the options of `train`"),
    }
}

/// A file's value as words, or else what it should be.
fn words(form: Form, value: Value) -> Result<Vec<std::ffi::OsString>, &'static str> {
    let text = |value: Value| match value {
        Value::String(text) => Ok(text),
        Value::Array(_) | Value::Table(_) => Err("a number, a text, or a list of these"),
        other => Ok(other.to_string()),
    };
    let texts = match (form, value) {
        (Form::Switch, Value::Boolean(on)) => Vec::from_iter(on.then(|| "true".into())),
        (Form::Switch, _) => return Err("true or false"),
        (Form::Pairs, Value::Table(pairs)) => {
            let pair = |(name, value)| text(value).map(|value| format!("{name}={value}"));
            pairs.into_iter().map(pair).collect::<Result<_, _>>()?
        }
        (_, Value::Array(items)) => {
            let texts = items.into_iter().map(text).collect::<Result<Vec<_>, _>>()?;
            let would_change = |text: &String| text.contains(',') || text.trim() != text;
            if form == Form::List && texts.iter().any(would_change) {
                return Err("a list whose items have no comma, and no space at their ends");
            }
            if form == Form::One { vec![texts.join(",")] } else { texts }
        }
        (Form::List, value) => text(value)?.split(',').map(Into::into).collect(),
        (_, value) => vec![text(value)?],
    };
    Ok(texts.into_iter().map(Into::into).collect())
}

/// A value on one line, for people.
pub(super) fn shown(value: &Value) -> String {
    match value {
        Value::String(text) if text.is_empty() || text.contains(char::is_whitespace) => {
            format!("{text:?}")
        }
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(shown).collect::<Vec<_>>().join(", "),
        Value::Float(number) => number.to_string(),
        other => other.to_string(),
    }
}
