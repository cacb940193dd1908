//! Reading data, generating text and exporting GGUF.

mod bad_input;
mod chat;
mod classify;
mod formats;
mod generate;
mod gguf;
mod images;
mod mutation;
mod records;
mod support;

use lora_models as _;
