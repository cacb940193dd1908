//! Work on each record of a data set, whose results go to a file.
#![cfg(feature = "text")]

use std::fmt::Debug;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::checkpoint::LoadOptions;
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::network::{Model, Task};
use crate::open::ModelFiles;
use crate::outputs::{FileClaim, Journal, Outputs};
use crate::records::{DataFiles, RecordsFormat, Row};
use crate::setting::{PAIR, PAIR_FIELD};
use crate::tasks::{self, DataOptions, Input};

/// Results are kept after this many batches. Each round reads the tokenizer again.
const BATCHES_A_ROUND: usize = 64;

/// The claimed file of a model's results.
#[derive(Debug)]
pub(crate) struct ResultsFile {
    claim: FileClaim,
    format: RecordsFormat,
    outputs: Outputs,
    /// A hash of the model as it is loaded.
    model: u64,
}

impl ResultsFile {
    /// `outputs` knows what else is read, beside the model's `files` and the `data`.
    pub(crate) fn claim(
        mut outputs: Outputs,
        (files, loading): (&ModelFiles, &LoadOptions),
        data: &DataFiles,
        path: &Path,
        may_replace: bool,
    ) -> Result<Self> {
        data.protect(&mut outputs)?;
        files.protect(&mut outputs);
        outputs.check(path)?;
        let (format, claim) = (RecordsFormat::of(path)?, outputs.clone().file(path, may_replace)?);
        let mut model = Fnv::new();
        files.feed(&mut model)?;
        model.add_debug(&(env!("CARGO_PKG_VERSION"), loading));
        Ok(Self { claim, format, outputs, model: model.0 })
    }

    pub(crate) fn path(&self) -> &Path {
        self.claim.path()
    }

    /// What has been done of the work on `count` records. `settings` and the records' `inputs`, which are hashed, tell
    /// it from other work of this model. `media` are the files that those inputs name.
    pub(crate) fn journal<'a>(
        &self,
        settings: &dyn Debug,
        (count, inputs): (usize, Fnv),
        mut media: impl Iterator<Item = &'a Path> + Clone,
    ) -> Result<Journal> {
        let mut outputs = self.outputs.clone();
        outputs.protect(media.clone(), "a file of the data");
        outputs.check(self.path())?;
        let mut work = inputs;
        work.add_debug(&(self.model, count, settings));
        media.try_for_each(|path| work.add_file(path))?;
        self.claim.journal(work.0, count)
    }

    /// Writes `count` rows, one at a time. Returns how many cells were kept from being formulas.
    pub(crate) fn write(&self, count: usize, row: impl Fn(usize) -> Result<Row>) -> Result<usize> {
        self.format.save(&self.claim, count, row)
    }
}

/// What a model says of one input, as a journal keeps it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Predicted {
    /// What its record gains.
    pub(crate) fields: Row,
    /// The columns of a line that shows it. Empty where it goes to a file.
    pub(crate) cells: Vec<String>,
    /// Whether the length limit cut the text.
    pub(crate) is_cut: bool,
}

/// Gives each of `inputs` its [`Predicted`], with only one round of them in memory. `on_progress` is told how
/// many an earlier run did, and then how many more each round has done.
pub(crate) fn predict_all(
    (model, files): (&Model, &ModelFiles),
    inputs: &[Input],
    (options, batch_size): (&DataOptions, usize),
    file: Option<&ResultsFile>,
    mut on_progress: impl FnMut(usize),
) -> Result<Journal> {
    let count = inputs.len();
    if let Some(single) = inputs.iter().position(|input| input.pair().is_none()).filter(|_| files.usage().has_pairs) {
        let why = format!("the adapter was trained on pairs of texts, but input {} is a single one", single + 1);
        return Err(Error::invalid(format!("{why}; give the second text with {PAIR} or {PAIR_FIELD}")));
    }
    let mut journal = match file {
        Some(file) => {
            let mut hash = Fnv::new();
            inputs.iter().for_each(|input| hash.add_debug(input));
            let images = if matches!(model.task(), Task::ImageClassifier(_)) { inputs } else { &[] };
            file.journal(&(options, batch_size), (count, hash), images.iter().map(|it| Path::new(it.text())))?
        }
        None => Journal::in_memory(count),
    };
    on_progress(journal.done());
    let (classes, size) = (model.labels(), batch_size.max(1).saturating_mul(BATCHES_A_ROUND));
    for start in (0..count).step_by(size) {
        // A round is done whole, so that its batches are those of an unbroken run.
        let round = start..count.min(start.saturating_add(size));
        let missing = Vec::from_iter(round.clone().filter(|&index| !journal.has(index)));
        if missing.is_empty() {
            continue;
        }
        let predictions = tasks::predict_inputs(model, &files.checkpoint, &inputs[round], options, batch_size)?;
        for &index in &missing {
            let prediction = &predictions[index - start];
            let fields = Row::new(prediction.to_json(&classes).as_object().into_iter().flatten())?;
            let cells = if file.is_some() { Vec::new() } else { prediction.cells() };
            journal.add(index, &Predicted { fields, cells, is_cut: prediction.lost_tokens() > 0 })?;
        }
        on_progress(missing.len());
    }
    Ok(journal)
}
