//! How an argument is kept without borrowing, and lent to the constructor again.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::visit::Visit;
use syn::{Path, Type, TypeReference, parse_quote};

use crate::syntax::{last_segment, local, pointing_at, type_argument, ungrouped};

pub(super) enum Kept {
    /// A type that borrows nothing, or only for `'static`.
    Cloned(Type),
    /// A reference to such a type.
    Borrowed(Type),
    /// A reference to a type that borrows in turn, such as `&[&str]`.
    Reborrowed(Box<Kept>),
    Option(Box<Kept>),
    /// A `Vec` or a slice.
    List(Box<Kept>),
    Array(Box<Kept>, syn::Expr),
    Tuple(Vec<Kept>),
}

impl Kept {
    pub(super) fn of(ty: &Type) -> syn::Result<Self> {
        Self::nested(ty, false)
    }

    /// An element of a container is lent from within a closure, where no temporary can live.
    fn nested(ty: &Type, in_container: bool) -> syn::Result<Self> {
        let refused = |message| Err(syn::Error::new_spanned(ty, message));
        let element = |element: &Type| Self::nested(element, true).map(Box::new);
        if !borrows(ty) {
            return Ok(Self::Cloned(ty.clone()));
        }
        match ungrouped(ty) {
            Type::Reference(TypeReference { mutability: Some(_), .. }) => {
                refused("a `&mut` argument cannot be kept; take it by value, or take what it is made from")
            }
            Type::Reference(reference) => match ungrouped(&reference.elem) {
                Type::TraitObject(_) => refused("a `&dyn` argument cannot be kept; take an `Arc<dyn ..>`"),
                target if !borrows(target) => Ok(Self::Borrowed(target.clone())),
                _ if in_container => refused("these nested borrows cannot be kept; take owned elements"),
                target => Ok(Self::Reborrowed(Box::new(Self::nested(target, false)?))),
            },
            Type::Slice(slice) => Ok(Self::List(element(&slice.elem)?)),
            Type::Array(array) => Ok(Self::Array(element(&array.elem)?, array.len.clone())),
            Type::Tuple(tuple) => tuple
                .elems
                .iter()
                .map(|part| Self::nested(part, in_container))
                .collect::<Result<_, _>>()
                .map(Self::Tuple),
            other => {
                let mut segment = last_segment(other).cloned();
                let name = segment.as_ref().map(|segment| segment.ident.to_string());
                match (name.as_deref(), segment.as_mut().and_then(|segment| type_argument(segment, 0))) {
                    (Some("Option"), Some(inner)) => Ok(Self::Option(element(inner)?)),
                    (Some("Vec"), Some(inner)) => Ok(Self::List(element(inner)?)),
                    _ => refused("the borrows inside this type cannot be kept; use owned values in it"),
                }
            }
        }
    }

    /// The type of the field that keeps the argument.
    pub(super) fn owned(&self) -> Type {
        match self {
            Self::Cloned(ty) => ty.clone(),
            Self::Borrowed(Type::Slice(syn::TypeSlice { elem, .. })) => parse_quote!(::std::vec::Vec<#elem>),
            Self::Borrowed(ty) => match last_segment(ty).map(|segment| segment.ident.to_string()).as_deref() {
                Some("str") => parse_quote!(::std::string::String),
                Some("Path" | "OsStr" | "CStr") => parse_quote!(<#ty as ::std::borrow::ToOwned>::Owned),
                _ => ty.clone(),
            },
            Self::Reborrowed(inner) => inner.owned(),
            Self::Option(inner) => wrap(quote!(::core::option::Option), inner),
            Self::List(inner) => wrap(quote!(::std::vec::Vec), inner),
            Self::Array(inner, length) => {
                let inner = inner.owned();
                parse_quote!([#inner; #length])
            }
            Self::Tuple(parts) => {
                let parts = parts.iter().map(Self::owned);
                parse_quote!((#(#parts,)*))
            }
        }
    }

    /// An owned copy of the argument at `place`.
    pub(super) fn keep(&self, place: TokenStream, root: &Path) -> TokenStream {
        match self {
            Self::Cloned(ty) => copy(ty, quote!(&#place), root),
            Self::Borrowed(ty) if self.owned() == *ty => copy(ty, place, root),
            Self::Borrowed(ty) => quote_spanned!(pointing_at(ty)=> <#ty as ::std::borrow::ToOwned>::to_owned(#place)),
            Self::Reborrowed(inner) => inner.keep(quote!((*#place)), root),
            _ => self.each(&place, root, &|part, place| part.keep(place, root)),
        }
    }

    /// The argument again, from the copy at `place`.
    pub(super) fn lend(&self, place: TokenStream, root: &Path) -> TokenStream {
        match self {
            Self::Cloned(ty) => copy(ty, quote!(&#place), root),
            Self::Borrowed(ty) => quote!(::core::borrow::Borrow::<#ty>::borrow(&#place)),
            Self::Reborrowed(inner) => {
                let inner = inner.lend(place, root);
                quote!(&#inner)
            }
            _ => self.each(&place, root, &|part, place| part.lend(place, root)),
        }
    }

    /// The container at `place`, with `convert` applied to each element.
    fn each(
        &self,
        place: &TokenStream,
        root: &Path,
        convert: &dyn Fn(&Self, TokenStream) -> TokenStream,
    ) -> TokenStream {
        let value = local("value");
        let closure = |inner| {
            let converted = convert(inner, quote!((*#value)));
            quote!(|#value| #converted)
        };
        match self {
            Self::Option(inner) => {
                let closure = closure(inner);
                quote!(#place.as_ref().map(#closure))
            }
            Self::Array(inner, _) => {
                let closure = closure(inner);
                quote!(#place.each_ref().map(#closure))
            }
            Self::List(inner) => {
                let closure = closure(inner);
                quote!(#root::__private::each::<_, _, ::std::vec::Vec<_>>(#place.iter(), #closure))
            }
            Self::Tuple(parts) => {
                let indices = (0..parts.len()).map(syn::Index::from);
                let parts = parts.iter().zip(indices).map(|(part, index)| convert(part, quote!(#place.#index)));
                quote!((#(#parts,)*))
            }
            _ => convert(self, place.clone()),
        }
    }
}

fn wrap(container: TokenStream, inner: &Kept) -> Type {
    let inner = inner.owned();
    parse_quote!(#container<#inner>)
}

/// Copies what `reference` points at. Naming the type puts the error, if it has no `Clone`, at the argument.
pub(super) fn copy(ty: &Type, reference: TokenStream, root: &Path) -> TokenStream {
    quote_spanned!(pointing_at(ty)=> <#ty as #root::__private::Keep>::keep(#reference))
}

/// Whether the type holds a reference that is not a shared `'static` one.
fn borrows(ty: &Type) -> bool {
    struct Borrows(bool);
    impl Visit<'_> for Borrows {
        fn visit_type_reference(&mut self, reference: &TypeReference) {
            let lasts = reference.lifetime.as_ref().is_some_and(|lifetime| lifetime.ident == "static");
            self.0 |= !lasts || reference.mutability.is_some();
        }
        fn visit_type_bare_fn(&mut self, _: &syn::TypeBareFn) {}
        fn visit_parenthesized_generic_arguments(&mut self, _: &syn::ParenthesizedGenericArguments) {}
    }
    let mut found = Borrows(false);
    found.visit_type(ty);
    found.0
}
