//! What a server needs to ask a model as it was asked in training.

use candle_core::quantized::gguf_file::Value;

use crate::Tokenizer;
use crate::arch::GgufModel;
use crate::checkpoint::{GgufTokenizer, NO_CHAT, OWN_CONFIG, TEMPLATE, Usage};
use crate::error::Result;
use crate::merge::Merged;
use crate::prompt::{ChatTemplate, Frame, PromptFormat, Serving};

pub(super) struct Prompting {
    /// The file's keys for the tokenizer and the chat template.
    pub metadata: Vec<(String, Value)>,
    /// The template for Ollama.
    pub frame: Option<Frame>,
    /// The texts at which a client has to stop an answer.
    pub stop: Vec<String>,
    pub warnings: Vec<String>,
}

impl Merged {
    /// What a GGUF file would hold of the training rows, in words.
    pub(crate) fn remembered(&self) -> Option<String> {
        self.stored.record.prompt_format.as_ref()?.remembered()
    }
}

impl Prompting {
    pub fn of(merged: &Merged, model: &GgufModel) -> Result<Self> {
        let rows = model.spec.embeddings.vocab_size;
        let tokenizer = merged.stored.load_tokenizer(&merged.checkpoint)?;
        let format = prompt_format(merged, &tokenizer)?;
        let serving = format.serving(&tokenizer, &request(merged, &tokenizer, rows)?)?;
        let Serving { template, for_tools, is_chat, mut frame, .. } = serving;
        let (ends, stop) = format.stops(&tokenizer)?;
        let is_gemma4 = model.spec.gemma4.is_some();
        let usage = Usage { example: &serving.example, is_chat, ends: &ends, is_gemma4 };
        let GgufTokenizer { settings, name, start, lacks_first_space, exceptions } =
            tokenizer.gguf(rows, &usage)?;

        let keyed =
            settings.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value));
        let mut metadata = Vec::from_iter(keyed);
        metadata.extend(name.map(|name| ("general.name".into(), Value::String(name.into()))));
        let (space, writes_space) = if lacks_first_space { (" ", "{{ ' ' }}") } else { ("", "") };
        let source = |text: String| Value::String(format!("{writes_space}{text}"));
        metadata.push(("tokenizer.chat_template".into(), source(template)));
        if !is_chat {
            let record = serde_json::json!(merged.config.get(OWN_CONFIG));
            metadata.push((NO_CHAT.into(), Value::String(record.to_string())));
        }
        if let Some(text) = for_tools {
            let names = Value::Array(vec![Value::String("tool_use".into())]);
            metadata.push(("tokenizer.chat_templates".into(), names));
            metadata.push(("tokenizer.chat_template.tool_use".into(), source(text)));
        }
        // Ollama adds the start token even to a prompt that has it.
        if let Some(frame) = &mut frame {
            let start = start.unwrap_or_default();
            frame.map_start(|text| format!("{space}{}", text.strip_prefix(&start).unwrap_or(text)));
        }

        let warnings = [
            (!exceptions.is_empty()).then(|| format!(
                "llama.cpp may split {} into other tokens than in training", exceptions.join(", or ")
            )),
            serving.needs_wording.then(|| format!(
                "a chat template cannot hold this prompt format, so word each message as in training: {format}"
            )),
            frame.is_none().then(|| {
                "a Modelfile cannot hold this chat template, so it needs an Ollama that reads the Jinja in GGUF files".into()
            }),
            (!stop.is_empty()).then(|| format!(
                "a turn ends with {stop:?}, which is no token, so requests to llama-server need that as `stop`; `.add_tokens(..)` in training would make it one"
            )),
        ];
        Ok(Self { metadata, frame, stop, warnings: warnings.into_iter().flatten().collect() })
    }
}

/// The format from training. Where none is recorded, it is the adapter's or the base's chat.
fn prompt_format(merged: &Merged, tokenizer: &Tokenizer) -> Result<PromptFormat> {
    if let Some(format) = &merged.stored.record.prompt_format {
        return Ok(format.clone());
    }
    let chat = match merged.texts.iter().find(|(name, _)| name == TEMPLATE) {
        Some((_, source)) => Some(ChatTemplate::new(source)?),
        None => ChatTemplate::of(tokenizer)?,
    };
    Ok(chat.into_iter().fold(PromptFormat::new(), PromptFormat::chat))
}

/// A typical message. It has one of the adapter's new tokens, if there are any.
fn request(merged: &Merged, tokenizer: &Tokenizer, rows: usize) -> Result<String> {
    let mut new = None;
    if merged.stored.tokenizer.is_some() {
        let base = merged.checkpoint.tokenizer()?;
        new = (0..rows as u32).rfind(|&id| tokenizer.knows(id) && !base.knows(id));
    }
    let word = new.map_or(Ok("you".into()), |id| tokenizer.spell(&[id]))?;
    Ok(format!("Hello {} there", word.trim()))
}
