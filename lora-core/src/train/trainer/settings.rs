//! The trainer's table of settings.

use super::Trainer;
use super::amount::Amount;
use crate::setting::settings;
use crate::train::schedule::Schedule;

settings! {
    pub(crate) struct Settings, set by Trainer [.settings] {}

    "Optimiser (AdamW)" {
        /// The peak learning rate. Default: 5e-4; in a run, by the task, the objective, the data's size and the model's width.
        lr(lr: f64) "LR": f64 = 5e-4, [NotNegative, Follows(&["objective", "data", "reward", "teacher", "alpha", "rslora"])];
        /// How the rate changes after the warm-up. Default: linear.
        schedule(schedule: Schedule) "SCHEDULE": Schedule = Schedule::Linear, [];
        /// Raise the rate from zero over this many steps, or this share of them, such as 0.05. Default: 0.
        warmup(steps: impl Into<Amount>) "STEPS": Amount = Amount(0.0), [NotNegative, StepsOrShare];
        /// Decoupled weight decay, on every trainable tensor. Default: 0.
        weight_decay(weight_decay: f64) "DECAY": f64 = 0.0, [NotNegative];
        /// The largest norm of the whole gradient; 0 is off. Default: 1.
        clip(norm: f64) "NORM": f64 = 1.0, [NotNegative];
    }
    "Batches" {
        /// Examples that go through the model at once. Default: 8, or in a run its objective's.
        batch_size(examples: usize) "N": usize = 8, [AtLeastOne, Follows(&["objective", "data", "reward", "teacher"])];
        /// Batches that each rank adds up for one step. In retrieval, they are each other's negatives too. Default: 1.
        grad_accum(batches: usize) "N": usize = 1, [AtLeastOne];
        // For these two, `Trainer::identity` records the number of steps that they come to.
        /// Passes over the data, such as 2 or 0.5. Default: enough for 100 steps, at most 5; in a run on a language model, 3.
        epochs(epochs: impl Into<Amount>) "N": Option<Amount> = None,
            [MayChange, NotNegative, AtLeastOne, Replaces("steps"),
                Follows(&["data", "objective", "batch-size", "grad-accum", "eval-split"])];
        /// Steps to take, repeating the data as needed; overrides `epochs`.
        steps(steps: usize) "N": Option<usize> = None, [MayChange, Replaces("epochs")];
        /// Fixes the order of the examples and the dropout masks, and in a run the first weights and `eval_split`. Default: 0.
        seed(seed: u64) "SEED": u64 = 0, [];
        /// Take the examples in the file's order.
        no_shuffle() "": bool = false, [];
    }
    "Evaluation" {
        /// Score after this many steps rather than after each epoch; also before the first step and after the last.
        eval_every(steps: usize) "STEPS": Option<usize> = None, [AtLeastOne, NeedsHeldOut];
        /// Keep the adapter with the lowest held-out loss rather than the last.
        keep_best(keep_best: bool) "": bool = false, [NeedsHeldOut];
        /// Stop after this many evaluations in a row with no improvement.
        patience(evaluations: usize) "EVALS": Option<usize> = None, [AtLeastOne, NeedsHeldOut];
    }
    "Run" {
        /// Also save after this many steps; Ctrl-C always saves.
        save_every(steps: usize) "STEPS": Option<usize> = None, [MayChange, AtLeastOne, NeedsFolder];
        /// Save this often; 0 is off. Default: 5.
        save_minutes(minutes: f64) "MINUTES": f64 = 5.0, [MayChange, NotNegative];
        /// Skip comparing the first gradient with finite differences, for a loss that detaches a part on purpose.
        no_gradient_check(skip: bool) "": bool = false, [MayChange];
        /// Go on from what `out` holds, bit for bit, or start afresh if it holds nothing.
        resume(resume: bool) "": bool = false, [Once, NeedsFolder];
        /// Replace the run that `out` holds, and touch no other file.
        overwrite(overwrite: bool) "": bool = false, [Once, NeedsFolder];
    }
}

impl Trainer {
    /// Whether each epoch takes the examples in a new order. Default: true.
    pub fn shuffle(mut self, shuffle: bool) -> Self {
        self.settings.no_shuffle = !shuffle;
        self
    }
}
