//! Tables of settings. One row makes a field, its method, its flag, its key of `run.toml`, and its part in the resume check
//! and the model card.

use std::ffi::OsString;

use super::Setting;
use super::value::{Kind, unescaped};

/// What a row can say of its setting. With no rule, it must be the same when a run is resumed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Rule {
    /// It is not compared when a run is resumed, though what it makes of the tokens or the tensors is.
    MayChange,
    /// It says what to do this once, and not what the run is. So it is neither compared nor stored.
    Once,
    /// Commands that only score lack it.
    InTraining,
    /// A value that was derived for it is derived again when one of these changes.
    Follows(&'static [&'static str]),
    /// Giving it takes the place of this other one.
    Replaces(&'static str),
    /// Commas part its values.
    Commas,
    /// Its values may start with a dash.
    AnyText,
    /// `\n` and `\t` stand for those characters.
    Escapes,
    NotNegative,
    AtLeastOne,
    StepsOrShare,
    NeedsHeldOut,
    NeedsFolder,
}

#[derive(Debug, Clone)]
pub(crate) struct Row {
    /// Its key in `run.toml`.
    pub(crate) name: String,
    pub(crate) heading: &'static str,
    pub(crate) help: String,
    /// What help calls its value.
    pub(crate) value_name: &'static str,
    pub(crate) kind: Kind,
    pub(crate) is_list: bool,
    pub(crate) rules: &'static [Rule],
    /// Says why some words are no value of its type.
    pub(crate) check: fn(&[OsString]) -> Result<(), String>,
}

impl Row {
    pub(crate) fn setting(&'static self) -> Setting {
        Setting::new(&self.name)
    }

    pub(crate) fn has(&self, rule: Rule) -> bool {
        self.rules.contains(&rule)
    }

    pub(crate) fn is_compared(&self) -> bool {
        !self.has(Rule::MayChange) && !self.has(Rule::Once)
    }

    /// The words that `typed` stands for.
    fn meant(&self, typed: &[OsString]) -> Vec<OsString> {
        let meant = |word: &OsString| match word.to_str() {
            Some(text) if self.has(Rule::Commas) => text.split(',').map(Into::into).collect(),
            Some(text) if self.has(Rule::Escapes) => vec![unescaped(text).into()],
            _ => vec![word.clone()],
        };
        typed.iter().flat_map(meant).collect()
    }
}

/// A struct whose fields are settings.
pub(crate) trait Table: Default {
    fn rows() -> &'static [Row];

    /// Those of each row's value, in their order.
    fn words(&self) -> Vec<Vec<OsString>>;

    fn set(&mut self, row: &Row, words: &[OsString]) -> Result<(), String>;

    /// With the values for which `typed` has any words.
    fn filled(mut self, typed: impl Fn(&Row) -> Vec<OsString>) -> Result<Self, (Setting, String)> {
        for (row, words) in Self::rows().iter().map(|row| (row, row.meant(&typed(row)))).filter(|it| !it.1.is_empty()) {
            self.set(row, &words).map_err(|why| (row.setting(), format!("is wrong: {why}")))?;
        }
        Ok(self)
    }

    /// Each setting that has a value, with that in one text.
    fn values(&self) -> Vec<(&'static Row, String)> {
        let text = |words: Vec<OsString>| words.join(",".as_ref() as &std::ffi::OsStr).to_string_lossy().into_owned();
        Self::rows().iter().zip(self.words()).filter(|it| !it.1.is_empty()).map(|(row, it)| (row, text(it))).collect()
    }
}

/// Declares a [`Table`]. A row is `field(argument) "VALUE": Type = default, [rules];` below its help.
///
/// With an argument, it is also a method of the type after `set by`, in which the table is at the path in brackets.
macro_rules! settings {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $table:ident, set by $owner:ident $path:tt {
            $($(#[$of_other:meta])* $other_visibility:vis $other:ident: $other_type:ty,)*
        }
        $($heading:literal {$(
            $(#[doc = $doc:literal])+
            $name:ident $argument:tt $value_name:literal: $stored:ty = $default:expr, [$($rule:expr),*];
        )*})*
    ) => {
        $(#[$attribute])*
        #[derive(Debug, Clone)]
        $visibility struct $table {
            $($(pub(crate) $name: $stored,)*)*
            $($(#[$of_other])* $other_visibility $other: $other_type,)*
        }

        impl Default for $table {
            fn default() -> Self {
                Self { $($($name: $default,)*)* $($other: Default::default(),)* }
            }
        }

        $($($crate::setting::settings! { @method $owner $path [$($doc)+] $name $argument $stored })*)*

        impl $crate::setting::Table for $table {
            fn rows() -> &'static [$crate::setting::Row] {
                use std::sync::LazyLock;

                use $crate::setting::{Row, Rule::*, Value};

                static ROWS: LazyLock<Vec<Row>> = LazyLock::new(|| vec![$($(Row {
                    name: stringify!($name).replace('_', "-"),
                    heading: $heading,
                    help: concat!($($doc),+).trim().to_owned(),
                    value_name: $value_name,
                    kind: <$stored as Value>::KIND,
                    is_list: <$stored as Value>::IS_LIST,
                    rules: &[$($rule),*],
                    check: |words| <$stored as Value>::read(words).map(drop),
                },)*)*]);
                &ROWS
            }

            fn words(&self) -> Vec<Vec<std::ffi::OsString>> {
                vec![$($($crate::setting::Value::words(&self.$name),)*)*]
            }

            fn set(&mut self, row: &$crate::setting::Row, words: &[std::ffi::OsString]) -> Result<(), String> {
                match &*row.name.replace('-', "_") {
                    $($(stringify!($name) => self.$name = $crate::setting::Value::read(words)?,)*)*
                    _ => {}
                }
                Ok(())
            }
        }
    };
    (@method $owner:ident $path:tt $docs:tt $name:ident () $stored:ty) => {};
    (@method $owner:ident [$($path:tt)*] [$($doc:literal)+] $name:ident ($argument:ident: $given:ty) $stored:ty) => {
        impl $owner {
            $(#[doc = $doc])+
            #[allow(clippy::useless_conversion, reason = "only some rows convert")]
            pub fn $name(mut self, $argument: $given) -> Self {
                let given: <$stored as $crate::setting::Value>::Given = $argument.into();
                self $($path)*.$name = given.into();
                self
            }
        }
    };
}
pub(crate) use settings;
