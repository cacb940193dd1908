//! The one error type of the crate.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use crate::setting::Setting;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. It converts to and from [`candle_core::Error`], so `?` works in either kind of function.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A tensor operation failed.
    #[error(transparent)]
    Candle(candle_core::Error),
    /// A file could not be read or written.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What the operating system reported.
        cause: std::io::Error,
    },
    /// A file's content is wrong or unsupported.
    #[error("{}{}: {message}", path.display(), line.map(|line| format!(":{line}")).unwrap_or_default())]
    #[non_exhaustive]
    File {
        /// The file or folder.
        path: PathBuf,
        /// The line, counted from 1, where there is one to name.
        line: Option<usize>,
        /// The cause and the fix.
        message: String,
    },
    /// No registered architecture recognises a checkpoint.
    #[error("{0}")]
    UnsupportedModel(String),
    /// A value does not match its shape spec.
    #[error("{0}")]
    Shape(String),
    /// One setting has a wrong value.
    #[error("{setting} {fault}")]
    #[non_exhaustive]
    Setting {
        /// Which one.
        setting: Setting,
        /// What is wrong with it, in words that follow its name.
        fault: String,
    },
    /// A prompt does not fit the model's context.
    #[error("{0}")]
    TooLong(String),
    /// Training made a loss, a gradient or a weight infinite or NaN.
    #[error("{0}")]
    Diverged(String),
    /// Anything else about the arguments is wrong.
    #[error("{0}")]
    Invalid(String),
}

impl Error {
    /// An error about the value of one setting, as in `Error::setting(BETA, "must be above 0")`.
    pub fn setting(setting: Setting, fault: impl Display) -> Self {
        Self::Setting { setting, fault: fault.to_string() }
    }

    /// An error about the arguments. Say what is wrong and how to fix it.
    pub fn invalid(message: impl Display) -> Self {
        Self::Invalid(message.to_string())
    }

    /// An error about the content of the file at `path`.
    pub fn file(path: impl AsRef<Path>, message: impl Display) -> Self {
        Self::File { path: path.as_ref().to_owned(), line: None, message: message.to_string() }
    }

    pub(crate) fn at_line(path: impl AsRef<Path>, line: usize, message: impl Display) -> Self {
        Self::File { path: path.as_ref().to_owned(), line: Some(line), message: message.to_string() }
    }

    pub(crate) fn io(path: impl AsRef<Path>, cause: std::io::Error) -> Self {
        Self::Io { path: path.as_ref().to_owned(), cause }
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::Candle(error)
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(error) => error,
            other => Self::Msg(other.to_string()),
        }
    }
}
