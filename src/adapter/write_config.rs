//! Describes a model's adapter in PEFT's terms.
//!
//! The description comes from the layers themselves, not from the config that made them, so it
//! holds whatever way they were chosen. Only keys that PEFT has long known are written, because
//! older versions and other runtimes stumble on the rest.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use crate::error::{Result, ensure, error};
use crate::nn::matching::{ends_in, leaf};
use crate::nn::{Kind, Layer, ModelInfo, ModuleTree, for_each_weight};

struct Adapted {
    path: String,
    rank: usize,
    alpha: f64,
}

pub(super) fn describe(model: &impl ModuleTree, info: &ModelInfo) -> Result<Value> {
    let (mut adapted, mut settings, mut transposed) = (Vec::new(), None, false);
    for_each_weight(model, |path, weight| {
        if let Some(adapter) = &weight.adapter {
            let first = *settings.get_or_insert(adapter.settings);
            let alike = (first.rslora, first.dropout)
                == (adapter.settings.rslora, adapter.settings.dropout);
            ensure!(
                alike,
                Config,
                "`{path}` differs from earlier layers in rsLoRA or dropout, which one adapter file cannot express"
            );
            transposed |= weight.kind == Kind::Conv1D;
            adapted.push(Adapted { path: path.into(), rank: adapter.rank(), alpha: adapter.alpha });
        }
        Ok(())
    })?;
    let settings = settings.ok_or_else(|| error!(Config, "the model has no adapter to save"))?;

    Ok(json!({
        "alpha_pattern": patterns(&adapted, settings.alpha, |layer| layer.alpha),
        "base_model_name_or_path": info.name,
        "bias": "none",
        "fan_in_fan_out": transposed,
        "inference_mode": true,
        "init_lora_weights": true,
        "layers_pattern": null,
        "layers_to_transform": null,
        "lora_alpha": number(settings.alpha),
        "lora_dropout": settings.dropout,
        "modules_to_save": null,
        "peft_type": "LORA",
        "r": settings.rank,
        "rank_pattern": patterns(&adapted, settings.rank as f64, |layer| layer.rank as f64),
        "revision": info.revision,
        "target_modules": targets(model, &adapted)?,
        "task_type": info.task,
        "use_dora": false,
        "use_rslora": settings.rslora,
    }))
}

/// Whole numbers are written as integers, which typed readers of these files expect.
fn number(value: f64) -> Value {
    if value == value as u32 as f64 { json!(value as u32) } else { json!(value) }
}

/// For each layer its last name, or its whole path where that name would take others too; or a
/// regular expression, where even a whole path is the end of another.
fn targets(model: &impl ModuleTree, adapted: &[Adapted]) -> Result<Value> {
    // PEFT matches containers and norms as well, and refuses to adapt them.
    let mut others = BTreeSet::new();
    model.visit("", &mut |path, _: Layer<'_>| {
        others.extend(
            path.match_indices('.').map(|(dot, _)| &path[..dot]).chain([path]).map(str::to_owned),
        );
        Ok(())
    })?;
    adapted.iter().for_each(|layer| _ = others.remove(&layer.path));

    let is_exact = |name: &&str| !others.iter().any(|other| ends_in(other, name));
    let names: Option<BTreeSet<_>> = adapted
        .iter()
        .map(|layer| [leaf(&layer.path), &layer.path].into_iter().find(is_exact))
        .collect();
    Ok(names.map_or_else(
        || {
            json!(
                adapted
                    .iter()
                    .map(|layer| fancy_regex::escape(&layer.path))
                    .collect::<Vec<_>>()
                    .join("|")
            )
        },
        |names| json!(names),
    ))
}

/// An entry for each layer whose value is not the usual one; one for all of a name, if they agree.
fn patterns(
    adapted: &[Adapted],
    usual: f64,
    value: impl Fn(&Adapted) -> f64,
) -> Map<String, Value> {
    let entry = |layer: &Adapted| {
        let name = leaf(&layer.path);
        let agree =
            adapted.iter().all(|other| leaf(&other.path) != name || value(other) == value(layer));
        let pattern = if agree {
            fancy_regex::escape(name).into()
        } else {
            format!("^{}", fancy_regex::escape(&layer.path))
        };
        (pattern, number(value(layer)))
    };
    adapted.iter().filter(|layer| value(layer) != usual).map(entry).collect()
}
