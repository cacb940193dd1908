//! What the table of settings can say about a setting, and the checks that follow.

use super::amount::Amount;
use crate::error::{Error, Result};
use crate::setting::{EVAL_DATA, EVAL_SPLIT};
use crate::train::schedule::Schedule;

/// With no rule, a setting must be the same when a run is resumed. It is recorded unless it has its default, so adding
/// one leaves older states valid.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rule {
    /// Recorded even at its default, as the first format of the state has it.
    AlwaysRecorded,
    /// A run may be resumed with another value.
    MayChange,
    NotNegative,
    AtLeastOne,
    StepsOrShare,
    NeedsHeldOut,
    NeedsFolder,
}

/// One setting of one trainer.
pub(super) struct Setting {
    /// As its flag spells it.
    pub(super) name: String,
    pub(super) value: Option<String>,
    pub(super) is_default: bool,
    pub(super) rules: &'static [Rule],
}

impl Setting {
    /// What a saved run holds of it.
    pub(super) fn recorded(&self) -> Option<&String> {
        let is_recorded =
            !self.rules.contains(&Rule::MayChange) && (!self.is_default || self.rules.contains(&Rule::AlwaysRecorded));
        self.value.as_ref().filter(|_| is_recorded)
    }

    pub(super) fn check(&self, has_held_out: bool, has_folder: bool) -> Result<()> {
        let Some(value) = self.value.as_ref().filter(|_| !self.is_default) else { return Ok(()) };
        let fault = self.rules.iter().find_map(|rule| match rule {
            Rule::NotNegative if !value.parse().is_ok_and(|number: f64| number.is_finite() && number >= 0.0) => {
                Some(format!("is {value}; it must be a number, 0 or more"))
            }
            Rule::AtLeastOne if value == "0" => Some("is 0; it must be at least 1".to_owned()),
            Rule::StepsOrShare if value.parse().is_ok_and(|number: f64| number > 1.0 && number.fract() != 0.0) => {
                Some(format!("is {value}; it must be a whole number of steps, or a share below 1"))
            }
            Rule::NeedsHeldOut if !has_held_out => {
                let fix = format!("pass {EVAL_DATA} or {EVAL_SPLIT} (in Rust, call `train_with_eval`)");
                Some(format!("needs held-out examples; {fix}"))
            }
            Rule::NeedsFolder if !has_folder => Some("needs a folder; set `out`".to_owned()),
            _ => None,
        });
        fault.map_or(Ok(()), |fault| Err(Error::invalid(format!("{} {fault}", self.name))))
    }
}

/// A type that a setting can have. Saved runs hold its text, so that must not change.
pub(super) trait Value {
    /// What its flag takes.
    type Given;

    fn text(&self) -> Option<String>;
}

macro_rules! shown_as_they_display {
    ($($type:ty),*) => {$(
        impl Value for $type {
            type Given = Self;

            fn text(&self) -> Option<String> {
                Some(self.to_string())
            }
        }
    )*};
}
shown_as_they_display!(bool, usize, u64, f64);

impl Value for Amount {
    type Given = Self;

    fn text(&self) -> Option<String> {
        self.0.text()
    }
}

impl Value for Schedule {
    type Given = Self;

    fn text(&self) -> Option<String> {
        Some(self.name().to_owned())
    }
}

impl<T: Value> Value for Option<T> {
    type Given = T;

    fn text(&self) -> Option<String> {
        self.as_ref()?.text()
    }
}
