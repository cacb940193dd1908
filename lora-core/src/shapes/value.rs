//! Trees of values, and their structure without the leaves.

use candle_core::Tensor;

use crate::error::{Error, Result};

/// A tree of tensors and integers, to be checked against a [`Spec`](super::Spec).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Value {
    /// A leaf that is absent, or that no spec can describe.
    None,
    /// A tensor.
    Tensor(Tensor),
    /// A tensor of which only the shape is known, such as one that is still in its file.
    Shape(Vec<usize>),
    /// An integer.
    Int(i64),
    /// Values by position.
    Sequence(Vec<Value>),
    /// Values by key, in this order.
    Map(Vec<(String, Value)>),
    /// Values by field name, in this order.
    Object(Vec<(String, Value)>),
}

impl Value {
    /// A tensor of which only the shape is known.
    pub fn shape(dims: impl AsRef<[usize]>) -> Self {
        Self::Shape(dims.as_ref().to_vec())
    }

    /// Values by position.
    pub fn sequence(elements: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        Self::Sequence(elements.into_iter().map(Into::into).collect())
    }

    /// Values by key.
    pub fn map(entries: impl IntoIterator<Item = (impl Into<String>, impl Into<Self>)>) -> Self {
        Self::Map(named(entries))
    }

    /// Values by field name.
    pub fn object(fields: impl IntoIterator<Item = (impl Into<String>, impl Into<Self>)>) -> Self {
        Self::Object(named(fields))
    }

    pub(super) fn kind(&self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Tensor(_) | Self::Shape(_) => "a tensor",
            Self::Int(_) => "an integer",
            Self::Sequence(_) => "a sequence",
            Self::Map(_) => "a map",
            Self::Object(_) => "an object",
        }
    }
}

pub(super) fn named<T>(entries: impl IntoIterator<Item = (impl Into<String>, impl Into<T>)>) -> Vec<(String, T)> {
    entries.into_iter().map(|(name, entry)| (name.into(), entry.into())).collect()
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<&Tensor> for Value {
    fn from(tensor: &Tensor) -> Self {
        Self::Tensor(tensor.clone())
    }
}

impl From<i64> for Value {
    fn from(integer: i64) -> Self {
        Self::Int(integer)
    }
}

/// A [`Value`] with its leaves taken out.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Structure {
    /// Where a leaf was.
    Leaf,
    /// A sequence.
    Sequence(Vec<Structure>),
    /// A map.
    Map(Vec<(String, Structure)>),
    /// An object.
    Object(Vec<(String, Structure)>),
}

impl Structure {
    /// Puts `leaves` back into a tree, in order. There must be exactly as many as were taken out.
    pub fn rebuild(&self, leaves: impl IntoIterator<Item = Value>) -> Result<Value> {
        let mut leaves = leaves.into_iter();
        match (self.fill(&mut leaves), leaves.next()) {
            (Some(value), None) => Ok(value),
            (Some(_), Some(_)) => Err(Error::Shape("there are more leaves than the structure has places".to_owned())),
            (None, _) => Err(Error::Shape("there are fewer leaves than the structure has places".to_owned())),
        }
    }

    fn fill(&self, leaves: &mut impl Iterator<Item = Value>) -> Option<Value> {
        let mut fill_named = |entries: &[(String, Self)]| -> Option<_> {
            entries.iter().map(|(name, entry)| Some((name.clone(), entry.fill(leaves)?))).collect()
        };
        match self {
            Self::Map(entries) => fill_named(entries).map(Value::Map),
            Self::Object(fields) => fill_named(fields).map(Value::Object),
            Self::Sequence(elements) => {
                elements.iter().map(|element| element.fill(leaves)).collect::<Option<_>>().map(Value::Sequence)
            }
            Self::Leaf => leaves.next(),
        }
    }
}
