//! GPT-2.

use super::dialect::{Biases, Gguf};
use super::family::{Family, TokenizerClass};
use super::names::Names;
use super::reader::Reader;
use super::spec::*;
use crate::engine::kernels::activation::Function;
use crate::engine::kernels::attention::AttnMask;
use crate::error::Result;

pub(super) const GPT2: Family = Family {
    model_type: "gpt2",
    title: "GPT-2",
    computes_as: "gpt2",
    is_encoder: false,
    names: &NAMES,
    default_targets: &["c_attn"],
    tokenizer: TokenizerClass::Default("GPT2Tokenizer"),
    gguf: Some(Gguf {
        activation: (Function::GeluTanh, "any `activation_function` but gelu_new"),
        biases: Biases::All,
        lacks,
        ..Gguf::named("gpt2")
    }),
    read,
    defaults: "{}",
    varies_by_layer: false,
    complete_config: |_| {},
};

const NAMES: Names = Names {
    prefix: "transformer.",
    tokens: "wte",
    positions: "wpe",
    token_types: "",
    embedding_projection: "",
    embedding_norm: "",
    blocks: "h",
    final_norm: "ln_f",
    attention_norm: "ln_1",
    qkv: &["attn.c_attn"],
    qk_norms: ["", ""],
    attention_output: "attn.c_proj",
    mlp_norm: "ln_2",
    mlp_inputs: &["mlp.c_fc"],
    mlp_output: "mlp.c_proj",
    router: "",
    output_norms: ["", ""],
    pooler: "",
    classifier: "score",
    is_conv1d: true,
    has_transposed_experts: false,
    buffers: &[".attn.bias", ".attn.masked_bias"],
};

fn read(config: &mut Reader<'_>) -> Result<Spec> {
    config.refuse_keys(&["add_cross_attention", "pruned_heads"])?;
    // transformers also accepts the names that other architectures use, and prefers them.
    let json = config.json;
    let key = |own, alias| if json.is_set(alias) { alias } else { own };
    let hidden_size = config.size(key("n_embd", "hidden_size"), 768)?;
    let num_heads = config.size(key("n_head", "num_attention_heads"), 12)?;
    let count = config.blocks(key("n_layer", "num_hidden_layers"), 12)?;
    config.maths.set("n_head", num_heads);
    config.maths.set("n_layer", count);
    let head_dim = config.divide(("n_embd", hidden_size), ("n_head", num_heads))?;

    let mut attention = AttentionSpec::new(num_heads, num_heads, head_dim, AttnMask::Causal);
    attention.dropout = config.dropout("attn_pdrop", 0.1)?;
    if !config.flag("scale_attn_weights", true)? {
        attention.heads.scale = 1.0;
    }
    let mlp = MlpSpec {
        intermediate_size: config.size("n_inner", 4 * hidden_size)?,
        activation: config.activation("activation_function", "gelu_new")?,
        gated: false,
        bias: true,
        experts: None,
    };
    let norm = NormSpec::Layer { epsilon: config.number("layer_norm_epsilon", 1e-5)? };
    let dropout = config.dropout("resid_pdrop", 0.1)?;
    let branches = BranchSpec { norm, pre_norm: true, scale: 1.0, dropout };
    let mut blocks =
        vec![BlockSpec { mixer: MixerSpec::Attention(attention), mlp, branches }; count];
    if config.flag("scale_attn_by_inverse_layer_idx", false)? {
        for (index, attention) in blocks.iter_mut().filter_map(BlockSpec::attention_mut).enumerate()
        {
            attention.heads.scale /= (index + 1) as f32;
        }
    }

    let embeddings = EmbeddingSpec {
        positions: Some(config.size(key("n_positions", "max_position_embeddings"), 1024)?),
        dropout: config.dropout("embd_pdrop", 0.1)?,
        ..EmbeddingSpec::new(config.size("vocab_size", 50_257)?, hidden_size)
    };
    let tied = json.get_or("tie_word_embeddings", true)?;
    let head = HeadSpec::language_model(tied);
    Ok(Spec::new(hidden_size, embeddings, blocks, norm, head))
}

/// In llama.cpp.
fn lacks(spec: &Spec) -> Option<&'static str> {
    let mut heads = spec.attentions().map(|attention| attention.heads);
    heads
        .any(|heads| heads.scale != (heads.head_dim as f32).sqrt().recip())
        .then_some("the options `scale_attn_weights` and `scale_attn_by_inverse_layer_idx`")
}
