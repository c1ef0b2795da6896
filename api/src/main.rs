//! Compares the public items in the rustdoc JSON at the given path with `api/library.txt`.

mod listing;

use regex_lite::Regex;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let json = std::env::args_os().nth(1).ok_or("give the path of rustdoc's JSON")?;
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    // Of the traits that the compiler implements, only Send and Sync are promised.
    let unpromised = Regex::new(r"^impl.*(Freeze|Unpin|UnwindSafe|Structural|!core::marker)")?;
    // `impl Clone for T` says all that `fn T::clone` would.
    let implied =
        Regex::new(r"^pub fn [^(]*::(clone|fmt|eq|hash|(partial_)?cmp|(de)?serialize)[(<]")?;
    // Other crates may rearrange their modules.
    let ours_or_std = Regex::new(r"\bcandle_tune::|\b(core|alloc|std)::([a-z_0-9]+::)+")?;
    let errors = Regex::new(r"\b(core|std)::(io::)?error::Error\b")?;
    let foreign = Regex::new(r"\b(serde|candle_core|candle_nn)(_core)?::([a-z_0-9]+::)+")?;

    let lines = api.into_items().map(|item| item.to_string());
    let lines = lines.filter(|line| !unpromised.is_match(line) && !implied.is_match(line));
    let short = |line: String| {
        let line = errors.replace_all(&line, "${2}error::Error");
        foreign.replace_all(&ours_or_std.replace_all(&line, ""), "$1::").into()
    };
    listing::assert_is_listed(
        concat!(env!("CARGO_MANIFEST_DIR"), "/library.txt"),
        lines.map(short),
    );
    Ok(())
}
