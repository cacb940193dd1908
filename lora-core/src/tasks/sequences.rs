//! What the tasks on text share: records become token sequences with targets, which are packed into batches.

use std::collections::BTreeMap;
use std::ops::{Deref, Range};
use std::sync::Arc;

use candle_core::{Device, Tensor};

use super::kind::{Reading, Size};
use super::{DataOptions, Stats};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::network::{Model, Pass};
use crate::ops::Packing;
use crate::parallel;
use crate::records::meaning::Meaning;
use crate::records::values::{IGNORED, Refusal};
use crate::records::{Columns, DataFile, DataFiles, EveryColumn, Fields, Place, Record, Warnings};
use crate::setting::MAX_LEN;
use crate::terminal::{counted, quoted, with_commas};
use crate::tokenizer::Tokenizer;

/// Records are tokenised in rounds of this many, so that they are never all in memory as JSON.
const ROUND: usize = 4096;
/// Fewer records than this are not worth a thread, whose tokenizer cache starts empty.
const GRAIN: usize = 1024;

/// Turns token ids into text.
pub(super) type Decode = Box<dyn Fn(&[u32]) -> Result<String>>;

/// The sequences that have something to supervise.
#[derive(Debug)]
pub(super) struct Sequences {
    pub(super) all: Vec<Sequence>,
    records: usize,
    skipped: usize,
    /// How many of those had their targets cut off.
    lost_to_cut: usize,
    /// Why the latest record with an empty field was skipped.
    lacking: Option<String>,
    pub(super) max_len: usize,
    /// The files' text encodings other than UTF-8.
    encodings: Vec<String>,
    /// Whether the tokenizer has a chat template that reads the clock.
    pub(super) tells_date: bool,
    /// Where the tokenizer is found again.
    checkpoint: Checkpoint,
}

#[derive(Debug)]
pub(super) struct Sequence {
    pub(super) ids: Ids,
    /// What the model must predict, as its task reads them. [`IGNORED`] ones add nothing to the loss.
    pub(super) targets: Ids,
    /// Whatever else its model reads, such as token types or an encoder's input.
    pub(super) extra: Ids,
    /// The tokens that the length limit cut off.
    pub(super) lost: usize,
    /// Whether it is a further example of the same record as the one before.
    pub(super) continues: bool,
    /// How many records come before its own, in all files.
    pub(super) record: usize,
}

/// What a task makes a record's tokens with.
pub(super) struct Encoding<'a> {
    pub(super) reading: Reading<'a>,
    pub(super) max_len: usize,
    /// Token records need none.
    tokenizer: Option<Tokenizer>,
}

impl<'a> Encoding<'a> {
    pub(super) fn new(reading: Reading<'a>, warnings: &mut Warnings) -> Result<Self> {
        let (options, context) = (reading.options, reading.model.context_len().unwrap_or(usize::MAX));
        let max_len = options.token_limit(context);
        if max_len < 2 {
            return Err(Error::setting(MAX_LEN, format!("must be at least 2, not {max_len}")));
        }
        if options.max_len > Some(context) {
            warnings.add(
                "",
                format_args!("{MAX_LEN} has no effect past the model's context of {}", counted(context, "token")),
            );
        }
        let parse = |date| {
            let bad =
                |_| Error::invalid(format!("the date {} is not written as 2026-01-31T09:00:00+01:00", quoted(date)));
            chrono::DateTime::parse_from_rfc3339(date).map_err(bad)
        };
        let date = options.date.as_deref().map(parse).transpose()?;
        Ok(Self { reading, max_len, tokenizer: Tokenizer::from_checkpoint(reading.checkpoint)?.map(|it| it.at(date)) })
    }

    pub(super) fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().ok_or_else(|| Tokenizer::missing(self.reading.checkpoint))
    }
}

/// How a task on text reads its records.
pub(super) trait RecordReader: Columns + Sync {
    type Parsed: Sync;

    /// What a warning of a cut record ends with.
    fn cut_advice(&self) -> String {
        String::new()
    }

    fn parse(&self, record: &Record<'_>, file: &DataFile, place: Place) -> Result<Self::Parsed, Refusal>;

    /// Why a field that `parse` has not used cannot be left out of such a record, and how to use it.
    fn objection(&self, _parsed: &Self::Parsed, _meaning: Meaning, _name: &str) -> Option<String> {
        None
    }

    /// The record's examples, which may have nothing to supervise.
    fn encode(&self, encoding: &Encoding<'_>, parsed: &Self::Parsed, doubts: &mut Vec<String>)
    -> Result<Vec<Sequence>>;
}

/// What a record means to `reader`, or why it is skipped. No field that would change that is passed over.
fn meant<R: RecordReader>(
    reader: &R,
    record: &Record<'_>,
    file: &DataFile,
    place: Place,
) -> Result<Result<R::Parsed, String>, Refusal> {
    let parsed = reader.parse(record, file, place);
    if let Some(reason) = record.reason_to_skip() {
        return Ok(Err(reason));
    }
    // Whatever else is wrong, no advice on fields would make such a record one of text.
    record.refuse_unused_media()?;
    let parsed = parsed?;
    record.refuse_unused(|meaning, name| match meaning {
        Meaning::Weight => Some("weighs this record, but all count alike; repeat or remove records instead".to_owned()),
        _ => reader.objection(&parsed, meaning, name),
    })?;
    Ok(Ok(parsed))
}

impl Sequences {
    pub(super) fn read(
        files: &DataFiles,
        reading: Reading<'_>,
        reader: &impl RecordReader,
        warnings: &mut Warnings,
    ) -> Result<Self> {
        let entries = files.entries(warnings)?;
        let encoding = Encoding::new(reading, warnings)?;
        let (max_len, checkpoint) = (encoding.max_len, reading.checkpoint.clone());
        let tells_date = encoding.tokenizer.as_ref().is_some_and(Tokenizer::tells_date);
        let mut sequences = Self {
            all: Vec::new(),
            records: 0,
            skipped: 0,
            lost_to_cut: 0,
            lacking: None,
            max_len,
            encodings: Vec::new(),
            tells_date,
            checkpoint,
        };
        for entry in &entries {
            let file = DataFile::open(entry, reading.options.encoding.as_deref(), warnings)?;
            if sequences.add_file(&file, reader, &encoding, warnings)? == 0 && entries.len() > 1 {
                warnings.count(|| file.path.display().to_string(), "holds no records");
            }
            sequences.encodings.extend(file.encoding.filter(|name| !sequences.encodings.contains(name)));
        }
        let why = match (sequences.all.len(), sequences.skipped, sequences.lost_to_cut) {
            (1.., _, _) => return Ok(sequences),
            (_, 0, _) => "holds no records".to_owned(),
            (_, _, 0) if let Some(reason) = &sequences.lacking => {
                format!("has nothing to supervise: no record is whole, and one is {reason}")
            }
            (_, _, 0) => {
                "has nothing to supervise: no record has an answer that is not blank, a label other than -100, \
                          or text after its first token"
                    .to_owned()
            }
            _ if reading.options.max_len == Some(max_len) => {
                format!("has nothing to supervise in the first {max_len} tokens of any record; raise {MAX_LEN}")
            }
            _ => {
                format!("has nothing to supervise within the model's context of {max_len} tokens; shorten the prompts")
            }
        };
        Err(Error::file(&files.name, why))
    }

    /// Returns the number of records.
    fn add_file<R: RecordReader>(
        &mut self,
        file: &DataFile,
        reader: &R,
        encoding: &Encoding<'_>,
        warnings: &mut Warnings,
    ) -> Result<usize> {
        let path = &file.path;
        let columns = &encoding.reading.options.columns(reader);
        let parse = |place: Place, record: &Record<'_>| {
            meant(reader, record, file, place).map_err(|why| place.error(path, why))
        };
        // Parsing is far quicker than tokenising, so a first pass reports a broken last line without the wait.
        let mut count = 0;
        file.for_each(columns, warnings, |place, fields| {
            count += 1;
            parse(place, &Record::new(&fields)).map(|_| true)
        })?;

        let mut encode_round = |round: &mut Vec<(Place, Result<R::Parsed, String>, Vec<String>)>| -> Result<()> {
            let encoded = parallel::try_map(round, GRAIN, |(place, parsed, doubts)| {
                let mut doubts = doubts.clone();
                let examples = match parsed {
                    Ok(parsed) => {
                        Ok(reader.encode(encoding, parsed, &mut doubts).map_err(|why| place.error(path, why))?)
                    }
                    Err(reason) => Err(reason.clone()),
                };
                Ok((*place, examples, doubts))
            })?;
            let first = self.all.len();
            for (place, examples, mut doubts) in encoded {
                match examples {
                    Ok(examples) => doubts.extend(self.add_record(examples, &reader.cut_advice())),
                    Err(reason) => {
                        (self.records, self.skipped) = (self.records + 1, self.skipped + 1);
                        doubts = vec![self.lacking.insert(reason).clone()];
                    }
                }
                let mut said = std::collections::HashSet::new();
                doubts
                    .iter()
                    .filter(|doubt| said.insert(*doubt))
                    .for_each(|doubt| warnings.count(|| place.name(path), doubt));
            }
            share_buffer(&mut self.all[first..]);
            round.clear();
            Ok(())
        };
        let mut round = Vec::new();
        file.for_each(columns, &mut Warnings::default(), |place, fields| {
            let record = Record::new(&fields);
            round.push((place, parse(place, &record)?, record.finish()));
            if round.len() == ROUND { encode_round(&mut round).map(|()| true) } else { Ok(true) }
        })?;
        encode_round(&mut round).map(|()| count)
    }

    /// Keeps the examples that supervise anything, and says what was lost.
    fn add_record(&mut self, mut examples: Vec<Sequence>, advice: &str) -> Option<String> {
        let lost: usize = examples.iter_mut().map(|example| std::mem::take(&mut example.lost)).sum();
        examples.retain(|example| example.size().supervised > 0);
        examples.iter_mut().for_each(|example| example.record = self.records);
        self.records += 1;
        let max_len = with_commas(self.max_len);
        let Some(last) = examples.last_mut() else {
            self.skipped += 1;
            self.lost_to_cut += usize::from(lost > 0);
            return Some(match lost {
                0 => "skipped, since its answer is blank or missing and there is nothing to learn".to_owned(),
                _ => format!("skipped, since its answer starts past the limit of {max_len} tokens ({MAX_LEN})"),
            });
        };
        last.lost = lost;
        examples[0].continues = false;
        self.all.extend(examples);
        (lost > 0).then(|| format!("cut at the limit of {max_len} tokens ({MAX_LEN}){advice}"))
    }

    pub(super) fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        Tokenizer::from_checkpoint(&self.checkpoint)
    }

    /// Whether some record became several that a split may part.
    pub(super) fn has_chunks(&self) -> bool {
        self.all.windows(2).any(|pair| pair[0].record == pair[1].record && !pair[1].continues)
    }

    /// Reads the records of the examples at `indices` again. Each comes with its first example's index.
    pub(super) fn records(
        &self,
        indices: &[usize],
        files: &DataFiles,
        columns: &dyn Columns,
        options: &DataOptions,
    ) -> Result<Vec<(usize, Fields)>> {
        let (columns, encoding) = (&options.columns(columns), options.encoding.as_deref());
        let wanted = BTreeMap::from_iter(indices.iter().rev().map(|&index| (self.all[index].record, index)));
        let (mut found, mut seen, unheard) = (Vec::new(), 0, &mut Warnings::default());
        for entry in files.entries(unheard)? {
            DataFile::open(&entry, encoding, unheard)?.for_each(&EveryColumn(columns), unheard, |_, fields| {
                found.extend(wanted.get(&seen).map(|&index| (index, fields)));
                seen += 1;
                Ok(true)
            })?;
        }
        if seen == self.records { Ok(found) } else { Err(Error::file(&files.name, "has changed since it was read")) }
    }

    /// The same, without the indices.
    pub(super) fn fields(
        &self,
        indices: &[usize],
        files: &DataFiles,
        columns: &dyn Columns,
        options: &DataOptions,
    ) -> Result<Vec<Fields>> {
        let found = self.records(indices, files, columns, options)?;
        Ok(found.into_iter().map(|(_, fields)| fields).collect())
    }

    pub(super) fn counts(&self) -> (usize, usize) {
        (self.all.len(), self.skipped)
    }

    /// The tokenizer's decoder, or plain numbers for a model that has no tokenizer.
    pub(super) fn decoder(&self) -> Result<Decode> {
        Ok(match self.tokenizer()? {
            Some(tokenizer) => Box::new(move |ids| tokenizer.decode(ids, false)),
            None => Box::new(|ids| Ok(ids.iter().map(u32::to_string).collect::<Vec<_>>().join(" "))),
        })
    }

    /// One line of counts, with what the task has to say after the records and after the tokens.
    pub(super) fn describe(&self, stats: &Stats, of_records: &str, of_tokens: &str) -> String {
        let (records, tokens) = (counted(stats.records, "record"), counted(stats.tokens, "token"));
        let [cut, max_len, skipped] = [stats.cut, self.max_len, stats.skipped].map(with_commas);
        let reason = if stats.skipped > 0 { " with nothing to supervise" } else { "" };
        let examples = if stats.examples > stats.records {
            format!(" as {}", counted(stats.examples, "example"))
        } else {
            String::new()
        };
        let mut line = format!(
            "{records}{examples}{of_records}, {tokens}{of_tokens}; {cut} cut at {max_len} tokens, {skipped} skipped{reason}"
        );
        if stats.lost > 0 {
            line += &format!("; {} lost to the cut", counted(stats.lost, "token"));
        }
        if !self.encodings.is_empty() {
            line += &format!("; read as {}", self.encodings.join(" and "));
        }
        line
    }
}

impl Sequence {
    pub(super) fn new(ids: Vec<u32>, targets: Vec<u32>, lost: usize) -> Self {
        Self { ids: ids.into(), targets: targets.into(), extra: Vec::new().into(), lost, continues: false, record: 0 }
    }

    pub(super) fn with_extra(self, extra: Vec<u32>) -> Self {
        Self { extra: extra.into(), ..self }
    }

    /// Some of its tokens, with their targets.
    pub(super) fn part(&self, range: Range<usize>) -> Self {
        let part = |ids: &Ids| Ids {
            buffer: ids.buffer.clone(),
            range: ids.range.start + range.start..ids.range.start + range.end,
        };
        Self { ids: part(&self.ids), targets: part(&self.targets), ..Self::new(Vec::new(), Vec::new(), 0) }
    }

    /// The sequence in which all of `answer` is to be predicted.
    pub(super) fn answering(prompt: &[u32], answer: &[u32]) -> Self {
        Self::new([prompt, answer].concat(), [&vec![IGNORED; prompt.len()], answer].concat(), 0)
    }

    /// The tokens before its first target, and the rest.
    pub(super) fn prompt_and_answer(&self) -> (&[u32], &[u32]) {
        self.ids.split_at(self.targets.iter().take_while(|&&target| target == IGNORED).count().min(self.ids.len()))
    }

    pub(super) fn size(&self) -> Size {
        let supervised = self.targets.iter().filter(|&&target| target != IGNORED).count();
        Size { tokens: self.ids.len().max(1), supervised, lost: self.lost, continues: self.continues }
    }

    pub(super) fn feed(&self, hash: &mut Fnv) {
        self.feed_without_extra(hash);
        self.extra.iter().for_each(|&id| hash.add(id.into()));
    }

    /// For a task whose `extra` the model never sees.
    pub(super) fn feed_without_extra(&self, hash: &mut Fnv) {
        hash.add(self.ids.len() as u64);
        self.ids.iter().chain(self.targets.iter()).for_each(|&id| hash.add(id.into()));
    }
}

/// Token ids, in a buffer that other examples may share.
#[derive(Debug)]
pub(super) struct Ids {
    buffer: Arc<[u32]>,
    range: Range<usize>,
}

impl From<Vec<u32>> for Ids {
    fn from(ids: Vec<u32>) -> Self {
        Self { range: 0..ids.len(), buffer: ids.into() }
    }
}

impl Deref for Ids {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.buffer[self.range.clone()]
    }
}

/// Moves the ids of `sequences` into one buffer. Left as small allocations among the tokenizer's short-lived ones, they
/// fragment the heap, and each further record takes longer to read.
fn share_buffer(sequences: &mut [Sequence]) {
    let lists: Vec<_> = sequences.iter_mut().flat_map(|it| [&mut it.ids, &mut it.targets, &mut it.extra]).collect();
    let buffer: Arc<[u32]> = lists.iter().map(|ids| &ids[..]).collect::<Vec<_>>().concat().into();
    let mut start = 0;
    for ids in lists {
        *ids = Ids { buffer: buffer.clone(), range: start..start + ids.len() };
        start = ids.range.end;
    }
}

/// Lays sequences end to end.
pub(super) fn pack<'a>(
    sequences: impl Iterator<Item = &'a [u32]> + Clone,
    pass: &Pass,
    device: &Device,
) -> Result<(Tensor, Pass)> {
    let packing = Packing::new(sequences.clone().map(<[u32]>::len));
    Ok((Tensor::from_iter(sequences.flatten().copied(), device)?, pass.packed(packing)))
}

pub(crate) fn check_vocabulary(ids: &[u32], model: &Model) -> Result<()> {
    let size = model.vocab_size().unwrap_or(usize::MAX);
    ids.iter().find(|&&id| id != IGNORED && id as usize >= size).map_or(Ok(()), |id| {
        let fix = "use the tokenizer that the model was made with";
        Err(Error::invalid(format!("token id {id} is past the model's vocabulary of {size}; {fix}")))
    })
}
