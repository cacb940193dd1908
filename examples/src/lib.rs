//! Converted models.
