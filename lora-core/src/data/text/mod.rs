//! Turns the records of a file into tokens and targets.

mod chat;
mod class_rules;
mod encode;
mod record;
mod schema;
mod template;
mod tokenizer;

use std::collections::BTreeSet;
use std::path::Path;

pub(crate) use encode::check_vocabulary;
pub use tokenizer::Tokenizer;

use self::encode::Encoder;
use self::record::Record;
use self::schema::Schema;
use super::dataset::Contents;
use super::example::share_buffer;
use super::files::{DataFile, Place};
use super::{DataOptions, parallel};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::task::{Model, Task};

/// Records are tokenised in rounds of this many, so that they are never all in memory as JSON.
const ROUND: usize = 4096;
/// Fewer records than this are not worth a thread, whose tokenizer cache starts empty.
const GRAIN: usize = 1024;

pub(super) fn load(file: DataFile, model: &Model, checkpoint: &Checkpoint, options: &DataOptions) -> Result<Contents> {
    let path = &file.path;
    let classifies = matches!(model.task(), Task::TextClassifier(_));
    let max_len = options.token_limit(model.context_len().unwrap_or(usize::MAX));
    if max_len < 2 {
        return Err(Error::invalid(format!("--max-len must be at least 2, not {max_len}")));
    }
    let schema = Schema::new(options, classifies);
    let encoder = Encoder::new(model, checkpoint, max_len)?;
    let mut contents = Contents {
        max_len: Some(max_len),
        encoding: file.encoding,
        classes: model.labels(),
        tokenizer_file: checkpoint.file(tokenizer::FILE)?,
        ..Contents::default()
    };

    let mut lost_to_cut = 0;
    let mut encode_round = |round: &mut Vec<(Place, Record)>| -> Result<()> {
        let encode = |(place, record): &(Place, Record)| encoder.encode(record).map_err(|why| place.error(path, why));
        let first = contents.examples.len();
        for example in parallel::try_map(round, GRAIN, encode)? {
            if example.supervised() > 0 {
                contents.examples.push(example);
            } else {
                contents.skipped += 1;
                lost_to_cut += usize::from(example.is_cut());
            }
        }
        share_buffer(&mut contents.examples[first..]);
        round.clear();
        Ok(())
    };
    // Parsing is far quicker than tokenising, so a first pass reports a broken last line without the wait.
    let read = |visit: &mut dyn FnMut(Place, Record) -> Result<()>| {
        file.for_each(&schema, |place, fields| {
            visit(place, schema.record(&fields).map_err(|why| place.error(path, why))?).map(|()| true)
        })
    };
    read(&mut |_, _| Ok(()))?;
    let mut round = Vec::new();
    read(&mut |place, record| {
        round.push((place, record));
        if round.len() == ROUND { encode_round(&mut round) } else { Ok(()) }
    })?;
    encode_round(&mut round)?;

    let why = match (contents.examples.len(), contents.skipped, lost_to_cut) {
        (1.., _, _) => return Ok(contents),
        (_, 0, _) => "holds no records".to_owned(),
        (_, _, 0) => "has nothing to supervise: no record has an assistant turn, a label other than -100, or text \
                      after its first token"
            .to_owned(),
        _ if options.max_len == Some(max_len) => {
            format!("has nothing to supervise in the first {max_len} tokens of any record; raise --max-len")
        }
        _ => format!("has nothing to supervise within the model's context of {max_len} tokens; shorten the prompts"),
    };
    Err(Error::file(path, why))
}

/// The distinct labels of a file in order, or none if its first record is not labelled text.
pub(super) fn class_names(path: &Path, options: &DataOptions) -> Result<Vec<String>> {
    let schema = Schema::new(options, true);
    let mut names = BTreeSet::new();
    DataFile::open(path)?.for_each(&schema, |_, fields| {
        // A bad record is reported when the data is loaded, and only if the model uses labels at all.
        if let Ok(Record::Labelled { label, .. }) = schema.record(&fields) {
            names.insert(label);
        }
        Ok(!names.is_empty())
    })?;
    let mut names = Vec::from_iter(names);
    if names.iter().all(|name| name.parse::<i64>().is_ok()) {
        names.sort_by_key(|name| name.parse::<i64>().ok());
    }
    Ok(names)
}
