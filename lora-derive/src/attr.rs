//! The `#[lora(..)]` attributes: what they say, and the rules between them.

use proc_macro2::TokenStream;
use quote::ToTokens;
use syn::meta::ParseNestedMeta;
use syn::punctuated::Punctuated;
use syn::{Attribute, LitStr, Meta, Path, Token, WherePredicate};

use crate::errors::Errors;
use crate::syntax::{parse_root, set_once};

/// Where an attribute stands.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Type,
    Variant,
    Field,
}

const ALL: [&str; 8] = ["rename", "skip", "flatten", "layer", "nested", "bound", "crate", "conventions"];

impl Place {
    fn accepts(self) -> &'static [&'static str] {
        match self {
            Self::Type => &["bound", "crate", "conventions"],
            Self::Variant => &["rename", "skip"],
            Self::Field => &["rename", "skip", "flatten", "layer", "nested", "bound"],
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Type => "a struct or enum",
            Self::Variant => "a variant",
            Self::Field => "a field",
        }
    }
}

/// The options of one type, variant or field. A flag keeps its token, for errors.
#[derive(Default)]
pub(crate) struct Options {
    pub(crate) rename: Option<LitStr>,
    pub(crate) skip: Option<Path>,
    pub(crate) flatten: Option<Path>,
    pub(crate) layer: Option<Path>,
    pub(crate) nested: Option<Path>,
    pub(crate) bound: Option<Punctuated<WherePredicate, Token![,]>>,
    pub(crate) root: Option<Path>,
    pub(crate) conventions: Option<Path>,
}

impl Options {
    pub(crate) fn parse(attrs: &[Attribute], place: Place, errors: &mut Errors) -> Self {
        let mut options = Self::default();
        for attr in attrs.iter().filter(|attr| attr.path().is_ident("lora")) {
            if matches!(attr.meta, Meta::List(_)) {
                errors.check(attr.parse_nested_meta(|meta| options.parse_one(&meta, place)));
            } else {
                errors.at(attr, format!("expected `#[lora(..)]` with any of {}", listed(place)));
            }
        }
        options.check_skip_stands_alone(errors);
        options.check_one_path(errors);
        options.check_one_kind(errors);
        options
    }

    fn parse_one(&mut self, meta: &ParseNestedMeta, place: Place) -> syn::Result<()> {
        let name = meta.path.to_token_stream().to_string();
        if !place.accepts().contains(&name.as_str()) {
            let problem = if ALL.contains(&name.as_str()) { "misplaced" } else { "unknown" };
            return Err(meta.error(format!("{problem} option `{name}`; {} takes {}", place.name(), listed(place))));
        }
        let flag = match name.as_str() {
            "rename" => return set_once(&mut self.rename, parse_rename(meta)?, meta),
            "crate" => return set_once(&mut self.root, parse_root(meta.input)?, meta),
            "conventions" => {
                let expected = "expected the path of a function, as in `conventions = Self::my_conventions`";
                let function = meta.value().and_then(|value| value.parse());
                let function = function.map_err(|error| syn::Error::new(error.span(), expected))?;
                return set_once(&mut self.conventions, function, meta);
            }
            "bound" => {
                let predicates = string(meta, "T: LoraModel")?.parse_with(Punctuated::parse_terminated);
                let expected = "expected predicates as in a `where` clause, such as `bound = \"T: LoraModel\"`";
                let predicates = predicates.map_err(|error| syn::Error::new(error.span(), expected))?;
                return set_once(&mut self.bound, predicates, meta);
            }
            "skip" => &mut self.skip,
            "flatten" => &mut self.flatten,
            "layer" => &mut self.layer,
            _ => &mut self.nested,
        };
        if !meta.input.is_empty() && !meta.input.peek(Token![,]) {
            return Err(meta.error(format!("`{name}` takes no value; write `#[lora({name})]`")));
        }
        set_once(flag, meta.path.clone(), meta)
    }

    fn check_skip_stands_alone(&self, errors: &mut Errors) {
        let others: [(&str, TokenStream); 4] = [
            ("rename", self.rename.to_token_stream()),
            ("flatten", self.flatten.to_token_stream()),
            ("layer", self.layer.to_token_stream()),
            ("nested", self.nested.to_token_stream()),
        ];
        for (name, tokens) in others {
            if self.skip.is_some() && !tokens.is_empty() {
                errors.at(tokens, format!("`{name}` has no effect on what is skipped; remove it or `skip`"));
            }
        }
    }

    fn check_one_path(&self, errors: &mut Errors) {
        if let (Some(_), Some(flatten)) = (&self.rename, &self.flatten) {
            errors.at(flatten, "`flatten` drops the name that `rename` gives; keep one of them");
        }
    }

    fn check_one_kind(&self, errors: &mut Errors) {
        if let (Some(_), Some(nested)) = (&self.layer, &self.nested) {
            errors.at(nested, "a field is a `layer` to adapt or a `nested` model to walk; keep one of them");
        }
    }
}

fn listed(place: Place) -> String {
    place.accepts().iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

/// The value of `name = "text"`.
pub(crate) fn string(meta: &ParseNestedMeta, example: &str) -> syn::Result<LitStr> {
    meta.value().and_then(|value| value.parse()).map_err(|error| {
        let name = meta.path.to_token_stream();
        syn::Error::new(error.span(), format!("expected a string, as in `{name} = \"{example}\"`"))
    })
}

fn parse_rename(meta: &ParseNestedMeta) -> syn::Result<LitStr> {
    let name = string(meta, "self_attn.q_proj")?;
    let text = name.value();
    if text.is_empty() {
        Err(syn::Error::new(name.span(), "a name cannot be empty; to add nothing to the path, use `flatten`"))
    } else if text.split('.').any(|part| part.is_empty() || part.contains(char::is_whitespace)) {
        Err(syn::Error::new(name.span(), "expected names joined by single dots, as in \"self_attn.q_proj\""))
    } else {
        Ok(name)
    }
}
