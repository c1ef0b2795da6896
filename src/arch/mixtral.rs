//! Mixtral: Mistral with experts.

use super::experts;
use super::family::Family;
use super::llama;
use super::mistral::MISTRAL;
use super::names::Names;
use super::reader::Reader;
use super::spec::Spec;
use crate::error::Result;

pub(super) const MIXTRAL: Family = Family {
    model_type: "mixtral",
    title: "Mixtral",
    computes_as: "mixtral",
    names: &Names { router: "mlp.gate", ..llama::NAMES },
    defaults: r#"{"intermediate_size": 14336, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072, "sliding_window": null, "rope_theta": 1e6}"#,
    read,
    ..MISTRAL
};

fn read(config: &mut Reader<'_>) -> Result<Spec> {
    config.refuse_keys(&["layer_types"])?;
    let spec = (MISTRAL.read)(config)?;
    Ok(experts::everywhere(spec, experts::read(config, [8, 2])?, None))
}
