//! For `#[shapes]`: the rules of [`crate::shapes`], with everything on the stack.

use std::borrow::Borrow;
use std::collections::{BTreeMap, HashMap};
use std::fmt::{self, Display};
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use candle_core::{Tensor, Var};

use crate::error::{Error, Result};
use crate::shapes::rules::{self, Ledger, Size};

/// How many levels of lists an error's path shows.
const DEPTH: usize = 4;

/// An argument, and the indices that lead to an element of it.
#[derive(Clone, Copy)]
pub struct Place {
    argument: &'static str,
    indices: [Option<usize>; DEPTH],
}

impl Place {
    fn new(argument: &'static str) -> Self {
        Self { argument, indices: [None; DEPTH] }
    }

    fn at(mut self, index: usize) -> Self {
        if let Some(free) = self.indices.iter_mut().find(|slot| slot.is_none()) {
            *free = Some(index);
        }
        self
    }
}

impl Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.argument)?;
        self.indices.iter().flatten().try_for_each(|index| write!(formatter, "[{index}]"))
    }
}

/// The named dimensions of one call, each with its size and where that was first seen.
pub struct Slots<const N: usize>([(&'static str, Option<(i128, Place)>); N]);

pub fn check_shapes<const N: usize>(
    names: [&'static str; N],
    check: impl FnOnce(&mut Slots<N>) -> Result<()>,
) -> Result<()> {
    check(&mut Slots(names.map(|name| (name, None))))
}

impl<const N: usize> Ledger for Slots<N> {
    type Place = Place;

    fn first_seen(&mut self, name: &str, size: i128, place: &Place) -> Option<&(i128, Place)> {
        let (_, slot) = self.0.iter_mut().find(|(known, _)| *known == name)?;
        Some(slot.get_or_insert((size, *place)))
    }
}

impl<const N: usize> Slots<N> {
    pub fn tensors(
        &mut self,
        argument: &'static str,
        value: &(impl Holds<Tensor> + ?Sized),
        spec: &[Size],
    ) -> Result<()> {
        value.each(Place::new(argument), &mut |place, tensor| rules::check_tensor(self, &place, tensor.dims(), spec))
    }

    pub fn integers(&mut self, argument: &'static str, value: &(impl Holds<i128> + ?Sized), spec: Size) -> Result<()> {
        value.each(Place::new(argument), &mut |place, integer| rules::check_integer(self, &place, *integer, spec))
    }
}

type Check<'a, Leaf> = &'a mut dyn FnMut(Place, &Leaf) -> Result<()>;

/// A tensor or an integer, or any number of them.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not the kind of value that its spec describes",
    label = "wrong kind of spec",
    note = "`x = [batch, 3]` describes a tensor and `n = batch` an integer, or each one in an `Option`, slice or `Vec`",
    note = "pick a part of anything else by its path, as in `batch.ids = [..]` or `inputs[\"ids\"] = [..]`"
)]
pub trait Holds<Leaf> {
    fn each(&self, place: Place, check: Check<Leaf>) -> Result<()>;
}

macro_rules! holds {
    ($(
        impl[$($generics:tt)*] $leaf:ty, for $holder:ty => |$self:ident, $place:ident, $check:ident| $body:expr;
    )*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Holds<$leaf> for $holder {
            fn each(&$self, $place: Place, $check: Check<$leaf>) -> Result<()> {
                $body
            }
        }
    )*};
}

holds! {
    impl[] Tensor, for Tensor => |self, place, check| check(place, self);
    impl[] Tensor, for Var => |self, place, check| check(place, self);
    impl[L, T: Holds<L> + ?Sized] L, for &T => |self, place, check| T::each(self, place, check);
    impl[L, T: Holds<L> + ?Sized] L, for &mut T => |self, place, check| T::each(self, place, check);
    impl[L, T: Holds<L> + ?Sized] L, for Box<T> => |self, place, check| T::each(self, place, check);
    impl[L, T: Holds<L> + ?Sized] L, for Arc<T> => |self, place, check| T::each(self, place, check);
    impl[L, T: Holds<L>] L, for Option<T> => |self, place, check| self.iter().try_for_each(|it| it.each(place, check));
    impl[L, T: Holds<L>] L, for Vec<T> => |self, place, check| self[..].each(place, check);
    impl[L, T: Holds<L>, const N: usize] L, for [T; N] => |self, place, check| self[..].each(place, check);
    impl[L, T: Holds<L>] L, for [T] => |self, place, check| {
        self.iter().enumerate().try_for_each(|(index, element)| element.each(place.at(index), check))
    };
}

macro_rules! integers {
    ($($integer:ty)*) => {
        holds! { $(impl[] i128, for $integer => |self, place, check| check(place, &(*self as i128));)* }
    };
}

integers!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize);

/// A list or a map, whose missing element is an error instead of a panic.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be indexed by `{Index}` in a shape spec",
    label = "not a list or a map",
    note = "`xs[0]` picks from a slice, array or `Vec`, `inputs[\"ids\"]` from a map, and `pair.0` from a tuple"
)]
pub trait Indexed<Index> {
    type Element;

    fn element(&self, index: Index, place: &str) -> Result<&Self::Element>;
}

macro_rules! indexed {
    ($(
        impl[$($generics:tt)*] $key:ty, for $holder:ty, $element:ty
            => |$self:ident, $index:ident, $place:ident| $body:expr;
    )*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Indexed<$key> for $holder {
            type Element = $element;

            fn element(&$self, $index: $key, $place: &str) -> Result<&$element> {
                $body
            }
        }
    )*};
}

indexed! {
    impl[I, T: Indexed<I> + ?Sized] I, for &T, T::Element => |self, index, place| T::element(self, index, place);
    impl[I, T: Indexed<I> + ?Sized] I, for &mut T, T::Element => |self, index, place| T::element(self, index, place);
    impl[T] usize, for Vec<T>, T => |self, index, place| self[..].element(index, place);
    impl[T, const N: usize] usize, for [T; N], T => |self, index, place| self[..].element(index, place);
    impl[T] usize, for [T], T => |self, index, place| {
        self.get(index).ok_or_else(|| rules::too_short(&place, index + 1, self.len()))
    };
    impl[K: Borrow<str> + Eq + Hash, T, S: BuildHasher] &str, for HashMap<K, T, S>, T => |self, key, place| {
        self.get(key).ok_or_else(|| missing_key(place, key, self.keys()))
    };
    impl[K: Borrow<str> + Ord, T] &str, for BTreeMap<K, T>, T => |self, key, place| {
        self.get(key).ok_or_else(|| missing_key(place, key, self.keys()))
    };
}

fn missing_key<'a, K: Borrow<str> + 'a>(place: &str, key: &str, keys: impl Iterator<Item = &'a K>) -> Error {
    let mut present: Vec<&str> = keys.map(Borrow::borrow).collect();
    present.sort_unstable();
    rules::missing(&place, "key", key, &present)
}

/// What a function with `#[shapes]` returns.
#[diagnostic::on_unimplemented(
    message = "`#[shapes]` cannot report a wrong shape through `{Self}`",
    label = "cannot hold a `lora_core::Error`",
    note = "return a `Result` whose error converts from `lora_core::Error`, such as candle's"
)]
pub trait Fallible {
    fn failure(error: Error) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T, E: From<Error>> Fallible for Result<T, E> {
    fn failure(error: Error) -> Self {
        Err(error.into())
    }
}
