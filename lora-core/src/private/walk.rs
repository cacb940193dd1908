//! For `#[derive(LoraModel)]`: walks one field.

use crate::error::Result;
use crate::model::{LoraModel, Visitor, VisitorMut};

/// Both walks of a type. Each method of the derive gets it by the same call, so the compiler reports a field only once.
pub struct Walk<T: ?Sized> {
    visit: fn(&mut Visitor<'_>, Option<&str>, &str, &T) -> Result<()>,
    visit_mut: fn(&mut VisitorMut<'_>, &str, &mut T) -> Result<()>,
}

impl<T: ?Sized> Walk<T> {
    pub fn visit(self, visitor: &mut Visitor<'_>, name: &str, value: &T) -> Result<()> {
        (self.visit)(visitor, None, name, value)
    }

    pub fn visit_renamed(self, visitor: &mut Visitor<'_>, rename: &str, name: &str, value: &T) -> Result<()> {
        (self.visit)(visitor, Some(rename), name, value)
    }

    pub fn visit_mut(self, visitor: &mut VisitorMut<'_>, name: &str, value: &mut T) -> Result<()> {
        (self.visit_mut)(visitor, name, value)
    }
}

pub fn walk<T: LoraModel + ?Sized>(_: &T) -> Walk<T> {
    Walk {
        visit: |visitor, rename, name, value| match rename {
            Some(rename) => visitor.renamed(rename, name, value),
            None => visitor.field(name, value),
        },
        visit_mut: |visitor, name, value| visitor.field(name, value),
    }
}

/// `LoraModel`, with the hint for a field that the other attribute would have converted.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `LoraModel`, so any layers in it would be missed",
    label = "not converted",
    note = "put `#[replace_layer_fields]` above the struct's derive",
    note = "if the layer's type is a wrapper of yours, add `#[derive(LoraModel)]` to that"
)]
pub trait Converted {
    fn walk(&self) -> Walk<Self>;
}

#[diagnostic::do_not_recommend]
impl<T: LoraModel + ?Sized> Converted for T {
    fn walk(&self) -> Walk<Self> {
        walk(self)
    }
}

pub fn walk_layer<T: Converted + ?Sized>(value: &T) -> Walk<T> {
    value.walk()
}
