//! The `data` module.
