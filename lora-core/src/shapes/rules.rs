//! The rules for one leaf and the wording of errors, shared by specs and `#[shapes]`.

use std::fmt::{self, Display};

use crate::error::{Error, Result};

/// How many names an error lists.
const LISTED: usize = 24;

/// What one dimension or integer must be.
#[derive(Clone, Copy)]
pub enum Size<'a> {
    /// Anything.
    Free,
    /// This number.
    Fixed(i128),
    /// The same wherever the name appears.
    Named(&'a str),
}

impl Size<'_> {
    /// [`Size::Fixed`], from any type of integer.
    pub fn fixed(size: impl TryInto<i128>) -> Self {
        Self::Fixed(size.try_into().unwrap_or(i128::MAX))
    }
}

impl Display for Size<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Free => formatter.write_str("_"),
            Self::Fixed(size) => size.fmt(formatter),
            Self::Named(name) => name.fmt(formatter),
        }
    }
}

/// Remembers the named dimensions.
pub(crate) trait Ledger {
    type Place: Display;

    /// The size that `name` first had, and where. That is this one if the name is new.
    fn first_seen(&mut self, name: &str, size: i128, place: &Self::Place) -> Option<&(i128, Self::Place)>;
}

pub(crate) fn check_tensor<L: Ledger>(ledger: &mut L, place: &L::Place, dims: &[usize], spec: &[Size]) -> Result<()> {
    if dims.len() != spec.len() {
        let spec: Vec<_> = spec.iter().map(Size::to_string).collect();
        return Err(Error::Shape(format!("{place}: the shape is {dims:?}, but must be [{}]", spec.join(", "))));
    }
    dims.iter().zip(spec).enumerate().try_for_each(|(axis, (&size, &spec))| {
        check_size(ledger, place, format_args!("dimension {axis}"), size as i128, spec)
    })
}

pub(crate) fn check_integer<L: Ledger>(ledger: &mut L, place: &L::Place, value: i128, spec: Size) -> Result<()> {
    check_size(ledger, place, format_args!("the value"), value, spec)
}

fn check_size<L: Ledger>(ledger: &mut L, place: &L::Place, what: fmt::Arguments, size: i128, spec: Size) -> Result<()> {
    let clash = match spec {
        Size::Fixed(fixed) if fixed != size => format!("must be {fixed}"),
        Size::Named(name) => match ledger.first_seen(name, size, place) {
            Some((first, origin)) if *first != size => format!("{name} = {first} from {origin}"),
            _ => return Ok(()),
        },
        _ => return Ok(()),
    };
    Err(Error::Shape(format!("{place}: {what} is {size}, but {clash}")))
}

pub(crate) fn too_short(place: &dyn Display, needed: usize, length: usize) -> Error {
    Error::Shape(format!("{place}: the spec needs a length of at least {needed}, but the length is {length}"))
}

/// The spec names a key, field or argument (the `noun`) that the value lacks.
pub(crate) fn missing(place: &dyn Display, noun: &str, name: &str, present: &[&str]) -> Error {
    Error::Shape(format!("{place}: no {noun} {name:?} (found {})", listed(present)))
}

pub(crate) fn listed(names: &[&str]) -> String {
    let shown: Vec<_> = names.iter().take(LISTED).map(|name| format!("{name:?}")).collect();
    match names.len() {
        0 => "none".to_owned(),
        1..=LISTED => shown.join(", "),
        count => format!("{} and {} more", shown.join(", "), count - LISTED),
    }
}
