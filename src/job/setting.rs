//! What one line of the table of settings becomes: a setter, a typed field and a description.

use std::ffi::{OsStr, OsString};

use super::builder::Job;
use super::values::{Form, Parsed, Word};
use crate::error::{Result, error};
use crate::wording::option;

/// One of [`Job::SETTINGS`], described so that a program can offer it as a flag.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Setting {
    /// The name of its setter, such as `batch_size`.
    pub name: &'static str,
    /// The title of its group.
    pub group: &'static str,
    /// Its setter's documentation.
    pub help: &'static str,
    /// How it is given.
    pub form: Form,
    /// What stands for its value in a manual, such as `FILE`.
    pub placeholder: &'static str,
    /// Its default, if that is one fixed value.
    pub default: Option<&'static str>,
    /// The values that it is limited to, if any: the names of each, and its help.
    pub choices: &'static [(&'static [&'static str], &'static str)],
    /// Its default where a run does not choose it.
    pub(super) fallback: Option<&'static str>,
    pub(super) role: Role,
    /// A word as a settings file holds it.
    pub(super) written: fn(&OsStr) -> Parsed<toml::Value>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    /// It decides the result, so a resumed run must keep to it.
    Pinned,
    /// It is stored with a run, but may change. Data and model are compared by content, not by path.
    Stored,
    /// It says where a run goes, what it runs on or how it is shown, and is not stored.
    Local,
}

impl Setting {
    /// Its key in a settings file and its flag's name, such as `batch-size`.
    pub fn key(&self) -> String {
        self.name.replace('_', "-")
    }

    pub(super) fn words(&self, job: &Job) -> Vec<OsString> {
        match job.get(self.name) {
            [] => Vec::from_iter(self.default.or(self.fallback).map(Into::into)),
            words => words.into(),
        }
    }

    pub(super) fn value<F: Field>(&self, job: &Job, parse: Parser<F::Item>) -> Result<F> {
        let read = |word: &OsString| {
            let is_split = self.form == Form::List && word.to_string_lossy().contains(',');
            let item = if is_split { Err("expected no comma") } else { Word::read(word, parse) };
            let (word, name) = (word.display(), option(self.name));
            item.map_err(|wanted| error!(Config, "invalid value '{word}' for {name}: {wanted}"))
        };
        Ok(F::of(self.words(job).iter().map(read).collect::<Result<_>>()?))
    }
}

pub(super) type Parser<T> = fn(&str) -> Parsed<T>;

/// A setting's type: a value, an optional one or a list.
pub(super) trait Field {
    type Item: Word;
    const FORM: Form = Self::Item::FORMS[0];

    fn of(items: Vec<Self::Item>) -> Self;
}

/// A switch, or a setting with a default.
impl<T: Word> Field for T {
    type Item = T;

    fn of(mut items: Vec<T>) -> T {
        items.pop().or_else(|| T::parse("false").ok()).expect("a default in the table")
    }
}

impl<T: Word> Field for Option<T> {
    type Item = T;

    fn of(mut items: Vec<T>) -> Self {
        items.pop()
    }
}

impl<T: Word> Field for Vec<T> {
    type Item = T;
    const FORM: Form = T::FORMS[1];

    fn of(items: Vec<T>) -> Self {
        items
    }
}

/// Takes groups of `Role name: Type = "default", "PLACEHOLDER" by parser;`, of which all after the
/// type may be left out. `or "fallback"` takes the place of a default that a run chooses.
/// It makes `Job`'s setters, `Job::SETTINGS` and the struct `Settings`.
macro_rules! settings {
    (@argument Vec<$item:ident>) => { impl IntoIterator<Item = settings!(@argument $item)> };
    (@argument Option<$item:ident>) => { settings!(@argument $item) };
    (@argument String) => { impl Into<String> };
    (@argument PathBuf) => { impl Into<PathBuf> };
    (@argument RewardName) => { impl Into<String> };
    (@argument Method) => { impl Into<Method> };
    (@argument $type:ident) => { $type };
    (@items Vec<RewardName> $value:ident) => { $value.into_iter().map(|name| RewardName(name.into())) };
    (@items Vec<$item:ident> $value:ident) => { $value.into_iter() };
    (@items $type:ident $(<$item:ident>)? $value:ident) => { std::iter::once($value) };
    (@parser $type:ty) => { <<$type as Field>::Item as Word>::parse };
    (@parser $type:ty, $parser:ident) => { values::$parser };
    ($($group:expr => {$(
        #[doc = $help:literal]
        $role:ident $(#[$lint:meta])? $name:ident: $type:ident $(<$item:ident>)? $(= $default:literal)? $(or $fallback:literal)? $(, $placeholder:literal)? $(by $parser:ident)?;
    )+})+) => {
        /// A job's settings, parsed and with their defaults.
        #[derive(Debug)]
        pub(super) struct Settings { pub job: Job, $($($(#[$lint])? pub $name: $type $(<$item>)?,)+)+ }

        impl Job {
            /// Every setting, in the order of the command's help.
            pub const SETTINGS: &[Setting] = &[$($(Setting {
                name: stringify!($name),
                group: $group,
                help: $help,
                form: <$type $(<$item>)? as Field>::FORM,
                placeholder: concat!($($placeholder)?),
                default: [$(Some($default),)? None][0],
                fallback: [$(Some($fallback),)? None][0],
                choices: <$type $(<$item>)? as Field>::Item::CHOICES,
                role: Role::$role,
                written: |word| {
                    let value = Word::read(word, settings!(@parser $type $(<$item>)? $(, $parser)?))?;
                    Ok(value.written(&word.to_string_lossy()))
                },
            },)+)+];

            $($(
                #[doc = concat!($help $(, " Default: `", $default, "`.")?)]
                pub fn $name(mut self, value: settings!(@argument $type $(<$item>)?)) -> Self {
                    let items = settings!(@items $type $(<$item>)? value).map(Into::into);
                    self.put::<<$type $(<$item>)? as Field>::Item>(stringify!($name), items);
                    self
                }
            )+)+

            pub(super) fn parsed(&self) -> Result<Settings> {
                let mut table = Self::SETTINGS.iter();
                Ok(Settings { job: self.clone(), $($(
                    $name: table.next().expect("one for each field").value(self, settings!(@parser $type $(<$item>)? $(, $parser)?))?,
                )+)+ })
            }
        }
    };
}

pub(super) use settings;
