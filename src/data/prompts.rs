//! Reads a file's rows as prompts to answer. They need no replies, and any that they have are left out.

use std::io::Read;
use std::path::Path;

use super::files::decode::{self, unreadable};
use super::files::{DataFile, Remarks, Row, Schema, listed};
use super::forms::{Form, Record};
use super::{ReadOptions, columns, messages};
use crate::error::{Result, ensure, error};
use crate::prompt::{Asker, Prompt, Template};

/// The prompts of a file, ready for [`Batch`](crate::generate::Batch).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prompts {
    /// In the file's order.
    pub prompts: Vec<Prompt>,
    /// The line that each is from.
    pub lines: Vec<usize>,
    /// For each row that was blank or skipped: how many prompts come before it, and its line.
    pub rows_left_out: Vec<(usize, usize)>,
    /// What was odd about the file without being an error.
    pub warnings: Vec<String>,
}

/// The forms of training data, in which a column that is there anyway stands in for the reply.
pub(super) struct Unanswered<'a>(pub &'a ReadOptions);

impl Schema for Unanswered<'_> {
    type Form = Form;

    fn form(&self, names: &[&str]) -> Result<Form> {
        let mut options = self.0.clone();
        options.named.completion = None;
        let form = options.form(&[names, &["completion", "output"]].concat());
        let form = form.map_err(|fault| missing(&options, names).err().unwrap_or(fault))?;
        Ok(match form {
            Form::Text(prompt) | Form::Pair(prompt, _) => Form::Pair(prompt.clone(), prompt),
            Form::Template(template, _) => {
                let field = template.fields().next().unwrap_or_default().to_owned();
                Form::Template(template, field)
            }
            Form::Alpaca { input, .. } => Form::Alpaca { input, output: "instruction" },
            other => other,
        })
    }
}

impl Unanswered<'_> {
    /// The same, where a column such as `question` is the prompt if there is no usual one.
    pub fn lenient_form(&self, names: &[&str]) -> Result<Form> {
        let other = self.other_prompt(names).map(|prompt| Form::Pair(prompt.into(), prompt.into()));
        self.form(names).or_else(|fault| other.ok_or(fault))
    }

    /// Such a column, unless an option says where the prompts are.
    pub fn other_prompt(&self, names: &[&str]) -> Option<&'static str> {
        let mut options = self.0.clone();
        options.named.completion = None;
        let is_it = |name: &&str| options.sees(name, names) && !options.names_columns();
        ["question", "problem", "query"].into_iter().find(is_it)
    }
}

/// Says which column is missing, without those for replies.
fn missing(options: &ReadOptions, names: &[&str]) -> Result<()> {
    ensure!(
        options.names_columns(),
        Data,
        "the columns are {}; expected `prompt`, `messages`, `instruction` or `text`, unless you name another (`.prompt_column(..)`)",
        listed(names)
    );
    let template = options.prompt_template.as_deref().map(Template::parse).transpose()?;
    let named =
        [&options.named.text, &options.named.prompt, &options.named.messages].into_iter().flatten();
    let mut wanted = named.map(String::as_str).chain(template.iter().flat_map(Template::fields));
    wanted.try_for_each(|name| columns::needed(name, names, options).map(drop))
}

impl Prompts {
    /// A table in any form of training data, or a text with a prompt on each line. `-` stands for
    /// JSON Lines on standard input.
    pub(crate) fn read(path: &Path, options: &ReadOptions, asker: &Asker<'_>) -> Result<Self> {
        options.validate().and_then(|()| options.check_has_no_labels())?;
        let file = match path.to_str() {
            Some("-") => standard_input()?,
            _ => DataFile::find(path, options)?,
        };
        let options = &options.clone().unlabelled(true).for_file(&file);
        let read = if file.is_plain() { lines(&file, asker) } else { table(&file, options, asker) };
        let checked = read.and_then(|(rows, remarks)| {
            ensure!(!rows.is_empty(), Data, "it has no prompts");
            let (lines, prompts) = rows.into_iter().unzip();
            Ok(Self { prompts, lines, rows_left_out: remarks.left_out, warnings: remarks.warnings })
        });
        checked.map_err(|fault| fault.at(&file.name))
    }
}

type Rows = (Vec<(usize, Prompt)>, Remarks);

fn standard_input() -> Result<DataFile> {
    let text = std::io::read_to_string(std::io::stdin()).map_err(unreadable)?;
    let rows = text.trim_start_matches('\u{feff}').lines();
    let mut file = DataFile::in_memory(rows.map(Into::into).collect());
    file.name = "standard input".into();
    Ok(file)
}

fn lines(file: &DataFile, asker: &Asker<'_>) -> Result<Rows> {
    let (mut bytes, mut rows, mut remarks) = (Vec::new(), Vec::new(), Remarks::default());
    file.text()?.stream()?.read_to_end(&mut bytes).map_err(unreadable)?;
    for (text, line) in bytes.trim_ascii_end().split(|&byte| byte == b'\n').zip(1..) {
        let at = |fault: crate::Error| fault.at(format_args!("line {line}"));
        match &*decode::text(text.into()).map_err(at)? {
            text if text.trim().is_empty() => remarks.left_out.push((rows.len(), line)),
            text => rows.push((line, asker.text(&asker.format.ended(text)).map_err(at)?)),
        }
    }
    Ok((rows, remarks))
}

fn table(file: &DataFile, options: &ReadOptions, asker: &Asker<'_>) -> Result<Rows> {
    let mut rows = Vec::new();
    let table = file.table(&Unanswered(options), options)?;
    let remarks =
        table.read(|row, form| prompt(row, form, options, asker), |chunk| rows.extend(chunk))?;
    Ok((rows, remarks))
}

fn prompt(row: &Row<'_>, form: &Form, options: &ReadOptions, asker: &Asker<'_>) -> Result<Prompt> {
    match form {
        Form::Pair(column, _) if asker.has_wording() && !messages::are_in(row, column) => {
            return asker.text(&row.text(column)?);
        }
        Form::Tokens(_) => {
            return Err(error!(Data, "prompts have to be texts or conversations, not `input_ids`"));
        }
        _ => {}
    }
    match form.read(row, options, asker.wraps())? {
        Record::Pair { prompt, .. } => asker.worded(&prompt, form.wording()),
        Record::Chat(conversation) => asker.conversation(conversation),
        Record::Excluded(column) => Err(error!(
            Data,
            "`{column}` marks the row as not to be learned; to answer it all the same, give `.ignore_columns([\"{column}\"])`"
        )),
        Record::Text(_) | Record::Tokens(_) => unreachable!("the form is neither"),
    }
}
