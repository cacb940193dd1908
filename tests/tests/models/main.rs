//! Checkpoints, the registry and the built-in models.

mod detection;
mod families;
mod files;
mod foreign;
mod heads;
mod hub;
mod merged;
mod mock_hub;
mod own_architecture;
mod parity;
mod plain;
mod registry;
mod running;
mod settings;
mod shared_prefixes;
mod support;
mod tokens;
