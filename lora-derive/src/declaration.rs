//! `#[architecture]`, `#[task]` and `#[objective]`: each submits a registry entry at link time.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::meta::ParseNestedMeta;
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{ItemImpl, LitStr, Path, Token};

use crate::attr::string;
use crate::errors::Errors;
use crate::syntax::{self, cfgs, parse_root, pointing_at, set_once};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Architecture,
    Task,
    Objective,
}

/// How errors speak of a kind.
struct Words {
    attribute: &'static str,
    with_article: &'static str,
    of_trait: &'static str,
    usual_id: &'static str,
}

impl Kind {
    fn words(self) -> Words {
        let [attribute, with_article, of_trait, usual_id] = match self {
            Self::Architecture => ["architecture", "an architecture", "Architecture", "llama"],
            Self::Task => ["task", "a task", "TrainingTask", "classify"],
            Self::Objective => ["objective", "an objective", "TrainingObjective", "dpo"],
        };
        Words { attribute, with_article, of_trait, usual_id }
    }

    /// What is wrong with `id`, if anything.
    fn fault_of(self, id: &str) -> Option<String> {
        let Words { attribute, usual_id, .. } = self.words();
        let is_plain = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit() || it == '-';
        match self {
            Self::Architecture => (id.trim().is_empty())
                .then(|| "an id cannot be empty; use the `model_type` of config.json, such as \"llama\"".to_owned()),
            _ if id.starts_with(|first: char| first.is_ascii_lowercase()) && id.chars().all(is_plain) => None,
            _ => Some(format!(
                "users type this id after `--{attribute}`, so write it in small letters, digits and dashes, as in {usual_id:?}"
            )),
        }
    }

    pub(crate) fn expand(self, arguments: TokenStream, item: TokenStream) -> TokenStream {
        let (mut errors, mut parsed) = (Errors::default(), Arguments::default());
        if errors.check(syn::meta::parser(|meta| parsed.parse_one(self, &meta)).parse2(arguments)).is_some() {
            parsed.check_ids(self, &mut errors);
        }
        let block = errors.check(self.trait_impl(&item));
        let Some(ItemImpl { attrs, self_ty, .. }) = block.filter(|_| errors.is_empty()) else {
            return quote!(#errors #item);
        };

        let (root, cfgs) = (syntax::root(parsed.root), cfgs(&attrs));
        let (id, before, span) = (parsed.id, parsed.before.unwrap_or_default(), pointing_at(&self_ty));
        let entries = match self {
            Self::Architecture => {
                vec![quote_spanned!(span=> #root::ArchEntry::declared::<#self_ty>(#id, &[#(#before),*]))]
            }
            // Models are loaded on a lower level than data is read, so the head has a registry of its own.
            Self::Task => vec![
                quote_spanned!(span=> #root::__private::TaskEntry::declared::<#self_ty>(#id, &[#(#before),*])),
                quote_spanned!(span=> #root::__private::TaskEntry::declared::<#self_ty>(#id, &[]).head()),
            ],
            Self::Objective => vec![quote_spanned!(span=> #root::__private::ObjectiveEntry::declared::<#self_ty>(#id))],
        };
        quote! {
            #item
            #(#cfgs #root::__private::inventory::submit! { #entries })*
        }
    }

    fn trait_impl(self, item: &TokenStream) -> syn::Result<ItemImpl> {
        let Words { attribute, of_trait, .. } = self.words();
        let misplaced = format!("`#[{attribute}]` goes on `impl {of_trait} for YourType`");
        let block: ItemImpl = syn::parse2(item.clone()).map_err(|_| syn::Error::new(Span::call_site(), &misplaced))?;
        if block.trait_.is_none() {
            Err(syn::Error::new_spanned(&block.self_ty, misplaced))
        } else if !block.generics.params.is_empty() {
            let message = format!("a registered {attribute} is one concrete type; write an `impl` for each");
            Err(syn::Error::new_spanned(&block.generics, message))
        } else {
            Ok(block)
        }
    }
}

#[derive(Default)]
struct Arguments {
    id: Option<LitStr>,
    before: Option<Vec<LitStr>>,
    root: Option<Path>,
}

impl Arguments {
    fn parse_one(&mut self, kind: Kind, meta: &ParseNestedMeta) -> syn::Result<()> {
        // Nothing detects an objective, so there is no order.
        let (Words { attribute, usual_id, .. }, is_ordered) = (kind.words(), kind != Kind::Objective);
        if meta.path.is_ident("id") {
            set_once(&mut self.id, string(meta, usual_id)?, meta)
        } else if meta.path.is_ident("before") && is_ordered {
            let expected = format!("expected a list of ids, as in `before = [{usual_id:?}]`");
            let ids = parse_ids(meta).map_err(|error| syn::Error::new(error.span(), expected))?;
            set_once(&mut self.before, ids, meta)
        } else if meta.path.is_ident("crate") {
            set_once(&mut self.root, parse_root(meta.input)?, meta)
        } else {
            let before = if is_ordered { "`before`, " } else { "" };
            Err(meta.error(format!("unknown option; `#[{attribute}]` takes `id`, {before}`crate`")))
        }
    }

    fn check_ids(&self, kind: Kind, errors: &mut Errors) {
        let Words { attribute, with_article, usual_id, .. } = kind.words();
        let Some(id) = &self.id else {
            return errors
                .at_attribute(format!("{with_article} needs an id, as in `#[{attribute}(id = {usual_id:?})]`"));
        };
        let before = self.before.iter().flatten();
        for (id, fault) in before.clone().chain([id]).filter_map(|id| Some((id, kind.fault_of(&id.value())?))) {
            errors.at(id, fault);
        }
        for own in before.filter(|other| other.value() == id.value()) {
            errors.at(own, format!("{with_article} cannot come before itself; remove this id"));
        }
    }
}

fn parse_ids(meta: &ParseNestedMeta) -> syn::Result<Vec<LitStr>> {
    let (value, list);
    value = meta.value()?;
    syn::bracketed!(list in value);
    Ok(Punctuated::<LitStr, Token![,]>::parse_terminated(&list)?.into_iter().collect())
}
