//! Describes a model's adapter in PEFT's terms.
//!
//! The description comes from the layers themselves, not from the config that made them, so it
//! holds whatever way they were chosen. Only keys that PEFT has long known are written, because
//! older versions and other runtimes stumble on the rest.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::layout::has_own_rows;
use super::read_config::Declared;
use crate::arch::{HEAD, Purpose, TEXT_MODEL, is_multimodal};
use crate::lora::{Bias, Parameter, Plan, PlannedLayer};
use crate::nn::matching::{ends_in, has_part, leaf, root};
use crate::nn::{BIAS, Kind};

pub(super) fn describe(plan: &Plan) -> (Value, Declared) {
    let Plan { settings, layers, info, .. } = plan;
    let mut modules = modules_to_save(plan);
    let bias = bias(plan, &modules);
    modules.retain(|name| info.modules.is_none() || !info.is_classifier(name));
    // For these tasks PEFT takes the head from the file, so it must be there.
    let lacks_head = info.modules.is_none()
        && info
            .classifier
            .as_ref()
            .is_some_and(|([head, _], _)| !modules.iter().any(|it| it == head));
    let mut config = json!({
        "alpha_pattern": patterns(layers, settings.alpha, |layer| layer.alpha),
        "base_model_name_or_path": info.name,
        "bias": match bias {
            Bias::None => "none",
            Bias::All => "all",
            Bias::LoraOnly => "lora_only",
        },
        "fan_in_fan_out": layers.iter().any(|layer| layer.kind == Kind::Conv1D),
        "inference_mode": true,
        "init_lora_weights": true,
        "layers_pattern": null,
        "layers_to_transform": null,
        "lora_alpha": number(settings.alpha),
        "lora_dropout": settings.dropout,
        "modules_to_save": Some(&modules).filter(|modules| !modules.is_empty()),
        "peft_type": "LORA",
        "r": settings.rank,
        "rank_pattern": patterns(layers, settings.rank as f64, |layer| layer.rank as f64),
        "revision": info.revision,
        "target_modules": targets(plan),
        "task_type": info.purpose.filter(|_| !lacks_head).map(Purpose::task_type),
        "use_dora": settings.dora,
        "use_rslora": settings.rslora,
    });
    if layers.iter().any(PlannedLayer::is_parameter) {
        config["target_parameters"] = parameters(plan);
    }
    if let Some(rows) = token_rows(plan) {
        config["trainable_token_indices"] = rows;
    }
    (config, Declared { modules, bias })
}

fn has_towers(plan: &Plan) -> bool {
    plan.info.checkpoint.as_ref().is_some_and(|base| is_multimodal(base.config()))
}

/// The layers whose tensors are all trained fully. PEFT would untie or store twice a matrix that
/// tied layers share, so that is left out here; under its plain name it reaches both.
fn modules_to_save(plan: &Plan) -> Vec<String> {
    let all = &plan.parameters;
    let sharers = |index| all.iter().filter(|other| other.owner() == Some(index)).count();
    let partial = (0..all.len()).filter(|&index| !all[index].is_whole() || sharers(index) != 1);
    let partial: BTreeSet<_> = partial.map(|index| all[index].path.as_str()).collect();
    // Older versions of PEFT match a name in the middle of a part too.
    let is_exact =
        |name: &&str| !partial.iter().any(|path| has_part(path, name) || path.ends_with(name));
    // PEFT cannot load a module that lies within another.
    let is_container = |name: &str| {
        all.iter().any(|other| format!(".{}", other.path).contains(&format!(".{name}.")))
    };
    let name = |path: &str| match root(path) {
        head if plan.info.is_classifier(path) && is_exact(&head) => Some(head.to_owned()),
        _ => [leaf(path), path]
            .into_iter()
            .skip(has_towers(plan).into())
            .filter(|name| !is_container(name))
            .find(is_exact)
            .map(Into::into),
    };
    let paths =
        all.iter().map(|parameter| parameter.path.as_str()).filter(|path| !partial.contains(path));
    paths.filter_map(name).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The rule that selects just the trained biases outside `modules`, if there is one.
fn bias(plan: &Plan, modules: &[String]) -> Bias {
    let is_outside = |bias: &&Parameter| {
        bias.part == BIAS && !modules.iter().any(|name| has_part(&bias.path, name))
    };
    let biases: Vec<_> = plan.parameters.iter().filter(is_outside).collect();
    if !biases.iter().any(|bias| bias.is_whole()) {
        Bias::None
    } else if biases.iter().all(|bias| bias.is_whole()) {
        Bias::All
    } else if biases.iter().all(|bias| bias.is_whole() == plan.layer_at(&bias.path).is_some()) {
        Bias::LoraOnly
    } else {
        Bias::None
    }
}

/// A list for the embedding alone, which a tied head follows; otherwise a list per layer.
fn token_rows(plan: &Plan) -> Option<Value> {
    let owners = Vec::from_iter(plan.owners().filter(|owner| has_own_rows(plan, owner)));
    match owners[..] {
        [] => None,
        [only] if only.owner() == plan.ends().first().copied() => Some(json!(only.trained_rows())),
        _ => Some(owners.iter().map(|one| (&one.path, one.trained_rows())).collect()),
    }
}

/// Whole numbers are written as integers, which typed readers of these files expect.
fn number(value: f64) -> Value {
    if value == value as u32 as f64 { json!(value as u32) } else { json!(value) }
}

/// For each layer its last name, or its whole path where that name would take others too; or a
/// regular expression, where even a whole path is the end of another.
fn targets(plan: &Plan) -> Value {
    // PEFT matches containers and norms as well, and refuses to adapt them.
    let adapted = Vec::from_iter(plan.layers().iter().filter(|layer| !layer.is_parameter()));
    if plan.info.modules.is_some() && !adapted.is_empty() {
        return whole_paths(plan, &adapted);
    }
    let mut others = BTreeSet::new();
    for path in plan.parameters.iter().map(|parameter| parameter.path.as_str()) {
        others.extend(path.match_indices('.').map(|(dot, _)| &path[..dot]).chain([path]));
    }
    adapted.iter().for_each(|layer| _ = others.remove(layer.path.as_str()));

    let is_exact = |name: &&str| !others.iter().any(|other| ends_in(other, name));
    // In a mixture, PEFT takes the last name of an MLP's layer for the experts too.
    let has_experts = plan.parameters.iter().any(|one| one.kind.is_some_and(Kind::is_experts));
    let names: Option<BTreeSet<_>> = adapted
        .iter()
        .map(|layer| {
            let mlp = from_mlp(&layer.path).filter(|_| has_experts);
            [mlp.unwrap_or(leaf(&layer.path)), &layer.path].into_iter().find(is_exact)
        })
        .collect();
    match names {
        // The towers have layers of the same names.
        Some(names) if has_towers(plan) && !names.is_empty() => {
            let names = Vec::from_iter(names.into_iter().map(fancy_regex::escape)).join("|");
            return json!(format!(
                r"(?={}|{HEAD})(?:.*\.)?(?:{names})",
                fancy_regex::escape(TEXT_MODEL)
            ));
        }
        Some(names) => return json!(names),
        None => {}
    }
    let paths = Vec::from_iter(adapted.iter().map(|layer| fancy_regex::escape(&layer.path)));
    json!(paths.join("|"))
}

/// For a body without a head. A class with a head has a prefix before each path, so PEFT refuses the
/// adapter there, and does not go on with random factors.
fn whole_paths(plan: &Plan, adapted: &[&PlannedLayer]) -> Value {
    let general = |path: &str| {
        let parts = path.split('.').map(|it| if it.parse::<usize>().is_ok() { r"\d+" } else { it });
        Vec::from_iter(parts).join(r"\.")
    };
    let bare =
        plan.parameters.iter().filter(|it| adapted.iter().all(|layer| layer.path != it.path));
    let bare = BTreeSet::from_iter(bare.map(|parameter| general(&parameter.path)));
    let patterns = adapted.iter().map(|layer| match general(&layer.path) {
        pattern if bare.contains(&pattern) => fancy_regex::escape(&layer.path).into(),
        pattern => pattern,
    });
    json!(Vec::from_iter(BTreeSet::from_iter(patterns)).join("|"))
}

/// The end of a path that lies within a block's MLP.
fn from_mlp(path: &str) -> Option<&str> {
    path.find(".mlp.").map(|dot| &path[dot + 1..])
}

/// For experts and routers, their name within a block, or their whole one where other blocks lack
/// the factors.
fn parameters(plan: &Plan) -> Value {
    let name = |layer: &PlannedLayer| {
        let whole = layer.parameter_name();
        let mut peers =
            plan.parameters.iter().filter(|it| from_mlp(&it.path) == from_mlp(&layer.path));
        let everywhere = peers.all(|peer| plan.layer_at(&peer.path).is_some());
        from_mlp(&whole).filter(|_| everywhere).unwrap_or(&whole).to_owned()
    };
    json!(BTreeSet::from_iter(plan.layers().iter().filter(|layer| layer.is_parameter()).map(name)))
}

/// An entry for each layer whose value is not the usual one; one for all of a name, if they agree.
fn patterns(
    adapted: &[PlannedLayer],
    usual: f64,
    value: impl Fn(&PlannedLayer) -> f64,
) -> Map<String, Value> {
    let entry = |layer: &PlannedLayer| {
        let name = leaf(&layer.path);
        let agree =
            adapted.iter().all(|other| leaf(&other.path) != name || value(other) == value(layer));
        let whole = if layer.is_parameter() { layer.parameter_name() } else { layer.path.clone() };
        let mut namesakes = adapted.iter().filter(|other| leaf(&other.path) == name);
        let pattern = match from_mlp(&whole).filter(|_| layer.is_parameter()) {
            Some(end) if namesakes.all(|it| it.kind != layer.kind || value(it) == value(layer)) => {
                fancy_regex::escape(end).into()
            }
            None if agree => fancy_regex::escape(name).into(),
            _ => format!("^{}", fancy_regex::escape(&whole)),
        };
        (pattern, number(value(layer)))
    };
    adapted.iter().filter(|layer| value(layer) != usual).map(entry).collect()
}
