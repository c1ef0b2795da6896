//! The model card, with the front matter by which the hub knows a PEFT adapter.

use std::path::Path;

use super::facts::{Report, public_name};
use crate::job::values::Task;

const MARK: &str = "<!-- Written by candle-tune, which replaces it only while it is unedited: ";

pub(super) fn render(report: &Report<'_>) -> String {
    // The hub refuses a card whose base model is no hub id.
    let is_public = |name: &&String| public_name(name) == **name && !Path::new(name).exists();
    let hub_id = report.adapter.base_model.as_ref().filter(is_public);
    let quoted = |text: &str| serde_json::Value::from(text).to_string();
    let (base, tag) = hub_id.map_or_else(Default::default, |id| {
        (
            format!("base_model: {}\n", quoted(id)),
            format!("- {}\n", quoted(&format!("base_model:adapter:{id}"))),
        )
    });
    let (pipeline, class, command) = match report.task {
        Task::CausalLm => ("text-generation", "CausalLM", "generate --adapter ADAPTER --prompt"),
        Task::Classify => {
            ("text-classification", "SequenceClassification", "predict --adapter ADAPTER --text")
        }
    };
    let mut arguments = String::new();
    if let Some(labels) = &report.adapter.labels {
        arguments += &format!(", num_labels={}", labels.len());
    }
    let mut caveat = "";
    if report.adapter.quantization.is_some() {
        arguments += ", quantization_config=config";
        caveat = "The adapter was trained on a quantized base, so `config` is a `BitsAndBytesConfig` that matches the table above.\n\n";
    }
    let text = format!(
        "---\n{base}library_name: peft\npipeline_tag: {pipeline}\ntags:\n{tag}- lora\n- candle-tune\n---\n\n\
         # LoRA adapter\n\n{facts}\n## Use\n\n`ADAPTER` is the folder that holds this file.\n\n\
         ```sh\ncandle-tune {command} \"...\"\n```\n\n\
         ```python\nfrom peft import AutoPeftModelFor{class}\n\nmodel = AutoPeftModelFor{class}.from_pretrained(\"ADAPTER\"{arguments})\n```\n\n{caveat}\
         ## Settings\n\nTrained with candle-tune {version}.\n\n{settings}\n",
        facts = table(&report.facts()),
        settings = table(&report.settings()),
        version = env!("CARGO_PKG_VERSION"),
    );
    let signature = signature(&text);
    text + &signature
}

fn signature(text: &str) -> String {
    format!("{MARK}{:08x} -->\n", crc32c::crc32c(text.as_bytes()))
}

/// Whether `render` wrote all of it.
pub(super) fn is_untouched(card: &str) -> bool {
    card.rfind(MARK).is_some_and(|at| card[at..] == signature(&card[..at]))
}

fn table(rows: &[(String, String)]) -> String {
    let rows: String =
        rows.iter().map(|(name, value)| format!("| {name} | {} |\n", escaped(value))).collect();
    format!("| | |\n|---|---|\n{rows}")
}

/// So that no text is taken for Markdown or HTML, or leaves its cell.
fn escaped(text: &str) -> String {
    let mut result = String::new();
    for c in text.chars() {
        match c {
            '<' | '>' | '&' | '|' | '$' => result += &format!("&#{};", u32::from(c)),
            '\\' | '`' | '*' | '_' | '[' | ']' | '~' => result.extend(['\\', c]),
            _ => result.push(if c.is_control() { ' ' } else { c }),
        }
    }
    result
}
