//! Checkpoints, the registry and the built-in models.

mod detection;
mod files;
mod heads;
mod hub;
mod merged;
mod own_architecture;
mod parity;
mod registry;
mod running;
mod settings;
mod support;
