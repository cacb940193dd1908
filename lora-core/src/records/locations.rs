//! From what the user named to files: paths, patterns, folders, standard input and data sets on the hub.

use std::collections::HashSet;
use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folder::files_below;
use super::meaning::has_image_ending;
use super::splits::{self, Wanted};
use super::{Warnings, is_pipe};
use crate::checkpoint::HubId;
use crate::error::{Error, Result};
use crate::outputs::{FileId, Outputs, is_below};
use crate::setting::EVAL_SPLIT;
use crate::terminal::{counted, quoted};
use crate::untrusted::{read_bounded, read_within};

pub(super) const MAX_FILE_BYTES: u64 = 4 << 30;
const RECORD_ENDINGS: [&str; 7] = ["parquet", "jsonl", "ndjson", "json", "csv", "tsv", "xlsx"];
pub(super) const PROSE_ENDINGS: [&str; 4] = ["txt", "text", "md", "markdown"];
pub(super) const CONLL_ENDINGS: [&str; 5] = ["conll", "conllu", "iob", "iob2", "bio"];
const AUDIO_ENDINGS: [&str; 6] = ["wav", "flac", "mp3", "ogg", "oga", "opus"];
const STANDARD_INPUT: &str = "standard input";
/// What stands beside a data set to describe it.
const DESCRIPTIONS: [&str; 6] = ["readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict"];

/// The files and folders of a data set. A pipe is read when this is opened, so its data can be used more than once.
///
/// A location is a file, a folder, a pattern such as `data/*.jsonl`, `-` for standard input or, with the `hub`
/// feature, a data set's id. `:NAME` after a folder or an id picks a split.
#[derive(Debug, Clone)]
pub struct DataFiles {
    /// How messages name all of it.
    pub(crate) name: PathBuf,
    items: Vec<Item>,
    /// The split that is read where none is named.
    usual_split: Wanted<'static>,
    warnings: Warnings,
}

#[derive(Debug, Clone)]
enum Item {
    File(Entry),
    /// With the split that was asked for.
    Folder(PathBuf, Option<String>),
}

impl Item {
    /// A split of a folder is its subfolder, as with images.
    fn folder(&self) -> Option<PathBuf> {
        match self {
            Self::Folder(path, split) => Some(split.as_ref().map_or_else(|| path.clone(), |split| path.join(split))),
            Self::File(_) => None,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) path: PathBuf,
    /// What was read from a pipe.
    content: Option<Arc<[u8]>>,
}

impl Entry {
    fn at(path: PathBuf) -> Self {
        Self { path, content: None }
    }

    pub(crate) fn is_parquet(&self) -> bool {
        let mut start = [0; 4];
        let read = match &self.content {
            Some(bytes) => (&bytes[..]).read_exact(&mut start),
            None => std::fs::File::open(&self.path).and_then(|mut file| file.read_exact(&mut start)),
        };
        read.is_ok() && &start == b"PAR1"
    }

    pub(super) fn bytes(&self) -> Result<Vec<u8>> {
        self.content.as_ref().map_or_else(|| read_bounded(&self.path, MAX_FILE_BYTES), |bytes| Ok(bytes.to_vec()))
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(formatter)
    }
}

impl DataFiles {
    /// Data to train on. Of a folder or a hub data set that has splits, it is the split `train`.
    pub fn open(locations: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        Self::resolve(locations, Wanted::Training)
    }

    /// Data to score. Of a folder or a hub data set that has splits, it is `validation`, or else `test`.
    pub fn open_held_out(locations: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        Self::resolve(locations, Wanted::HeldOut)
    }

    /// Data to score while training on this. It is refused if it is a training split, or has a file in common.
    pub(crate) fn open_unseen(&self, locations: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let held_out = Self::resolve(locations, Wanted::Unseen)?;
        let seen = HashSet::<_>::from_iter(self.read_files()?.iter().filter_map(|path| FileId::of(path)));
        match held_out.read_files()?.iter().find(|path| FileId::of(path).is_some_and(|id| seen.contains(&id))) {
            Some(shared) => {
                let fix = format!("name other records, or hold out a share with {EVAL_SPLIT}");
                Err(Error::file(shared, format!("is trained on, so it is not held out; {fix}")))
            }
            None => Ok(held_out),
        }
    }

    pub(crate) fn in_memory(name: &str, text: &str) -> Self {
        let items = vec![Item::File(Entry { path: name.into(), content: Some(text.as_bytes().into()) })];
        Self { name: name.into(), items, usual_split: Wanted::Training, warnings: Warnings::default() }
    }

    fn resolve(locations: impl IntoIterator<Item = impl AsRef<Path>>, usual_split: Wanted<'static>) -> Result<Self> {
        let mut files = Self { name: PathBuf::new(), items: Vec::new(), usual_split, warnings: Warnings::default() };
        let locations: Vec<_> = locations.into_iter().collect();
        files.name = match &locations[..] {
            [] => return Err(Error::invalid("no data was named")),
            [only] => only.as_ref().to_owned(),
            [first, others @ ..] => format!("{} and {} more", first.as_ref().display(), others.len()).into(),
        };
        locations.iter().try_for_each(|location| files.add(location.as_ref()))?;
        Ok(files)
    }

    fn add(&mut self, location: &Path) -> Result<()> {
        let piped = |path: &Path, pipe: &mut dyn Read| {
            let content = Some(read_within(path, pipe, MAX_FILE_BYTES)?.into());
            Ok::<_, Error>(Item::File(Entry { path: path.to_owned(), content }))
        };
        let text = location.to_string_lossy();
        let is_split = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
        let (named, split) = text.rsplit_once(':').filter(|(_, split)| is_split(split)).unzip();
        let named = named.unwrap_or(&text);
        let item = if text == "-" {
            piped(STANDARD_INPUT.as_ref(), &mut std::io::stdin())?
        } else if is_pipe(location) {
            piped(location, &mut std::fs::File::open(location).map_err(|cause| Error::io(location, cause))?)?
        } else if location.is_dir() {
            Item::Folder(location.to_owned(), None)
        } else if location.exists() {
            Item::File(Entry::at(location.to_owned()))
        } else if Path::new(named).is_dir() {
            Item::Folder(named.into(), split.map(str::to_owned))
        } else if text.contains(['*', '?', '[']) {
            return matches(&text)?.iter().try_for_each(|path| self.add(path));
        } else if let Some(id) = HubId::parse(named).filter(|_| named.contains('/')) {
            return self.add_from_hub(&id, split);
        } else {
            return Err(Error::file(location, "no such file or folder, and not a hub id such as owner/name"));
        };
        self.items.push(item);
        Ok(())
    }

    #[cfg(feature = "hub")]
    fn add_from_hub(&mut self, id: &HubId, split: Option<&str>) -> Result<()> {
        let (repository, location) = (crate::checkpoint::Repository::data_set(id)?, id.to_string());
        let mut names = repository.list()?;
        names.sort();
        let prefix = if id.inside.is_empty() { String::new() } else { format!("{}/", id.inside) };
        if !names.contains(&id.inside) {
            names = names.iter().filter_map(|name| Some(name.strip_prefix(&prefix)?.to_owned())).collect();
            // Many repositories have the same data in several formats.
            let has = |ending: &&&str| names.iter().any(|name| data_ending(name).as_deref() == Some(**ending));
            let format = RECORD_ENDINGS.iter().chain(&CONLL_ENDINGS).chain(&PROSE_ENDINGS).find(has).copied();
            let count = names.iter().filter(|name| data_ending(name).is_some()).count();
            names.retain(|name| format.is_some() && data_ending(name).as_deref() == format);
            if names.len() < count {
                self.warnings.add(
                    &location,
                    format!("has several formats, of which only {} is read", format.unwrap_or_default()),
                );
            }
            let note = choose(&mut names, self.wanted(split), &location)?;
            note.into_iter().for_each(|note| self.warnings.add(&location, note));
            let subsets = std::collections::BTreeSet::from_iter(names.iter().map(|name| splits::subset_of(name)));
            if subsets.len() > 1 {
                let subsets = crate::terminal::listed(subsets);
                return Err(Error::file(
                    &location,
                    format!("has the subsets {subsets}; name one as in {location}/SUBSET"),
                ));
            }
            names.iter_mut().for_each(|name| name.insert_str(0, &prefix));
        } else {
            names = vec![id.inside.clone()];
        }
        for name in names {
            let gone = || Error::file(&location, format!("lists {}, but the hub does not have it", quoted(&name)));
            self.items.push(Item::File(Entry::at(repository.file(&name)?.ok_or_else(gone)?)));
        }
        Ok(())
    }

    #[cfg(not(feature = "hub"))]
    fn add_from_hub(&mut self, id: &HubId, _split: Option<&str>) -> Result<()> {
        Err(super::needs_feature(id.to_string().as_ref(), "hub"))
    }

    fn wanted<'a>(&self, split: Option<&'a str>) -> Wanted<'a> {
        split.map_or(self.usual_split, Wanted::Named)
    }

    /// Keeps `outputs` off the files and the folders. In a folder that is every file, of whatever split or kind.
    pub(crate) fn protect(&self, outputs: &mut Outputs) -> Result<()> {
        for item in &self.items {
            match item {
                // The shell may have opened a file for it.
                Item::File(entry) if entry.path == Path::new(STANDARD_INPUT) => {
                    outputs.protect(["/dev/stdin"], "the data itself");
                }
                Item::File(entry) => outputs.protect([&entry.path], "the data itself"),
                Item::Folder(folder, _) => {
                    outputs.protect(
                        [folder.clone()].into_iter().chain(item.folder()).filter(|it| it.is_dir()),
                        "the data's folder",
                    );
                    outputs.protect(files_below(folder)?, "a file of the data");
                }
            }
        }
        Ok(())
    }

    /// Whether a new file at `path` would be read as records of one of the folders.
    pub(crate) fn would_read(&self, path: &Path) -> bool {
        let is_above = |item: &Item| matches!(item, Item::Folder(folder, _) if is_below(path, folder));
        data_ending(&path.to_string_lossy()).is_some() && self.items.iter().any(is_above)
    }

    /// The files of records or text, and all of a folder that has none, such as its images.
    fn read_files(&self) -> Result<Vec<PathBuf>> {
        let has_records = |folder: &Path| {
            files_below(folder).is_ok_and(|files| files.iter().any(|it| data_ending(&it.to_string_lossy()).is_some()))
        };
        let media = Vec::from_iter(self.folders().into_iter().filter(|folder| !has_records(folder)));
        let records = self.without_folders(|folder| media.iter().any(|it| it == folder));
        let mut files = Vec::from_iter(records.entries(&mut Warnings::default())?.into_iter().map(|entry| entry.path));
        for folder in media {
            files.extend(files_below(&folder)?);
        }
        Ok(files)
    }

    /// Its images in order, if it is only those and folders of them.
    pub(crate) fn images_alone(&self) -> Result<Option<Vec<PathBuf>>> {
        let mut all = Vec::from_iter(self.files().map(Path::to_owned));
        let is_image = |path: &PathBuf| has_image_ending(&path.to_string_lossy());
        for folder in self.folders() {
            let is_data = |path: &PathBuf| is_image(path) || data_ending(&path.to_string_lossy()).is_some();
            all.extend(files_below(&folder)?.into_iter().filter(is_data));
        }
        Ok((!all.is_empty() && all.iter().all(is_image)).then_some(all))
    }

    /// The files that were named one by one.
    pub(crate) fn files(&self) -> impl Iterator<Item = &Path> {
        self.items.iter().filter_map(|item| if let Item::File(entry) = item { Some(&*entry.path) } else { None })
    }

    /// The folders that were named.
    pub(crate) fn folders(&self) -> Vec<PathBuf> {
        self.items.iter().filter_map(Item::folder).filter(|path| path.is_dir()).collect()
    }

    /// The same without those of its folders that `is_taken`.
    pub(crate) fn without_folders(&self, is_taken: impl Fn(&Path) -> bool) -> Self {
        let mut rest = self.clone();
        rest.items.retain(|item| !item.folder().is_some_and(|folder| is_taken(&folder)));
        rest
    }

    /// Every file of records or text in order, with those in folders.
    pub(crate) fn entries(&self, warnings: &mut Warnings) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        warnings.append(&self.warnings);
        for item in &self.items {
            let (folder, split) = match item {
                Item::Folder(folder, split) => (folder, split),
                Item::File(entry) => {
                    entries.push(entry.clone());
                    continue;
                }
            };
            let below = files_below(folder)?;
            let relative =
                below.iter().map(|path| path.strip_prefix(folder).unwrap_or(path).to_string_lossy().replace('\\', "/"));
            let (mut names, others): (Vec<_>, Vec<_>) = relative.partition(|name| data_ending(name).is_some());
            // Records name the clips and the images beside them.
            let others = Vec::from_iter(others.into_iter().filter(|it| !has_audio_ending(it) && !has_image_ending(it)));
            let location = folder.display().to_string();
            let note = choose(&mut names, self.wanted(split.as_deref()), &location)?;
            note.into_iter().for_each(|note| warnings.add(&location, note));
            if let Some(first) = others.first() {
                let (count, first) = (counted(others.len(), "file"), quoted(first));
                warnings.add(
                    &location,
                    format!("left out {count} of no known kind of data, such as {first}; name a file to have it read"),
                );
            }
            entries.extend(names.iter().map(|name| Entry::at(folder.join(name))));
        }
        let mut seen = HashSet::new();
        if let Some(again) = entries.iter().find(|entry| entry.path.canonicalize().is_ok_and(|path| !seen.insert(path)))
        {
            warnings.add(again.path.display(), "is named twice, so its records count twice");
        }
        Ok(entries)
    }
}

fn choose(names: &mut Vec<String>, wanted: Wanted<'_>, location: &str) -> Result<Option<String>> {
    if names.is_empty() {
        let kinds = [&RECORD_ENDINGS[..], &PROSE_ENDINGS].concat().join(", ");
        return Err(Error::file(
            location,
            format!("is a folder with no file of records or text (.{})", kinds.replace(", ", ", .")),
        ));
    }
    splits::choose(names, wanted, location).map_err(|why| Error::file(location, why))
}

pub(crate) fn holds_data_files(folder: &Path) -> bool {
    files_below(folder).is_ok_and(|files| files.iter().any(|file| RECORD_ENDINGS.contains(&&*ending(file))))
}

/// A file's ending in small letters, less that of its compression.
pub(super) fn ending(path: impl AsRef<Path>) -> String {
    let name = path.as_ref().file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let name = [".gz", ".zst", ".zstd"].iter().find_map(|packed| name.strip_suffix(packed)).unwrap_or(&name);
    name.rsplit_once('.').unwrap_or_default().1.to_owned()
}

pub(crate) fn has_data_ending(path: &str) -> bool {
    RECORD_ENDINGS.iter().chain(&PROSE_ENDINGS).chain(&CONLL_ENDINGS).any(|known| *known == ending(path))
}

pub(crate) fn has_audio_ending(path: impl AsRef<Path>) -> bool {
    AUDIO_ENDINGS.contains(&&*ending(path))
}

fn data_ending(path: &str) -> Option<String> {
    let name = path.rsplit('/').next().unwrap_or_default().to_lowercase();
    let is_other = name.starts_with(['.', '~']) || DESCRIPTIONS.contains(&name.split('.').next().unwrap_or_default());
    (!is_other && has_data_ending(path)).then(|| ending(path))
}

fn matches(pattern: &str) -> Result<Vec<PathBuf>> {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let found = glob::glob_with(pattern, options).map_err(|cause| Error::file(pattern, cause))?;
    let mut paths: Vec<PathBuf> = found.collect::<Result<_, _>>().map_err(|cause| Error::file(pattern, cause))?;
    // A run's file is data only where the pattern spells its name.
    paths.retain(|path| path.file_name() == Path::new(pattern).file_name() || !super::folder::is_of_run(path));
    match paths.iter().find(|path| !path.exists()) {
        Some(broken) => Err(Error::file(broken, "is a link to nothing")),
        None if paths.is_empty() => Err(Error::file(pattern, "no file has this name or matches it")),
        None => Ok(paths),
    }
}
