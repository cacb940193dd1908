//! The macros of `lora-core`.
