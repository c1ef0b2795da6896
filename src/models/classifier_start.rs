//! Starts a head's new outputs from the data, instead of at random.

use std::sync::Arc;

use candle_core::{Device, Tensor, Var};

use super::classifier::Classifier;
use super::classifier_head::ClassifierHead;
use super::head_fit::{Problem, shrink};
use super::tokens::{self, part_tokens};
use crate::data::{Labels, Target, TextExample};
use crate::engine::kernels::random::derive;
use crate::engine::kernels::{Matrix, Values, vector};
use crate::error::{Result, ensure, error};
use crate::nn::{self, Pass, Trained, Vector};
use crate::wording::some_of;

/// The model's own dropout is on, so that the head does not lean on what that would hide.
pub(super) fn noisy_pass() -> Pass {
    Pass::train(0, usize::MAX).rehearsal()
}

/// Up to `count` of `items`, from all over them.
pub(super) fn sample<E>(items: &[E], count: usize) -> impl Iterator<Item = &E> {
    // A fixed stride could miss the labels of data that takes them in turn.
    let mut places = Vec::from_iter(0..items.len());
    places.sort_by_key(|&at| derive(0, at as u64));
    places.into_iter().take(count).map(|at| &items[at])
}

impl ClassifierHead {
    /// Replaces the random start of the last layer. With a `spread`, its weights are no larger than
    /// that, as a root mean square.
    pub fn start(
        &mut self,
        features: Vec<f32>,
        targets: &[Target],
        class_weights: &[f32],
        spread: Option<f32>,
    ) -> Result<()> {
        ensure!(
            !self.is_trained(),
            Config,
            "only a new head can be fitted, and only before an adapter is injected or loaded"
        );
        ensure!(!targets.is_empty(), Data, "there are no examples to fit the head to");
        let (kind, outputs) = (self.labels().problem_type(), self.labels().len());
        let (fixed, has_bias) = (Vec::new(), self.output.bias.is_some());
        let problem = Problem { kind, features, targets, class_weights, fixed, outputs, has_bias };
        let (mut weights, mut biases) = problem.solve();
        if let Some(spread) = spread {
            shrink(&mut weights, &mut biases, targets, spread);
        }
        let (output, width) = (&mut self.output.1, weights.len() / outputs);
        output.weight.base = Arc::new(Matrix::new(Values::F32(weights), outputs, width));
        if let Some(bias) = &mut output.bias {
            *bias = Vector::new(&Tensor::new(biases, &Device::Cpu)?, outputs)?;
        }
        let backend = output.weight.backend.clone();
        nn::move_to(output, &backend)
    }
}

impl Classifier {
    /// Fits a new head to what the frozen model makes of some of the `examples`: 64 for each label,
    /// but at least 1,024 and at most 8,192. Call it before [injecting](crate::lora::inject) an
    /// adapter. Training then starts from a good linear classifier, and not from guesses.
    pub fn fit_head(&mut self, examples: &[TextExample]) -> Result<()> {
        let (features, targets) = self.features(examples, self.labels())?;
        self.head.start(features, &targets, &self.class_weights, None)
    }

    /// Gives the adapter's head an output for each of the new labels, and fits these outputs as
    /// [`fit_head`](Self::fit_head) does. The old ones stay as they are.
    ///
    /// # Errors
    ///
    /// The `examples` must show every label, old or new. Training would make the model forget a
    /// label that it is not shown.
    pub fn add_labels(
        &mut self,
        names: impl IntoIterator<Item = impl ToString>,
        examples: &[TextExample],
    ) -> Result<()> {
        let (old, kind) = (self.labels().len(), self.labels().problem_type());
        ensure!(
            !kind.is_numeric(),
            Config,
            "the model gives a number, so it has no labels to add to"
        );
        let new = names.into_iter().map(|name| name.to_string());
        let labels = Labels::for_problem(self.labels().iter().cloned().chain(new), kind)?;
        let mut is_shown = vec![false; labels.len()];
        for example in examples {
            example.target(&labels)?.classes().for_each(|class| is_shown[class] = true);
        }
        let unseen = labels.iter().zip(is_shown).filter(|it| !it.1).map(|it| format!("`{}`", it.0));
        let unseen = some_of(unseen, ", ");
        ensure!(
            unseen.is_empty(),
            Data,
            "the data has no row for {unseen}; to add labels, give rows of the old ones too, or the model would forget them"
        );

        let untrained = || error!(Config, "labels can be added only to an adapter's trained head");
        let weight = self.head.output.weight.active().and_then(|adapter| adapter.trained.as_ref());
        let mut weights = weight.ok_or_else(untrained)?.values.flatten_all()?.to_vec1::<f32>()?;
        let bias = self.head.output.bias.as_ref().map(|bias| bias.resolve(&Pass::eval()).to_vec1());
        let (has_bias, width) = (bias.is_some(), weights.len() / old);
        let mut biases: Vec<f32> = bias.transpose()?.unwrap_or_else(|| vec![0.0; old]);
        let (features, targets) = self.features(examples, &labels)?;
        let logits = |row| {
            weights.chunks(width).zip(&biases).map(move |(own, bias)| vector::dot(own, row) + bias)
        };
        let (fixed, outputs) =
            (features.chunks(width).flat_map(logits).collect(), labels.len() - old);
        if outputs == 0 {
            return Ok(());
        }
        let problem = Problem {
            kind,
            features,
            targets: &targets,
            class_weights: &[],
            fixed,
            outputs,
            has_bias,
        };
        let (more_weights, more_biases) = problem.solve();
        weights.extend(more_weights);
        biases.extend(more_biases);

        let (output, device) = (&mut self.head.output.1, self.body.backend().device());
        if let Some(adapter) = &mut output.weight.adapter {
            let values = Var::from_vec(weights, (labels.len(), width), device)?;
            adapter.trained = Some(Trained { values, indices: None });
        }
        if let Some(bias) = &mut output.bias {
            bias.trained = Some(Var::new(biases, device)?);
        }
        self.class_weights.clear();
        nn::change_vocabulary(self, |vocabulary| vocabulary.labels = Some(labels.clone()))
    }

    /// The inputs of the last layer for a sample of the examples, and what that should give.
    fn features(
        &self,
        examples: &[TextExample],
        labels: &Labels,
    ) -> Result<(Vec<f32>, Vec<Target>)> {
        let chosen = Vec::from_iter(sample(examples, (64 * labels.len()).clamp(1024, 8192)));
        let targets = chosen.iter().map(|it| it.target(labels)).collect::<Result<_>>()?;
        let (lengths, mut features) = (chosen.iter().map(|it| it.ids().len()), Vec::new());
        let pass = noisy_pass();
        for part in tokens::parts(lengths, part_tokens(None, self.backend())) {
            let pass = pass.starting_at(part.start);
            let own = self.through(&chosen[part], &pass, ClassifierHead::features)?;
            features.extend(own.flatten_all()?.to_vec1::<f32>()?);
        }
        Ok((features, targets))
    }
}
