//! Holds what is public to its listing.

use std::collections::BTreeSet;
use std::fs;

/// A line that is gone is a break. New ones are added to the file if `EXTEND_API` is set.
#[track_caller]
pub fn assert_is_listed(path: &str, found: impl IntoIterator<Item = String>) {
    let text = fs::read_to_string(path).unwrap();
    let listed = BTreeSet::from_iter(text.lines().map(String::from));
    let mut found = Vec::from_iter(found);
    let mut seen = BTreeSet::new();
    found.retain(|line| seen.insert(line.clone()));

    let gone = Vec::from_iter(listed.difference(&seen));
    assert!(gone.is_empty(), "users depend on these lines of {path}: {gone:#?}");
    let new = Vec::from_iter(seen.difference(&listed));
    if std::env::var_os("EXTEND_API").is_some() {
        fs::write(path, found.join("\n") + "\n").unwrap();
    } else {
        assert!(new.is_empty(), "if these are meant to last, run this with EXTEND_API=1: {new:#?}");
    }
}
