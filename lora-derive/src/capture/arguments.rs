//! The struct that holds a constructor's arguments.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{format_ident, quote};
use syn::ext::IdentExt;
use syn::visit_mut::{self, VisitMut};
use syn::{GenericParam, Generics, ItemFn, Path, Type, WherePredicate, parse_quote};

use super::Owner;
use super::kept::copy;
use super::signature::{Constructor, Parameter};
use crate::syntax::{cfgs, last_segment, local, mentions};

pub(super) struct Arguments<'a> {
    name: Ident,
    /// `Net::new`, for the docs.
    title: String,
    generics: Generics,
    parameters: &'a [Parameter],
    owner: Option<Owner<'a>>,
}

impl<'a> Arguments<'a> {
    pub(super) fn new(constructor: &'a Constructor, owner: Option<Owner<'a>>) -> Self {
        let function = constructor.signature.ident.unraw().to_string();
        let prefix = owner.and_then(|owner| last_segment(owner.ty)).map(|last| last.ident.unraw().to_string());
        let words = function.split('_').flat_map(|word| {
            let mut letters = word.chars();
            letters.next().into_iter().flat_map(char::to_uppercase).chain(letters)
        });
        let name = format!("{}{}Args", prefix.as_deref().unwrap_or_default(), words.collect::<String>());
        // `fn _1()` would give a name that starts with a digit.
        let name = syn::parse_str(&name).unwrap_or_else(|_| format_ident!("_{name}", span = Span::call_site()));
        let title = prefix.map_or_else(|| function.clone(), |prefix| format!("{prefix}::{function}"));
        let mut generics = generics(constructor, owner);
        SpellOutSelf(owner).visit_generics_mut(&mut generics);
        Self { name, title, generics, parameters: &constructor.parameters, owner }
    }

    pub(super) fn ty(&self) -> Type {
        let (name, (_, generics, _)) = (&self.name, self.generics.split_for_impl());
        parse_quote!(#name #generics)
    }

    /// A value of the struct, with each field as `value` says.
    pub(super) fn literal(&self, value: impl Fn(&Parameter) -> TokenStream) -> TokenStream {
        let (name, fields) = (&self.name, self.parameters.iter().map(|parameter| &parameter.name));
        let values = self.parameters.iter().map(value);
        let marker = self.marker().map(|_| quote!(__marker: ::core::marker::PhantomData,));
        quote!(#name { #(#fields: #values,)* #marker })
    }

    /// A type that uses every parameter, since the arguments need not.
    fn marker(&self) -> Option<TokenStream> {
        let lifetimes = self.generics.lifetimes().map(|parameter| &parameter.lifetime);
        let types = self.generics.type_params().map(|parameter| &parameter.ident);
        let needed = self.generics.params.iter().any(|parameter| !matches!(parameter, GenericParam::Const(_)));
        needed.then(|| quote!(::core::marker::PhantomData<fn() -> (#(&#lifetimes (),)* #(*const #types,)*)>))
    }

    fn field_type(&self, parameter: &Parameter) -> Type {
        let mut ty = parameter.kept.owned();
        SpellOutSelf(self.owner).visit_type_mut(&mut ty);
        ty
    }

    pub(super) fn definition(&self, function: &ItemFn, root: &Path) -> TokenStream {
        let Self { name, generics, .. } = self;
        let (impl_generics, type_generics, where_clause) = generics.split_for_impl();
        let (vis, cfgs, formatter) = (&function.vis, cfgs(&function.attrs), local("formatter"));
        let (doc, label) = (format!("The arguments of `{}`.", self.title), name.to_string());
        let names: Vec<_> = self.parameters.iter().map(|parameter| &parameter.name).collect();
        let labels: Vec<_> = names.iter().map(|name| name.unraw().to_string()).collect();
        let docs = labels.iter().map(|label| format!("The argument `{label}`."));
        let types = self.parameters.iter().map(|parameter| self.field_type(parameter));
        let marker = self.marker().map(|ty| quote!(__marker: #ty,));
        let clone = self.literal(|parameter| {
            let name = &parameter.name;
            copy(&self.field_type(parameter), quote!(&self.#name), root)
        });
        // A `pub fn` of a private type may take private types, and the type's visibility is not known here.
        let lints = self.owner.map(|_| quote!(#[allow(private_interfaces, private_bounds)]));
        quote! {
            #cfgs
            #[doc = #doc]
            #lints
            #vis struct #name #generics #where_clause {
                #(#[doc = #docs] #vis #names: #types,)*
                #marker
            }

            #cfgs
            #[automatically_derived]
            impl #impl_generics ::core::clone::Clone for #name #type_generics #where_clause {
                fn clone(&self) -> Self {
                    #clone
                }
            }

            #cfgs
            #[automatically_derived]
            impl #impl_generics ::core::fmt::Debug for #name #type_generics #where_clause {
                fn fmt(&self, #formatter: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {
                    #formatter
                        .debug_struct(#label)
                        #(.field(#labels, #root::__private::Shown::new(&self.#names).debug()))*
                        .finish()
                }
            }
        }
    }
}

/// The parameters of the `impl` and the function, less the lifetimes of borrows, which the struct must outlive.
fn generics(constructor: &Constructor, owner: Option<Owner>) -> Generics {
    let all = owner.map(|owner| owner.generics).into_iter().chain([&constructor.signature.generics]);
    let mut parameters: Vec<_> = all.clone().flat_map(|generics| generics.params.iter().cloned()).collect();
    let predicates = all.flat_map(|generics| generics.where_clause.iter().flat_map(|clause| &clause.predicates));
    let predicates: Vec<_> = predicates.filter(|predicate| matches!(predicate, WherePredicate::Type(_))).collect();

    let types: Vec<_> = parameters.iter().filter(|parameter| matches!(parameter, GenericParam::Type(_))).collect();
    let keeps_self = constructor.parameters.iter().any(|kept| mentions(kept.kept.owned(), &|ident| ident == "Self"));
    let own_type = owner.filter(|_| keeps_self).map(|owner| owner.ty);
    let bounds = quote!(#(#types)* #(#predicates)* #own_type);
    parameters.retain_mut(|parameter| {
        let GenericParam::Lifetime(parameter) = parameter else { return true };
        *parameter = syn::LifetimeParam::new(parameter.lifetime.clone());
        constructor.keeps(&parameter.lifetime) || mentions(&bounds, &|ident| *ident == parameter.lifetime.ident)
    });
    parameters.sort_by_key(|parameter| !matches!(parameter, GenericParam::Lifetime(_)));

    let mut generics: Generics = parse_quote!(<#(#parameters),*>);
    generics.make_where_clause().predicates.extend(predicates.into_iter().cloned());
    generics
}

/// Outside the `impl`, `Self` would mean the arguments' struct.
struct SpellOutSelf<'a>(Option<Owner<'a>>);

impl VisitMut for SpellOutSelf<'_> {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        match (self.0, &*ty) {
            (Some(owner), Type::Path(path)) if path.qself.is_none() && path.path.is_ident("Self") => {
                *ty = owner.ty.clone();
            }
            _ => visit_mut::visit_type_mut(self, ty),
        }
    }
}
