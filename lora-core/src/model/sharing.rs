//! Layers behind `Arc` and `Rc`: copied on write, and kept as one for all the fields of a model that share them.

use std::any::Any;
use std::rc::Rc;
use std::sync::Arc;

use super::{Conventions, LoraModel, Visitor, VisitorMut};
use crate::error::Result;

/// A clone of a value whose type need not be known to be `Clone`, or even `Sized`.
pub struct Duplicate(Box<dyn Any>);

impl Duplicate {
    pub(super) fn new<T: 'static>(value: T) -> Self {
        Self::boxed(Box::new(value))
    }

    pub(super) fn boxed<T: ?Sized + 'static>(value: Box<T>) -> Self {
        Self(Box::new(value))
    }

    pub(super) fn of<T: LoraModel + ?Sized + 'static>(value: &T) -> Option<Box<T>> {
        value.__duplicate()?.0.downcast().ok().map(|value| *value)
    }
}

/// Method lookup on `&DuplicateProbe` finds [`ByClone`] if the type is `Clone`, and else [`NotClone`].
pub struct DuplicateProbe<'a, T: ?Sized>(pub &'a T);

/// The first choice of a [`DuplicateProbe`].
pub trait ByClone {
    /// Clones the value.
    fn duplicate(&self) -> Option<Duplicate>;
}

impl<T: Clone + 'static> ByClone for DuplicateProbe<'_, T> {
    fn duplicate(&self) -> Option<Duplicate> {
        Some(Duplicate::new(self.0.clone()))
    }
}

/// The fallback of a [`DuplicateProbe`].
pub trait NotClone {
    /// Says that there is no way to clone the value.
    fn duplicate(&self) -> Option<Duplicate> {
        None
    }
}

impl<T: ?Sized> NotClone for &DuplicateProbe<'_, T> {}

/// The method of `LoraModel` that lets a shared value be copied on write where it is `Clone`.
#[doc(hidden)]
#[macro_export]
macro_rules! __duplicate_if_clone {
    () => {
        fn __duplicate(&self) -> ::core::option::Option<$crate::__private::Duplicate>
        where
            Self: 'static,
        {
            #[allow(unused_imports)]
            use $crate::__private::{ByClone as _, NotClone as _};
            (&$crate::__private::DuplicateProbe(self)).duplicate()
        }
    };
}

macro_rules! shared {
    ($($pointer:ident),*) => {$(
        impl<T: LoraModel + ?Sized + 'static> LoraModel for $pointer<T> {
            fn visit(&self, visitor: &mut Visitor<'_>) -> Result<()> {
                (**self).visit(visitor)
            }

            fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) -> Result<()> {
                if !visitor.changes_inside(&**self)? {
                    return Ok(());
                }
                let address = $pointer::as_ptr(self).addr();
                if let Some(copy) = visitor.copies.get(&address).and_then(|copy| copy.downcast_ref::<Self>()) {
                    *self = copy.clone();
                } else if let Some(unique) = $pointer::get_mut(self) {
                    unique.visit_mut(visitor)?;
                } else if let Some(mut copy) = Duplicate::of(&**self) {
                    copy.visit_mut(visitor)?;
                    *self = copy.into();
                    visitor.copies.insert(address, Box::new(self.clone()));
                } else {
                    visitor.refuse(concat!(
                        "is shared through an ", stringify!($pointer), " and cannot be cloned, so its layers cannot be ",
                        "changed; make it a struct that derives Clone, or mark the field #[lora(skip)]",
                    ));
                }
                Ok(())
            }

            fn conventions(&self) -> Conventions {
                (**self).conventions()
            }

            crate::__duplicate_if_clone!();
        }
    )*};
}

shared!(Arc, Rc);
