//! A checkpoint's tensors, over one file or many, by their names in the task model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};
use std::sync::Arc;

use candle_core::{Device, Tensor};
use safetensors::Dtype;

use super::{Checkpoint, Source, Stack, TensorFile, WEIGHTS, bitsandbytes, fp8, mxfp4};
use crate::arch;
use crate::engine::kernels::{Checksum, Values};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::wording::some_of;

/// The names of a single file, in order of preference. With `.index.json` each lists shards.
const FILES: [&str; 2] = [WEIGHTS, "pytorch_model.bin"];

/// A file, and of a shard the tensors that the index places in other shards.
type Shard = (TensorFile, BTreeSet<String>);

/// A clone shares the open files.
#[derive(Clone)]
pub(crate) struct Weights {
    model: String,
    /// The base model's place in the task model, such as `transformer.`. Files may leave it out.
    prefix: String,
    files: Arc<[TensorFile]>,
    /// The tensors by their names without the prefix: the file, and the name in it.
    names: Arc<fp8::Places>,
    /// The layers of experts, by their paths without the prefix.
    pub(super) stacks: Arc<BTreeMap<String, Stack>>,
    /// The scales of those that are stored in FP8. These are read as `bf16`.
    scales: Arc<fp8::Places>,
    /// The rows and columns that share a scale, if the config says.
    block: Option<[usize; 2]>,
    /// The keys of those that have been read.
    used: BTreeSet<String>,
}

impl Weights {
    pub fn open(checkpoint: &Checkpoint, prefix: &str) -> Result<Self> {
        if checkpoint.is_quantized() {
            bitsandbytes::check_config(&checkpoint.config)?;
        }
        let shards = open_any(checkpoint)?.ok_or_else(|| {
            let advice = "one of them, or its shards with an index, must hold the weights";
            error!(Model, "{}", checkpoint.lacks(&FILES.join(" or "), advice))
        })?;
        let (mut files, mut names) = (Vec::new(), BTreeMap::new());
        for (file, elsewhere) in shards {
            file.stamp(bitsandbytes::VERSION)?;
            for name in file.names().into_iter().filter(|name| !elsewhere.contains(name)) {
                // The first BERT checkpoints call a norm's tensors by their letters.
                let whole = if prefix.is_empty() {
                    (&*name).into()
                } else {
                    arch::in_whole_model(&checkpoint.config, &name)
                };
                let key = whole
                    .strip_prefix(prefix)
                    .unwrap_or(&whole)
                    .replace("LayerNorm.gamma", "LayerNorm.weight");
                names.insert(key.replace("LayerNorm.beta", "LayerNorm.bias"), (files.len(), name));
            }
            files.push(file);
        }
        let scales = fp8::take_scales(&mut names, &files)?;
        let family = arch::family_of(&checkpoint.config).map(|family| family.names);
        let mixture = family.filter(|family| !family.router.is_empty());
        let stacks = mixture.map(|it| Stack::find_all(&names, &files, it.has_transposed_experts));
        Ok(Self {
            model: checkpoint.name.clone(),
            prefix: prefix.into(),
            files: files.into(),
            names: names.into(),
            stacks: stacks.transpose()?.unwrap_or_default().into(),
            scales: scales.into(),
            block: fp8::block(&checkpoint.config)?,
            used: BTreeSet::new(),
        })
    }

    /// The experts' layer at `path`, if there is one.
    pub fn stack(&self, path: &str) -> Option<Stack> {
        self.stacks.get(self.key(path)).copied()
    }

    /// Like [`stack`](Self::stack), for one that must be there in this shape.
    pub fn stack_shaped(&self, path: &str, shape: [usize; 3]) -> Result<Stack> {
        let model = &self.model;
        let stack = self.stack(path);
        let stack =
            stack.ok_or_else(|| error!(Model, "{model}: the weights have no experts `{path}`"))?;
        ensure!(
            stack.shape == shape,
            Model,
            "{model}: the experts `{path}` have shape {:?}, but config.json calls for {shape:?}",
            stack.shape
        );
        Ok(stack)
    }

    /// The keys of the tensors that are no part of a [`Stack`].
    pub(super) fn single_keys(&self) -> impl Iterator<Item = &String> {
        let parts = self.stacks.iter().flat_map(|(path, stack)| stack.sources(path));
        let parts = BTreeSet::from_iter(parts);
        self.names.keys().filter(move |key| !parts.contains(*key))
    }

    fn shape(&self, key: &str) -> &[usize] {
        let (file, stored) = &self.names[key];
        self.files[*file].shape(stored).unwrap_or_default()
    }

    fn key<'a>(&self, name: &'a str) -> &'a str {
        name.strip_prefix(&self.prefix).unwrap_or(name)
    }

    pub(super) fn contains(&self, name: &str) -> bool {
        self.names.contains_key(self.key(name))
    }

    pub(super) fn dtype(&self, name: &str) -> Option<Dtype> {
        let (file, stored) = self.names.get(self.key(name))?;
        if self.scales.contains_key(self.key(name)) {
            Some(Dtype::BF16)
        } else {
            self.files[*file].dtype(stored)
        }
    }

    /// Whether the layer at `path` has a weight.
    pub fn has_matrix(&self, path: &str) -> bool {
        self.contains(&format!("{path}.weight"))
    }

    /// The outputs of the dense linear layer at `path`, if there is one.
    pub fn outputs(&self, path: &str) -> Option<usize> {
        let (file, stored) = self.names.get(self.key(&format!("{path}.weight")))?;
        self.files[*file].shape(stored)?.first().copied()
    }

    /// The paths of the layers whose weight is a matrix, as if all were in the base model.
    pub fn matrix_paths(&self) -> impl Iterator<Item = String> {
        let matrices = self.single_keys().filter(|key| self.shape(key).len() == 2);
        let paths = matrices.filter_map(|key| key.strip_suffix(".weight"));
        let paths = paths.chain(self.stacks.keys().map(String::as_str));
        paths.map(|path| format!("{}{path}", self.prefix))
    }

    /// Each tensor's name without the prefix, its shape, and the bits of an element. A stack counts
    /// as one tensor, under its path.
    pub fn sizes(&self) -> impl Iterator<Item = (&str, &[usize], usize)> {
        let stacks = self.stacks.iter().map(|(path, stack)| {
            (&**path, &stack.shape[..], if stack.is_packed() { 4 } else { stack.dtype.bitsize() })
        });
        let single = |key| Some((key, self.shape(key), self.dtype(key)?.bitsize()));
        self.single_keys().map(String::as_str).filter_map(single).chain(stacks)
    }

    /// A tensor's bytes, whatever its type.
    pub fn bytes(&mut self, name: &str) -> Result<Vec<u8>> {
        let (file, stored) = self.claim(name)?;
        file.read_bytes(&stored)
    }

    /// Whether any layer is stored quantized.
    pub fn is_quantized(&self) -> bool {
        self.names.keys().any(|name| bitsandbytes::is_mark(name))
    }

    /// The checksums of the dense matrices that this crate made the quantized layers from, by path.
    pub fn origins(&self) -> Result<BTreeMap<String, Checksum>> {
        let mut all = BTreeMap::new();
        for file in &*self.files {
            let Some(stamp) = file.stamp(bitsandbytes::VERSION)? else { continue };
            let origins: BTreeMap<String, [u64; 2]> = stamp.get("origins")?.unwrap_or_default();
            let checksum =
                |(path, [plain, in_f16]): (_, [u64; 2])| (path, Checksum { plain, in_f16 });
            all.extend(origins.into_iter().map(checksum));
        }
        Ok(all)
    }

    /// A tensor's file and its name there.
    pub(super) fn find(&self, name: &str) -> Result<(&TensorFile, String)> {
        let (file, stored) =
            self.names.get(self.key(name)).cloned().ok_or_else(|| {
                error!(Model, "{}: the weights have no tensor `{name}`", self.model)
            })?;
        Ok((&self.files[file], stored))
    }

    /// The same, for a tensor that counts as used from here on.
    pub(super) fn claim(&mut self, name: &str) -> Result<(&TensorFile, String)> {
        self.used.insert(self.key(name).into());
        self.find(name)
    }

    /// Like [`claim`](Self::claim), for a tensor that must have the given shape.
    pub(super) fn claim_shaped(
        &mut self,
        name: &str,
        shape: &[usize],
    ) -> Result<(&TensorFile, String)> {
        let (file, stored) = self.claim(name)?;
        let found = file.shape(&stored).unwrap_or_default();
        if found != shape {
            let what = format!("has shape {found:?}, but config.json calls for {shape:?}");
            return Err(file.fault(&stored, &what));
        }
        Ok((file, stored))
    }

    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<Values> {
        self.claim_shaped(name, shape)?;
        let (file, stored) = self.find(name)?;
        match self.scales.get(self.key(name)) {
            Some((home, scales)) => {
                fp8::decode((file, &stored), (&self.files[*home], scales), self.block)
            }
            None => file.read(&stored),
        }
    }

    /// A bias or a norm's weight, in `f32`.
    pub fn vector(&mut self, name: &str, len: usize) -> Result<Tensor> {
        Ok(Tensor::from_vec(self.take(name, &[len])?.to_f32(), len, &Device::Cpu)?)
    }

    /// Refuses tensors under `layers` that the model did not take, since it would compute
    /// something else without them. `is_spare` knows those that do no harm.
    pub fn finish(self, layers: &str, is_spare: impl Fn(&str) -> bool) -> Result<()> {
        let layers = self.key(layers);
        let is_weight = |name: &&String| {
            name.starts_with(layers)
                && !self.used.contains(*name)
                && !is_spare(&format!("{}{name}", self.prefix))
        };
        let unused: Vec<_> =
            self.names.keys().filter(is_weight).map(|key| &self.names[key].1).collect();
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

fn open_any(checkpoint: &Checkpoint) -> Result<Option<Vec<Shard>>> {
    if let Source::Gguf(file) = &checkpoint.source {
        return Ok(Some(vec![(file.tensors()?, BTreeSet::new())]));
    }
    FILES.iter().find_map(|name| open_files(checkpoint, name).transpose()).transpose()
}

/// The file `name`, or else the shards that its index lists.
fn open_files(checkpoint: &Checkpoint, name: &str) -> Result<Option<Vec<Shard>>> {
    let open =
        |name: &str| checkpoint.source.read(name, |path| TensorFile::open(path, ErrorKind::Model));
    if let Some(file) = open(name)? {
        return Ok(Some(vec![(file, BTreeSet::new())]));
    }
    let Some(index) = checkpoint.source.json(&format!("{name}.index.json"))? else {
        return Ok(None);
    };
    let homes: BTreeMap<String, String> = index.require("weight_map")?;
    let open_shard = |shard: &String| {
        if !Path::new(shard).components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(index.error(format!("the shard `{shard}` lies outside the model's folder")));
        }
        let missing = || {
            error!(Model, "{}", checkpoint.lacks(shard, "a shard that its index lists is missing"))
        };
        let file = open(shard)?.ok_or_else(missing)?;
        let is_elsewhere = |name: &String| homes.get(name).is_some_and(|home| home != shard);
        let elsewhere = file.names().into_iter().filter(is_elsewhere).collect();
        Ok((file, elsewhere))
    };
    BTreeSet::from_iter(homes.values()).into_iter().map(open_shard).collect::<Result<_>>().map(Some)
}

impl Checkpoint {
    /// Whether its config says that the weights are stored quantized. FP8 does not count, since it is
    /// read as `bf16`. Nor does MXFP4, since gpt-oss has no more precise weights.
    pub fn is_quantized(&self) -> bool {
        let has_experts =
            arch::family_of(&self.config).is_some_and(|it| it.names.has_transposed_experts);
        self.config.is_set(bitsandbytes::CONFIG_KEY)
            && !fp8::is_declared(&self.config)
            && !(has_experts && mxfp4::is_declared(&self.config))
    }

    /// Whether it has files of weights, which are downloaded if need be.
    pub(crate) fn has_weights(&self) -> Result<bool> {
        Ok(open_any(self)?.is_some())
    }
}

/// Whether `folder` has a model's weights, in one file or in shards.
pub(crate) fn holds_model(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).exists();
    FILES.iter().any(|name| has(name) || has(&format!("{name}.index.json")))
}
