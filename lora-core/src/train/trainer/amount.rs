//! A setting that is a whole number as a rule, but may be a fraction.

use std::ffi::{OsStr, OsString};

use crate::setting::{Kind, Word};

/// A whole number, or a fraction that is rounded up to whole steps.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Amount(pub(super) f64);

impl Amount {
    /// This many times `count`, rounded up. 0.1 times 30 is 3, though not in floating point.
    pub(crate) fn times(self, count: usize) -> usize {
        (self.0 * count as f64 * (1.0 - 4.0 * f64::EPSILON)).ceil() as usize
    }

    /// Below 1 it is a share of `total`, and else a count.
    pub(crate) fn out_of(self, total: usize) -> usize {
        if self.0 < 1.0 { self.times(total) } else { self.0 as usize }
    }
}

impl From<usize> for Amount {
    fn from(count: usize) -> Self {
        Self(count as f64)
    }
}

impl From<i32> for Amount {
    fn from(count: i32) -> Self {
        Self(count.into())
    }
}

impl From<f64> for Amount {
    fn from(number: f64) -> Self {
        Self(number)
    }
}

impl From<Amount> for f64 {
    fn from(amount: Amount) -> Self {
        amount.0
    }
}

impl Word for Amount {
    const KIND: Kind = Kind::Number;

    fn parse(word: &OsStr) -> Result<Self, String> {
        f64::parse(word).map(Self)
    }

    fn word(&self) -> OsString {
        self.0.word()
    }
}
