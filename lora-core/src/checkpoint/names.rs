//! The names of a model's files.

use std::path::{Component, Path};

/// The file by which a folder is an adapter's, and no model's.
pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
/// The files that an adapter may be read from.
pub(crate) const ADAPTER_FILES: [&str; 3] = ["adapter_model.safetensors", "adapter_model.bin", ADAPTER_CONFIG];
pub(crate) const CARD_FILE: &str = "README.md";

/// By preference.
pub(super) const WEIGHT_FILES: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];

/// The settings beside `config.json`.
pub(crate) const MODEL_SETTINGS: [&str; 3] =
    ["generation_config.json", "preprocessor_config.json", "processor_config.json"];

/// What sentence-transformers saves beside a model.
pub(crate) const SENTENCE_FILES: [&str; 3] =
    ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"];

/// The key of `tokenizer_config.json` that lists the special tokens which a user added for messages to have.
pub(crate) const MESSAGE_TOKENS: &str = "lora_message_tokens";

pub(crate) const TEMPLATE_FILE: &str = "chat_template.jinja";
pub(crate) const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

/// The files that a tokenizer's vocabulary may be in, by preference.
pub(crate) const VOCABULARIES: [&str; 4] = ["tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"];

/// The files that make up a tokenizer, in all the forms that transformers reads.
pub(crate) const TOKENIZER_FILES: [&str; 11] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    TEMPLATE_FILE,
    TOOL_TEMPLATE,
    "chat_template.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
];

/// Whether joining `name` to a folder gives a path below that folder, on every platform.
pub(super) fn stays_inside(name: &str) -> bool {
    !name.is_empty()
        && !name.contains(['\\', ':', '\0'])
        && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}
