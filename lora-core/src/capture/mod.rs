//! The `capture` module.
