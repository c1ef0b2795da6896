//! The Python program on the model card, which asks the adapter as it was trained.

use serde_json::Value;

use super::facts::Report;
use crate::Classifier;
use crate::arch::{Architecture, is_multimodal};
use crate::checkpoint::bitsandbytes;
use crate::data::{Labels, ProblemType};
use crate::error::Result;
use crate::job::values::Task;
use crate::prompt::PromptFormat;
use crate::quant::QuantConfig;

/// It reads these from the adapter's file, so that the card quotes nothing of the data.
const REMEMBERED: &str = r#"
# What all training rows had before the first request, if it was shared with the adapter.
with safe_open(cached_file(adapter, "adapter_model.safetensors"), "pt") as file:
    shared = json.loads(file.metadata()["candle_tune"])["prompt_format"].get("preamble", {})
"#;

/// `has_tokenizer` is whether the adapter's folder has one.
pub(super) fn python(report: &Report<'_>, has_tokenizer: bool) -> String {
    let (info, classifies) = (&report.adapter, !report.task.writes_text());
    if info.purpose.is_headless() {
        return with_modules(report);
    }
    let format = info.prompt_format.clone().unwrap_or_default();
    let remembers = !classifies && format.remembered().is_some();
    let class = match report.task {
        Task::Classify => "SequenceClassification",
        Task::Tag => "TokenClassification",
        _ => "CausalLM",
    };
    let names = if report.task == Task::Tag { "AutoTokenizer, pipeline" } else { "AutoTokenizer" };
    let (mut imports, mut names) = ("import torch\n", names.to_owned());
    let (mut values, mut arguments) = (String::new(), "dtype=torch.float32".to_owned());
    if let Some(labels) = &info.labels {
        values += &format!("labels = {}\n", list(labels.iter().map(|label| quoted(label))));
        arguments += ", id2label=dict(enumerate(labels)), ignore_mismatched_sizes=True";
    }
    // transformers does not quantize a checkpoint in FP8 again.
    let is_fp8 =
        report.base.config().is_set(bitsandbytes::CONFIG_KEY) && !report.base.is_quantized();
    if let Some(config) = info.quantization.as_ref().filter(|_| !is_fp8) {
        names += ", BitsAndBytesConfig";
        values += &format!("quantization = BitsAndBytesConfig({})\n", quantization(config, report));
        arguments += ", quantization_config=quantization";
    }
    let model = Architecture::describe(report.base.config()).ok().flatten();
    if model.is_some_and(|model| model.spec.attentions().any(|it| it.heads.softcap.is_some())) {
        arguments += ", attn_implementation=\"eager\"";
    }
    let mut peft = format!("AutoPeftModelFor{class}");
    let mut load = format!("model = {peft}.from_pretrained(\n    adapter, {arguments}\n)\n");
    let (rows, mut grow) =
        (report.base.text_config().get_or("vocab_size", 0).unwrap_or(0), String::new());
    if rows > 0 && report.tokenizer.knows(rows) {
        let grown = (rows..).find(|&id| !report.tokenizer.knows(id)).unwrap_or(rows);
        grow = format!("base.resize_token_embeddings({grown})\n");
    }
    // PEFT's own classes would load the text model alone, or nothing.
    if is_multimodal(report.base.config()) {
        (peft, names) =
            ("PeftConfig, PeftModel".into(), format!("AutoModelForImageTextToText, {names}"));
        load = format!(
            "config = PeftConfig.from_pretrained(adapter)\n\
             base = AutoModelForImageTextToText.from_pretrained(\n    \
             config.base_model_name_or_path, revision=config.revision, {arguments}\n)\n"
        );
        load += &grow;
        load += "model = PeftModel.from_pretrained(base, adapter)\n";
    }
    if report.base.is_gguf() {
        (peft, names) = ("PeftModel".into(), format!("AutoModelFor{class}, {names}"));
        load = format!(
            "# PEFT cannot open a GGUF file. BASE is the same model in transformers' format.\n\
             base = AutoModelFor{class}.from_pretrained(\n    \"BASE\", {arguments}\n)\n{grow}\
             model = PeftModel.from_pretrained(base, adapter)\n"
        );
    }
    let mut more_imports = ["", ""];
    if remembers {
        imports = "import json\n\nimport torch\n";
        more_imports =
            ["from safetensors import safe_open\n", "from transformers.utils import cached_file\n"];
    }
    let [safetensors, utilities] = more_imports;
    let tokenizer = if has_tokenizer { "adapter" } else { "model.config.name_or_path" };
    let loading = format!(
        "{imports}from peft import {peft}\n{safetensors}from transformers import {names}\n{utilities}\n\
         adapter = \"ADAPTER\"\n{values}{load}"
    );
    let asking =
        if classifies { Ok(classify(report)) } else { generate(report, &format, remembers) };
    // A model that was trained on token ids may have no tokenizer to ask it with.
    let Ok(asking) = asking else { return loading };
    let remembered = if remembers { REMEMBERED } else { "" };
    format!(
        "{loading}tokenizer = AutoTokenizer.from_pretrained({tokenizer})\n{remembered}\n{asking}"
    )
}

/// For sentence-transformers.
fn with_modules(report: &Report<'_>) -> String {
    let (mut imports, mut values, mut arguments) =
        ("", String::new(), "dtype=torch.float32".to_owned());
    if let Some(config) = &report.adapter.quantization {
        imports = "from transformers import BitsAndBytesConfig\n";
        values = format!("quantization = BitsAndBytesConfig({})\n", quantization(config, report));
        arguments += ", quantization_config=quantization";
    }
    let asking = match &report.adapter.labels {
        Some(labels) => format!(
            "labels = {}\n# The last module is the head, so the model gives logits.\n\
             logits = model.encode([\"...\"], convert_to_tensor=True)\n{}",
            list(labels.iter().map(|label| quoted(label))),
            answer(report)
        ),
        None => {
            "# For retrieval, `encode_query` and `encode_document` add the prompts from training.\n\
                 embeddings = model.encode([\"...\"])\nprint(embeddings[0].tolist())\n"
                .into()
        }
    };
    format!(
        "import torch\nfrom sentence_transformers import SentenceTransformer\n{imports}\n\
         adapter = \"ADAPTER\"\n{values}model = SentenceTransformer(adapter, model_kwargs=dict({arguments}))\n\n{asking}"
    )
}

/// Prints what `logits` say.
fn answer(report: &Report<'_>) -> &'static str {
    match report.adapter.labels.as_ref().map(Labels::problem_type).unwrap_or_default() {
        ProblemType::SingleLabel => "print(labels[logits.argmax().item()])\n",
        ProblemType::MultiLabel => {
            "print([label for label, score in zip(labels, logits[0].sigmoid()) if score >= 0.5])\n"
        }
        ProblemType::Ranking if !Classifier::ranks_by_logit(report.base.config()) => {
            "print(*logits[0].sigmoid().tolist())\n"
        }
        _ => "print(*logits[0].tolist())\n",
    }
}

fn classify(report: &Report<'_>) -> String {
    if report.task == Task::Tag {
        return "tagger = pipeline(\"ner\", model=model, tokenizer=tokenizer, aggregation_strategy=\"first\")\n\
                print([(it[\"entity_group\"], it[\"start\"], it[\"end\"]) for it in tagger(\"...\")])\n"
            .into();
    }
    let problem = report.adapter.labels.as_ref().map(Labels::problem_type);
    let second = if problem == Some(ProblemType::Ranking) { ", \"...\"" } else { "" };
    format!(
        "# For a pair of texts, give the tokenizer both.\n\
         inputs = tokenizer(\"...\"{second}, truncation=True, max_length={}, return_tensors=\"pt\")\n\
         logits = model(**inputs.to(model.device)).logits\n{}",
        report.tokenizer.max_length().min(u32::MAX as usize),
        answer(report)
    )
}

fn generate(report: &Report<'_>, format: &PromptFormat, remembers: bool) -> Result<String> {
    let pieces = format.pieces(report.tokenizer)?;
    let mut fields = Vec::from_iter(pieces.iter().skip(1).step_by(2));
    let mut seen = std::collections::HashSet::new();
    fields.retain(|name| seen.insert(*name));
    let value = |name: &str| match name {
        "system" if remembers && format.system().is_some() && format.chat.is_none() => {
            r#"shared.get("instructions", [{"content": ""}])[0]["content"]"#
        }
        _ => r#""...""#,
    };
    let row =
        Vec::from_iter(fields.iter().map(|name| format!("{}: {}", quoted(name), value(name))));
    let term = |(index, piece): (usize, &String)| match index % 2 {
        0 => (!piece.is_empty()).then(|| quoted(piece)),
        _ => Some(format!("row[{}]", quoted(piece))),
    };
    let prompt = Vec::from_iter(pieces.iter().enumerate().filter_map(term)).join(" + ");

    let user = r#"[{"role": "user", "content": prompt}]"#;
    let inputs = match (&format.chat, remembers) {
        (None, _) => "inputs = tokenizer(prompt, return_tensors=\"pt\")".into(),
        (Some(_), false) => format!(
            "messages = {user}\n\
             inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors=\"pt\")"
        ),
        (Some(_), true) => format!(
            "messages = shared.get(\"instructions\", []) + {user}\n\
             options = {{\"tools\": shared.get(\"tools\") or None, **shared.get(\"variables\", {{}})}}\n\
             inputs = tokenizer.apply_chat_template(\n    messages, add_generation_prompt=True, return_tensors=\"pt\", **options\n)"
        ),
    };

    let (ids, texts) = format.stops(report.tokenizer)?;
    let empty = format.tokenized(report.tokenizer, Vec::new())?;
    let mut ends = format!("eos_token_id={}", list(ids.iter().map(u32::to_string)));
    if !texts.is_empty() {
        ends += &format!(
            ", stop_strings={}, tokenizer=tokenizer",
            list(texts.iter().map(|it| quoted(it)))
        );
    }
    let mut cuts =
        String::from_iter(empty.ends.iter().map(|end| format!(".split({})[0]", quoted(end))));
    // Of gpt-oss's messages, the last has the answer.
    let skips = if empty.has_channels { "False" } else { "True" };
    cuts += if empty.has_channels { ".split(\"<|message|>\")[-1]" } else { "" };
    Ok(format!(
        "row = {{{}}}\nprompt = {prompt}\n{inputs}\n\
         greedy = dict(do_sample=False, repetition_penalty=1.0, {ends})\n\
         ids = model.generate(**inputs.to(model.device), max_new_tokens=256, **greedy)\n\
         answer = tokenizer.decode(ids[0, inputs[\"input_ids\"].shape[1] :], skip_special_tokens={skips})\n\
         print(answer{cuts}.strip())\n",
        row.join(", ")
    ))
}

/// The arguments of `BitsAndBytesConfig`.
fn quantization(config: &QuantConfig, report: &Report<'_>) -> String {
    // Given such a list, transformers no longer leaves the head dense by itself.
    let mut heads = Vec::from(["lm_head", "score", "classifier"].map(String::from));
    let model = Architecture::describe(report.base.config()).ok().flatten();
    let pooler = model.map(|it| it.names.head_modules()).filter(|[last, first]| last != first);
    heads.extend(pooler.map(|[_, first]| first.into()));
    // In a body alone, it would take the last layer for a head.
    let is_needed =
        !config.skip.is_empty() || pooler.is_some() || report.adapter.purpose.is_headless();
    let settings = bitsandbytes::config(config.format, &[&config.skip[..], &heads].concat());
    let argument = |(key, value): (&String, &Value)| match (&**key, value) {
        ("quant_method" | "bnb_4bit_quant_storage", _) | (_, Value::Bool(false)) => None,
        ("llm_int8_skip_modules", _) if !is_needed => None,
        (_, Value::Bool(true)) => Some(format!("\n    {key}=True,")),
        _ => Some(format!("\n    {key}={value},")),
    };
    String::from_iter(settings.as_object().into_iter().flatten().filter_map(argument)) + "\n"
}

/// As a string of Python's or YAML's, on one line.
pub(super) fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

fn list(items: impl Iterator<Item = String>) -> String {
    format!("[{}]", Vec::from_iter(items).join(", "))
}
