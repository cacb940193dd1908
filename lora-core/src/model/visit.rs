//! The traversal that `#[derive(LoraModel)]` implements. Every operation is an ordinary function over it.

use std::any::Any;
use std::collections::HashMap;
use std::ops::Range;

use candle_core::{Tensor, TensorId};

use super::before::Before;
use super::{Conventions, Duplicate};
use crate::error::{Error, Result};
use crate::layers::{Adapted, CheckpointName, Experts, Layer, LayerNorm, RmsNorm};

/// A value whose layers can be found by path. Derive it; [`LoraOps`](crate::LoraOps) and
/// [`AdapterFiles`](crate::AdapterFiles) then come with it.
///
/// By hand, both methods hand the same fields to the visitor under the same names.
///
/// # Clones
///
/// A clone shares the base weights and the tensors of the adapters that exist at the time, as clones of any candle
/// model share its variables: an optimiser step shows in both. Injecting, loading, removing, switching and merging
/// affect one clone alone.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `LoraModel`, so any layers in it would be missed",
    label = "cannot be searched for layers",
    note = "if the type is yours, add `#[derive(LoraModel)]` to it; if it holds no layers, `#[lora(skip)]` on the field will do",
    note = "if it is one of candle's layers, write `Adapted<..>` around it where it is inside a container such as `Mutex`, and `#[lora(layer)]` on a field that names it by an alias"
)]
pub trait LoraModel {
    /// Calls [`Visitor::field`] for each field that may hold layers.
    fn visit(&self, visitor: &mut Visitor<'_>) -> Result<()>;

    /// Calls [`VisitorMut::field`] for the same fields.
    fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) -> Result<()>;

    /// What the paths alone do not tell. Only the outermost model is asked.
    fn conventions(&self) -> Conventions {
        Conventions::default()
    }

    #[doc(hidden)]
    fn __duplicate(&self) -> Option<Duplicate>
    where
        Self: 'static,
    {
        None
    }
}

/// Appends a part to a path, and returns the length to cut back to.
fn enter(path: &mut String, name: &str) -> usize {
    let length = path.len();
    if length > 0 && !name.is_empty() {
        path.push('.');
    }
    path.push_str(name);
    length
}

/// Where a walk met a layer.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    /// The names of the fields that lead to it.
    pub(super) field: &'a str,
    /// The parts of that path that a `rename` gave.
    renames: &'a [Range<usize>],
}

impl<'a> Place<'a> {
    /// The layer's name in the checkpoint, unless it has none or a `rename` says otherwise.
    pub(super) fn path_of(self, layer: &'a Layer) -> &'a str {
        match layer.origin().map(|origin| &origin.name) {
            Some(CheckpointName::Own(name)) if self.renames.iter().all(|rename| self.agrees(rename, name)) => name,
            _ => self.field,
        }
    }

    /// Whether the layer's own field has a `rename`.
    pub(super) fn is_renamed(self) -> bool {
        self.renames.last().is_some_and(|rename| rename.end == self.field.len())
    }

    /// Whether `name` has the renamed parts too, and starts or ends with them if the path does.
    fn agrees(self, rename: &Range<usize>, name: &str) -> bool {
        let start = if rename.start == 0 { "^" } else { "" };
        let end = if rename.end == self.field.len() { "$" } else { "" };
        format!("^.{name}.$").contains(&format!("{start}.{}.{end}", &self.field[rename.clone()]))
    }
}

/// Carries a read-only operation through a model.
pub struct Visitor<'a> {
    path: String,
    renames: Vec<Range<usize>>,
    found: &'a mut dyn FnMut(Place<'_>, &Layer),
    /// The bare tensors so far, if they are wanted.
    tensors: Option<Vec<(String, TensorId)>>,
}

impl<'a> Visitor<'a> {
    fn at(path: &str, found: &'a mut dyn FnMut(Place<'_>, &Layer)) -> Self {
        Self { path: path.to_owned(), renames: Vec::new(), found, tensors: None }
    }

    pub(super) fn tensor(&mut self, tensor: &Tensor) {
        self.tensors.iter_mut().for_each(|tensors| tensors.push((self.path.clone(), tensor.id())));
    }

    /// Visits a field, whose layers' paths go on with `name`. An empty name adds nothing to them.
    pub fn field<T: LoraModel + ?Sized>(&mut self, name: &str, value: &T) -> Result<()> {
        let length = enter(&mut self.path, name);
        let visited = value.visit(self);
        self.path.truncate(length);
        visited
    }

    /// As [`field`](Self::field), for a `name` that starts with `rename`, which wins over the checkpoint's names.
    pub(crate) fn renamed<T: LoraModel + ?Sized>(&mut self, rename: &str, name: &str, value: &T) -> Result<()> {
        let start = self.path.len() + usize::from(!self.path.is_empty());
        self.renames.push(start..start + rename.len());
        let visited = self.field(name, value);
        self.renames.pop();
        visited
    }

    pub(super) fn path(&self) -> &str {
        &self.path
    }
}

/// Calls `found` with each layer and norm. One that several fields share comes once for each.
pub(super) fn walk<M: LoraModel + ?Sized>(model: &M, mut found: impl FnMut(Place<'_>, &Layer)) -> Result<()> {
    model.visit(&mut Visitor::at("", &mut found))
}

/// The tensors that are no layer's, each with its path.
pub(super) fn tensors_of<M: LoraModel + ?Sized>(model: &M) -> Result<Vec<(String, TensorId)>> {
    tensors_at("", model, &mut |_, _| ())
}

fn tensors_at<T: LoraModel + ?Sized>(
    path: &str,
    value: &T,
    found: &mut dyn FnMut(Place<'_>, &Layer),
) -> Result<Vec<(String, TensorId)>> {
    let mut visitor = Visitor { tensors: Some(Vec::new()), ..Visitor::at(path, found) };
    value.visit(&mut visitor).map(|()| visitor.tensors.unwrap_or_default())
}

/// Carries a change through a model.
pub struct VisitorMut<'a> {
    path: String,
    /// The new state of each layer that changes, by path.
    changes: &'a HashMap<&'a str, &'a Layer>,
    /// A rehearsal only makes shared values unique, which finds what cannot be changed before anything is.
    rehearsal: bool,
    /// For the address of a shared value, the pointer to the copy that has taken its place.
    pub(super) copies: HashMap<usize, Box<dyn Any>>,
    refusal: Option<Error>,
    /// Set for a walk that empties caches.
    before: Option<&'a mut Before>,
}

impl VisitorMut<'_> {
    /// Visits a field, whose layers' paths go on with `name`. An empty name adds nothing to them.
    pub fn field<T: LoraModel + ?Sized>(&mut self, name: &str, value: &mut T) -> Result<()> {
        let length = enter(&mut self.path, name);
        let visited = value.visit_mut(self);
        self.path.truncate(length);
        visited
    }

    /// Whether `value`, which is at the present path, holds a layer that is to change.
    pub(super) fn changes_inside<T: LoraModel + ?Sized>(&self, value: &T) -> Result<bool> {
        let mut changes = false;
        let mut found = |place: Place<'_>, _: &Layer| changes |= self.changes.contains_key(place.field);
        value.visit(&mut Visitor::at(&self.path, &mut found))?;
        Ok(changes)
    }

    pub(super) fn empties_caches(&self) -> bool {
        self.before.is_some()
    }

    /// Whether the `Option` at the present path, which holds `value`, is to be emptied.
    pub(super) fn is_cache<T: LoraModel>(&mut self, value: &T) -> Result<bool> {
        let (Some(before), mut has_layers) = (self.before.as_mut(), false) else { return Ok(false) };
        let held = tensors_at(&self.path, value, &mut |_, _| has_layers = true)?;
        Ok(!has_layers && before.is_cache(&held))
    }

    /// Fails the change but lets the walk finish, so that every holder of a copied value gets the copy.
    pub(super) fn refuse(&mut self, reason: &str) {
        let place = if self.path.is_empty() { "the model" } else { &self.path };
        self.refusal.get_or_insert_with(|| Error::invalid(format!("{place} {reason}")));
    }

    fn layer(&mut self, layer: &mut Layer) {
        if let Some(&changed) = self.changes.get(self.path.as_str()).filter(|_| !self.rehearsal) {
            *layer = changed.clone();
        }
    }
}

/// Puts new layers in the place of those at these paths: all of them, or on an error none.
pub(super) fn replace<M: LoraModel + ?Sized>(model: &mut M, changes: &HashMap<&str, &Layer>) -> Result<()> {
    for rehearsal in [true, false] {
        let (path, copies, refusal, before) = Default::default();
        let mut visitor = VisitorMut { path, changes, rehearsal, copies, refusal, before };
        model.visit_mut(&mut visitor)?;
        visitor.refusal.map_or(Ok(()), Err)?;
    }
    Ok(())
}

pub(super) fn empty_caches<M: LoraModel + ?Sized>(model: &mut M, before: &mut Before) -> Result<()> {
    let (path, changes, copies, refusal) = Default::default();
    model.visit_mut(&mut VisitorMut {
        path,
        changes: &changes,
        rehearsal: false,
        copies,
        refusal,
        before: Some(before),
    })
}

macro_rules! leaf {
    ($({$($generics:tt)*} $type:ty: $($field:tt).+;)*) => {$(
        impl<$($generics)*> LoraModel for $type {
            fn visit(&self, visitor: &mut Visitor<'_>) -> Result<()> {
                (visitor.found)(Place { field: &visitor.path, renames: &visitor.renames }, &self.$($field).+);
                Ok(())
            }

            fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) -> Result<()> {
                visitor.layer(&mut self.$($field).+);
                Ok(())
            }

            crate::__duplicate_if_clone!();
        }
    )*};
}

leaf! {
    {L} Adapted<L>: layer;
    {} Experts: layer;
    {} LayerNorm: layer;
    {} RmsNorm: norm.layer;
}
