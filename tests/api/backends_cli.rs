//! Devices and launchers, on the command line. With a GPU, `auto` makes these run there.

use std::fs;

use crate::cli::{TRAIN, run, weights_in, workspace};
use crate::support::*;

#[test]
fn the_doctor_passes() {
    for flags in ["", "--portable --dtype bf16"] {
        let done = run(&workspace(), &format!("doctor --json --threads 2 {flags}"));
        let report = done.json();
        assert!(report["checks"].as_array().unwrap().len() >= 18 && report["threads"] == 2);
        assert_mentions(&done.stderr(), &["device: ", "SIMD: ", "training steps in NF4"]);
    }
}

#[test]
fn a_run_in_bf16_resumes_bit_for_bit_and_also_on_another_backend() {
    let (folder, flags) = (
        workspace(),
        "--quantize nf4 --dropout 0.1 --steps 4 --save-every 2 --lr 0.01 --eval-data data.csv",
    );
    let whole = run(&folder, &format!("{TRAIN} {flags} --dtype bf16 --out a"));
    assert_mentions(&whole.stderr(), &["computing on", "bf16"]);
    let (loss, expected) =
        (whole.json()["eval_loss_after"].as_f64().unwrap(), weights_in(&folder, "a"));
    for other in ["", "--device cpu --dtype f32"] {
        fs::remove_file(folder.path().join("a/checkpoints/run.json")).unwrap();
        let resumed = run(&folder, &format!("train --json --resume --out a {other}"));
        assert_mentions(&resumed.stderr(), &["resuming after step 2"]);
        assert!((resumed.json()["eval_loss_after"].as_f64().unwrap() - loss).abs() < 0.05);
        assert_eq!(weights_in(&folder, "a") == expected, other.is_empty());
    }
}

#[test]
fn a_device_or_a_launcher_that_the_build_lacks_is_refused() {
    let (folder, line) = (workspace(), format!("{TRAIN} --out a"));
    run(&folder, &format!("{line} --device tpu")).assert_fails(&["auto, cpu, cuda"]);
    run(&folder, &format!("{line} --device cuda:99")).assert_fails(&[if cfg!(feature = "cuda") {
        "no GPU 99"
    } else {
        "--features cuda"
    }]);
    if !cfg!(feature = "mpi") {
        let launched = |flag| {
            Run::new(folder.path(), &format!("{line} {flag}"), &[("OMPI_COMM_WORLD_SIZE", "4")])
        };
        launched("").assert_fails(&["4 ranks", "feature `mpi`", "--alone"]);
        launched("--alone").json();
    }
}

#[cfg(feature = "cuda")]
mod on_the_stand_in {
    use candle_tune::candle_core::{Tensor, pickle, safetensors};
    use serde_json::json;
    use tempfile::TempDir;

    use super::*;

    /// A copy of a fixture's model with twice the hidden size, which doubles its matrices.
    fn widened(model: &str) -> TempDir {
        let folder = copy(model);
        let [config, pickled, weights] = ["config.json", "pytorch_model.bin", "model.safetensors"]
            .map(|name| folder.path().join(name));
        if pickled.exists() {
            let tensors = pickle::read_all(&pickled).unwrap().into_iter().collect();
            safetensors::save(&tensors, &weights).unwrap();
            fs::remove_file(pickled).unwrap();
        }
        let hidden = read_json(&config)["hidden_size"].as_u64().unwrap() as usize;
        edit_json(config, json!({ "hidden_size": 2 * hidden, "pooler_hidden_size": 2 * hidden }));
        edit_tensors(weights, |tensors| {
            for tensor in tensors.values_mut() {
                for axis in 0..tensor.rank() {
                    if tensor.dims()[axis] == hidden {
                        *tensor = Tensor::cat(&[&*tensor, &*tensor], axis).unwrap();
                    }
                }
            }
        });
        folder
    }

    /// What the driver counts in one step of a training run.
    #[derive(Debug)]
    struct Counts {
        waits: f64,
        launches: f64,
        uploaded: f64,
        downloaded: f64,
    }

    impl Counts {
        fn per_step(flags: &str) -> Self {
            let folder = workspace();
            let [few, more] = [2, 6].map(|steps| {
                let line = format!(
                    "train --json --data data.csv {flags} --steps {steps} --samples 0 --out {steps}"
                );
                Run::new(folder.path(), &line, &[("MOCK_CUDA_COUNTS", "counts.json")]).json();
                read_json(folder.path().join("counts.json"))
            });
            let [waits, launches, uploaded, downloaded] =
                ["waits", "launches", "uploaded", "downloaded"]
                    .map(|key| (more[key].as_f64().unwrap() - few[key].as_f64().unwrap()) / 4.0);
            Self { waits, launches, uploaded, downloaded }
        }
    }

    /// A step's indices and layouts outweigh a tiny model, so no fixed number of bytes would tell
    /// weights from them. But only weights, factors and their moments grow with width and rank.
    #[test]
    #[ignore = "it needs the driver of .ci/cuda"]
    fn a_step_waits_once_and_moves_no_weights() {
        let dense = "--prompt-column q --completion-column a --targets all-linear";
        let quantized = format!(
            "{dense} --quantize nf4 --gradient-checkpointing --dropout 0.1 --dora --batch-size 1 --grad-accum 3"
        );
        for (model, flags) in [
            ("llama/model", dense),
            ("llama/model", &quantized),
            ("classifiers/deberta-v3/model", "--task classify --text-column q --label-column a"),
        ] {
            let wide = widened(model);
            let small = Counts::per_step(&format!("--model @{model} --rank 2 {flags}"));
            let large =
                Counts::per_step(&format!("--model {} --rank 6 {flags}", wide.path().display()));
            assert_eq!([small.waits, large.waits], [1.0; 2], "{flags}");
            assert!(small.launches > 50.0 && small.uploaded > 0.0, "{flags}: {small:?}");
            assert_eq!(large.uploaded, small.uploaded, "bytes uploaded with {flags}");
            assert_eq!(large.downloaded, small.downloaded, "bytes downloaded with {flags}");
            // 64 partial sums of squares for each tensor, and the losses.
            assert!(small.downloaded < 12_000.0, "{flags}: {small:?}");
        }
    }

    #[test]
    #[ignore = "it needs the driver of .ci/cuda"]
    fn quantized_weights_stay_packed() {
        let peak = |flag: &str| {
            let line = format!(
                "bench --json --model @llama3/model --batch 1 --seq 2 --rank 1 --steps 1 {flag}"
            );
            run(&workspace(), &line).json()["peak_gpu_mib"].as_f64().unwrap()
        };
        assert!(peak("--dtype bf16") < peak("--dtype f32"));
        assert!(peak("--dtype f32 --quantize int8") < peak("--dtype f32"));
    }

    #[test]
    #[ignore = "it needs the driver of .ci/cuda"]
    fn a_missing_old_or_full_gpu_is_explained() {
        let folder = workspace();
        let with = |name, value, flag| {
            Run::new(
                folder.path(),
                &format!("{TRAIN} --out a --overwrite {flag}"),
                &[(name, value)],
            )
        };
        assert_mentions(&with("MOCK_CUDA_GPUS", "0", "").stderr(), &["no GPU was found"]);
        with("MOCK_CUDA_GPUS", "0", "--device cuda").assert_fails(&["NO_DEVICE"]);
        assert_mentions(&with("MOCK_CUDA_MAJOR", "7", "").stderr(), &["f32, CUDA kernels"]);
        with("MOCK_CUDA_MAJOR", "7", "--dtype bf16").assert_fails(&["has no bf16"]);
        with("MOCK_CUDA_BYTES", "30000", "").assert_fails(&["run out", "--gradient-checkpointing"]);
    }
}
