//! An adapter trains the tokens of a chat template that its base has never learned, and remembers the template.

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::candle_core::Tensor;
use candle_tune::data::{Examples, ReadOptions};
use candle_tune::lora::{self, LoraConfig};
use candle_tune::prompt::ChatTemplate;
use candle_tune::train::{TrainConfig, Trainer};
use candle_tune::{Checkpoint, Tokenizer};
use serde_json::json;
use tempfile::TempDir;

use crate::data::read_with;
use crate::support::*;

/// A tiny model whose last two tokens are ChatML's, with these ids.
fn with_chatml(case: &str, stops_at_the_turns_end: bool) -> (TempDir, [u32; 2]) {
    let folder = copy(&format!("{case}/model"));
    let path = folder.path().join("tokenizer.json");
    let mut file = read_json(&path);
    let count = file["model"]["vocab"].as_object().unwrap().len() as u32;
    let ids = [count - 2, count - 1];
    let vocabulary = file["model"]["vocab"].as_object_mut().unwrap();
    vocabulary.retain(|_, id| id.as_u64() < Some(ids[0].into()));
    let merges = file["model"]["merges"].as_array_mut().unwrap();
    merges.truncate(merges.len() - 2);
    for (id, text) in ids.into_iter().zip(["<|im_start|>", "<|im_end|>"]) {
        let token = crate::exclusion::with(
            file["added_tokens"][0].clone(),
            json!({ "id": id, "content": text }),
        );
        file["added_tokens"].as_array_mut().unwrap().push(token);
    }
    std::fs::write(path, file.to_string()).unwrap();
    if stops_at_the_turns_end {
        edit_json(folder.path().join("config.json"), json!({ "eos_token_id": [0, ids[1]] }));
        let _ = std::fs::remove_file(folder.path().join("generation_config.json"));
    }
    (folder, ids)
}

fn chats(base: &TempDir) -> (Examples, Tokenizer) {
    let tokenizer = Checkpoint::open(base).unwrap().tokenizer().unwrap();
    let options = ReadOptions::new().chat(true).chat_template(ChatTemplate::chatml());
    (
        read_with("a.csv", "prompt,completion\ncat,sat\ndog,ran", &options, &tokenizer).unwrap(),
        tokenizer,
    )
}

#[test]
fn tokens_are_untrained_if_the_model_never_stops_at_them_or_their_rows_are_indistinct() {
    let found = |base: &TempDir| load(base).unwrap().untrained_tokens(&chats(base).0).unwrap();
    let (base, ids) = with_chatml("llama", false);
    assert_eq!(found(&base), ids);
    let (tuned, ids) = with_chatml("llama", true);
    assert!(found(&tuned).is_empty());
    for (source, scale) in [(5, 0.0), (5, 1.01)] {
        let (base, _) = with_chatml("llama", true);
        edit_tensors(base.path().join("model.safetensors"), |tensors| {
            let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
            let mut rows = Vec::from_iter((0..table.dims()[0]).map(|row| table.get(row).unwrap()));
            rows[ids[1] as usize] = (&rows[source] * scale).unwrap();
            *table = Tensor::stack(&rows, 0).unwrap();
        });
        assert_eq!(found(&base), [ids[1]], "{scale}");
    }
}

#[test]
fn training_learns_their_rows_and_saving_keeps_them_with_the_template() {
    // One ties its head to its embedding, and one does not.
    for case in ["llama", "mistral"] {
        let (base, ids) = with_chatml(case, false);
        let (data, out) = (chats(&base).0, TempDir::new().unwrap());
        let trained = |config: TrainConfig| {
            let mut model = load(&base).unwrap();
            lora::inject(&mut model, &LoraConfig::new(2)).unwrap();
            Trainer::new(config.steps(3)).fit(&mut model, &data).unwrap();
            model
        };
        let rows = |model| {
            weights(model).into_keys().filter(|name| name.contains("trainable_tokens")).count()
        };
        let (frozen, unmoved, model) = (
            trained(TrainConfig::new().freeze_tokens(true)),
            trained(TrainConfig::new().lr(0.0)),
            trained(TrainConfig::new().lr(0.01)),
        );
        let is_tied = read_json(base.path().join("config.json"))["tie_word_embeddings"] == true;
        assert_eq!([rows(&frozen), rows(&model)], [0, if is_tied { 1 } else { 2 }]);
        assert_close("the start", &logits(&unmoved), &logits(&load(&base).unwrap()), 1e-6);
        assert!(weights(&model).iter().all(|(name, values)| *values != weights(&unmoved)[name]));

        adapter::save(&model, &out, SaveOptions::new()).unwrap();
        let indices = &read_json(out.path().join("adapter_config.json"))["trainable_token_indices"];
        assert_eq!(*if is_tied { indices } else { &indices["lm_head"] }, json!(ids));
        let mut loaded = load(&base).unwrap();
        adapter::load(&mut loaded, &out).unwrap();
        assert_eq!(logits(&loaded), logits(&model));
        let again = TempDir::new().unwrap();
        adapter::save(&loaded, &again, SaveOptions::new()).unwrap();
        assert_eq!(adapter::inspect(&again).unwrap().prompt_format.as_ref(), data.prompt_format());
    }
}
