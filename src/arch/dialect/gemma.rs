//! The Gemmas in llama.cpp, which takes much about them for granted.

use candle_core::quantized::gguf_file::Value;

use super::limits::{Gguf, Head, Windows, first_of};
use super::terms::{Settings, is_sliding, size, window};
use crate::arch::rope::Scaling;
use crate::arch::spec::{HeadSpec, KeyValues, Spec};
use crate::engine::kernels::activation::Function;
use crate::json::Json;

const FINAL_CAP: &str = "final_logit_softcapping";
const WINDOWLESS: &str = "models without a `sliding_window`";

pub(in crate::arch) const GEMMA2: Gguf = Gguf {
    architecture: "gemma2",
    head: Head::Tied,
    windows: Windows::Periodic(2),
    lacks: |spec| {
        let is_uncapped = caps(spec).len() < 2;
        let lacking = [
            (is_uncapped, "models without `attn_logit_softcapping` or `final_logit_softcapping`"),
            (window(spec).is_none(), WINDOWLESS),
        ];
        first_of(lacking).or(lacks_scale(spec, "gemma2"))
    },
    ..GEMMA3
};

pub(in crate::arch) const GEMMA3: Gguf = Gguf {
    activation: (Function::GeluTanh, "any `hidden_activation` but gelu_pytorch_tanh"),
    has_head_size: true,
    windows: Windows::Periodic(6),
    settings: |spec, _| caps(spec),
    lacks: |spec| lacks_yarn(spec).or(lacks_scale(spec, "gemma3")),
    ..Gguf::named("gemma3")
};

pub(in crate::arch) const GEMMA4: Gguf = Gguf {
    architecture: "gemma4",
    windows: Windows::Listed,
    has_rope_factors: true,
    settings: settings_of_gemma4,
    lacks: lacks_of_gemma4,
    ..GEMMA3
};

fn caps(spec: &Spec) -> Settings {
    let scores = spec.attentions().find_map(|it| it.heads.softcap);
    let mut all = Vec::from_iter(scores.map(|cap| ("attn_logit_softcapping", Value::F32(cap))));
    if let HeadSpec::LanguageModel { softcap: Some(cap), .. } = spec.head {
        all.push((FINAL_CAP, Value::F32(cap)));
    }
    all
}

/// No file holds the scale of the scores. llama.cpp knows the 27B model, which has another than the
/// rest, by its number of blocks.
pub(in crate::arch) fn blocks_of_27b(architecture: &str) -> usize {
    if architecture == "gemma2" { 46 } else { 62 }
}

fn lacks_scale(spec: &Spec, architecture: &str) -> Option<&'static str> {
    let heads = spec.attentions().next()?.heads;
    let is_largest = spec.blocks.len() == blocks_of_27b(architecture);
    let scalar = if is_largest { spec.hidden_size / heads.num_heads } else { heads.head_dim };
    let differs = (heads.scale * (scalar as f32).sqrt() - 1.0).abs() > 1e-6;
    differs.then_some("this `query_pre_attn_scalar`")
}

/// Its gain would reach the blocks with a window too.
fn lacks_yarn(spec: &Spec) -> Option<&'static str> {
    let mut ropes = spec.attentions().flat_map(|it| &it.rope);
    ropes.any(|rope| matches!(rope.scaling, Scaling::Yarn { .. })).then_some("YaRN")
}

/// The blocks that have keys and values of their own.
fn owners(spec: &Spec) -> usize {
    spec.attentions().take_while(|it| !matches!(it.key_values, KeyValues::Shared(_))).count()
}

fn settings_of_gemma4(spec: &Spec, _: &Json) -> Settings {
    vec![
        // Without the key, llama.cpp would cap the logits at 30.
        caps(spec).pop().unwrap_or((FINAL_CAP, Value::F32(0.0))),
        ("attention.shared_kv_layers", size(spec.blocks.len() - owners(spec))),
        ("embedding_length_per_layer_input", size(spec.gemma4.map_or(0, |it| it.per_layer_size))),
    ]
}

fn lacks_of_gemma4(spec: &Spec) -> Option<&'static str> {
    let borrows_otherwise = spec.attentions().any(|it| match it.key_values {
        KeyValues::Shared(owner) => owner + 1 + usize::from(is_sliding(it)) != owners(spec),
        _ => false,
    });
    let rows = spec.gemma4.filter(|own| own.per_layer_size > 0).map(|own| own.per_layer_vocab_size);
    let lacking = first_of([
        (window(spec).is_none(), WINDOWLESS),
        (
            borrows_otherwise,
            "`num_kv_shared_layers` that do not follow a layer with a window and then one without",
        ),
        (
            rows.is_some_and(|rows| rows != spec.embeddings.vocab_size),
            "a `vocab_size_per_layer_input` other than `vocab_size`",
        ),
    ]);
    lacking.or(lacks_yarn(spec))
}
