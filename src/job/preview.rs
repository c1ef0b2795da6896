//! Examples as the model will see them.

use serde_json::{Value, json};

use super::builder::Job;
use super::data::{Counts, Reader, TrainingData, label_counts};
use super::samples::{spelled, spread};
use super::sources::Sources;
use super::task::Learner;
use super::values::Task;
use crate::data::{Example, Feedback, Preference, Problem, TaggedText, TextExample, TextPair};
use crate::objective::{Contrastive, Dpo, Grpo, Kto};
use crate::{CausalLm, Classifier, Error, ErrorKind, Result, Tagger, Tokenizer};

/// What a job would train on.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Preview {
    /// Its size.
    #[serde(flatten)]
    pub counts: Counts,
    /// What its rows were read as.
    pub form: String,
    /// Some examples, each with its `line`, `text`, `input_ids`, and `labels` or `label`. A pair
    /// has these under `chosen` and `rejected`, and a prompt for GRPO has its `answer`. An embedder's has
    /// `texts` and any `score`, and a tagger's `words`, `tags` and `windows`.
    pub shown: Vec<Value>,
    /// The same for people, with marks around what is learned.
    #[serde(skip)]
    pub text: String,
}

impl Job {
    /// Reads the data as [`train`](Self::train) would, and shows `count` examples from all over it.
    /// It holds out only what [`eval_split`](Self::eval_split) asks for.
    pub fn preview(&self, count: usize) -> Result<Preview> {
        let sources = self.sources()?;
        let preview = match sources.task() {
            Task::CausalLm => preview::<CausalLm>(&sources, count, sequence),
            Task::Classify => preview::<Classifier>(&sources, count, labelled),
            Task::Embed => preview::<Contrastive>(&sources, count, related),
            Task::Tag => preview::<Tagger>(&sources, count, tagged),
            Task::Dpo => preview::<Dpo>(&sources, count, pair),
            Task::Kto => preview::<Kto>(&sources, count, marked),
            Task::Grpo => preview::<Grpo>(&sources, count, problem),
        };
        // A preview needs only the tokenizer. If it fails, the architecture is the likely cause.
        preview.map_err(|fault| match sources.checkpoint.check_architecture() {
            Err(first) if fault.kind() == ErrorKind::Model => first,
            Err(first) => Error::new(fault.kind(), format!("{first}\nbesides, {fault}")),
            Ok(()) => fault,
        })
    }
}

fn preview<T: Learner>(
    sources: &Sources,
    count: usize,
    show: fn(&T::Example, &Tokenizer) -> (String, Value),
) -> Result<Preview> {
    let tokenizer = sources.tokenizer()?;
    let reader = Reader::new(sources, &tokenizer, None)?.for_training();
    let TrainingData::<T> { examples, labels, .. } = reader.read_mixed(|_| None)?;
    // As `train` would, it refuses labels that are likely none.
    let from_data = sources.settings.labels.is_empty() && sources.adapter.is_none();
    labels.filter(|_| from_data && label_counts(T::texts(&examples)).len() > 1).transpose()?;
    let (counts, mut text, mut shown) = (Counts::of::<T>(&examples), String::new(), Vec::new());
    for (index, example) in spread(&examples, count) {
        let ((own, json), tokens) = (show(example, &tokenizer), T::lengths(example).sum::<usize>());
        let place = json["line"].as_u64().map_or(String::new(), |line| format!(", line {line}"));
        text += &format!("--- example {}{place}, {tokens} tokens\n{own}\n\n", index + 1);
        shown.push(json);
    }
    text += match T::TASK {
        Task::CausalLm if !shown.is_empty() => "The model learns what is between ⟦ and ⟧.\n",
        Task::Dpo | Task::Kto if !shown.is_empty() => "A reply is what is between ⟦ and ⟧.\n",
        _ => "",
    };
    Ok(Preview { text: format!("{text}{counts}"), counts, form: examples.form().into(), shown })
}

fn sequence(example: &Example, tokenizer: &Tokenizer) -> (String, Value) {
    let (ids, line) = (example.ids(), example.line());
    let mut labels = vec![Example::UNSUPERVISED; ids.len()];
    example.targets().for_each(|(at, label)| labels[at + 1] = label.into());
    let (mut marked, mut supervised, mut start) = (String::new(), Vec::new(), 0);
    for run in labels.chunk_by(|a, b| (*a < 0) == (*b < 0)) {
        let piece = spelled(&ids[..start + run.len()], start, tokenizer);
        start += run.len();
        if run[0] < 0 {
            marked += &piece;
        } else {
            marked += &format!("⟦{piece}⟧");
            supervised.push(piece);
        }
    }
    let text = spelled(ids, 0, tokenizer);
    let json = json!({ "text": text, "supervised": supervised, "input_ids": ids, "labels": labels, "line": line });
    (marked, json)
}

fn labelled(example: &TextExample, tokenizer: &Tokenizer) -> (String, Value) {
    let (ids, label, text) = (example.ids(), example.label(), spelled(example.ids(), 0, tokenizer));
    let json = json!({ "text": text, "label": label, "input_ids": ids, "line": example.line() });
    (format!("{text}\nlabel: {}", label.unwrap_or("none")), json)
}

fn related(pair: &TextPair, tokenizer: &Tokenizer) -> (String, Value) {
    let ids = Vec::from_iter(pair.sentences().iter().map(|text| text.ids()));
    let texts = Vec::from_iter(ids.iter().map(|ids| spelled(ids, 0, tokenizer)));
    let roles = if pair.score().is_some() { ["first", "second"] } else { ["anchor", "positive"] };
    let lines = texts
        .iter()
        .enumerate()
        .map(|(at, it)| format!("{}: {it}", roles.get(at).unwrap_or(&"negative")));
    let lines = Vec::from_iter(lines.chain(pair.score().map(|score| format!("score: {score}"))));
    (
        lines.join("\n"),
        json!({ "texts": texts, "input_ids": ids, "score": pair.score(), "line": pair.line() }),
    )
}

fn tagged(text: &TaggedText, _: &Tokenizer) -> (String, Value) {
    let shown = text
        .tags()
        .map(|(word, tag)| if tag == "O" { word.into() } else { format!("{word}/{tag}") });
    let (words, tags): (Vec<_>, Vec<_>) = text.tags().unzip();
    let json = json!({ "text": text.text(), "words": words, "tags": tags, "windows": text.windows(), "line": text.line() });
    (Vec::from_iter(shown).join(" "), json)
}

fn pair(pair: &Preference, tokenizer: &Tokenizer) -> (String, Value) {
    let [chosen, rejected] = [pair.chosen(), pair.rejected()].map(|side| sequence(side, tokenizer));
    let json = json!({ "line": pair.chosen().line(), "chosen": chosen.1, "rejected": rejected.1 });
    (format!("chosen:\n{}\nrejected:\n{}", chosen.0, rejected.0), json)
}

fn marked(feedback: &Feedback, tokenizer: &Tokenizer) -> (String, Value) {
    let (text, mut json) = sequence(&feedback.example, tokenizer);
    json["label"] = feedback.is_desirable.into();
    (format!("{text}\nlabel: {}", if feedback.is_desirable { "good" } else { "bad" }), json)
}

fn problem(problem: &Problem, tokenizer: &Tokenizer) -> (String, Value) {
    let (ids, answer) = (problem.prompt().ids(), problem.answer());
    let text = spelled(ids, 0, tokenizer);
    let json = json!({ "text": text, "answer": answer, "input_ids": ids, "line": problem.line() });
    (format!("{text}\nanswer: {}", answer.unwrap_or("none")), json)
}
