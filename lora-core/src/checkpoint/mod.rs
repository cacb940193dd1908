//! A model's files, on disk or on the Hugging Face hub.
//!
//! Opening a [`Checkpoint`] reads only its config and the names and shapes of its tensors. The weights are downloaded
//! and read when a model asks for them.

mod from_gguf;
mod gguf;
mod header;
#[cfg(feature = "hub")]
mod hub;
mod hub_id;
mod names;
mod options;
mod pickle;
mod preprocessor;
mod safetensors;
mod source;
mod stored;
mod tensor_file;
mod torch;
mod var_builder;
mod weights;

pub(crate) use self::from_gguf::gguf_adapter_refusal;
pub(crate) use self::gguf::read_tokenizer as read_gguf_tokenizer;
pub(crate) use self::header::TensorInfo;
#[cfg(feature = "hub")]
pub(crate) use self::hub::Repository;
pub(crate) use self::hub_id::HubId;
pub(crate) use self::names::{
    ADAPTER_CONFIG, ADAPTER_FILES, CARD_FILE, MESSAGE_TOKENS, MODEL_SETTINGS, SENTENCE_FILES, TEMPLATE_FILE,
    TOKENIZER_FILES, TOOL_TEMPLATE, VOCABULARIES,
};
pub use self::options::LoadOptions;
pub use self::preprocessor::Preprocessor;
pub(crate) use self::preprocessor::with_image_settings;
pub(crate) use self::safetensors::{save_tensors, stream_tensors};
pub(crate) use self::source::{Source, read_bytes, read_json, read_text};
pub(crate) use self::stored::Purpose;
pub(crate) use self::tensor_file::TensorFile;
pub use self::weights::Checkpoint;
