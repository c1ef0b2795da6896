//! The direction in which the crate's folders depend.

use std::fs;
use std::path::{Path, PathBuf};

use fancy_regex::Regex;

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(Some(path.with_extension("rs")).filter(|path| path.exists())),
    }
}

#[test]
fn each_folder_uses_only_those_above_it_in_the_architectures_table() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap();
    let (page, lib) = (read("docs/architecture.md".as_ref()), read("src/lib.rs".as_ref()));
    let rows = page.lines().filter_map(|line| line.strip_prefix("| `")?.split_once(" | "));
    let order = Vec::from_iter(
        rows.flat_map(|row| row.0.split(['`', ',', ' '])).filter(|name| !name.is_empty()),
    );
    // A name at the crate's root stands for the folder that it is from.
    let place = |name: &str| {
        let exports =
            |line: &&str| line.split([':', '{', '}', ',', ' ', ';']).any(|word| word == name);
        let from = lib.lines().filter_map(|line| line.strip_prefix("pub use ")).find(exports);
        let folder = from.and_then(|line| line.split("::").next()).unwrap_or(name);
        order.iter().position(|known| *known == folder)
    };

    let uses = Regex::new(r"(?m)^[^/\n]*?\bcrate::(\w+|\{[^}]*\})").unwrap();
    let mut count = 0;
    for entry in fs::read_dir(root.join("src")).unwrap() {
        let path = entry.unwrap().path();
        let folder = path.file_stem().unwrap().to_str().unwrap();
        let Some(own) = place(folder) else {
            assert_eq!(folder, "lib", "the table lacks it");
            continue;
        };
        for file in sources(&path) {
            let text = read(&file);
            for found in uses.captures_iter(&text).map(Result::unwrap) {
                for used in found[1].split(['{', '}', ',', ' ']).filter_map(place) {
                    assert!(used <= own, "{} uses `{}`", file.display(), order[used]);
                    count += 1;
                }
            }
        }
    }
    assert!(count > 500, "only {count} uses were found");
}
