//! The `shapes` module.
