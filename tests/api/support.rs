//! Fixtures and assertions.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use candle_tune::candle_core::{DType, Device, Tensor, safetensors};
use candle_tune::data::Example;
use candle_tune::merge::{self, MergeOptions, Merged};
use candle_tune::nn::{ModuleTree, Pass};
use candle_tune::quant::QuantConfig;
use candle_tune::train::Model;
use candle_tune::{CausalLm, Checkpoint, LoadOptions, adapter, lora};
use serde_json::Value;
use tempfile::TempDir;

pub const CASES: [&str; 26] = [
    "gpt2",
    "gpt2-original",
    "llama",
    "llama3",
    "llama-linear-rope",
    "mistral",
    "qwen2",
    "qwen3",
    "granite",
    "gemma2",
    "gemma3-text",
    "phi3",
    "smollm3",
    "olmo2",
    "olmo3",
    "lfm2",
    "gemma4-text",
    "gemma3",
    "mistral3",
    "qwen3-vl",
    "qwen3.5",
    "gemma4",
    "qwen3-moe",
    "mixtral",
    "qwen3.5-moe",
    "gpt-oss",
];

pub const MIXTURES: [&str; 4] = ["qwen3-moe", "mixtral", "qwen3.5-moe", "gpt-oss"];

pub type Named = BTreeMap<String, Vec<f32>>;

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(path)
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn load(folder: impl AsRef<Path>) -> candle_tune::Result<CausalLm> {
    CausalLm::load(&Checkpoint::open(folder)?, LoadOptions::new())
}

pub fn checkpoint(case: &str) -> Checkpoint {
    Checkpoint::open(fixture(case).join("model")).unwrap()
}

/// The case's model, without dropout.
pub fn base(case: &str) -> CausalLm {
    CausalLm::load(&checkpoint(case), LoadOptions::new().model_dropout(0.0)).unwrap()
}

/// The same with PEFT's adapter, whose B is not zero.
pub fn adapted(case: &str) -> CausalLm {
    let mut model = base(case);
    adapter::load(&mut model, fixture(case).join("adapter")).unwrap();
    model
}

/// The case's model, quantized while it loads.
pub fn quantized(case: &str, config: impl Into<QuantConfig>) -> candle_tune::Result<CausalLm> {
    CausalLm::load(&checkpoint(case), LoadOptions::new().model_dropout(0.0).quantize(config))
}

/// The folder that merging the adapter into the base gives.
pub fn merged(
    base: impl AsRef<Path>,
    adapter: impl AsRef<Path>,
    options: MergeOptions,
) -> (TempDir, merge::Report) {
    let (folder, base) = (TempDir::new().unwrap(), Checkpoint::open(base).unwrap());
    let report = Merged::open(&base, adapter, options).unwrap().save(&folder).unwrap();
    (folder, report)
}

pub fn in_f32() -> MergeOptions {
    MergeOptions::new().dtype(DType::F32)
}

/// The ids that the fixtures in `stock` were run on.
pub const STOCK_IDS: [u32; 7] = [3, 14, 15, 9, 26, 5, 35];

pub const FRAGILE: &str = "model.layers.0.mlp.down_proj";

/// A model whose [`FRAGILE`] layer has a huge weight in every row, on an input that is always
/// zero, and sequences that the dense model continues with confidence.
pub fn fragile_model() -> (TempDir, Vec<Example>) {
    let folder = copy("llama/model");
    edit_tensors(folder.path().join("model.safetensors"), |tensors| {
        let mut change = |name: &str, change: &dyn Fn(usize, f32) -> f32| {
            let tensor = tensors.get_mut(name).unwrap();
            let changed = values(tensor).into_iter().enumerate().map(|(i, value)| change(i, value));
            *tensor = Tensor::from_vec(changed.collect(), tensor.shape(), &Device::Cpu).unwrap();
        };
        change("model.layers.0.mlp.up_proj.weight", &|i, value| if i < 18 { 0.0 } else { value });
        change(&format!("{FRAGILE}.weight"), &|i, value| if i % 35 == 0 { 1e4 } else { value });
        change("model.norm.weight", &|_, value| 4.0 * value);
    });
    let model = load(&folder).unwrap();
    let continued = |first| {
        let mut ids = vec![first];
        while ids.len() < 30 {
            let logits = model.logits(&ids, &Pass::eval()).unwrap();
            ids.extend(logits.argmax(1).unwrap().to_vec1::<u32>().unwrap().last());
        }
        Example::new(ids)
    };
    (folder, [10, 20, 30, 40].map(continued).into())
}

pub fn expected(case: &str) -> Value {
    read_json(fixture(case).join("expected.json"))
}

/// The peer's tensors whose names start with `prefix`.
pub fn reference(case: &str, prefix: &str) -> Named {
    let tensors =
        safetensors::load(fixture(case).join("expected.safetensors"), &Device::Cpu).unwrap();
    tensors
        .iter()
        .filter_map(|(name, tensor)| Some((name.strip_prefix(prefix)?.to_owned(), values(tensor))))
        .collect()
}

pub fn examples(case: &str) -> Vec<Example> {
    let example = |row: &Value| {
        let labels: Vec<i64> = serde_json::from_value(row["labels"].clone()).unwrap();
        Example::with_labels(serde_json::from_value(row["input_ids"].clone()).unwrap(), &labels)
            .unwrap()
    };
    expected(case)["examples"].as_array().unwrap().iter().map(example).collect()
}

/// A copy of a fixture folder, to change.
pub fn copy(path: &str) -> TempDir {
    fn fill(from: &Path, to: &Path) {
        fs::create_dir_all(to).unwrap();
        for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
            match (entry.path(), to.join(entry.file_name())) {
                (from, to) if from.is_dir() => fill(&from, &to),
                (from, to) => fs::write(to, fs::read(from).unwrap()).unwrap(),
            }
        }
    }
    let copy = TempDir::new().unwrap();
    fill(&fixture(path), copy.path());
    copy
}

/// Sets the keys of `changes` in a JSON file.
pub fn edit_json(path: impl AsRef<Path>, changes: Value) {
    let mut json = read_json(&path);
    json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(path, json.to_string()).unwrap();
}

/// Takes a key out of the record in a file of tensors, as if an earlier release had written it.
pub fn forget(file: impl AsRef<Path>, key: &str) {
    let (mut bytes, key) = (std::fs::read(&file).unwrap(), format!("\\\"{key}\\\""));
    let at = bytes.windows(key.len()).position(|word| word == key.as_bytes()).unwrap();
    bytes[at + 2] = b'_';
    std::fs::write(file, bytes).unwrap();
}

pub fn edit_tensors(
    path: impl AsRef<Path>,
    edit: impl FnOnce(&mut std::collections::HashMap<String, Tensor>),
) {
    let mut tensors = safetensors::load(&path, &Device::Cpu).unwrap();
    edit(&mut tensors);
    safetensors::save(&tensors, path).unwrap();
}

pub fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

pub fn logits(model: &CausalLm) -> Vec<f32> {
    values(&model.logits(&[3, 141, 5, 92, 65, 35, 89], &Pass::eval()).unwrap())
}

pub fn weights(model: &impl ModuleTree) -> Named {
    lora::parameters(model).unwrap().into_iter().map(|(name, var)| (name, values(&var))).collect()
}

/// The mean loss and its gradients.
pub fn gradients<M: Model>(model: &M, examples: &[M::Example], pass: &Pass) -> (f32, Named) {
    let loss = model.loss(&examples.iter().collect::<Vec<_>>(), pass).unwrap();
    let mean = (loss.sum() / loss.count() as f64).unwrap();
    let store = mean.backward().unwrap();
    let gradients = lora::parameters(model)
        .unwrap()
        .into_iter()
        .map(|(name, var)| (name, values(store.get(&var).unwrap())));
    (mean.to_scalar().unwrap(), gradients.collect())
}

/// Every value within `tolerance` times the reference's largest magnitude.
#[track_caller]
pub fn assert_close(what: &str, found: &[f32], reference: &[f32], tolerance: f32) {
    assert_eq!(found.len(), reference.len(), "{what}");
    let scale = reference.iter().fold(0.0_f32, |scale, value| scale.max(value.abs()));
    assert!(scale > 0.0, "{what}: the reference is all zeros");
    for (i, (a, b)) in found.iter().zip(reference).enumerate() {
        assert!((a - b).abs() <= tolerance * scale, "{what}[{i}] is {a}, not {b} (scale {scale})");
    }
}

#[track_caller]
pub fn assert_all_close(found: &Named, reference: &Named, tolerance: f32) {
    assert!(!found.is_empty());
    assert_eq!(found.keys().collect::<Vec<_>>(), reference.keys().collect::<Vec<_>>());
    for (name, values) in found {
        assert_close(name, values, &reference[name], tolerance);
    }
}

/// The loss and the gradients of a case in `encoders`, beside the peer's.
#[track_caller]
pub fn assert_learns_as_the_peer<M: Model>(case: &str, model: &M, examples: &[M::Example]) {
    let (folder, (loss, found)) =
        (format!("encoders/{case}"), gradients(model, examples, &Pass::train(0, 0)));
    assert_close(case, &[loss], &reference(&folder, "loss")[""], 1e-5);
    assert_all_close(&found, &reference(&folder, "gradient."), 1e-4);
}

#[track_caller]
pub fn assert_mentions(message: &str, words: &[&str]) {
    for word in words {
        assert!(message.contains(word), "`{word}` is not in: {message}");
    }
}

/// An error whose message has all of `words`.
#[track_caller]
pub fn assert_fails<T: Debug>(result: candle_tune::Result<T>, words: &[&str]) {
    assert_mentions(&result.unwrap_err().to_string(), words);
}

/// What a run of the command printed.
#[cfg(feature = "cli")]
pub struct Run(pub std::process::Output);

#[cfg(feature = "cli")]
impl Run {
    /// Runs `candle-tune` in `folder`, offline unless `env` says otherwise. Spaces separate the
    /// arguments, and `@` starts the path of a fixture.
    pub fn new(folder: &Path, line: &str, env: &[(&str, &str)]) -> Self {
        Self(Self::command(folder, line, env).output().unwrap())
    }

    pub fn command(folder: &Path, line: &str, env: &[(&str, &str)]) -> std::process::Command {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_candle-tune"));
        command.args(
            line.split_whitespace().map(|arg| arg.strip_prefix('@').map_or(arg.into(), fixture)),
        );
        for (name, _) in std::env::vars_os().filter(|(name, _)| {
            name.to_string_lossy().starts_with("HF_") || name == "HUGGINGFACE_HUB_CACHE"
        }) {
            command.env_remove(name);
        }
        command
            .env("HF_HOME", folder.join("hf"))
            .env("HF_HUB_OFFLINE", "1")
            .env("NO_PROXY", "127.0.0.1");
        command.env("RUST_BACKTRACE", "1").envs(env.iter().copied()).current_dir(folder);
        command
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.0.stderr).into()
    }

    /// The output of a successful run with `--json`.
    #[track_caller]
    pub fn json(&self) -> Value {
        assert!(self.0.status.success(), "{}", self.stderr());
        serde_json::from_slice(&self.0.stdout).unwrap()
    }

    /// What a successful run printed.
    #[track_caller]
    pub fn stdout(&self) -> String {
        assert!(self.0.status.success(), "{}", self.stderr());
        String::from_utf8_lossy(&self.0.stdout).into()
    }

    #[track_caller]
    pub fn assert_fails(&self, words: &[&str]) {
        let stderr = self.stderr();
        assert!(
            matches!(self.0.status.code(), Some(1 | 2)) && self.0.stdout.is_empty(),
            "{:?}: {stderr}",
            self.0.status
        );
        assert!(!stderr.contains("backtrace") && !stderr.contains("::"), "{stderr}");
        assert_mentions(&stderr[stderr.find("error: ").expect("an error line")..], words);
    }
}

/// The mean squared change that dropout makes in what `run` gives.
pub fn dropout_noise(draws: usize, run: impl Fn(&Pass) -> Vec<f32>) -> f64 {
    let clean = run(&Pass::eval());
    assert_eq!(clean, run(&Pass::eval()));
    let draws = (0..draws).flat_map(|step| run(&Pass::train(0, step)).into_iter().zip(&clean));
    let squares: Vec<_> = draws.map(|(a, b)| f64::from(a - b).powi(2)).collect();
    squares.iter().sum::<f64>() / squares.len() as f64
}
