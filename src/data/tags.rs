//! Tags such as `B-PER`, and the entities that runs of them stand for.

use std::ops::Range;

/// A tag's place in its entity, as one of `BIES`, and the entity's kind. A tag without a prefix,
/// such as a part of speech, counts as an inner one. `O` has no kind.
pub(super) fn parsed(tag: &str) -> Option<(char, &str)> {
    match tag.split_once('-') {
        Some(("B", kind)) => Some(('B', kind)),
        Some(("I", kind)) => Some(('I', kind)),
        Some(("E" | "L", kind)) => Some(('E', kind)),
        Some(("S" | "U", kind)) => Some(('S', kind)),
        _ => match tag {
            "O" => None,
            "B" | "I" | "E" | "S" => tag.chars().next().map(|place| (place, "_")),
            _ => Some(('I', tag)),
        },
    }
}

/// The kind and the words of each entity, as seqeval finds them by default.
pub(crate) fn chunks<'a>(tags: impl IntoIterator<Item = &'a str>) -> Vec<(&'a str, Range<usize>)> {
    let (mut all, mut is_open) = (Vec::<(&str, Range<usize>)>::new(), false);
    for (at, tag) in tags.into_iter().enumerate() {
        let Some((place, kind)) = parsed(tag) else {
            is_open = false;
            continue;
        };
        match all.last_mut().filter(|last| is_open && last.0 == kind && matches!(place, 'I' | 'E'))
        {
            Some((_, words)) => words.end = at + 1,
            None => all.push((kind, at..at + 1)),
        }
        is_open = matches!(place, 'B' | 'I');
    }
    all
}

/// The tag for a later part of a word that has this one, if that is clear.
pub(super) fn continued(tag: &str) -> Option<String> {
    match parsed(tag) {
        Some(('B', _)) => Some(format!("I{}", &tag[1..])),
        Some(('E' | 'S', _)) => None,
        _ => Some(tag.into()),
    }
}
