//! Containers pass the visitor on. Sequences and tuples add an index to the path, and maps a key.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt::Debug;
use std::sync::{Mutex, PoisonError, RwLock};

use super::Duplicate;
use super::{Conventions, LoraModel, Visitor, VisitorMut};
use crate::capture::Captured;
use crate::error::{Error, Result};

fn duplicates<'a, T: LoraModel + 'static, C: FromIterator<T>>(items: impl IntoIterator<Item = &'a T>) -> Option<C> {
    items.into_iter().map(|item| Duplicate::of(item).map(|copy| *copy)).collect()
}

macro_rules! pointers {
    ($({$($generics:tt)*} $pointer:ty { $($extra:tt)* })*) => {$(
        impl<$($generics)*> LoraModel for $pointer {
            fn visit(&self, visitor: &mut Visitor<'_>) -> Result<()> {
                T::visit(self, visitor)
            }

            fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) -> Result<()> {
                T::visit_mut(self, visitor)
            }

            fn conventions(&self) -> Conventions {
                T::conventions(self)
            }

            $($extra)*
        }
    )*};
}

pointers! {
    {T: LoraModel + ?Sized} &mut T {}
    {T: LoraModel, A} Captured<T, A> {}
    {T: LoraModel + ?Sized} Box<T> {
        fn __duplicate(&self) -> Option<Duplicate> where Self: 'static {
            Duplicate::of(&**self).map(Duplicate::new)
        }
    }
}

impl<T: LoraModel + ?Sized> LoraModel for &T {
    fn visit(&self, visitor: &mut Visitor<'_>) -> Result<()> {
        T::visit(self, visitor)
    }

    fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) -> Result<()> {
        if visitor.changes_inside(*self)? {
            visitor.refuse("is only borrowed, so its layers cannot be changed; own it, or borrow it mutably");
        }
        Ok(())
    }

    fn conventions(&self) -> Conventions {
        T::conventions(self)
    }
}

impl<T: LoraModel> LoraModel for Option<T> {
    fn visit(&self, visitor: &mut Visitor<'_>) -> Result<()> {
        self.as_ref().map_or(Ok(()), |value| value.visit(visitor))
    }

    fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) -> Result<()> {
        let Some(value) = self else { return Ok(()) };
        value.visit_mut(visitor)?;
        if visitor.is_cache(value)? {
            *self = None;
        }
        Ok(())
    }

    fn conventions(&self) -> Conventions {
        self.as_ref().map(T::conventions).unwrap_or_default()
    }

    fn __duplicate(&self) -> Option<Duplicate>
    where
        Self: 'static,
    {
        duplicates(self).map(|mut copies: Vec<T>| Duplicate::new(copies.pop()))
    }
}

macro_rules! sequences {
    ($({$($generics:tt)*} $sequence:ty, $from_vec:expr;)*) => {$(
        impl<T: LoraModel, $($generics)*> LoraModel for $sequence {
            fn visit(&self, visitor: &mut Visitor<'_>) -> Result<()> {
                self.iter().enumerate().try_for_each(|(index, item)| visitor.field(&index.to_string(), item))
            }

            fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) -> Result<()> {
                self.iter_mut().enumerate().try_for_each(|(index, item)| visitor.field(&index.to_string(), item))
            }

            fn __duplicate(&self) -> Option<Duplicate> where Self: 'static {
                duplicates::<T, Vec<T>>(self).and_then($from_vec).map(Duplicate::boxed::<Self>)
            }
        }
    )*};
}

sequences! {
    {} Vec<T>, |items| Some(Box::new(items));
    {} VecDeque<T>, |items| Some(Box::new(items.into()));
    {} [T], |items| Some(items.into_boxed_slice());
    {const N: usize} [T; N], |items| items.try_into().ok();
}

/// Sorted by name, so that nothing depends on a hash map's order. A string key loses its quotes.
fn by_name<'a, K: Debug + 'a, V>(entries: impl Iterator<Item = (&'a K, V)>) -> Vec<(String, V)> {
    let name = |key: &K| format!("{key:?}").trim_matches(['"', '\'']).to_owned();
    let mut entries: Vec<_> = entries.map(|(key, value)| (name(key), value)).collect();
    entries.sort_by(|left, right| left.0.cmp(&right.0));
    entries
}

macro_rules! maps {
    ($({$($generics:tt)*} $map:ty;)*) => {$(
        impl<V: LoraModel, $($generics)*> LoraModel for $map {
            fn visit(&self, visitor: &mut Visitor<'_>) -> Result<()> {
                by_name(self.iter()).into_iter().try_for_each(|(name, value)| visitor.field(&name, value))
            }

            fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) -> Result<()> {
                by_name(self.iter_mut()).into_iter().try_for_each(|(name, value)| visitor.field(&name, value))
            }
        }
    )*};
}

maps! {
    {K: Debug, S} HashMap<K, V, S>;
    {K: Debug} BTreeMap<K, V>;
}

macro_rules! tuples {
    ($(($($index:tt $item:ident),+))*) => {$(
        impl<$($item: LoraModel),+> LoraModel for ($($item,)+) {
            fn visit(&self, visitor: &mut Visitor<'_>) -> Result<()> {
                $(visitor.field(stringify!($index), &self.$index)?;)+
                Ok(())
            }

            fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) -> Result<()> {
                $(visitor.field(stringify!($index), &mut self.$index)?;)+
                Ok(())
            }

            fn __duplicate(&self) -> Option<Duplicate> where Self: 'static {
                Some(Duplicate::new(($(*Duplicate::of(&self.$index)?,)+)))
            }
        }
    )*};
}

tuples! {
    (0 A)
    (0 A, 1 B)
    (0 A, 1 B, 2 C)
    (0 A, 1 B, 2 C, 3 D)
    (0 A, 1 B, 2 C, 3 D, 4 E)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G, 7 H)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G, 7 H, 8 I)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G, 7 H, 8 I, 9 J)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G, 7 H, 8 I, 9 J, 10 K)
    (0 A, 1 B, 2 C, 3 D, 4 E, 5 F, 6 G, 7 H, 8 I, 9 J, 10 K, 11 L)
}

macro_rules! locks {
    ($($lock:ident.$read:ident),*) => {$(
        impl<T: LoraModel + ?Sized> LoraModel for $lock<T> {
            fn visit(&self, visitor: &mut Visitor<'_>) -> Result<()> {
                T::visit(&self.$read().unwrap_or_else(PoisonError::into_inner), visitor)
            }

            fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) -> Result<()> {
                self.get_mut().unwrap_or_else(PoisonError::into_inner).visit_mut(visitor)
            }

            fn conventions(&self) -> Conventions {
                self.$read().unwrap_or_else(PoisonError::into_inner).conventions()
            }
        }
    )*};
}

locks!(Mutex.lock, RwLock.read);

impl<T: LoraModel + ?Sized> LoraModel for RefCell<T> {
    fn visit(&self, visitor: &mut Visitor<'_>) -> Result<()> {
        let in_use = |_| Error::invalid(format!("{} is mutably borrowed; release it first", visitor.path()));
        let value = self.try_borrow().map_err(in_use)?;
        T::visit(&value, visitor)
    }

    fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) -> Result<()> {
        self.get_mut().visit_mut(visitor)
    }

    fn conventions(&self) -> Conventions {
        self.try_borrow().map(|value| value.conventions()).unwrap_or_default()
    }
}
