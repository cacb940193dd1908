//! `#[architecture]`: submits a registry entry at link time.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::meta::ParseNestedMeta;
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{ItemImpl, LitStr, Path, Token};

use crate::attr::string;
use crate::errors::Errors;
use crate::syntax::{self, cfgs, parse_root, pointing_at, set_once};

#[derive(Default)]
struct Arguments {
    id: Option<LitStr>,
    before: Option<Vec<LitStr>>,
    root: Option<Path>,
}

impl Arguments {
    fn parse_one(&mut self, meta: &ParseNestedMeta) -> syn::Result<()> {
        if meta.path.is_ident("id") {
            set_once(&mut self.id, string(meta, "llama")?, meta)
        } else if meta.path.is_ident("before") {
            let expected = "expected a list of ids, as in `before = [\"llama\"]`";
            let ids = parse_ids(meta).map_err(|error| syn::Error::new(error.span(), expected))?;
            set_once(&mut self.before, ids, meta)
        } else if meta.path.is_ident("crate") {
            set_once(&mut self.root, parse_root(meta.input)?, meta)
        } else {
            Err(meta.error("unknown option; `#[architecture]` takes `id`, `before`, `crate`"))
        }
    }

    fn check_ids(&self, errors: &mut Errors) {
        let Some(id) = &self.id else {
            let message = "an architecture needs an id, as in `#[architecture(id = \"llama\")]`";
            errors.at_attribute(message);
            return;
        };
        let before = self.before.iter().flatten();
        for empty in before.clone().chain([id]).filter(|id| id.value().trim().is_empty()) {
            errors.at(empty, "an id cannot be empty; use the `model_type` of config.json, such as \"llama\"");
        }
        for own in before.filter(|other| other.value() == id.value()) {
            errors.at(own, "an architecture cannot come before itself; remove this id");
        }
    }
}

fn parse_ids(meta: &ParseNestedMeta) -> syn::Result<Vec<LitStr>> {
    let (value, list);
    value = meta.value()?;
    syn::bracketed!(list in value);
    Ok(Punctuated::<LitStr, Token![,]>::parse_terminated(&list)?.into_iter().collect())
}

pub(crate) fn expand(arguments: TokenStream, item: TokenStream) -> TokenStream {
    let mut errors = Errors::default();
    let mut parsed = Arguments::default();
    if errors.check(syn::meta::parser(|meta| parsed.parse_one(&meta)).parse2(arguments)).is_some() {
        parsed.check_ids(&mut errors);
    }
    let block = errors.check(architecture_impl(&item));
    let Some(ItemImpl { attrs, self_ty, .. }) = block.filter(|_| errors.is_empty()) else {
        return quote!(#errors #item);
    };

    let (root, cfgs) = (syntax::root(parsed.root), cfgs(&attrs));
    let (id, before) = (parsed.id, parsed.before.unwrap_or_default());
    let entry = quote_spanned!(pointing_at(&self_ty)=> #root::ArchEntry::declared::<#self_ty>(#id, &[#(#before),*]));
    quote! {
        #item
        #cfgs
        #root::__private::inventory::submit! { #entry }
    }
}

fn architecture_impl(item: &TokenStream) -> syn::Result<ItemImpl> {
    let misplaced = "`#[architecture]` goes on `impl Architecture for YourType`";
    let block: ItemImpl = syn::parse2(item.clone()).map_err(|_| syn::Error::new(Span::call_site(), misplaced))?;
    if block.trait_.is_none() {
        Err(syn::Error::new_spanned(&block.self_ty, misplaced))
    } else if !block.generics.params.is_empty() {
        let message = "a registered architecture is one concrete type; write an `impl` for each";
        Err(syn::Error::new_spanned(&block.generics, message))
    } else {
        Ok(block)
    }
}
