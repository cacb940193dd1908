//! Merged folders.
