//! Further tasks. Each is all in its own file or folder.

mod qa;
mod reward;
