//! What a merge, a quantization or an export leaves when it is killed.
#![cfg(all(unix, feature = "cli"))]

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::cli::run;
use crate::support::*;

const MERGE: &str = "merge --json --model @llama/model --adapter @llama/adapter --out out";
const QUANTIZE: &str = "quantize --json --model @llama/model --quantize int8 --out out";
const EXPORT: &str =
    "export --json --model @stock/llama/model --adapter @stock/llama/blocks --out out/a.gguf";

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names = Vec::from_iter(entries.map(|name| name.into_string().unwrap()));
    names.sort();
    names
}

/// A limit on a file's size ends the command by a signal, in the middle of its first file.
fn kill(folder: &TempDir, line: &str) -> std::path::PathBuf {
    let command = Run::command(folder.path(), line, &[]);
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -c 0; ulimit -f 1; exec \"$@\"", "sh"]).arg(command.get_program());
    let output = limited.args(command.get_args()).current_dir(folder).output().unwrap();
    assert_eq!(output.status.code(), None);
    let out = folder.path().join("out");
    let [stage] = &names(&out)[..] else { panic!("{:?}", names(&out)) };
    assert!(stage.starts_with(".unfinished"));
    out.join(stage)
}

#[test]
fn the_next_attempt_clears_what_a_kill_left() {
    for line in [MERGE, QUANTIZE, EXPORT] {
        let (folder, unbroken) = (TempDir::new().unwrap(), TempDir::new().unwrap());
        kill(&folder, line);
        kill(&folder, line);
        let [found, wanted] = [&folder, &unbroken].map(|folder| {
            run(folder, line).json();
            let out = folder.path().join("out");
            Vec::from_iter(
                names(&out).into_iter().map(|name| (fs::read(out.join(&name)).unwrap(), name)),
            )
        });
        assert!(found == wanted, "{line}");
    }
}

#[test]
fn nothing_is_cleared_that_is_not_our_own() {
    for path in ["notes.txt", "config.json", ".unfinished-model/config.json", "STAGE/notes.txt"] {
        let folder = TempDir::new().unwrap();
        let (stage, out) = (kill(&folder, MERGE), folder.path().join("out"));
        let own = out.join(path.replace("STAGE", stage.file_name().unwrap().to_str().unwrap()));
        fs::create_dir_all(own.parent().unwrap()).and_then(|()| fs::write(&own, "mine")).unwrap();
        run(&folder, MERGE).assert_fails(&["not an empty folder"]);
        run(&folder, EXPORT).json();
        assert!(own.exists() && stage.join("model.safetensors").exists());
    }

    let (folder, elsewhere) = (TempDir::new().unwrap(), copy("llama/model"));
    fs::create_dir(folder.path().join("out")).unwrap();
    std::os::unix::fs::symlink(&elsewhere, folder.path().join("out/.unfinishedAbC123")).unwrap();
    run(&folder, MERGE).assert_fails(&["not an empty folder"]);
    load(&elsewhere).unwrap();
}

#[test]
fn the_work_of_a_living_process_is_left_alone() {
    for line in [MERGE, EXPORT] {
        let folder = TempDir::new().unwrap();
        let stage = kill(&folder, line);
        let journal = fs::File::open(stage.join(".journal")).unwrap();
        journal.lock().unwrap();
        match line {
            MERGE => run(&folder, line).assert_fails(&["another process"]),
            _ => drop(run(&folder, line).json()),
        }
        assert_eq!(names(&stage).len(), 2);
    }
}

/// Too short a moment for a kill to hit, so the state is made by hand.
#[test]
fn files_that_had_moved_into_place_are_cleared_unless_they_changed_since() {
    for is_replaced in [false, true] {
        let folder = TempDir::new().unwrap();
        let (stage, out) = (kill(&folder, MERGE), folder.path().join("out"));
        let moved = ["model-00001-of-00002.safetensors", "additional_chat_templates/rag.jinja"];
        fs::create_dir(out.join("additional_chat_templates")).unwrap();
        let mut journal = json!({});
        for (place, name) in [(&out, moved[0]), (&out, moved[1]), (&stage, "config.json")] {
            fs::write(place.join(name), "ours").unwrap();
            journal[name] = json!((4, fs::metadata(place.join(name)).unwrap().modified().unwrap()));
        }
        fs::write(stage.join(".journal"), journal.to_string()).unwrap();
        if is_replaced {
            fs::write(out.join(moved[0]), "the user's").unwrap();
            run(&folder, MERGE).assert_fails(&[moved[0]]);
        } else {
            run(&folder, MERGE).json();
            assert_eq!(names(&out), names(&fixture("llama/model")));
        }
        assert!(moved.iter().all(|name| out.join(name).exists() == is_replaced));
    }
}
