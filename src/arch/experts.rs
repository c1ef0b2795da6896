//! The keys that all mixtures of experts share.

use super::reader::Reader;
use super::spec::{ExpertsSpec, MlpSpec, Spec};
use crate::error::Result;
use crate::ops::Routing;

/// Far above any model's. A damaged config must not make us allocate for what it claims.
const MAX_EXPERTS: usize = 1 << 16;

/// The defaults are those for the number of experts, and for how many of them a token goes to.
pub(super) fn read(config: &mut Reader<'_>, [count, per_token]: [usize; 2]) -> Result<ExpertsSpec> {
    const PER_TOKEN: &str = "num_experts_per_tok";
    const JITTER: &str = "router_jitter_noise";
    let json = config.json;
    let key = if json.is_set("num_experts") { "num_experts" } else { "num_local_experts" };
    let (experts, per_token) = (config.size(key, count)?, config.count(PER_TOKEN, per_token)?);
    if experts > MAX_EXPERTS {
        return Err(json.error(format!("`{key}` cannot be {experts}")));
    } else if per_token > experts {
        return Err(json.error(format!("`{PER_TOKEN}` ({per_token}) is above `{key}` ({experts})")));
    }
    if json.is_set("output_router_logits") && json.get_or("router_aux_loss_coef", 1e-3)? != 0.0 {
        config.refuse(json.error(
            "`output_router_logits` adds a loss that balances the experts, which candle-tune lacks; set it to false in a copy of the model",
        ))?;
    }
    if json.get_or(JITTER, 0.0)? != 0.0 {
        config.refuse(json.error(format!(
            "`{JITTER}` adds noise in training, which candle-tune lacks; set it to 0 in a copy of the model"
        )))?;
    }
    let routing = Routing { experts, per_token, renormalizes: true };
    Ok(ExpertsSpec { routing, shared_size: None, clamped: None })
}

/// Gives every block these experts. They have the intermediate `size`, or else that of its MLP.
pub(super) fn everywhere(mut spec: Spec, experts: ExpertsSpec, size: Option<usize>) -> Spec {
    for block in &mut spec.blocks {
        let intermediate_size = size.unwrap_or(block.mlp.intermediate_size);
        block.mlp = MlpSpec { intermediate_size, experts: Some(experts), ..block.mlp };
    }
    spec
}
