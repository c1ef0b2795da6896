//! An embedder under the loss. A step that is too large for one pass caches its gradients (Gao et
//! al., 2021): a first pass without gradients gives all vectors, and from these the loss's slopes.
//! A second pass then takes the texts forward and backward a few at a time.

use std::ops::Range;

use candle_core::Tensor;

use super::ContrastiveConfig;
use super::verdict::{Step, Verdict};
use crate::data::TextPair;
use crate::error::{Result, ensure};
use crate::models::Placed;
use crate::nn::{Pass, change_vocabulary};
use crate::objective::checksum::checksum;
use crate::score::correlation::{pearson, spearman};
use crate::train::{Loss, Model, TrainConfig};
use crate::{Embedder, module_tree};

/// An [`Embedder`] that learns from [`TextPair`]s.
///
/// An anchor learns to pick its positive from all positives and negatives of the step, over all its
/// batches and ranks. Copies of a text count once, and an anchor's own text and other positives are
/// no negatives for it. Scored pairs learn to have their cosines in the order of their scores.
///
/// An evaluation counts as one step. Its accuracy is the share of anchors whose positive comes
/// first, and its metrics are `mrr`, or for scored pairs `spearman` and `pearson`.
///
/// ```no_run
/// use candle_tune::data::TextPairs;
/// use candle_tune::lora::{self, LoraConfig, Targets};
/// use candle_tune::objective::{Contrastive, ContrastiveConfig};
/// use candle_tune::train::{TrainConfig, Trainer};
/// use candle_tune::{Checkpoint, Embedder, LoadOptions};
///
/// let base = Checkpoint::open("sentence-transformers/all-MiniLM-L6-v2")?;
/// let pairs = TextPairs::from_file("pairs.jsonl")?.tokenize(&base.tokenizer()?)?;
/// let mut model = Contrastive::new(Embedder::load(&base, LoadOptions::new())?, ContrastiveConfig::new())?;
/// lora::inject(&mut model, &LoraConfig::new(16).targets(Targets::AllLinear))?;
/// Trainer::new(TrainConfig::new().batch_size(32)).fit(&mut model, &pairs)?;
/// # Ok::<(), candle_tune::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Contrastive {
    /// The model that is trained.
    pub model: Embedder,
    config: ContrastiveConfig,
}

module_tree!(Contrastive { model as "" }, |it| it.model.info());

fn placed<'a>(pairs: &[&'a TextPair]) -> Vec<Placed<'a>> {
    let of_pair = |(at, pair): (usize, &&'a TextPair)| {
        pair.sentences().iter().enumerate().map(move |(index, text)| (text, (at, index)))
    };
    pairs.iter().enumerate().flat_map(of_pair).collect()
}

impl Contrastive {
    /// It fails if a setting is out of range.
    pub fn new(model: Embedder, config: ContrastiveConfig) -> Result<Self> {
        config.validate()?;
        config.sizes(model.dimension())?;
        Ok(Self { model, config })
    }

    fn sizes(&self) -> Result<Vec<usize>> {
        self.config.sizes(self.model.dimension())
    }

    fn step(&self, pairs: &[&TextPair]) -> Result<Step> {
        Ok(Step::new(pairs, self.config.scale, self.sizes()?))
    }

    fn fits(&self, pairs: &[&TextPair], pass: &Pass) -> bool {
        pairs.iter().map(|pair| self.tokens(pair)).sum::<usize>() <= self.model.part_tokens(pass)
    }

    /// For a batch that begins at `first` among the pairs of a [conclusion](Model::conclude).
    fn concluded(
        &self,
        batch: &[&TextPair],
        (all, first): (&[f64], usize),
        pass: &Pass,
    ) -> Result<Loss> {
        let (sizes, mut sum, mut slopes, mut outcomes) =
            (self.sizes()?.len(), 0.0, Vec::new(), Vec::new());
        for bounds in all[first..=first + batch.len()].windows(2) {
            let own = &all[bounds[0] as usize..bounds[1] as usize];
            sum += own[0];
            outcomes.push(Vec::from_iter(own[1..=sizes].iter().map(|&it| it as f32)));
            slopes.extend(own[1 + sizes..].iter().map(|&it| it as f32));
        }
        if pass.is_training() {
            return Ok(Loss::new(
                self.model.known_loss(&placed(batch), pass, (sum, &slopes))?,
                batch.len(),
            ));
        }
        let mut loss =
            Loss::new(Tensor::new(sum as f32, self.model.backend().device())?, batch.len());
        if batch.iter().all(|pair| pair.score().is_none()) {
            loss = loss.with_correct(outcomes.iter().filter(|places| places[0] == 1.0).count());
        }
        Ok(loss.with_outcomes(outcomes))
    }
}

impl Model for Contrastive {
    type Example = TextPair;

    fn loss(&self, batch: &[&TextPair], pass: &Pass) -> Result<Loss> {
        if let Some(all) = pass.survey().filter(|all| !all.is_empty()) {
            return self.concluded(batch, (all, pass.first_example()), pass);
        } else if !pass.is_training() || !self.fits(batch, pass) {
            let vectors = self.model.vectors(&placed(batch), &pass.rehearsal())?;
            let all = self.conclude(batch, vectors.into_iter().map(f64::from).collect(), pass)?;
            return self.concluded(batch, (&all, 0), pass);
        }
        let step = self.step(batch)?;
        let sum = self.model.loss_of(&placed(batch), pass, move |vectors| {
            let Verdict { losses, slopes, .. } = step.judge(&vectors, true);
            (losses.iter().sum(), slopes)
        })?;
        Ok(Loss::new(sum, batch.len()))
    }

    /// The vectors of the step's texts, with zeros for those of other ranks.
    fn survey(&self, step: &[&TextPair], own: Range<usize>, pass: &Pass) -> Result<Vec<f64>> {
        if pass.is_whole_step() && self.fits(step, pass) {
            return Ok(Vec::new());
        }
        let size = self.model.dimension();
        let values =
            |pairs: &[&TextPair]| size * pairs.iter().map(|it| it.sentences().len()).sum::<usize>();
        let pass = pass.rehearsal().starting_at(own.start);
        let mut all = vec![0.0; values(&step[..own.start])];
        all.extend(self.model.vectors(&placed(&step[own]), &pass)?.into_iter().map(f64::from));
        all.resize(values(step), 0.0);
        Ok(all)
    }

    /// Where each pair's record begins and the last ends, and then the records: a loss, an outcome for
    /// each size, and in training the slopes.
    fn conclude(&self, step: &[&TextPair], vectors: Vec<f64>, pass: &Pass) -> Result<Vec<f64>> {
        let vectors = Vec::from_iter(vectors.into_iter().map(|value| value as f32));
        let Verdict { losses, outcomes, slopes } =
            self.step(step)?.judge(&vectors, pass.is_training());
        let (mut all, mut slopes, size) =
            (vec![0.0; step.len() + 1], slopes.into_iter(), self.model.dimension());
        for (at, pair) in step.iter().enumerate() {
            all[at] = all.len() as f64;
            all.push(losses[at]);
            let own = slopes.by_ref().take(size * pair.sentences().len());
            all.extend(outcomes[at].iter().copied().chain(own).map(f64::from));
        }
        all[step.len()] = all.len() as f64;
        Ok(all)
    }

    fn summarize(&self, data: &[TextPair], outcomes: &[Vec<f32>]) -> Result<Vec<(String, f64)>> {
        let mut all = Vec::new();
        for (at, size) in self.sizes()?.into_iter().enumerate() {
            let (mut cosines, mut places) = (Vec::new(), Vec::new());
            for (pair, own) in data.iter().zip(outcomes) {
                match pair.score() {
                    Some(score) => cosines.push((own[at].into(), score.into())),
                    None => places.push(f64::from(own[at]).recip()),
                }
            }
            let end = if at == 0 { String::new() } else { format!("_{size}") };
            all.push((format!("mrr{end}"), places.iter().sum::<f64>() / places.len() as f64));
            all.push((format!("spearman{end}"), spearman(&cosines)));
            all.extend((at == 0).then(|| ("pearson".into(), pearson(&cosines))));
        }
        Ok(all)
    }

    fn check(&self, pair: &TextPair) -> Result<()> {
        ensure!(pair.score().is_none_or(f32::is_finite), Data, "its score is not finite");
        let checked = pair.sentences().iter().try_for_each(|text| self.model.check_sentence(text));
        checked.map_err(|fault| pair.locate(fault))
    }

    /// Has the adapter saved with the prompts and the length of the data.
    fn prepare(&mut self, data: &[&TextPair], config: &TrainConfig) -> Result<()> {
        ensure!(
            config.examples_per_step().min(data.len()) > 1
                || data.iter().all(|it| it.sentences().len() > 2),
            Config,
            "pairs without negatives learn from the other pairs of their step, so they need a `.batch_size(..)` of at least 2"
        );
        let differs = |pair: &&TextPair| pair.score().is_none() || pair.score() != data[0].score();
        ensure!(
            data.iter().any(differs),
            Data,
            "all pairs have the same score, so they have no order to learn; without that column, each is a match"
        );
        let Some(read) = data.iter().find_map(|pair| pair.modules.clone()) else { return Ok(()) };
        let mut modules = (*self.model.modules()).clone();
        (modules.max_length, modules.prompts) = (read.max_length, read.prompts.clone());
        let modules = std::sync::Arc::new(modules);
        change_vocabulary(self, |vocabulary| vocabulary.modules = Some(modules.clone()))
    }

    fn checksum(&self, pair: &TextPair) -> u64 {
        let key = pair.score().map_or(u64::MAX, |score| score.to_bits().into());
        pair.sentences()
            .iter()
            .fold(key, |key, text| checksum(key ^ text.ids().len() as u64, text.ids()))
    }

    fn tokens(&self, pair: &TextPair) -> usize {
        pair.sentences().iter().map(|text| text.ids().len()).sum()
    }

    fn settings(&self) -> Vec<(&'static str, String)> {
        let sizes = format!("{:?}", self.sizes().unwrap_or_default());
        vec![("the scale", self.config.scale.to_string()), ("the sizes of the vectors", sizes)]
    }

    fn outputs(&self, batch: &[&TextPair], pass: &Pass) -> Result<Tensor> {
        self.model.embeddings(&Vec::from_iter(batch.iter().flat_map(|pair| pair.sentences())), pass)
    }
}
