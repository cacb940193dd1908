//! The peak memory that a run is expected to need, and what the machine has to give.

mod activations;
mod system;

use std::collections::BTreeSet;

use self::activations::{Batch, Outline};
pub(crate) use self::system::available;
use super::plan::Plan;
use super::trainer::Trainer;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::layers::Kind;
use crate::model::{self, LoraOps};
use crate::network::{Model, Task};
use crate::ops::{self, Quantization};
use crate::tasks::Dataset;

/// The program, the tokenizer and the kernels' working space.
const FIXED_BYTES: f64 = 70e6;
/// What the allocator and the estimate's own error may add to all that a step allocates.
const MARGIN: f64 = 1.25;
/// Both heads' logits, and their gradient.
const BYTES_PER_TAUGHT_LOGIT: f64 = 16.0;
/// A token's id and its target.
const BYTES_PER_TOKEN: f64 = 8.0;
const BYTES_PER_EXAMPLE: f64 = 100.0;
/// A shuffled run's largest batch is looked for in this many epochs.
const EPOCHS_SEARCHED: usize = 3;
/// Shared prefixes are counted in this many batches, those with the most tokens.
const BATCHES_COUNTED: usize = 64;

/// Expected bytes, by what holds them.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Estimate {
    pub(crate) weights: f64,
    /// The adapter, its gradient, the optimiser's two moments and any copies that are kept.
    pub(crate) adapter: f64,
    pub(crate) data: f64,
    pub(crate) activations: f64,
    /// Whether most layers are convolutions, whose activations are left out.
    pub(crate) is_convolutional: bool,
    /// What loading the model and reading the data took.
    pub(crate) peak_so_far: f64,
}

impl Estimate {
    pub(crate) fn new(
        trainer: &Trainer,
        (model, checkpoint): (&Model, &Checkpoint),
        (dataset, held_out): (&Dataset, Option<&Dataset>),
        checkpointing: bool,
    ) -> Result<Self> {
        let layers = model::layers(model)?;
        // A head may share the embedding's weight, and a teacher all of the student's.
        let (of_teacher, mut seen) = (dataset.teacher().map(model::layers).transpose()?, BTreeSet::new());
        let distinct = layers.iter().chain(of_teacher.iter().flatten()).filter(|it| seen.insert(it.layer.storage_id()));
        let weights = distinct.map(|named| named.layer.weight());
        let weights = weights.map(|weight| (weight.elem_count() * weight.dtype().size_in_bytes()) as f64).sum();

        let trainable: usize = model.trainable_vars().iter().map(|var| var.elem_count()).sum();
        let copies = 4
            + usize::from(trainer.out.is_some())
            + usize::from(trainer.settings.grad_accum > 1 || trainer.micro_batch.is_some())
            + usize::from(trainer.settings.keep_best);
        let examples = std::iter::once(dataset).chain(held_out).map(Dataset::stats);
        let data =
            examples.map(|it| BYTES_PER_TOKEN * it.tokens() as f64 + BYTES_PER_EXAMPLE * it.examples() as f64).sum();

        let is_fused = ops::Backend::on(model.device(), model.dtype()) == ops::Backend::Cpu;
        let (of_tower, of_text): (Vec<_>, Vec<_>) = layers.iter().cloned().partition(|named| named.in_tower);
        let [tower, outline] = [&of_tower, &of_text].map(|layers| {
            Outline::new(layers, model.facts().experts_per_token, is_fused, model.dtype().size_in_bytes())
        });
        let (batches, is_adapted) = (
            large_batches(trainer, model, checkpoint, dataset)?,
            model.vision().is_some_and(|it| model::frozen_identity(&[it.tower()]).is_none()),
        );
        // A frozen tower holds one tile at a time, and has let go of that before the decoder runs.
        let in_all = |batch: &Batch| {
            let of_tiles = |positions| tower.bytes(&Batch { positions, ..Batch::default() }, true);
            let of_text = outline.bytes(batch, checkpointing);
            if is_adapted { of_text + of_tiles(batch.patches[1]) } else { of_text.max(of_tiles(batch.patches[0])) }
        };
        let classes = dataset.teacher().and_then(Model::vocab_size).unwrap_or(0);
        let of_teaching = |batch: &Batch| {
            BYTES_PER_TAUGHT_LOGIT * classes as f64 * batch.targets.min(ops::chunk_rows(classes) as f64)
        };
        Ok(Self {
            weights,
            adapter: (4 * copies * trainable) as f64,
            data,
            activations: batches.iter().map(|batch| in_all(batch) + of_teaching(batch)).fold(0.0, f64::max),
            is_convolutional: layers
                .iter()
                .filter(|it| matches!(it.layer.kind(), Kind::Conv1d(_) | Kind::Conv2d(_)))
                .count()
                * 2
                > layers.len(),
            peak_so_far: system::peak_so_far().filter(|_| model.device().is_cpu()).unwrap_or(0.0),
        })
    }

    pub(crate) fn total(&self) -> f64 {
        (FIXED_BYTES + self.weights + self.adapter + self.data + self.activations).max(self.peak_so_far)
    }

    /// Whether it does even if it is too low by as much as it may be.
    pub(crate) fn fits_in(&self, available: f64) -> bool {
        FIXED_BYTES + self.weights + self.data + MARGIN * (self.adapter + self.activations) <= available
    }
}

/// The least that loading a checkpoint takes, from its headers alone.
pub(crate) fn bytes_to_load(checkpoint: &Checkpoint, quantization: Option<Quantization>) -> f64 {
    let bytes = |name: &str| {
        let weights = checkpoint.shape(name).unwrap_or_default().iter().map(|&dim| dim as f64).product::<f64>();
        match (checkpoint.storage(name).unwrap_or_default(), quantization) {
            ((None, _), Some(format)) => format.bytes_per_weight() * weights,
            ((_, stored), _) => stored as f64,
        }
    };
    checkpoint.names().map(bytes).sum()
}

/// An image or a clip counts as one token, and takes many positions.
fn positions_per_token(model: &Model, checkpoint: &Checkpoint) -> f64 {
    let setting = |key, usual| checkpoint.setting::<f64>(key).ok().flatten().unwrap_or(usual);
    match model.task() {
        Task::ImageClassifier(_) => (setting("image_size", 224.0) / setting("patch_size", 16.0)).powi(2) + 1.0,
        // Only half of the blocks are the encoder's.
        Task::SpeechToText(_) => setting("max_source_positions", 2.0) / 2.0,
        _ => 1.0,
    }
}

/// The batches of the run that have the most tokens.
fn large_batches(trainer: &Trainer, model: &Model, checkpoint: &Checkpoint, dataset: &Dataset) -> Result<Vec<Batch>> {
    let mut plan = Plan::new(trainer, dataset.len(), trainer.settings.batch_size)?;
    let mut largest = BTreeSet::new();
    for done in 0..plan.total_steps.min(EPOCHS_SEARCHED * plan.steps_per_epoch) {
        let indices = plan.examples(done);
        let batches = indices.chunks(trainer.settings.batch_size);
        for batch in batches.flat_map(|batch| batch.chunks(trainer.micro_batch.unwrap_or(usize::MAX))) {
            largest.insert((batch.iter().map(|&index| dataset.tokens(index)).sum::<usize>(), batch.to_vec()));
            if largest.len() > BATCHES_COUNTED {
                largest.pop_first();
            }
        }
    }
    let per_token = positions_per_token(model, checkpoint);
    let heads = ["num_attention_heads", "n_head"].iter().find_map(|key| checkpoint.setting::<f64>(key).ok()?);
    let patch = checkpoint.setting::<f64>("vision_config.patch_size").ok().flatten().unwrap_or(16.0).powi(2);
    let sized = |(_, batch): (usize, Vec<usize>)| {
        let longest = batch.iter().map(|&index| dataset.tokens(index)).max().unwrap_or(0) as f64 * per_token;
        Batch {
            positions: dataset.tokens_at_once(model, &batch) as f64 * per_token,
            scores: heads.unwrap_or(0.0) * longest * longest.min(ops::QUERIES_AT_ONCE as f64),
            patches: dataset.pixels(&batch).map(|pixels| pixels as f64 / patch),
            targets: batch.iter().map(|&index| dataset.supervised(index) as f64).sum(),
        }
    };
    Ok(largest.into_iter().map(sized).collect())
}
