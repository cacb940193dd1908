//! Adapters on small models of a user's own: injecting, training, switching, merging, saving and loading.

mod bad_files;
mod caches;
mod checkpointing;
mod common;
mod custom;
mod first_batch;
mod gradients;
mod heads;
mod inject;
mod load;
mod manual;
mod merge;
mod named;
mod naming;
mod other_tools;
mod parity;
mod rows;
mod save;
mod sharing;
mod training;
