//! Loads a model for a data set: with the head that its labels call for, and with the tokens that its answers need.

use super::ModelFiles;
use crate::adapter::{AdapterFiles, Renewal, SavedAdapter};
use crate::checkpoint::LoadOptions;
use crate::config::TaskName;
use crate::error::{Error, Result};
use crate::heads::{self, ClassIds};
use crate::model::{DEFAULT_ADAPTER, LoraOps};
use crate::network::Model;
use crate::ops;
use crate::records::DataFiles;
use crate::registry::ArchRegistry;
use crate::setting::CLASS_NAMES;
use crate::tasks::{DataOptions, Dataset, Survey};
use crate::terminal::{listed, quoted, warn};
use crate::tokenizer::Tokenizer;

/// A head is tried on this many examples, from all over the data.
const TRIED_EXAMPLES: usize = 64;
const TRIED_AT_ONCE: usize = 8;

impl ModelFiles {
    /// Loads the model to be trained on `data`, with the task and the classes that this has. The head of the adapter or
    /// the checkpoint stays only if it is for those; otherwise it is new. Where the data could be for two tasks, the
    /// error asks for [`LoadOptions::task`].
    pub fn load_for_training(
        &self,
        registry: &ArchRegistry,
        options: LoadOptions,
        data: &DataFiles,
        reading: &DataOptions,
    ) -> Result<Model> {
        let survey = self.survey_with_adapter(options.task, data, reading)?;
        let Some((path, saved)) = &self.adapter else {
            let options =
                LoadOptions { has_labelled_texts: survey.has_labelled_texts, ..for_new_head(options, survey) };
            let model = self.load_base(registry, options.clone())?;
            if self.numbers_named_classes(&model, &options) && !self.beats_chance(&model, data, reading)? {
                drop(model);
                return self.load_base(registry, LoadOptions { numbers_are_rows: false, ..options });
            }
            return Ok(model);
        };
        if self.keeps_head(saved, &options, &survey, data, reading)? {
            return self.load(registry, LoadOptions { task_of_data: survey.task, ..options });
        }
        // What the adapter was for says nothing of what the data is for.
        let (survey, seed) = (self.survey(options.task, data, reading)?, options.seed);
        let mut model = self.load_base(registry, for_new_head(options, survey))?;
        Renewal { head: model.task_name().is_some(), seed, ..Renewal::default() }.load(&mut model, saved)?;
        if let Some(classes) = heads::classes_of_saved_head(saved, &self.checkpoint, None) {
            let hint = if saved.config.labels.is_empty() {
                format!("; {CLASS_NAMES} keeps it, under those names")
            } else {
                String::new()
            };
            let (path, classes) = (path.display(), listed(classes));
            warn(format_args!("{path}: its head, for {classes}, is not for this data, so a new one is trained{hint}"));
        }
        Ok(model)
    }

    /// Loads the model to be scored on `data`, with the head of the adapter or else of the checkpoint.
    #[cfg(feature = "cli")]
    pub(crate) fn load_for_scoring(
        &self,
        registry: &ArchRegistry,
        options: LoadOptions,
        data: &DataFiles,
        reading: &DataOptions,
    ) -> Result<Model> {
        let survey = self.survey_with_adapter(options.task, data, reading)?;
        self.load(registry, LoadOptions { task_of_data: survey.task, ..options })
    }

    /// The adapter's `model` as it was when its training on preferences began. `None` if that was the base.
    #[cfg(feature = "cli")]
    pub(crate) fn reference(&self, model: &Model) -> Result<Option<Model>> {
        use crate::outputs::run_files::REFERENCE;

        let Some((path, _)) = self.adapter.as_ref().filter(|(_, saved)| saved.usage.reference.is_some()) else {
            return Ok(None);
        };
        let why = "the adapter that its preferences were measured against; copy that from the folder of its run";
        let file = crate::checkpoint::Source::open(path)?.file(REFERENCE)?;
        let mut reference = model.clone();
        reference.load_adapter(file.ok_or_else(|| Error::file(path, format!("lacks {REFERENCE}, {why}")))?)?;
        Ok(Some(reference))
    }

    /// Has the model's adapter also train the rows of any end token that `dataset` needs and the base never trained,
    /// without which no answer could end. Call it before the first step. Returns those tokens.
    pub fn train_end_tokens(&self, model: &mut Model, dataset: &Dataset) -> Result<Vec<String>> {
        let ids = dataset.untrained_end_tokens(model)?;
        let (Some(mut config), [_, ..]) = (model.adapter_config(DEFAULT_ADAPTER), &ids[..]) else {
            return Ok(Vec::new());
        };
        let tokenizer = Tokenizer::required(&self.checkpoint)?;
        let tokens = ids.iter().map(|&id| tokenizer.decode(&[id], false)).collect::<Result<Vec<_>>>()?;
        match (&self.adapter, config.trainable_tokens.is_empty()) {
            (Some((_, saved)), true) => Renewal { tokens: &ids, ..Renewal::default() }.load(model, saved)?,
            (Some((path, _)), false) => {
                let why = format!("trains some tokens, but not the end token {}", quoted(&tokens[0]));
                return Err(Error::file(
                    path,
                    format!("{why}, which its base cannot write; merge it, and train on the result"),
                ));
            }
            (None, has_none) => {
                config.trainable_tokens.iter_mut().for_each(|(_, trained)| trained.extend(&ids));
                model.remove_adapter(DEFAULT_ADAPTER)?;
                model.inject(&if has_none { config.trainable_tokens(ids) } else { config })?;
            }
        }
        Ok(tokens)
    }

    /// An adapter says its task, unless its head could also be a multi-label classifier's or a reranker's.
    fn survey_with_adapter(&self, given: Option<TaskName>, data: &DataFiles, reading: &DataOptions) -> Result<Survey> {
        let of_adapter = |likely| heads::task_of_adapter(&self.adapter.as_ref()?.1, likely);
        let own = of_adapter(None).filter(|&task| of_adapter(Some(TaskName::MultiLabel)) == Some(task));
        if given.is_none() && own != of_adapter(Some(TaskName::Rerank)) && own == Some(TaskName::Regress) {
            let survey = self.survey(None, data, reading).ok().filter(|it| it.task == Ok(Some(TaskName::Rerank)));
            return survey.map_or_else(|| self.survey(own, data, reading), Ok);
        }
        self.survey(given.or(own), data, reading)
    }

    fn survey(&self, stated: Option<TaskName>, data: &DataFiles, reading: &DataOptions) -> Result<Survey> {
        let mut survey = Survey::of(data, reading, &self.checkpoint, stated)?;
        // Data that shows no task is refused later, in the terms of the one that the checkpoint has.
        if survey.task == Ok(None) {
            survey.task = Ok(heads::task_of_checkpoint(&self.checkpoint)?);
        }
        Ok(survey)
    }

    /// Whether the head that the adapter brings, or trains under, is for the data's task and classes.
    fn keeps_head(
        &self,
        saved: &SavedAdapter,
        options: &LoadOptions,
        survey: &Survey,
        data: &DataFiles,
        reading: &DataOptions,
    ) -> Result<bool> {
        let writes_text = matches!(saved.config.task_type.as_deref(), Some("CAUSAL_LM" | "SEQ_2_SEQ_LM"));
        let task = options.task.or(survey.task.clone().ok().flatten().filter(|_| !writes_text));
        let of_checkpoint = heads::task_of_checkpoint(&self.checkpoint)?;
        let of_head = saved.head_rows().map(|_| TaskName::Classify);
        let own = heads::task_of_adapter(saved, task.or(of_checkpoint)).or(of_head).or(of_checkpoint);
        if task.is_none() || task != own {
            return Ok(task.is_none());
        }
        let given = options.class_names.as_deref();
        let classes = heads::classes_of_saved_head(saved, &self.checkpoint, given)
            .or_else(|| heads::classes_of_checkpoint(&self.checkpoint));
        let (Some(classes), Some(wanted)) = (classes, &survey.classes) else { return Ok(true) };
        if let Some(given) = given {
            return Ok(given == classes);
        }
        let ids = ClassIds::new(classes);
        // One slip is an error at its record, and no reason to give up a trained head.
        Ok(match Vec::from_iter(wanted.iter().filter(|class| ids.get(class).is_err()))[..] {
            [] => true,
            [only] => Survey::is_stray(only, data, reading)?,
            _ => false,
        })
    }

    /// Whether the data's labels are only numbers, and have been taken for the rows of a head that has names.
    fn numbers_named_classes(&self, model: &Model, options: &LoadOptions) -> bool {
        let (labels, own) = (model.labels(), heads::classes_of_checkpoint(&self.checkpoint).unwrap_or_default());
        let are_rows = labels.iter().map(|label| label.parse()).eq((0..own.len()).map(Ok));
        let is_classifier = model.task_name() == Some(TaskName::Classify) && options.class_names.is_none();
        is_classifier && are_rows && !ClassIds::new(own).are_unnamed()
    }

    /// Numbers do not say whether they mean the head's classes, but its loss on them does.
    fn beats_chance(&self, model: &Model, data: &DataFiles, reading: &DataOptions) -> Result<bool> {
        let dataset = Dataset::from_files(data, model, &self.checkpoint, reading)?;
        let tried = Vec::from_iter((0..dataset.len()).step_by(dataset.len().div_ceil(TRIED_EXAMPLES)));
        let mut sum = 0.0;
        for batch in tried.chunks(TRIED_AT_ONCE) {
            let loss = ops::no_grad(|| dataset.loss(model, batch, false))?;
            sum += batch.len() as f32 * loss.mean().to_dtype(candle_core::DType::F32)?.to_scalar::<f32>()?;
        }
        Ok(sum / (tried.len() as f32) < (model.labels().len() as f32).ln())
    }
}

/// With stand-ins for classes a classifier loads, and can then say what the data lacks. A decoder ignores them.
fn for_new_head(options: LoadOptions, Survey { task, classes, .. }: Survey) -> LoadOptions {
    let stand_ins = || vec!["0".to_owned(), "1".to_owned()];
    LoadOptions { task_of_data: task, labels: Some(classes.unwrap_or_else(stand_ins)), ..options }
}
