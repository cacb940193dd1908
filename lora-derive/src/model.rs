//! `#[derive(LoraModel)]`: the traversal of a type's fields, and nothing else.

use proc_macro2::{Ident, TokenStream};
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::{Data, DeriveInput, Fields, Generics, Member, Path, Type, WherePredicate, parse_quote};

use crate::attr::{Options, Place};
use crate::errors::Errors;
use crate::replace;
use crate::syntax::{self, is_named, last_segment, local, local_at, mentions, moved_to, pointing_at};

/// A field that the traversal visits.
struct Visited {
    member: Member,
    ty: Type,
    /// What the field adds to its layers' paths; empty if nothing.
    name: String,
    /// The start of that name which a `rename` gave.
    rename: Option<String>,
    options: Options,
}

/// A struct, or one variant of an enum.
struct Case {
    variant: Option<Ident>,
    fields: Vec<Visited>,
}

pub(crate) fn expand(input: TokenStream) -> TokenStream {
    let input: DeriveInput = match syn::parse2(input) {
        Ok(input) => input,
        Err(error) => return error.into_compile_error(),
    };
    let mut errors = Errors::default();
    let options = Options::parse(&input.attrs, Place::Type, &mut errors);
    let root = syntax::root(options.root);
    let mut cases = cases(&input, &mut errors);

    // Written above `#[replace_layer_fields]`, the derive sees the fields as they were.
    if input.attrs.iter().any(|attr| is_named(attr, "replace_layer_fields")) {
        for field in cases.iter_mut().flat_map(|case| &mut case.fields) {
            field.ty = replace::replaced_type(&field.ty, &field.options, &input.generics, &root);
        }
    }

    let mut generics = input.generics.clone();
    let bounds: Vec<_> = match options.bound {
        Some(given) => given.into_iter().collect(),
        None => cases.iter().flat_map(|case| &case.fields).flat_map(|field| bounds(field, &input, &root)).collect(),
    };
    add_bounds(&mut generics, bounds);
    let (impl_generics, type_generics, where_clause) = generics.split_for_impl();

    // After an error the impl is still there, empty, so that its users add no errors of their own.
    let [visit, visit_mut] = [quote!(), quote!(mut)]
        .map(|mutability| if errors.is_empty() { traversal(&input, &cases, &root, &mutability) } else { quote!() });
    let (name, visitor) = (&input.ident, local("visitor"));
    let conventions =
        options.conventions.map(|function| quote!(fn conventions(&self) -> #root::Conventions { #function(self) }));
    quote! {
        #errors
        #[automatically_derived]
        impl #impl_generics #root::LoraModel for #name #type_generics #where_clause {
            fn visit(&self, #visitor: &mut #root::Visitor<'_>) -> #root::Result<()> {
                #visit
                ::core::result::Result::Ok(())
            }

            fn visit_mut(&mut self, #visitor: &mut #root::VisitorMut<'_>) -> #root::Result<()> {
                #visit_mut
                ::core::result::Result::Ok(())
            }

            #conventions

            #root::__duplicate_if_clone!();
        }
    }
}

fn cases(input: &DeriveInput, errors: &mut Errors) -> Vec<Case> {
    match &input.data {
        Data::Struct(data) => vec![Case { variant: None, fields: visited(&data.fields, false, errors) }],
        Data::Enum(data) => (data.variants.iter())
            .map(|variant| {
                let options = Options::parse(&variant.attrs, Place::Variant, errors);
                let only_wraps = matches!(&variant.fields, Fields::Unnamed(fields) if fields.unnamed.len() == 1);
                let mut fields = visited(&variant.fields, only_wraps, errors);
                if options.skip.is_some() {
                    fields.clear();
                }
                if let Some(prefix) = options.rename {
                    for field in &mut fields {
                        field.name = format!("{}.{}", prefix.value(), field.name).trim_end_matches('.').to_owned();
                        field.rename = Some(if field.rename.is_some() { field.name.clone() } else { prefix.value() });
                    }
                }
                Case { variant: Some(variant.ident.clone()), fields }
            })
            .collect(),
        Data::Union(data) => {
            errors.at(data.union_token, "a union cannot be walked, since its active field is unknown; use an enum");
            Vec::new()
        }
    }
}

fn visited(fields: &Fields, only_wraps: bool, errors: &mut Errors) -> Vec<Visited> {
    let mut visited: Vec<Visited> = Vec::new();
    for (field, member) in fields.iter().zip(fields.members()) {
        let options = Options::parse(&field.attrs, Place::Field, errors);
        if options.skip.is_some() {
            continue;
        }
        let name = match (&options.rename, &member) {
            (Some(name), _) => name.value(),
            _ if options.flatten.is_some() || only_wraps => String::new(),
            (None, Member::Named(ident)) => ident.unraw().to_string(),
            (None, Member::Unnamed(index)) => index.index.to_string(),
        };
        // Two options may stand for one module. If both are ever filled, that is an error at run time.
        let are_options = |earlier: &Visited| is_option(&earlier.ty) && is_option(&field.ty);
        if let Some(earlier) = visited.iter().find(|it| !name.is_empty() && it.name == name && !are_options(it)) {
            let culprit = options.rename.as_ref().or(earlier.options.rename.as_ref());
            errors.at(culprit, format!("two fields have the path `{name}`; rename one of them"));
        }
        let rename = options.rename.as_ref().map(syn::LitStr::value);
        visited.push(Visited { member, ty: field.ty.clone(), name, rename, options });
    }
    visited
}

fn is_option(ty: &Type) -> bool {
    last_segment(ty).is_some_and(|segment| segment.ident == "Option")
}

/// What a field needs of the type's parameters.
fn bounds(field: &Visited, input: &DeriveInput, root: &Path) -> Vec<WherePredicate> {
    if let Some(given) = &field.options.bound {
        return given.iter().cloned().collect();
    }
    let ty = &field.ty;
    let parameters = input.generics.type_params().map(|parameter| &parameter.ident);
    let used: Vec<_> = parameters.filter(|parameter| mentions(ty, &|ident| ident == *parameter)).collect();
    if used.is_empty() {
        Vec::new()
    } else if mentions(ty, &|ident| *ident == input.ident || ident == "Self") {
        // A bound on a recursive type would send the compiler round in circles.
        used.iter().map(|parameter| parse_quote!(#parameter: #root::LoraModel)).collect()
    } else {
        // The whole type, since a map's key or a `PhantomData` need not be a model.
        vec![parse_quote!(#ty: #root::LoraModel)]
    }
}

fn add_bounds(generics: &mut Generics, bounds: Vec<WherePredicate>) {
    for bound in bounds {
        let predicates = &mut generics.make_where_clause().predicates;
        if !predicates.iter().any(|known| *known == bound) {
            predicates.push(bound);
        }
    }
}

fn traversal(input: &DeriveInput, cases: &[Case], root: &Path, mutability: &TokenStream) -> TokenStream {
    let visitor = local("visitor");
    let visit = |field: &Visited, place: TokenStream| {
        let (name, span) = (&field.name, pointing_at(&field.ty));
        let lacks_attribute = replace::replaced_type(&field.ty, &field.options, &input.generics, root) != field.ty;
        let (root, walk) =
            (moved_to(root, span), Ident::new(if lacks_attribute { "walk_layer" } else { "walk" }, span));
        let walk = quote_spanned!(span=> #root::__private::#walk(&#place));
        match &field.rename {
            _ if !mutability.is_empty() => quote_spanned!(span=> #walk.visit_mut(#visitor, #name, &mut #place)?;),
            Some(rename) => quote_spanned!(span=> #walk.visit_renamed(#visitor, #rename, #name, &#place)?;),
            None => quote_spanned!(span=> #walk.visit(#visitor, #name, &#place)?;),
        }
    };
    if cases.iter().all(|case| case.fields.is_empty()) {
        return quote!(let _ = #visitor;);
    }
    if let Data::Struct(_) = input.data {
        let fields = cases.iter().flat_map(|case| &case.fields).map(|field| {
            let span = pointing_at(&field.ty);
            // Errors underline the whole argument, so all of it points at the type.
            let mut member = field.member.clone();
            match &mut member {
                Member::Named(ident) => ident.set_span(ident.span().located_at(span)),
                Member::Unnamed(index) => index.span = span,
            }
            visit(field, quote_spanned!(span=> self.#member))
        });
        return fields.collect();
    }
    let arms = cases.iter().map(|Case { variant, fields }| {
        let members = fields.iter().map(|field| &field.member);
        let binding = |(index, field): (usize, &Visited)| local_at(&format!("field{index}"), pointing_at(&field.ty));
        let bindings: Vec<_> = fields.iter().enumerate().map(binding).collect();
        let place = |binding: &Ident| quote_spanned!(binding.span()=> *#binding);
        let visits = fields.iter().zip(&bindings).map(|(field, binding)| visit(field, place(binding)));
        quote!(Self::#variant { #(#members: #bindings,)* .. } => { #(#visits)* })
    });
    quote!(match self { #(#arms)* })
}
