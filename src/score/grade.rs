//! Chooses the metrics that fit the replies, and applies them to the answers.

use std::collections::BTreeSet;

use rayon::prelude::*;

use super::json::{self, Call};
use super::{Metric, Score, number, overlap};

/// Replies that have fewer bytes on average are labels, which match or do not.
const PROSE_BYTES: usize = 16;

/// The scores of answers, each given after the reply that it should be. The replies alone decide
/// which metrics there are.
pub fn texts(replies_and_answers: &[(&str, &str)]) -> Vec<Score> {
    grade(replies_and_answers).0
}

/// With whether each answer is right, by the most lenient test that fits its reply.
pub(super) fn grade(rows: &[(&str, &str)]) -> (Vec<Score>, Vec<bool>) {
    let rows = Vec::from_iter(rows.iter().map(|(reply, answer)| (reply.trim(), answer.trim())));
    let mut marks: Vec<_> = rows.par_iter().map(|&(reply, answer)| marks(reply, answer)).collect();
    let count = |marks: &[Marks], metric| marks.iter().filter_map(|row| mark(row, metric)).count();
    let is_plain = |row: &Marks| {
        mark(row, Metric::EqualJson).is_none() && mark(row, Metric::RightTool).is_none()
    };
    let plain = rows.iter().zip(&marks).filter(|(_, marks)| is_plain(marks));
    let plain = Vec::from_iter(plain.map(|(row, _)| *row));
    let has_calls = count(&marks, Metric::RightTool) > 0;
    // Some sentences end in a number by chance.
    let has_results = 10 * count(&marks, Metric::FinalNumber) >= 8 * plain.len();
    for row in &mut marks {
        row.retain(|(metric, _)| match metric {
            Metric::NoNeedlessCall => has_calls,
            Metric::FinalNumber => has_results,
            _ => true,
        });
    }

    let metrics = BTreeSet::from_iter(marks.iter().flatten().map(|&(metric, _)| metric));
    let share = |metric| Score::share(metric, marks.iter().filter_map(|row| mark(row, metric)));
    let scores = metrics.into_iter().filter_map(share).chain(overlaps(&plain));
    let tests =
        [Metric::RightArguments, Metric::EqualJson, Metric::FinalNumber, Metric::ExactMatch];
    let is_right = |row| tests.iter().find_map(|&metric| mark(row, metric)) == Some(true);
    (scores.collect(), marks.iter().map(is_right).collect())
}

/// The tests that fit one reply, each with whether the answer passes.
type Marks = Vec<(Metric, bool)>;

fn mark(marks: &Marks, metric: Metric) -> Option<bool> {
    marks.iter().find(|(own, _)| *own == metric).map(|&(_, passes)| passes)
}

fn marks(reply: &str, answer: &str) -> Marks {
    let mut marks = vec![(Metric::ExactMatch, reply == answer)];
    let (wanted, made) = (json::calls(reply), json::calls(answer));
    if wanted.is_empty() {
        marks.push((Metric::NoNeedlessCall, made.is_empty()));
    } else {
        let is_same =
            |a: &Call, b: &Call| a.name == b.name && json::are_equal(&a.arguments, &b.arguments);
        marks.push((Metric::RightTool, json::pair_off(&wanted, &made, |a, b| a.name == b.name)));
        marks.push((Metric::RightArguments, json::pair_off(&wanted, &made, is_same)));
    }
    let code = json::unfenced(reply);
    if let Some(value) = json::parse(code.unwrap_or(reply)) {
        let given = json::parse(code.and(json::unfenced(answer)).unwrap_or(answer));
        marks.push((Metric::ValidJson, given.is_some()));
        marks.push((Metric::EqualJson, given.is_some_and(|given| json::are_equal(&value, &given))));
    } else if let Some(result) = number::at_the_end(reply).filter(|_| wanted.is_empty()) {
        let is_right = number::last(answer).is_some_and(|given| given == result);
        marks.push((Metric::FinalNumber, is_right));
    }
    marks
}

/// For free text. ROUGE-L sees no letter outside ASCII, so it is left out where such are common.
fn overlaps(rows: &[(&str, &str)]) -> Vec<Score> {
    if rows.iter().map(|(reply, _)| reply.len()).sum::<usize>() < PROSE_BYTES * rows.len() {
        return Vec::new();
    }
    let letters = || rows.iter().flat_map(|(reply, _)| reply.chars()).filter(|c| c.is_alphabetic());
    let is_ascii = 100 * letters().filter(|c| !c.is_ascii()).count() <= letters().count();
    let score = |metric, tally: fn(&str, &str) -> Vec<f64>| {
        Score::new(metric, rows.par_iter().map(|(reply, answer)| tally(reply, answer)).collect())
    };
    let rouge = is_ascii.then(|| score(Metric::RougeL, |a, b| vec![overlap::rouge_l(a, b), 1.0]));
    rouge.flatten().into_iter().chain(score(Metric::Chrf, overlap::chrf_counts)).collect()
}
