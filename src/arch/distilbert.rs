//! DistilBERT: BERT under other names, without types of tokens, and with a head of its own.

use super::bert::{self, BERT};
use super::family::Family;
use super::names::Names;
use super::reader::{Reader, token_ids};
use super::spec::*;
use crate::engine::kernels::activation::Function;
use crate::engine::kernels::attention::AttnMask;
use crate::error::Result;

pub(super) const DISTILBERT: Family = Family {
    model_type: "distilbert",
    title: "DistilBERT",
    computes_as: "distilbert",
    names: &Names {
        prefix: "distilbert.",
        blocks: "transformer.layer",
        attention_norm: "sa_layer_norm",
        qkv: &["attention.q_lin", "attention.k_lin", "attention.v_lin"],
        attention_output: "attention.out_lin",
        mlp_norm: "output_layer_norm",
        mlp_inputs: &["ffn.lin1"],
        mlp_output: "ffn.lin2",
        pooler: "pre_classifier",
        ..bert::NAMES
    },
    default_targets: &["q_lin", "v_lin"],
    defaults: r#"{"pad_token_id": 0, "max_position_embeddings": 512}"#,
    read,
    ..BERT
};

fn read(config: &mut Reader<'_>) -> Result<Spec> {
    config.refuse_keys(&["pruned_heads"])?;
    // transformers also accepts the names that BERT uses, and prefers them.
    let json = config.json;
    let key = |own, alias| if json.is_set(alias) { alias } else { own };
    let hidden_size = config.size(key("dim", "hidden_size"), 768)?;
    let num_heads = config.size(key("n_heads", "num_attention_heads"), 12)?;
    config.maths.set("n_heads", num_heads);
    let head_dim = config.divide(("dim", hidden_size), ("n_heads", num_heads))?;
    let (norm, dropout) = (NormSpec::Layer { epsilon: 1e-12 }, config.dropout("dropout", 0.1)?);
    let block = BlockSpec {
        mixer: MixerSpec::Attention(AttentionSpec {
            dropout: config.dropout("attention_dropout", 0.1)?,
            output_dropout: Some(0.0),
            ..AttentionSpec::new(num_heads, num_heads, head_dim, AttnMask::Full)
        }),
        mlp: MlpSpec {
            intermediate_size: config.size("hidden_dim", 3072)?,
            activation: config.activation("activation", "gelu")?,
            gated: false,
            bias: true,
            experts: None,
        },
        branches: BranchSpec { norm, pre_norm: false, scale: 1.0, dropout },
    };
    let blocks = vec![block; config.blocks(key("n_layers", "num_hidden_layers"), 6)?];
    let embeddings = EmbeddingSpec {
        padding: token_ids(json, "pad_token_id")?.first().copied(),
        positions: Some(config.size("max_position_embeddings", 512)?),
        dropout,
        ..EmbeddingSpec::new(config.size("vocab_size", 30_522)?, hidden_size)
    };
    let dropouts = [0.0, config.dropout("seq_classif_dropout", 0.2)?];
    let head = HeadSpec::Pooler(PoolerSpec::new(Function::Relu, dropouts, dropout));
    Ok(Spec::new(hidden_size, embeddings, blocks, norm, head))
}
