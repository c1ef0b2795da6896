//! Where a classifier or a tagger goes wrong: by class, by confusion and by confidence.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

const BINS: usize = 10;
const THRESHOLDS: [f32; 8] = [0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99];
const CONFUSIONS: usize = 10;
/// The classes that are printed, at most.
const SHOWN: usize = 20;

/// An answer beside the right one. Either may be missing, as for an entity that was not found.
#[derive(Clone, Copy)]
pub(crate) struct Decision {
    pub truth: Option<usize>,
    /// With its probability.
    pub guess: Option<(usize, f32)>,
}

/// The answers of a classifier or a tagger in detail. It prints as tables.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Breakdown {
    /// Each label, or each kind of entity, that occurs or is predicted.
    pub classes: Vec<ClassScore>,
    /// All of them together.
    pub overall: ClassScore,
    /// The ten most frequent.
    pub confusions: Vec<Confusion>,
    /// How far an answer's probability is from the share of such answers that are right, on average
    /// over ten bins: the expected calibration error.
    pub calibration_error: f64,
    /// The bins that have answers.
    pub calibration: Vec<Bin>,
    /// What it would give to answer only from some probability on.
    pub thresholds: Vec<Threshold>,
}

/// How well one class is found. A share of nothing counts as 0.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ClassScore {
    /// Its name.
    pub label: String,
    /// The share of its predictions that are right.
    pub precision: f64,
    /// The share of its cases in the data that are found.
    pub recall: f64,
    /// The harmonic mean of the two.
    pub f1: f64,
    /// Its cases in the data.
    pub support: usize,
}

/// One class that is taken for another.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Confusion {
    /// The right one.
    pub label: String,
    /// The model's answer.
    pub predicted: String,
    /// How often.
    pub count: usize,
}

/// Answers of about the same probability.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Bin {
    /// Their mean probability.
    pub confidence: f64,
    /// The share of them that are right.
    pub accuracy: f64,
    /// Their number.
    pub count: usize,
}

/// The answers with at least some probability.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Threshold {
    /// That probability.
    pub threshold: f64,
    /// Their number, as a share of the answers without a threshold.
    pub answered: f64,
    /// The share of them that are right.
    pub precision: f64,
    /// The share of the data's labels that they find.
    pub recall: f64,
}

fn share(part: usize, whole: usize) -> f64 {
    part as f64 / whole.max(1) as f64
}

impl ClassScore {
    fn new(label: &str, [right, guessed, support]: [usize; 3]) -> Self {
        let (precision, recall) = (share(right, guessed), share(right, support));
        Self {
            label: label.into(),
            precision,
            recall,
            f1: share(2 * right, guessed + support),
            support,
        }
    }
}

impl Breakdown {
    /// A guess counts as an answer from the probability `least` on.
    pub(crate) fn new(labels: &[impl AsRef<str>], decisions: &[Decision], least: f32) -> Self {
        // For each class: its right answers, all its answers, and its cases.
        let (mut counts, mut confused) = (vec![[0; 3]; labels.len()], BTreeMap::<_, usize>::new());
        for &Decision { truth, guess } in decisions {
            let guess = guess.filter(|guess| guess.1 >= least).map(|guess| guess.0);
            for (column, class) in
                [guess.filter(|_| guess == truth), guess, truth].into_iter().enumerate()
            {
                class.into_iter().for_each(|class| counts[class][column] += 1);
            }
            if let Some(pair) = truth.zip(guess).filter(|(truth, guess)| truth != guess) {
                *confused.entry(pair).or_default() += 1;
            }
        }
        let totals @ [_, answers, cases] =
            [0, 1, 2].map(|at| counts.iter().map(|own| own[at]).sum());
        let name = |class: usize| labels[class].as_ref();
        let mut confusions = Vec::from_iter(confused.into_iter().map(|((truth, guess), count)| {
            Confusion { label: name(truth).into(), predicted: name(guess).into(), count }
        }));
        confusions.sort_by_key(|confusion| std::cmp::Reverse(confusion.count));
        confusions.truncate(CONFUSIONS);

        let guesses = decisions
            .iter()
            .filter_map(|it| it.guess.map(|(class, p)| (p, it.truth == Some(class))));
        let guesses = Vec::from_iter(guesses);
        let calibration = bins(&guesses);
        let gaps =
            calibration.iter().map(|bin| bin.count as f64 * (bin.confidence - bin.accuracy).abs());
        let threshold = |least: f32| {
            let kept = guesses.iter().filter(|guess| guess.0 >= least);
            let (right, kept) = (kept.clone().filter(|guess| guess.1).count(), kept.count());
            let (precision, recall) = (share(right, kept), share(right, cases));
            let threshold = (f64::from(least) * 100.0).round() / 100.0;
            (kept > 0).then_some(Threshold {
                threshold,
                answered: share(kept, answers),
                precision,
                recall,
            })
        };
        let classes = counts.iter().enumerate().filter(|(_, own)| **own != [0; 3]);
        Self {
            classes: classes.map(|(class, &own)| ClassScore::new(name(class), own)).collect(),
            overall: ClassScore::new("all", totals),
            confusions,
            calibration_error: gaps.sum::<f64>() / guesses.len().max(1) as f64,
            calibration,
            thresholds: THRESHOLDS.into_iter().filter_map(threshold).collect(),
        }
    }

    /// The mean of the classes' F1.
    pub fn macro_f1(&self) -> f64 {
        self.classes.iter().map(|class| class.f1).sum::<f64>() / self.classes.len().max(1) as f64
    }

    /// Each with its title and its rows, of which the first names the columns. Of more than `most`
    /// classes, it has those with the lowest F1.
    pub(crate) fn tables(&self, most: usize) -> Vec<(String, Vec<Vec<String>>)> {
        let percent = |share: f64| format!("{:.1}%", 100.0 * share);
        let (mut classes, mut title) = (Vec::from_iter(&self.classes), "By class".to_owned());
        if classes.len() > most {
            title = format!("The {most} of {} classes with the lowest F1", classes.len());
            classes.sort_by(|a, b| a.f1.total_cmp(&b.f1));
        }
        let classes = classes.iter().take(most).map(|it| {
            vec![
                it.label.clone(),
                percent(it.precision),
                percent(it.recall),
                format!("{:.3}", it.f1),
                it.support.to_string(),
            ]
        });
        let confusions = self
            .confusions
            .iter()
            .map(|it| vec![it.label.clone(), it.predicted.clone(), it.count.to_string()]);
        let bins = self
            .calibration
            .iter()
            .map(|it| vec![percent(it.confidence), percent(it.accuracy), it.count.to_string()]);
        let thresholds = self.thresholds.iter().map(|it| {
            vec![
                it.threshold.to_string(),
                percent(it.answered),
                percent(it.precision),
                percent(it.recall),
            ]
        });
        let table = |title: String, names: &str, rows: Vec<Vec<String>>| {
            let names = names.split(',').map(Into::into).collect();
            (!rows.is_empty()).then(|| (title, [names].into_iter().chain(rows).collect()))
        };
        let calibration = format!(
            "Calibration: probabilities are off by {} on average",
            percent(self.calibration_error)
        );
        [
            table(title, "label,precision,recall,F1,in the data", classes.collect()),
            table("The main confusions".into(), "label,taken for,times", confusions.collect()),
            table(calibration, "probability,right,answers", bins.collect()),
            table(
                "What a threshold trades".into(),
                "threshold,answered,precision,recall",
                thresholds.collect(),
            ),
        ]
        .into_iter()
        .flatten()
        .collect()
    }
}

/// Of probabilities, each with whether its guess is right.
fn bins(guesses: &[(f32, bool)]) -> Vec<Bin> {
    let mut sums = [(0.0, 0, 0); BINS];
    for &(chance, is_right) in guesses {
        let (sum, right, count) = &mut sums[((chance * BINS as f32) as usize).min(BINS - 1)];
        (*sum, *right, *count) =
            (*sum + f64::from(chance), *right + usize::from(is_right), *count + 1);
    }
    let bin = |(sum, right, count): (f64, _, _)| Bin {
        confidence: sum / count as f64,
        accuracy: share(right, count),
        count,
    };
    sums.into_iter().filter(|own| own.2 > 0).map(bin).collect()
}

impl fmt::Display for Breakdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tables = self.tables(SHOWN).into_iter().map(|(title, rows)| {
            let width =
                |at: usize| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0);
            let widths = Vec::from_iter((0..rows[0].len()).map(width));
            let lines = rows.iter().map(|row| {
                let cells =
                    row.iter().zip(&widths).map(|(cell, &width)| format!("  {cell:width$}"));
                String::from_iter(cells).replace(char::is_control, " ").trim_end().to_owned()
            });
            Vec::from_iter([title].into_iter().chain(lines)).join("\n")
        });
        f.write_str(&Vec::from_iter(tables).join("\n\n"))
    }
}
