//! What a merged folder says of its head.

use serde_json::{Map, Value, json};

use super::head::Head;
use super::recipe::Recipe;
use crate::checkpoint::Checkpoint;
use crate::config::{USAGE_IN_CONFIG, Usage};
use crate::error::Result;
use crate::network::{Model, Task};

/// Records how it is asked, its classes and transformers' class.
pub(crate) fn record_in_config(model: &Model, usage: &Usage, config: &mut Map<String, Value>) {
    let task = model.task_name().filter(|&task| task != task.like()).map(|task| task.to_string());
    let usage = Usage { task: usage.task.clone().or(task), ..usage.clone().without_objective() };
    config.shift_remove(USAGE_IN_CONFIG);
    config.extend((usage != Usage::default()).then(|| (USAGE_IN_CONFIG.to_owned(), json!(usage))));
    let Some(task) = model.task_name() else { return };
    let head = match model.task() {
        Task::Embedder(_) => return,
        Task::ImageClassifier(_) => Head::IMAGE_CLASSES,
        _ => task.head(),
    };
    let labels = model.labels();
    let numbered = || labels.iter().enumerate();
    config.insert("id2label".to_owned(), numbered().map(|(id, label)| (id.to_string(), json!(label))).collect());
    config.insert("label2id".to_owned(), numbered().map(|(id, label)| (label.clone(), json!(id))).collect());
    config.retain(|key, _| !["num_labels", "_num_labels", "problem_type"].contains(&key.as_str()));
    config.extend(head.problem_type.map(|problem_type| ("problem_type".to_owned(), problem_type.into())));
    if let Some(Value::String(class)) = config.get_mut("architectures").and_then(|classes| classes.get_mut(0)) {
        let family = class
            .rsplit_once("For")
            .map_or_else(|| class.trim_end_matches("Model").trim_end_matches("LMHead"), |(family, _)| family);
        *class = format!("{family}{}", head.class_suffix);
    }
}

/// The checkpoint's files that the folder needs beside the usual ones.
pub(crate) fn further_files(model: &Model, checkpoint: &Checkpoint) -> Result<Vec<String>> {
    Ok(if let Task::Embedder(_) = model.task() { Recipe::read(checkpoint)?.files } else { Vec::new() })
}
