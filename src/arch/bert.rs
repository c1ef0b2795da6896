//! BERT, and RoBERTa, which differs in its positions and its head.

use super::family::{Family, TokenizerClass};
use super::names::Names;
use super::reader::{Reader, token_ids};
use super::spec::*;
use crate::engine::kernels::activation::Function;
use crate::engine::kernels::attention::AttnMask;
use crate::error::Result;

pub(super) const BERT: Family = Family {
    model_type: "bert",
    title: "BERT",
    computes_as: "bert",
    is_encoder: true,
    names: &NAMES,
    default_targets: &["query", "value"],
    tokenizer: TokenizerClass::Default("BertTokenizer"),
    gguf: None,
    read: read_bert,
    defaults: "{}",
    varies_by_layer: false,
    complete_config: |_| {},
};

pub(super) const ROBERTA: Family = Family {
    model_type: "roberta",
    title: "RoBERTa",
    computes_as: "roberta",
    names: &Names {
        prefix: "roberta.",
        pooler: "classifier.dense",
        classifier: "classifier.out_proj",
        ..NAMES
    },
    tokenizer: TokenizerClass::Default("RobertaTokenizer"),
    read: read_roberta,
    ..BERT
};

pub(super) const XLM_ROBERTA: Family = Family {
    model_type: "xlm-roberta",
    title: "XLM-RoBERTa",
    tokenizer: TokenizerClass::Default("XLMRobertaTokenizer"),
    ..ROBERTA
};

pub(super) const NAMES: Names = Names {
    prefix: "bert.",
    tokens: "embeddings.word_embeddings",
    positions: "embeddings.position_embeddings",
    token_types: "embeddings.token_type_embeddings",
    embedding_projection: "embeddings.embed_proj",
    embedding_norm: "embeddings.LayerNorm",
    blocks: "encoder.layer",
    final_norm: "",
    attention_norm: "attention.output.LayerNorm",
    qkv: &["attention.self.query", "attention.self.key", "attention.self.value"],
    qk_norms: ["", ""],
    attention_output: "attention.output.dense",
    mlp_norm: "output.LayerNorm",
    mlp_inputs: &["intermediate.dense"],
    mlp_output: "output.dense",
    router: "",
    output_norms: ["", ""],
    pooler: "bert.pooler.dense",
    classifier: "classifier",
    is_conv1d: false,
    has_transposed_experts: false,
    buffers: &["_ids"],
};

/// What transformers takes for keys that an encoder's config leaves out.
pub(super) struct Defaults {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub layers_and_heads: usize,
    pub token_types: usize,
    pub epsilon: f64,
    pub padding: u32,
}

pub(super) const DEFAULTS: Defaults = Defaults {
    vocab_size: 30_522,
    hidden_size: 768,
    layers_and_heads: 12,
    token_types: 2,
    epsilon: 1e-12,
    padding: 0,
};

fn read_bert(config: &mut Reader<'_>) -> Result<Spec> {
    require_absolute_positions(config)?;
    read_encoder(config, DEFAULTS, |config, usual| {
        let dropout = config.dropout("classifier_dropout", usual)?;
        Ok(PoolerSpec::new(Function::Tanh, [0.0, dropout], dropout))
    })
}

fn read_roberta(config: &mut Reader<'_>) -> Result<Spec> {
    require_absolute_positions(config)?;
    let defaults = Defaults { vocab_size: 50_265, padding: 1, ..DEFAULTS };
    let mut spec = read_encoder(config, defaults, |config, usual| {
        let dropout = config.dropout("classifier_dropout", usual)?;
        Ok(PoolerSpec::new(Function::Tanh, [dropout; 2], dropout))
    })?;
    let padding = spec.embeddings.padding.unwrap_or(1);
    config.maths.set("pad_token_id", padding);
    spec.embeddings.positions_after = Some(padding);
    Ok(spec)
}

fn require_absolute_positions(config: &mut Reader<'_>) -> Result<()> {
    const KEY: &str = "position_embedding_type";
    let kind = config.json.get_or(KEY, "absolute".to_owned())?;
    config.maths.set(KEY, &kind);
    if kind == "absolute" {
        return Ok(());
    }
    config.refuse(config.json.error(format!("`{KEY}` is `{kind}`; only absolute is supported")))
}

/// What the encoders' configs spell alike. `head` gets the dropout of the hidden states.
pub(super) fn read_encoder(
    config: &mut Reader<'_>,
    defaults: Defaults,
    head: fn(&mut Reader<'_>, f64) -> Result<PoolerSpec>,
) -> Result<Spec> {
    const HEADS: &str = "num_attention_heads";
    config.refuse_keys(&["is_decoder", "add_cross_attention", "pruned_heads"])?;
    config.flag("is_decoder", false)?;
    let hidden_size = config.size("hidden_size", defaults.hidden_size)?;
    let num_heads = config.count(HEADS, defaults.layers_and_heads)?;
    let usual = config.divide(("hidden_size", hidden_size), (HEADS, num_heads))?;
    let head_dim = config.size("attention_head_size", usual)?;
    let norm = NormSpec::Layer { epsilon: config.number("layer_norm_eps", defaults.epsilon)? };
    let dropout = config.dropout("hidden_dropout_prob", 0.1)?;
    let block = BlockSpec {
        mixer: MixerSpec::Attention(AttentionSpec {
            dropout: config.dropout("attention_probs_dropout_prob", 0.1)?,
            ..AttentionSpec::new(num_heads, num_heads, head_dim, AttnMask::Full)
        }),
        mlp: MlpSpec {
            intermediate_size: config.size("intermediate_size", 4 * defaults.hidden_size)?,
            activation: config.activation("hidden_act", "gelu")?,
            gated: false,
            bias: true,
            experts: None,
        },
        branches: BranchSpec { norm, pre_norm: false, scale: 1.0, dropout },
    };
    let blocks = vec![block; config.blocks("num_hidden_layers", defaults.layers_and_heads)?];
    let embeddings = EmbeddingSpec {
        padding: match config.json.fields.contains_key("pad_token_id") {
            true => token_ids(config.json, "pad_token_id")?.first().copied(),
            false => Some(defaults.padding),
        },
        positions: Some(config.size("max_position_embeddings", 512)?),
        token_types: config.json.get_or("type_vocab_size", defaults.token_types)?,
        dropout,
        ..EmbeddingSpec::new(config.size("vocab_size", defaults.vocab_size)?, hidden_size)
    };
    let head = HeadSpec::Pooler(head(config, dropout)?);
    Ok(Spec::new(hidden_size, embeddings, blocks, norm, head))
}
