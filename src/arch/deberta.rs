//! DeBERTa v2 and v3, whose attention also weighs the distance between two tokens.

use super::bert::{self, BERT, Defaults};
use super::family::{Family, TokenizerClass};
use super::names::Names;
use super::reader::Reader;
use super::spec::{PoolerSpec, RelativeSpec, Spec};
use crate::error::Result;

pub(super) const DEBERTA: Family = Family {
    model_type: "deberta-v2",
    title: "DeBERTa v2 and v3",
    computes_as: "deberta-v2",
    names: &Names {
        prefix: "deberta.",
        qkv: &["attention.self.query_proj", "attention.self.key_proj", "attention.self.value_proj"],
        pooler: "pooler.dense",
        ..bert::NAMES
    },
    default_targets: &["query_proj", "value_proj"],
    tokenizer: TokenizerClass::Default("DebertaV2Tokenizer"),
    read,
    ..BERT
};

const DEFAULTS: Defaults = Defaults {
    vocab_size: 128_100,
    hidden_size: 1536,
    layers_and_heads: 24,
    token_types: 0,
    epsilon: 1e-7,
    padding: 0,
};

fn read(config: &mut Reader<'_>) -> Result<Spec> {
    let json = config.json;
    let mut spec = bert::read_encoder(config, DEFAULTS, |config, usual| {
        let dropouts =
            [config.dropout("pooler_dropout", 0.0)?, config.dropout("cls_dropout", usual)?];
        Ok(PoolerSpec::new(config.activation("pooler_hidden_act", "gelu")?, dropouts, usual))
    })?;
    spec.embeddings.size = config.size("embedding_size", spec.hidden_size)?;
    if !config.flag("position_biased_input", true)? {
        spec.embeddings.positions = None;
    }

    let listed = json.list::<String>("pos_att_type")?.join("|").to_lowercase();
    let is_listed = |term: &&str| listed.split('|').any(|other| other.trim() == *term);
    let terms = Vec::from_iter(["c2p", "p2c"].into_iter().filter(is_listed));
    config.maths.set_all("pos_att_type", &terms);
    for attention in spec.attentions_mut() {
        let heads = &mut attention.heads;
        heads.scale = ((heads.head_dim * (1 + terms.len())) as f32).sqrt().recip();
    }
    let norm = json.get_or("norm_rel_ebd", String::new())?;
    let has_norm = norm.to_lowercase().contains("layer_norm");
    spec.deberta.has_relative_norm = has_norm;
    if config.flag("relative_attention", false)? {
        let positions = config.size("max_position_embeddings", 512)?;
        let relative = RelativeSpec {
            p2c: terms.contains(&"p2c"),
            c2p: terms.contains(&"c2p"),
            shares_projections: config.flag("share_att_key", false)?,
            max_distance: optional_size(config, "max_relative_positions")?.unwrap_or(positions),
            buckets: optional_size(config, "position_buckets")?,
        };
        config.maths.set("max_relative_positions", relative.max_distance);
        config.maths.set_all("position_buckets", relative.buckets);
        config.maths.set_all("norm_rel_ebd", has_norm.then_some("layer_norm"));
        spec.deberta.relative = Some(relative);
    }

    let kernel_size = optional_size(config, "conv_kernel_size")?;
    config.maths.set_all("conv_kernel_size", kernel_size);
    if let Some(size) = kernel_size {
        if size.is_multiple_of(2) || json.get_or("conv_groups", 1)? != 1 {
            config.refuse(json.error("`conv_kernel_size` must be odd, and `conv_groups` 1"))?;
        }
        spec.deberta.convolution = Some((size, config.activation("conv_act", "tanh")?));
    }
    Ok(spec)
}

/// These configs write 0 or -1 for "none".
fn optional_size(config: &Reader<'_>, key: &str) -> Result<Option<usize>> {
    (config.json.get_or(key, 0_i64)? > 0).then(|| config.size(key, 1)).transpose()
}
