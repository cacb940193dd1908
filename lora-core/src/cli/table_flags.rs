//! Flags from the rows of a table of settings.

use std::ffi::OsString;
use std::ops::Deref;
use std::path::PathBuf;

use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use crate::runs::rows;
use crate::setting::{Choice, Kind, Row, Rule, Table, Word};

/// The flag of one setting.
pub(super) fn flag(row: &'static Row) -> Arg {
    let flag = Arg::new(&*row.name).long(&*row.name).help(help(&row.help));
    let flag = flag.help_heading(Some(row.heading).filter(|heading| !heading.is_empty()));
    let checked = OsStringValueParser::new().try_map(|word| (row.check)(&[word]));
    let flag = match row.kind {
        Kind::Switch => return flag.action(ArgAction::SetTrue),
        Kind::Path if row.is_list => flag.value_parser(clap::value_parser!(PathBuf)).num_args(1..),
        Kind::Path => flag.value_parser(clap::value_parser!(PathBuf)),
        Kind::OneOf(names) => flag.value_parser(PossibleValuesParser::new(names())),
        Kind::Number => flag.value_parser(checked).allow_negative_numbers(true),
        Kind::Text => flag.value_parser(checked).allow_hyphen_values(row.has(Rule::AnyText)),
    };
    let action = if row.is_list { ArgAction::Append } else { ArgAction::Set };
    flag.value_name(row.value_name).value_delimiter(row.has(Rule::Commas).then_some(',')).action(action)
}

/// A row's doc comment in clap's style, with the settings that it names as flags.
fn help(doc: &str) -> String {
    let doc = doc.trim_end_matches('.');
    let text =
        doc.split_once(". Default: ").map_or(doc.to_owned(), |(what, default)| format!("{what} [default: {default}]"));
    let with_flag = |text: String, row: &Row| {
        text.replace(&format!("`{}`", row.name.replace('-', "_")), &format!("--{}", row.name))
    };
    if text.contains('`') { rows().into_iter().fold(text, with_flag).replace('`', "") } else { text }
}

/// Adds the flags of those `rows` whose names the command has not taken.
pub(super) fn with_flags(command: Command, rows: impl IntoIterator<Item = &'static Row>) -> Command {
    rows.into_iter().fold(command, |command, row| {
        let is_taken = command.get_arguments().any(|other| other.get_long() == Some(&row.name));
        if is_taken { command } else { command.arg(flag(row)) }
    })
}

pub(super) fn typed(matches: &ArgMatches, row: &Row) -> Vec<OsString> {
    let is_own = matches.ids().any(|id| id == &*row.name);
    let is_typed = is_own && matches.value_source(&row.name) == Some(ValueSource::CommandLine);
    is_typed.then(|| matches.get_raw(&row.name)).flatten().into_iter().flatten().map(Into::into).collect()
}

/// A table as the flags of a command that does not train.
#[derive(Debug)]
pub(super) struct FlagsOf<T>(T);

impl<T> Deref for FlagsOf<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Table> Args for FlagsOf<T> {
    fn augment_args(command: Command) -> Command {
        with_flags(command, T::rows().iter().filter(|row| !row.has(Rule::InTraining)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T: Table> FromArgMatches for FlagsOf<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let table = T::default().filled(|row| if row.has(Rule::InTraining) { Vec::new() } else { typed(matches, row) });
        table.map(Self).map_err(|(setting, fault)| {
            clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("{setting} {fault}\n"))
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

/// Reads the value of a flag that is in no table.
pub(super) fn word<W: Word + Clone + Send + Sync + 'static>() -> impl TypedValueParser<Value = W> {
    OsStringValueParser::new().try_map(|word| W::parse(&word))
}

/// The same, and lists the choices in the help.
pub(super) fn choice<C: Choice + Clone + Send + Sync + 'static>() -> impl TypedValueParser<Value = C> {
    PossibleValuesParser::new(C::all().into_iter().map(|(name, _)| name)).try_map(|name| C::parse(name.as_ref()))
}
