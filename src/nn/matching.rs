//! Rules for matching a layer's path, most of them PEFT's.

use fancy_regex::Regex;

use crate::error::{Result, error};
use crate::wording::some_of;

/// Whether `name` is the path, or its end after a dot.
pub(crate) fn ends_in(path: &str, name: &str) -> bool {
    path.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Whether `name` is a run of whole parts of the path.
pub(crate) fn has_part(path: &str, name: &str) -> bool {
    format!(".{path}.").contains(&format!(".{name}."))
}

/// The first part of a path.
pub(crate) fn root(path: &str) -> &str {
    path.split('.').next().unwrap_or(path)
}

/// The last part of a path.
pub(crate) fn leaf(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or(path)
}

/// Whether the layer is, by the usual names, the embedding of tokens.
pub(crate) fn is_token_table(path: &str) -> bool {
    ["embed_tokens", "wte", "word_embeddings", "shared", "embed_in", "tok_embeddings"]
        .contains(&leaf(path))
        || path == "backbone.embeddings"
}

/// Whether it is any embedding.
pub(crate) fn is_table(path: &str) -> bool {
    is_token_table(path)
        || ["embedding", "embeddings"].iter().any(|end| path.ends_with(end))
        || ["wpe", "embed_positions", "relative_attention_bias"].contains(&leaf(path))
}

/// A regular expression in Python's manner, look-around included.
pub(crate) struct Pattern {
    regex: Regex,
    text: String,
}

impl Pattern {
    /// Must cover the whole path.
    pub fn whole(text: &str) -> Result<Self> {
        Self::new(text, "")
    }

    /// Must cover the whole path, or its end after a dot.
    pub fn ending(text: &str) -> Result<Self> {
        Self::new(text, r"(?:.*\.)?")
    }

    fn new(text: &str, before: &str) -> Result<Self> {
        // Alone first, so that an error's position refers to the user's text.
        let regex = Regex::new(text)
            .and_then(|_| Regex::new(&format!("^{before}(?:{text})$")))
            .map_err(|cause| error!(Config, "`{text}` is not a regular expression: {cause}"))?;
        Ok(Self { regex, text: text.into() })
    }

    pub fn matches(&self, path: &str) -> Result<bool> {
        self.regex.is_match(path).map_err(|cause| {
            error!(Config, "cannot match `{}` against `{path}`: {cause}", self.text)
        })
    }
}

/// The index of the block that holds the layer: the first number in its path that follows one of
/// `lists`, or any name if there are none.
pub(crate) fn block_index(path: &str, lists: &[Pattern]) -> Result<Option<usize>> {
    for (dot, _) in path.match_indices('.') {
        let Some(index) = path[dot + 1..].split('.').next().and_then(|part| part.parse().ok())
        else {
            continue;
        };
        let follows =
            lists.iter().map(|list| list.matches(&path[..dot])).collect::<Result<Vec<_>>>()?;
        if lists.is_empty() || follows.contains(&true) {
            return Ok(Some(index));
        }
    }
    Ok(None)
}

/// Advice for a name that matches none of `paths`: the nearest that would, and all their kinds.
pub(crate) fn advice<'a>(name: &str, paths: impl Iterator<Item = &'a str> + Clone) -> String {
    let distinct = |names: &mut dyn Iterator<Item = &'a str>| {
        let mut seen = std::collections::HashSet::new();
        names.filter(|name| seen.insert(*name)).collect::<Vec<_>>()
    };
    let quoted = |name: &&str| format!("`{name}`");
    // Compare with as many parts of each path as the name has.
    let dots = name.matches('.').count();
    let mut nearest =
        distinct(&mut paths.clone().map(|path| {
            path.rmatch_indices('.').nth(dots).map_or(path, |(dot, _)| &path[dot + 1..])
        }));
    let distance =
        |other: &&str| strsim::damerau_levenshtein(&name.to_lowercase(), &other.to_lowercase());
    let least = nearest.iter().map(distance).min().unwrap_or(0).min(name.len().div_ceil(2));
    nearest.retain(|other| distance(other) <= least);
    nearest.truncate(3);

    let all: Vec<_> = distinct(&mut paths.clone().map(leaf)).iter().map(quoted).collect();
    let example = paths.max_by_key(|path| path.len()).unwrap_or_default();
    let choices = format!("The choices are {}, in paths like `{example}`", all.join(", "));
    if nearest.is_empty() {
        choices
    } else {
        format!("Did you mean {}? {choices}", some_of(nearest.iter().map(quoted), " or "))
    }
}
