//! Works out the model that an adapter was made for, from the names and shapes in both files.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use safetensors::Dtype;

use crate::adapter::{Reason, Stored, StoredTensor};
use crate::arch::{self, Architecture, EXPERTS, HEAD, Purpose};
use crate::checkpoint::{Checkpoint, Listed, Weights, precision_of};
use crate::engine::kernels::Precision;
use crate::error::{Result, ensure};
use crate::lora::{Parameter, Plan};
use crate::nn::matching::{has_part, is_table, is_token_table, leaf, root};
use crate::nn::{BIAS, Kind, ModelInfo, WEIGHT};

/// The last layers of models for other tasks than language modelling.
const TASK_HEADS: [&str; 5] =
    ["classifier", "score", "pre_classifier", "qa_outputs", "classification_head"];
/// Those from pretraining, which make way for them.
const OLD_HEADS: [&str; 12] = [
    HEAD,
    "cls",
    "decoder",
    "embed_out",
    "predictions",
    "sop_classifier",
    "lm_predictions",
    "mask_predictions",
    "discriminator_predictions",
    "vocab_transform",
    "vocab_layer_norm",
    "vocab_projector",
];
const POOLER: &str = "pooler";
pub(super) const CLASSIFIER: &str = "ForSequenceClassification";

/// A tensor of the merged model.
#[derive(Clone)]
pub(super) struct Slot {
    pub name: String,
    /// Its name in the checkpoint, if that has it. Tied tensors have the same.
    pub source: Option<String>,
    /// Its layer as the adapter names that, and `weight` or `bias`, if an adapter could change it.
    pub place: Option<(String, &'static str)>,
    /// Of the dense base.
    pub shape: Vec<usize>,
    /// In the checkpoint, unless it is quantized there.
    pub dtype: Option<Dtype>,
    pub kind: Option<Kind>,
}

impl Slot {
    pub fn path(&self) -> &str {
        self.place.as_ref().map_or("", |(path, _)| path)
    }

    /// Its type in the checkpoint, if that is a float type that can be computed with.
    pub fn precision(&self) -> Option<Precision> {
        self.dtype.and_then(precision_of)
    }
}

pub(super) struct Inventory {
    /// The parameters of the adapter's model come first, in the order of its plan.
    pub slots: Vec<Slot>,
    parameters: usize,
    /// What the checkpoint's names were given in front.
    pub prefix: String,
    /// The end of the name of transformers' class, if the adapter brings a head for another task.
    pub task: Option<&'static str>,
    /// Whether the adapter is for the checkpoint's base model alone, without any head.
    pub is_headless: bool,
    /// The slots of the token embedding, and of a language model's head.
    pub embedding: Option<usize>,
    pub head: Option<usize>,
}

/// Files name a base model's tensors with or without its place in the task model, like `bert.`.
#[derive(Default)]
struct Naming {
    /// The adapter has it, and the checkpoint does not.
    added: String,
    /// The reverse.
    removed: String,
}

impl Naming {
    /// The one under which the most factors find their layer.
    fn find(listed: &[Listed], factors: &HashMap<&str, bool>) -> Self {
        let prefix = |name: &str| format!("{}.", root(name));
        let added = BTreeSet::from_iter(factors.keys().map(|path| prefix(path)));
        let removed = BTreeSet::from_iter(listed.iter().map(|one| prefix(&one.name)));
        let hits = |naming: &Self| {
            let places = listed.iter().filter_map(|one| naming.place(&naming.name(&one.name)));
            places.filter(|(path, _)| factors.contains_key(&**path)).count()
        };
        let mut all = vec![Self::default()];
        all.extend(added.into_iter().map(|added| Self { added, ..Self::default() }));
        all.extend(removed.into_iter().map(|removed| Self { removed, ..Self::default() }));
        all.into_iter().min_by_key(|naming| Reverse(hits(naming))).unwrap_or_default()
    }

    fn name(&self, stored: &str) -> String {
        let is_outside = root(stored) == HEAD || TASK_HEADS.contains(&root(stored));
        if is_outside || stored.starts_with(&self.added) {
            stored.into()
        } else {
            format!("{}{stored}", self.added)
        }
    }

    fn place(&self, name: &str) -> Option<(String, &'static str)> {
        let (path, part) = name.strip_prefix(&self.removed)?.rsplit_once('.')?;
        Some((path.into(), [WEIGHT, BIAS].into_iter().find(|known| *known == part)?))
    }
}

impl Inventory {
    pub fn take(checkpoint: &Checkpoint, weights: &mut Weights, stored: &Stored) -> Result<Self> {
        let (listed, own) = (weights.list()?, stored.tensors()?);
        // The layers that have factors, and whether each is an embedding.
        let factors = own.iter().filter_map(|StoredTensor { name, .. }| {
            let table = name.strip_suffix(".lora_embedding_A").map(|path| (path, true));
            table.or(name.strip_suffix(".lora_A.weight").map(|path| (path, false)))
        });
        let factors = HashMap::from_iter(factors);
        let (config, model) = (checkpoint.config(), Architecture::describe(checkpoint.config())?);
        let is_moved = |Listed { name, .. }: &Listed| {
            arch::in_whole_model(config, name).split("layers.").next()
                != name.split("layers.").next()
        };
        let naming = if arch::is_multimodal(config) || listed.iter().any(is_moved) {
            Naming::default()
        } else {
            Naming::find(&listed, &factors)
        };
        let has_conv1d = arch::family_of(checkpoint.config())
            .is_some_and(|family| family.names.is_conv1d)
            || stored.json.is_set("fan_in_fan_out");
        let slot = |name: String, source, mut shape: Vec<usize>, dtype: Option<Dtype>| {
            // GPT-2's files hold a mask that is named like a bias.
            let is_parameter = |part| {
                !shape.is_empty() && !shape.contains(&0) && (part == WEIGHT || shape.len() == 1)
            };
            // A tower's layer is the adapter's only if that has something for it.
            let whole = arch::in_whole_model(config, &name);
            let is_ours = model.as_ref().is_none_or(|model| !model.has_no_layer_for(&whole));
            let is_held = |path: &str| {
                own.iter().any(|one| {
                    one.name.strip_prefix(path).is_some_and(|rest| rest.starts_with('.'))
                })
            };
            let place = naming
                .place(&whole)
                .filter(|(path, part)| is_parameter(*part) && (is_ours || is_held(path)));
            let kind = place.as_ref().and_then(|(path, _)| match shape[..] {
                [_, _] if factors.get(&**path).copied().unwrap_or(is_table(path)) => {
                    Some(Kind::Embedding)
                }
                [_, _]
                    if has_conv1d
                        && ["c_attn", "q_attn", "c_proj", "c_fc"].contains(&leaf(path)) =>
                {
                    Some(Kind::Conv1D)
                }
                [_, _] if model.as_ref().is_some_and(|model| model.is_router(path)) => {
                    Some(Kind::Router)
                }
                [_, _] => Some(Kind::Linear),
                [count, _, _] if EXPERTS.iter().any(|end| path.ends_with(end)) => {
                    Some(Kind::Experts(count))
                }
                [_, _, kernel_size] => Some(Kind::Convolution(kernel_size)),
                _ => None,
            });
            if kind == Some(Kind::Conv1D) && dtype.is_none() {
                shape.reverse();
            }
            Slot { name, source, place, shape, dtype, kind }
        };
        let mut slots: Vec<_> = listed
            .into_iter()
            .map(|Listed { name, shape, dtype }| slot(naming.name(&name), Some(name), shape, dtype))
            .collect();

        let task_type = stored.json.get::<String>("task_type")?;
        let task = match task_type.as_deref() {
            _ if stored.purpose == Purpose::Classifier => Some(CLASSIFIER),
            _ if stored.purpose == Purpose::Tagger => Some("ForTokenClassification"),
            Some("QUESTION_ANS") => Some("ForQuestionAnswering"),
            _ => None,
        };
        let modules = model.as_ref().map(|model| model.names.head_modules());
        let is_in_head = |name: &str| {
            TASK_HEADS.iter().chain(&[POOLER]).any(|part| has_part(name, part))
                || modules.is_some_and(|modules| modules.contains(&root(name)))
        };
        let holds = |part: &str| own.iter().any(|one| has_part(&one.name, part));
        if let Some(task) = task {
            let bodies = BTreeSet::from_iter(
                factors.keys().filter(|path| !is_in_head(path)).map(|path| root(path)),
            );
            slots.retain(|slot| {
                bodies.is_empty()
                    || bodies.contains(root(&slot.name))
                    || !OLD_HEADS.contains(&root(&slot.name))
            });
            for StoredTensor { name, shape, reason, .. } in &own {
                if is_in_head(name)
                    && !has_part(name, "base_layer")
                    && [Reason::Trained, Reason::NotInBase].contains(reason)
                    && !slots.iter().any(|slot| slot.name == *name && slot.shape == *shape)
                {
                    slots.retain(|slot| slot.name != *name);
                    slots.push(slot(name.clone(), None, shape.clone(), None));
                }
            }
            check_head(checkpoint, stored, task, &slots)?;
        }

        let is_headless = !naming.removed.is_empty();
        if task.is_none() && !is_headless && !stored.purpose.is_headless() {
            let classes = stored.classes(checkpoint)?;
            let is_language_model = holds(HEAD)
                || arch::is_multimodal(config)
                || task_type.as_deref() == Some("CAUSAL_LM")
                || classes
                    .iter()
                    .any(|class| class.ends_with("ForCausalLM") || class.ends_with("LMHeadModel"));
            tie_ends(&mut slots, checkpoint, weights, is_language_model)?;
        }
        // Checkpoints hold poolers that their task models leave out.
        let has_pooler = holds(POOLER);
        let is_parameter =
            |slot: &Slot| slot.place.is_some() && (has_pooler || !has_part(&slot.name, POOLER));
        slots.sort_by_key(|slot| (!is_parameter(slot), !is_embedding(slot), is_head(slot)));
        Ok(Self {
            parameters: slots.iter().filter(|slot| is_parameter(slot)).count(),
            prefix: naming.added.clone(),
            task,
            is_headless,
            embedding: slots.iter().position(is_embedding),
            head: slots.iter().position(is_head),
            slots,
        })
    }

    /// The plan of the adapter's model without it.
    pub fn bare(&self) -> Plan {
        let mut ties = HashMap::new();
        let parameters =
            self.slots[..self.parameters].iter().enumerate().filter_map(|(index, slot)| {
                let (path, part) = slot.place.as_ref()?;
                let tie = slot
                    .source
                    .as_ref()
                    .map_or(index, |source| *ties.entry(source).or_insert(index));
                let parameter = Parameter::frozen(path, part, slot.kind, slot.shape.clone(), tie);
                Some(Parameter { is_new: slot.source.is_none(), ..parameter })
            });
        let info = ModelInfo { head: self.head.map(|_| HEAD.into()), ..ModelInfo::new() };
        Plan::bare(parameters.collect(), info)
    }

    /// The embedding and the head, if the checkpoint has one matrix for both.
    pub fn tied_ends(&self) -> Option<[usize; 2]> {
        let ends = [self.embedding?, self.head?];
        (self.slots[ends[0]].source == self.slots[ends[1]].source).then_some(ends)
    }
}

fn is_embedding(slot: &Slot) -> bool {
    slot.kind == Some(Kind::Embedding) && is_token_table(slot.path())
}

fn is_head(slot: &Slot) -> bool {
    slot.kind == Some(Kind::Linear) && slot.path() == HEAD
}

/// Refuses a head that would be drawn at random whenever the merged model is loaded.
fn check_head(checkpoint: &Checkpoint, stored: &Stored, task: &str, slots: &[Slot]) -> Result<()> {
    let has = |part: &str| slots.iter().any(|slot| has_part(&slot.name, part));
    let pools = task == CLASSIFIER && arch::classifier_has_pooler(checkpoint.config());
    for (is_there, what) in
        [(TASK_HEADS.into_iter().any(has), "head"), (has(POOLER) || !pools, POOLER)]
    {
        ensure!(
            is_there,
            Adapter,
            "neither {stored} nor {} has the model's {what}, so PEFT draws it at random on each load",
            checkpoint.name()
        );
    }
    Ok(())
}

/// Gives a tied embedding and head one source. A file may hold either, or both.
fn tie_ends(
    slots: &mut Vec<Slot>,
    checkpoint: &Checkpoint,
    weights: &mut Weights,
    is_language_model: bool,
) -> Result<()> {
    let decoder = Architecture::describe(checkpoint.config())?.filter(|one| !one.family.is_encoder);
    let as_configured = checkpoint.config().get_or("tie_word_embeddings", true)?;
    if !decoder.as_ref().map_or(as_configured, |one| one.spec.is_tied()) {
        return Ok(());
    }
    let twin = |slot: &Slot, path: &str, kind| Slot {
        name: format!("{path}.{WEIGHT}"),
        place: Some((path.into(), WEIGHT)),
        kind: Some(kind),
        ..slot.clone()
    };
    match [slots.iter().position(is_embedding), slots.iter().position(is_head)] {
        [Some(embedding), None] if is_language_model => {
            slots.push(twin(&slots[embedding], HEAD, Kind::Linear))
        }
        [None, Some(head)] => {
            if let Some(names) = decoder.map(|decoder| decoder.names) {
                slots.push(twin(&slots[head], &names.path(names.tokens), Kind::Embedding));
            }
        }
        [Some(embedding), Some(head)] => {
            let mut bytes =
                |at: usize| weights.bytes(slots[at].source.as_deref().unwrap_or_default());
            if bytes(embedding)? == bytes(head)? {
                slots[head].source = slots[embedding].source.clone();
            }
        }
        _ => {}
    }
    Ok(())
}
