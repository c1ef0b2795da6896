//! The direction in which the crate's folders and files depend.

use std::collections::{BTreeMap, BTreeSet};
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

/// A file's code, without its comments and its tests.
fn code(path: &Path) -> String {
    let text = fs::read_to_string(path).unwrap();
    let text = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    Vec::from_iter(text.lines().filter_map(|line| line.split("//").next())).join("\n")
}

fn captured(pattern: &str, text: &str) -> Vec<String> {
    let pattern = Regex::new(pattern).unwrap();
    pattern.captures_iter(text).map(|found| found.unwrap()[1].to_owned()).collect()
}

/// For each file or subfolder of `folder`, those that it uses. `head` is the folder's own module.
fn imports(folder: &Path, head: &Path, module: &str) -> BTreeMap<String, BTreeSet<String>> {
    let name = |path: &Path| path.file_stem().unwrap().to_str().unwrap().to_owned();
    let children = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let children = Vec::from_iter(children.filter(|path| path != head && name(path) != "tests"));

    // Where each name that the folder's module has comes from.
    let own = code(head);
    let mut homes = BTreeMap::from_iter(children.iter().map(|path| (name(path), name(path))));
    for child in children.iter().map(|path| name(path)) {
        let used = captured(&format!(r"use (?:self::)?{child}::([^;]*);"), &own).join(" ");
        for item in captured(r"(\w+)", &used) {
            homes.entry(item).or_insert(child.clone());
        }
    }
    for item in captured(r"(?m)^(?:pub\S* )?(?:struct|enum|trait|fn|const|type|static) (\w+)", &own)
    {
        homes.entry(item).or_insert(name(head));
    }

    let resolve =
        |items: Vec<String>| items.into_iter().filter_map(|item| homes.get(&item).cloned());
    let body = Regex::new(r"(?m)^\s*(pub\S* )?(use|mod) [^;]*;").unwrap().replace_all(&own, "");
    let used = resolve(captured(r"(?<![.\w])([A-Z]\w+|\w+(?=::|\())", &body));
    let mut all = BTreeMap::from([(name(head), BTreeSet::from_iter(used))]);
    for child in &children {
        for file in sources(child).into_iter().filter(|file| name(file) != "tests") {
            let depth = file.strip_prefix(folder).unwrap().iter().count()
                - usize::from(name(&file) == "mod");
            let parent = vec!["super"; depth].join("::");
            let paths = captured(
                &format!(r"(?<!:)\b(?:{parent}|{module})::(\w+|\{{[^;]*\}})"),
                &code(&file),
            );
            all.entry(name(child))
                .or_default()
                .extend(resolve(captured(r"(?<!:)\b(\w+)", &paths.join(" "))));
        }
    }
    all
}

#[test]
fn no_files_of_a_folder_import_one_another_in_a_circle() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let heads = sources(&src)
        .into_iter()
        .filter(|file| file.ends_with("mod.rs") || file.ends_with("main.rs"));
    let mut count = 0;
    for head in heads {
        let folder = head.parent().unwrap();
        let path =
            folder.strip_prefix(&src).unwrap().iter().map(|part| format!("::{}", part.display()));
        let module =
            format!("crate{}", String::from_iter(path.filter(|_| head.ends_with("mod.rs"))));
        let mut left = imports(folder, &head, &module);
        count += left.values().map(BTreeSet::len).sum::<usize>();
        // Whatever uses nothing that is left is in no circle.
        while let Some(free) = left
            .keys()
            .find(|&file| left[file].iter().all(|used| used == file || !left.contains_key(used)))
        {
            left.remove(&free.clone());
        }
        assert!(left.is_empty(), "there is a circle in {}: {left:#?}", folder.display());
    }
    assert!(count > 400, "only {count} imports were found");
}
