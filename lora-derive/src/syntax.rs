//! Small questions about syntax that several macros ask.

use proc_macro2::{Ident, Span, TokenStream, TokenTree};
use quote::ToTokens;
use syn::meta::ParseNestedMeta;
use syn::spanned::Spanned;
use syn::{Attribute, GenericArgument, LitStr, Meta, Path, PathArguments, PathSegment, Token, Type};

/// The path of `lora-core`: the one that the user gave, else its name in the user's manifest.
pub(crate) fn root(given: Option<Path>) -> Path {
    given.unwrap_or_else(|| {
        let name = match proc_macro_crate::crate_name("lora-core") {
            Ok(proc_macro_crate::FoundCrate::Name(name)) => syn::parse_str::<Ident>(&name).ok(),
            _ => None,
        };
        let name = name.unwrap_or_else(|| Ident::new("lora_core", Span::call_site()));
        syn::parse_quote!(::#name)
    })
}

/// The value of `crate = path` or `crate = "path"`.
pub(crate) fn parse_root(input: syn::parse::ParseStream) -> syn::Result<Path> {
    let expected = |error: syn::Error| syn::Error::new(error.span(), "expected a path, as in `crate = my_lora`");
    input.parse::<Token![=]>().map_err(expected)?;
    if input.peek(LitStr) { input.parse::<LitStr>()?.parse() } else { Path::parse_mod_style(input) }.map_err(expected)
}

/// Stores an argument's value, unless the argument was given before.
pub(crate) fn set_once<T>(slot: &mut Option<T>, value: T, meta: &ParseNestedMeta) -> syn::Result<()> {
    match slot.replace(value) {
        None => Ok(()),
        Some(_) => {
            let name = meta.path.to_token_stream();
            Err(syn::Error::new_spanned(&meta.path, format!("`{name}` is given twice; remove one")))
        }
    }
}

/// A name for a generated variable, which the user's code can neither see nor shadow.
pub(crate) fn local(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

/// The same variable as [`local`], with errors reported at `span`.
pub(crate) fn local_at(name: &str, span: Span) -> Ident {
    Ident::new(name, Span::mixed_site().located_at(span))
}

/// A span that reports errors at `tokens` but counts as generated code, which lints leave alone.
pub(crate) fn pointing_at(tokens: &impl Spanned) -> Span {
    Span::call_site().located_at(tokens.span())
}

/// `path`, resolved as before but with errors reported at `span`. An error underlines all the tokens of an expression,
/// so one that stayed at the attribute would stretch it over the whole item.
pub(crate) fn moved_to(path: &Path, span: Span) -> TokenStream {
    let moved = |mut tree: TokenTree| {
        // Only `$crate` depends on where it was written.
        tree.set_span(if tree.to_string() == "$crate" { tree.span().located_at(span) } else { span });
        tree
    };
    path.to_token_stream().into_iter().map(moved).collect()
}

/// Whether the attribute is `#[name]`, however its path is spelt.
pub(crate) fn is_named(attr: &Attribute, name: &str) -> bool {
    attr.path().segments.last().is_some_and(|segment| segment.ident == name)
}

/// Removes the attributes called `name`, and returns the arguments of each.
pub(crate) fn take_attributes(attrs: &mut Vec<Attribute>, name: &str) -> Vec<TokenStream> {
    let arguments = |attr: Attribute| match attr.meta {
        Meta::List(list) => list.tokens,
        _ => TokenStream::new(),
    };
    attrs.extract_if(.., |attr| is_named(attr, name)).map(arguments).collect()
}

/// The `#[cfg]` attributes, which whatever is generated for an item must repeat.
pub(crate) fn cfgs(attrs: &[Attribute]) -> TokenStream {
    attrs.iter().filter(|attr| attr.path().is_ident("cfg")).map(ToTokens::to_token_stream).collect()
}

/// Whether any identifier in `tokens`, also the name of a lifetime, passes `test`.
pub(crate) fn mentions(tokens: impl ToTokens, test: &dyn Fn(&Ident) -> bool) -> bool {
    tokens.into_token_stream().into_iter().any(|tree| match tree {
        TokenTree::Ident(ident) => test(&ident),
        TokenTree::Group(group) => mentions(group.stream(), test),
        _ => false,
    })
}

/// The type inside any parentheses, including the invisible ones that `macro_rules` adds.
pub(crate) fn ungrouped(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => ungrouped(&group.elem),
        Type::Paren(paren) => ungrouped(&paren.elem),
        other => other,
    }
}

/// The last segment of a type that is a path: `Vec<T>` of `std::vec::Vec<T>`.
pub(crate) fn last_segment(ty: &Type) -> Option<&PathSegment> {
    match ungrouped(ty) {
        Type::Path(path) => path.path.segments.last(),
        _ => None,
    }
}

/// The type argument at `index` of a path segment, not counting lifetimes.
pub(crate) fn type_argument(segment: &mut PathSegment, index: usize) -> Option<&mut Type> {
    let PathArguments::AngleBracketed(arguments) = &mut segment.arguments else { return None };
    let types = arguments.args.iter_mut().filter_map(|argument| match argument {
        GenericArgument::Type(ty) => Some(ty),
        _ => None,
    });
    { types }.nth(index)
}
