//! What every release has stored still opens, with the results that it had then.

use std::fs;
use std::path::Path;

use candle_tune::candle_core::{Device, safetensors};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cli::{run, weights_in};
use crate::support::*;

fn copy_all(from: &Path, to: &Path) {
    if from.is_file() {
        return fs::write(to, fs::read(from).unwrap()).unwrap();
    }
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        copy_all(&entry.path(), &to.join(entry.file_name()));
    }
}

/// A copy of each release's samples, with their results.
fn samples() -> Vec<(TempDir, Value)> {
    let copied = |entry: std::io::Result<fs::DirEntry>| {
        let folder = TempDir::new().unwrap();
        copy_all(&entry.unwrap().path(), folder.path());
        let expected = read_json(folder.path().join("expected.json"));
        (folder, expected)
    };
    let all = Vec::from_iter(fs::read_dir(fixture("stored")).unwrap().map(copied));
    assert!(!all.is_empty());
    all
}

#[track_caller]
fn assert_loss(folder: &TempDir, flags: &str, expected: &Value) {
    let done = run(folder, &format!("eval --json {flags}"));
    let (loss, expected) = (done.json()["loss"].as_f64().unwrap(), expected.as_f64().unwrap());
    assert!((loss - expected).abs() < 2e-5, "{flags}: {loss}, not {expected}");
    assert!(!done.stderr().contains("warning"), "{}", done.stderr());
}

fn tensors(folder: &TempDir, out: &str) -> Named {
    let tensors = safetensors::load_buffer(&weights_in(folder, out), &Device::Cpu).unwrap();
    tensors.into_iter().map(|(name, tensor)| (name, values(&tensor))).collect()
}

#[test]
fn adapters_keep_their_base_quantization_tokens_labels_and_prompts() {
    for (folder, expected) in samples() {
        for name in ["run", "loftq", "classifier"] {
            let flags = format!("--adapter {name} --data ids.jsonl");
            assert_loss(&folder, &flags, &expected["peft"][name]);
        }
        for name in ["run", "loftq"] {
            let flags = format!("--adapter {name} --data rows.csv");
            assert_loss(&folder, &flags, &expected["worded"][name]);
            run(&folder, &format!("merge --json --adapter {name} --out worded-{name}")).json();
            let flags = format!("--model worded-{name} --data rows.csv");
            assert_loss(&folder, &flags, &expected["worded"][name]);
        }
        let on_dense = run(&folder, "eval --adapter loftq --data ids.jsonl --quantize none");
        on_dense.assert_fails(&["LoftQ", "--allow-other-base"]);
        run(&folder, "merge --json --adapter classifier --out merged").json();
        copy_all(&folder.path().join("example/llama"), &folder.path().join("copy"));
        let on_copy = "--adapter run --model copy --data ids.jsonl";
        assert_loss(&folder, on_copy, &expected["peft"]["run"]);
        edit_json(folder.path().join("copy/config.json"), json!({ "rms_norm_eps": 0.1 }));
        run(&folder, &format!("eval {on_copy}")).assert_fails(&["`rms_norm_eps`"]);
        edit_tensors(folder.path().join("example/llama/model.safetensors"), |tensors| {
            let norm = tensors.get_mut("model.norm.weight").unwrap();
            *norm = norm.neg().unwrap();
        });
        for line in ["eval --adapter run --data ids.jsonl", "merge --adapter run --out other"] {
            run(&folder, line).assert_fails(&["trained on other weights"]);
        }
    }
}

#[test]
fn quantized_bases_give_the_loss_that_they_give_in_transformers() {
    for (folder, expected) in samples() {
        for name in ["nf4", "int8"] {
            let flags = format!("--model {name} --data ids.jsonl");
            assert_loss(&folder, &flags, &expected["peft"][name]);
        }
    }
}

/// Leaves the run as a kill after its checkpoint would have, and returns what it ended with.
fn cut_short(folder: &TempDir) -> Named {
    let (finished, out) = (tensors(folder, "run"), folder.path().join("run"));
    edit_json(out.join("checkpoints/run.json"), json!({ "state": null }));
    let weights = "adapter_model.safetensors";
    fs::copy(out.join("checkpoints/step-3").join(weights), out.join(weights)).unwrap();
    finished
}

#[test]
fn a_run_stays_finished_or_resumes_to_the_same_end() {
    for (folder, _) in samples() {
        let (resume, before) = ("train --json --resume --out run", weights_in(&folder, "run"));
        assert_eq!(run(&folder, resume).json()["steps"], 6);
        assert!(weights_in(&folder, "run") == before);

        let (finished, resumed) = (cut_short(&folder), run(&folder, resume));
        assert_eq!(resumed.json()["steps"], 6);
        assert_mentions(&resumed.stderr(), &["resuming after step 3"]);
        assert_all_close(&tensors(&folder, "run"), &finished, 1e-4);
    }
}

#[test]
fn a_run_whose_data_now_reads_otherwise_says_how_to_go_on() {
    for (folder, _) in samples() {
        cut_short(&folder);
        let path = folder.path().join("rows.csv");
        let rows = fs::read_to_string(&path).unwrap();
        for more in ["a,b\n", "a,b<|endoftext|>c\n"] {
            fs::write(&path, format!("{}\n{more}", rows.trim_end())).unwrap();
            run(&folder, "train --resume --out run").assert_fails(&["arlier release", "--adapter"]);
        }
    }
}

#[test]
fn settings_files_repeat_their_run() {
    for (folder, _) in samples() {
        for file in ["settings.toml", "run/resolved-settings.toml"] {
            run(&folder, &format!("train --json --config {file} --out again --overwrite")).json();
            assert_all_close(&tensors(&folder, "again"), &tensors(&folder, "run"), 1e-4);
        }
    }
}

#[test]
fn a_newer_version_of_each_format_is_refused_and_left_as_it_is() {
    let resume = "train --resume --out run";
    let cases = [
        ("run/adapter_model.safetensors", "eval --adapter run --data ids.jsonl"),
        ("run/adapter_model.safetensors", "merge --adapter run --out merged"),
        ("nf4/model.safetensors", "eval --model nf4 --data ids.jsonl"),
        ("int8/model.safetensors", "eval --model int8 --data ids.jsonl"),
        ("run/checkpoints/run.json", resume),
        ("run/checkpoints/step-3/state.json", resume),
        ("run/resolved-settings.toml", resume),
        ("settings.toml", "train --config settings.toml --out again"),
    ];
    for (file, line) in cases {
        for (folder, _) in samples() {
            cut_short(&folder);
            let path = folder.path().join(file);
            let mut bytes = fs::read(&path).unwrap();
            let key = bytes.windows(7).position(|word| word == b"version").unwrap();
            *bytes[key..].iter_mut().find(|byte| byte.is_ascii_digit()).unwrap() = b'9';
            fs::write(&path, &bytes).unwrap();
            run(&folder, line).assert_fails(&[file, "version 9 needs a newer candle-tune"]);
            assert!(fs::read(path).unwrap() == bytes);
        }
    }
}
