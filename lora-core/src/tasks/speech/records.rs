//! Clips with their transcripts, as a table beside them lists them.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::common_voice;
use crate::error::{Error, Result};
use crate::records::values::{self, Refusal};
use crate::records::{
    AnyOf, DataFile, DataFiles, EveryColumn, Fields, Place, Record, Warnings, files_below, has_audio_ending,
    holds_data_files,
};
use crate::setting::TEXT_FIELD;
use crate::tasks::{DataOptions, Inputs, Prompt, Question};
use crate::terminal::{counted, listed, printable, quoted, shell_word};

pub(super) const FILE_NAME: &str = "file_name";
const CLIP_FIELDS: [&str; 3] = [FILE_NAME, "path", "audio_filepath"];
const TEXT_FIELDS: [&str; 4] = ["text", "sentence", "transcription", "transcript"];
const START_FIELDS: [&str; 4] = ["offset", "start", "start_time", "begin_time"];
pub(super) const LAYOUT: &str = "this model needs a folder of audio files, with a metadata.jsonl or metadata.csv of their \"file_name\" and \"text\"";

pub(super) struct Listed {
    pub(super) path: PathBuf,
    pub(super) text: Option<String>,
    pub(super) language: Option<String>,
    pub(super) fields: Fields,
    pub(super) place: String,
}

/// Each clip that a table lists, and how many were skipped for a blank transcript. Those that were named by themselves,
/// or are in a folder with no table, have no text.
pub(super) fn read(
    files: &DataFiles,
    options: &DataOptions,
    needs_text: bool,
    warnings: &mut Warnings,
) -> Result<(Vec<Listed>, usize)> {
    let given = options.text_field.as_deref().or(options.completion_field.as_deref());
    let texts = given.as_ref().map_or(&TEXT_FIELDS[..], std::slice::from_ref);
    let columns = [&CLIP_FIELDS, texts, &["language"]].concat();
    let alone = |path: &Path| {
        if needs_text {
            return Err(Error::file(path, format!("has no transcript; {LAYOUT}")));
        }
        let fields = Fields::from_iter([(FILE_NAME.to_owned(), path.to_string_lossy().into())]);
        Ok(Listed { path: path.to_owned(), text: None, language: None, fields, place: path.display().to_string() })
    };
    // A split need not be a folder.
    let has_no_table = |folder: &Path| folder.is_dir() && !holds_data_files(folder);
    let (mut clips, mut beside_tables) = (Vec::new(), BTreeSet::new());
    for folder in files.folders().iter().filter(|folder| has_no_table(folder)) {
        clips.extend(clips_below(folder)?.iter().map(|path| alone(path)).collect::<Result<Vec<_>>>()?);
    }
    let entries = files.without_folders(has_no_table).entries(warnings)?;
    let paths = Vec::from_iter(entries.iter().map(|entry| entry.path.clone()));
    for entry in entries {
        if has_audio_ending(&entry.path) {
            clips.push(alone(&entry.path)?);
            continue;
        } else if common_voice::is_left_out(&entry.path, &paths) && !files.files().any(|named| named == entry.path) {
            continue;
        }
        let (file, mut of_records) = (DataFile::open(&entry, options.encoding.as_deref(), warnings)?, Vec::new());
        let folder = file.path.parent().unwrap_or(Path::new(""));
        file.for_each(&EveryColumn(&AnyOf(&columns)), warnings, |place, fields| {
            let record = Record::new(&fields);
            let parsed =
                parse(&record, (folder, place), texts, needs_text).map_err(|why| place.error(&file.path, why))?;
            let ((path, [text, language]), place) = (parsed, place.name(&file.path));
            of_records.extend(record.finish().into_iter().map(|warning| (place.clone(), warning)));
            clips.push(Listed { path, text, language, fields, place });
            Ok(true)
        })?;
        of_records.into_iter().filter(|_| needs_text).for_each(|(place, warning)| warnings.count(|| place, &warning));
        // Common Voice's folder has the clips of every split.
        if files.folders().iter().any(|named| folder.starts_with(named)) && !common_voice::is_split(&file.path) {
            beside_tables.extend(clips_below(folder)?);
        }
    }
    refuse_segments(&clips)?;
    for clip in &clips {
        beside_tables.remove(&clip.path);
    }
    if let Some(first) = beside_tables.first() {
        let count = counted(beside_tables.len(), "audio file");
        warnings.add(first.display(), format_args!("no record names it, so it is left out ({count})"));
    }
    let is_blank = |clip: &mut Listed| needs_text && clip.text.as_ref().is_none_or(|text| text.trim().is_empty());
    let blank = Vec::from_iter(clips.extract_if(.., is_blank).map(|clip| clip.place));
    blank
        .iter()
        .for_each(|place| warnings.count(|| place.clone(), "the transcript is blank, so the audio file is skipped"));
    if clips.is_empty() {
        let what = if blank.is_empty() { "audio files" } else { "transcripts" };
        return Err(Error::file(&files.name, format!("holds no {what}; {LAYOUT}")));
    }
    Ok((clips, blank.len()))
}

fn clips_below(folder: &Path) -> Result<Vec<PathBuf>> {
    Ok(files_below(folder)?.into_iter().filter(|path| has_audio_ending(path)).collect())
}

/// Records that give one file different starts are about parts of it, and each would be heard as the whole.
fn refuse_segments(clips: &[Listed]) -> Result<()> {
    let mut starts = HashMap::new();
    for Listed { path, fields, place, .. } in clips {
        let start = START_FIELDS.iter().find_map(|name| Some((name, values::filled(fields, name)?)));
        if let Some((name, _)) = start.filter(|&(_, start)| *starts.entry(path).or_insert(start) != start) {
            let why =
                format!("its {name:?} names a part of a file, but files are read whole; save each part as a file");
            return Err(Error::file(place, why));
        }
    }
    Ok(())
}

/// The clip's file, its transcript in the first of the fields `texts` that it has, and its language.
fn parse(
    record: &Record<'_>,
    (folder, place): (&Path, Place),
    texts: &[&str],
    needs_text: bool,
) -> Result<(PathBuf, [Option<String>; 2]), Refusal> {
    let field = CLIP_FIELDS.into_iter().find(|name| record.peek(name).is_some()).unwrap_or(FILE_NAME);
    let name = record.take_text(field)?.filter(|_| !matches!(place, Place::Document));
    let name = name.ok_or_else(|| format!("names no audio file; {LAYOUT}"))?;
    // Windows writes its own separator.
    let relative = name.trim().replace('\\', "/");
    let paths = [folder.join(&relative), folder.join(common_voice::CLIPS).join(&relative)];
    let path = paths.into_iter().find(|path| path.is_file()).ok_or_else(|| {
        format!("{} is not a file in this table's folder; correct it or remove the record", quoted(&name))
    })?;
    let text = texts.iter().find(|name| values::find(record.fields, name).is_some());
    if needs_text && text.is_none() {
        return Err(no_transcript(record.fields, texts[0], field));
    }
    let transcript = text.and_then(|name| Some((name, record.take(name).or(values::present(record.fields, name))?)));
    let transcript = transcript.map(|(name, value)| values::text(name, value)).transpose()?;
    common_voice::DESCRIPTIONS.iter().for_each(|name| _ = record.take(name));
    Ok((path, [transcript, record.take_text("language")?]))
}

/// It advises only a field that could be a transcript.
fn no_transcript(fields: &Fields, wanted: &str, clip_field: &str) -> Refusal {
    let is_known = |name: &str| {
        [clip_field, "language"].iter().chain(&common_voice::DESCRIPTIONS).any(|known| values::same_name(name, known))
    };
    let is_text = |value: &Value| value.is_string() && values::number(value).is_none();
    let fix = match Vec::from_iter(fields.iter().filter(|(name, value)| !is_known(name) && is_text(value)))[..] {
        [] => "add each audio file's transcript".to_owned(),
        [(only, _)] => format!("add it, or pass {TEXT_FIELD} {}", shell_word(&*printable(only))),
        _ => format!("name the transcript's with {TEXT_FIELD}"),
    };
    format!("no {} field (found {}); {fix}", quoted(wanted), listed(fields.keys()))
}

pub(in crate::tasks) fn questions(files: &DataFiles, options: &DataOptions) -> Result<Inputs<Question>> {
    let (mut all, mut warnings) = (Inputs::empty(), Warnings::default());
    for Listed { path, text, language, fields, place } in read(files, options, false, &mut warnings)?.0 {
        let prompt = Prompt::audio(path, language.as_deref().or(options.language.as_deref()));
        all.push(Question { prompt, reference: text, reasoning: None, is_pair: false }, fields, place);
    }
    Ok(Inputs { warnings: warnings.lines(), ..all })
}
