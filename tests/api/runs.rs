//! Runs in folders: stopping, resuming, keeping the best.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_tune::data::Example;
use candle_tune::lora::{self, Init, LoraConfig, Targets};
use candle_tune::train::{Event, FitOptions, RunFolder, Summary, TrainConfig, Trainer};
use candle_tune::{CausalLm, ErrorKind, LoadOptions, Result, adapter};
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

fn data() -> Vec<Example> {
    (1..15)
        .map(|first| Example::new((0..first % 5 + 3).map(|at| first * 7 + at * at).collect()))
        .collect()
}

/// Four steps to an epoch, the last of them short.
fn config() -> TrainConfig {
    TrainConfig::new()
        .steps(10)
        .batch_size(2)
        .grad_accum(2)
        .lr(0.01)
        .warmup(2)
        .eval_every(3)
        .keep_best(true)
}

fn lora() -> LoraConfig {
    LoraConfig::new(2).targets(Targets::AllLinear).dropout(0.2)
}

fn bare() -> CausalLm {
    CausalLm::load(&checkpoint("gpt2"), LoadOptions::new().model_dropout(0.1)).unwrap()
}

fn model(lora: &LoraConfig) -> CausalLm {
    let mut model = bare();
    lora::inject(&mut model, lora).unwrap();
    model
}

/// Asks the run to stop at the first event that `stops` picks.
fn fit(
    folder: RunFolder,
    model: &mut CausalLm,
    config: TrainConfig,
    stops: impl Fn(Event) -> bool,
) -> Result<Summary> {
    let (flag, data) = (Arc::new(AtomicBool::new(false)), data());
    let mut folder = folder.save_every(2);
    let summary = Trainer::new(config).stop_on(flag.clone()).fit_with(
        model,
        &data,
        FitOptions::new().folder(&mut folder).eval_data(&data[..5]).on_event(|event, _| {
            flag.fetch_or(stops(event), Ordering::Relaxed);
            Ok(())
        }),
    );
    summary.map(|mut summary| {
        summary.duration = Default::default();
        summary
    })
}

fn stopped_at(step: usize) -> TempDir {
    let out = TempDir::new().unwrap();
    let stops = |event| matches!(event, Event::Stepped(taken) if taken.step == step);
    let fault =
        fit(RunFolder::create(&out).unwrap(), &mut model(&lora()), config(), stops).unwrap_err();
    assert_eq!(fault.kind(), ErrorKind::Interrupted);
    out
}

type Curve = Vec<(usize, f64)>;

/// The adapter's files, and the curves.
fn left_in(out: &Path) -> (Vec<Vec<u8>>, Vec<Curve>) {
    let files = ["adapter_model.safetensors", "adapter_config.json"]
        .map(|name| fs::read(out.join(name)).unwrap());
    let folder = RunFolder::resume(out).unwrap();
    (
        files.into(),
        ["loss", "eval_loss", "learning_rate", "grad_norm"].map(|key| folder.curve(key)).into(),
    )
}

fn checkpoints(out: &Path) -> Vec<String> {
    let names = fs::read_dir(out.join("checkpoints"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.filter(|name| name.starts_with("step-")).collect();
    names.sort();
    names
}

#[test]
fn a_run_that_is_stopped_after_every_step_ends_like_an_unbroken_one() {
    let whole = ["wte", "ln_f"];
    for lora in [
        lora(),
        lora().init(Init::Pissa).rslora(true).alpha(7.0),
        lora().dora(true).train_fully(whole),
    ] {
        let [unbroken, broken] = [(); 2].map(|()| TempDir::new().unwrap());
        let expected =
            fit(RunFolder::create(&unbroken).unwrap(), &mut model(&lora), config(), |_| false)
                .unwrap();
        let mut starts = Vec::new();
        let summary = loop {
            let folder = RunFolder::resume(&broken).unwrap();
            let is_new = folder.step().is_none();
            starts.push(folder.step());
            match fit(folder, &mut model(&lora), config(), |event| {
                is_new || matches!(event, Event::Stepped(_))
            }) {
                Err(fault) => assert_eq!(fault.kind(), ErrorKind::Interrupted, "{fault}"),
                Ok(summary) => break summary,
            }
        };
        assert_eq!(starts, Vec::from_iter([None].into_iter().chain((0..=10).map(Some))));
        assert_eq!(summary, expected);
        assert!(left_in(broken.path()) == left_in(unbroken.path()));
        assert_eq!(checkpoints(unbroken.path()), ["step-6", "step-8"]);

        let mut again = bare();
        assert_eq!(
            fit(RunFolder::resume(&broken).unwrap(), &mut again, config(), |_| panic!("an event"))
                .unwrap(),
            expected
        );
        assert_eq!(
            Some(Trainer::new(config()).evaluate(&again, &data()[..5]).unwrap()),
            expected.after
        );
    }
}

#[test]
fn a_damaged_checkpoint_is_passed_over() {
    let finish = |out: &TempDir| {
        fit(RunFolder::resume(out).unwrap(), &mut model(&lora()), config(), |_| false).unwrap();
        left_in(out.path())
    };
    let expected = finish(&TempDir::new().unwrap());
    for (file, steps, left) in [
        ("optimizer.safetensors", &[5][..], Some(4)),
        ("adapter_model.safetensors", &[5, 4], None),
        ("state.json", &[5], Some(4)),
    ] {
        let out = stopped_at(5);
        for step in steps {
            let path = out.path().join(format!("checkpoints/step-{step}/{file}"));
            let mut bytes = fs::read(&path).unwrap();
            *bytes.last_mut().unwrap() ^= 1;
            fs::write(path, bytes).unwrap();
        }
        if left.is_none() {
            assert_fails(RunFolder::resume(&out), &["step 5", file, ".overwrite(..)"]);
            continue;
        }
        let folder = RunFolder::resume(&out).unwrap();
        assert_eq!(folder.step(), left);
        assert_mentions(&folder.warnings()[0], &["step 5", file]);
        drop(folder);
        assert!(finish(&out) == expected);
        assert!(out.path().join("checkpoints/damaged-1-step-5").exists());
    }
    let out = stopped_at(5);
    fs::write(out.path().join("checkpoints/run.json"), "").unwrap();
    assert_eq!(RunFolder::resume(&out).unwrap().step(), Some(5));
    edit_json(out.path().join("checkpoints/step-5/state.json"), json!({ "version": 2 }));
    assert_fails(RunFolder::resume(&out), &["version 2 needs a newer"]);
}

#[test]
fn what_has_changed_is_refused_by_name() {
    let out = stopped_at(3);
    let before = left_in(out.path());
    let resume = |model: &mut CausalLm, config| {
        fit(RunFolder::resume(&out).unwrap(), model, config, |_| false)
    };
    assert_fails(
        resume(&mut model(&lora()), config().lr(0.02).seed(4)),
        &["learning rate was 0.01, and is now 0.02", "seed was 0"],
    );
    assert_fails(resume(&mut model(&lora().alpha(1.0)), config()), &["alpha was 4"]);
    let mut calm = base("gpt2");
    lora::inject(&mut calm, &lora()).unwrap();
    assert_fails(resume(&mut calm, config()), &["model's dropout was 0.1, and is now 0"]);
    assert_fails(resume(&mut base("llama"), config()), &["cannot resume", "config.json"]);
    let mut other = data();
    other.swap(7, 8);
    let mut folder = RunFolder::resume(&out).unwrap();
    let outcome = Trainer::new(config()).fit_with(
        &mut model(&lora()),
        &other,
        FitOptions::new().folder(&mut folder).eval_data(&other[..5]),
    );
    assert_fails(outcome, &["the training data was 14 examples"]);

    assert_fails(RunFolder::overwrite(&out), &["in use by another run"]);
    drop(folder);
    assert_fails(RunFolder::create(&out), &["already holds"]);
    let foreign = copy("llama/adapter");
    assert_fails(RunFolder::resume(&foreign), &["no run to resume"]);
    assert!(left_in(out.path()) == before);
    resume(&mut model(&lora()), config().gradient_checkpointing(true)).unwrap();
}

#[test]
fn of_two_runs_that_find_a_folder_empty_only_one_writes_to_it() {
    let out = TempDir::new().unwrap();
    let [first, second] = [(); 2].map(|()| RunFolder::create(&out).unwrap());
    fit(first, &mut model(&lora()), config(), |_| false).unwrap();
    assert_fails(fit(second, &mut model(&lora()), config(), |_| false), &["another run"]);
}

#[test]
fn early_stopping_leaves_the_best_adapter() {
    let (out, mut trained, data) = (TempDir::new().unwrap(), model(&lora()), data());
    let (mut folder, held_out) = (RunFolder::create(&out).unwrap(), &data[..4]);
    let mut trainer = Trainer::new(config().steps(200).keep_best(false).early_stopping(2));
    let summary = trainer
        .fit_with(
            &mut trained,
            &data[4..],
            FitOptions::new().folder(&mut folder).eval_data(held_out),
        )
        .unwrap();
    let (step, loss) =
        folder.curve("eval_loss").into_iter().skip(1).min_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    assert_eq!(
        (summary.best_step, summary.steps, summary.stopped_early),
        (Some(step), step + 6, true)
    );
    let mut reloaded = base("gpt2");
    adapter::load(&mut reloaded, &out).unwrap();
    assert_eq!(
        [summary.after.unwrap().loss, trainer.evaluate(&reloaded, held_out).unwrap().loss],
        [loss; 2]
    );
    assert!(checkpoints(out.path()).is_empty());
    assert_fails(
        Trainer::new(TrainConfig::new().keep_best(true)).fit(&mut trained, &data),
        &["need evaluations"],
    );
}

#[test]
fn files_of_other_programs_are_not_replaced() {
    let out = TempDir::new().unwrap();
    fs::write(out.path().join("metrics.jsonl"), "mine").unwrap();
    assert_fails(RunFolder::create(&out), &["metrics.jsonl is not from a run"]);
    fs::create_dir_all(out.path().join("checkpoints/step-500")).unwrap();
    assert_fails(RunFolder::resume(&out), &["another program"]);
    assert_fails(RunFolder::overwrite(&out), &["another program"]);
}
