//! A setting's value as words, which is how flags, `run.toml` and saved runs hold it.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

/// What one word of a value is.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Kind {
    /// `true`, or no word at all.
    Switch,
    Number,
    Text,
    Path,
    OneOf(fn() -> Vec<&'static str>),
}

/// A type that is one word. Saved runs hold that word, so it must not change.
pub(crate) trait Word: Sized {
    const KIND: Kind;

    fn parse(word: &OsStr) -> Result<Self, String>;
    fn word(&self) -> OsString;
}

macro_rules! words_as_they_display {
    ($($type:ty: $kind:ident),*) => {$(
        impl Word for $type {
            const KIND: Kind = Kind::$kind;

            fn parse(word: &OsStr) -> Result<Self, String> {
                word.to_str().ok_or("it is not UTF-8")?.parse().map_err(|cause| format!("{cause}"))
            }

            fn word(&self) -> OsString {
                self.to_string().into()
            }
        }
    )*};
}
words_as_they_display!(usize: Number, u64: Number, f32: Number, f64: Number, String: Text);

impl Word for PathBuf {
    const KIND: Kind = Kind::Path;

    fn parse(word: &OsStr) -> Result<Self, String> {
        if word.is_empty() { Err("it is empty".to_owned()) } else { Ok(word.into()) }
    }

    fn word(&self) -> OsString {
        self.into()
    }
}

/// A type with a few values, each of which has a name.
pub(crate) trait Choice: PartialEq + Sized {
    fn all() -> Vec<(&'static str, Self)>;
}

impl<C: Choice> Word for C {
    const KIND: Kind = Kind::OneOf(|| C::all().into_iter().map(|(name, _)| name).collect());

    fn parse(word: &OsStr) -> Result<Self, String> {
        let (found, others): (Vec<_>, Vec<_>) = C::all().into_iter().partition(|(name, _)| word == *name);
        match <[_; 1]>::try_from(found) {
            Ok([(_, only)]) => Ok(only),
            Err(none) if none.is_empty() => {
                Err(format!("expected one of {}", Vec::from_iter(others.iter().map(|(name, _)| *name)).join(", ")))
            }
            Err(_) => Err("two declarations have this id; give one another".to_owned()),
        }
    }

    fn word(&self) -> OsString {
        C::all().into_iter().find(|(_, value)| value == self).map(|(name, _)| name.into()).unwrap_or_default()
    }
}

/// A type that a setting can have. One that is off, absent or empty has no words.
pub(crate) trait Value: Sized {
    /// What its method takes.
    type Given;

    const KIND: Kind;
    const IS_LIST: bool = false;

    fn read(words: &[OsString]) -> Result<Self, String>;
    fn words(&self) -> Vec<OsString>;
}

impl<W: Word> Value for W {
    type Given = W;

    const KIND: Kind = W::KIND;

    fn read(words: &[OsString]) -> Result<Self, String> {
        if let [only] = words { W::parse(only) } else { Err("it takes one value".to_owned()) }
    }

    fn words(&self) -> Vec<OsString> {
        vec![self.word()]
    }
}

impl<W: Word> Value for Option<W> {
    type Given = W;

    const KIND: Kind = W::KIND;

    fn read(words: &[OsString]) -> Result<Self, String> {
        <W as Value>::read(words).map(Some)
    }

    fn words(&self) -> Vec<OsString> {
        self.iter().map(W::word).collect()
    }
}

impl<W: Word> Value for Vec<W> {
    type Given = Self;

    const KIND: Kind = W::KIND;
    const IS_LIST: bool = true;

    fn read(words: &[OsString]) -> Result<Self, String> {
        words.iter().map(|word| W::parse(word)).collect()
    }

    fn words(&self) -> Vec<OsString> {
        self.iter().map(W::word).collect()
    }
}

impl Value for bool {
    type Given = Self;

    const KIND: Kind = Kind::Switch;

    fn read(words: &[OsString]) -> Result<Self, String> {
        Ok(!words.is_empty())
    }

    fn words(&self) -> Vec<OsString> {
        Vec::from_iter(self.then(|| "true".into()))
    }
}

/// `text` with `\n` and `\t` as those characters, which are hard to type in a shell.
pub(crate) fn unescaped(text: &str) -> String {
    Vec::from_iter(text.split(r"\\").map(|part| part.replace(r"\n", "\n").replace(r"\t", "\t"))).join("\\")
}
