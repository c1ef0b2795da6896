//! The wording of Stanford Alpaca's rows. Its prompt is a format that models are trained on to the letter.

pub(crate) fn prompt(system: &str, instruction: &str, input: &str) -> String {
    let (paired, input) = match input.trim() {
        "" => ("", String::new()),
        _ => (
            ", paired with an input that provides further context",
            format!("### Input:\n{input}\n\n"),
        ),
    };
    let opening = match system.trim() {
        "" => format!(
            "Below is an instruction that describes a task{paired}. Write a response that appropriately completes the request."
        ),
        _ => system.into(),
    };
    format!("{opening}\n\n### Instruction:\n{instruction}\n\n{input}### Response:\n")
}

/// As a user's message.
pub(crate) fn message(instruction: &str, input: &str) -> String {
    if input.trim().is_empty() { instruction.into() } else { format!("{instruction}\n\n{input}") }
}
