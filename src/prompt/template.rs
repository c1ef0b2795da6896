//! Text with `{fields}`.

use crate::error::{Result, ensure, error};

#[derive(Clone)]
pub(crate) struct Template {
    text: String,
    /// Literal text and fields' names in turn.
    parts: Vec<String>,
}

impl Template {
    pub fn parse(text: &str) -> Result<Self> {
        let stray = || {
            error!(
                Config,
                "the prompt template {text:?} has a stray brace; write a column as {{name}}, and a brace itself twice"
            )
        };
        let (mut parts, mut literal, mut rest) = (Vec::new(), String::new(), text);
        while let Some(at) = rest.find(['{', '}']) {
            let (brace, after) = rest[at..].split_at(1);
            literal += &rest[..at];
            if let Some(after) = after.strip_prefix(brace) {
                literal += brace;
                rest = after;
                continue;
            }
            let is_field = |(name, _): &(&str, _)| {
                brace == "{" && !name.trim().is_empty() && !name.contains(['{', '"'])
            };
            let (name, after) = after.split_once('}').filter(is_field).ok_or_else(stray)?;
            parts.extend([std::mem::take(&mut literal), name.trim().into()]);
            rest = after;
        }
        ensure!(
            !parts.is_empty(),
            Config,
            "the prompt template {text:?} names no column; write one as {{name}}"
        );
        parts.push(literal + rest);
        Ok(Self { text: text.into(), parts })
    }

    /// A prompt without its last spaces. They join some first words and not others, and a prompt
    /// must end alike whatever the answer, so they always count as the completion's.
    pub fn unlearned(prompt: &str) -> &str {
        prompt.trim_end_matches([' ', '\t'])
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn fields(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().skip(1).step_by(2).map(String::as_str)
    }

    pub fn fill(&self, value: impl Fn(&str) -> Result<String>) -> Result<String> {
        let part = |(index, part): (usize, &String)| {
            if index % 2 == 0 { Ok(part.clone()) } else { value(part) }
        };
        self.parts.iter().enumerate().map(part).collect()
    }
}
