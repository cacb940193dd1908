//! What a merged folder says of its head.

use serde_json::{Map, Value, json};

use super::head::Head;
use super::recipe::{Pooling, Recipe};
use crate::checkpoint::{Checkpoint, SENTENCE_FILES};
use crate::config::{USAGE_IN_CONFIG, Usage};
use crate::error::Result;
use crate::model::heads::OUTPUT_HEAD;
use crate::network::{Model, Task};

const TOKENIZER_SETTINGS: &str = "tokenizer_config.json";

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

/// The files that the folder needs beside the usual ones, or in their place.
pub(crate) fn further_files(model: &Model, checkpoint: &Checkpoint) -> Result<Vec<(String, Vec<u8>)>> {
    let Task::Embedder(_) = model.task() else { return Ok(Vec::new()) };
    let (recipe, mut files) = (Recipe::read(checkpoint)?, Vec::new());
    for name in &recipe.files {
        files.extend(checkpoint.bytes(name)?.map(|bytes| (name.clone(), bytes)));
    }
    let mut add = |name: &str, content: Value| files.push((name.to_owned(), format!("{content:#}\n").into()));
    // Without these, the folder would be taken for a model that writes text.
    if recipe.files.is_empty() && model.facts().conventions.unused.iter().any(|path| path == OUTPUT_HEAD) {
        let module = |index: usize, path, kind| json!({"idx": index, "name": index.to_string(), "path": path, "type": format!("sentence_transformers.models.{kind}")});
        add(SENTENCE_FILES[0], json!([module(0, "", "Transformer"), module(1, "1_Pooling", "Pooling")]));
        let size = ["hidden_size", "n_embd"].into_iter().find_map(|key| checkpoint.setting::<usize>(key).ok()?);
        let is_last = recipe.poolings == [Pooling::Last];
        let pooling = json!({"word_embedding_dimension": size, "pooling_mode_mean_tokens": !is_last, "pooling_mode_lasttoken": is_last});
        add("1_Pooling/config.json", pooling);
    }
    // sentence-transformers pads its batches.
    if let Some(mut settings) =
        checkpoint.json(TOKENIZER_SETTINGS)?.filter(|it| it["pad_token"].is_null() && !it["eos_token"].is_null())
    {
        settings["pad_token"] = settings["eos_token"].clone();
        add(TOKENIZER_SETTINGS, settings);
    }
    Ok(files)
}
