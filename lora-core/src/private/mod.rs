//! The `private` module.
