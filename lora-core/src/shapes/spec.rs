//! What a value must look like.

use super::rules::Size;

/// One dimension of a tensor spec. A number converts to a fixed one, and a string to a named one.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dim {
    /// Exactly this size.
    Fixed(usize),
    /// The same size wherever the name appears.
    Named(String),
    /// Any size.
    Free,
}

impl Dim {
    /// The same size wherever the name appears.
    pub fn named(name: impl Into<String>) -> Self {
        Self::Named(name.into())
    }

    pub(super) fn size(&self) -> Size<'_> {
        match self {
            Self::Fixed(size) => Size::fixed(*size),
            Self::Named(name) => Size::Named(name),
            Self::Free => Size::Free,
        }
    }
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        Self::Fixed(size)
    }
}

impl From<&str> for Dim {
    fn from(name: &str) -> Self {
        Self::named(name)
    }
}

/// What a [`Value`](super::Value) must look like. Whatever a spec leaves out may be anything.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Spec {
    /// Anything. For a container, each of its leaves gets this.
    #[default]
    None,
    /// A tensor with these dimensions.
    Tensor(Vec<Dim>),
    /// This integer.
    Int(i64),
    /// An integer that agrees with the dimensions and integers of the same name.
    NamedInt(String),
    /// A sequence that starts with these. It may be longer than its spec, never shorter.
    Sequence(Vec<Spec>),
    /// A map with at least these keys, in any order.
    Map(Vec<(String, Spec)>),
    /// An object with at least these fields, in any order.
    Object(Vec<(String, Spec)>),
}

impl Spec {
    /// A tensor with these dimensions.
    pub fn tensor(dims: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        Self::Tensor(dims.into_iter().map(Into::into).collect())
    }

    /// An integer that agrees with the dimensions and integers of the same name.
    pub fn named_int(name: impl Into<String>) -> Self {
        Self::NamedInt(name.into())
    }

    /// A sequence that starts with these.
    pub fn sequence(elements: impl IntoIterator<Item = Self>) -> Self {
        Self::Sequence(elements.into_iter().collect())
    }

    /// A map with at least these keys.
    pub fn map(entries: impl IntoIterator<Item = (impl Into<String>, Self)>) -> Self {
        Self::Map(super::value::named(entries))
    }

    /// An object with at least these fields.
    pub fn object(fields: impl IntoIterator<Item = (impl Into<String>, Self)>) -> Self {
        Self::Object(super::value::named(fields))
    }

    pub(super) fn kind(&self) -> &'static str {
        match self {
            Self::None => "anything",
            Self::Tensor(_) => "a tensor",
            Self::Int(_) | Self::NamedInt(_) => "an integer",
            Self::Sequence(_) => "a sequence",
            Self::Map(_) => "a map",
            Self::Object(_) => "an object",
        }
    }
}
