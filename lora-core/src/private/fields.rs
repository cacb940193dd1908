//! For `#[replace_layer_fields]`: converts the fields of a literal.

use std::any::Any;
use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// A value of type `Found` on its way into a field of `Of`, whose type was `Old` and is now `New`.
///
/// An `Old` is converted and anything else passes unchanged. A type that is still open, as that of `None`, is taken
/// to be `Old`, so inference goes as it did without the attribute. A trait such as `Into` would leave it ambiguous.
pub struct Field<Of: ?Sized, Found, Old = Found, New = Old> {
    value: Unchanged<Found>,
    convert: fn(Old) -> New,
    _owner: Owner<Of>,
}

/// In a `Cell`, since a value cannot be moved out through `Deref`.
pub struct Unchanged<T>(Cell<Option<T>>);

impl<Of: ?Sized, Found, Old, New> Field<Of, Found, Old, New> {
    pub fn new(value: Found, convert: fn(Old) -> New) -> Self {
        Self { value: Unchanged(Cell::new(Some(value))), convert, _owner: Owner::unknown() }
    }

    pub fn of(self, owner: Owner<Of>) -> Self {
        Self { _owner: owner, ..self }
    }
}

impl<Of: ?Sized, T> Field<Of, T> {
    pub fn kept(value: T) -> Self {
        Self::new(value, |value| value)
    }
}

impl<Of: ?Sized, Old, New> Field<Of, Old, Old, New> {
    pub fn finish(self) -> New {
        (self.convert)(self.value.finish())
    }
}

impl<T> Unchanged<T> {
    pub fn finish(&self) -> T {
        self.0.take().expect("the macro finishes each field once")
    }
}

impl<Of: ?Sized, Found, Old, New> Deref for Field<Of, Found, Old, New> {
    type Target = Unchanged<Found>;

    fn deref(&self) -> &Self::Target {
        &self.value
    }
}

/// Tells inference that a literal and its fields' converters belong to one type, parameters included.
pub struct Owner<T: ?Sized>(PhantomData<fn() -> *const T>);

impl<T: ?Sized> Owner<T> {
    pub fn unknown() -> Self {
        Self(PhantomData)
    }
}

impl<T> Owner<T> {
    pub fn is(self, literal: T) -> T {
        literal
    }
}

impl<T: ?Sized> Clone for Owner<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: ?Sized> Copy for Owner<T> {}

/// `Into`, with an error that says what to do about a type that only shares a norm's name.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is named like one of candle's norms, but is another type",
    label = "not candle's",
    note = "for a wrapper, annotate its struct too, and put `#[lora(nested)]` on this field",
    note = "for a norm written in plain tensor ops, put `#[lora(skip)]` on this field"
)]
pub trait Norm<New>: Into<New> {}

#[diagnostic::do_not_recommend]
impl<T: Into<New>, New> Norm<New> for T {}

pub fn norm<New>(value: impl Norm<New>) -> New {
    value.into()
}

pub fn each<Old: IntoIterator, T, New: FromIterator<T>>(values: Old, convert: impl FnMut(Old::Item) -> T) -> New {
    values.into_iter().map(convert).collect()
}

#[expect(clippy::boxed_local, reason = "the field is a box")]
pub fn boxed<Old, New>(value: Box<Old>, convert: impl FnOnce(Old) -> New) -> Box<New> {
    Box::new(convert(*value))
}

type Handle = Weak<dyn Any + Send + Sync>;

/// The `Arc`s that were converted while others pointed at the same value, each with what it became. The weak handle
/// keeps the address from being reused.
static CONVERTED: Mutex<Vec<(Handle, Handle)>> = Mutex::new(Vec::new());

/// Converts clones of one `Arc` to clones of one `Arc`, so that a shared layer is not split in two.
pub fn shared<Old, New>(value: Arc<Old>, convert: impl FnOnce(Old) -> New) -> Arc<New>
where
    Old: Any + Clone + Send + Sync,
    New: Any + Send + Sync,
{
    // Before the lock is taken, because `convert` may come back here for an inner `Arc`.
    let fresh = Arc::new(convert(Old::clone(&value)));
    let mut converted = CONVERTED.lock().unwrap_or_else(PoisonError::into_inner);
    converted.retain(|(old, new)| old.strong_count() > 0 && new.strong_count() > 0);
    let earlier = (converted.iter())
        .filter(|(old, _)| std::ptr::addr_eq(old.as_ptr(), Arc::as_ptr(&value)))
        .find_map(|(_, new)| new.upgrade()?.downcast().ok());
    earlier.unwrap_or_else(|| {
        if Arc::strong_count(&value) > 1 {
            converted.push((Arc::<Old>::downgrade(&value), Arc::<New>::downgrade(&fresh)));
        }
        fresh
    })
}
