//! `#[replace_layer_fields]` on a struct or an enum.

use proc_macro2::{Ident, TokenStream};
use quote::quote;
use syn::visit::{self, Visit};
use syn::{Attribute, Data, DeriveInput, Fields, Generics, Path, Type, Visibility};

use super::types::Replacement;
use super::{Arguments, converter_name};
use crate::attr::{Options, Place};
use crate::errors::Errors;
use crate::syntax::{self, cfgs, local, mentions, ungrouped};

const BUILT_IN_DERIVES: [&str; 9] =
    ["Clone", "Copy", "Debug", "Default", "Eq", "Hash", "Ord", "PartialEq", "PartialOrd"];

pub(super) fn expand(mut input: DeriveInput, arguments: Arguments, errors: &mut Errors) -> TokenStream {
    for name in &arguments.types {
        errors.at(name, "name types on the `impl` or function that builds them, not on a struct or an enum");
    }
    let options = Options::parse(&input.attrs, Place::Type, errors);
    let keeps_options = may_derive_lora_model(&input.attrs);
    if let Some(root) = arguments.root.as_ref().filter(|_| options.root.is_none()) {
        // The derive needs the same path.
        input.attrs.push(syn::parse_quote!(#[lora(crate = #root)]));
    }
    let root = syntax::root(arguments.root.or(options.root));
    let mut context = Context { generics: &input.generics, root, keeps_options, errors, converters: Vec::new() };
    context.drop_unread_options(&mut input.attrs);

    match &mut input.data {
        Data::Struct(data) => context.replace(&mut data.fields, None),
        Data::Enum(data) => {
            for variant in &mut data.variants {
                let skipped = Options::parse(&variant.attrs, Place::Variant, context.errors).skip.is_some();
                context.drop_unread_options(&mut variant.attrs);
                let place = Variant { name: &variant.ident, cfgs: cfgs(&variant.attrs), vis: &input.vis, skipped };
                context.replace(&mut variant.fields, Some(&place));
            }
        }
        Data::Union(_) => {}
    }

    let converters = context.converters;
    let (name, cfgs) = (&input.ident, cfgs(&input.attrs));
    let (impl_generics, type_generics, where_clause) = input.generics.split_for_impl();
    quote! {
        #input
        #cfgs
        #[doc(hidden)]
        impl #impl_generics #name #type_generics #where_clause {
            #(#converters)*
        }
    }
}

/// Whether a derive that reads `#[lora(..)]` may follow. It could have been imported under any name.
fn may_derive_lora_model(attrs: &[Attribute]) -> bool {
    attrs.iter().any(|attr| match attr.meta.require_list() {
        Ok(list) if list.path.is_ident("derive") => {
            mentions(&list.tokens, &|ident| !BUILT_IN_DERIVES.iter().any(|known| ident == known))
        }
        Ok(list) => list.path.is_ident("cfg_attr") && mentions(&list.tokens, &|ident| ident == "derive"),
        Err(_) => false,
    })
}

/// Wrapping its layers can take a type past clippy's limit, which one of six parts or fewer never reaches.
fn may_be_too_complex(ty: &Type) -> bool {
    struct Parts(usize);
    impl Visit<'_> for Parts {
        fn visit_type(&mut self, ty: &Type) {
            self.0 += 1;
            visit::visit_type(self, ty);
        }
    }
    let mut parts = Parts(0);
    parts.visit_type(ty);
    parts.0 > 6
}

struct Variant<'a> {
    name: &'a Ident,
    cfgs: TokenStream,
    vis: &'a Visibility,
    skipped: bool,
}

struct Context<'a> {
    generics: &'a Generics,
    root: Path,
    keeps_options: bool,
    errors: &'a mut Errors,
    converters: Vec<TokenStream>,
}

impl Context<'_> {
    /// Without the derive, the compiler would reject `#[lora(..)]` as unknown.
    fn drop_unread_options(&self, attrs: &mut Vec<Attribute>) {
        attrs.retain(|attr| self.keeps_options || !attr.path().is_ident("lora"));
    }

    fn replace(&mut self, fields: &mut Fields, variant: Option<&Variant>) {
        let members: Vec<_> = fields.members().collect();
        for (field, member) in fields.iter_mut().zip(members) {
            let options = Options::parse(&field.attrs, Place::Field, self.errors);
            self.drop_unread_options(&mut field.attrs);
            let (root, value, original) = (&self.root, local("value"), field.ty.clone());
            let name = converter_name(variant.map(|variant| variant.name), &member);
            let replacement = Replacement::of(&original, &options, self.generics, root)
                .filter(|_| !variant.is_some_and(|variant| variant.skipped));

            let converter = match replacement {
                Some(Replacement { ty, either, parameters, bounds, conversion }) => {
                    field.ty = ty.clone();
                    if may_be_too_complex(&ty) {
                        field.attrs.push(syn::parse_quote!(#[allow(clippy::type_complexity)]));
                    }
                    let where_clause = (!bounds.is_empty()).then(|| quote!(where #(#bounds),*));
                    quote! {
                        fn #name<#(#parameters),*>(#value: #either)
                            -> #root::__private::Field<Self, #either, #original, #ty>
                        #where_clause
                        {
                            #root::__private::Field::new(#value, |#value| #conversion)
                        }
                    }
                }
                None if self.may_be_unsized(&original) => continue,
                // The exact type keeps the inference and the coercions that the literal had.
                None => quote! {
                    fn #name(#value: #original) -> #root::__private::Field<Self, #original> {
                        #root::__private::Field::kept(#value)
                    }
                },
            };
            let (field_cfgs, variant_cfgs) = (cfgs(&field.attrs), variant.map(|variant| &variant.cfgs));
            let vis = variant.map_or(&field.vis, |variant| variant.vis);
            self.converters.push(quote!(#variant_cfgs #field_cfgs #vis #converter));
        }
    }

    fn may_be_unsized(&self, ty: &Type) -> bool {
        match ungrouped(ty) {
            Type::Slice(_) | Type::TraitObject(_) => true,
            Type::Path(path) => path.path.get_ident().is_some_and(|name| {
                let where_clause = &self.generics.where_clause;
                let relaxed = |tokens: TokenStream| mentions(tokens, &|ident| ident == "Sized");
                let mut parameters = self.generics.type_params();
                name == "str" || parameters.any(|known| known.ident == *name && relaxed(quote!(#known #where_clause)))
            }),
            _ => false,
        }
    }
}
