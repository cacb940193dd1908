//! The `adapter` module.
