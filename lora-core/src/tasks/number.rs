//! A setting that a task or an objective declares.

use crate::error::{Error, Result};
use crate::setting::Setting;

/// A number that the user may set, by a flag or a key of `run.toml` with its name.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Number {
    pub(crate) setting: Setting,
    pub(crate) default: f64,
    pub(crate) help: &'static str,
    pub(super) range: Range,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Range {
    Any,
    Positive,
    NotNegative,
    Whole(usize, usize),
}

impl Number {
    /// Any finite number. An infinite `default` stands for none.
    pub const fn new(name: &'static str, default: f64, help: &'static str) -> Self {
        Self { setting: Setting::new(name), default, help, range: Range::Any }
    }

    /// Takes only numbers above zero.
    pub const fn positive(self) -> Self {
        Self { range: Range::Positive, ..self }
    }

    /// Takes zero too.
    pub const fn not_negative(self) -> Self {
        Self { range: Range::NotNegative, ..self }
    }

    /// Takes only whole numbers from `least` to `most`.
    pub const fn whole(self, least: usize, most: usize) -> Self {
        Self { range: Range::Whole(least, most), ..self }
    }

    pub(super) fn checked(&self, value: f64) -> Result<f64> {
        let (fits, expected) = match self.range {
            Range::Any => (true, "a finite number".to_owned()),
            Range::Positive => (value > 0.0, "above 0".to_owned()),
            Range::NotNegative => (value >= 0.0, "0 or more".to_owned()),
            Range::Whole(least, most) => (
                value.fract() == 0.0 && (least as f64..=most as f64).contains(&value),
                if most == usize::MAX { format!("at least {least}") } else { format!("from {least} to {most}") }
                    + if value.fract() == 0.0 { "" } else { " and whole" },
            ),
        };
        match fits && value.is_finite() {
            true => Ok(value),
            false => Err(Error::setting(self.setting, format!("must be {expected}, not {value}"))),
        }
    }
}
