//! Decides which tensors an adapter's file holds, under which names, and why.

use super::Reason;
use crate::engine::kernels::Precision;
use crate::error::{Result, ensure};
use crate::lora::{Parameter, Plan};
use crate::nn::WEIGHT;
use crate::nn::matching::leaf;

/// When an adapter holds the token embedding and the head, which are often a model's largest matrices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EmbeddingPolicy {
    /// Only what the base model cannot give back: new rows, or a matrix that was trained.
    #[default]
    Auto,
    /// Also where PEFT would: the adapted ones if `embed_tokens` or `lm_head` has factors, and
    /// otherwise both if the vocabulary grew.
    Targeted,
    /// Both, whole.
    Always,
    /// None of their values. It is an error if any were trained or changed.
    Never,
}

/// A tensor to write.
pub(super) struct Item {
    /// Without the [prefix](super::PREFIX).
    pub name: String,
    pub shape: Vec<usize>,
    pub precision: Precision,
    pub reason: Reason,
    pub source: Source,
}

pub(super) enum Source {
    /// The tensor of this name among [`parameters`](crate::lora::parameters).
    Trained(String),
    /// The matrix of the layer at this path, with its trained values and without its factors.
    Matrix(String),
}

/// Whether a parameter's trained rows are a tensor of their own. PEFT has no such form for a
/// matrix that has factors too, so there they lie within the whole matrix.
pub(super) fn has_own_rows(plan: &Plan, parameter: &Parameter) -> bool {
    let mut sharers = plan.parameters.iter().filter(|other| other.owner() == parameter.owner());
    parameter.indices().is_some() && sharers.all(|other| plan.layer_at(&other.path).is_none())
}

/// `plan` is in its [stored](Plan::stored) form.
pub(super) fn items(plan: &Plan, policy: EmbeddingPolicy) -> Result<Vec<Item>> {
    let (ends, copies) = (plan.ends(), copies(plan, policy));
    let mut items = Vec::new();
    for (index, parameter) in plan.parameters.iter().enumerate() {
        let (layer, own_rows) = (plan.layer_at(&parameter.path), has_own_rows(plan, parameter));
        let rows_within = parameter.indices().is_some() && !own_rows;
        ensure!(
            policy != EmbeddingPolicy::Never
                || !ends.contains(&index)
                || (parameter.training.is_none() && parameter.replaced.is_none()),
            Config,
            "embeddings are never to be saved, but `{}` holds values that the base model cannot give back; choose the policy `auto`",
            parameter.path
        );
        let wrapper = match (layer, own_rows) {
            (Some(_), _) => ".base_layer",
            (None, true) => ".token_adapter.base_layer",
            (None, false) => "",
        };
        let whole = format!("{}{wrapper}.{}", parameter.path, parameter.part);
        let mut add = |name, shape, precision, reason, source| {
            items.push(Item { name, shape, precision, reason, source })
        };

        let (trained, shape) = parameter.trained();
        if plan.owns(index) && own_rows {
            let source = Source::Trained(trained.clone());
            add(trained, shape, Precision::F32, Reason::TokenRows, source);
        } else if plan.owns(index) && parameter.is_whole() {
            let reason = if parameter.is_new { Reason::NotInBase } else { Reason::Trained };
            add(whole, shape, Precision::F32, reason, Source::Trained(trained));
            continue;
        }
        let changed = parameter.replaced == Some(index) || (rows_within && plan.owns(index));
        if changed || copies.contains(&index) {
            let precision = if rows_within || parameter.is_whole() {
                Precision::F32
            } else {
                parameter.precision
            };
            let reason = if changed { Reason::Changed } else { Reason::Policy };
            let source = Source::Matrix(parameter.path.clone());
            add(whole, parameter.shape.clone(), precision, reason, source);
        }
        let Some(layer) = layer.filter(|_| parameter.part == WEIGHT) else { continue };
        for (name, shape) in plan.tensors_of(layer) {
            let reason = if shape.len() == 1 { Reason::Magnitudes } else { Reason::Factors };
            add(name.clone(), shape, Precision::F32, reason, Source::Trained(name));
        }
    }
    Ok(items)
}

/// The parameters that the policy stores whole, needed or not.
fn copies(plan: &Plan, policy: EmbeddingPolicy) -> Vec<usize> {
    let mut ends = plan.ends();
    let any = |test: &dyn Fn(&Parameter) -> bool| {
        plan.ends().into_iter().any(|index| test(&plan.parameters[index]))
    };
    let targeted =
        plan.layers().iter().any(|layer| ["embed_tokens", "lm_head"].contains(&leaf(&layer.path)));
    let grown = any(&|end| end.shape[0] > end.base_rows);
    match policy {
        EmbeddingPolicy::Always => {}
        EmbeddingPolicy::Targeted
            if targeted && (grown || !any(&|end| has_own_rows(plan, end))) =>
        {
            ends.retain(|&index| plan.layer_at(&plan.parameters[index].path).is_some())
        }
        EmbeddingPolicy::Targeted if grown => {}
        _ => ends.clear(),
    }
    ends
}
