//! `candle-tune train`

use candle_tune::job::{Event, Job, Outcome};
use candle_tune::{Error, ErrorKind, Result, train};
use serde_json::{Value, json};

use crate::console::{Console, Report, counted, peak_rss_mib};
use crate::{flags, inspect, quantize, scores, signals};

pub fn run(job: Job, console: &Console) -> Result<Report> {
    let (out, console) = (job.get("out")[0].display().to_string(), console.clone());
    let job = job.stop_on(signals::stop_flag()).on_event(move |event| {
        match event {
            Event::Training(train::Event::Started { .. }) => signals::catch(&console),
            Event::Trained => signals::release(),
            _ => {}
        }
        console.show(event);
    });
    let outcome = job.train().map_err(|fault| {
        let advice = format!("To go on: candle-tune train --resume --out {}", flags::quoted(&out));
        match fault.kind() {
            kind @ ErrorKind::Interrupted => {
                Error::new(kind, format!("{fault}, and is saved. {advice}"))
            }
            kind @ ErrorKind::Reward => Error::new(kind, format!("{fault}. {advice}")),
            _ => fault,
        }
    })?;
    Ok(report(outcome, &out))
}

fn report(outcome: Outcome, out: &str) -> Report {
    let Outcome { summary, trainable, data, saved, estimated_peak, gpu_peak, .. } = outcome;
    let mib = |bytes: Option<usize>| bytes.map(|bytes| bytes as f64 / f64::from(1 << 20));
    let (steps, seconds) = (summary.steps, summary.duration.as_secs_f64());
    let mut text = format!("Trained {} in {seconds:.1} s", counted(steps, "step"));
    let mut json = json!({
        "steps": steps, "train_seconds": seconds, "train_loss": summary.loss, "trainable": trainable, "out": out,
        "got_worse": summary.got_worse(), "estimated_peak_mib": mib(estimated_peak), "peak_gpu_mib": mib(gpu_peak),
        "peak_rss_mib": peak_rss_mib(), "saved": saved.as_ref().map(inspect::summary), "data": data,
    });
    if let Some(best) = summary.best_step {
        let ending = if summary.stopped_early { ", stopped early," } else { "" };
        text += &format!("{ending} and kept step {best}");
        (json["best_step"], json["stopped_early"]) = (best.into(), summary.stopped_early.into());
    }
    if let Some((first, after)) = summary.before.zip(summary.after) {
        let (name, key, before, last) = match [first, after].map(|it| it.metrics.get("reward")) {
            [Some(before), Some(after)] => ("reward", "reward", before, after),
            _ => ("evaluation loss", "eval_loss", first.loss, after.loss),
        };
        text += &format!("; the {name} went from {before:.4} to {last:.4}");
        (json[format!("{key}_before")], json[format!("{key}_after")]) =
            (json!(before), json!(last));
        // A language model's share of right tokens says little.
        let is_telling = after.macro_f1.is_some() || !after.metrics.is_empty();
        for (name, value) in after.figures().filter(|it| is_telling && it.0 != "loss") {
            json[format!("eval_{name}")] = value.into();
        }
        match (after.main_figure(), after.accuracy.filter(|_| is_telling)) {
            (Some((name, value)), _) if name != "accuracy" => {
                let shown = name
                    .replace("f1", "F1")
                    .replace("mrr", "MRR")
                    .replace("spearman", "Spearman's correlation")
                    .replace('_', " ");
                text += &format!(", and {shown} ");
                text += &first.metrics.get(name).map_or(format!("is {value:.4}"), |then| {
                    format!("from {then:.4} to {value:.4}")
                });
            }
            (_, Some(share)) => text += &format!(", and the accuracy is {:.1}%", 100.0 * share),
            _ => {}
        }
        for (name, value) in
            first.figures().filter(|it| after.main_figure().is_some() && it.0 != "loss")
        {
            json[format!("eval_{name}_before")] = value.into();
        }
    }
    if let Some(comparison) = &outcome.scores {
        let metric = comparison.main_metric();
        let own = Vec::from_iter(comparison.entries.iter().filter_map(|entry| entry.score(metric)));
        let values = Vec::from_iter(own.iter().map(|score| metric.show(score.estimate.value)));
        let (name, rows) =
            (metric.name(), counted(own.last().map_or(0, |score| score.rows), "held-out row"));
        if let Some((adapter, base)) = values.split_last() {
            text += &format!(". On {rows}, the score for {name} is {adapter}");
            text.extend(base.iter().map(|base| format!(", against {base} for the base model")));
        }
        let each = comparison.entries.iter().map(|entry| (&entry.name, scores::of(entry, None)));
        json["scores"] = each.collect();
    }
    if let Some((report, duration)) = outcome.calibration {
        let layers = report.layers.iter().map(|layer| {
            json!({ "path": layer.path, "tokens": layer.tokens, "damping": layer.damping, "condition": layer.condition })
        });
        json["calibration"] = json!({
            "seconds": duration.as_secs_f64(), "examples": report.examples, "tokens": report.tokens,
            "needed_tokens": report.needed_tokens, "passes": report.passes, "drift": report.drift, "layers": layers.collect::<Value>(),
        });
    }
    if let Some(report) = &outcome.quantization {
        json["quantization"] = quantize::summary(report);
    }
    Report { text: format!("{text}. The adapter and report.html are in {out}"), json }
}
