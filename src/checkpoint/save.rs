//! Writes a model folder: new weights and config beside a checkpoint's other files.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use serde_json::{Map, Value, json};

use super::companions::{Companions, is_companion};
use super::{
    CONFIG, Checkpoint, Entry, Leftover, Modules, Stage, TokenizerFiles, WEIGHTS, bitsandbytes,
    stamp, write_synced, write_tensors,
};
use crate::arch;
use crate::engine::kernels::{Checksum, Precision};
use crate::error::{Error, Result, ensure};

/// What a new model folder has of its own.
pub(crate) struct Contents<'a> {
    pub config: Map<String, Value>,
    pub tensors: Vec<Entry<'a>>,
    /// A larger tensor gets a shard to itself.
    pub shard_bytes: usize,
    /// These take the place of the checkpoint's files, and `texts` that of all others.
    pub tokenizer: Option<TokenizerFiles>,
    pub texts: Vec<(String, String)>,
    pub modules: Option<&'a Modules>,
    /// The checksums of the dense matrices that the quantized layers came from, by path.
    pub origins: Vec<(String, Checksum)>,
}

pub(crate) fn set_dtype(config: &mut Map<String, Value>, precision: Precision) {
    let dtype = match precision {
        Precision::F32 => "float32",
        Precision::Bf16 => "bfloat16",
        Precision::F16 => "float16",
    };
    config.extend(["dtype", "torch_dtype"].map(|key| (key.into(), dtype.into())));
}

impl Checkpoint {
    /// Its config, for dense weights of this precision.
    pub(crate) fn dense_config(&self, precision: Precision) -> Result<Map<String, Value>> {
        let mut config = self.config.fields.clone();
        set_dtype(&mut config, precision);
        config.shift_remove(bitsandbytes::CONFIG_KEY);
        if let Some(family) = arch::family_of(&self.config) {
            (family.complete_config)(&mut config);
        }
        // candle and transformers 4 know only the older spelling, and take defaults without it.
        let rope = self.config.object("rope_parameters")?;
        if let Some(rope) = rope.filter(|_| !self.config.is_set("rope_scaling")) {
            if let Some(theta) = rope.fields.get("rope_theta") {
                config.insert("rope_theta".into(), theta.clone());
            }
            if rope.get::<String>("rope_type")?.is_some_and(|kind| kind != "default") {
                config.insert("rope_scaling".into(), rope.fields.into());
            }
        }
        Ok(config)
    }

    /// `folder` must be new or empty, but for what an interrupted save has left. The config arrives
    /// last, so a folder that has one is whole. Returns the number of shards.
    pub(crate) fn save_as(&self, folder: &Path, contents: Contents<'_>) -> Result<usize> {
        let Contents { config, tensors, shard_bytes, tokenizer, texts, modules, origins } =
            contents;
        check_empty(folder)?;
        let Companions(mut files) = Companions::of(self, tokenizer.as_ref(), texts)?;
        files.extend(modules.map(Modules::files).transpose()?.into_iter().flatten());
        let origins = origins.into_iter().map(|(path, sum)| (path, json!([sum.plain, sum.in_f16])));
        let origins = Map::from_iter(origins);
        // A dense model is in the format of transformers alone, so it has no version of ours.
        let version = (config.contains_key(bitsandbytes::CONFIG_KEY))
            .then(|| stamp(&json!({ "version": bitsandbytes::VERSION, "origins": origins })));
        let (shards, index) = shards(tensors, shard_bytes);
        let index = index.map(|index| (format!("{WEIGHTS}.index.json"), index));
        for (name, json) in index.into_iter().chain([(CONFIG.into(), config.into())]) {
            files.push((name, format!("{json:#}\n").into_bytes()));
        }

        let (count, is_new) = (shards.len(), !folder.exists());
        let write = || {
            let stage = Stage::new(folder)?;
            // Now that the stage shows other writers this one, look again.
            let leftovers = leftovers(folder, Some(stage.path())).map_err(io::Error::other)?;
            leftovers.into_iter().try_for_each(Leftover::clear)?;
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
                names.push(name);
            }
            stage.publish(&names)
        };
        write().map(|()| count).map_err(|fault| {
            let _ = is_new.then(|| fs::remove_dir(folder)); // only if it is empty
            fault.downcast().unwrap_or_else(Error::io("write the model to", folder))
        })
    }
}

/// Refuses a folder that a model cannot be saved into.
pub(crate) fn check_empty(folder: &Path) -> Result<()> {
    leftovers(folder, None).map(drop)
}

/// What interrupted saves have left in `folder`. Anything else but the `own` stage is an error.
fn leftovers(folder: &Path, own: Option<&Path>) -> Result<Vec<Leftover>> {
    if !folder.exists() {
        return Ok(Vec::new());
    }
    let shown = folder.display();
    ensure!(folder.is_dir(), Config, "{shown} is a file, not a folder");
    let mut all = Leftover::all_in(folder, is_model_file);
    for entry in fs::read_dir(folder).map_err(Error::io("read", folder))?.flatten() {
        ensure!(
            all.iter().any(|leftover| leftover.covers(&entry)),
            Config,
            "{shown} is not empty (it has {}); a model is saved only into a new or empty folder",
            entry.file_name().display()
        );
    }
    all.retain(|leftover| leftover.path.file_name() != own.and_then(Path::file_name));
    ensure!(
        !all.iter().any(|leftover| leftover.is_in_use),
        Config,
        "another process is saving a model into {shown}"
    );
    Ok(all)
}

/// Whether a model's folder would have a file at this path.
pub(crate) fn is_model_file(path: &str) -> bool {
    [CONFIG, WEIGHTS, &format!("{WEIGHTS}.index.json")].contains(&path)
        || (path.starts_with("model-") && path.ends_with(".safetensors"))
        || is_companion(path)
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
