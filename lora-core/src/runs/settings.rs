//! The settings of a run that no other part has, and all tables together.

use std::path::PathBuf;
use std::time::Duration;

use super::machine::Machine;
use super::new_adapter::NewAdapter;
use super::numbers::Numbers;
use super::teaching::Teaching;
use crate::config::TaskName;
use crate::error::{Error, Result};
use crate::ops::Precision;
use crate::setting::{OBJECTIVE, REWARD, REWARD_TIMEOUT, Row, Table, settings};
use crate::tasks::{DataOptions, Objective, Records};
use crate::train::{Reward, Settings};

/// The order of help and of `run.toml`.
const HEADINGS: [&str; 11] = [
    "",
    "New adapter",
    "Preferences and rewards",
    "Distillation",
    "Retrieval",
    "Optimiser (AdamW)",
    "Batches",
    "Evaluation",
    "Run",
    "Data",
    "Memory and device",
];

/// Every setting of a run.
pub(crate) fn rows() -> Vec<&'static Row> {
    let tables = [
        Sources::rows(),
        NewAdapter::rows(),
        Purpose::rows(),
        DataOptions::rows(),
        Rewards::rows(),
        Teaching::rows(),
        Numbers::rows(),
        Settings::rows(),
        Machine::rows(),
    ];
    let mut all = Vec::from_iter(tables.into_iter().flatten());
    all.sort_by_key(|row| HEADINGS.iter().position(|heading| *heading == row.heading).unwrap_or(HEADINGS.len()));
    all
}

settings! {
    pub(crate) struct Sources, set by Sources [] {}

    "" {
        /// A hub id, a folder, or a weights file such as model.gguf. Default: the base that the adapter names.
        model() "MODEL": Option<PathBuf> = None, [MayChange];
        /// A PEFT adapter to load: a hub id, a folder or a weights file.
        adapter() "ADAPTER": Option<PathBuf> = None, [];
        /// Records (JSON Lines, JSON, CSV, TSV, .xlsx, Parquet), CoNLL, text, a folder of CLASS/image, or one of audio files with a
        /// metadata.csv. A file, a folder, a pattern, - for standard input, or a hub id; FOLDER:test picks a split. Any number.
        data() "PATH": Vec<PathBuf> = Vec::new(), [MayChange];
        /// The folder for the adapter, metrics.jsonl and report.html.
        out() "DIR": Option<PathBuf> = None, [MayChange, InTraining];
        /// Weigh a classifier's loss by class: balanced, or as in spam=5,ham=1.
        class_weights() "WEIGHTS": Option<String> = None, [InTraining];
        /// Also apply the dropout that the model's config asks for, as transformers does.
        base_dropout() "": bool = false, [InTraining];
    }
    "Evaluation" {
        /// Data that is not trained on, scored before training and after each epoch.
        eval_data() "PATH": Vec<PathBuf> = Vec::new(), [MayChange, InTraining, Replaces("eval-split")];
        /// Hold out this share of `data` instead, such as 0.1.
        eval_split() "SHARE": Option<f64> = None, [MayChange, InTraining, Replaces("eval-data")];
        /// Write the records that `eval_split` holds out to this file, to be scored later.
        save_eval_split() "FILE": Option<PathBuf> = None, [Once, InTraining];
        /// Score held-out records even if they were trained on, and let `eval_split` part those of one prompt, passage or image.
        allow_overlap() "": bool = false, [Follows(&["data", "eval-data", "eval-split"])];
    }
}

settings! {
    /// What the model is opened for.
    pub(crate) struct Purpose, set by Purpose [] {}

    "Data" {
        /// Show a few examples as the model will see them, and stop.
        dry_run() "": bool = false, [Once];
        /// What the model is for; tag is token classification (NER). Default: what the adapter, the data or the model says.
        task() "TASK": Option<TaskName> = None, [MayChange, Follows(&["data"])];
        /// The classes in the order of the head's rows: what the data's numbers stand for, and names for a head with none.
        class_names() "NAMES": Vec<String> = Vec::new(), [MayChange, Commas, AnyText];
        /// A Jinja chat template to use instead of the model's; it is saved with the adapter.
        chat_template() "FILE": Option<PathBuf> = None, [MayChange];
    }
}

impl Purpose {
    pub(crate) fn classes(&self) -> Option<Vec<String>> {
        (!self.class_names.is_empty()).then(|| self.class_names.iter().map(|name| name.trim().to_owned()).collect())
    }
}

settings! {
    pub(crate) struct Rewards, set by Rewards [] {}

    "Preferences and rewards" {
        // The examples record it.
        /// equals:FIELD, regex:PATTERN, json, model:ADAPTER, or program:COMMAND, which reads and writes JSON Lines. Several
        /// are added up.
        reward() "REWARD": Vec<String> = Vec::new(), [MayChange];
        /// How long a reward's program may take for one batch. Default: 60.
        reward_timeout() "SECONDS": Option<f64> = None, [MayChange];
    }
}

impl Rewards {
    /// `reading` with the objective that rewards imply, and those rewards.
    pub(crate) fn parsed(
        &self,
        mut reading: DataOptions,
        machine: &Machine,
    ) -> Result<(DataOptions, Vec<Reward<'static>>)> {
        reading.objective = reading.objective.or((!self.reward.is_empty()).then_some(Objective::Grpo));
        let is_sampled = reading.objective.is_some_and(|it| it.records() == Records::Sampled && !it.needs_teacher());
        if !is_sampled && (!self.reward.is_empty() || self.reward_timeout.is_some()) {
            return Err(Error::invalid(format!("{REWARD} and {REWARD_TIMEOUT} are for {OBJECTIVE} grpo")));
        }
        let duration = |seconds| {
            let bad = || Error::setting(REWARD_TIMEOUT, format!("must be a number of seconds above 0, not {seconds}"));
            Duration::try_from_secs_f64(seconds).ok().filter(|it| !it.is_zero()).ok_or_else(bad)
        };
        let timeout = self.reward_timeout.map(duration).transpose()?;
        let parse = |spec: &String| {
            let reward = Reward::parse_for(spec, machine.load_options()?.precision(Precision::Exact))?;
            Ok(timeout.into_iter().fold(reward, Reward::timeout))
        };
        Ok((reading, self.reward.iter().map(parse).collect::<Result<_>>()?))
    }
}
