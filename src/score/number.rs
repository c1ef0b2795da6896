//! The last number in a text.

use std::sync::LazyLock;

use fancy_regex::{Match, Regex};

/// Digits, perhaps in groups of thousands, with decimals or a denominator.
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    let whole = r"(?:[0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+)";
    Regex::new(&format!(r"{whole}(?:\.[0-9]+|/[0-9]+)?|\B\.[0-9]+")).expect("a valid pattern")
});

fn find_last(text: &str) -> Option<Match<'_>> {
    NUMBER.find_iter(text).map_while(Result::ok).last()
}

/// The number in one spelling, so that `1,200.50` equals `1200.5`.
pub(super) fn last(text: &str) -> Option<String> {
    find_last(text).map(|found| spelled(text, found))
}

fn spelled(text: &str, found: Match<'_>) -> String {
    let digits = found.as_str().replace(',', "");
    let (whole, decimals) = digits.split_once('.').unwrap_or((&digits, ""));
    let number = format!("{}.{}", whole.trim_start_matches('0'), decimals.trim_end_matches('0'));
    // A dash after a word or a number joins or subtracts.
    let before = text[..found.start()].trim_end_matches(['$', '€', '£']).strip_suffix(['-', '−']);
    let is_signed =
        before.is_some_and(|it| !it.ends_with(|c: char| c.is_alphanumeric() || c == ')'));
    let sign = if is_signed && number != "." { "-" } else { "" };
    format!("{sign}{number}")
}

/// The same as [`last`], unless the number is a part of a formula, as in `x^2` or `1.5e2`.
pub(crate) fn last_whole(text: &str) -> Option<String> {
    let found = find_last(text)?;
    let is_apart = |c: char| c.is_whitespace() || c == '=';
    let before = text[..found.start()].rsplit(is_apart).next()?;
    let around = [before, text[found.end()..].split(is_apart).next()?].concat();
    let plain = [r"\boxed{", r"\$", r"\%", r"\(", r"\)", r"\[", r"\]"];
    let around = plain.iter().fold(around, |around, plain| around.replace(plain, ""));
    let is_part = around.contains(|c: char| c.is_ascii_digit() || r"^{\".contains(c));
    (!is_part).then(|| spelled(text, found))
}

/// The same as [`last`], if no word follows it, and it is not the last part of a date, a name or a statement.
pub(super) fn at_the_end(text: &str) -> Option<String> {
    let found = find_last(text)?;
    let (before, rest) = (&text[..found.start()], &text[found.end()..]);
    let before = before.strip_suffix(['-', ':', '.', '/', '_']).unwrap_or(before);
    let is_joined = before.ends_with(|c: char| c.is_ascii_alphanumeric());
    let rest = rest.trim_end().trim_end_matches("</answer>");
    (!is_joined && !rest.contains(|c: char| c.is_alphabetic() || c == ';'))
        .then(|| spelled(text, found))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_number_that_stands_alone_is_a_final_number() {
        for text in ["1950-11-15", "at 10:15", "v1.2.15", "id_15", "AB15", "WHERE a = 15;"] {
            assert_eq!(super::at_the_end(text), None, "{text}");
        }
        for text in ["15", "#### 15", "3*5=15.", "Answer: $15", "答案是15"] {
            assert_eq!(super::at_the_end(text).as_deref(), Some("15."), "{text}");
        }
    }
}
