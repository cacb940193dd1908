//! Which task a checkpoint is loaded for.

use super::head::named_heads;
use crate::checkpoint::{Checkpoint, SENTENCE_FILES};
use crate::config::TaskName;
use crate::error::{Error, Result};
use crate::registry::Loader;

/// The task of the checkpoint's own head, as its config tells it.
pub(crate) fn task_of_checkpoint(checkpoint: &Checkpoint) -> Result<Option<TaskName>> {
    let classes: Vec<String> = checkpoint.setting("architectures")?.unwrap_or_default();
    let is_for = |task: &str| classes.iter().any(|class| class.ends_with(task));
    let named = checkpoint.setting::<serde_json::Map<String, serde_json::Value>>("id2label").ok().flatten();
    let problem_type: Option<String> = checkpoint.setting("problem_type")?;
    let own =
        checkpoint.usage().and_then(|usage| usage.task?.parse().ok()).filter(|task: &TaskName| *task != task.like());
    let by_class =
        named_heads().into_iter().find(|(_, head)| !head.class_suffix.is_empty() && is_for(head.class_suffix));
    Ok(match problem_type.as_deref() {
        _ if own.is_some() => own,
        // Classes, labels and numbers share one class.
        _ if let Some((task, _)) = by_class.filter(|&(task, _)| task != TaskName::Classify) => Some(task),
        Some("multi_label_classification") => Some(TaskName::MultiLabel),
        Some("regression") => Some(TaskName::Regress),
        None | Some("single_label_classification") if !is_for("Classification") => None,
        None | Some("single_label_classification") => {
            let has_one_logit = is_for("ForSequenceClassification") && named.is_some_and(|names| names.len() == 1);
            Some(if has_one_logit { TaskName::Regress } else { TaskName::Classify })
        }
        Some(other) => return Err(checkpoint.setting_error("problem_type", format!("{other:?} is not supported"))),
    })
}

impl Loader {
    /// What an encoder is to be built for: the task of the options or the adapter, or else of the data, or else the
    /// one that the checkpoint was made for. For a task of another crate, it is the built-in one with such a head.
    pub fn task(&self) -> Result<TaskName> {
        match self.stated_task()? {
            Some(task) => Ok(task.like()),
            None if self.checkpoint().file(SENTENCE_FILES[0])?.is_some() => Ok(TaskName::Embed),
            None => Ok(TaskName::Classify),
        }
    }

    /// Whether a decoder is to [embed texts](Self::decoder_embedder).
    pub fn wants_embeddings(&self) -> bool {
        self.task().is_ok_and(|task| task == TaskName::Embed)
    }

    /// Whether a decoder is to write text. If not, its head is [`score`](Self::score), unless it is to embed texts.
    pub fn wants_text(&self) -> Result<bool> {
        Ok(self.options.task.is_none()
            && !self.wants_embeddings()
            && !self.options.has_labelled_texts
            && task_of_checkpoint(self.checkpoint())?.is_none())
    }

    /// The task that the last layer is for.
    pub(super) fn head_task(&self) -> Result<TaskName> {
        Ok(self.stated_task()?.unwrap_or(TaskName::Classify))
    }

    fn stated_task(&self) -> Result<Option<TaskName>> {
        let options = &self.options;
        let of_data = || options.task_of_data.clone().map_err(Error::invalid);
        let of_labels = options.labels.as_ref().map(|_| TaskName::Classify);
        match options.task.map_or_else(of_data, |task| Ok(Some(task)))?.or(of_labels) {
            None => task_of_checkpoint(self.checkpoint()),
            task => Ok(task),
        }
    }
}
