//! Settings in TOML files. A key is a flag of `train`, so the two cannot drift apart.

use std::any::TypeId;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use candle_tune::Result;
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgGroup, ArgMatches, Args, Command, Parser};
use toml::{Table, Value};

use crate::args::usage;
use crate::init_args::InitArgs;
use crate::train_args::LoraArgs;
use crate::{Console, other_names};

/// The name under which a run leaves its settings.
pub const RESOLVED: &str = "resolved-settings.toml";
const VERSION: i64 = 2;

/// The first flag of a pair, on the command line, sets the second aside in a file.
const REPLACES: [(&str, &str); 8] = [
    ("epochs", "steps"),
    ("chat", "no-chat"),
    ("no-chat", "chat"),
    ("no-chat", "chat-template"),
    ("eval-data", "eval-split"),
    ("eval-split", "eval-data"),
    ("resume", "overwrite"),
    ("overwrite", "resume"),
];
/// These say where a run goes, what it runs on and how it is shown, not what it is.
const NOT_OF_THE_RUN: [&str; 10] = [
    "alone",
    "rank-timeout",
    "config",
    "out",
    "resume",
    "overwrite",
    "json",
    "show-plan",
    "threads",
    "max-memory",
];
/// These may change when a run is resumed. Data and model are compared by content, not by path.
const NOT_PINNED: [&str; 20] = [
    "model",
    "adapter",
    "allow-other-base",
    "revision",
    "data",
    "eval-data",
    "chat-template",
    "calibration-data",
    "calibration-memory",
    "device",
    "dtype",
    "portable",
    "gradient-checkpointing",
    "save-every",
    "keep-checkpoints",
    "save-embeddings",
    "samples",
    "skip-bad-rows",
    "encoding",
    "ignore-columns",
];

/// The flags of a command with their values, defaults too.
#[derive(Clone)]
pub struct Settings {
    values: Vec<(String, Option<Value>)>,
    /// Whose defaults apply to the flags that have no value.
    version: i64,
}

/// Parses the command line, with any file's settings beneath it.
pub fn parse<C: Parser>(console: &Console) -> Result<(C, Settings)> {
    let (mut line, mut cli) = (Vec::from_iter(std::env::args_os()), C::command());
    let lenient = C::command().ignore_errors(true).try_get_matches_from(&line).unwrap_or_default();
    let wants_help = line.iter().any(|word| word == "--help" || word == "-h");
    cli.build();
    let (mut file, mut version) = (None, VERSION);
    if let Some((name, given)) = lenient.subcommand().filter(|_| !wants_help)
        && let Some((command, train)) = cli.find_subcommand(name).zip(cli.find_subcommand("train"))
        && let Some(path) = file.insert(file_of(given))
    {
        let flags;
        (flags, version) = flags_in(path, command, train, given, console)
            .map_err(|fault| usage(format!("{}: {fault}", path.display())))?;
        line.extend(flags);
        if !is_given(given, "config") {
            console.note(format_args!(
                "taking {}, whose paths are relative to where the run began",
                path.display()
            ));
        }
    }
    let matches = C::command().try_get_matches_from(line).unwrap_or_else(|mut fault| {
        if let Some(command) = lenient.subcommand_name().and_then(|name| cli.find_subcommand(name))
        {
            other_names::hint(command, &mut fault);
        }
        if let Some(Some(path)) = &file {
            // It may quote the file.
            console.note(fault.render().to_string().trim_end());
            console.note(format_args!("Settings were also read from {}.", path.display()));
            std::process::exit(fault.exit_code())
        }
        let _ = fault.print();
        if fault.kind() == ErrorKind::MissingRequiredArgument
            && let Some(out) = lenient.subcommand().and_then(|(_, given)| resumed_folder(given))
        {
            console.note(format_args!("{} holds no run to take these from.", out.display()));
        }
        std::process::exit(fault.exit_code())
    });
    let values = matches
        .subcommand()
        .and_then(|(name, matches)| Some(values_of(cli.find_subcommand(name)?, matches)));
    Ok((
        C::from_arg_matches(&matches).unwrap_or_else(|fault| fault.exit()),
        Settings { values: values.unwrap_or_default(), version },
    ))
}

fn is_given(matches: &ArgMatches, id: &str) -> bool {
    matches.ids().any(|known| known == id)
        && matches.value_source(id) == Some(ValueSource::CommandLine)
}

/// `--resume` without both data and a model takes the settings that the run left.
fn resumed_folder(given: &ArgMatches) -> Option<PathBuf> {
    let is_complete =
        is_given(given, "data") && (is_given(given, "model") || is_given(given, "adapter"));
    path_in(given, "out").filter(|_| is_given(given, "resume") && !is_complete)
}

fn file_of(given: &ArgMatches) -> Option<PathBuf> {
    path_in(given, "config")
        .or_else(|| Some(resumed_folder(given)?.join(RESOLVED)).filter(|path| path.exists()))
}

fn path_in(given: &ArgMatches, id: &str) -> Option<PathBuf> {
    given.try_get_one::<PathBuf>(id).ok().flatten().cloned()
}

/// One of the settings that the run in `out` left.
pub fn left_in(out: &Path, key: &str) -> Option<Value> {
    let mut table: Table = std::fs::read_to_string(out.join(RESOLVED)).ok()?.parse().ok()?;
    table.remove(key)
}

fn find<'a>(command: &'a Command, key: &str) -> Option<&'a Arg> {
    command
        .get_arguments()
        .find(|arg| arg.get_long_and_visible_aliases().is_some_and(|names| names.contains(&key)))
}

/// Whether it shapes a new adapter, and so has no place beside `--adapter`.
fn is_for_new_adapters(train: &Command, key: &str) -> bool {
    let groups = train.get_groups().filter(|group| {
        [LoraArgs::group_id(), InitArgs::group_id()].contains(&Some(group.get_id().clone()))
    });
    let mut members = groups.flat_map(ArgGroup::get_args);
    find(train, key).is_some_and(|arg| members.any(|id| id == arg.get_id()))
}

/// With the file's version.
fn flags_in(
    path: &Path,
    command: &Command,
    train: &Command,
    given: &ArgMatches,
    console: &Console,
) -> Result<(Vec<OsString>, i64), String> {
    let bytes = std::fs::read(path).map_err(|cause| format!("cannot read it: {cause}"))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        return Err("it is not UTF-8; save it as UTF-8 text".into());
    }
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut table: Table =
        text.parse().map_err(|cause: toml::de::Error| cause.to_string().trim().to_owned())?;
    let version = match table.remove("version") {
        None => VERSION,
        Some(Value::Integer(version @ 1..=VERSION)) => version,
        Some(Value::Integer(version)) if version > VERSION => {
            return Err(format!(
                "version {version} needs a newer candle-tune; this one reads up to {VERSION}"
            ));
        }
        Some(other) => return Err(format!("`version` is {other}; write `version = {VERSION}`")),
    };
    // Version 1 wrote its default out, which was no request to save samples.
    if version == 1 && table.get("samples") == Some(&2.into()) {
        table.remove("samples");
    }
    let on_the_line =
        |key: &str| find(command, key).is_some_and(|arg| is_given(given, arg.get_id().as_str()));
    let (mut flags, mut idle) = (Vec::new(), Vec::new());
    for (written, mut value) in table {
        let mut key = written.to_lowercase().replace('_', "-");
        if key == "chat" && value == false.into() {
            (key, value) = ("no-chat".into(), true.into());
        }
        if find(train, &key).is_none() || ["config", "help"].contains(&key.as_str()) {
            return Err(unknown(&written, &key, &value, train));
        }
        if on_the_line("adapter") && is_for_new_adapters(train, &key) {
            idle.extend(find(command, &key).map(|_| written));
            continue;
        }
        let is_replaced = on_the_line(&key)
            || REPLACES.iter().any(|&(flag, other)| other == key && on_the_line(flag));
        if let Some(arg) = find(command, &key).filter(|_| !is_replaced) {
            flags.extend(
                spelled(arg, &key, value)
                    .map_err(|wanted| format!("`{written}` must be {wanted}"))?,
            );
        }
    }
    if !idle.is_empty() {
        console.note(format_args!(
            "--adapter keeps its own settings, so these in {} do not apply: {}",
            path.display(),
            idle.join(", ")
        ));
    }
    Ok((flags.into_iter().map(Into::into).collect(), version))
}

fn unknown(written: &str, key: &str, value: &Value, train: &Command) -> String {
    if value.is_table() {
        return format!(
            "[{written}] is a section, and the file has none; put every setting at the top"
        );
    }
    let alike = |name: &&str| (strsim::jaro(key, name) * 1000.0) as u32;
    let nearest = train
        .get_arguments()
        .filter_map(Arg::get_long)
        .max_by_key(alike)
        .filter(|name| alike(name) > 800 && *name != key);
    let nearest = other_names::flag(train, key).or(nearest);
    let hint = nearest.map_or("the keys are the flags in `train --help`".into(), |name| {
        format!("did you mean `{name}`?")
    });
    format!("there is no setting `{written}`; {hint}")
}

/// A setting as words of the command line, or else what its value should be.
fn spelled(arg: &Arg, key: &str, value: Value) -> Result<Vec<String>, &'static str> {
    let text = |value: Value| match value {
        // TOML has undone its own escapes, and the flag would undo more.
        Value::String(text) if key == "prompt-template" => Ok(text.replace('\\', "\\\\")),
        Value::String(text) => Ok(text),
        Value::Array(_) | Value::Table(_) => Err("a number, a text, or a list of these"),
        other => Ok(other.to_string()),
    };
    let texts = match (arg.get_action(), value) {
        (ArgAction::SetTrue, Value::Boolean(on)) => {
            return Ok(Vec::from_iter(on.then(|| format!("--{key}"))));
        }
        (ArgAction::SetTrue, _) => return Err("true or false"),
        (ArgAction::Append, Value::Table(pairs)) => pairs
            .into_iter()
            .map(|(name, value)| Ok(format!("{name}={}", text(value)?)))
            .collect::<Result<_, &str>>()?,
        (ArgAction::Append, Value::Array(items)) => {
            let texts = items.into_iter().map(text).collect::<Result<Vec<_>, _>>()?;
            let would_change = |text: &String| text.contains(',') || text.trim() != text;
            if arg.get_value_delimiter().is_some() && texts.iter().any(would_change) {
                return Err("a list whose items have no comma, and no space at their ends");
            }
            texts
        }
        (_, Value::Array(items)) => {
            vec![items.into_iter().map(text).collect::<Result<Vec<_>, _>>()?.join(",")]
        }
        (_, value) => vec![text(value)?],
    };
    Ok(texts.iter().map(|text| format!("--{key}={text}")).collect())
}

fn value_of(arg: &Arg, matches: &ArgMatches) -> Option<Value> {
    let (id, kind) = (arg.get_id().as_str(), arg.get_value_parser().type_id());
    if matches!(arg.get_action(), ArgAction::SetTrue) {
        return matches.get_flag(id).then_some(true.into());
    }
    let typed = |text: String| match (text.parse::<i64>(), text.parse::<f64>()) {
        (_, Ok(number)) if kind == TypeId::of::<f64>() => number.into(),
        (Ok(number), _) if kind != TypeId::of::<PathBuf>() => number.into(),
        _ if arg.get_possible_values().is_empty() => text.into(),
        _ => arg
            .get_possible_values()
            .iter()
            .find(|known| known.matches(&text, true))
            .map_or(&*text, |known| known.get_name())
            .into(),
    };
    let mut values: Vec<Value> = if kind == TypeId::of::<String>() {
        matches.get_many::<String>(id)?.map(|text| text.as_str().into()).collect()
    } else {
        matches.get_raw(id)?.map(|text| typed(text.to_string_lossy().into())).collect()
    };
    if matches!(arg.get_action(), ArgAction::Append) { Some(values.into()) } else { values.pop() }
}

fn values_of(command: &Command, matches: &ArgMatches) -> Vec<(String, Option<Value>)> {
    let setting = |arg: &Arg| {
        let key = arg.get_long().filter(|key| *key != "help" && !NOT_OF_THE_RUN.contains(key))?;
        // Written out, the default would ask for the samples to be saved.
        let is_excluded = (key == "samples" && !is_given(matches, key))
            || (is_given(matches, "adapter") && is_for_new_adapters(command, key));
        Some((key.into(), value_of(arg, matches).filter(|_| !is_excluded)))
    };
    command.get_arguments().filter_map(setting).collect()
}

impl Settings {
    /// In version 1, examples are cut at 1,024 tokens, prompts and completions are joined as given,
    /// other columns are ignored, a split may part copies, and a chat template's tokens stay frozen.
    pub fn are_of_version_1(&self) -> bool {
        self.version == 1
    }

    /// A resumed run keeps the defaults that it began with, however its flags are given.
    pub fn resume(&mut self, out: &Path) {
        self.version = left_in(out, "version")
            .and_then(|version| version.as_integer())
            .unwrap_or(self.version);
    }

    /// Fills in a value that the flag left open.
    pub fn resolve(&mut self, key: &str, value: impl Into<Value>) {
        if let Some((_, unset @ None)) = self.values.iter_mut().find(|(known, _)| known == key) {
            *unset = Some(value.into());
        }
    }

    /// Those that have a value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.values.iter().filter_map(|(key, value)| Some((key.as_str(), value.as_ref()?)))
    }

    /// The flags that a resumed run must keep to, with their values.
    pub fn pins(&self) -> impl Iterator<Item = (String, String)> {
        let pinned = self.values.iter().filter(|(key, _)| !NOT_PINNED.contains(&key.as_str()));
        pinned.map(|(key, value)| {
            (format!("--{key}"), value.as_ref().map_or("not set".into(), shown))
        })
    }

    pub fn to_toml(&self) -> String {
        let lines: String = self.iter().map(|(key, value)| format!("{key} = {value}\n")).collect();
        format!(
            "# To repeat the run: candle-tune train --config {RESOLVED} --out DIR\nversion = {}\n{lines}",
            self.version
        )
    }
}

/// A value on one line, for people.
pub fn shown(value: &Value) -> String {
    match value {
        Value::String(text) if text.is_empty() || text.contains(char::is_whitespace) => {
            format!("{text:?}")
        }
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(shown).collect::<Vec<_>>().join(", "),
        Value::Float(number) => number.to_string(),
        other => other.to_string(),
    }
}
