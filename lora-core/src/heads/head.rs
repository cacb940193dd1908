//! A task's head, as the task declares it.

use std::str::FromStr;

use crate::checkpoint::Checkpoint;
use crate::config::TaskName;
use crate::error::{Error, Result};
use crate::network::Task;
use crate::setting::Choice;
use crate::terminal::{listed, quoted};

/// What a task needs on top of a model. Start from one of the constants, which every architecture knows how to build.
///
/// ```
/// # #[cfg(feature = "text")] {
/// use lora_core::declare::Head;
///
/// const SPAN: Head = Head::TAGS.outputs(2).layer(|_| Some("qa_outputs")).known_as("ForQuestionAnswering", "QUESTION_ANS");
/// # }
/// ```
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Head {
    /// The built-in task for which an architecture builds such a head. A model that writes text has none.
    pub(crate) like: Option<TaskName>,
    pub(crate) is_run_by: fn(Task<'_>) -> bool,
    /// `None` where the data's classes decide.
    pub(crate) outputs: Option<usize>,
    pub(super) layer: fn(&Checkpoint) -> Option<&'static str>,
    pub(super) class_suffix: &'static str,
    pub(super) peft_task: &'static str,
    pub(super) problem_type: Option<&'static str>,
}

impl Head {
    /// Logits for a whole text, one for each class.
    pub const CLASSES: Self = Self {
        like: Some(TaskName::Classify),
        is_run_by: |network| matches!(network, Task::TextClassifier(_)),
        outputs: None,
        layer: |_| None,
        class_suffix: "ForSequenceClassification",
        peft_task: "SEQ_CLS",
        problem_type: None,
    };
    /// The same where any number of the classes may hold.
    pub const LABELS: Self =
        Self { like: Some(TaskName::MultiLabel), problem_type: Some("multi_label_classification"), ..Self::CLASSES };
    /// One number for a whole text. A decoder gives it at the last token.
    pub const NUMBER: Self =
        Self { like: Some(TaskName::Regress), outputs: Some(1), problem_type: Some("regression"), ..Self::CLASSES };
    /// The same where that number is a logit, as a cross-encoder's is.
    pub const LOGIT: Self = Self { problem_type: None, ..Self::NUMBER };
    /// Logits for each token.
    pub const TAGS: Self = Self {
        like: Some(TaskName::Tag),
        is_run_by: |network| matches!(network, Task::Tagger(_)),
        ..Self::CLASSES.known_as("ForTokenClassification", "TOKEN_CLS")
    };
    /// No layer at all: each token's state.
    pub const STATES: Self = Self {
        like: Some(TaskName::Embed),
        is_run_by: |network| matches!(network, Task::Embedder(_)),
        ..Self::CLASSES.known_as("", "FEATURE_EXTRACTION")
    };
    pub(crate) const IMAGE_CLASSES: Self = Self {
        is_run_by: |network| matches!(network, Task::ImageClassifier(_)),
        ..Self::CLASSES.known_as("ForImageClassification", "")
    };
    const BUILT_IN: [Self; 5] = [Self::CLASSES, Self::LABELS, Self::NUMBER, Self::TAGS, Self::STATES];

    /// The model's own head over its vocabulary.
    pub(crate) const fn writing(is_run_by: fn(Task<'_>) -> bool) -> Self {
        Self { like: None, is_run_by, ..Self::CLASSES.known_as("", "") }
    }

    /// Gives it this many outputs, whatever the data.
    pub const fn outputs(self, count: usize) -> Self {
        Self { outputs: Some(count), ..self }
    }

    /// Names its layer in a checkpoint, where that is not the architecture's usual one.
    pub const fn layer(self, name: fn(&Checkpoint) -> Option<&'static str>) -> Self {
        Self { layer: name, ..self }
    }

    /// How the name of transformers' class with such a head ends, and PEFT's `task_type` for it.
    pub const fn known_as(self, class_suffix: &'static str, peft_task: &'static str) -> Self {
        Self { class_suffix, peft_task, ..self }
    }
}

/// The head of a declared task.
#[derive(Debug)]
pub struct HeadEntry(pub &'static str, pub Head);

inventory::collect!(HeadEntry);

/// Each task that has a name, with the built-in ones first.
pub(super) fn named_heads() -> Vec<(TaskName, Head)> {
    let built_in = Head::BUILT_IN.into_iter().filter_map(|head| Some((head.like?, head)));
    let declared = inventory::iter::<HeadEntry>.into_iter().map(|&HeadEntry(id, head)| (TaskName(id), head));
    let mut further = Vec::from_iter(declared.filter(|(task, head)| head.like.is_some_and(|like| like != *task)));
    further.sort_by_key(|(task, _)| task.0);
    built_in.chain(further).collect()
}

fn task_names() -> Vec<&'static str> {
    named_heads().into_iter().map(|(task, _)| task.0).collect()
}

impl TaskName {
    pub(crate) fn head(self) -> Head {
        named_heads().into_iter().find(|&(task, _)| task == self).map_or(Head::CLASSES, |(_, head)| head)
    }

    /// The built-in task whose head it has.
    pub(crate) fn like(self) -> Self {
        self.head().like.unwrap_or(self)
    }
}

impl Choice for TaskName {
    fn all() -> Vec<(&'static str, Self)> {
        task_names().into_iter().map(|id| (id, Self(id))).collect()
    }
}

impl FromStr for TaskName {
    type Err = Error;

    fn from_str(id: &str) -> Result<Self> {
        task_names().into_iter().find(|known| *known == id).map(Self).ok_or_else(|| {
            Error::invalid(format!("this program has no task {}; it has {}", quoted(id), listed(task_names())))
        })
    }
}
