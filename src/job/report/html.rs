//! The parts of a page. It runs no script and loads nothing, and tells the browser to allow neither.

use std::collections::BTreeSet;

use super::chart::{self, Line};

/// These come first. An objective's own metrics follow, under their keys.
const TITLES: [(&str, &str); 8] = [
    ("reward", "Training reward"),
    ("eval_reward", "Evaluation reward"),
    ("loss", "Training loss"),
    ("eval_loss", "Evaluation loss"),
    ("learning_rate", "Learning rate"),
    ("grad_norm", "Gradient norm, before clipping"),
    ("eval_accuracy", "Evaluation accuracy"),
    ("eval_macro_f1", "Evaluation macro F1"),
];

/// Each key of a run's metrics, with its steps and values.
pub(super) type Curves = Vec<(String, Vec<(usize, f64)>)>;

/// `title` is ours, not the user's.
pub(super) fn document(title: &str, body: &str) -> String {
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>{title}</title>\n<style>\n{style}</style>\n</head>\n<body>\n<h1>{title}</h1>\n{body}</body>\n</html>\n",
        style = include_str!("page.css"),
    )
}

/// A chart for each metric, with a line for each of the named runs.
pub(super) fn charts(runs: &[(&str, Curves)], steps: usize) -> String {
    let keys = runs.iter().flat_map(|(_, curves)| curves).map(|(key, _)| key);
    let place = |key| TITLES.iter().position(|(own, _)| *own == key).unwrap_or(usize::MAX);
    let chart = |(place, key): (usize, &String)| {
        let lines = runs.iter().enumerate().filter_map(|(run, (_, curves))| {
            Some(Line { run, curve: &curves.iter().find(|(own, _)| own == key)?.1 })
        });
        let title = TITLES.get(place).map_or_else(|| escaped(key), |(_, title)| (*title).into());
        chart::render(&title, &Vec::from_iter(lines), steps)
    };
    let keys = BTreeSet::from_iter(keys.map(|key| (place(key.as_str()), key)));
    let charts: String = keys.into_iter().map(chart).collect();
    let entry = |(run, (name, _)): (usize, &(&str, _))| {
        format!(
            "<li><svg viewBox=\"0 0 32 8\" class=\"run{run}\" aria-hidden=\"true\"><polyline points=\"0,4 32,4\"/></svg> {}</li>",
            escaped(name)
        )
    };
    let legend = match runs {
        [_] => String::new(),
        _ => format!(
            "<ul class=\"legend\">{}</ul>\n",
            String::from_iter(runs.iter().enumerate().map(entry))
        ),
    };
    format!("{legend}<div class=\"charts\">\n{charts}</div>\n")
}

/// A name and its value in each row.
pub(super) fn table(class: &str, rows: &[(impl AsRef<str>, impl AsRef<str>)]) -> String {
    let rows = rows.iter().map(|(name, value)| row(name.as_ref(), [value.as_ref()]));
    format!("<table class=\"{class}\">\n{}</table>\n", String::from_iter(rows))
}

/// A table with several columns, in which each row begins with its name.
pub(super) fn grid(header: &[String], rows: &[Vec<String>]) -> String {
    let header = header.iter().map(|name| format!("<th scope=\"col\">{}</th>", escaped(name)));
    let rows = rows.iter().map(|cells| row(&cells[0], cells[1..].iter().map(String::as_str)));
    let (header, rows) = (String::from_iter(header), String::from_iter(rows));
    format!("<table class=\"columns\">\n<tr>{header}</tr>\n{rows}</table>\n")
}

fn row<'a>(name: &str, cells: impl IntoIterator<Item = &'a str>) -> String {
    let cells = cells.into_iter().map(|cell| format!("<td>{}</td>", escaped(cell)));
    format!("<tr><th scope=\"row\">{}</th>{}</tr>\n", escaped(name), String::from_iter(cells))
}

/// All of the user's text comes onto a page through here. Control characters would vanish from it,
/// so they are spelled out.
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
