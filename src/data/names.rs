//! The names of columns: when two are the same, and those that several forms know.

pub(super) const SYSTEM: [&str; 4] =
    ["system", "system_prompt", "system_message", "system_instruction"];
pub(super) const HISTORY: [&str; 3] = ["history", "chat_history", "conversation_history"];
/// The rows of one query are held out together.
pub(super) const QUERIES: [&str; 2] = ["query", "question"];
pub(super) const TOOLS: [&str; 3] = ["tools", "functions", "available_tools"];

fn letters(name: &str) -> impl Iterator<Item = char> {
    let alike = |c: char| if c.is_whitespace() { '_' } else { c };
    name.trim().chars().map(alike).flat_map(char::to_lowercase)
}

/// Whether two names mean the same column.
pub(super) fn same(a: &str, b: &str) -> bool {
    a == b || letters(a).eq(letters(b))
}

/// Whether one of `names` means this column.
pub(super) fn is_among(name: &str, names: &[impl AsRef<str>]) -> bool {
    names.iter().any(|other| same(other.as_ref(), name))
}

/// A column's name in lower case, with `_` between its words.
pub(super) fn normalized(name: &str) -> String {
    letters(name).map(|c| if c == '-' { '_' } else { c }).collect()
}
