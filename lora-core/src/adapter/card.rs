//! The model card: a README whose front matter the Hugging Face hub reads.

use std::path::Path;

use super::CARD_FILE;
use crate::atomic;
use crate::checkpoint::{HubId, read_text};
use crate::config::{LoraConfig, Names};
use crate::error::Result;

const MARK: &str = "<!-- Rewritten at each save. Delete this line to keep your edits. -->";
const LISTED_NAMES: usize = 50;

/// A table under a heading. Its values may be anyone's text.
#[derive(Debug, Clone)]
pub(crate) struct Section {
    pub(crate) heading: &'static str,
    pub(crate) rows: Vec<(String, String)>,
}

impl Section {
    pub(crate) fn new(heading: &'static str, rows: impl IntoIterator<Item = (impl ToString, impl ToString)>) -> Self {
        Self { heading, rows: rows.into_iter().map(|(name, value)| (name.to_string(), value.to_string())).collect() }
    }

    fn markdown(&self) -> String {
        let rows: String =
            self.rows.iter().map(|(name, value)| format!("| {} | {} |\n", escaped(name), literal(value))).collect();
        format!("\n## {}\n\n| | |\n|---|---|\n{rows}", self.heading)
    }
}

/// Whether `path` is a card that a save wrote, and nobody has made their own.
pub(crate) fn is_card(path: &Path) -> bool {
    read_text(path).is_ok_and(|text| text.contains(MARK))
}

/// How a card, which is published, names a model or a data set: by its hub id, or else without its folders.
pub(crate) fn public_name(location: &str) -> String {
    let without_split = location.rsplit_once(':').map_or(location, |(named, _)| named);
    let is_local = [location, without_split].iter().any(|path| Path::new(path).exists());
    if !is_local && HubId::parse(without_split).is_some() && !location.contains('\\') {
        return location.to_owned();
    }
    let is_unnamed = Path::new(location).file_name().is_none();
    let whole = Path::new(location).canonicalize().ok().filter(|_| is_unnamed);
    let location = whole.as_ref().map_or(location.into(), |path| path.to_string_lossy());
    location.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or_default().to_owned()
}

/// Writes the card, unless the folder has a README of someone's own.
pub(super) fn write(
    folder: &Path,
    (config, snippet): (&LoraConfig, &str),
    parameters: usize,
    sections: &[Section],
) -> Result<()> {
    let path = folder.join(CARD_FILE);
    if path.exists() && !is_card(&path) {
        return Ok(());
    }
    let sections: String = sections.iter().filter(|section| !section.rows.is_empty()).map(Section::markdown).collect();
    atomic::write(
        &path,
        format!("---\n{}---\n{MARK}\n\n{}{snippet}{sections}", front_matter(config), body(config, parameters)),
    )
}

fn front_matter(config: &LoraConfig) -> String {
    // The hub rejects a card whose base is not one of its ids.
    let base =
        config.base_and_revision().map(|(base, _)| base).filter(|base| is_hub_id(base) && !Path::new(base).exists());
    let mut lines = vec!["library_name: peft".to_owned()];
    lines.extend(base.map(|base| format!("base_model: \"{base}\"\nbase_model_relation: adapter")));
    let pipeline = match config.task_type.as_deref() {
        Some("CAUSAL_LM" | "SEQ_2_SEQ_LM") => Some("text-generation"),
        Some("SEQ_CLS") => Some("text-classification"),
        Some("TOKEN_CLS") => Some("token-classification"),
        Some("QUESTION_ANS") => Some("question-answering"),
        Some("FEATURE_EXTRACTION") => Some("feature-extraction"),
        _ => None,
    };
    lines.extend(pipeline.map(|pipeline| format!("pipeline_tag: {pipeline}")));
    lines.push("tags:\n- lora\n- candle\n".to_owned());
    lines.join("\n")
}

fn is_hub_id(name: &str) -> bool {
    let is_word = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric()) && is_simple(part) && !part.contains(' ')
    };
    name.split('/').count() <= 2 && name.split('/').all(is_word)
}

fn body(config: &LoraConfig, parameters: usize) -> String {
    let method = match (config.dora, config.rslora) {
        (true, true) => "Rank-stabilised DoRA",
        (true, false) => "DoRA",
        (false, true) => "Rank-stabilised LoRA",
        (false, false) => "LoRA",
    };
    let varies = |patterns: usize| if patterns > 0 { ", other in some layers" } else { "" };
    let targets = match &config.targets {
        Some(Names::List(names)) => list(names),
        Some(Names::Regex(regex)) => literal(regex),
        None => String::new(),
    };
    let facts = [
        ("Base model", config.base_model.as_deref().map(|base| literal(&public_name(base))).unwrap_or_default()),
        ("Rank", format!("{}{}", config.rank, varies(config.rank_pattern.len()))),
        ("Alpha", format!("{}{}", config.alpha, varies(config.alpha_pattern.len()))),
        ("Dropout", config.dropout.map(|dropout| dropout.to_string()).unwrap_or_default()),
        ("Targets", targets),
        ("Saved whole", list(&config.modules_to_save)),
        ("Labels, in order", list(&config.labels)),
        ("Parameters", parameters.to_string()),
    ];
    let rows = facts.iter().filter(|(_, value)| !value.is_empty());
    let table: String = rows.map(|(name, value)| format!("| {name} | {value} |\n")).collect();
    let classifier = if config.labels.is_empty() { String::new() } else { classifier_usage(config) };
    format!(
        "# {method} adapter\n\n| Setting | Value |\n|---|---|\n{table}\n\
         Load it onto the base model in Python with `PeftModel.from_pretrained(model, folder)`, or in Rust with\n\
         lora-core's `model.load_adapter(folder)`.\n{classifier}"
    )
}

/// PEFT's config has no place for the classes, and transformers needs them to build the head.
fn classifier_usage(config: &LoraConfig) -> String {
    let task = match config.task_type.as_deref() {
        Some("SEQ_CLS") => "SequenceClassification",
        Some("TOKEN_CLS") => "TokenClassification",
        Some("QUESTION_ANS") => "QuestionAnswering",
        _ => "ImageClassification",
    };
    format!(
        r#"
The base needs this adapter's classes first, which are in its weights file:

```python
import json
from peft import PeftConfig, PeftModel
from safetensors import safe_open
from transformers import AutoModelFor{task}

config = PeftConfig.from_pretrained(folder)
labels = json.loads(safe_open(f"{{folder}}/adapter_model.safetensors", "pt").metadata()["labels"])
base = AutoModelFor{task}.from_pretrained(
    config.base_model_name_or_path,
    revision=config.revision or "main",
    id2label=dict(enumerate(labels)),
    label2id={{label: row for row, label in enumerate(labels)}},
    ignore_mismatched_sizes=True,
    dtype="float32",
)
model = PeftModel.from_pretrained(base, folder)
```
"#
    )
}

fn list(names: &[String]) -> String {
    let mut shown: Vec<_> = names.iter().take(LISTED_NAMES).map(|name| literal(name)).collect();
    if names.len() > LISTED_NAMES {
        shown.push(format!("and {} more", names.len() - LISTED_NAMES));
    }
    shown.join(", ")
}

fn is_simple(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|character| character.is_ascii_alphanumeric() || "-_./ ".contains(character))
}

/// Someone's text, in a form that neither Markdown nor HTML acts on.
fn literal(text: &str) -> String {
    if is_simple(text) { format!("`{text}`") } else { escaped(text) }
}

fn escaped(text: &str) -> String {
    let escape = |character: char| match character {
        _ if character.is_alphanumeric() || matches!(character, ',' | '-') => character.to_string(),
        _ if character.is_control() || character.is_whitespace() => " ".to_owned(),
        _ => format!("&#{};", u32::from(character)),
    };
    text.chars().map(escape).collect()
}
