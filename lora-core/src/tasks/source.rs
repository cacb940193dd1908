//! A data set while a task reads it: rows become typed records, and those become examples.

use std::collections::{BTreeSet, HashSet};

use serde_json::Value;

use super::encoder::Encoder;
use super::example::{Example, share_buffer};
use super::facts::Facts;
use super::language_model::images::with_whole_paths;
use super::number::Number;
use crate::error::{Error, Result};
use crate::parallel;
use crate::records::meaning::Meaning;
use crate::records::values::Refusal;
use crate::records::{Columns, DataFile, DataFiles, EveryColumn, Fields, Place, Record, Warnings};
use crate::setting::{ENCODING, MAX_LEN, Setting};
use crate::terminal::{counted, with_commas};

/// Records are tokenised in rounds of this many, so that they are never all in memory as JSON.
const ROUND: usize = 4096;
/// Fewer records than this are not worth a thread, whose tokenizer cache starts empty.
const GRAIN: usize = 1024;
const GRAIN_OF_IMAGES: usize = 16;

/// How a task reads the rows of a file.
pub trait Reader: Sync {
    /// What a row means.
    type Typed: Sync;
    /// The [task's target](super::TrainingTask::Target).
    type Target: Send;

    /// The fields that it reads.
    fn columns(&self) -> &dyn Columns;

    /// Tells what a row means, or why it cannot be used. The file and the line are added to that.
    fn parse(&self, record: &Record<'_>) -> Result<Self::Typed, Refusal>;

    /// Makes its examples. Each of `warnings` is given once for the data set, with a count.
    fn encode(
        &self,
        typed: &Self::Typed,
        encoder: &Encoder<'_>,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Example<Self::Target>>>;

    /// Why the field `name`, which `parse` has not used, cannot be left out of such a record, and how to use it.
    fn objection(&self, _typed: &Self::Typed, meaning: Meaning, _name: &str) -> Option<String> {
        let judges = matches!(meaning, Meaning::Label | Meaning::Score | Meaning::Rejected);
        judges.then(|| "judges this record, but this task takes every record as right; keep only those".to_owned())
    }

    /// What a warning of a cut record ends with.
    fn cut_advice(&self) -> String {
        String::new()
    }
}

/// The files of a data set, with what has been found out about them so far.
#[derive(Debug)]
pub struct Source<'a> {
    pub(super) files: &'a DataFiles,
    pub(super) encoder: Encoder<'a>,
    pub(super) warnings: Warnings,
    pub(super) facts: Facts,
    /// The settings that have made a difference.
    pub(super) heeded: BTreeSet<Setting>,
    records: usize,
    /// How many of the skipped records had their targets cut off.
    lost_to_cut: usize,
    /// Why the latest record with an empty field was skipped.
    lacking: Option<String>,
}

/// A row's meaning, or why it is skipped, with the warnings that it gave.
type Parsed<R> = (Place, Result<<R as Reader>::Typed, String>, Vec<String>);

impl<'a> Source<'a> {
    pub(super) fn new(files: &'a DataFiles, encoder: Encoder<'a>) -> Self {
        let (facts, (warnings, heeded, records, lost_to_cut, lacking)) = (Facts::new(&encoder), Default::default());
        Self { files, encoder, warnings, facts, heeded, records, lost_to_cut, lacking }
    }

    /// Has the model, its tokenizer and the user's options.
    pub fn encoder(&self) -> &Encoder<'a> {
        &self.encoder
    }

    /// Gives one of the task's settings the `value` that the data calls for, unless the user or the model has one for it.
    /// Returns the value that holds.
    pub fn derive(&mut self, number: Number, value: f64) -> Result<f64> {
        let value = self.encoder.setting(Number { default: value, ..number })?;
        self.facts.set(number.setting, value);
        Ok(value)
    }

    /// Has the summary of the data name the limit that [`Encoder::max_len_or`] gives for `usual`.
    pub fn limit_len(&mut self, usual: usize) {
        self.facts.max_len = self.encoder.max_len_or(usual);
    }

    /// Reads and checks every row of every file. It is an error if no example is left.
    pub fn examples<R: Reader>(&mut self, reader: &R) -> Result<Vec<Example<R::Target>>> {
        let (entries, options, mut all) = (self.files.entries(&mut self.warnings)?, self.encoder.options, Vec::new());
        self.heed_limit();
        for entry in &entries {
            let file = DataFile::open(entry, options.encoding.as_deref(), &mut self.warnings)?;
            if self.add_file(&file, reader, &mut all)? == 0 && entries.len() > 1 {
                self.warnings.count(|| file.path.display().to_string(), "holds no records");
            }
            let known = &mut self.facts.encodings;
            known.extend(file.encoding.filter(|name| !known.contains(name)));
        }
        let max_len = self.encoder.max_len;
        let why = match (all.len(), self.facts.skipped, self.lost_to_cut) {
            (1.., _, _) => return Ok(all),
            (_, 0, _) => "holds no records".to_owned(),
            (_, _, 0) if let Some(reason) = &self.lacking => {
                format!("has nothing to supervise: no record is whole, and one is {reason}")
            }
            (_, _, 0) => {
                "has nothing to supervise: no record has an answer that is not blank, a label other than -100, \
                 or text after its first token"
                    .to_owned()
            }
            _ if options.max_len == Some(max_len) => {
                format!("has nothing to supervise in the first {max_len} tokens of any record; raise {MAX_LEN}")
            }
            _ => {
                format!("has nothing to supervise within the model's context of {max_len} tokens; shorten the prompts")
            }
        };
        Err(Error::file(&self.files.name, why))
    }

    /// For a task that reads text files, and keeps to the limit on tokens.
    pub(super) fn heed_limit(&mut self) {
        self.heeded.extend([MAX_LEN, ENCODING]);
        let context = self.encoder.model.context_len().unwrap_or(usize::MAX);
        if self.encoder.options.max_len > Some(context) {
            let context = counted(context, "token");
            self.warnings.add("", format_args!("{MAX_LEN} has no effect past the model's context of {context}"));
        }
    }

    /// Counts one more record, and returns how many came before it. Its `fields` are kept if that was asked for.
    pub(super) fn count_record(&mut self, fields: impl FnOnce() -> Fields) -> usize {
        if let Some(kept) = &mut self.facts.records {
            kept.push(Value::Object(fields()).to_string().into());
        }
        self.records += 1;
        self.records - 1
    }

    /// Returns the number of records.
    fn add_file<R: Reader>(&mut self, file: &DataFile, reader: &R, all: &mut Vec<Example<R::Target>>) -> Result<usize> {
        let columns = &self.encoder.options.columns(reader.columns());
        let parse =
            |place: Place, record: &Record<'_>| meant(reader, record).map_err(|why| place.error(&file.path, why));
        // Parsing is far quicker than tokenising, so a first pass reports a broken last line without the wait.
        let (first, mut count, images) = (self.records, 0, self.encoder.options.images_from(&file.path));
        file.for_each(columns, &mut self.warnings, |place, fields| {
            count += 1;
            parse(place, &Record::in_file(&fields, file, place).with_images(images)).map(|_| true)
        })?;
        let (mut round, mut next) = (Vec::new(), first);
        file.for_each(columns, &mut Warnings::default(), |place, fields| {
            let record = Record::in_file(&fields, file, place).with_images(images);
            let typed = parse(place, &record)?;
            self.heeded.extend(record.heeded());
            round.push((place, typed, record.finish()));
            if round.len() == ROUND {
                self.add_round(&mut round, (file, &mut next), reader, all).map(|()| true)
            } else {
                Ok(true)
            }
        })?;
        self.add_round(&mut round, (file, &mut next), reader, all)?;
        if self.facts.records.is_some() {
            file.for_each(&EveryColumn(columns), &mut Warnings::default(), |_, fields| {
                self.count_record(|| with_whole_paths(file.with_class_names(fields), images));
                Ok(true)
            })?;
        }
        self.records = first + count;
        Ok(count)
    }

    fn add_round<R: Reader>(
        &mut self,
        round: &mut Vec<Parsed<R>>,
        (file, record): (&DataFile, &mut usize),
        reader: &R,
        all: &mut Vec<Example<R::Target>>,
    ) -> Result<()> {
        let encoded = parallel::try_map(
            round,
            if self.encoder.options.sees_images { GRAIN_OF_IMAGES } else { GRAIN },
            |(place, typed, warnings)| {
                let mut warnings = warnings.clone();
                let examples = match typed {
                    Ok(typed) => Ok(reader
                        .encode(typed, &self.encoder, &mut warnings)
                        .map_err(|why| place.error(&file.path, why))?),
                    Err(reason) => Err(reason.clone()),
                };
                Ok((*place, examples, warnings))
            },
        )?;
        let first = all.len();
        for (place, examples, mut warnings) in encoded {
            match examples {
                Ok(mut examples) => {
                    warnings.extend(self.keep_supervised(&mut examples, reader));
                    all.extend(examples.into_iter().map(|example| Example { record: *record, ..example }));
                }
                Err(reason) => {
                    self.facts.skipped += 1;
                    warnings = vec![self.lacking.insert(reason).clone()];
                }
            }
            *record += 1;
            let mut said = HashSet::new();
            for warning in warnings.iter().filter(|warning| said.insert(*warning)) {
                self.warnings.count(|| place.name(&file.path), warning);
            }
        }
        share_buffer(&mut all[first..]);
        round.clear();
        Ok(())
    }

    /// Keeps those of a record's examples that supervise anything, and says what was lost.
    fn keep_supervised<R: Reader>(&mut self, examples: &mut Vec<Example<R::Target>>, reader: &R) -> Option<String> {
        let lost: usize = examples.iter_mut().map(|example| std::mem::take(&mut example.lost)).sum();
        examples.retain(|example| example.supervised > 0);
        let max_len = with_commas(self.facts.max_len);
        let Some(last) = examples.last_mut() else {
            self.facts.skipped += 1;
            self.lost_to_cut += usize::from(lost > 0);
            return Some(match lost {
                0 => "skipped, since its answer is blank or missing and there is nothing to learn".to_owned(),
                _ => format!("skipped, since its answer starts past the limit of {max_len} tokens ({MAX_LEN})"),
            });
        };
        last.lost = lost;
        examples[0].continues = false;
        (lost > 0).then(|| format!("cut at the limit of {max_len} tokens ({MAX_LEN}){}", reader.cut_advice()))
    }
}

/// What a record means to `reader`, or why it is skipped. No field that would change that is passed over.
fn meant<R: Reader>(reader: &R, record: &Record<'_>) -> Result<Result<R::Typed, String>, Refusal> {
    let typed = reader.parse(record);
    if let Some(reason) = record.reason_to_skip() {
        return Ok(Err(reason));
    }
    let typed = record.with_all_media(typed)?;
    record.refuse_unused(|meaning, name| match meaning {
        Meaning::Weight => Some("weighs this record, but all count alike; repeat or remove records instead".to_owned()),
        _ => reader.objection(&typed, meaning, name),
    })?;
    Ok(Ok(typed))
}
