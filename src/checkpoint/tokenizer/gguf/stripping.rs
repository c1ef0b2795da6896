//! Added tokens that swallow the white space beside them, as Phi's do. A file cannot mark them.

use tokenizers::{AddedToken, Tokenizer};

use super::refusal::{Refusal, require};
use crate::checkpoint::gguf_rules::{KEEPING, PHI3, strips_after};

/// The name that the model needs, and the texts that llama.cpp splits otherwise all the same.
/// `example` must not be one of those.
pub(super) fn settle(
    tokenizer: &Tokenizer,
    example: &str,
) -> Result<(Option<&'static str>, Option<String>), Refusal> {
    let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
    let mut added = Vec::from_iter(added.values());
    added.sort_by_key(|token| &token.content);
    for AddedToken { content, single_word, .. } in &added {
        require(!single_word, &format!("its token {content:?} has `single_word`"))?;
    }
    let differs_after = |token: &AddedToken, as_phi3: bool| {
        token.rstrip != (as_phi3 && strips_after(PHI3, &token.content))
    };
    let count = |as_phi3| added.iter().filter(|token| differs_after(token, as_phi3)).count();
    // llama.cpp fails on such a model if it lacks one of these.
    let has_all = KEEPING.iter().chain(&["</s>"]).all(|text| tokenizer.token_to_id(text).is_some());
    let as_phi3 = has_all && count(true) < count(false);

    let mut exception = None;
    for token in added.iter().filter(|token| token.lstrip || differs_after(token, as_phi3)) {
        let text = &token.content;
        let matters = example.match_indices(text).any(|(at, _)| {
            let (before, after) = (&example[..at], &example[at + text.len()..]);
            (token.lstrip && before.ends_with(char::is_whitespace))
                || (differs_after(token, as_phi3) && after.starts_with(char::is_whitespace))
        });
        let fault = format!(
            "in {example:?} there is white space beside {text:?}, and llama.cpp cannot follow that token's `lstrip` and `rstrip`"
        );
        require(!matters, &fault)?;
        exception.get_or_insert(format!("white space beside an added token such as {text:?}"));
    }
    Ok((as_phi3.then_some(PHI3), exception))
}
