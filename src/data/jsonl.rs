//! JSON Lines: one object to a line.

use serde_json::{Map, Value};

use super::row::Row;
use super::table::{Records, Schema};
use crate::error::{Result, ensure, error};

pub(super) fn parse<S: Schema>(text: &str, schema: &S) -> Result<Records<S>> {
    ensure!(
        !text.trim_start().starts_with('['),
        Data,
        "this is a JSON array; write one object to a line instead"
    );
    let mut first_form = None;
    let mut record = |line: &str| {
        let object: Map<String, Value> = serde_json::from_str(line).map_err(|cause| {
            let cause = cause.to_string().replace("at line 1 column", "at column");
            error!(Data, "not a JSON object on one line: {cause}")
        })?;
        let (names, cells): (Vec<_>, Vec<_>) = object.into_iter().unzip();
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        let form = match &first_form {
            Some(form) => form,
            None => first_form.insert(schema.form(&names)?),
        };
        schema.read(&Row { names: &names, cells }, form)
    };
    // Files that were joined end to end have a byte order mark at each seam.
    let lines = (1..).zip(text.lines().map(|line| line.trim_start_matches('\u{feff}')));
    let records = lines
        .filter(|(_, line)| !line.trim().is_empty())
        .map(|(number, line)| {
            Ok((number, record(line).map_err(|fault| fault.at(format_args!("line {number}")))?))
        })
        .collect::<Result<_>>()?;
    Ok((first_form, records))
}
