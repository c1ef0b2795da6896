//! The merged model's `config.json`.

use serde_json::{Map, Value, json};

use super::inventory::{CLASSIFIER, Inventory};
use super::tensors::Tensors;
use crate::adapter::Stored;
use crate::checkpoint::Checkpoint;
use crate::error::{Result, ensure};
use crate::kernels::Precision;
use crate::nn::matching::root;

pub(super) fn merged(
    base: &Checkpoint,
    stored: &Stored,
    tensors: &Tensors,
    precision: Option<Precision>,
) -> Result<Map<String, Value>> {
    let Inventory { slots, task, is_headless, embedding, head, .. } = &tensors.inventory;
    let mut config = base.dense_config(precision.unwrap_or_else(|| tensors.usual_precision()))?;
    let classes = base.config().list::<String>("architectures")?;

    // These use the embedding in more places, or scale the head by whether it is tied.
    let has_decoder = base.config().is_set("is_encoder_decoder");
    let has_hidden_head = task.is_none()
        && !is_headless
        && classes
            .iter()
            .any(|class| class.ends_with("MaskedLM") || class.ends_with("PreTraining"))
        && base.config().get_or("tie_word_embeddings", true)?;
    let changes_embedding = embedding.is_some_and(|index| tensors.adapters[index].is_some());
    ensure!(
        !((has_decoder || has_hidden_head) && (changes_embedding || tensors.unties())),
        Adapter,
        "{stored} changes a token embedding or a head that {} shares between layers, and only a causal language model's can be untied",
        base.name()
    );
    if head.is_some() && !has_decoder {
        config.insert("tie_word_embeddings".into(), tensors.tied_head().is_some().into());
    }
    if let Some(index) = embedding.filter(|&index| tensors.shapes[index] != slots[index].shape) {
        config.insert("vocab_size".into(), tensors.shapes[index][0].into());
    }

    let Some(task) = task else { return Ok(config) };
    let family = classes.first().and_then(|class| {
        let end = ["For", "LMHead", "Model"].into_iter().find_map(|word| class.rfind(word))?;
        Some(&class[..end])
    });
    match family {
        Some(family) => config.insert("architectures".into(), json!([format!("{family}{task}")])),
        None => config.shift_remove("architectures"),
    };
    let is_last =
        |name: &str| ["classifier", "score"].contains(&root(name)) && !name.contains(".dense.");
    let Some(count) = slots
        .iter()
        .find(|slot| is_last(&slot.name) && slot.kind.is_some())
        .map(|slot| slot.shape[0])
    else {
        return Ok(config);
    };
    let has_labels =
        base.config().object("id2label")?.is_some_and(|names| names.fields.len() == count);
    let labels = match &stored.record.labels {
        Some(labels) => labels.to_vec(),
        None if has_labels => return Ok(config),
        None => (0..count).map(|index| format!("LABEL_{index}")).collect(),
    };
    let numbered = labels.iter().zip(0_usize..);
    config.insert(
        "id2label".into(),
        numbered.clone().map(|(name, id)| (id.to_string(), &**name)).collect(),
    );
    config.insert("label2id".into(), numbered.collect());
    config.retain(|key, _| !["num_labels", "_num_labels", "problem_type"].contains(&&**key));
    if *task == CLASSIFIER && stored.record.labels.is_some() {
        config.insert("problem_type".into(), "single_label_classification".into());
    }
    Ok(config)
}
