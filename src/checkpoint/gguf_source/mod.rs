//! A GGUF file in place of a model's folder.

mod tokenizer;

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::fs::File;
use std::io::{BufReader, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::Device;
use candle_core::quantized::gguf_file::Content;
use serde_json::{Value, json};

use super::file_names::{CONFIG, GENERATION, TEMPLATE};
use super::tensor_file::{Packed, TensorFile};
use crate::arch::{Contents, GgufBase, GgufWeight, gguf_json};
use crate::engine::kernels::Precision;
use crate::error::{Error, ErrorKind, Result, ensure, error, unless_it_panics};
use crate::json::Json;

/// Our files have this key if their chat template only stands for another prompt format. It holds
/// what a merged model's config has under [`OWN_CONFIG`], as JSON.
pub(crate) const NO_CHAT: &str = "candle_tune.without_chat";
pub(crate) const OWN_CONFIG: &str = "candle_tune";

pub(crate) struct GgufSource {
    pub path: PathBuf,
    keys: Json,
    config: String,
    /// By transformers' names.
    tensors: Arc<BTreeMap<String, Packed>>,
}

impl GgufSource {
    /// Reads all but the weights.
    pub fn open(path: PathBuf) -> Result<Self> {
        let content = header(&path)?;
        let mut keys = Json::parse(b"{}", path.display().to_string(), ErrorKind::Model)?;
        keys.fields
            .extend(content.metadata.iter().map(|(key, value)| (key.clone(), gguf_json(value))));
        keys.fields.sort_keys();
        if let Some(kind) = keys.get::<String>("general.type")?.filter(|kind| kind != "model") {
            return Err(keys.error(format!("its `general.type` is `{kind}`, so it is no model")));
        } else if keys.get_or("split.count", 1)? > 1 {
            return Err(
                keys.error("it is one of several parts; join them with `llama-gguf-split --merge`")
            );
        }

        let size = path.metadata().map_err(Error::io("read", &path))?.len();
        let vector = |name: &str| {
            let Some(info) = content.tensor_infos.get(name) else { return Ok(None) };
            let fits = matches!(info.shape.dims(), &[len] if (len as u64) < size);
            if !fits || info.offset > size {
                return Err(keys.error(format!("`{name}` is not a vector within the file")));
            }
            let mut file = File::open(&path).map_err(Error::io("read", &path))?;
            let read = content.tensor(&mut file, name, &Device::Cpu);
            let values = read.and_then(|it| it.dequantize(&Device::Cpu)?.to_vec1::<f32>());
            values
                .map(Some)
                .map_err(|cause| keys.error(format!("`{name}`: {}", first_line(&cause))))
        };
        let shapes =
            content.tensor_infos.iter().map(|(name, it)| (name.clone(), it.shape.dims().into()));
        let GgufBase { mut config, weights, is_conv1d } =
            GgufBase::of(&Contents { keys: &keys, shapes: shapes.collect(), vector: &vector })?;

        let packed = |weight: GgufWeight| {
            let name = weight.name();
            let info = &content.tensor_infos[&name];
            let (dtype, start) =
                (info.ggml_dtype, content.tensor_data_offset.saturating_add(info.offset));
            let is_transposed = is_conv1d && weight.block.is_some() && weight.role.is_matrix();
            let fills_blocks =
                weight.shape[weight.shape.len() - 1].is_multiple_of(dtype.block_size());
            let (count, earlier) = (weight.shape.iter().product(), weight.expert.unwrap_or(0));
            let mut packed = Packed { weight, dtype, start, is_transposed };
            packed.start = start.saturating_add(packed.bytes(earlier * count));
            if !fills_blocks {
                return Err(
                    keys.error(format!("the rows of `{name}` do not fill the blocks of its type"))
                );
            } else if packed.start.saturating_add(packed.bytes(count)) > size {
                return Err(
                    keys.error(format!("it is cut short within `{name}`; download it again"))
                );
            }
            Ok((packed.weight.source.clone(), packed))
        };
        let tensors: BTreeMap<_, _> = weights.into_iter().map(packed).collect::<Result<_>>()?;
        let largest = tensors.values().max_by_key(|it| it.weight.shape.iter().product::<usize>());
        let dtype = match largest.expect("it has an embedding").precision() {
            Precision::F32 => "float32",
            Precision::Bf16 => "bfloat16",
            Precision::F16 => "float16",
        };
        config.insert("dtype".into(), dtype.into());
        if let Some(text) = keys.get::<String>(NO_CHAT)? {
            let record = serde_json::from_str::<Value>(&text)
                .map_err(|cause| keys.error(format!("`{NO_CHAT}`: {cause}")))?;
            config.extend((!record.is_null()).then(|| (OWN_CONFIG.into(), record)));
        }
        let config = format!("{:#}\n", Value::Object(config));
        Ok(Self { path, keys, config, tensors: tensors.into() })
    }

    /// What the file of this name would hold in the model's folder.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        match name {
            CONFIG => Ok(Some(self.config.clone())),
            TEMPLATE if self.keys.is_set(NO_CHAT) => Ok(None),
            GENERATION => {
                let mut ends = Vec::new();
                for role in ["eos", "eot", "eom"] {
                    ends.extend(self.keys.get::<u32>(&format!("tokenizer.ggml.{role}_token_id"))?);
                }
                ends.extend(tokenizer::turn_ends(&self.keys));
                let mut seen = HashSet::new();
                ends.retain(|&id| seen.insert(id));
                Ok((!ends.is_empty()).then(|| format!("{:#}\n", json!({ "eos_token_id": ends }))))
            }
            _ => tokenizer::file(&self.keys, name),
        }
    }

    pub fn tensors(&self) -> Result<TensorFile> {
        TensorFile::of_gguf(&self.path, self.tensors.clone())
    }
}

fn header(path: &Path) -> Result<Content> {
    let (shown, mut start) = (path.display(), Vec::new());
    let mut file = File::open(path).map_err(Error::io("read", path))?;
    let read = file.by_ref().take(8).read_to_end(&mut start).and_then(|_| file.rewind());
    read.map_err(Error::io("read", path))?;
    ensure!(
        start != b"version ",
        Model,
        "{shown} is a Git LFS pointer, not the model; run `git lfs pull`"
    );
    ensure!(
        start.starts_with(b"GGUF"),
        Model,
        "{shown} is a file; give the folder that holds the model's {CONFIG}, or a GGUF file"
    );
    let cause = match unless_it_panics(|| Content::read(&mut BufReader::new(file))) {
        Some(Ok(content)) => return Ok(content),
        Some(Err(cause)) => first_line(&cause),
        None => "its header makes no sense".into(),
    };
    Err(match cause.strip_prefix("unknown dtype for tensor ") {
        Some(number) => error!(
            Model,
            "{shown} has tensors of llama.cpp's type {number}, which cannot be read here; take a file without IQ, TQ or FP4 types, such as Q4_K_M or Q8_0"
        ),
        None => error!(Model, "{shown} is damaged or cut short: {cause}"),
    })
}

/// candle's errors may go on with a backtrace.
fn first_line(cause: &candle_core::Error) -> String {
    cause.to_string().lines().next().unwrap_or_default().into()
}

impl fmt::Debug for GgufSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}
