//! `candle-tune models`

use candle_tune::ModelType;
use serde_json::json;

use crate::console::Report;

fn tasks(one: &ModelType) -> Vec<&'static str> {
    let all = [
        ("causal-lm", one.generates),
        ("classify", one.classifies),
        ("embed", one.embeds),
        ("tag", one.tags),
    ];
    all.into_iter().filter_map(|(task, is_there)| is_there.then_some(task)).collect()
}

pub fn run() -> Report {
    let all = ModelType::all();
    let line = |name: &str, tasks: &str, gguf: &str, models: &str| {
        format!("{name:<18}{tasks:<28}{gguf:<6}{models}")
    };
    let rows = all.iter().map(|one| {
        let models = if one.is_multimodal {
            format!("{}: the text model", one.models)
        } else {
            one.models.into()
        };
        line(
            one.name,
            &tasks(one).join(", "),
            if one.exports_to_gguf { "yes" } else { "" },
            &models,
        )
    });
    let text =
        Vec::from_iter([line("model_type", "tasks", "GGUF", "models")].into_iter().chain(rows))
            .join("\n");
    let entries = all.iter().map(|one| {
        json!({
            "model_type": one.name, "models": one.models, "tasks": tasks(one),
            "gguf": one.exports_to_gguf, "multimodal": one.is_multimodal,
        })
    });
    Report { text, json: json!({ "model_types": Vec::from_iter(entries) }) }
}
