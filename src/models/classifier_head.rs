//! The layers from hidden states to the logits of labels, for a classifier and for a tagger.

use std::sync::Arc;

use candle_core::{Device, Tensor};

use super::loader::Loader;
use super::named::Named;
use crate::arch::{Architecture, HeadSpec, PoolerSpec, Purpose};
use crate::checkpoint::{Dense, label_name};
use crate::data::{Labels, ProblemType};
use crate::error::Result;
use crate::json::Json;
use crate::module_tree;
use crate::nn::{Kind, Linear, ModelInfo, Norm, Pass, Vector, Weight};
use crate::ops::{Activation, AnyOp, F32Output, Mask, chain};

/// The layer that a classifier has on sentence embeddings.
pub(crate) const POOLED_HEAD: &str = "classifier";

#[derive(Clone)]
pub(super) struct ClassifierHead {
    /// An encoder's.
    pub spec: Option<PoolerSpec>,
    pooler: Option<Named<Linear>>,
    norm: Option<Named<Norm>>,
    pub output: Named<Linear>,
    /// Those of the head as it was loaded.
    labels: Labels,
}

module_tree!(ClassifierHead { pooler as "", norm as "", output as "" });

impl ClassifierHead {
    /// That of transformers' class for the `purpose`. It adds itself to `info`.
    pub fn load(
        weights: &mut Loader<'_>,
        model: &Architecture,
        purpose: Purpose,
        info: &mut ModelInfo,
    ) -> Result<Self> {
        let (names, hidden, checkpoint) =
            (&model.names, model.spec.hidden_size, weights.checkpoint);
        let mut spec = if let HeadSpec::Pooler(spec) = model.spec.head { Some(spec) } else { None };
        let (mut path, mut modules) = (names.classifier, names.head_modules());
        let mut is_for_this = checkpoint.has_classifier();
        if let Some(spec) = spec.as_mut().filter(|_| purpose == Purpose::Tagger) {
            (spec.dropouts, path) = ([0.0, spec.token_dropout], modules[0]);
            modules[1] = modules[usize::from(spec.norm.is_some())];
            is_for_this = checkpoint.has_tagger();
        }
        let pools = spec.filter(|spec| purpose != Purpose::Tagger || spec.norm.is_some());
        let pooler = pools.map(|spec| weights.linear_or_new(names.pooler, hidden, spec.bias));
        let pooler = pooler.transpose()?.map(|layer| Named(names.pooler, layer));
        let norm = spec.and_then(|spec| spec.norm);
        let norm =
            norm.map(|name| weights.norm_or_new(name, hidden, model.spec.norm)).transpose()?;

        let stored = weights.outputs(path).filter(|_| is_for_this != Some(false));
        let (labels, is_kept) = choose_labels(weights, stored, purpose == Purpose::Tagger)?;
        let output = match is_kept {
            true => weights.linear(path, hidden, labels.len(), spec.is_some()),
            false => weights.new_linear(path, hidden, labels.len(), spec.is_some()),
        };
        (info.head, info.classifier) = (Some(path.into()), Some((modules, labels.clone())));
        Ok(Self { spec, pooler, norm: norm.flatten(), output: Named(path, output?), labels })
    }

    /// One layer on embeddings of this `width`. A merged model has one `stored`.
    pub fn pooled(
        weights: &mut Loader<'_>,
        (width, stored): (usize, Option<&Dense>),
        info: &mut ModelInfo,
    ) -> Result<Self> {
        let (labels, is_kept) =
            choose_labels(weights, stored.map(|head| head.weight.rows()), false)?;
        let mut output = weights.new_linear(POOLED_HEAD, width, labels.len(), true)?;
        if let Some(Dense { weight, bias, .. }) = stored.filter(|_| is_kept) {
            output.weight = Weight::new(Kind::Linear, weight.clone());
            if let Some(bias) = bias.as_deref() {
                output.bias = Some(Vector::new(&Tensor::new(bias, &Device::Cpu)?, bias.len())?);
            }
        }
        (info.head, info.classifier) =
            (Some(POOLED_HEAD.into()), Some(([POOLED_HEAD; 2], labels.clone())));
        Ok(Self {
            spec: None,
            pooler: None,
            norm: None,
            output: Named(POOLED_HEAD, output),
            labels,
        })
    }

    /// They are the adapter's if it has any.
    pub fn labels(&self) -> &Labels {
        let adapter = self.output.weight.active();
        adapter.and_then(|adapter| adapter.vocabulary.labels.as_ref()).unwrap_or(&self.labels)
    }

    /// Whether it comes from the checkpoint or from an adapter.
    pub fn is_trained(&self) -> bool {
        !self.output.weight.is_new || self.output.weight.active().is_some()
    }

    /// All before the last layer.
    pub fn features(&self, pass: &Pass, rows: usize) -> AnyOp {
        let Some(PoolerSpec { activation, dropouts, .. }) = self.spec else { return chain([]) };
        let mut ops = vec![Mask::after(chain([]), pass.mask("pooler", dropouts[0], rows))];
        if let Some(pooler) = &self.pooler {
            let activation = Arc::new(Activation { function: activation, gated: false });
            ops.extend([Linear::op(&[pooler], pass, rows), activation]);
        }
        ops.extend(self.norm.as_ref().map(|norm| norm.op(pass) as AnyOp));
        Mask::after(chain(ops), pass.mask("classifier", dropouts[1], rows))
    }

    pub fn op(&self, pass: &Pass, rows: usize) -> AnyOp {
        let output = Linear::op(&[&self.output], pass, rows);
        chain([self.features(pass, rows), Arc::new(F32Output(output))])
    }
}

/// The head's labels, and whether the checkpoint's head, with so many `stored` outputs, is kept.
fn choose_labels(
    weights: &Loader<'_>,
    stored: Option<usize>,
    tags: bool,
) -> Result<(Labels, bool)> {
    let (config, options) = (weights.checkpoint.config(), weights.options);
    let own = stored.map(|count| labels_in(config, count)).transpose()?;
    let fits = |own: &&Labels, given: &Labels| {
        if tags {
            return given.iter().all(|tag| own.contains(tag));
        }
        own.len() == given.len() && (own.len() == 1 || own.problem_type() == given.problem_type())
    };
    let kept =
        own.as_ref().filter(|own| options.labels.as_ref().is_none_or(|given| fits(own, given)));
    let labels = match (kept, options.labels.clone()) {
        (Some(own), Some(given))
            if !tags && (own.len() == 1 || !own.has_the_classes_of(&given)) =>
        {
            given
        }
        (Some(own), _) => own.clone(),
        (None, Some(given)) => given,
        (None, None) if options.problem_type.is_some_and(ProblemType::is_numeric) => {
            Labels::score(ProblemType::Regression)
        }
        (None, None) => Labels::new(0..2)?,
    };
    let problem = options.problem_type.unwrap_or(labels.problem_type());
    Ok((Labels::for_problem(&labels, problem)?, kept.is_some()))
}

/// The names of `count` labels.
fn labels_in(config: &Json, count: usize) -> Result<Labels> {
    let problem = ProblemType::in_config(config, count)?;
    if count == 1 && problem.is_numeric() {
        return Ok(Labels::score(problem));
    }
    let Some(names) = config.object("id2label")? else {
        return Labels::for_problem(0..count, problem);
    };
    let name = |index: usize| Ok(label_name(index, &names.require(&index.to_string())?));
    Labels::for_problem((0..count).map(name).collect::<Result<Vec<_>>>()?, problem)
        .map_err(|fault| names.error(fault.to_string()))
}
