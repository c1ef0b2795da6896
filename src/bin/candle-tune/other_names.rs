//! What PEFT, transformers and TRL call our flags, for hints. By spelling alone, `--lora-dropout`
//! would be taken for `--model-dropout`.

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Command, Error};

/// Each flag with its other names.
const NAMES: [(&str, &[&str]); 27] = [
    ("rank", &["r", "lora-r", "lora-rank"]),
    ("alpha", &["lora-alpha"]),
    ("dropout", &["lora-dropout"]),
    ("targets", &["target-modules", "lora-target-modules"]),
    ("exclude", &["exclude-modules"]),
    ("layers", &["layers-to-transform"]),
    ("rslora", &["use-rslora"]),
    ("dora", &["use-dora"]),
    ("init", &["init-lora-weights"]),
    ("task", &["task-type", "lora-task-type"]),
    ("model", &["model-name-or-path"]),
    ("data", &["dataset-name", "train-file"]),
    ("out", &["output-dir"]),
    ("resume", &["resume-from-checkpoint"]),
    ("lr", &["learning-rate"]),
    ("schedule", &["lr-scheduler-type"]),
    ("warmup", &["warmup-steps", "warmup-ratio"]),
    ("epochs", &["num-train-epochs"]),
    ("steps", &["max-steps"]),
    ("batch-size", &["per-device-train-batch-size"]),
    ("grad-accum", &["gradient-accumulation-steps"]),
    ("eval-every", &["eval-steps"]),
    ("save-every", &["save-steps"]),
    ("keep-checkpoints", &["save-total-limit"]),
    ("keep-best", &["load-best-model-at-end"]),
    ("quantize", &["load-in-4bit", "load-in-8bit", "bnb-4bit-quant-type"]),
    ("max-tokens", &["max-new-tokens"]),
];

/// The flag of `command` that goes by `name` elsewhere.
pub fn flag(command: &Command, name: &str) -> Option<&'static str> {
    let name = name.trim_start_matches('-').replace('_', "-");
    let (flag, _) = NAMES.iter().find(|(_, others)| others.contains(&name.as_str()))?;
    command.get_arguments().any(|arg| arg.get_long() == Some(flag)).then_some(flag)
}

/// Replaces clap's guess at an unknown flag, and the usage line that repeats it.
pub fn hint(command: &Command, fault: &mut Error) {
    if fault.kind() == ErrorKind::UnknownArgument
        && let Some(ContextValue::String(name)) = fault.get(ContextKind::InvalidArg)
        && let Some(flag) = flag(command, name)
    {
        fault.insert(ContextKind::SuggestedArg, ContextValue::String(format!("--{flag}")));
        fault.remove(ContextKind::Usage);
    }
}
