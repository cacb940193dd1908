//! Reading data, generating text and exporting GGUF.

mod answers;
mod bad_input;
mod cases;
mod chat;
mod classify;
mod formats;
mod generate;
mod gguf;
mod images;
mod labels;
mod locations;
mod meaning;
mod mutation;
mod prompt_format;
mod records;
mod speech;
mod support;
mod tags;
mod targets;
mod tokenizers;
mod tools;
mod warnings;
mod workbooks;

use lora_models as _;
