//! Adapters that hold more than factors: whole tensors, biases and new tokens.

use candle_tune::adapter::{self, EmbeddingPolicy, SaveOptions};
use candle_tune::data::{Dataset, Example};
use candle_tune::generate::{self, GenerateConfig};
use candle_tune::lora::{self, Bias, Choice, LoraConfig, Targets};
use candle_tune::nn::Pass;
use candle_tune::quant::Quantization;
use candle_tune::train::{TrainConfig, Trainer};
use candle_tune::{CausalLm, Checkpoint, Tokenizer};
use serde_json::json;

use crate::support::*;

const FROM_PEFT: [&str; 12] = [
    "modules",
    "lora-biases",
    "untied-copy",
    "tied-copy",
    "resized",
    "tied-rows",
    "own-rows",
    "not-tied",
    "shrunk",
    "dora-gpt2",
    "dora-llama",
    "dora-ends",
];
const POLICIES: [EmbeddingPolicy; 3] =
    [EmbeddingPolicy::Auto, EmbeddingPolicy::Targeted, EmbeddingPolicy::Always];

fn logits_of(model: &CausalLm, ids: &[u32]) -> Vec<f32> {
    values(&model.logits(ids, &Pass::eval()).unwrap())
}

/// Saving under any policy and merging keep the logits, and what is trained stays so.
#[track_caller]
pub fn assert_survives(model: &mut CausalLm, case: &str, ids: &[u32]) {
    let unmerged = logits_of(model, ids);
    for policy in POLICIES {
        let (folder, mut reloaded) = (tempfile::tempdir().unwrap(), base(case));
        let report = adapter::save(model, &folder, SaveOptions::new().embeddings(policy)).unwrap();
        assert_eq!(adapter::inspect(&folder).unwrap().contents, report);
        let plan = adapter::load(&mut reloaded, &folder).unwrap();
        assert_eq!(logits_of(&reloaded, ids), unmerged, "{policy:?}");
        assert_eq!(
            (weights(&reloaded), plan.count()),
            (weights(model), lora::count(model).unwrap())
        );
        let streamed = merged(fixture(case).join("model"), &folder, in_f32()).0;
        assert_close("streamed", &logits_of(&load(&streamed).unwrap(), ids), &unmerged, 1e-5);
    }
    lora::merge(model).unwrap();
    let folder = tempfile::tempdir().unwrap();
    model.save(&folder).unwrap();
    assert_close("merged", &logits_of(&load(&folder).unwrap(), ids), &unmerged, 1e-5);
    lora::unmerge(model).unwrap();

    lora::set_enabled(model, false).unwrap();
    assert_eq!(logits(model), logits(&base(case)));
    lora::set_enabled(model, true).unwrap();
    assert_eq!(logits_of(model, ids), unmerged);
}

#[test]
fn logits_and_every_gradient_agree_with_peft() {
    for name in FROM_PEFT.map(|name| format!("trained/{name}")) {
        let (case, ids): (String, Vec<u32>) =
            serde_json::from_value(json!([expected(&name)["model"], expected(&name)["ids"]]))
                .unwrap();
        let mut model = base(&case);
        adapter::load(&mut model, fixture(&name).join("adapter")).unwrap();
        assert_close(&name, &logits_of(&model, &ids), &reference(&name, "logits")[""], 1e-5);
        let streamed =
            merged(fixture(&case).join("model"), fixture(&name).join("adapter"), in_f32()).0;
        assert_close(
            &name,
            &logits_of(&load(&streamed).unwrap(), &ids),
            &reference(&name, "logits")[""],
            1e-5,
        );
        let (_, found) = gradients(&model, &[Example::new(ids.clone())], &Pass::train(0, 0));
        assert_all_close(&found, &reference(&name, "gradient."), 1e-4);
        assert_survives(&mut model, &case, &ids);
        lora::remove(&mut model).unwrap();
        assert_eq!((model.vocab_size(), logits(&model)), (283, logits(&base(&case))));
    }
}

#[test]
fn each_way_to_choose_trains_just_those_tensors() {
    let closure = |name: &str, shape: &[usize]| match (name, shape) {
        (
            "transformer.ln_f.weight"
            | "transformer.h.0.mlp.c_fc.weight"
            | "transformer.h.1.attn.c_attn.bias",
            _,
        ) => Choice::Full,
        (_, [21, 63]) => Choice::Rank(5),
        _ => Choice::Frozen,
    };
    let config = || LoraConfig::new(2);
    // The tensors besides the factors, and one of them.
    let cases = [
        (config().bias(Bias::LoraOnly), 2, "transformer.h.1.attn.c_attn.bias"),
        (config().bias(Bias::All), 13, "transformer.ln_f.bias"),
        (config().train_vectors(true), 18, "transformer.h.0.ln_2.weight"),
        (config().train_fully(["h.1.mlp", "wpe"]), 5, "transformer.h.1.mlp.c_proj.weight"),
        (config().train_fully(["lm_head"]), 1, "transformer.wte.weight"),
        (config().per_parameter(closure), 3, "transformer.ln_f.weight"),
    ];
    for (config, count, name) in cases {
        let mut model = base("gpt2");
        let plan = lora::inject(&mut model, &config).unwrap();
        assert_eq!(logits(&model), logits(&base("gpt2")));
        let before = weights(&model);
        assert!(before.len() == 4 + count && before.contains_key(name), "{:?}", before.keys());
        assert_eq!(plan.count().trainable, before.values().map(Vec::len).sum::<usize>());

        Trainer::new(TrainConfig::new().steps(3).lr(0.01))
            .fit(&mut model, &examples("gpt2"))
            .unwrap();
        assert!(weights(&model).iter().all(|(name, values)| *values != before[name]));
        assert_survives(&mut model, "gpt2", &[3, 141, 5]);
    }
}

#[test]
fn a_choice_that_cannot_work_is_refused() {
    let config = || LoraConfig::new(2);
    let cases = [
        (config().train_fully(["embed_tokns"]), "Did you mean `embed_tokens`"),
        (config().bias(Bias::All), "has none"),
        (
            config().targets(Targets::names(["lm_head", "q_proj"])).train_fully(["embed_tokens"]),
            "`lm_head` is left out",
        ),
        (config().per_parameter(|_, _| Choice::Rank(2)), "input_layernorm.weight` is a vector"),
        (config().per_parameter(|_, _| Choice::Rank(0)), "the rank must be"),
        (config().per_parameter(|_, _| Choice::Full), "without factors"),
        (
            config().per_parameter(|_, _| Choice::Full).targets(Targets::AllLinear),
            "cannot be combined",
        ),
        (config().added_tokens(&checkpoint("llama").tokenizer().unwrap()), "no new tokens"),
    ];
    for (config, words) in cases {
        assert_fails(lora::inject(&mut base("llama"), &config), &[words]);
    }
    for (tokens, words) in [
        (["<a>", "<a>"], "`<a>` is a token already"),
        (["<a>", "a"], "`a` is a token"),
        (["<a>", " "], "blank"),
    ] {
        assert_fails(checkpoint("llama").tokenizer().unwrap().add_tokens(tokens), &[words]);
    }
}

#[test]
fn weight_decay_spares_vectors() {
    let train = |decay| {
        let mut model = base("gpt2");
        lora::inject(&mut model, &LoraConfig::new(2).train_fully(["wpe", "ln_f"])).unwrap();
        Trainer::new(TrainConfig::new().steps(1).lr(0.1).weight_decay(decay))
            .fit(&mut model, &examples("gpt2"))
            .unwrap();
        weights(&model)
    };
    let (plain, decayed) = (train(0.0), train(0.5));
    assert_eq!(plain["transformer.ln_f.weight"], decayed["transformer.ln_f.weight"]);
    assert_ne!(plain["transformer.wpe.weight"], decayed["transformer.wpe.weight"]);
}

/// The case's tokenizer with two more tokens.
pub fn extended(case: &str) -> Tokenizer {
    let tokenizer =
        checkpoint(case).tokenizer().unwrap().add_tokens(["<cup>", "<saucer>"]).unwrap();
    assert_eq!(tokenizer.encode("<saucer><cup>").unwrap(), [284, 283]);
    tokenizer
}

#[test]
fn new_tokens_are_learned_saved_and_merged() {
    let config = || LoraConfig::new(4).targets(Targets::AllLinear);
    let on = |end: &str| config().targets(Targets::Regex(format!(".*_proj|.*{end}")));
    // Tied and untied, with the rows alone, beside factors on either end, and in a whole matrix.
    for case in ["llama", "llama3"] {
        for config in
            [config(), on("embed_tokens"), on("lm_head"), config().train_fully(["embed_tokens"])]
        {
            let (mut model, tokenizer) = (base(case), extended(case));
            lora::inject(&mut model, &config.added_tokens(&tokenizer)).unwrap();
            let data = Dataset::from_pairs([
                ("the cat", "<cup> sat<saucer>"),
                ("the dog", "<saucer> ran"),
            ])
            .tokenize(&tokenizer)
            .unwrap();
            Trainer::new(TrainConfig::new().steps(200).lr(0.02)).fit(&mut model, &data).unwrap();
            assert_survives(&mut model, case, data[0].ids());

            let (folder, mut reloaded) = (tempfile::tempdir().unwrap(), base(case));
            adapter::save(&model, &folder, SaveOptions::new()).unwrap();
            adapter::load(&mut reloaded, &folder).unwrap();
            let answer = |model: &CausalLm, tokenizer| {
                generate::text(model, &tokenizer, "the cat", &GenerateConfig::new())
            };
            assert_eq!(
                answer(&reloaded, adapter::tokenizer(&checkpoint(case), &folder).unwrap())
                    .unwrap()
                    .text,
                "<cup> sat<saucer>"
            );
            assert_fails(
                answer(&reloaded, checkpoint(case).tokenizer().unwrap()),
                &["lacks the adapter's new tokens"],
            );

            let merged = tempfile::tempdir().unwrap();
            lora::merge(&mut reloaded).unwrap();
            reloaded.save(&merged).unwrap();
            let tokenizer = Checkpoint::open(&merged).unwrap().tokenizer().unwrap();
            assert_eq!(
                answer(&load(&merged).unwrap(), tokenizer).unwrap().text,
                "<cup> sat<saucer>"
            );
        }
    }
}

#[test]
fn tied_layers_stay_tied_in_a_merged_model_unless_one_has_factors() {
    let config = || LoraConfig::new(2).added_tokens(&extended("llama"));
    for (config, tied) in [
        (config(), true),
        (config().train_fully(["embed_tokens"]), true),
        (config().targets(Targets::names(["lm_head"])), false),
    ] {
        let (mut model, folder) = (base("llama"), tempfile::tempdir().unwrap());
        lora::inject(&mut model, &config).unwrap();
        lora::merge(&mut model).unwrap();
        model.save(&folder).unwrap();
        let config = read_json(folder.path().join("config.json"));
        assert_eq!(
            (&config["tie_word_embeddings"], &config["vocab_size"]),
            (&json!(tied), &json!(285))
        );
    }
}

#[test]
fn new_rows_start_near_the_mean_and_by_the_seed() {
    let start = |seed| {
        let mut model = base("llama");
        lora::inject(&mut model, &LoraConfig::new(2).added_tokens(&extended("llama")).seed(seed))
            .unwrap();
        logits_of(&model, &[3])
    };
    let (found, old) = (start(0), logits_of(&base("llama"), &[3]));
    assert_eq!(found[..283], old);
    let mean = old.iter().sum::<f32>() / 283.0;
    assert!(
        found[283] != found[284] && found[283..].iter().all(|logit| (logit - mean).abs() < 0.05),
        "{mean}: {found:?}"
    );
    assert!(start(0) == found && start(1) != found);
}

#[test]
fn new_tokens_take_spare_rows_and_work_on_a_quantized_head() {
    let tokenizer = Checkpoint::open(fixture("classifiers/bert/model"))
        .unwrap()
        .tokenizer()
        .unwrap()
        .add_tokens(["<cup>"])
        .unwrap();
    let mut model = base("llama");
    lora::inject(&mut model, &LoraConfig::new(2).added_tokens(&tokenizer)).unwrap();
    assert_eq!(
        (
            model.vocab_size(),
            weights(&model)["model.embed_tokens.token_adapter.trainable_tokens_delta"].len()
        ),
        (283, 18)
    );

    let quantization = candle_tune::quant::QuantConfig::new(Quantization::Nf4).include(["lm_head"]);
    let mut model = quantized("llama", quantization.clone()).unwrap();
    lora::inject(
        &mut model,
        &LoraConfig::new(2).targets(Targets::names(["lm_head"])).added_tokens(&extended("llama")),
    )
    .unwrap();
    let data = [Example::new(vec![3, 284, 283])];
    Trainer::new(TrainConfig::new().steps(2)).fit(&mut model, &data).unwrap();
    assert!(model.quantization_report(&data).unwrap().loss_before.is_some());
    let (folder, mut reloaded) =
        (tempfile::tempdir().unwrap(), quantized("llama", quantization).unwrap());
    adapter::save(&model, &folder, SaveOptions::new()).unwrap();
    adapter::load(&mut reloaded, &folder).unwrap();
    assert_eq!(
        (logits(&reloaded), lora::count(&reloaded).unwrap()),
        (logits(&model), lora::count(&model).unwrap())
    );
}

#[test]
fn a_tokenizer_leaves_with_the_adapter_that_it_came_with() {
    let (mut model, folder) = (base("llama"), tempfile::tempdir().unwrap());
    lora::inject(&mut model, &LoraConfig::new(2).added_tokens(&extended("llama"))).unwrap();
    adapter::save(&model, &folder, SaveOptions::new()).unwrap();
    std::fs::write(folder.path().join("chat_template.jinja"), "the user's own").unwrap();
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 5);
    adapter::save(&adapted("llama"), &folder, SaveOptions::new()).unwrap();
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 3);

    // transformers 4 lists a slow tokenizer's new tokens in a file of their own.
    std::fs::write(folder.path().join("added_tokens.json"), r#"{"<b>": 284, "<a>": 283}"#).unwrap();
    assert_eq!(
        adapter::tokenizer(&checkpoint("llama"), &folder).unwrap().encode("<a><b>").unwrap(),
        [283, 284]
    );
}

#[test]
fn a_tokenizer_is_never_stale_lost_or_taken_from_a_model() {
    let mut model = base("llama");
    lora::inject(&mut model, &LoraConfig::new(2).added_tokens(&extended("llama"))).unwrap();
    let own = copy("llama/model");
    let before = std::fs::read(own.path().join("tokenizer.json")).unwrap();
    assert_fails(adapter::save(&model, &own, SaveOptions::new()), &["holds a model"]);
    assert_eq!(std::fs::read(own.path().join("tokenizer.json")).unwrap(), before);

    let from_peft = copy("trained/shrunk/adapter");
    adapter::save(&adapted("llama"), &from_peft, SaveOptions::new()).unwrap();
    assert_eq!(std::fs::read_dir(&from_peft).unwrap().count(), 2);

    for (folder, words) in [
        (copy("trained/shrunk/adapter"), "resized to a tokenizer"),
        (from_peft, "has no tokenizer.json"),
    ] {
        if !folder.path().join("tokenizer.json").exists() {
            adapter::save(&model, &folder, SaveOptions::new()).unwrap();
        }
        std::fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
        assert_fails(adapter::load(&mut base("llama"), &folder), &[words]);
    }
}
