//! For `#[capture]`.

use std::fmt::{self, Debug, Display};
use std::marker::PhantomData;
use std::ops::Deref;

use crate::capture::{Captured, Rebuild, Reinit};
use crate::error::Error;

pub fn captured<T, A>(value: T, args: A, constructor: Rebuild<A, T>, own_way: Option<Rebuild<T, T>>) -> Captured<T, A> {
    Captured::new(value, args, constructor, own_way)
}

/// `Clone`, with an error that speaks of capturing.
#[diagnostic::on_unimplemented(
    message = "an argument of type `{Self}` cannot be kept for `reinit`",
    label = "not `Clone`",
    note = "make the type `Clone`, or pass it in an `Arc`"
)]
pub trait Keep: Sized {
    fn keep(&self) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T: Clone> Keep for T {
    fn keep(&self) -> T {
        self.clone()
    }
}

/// A type's own [`Reinit`], if it has one.
pub struct OwnWay<T>(NoOwnWay<T>);
pub struct NoOwnWay<T>(PhantomData<T>);

impl<T> OwnWay<T> {
    pub fn of(_value: &T) -> Self {
        Self(NoOwnWay(PhantomData))
    }
}

impl<T: Reinit> OwnWay<T> {
    pub fn reinit(&self) -> Option<Rebuild<T, T>> {
        Some(T::reinit)
    }
}

impl<T> NoOwnWay<T> {
    pub fn reinit(&self) -> Option<Rebuild<T, T>> {
        None
    }
}

impl<T> Deref for OwnWay<T> {
    type Target = NoOwnWay<T>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// An argument as it prints: by its `Debug`, else as its type.
pub struct Shown<'a, T>(&'a T, TypeName);
pub struct TypeName(&'static str);

impl<'a, T> Shown<'a, T> {
    pub fn new(value: &'a T) -> Self {
        Self(value, TypeName(std::any::type_name::<T>()))
    }
}

impl<T: Debug> Shown<'_, T> {
    pub fn debug(&self) -> &dyn Debug {
        self.0
    }
}

impl TypeName {
    pub fn debug(&self) -> &dyn Debug {
        self
    }
}

impl Debug for TypeName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "<{}>", self.0)
    }
}

impl<T> Deref for Shown<'_, T> {
    type Target = TypeName;

    fn deref(&self) -> &TypeName {
        &self.1
    }
}

/// A constructor's error: converted if it can be, else by its `Display`, else by its `Debug`.
pub struct Failure<E>(Displayed<E>);
pub struct Displayed<E>(Debugged<E>);
pub struct Debugged<E>(E);

impl<E> Failure<E> {
    pub fn new(error: E) -> Self {
        Self(Displayed(Debugged(error)))
    }
}

impl<E: Into<Error>> Failure<E> {
    pub fn error(self) -> Error {
        self.0.0.0.into()
    }
}

impl<E: Display> Displayed<E> {
    pub fn error(&self) -> Error {
        Error::invalid(format_args!("{:#}", self.0.0))
    }
}

impl<E: Debug> Debugged<E> {
    pub fn error(&self) -> Error {
        Error::invalid(format_args!("{:?}", self.0))
    }
}

impl<E> Deref for Failure<E> {
    type Target = Displayed<E>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<E> Deref for Displayed<E> {
    type Target = Debugged<E>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
