//! The `convert` module.
