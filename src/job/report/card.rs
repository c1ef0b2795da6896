//! The model card, with the front matter by which the hub knows a PEFT adapter.

use std::path::Path;

use super::facts::{Report, public_name};
use super::snippet::{self, quoted};
use crate::checkpoint::Signature;
use crate::data::{Labels, ProblemType};
use crate::job::values::Task;

const SIGNATURE: Signature = Signature("<!-- ", " -->");
const WHERE: &str = "`ADAPTER` is the folder that holds this file.\n\n";
const TAGS: &str = "\ntags:\n";

/// `out` is the adapter's folder.
pub(super) fn render(report: &Report<'_>, out: &Path) -> String {
    let problem = report.adapter.labels.as_ref().map(Labels::problem_type);
    let (pipeline, command) = match report.task {
        Task::Classify if problem == Some(ProblemType::Ranking) => {
            ("text-ranking", "predict --adapter ADAPTER --text \"...\" --text-pair")
        }
        Task::Classify => ("text-classification", "predict --adapter ADAPTER --text"),
        Task::Tag => ("token-classification", "predict --adapter ADAPTER --text"),
        Task::Embed => ("sentence-similarity", "embed --adapter ADAPTER --text"),
        _ => ("text-generation", "generate --adapter ADAPTER --prompt"),
    };
    let python = snippet::python(report, out.join("tokenizer_config.json").exists());
    let library =
        if report.adapter.purpose.is_headless() { "sentence-transformers" } else { "peft" };
    // What was kept from the model is no business of those who use it.
    let mut settings = report.settings();
    settings.retain(|(key, _)| key != "ignore-columns");
    let text = format!(
        "---\nlibrary_name: {library}\npipeline_tag: {pipeline}{TAGS}- lora\n- candle-tune\n---\n\n\
         # {title}\n\n{facts}\n## Use\n\n{WHERE}```sh\ncandle-tune {command} \"...\"\n```\n\n\
         ```python\n{python}```\n\n## Settings\n\nTrained with candle-tune {version}.\n\n{settings}\n",
        title = escaped(&title(report)),
        facts = table(&report.facts()),
        settings = table(&settings),
        version = env!("CARGO_PKG_VERSION"),
    );
    // The hub refuses a card whose base model is no hub id.
    let is_public = |name: &&str| public_name(name) == **name && !Path::new(name).exists();
    SIGNATURE.sign(&with_base(text, report.adapter.base_model.as_deref().filter(is_public)))
}

/// "LoRA adapter for SmolLM2-135M, trained on orders"
fn title(report: &Report<'_>) -> String {
    let base = report.adapter.base_model.as_ref().and_then(|name| Path::new(name).file_name());
    let data = report.job.get("data").iter().filter_map(|path| Path::new(path).file_stem());
    let data = crate::wording::some_of(data.map(|name| name.display()), ", ");
    format!("LoRA adapter for {}, trained on {data}", base.unwrap_or("a model".as_ref()).display())
}

/// Names the base model in the front matter.
fn with_base(card: String, hub_id: Option<&str>) -> String {
    let Some(id) = hub_id else { return card };
    let (id, tag) = (quoted(id), quoted(&format!("base_model:adapter:{id}")));
    card.replacen(TAGS, &format!("\nbase_model: {id}{TAGS}- {tag}\n"), 1)
}

/// Whether `render` wrote all of it.
pub(super) fn is_untouched(card: &str) -> bool {
    SIGNATURE.unedited(card).is_some()
}

/// An untouched card as that of `repository`, for an adapter on the model `base`.
pub fn for_hub(card: String, repository: &str, base: Option<&str>) -> String {
    let Some(text) = SIGNATURE.unedited(&card) else { return card };
    let names_base =
        |line: &&str| line.starts_with("base_model: ") || line.starts_with("- \"base_model:");
    let text = String::from_iter(text.split_inclusive('\n').filter(|line| !names_base(line)));
    let text = text.replacen(" ADAPTER -", &format!(" {repository} -"), 1);
    with_base(text.replacen(WHERE, "", 1).replacen("\"ADAPTER\"", &quoted(repository), 1), base)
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
