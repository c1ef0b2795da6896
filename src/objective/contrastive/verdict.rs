//! The loss of a whole step, from the vectors of its texts.

use std::collections::{HashMap, HashSet};

use crate::data::{ProblemType, Target, TextPair};
use crate::engine::kernels::gemm::{self, Write};
use crate::engine::kernels::{View, ViewMut, vector};

/// The anchors whose cosines exist at once.
const ANCHORS: usize = 256;

/// What the loss needs to know of a step. Texts go by their place among all of the step's.
pub(super) struct Step {
    pub scale: f32,
    /// From the whole vectors' down.
    pub sizes: Vec<usize>,
    /// For each pair, its first text and its score.
    pairs: Vec<(usize, Option<f32>)>,
    /// The first copy of each positive and negative.
    candidates: Vec<usize>,
    anchors: Vec<Anchor>,
}

struct Anchor {
    pair: usize,
    /// Its positive among the candidates.
    target: usize,
    /// The candidates that are no negatives for it: its own text, and the positives of that text.
    spared: Vec<usize>,
}

pub(super) struct Verdict {
    /// For each pair.
    pub losses: Vec<f64>,
    /// For each pair and size: the cosine of a scored pair, or else the place of its positive, from 1.
    pub outcomes: Vec<Vec<f32>>,
    /// Of the summed loss in each value of the vectors, if they were asked for.
    pub slopes: Vec<f32>,
}

impl Step {
    pub fn new(step: &[&TextPair], scale: f64, sizes: Vec<usize>) -> Self {
        let (mut pairs, mut candidates, mut first) = (Vec::new(), Vec::new(), 0);
        let (mut places, mut positives) = (HashMap::new(), HashMap::<_, HashSet<_>>::new());
        for pair in step {
            let texts = pair.sentences();
            for (at, text) in texts.iter().enumerate().skip(1).filter(|_| pair.score().is_none()) {
                let place = *places.entry(text.key).or_insert_with(|| {
                    candidates.push(first + at);
                    candidates.len() - 1
                });
                positives.entry(texts[0].key).or_default().extend((at == 1).then_some(place));
            }
            pairs.push((first, pair.score()));
            first += texts.len();
        }
        let anchors =
            step.iter().enumerate().filter(|(_, it)| it.score().is_none()).map(|(pair, it)| {
                let (own, target) = (it.sentences()[0].key, places[&it.sentences()[1].key]);
                let spared = positives[&own].iter().chain(places.get(&own)).copied();
                Anchor { pair, target, spared: spared.filter(|&place| place != target).collect() }
            });
        Self { scale: scale as f32, sizes, pairs, anchors: anchors.collect(), candidates }
    }

    pub fn judge(&self, vectors: &[f32], needs_slopes: bool) -> Verdict {
        let (whole, count) = (self.sizes[0], self.pairs.len());
        let slopes = vec![0.0; if needs_slopes { vectors.len() } else { 0 }];
        let mut verdict =
            Verdict { losses: vec![0.0; count], outcomes: vec![Vec::new(); count], slopes };
        for &size in &self.sizes {
            let starts = vectors.chunks(whole).map(|vector| &vector[..size]);
            let lengths =
                Vec::from_iter(starts.clone().map(|it| vector::dot(it, it).sqrt().max(1e-12)));
            let units = starts
                .zip(&lengths)
                .flat_map(|(own, length)| own.iter().map(move |it| it / length));
            let units = Vec::from_iter(units);
            let mut slopes = vec![0.0; if needs_slopes { units.len() } else { 0 }];
            self.rank((&units, size), &mut slopes, &mut verdict);
            self.order((&units, size), &mut slopes, &mut verdict);
            for (text, (slope, unit)) in slopes.chunks_mut(size).zip(units.chunks(size)).enumerate()
            {
                vector::add_scaled(slope, -vector::dot(slope, unit), unit);
                vector::add_scaled(
                    &mut verdict.slopes[text * whole..][..size],
                    lengths[text].recip(),
                    slope,
                );
            }
        }
        verdict
    }

    /// The cross-entropy of each anchor's positive among the candidates: sentence-transformers'
    /// `MultipleNegativesRankingLoss`. `slopes` are those in the `units`, unless it is empty.
    fn rank(&self, (units, size): (&[f32], usize), slopes: &mut [f32], verdict: &mut Verdict) {
        let unit = |text: usize| &units[text * size..][..size];
        let (count, candidates) = (
            self.candidates.len(),
            Vec::from_iter(self.candidates.iter().flat_map(|&it| unit(it)).copied()),
        );
        let mut of_candidates = vec![0.0; if slopes.is_empty() { 0 } else { candidates.len() }];
        for anchors in self.anchors.chunks(ANCHORS) {
            let texts = anchors.iter().map(|anchor| self.pairs[anchor.pair].0);
            let (rows, own) = (
                anchors.len(),
                Vec::from_iter(texts.clone().flat_map(unit).map(|it| it * self.scale)),
            );
            let (own, candidates) =
                (View::new(&own, rows, size), View::new(&candidates, count, size));
            let mut logits = vec![0.0; rows * count];
            gemm::product(
                ViewMut::new(&mut logits, rows, count),
                Write::Replace,
                own,
                candidates.t(),
            );
            for (Anchor { pair, target, spared }, logits) in
                anchors.iter().zip(logits.chunks_mut(count))
            {
                spared.iter().for_each(|&place| logits[place] = f32::MIN / 2.0);
                let place = logits.iter().filter(|&&logit| logit >= logits[*target]).count();
                verdict.outcomes[*pair].push(place as f32);
                verdict.losses[*pair] +=
                    ProblemType::SingleLabel.loss(logits, &Target::Class(*target), &[]);
            }
            if slopes.is_empty() {
                continue;
            }
            let (logits, mut of_anchors) =
                (View::new(&logits, rows, count), vec![0.0; rows * size]);
            gemm::product(
                ViewMut::new(&mut of_anchors, rows, size),
                Write::Replace,
                logits,
                candidates,
            );
            gemm::product(
                ViewMut::new(&mut of_candidates, count, size),
                Write::Add,
                logits.t(),
                own,
            );
            for (text, slope) in texts.zip(of_anchors.chunks(size)) {
                vector::add_scaled(&mut slopes[text * size..][..size], self.scale, slope);
            }
        }
        for (text, slope) in self.candidates.iter().zip(of_candidates.chunks(size)) {
            vector::add_scaled(&mut slopes[text * size..][..size], 1.0, slope);
        }
    }

    /// `CoSENTLoss`: `log(1 + Σ exp(scale · (cos_i − cos_j)))`, over the pairs with `score_i < score_j`.
    /// Each scored pair has this loss, so that it is their mean.
    fn order(&self, (units, size): (&[f32], usize), slopes: &mut [f32], verdict: &mut Verdict) {
        let unit = |text: usize| &units[text * size..][..size];
        let scored = self.pairs.iter().enumerate().filter_map(|(pair, &(text, score))| {
            Some((pair, text, score?, vector::dot(unit(text), unit(text + 1))))
        });
        let mut scored = Vec::from_iter(scored);
        scored.sort_by(|a, b| a.2.total_cmp(&b.2));
        let logit = |at: usize| f64::from(self.scale) * f64::from(scored[at].3);
        let add = |a: f64, b: f64| {
            if a == f64::NEG_INFINITY { b } else { a.max(b) + (-(a - b).abs()).exp().ln_1p() }
        };
        // The logs of the sums of `exp(logit)` before each place, and of `exp(-logit)` from it on.
        let (count, mut loss) = (scored.len(), 0.0);
        let [mut below, mut above] = [(); 2].map(|()| vec![f64::NEG_INFINITY; count + 1]);
        for (at, back) in (0..count).zip((0..count).rev()) {
            (below[at + 1], above[back]) =
                (add(below[at], logit(at)), add(above[back + 1], -logit(back)));
        }
        let terms = Vec::from_iter(scored.iter().enumerate().map(|(at, own)| {
            let [lower, higher] = [
                scored.partition_point(|it| it.2 < own.2),
                scored.partition_point(|it| it.2 <= own.2),
            ];
            (logit(at) + above[higher], below[lower] - logit(at))
        }));
        terms.iter().for_each(|term| loss = add(loss, term.0));
        for (&(pair, text, _, cosine), (as_lower, as_higher)) in scored.iter().zip(terms) {
            verdict.losses[pair] += loss;
            verdict.outcomes[pair].push(cosine);
            let slope = self.scale
                * count as f32
                * ((as_lower - loss).exp() - (as_higher - loss).exp()) as f32;
            for (own, other) in [(text, text + 1), (text + 1, text)] {
                if let Some(slopes) = slopes.get_mut(own * size..(own + 1) * size) {
                    vector::add_scaled(slopes, slope, unit(other));
                }
            }
        }
    }
}
