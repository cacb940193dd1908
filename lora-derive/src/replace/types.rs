//! Finds the layers in a field's type, and says what the type becomes and how a value gets there.

use proc_macro2::{Ident, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::{Generics, Path, Type, WherePredicate, parse_quote, parse_quote_spanned};

use crate::attr::Options;
use crate::syntax::{last_segment, local, local_at, mentions, moved_to, pointing_at, type_argument};

const ADAPTED: [&str; 4] = ["Linear", "Conv1d", "Conv2d", "Embedding"];
const NORMS: [&str; 2] = ["LayerNorm", "RmsNorm"];
/// What `#[lora(layer)]` passes over in a tuple such as `(Projection, usize)`.
const PLAIN: [&str; 14] =
    ["bool", "f32", "f64", "i8", "i16", "i32", "i64", "isize", "u8", "u16", "u32", "u64", "usize", "String"];

/// A field that holds layers.
pub(super) struct Replacement {
    /// The field's new type.
    pub(super) ty: Type,
    /// The field's type with a type parameter for each layer, which takes both old and new values.
    pub(super) either: Type,
    pub(super) parameters: Vec<Ident>,
    /// What converting needs of the type's own parameters.
    pub(super) bounds: Vec<WherePredicate>,
    /// An expression that makes the new type from `value`.
    pub(super) conversion: TokenStream,
}

impl Replacement {
    pub(super) fn of(original: &Type, options: &Options, generics: &Generics, root: &Path) -> Option<Self> {
        if options.skip.is_some() || options.nested.is_some() {
            return None;
        }
        let is_generic = |ty: &Type| mentions(ty, &|ident| generics.type_params().any(|known| known.ident == *ident));
        let (mut ty, mut either) = (original.clone(), original.clone());
        let (mut parameters, mut bounds) = (Vec::new(), Vec::new());
        let conversion = substitute(&mut ty, root, &mut |leaf| new_leaf(leaf, options, root))?;
        substitute(&mut either, root, &mut |leaf| {
            new_leaf(leaf, options, root)?;
            if is_generic(leaf) {
                let kind = format_ident!("__K{}", parameters.len());
                bounds.push(parse_quote!(#leaf: #root::BaseLayer<#kind>));
                parameters.push(kind);
            }
            let parameter = format_ident!("__L{}", parameters.len());
            parameters.push(parameter.clone());
            Some((parse_quote!(#parameter), quote!()))
        });
        Some(Self { ty, either, parameters, bounds, conversion })
    }
}

/// A new type, and the expression that makes it from `value`.
type Leaf = (Type, TokenStream);

fn new_leaf(leaf: &Type, options: &Options, root: &Path) -> Option<Leaf> {
    let (span, segment) = (pointing_at(leaf), last_segment(leaf)?);
    let (root, value) = (moved_to(root, span), local_at("value", span));
    let is_any = |names: &[&str]| segment.arguments.is_none() && names.iter().any(|name| segment.ident == name);
    if is_any(&NORMS) {
        let name = Ident::new(&segment.ident.to_string(), span);
        Some((parse_quote_spanned!(span=> #root::#name), quote_spanned!(span=> #root::__private::norm(#value))))
    } else if is_any(&ADAPTED) || (options.layer.is_some() && !is_any(&PLAIN) && segment.ident != "Adapted") {
        Some((parse_quote_spanned!(span=> #root::Adapted<#leaf>), quote_spanned!(span=> #root::Adapted::new(#value))))
    } else {
        None
    }
}

/// The type that `#[replace_layer_fields]` gives a field.
pub(crate) fn replaced_type(original: &Type, options: &Options, generics: &Generics, root: &Path) -> Type {
    Replacement::of(original, options, generics, root).map_or_else(|| original.clone(), |replacement| replacement.ty)
}

/// Replaces the types inside containers as `new_leaf` says. If any changed, returns how to convert `value`.
fn substitute(ty: &mut Type, root: &Path, new_leaf: &mut dyn FnMut(&Type) -> Option<Leaf>) -> Option<TokenStream> {
    let (value, key) = (local("value"), local("key"));
    match ty {
        Type::Group(group) => return substitute(&mut group.elem, root, new_leaf),
        Type::Paren(paren) => return substitute(&mut paren.elem, root, new_leaf),
        Type::Array(array) => {
            let inner = substitute(&mut array.elem, root, new_leaf)?;
            return Some(quote!(#value.map(|#value| #inner)));
        }
        Type::Tuple(tuple) => {
            let inner: Vec<_> = tuple.elems.iter_mut().map(|element| substitute(element, root, new_leaf)).collect();
            let parts = inner.iter().enumerate().map(|(index, inner)| {
                let index = syn::Index::from(index);
                match inner {
                    Some(inner) => quote!({ let #value = #value.#index; #inner }),
                    None => quote!(#value.#index),
                }
            });
            return inner.iter().any(Option::is_some).then(|| quote!((#(#parts,)*)));
        }
        Type::Path(path) => {
            let segment = path.path.segments.last_mut()?;
            let name = segment.ident.to_string();
            let is_map = matches!(name.as_str(), "HashMap" | "BTreeMap");
            let is_container = is_map || matches!(name.as_str(), "Option" | "Vec" | "VecDeque" | "Box" | "Arc");
            if is_container && let Some(element) = type_argument(segment, usize::from(is_map)) {
                let (name, element) = match element {
                    Type::Slice(slice) if name == "Box" => ("Vec", &mut *slice.elem),
                    element => (name.as_str(), element),
                };
                let inner = substitute(element, root, new_leaf)?;
                return Some(match name {
                    "Option" => quote!(#value.map(|#value| #inner)),
                    "Box" => quote!(#root::__private::boxed(#value, |#value| #inner)),
                    "Arc" => quote!(#root::__private::shared(#value, |#value| #inner)),
                    _ if is_map => quote!(#root::__private::each(#value, |(#key, #value)| (#key, #inner))),
                    _ => quote!(#root::__private::each(#value, |#value| #inner)),
                });
            }
        }
        _ => {}
    }
    let conversion;
    (*ty, conversion) = new_leaf(ty)?;
    Some(conversion)
}
