//! Our numbers against those that PEFT gave for the fixtures.

use candle_tune::generate::{self, GenerateConfig, Generated, Stop};
use candle_tune::nn::Pass;
use candle_tune::train::{Event, FitOptions, Schedule, TrainConfig, Trainer};
use candle_tune::{adapter, lora};
use serde_json::json;

use crate::support::*;

#[track_caller]
fn assert_near(found: f64, reference: &serde_json::Value, tolerance: f64) {
    assert!((found - reference.as_f64().unwrap()).abs() <= tolerance, "{found} is not {reference}");
}

#[test]
fn logits_and_parameter_counts_agree() {
    for case in CASES {
        let model = adapted(case);
        let found = model.logits(examples(case)[0].ids(), &Pass::eval()).unwrap();
        assert!(!found.track_op(), "evaluation builds no graph");
        assert_close(case, &values(&found), &reference(case, "logits")[""], 1e-4);
        let count = lora::count(&model).unwrap();
        // PEFT also counts the frozen original of a fully trained module.
        let full = weights(&model).into_iter().filter(|(name, _)| !name.contains(".lora_"));
        let total = count.total + full.map(|(_, values)| values.len()).sum::<usize>();
        assert_eq!(json!([count.trainable, total]), expected(case)["parameters"], "{case}");
    }
}

#[test]
fn hidden_states_give_the_logits_through_the_head() {
    for (case, head) in
        [("mistral", "lm_head"), ("gpt2", "transformer.wte"), ("qwen3", "model.embed_tokens")]
    {
        let hidden = adapted(case).hidden_states(examples(case)[0].ids(), &Pass::eval()).unwrap();
        let file = fixture(case).join("model/model.safetensors");
        let tensors = candle_core::safetensors::load(file, &candle_core::Device::Cpu).unwrap();
        let found = hidden.matmul(&tensors[&format!("{head}.weight")].t().unwrap()).unwrap();
        assert_close(case, &values(&found), &reference(case, "logits")[""], 1e-4);
    }
}

#[test]
fn log_probs_give_the_loss_and_the_gradients_of_peft() {
    for case in CASES {
        let (model, examples) = (adapted(case), examples(case));
        let batch = Vec::from_iter(&examples[..4]);
        let first = values(&model.log_probs(&batch, &Pass::eval()).unwrap());
        let logits = reference(case, "logits").remove("").unwrap();
        let wanted = Vec::from_iter(examples[0].targets().map(|(at, target)| {
            let row = &logits[at * model.vocab_size()..][..model.vocab_size()];
            row[target as usize] - row.iter().map(|logit| logit.exp()).sum::<f32>().ln()
        }));
        assert_close(case, &first[..wanted.len()], &wanted, 1e-4);

        let loss =
            model.log_probs(&batch, &Pass::train(0, 0)).unwrap().mean_all().unwrap().neg().unwrap();
        assert_near(loss.to_scalar::<f32>().unwrap().into(), &expected(case)["loss"], 1e-5);
        let store = loss.backward().unwrap();
        let gradient =
            |(name, var): (String, candle_core::Var)| (name, values(store.get(&var).unwrap()));
        let found = lora::parameters(&model).unwrap().into_iter().map(gradient).collect();
        assert_all_close(&found, &reference(case, "gradient."), 1e-4);
    }
}

#[test]
fn loss_and_every_gradient_agree() {
    for case in CASES {
        let (loss, gradients) = gradients(&adapted(case), &examples(case)[..4], &Pass::train(0, 0));
        assert_near(loss.into(), &expected(case)["loss"], 2e-5);
        assert_all_close(&gradients, &reference(case, "gradient."), 1e-4);
    }
}

#[test]
fn ten_adamw_steps_agree_however_they_are_computed() {
    for (case, (batch_size, grad_accum, checkpointing)) in
        CASES.iter().flat_map(|case| [(case, (4, 1, false)), (case, (1, 4, true))])
    {
        let config = TrainConfig::new()
            .steps(10)
            .warmup(2)
            .schedule(Schedule::Cosine)
            .lr(0.01)
            .weight_decay(0.1);
        let config = config
            .batch_size(batch_size)
            .grad_accum(grad_accum)
            .gradient_checkpointing(checkpointing)
            .shuffle(false);
        let (mut model, data, expected) = (adapted(case), examples(case), expected(case));
        println!("{case}");
        let summary = Trainer::new(config).fit_with(
            &mut model,
            &data,
            FitOptions::new().eval_data(&data).on_event(|event, _| {
                if let Event::Stepped(step) = event {
                    let peft = &expected["steps"][step.step - 1];
                    assert_near(step.loss, &peft["loss"], 2e-5);
                    assert_near(step.grad_norm, &peft["grad_norm"], 1e-4 * step.grad_norm);
                }
                Ok(())
            }),
        );
        let after = summary.unwrap().after.unwrap();
        assert_all_close(&weights(&model), &reference(case, "trained."), 1e-4);
        assert_near(after.loss, &expected["final_loss"], 2e-5);
        assert_near(after.accuracy.unwrap(), &expected["final_accuracy"], 1e-9);
    }
}

#[test]
fn greedy_generation_agrees() {
    for case in CASES {
        let (tokenizer, expected) = (checkpoint(case).tokenizer().unwrap(), expected(case));
        let ids: Vec<u32> = serde_json::from_value(expected["prompt"].clone()).unwrap();
        let prompt = tokenizer.decode(&ids).unwrap();
        assert_eq!(tokenizer.encode(&prompt).unwrap(), ids);
        let generated = generate::text(
            &adapted(case),
            &tokenizer,
            &prompt,
            &GenerateConfig::new().max_tokens(20),
        );
        let Generated { mut ids, stop, .. } = generated.unwrap();
        ids.extend((stop == Stop::EndOfText).then_some(0)); // PEFT lists the end-of-text token
        assert_eq!(json!(ids), expected["greedy"], "{case}");
    }
}

#[test]
fn schedules_agree() {
    let reference = read_json(fixture("schedules.json"));
    let schedules = [
        ("constant_with_warmup", Schedule::Constant),
        ("linear", Schedule::Linear),
        ("cosine", Schedule::Cosine),
        ("polynomial", Schedule::Polynomial(2.0)),
    ];
    for (name, schedule) in schedules {
        let (mut model, data) = (adapted("llama"), examples("llama"));
        let mut trainer =
            Trainer::new(TrainConfig::new().lr(0.01).warmup(3).steps(12).schedule(schedule));
        for step in 0..12 {
            assert_near(
                trainer.step(&mut model, &data[1..2]).unwrap().lr,
                &reference[name][step],
                1e-15,
            );
        }
    }
}

/// The masks cannot be PyTorch's, but each dropout must disturb the logits as much as there.
#[test]
fn each_dropout_has_the_effect_that_it_has_in_peft() {
    const DRAWS: usize = 600;
    let ids: Vec<u32> = (40..56).collect();
    for (case, settings) in read_json(fixture("dropout.json")).as_object().unwrap() {
        let settings = settings.as_object().unwrap();
        for (setting, noise) in settings {
            let (base, folder) = (copy(&format!("{case}/model")), copy(&format!("{case}/adapter")));
            let probability = |key: &str| json!(if key == setting { 0.2 } else { 0.0 });
            edit_json(
                base.path().join("config.json"),
                settings.keys().map(|key| (key, probability(key))).collect(),
            );
            edit_json(
                folder.path().join("adapter_config.json"),
                json!({ "lora_dropout": probability("lora_dropout") }),
            );
            let mut model = load(&base).unwrap();
            adapter::load(&mut model, &folder).unwrap();

            let found = dropout_noise(DRAWS, |pass| values(&model.logits(&ids, pass).unwrap()));
            assert_near(found, noise, 0.05 * found);
        }
    }
}
