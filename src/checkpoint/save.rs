//! Writes a model folder: new weights and config beside a checkpoint's other files.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde_json::{Map, Value, json};

use super::{
    CONFIG, Checkpoint, Entry, GENERATION, TokenizerFiles, WEIGHTS, bitsandbytes, stamp,
    write_tensors,
};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::kernels::Precision;

/// The files that are copied, where a checkpoint has them.
const COMPANIONS: [&str; 15] = [
    GENERATION,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "spm.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "preprocessor_config.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
];

/// What a new model folder has of its own.
pub(crate) struct Contents<'a> {
    pub config: Map<String, Value>,
    pub tensors: Vec<Entry<'a>>,
    /// A larger tensor gets a shard to itself.
    pub shard_bytes: usize,
    /// These take the place of the checkpoint's files, and `texts` that of all others.
    pub tokenizer: Option<TokenizerFiles>,
    pub texts: Vec<(String, String)>,
}

impl Checkpoint {
    /// Its config, for dense weights of this precision.
    pub(crate) fn dense_config(&self, precision: Precision) -> Result<Map<String, Value>> {
        let mut config = self.config.fields.clone();
        let dtype = match precision {
            Precision::F32 => "float32",
            Precision::Bf16 => "bfloat16",
            Precision::F16 => "float16",
        };
        config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), dtype.into())));
        config.shift_remove(bitsandbytes::CONFIG_KEY);
        // candle's Qwen2 wants a number here even where there is no window.
        if self.model_type() == "qwen2" && !self.config.is_set("sliding_window") {
            let context = self.config.get_or("max_position_embeddings", 32_768_usize)?;
            config.insert("sliding_window".into(), context.into());
        }
        // candle and transformers 4 know only the older spelling, and take defaults without it.
        let rope = self.config.object("rope_parameters")?;
        if let Some(rope) = rope.filter(|_| !self.config.is_set("rope_scaling")) {
            config.extend(
                rope.fields
                    .get_key_value("rope_theta")
                    .map(|(key, theta)| (key.clone(), theta.clone())),
            );
            if rope.get::<String>("rope_type")?.is_some_and(|kind| kind != "default") {
                config.insert("rope_scaling".into(), rope.fields.into());
            }
        }
        Ok(config)
    }

    /// `folder` must be new or empty. The config arrives last, so a folder that has one is whole.
    /// Returns the number of shards.
    pub(crate) fn save_as(&self, folder: &Path, contents: Contents<'_>) -> Result<usize> {
        let Contents { config, tensors, shard_bytes, tokenizer, texts } = contents;
        check_empty(folder)?;
        let mut files = Vec::<(String, _)>::new();
        for name in COMPANIONS
            .into_iter()
            .filter(|name| !tokenizer.as_ref().is_some_and(|own| own.hides(name)))
        {
            // transformers reads these as UTF-8 without a byte order mark.
            let is_text = name.ends_with(".json") || name.ends_with(".jinja");
            let bytes = self.source.read(name, |path| match is_text {
                true => crate::text::read(path, ErrorKind::Model).map(String::into_bytes),
                false => fs::read(path).map_err(Error::io("read", path)),
            })?;
            files.extend(bytes.map(|bytes| (name.into(), bytes)));
        }
        let own = tokenizer
            .iter()
            .flat_map(TokenizerFiles::iter)
            .map(|(name, text)| ((*name).into(), text.clone()));
        for (name, text) in own.chain(texts) {
            files.retain(|file| file.0 != name);
            files.push((name, text.into_bytes()));
        }
        // A dense model is in the format of transformers alone, so it has no version of ours.
        let version = (config.contains_key(bitsandbytes::CONFIG_KEY))
            .then(|| stamp(&json!({ "version": bitsandbytes::VERSION })));
        let (shards, index) = shards(tensors, shard_bytes);
        let index = index.map(|index| (format!("{WEIGHTS}.index.json"), index));
        for (name, json) in index.into_iter().chain([(CONFIG.into(), config.into())]) {
            files.push((name, format!("{json:#}\n").into_bytes()));
        }

        let (count, is_new) = (shards.len(), !folder.exists());
        let write = || {
            fs::create_dir_all(folder)?;
            let stage = tempfile::Builder::new().prefix(".unfinished").tempdir_in(folder)?;
            let mut names = Vec::new();
            for (name, tensors) in shards {
                write_synced(&stage.path().join(&name), |out| {
                    write_tensors(out, tensors, version.clone())
                })?;
                names.push(name);
            }
            for (name, bytes) in files {
                let path = stage.path().join(&name);
                path.parent().map(fs::create_dir_all).transpose()?;
                write_synced(&path, |out| out.write_all(&bytes))?;
                // A subfolder moves once, with all its files.
                let top = name.split('/').next().map(String::from);
                names.extend(top.filter(|top| !names.contains(top)));
            }
            names.iter().try_for_each(|name| fs::rename(stage.path().join(name), folder.join(name)))
        };
        write().map(|()| count).map_err(|fault| {
            let _ = is_new.then(|| fs::remove_dir(folder)); // only if it is empty
            fault.downcast().unwrap_or_else(Error::io("write the model to", folder))
        })
    }
}

/// Refuses a folder that a model cannot be saved into.
fn check_empty(folder: &Path) -> Result<()> {
    let first = fs::read_dir(folder).ok().and_then(|mut entries| entries.next()?.ok());
    match first.map(|entry| entry.file_name()) {
        None => {
            ensure!(
                folder.is_dir() || !folder.exists(),
                Config,
                "{} is a file, not a folder",
                folder.display()
            );
            Ok(())
        }
        Some(name) => Err(error!(
            Config,
            "{} is not empty (it has {}); a model is saved only into a new or empty folder",
            folder.display(),
            name.display()
        )),
    }
}

type Shard<'a> = (String, Vec<Entry<'a>>);

/// The tensors by file, and if there are several files their index.
fn shards(tensors: Vec<Entry<'_>>, limit: usize) -> (Vec<Shard<'_>>, Option<Value>) {
    let total: usize = tensors.iter().map(Entry::bytes).sum();
    let (mut groups, mut used) = (vec![Vec::new()], 0);
    for tensor in tensors {
        if used > 0 && used + tensor.bytes() > limit {
            groups.push(Vec::new());
            used = 0;
        }
        used += tensor.bytes();
        groups.last_mut().expect("one at least").push(tensor);
    }
    let count = groups.len();
    let name = |number: usize| match count {
        1 => WEIGHTS.into(),
        _ => format!("model-{number:05}-of-{count:05}.safetensors"),
    };
    let shards: Vec<Shard<'_>> = (1..).map(name).zip(groups).collect();
    let homes = shards
        .iter()
        .flat_map(|(file, tensors)| tensors.iter().map(move |tensor| (tensor.name(), &**file)));
    let index =
        json!({ "metadata": { "total_size": total }, "weight_map": homes.collect::<Value>() });
    (shards, Some(index).filter(|_| count > 1))
}

/// Creates a file, and returns once all that `write` gave it is on the disk.
pub(crate) fn write_synced(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> io::Result<()> {
    let mut out = BufWriter::new(File::create(path)?);
    write(&mut out)?;
    out.into_inner()?.sync_all()
}

/// Makes renames durable where a folder can be synced at all.
pub(crate) fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}
