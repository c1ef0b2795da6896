//! Plans, injection, switching and merging.

use candle_tune::lora::{self, Init, LoraConfig, Targets};
use candle_tune::nn::{Layer, ModuleTree};

use crate::support::*;

fn planned(case: &str, config: LoraConfig) -> Vec<String> {
    let plan = lora::plan(&base(case), &config).unwrap();
    plan.layers()
        .iter()
        .map(|layer| layer.path.replace("model.layers.", "").replace("transformer.", ""))
        .collect()
}

#[test]
fn the_walk_meets_every_tensor_of_the_checkpoint() {
    for case in ["gpt2", "llama-linear-rope"] {
        let mut paths = Vec::new();
        let mut collect = |path: &str, _: Layer<'_>| {
            paths.push(format!("{path}.weight"));
            Ok(())
        };
        base(case).visit("", &mut collect).unwrap();
        edit_tensors(copy(&format!("{case}/model")).path().join("model.safetensors"), |tensors| {
            let mut stored: Vec<_> =
                tensors.keys().filter(|name| name.ends_with(".weight")).cloned().collect();
            stored.extend((case == "gpt2").then(|| "lm_head.weight".into()));
            stored.sort();
            paths.sort();
            assert_eq!(paths, stored);
        });
    }
}

#[test]
fn targets_select_what_peft_selects() {
    let config = || LoraConfig::new(2);
    assert_eq!(planned("gpt2", config()), ["h.0.attn.c_attn", "h.1.attn.c_attn"]);
    assert_eq!(
        planned("llama", config().layers([1])),
        ["1.self_attn.q_proj", "1.self_attn.v_proj"]
    );
    assert_eq!(
        planned("gpt2", config().targets(Targets::names(["mlp.c_proj", "lm_head"])).layers([0])),
        ["h.0.mlp.c_proj", "lm_head"]
    );
    assert_eq!(
        planned(
            "gpt2",
            config()
                .targets(Targets::AllLinear)
                .exclude(Targets::Regex(r".*\.0\..*|.*c_proj".into()))
        ),
        ["h.1.attn.c_attn", "h.1.mlp.c_fc"]
    );
    assert_eq!(planned("gpt2", config().targets(Targets::Regex(r".*\.w(?!p)\w+".into()))), ["wte"]);
}

#[test]
fn the_first_pattern_wins_and_the_plan_prints() {
    let config = LoraConfig::new(2)
        .rank_pattern(r"0\.self_attn\.q_proj", 7)
        .rank_pattern("q_proj", 4)
        .alpha_pattern("v_proj", 0.5);
    let table = "\
layer                             inputs  outputs   rank   alpha
model.layers.0.self_attn.q_proj       18       60      7       4
model.layers.0.self_attn.v_proj       18       20      2     0.5
model.layers.1.self_attn.q_proj       18       60      4       4
model.layers.1.self_attn.v_proj       18       20      2     0.5
1,010 trainable parameters of 15,734 (6.42%)";
    assert_eq!(lora::plan(&base("llama"), &config).unwrap().to_string(), table);
}

#[test]
fn a_setting_without_effect_is_refused_and_changes_nothing() {
    let config = || LoraConfig::new(2);
    let cases: [(LoraConfig, &[&str]); 15] = [
        (
            config().targets(Targets::names(["q_proj", "v_porj"])),
            &["`v_porj`", "Did you mean `v_proj`?"],
        ),
        (config().targets(Targets::names(["proj"])), &["`proj` matches no"]),
        (config().targets(Targets::names(["norm"])), &["`norm` matches no linear or embedding"]),
        (config().targets(Targets::Regex("q_proj".into())), &["whole path"]),
        (config().targets(Targets::Regex("(".into())), &["not a regular expression"]),
        (config().targets(Targets::Names(vec![])), &["no layer"]),
        (config().exclude(Targets::names(["q_prj"])), &["exclusion `q_prj`", "`q_proj`"]),
        (
            config()
                .targets(Targets::names(["q_proj", "v_proj"]))
                .exclude(Targets::names(["q_proj"])),
            &["`q_proj` is left out everywhere"],
        ),
        (config().layers([1, 2]), &["block 2", "0 to 1"]),
        (config().rank_pattern("q_porj", 4), &["`q_porj`", "Did you mean `q_proj`"]),
        (
            config().alpha_pattern(".*", 1.0).alpha_pattern("q_proj", 2.0),
            &["`q_proj` has no effect"],
        ),
        (LoraConfig::new(0), &["rank", "not 0"]),
        (config().rank_pattern("q_proj", 0), &["rank", "not 0"]),
        (config().alpha(f64::NAN), &["alpha"]),
        (config().dropout(1.0), &["dropout"]),
    ];
    let mut model = base("llama");
    for (config, words) in cases {
        assert_fails(lora::inject(&mut model, &config), words);
    }
    assert_eq!(lora::count(&model).unwrap().trainable, 0);
    assert_fails(lora::inject(&mut adapted("llama"), &config()), &["already has an adapter"]);
}

#[test]
fn a_fresh_adapter_changes_nothing_and_starts_as_in_peft() {
    let deviation =
        |values: &[f32]| (values.iter().map(|v| v * v).sum::<f32>() / values.len() as f32).sqrt();
    for (init, expected) in
        [(Init::Default, (1.0_f32 / 3.0 / 21.0).sqrt()), (Init::Gaussian, 1.0 / 64.0)]
    {
        let config = LoraConfig::new(64).targets(Targets::names(["wte", "c_attn"])).init(init);
        let start = |seed| {
            let mut model = base("gpt2");
            lora::inject(&mut model, &config.clone().seed(seed)).unwrap();
            assert_eq!(logits(&model), logits(&base("gpt2")));
            weights(&model)
        };
        let weights = start(1);
        let [a0, a1] = [0, 1]
            .map(|block| &weights[&format!("transformer.h.{block}.attn.c_attn.lora_A.weight")]);
        assert!((deviation(a0) / expected - 1.0).abs() < 0.06 && a0 != a1);
        assert!((deviation(&weights["transformer.wte.lora_embedding_B"]) - 1.0).abs() < 0.06);
        assert!(weights == start(1) && weights != start(2));
    }
}

#[test]
fn merging_keeps_the_outputs_and_everything_can_be_undone_to_the_bit() {
    for case in CASES {
        let mut model = adapted(case);
        let (plain, with_adapter) = (logits(&base(case)), logits(&model));
        assert_ne!(plain, with_adapter);
        for _ in 0..2 {
            lora::merge(&mut model).unwrap();
            assert_close(case, &logits(&model), &with_adapter, 1e-5);
            assert_ne!(logits(&model), with_adapter, "merged weights round differently");
        }
        lora::set_enabled(&mut model, false).unwrap();
        assert_eq!(logits(&model), plain);
        lora::unmerge(&mut model).unwrap();
        assert_eq!(logits(&model), plain);
        lora::set_enabled(&mut model, true).unwrap();
        assert_eq!(logits(&model), with_adapter);
        lora::remove(&mut model).unwrap();
        assert_eq!(logits(&model), plain);
        assert_fails(lora::merge(&mut model), &["no adapter"]);
    }
}
