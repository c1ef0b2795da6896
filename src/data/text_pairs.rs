//! Texts that belong together, or whose likeness has a score, for an embedder to learn from.

use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::exclusion::RowMarks;
use super::files::{DataFile, Row, Schema, brief, decode, is_empty, listed};
use super::labels::number_in;
use super::names::{QUERIES, is_among, normalized};
use super::sentence::{DOCUMENT, QUERY, SentenceEncoder};
use super::{Examples, ReadOptions, Sentence, columns};
use crate::Tokenizer;
use crate::checkpoint::Modules;
use crate::error::{Error, Result, ensure, error};

const ANCHORS: [&str; 6] = ["anchor", "query", "question", "sentence1", "text1", "question1"];
const POSITIVES: [&str; 9] = [
    "positive",
    "pos",
    "positives",
    "passage",
    "document",
    "answer",
    "sentence2",
    "text2",
    "question2",
];
const SCORES: [&str; 7] =
    ["score", "label", "labels", "similarity", "similarity_score", "relevance", "is_duplicate"];

/// A file of pairs for [`Contrastive`](crate::objective::Contrastive).
#[derive(Clone, Debug)]
pub struct TextPairs {
    file: DataFile,
    options: ReadOptions,
}

/// An anchor with its positive and any negatives, or two texts with a score.
#[derive(Clone, Debug)]
pub struct TextPair {
    sentences: Vec<Sentence>,
    score: Option<f32>,
    /// The line of the file that it came from, or 0.
    line: usize,
    /// With the prompts and the length that it was tokenized with.
    pub(crate) modules: Option<Arc<Modules>>,
}

impl TextPair {
    /// The `positive` is to be nearer to the `anchor` than its `negatives` and other pairs' texts are.
    pub fn new(
        anchor: Sentence,
        positive: Sentence,
        negatives: impl IntoIterator<Item = Sentence>,
    ) -> Self {
        let sentences = [anchor, positive].into_iter().chain(negatives).collect();
        Self { sentences, score: None, line: 0, modules: None }
    }

    /// Two texts that are to be nearer than those of any pair with a lower `score`.
    pub fn scored(first: Sentence, second: Sentence, score: f32) -> Self {
        Self { score: Some(score), ..Self::new(first, second, []) }
    }

    /// The anchor, the positive and the negatives; or the two texts.
    pub fn sentences(&self) -> &[Sentence] {
        &self.sentences
    }

    /// How alike the two texts are.
    pub fn score(&self) -> Option<f32> {
        self.score
    }

    /// The line of the file that it came from.
    pub fn line(&self) -> Option<usize> {
        (self.line > 0).then_some(self.line)
    }

    pub(crate) fn locate(&self, fault: Error) -> Error {
        if self.line == 0 { fault } else { fault.at(format_args!("line {}", self.line)) }
    }
}

struct PairColumns<'a>(&'a ReadOptions);

struct Form {
    texts: [String; 2],
    score: Option<String>,
}

impl Schema for PairColumns<'_> {
    type Form = Form;

    fn form(&self, names: &[&str]) -> Result<Form> {
        let Self(options) = self;
        let find = |named: &Option<String>, usual: &[&str]| {
            let usual = usual.iter().copied().find(|name| options.sees(name, names));
            named.as_deref().or(usual).map(|name| columns::needed(name, names, options)).transpose()
        };
        let named = &options.named;
        let texts = find(&named.text, &ANCHORS)?.zip(find(&named.text_pair, &POSITIVES)?);
        let texts = texts.filter(|(first, second)| first != second).ok_or_else(|| {
            error!(
                Data,
                "the columns are {}; expected `anchor` and `positive`, or `sentence1`, `sentence2` and `score`, unless you name two others (`.text_column(..)`, `.text_pair_column(..)`)",
                listed(names)
            )
        })?;
        Ok(Form { texts: texts.into(), score: find(&named.label, &SCORES)? })
    }
}

/// Such as `negative`, `neg` and `negative_2`.
fn is_negative(column: &str) -> bool {
    let name = normalized(column);
    let name =
        name.trim_start_matches("hard_").trim_end_matches(|c: char| c.is_ascii_digit() || c == '_');
    ["negative", "negatives", "neg"].contains(&name)
}

/// The text of a cell, or those that it lists.
fn texts(row: &Row<'_>, column: &str) -> Result<Vec<String>> {
    let mut cell = row.cell(column)?.clone();
    if row.lacks_nulls {
        decode(&mut cell);
    }
    let mut all = match cell {
        Value::Array(ref items) if !row.lacks_nulls || items.iter().all(Value::is_string) => {
            row.texts(column)?
        }
        _ => vec![row.optional_text(column)?],
    };
    all.retain(|text| !text.trim().is_empty());
    Ok(all)
}

impl TextPairs {
    /// A table with `anchor`, `positive` and perhaps `negative`, or with `sentence1`, `sentence2` and
    /// `score`. Other usual names serve too, such as `query` and `answer`.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_file_with(path, ReadOptions::new())
    }

    /// Like [`from_file`](Self::from_file). The columns of the text, its pair and the label are
    /// those of the anchor, the positive and the score.
    pub fn from_file_with(path: impl AsRef<Path>, options: ReadOptions) -> Result<Self> {
        options.check_has_no_prompts("an embedder")?;
        let file = DataFile::find(path.as_ref(), &options)?;
        Ok(Self { options: options.for_file(&file), file })
    }

    /// Anchors get the model's `query` prompt, and the other texts its `document` prompt. Scored
    /// pairs get its default prompt, unless their first column is `query` or `question`. A row that lists several positives gives a pair for each.
    pub fn tokenize(&self, tokenizer: &Tokenizer) -> Result<Examples<TextPair>> {
        self.read(tokenizer).map_err(|fault| fault.at(&self.file.name))
    }

    fn read(&self, tokenizer: &Tokenizer) -> Result<Examples<TextPair>> {
        let table = self.file.table(&PairColumns(&self.options), &self.options)?;
        let mut modules = (*tokenizer.modules()?).clone();
        let given = |name: &&str| modules.prompts.get(*name).is_some_and(|text| !text.is_empty());
        let names = [
            [QUERY].into_iter().find(given),
            [DOCUMENT, "passage", "corpus"].into_iter().find(given),
        ];
        let is_asymmetric = table.form.score.is_none() || is_among(&table.form.texts[0], &QUERIES);
        let names = names.map(|name| name.filter(|_| is_asymmetric));
        let encoders = [
            SentenceEncoder::named(tokenizer, names[0])?,
            SentenceEncoder::named(tokenizer, names[1])?,
        ];
        if let Some(prompt) = names[1].map(|name| modules.prompts[name].clone()) {
            modules.prompts.insert(DOCUMENT.into(), prompt);
        }
        let Form { texts, score } = &table.form;
        let form = match score {
            Some(score) => {
                format!("pairs of texts with scores ({})", listed(&[&texts[0], &texts[1], score]))
            }
            None => format!("anchors with their positives ({})", listed(texts)),
        };
        let (modules, mut pairs, mut dropped) = (Some(Arc::new(modules)), Vec::new(), 0);
        let lacks_scores = score.is_none() && texts[0].ends_with('1');
        let mut remarks = table.read(
            |row, form| pairs_of(row, form, &encoders),
            |chunk| {
                for (line, own) in chunk {
                    dropped += usize::from(own.is_empty());
                    pairs.extend(own.into_iter().map(|pair| TextPair {
                        line,
                        modules: modules.clone(),
                        ..pair
                    }));
                }
            },
        )?;
        ensure!(
            !pairs.is_empty(),
            Data,
            "there is nothing to learn from: all rows are marked as not to be learned"
        );
        if lacks_scores {
            let advice = "if a column says how alike they are, name it (`.label_column(..)`)";
            remarks
                .warnings
                .push(format!("there is no `score`, so every pair counts as a match; {advice}"));
        }
        let negatives = pairs.iter().any(|pair| pair.sentences.len() > 2);
        let form = form + if negatives { " and negatives" } else { "" };
        let truncated =
            pairs.iter().filter(|pair| pair.sentences.iter().any(|it| it.is_cut)).count();
        let keys = pairs.iter().map(|pair| pair.sentences[0].key).collect();
        Ok(Examples { truncated, dropped, remarks, ..Examples::new(pairs, keys, form) })
    }
}

fn pairs_of(
    row: &Row<'_>,
    form: &Form,
    [query, document]: &[SentenceEncoder<'_>; 2],
) -> Result<Vec<TextPair>> {
    let [first, second] = &form.texts;
    let (anchor, positives) = (row.text(first)?, texts(row, second)?);
    for (column, is_blank) in [(first, anchor.trim().is_empty()), (second, positives.is_empty())] {
        ensure!(!is_blank, Data, "`{column}` is missing or empty");
    }
    let mut negatives = Vec::new();
    for (column, _) in row.columns().filter(|(name, _)| is_negative(name)) {
        for text in texts(row, column)? {
            negatives.push(document.encode(&text)?);
        }
    }
    let score = form.score.as_ref().map(|column| {
        let instead = format!(
            "if it is no score, read the row without it (`.ignore_columns([\"{column}\"])`)"
        );
        ensure!(
            negatives.is_empty() && positives.len() == 1,
            Data,
            "a row with `{column}` can have only two texts; {instead}"
        );
        let (cell, text) = (row.peek(column)?, row.optional_text(column).unwrap_or_default());
        number_in(text.trim())
            .ok_or_else(|| error!(Data, "`{column}` is {}, not a number; {instead}", brief(cell)))
    });
    let score = score.transpose()?;
    if let Some((column, _)) =
        row.unread_of(&SCORES).filter(|(_, cell)| score.is_none() && !is_empty(cell))
    {
        return Err(error!(Data, "this row has `{column}`, but the first row has no score"));
    }
    let marks = RowMarks::read(row, false)?;
    marks.check_is_whole()?;
    let anchor = query.encode(&anchor)?;
    let pair = |text: &String| {
        Ok(TextPair {
            score,
            ..TextPair::new(anchor.clone(), document.encode(text)?, negatives.clone())
        })
    };
    positives.iter().filter(|_| marks.excluded_by.is_none()).map(pair).collect()
}
