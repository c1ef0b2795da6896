//! Whole models on the portable forms, and on a GPU if the build has one.

use std::fs;

use candle_tune::adapter::{self, Adapters, SaveOptions};
use candle_tune::candle_core::{DType, Device, Module, Tensor};
use candle_tune::candle_nn::{self, VarBuilder};
use candle_tune::corda::{self, Calibration};
use candle_tune::generate::{self, GenerateConfig};
use candle_tune::host::Hosted;
use candle_tune::lora::{self, Bias, Combination, Init, LoraConfig, Targets};
use candle_tune::nn::{self, Linear, ModuleTree, Norm, Pass};
use candle_tune::quant::{self, QuantConfig, Quantization};
use candle_tune::train::{FitOptions, Loss, Model, Schedule, TrainConfig, Trainer};
use candle_tune::{Backend, CausalLm, Checkpoint, ErrorKind, LoadOptions};
use tempfile::TempDir;

use crate::classifiers::{CLASSIFIERS, scores, texts, with_peft_adapter};
use crate::support::*;

/// In `f32`.
pub fn backends() -> Vec<Backend> {
    let gpu = (Backend::gpu_count() > 0)
        .then(|| Backend::gpu(0).unwrap().with_dtype(DType::F32).unwrap());
    [Backend::cpu().portable()].into_iter().chain(gpu).collect()
}

fn on<M: ModuleTree>(backend: &Backend, mut model: M) -> M {
    nn::move_to(&mut model, backend).unwrap();
    model
}

/// As the job loads it: on any backend but the fused one, the host keeps no copy of the weights.
fn loaded_on(backend: &Backend, case: &str, method: Option<QuantConfig>) -> CausalLm {
    let options = method.into_iter().fold(LoadOptions::new(), LoadOptions::quantize);
    CausalLm::load_on(&checkpoint(case), options.model_dropout(0.0), backend).unwrap()
}

/// The norm of the difference over that of the reference, for all tensors together.
fn distance(found: &Named, reference: &Named) -> f32 {
    assert!(found.keys().eq(reference.keys()));
    let pairs = || found.values().flatten().zip(reference.values().flatten());
    (pairs().map(|(a, b)| (a - b).powi(2)).sum::<f32>() / pairs().map(|(_, b)| b * b).sum::<f32>())
        .sqrt()
}

fn smooth() -> TrainConfig {
    TrainConfig::new().steps(3).batch_size(2).grad_accum(2).lr(0.02).epsilon(1e-3)
}

#[test]
fn loading_onto_a_backend_is_loading_and_moving() {
    for backend in backends() {
        let model = loaded_on(&backend, "llama", None);
        assert_eq!(model.backend().to_string(), backend.to_string());
        assert_eq!(logits(&model), logits(&on(&backend, base("llama"))));
        let narrow = backend.clone().with_dtype(DType::BF16).unwrap();
        assert_eq!(logits(&on(&narrow, model.clone())), logits(&on(&narrow, base("llama"))));

        let [folder, expected] = [model, base("llama")].map(|mut model| {
            let folder = TempDir::new().unwrap();
            quant::quantize(&mut model, Quantization::Int8).unwrap();
            model.save(&folder).map(|()| folder).unwrap()
        });
        let [found, expected] =
            [&folder, &expected].map(|it| fs::read(it.path().join("model.safetensors")).unwrap());
        assert!(found == expected);

        // A checkpoint that came quantized has another kind of fingerprint.
        let stored = Checkpoint::open(&folder).unwrap();
        let mut model = CausalLm::load_on(&stored, LoadOptions::new(), &backend).unwrap();
        let adapter = TempDir::new().unwrap();
        lora::inject(&mut model, &LoraConfig::new(2)).unwrap();
        adapter::save(&model, &adapter, SaveOptions::new()).unwrap();
        let mut other = load(&folder).unwrap();
        adapter::load(&mut other, &adapter).unwrap();
        assert_eq!(logits(&on(&Backend::cpu(), model)), logits(&other));
    }
}

#[test]
fn weights_on_a_device_are_read_again_from_their_files_unless_these_have_changed() {
    for backend in backends() {
        let [moved, changed] = [(); 2].map(|()| copy("llama/model"));
        let [first, mut second] = [&moved, &changed].map(|folder| {
            CausalLm::load_on(&Checkpoint::open(folder).unwrap(), LoadOptions::new(), &backend)
                .unwrap()
        });
        drop(moved);
        let (back, saved) = (on(&Backend::cpu(), first), logits(&second));
        assert_eq!(logits(&back), logits(&base("llama")));

        let path = changed.path().join("model.safetensors");
        let mut bytes = fs::read(&path).unwrap();
        let half = bytes.len() / 2;
        bytes[half..].fill(0);
        fs::write(path, bytes).unwrap();
        assert_eq!(logits(&second), saved);
        assert_fails(nn::move_to(&mut second, &Backend::cpu()), &["have changed"]);
    }
}

#[test]
fn logits_gradients_and_greedy_text_are_those_of_peft() {
    for (backend, case) in backends().iter().flat_map(|backend| CASES.map(|case| (backend, case))) {
        let (model, data) = (on(backend, adapted(case)), examples(case));
        let logits = values(&model.logits(data[0].ids(), &Pass::eval()).unwrap());
        assert_close(case, &logits, &reference(case, "logits")[""], 1e-4);
        let found = gradients(&model, &data[..4], &Pass::train(0, 0)).1;
        assert_all_close(&found, &reference(case, "gradient."), 1e-4);

        let (tokenizer, config) =
            (checkpoint(case).tokenizer().unwrap(), GenerateConfig::new().max_tokens(20));
        let [found, expected] = [&model, &adapted(case)]
            .map(|model| generate::text(model, &tokenizer, "the cat", &config).unwrap());
        assert_eq!(found, expected, "{case} on {backend}");
    }
}

#[test]
fn ten_steps_are_those_of_peft() {
    for (backend, case) in backends().iter().flat_map(|backend| CASES.map(|case| (backend, case))) {
        let config = TrainConfig::new().steps(10).warmup(2).schedule(Schedule::Cosine).lr(0.01);
        let config = config.weight_decay(0.1).batch_size(2).grad_accum(2).shuffle(false);
        let mut model = on(backend, adapted(case));
        Trainer::new(config.gradient_checkpointing(true)).fit(&mut model, &examples(case)).unwrap();
        assert_all_close(&weights(&model), &reference(case, "trained."), 1e-4);
    }
}

#[test]
fn micro_batches_of_any_size_give_the_same_steps() {
    let trained = |backend: &Backend, config: TrainConfig| {
        let mut model = on(backend, adapted("qwen2"));
        Trainer::new(config.batch_size(3)).fit(&mut model, &examples("qwen2")).unwrap();
        weights(&model)
    };
    let expected = trained(&Backend::cpu(), smooth());
    for backend in backends().into_iter().chain([Backend::cpu()]) {
        let [whole, parted] =
            [smooth(), smooth().micro_batch_tokens(1)].map(|config| trained(&backend, config));
        assert_all_close(&parted, &expected, 1e-4);
        assert_ne!(parted, whole);
    }
}

#[test]
fn bf16_stays_near_peft_and_keeps_the_adapter_in_f32() {
    for (backend, case) in backends().iter().flat_map(|backend| CASES.map(|case| (backend, case))) {
        let model = on(&backend.clone().with_dtype(DType::BF16).unwrap(), adapted(case));
        let (loss, found) = gradients(&model, &examples(case)[..4], &Pass::train(0, 0));
        assert!((f64::from(loss) / expected(case)["loss"].as_f64().unwrap() - 1.0).abs() < 0.01);
        let distance = distance(&found, &reference(case, "gradient."));
        assert!((1e-4..0.05).contains(&distance), "{case} on {backend}: {distance}");
        assert_eq!(weights(&model), weights(&adapted(case)));
    }
}

#[test]
fn classifiers_agree_with_the_fused_kernels_under_dropout() {
    for (backend, case) in
        backends().iter().flat_map(|backend| CLASSIFIERS.map(|case| (backend, case)))
    {
        let load = || with_peft_adapter(case, LoadOptions::new().model_dropout(0.1));
        let narrow = backend.clone().with_dtype(DType::BF16).unwrap();
        let [found, rounded, expected] = [backend, &narrow, &Backend::cpu()].map(|backend| {
            let mut model = on(backend, load());
            let first = gradients(&model, &texts(case), &Pass::train(1, 2)).1;
            Trainer::new(smooth())
                .fit_with(&mut model, &texts(case), FitOptions::new().eval_data(&texts(case)))
                .unwrap();
            (first, scores(&model, case))
        });
        assert!(distance(&found.0, &expected.0) < 1e-4, "{case} on {backend}");
        assert!(distance(&rounded.0, &expected.0) < 0.1, "{case} on {narrow}");
        assert_close(case, &found.1, &expected.1, 1e-3);
    }
}

#[test]
fn checkpointing_leaves_a_classifiers_gradients_as_they_are() {
    for (backend, case) in
        backends().iter().flat_map(|backend| CLASSIFIERS.map(|case| (backend, case)))
    {
        let [kept, again] = [false, true].map(|checkpointing| {
            let mut model = on(backend, with_peft_adapter(case, LoadOptions::new()));
            let config = smooth().gradient_checkpointing(checkpointing);
            Trainer::new(config).fit(&mut model, &texts(case)).unwrap();
            weights(&model)
        });
        assert!(kept == again, "{case} on {backend}");
    }
}

#[test]
fn every_kind_of_adapter_trains_saves_and_merges_as_on_the_cpu() {
    let all = || LoraConfig::new(2).targets(Targets::AllLinear).dropout(0.1);
    let ends = || LoraConfig::new(2).targets(Targets::names(["wte", "c_attn", "lm_head"]));
    let tokenizer = checkpoint("gpt2").tokenizer().unwrap().add_tokens(["<new>"]).unwrap();
    let kinds: [(LoraConfig, Option<QuantConfig>); 7] = [
        (all().init(Init::Pissa).dora(true), None),
        (all().init(Init::CordaIpm), Some(Quantization::Int8.into())),
        (all().init(Init::Loftq), Some(Quantization::Nf4.into())),
        (ends().dora(true), Some(QuantConfig::new(Quantization::Nf4).include(["lm_head"]))),
        (all().bias(Bias::All).train_fully(["ln_f", "wte"]), None),
        (all().added_tokens(&tokenizer), None),
        (LoraConfig::new(2).train_fully(["c_fc"]), None),
    ];
    let data = examples("gpt2");
    for (index, (config, method)) in kinds.iter().enumerate() {
        let load = |backend: &Backend| loaded_on(backend, "gpt2", method.clone());
        let trained = |backend: &Backend| {
            let mut model = load(backend);
            match index {
                1 => corda::inject(&mut model, config, &data, Calibration::new()).map(drop),
                _ => lora::inject(&mut model, config).map(drop),
            }
            .unwrap();
            let mut trainer = Trainer::new(smooth().eval_every(1).keep_best(true));
            trainer.fit_with(&mut model, &data, FitOptions::new().eval_data(&data)).unwrap();
            model
        };
        let expected = logits(&trained(&Backend::cpu()));
        for backend in backends() {
            let (mut model, folder, what) =
                (trained(&backend), TempDir::new().unwrap(), format!("{index} on {backend}"));
            assert_close(&what, &logits(&model), &expected, 2e-4);
            adapter::save(&model, &folder, SaveOptions::new()).unwrap();
            for mut other in [load(&Backend::cpu()), load(&backend)] {
                adapter::load(&mut other, &folder).unwrap();
                assert_close(&what, &logits(&other), &logits(&model), 2e-5);
            }
            assert_close(
                &what,
                &logits(&on(&Backend::cpu(), model.clone())),
                &logits(&model),
                2e-5,
            );
            lora::merge(&mut model).unwrap();
            assert_close(&what, &logits(&model), &expected, 2e-4);
        }
    }
}

#[test]
fn reports_combinations_and_saved_models_are_those_of_the_cpu() {
    let data = examples("llama");
    let run = |backend: &Backend| {
        let model = loaded_on(backend, "llama", Some(Quantization::Nf4.into()));
        let report = model.quantization_report(&data).unwrap();
        let mut adapters = Adapters::new(model).unwrap();
        adapters.load("a", fixture("llama/adapter")).unwrap();
        adapters.combine("half", &[("a", 1.0)], Combination::Svd(2)).unwrap();
        let (mut model, folder): (CausalLm, _) =
            (adapters.get("half").unwrap().clone(), TempDir::new().unwrap());
        lora::merge(&mut model).and_then(|()| model.save(&folder)).unwrap();
        let figures = [report.loss_before, report.loss_after, report.layers[3].output_error];
        (figures.map(|figure| figure.unwrap() as f32), logits(&load(&folder).unwrap()))
    };
    let expected = run(&Backend::cpu());
    for found in backends().iter().map(run) {
        assert_close("the report", &found.0, &expected.0, 1e-5);
        assert_close("logits", &found.1, &expected.1, 1e-5);
    }
}

#[test]
fn a_ruinous_update_is_taken_back() {
    for backend in backends() {
        let mut model = on(&backend, adapted("llama"));
        let fault =
            Trainer::new(smooth().lr(1e39)).fit(&mut model, &examples("llama")).unwrap_err();
        assert_eq!(fault.kind(), ErrorKind::NonFinite);
        assert_eq!(weights(&model), weights(&adapted("llama")));
    }
}

struct Net {
    norm: Norm,
    layer: Linear,
    device: Device,
}
candle_tune::module_tree!(Net { norm, layer });

fn inputs(batch: &[&f32], device: &Device) -> Tensor {
    let values = batch.iter().flat_map(|&&x| [x, x * x, 1.0 - x]);
    Tensor::from_iter(values, device).unwrap().reshape(((), 3)).unwrap()
}

impl Model for Net {
    type Example = f32;

    fn loss(&self, batch: &[&f32], pass: &Pass) -> candle_tune::Result<Loss> {
        let y =
            self.layer.forward(&self.norm.forward(&inputs(batch, &self.device), pass)?, pass)?;
        Ok(Loss::new(y.tanh()?.sqr()?.sum_all()?, batch.len()))
    }
}

#[test]
fn own_and_hosted_models_train_where_their_weights_are() {
    fn fit(mut model: impl Model<Example = f32>) -> Named {
        lora::inject(&mut model, &LoraConfig::new(2).targets(Targets::AllLinear).bias(Bias::All))
            .unwrap();
        Trainer::new(smooth()).fit(&mut model, &[0.5, -1.0, 2.0, 0.1]).unwrap();
        weights(&model)
    }
    let run = |backend: &Backend| {
        let device = backend.device().clone();
        let weight = inputs(&[&0.3, &-0.6, &0.9], &device);
        let vector = weight.get(0).unwrap();
        let (norm, layer) = (
            Norm::layer(&vector, Some(&vector), 1e-5).unwrap(),
            Linear::new(&weight, None).unwrap(),
        );
        let base = VarBuilder::from_tensors(
            [("layer.weight".into(), weight), ("layer.bias".into(), vector)].into(),
            DType::F32,
            &device,
        );
        let hosted = Hosted::new(
            base,
            |vb| candle_nn::linear(3, 3, vb.pp("layer")),
            |layer: &mut candle_nn::Linear, batch: &[&f32], _| {
                let y = layer.forward(&inputs(batch, layer.weight().device()))?;
                Ok(Loss::new(y.tanh()?.sqr()?.sum_all()?, batch.len()))
            },
        );
        let (own, hosted) = (Net { norm, layer, device }, hosted.unwrap());
        if backend.device().is_cpu() {
            [fit(on(backend, own)), fit(on(backend, hosted))]
        } else {
            [fit(own), fit(hosted)]
        }
    };
    for backend in backends() {
        for (found, expected) in run(&backend).iter().zip(&run(&Backend::cpu())) {
            assert_all_close(found, expected, 1e-4);
        }
    }
}

#[test]
fn what_a_backend_cannot_be_is_refused() {
    assert_fails(Backend::cpu().with_dtype(DType::F16), &["f32 or bf16", "f16"]);
    assert_fails(Backend::gpu(Backend::gpu_count()), &["GPU"]);
}
