//! `report.html`

use super::facts::Report;
use super::html::{charts, document, grid, table};
use crate::score::{Breakdown, Comparison};
use crate::train::RunFolder;

pub(super) fn render(report: &Report<'_>, folder: &RunFolder) -> String {
    let mut samples = String::new();
    if !report.samples.is_empty() {
        let source = if report.samples_are_held_out {
            "the evaluation data"
        } else {
            "the training data, which the model has seen"
        };
        samples += &format!("<h2>Samples</h2>\n<p>From {source}.</p>\n");
    }
    for (before, after) in &report.samples {
        let rows = [
            ("Given", &before.prompt),
            ("In the data", &before.expected),
            ("Before training", &before.answer),
            ("After training", &after.answer),
        ];
        samples += &table("sample", &rows);
    }
    let body = format!(
        "{scores}{facts}{breakdown}<h2>Curves</h2>\n{charts}{samples}<h2>Settings</h2>\n{settings}",
        scores = report.scores.map(scores).unwrap_or_default(),
        breakdown = report.breakdown.as_ref().map(breakdown).unwrap_or_default(),
        facts = table("facts", &report.run()),
        charts = charts(&[("", folder.curves())], report.summary.steps),
        settings = table("settings", &report.settings()),
    );
    document("Training report", &body)
}

/// Its titles hold nothing of the user's.
fn breakdown(breakdown: &Breakdown) -> String {
    let tables = breakdown.tables(usize::MAX).into_iter();
    tables
        .map(|(title, rows)| format!("<h2>{title}</h2>\n{}", grid(&rows[0], &rows[1..])))
        .collect()
}

fn scores(scores: &Comparison) -> String {
    let names = scores.entries.iter().map(|entry| entry.name.clone());
    let header = Vec::from_iter([String::new()].into_iter().chain(names));
    let rows =
        scores.table(|entry, metric| entry.score(metric).map(|it| format!("{it} of {}", it.rows)));
    format!(
        "<h2>Answers to held-out rows</h2>\n{}<p>Each answer is generated greedily, and compared with the reply in the data. \
         In brackets: the 95% confidence interval.</p>\n<h2>The run</h2>\n",
        grid(&header, &rows)
    )
}
