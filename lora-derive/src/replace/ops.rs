//! Points calls of candle's ops whose gradient is missing or wrong at ones whose gradient is right.

use std::collections::HashMap;

use proc_macro2::Ident;
use quote::quote;
use syn::visit::Visit;
use syn::visit_mut::{self, VisitMut};
use syn::{Block, Expr, ExprMethodCall, ExprPath, Macro, PatIdent, Path, Signature, parse_quote_spanned};

use super::{is_capitalised, visit_macro_arguments};
use crate::syntax::{moved_to, pointing_at};

/// The module in `candle_nn`, the name, and the number of arguments.
const FUNCTIONS: [(&str, &str, usize); 7] = [
    ("ops", "softmax_last_dim", 1),
    ("ops", "rms_norm", 3),
    ("ops", "layer_norm", 4),
    ("ops", "sdpa", 7),
    ("rotary_emb", "rope", 3),
    ("rotary_emb", "rope_i", 3),
    ("rotary_emb", "rope_thd", 3),
];

/// Methods of `Tensor`, with the number of arguments.
const METHODS: [(&str, usize); 12] = [
    ("conv1d", 5),
    ("conv2d", 5),
    ("max_pool2d", 1),
    ("max_pool2d_with_stride", 2),
    ("avg_pool2d", 1),
    ("avg_pool2d_with_stride", 2),
    ("upsample_nearest1d", 1),
    ("upsample_nearest2d", 2),
    ("interpolate1d", 1),
    ("interpolate2d", 2),
    ("scatter", 3),
    ("scatter_add", 3),
];

pub(super) fn redirect(signature: &Signature, body: &mut Block, root: &Path) {
    let mut variables = Variables::default();
    variables.visit_signature(signature);
    variables.visit_block(body);
    Ops { root, variables }.visit_block_mut(body);
}

/// The names that a function binds anywhere, and whether as `mut`.
#[derive(Default)]
struct Variables(HashMap<Ident, bool>);

impl Visit<'_> for Variables {
    fn visit_pat_ident(&mut self, pattern: &PatIdent) {
        *self.0.entry(pattern.ident.clone()).or_default() |= pattern.mutability.is_some();
        syn::visit::visit_pat_ident(self, pattern);
    }

    // Only a closure can need `mut` to be called, so `let mut rope = rope(..)` still calls the op.
    fn visit_local(&mut self, statement: &syn::Local) {
        syn::visit::visit_local(self, statement);
        if let (syn::Pat::Ident(pattern), Some(init)) = (&statement.pat, &statement.init)
            && !matches!(*init.expr, Expr::Closure(_))
        {
            self.0.insert(pattern.ident.clone(), false);
        }
    }
}

struct Ops<'a> {
    root: &'a Path,
    variables: Variables,
}

impl Ops<'_> {
    /// What replaces `path`, which is called with so many `arguments` or else used as a value.
    fn function(&self, path: &Path, arguments: Option<usize>) -> Option<Expr> {
        let last = path.segments.last().filter(|last| last.arguments.is_none())?;
        let (module, name, _) = (FUNCTIONS.iter())
            .find(|(_, name, count)| last.ident == name && arguments.is_none_or(|given| given == *count))?;
        let span = pointing_at(last);
        let root = moved_to(self.root, span);
        let (module, name) = (Ident::new(module, span), Ident::new(name, span));

        let parents: Vec<_> = path.segments.iter().rev().skip(1).map(|segment| &segment.ident).collect();
        let found = match parents[..] {
            [parent, top] if *parent == module && top == "candle_nn" => {
                return Some(parse_quote_spanned!(span=> #root::ops::#name));
            }
            // The constructor `candle_nn::rms_norm`, or a function of some type.
            [parent, ..] if parent == "candle_nn" || is_capitalised(parent) => return None,
            [_, ..] => None,
            [] => match self.variables.0.get(&last.ident) {
                None => None,
                // Perhaps a closure, which must not move.
                Some(false) if arguments.is_some() => Some(quote!(&)),
                Some(_) => return None,
            },
        };
        // The name may be an import of candle's function or the user's own. The compiler tells them apart by type,
        // and the import stays in use.
        Some(parse_quote_spanned! {span=>
            #root::__private::Op::new(
                #found #path,
                #found #root::__private::candle_nn::#module::#name,
                #root::ops::#name,
            ).choose()
        })
    }

    fn method(&self, call: &mut ExprMethodCall) {
        let is_faulty = METHODS.iter().any(|(name, count)| call.method == name && call.args.len() == *count);
        let on_self = matches!(&*call.receiver, Expr::Path(receiver) if receiver.path.is_ident("self"));
        if is_faulty && !on_self {
            let (span, tensor) = (pointing_at(&call.method), &call.receiver);
            let root = moved_to(self.root, span);
            *call.receiver = parse_quote_spanned!(span=> #root::__private::Differentiable(&#tensor));
        }
    }
}

impl VisitMut for Ops<'_> {
    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        let (function, arguments) = match expr {
            Expr::Call(call) if matches!(*call.func, Expr::Path(_)) => {
                call.args.iter_mut().for_each(|argument| self.visit_expr_mut(argument));
                (&mut *call.func, Some(call.args.len()))
            }
            Expr::Path(_) => (expr, None),
            _ => return visit_mut::visit_expr_mut(self, expr),
        };
        if let Expr::Path(ExprPath { qself: None, path, .. }) = function
            && let Some(replacement) = self.function(path, arguments)
        {
            *function = replacement;
        }
    }

    fn visit_expr_method_call_mut(&mut self, call: &mut ExprMethodCall) {
        visit_mut::visit_expr_method_call_mut(self, call);
        self.method(call);
    }

    fn visit_macro_mut(&mut self, call: &mut Macro) {
        visit_macro_arguments(self, call);
    }

    fn visit_item_mut(&mut self, item: &mut syn::Item) {
        if let syn::Item::Fn(function) = item {
            self.visit_block_mut(&mut function.block);
        }
    }
}
