//! Compares the public items that the docs show with `api/library.txt`. It takes the path of
//! rustdoc's JSON.

mod listing;

use std::collections::HashSet;
use std::path::Path;
use std::{fs, io};

use regex_lite::Regex;

/// Adds the words of all code in the Markdown files at `path`, and of the examples in Rust files.
fn collect_shown(path: &Path, words: &mut HashSet<String>) -> io::Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| collect_shown(&entry?.path(), words));
    }
    // The page on the design is for contributors, and promises nothing.
    let mark = match path.extension().and_then(|end| end.to_str()) {
        Some("md") if !path.ends_with("architecture.md") => "`",
        Some("rs") => "```",
        _ => return Ok(()),
    };
    for code in fs::read_to_string(path)?.split(mark).skip(1).step_by(2) {
        // A flag stands for its setter too.
        let shown = code.split(|c: char| !c.is_alphanumeric() && !"_-".contains(c));
        words.extend(shown.map(|word| word.trim_matches('-').replace('-', "_")));
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let json = std::env::args_os().nth(1).ok_or("give the path of rustdoc's JSON")?;
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    // The methods of derived traits.
    let implied =
        Regex::new(r"^pub fn [^(]*::(clone|fmt|eq|hash|(partial_)?cmp|(de)?serialize)[(<]")?;
    // Other crates may rearrange their modules.
    let ours_or_std = Regex::new(r"\bcandle_tune::|\b(core|alloc|std)::([a-z_0-9]+::)+")?;
    let errors = Regex::new(r"\b(core|std)::(io::)?error::Error\b")?;
    let foreign = Regex::new(r"\b(serde|candle_core|candle_nn)(_core)?::([a-z_0-9]+::)+")?;

    let lines = api.into_items().map(|item| item.to_string());
    let lines = lines.filter(|line| !implied.is_match(line));
    let short = |line: String| {
        let line = errors.replace_all(&line, "${2}error::Error");
        foreign.replace_all(&ours_or_std.replace_all(&line, ""), "$1::").into()
    };
    let (root, mut shown) = (Path::new(env!("CARGO_MANIFEST_DIR")).join(".."), HashSet::new());
    for place in ["README.md", "docs", "src"] {
        collect_shown(&root.join(place), &mut shown)?;
    }
    // An item goes by the last name of its path, and `Send` and `Sync` by their type's.
    let name = Regex::new(
        r"^(?:#\S+ )*(?:pub (?:[a-z]+ )*|impl.* (?:Send|Sync) for )(?:\w+(?:<[^>]*>)?::)*(\w+)",
    )?;
    let is_shown = |line: &String| name.captures(line).is_some_and(|name| shown.contains(&name[1]));
    listing::assert_is_listed(
        concat!(env!("CARGO_MANIFEST_DIR"), "/library.txt"),
        lines.map(short).filter(is_shown),
    );
    Ok(())
}
