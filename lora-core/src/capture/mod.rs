//! Values that remember how they were built.

use std::fmt;
use std::ops::{Deref, DerefMut};

use candle_core::{Module, Tensor};

use crate::error::Result;

/// A value that can make a fresh version of itself.
///
/// Every [`Captured`] value can. If a `#[capture]` constructor returns a type that implements this itself, that way
/// takes precedence over running the constructor, wherever the return type is concrete or bounded by `Reinit`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not know how it was built",
    label = "neither captured nor `Reinit`",
    note = "put `#[capture]` on its constructor, or implement `Reinit` for it"
)]
pub trait Reinit: Sized {
    /// A fresh value, as this one was when it was new.
    fn reinit(&self) -> Result<Self>;
}

/// A fresh version of `value`, which is either [`Captured`] or implements [`Reinit`] itself.
pub fn reinit<T: Reinit>(value: &T) -> Result<T> {
    value.reinit()
}

/// A `T` from a `#[capture]` constructor, together with the arguments `A` that it was given. It derefs to the `T`.
///
/// The arguments are clones, so shared handles stay shared: a `VarBuilder` over a `VarMap` gives the same variables
/// again, with whatever values they hold by then.
///
/// ```
/// use lora_core::prelude::*;
///
/// #[capture]
/// fn repeat(word: &str, times: usize) -> String {
///     word.repeat(times)
/// }
///
/// let mut text = repeat("ab", 2);
/// text.push('!');
/// assert_eq!(*text.reinit()?, "abab");
/// assert_eq!(*text.reinit_with(|args| args.times = 3)?, "ababab");
/// assert_eq!(format!("{:?}", text.args()), r#"RepeatArgs { word: "ab", times: 2 }"#);
/// # Ok::<(), lora_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Captured<T, A> {
    value: T,
    args: A,
    constructor: Rebuild<A, T>,
    own_way: Option<Rebuild<T, T>>,
}

/// Makes a `T` from what was kept.
pub(crate) type Rebuild<From, T> = fn(&From) -> Result<T>;

impl<T, A> Captured<T, A> {
    pub(crate) fn new(value: T, args: A, constructor: Rebuild<A, T>, own_way: Option<Rebuild<T, T>>) -> Self {
        Self { value, args, constructor, own_way }
    }

    /// The constructor's arguments, each a field under its own name.
    pub fn args(&self) -> &A {
        &self.args
    }

    /// The value alone.
    pub fn into_inner(self) -> T {
        self.value
    }
}

impl<T, A: Clone> Captured<T, A> {
    /// Runs the constructor again, or the value's own [`Reinit`] if it has one.
    ///
    /// A constructor's error that does not convert to [`Error`](crate::Error) is returned as its message.
    pub fn reinit(&self) -> Result<Self> {
        match self.own_way {
            Some(own_way) => Ok(Self { value: own_way(&self.value)?, args: self.args.clone(), ..*self }),
            None => self.reinit_with(|_| {}),
        }
    }

    /// Runs the constructor on a copy of the arguments that `change` has edited. The result remembers that copy.
    ///
    /// The constructor runs even if the value has its own [`Reinit`], which could not see the change.
    pub fn reinit_with(&self, change: impl FnOnce(&mut A)) -> Result<Self> {
        let mut args = self.args.clone();
        change(&mut args);
        Ok(Self { value: (self.constructor)(&args)?, args, ..*self })
    }
}

#[diagnostic::do_not_recommend]
impl<T, A: Clone> Reinit for Captured<T, A> {
    fn reinit(&self) -> Result<Self> {
        Captured::reinit(self)
    }
}

impl<T, A> Deref for Captured<T, A> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T, A> DerefMut for Captured<T, A> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T: Module, A> Module for Captured<T, A> {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        self.value.forward(x)
    }
}

impl<T: fmt::Debug, A: fmt::Debug> fmt::Debug for Captured<T, A> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Captured").field("value", &self.value).field("args", &self.args).finish()
    }
}

impl<T: fmt::Display, A> fmt::Display for Captured<T, A> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(formatter)
    }
}
