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
    let whole = run(&folder, &format!("{TRAIN} {flags} --portable --dtype bf16 --out a"));
    assert_mentions(&whole.stderr(), &["computing on", "bf16"]);
    let (loss, expected) =
        (whole.json()["eval_loss_after"].as_f64().unwrap(), weights_in(&folder, "a"));
    for other in ["", "--device cpu --dtype f32 --portable=false"] {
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
