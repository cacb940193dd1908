//! What a task declares.

use std::fmt::Debug;

use serde::Serialize;

use super::batch::Batch;
use super::encoder::Encoder;
use super::example::Example;
use super::inputs::{Input, Inputs};
use super::number::Number;
use super::source::Source;
use super::{DataOptions, Metric, Prediction, Stats};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::heads::Head;
use crate::network::{Loss, Model, Scores};
use crate::records::{DataFiles, Fields};

/// Turns token ids into text.
pub type Decode<'a> = &'a dyn Fn(&[u32]) -> Result<String>;

/// A task with its examples.
pub(super) type Completed<T> = (T, Vec<Example<<T as TrainingTask>::Target>>);

/// What some examples are for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// They are trained on.
    Training,
    /// They are only scored.
    HeldOut,
}

/// What a model can be trained for. `#[task(id = "..")]` on the `impl` registers it.
///
/// A value of this type stands for one data set as it was read. The first three methods make a task that trains and is
/// scored, and [`predict`](Self::predict) one that can be asked.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `TrainingTask`",
    note = "`#[task]` goes on `impl TrainingTask for {Self}`; a loss for a language model takes `#[objective]`"
)]
pub trait TrainingTask: Debug + Send + Sync + Sized + 'static {
    /// What the model is to make of one example, such as its class.
    type Target: Debug + Serialize + Send + Sync;

    /// What follows the model's last block.
    const HEAD: Head;
    /// One of the things that the loss is a mean of.
    const UNIT: &'static str = "example";
    /// Its default learning rate. A run lowers it for a wide model, a large alpha and a small data set.
    const LR: f64 = 1e-3;
    /// How often a run repeats a small data set, at the most, unless it is told how long to train.
    const MOST_EPOCHS: usize = 5;
    /// The metrics that a line of progress shows, in their order. JSON has all.
    const METRICS: &'static [Metric] = &[];
    /// Its own settings. Each becomes a flag and a key of `run.toml`, and the adapter remembers its value.
    const SETTINGS: &'static [Number] = &[];
    /// The fields that [`recognises`](Self::recognises) looks at.
    const FIELDS: &'static [&'static str] = &[];

    /// Reads a data set, as a rule through [`Source::examples`].
    fn read(source: &mut Source<'_>) -> Result<(Self, Vec<Example<Self::Target>>)>;

    /// The mean loss of a batch, in candle's ops.
    fn loss(&self, batch: &Batch<'_, Self::Target>) -> Result<Loss>;

    /// An example as a dry run shows it, with what is to be learnt between `⟦` and `⟧`.
    fn preview(&self, example: &Example<Self::Target>, decode: Decode<'_>) -> Result<Preview>;

    /// Adds the metrics that are no mean over batches, from each example with its [outputs](Loss::outputs), in order.
    fn score(&self, _outputs: &[(&Example<Self::Target>, &[f32])], _scores: &mut Scores) -> Result<()> {
        Ok(())
    }

    /// Whether an example's loss depends on the others of its batch. All batches of a step then come as one, of which
    /// [`Batch::outputs`] runs a part at a time.
    fn compares_in_batch(&self) -> bool {
        false
    }

    /// Completes the `examples` of one side of a split, such as with negatives that `model` finds among them. It gives one
    /// example for each, made by [`Example::extended`], and the task for those.
    fn completed(
        &self,
        _examples: &[&Example<Self::Target>],
        _model: &Model,
        _role: Role,
    ) -> Result<Option<Completed<Self>>> {
        Ok(None)
    }

    /// One line on some of the examples.
    fn describe(&self, _examples: &[&Example<Self::Target>], stats: &Stats) -> String {
        stats.with_details("", "")
    }

    /// Whether a record can be for no other task, so that the user need not name this one.
    fn recognises(_record: &Fields, _options: &DataOptions) -> bool {
        false
    }

    /// Whether this checkpoint calls for this task on data with such a first record, whichever other recognises that.
    fn suits(_checkpoint: &Checkpoint, _record: &Fields, _files: &DataFiles, _options: &DataOptions) -> bool {
        false
    }

    /// The classes that the data names, for a head that has an output for each.
    fn classes(_files: &DataFiles, _options: &DataOptions) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// What each record asks of [`predict`](Self::predict). Default: its text, or its pair of texts.
    fn inputs(files: &DataFiles, options: &DataOptions) -> Result<Inputs<Input>> {
        super::text_fields::inputs(files, options)
    }

    /// One prediction for each input of each batch.
    fn predict(_batches: &[&[Input]], _encoder: &Encoder<'_>) -> Result<Vec<Prediction>> {
        Err(Error::invalid("this model's task makes no predictions"))
    }

    /// Adds an example to the hash by which a resumed run knows its data. Default: its tokens, and its target as JSON.
    fn fingerprint(&self, example: &Example<Self::Target>, hash: &mut Fnv) {
        example.add_to(hash, serde_json::to_vec(&example.target).unwrap_or_default().into_iter().map(u32::from));
    }

    /// How many of a batch's tokens go through the model at once, for the estimate of memory.
    fn tokens_at_once(&self, examples: &[&Example<Self::Target>], _model: &Model) -> usize {
        examples.iter().map(|example| example.tokens).sum()
    }
}

/// An example in words. A `String` converts into one.
#[derive(Debug)]
pub struct Preview {
    /// What follows the example's number. Without it, that is the count of its tokens.
    pub(super) size: Option<String>,
    pub(crate) text: String,
}

impl From<String> for Preview {
    fn from(text: String) -> Self {
        Self { size: None, text }
    }
}
