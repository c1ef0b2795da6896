//! `report.html`. It runs no script and loads nothing, and tells the browser to allow neither.

use super::chart;
use super::facts::Report;
use crate::train::RunFolder;

/// These come first. An objective's own metrics follow, under their keys.
const TITLES: [(&str, &str); 6] = [
    ("loss", "Training loss"),
    ("eval_loss", "Evaluation loss"),
    ("learning_rate", "Learning rate"),
    ("grad_norm", "Gradient norm, before clipping"),
    ("eval_accuracy", "Evaluation accuracy"),
    ("eval_macro_f1", "Evaluation macro F1"),
];

pub(super) fn render(report: &Report<'_>, folder: &RunFolder) -> String {
    let title = |key: &str| {
        let known = TITLES.iter().find(|(own, _)| *own == key);
        known.map_or_else(|| escaped(key), |(_, title)| (*title).into())
    };
    let mut curves = folder.curves();
    curves.sort_by_key(|(key, _)| {
        TITLES.iter().position(|(own, _)| own == key).unwrap_or(usize::MAX)
    });
    let chart =
        |(key, curve): &(String, Vec<_>)| chart::render(&title(key), curve, report.summary.steps);
    let charts: String = curves.iter().map(chart).collect();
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
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>Training report</title>\n<style>\n{style}</style>\n</head>\n<body>\n<h1>Training report</h1>\n{facts}\
         <h2>Curves</h2>\n<div class=\"charts\">\n{charts}</div>\n{samples}<h2>Settings</h2>\n{settings}</body>\n</html>\n",
        style = include_str!("page.css"),
        facts = table("facts", &report.facts()),
        settings = table("settings", &report.settings()),
    )
}

/// All of the user's text comes onto the page through here.
fn table(class: &str, rows: &[(impl AsRef<str>, impl AsRef<str>)]) -> String {
    let row = |name, value| format!("<tr><th scope=\"row\">{name}</th><td>{value}</td></tr>\n");
    let rows =
        rows.iter().map(|(name, value)| row(escaped(name.as_ref()), escaped(value.as_ref())));
    let rows: String = rows.collect();
    format!("<table class=\"{class}\">\n{rows}</table>\n")
}

/// Control characters would vanish from the page, so they are spelled out.
fn escaped(text: &str) -> String {
    let escape = |c: char| match c {
        '&' => "&amp;".into(),
        '<' => "&lt;".into(),
        '>' => "&gt;".into(),
        '"' => "&quot;".into(),
        _ if c.is_control() && !"\n\t".contains(c) => c.escape_default().to_string(),
        _ => c.to_string(),
    };
    text.chars().map(escape).collect()
}
