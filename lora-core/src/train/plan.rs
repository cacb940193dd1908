//! Which examples each step takes. It is a function of the seed and the step, so a resumed run needs no cursor.

use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::trainer::{Settings, Trainer};
use crate::error::{Error, Result};
use crate::setting::BATCH_SIZE;

/// With no length given, a small data set is repeated until it makes this many steps.
const WANTED_STEPS: usize = 100;

#[derive(Debug)]
pub(super) struct Plan {
    pub(super) total_steps: usize,
    pub(super) warmup_steps: usize,
    pub(super) steps_per_epoch: usize,
    pub(super) batch_size: usize,
    step_size: usize,
    seed: u64,
    shuffle: bool,
    /// Whether every epoch has the order of the first.
    is_fixed: bool,
    order: Vec<usize>,
    ordered_epoch: Option<usize>,
}

impl Plan {
    pub(super) fn new(trainer: &Trainer, examples: usize, batch_size: usize) -> Result<Self> {
        if examples == 0 {
            return Err(Error::invalid("there are no examples to train on"));
        }
        let step_size =
            batch_size.saturating_mul(trainer.settings.grad_accum).saturating_mul(trainer.cluster.size()).max(1);
        let steps_per_epoch = examples.div_ceil(step_size);
        let usual = WANTED_STEPS.div_ceil(steps_per_epoch).min(trainer.most_epochs);
        let total_steps =
            trainer.settings.steps.unwrap_or(trainer.settings.epochs.unwrap_or(usual.into()).times(steps_per_epoch));
        Ok(Self {
            total_steps,
            warmup_steps: trainer.settings.warmup.out_of(total_steps),
            steps_per_epoch,
            batch_size,
            step_size,
            seed: trainer.settings.seed,
            shuffle: !trainer.settings.no_shuffle,
            is_fixed: false,
            order: (0..examples).collect(),
            ordered_epoch: None,
        })
    }

    /// Makes each rank's batches of a step one.
    pub(super) fn pool_batches(&mut self, trainer: &Trainer) {
        self.batch_size = self.batch_size.saturating_mul(trainer.settings.grad_accum);
    }

    pub(super) fn fix_batches(&mut self) -> Result<()> {
        self.is_fixed = true;
        let alone =
            format!("KTO weighs each answer against the others of its batch, so {BATCH_SIZE} must be at least 2");
        if self.batch_size < 2 { Err(Error::invalid(alone)) } else { Ok(()) }
    }

    /// The key of a step's sampled answers, however its examples are batched.
    pub(super) fn sampling_key(&self, done: usize) -> u64 {
        self.generator(*b"sampling", done, 0).next_u64()
    }

    /// The examples of the step that follows `done` others. An epoch's last step takes what is left.
    pub(super) fn examples(&mut self, done: usize) -> Vec<usize> {
        let epoch = if self.is_fixed { 0 } else { done / self.steps_per_epoch };
        if self.shuffle && self.ordered_epoch != Some(epoch) {
            self.shuffle_for(epoch);
        }
        self.order.iter().skip(done % self.steps_per_epoch * self.step_size).take(self.step_size).copied().collect()
    }

    /// The key of the dropout masks for one batch of a step.
    pub(super) fn dropout_key(&self, done: usize, batch: usize) -> u64 {
        self.generator(*b"dropout ", done, batch).next_u64()
    }

    // Not `rand`'s shuffle, which may change between its releases and with it the order of a resumed run.
    fn shuffle_for(&mut self, epoch: usize) {
        let mut generator = self.generator(*b"shuffle ", epoch, 0);
        for index in 0..self.order.len() {
            self.order[index] = index;
            self.order.swap(index, (generator.next_u64() % (index as u64 + 1)) as usize);
        }
        self.ordered_epoch = Some(epoch);
    }

    fn generator(&self, purpose: [u8; 8], major: usize, minor: usize) -> ChaCha8Rng {
        let words = [purpose, self.seed.to_le_bytes(), (major as u64).to_le_bytes(), (minor as u64).to_le_bytes()];
        ChaCha8Rng::from_seed(bytemuck::cast(words))
    }
}

impl Trainer {
    /// How many steps a run on so many examples takes.
    pub(crate) fn total_steps(&self, examples: usize) -> Result<usize> {
        Ok(Plan::new(self, examples, self.settings.batch_size)?.total_steps)
    }

    /// Its settings, with the passes that it makes over so many examples, unless it counts in steps.
    pub(crate) fn settings_for(&self, examples: usize) -> Result<Settings> {
        let plan = Plan::new(self, examples, self.settings.batch_size)?;
        let epochs =
            self.settings.steps.is_none().then(|| (plan.total_steps as f64 / plan.steps_per_epoch as f64).into());
        Ok(Settings { epochs, ..self.settings.clone() })
    }
}
