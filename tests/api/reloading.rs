//! An adapter in other processes: ones that reload it, and ones that die while saving it.
//!
//! Each test starts this binary again to run itself, and tells it by a variable that it is the child.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::candle_core::{DType, pickle, safetensors};
use candle_tune::data::Labels;
use candle_tune::lora::{self, LoraConfig, Targets};
use candle_tune::quant::Quantization;
use candle_tune::train::{Model, TrainConfig, Trainer};
use candle_tune::{CausalLm, Checkpoint, Classifier, LoadOptions};

use crate::classifiers::{CLASSIFIERS, model_of, scores, texts};
use crate::support::*;
use crate::trained::extended;

const FOLDER: &str = "CANDLE_TUNE_TEST_FOLDER";

fn child(test: &str, folder: &Path) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &format!("reloading::{test}")]).env(FOLDER, folder);
    command
}

fn folder_of_child() -> Option<PathBuf> {
    std::env::var_os(FOLDER).map(Into::into)
}

#[track_caller]
fn assert_passes(command: &mut Command) {
    let output = command.output().unwrap();
    assert_mentions(&String::from_utf8_lossy(&output.stdout), &["ok. 1 passed"]);
}

const PRECISIONS: [(DType, Option<Quantization>); 5] = [
    (DType::F32, None),
    (DType::BF16, None),
    (DType::F16, None),
    (DType::F32, Some(Quantization::Int8)),
    (DType::BF16, Some(Quantization::Nf4)),
];

/// Writes the case's model in another type.
fn convert(case: &str, dtype: DType, folder: &Path) {
    std::fs::create_dir_all(folder).unwrap();
    let mut tensors = std::collections::HashMap::new();
    for path in
        std::fs::read_dir(fixture(&model_of(case))).unwrap().map(|entry| entry.unwrap().path())
    {
        match path.extension().unwrap().to_str().unwrap() {
            "safetensors" => tensors
                .extend(safetensors::load(path, &candle_tune::candle_core::Device::Cpu).unwrap()),
            "bin" => tensors.extend(pickle::read_all(path).unwrap()),
            _ => drop(std::fs::copy(&path, folder.join(path.file_name().unwrap())).unwrap()),
        }
    }
    tensors.values_mut().for_each(|tensor| *tensor = tensor.to_dtype(dtype).unwrap());
    safetensors::save(&tensors, folder.join("model.safetensors")).unwrap();
}

/// The parent trains and saves, and records the logits' bits. A child loads, and compares.
fn train_or_reload<M: Model>(
    mut model: M,
    folder: &Path,
    config: LoraConfig,
    data: &[M::Example],
    logits: impl Fn(&M) -> Vec<f32>,
) {
    let bits = |model: &M| logits(model).into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>();
    if folder_of_child().is_some() {
        adapter::load(&mut model, folder).unwrap();
        assert!(
            bits(&model) == std::fs::read(folder.join("logits")).unwrap(),
            "{}",
            folder.display()
        );
    } else {
        lora::inject(&mut model, &config.targets(Targets::AllLinear).dropout(0.1)).unwrap();
        let before = bits(&model);
        Trainer::new(TrainConfig::new().steps(3).lr(0.01)).fit(&mut model, data).unwrap();
        assert_ne!(bits(&model), before);
        adapter::save(&model, folder, SaveOptions::new()).unwrap();
        std::fs::write(folder.join("logits"), bits(&model)).unwrap();
    }
}

#[test]
fn ten_fresh_processes_give_the_trained_logits_bit_for_bit() {
    let own = tempfile::tempdir().unwrap();
    let root = folder_of_child().unwrap_or(own.path().into());
    for (case, (index, (dtype, method))) in CLASSIFIERS
        .iter()
        .flat_map(|case| PRECISIONS.into_iter().enumerate().map(move |way| (*case, way)))
    {
        let folder = root.join(format!("{case}-{index}"));
        // Each process draws another pooler and head.
        let mut options = LoadOptions::new().seed(std::process::id().into());
        options = method.into_iter().fold(options, LoadOptions::quantize);
        let mut labelled = options.clone();
        if folder_of_child().is_none() {
            convert(case, dtype, &folder);
            labelled = labelled.labels(Labels::new(0..3).unwrap());
        }
        let base = Checkpoint::open(&folder).unwrap();
        let model = Classifier::load(&base, labelled).unwrap();
        train_or_reload(
            model,
            &folder.join("classifier"),
            LoraConfig::new(2),
            &texts(case),
            |model| scores(model, case),
        );
        if CASES.contains(&case) {
            let config = LoraConfig::new(2).train_vectors(true).added_tokens(&extended(case));
            train_or_reload(
                CausalLm::load(&base, options).unwrap(),
                &folder.join("lm"),
                config,
                &examples(case),
                logits,
            );
        }
    }
    for threads in (1..=10).filter(|_| folder_of_child().is_none()) {
        assert_passes(
            child("ten_fresh_processes_give_the_trained_logits_bit_for_bit", &root)
                .env("RAYON_NUM_THREADS", (1 + threads % 3).to_string()),
        );
    }
}

/// Two adapters that differ in every file.
fn old_and_new() -> [CausalLm; 2] {
    let mut new = base("llama");
    lora::inject(&mut new, &LoraConfig::new(2).added_tokens(&extended("llama"))).unwrap();
    [adapted("llama"), new]
}

/// Which of the two the folder holds, with its own tokenizer.
fn which(folder: &Path) -> usize {
    let mut model = base("llama");
    adapter::load(&mut model, folder).unwrap();
    let found = old_and_new().iter().position(|other| logits(other) == logits(&model)).unwrap();
    let tokens = adapter::tokenizer(&checkpoint("llama"), folder).unwrap().encode("<cup>").unwrap();
    assert_eq!(tokens == [283], found == 1);
    found
}

#[test]
fn a_killed_save_leaves_one_whole_adapter() {
    let models = old_and_new();
    if let Some(folder) = folder_of_child() {
        std::fs::write(folder.join("started"), "").unwrap();
        return models
            .iter()
            .cycle()
            .take(100_000)
            .for_each(|model| drop(adapter::save(model, &folder, SaveOptions::new()).unwrap()));
    }
    let folder = copy("llama/adapter");
    let (mut seen, mut interrupted) = ([0; 2], 0);
    for round in 0..1000 {
        let mut saver = child("a_killed_save_leaves_one_whole_adapter", folder.path())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        while std::fs::remove_file(folder.path().join("started")).is_err() {
            assert!(saver.try_wait().unwrap().is_none(), "the child ended");
            std::thread::yield_now();
        }
        std::thread::sleep(std::time::Duration::from_micros(round * 937 % 30_000));
        saver.kill().unwrap();
        assert!(!saver.wait().unwrap().success());
        seen[which(folder.path())] += 1;
        let mut files = std::fs::read_dir(&folder).unwrap();
        interrupted +=
            usize::from(files.any(|file| file.unwrap().path().extension().unwrap() == "pending"));
        if interrupted >= 20 && !seen.contains(&0) {
            return;
        }
    }
    panic!("too few kills fell within a save: {interrupted}, {seen:?}");
}

/// A limit on a file's size makes writes fail as a full disk does: here in the weights, and then in
/// the tokenizer after the weights are written.
#[cfg(unix)]
#[test]
fn a_save_without_room_leaves_the_old_adapter() {
    if let Some(folder) = folder_of_child() {
        let tokens = (0..300).map(|index| format!("<{index:0>200}>"));
        let (mut model, tokenizer) =
            (base("llama"), checkpoint("llama").tokenizer().unwrap().add_tokens(tokens).unwrap());
        lora::inject(&mut model, &LoraConfig::new(1).added_tokens(&tokenizer)).unwrap();
        return assert_fails(
            adapter::save(&model, folder, SaveOptions::new()),
            &["cannot write the adapter", "too large"],
        );
    }
    for blocks in [1, 70] {
        let folder = copy("llama/adapter");
        let saver = child("a_save_without_room_leaves_the_old_adapter", folder.path());
        let script = format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$@\"");
        assert_passes(
            Command::new("sh")
                .args(["-c", &script, "sh"])
                .arg(saver.get_program())
                .args(saver.get_args())
                .env(FOLDER, folder.path()),
        );
        assert_eq!((which(folder.path()), std::fs::read_dir(&folder).unwrap().count()), (0, 2));
    }
}

#[test]
fn the_tokenizer_of_a_damaged_adapter_goes_when_that_is_replaced() {
    let folder = copy("llama/adapter");
    std::fs::write(folder.path().join("tokenizer.json"), "{}").unwrap();
    std::fs::write(folder.path().join("adapter_model.safetensors"), "cut").unwrap();
    adapter::save(&adapted("llama"), &folder, SaveOptions::new()).unwrap();
    assert!(!folder.path().join("tokenizer.json").exists());
}
