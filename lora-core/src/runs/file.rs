//! `run.toml`, and a spec in any other format of serde's.

use std::path::Path;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

use super::migration::migrate;
use super::settings::{Sources, rows};
use super::spec::RunSpec;
use crate::checkpoint::read_text;
use crate::error::{Error, Result};
use crate::outputs::run_files::SETTINGS as NAME;
use crate::outputs::{Outputs, is_same};
use crate::setting::{Kind, OUT, RESUME, Rule};

/// The version of this file's layout.
const FORMAT: i64 = 1;
/// The key of the setting `format`, since that version has its name.
const PROMPT_FORMAT: &str = "prompt-format";

impl RunSpec {
    /// Reads a `run.toml` that a run or a person wrote.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (path, text) = (path.as_ref(), read_text(path.as_ref())?);
        let entries: Map<String, Value> = toml::from_str(&text).map_err(|cause| {
            let before = text.bytes().take(cause.span().map_or(0, |span| span.start));
            Error::at_line(
                path,
                1 + before.filter(|&byte| byte == b'\n').count(),
                format!("is not TOML: {}", cause.message()),
            )
        })?;
        let spec = Self::of_entries(entries).map_err(|why| Error::file(path, why))?;
        Ok(Self { source: Some((path.to_owned(), spec.data_hash.is_some())), ..spec })
    }

    fn of_entries(mut entries: Map<String, Value>) -> Result<Self, String> {
        match entries.get("format") {
            None | Some(Value::String(_)) => {}
            Some(version) if *version == FORMAT => drop(entries.shift_remove("format")),
            Some(_) => return Err("is in the format of a later version; update this program".to_owned()),
        }
        migrate(&mut entries);
        let derived = entries.shift_remove("derived").unwrap_or_default();
        let [_, date, data_hash] =
            ["version", "date", "data-hash"].map(|key| Some(entries.shift_remove(key)?.as_str()?.to_owned()));
        let mut spec = Self { date, data_hash, ..Self::new() };
        for (key, value) in &entries {
            let setting = spec.insert(if key.replace('_', "-") == PROMPT_FORMAT { "format" } else { key }, value)?;
            // A derived value that someone has edited is theirs.
            spec.derived.extend((derived[key] == *value).then_some(setting));
        }
        Ok(spec)
    }

    /// What describes the settings, and those.
    fn entries(&self) -> [Map<String, Value>; 2] {
        let rows = rows().into_iter().filter(|row| !row.has(Rule::Once) || !self.words(row).is_empty());
        let settings = Map::from_iter(rows.filter_map(|row| Some((row.name.clone(), self.get(&row.name)?))));
        let derived = settings.clone().into_iter().filter(|(key, _)| self.derived.iter().any(|it| it.name() == key));
        let header = [
            ("format", Some(FORMAT.into())),
            ("version", Some(env!("CARGO_PKG_VERSION").into())),
            ("data-hash", self.data_hash.clone().map(Value::from)),
            ("date", self.date.clone().map(Value::from)),
            ("derived", Some(derived.collect())),
        ];
        let renamed =
            |(key, value): (String, Value)| (if key == "format" { PROMPT_FORMAT.to_owned() } else { key }, value);
        let settings = settings.into_iter().map(renamed).collect();
        [header.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect(), settings]
    }

    /// The file for a run's folder.
    pub(super) fn text(&self) -> Result<String> {
        let mut stored = self.clone();
        for row in rows() {
            if row.has(Rule::Once) {
                stored.values.remove(&row.setting());
            } else if let (Kind::Path, Some(paths)) = (row.kind, stored.values.get_mut(&row.setting())) {
                // A hub id stays as it is. A place on disk must be found again from any folder.
                for path in paths.iter_mut().filter(|path| row.setting() == OUT || is_on_disk(&path.to_string_lossy()))
                {
                    *path = std::path::absolute(&*path).map_or_else(|_| path.clone(), Into::into);
                }
            }
        }
        let line = |(key, value)| Ok(format!("{key} = {}\n", toml::Value::try_from(value).map_err(Error::invalid)?));
        let [header, settings] =
            stored.entries().map(|entries| entries.into_iter().map(line).collect::<Result<String>>());
        Ok(format!(
            "# Repeat or vary this run: `lora train` takes this file as its config.\n{}\n{}",
            header?, settings?
        ))
    }

    /// A spec that only says to resume takes the rest from the folder.
    pub(crate) fn completed(self) -> Result<Self> {
        let Sources { model, adapter, data, out, .. } = self.table()?;
        let resumes = self.get(RESUME.name()) == Some(true.into());
        match (&self.source, out) {
            _ if !data.is_empty() && model.or(adapter).is_some() => Ok(self),
            (Some((path, _)), _) => {
                Err(Error::file(path, "lacks one of model, data and out; add it, or pass its flag"))
            }
            (None, Some(out)) if resumes && out.join(NAME).exists() => {
                Self::open(out.join(NAME))?.overridden_by(self).completed()
            }
            (None, Some(out)) if resumes => Err(Error::file(
                out,
                format!("has no {NAME} to resume from; repeat the run's whole command, with {RESUME}"),
            )),
            (None, _) => Err(Error::invalid("a run needs its data, and a model or an adapter")),
        }
    }

    /// Keeps `outputs` off the file that was read. A run may only write again the one that a run wrote in its folder, `out`.
    pub(super) fn protect(&self, out: Option<&Path>, outputs: &mut Outputs) {
        let is_own = |path: &Path| out.is_some_and(|out| is_same(path, &out.join(NAME)));
        let kept = self.source.iter().filter(|(path, is_of_run)| !(*is_of_run && is_own(path)));
        outputs.protect(kept.map(|(path, _)| path), "the file of this run's settings");
    }
}

fn is_on_disk(location: &str) -> bool {
    let without_split = location.rsplit_once(':').map_or(location, |(folder, _)| folder);
    location.contains(['*', '?', '[']) || [location, without_split].iter().any(|it| Path::new(it).exists())
}

impl Serialize for RunSpec {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Map::from_iter(self.entries().into_iter().flatten()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RunSpec {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::of_entries(Map::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
