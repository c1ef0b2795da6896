//! Finds the place of each of an adapter's tensors in a model, from names and shapes alone.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use super::record::Record;
use super::{PREFIX, Reason, read_config};
use crate::checkpoint::TensorFile;
use crate::data::Labels;
use crate::error::Result;
use crate::json::Json;
use crate::lora::{self, LoraConfig, Parameter, Plan, Training, Unmatched};
use crate::nn::matching::{ends_in, has_part};
use crate::nn::{Kind, Settings};
use crate::wording::some_of;

/// The keys in the file that hold one parameter's values.
#[derive(Clone, Default)]
pub(super) struct Keys {
    /// All of it, trained or not.
    pub whole: Option<String>,
    /// Its trained rows.
    pub rows: Option<String>,
}

/// A plan that takes shape from a file, and what does not fit it.
pub(super) struct Fit<'a> {
    pub plan: Plan,
    /// One per parameter.
    pub keys: Vec<Keys>,
    file: &'a TensorFile,
    json: &'a Json,
    record: &'a Record,
    misshapen: Vec<String>,
    missing: Vec<String>,
    surplus: BTreeSet<String>,
}

impl<'a> Fit<'a> {
    /// `plan` is that of the bare model.
    pub fn new(
        plan: Plan,
        config: &LoraConfig,
        json: &'a Json,
        file: &'a TensorFile,
        record: &'a Record,
        has_tokenizer: bool,
    ) -> Result<Self> {
        let find = |Parameter { path, part, .. }: &Parameter| {
            let keys = ["", ".base_layer", ".token_adapter.base_layer"]
                .map(|wrapper| format!("{PREFIX}{path}{wrapper}.{part}"));
            Keys { whole: keys.into_iter().find(|key| file.shape(key).is_some()), rows: None }
        };
        let (keys, surplus) =
            (plan.parameters.iter().map(find).collect(), file.names().into_iter().collect());
        let plan = Plan { settings: Settings { origin: record.origin, ..config.settings }, ..plan };
        let mut fit = Self {
            plan,
            keys,
            file,
            json,
            record,
            misshapen: Vec::new(),
            missing: Vec::new(),
            surplus,
        };
        fit.mark_whole(config);
        fit.mark_rows()?;
        fit.resize(has_tokenizer);
        fit.plan.layers = lora::select(&fit.plan, config, &[], Unmatched::Ignore)
            .map_err(|fault| json.error(fault.to_string()))?;
        if fit.plan.layers.iter().any(|layer| fit.plan.keeps_initial(layer) && layer.rank % 2 == 1)
        {
            return Err(json.error("the weights hold initial factors beside the trained ones, so the rank cannot be odd"));
        }
        lora::train_biases(&mut fit.plan, config.bias);
        fit.claim_all();
        Ok(fit)
    }

    /// The other parameters with the same base.
    fn tied_to(&self, index: usize) -> Vec<usize> {
        let all = &self.plan.parameters;
        (0..all.len()).filter(|&other| other != index && all[other].tie == all[index].tie).collect()
    }

    fn mark_whole(&mut self, config: &LoraConfig) {
        let keeps_tied = self.json.is_set("ensure_weight_tying");
        for index in 0..self.keys.len() {
            let (parameter, key) = (&self.plan.parameters[index], self.keys[index].whole.as_ref());
            let reason = key.and_then(|key| self.record.reasons.get(&key[PREFIX.len()..]));
            let is_module = config.full.iter().any(|name| has_part(&parameter.path, name));
            let is_plain = !is_module
                && (reason == Some(&Reason::Trained)
                    || (parameter.kind.is_none() && key.is_some()));
            if parameter.training.is_some() || !(is_module || is_plain || parameter.is_new) {
                continue;
            }
            // A module is a copy of its own, unless PEFT was told to keep it tied. It does so only
            // for some names, which its config no longer shows, so the values decide.
            let values = |at: usize| self.file.read(self.keys[at].whole.as_ref()?).ok();
            let follows = |&other: &usize| {
                is_plain
                    || (keeps_tied && values(other).is_some_and(|own| Some(own) == values(index)))
            };
            let later = self.tied_to(index).into_iter().filter(|&other| other > index);
            for member in Vec::from_iter(later.filter(follows).chain([index])) {
                self.plan.parameters[member].training = Training::whole(index);
            }
        }
    }

    fn mark_rows(&mut self) -> Result<()> {
        let embedding = self.plan.ends().first().copied();
        let apart =
            read_config::token_rows(self.json)?.into_iter().map(|(name, rows)| (name, rows, true));
        let within =
            self.record.rows.iter().map(|(path, rows)| (Some(path.clone()), rows.clone(), false));
        for (name, indices, is_apart) in apart.chain(within) {
            if indices.is_empty() || indices.iter().collect::<HashSet<_>>().len() < indices.len() {
                return Err(self
                    .json
                    .error("`trainable_token_indices` must list distinct rows for each layer"));
            }
            let indices: Arc<[u32]> = indices.into();
            for (index, parameter) in self.plan.parameters.iter_mut().enumerate() {
                let is_named = name
                    .as_ref()
                    .map_or(Some(index) == embedding, |name| ends_in(&parameter.path, name));
                if is_named
                    && matches!(parameter.kind, Some(Kind::Embedding | Kind::Linear))
                    && !parameter.is_whole()
                {
                    parameter.training =
                        Some(Training { owner: index, indices: Some(indices.clone()) });
                    self.keys[index].rows =
                        is_apart.then(|| format!("{PREFIX}{}", parameter.trained().0));
                }
            }
        }
        // A tied head follows the embedding, unless it has other rows of its own.
        let Some(embedding) =
            embedding.filter(|&index| self.plan.parameters[index].indices().is_some())
        else {
            return Ok(());
        };
        let leader = self.plan.parameters[embedding].clone();
        for index in self.tied_to(embedding) {
            let head = &mut self.plan.parameters[index];
            if head.training.is_none() || head.indices() == leader.indices() {
                head.training = leader.training.clone();
                let key = format!("{PREFIX}{}", head.trained().0);
                self.keys[index].rows = Some(key).filter(|key| self.file.shape(key).is_some());
            }
        }
        Ok(())
    }

    /// Gives the embedding and the head the rows that the file has for them. Resizing a model to
    /// its tokenizer cuts off spare rows, so an adapter with a tokenizer may have fewer.
    fn resize(&mut self, may_shrink: bool) {
        // Loading into one of two tied layers changes both.
        for index in 0..self.keys.len() {
            let is_frozen = |index: usize| !self.plan.parameters[index].is_whole();
            let others = self.tied_to(index).into_iter();
            let mut others = others.filter(|&other| is_frozen(index) && is_frozen(other));
            let shared = others.find_map(|other| self.keys[other].whole.clone());
            self.keys[index].whole = self.keys[index].whole.take().or(shared);
        }
        let stored_rows = |index: usize| {
            let shape = self.file.shape(self.keys[index].whole.as_ref()?)?;
            (shape.len() == 2 && shape[1] == self.plan.parameters[index].shape[1]).then(|| shape[0])
        };
        let ends = self.plan.ends();
        let rows_of = |&index: &usize| {
            let parameter = &self.plan.parameters[index];
            let highest = parameter.trained_rows().iter().max().map_or(0, |&row| row as usize + 1);
            let least = if may_shrink { 1 } else { parameter.base_rows };
            stored_rows(index).unwrap_or(parameter.base_rows).max(highest).max(least)
        };
        let tokens = ends.iter().map(rows_of).max().unwrap_or(0);
        let info = &self.plan.info;
        let is_head = |parameter: &Parameter| {
            info.classifier.is_some()
                && info.head.as_ref() == Some(&parameter.path)
                && parameter.is_whole()
        };
        let head: Vec<_> =
            (0..self.keys.len()).filter(|&index| is_head(&self.plan.parameters[index])).collect();
        let recorded = self.record.labels.as_ref().map(|labels| labels.len());
        let labels = recorded.or(head.first().and_then(|&index| stored_rows(index)));

        ends.into_iter().for_each(|index| self.plan.parameters[index].shape[0] = tokens);
        if let Some(labels) = labels {
            for index in head {
                self.plan.parameters[index].shape[0] = labels;
            }
        }
    }

    /// The labels of a classifier with this adapter.
    pub fn labels(&self) -> Result<Option<Labels>> {
        let Some((_, own)) = &self.plan.info.classifier else { return Ok(None) };
        let count = self.plan.head().map_or(own.len(), |head| self.plan.parameters[head].shape[0]);
        let named = self.record.labels.iter().chain([own]).find(|labels| labels.len() == count);
        let numbered = || own.resized(count).map_err(|fault| self.json.error(fault.to_string()));
        named.cloned().map_or_else(numbered, Ok).map(Some)
    }

    fn claim(&mut self, key: &str, shape: &[usize]) {
        self.surplus.remove(key);
        match self.file.shape(key) {
            None => self.missing.push(key.into()),
            Some(found) if found != shape => {
                self.misshapen.push(format!("{key} is {found:?}, but the model needs {shape:?}"))
            }
            Some(_) => {}
        }
    }

    fn claim_all(&mut self) {
        let (plan, keys) = (self.plan.clone(), self.keys.clone());
        let ends = plan.ends();
        for (name, shape) in plan.layers.iter().flat_map(|layer| plan.tensors_of(layer)) {
            self.claim(&format!("{PREFIX}{name}"), &shape);
        }
        for (index, (parameter, Keys { whole, rows })) in
            plan.parameters.iter().zip(keys).enumerate()
        {
            let indices = parameter.trained_rows();
            if let Some(key) = &rows {
                self.claim(key, &parameter.trained().1);
            }
            if let Some(row) = indices.iter().find(|&&row| row as usize >= parameter.shape[0]) {
                self.misshapen.push(format!("{} has no row {row} to train", parameter.path));
            }
            let added = indices.iter().filter(|&&row| row as usize >= parameter.base_rows).count();
            let why = if let Some(key) = &whole {
                self.claim(key, &parameter.shape);
                let is_cut = self.file.shape(key).is_some_and(|found| {
                    found.len() == 2
                        && found[0] < parameter.shape[0]
                        && found[1..] == parameter.shape[1..]
                });
                if let Some(fault) =
                    self.misshapen.last_mut().filter(|_| is_cut && ends.contains(&index))
                {
                    *fault += " (if the model was resized to a tokenizer, save that in the adapter's folder)";
                }
                continue;
            } else if parameter.is_new {
                " (the base checkpoint lacks it too, so PEFT draws it at random on each load)"
                    .into()
            } else if plan.owns(index) && rows.is_none() {
                String::new()
            } else if !parameter.is_whole() && parameter.base_rows + added < parameter.shape[0] {
                format!(
                    " (the vocabulary grew from {} to {} tokens)",
                    parameter.base_rows, parameter.shape[0]
                )
            } else {
                continue;
            };
            self.missing.push(format!("{PREFIX}{}{why}", parameter.name()));
        }
        let recorded = self.record.reasons.iter().filter(|(_, reason)| **reason != Reason::Policy);
        for key in recorded.map(|(name, _)| format!("{PREFIX}{name}")) {
            if self.file.shape(&key).is_none()
                && !self.missing.iter().any(|known| known.starts_with(&key))
            {
                self.missing.push(key);
            }
        }
        // With `bias: all` or a resized vocabulary, PEFT stores a trained module up to three times.
        let whole = plan.parameters.iter().filter(|parameter| parameter.is_whole());
        let modules: HashSet<_> = whole.map(|one| format!("{PREFIX}{}", one.name())).collect();
        self.surplus.retain(|key| {
            let mut parts = [".modules_to_save.", ".original_module."].into_iter();
            let Some((outer, inner)) = parts.find_map(|part| key.split_once(part)) else {
                return true;
            };
            // The adapter's name may follow.
            let mut names = [inner].into_iter().chain(inner.split_once('.').map(|(_, rest)| rest));
            !names.any(|name| modules.contains(&format!("{outer}.{name}")))
        });
        self.misshapen.dedup();
    }

    /// Lists all that does not fit, or is empty.
    pub fn faults(&self) -> String {
        let surplus = self.surplus.iter().map(|key| key.escape_debug().to_string()).collect();
        let faults = [
            ("of another shape", &self.misshapen),
            ("missing from the file", &self.missing),
            ("with no place in the model", &surplus),
        ];
        let faults = faults.iter().filter(|(_, keys)| !keys.is_empty());
        faults
            .map(|(what, keys)| format!("\ntensors {what}:\n  {}", some_of(*keys, "\n  ")))
            .collect()
    }
}
