//! The merged model's `config.json`.

use serde_json::{Map, Value, json};

use super::inventory::{CLASSIFIER, Inventory};
use super::tensors::Tensors;
use crate::adapter::Stored;
use crate::arch::{self, HEAD};
use crate::checkpoint::{Checkpoint, IDENTITY};
use crate::data::{Labels, ProblemType};
use crate::engine::kernels::Precision;
use crate::error::{Result, ensure};
use crate::nn::Kind;
use crate::nn::matching::root;

/// Refuses a change to one end of a tied pair, unless the other can be given a matrix of its own.
/// An encoder-decoder uses its embedding in more places, or scales its head by whether it is tied.
fn check_sharing(
    base: &Checkpoint,
    stored: &Stored,
    tensors: &Tensors,
    has_decoder: bool,
) -> Result<()> {
    let Inventory { slots, task, is_headless, head, prefix, .. } = &tensors.inventory;
    let vocabulary = base.text_config().get::<usize>("vocab_size")?;
    let changes_embedding =
        slots.iter().zip(&tensors.adapters).enumerate().any(|(index, (slot, adapter))| {
            let is_table =
                slot.kind == Some(Kind::Embedding) && slot.shape.first() == vocabulary.as_ref();
            adapter.is_some() && (is_table || Some(index) == tensors.inventory.embedding)
        });
    let classes = stored.classes(base)?;
    let has_head = !prefix.is_empty()
        || classes.iter().any(|class| {
            class.contains("LM") && !class.ends_with("LMModel")
                || class.ends_with("PreTraining")
                || class.ends_with("Generation")
        });
    let is_headless = *is_headless || stored.purpose.is_headless();
    let is_tied =
        task.is_none() && !is_headless && base.text_config().get_or("tie_word_embeddings", true)?;
    let has_hidden_head = is_tied && has_head && head.is_none();
    let is_known = arch::can_untie(base.config())
        || stored.tensors()?.iter().any(|one| root(&one.name) == HEAD);
    ensure!(
        !(changes_embedding && (has_decoder || has_hidden_head)
            || tensors.unties() && (has_decoder || !is_known)),
        Adapter,
        "{stored} changes a token embedding or a head that {} shares between layers. These can be untied only in \
         a causal language model of one of the types {}",
        base.name(),
        arch::untiable_types()
    );
    Ok(())
}

pub(super) fn merged(
    base: &Checkpoint,
    stored: &Stored,
    tensors: &Tensors,
    precision: Option<Precision>,
) -> Result<Map<String, Value>> {
    let Inventory { slots, task, embedding, head, .. } = &tensors.inventory;
    let mut config = base.dense_config(precision.unwrap_or_else(|| tensors.usual_precision()))?;
    let classes = base.config().list::<String>("architectures")?;

    let has_decoder = base.config().is_set("is_encoder_decoder");
    check_sharing(base, stored, tensors, has_decoder)?;
    if head.is_some() && !has_decoder {
        arch::set_tied(&mut config, tensors.tied_head().is_some());
    }
    if let Some(index) = embedding.filter(|&index| tensors.shapes[index] != slots[index].shape) {
        arch::set_vocab_size(&mut config, tensors.shapes[index][0]);
    }

    if let Some(labels) = stored.record.labels.as_ref().filter(|_| stored.purpose.is_headless()) {
        set_labels(&mut config, labels, Some(labels.problem_type()));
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
    let is_last = |name: &str| {
        ["classifier", "score", "classification_head"].contains(&root(name))
            && !name.contains(".dense.")
    };
    let last = slots.iter().find(|slot| is_last(&slot.name) && slot.kind.is_some());
    let Some(count) = last.map(|slot| slot.shape[0]) else { return Ok(config) };
    let has_labels =
        base.config().object("id2label")?.is_some_and(|names| names.fields.len() == count);
    let labels = match &stored.record.labels {
        Some(labels) => labels.to_vec(),
        None if has_labels => return Ok(config),
        None => (0..count).map(|index| format!("LABEL_{index}")).collect(),
    };
    let problem = stored.record.labels.as_ref().filter(|_| *task == CLASSIFIER);
    set_labels(&mut config, &labels, problem.map(Labels::problem_type));
    Ok(config)
}

fn set_labels(config: &mut Map<String, Value>, labels: &[String], problem: Option<ProblemType>) {
    let numbered = labels.iter().zip(0_usize..);
    config.insert(
        "id2label".into(),
        numbered.clone().map(|(name, id)| (id.to_string(), &**name)).collect(),
    );
    config.insert("label2id".into(), numbered.collect());
    config.retain(|key, _| !["num_labels", "_num_labels", "problem_type"].contains(&&**key));
    let Some(problem) = problem else { return };
    config.insert("problem_type".into(), problem.in_transformers().into());
    if problem == ProblemType::Regression {
        // sentence-transformers would otherwise put a sigmoid on a single output.
        config.shift_remove("sbert_ce_default_activation_function");
        config.insert("sentence_transformers".into(), json!({ "activation_fn": IDENTITY }));
    }
}
