//! Writes an adapter as llama.cpp's LoRA file.

mod layout;

use std::fs::File;
use std::io::{Cursor, Write};
use std::path::Path;

use candle_core::quantized::gguf_file::{self, Content, Value};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device, Tensor};

use layout::{Layer, Layout};

use super::{Fingerprint, Reason, Stored};
use crate::checkpoint::{Checkpoint, Leftover, Stage, write_synced};
use crate::engine::kernels::transpose;
use crate::error::{Error, Result, ensure, error};
use crate::lora;
use crate::nn::{Kind, Lora, Origin, Update};
use crate::wording::some_of;

/// What [`export_gguf`] wrote.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Exported {
    /// The base model's architecture, as llama.cpp names it.
    pub architecture: String,
    /// The layers that have factors.
    pub layers: usize,
    /// The size of the file.
    pub bytes: usize,
}

/// Writes an adapter from a folder or the hub as a LoRA file for llama.cpp, which applies it to a
/// GGUF conversion of `base`. The base's weights are read only to be compared; a base that has
/// nothing but its config will do.
///
/// # Errors
///
/// The format holds factors and nothing else. An adapter with DoRA, trained biases or modules, new
/// tokens, a classifier's head, or factors on a tied embedding or head is refused with the cause;
/// [`merge`](crate::merge) takes all of these. A file is replaced only if it is a GGUF adapter.
/// Another base than in training is an [`OtherBase`](crate::ErrorKind::OtherBase) error.
pub fn export_gguf(
    base: &Checkpoint,
    adapter: impl AsRef<Path>,
    file: impl AsRef<Path>,
) -> Result<Exported> {
    export(base, adapter.as_ref(), file.as_ref(), true)
}

/// Like [`export_gguf`], but also for other weights or another config than in training.
pub fn export_gguf_on_other_base(
    base: &Checkpoint,
    adapter: impl AsRef<Path>,
    file: impl AsRef<Path>,
) -> Result<Exported> {
    export(base, adapter.as_ref(), file.as_ref(), false)
}

fn export(base: &Checkpoint, adapter: &Path, file: &Path, same_base: bool) -> Result<Exported> {
    let stored = Stored::open(adapter)?;
    check_replaceable(file)?;
    check_expressible(&stored)?;
    let layout = Layout::of(base)?;
    let fitted = stored.fit(layout.bare())?;
    let (plan, starts) = stored.read(fitted, &|index| layout.matrix(base, index))?;

    let (mut tensors, mut adapted) = (Vec::new(), Vec::new());
    for (index, adapter) in lora::adapters(&plan, starts)?.into_iter().enumerate() {
        let (layer, Some(adapter)) = (&layout.layers[index], adapter) else { continue };
        adapted.push(index);
        let path = &layer.path;
        match (adapter.lora.filter(|_| adapter.replacement.is_none()), &layer.name) {
            (Some(lora), Ok(name)) => tensors.extend(factors(layer, name, &lora)?),
            (Some(_), Err(why)) => {
                return Err(refusal(&stored, &format!("factors on `{path}`, {why}")));
            }
            (None, _) => return Err(refusal(&stored, &format!("a changed or resized `{path}`"))),
        }
    }

    if same_base {
        stored.check_base(Some(base), || fingerprint(base, &stored, &layout, &adapted))?;
    }

    // Each layer's scale is in its B. An alpha of 0 tells llama.cpp to add none of its own.
    let text = |text: &str| Value::String(text.into());
    let metadata = [
        ("general.architecture", &text(layout.architecture)),
        ("general.type", &text("adapter")),
        ("adapter.type", &text("lora")),
        ("adapter.lora.alpha", &Value::F32(0.0)),
    ];
    let mut bytes = Cursor::new(Vec::new());
    let named = Vec::from_iter(tensors.iter().map(|(name, tensor)| (&**name, tensor)));
    gguf_file::write(&mut bytes, &metadata, &named)?;
    // candle says version 2. Version 3 differs only in allowing big-endian files.
    let mut bytes = bytes.into_inner();
    bytes[4..8].copy_from_slice(&3_u32.to_le_bytes());
    replace(file, &bytes).map_err(Error::io("write", file))?;
    Ok(Exported {
        architecture: layout.architecture.into(),
        layers: tensors.len() / 2,
        bytes: bytes.len(),
    })
}

/// Of the base's weights, if it has any. `adapted` are the layers with factors.
fn fingerprint(
    base: &Checkpoint,
    stored: &Stored,
    layout: &Layout,
    adapted: &[usize],
) -> Result<Option<Fingerprint>> {
    if !base.has_weights()? {
        return Ok(None);
    } else if stored.is_from_built_in() {
        return stored.whole_fingerprint(base);
    }
    let checksums = adapted.iter().map(|&index| Ok(layout.matrix(base, index)?.checksum()));
    Ok(Some(Fingerprint::of_adapted(&checksums.collect::<Result<_>>()?)))
}

fn refusal(stored: &Stored, what: &str) -> Error {
    error!(
        Adapter,
        "{stored} has what a GGUF adapter cannot express: {what}. Merge it instead, and convert the merged model"
    )
}

fn check_expressible(stored: &Stored) -> Result<()> {
    let tensors = stored.tensors()?;
    let names = |reasons: &[Reason], biases: bool| {
        let found = tensors
            .iter()
            .filter(|one| reasons.contains(&one.reason) && one.name.ends_with(".bias") == biases);
        some_of(found.map(|one| one.name.escape_debug()), ", ")
    };
    let mut causes = Vec::new();
    if stored.json.is_set("use_dora") {
        causes.push("DoRA".into());
    }
    if stored.record.is_classifier(&stored.json)? {
        causes.push("a classifier's head".into());
    }
    if stored.record.origin == Origin::Quantization {
        causes.push("LoftQ's start, which belongs to one quantization".into());
    }
    for (cause, names) in [
        ("trained biases", names(&[Reason::Trained], true)),
        ("fully trained tensors", names(&[Reason::Trained, Reason::NotInBase], false)),
        ("new or trained tokens", names(&[Reason::TokenRows, Reason::Changed], false)),
    ] {
        causes.extend((!names.is_empty()).then(|| format!("{cause} ({names})")));
    }
    if causes.is_empty() { Ok(()) } else { Err(refusal(stored, &causes.join("; "))) }
}

fn factors(layer: &Layer, name: &str, lora: &Lora) -> Result<[(String, QTensor); 2]> {
    let Update { mut a, mut b, rank, .. } = Update::new(lora, layer.kind);
    let (mut a_shape, b_shape) = ((rank, a.len() / rank), (b.len() / rank, rank));
    if layer.kind == Kind::Embedding {
        (a, a_shape) = (transpose(&a, a_shape.1), (a_shape.1, rank));
    }
    if let Some(size) = layer.interleaved {
        let source = |row: usize| row / size * size + row % size / 2 + row % 2 * (size / 2);
        b = (0..b_shape.0).flat_map(|row| &b[source(row) * rank..][..rank]).copied().collect();
    }
    let tensor = |factor, values, shape| -> Result<_> {
        let tensor = Tensor::from_vec(values, shape, &Device::Cpu)?;
        Ok((format!("{name}.weight.lora_{factor}"), QTensor::quantize(&tensor, GgmlDType::F32)?))
    };
    Ok([tensor("a", a, a_shape)?, tensor("b", b, b_shape)?])
}

/// So that a mistyped name cannot cost a model's GGUF file.
fn check_replaceable(file: &Path) -> Result<()> {
    let is_adapter = || {
        let content = Content::read(&mut std::io::BufReader::new(File::open(file).ok()?)).ok()?;
        Some(content.metadata.get("general.type")?.to_string().ok()? == "adapter")
    };
    ensure!(
        !file.exists() || (file.is_file() && is_adapter() == Some(true)),
        Config,
        "{} exists and is no GGUF adapter, so it is not replaced; name another file",
        file.display()
    );
    Ok(())
}

fn replace(file: &Path, bytes: &[u8]) -> std::io::Result<()> {
    const STAGED: &str = "adapter.gguf";
    let folder = std::path::absolute(file)?.with_file_name("");
    // An empty stage may be that of an export which is just starting.
    for leftover in Leftover::all_in(&folder, |name| name == STAGED) {
        if !leftover.is_in_use && !leftover.staged.is_empty() {
            // It is not in the way, and may be another user's.
            let _ = leftover.clear();
        }
    }
    let stage = Stage::new(&folder)?;
    let staged = stage.path().join(STAGED);
    write_synced(&staged, |out| out.write_all(bytes))?;
    std::fs::rename(staged, file)
}
