//! From the command line, with any settings file beneath it, to a job.

use std::ffi::OsString;

use candle_tune::Result;
use candle_tune::job::{Form, Job, Setting};
use clap::builder::Resettable::Reset;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::parser::ValueSource::CommandLine;
use clap::{Arg, ArgAction, ArgMatches, Command, CommandFactory, FromArgMatches};

use crate::cli::Cli;
use crate::console::Console;
use crate::flags::{in_place_of_options, unescaped};

/// A line that cannot be parsed ends the process, with the status 2.
pub fn parse(console: &Console) -> Result<(Cli, Job)> {
    let (mut line, shown) = (Vec::from_iter(std::env::args_os()), console.clone());
    let mut job = Job::new().on_event(move |event| shown.show(event));
    let lenient = with_switch_values(Cli::command()).ignore_errors(true);
    let lenient = lenient.try_get_matches_from(&line).unwrap_or_default();
    let wants_help = line.iter().any(|word| word == "--help" || word == "-h");
    let (name, given) = lenient.subcommand().filter(|_| !wants_help).unwrap_or(("", &lenient));
    job = with_flags(job, given)?.read_file()?;
    for key in ["json", "threads"] {
        if let [value] = job.get(key)
            && given.value_source(key) != Some(CommandLine)
        {
            line.push(format!("--{key}={}", value.display()).into());
        }
    }

    // What the file gives, the line need not.
    let has = |key: &str| job.file().is_some() && !job.get(key).is_empty();
    let relax = |arg: Arg| match arg.get_id().as_str() {
        key if has(key) || (key == "model" && has("adapter")) => {
            arg.required(false).required_unless_present(Reset)
        }
        _ => arg,
    };
    let cli = Cli::command().mut_subcommands(|command| command.mut_args(relax));
    // Switches take values only where one is given, so that help and usage show them plain.
    let parsed = cli.clone().try_get_matches_from(&line).or_else(|fault| match fault.kind() {
        ErrorKind::TooManyValues => with_switch_values(cli.clone()).try_get_matches_from(&line),
        _ => Err(fault),
    });
    let checked = parsed.and_then(|matches| Cli::from_arg_matches(&matches)).and_then(|parsed| {
        let refuse = |fault| {
            clap::Error::raw(ErrorKind::InvalidValue, in_place_of_options(&format!("{fault}\n")))
        };
        job.validate().map(|()| parsed).map_err(refuse)
    });
    let mut fault = match checked {
        Ok(parsed) => return Ok((parsed, job)),
        Err(fault) => fault,
    };
    if let Some(command) = cli.find_subcommand(name) {
        hint(command, &mut fault);
    }
    if let Some(path) = job.file() {
        // It may quote the file.
        console.note(fault.render().to_string().trim_end());
        console.note(format_args!("Settings were also read from {}.", path.display()));
    } else {
        let _ = fault.print();
        let is_lacking = fault.kind() == ErrorKind::MissingRequiredArgument;
        if let ([out], [_], true) = (job.get("out"), job.get("resume"), is_lacking) {
            console.note(format_args!("{} holds no run to take these from.", out.display()));
        }
    }
    std::process::exit(fault.exit_code())
}

/// Lets every switch be given as `--switch=false` or `--switch=true` too.
fn with_switch_values(command: Command) -> Command {
    let allow = |arg: Arg| match arg.get_action() {
        ArgAction::SetTrue => arg.num_args(0..=1).require_equals(true).value_name("true|false"),
        _ => arg,
    };
    command.mut_args(allow).mut_subcommands(with_switch_values)
}

/// The flags that are settings hold words or a switch. A command's own have other types or names.
fn with_flags(mut job: Job, given: &ArgMatches) -> Result<Job> {
    for key in given.ids().map(clap::Id::as_str) {
        let is_a_setting = Setting::find(key).is_some_and(|setting| setting.key() == key);
        if !is_a_setting || given.value_source(key) != Some(CommandLine) {
            continue;
        } else if let Ok(Some(is_on)) = given.try_get_one::<bool>(key) {
            job = job.set(key, [is_on.to_string()])?;
        } else if let Ok(Some(words)) = given.try_get_many::<OsString>(key) {
            let read = |word: &OsString| match word
                .to_str()
                .filter(|_| ["prompt-template", "query-prompt", "document-prompt"].contains(&key))
            {
                Some(text) => unescaped(text).into(),
                None => word.clone(),
            };
            job = job.set(key, words.map(read))?;
        }
    }
    Ok(job)
}

/// For a flag of PEFT, transformers or TRL, and for `--no-SWITCH`, it replaces clap's guess and the
/// usage line that repeats it.
fn hint(command: &Command, fault: &mut clap::Error) {
    let Some(ContextValue::String(flag)) = fault.get(ContextKind::InvalidArg) else { return };
    let name = flag.trim_start_matches('-').replace('_', "-");
    let (key, value) = match (name.strip_prefix("no-").and_then(Setting::find), &*name) {
        (Some(off), _) if off.form == Form::Switch => (Some(off.key()), "=false"),
        (_, "max-new-tokens") => (Some("max-tokens".into()), ""),
        _ => (Setting::known_elsewhere_as(&name).map(Setting::key), ""),
    };
    let key = key.filter(|key| command.get_arguments().any(|arg| arg.get_long() == Some(key)));
    if let Some(key) = key.filter(|_| fault.kind() == ErrorKind::UnknownArgument) {
        fault.insert(ContextKind::SuggestedArg, ContextValue::String(format!("--{key}{value}")));
        fault.remove(ContextKind::Usage);
    }
}
