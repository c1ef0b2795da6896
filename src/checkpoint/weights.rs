//! A checkpoint's tensors, over one file or many, by their names in the task model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use candle_core::{Device, Tensor};

use super::{Checkpoint, TensorFile};
use crate::error::{ErrorKind, Result, ensure, error, some_of};
use crate::kernels::{Matrix, Values};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub(crate) struct Weights {
    model: String,
    /// The base model's place in the task model, such as `transformer.`. Files may leave it out.
    prefix: &'static str,
    files: Vec<TensorFile>,
    /// The tensors not yet taken, by their names without the prefix: the file, and the name in it.
    left: BTreeMap<String, (usize, String)>,
}

impl Weights {
    pub fn open(checkpoint: &Checkpoint, prefix: &'static str) -> Result<Self> {
        let model = checkpoint.name.clone();
        let open = |name: &str| {
            checkpoint.source.read(name, |path| TensorFile::open(path, ErrorKind::Model))
        };
        let mut files = Vec::from_iter(open(SINGLE)?);
        let mut homes = BTreeMap::<String, String>::new();
        let mut shards = Vec::new();
        if files.is_empty() {
            let index = checkpoint.source.json(INDEX)?;
            let advice =
                "weights must be in safetensors files, which transformers writes by default";
            let index = index.ok_or_else(|| {
                error!(Model, "{}", checkpoint.lacks(&format!("{SINGLE} or {INDEX}"), advice))
            })?;
            homes = index.require("weight_map")?;
            shards.extend(homes.values().collect::<BTreeSet<_>>());
            for shard in &shards {
                if !Path::new(shard).components().all(|part| matches!(part, Component::Normal(_))) {
                    return Err(
                        index.error(format!("the shard `{shard}` lies outside the model's folder"))
                    );
                }
                let missing = || {
                    error!(
                        Model,
                        "{}",
                        checkpoint.lacks(shard, "a shard that its index lists is missing")
                    )
                };
                files.push(open(shard)?.ok_or_else(missing)?);
            }
        }
        let mut left = BTreeMap::new();
        for (at, file) in files.iter().enumerate() {
            // Where two shards hold a tensor, the index says which one counts.
            for name in file
                .names()
                .into_iter()
                .filter(|name| homes.get(name).is_none_or(|home| home == shards[at]))
            {
                left.insert(name.strip_prefix(prefix).unwrap_or(&name).to_owned(), (at, name));
            }
        }
        Ok(Self { model, prefix, files, left })
    }

    fn key<'a>(&self, name: &'a str) -> &'a str {
        name.strip_prefix(self.prefix).unwrap_or(name)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.left.contains_key(self.key(name))
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<Values> {
        let entry = self.left.remove(self.key(name));
        let (file, stored) = entry
            .ok_or_else(|| error!(Model, "{}: the weights have no tensor `{name}`", self.model))?;
        let found = self.files[file].shape(&stored).unwrap_or_default();
        ensure!(
            found == shape,
            Model,
            "{}: tensor `{stored}` has shape {found:?}, but config.json calls for {shape:?}",
            self.model
        );
        self.files[file].read(&stored)
    }

    pub fn matrix(&mut self, name: &str, rows: usize, cols: usize) -> Result<Matrix> {
        Ok(Matrix::new(self.take(name, &[rows, cols])?, rows, cols))
    }

    /// A bias or a norm's weight, in `f32`.
    pub fn vector(&mut self, name: &str, len: usize) -> Result<Tensor> {
        Ok(Tensor::from_vec(self.take(name, &[len])?.to_f32(), len, &Device::Cpu)?)
    }

    /// Refuses tensors under `layers` that the model did not take, since it would compute
    /// something else without them. Names that end in one of `buffers` are not weights.
    pub fn finish(self, layers: &str, buffers: &[&str]) -> Result<()> {
        let layers = self.key(layers);
        let is_weight = |name: &&String| {
            name.starts_with(layers) && !buffers.iter().any(|end| name.ends_with(end))
        };
        let unused: Vec<_> =
            self.left.keys().filter(is_weight).map(|key| &self.left[key].1).collect();
        ensure!(
            unused.is_empty(),
            Model,
            "{}: config.json has no place for the tensors {}",
            self.model,
            some_of(unused, ", ")
        );
        Ok(())
    }
}
