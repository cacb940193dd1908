//! Validates a constructor's signature, and spells out what it leaves anonymous.

use proc_macro2::{Ident, Span};
use quote::format_ident;
use syn::visit::Visit;
use syn::visit_mut::{self, VisitMut};
use syn::{
    FnArg, GenericParam, Generics, Lifetime, Pat, Path, PathArguments, ReturnType, Signature, Type, parse_quote,
};

use super::kept::Kept;
use crate::errors::Errors;
use crate::syntax::{last_segment, mentions, type_argument, ungrouped};

/// candle's types whose lifetime is customarily left out.
const HIDE_A_LIFETIME: [&str; 3] = ["VarBuilder", "ShardedVarBuilder", "VarBuilderArgs"];

pub(super) struct Parameter {
    pub(super) name: Ident,
    pub(super) kept: Kept,
}

pub(super) struct Constructor {
    /// The signature, with a name for each `impl Trait` and each lifetime that is kept.
    pub(super) signature: Signature,
    pub(super) parameters: Vec<Parameter>,
    /// Whether it returns a `Result`.
    pub(super) fallible: bool,
}

impl Constructor {
    pub(super) fn parse(signature: &Signature, errors: &mut Errors) -> Option<Self> {
        let mut found = Errors::default();
        check_qualifiers(signature, &mut found);
        let mut signature = signature.clone();
        let mut parameters = Vec::new();
        for (index, input) in signature.inputs.iter_mut().enumerate() {
            let typed = match input {
                FnArg::Typed(typed) => typed,
                FnArg::Receiver(receiver) => {
                    found.at(receiver, "a constructor takes no `self`; pass what it needs as arguments");
                    continue;
                }
            };
            if let Some(cfg) = typed.attrs.iter().find(|attr| attr.path().is_ident("cfg")) {
                found.at(cfg, "an argument cannot be conditional; put `#[cfg]` on the whole function");
            }
            NameAnonymous(&mut signature.generics).visit_type_mut(&mut typed.ty);
            let name = match &*typed.pat {
                Pat::Ident(pattern) => pattern.ident.clone(),
                _ => format_ident!("arg{index}"),
            };
            parameters.extend(found.check(Kept::of(&typed.ty)).map(|kept| Parameter { name, kept }));
        }
        let fallible = success_type(&mut return_type(&signature)).is_some();
        let constructor = Self { signature, parameters, fallible };
        constructor.check_returns_no_borrow(&mut found);
        let valid = found.is_empty();
        errors.append(found);
        valid.then_some(constructor)
    }

    /// Whether the arguments that are kept mention `lifetime`.
    pub(super) fn keeps(&self, lifetime: &Lifetime) -> bool {
        self.parameters.iter().any(|parameter| mentions(parameter.kept.owned(), &|ident| *ident == lifetime.ident))
    }

    fn check_returns_no_borrow(&self, errors: &mut Errors) {
        struct Borrows<'a>(&'a Constructor, &'a mut Errors);
        impl Visit<'_> for Borrows<'_> {
            fn visit_type_reference(&mut self, reference: &syn::TypeReference) {
                if reference
                    .lifetime
                    .as_ref()
                    .is_none_or(|lifetime| lifetime.ident != "static" && !self.0.keeps(lifetime))
                {
                    self.1.at(reference, "a captured value outlives its arguments, so return an owned value");
                }
            }
            fn visit_type_bare_fn(&mut self, _: &syn::TypeBareFn) {}
            fn visit_parenthesized_generic_arguments(&mut self, _: &syn::ParenthesizedGenericArguments) {}
        }
        Borrows(self, errors).visit_return_type(&self.signature.output);
    }

    /// The signature that callers see.
    pub(super) fn wrapper_signature(&self, arguments: &Type, root: &Path) -> Signature {
        let mut signature = self.signature.clone();
        for (input, Parameter { name, .. }) in signature.inputs.iter_mut().zip(&self.parameters) {
            if let FnArg::Typed(typed) = input {
                *typed.pat = parse_quote!(#name);
            }
        }
        let mut output = return_type(&signature);
        let captured = |value: &Type| -> Type { parse_quote!(#root::Captured<#value, #arguments>) };
        match success_type(&mut output) {
            Some(value) => *value = captured(value),
            None => output = captured(&output),
        }
        signature.output = parse_quote!(-> #output);
        signature
    }
}

fn check_qualifiers(signature: &Signature, errors: &mut Errors) {
    if let Some(token) = signature.constness {
        errors.at(token, "arguments are cloned at run time; remove `const`");
    }
    if let Some(token) = signature.asyncness {
        errors.at(token, "`reinit` cannot await; await the inputs first, and capture a plain function of them");
    }
    if let Some(token) = signature.unsafety {
        errors.at(token, "`reinit` is safe, so it cannot call this; capture a safe function that wraps it");
    }
}

fn return_type(signature: &Signature) -> Type {
    match &signature.output {
        ReturnType::Default => parse_quote!(()),
        ReturnType::Type(_, ty) => ungrouped(ty).clone(),
    }
}

/// The `T` of `Result<T>` or `Result<T, E>`.
fn success_type(ty: &mut Type) -> Option<&mut Type> {
    last_segment(ty).filter(|segment| segment.ident == "Result")?;
    let Type::Path(path) = ty else { return None };
    type_argument(path.path.segments.last_mut()?, 0)
}

/// Gives `impl Trait` and the elided lifetimes of paths a parameter each, so that a struct can name them.
struct NameAnonymous<'a>(&'a mut Generics);

impl NameAnonymous<'_> {
    fn new_lifetime(&mut self) -> Lifetime {
        let count = self.0.lifetimes().count();
        let lifetime = Lifetime::new(&format!("'__{count}"), Span::call_site());
        self.0.params.insert(count, GenericParam::Lifetime(syn::LifetimeParam::new(lifetime.clone())));
        lifetime
    }
}

impl VisitMut for NameAnonymous<'_> {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        visit_mut::visit_type_mut(self, ty);
        if let Type::ImplTrait(anonymous) = ty {
            let name = format_ident!("__T{}", self.0.type_params().count());
            let bounds = anonymous.bounds.iter();
            self.0.params.push(parse_quote!(#name: #(#bounds +)* ::core::clone::Clone));
            *ty = parse_quote!(#name);
        }
    }

    fn visit_path_segment_mut(&mut self, segment: &mut syn::PathSegment) {
        if HIDE_A_LIFETIME.iter().any(|name| segment.ident == name) {
            match &mut segment.arguments {
                PathArguments::None => segment.arguments = PathArguments::AngleBracketed(parse_quote!(<'_>)),
                PathArguments::AngleBracketed(given)
                    if !matches!(given.args.first(), Some(syn::GenericArgument::Lifetime(_))) =>
                {
                    given.args.insert(0, parse_quote!('_));
                }
                _ => {}
            }
        }
        visit_mut::visit_path_segment_mut(self, segment);
    }

    fn visit_lifetime_mut(&mut self, lifetime: &mut Lifetime) {
        if lifetime.ident == "_" {
            *lifetime = self.new_lifetime();
        }
    }

    // The lifetimes in a function's type are its own.
    fn visit_type_bare_fn_mut(&mut self, _: &mut syn::TypeBareFn) {}
    fn visit_parenthesized_generic_arguments_mut(&mut self, _: &mut syn::ParenthesizedGenericArguments) {}
}
