//! A record on its way to a file, with each value as it was written.

use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};

use crate::error::{Error, Result};

/// Named values as JSON text, since a parsed number forgets whether it was `1.5` or `1.50`.
#[derive(Debug, Clone, Default)]
pub(crate) struct Row(pub(super) Vec<(String, Box<RawValue>)>);

impl Row {
    pub(crate) fn new(fields: impl IntoIterator<Item = (impl ToString, impl Serialize)>) -> Result<Self> {
        let fields = fields.into_iter().map(|(name, value)| Ok((name.to_string(), to_raw_value(&value)?)));
        fields.collect::<serde_json::Result<_>>().map(Self).map_err(Error::invalid)
    }

    pub(crate) fn get(&self, name: &str) -> Option<&RawValue> {
        self.0.iter().find(|(own, _)| own == name).map(|(_, value)| &**value)
    }

    /// This record with the fields of `result`. One of its own of such a name stays, with `given_` before that.
    pub(crate) fn joined(mut self, result: Self) -> Self {
        for position in 0..self.0.len() {
            let mut name = self.0[position].0.clone();
            while result.get(&name).is_some() || (name != self.0[position].0 && self.get(&name).is_some()) {
                name.insert_str(0, "given_");
            }
            self.0[position].0 = name;
        }
        self.0.extend(result.0);
        self
    }
}

impl Serialize for Row {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

impl<'de> Deserialize<'de> for Row {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Row {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some(field) = fields.next_entry()? {
            self.0.push(field);
        }
        Ok(self)
    }
}
