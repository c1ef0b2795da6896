//! A decoder as llama.cpp's files describe it: its settings, and its tensors' names.

use candle_core::quantized::gguf_file::Value;

use super::architecture::{Architecture, model_type, model_types, text_config};
use super::facts::context_length;
use super::family::Gguf;
use super::names::{HEAD, LinearSpec};
use super::rope::{Scaling, rope_frequencies};
use super::spec::{BlockSpec, HeadSpec, NormSpec, Spec};
use crate::engine::kernels::attention::AttnMask;
use crate::error::{Error, Result};
use crate::json::Json;

/// What transformers takes for a config that names no context.
const CONTEXT: usize = 2048;

pub(crate) struct GgufModel {
    pub architecture: &'static str,
    /// Each key begins with the architecture's name.
    pub settings: Vec<(String, Value)>,
    /// The head is last, even if it is tied.
    pub weights: Vec<GgufWeight>,
    /// What each frequency of RoPE is divided by, if that is not one number.
    pub rope_factors: Option<Vec<f32>>,
    /// The sliding window, if the context had to be cut to it.
    pub window: Option<usize>,
    /// The body's place in the task model, which files may leave out.
    pub prefix: &'static str,
    pub spec: Spec,
}

pub(crate) struct GgufWeight {
    /// In the checkpoint, with `.weight` or `.bias`.
    pub source: String,
    /// llama.cpp's name for its layer, such as `attn_q`.
    pub layer: &'static str,
    pub block: Option<usize>,
    pub is_bias: bool,
    /// `[out, in]` for a matrix.
    pub shape: Vec<usize>,
    /// As [`Gguf::interleaved`].
    pub interleaved: Option<usize>,
}

impl GgufWeight {
    pub fn name(&self) -> String {
        let block = self.block.map(|index| format!("blk.{index}.")).unwrap_or_default();
        format!("{block}{}.{}", self.layer, if self.is_bias { "bias" } else { "weight" })
    }
}

impl Gguf {
    /// The size of a head, if llama.cpp interleaves the two halves of each in this layer, for RoPE.
    pub fn interleaved(&self, layer: &str, block: &BlockSpec) -> Option<usize> {
        let is_rotated = ["attn_q", "attn_k"].contains(&layer);
        block
            .attention()
            .filter(|_| self.interleaves_heads && is_rotated)
            .map(|it| it.heads.head_dim)
    }
}

/// `rows` of `width` items each, with the two halves of each head of `size` rows interleaved.
pub(crate) fn interleave<T: Copy>(rows: &[T], width: usize, size: usize) -> Vec<T> {
    let source = |row: usize| row / size * size + row % size / 2 + row % 2 * (size / 2);
    (0..rows.len() / width).flat_map(|row| &rows[source(row) * width..][..width]).copied().collect()
}

pub(crate) fn not_exportable(json: &Json) -> Error {
    let (name, known) = (model_type(json), model_types(|one| one.exports_to_gguf));
    json.error(format!("the architecture `{name}` cannot be exported; {known} can"))
}

impl GgufModel {
    /// Refuses a config that llama.cpp would read as another model.
    pub fn of(json: &Json) -> Result<Self> {
        let gguf = Architecture::describe(json)?.and_then(|model| model.family.gguf);
        let gguf @ Gguf { architecture, .. } = gguf.ok_or_else(|| not_exportable(json))?;
        let model = Architecture::to_run(json, Some(0.0))?;
        let refusal = |what: &str| json.error(format!("llama.cpp's `{architecture}` lacks {what}"));
        let (spec, block) = (&model.spec, &model.spec.blocks[0]);
        if let Some(what) = (gguf.lacks)(spec) {
            return Err(refusal(what));
        }

        let windows = spec.attentions().filter_map(|attention| match attention.heads.attn_mask {
            AttnMask::Sliding(size) => Some(size),
            _ => None,
        });
        let context =
            spec.embeddings.positions.or(context_length(&text_config(json)?)?).unwrap_or(CONTEXT);
        // llama.cpp has no window for these families. Within it, there is no difference.
        let window = windows.min().filter(|&size| size < context);
        let attention =
            spec.attentions().next().ok_or_else(|| refusal("models without attention"))?;
        let (heads, size) = (attention.heads, |size: usize| Value::U32(size as u32));
        let mut settings = vec![
            ("vocab_size", size(spec.embeddings.vocab_size)),
            ("context_length", size(window.unwrap_or(context))),
            ("embedding_length", size(spec.hidden_size)),
            ("block_count", size(spec.blocks.len())),
            ("feed_forward_length", size(block.mlp.intermediate_size)),
            ("attention.head_count", size(heads.num_heads)),
            ("attention.head_count_kv", size(heads.num_kv_heads)),
            ("attention.key_length", size(heads.head_dim)),
            ("attention.value_length", size(heads.head_dim)),
            match spec.norm {
                NormSpec::Layer { epsilon } => {
                    ("attention.layer_norm_epsilon", Value::F32(epsilon as f32))
                }
                NormSpec::Rms { epsilon } | NormSpec::ZeroCentered { epsilon } => {
                    ("attention.layer_norm_rms_epsilon", Value::F32(epsilon as f32))
                }
            },
        ];
        if let (true, HeadSpec::LanguageModel { logit_scale, .. }) = (gguf.has_scales, spec.head) {
            settings.extend([
                ("embedding_scale", Value::F32(spec.embeddings.scale)),
                ("attention.scale", Value::F32(heads.scale)),
                ("residual_scale", Value::F32(block.branches.scale)),
                ("logit_scale", Value::F32(logit_scale.recip())),
            ]);
        }

        let mut rope_factors = None;
        if let Some(rope) = &attention.rope {
            let (theta, frequencies) = (rope.theta, &rope.frequencies);
            if !matches!(rope.scaling, Scaling::Fixed) {
                return Err(refusal("this scaling of RoPE"));
            }
            settings.push(("rope.dimension_count", size(heads.head_dim)));
            settings.push(("rope.freq_base", Value::F32(theta)));
            let plain = rope_frequencies(theta, heads.head_dim);
            let factors = Vec::from_iter(plain.zip(&**frequencies).map(|(plain, own)| plain / own));
            if factors.iter().any(|factor| (factor / factors[0] - 1.0).abs() > 1e-6) {
                if !gguf.has_rope_factors {
                    return Err(refusal("Llama 3's scaling of RoPE"));
                }
                rope_factors = Some(factors);
            } else if factors[0] != 1.0 {
                settings.push(("rope.scaling.type", Value::String("linear".into())));
                settings.push(("rope.scaling.factor", Value::F32(factors[0])));
            }
        }
        let keyed = |(key, value)| (format!("{architecture}.{key}"), value);
        Ok(Self {
            architecture,
            settings: settings.into_iter().map(keyed).collect(),
            weights: weights(&model, gguf),
            rope_factors,
            window,
            prefix: model.names.prefix,
            spec: model.spec,
        })
    }
}

fn weights(model: &Architecture, gguf: Gguf) -> Vec<GgufWeight> {
    let (names, spec, mut all) = (model.names, &model.spec, Vec::new());
    let mut add = |path: String, layer, block: Option<usize>, shape: &[usize], has_bias: bool| {
        let interleaved = block.and_then(|index| gguf.interleaved(layer, &spec.blocks[index]));
        for (part, is_bias) in
            [("weight", false)].into_iter().chain(has_bias.then_some(("bias", true)))
        {
            let (source, shape) =
                (format!("{path}.{part}"), if is_bias { &shape[..1] } else { shape });
            all.push(GgufWeight {
                source,
                layer,
                block,
                is_bias,
                shape: shape.into(),
                interleaved,
            });
        }
    };
    let (hidden, table) = (spec.hidden_size, [spec.embeddings.vocab_size, spec.hidden_size]);
    let norms_have_biases = matches!(spec.norm, NormSpec::Layer { .. });
    add(names.path(names.tokens), "token_embd", None, &table, false);
    if let Some(rows) = spec.embeddings.positions {
        add(names.path(names.positions), "position_embd", None, &[rows, hidden], false);
    }
    for (index, block) in spec.blocks.iter().enumerate() {
        let (path, at) = (|name| format!("{}.{name}", names.block_path(index)), Some(index));
        let norms = [(names.attention_norm, "attn_norm"), (names.mlp_norm, "ffn_norm")];
        for ((norm, layer), (inputs, output)) in norms.into_iter().zip(names.linears(block, hidden))
        {
            add(path(norm), layer, at, &[hidden], norms_have_biases);
            for LinearSpec { name, gguf_name, inputs, outputs, bias } in
                inputs.into_iter().chain([output])
            {
                add(path(name), gguf_name, at, &[outputs, inputs], bias);
            }
        }
        let widths = block.attention().map(|it| it.norm_widths()).unwrap_or_default();
        for ((norm, layer), width) in
            names.qk_norms.into_iter().zip(["attn_q_norm", "attn_k_norm"]).zip(widths)
        {
            add(path(norm), layer, at, &[width], false);
        }
    }
    add(names.path(names.final_norm), "output_norm", None, &[hidden], norms_have_biases);
    add(HEAD.into(), "output", None, &table, false);
    all
}
