//! Routes each field of a literal through the converter that its type's attribute emitted.

use std::collections::BTreeSet;

use proc_macro2::Ident;
use quote::quote_spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{Block, Expr, ExprPath, Macro, Member, Path, PathSegment, parse_quote, parse_quote_spanned};

use super::{converter_name, is_capitalised, visit_macro_arguments};
use crate::syntax::{local, moved_to, pointing_at};

/// The types whose literals are converted, besides `Self`.
pub(super) struct Owners<'a> {
    /// The type of the enclosing `impl`.
    pub(super) own: Option<&'a PathSegment>,
    /// The types that the attribute names.
    pub(super) named: &'a [Path],
}

pub(super) fn convert(body: &mut Block, owners: Owners, root: &Path) {
    let mut literals = Literals { owners, root, converters: BTreeSet::new() };
    literals.visit_block_mut(body);
    if literals.converters.is_empty() {
        return;
    }
    // A type without the attribute has no converters: its `impl` may be annotated only for its ops. Inherent
    // functions win over a trait's, so these apply to nothing else.
    let (converters, value) = (literals.converters.iter(), local("value"));
    let fallback: Block = parse_quote!({
        trait __Unreplaced {
            #(fn #converters<T>(#value: T) -> #root::__private::Field<Self, T> {
                #root::__private::Field::kept(#value)
            })*
        }
        impl<T: ?::core::marker::Sized> __Unreplaced for T {}
    });
    body.stmts.splice(..0, fallback.stmts);
}

/// What a literal builds.
struct Target {
    ty: Path,
    variant: Option<Ident>,
    /// Whether the type may have parameters that only the literal as a whole determines.
    inferred: bool,
}

struct Literals<'a> {
    owners: Owners<'a>,
    root: &'a Path,
    converters: BTreeSet<Ident>,
}

impl Literals<'_> {
    fn target(&self, path: &Path) -> Option<Target> {
        // `Layer::Dense` is a variant, even where a struct `Dense` is an owner.
        let is_inside_a_type = path.segments.iter().rev().nth(1).is_some_and(|parent| is_capitalised(&parent.ident));
        if let Some(inferred) = self.owner(path).filter(|_| !is_inside_a_type) {
            return Some(Target { ty: path.clone(), variant: None, inferred });
        }
        let mut ty = path.clone();
        let variant = ty.segments.pop()?.into_value();
        ty.segments.pop_punct();
        // `Self::Dense(..)` is a variant, and `Self::new(..)` a call.
        let inferred = self.owner(&ty).filter(|_| is_capitalised(&variant.ident))?;
        Some(Target { ty, variant: Some(variant.ident), inferred })
    }

    /// If `path` names an owner: whether its parameters are left to inference.
    fn owner(&self, path: &Path) -> Option<bool> {
        let last = path.segments.last()?;
        if last.ident == "Self" {
            return Some(false);
        }
        let is_named = |name: &Path| name.segments.last().is_some_and(|name| name.ident == last.ident);
        let may_be_generic = match self.owners.own {
            Some(own) if own.ident == last.ident => !own.arguments.is_none(),
            _ => self.owners.named.iter().any(is_named).then_some(true)?,
        };
        Some(may_be_generic && last.arguments.is_none())
    }

    fn route(&mut self, target: &Target, member: &Member, value: &mut Expr) {
        let (span, owner) = (pointing_at(value), local("owner"));
        let mut name = converter_name(target.variant.as_ref(), member);
        name.set_span(span);
        let (ty, tied) = (moved_to(&target.ty, span), target.inferred.then(|| quote_spanned!(span=> .of(#owner))));
        *value = parse_quote_spanned!(span=> #ty::#name(#value)#tied.finish());
        self.converters.insert(name);
    }

    /// Converts `expr` if it is a literal of an owner.
    fn convert(&mut self, expr: &mut Expr) -> Option<()> {
        let target = match expr {
            Expr::Struct(literal) if literal.qself.is_none() && !literal.fields.is_empty() => {
                let target = self.target(&literal.path)?;
                for field in &mut literal.fields {
                    field.colon_token.get_or_insert_default();
                    self.route(&target, &field.member, &mut field.expr);
                }
                target
            }
            Expr::Call(call) if !call.args.is_empty() => {
                let target = self.constructor(&call.func)?;
                for (index, argument) in call.args.iter_mut().enumerate() {
                    self.route(&target, &Member::from(index), argument);
                }
                target
            }
            _ => return None,
        };
        if target.inferred {
            let (root, owner) = (self.root, local("owner"));
            *expr = parse_quote!({
                let #owner = #root::__private::Owner::unknown();
                #owner.is(#expr)
            });
        }
        Some(())
    }

    fn constructor(&self, function: &Expr) -> Option<Target> {
        match function {
            Expr::Path(ExprPath { qself: None, path, .. }) => self.target(path),
            _ => None,
        }
    }
}

impl VisitMut for Literals<'_> {
    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        match expr {
            // The left side of an assignment is a pattern, and a constant cannot call a converter.
            Expr::Assign(assignment) => return self.visit_expr_mut(&mut assignment.right),
            Expr::Const(_) => return,
            // In `.map(Self::Dense)` the constructor is passed as a function.
            Expr::MethodCall(call) if call.method == "map" && call.args.len() == 1 => {
                let (function, value) = (&mut call.args[0], local("value"));
                if self.constructor(function).is_some() {
                    *function = parse_quote!(|#value| #function(#value));
                }
            }
            _ => {}
        }
        visit_mut::visit_expr_mut(self, expr);
        self.convert(expr);
    }

    fn visit_macro_mut(&mut self, call: &mut Macro) {
        visit_macro_arguments(self, call);
    }

    fn visit_item_mut(&mut self, item: &mut syn::Item) {
        if let syn::Item::Fn(function) = item
            && function.sig.constness.is_none()
        {
            self.visit_block_mut(&mut function.block);
        }
    }
}
