//! The trainer, as a library and through the command.

mod annotate;
mod answers;
mod arithmetic;
mod asking;
mod bad_input;
mod classifiers;
mod command;
mod declared;
mod decoders;
mod defaults;
mod distillation;
mod evaluation;
mod exporting;
mod gguf;
mod heads;
mod held_out;
mod inputs;
mod inspect;
#[cfg(unix)]
mod killed;
mod machines;
#[cfg(feature = "mpi")]
mod mpi;
mod objectives;
mod optimizer;
#[cfg(unix)]
mod outputs;
mod precision;
mod prompt_format;
mod qa;
mod recovery;
#[cfg(unix)]
mod replacing;
mod report;
mod results;
mod retrieval;
mod run_file;
mod saving;
mod seeing;
mod serving;
mod spec;
mod state;
mod sweep;
mod tags;
mod tasks;
mod terminal;
mod toy;
