//! Writes an adapter as llama.cpp's LoRA file.

mod layout;

use std::path::Path;

use candle_core::quantized::GgmlDType;
use candle_core::quantized::gguf_file::Value;

use layout::Layout;

use super::{Fingerprint, Reason, Stored};
use crate::arch::GgufWeight;
use crate::arch::Purpose;
use crate::checkpoint::{Checkpoint, GgufTensor, check_gguf_place, write_gguf};
use crate::engine::kernels::transpose;
use crate::error::{Error, Result, error};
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
    let mut stored = Stored::open(adapter)?;
    stored.take_names_of(base)?;
    let stored = stored.without_towers(Some(base))?;
    check_gguf_place(
        file,
        "GGUF adapter",
        |content| matches!(content.metadata.get("general.type"), Some(Value::String(kind)) if kind == "adapter"),
    )?;
    check_expressible(&stored)?;
    let layout = Layout::of(base)?;
    let fitted = stored.fit(layout.bare())?;
    let (plan, starts) = stored.read(fitted, &|index| layout.matrix(base, index))?;

    let (mut tensors, mut adapted) = (Vec::new(), Vec::new());
    for (index, adapter) in lora::adapters(&plan, starts)?.into_iter().enumerate() {
        let (layer, Some(adapter)) = (&layout.layers[index], adapter) else { continue };
        adapted.push(index);
        let path = &layer.path;
        match (adapter.lora.filter(|_| adapter.replacement.is_none()), &layer.weights) {
            (Some(lora), Ok(weights)) => {
                tensors.extend(weights.iter().flat_map(|weight| factors(layer.kind, weight, &lora)))
            }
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
        ("general.architecture", text(layout.architecture)),
        ("general.type", text("adapter")),
        ("adapter.type", text("lora")),
        ("adapter.lora.alpha", Value::F32(0.0)),
    ];
    let (tensors, values): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
    let data = |index: usize| Ok(bytemuck::cast_slice(&values[index]).into());
    let bytes =
        write_gguf(file, &metadata.map(|(key, value)| (key.into(), value)), &tensors, data)?;
    Ok(Exported { architecture: layout.architecture.into(), layers: adapted.len(), bytes })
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
        "{stored} has what a GGUF adapter cannot express: {what}. Merge it into a whole model instead: `export --merged`, or `merge`"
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
    match stored.purpose {
        Purpose::LanguageModel => {}
        Purpose::Embedder => causes.push("pooling for embeddings".into()),
        _ => causes.push("a classifier's head".into()),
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

fn factors(kind: Kind, weight: &GgufWeight, lora: &Lora) -> [(GgufTensor, Vec<f32>); 2] {
    let Update { mut a, mut b, rank, .. } = Update::new(lora, kind);
    if let Some(order) = &weight.rows {
        b = order.rows(&b);
    }
    if let Some(order) = &weight.columns {
        a = order.columns(&a);
    }
    let [inputs, outputs] = [&a, &b].map(|all| all.len() / (kind.count() * rank));
    let mut a_shape = [rank, inputs];
    if kind == Kind::Embedding {
        (a, a_shape) = (transpose(&a, inputs), [inputs, rank]);
    }
    [("a", a, a_shape), ("b", b, [outputs, rank])].map(|(factor, values, shape)| {
        let name = format!("{}.lora_{factor}", weight.name());
        let shape = kind.is_experts().then(|| kind.count()).into_iter().chain(shape).collect();
        (GgufTensor { name, shape, dtype: GgmlDType::F32 }, values)
    })
}
