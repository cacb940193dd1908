//! What compiling a template, or rendering one chat, may take.

use crate::setting::CHAT_TEMPLATE;
use std::fmt;

/// Of processor time, so that a busy or suspended machine fails no template.
pub(super) const SECONDS: u8 = 5;
pub(super) const MEMORY_BYTES: usize = 512 << 20;
pub(super) const STACK_BYTES: usize = 2 << 20;
/// The result outlives the rendering, in the caller's own memory.
pub(super) const TEXT_BYTES: usize = 32 << 20;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Limit {
    Time,
    Memory,
    Stack,
    Text,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Failure {
    Overrun(Limit),
    /// Mostly the template's own error.
    Other(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let passed = match self {
            Self::Other(why) => return formatter.write_str(why),
            Self::Overrun(Limit::Time) => format!("it ran past the limit of {SECONDS} seconds"),
            Self::Overrun(Limit::Memory) => format!("it grew past the limit of {} MiB of memory", MEMORY_BYTES >> 20),
            Self::Overrun(Limit::Stack) => format!("it nests past the limit of {} MiB of stack", STACK_BYTES >> 20),
            Self::Overrun(Limit::Text) => format!("its text grew past the limit of {} MiB", TEXT_BYTES >> 20),
        };
        write!(formatter, "{passed}; pass another with {CHAT_TEMPLATE} FILE")
    }
}
