//! Lists and numbers as messages and reports show them.

use std::fmt::Display;

/// The first few items, and a count of the rest.
pub(crate) fn some_of(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    const SHOWN: usize = 8;
    let mut items = items.into_iter();
    let mut shown: Vec<_> = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        0 => {}
        rest => shown.push(format!("and {rest} more")),
    }
    shown.join(separator)
}

/// With a comma between thousands.
pub(crate) fn grouped(n: usize) -> String {
    if n < 1000 { n.to_string() } else { format!("{},{:03}", grouped(n / 1000), n % 1000) }
}

/// In KiB, MiB or GiB.
pub(crate) fn size_text(bytes: usize) -> String {
    let power = (bytes.max(1).ilog2() / 10).clamp(1, 3);
    let unit = ["KiB", "MiB", "GiB"][power as usize - 1];
    format!("{:.1} {unit}", bytes as f64 / f64::from(1 << (10 * power)))
}

/// "1 step", "2 steps"
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// An option as messages name it: by a call of its setter, in backticks. Where a message proposes a
/// value, that stands in place of the dots. The command line spells each such call as its flag.
pub(crate) fn option(name: &str) -> String {
    format!("`.{}(..)`", name.replace('-', "_"))
}
