//! ModernBERT: an encoder with a decoder's parts. It has RoPE, norms before its branches, a gated
//! MLP, and a window to both sides in most blocks. Its `mlp_dropout` acts on the MLP's output here,
//! and in transformers before the MLP's last layer.

use super::bert::{self, BERT};
use super::family::{Family, TokenizerClass};
use super::names::Names;
use super::reader::{Reader, positive, token_ids};
use super::rope::{self, FULL, SLIDING};
use super::spec::*;
use crate::engine::kernels::attention::AttnMask;
use crate::error::Result;

pub(super) const MODERNBERT: Family = Family {
    model_type: "modernbert",
    title: "ModernBERT",
    computes_as: "modernbert",
    names: &Names {
        prefix: "model.",
        tokens: "embeddings.tok_embeddings",
        embedding_norm: "embeddings.norm",
        blocks: "layers",
        final_norm: "final_norm",
        attention_norm: "attn_norm",
        qkv: &["attn.Wqkv"],
        attention_output: "attn.Wo",
        mlp_norm: "mlp_norm",
        mlp_inputs: &["mlp.Wi"],
        mlp_output: "mlp.Wo",
        pooler: "head.dense",
        ..bert::NAMES
    },
    default_targets: &["Wqkv"],
    tokenizer: TokenizerClass::Default(TokenizerClass::GENERIC),
    defaults: r#"{"pad_token_id": 50283, "max_position_embeddings": 8192}"#,
    read,
    ..BERT
};

fn read(config: &mut Reader<'_>) -> Result<Spec> {
    const HEADS: &str = "num_attention_heads";
    let (json, hidden_size) = (config.json, config.size("hidden_size", 768)?);
    let num_heads = config.count(HEADS, 12)?;
    let head_dim = config.divide(("hidden_size", hidden_size), (HEADS, num_heads))?;
    let epsilon = config.number("norm_eps", 1e-5)?;
    let norm = match config.flag("norm_bias", false)? {
        true => NormSpec::Layer { epsilon },
        false => NormSpec::Centered { epsilon },
    };

    let local = positive(json, "local_rope_theta", Some(10_000.0))?;
    let [mut global, mut local] = rope::Settings::by_layer_type(config, local)?;
    let theta = positive(json, "global_rope_theta", Some(160_000.0))?;
    global.json.fields.entry("rope_theta").or_insert(theta.into());
    local.json.fields.extend(json.object("rope_scaling")?.into_iter().flat_map(|it| it.fields));
    let ropes = [global.read(config, head_dim)?, local.read(config, head_dim)?];
    let masks = [AttnMask::Full, AttnMask::Around(config.count("local_attention", 128)? / 2)];
    let windows = has_windows(config)?;

    let (bias, dropout) =
        (config.flag("attention_bias", false)?, config.dropout("attention_dropout", 0.0)?);
    let mlp = MlpSpec {
        intermediate_size: config.size("intermediate_size", 1152)?,
        activation: config.activation("hidden_activation", "gelu")?,
        gated: true,
        bias: config.flag("mlp_bias", false)?,
        experts: None,
    };
    let branches = BranchSpec {
        norm,
        pre_norm: true,
        scale: 1.0,
        dropout: config.dropout("mlp_dropout", 0.0)?,
    };
    let block = |kind: usize| BlockSpec {
        mixer: MixerSpec::Attention(AttentionSpec {
            rope: Some(ropes[kind].clone()),
            qkv_bias: bias,
            output_bias: bias,
            dropout,
            output_dropout: Some(dropout),
            ..AttentionSpec::new(num_heads, num_heads, head_dim, masks[kind])
        }),
        mlp,
        branches,
    };
    let blocks = windows.into_iter().map(usize::from).map(block).collect();
    let embeddings = EmbeddingSpec {
        padding: token_ids(json, "pad_token_id")?.first().copied(),
        dropout: config.dropout("embedding_dropout", 0.0)?,
        ..EmbeddingSpec::new(config.size("vocab_size", 50_368)?, hidden_size)
    };
    let spec = Spec::new(hidden_size, embeddings, blocks, norm, HeadSpec::Pooler(head(config)?));
    Ok(Spec { skips_first_norm: true, ..spec })
}

/// For each block.
fn has_windows(config: &mut Reader<'_>) -> Result<Vec<bool>> {
    let count = config.blocks("num_hidden_layers", 22)?;
    let period = config.size("global_attn_every_n_layers", 3)?;
    let windows: Vec<_> = match config.json.get::<Vec<String>>("layer_types")? {
        None => (0..count).map(|index| index % period > 0).collect(),
        Some(kinds)
            if kinds.len() == count && kinds.iter().all(|it| it == FULL || it == SLIDING) =>
        {
            kinds.iter().map(|kind| kind == SLIDING).collect()
        }
        Some(_) => {
            let what = format!("`layer_types` must have {count} entries, each {FULL} or {SLIDING}");
            return Err(config.json.error(what));
        }
    };
    config.maths.set_all("full_attention", (0..count).filter(|&index| !windows[index]));
    Ok(windows)
}

fn head(config: &mut Reader<'_>) -> Result<PoolerSpec> {
    let pooling = config.json.get_or("classifier_pooling", "cls".to_owned())?;
    if !["cls", "mean"].contains(&&*pooling) {
        let what = format!("`classifier_pooling` is `{pooling}`, not cls or mean");
        config.refuse(config.json.error(what))?;
    }
    config.maths.set("classifier_pooling", &pooling);
    let dropout = config.dropout("classifier_dropout", 0.0)?;
    let activation = config.activation("classifier_activation", "gelu")?;
    Ok(PoolerSpec {
        bias: config.flag("classifier_bias", false)?,
        takes_mean: pooling == "mean",
        norm: Some("head.norm"),
        ..PoolerSpec::new(activation, [0.0, dropout], dropout)
    })
}
