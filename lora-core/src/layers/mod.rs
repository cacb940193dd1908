//! The `layers` module.
