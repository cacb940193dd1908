//! `run.toml`: every setting of a run, under its flag's name.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use toml::{Table, Value};

use super::train_flags::Flags;
use crate::checkpoint::read_text;
use crate::error::{Error, Result};
use crate::outputs::run_files::SETTINGS as NAME;
use crate::outputs::{Outputs, is_same};
use crate::terminal::quoted;

/// The version of this file's layout.
const FORMAT: i64 = 1;
/// Flags that say what to do this once, and not what the run is.
const ACTIONS: [&str; 5] = ["config", "resume", "overwrite", "dry-run", "save-eval-split"];
/// Either flag of a pair takes the other's place.
const RIVALS: [[&str; 2]; 2] = [["epochs", "steps"], ["eval-data", "eval-split"]];

/// The flags of a run, from the command line and from the file that it names or resumes.
pub(super) struct RunFile {
    pub(super) flags: Flags,
    matches: ArgMatches,
    /// The time that the earlier run told its chat template.
    pub(super) date: Option<String>,
    /// The hash of the earlier run's data, unless a flag asks for other data.
    pub(super) data_hash: Option<String>,
    /// The file that was read, and whether a run wrote it.
    source: Option<(PathBuf, bool)>,
}

fn command() -> Command {
    let mut command = Flags::augment_args(Command::new("train").no_binary_name(true).disable_help_flag(true));
    command.build();
    command
}

fn long(arg: &Arg) -> &str {
    arg.get_long().unwrap_or_default()
}

/// The values that were typed for a flag. A switch has none.
fn typed(matches: &ArgMatches, arg: &Arg) -> Option<Vec<OsString>> {
    let id = arg.get_id().as_str();
    let values = matches.get_raw(id).into_iter().flatten().filter(|_| arg.get_action().takes_values());
    (matches.value_source(id) == Some(ValueSource::CommandLine)).then(|| values.map(Into::into).collect())
}

fn words(name: &str, values: Vec<OsString>) -> Vec<OsString> {
    let with_value = |value| OsString::from_iter([format!("--{name}=").into(), value]);
    if values.is_empty() { vec![format!("--{name}").into()] } else { values.into_iter().map(with_value).collect() }
}

impl RunFile {
    pub(super) fn read(given: &ArgMatches) -> Result<Self> {
        let flags = Flags::from_arg_matches(given).map_err(Error::invalid)?;
        let is_whole = |flags: &Flags| {
            !flags.data.is_empty() && flags.model.model.as_ref().or(flags.model.adapter.as_ref()).is_some()
        };
        let path = match (&flags.config, &flags.out) {
            (Some(path), _) => path.clone(),
            _ if is_whole(&flags) => {
                return Ok(Self { flags, matches: given.clone(), date: None, data_hash: None, source: None });
            }
            (None, Some(out)) if out.join(NAME).exists() => out.join(NAME),
            (None, out) => {
                let why = format!("has no {NAME} to resume from; repeat the run's whole command, with --resume");
                return Err(Error::file(out.as_deref().unwrap_or(Path::new(".")), why));
            }
        };
        let text = read_text(&path)?;
        let mut table: Table = text.parse().map_err(|cause: toml::de::Error| {
            let line =
                cause.span().map_or(1, |span| 1 + text.bytes().take(span.start).filter(|&byte| byte == b'\n').count());
            Error::at_line(&path, line, format!("is not TOML: {}", cause.message()))
        })?;
        if table.remove("format").is_some_and(|format| format.as_integer() != Some(FORMAT)) {
            return Err(Error::file(path, "is in the format of a later version; update this program"));
        }
        let [_, date, data_hash] =
            ["version", "date", "data-hash"].map(|key| Some(table.remove(key)?.as_str()?.to_owned()));

        let command = command();
        let overrides =
            BTreeMap::from_iter(command.get_arguments().filter_map(|arg| Some((long(arg), typed(given, arg)?))));
        // An alpha of twice the rank is the default written out, so it follows another rank.
        let number = |key| table.get(key).and_then(|it| it.as_float().or(it.as_integer().map(|it| it as f64)));
        let is_usual = number("alpha") == number("rank").map(|rank| 2.0 * rank);
        if is_usual && data_hash.is_some() && overrides.contains_key("rank") {
            table.remove("alpha");
        }
        let mut line: Vec<OsString> = Vec::new();
        for (key, value) in &table {
            let (name, values) =
                setting(&command, key, value).map_err(|why| Error::file(&path, format!("{} {why}", quoted(key))))?;
            let rivals = RIVALS.iter().find(|pair| pair.contains(&name)).map_or(&[][..], |pair| pair);
            if !rivals.iter().chain([&name]).any(|name| overrides.contains_key(name)) {
                line.extend(values.into_iter().flat_map(|values| words(name, values)));
            }
        }
        let shapes_data =
            |arg: &Arg| arg.get_help_heading() == Some("Data") || ["model", "adapter", "data"].contains(&long(arg));
        let is_other_data = command
            .get_arguments()
            .any(|arg| shapes_data(arg) && !ACTIONS.contains(&long(arg)) && overrides.contains_key(long(arg)));
        line.extend(overrides.into_iter().flat_map(|(name, values)| words(name, values)));

        let refused = |error: clap::Error| {
            let text = error.to_string();
            Error::file(&path, text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default())
        };
        let matches = command.clone().try_get_matches_from(line).map_err(refused)?;
        let flags = Flags::from_arg_matches(&matches).map_err(refused)?;
        if !is_whole(&flags) || (flags.out.is_none() && !flags.reading.dry_run) {
            return Err(Error::file(path, "lacks one of model, data and out; add it, or pass its flag"));
        }
        let source = Some((path, data_hash.is_some()));
        Ok(Self { flags, matches, date, data_hash: data_hash.filter(|_| !is_other_data), source })
    }

    /// Keeps `outputs` off the file that was read. A run may only write again the one that a run wrote in its folder.
    pub(super) fn protect(&self, outputs: &mut Outputs) {
        let is_own = |path: &Path| self.flags.out.as_ref().is_some_and(|out| is_same(path, &out.join(NAME)));
        let kept = self.source.iter().filter(|(path, is_of_run)| !(*is_of_run && is_own(path)));
        outputs.protect(kept.map(|(path, _)| path), "the file of this run's settings");
    }

    /// The file for this run. `in_effect` has the values of the flags that were left to their defaults.
    pub(super) fn text(&self, in_effect: &BTreeMap<String, String>, data_hash: &str, date: Option<&str>) -> String {
        let header = [
            ("format", Some(FORMAT.into())),
            ("version", Some(env!("CARGO_PKG_VERSION").into())),
            ("data-hash", Some(data_hash.into())),
            ("date", date.map(Value::from)),
        ];
        let mut text = format!("# Repeat or vary this run with: lora train --config {NAME} --out DIR\n");
        text.extend(
            header.into_iter().filter_map(|(key, value): (_, Option<Value>)| Some(format!("{key} = {}\n", value?))),
        );
        text.push('\n');
        let command = command();
        let mut settings = Vec::from_iter(command.get_arguments().filter(|arg| !ACTIONS.contains(&long(arg))));
        settings.sort_by_key(|arg| long(arg) != "model");
        for arg in settings {
            let values = typed(&self.matches, arg);
            let value = match values.clone().or_else(|| Some(vec![in_effect.get(long(arg))?.into()])) {
                _ if !arg.get_action().takes_values() => values.is_some().into(),
                Some(values) if matches!(arg.get_action(), clap::ArgAction::Append) => {
                    Value::Array(values.iter().map(|value| toml_value(arg, value)).collect())
                }
                Some(values) => toml_value(arg, &values[0]),
                None => continue,
            };
            text += &format!("{} = {value}\n", long(arg));
        }
        text
    }
}

/// The flag for one entry of the file, with its values. A switch that is off has `None`.
fn setting<'a>(command: &'a Command, key: &str, value: &Value) -> Result<(&'a str, Option<Vec<OsString>>), String> {
    let name = key.replace('_', "-");
    let settings = || command.get_arguments().filter(|arg| long(arg) != "config");
    let Some(arg) = settings().find(|arg| long(arg) == name) else {
        let nearest = settings().map(long).min_by_key(|known| strsim::levenshtein(known, &name)).unwrap_or_default();
        return Err(format!("is no setting of a run; the nearest is {nearest:?}"));
    };
    let word = |value: &Value| match value {
        Value::String(text) => Ok(OsString::from(text)),
        Value::Integer(_) | Value::Float(_) => Ok(value.to_string().into()),
        _ => Err("must be a number or a string".to_owned()),
    };
    let values = match (arg.get_action().takes_values(), value) {
        (false, Value::Boolean(is_on)) => is_on.then(Vec::new),
        (false, _) => return Err("must be true or false".to_owned()),
        (true, Value::Array(values)) if values.is_empty() => None,
        (true, Value::Array(values)) => Some(values.iter().map(word).collect::<Result<_, _>>()?),
        (true, value) => Some(vec![word(value)?]),
    };
    Ok((long(arg), values))
}

fn toml_value(arg: &Arg, value: &OsString) -> Value {
    let (text, kind) = (value.to_string_lossy().into_owned(), arg.get_value_parser().type_id());
    if kind == TypeId::of::<PathBuf>() {
        // A hub id stays as it is. A place on disk must be found again from any folder.
        let stem = text.rsplit_once(':').map_or(&*text, |(folder, _)| folder);
        let is_local = long(arg) == "out"
            || text.contains(['*', '?', '['])
            || [&*text, stem].iter().any(|it| Path::new(it).exists());
        let absolute = std::path::absolute(value).ok().filter(|_| is_local);
        return absolute.map_or(text, |path| path.display().to_string()).into();
    }
    let is_whole = text.bytes().all(|byte| byte.is_ascii_digit());
    let number = if is_whole { text.parse().map(Value::Integer).ok() } else { text.parse().map(Value::Float).ok() };
    number.filter(|_| kind != TypeId::of::<String>()).unwrap_or(text.into())
}
