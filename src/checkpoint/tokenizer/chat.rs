//! What a tokenizer's files say about chats.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::Tokenizer;
use super::files::{TEMPLATE, token_text};
use crate::error::Result;

/// Where the first multimodal models have their chat template.
pub(in crate::checkpoint) const PROCESSOR_TEMPLATE: &str = "chat_template.json";
const FOR_TOOLS: &str = "tool_use";

impl Tokenizer {
    /// The Jinja source of the chat template, and of the one for conversations with tools.
    pub(crate) fn chat_templates(&self) -> Result<Option<(String, Option<String>)>> {
        #[derive(Deserialize)]
        struct Named {
            name: String,
            template: String,
        }
        let file = |name: &str| self.origin.read(name, |_, text| Ok(text.to_owned()));
        if let Some(usual) = file(TEMPLATE)? {
            let for_tools = file(&format!("additional_chat_templates/{FOR_TOOLS}.jinja"))?;
            return Ok(Some((usual, for_tools)));
        }
        let settings = self.origin.settings()?;
        if !settings.is_set("chat_template") {
            let of_processor = self.origin.checkpoint.source.json(PROCESSOR_TEMPLATE)?;
            let usual = of_processor.map(|file| file.get("chat_template")).transpose()?.flatten();
            return Ok(usual.map(|usual| (usual, None)));
        } else if !settings.fields["chat_template"].is_array() {
            return Ok(settings.get("chat_template")?.map(|usual| (usual, None)));
        }
        let all: Vec<Named> = settings.require("chat_template")?;
        let named = |name| all.iter().find(|one| one.name == name).map(|one| one.template.clone());
        let usual = named("default")
            .ok_or_else(|| settings.error("no chat template is named `default`"))?;
        Ok(Some((usual, named(FOR_TOOLS))))
    }

    /// `bos_token` and its like, which templates use.
    pub(crate) fn named_tokens(&self) -> Result<BTreeMap<String, String>> {
        let (inner, mut tokens) = (self.inner()?, BTreeMap::new());
        for (name, id) in [("bos_token", self.start), ("eos_token", self.end)] {
            tokens.extend(id.and_then(|id| inner.id_to_token(id)).map(|text| (name.into(), text)));
        }
        let settings = &self.settings;
        for name in settings.fields.keys().filter(|name| name.ends_with("_token")) {
            match token_text(settings, name)?.filter(|text| !text.is_empty()) {
                Some(text) => tokens.insert(name.clone(), text),
                None if name == "bos_token" => tokens.remove(name),
                None => None,
            };
        }
        Ok(tokens)
    }

    /// The tokens in `text` that are never split, with their ids. Words and spaces do not count.
    pub(crate) fn markers_in(&self, text: &str) -> Result<Vec<(String, u32)>> {
        let added = self.inner()?.get_added_vocabulary().get_vocab();
        let is_marker =
            |token: &str| token.contains(|c: char| !c.is_alphanumeric() && !c.is_whitespace());
        let mut found: Vec<_> = added
            .iter()
            .filter(|(token, _)| is_marker(token) && text.contains(*token))
            .map(|(token, &id)| (token.clone(), id))
            .collect();
        found.sort_by_key(|&(_, id)| id);
        Ok(found)
    }

    /// The tokens at which the model's configs stop generating.
    pub(crate) fn stop_tokens(&self) -> Result<Vec<u32>> {
        self.origin.checkpoint.stop_tokens()
    }

    /// How the tokens that start and end a text are spelled, where spelling one gives the token.
    pub(crate) fn text_delimiters(&self) -> Result<Vec<String>> {
        let added = self.inner()?.get_added_vocabulary().get_added_tokens_decoder();
        let ids = self.start.into_iter().chain(self.end).chain(self.stop_tokens()?);
        let texts = ids.filter_map(|id| Some(added.get(&id)?.content.clone()));
        // `<|endoftext|>` ends a document in pretraining, even where a chat model's files name another end.
        let usual = added.values().map(|token| token.content.clone());
        let usual = usual.filter(|text| ["<|endoftext|>", "<|end_of_text|>"].contains(&&**text));
        Ok(texts.chain(usual).filter(|text| !text.trim().is_empty()).collect())
    }

    /// `text` up to the end of its first token that is never split, such as `<|im_end|>`.
    pub(crate) fn through_first_marker<'a>(&self, text: &'a str) -> Result<Option<&'a str>> {
        let added = self.inner()?.get_added_vocabulary().get_vocab().keys();
        let found = added
            .filter(|token| !token.trim().is_empty())
            .filter_map(|token| Some((text.find(token)?, token.len())));
        Ok(found.min_by_key(|&(at, len)| (at, usize::MAX - len)).map(|(at, len)| &text[..at + len]))
    }
}
