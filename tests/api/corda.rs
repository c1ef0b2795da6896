//! CorDA's calibration. `inits` has what it shares with the other starts.

use std::sync::{Arc, Mutex};

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::candle_core::{Device, Tensor};
use candle_tune::corda::{self, Calibration, Progress};
use candle_tune::data::{Example, Labels, TextExample};
use candle_tune::lora::{self, Init, LoraConfig, Targets};
use candle_tune::nn::{Linear, Pass};
use candle_tune::quant::Quantization;
use candle_tune::train::{Loss, Model, TrainConfig, Trainer};
use candle_tune::{Checkpoint, Classifier, LoadOptions, Result, module_tree};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::classifiers::{CLASSIFIERS, model_of, scores, texts};
use crate::inits::{all_data, products};
use crate::support::*;

const MODES: [Init; 2] = [Init::CordaIpm, Init::CordaKpm];

fn config(init: Init) -> LoraConfig {
    LoraConfig::new(3).targets(Targets::AllLinear).init(init)
}

#[test]
fn poor_data_never_moves_the_start_on_any_base() {
    // One token's embedding is a million times the others in a few places.
    const LOUD: u32 = 9;
    let folders = ["llama", "llama3"].map(|case| {
        let folder = copy(&format!("{case}/model"));
        for file in std::fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()) {
            if file.extension().is_some_and(|extension| extension == "safetensors") {
                edit_tensors(file, |tensors| {
                    for (name, tensor) in tensors {
                        let gain = |at: usize| match name.as_str() {
                            "model.embed_tokens.weight" if at / 18 == LOUD as usize => 1e6,
                            "model.layers.1.input_layernorm.weight" if at == 4 => 1e3,
                            _ => 1_f32,
                        };
                        let gains =
                            Tensor::from_iter((0..tensor.elem_count()).map(gain), &Device::Cpu);
                        let gains = gains.unwrap().reshape(tensor.shape()).unwrap();
                        *tensor = (&*tensor * gains.to_dtype(tensor.dtype()).unwrap()).unwrap();
                    }
                });
            }
        }
        folder
    });
    let nf4 = LoadOptions::new().quantize(Quantization::Nf4);
    for (folder, options) in [(0, LoadOptions::new()), (1, LoadOptions::new()), (0, nf4)] {
        let checkpoint = Checkpoint::open(&folders[folder]).unwrap();
        let mut model = candle_tune::CausalLm::load(&checkpoint, options).unwrap();
        let before = logits(&model);
        for seed in 0..50 {
            let mut rng = ChaCha8Rng::seed_from_u64(seed);
            let mut ids = |len| (0..len).map(|_| rng.random_range(10..283)).collect::<Vec<u32>>();
            let (few, constant, mut loud) = (ids(3), ids(1).repeat(60), ids(60));
            loud.iter_mut().step_by(7).for_each(|id| *id = LOUD);
            for ids in [few, constant, loud] {
                let config = config(MODES[seed as usize % 2].clone()).seed(seed);
                corda::inject(&mut model, &config, &[Example::new(ids)], all_data()).unwrap();
                assert!(weights(&model).values().flatten().all(|value| value.is_finite()));
                assert_eq!(logits(&model), before);
                lora::remove(&mut model).unwrap();
            }
        }
    }
}

#[test]
fn batches_memory_and_threads_do_not_change_the_start() {
    for init in MODES {
        let start = |calibration: Calibration, threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| {
                let (mut model, config) = (base("llama"), config(init.clone()));
                let report = corda::inject(&mut model, &config, &examples("llama"), calibration);
                (weights(&model), report.unwrap().passes)
            })
        };
        let (usual, passes) = start(all_data(), 1);
        assert_eq!((&usual, passes), (&start(all_data(), 3).0, 1));
        // Each of two blocks has four inputs: q, k and v share one, and so do gate and up.
        assert_eq!(start(all_data().memory(1), 2), (usual.clone(), 8));
        let singly = start(all_data().batch_size(1), 1).0;
        assert_all_close(&products(&singly, 18), &products(&usual, 18), 1e-4);
    }
}

#[test]
fn it_takes_what_the_widest_layer_needs_and_says_when_that_is_not_there() {
    let data: Vec<_> = (0..100).map(|i| Example::new((i..i + 10).collect())).collect();
    let seen = Arc::new(Mutex::new(Vec::new()));
    let calibration = Calibration::new().on_progress({
        let seen = seen.clone();
        move |progress| seen.lock().unwrap().push(progress)
    });
    let config = config(Init::CordaIpm);
    let report = corda::inject(&mut base("llama"), &config, &data, calibration).unwrap();
    assert_eq!((report.tokens, report.examples, report.warning()), (240, 24, None));
    assert_eq!(report.layers.len(), 14);
    for layer in &report.layers {
        assert_eq!((layer.tokens, layer.damping), (240, 0.01));
        assert!(layer.condition > 1.0 && layer.condition < 101.0 * layer.inputs as f64);
    }
    let seen = seen.lock().unwrap();
    assert!(matches!(seen[2], Progress::Reading { done: 24, total: 24, .. }), "{seen:?}");
    assert_eq!(seen.len(), 3 + 14);

    let report = corda::inject(&mut base("llama"), &config, &data[..5], all_data()).unwrap();
    assert_mentions(&report.warning().unwrap(), &["had 50 tokens", "at least 240"]);
    assert_mentions(&format!("{report:#}"), &["warning: ", "model.layers.1.mlp.down_proj"]);
    let uniform = vec![Example::new(vec![7; 10]); 30];
    let report = corda::inject(&mut base("llama"), &config, &uniform, all_data()).unwrap();
    assert_mentions(&report.warning().unwrap(), &["hardly vary"]);

    let bert = Checkpoint::open(fixture("classifiers/bert/model")).unwrap();
    let labels = Labels::new(["a", "b"]).unwrap();
    let mut model = Classifier::load(&bert, LoadOptions::new().labels(labels)).unwrap();
    let texts: Vec<_> = (0..30).map(|i| TextExample::new((i..i + 20).collect())).collect();
    let report = corda::inject(&mut model, &config, &texts, Calibration::new()).unwrap();
    assert_mentions(&report.warning().unwrap(), &["pooler.dense` has 18 inputs", "at least 1,440"]);
}

#[test]
fn every_classifier_starts_unchanged_and_reloads_with_its_head() {
    for (case, init) in CLASSIFIERS.into_iter().zip(MODES.into_iter().cycle()) {
        let open = |seed| {
            let options = LoadOptions::new().labels(Labels::new(0..3).unwrap()).seed(seed);
            Classifier::load(&Checkpoint::open(fixture(&model_of(case))).unwrap(), options).unwrap()
        };
        let (mut model, data) = (open(0), texts(case));
        let before = scores(&model, case);
        let report = corda::inject(&mut model, &config(init), &data, all_data()).unwrap();
        assert_eq!(scores(&model, case), before, "{case}");
        assert!(report.layers.iter().any(|layer| layer.tokens == report.tokens));

        Trainer::new(TrainConfig::new().steps(2).lr(0.01)).fit(&mut model, &data).unwrap();
        let (folder, mut reloaded) = (tempfile::tempdir().unwrap(), open(1));
        adapter::save(&model, &folder, SaveOptions::new()).unwrap();
        adapter::load(&mut reloaded, &folder).unwrap();
        assert_eq!(scores(&reloaded, case), scores(&model, case), "{case}");
        assert_ne!(scores(&model, case), before);
    }
}

/// Two layers, of which the second is never called.
struct Toy {
    used: Linear,
    unused: Linear,
    /// Whether its outputs depend on the factors' values, beyond their product.
    leaks: bool,
}

module_tree!(Toy { used, unused });

impl Model for Toy {
    type Example = [f32; 3];

    fn loss(&self, batch: &[&[f32; 3]], pass: &Pass) -> Result<Loss> {
        let x = Tensor::from_iter(batch.iter().copied().flatten().copied(), &Device::Cpu)?;
        let mut sum = self.used.forward(&x.reshape(((), 3))?, pass)?.tanh()?.sum_all()?;
        if self.leaks {
            sum = (sum + lora::parameters(self)?[1].1.sqr()?.sum_all()?)?;
        }
        Ok(Loss::new(sum, batch.len()))
    }
}

#[test]
fn a_fault_is_named_and_leaves_the_model_as_it_was() {
    let layer = || {
        let weight = Tensor::new(&[[0.5_f32, 0.1, -0.2], [0.3, -0.4, 0.6]], &Device::Cpu);
        Linear::new(&weight.unwrap(), None).unwrap()
    };
    let cases = [
        ("used", [1.0, 2.0, 3.0], true, "drift"),
        ("unused", [1.0, 2.0, 3.0], false, "no calibration data reached `unused`"),
        ("used", [0.0; 3], false, "inputs of `used` are zero"),
        ("used", [f32::INFINITY, 0.0, 1.0], false, "not finite"),
        ("used", [f32::NAN; 3], false, "not finite"),
    ];
    for (target, row, leaks, words) in cases {
        let mut model = Toy { used: layer(), unused: layer(), leaks };
        let config = LoraConfig::new(1).targets(Targets::names([target])).init(Init::CordaIpm);
        assert_fails(corda::inject(&mut model, &config, &[row], all_data()), &[words]);
        assert!(weights(&model).is_empty());
    }

    let (mut model, data) = (base("llama"), examples("llama"));
    let mut refuse = |init, data: &[Example], calibration, words| {
        assert_fails(corda::inject(&mut model, &config(init), data, calibration), &[words]);
        assert!(weights(&model).is_empty());
    };
    refuse(Init::Pissa, &data, all_data(), "only CorDA");
    refuse(Init::CordaIpm, &[], all_data(), "no examples");
    refuse(Init::CordaIpm, &data, all_data().batch_size(0), "batch size");
    refuse(Init::CordaIpm, &[Example::new(vec![1, 999])], all_data(), "token id 999");
}
