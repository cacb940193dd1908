//! `#[shapes]`: checks a function's arguments before its body runs.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::parse::{ParseStream, Parser};
use syn::punctuated::Punctuated;
use syn::visit::Visit;
use syn::{Expr, ItemFn, Lit, Member, PatIdent, Path, ReturnType, Signature, Token};

use crate::errors::Errors;
use crate::syntax::{self, local, local_at, moved_to, parse_root, pointing_at};

/// `batch.ids = [batch, seq]`.
struct Entry {
    argument: Ident,
    steps: Vec<Step>,
    spec: Expr,
}

/// One step from an argument down to the value to check.
enum Step {
    Field(Member),
    Index(Lit),
}

impl Entry {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let expected = |error: syn::Error| {
            syn::Error::new(error.span(), "expected an argument and its spec, as in `ids = [batch, seq]`")
        };
        let argument = Ident::parse_any(input).map_err(expected)?;
        let mut steps = Vec::new();
        loop {
            if input.parse::<Option<Token![.]>>()?.is_some() {
                steps.push(Step::Field(input.parse().map_err(expected)?));
            } else if input.peek(syn::token::Bracket) {
                let index;
                syn::bracketed!(index in input);
                let span = index.span();
                match index.parse() {
                    Ok(literal @ (Lit::Int(_) | Lit::Str(_))) => steps.push(Step::Index(literal)),
                    _ => return Err(syn::Error::new(span, "expected a literal index, as in `[0]` or `[\"ids\"]`")),
                }
            } else {
                break;
            }
        }
        input.parse::<Token![=]>().map_err(expected)?;
        Ok(Self { argument, steps, spec: input.parse().map_err(expected)? })
    }

    /// The place after the first `steps` steps, as errors show it.
    fn place_after(&self, steps: usize) -> String {
        let steps = self.steps.iter().take(steps).map(|step| match step {
            Step::Field(Member::Named(name)) => format!(".{}", name.unraw()),
            Step::Field(Member::Unnamed(index)) => format!(".{}", index.index),
            Step::Index(index) => format!("[{}]", index.to_token_stream()),
        });
        std::iter::once(self.argument.unraw().to_string()).chain(steps).collect()
    }

    fn place(&self) -> String {
        self.place_after(self.steps.len())
    }
}

#[derive(Default)]
struct Arguments {
    entries: Vec<Entry>,
    root: Option<Path>,
}

fn parse_arguments(input: ParseStream) -> syn::Result<Arguments> {
    let mut arguments = Arguments::default();
    while !input.is_empty() {
        if input.parse::<Option<Token![crate]>>()?.is_some() {
            arguments.root = Some(parse_root(input)?);
        } else {
            arguments.entries.push(Entry::parse(input)?);
        }
        if !input.is_empty() {
            input.parse::<Token![,]>()?;
        }
    }
    if arguments.entries.is_empty() {
        let message = "give at least one spec, as in `#[shapes(ids = [batch, seq])]`";
        return Err(syn::Error::new(Span::call_site(), message));
    }
    Ok(arguments)
}

pub(crate) fn expand(arguments: TokenStream, item: TokenStream) -> TokenStream {
    let mut errors = Errors::default();
    let misplaced = |_| syn::Error::new(Span::call_site(), "`#[shapes]` goes on a function or method with a body");
    let function = errors.check(syn::parse2::<ItemFn>(item.clone()).map_err(misplaced));
    let (Some(mut function), Some(arguments)) = (function, errors.check(parse_arguments.parse2(arguments))) else {
        return quote!(#errors #item);
    };
    check_signature(&function.sig, &mut errors);
    check_places(&arguments.entries, &function.sig, &mut errors);

    let root = syntax::root(arguments.root);
    let mut checks = Checks { root: &root, names: Vec::new(), errors: &mut errors };
    let statements: Vec<_> = arguments.entries.iter().map(|entry| checks.statement(entry)).collect();
    let names = checks.names;
    if !errors.is_empty() {
        return quote!(#errors #item);
    }

    let (sizes, error) = (local("sizes"), local("error"));
    let span = match &function.sig.output {
        ReturnType::Type(_, ty) => pointing_at(ty),
        ReturnType::Default => Span::call_site(),
    };
    let failure = quote_spanned!(span=> <_ as #root::__private::Fallible>::failure(#error));
    let check = syn::parse_quote! {
        if let ::core::result::Result::Err(#error) = #root::__private::check_shapes([#(#names),*], |#sizes| {
            #(#statements)*
            ::core::result::Result::Ok(())
        }) {
            return #failure;
        }
    };
    function.block.stmts.insert(0, check);
    function.into_token_stream()
}

fn check_signature(signature: &Signature, errors: &mut Errors) {
    if let Some(constness) = signature.constness {
        errors.at(constness, "shapes are checked at run time; remove `const`");
    }
    if signature.output == ReturnType::Default {
        errors.at(&signature.ident, "a wrong shape is reported as an error, so return a `Result`");
    }
}

fn check_places(entries: &[Entry], signature: &Signature, errors: &mut Errors) {
    struct Names(Vec<String>);
    impl Visit<'_> for Names {
        fn visit_pat_ident(&mut self, pattern: &PatIdent) {
            self.0.push(pattern.ident.unraw().to_string());
        }
    }
    let mut names = Names(signature.receiver().map(|_| "self".to_owned()).into_iter().collect());
    names.visit_signature(signature);

    for (index, entry) in entries.iter().enumerate() {
        let (name, place) = (entry.argument.unraw().to_string(), entry.place());
        if !names.0.contains(&name) {
            let known = if names.0.is_empty() { "none".to_owned() } else { format!("`{}`", names.0.join("`, `")) };
            errors.at(&entry.argument, format!("`{}` has no argument `{name}`; it has {known}", signature.ident));
        } else if entries[..index].iter().any(|earlier| earlier.place() == place) {
            errors.at(&entry.argument, format!("`{place}` has two specs; remove one"));
        }
    }
}

struct Checks<'a> {
    root: &'a Path,
    /// The named dimensions. Each has a slot on the stack, so a passing call allocates nothing.
    names: Vec<String>,
    errors: &'a mut Errors,
}

impl Checks<'_> {
    fn statement(&mut self, entry: &Entry) -> TokenStream {
        let span = pointing_at(&entry.argument);
        let (root, place, sizes) = (moved_to(self.root, span), entry.place(), local_at("sizes", span));
        let mut value = entry.argument.to_token_stream();
        for (depth, step) in entry.steps.iter().enumerate() {
            let container = entry.place_after(depth);
            value = match step {
                Step::Field(member) => quote!(#value.#member),
                Step::Index(index) => {
                    quote_spanned!(span=> #root::__private::Indexed::element(&#value, #index, #container)?)
                }
            };
        }
        match &entry.spec {
            Expr::Array(list) => {
                let dims: Punctuated<_, Token![,]> = list.elems.iter().map(|dim| self.size(dim)).collect();
                quote_spanned!(span=> #sizes.tensors(#place, &#value, &[#dims])?;)
            }
            integer => {
                let size = self.size(integer);
                quote_spanned!(span=> #sizes.integers(#place, &#value, #size)?;)
            }
        }
    }

    fn size(&mut self, size: &Expr) -> TokenStream {
        let root = self.root;
        match size {
            Expr::Infer(_) => quote!(#root::__private::Size::Free),
            Expr::Path(path) if let Some(name) = path.path.get_ident() => {
                let name = name.unraw().to_string();
                let named = quote!(#root::__private::Size::Named(#name));
                if !self.names.contains(&name) {
                    self.names.push(name);
                }
                named
            }
            Expr::Array(_) | Expr::Range(_) | Expr::Lit(syn::ExprLit { lit: Lit::Str(_) | Lit::Float(_), .. }) => {
                let message = "expected a size: a name, a number, `_`, or an expression such as `self.width`. \
                    To check one element of a list, write `xs[0] = [..]`";
                self.errors.at(size, message);
                TokenStream::new()
            }
            // The braces only mark a constant or a variable as an expression, and would be linted as unused.
            Expr::Block(block) if let [syn::Stmt::Expr(inner, None)] = &block.block.stmts[..] => {
                quote!(#root::__private::Size::fixed(#inner))
            }
            fixed => quote!(#root::__private::Size::fixed(#fixed)),
        }
    }
}
