//! Code that trains wrongly, or not at all, and that no attribute mends.

use proc_macro2::Span;
use syn::visit::Visit;
use syn::{BinOp, Expr, ExprLit, ExprMethodCall, Lit};

use super::calls::{Calls, FunctionCall, MethodCall};
use super::index::Function;

const CLOSURES: [&[&str]; 5] = [&["Func", "new"], &["FuncT", "new"], &["func"], &["func_t"], &["seq"]];
const CONSTRUCTORS: [&str; 4] = ["linear", "conv1d", "conv2d", "embedding"];
const INTEGERS: [&str; 5] = ["u8", "u32", "i16", "i32", "i64"];
const CUT_OFF: &str = "gives no gradient to what comes before it";

/// Where a function puts layers into a closure or a `Sequential`.
pub(super) fn closure_of_layers(function: &Function<'_>, calls: &Calls) -> Option<Span> {
    let closure = calls.functions.iter().find(|call| CLOSURES.iter().any(|end| call.is_candles(end)))?;
    let takes_weights = names_type(&function.signature.inputs.iter().collect::<Vec<_>>(), "VarBuilder");
    takes_weights.then_some(closure.span)
}

/// Names the layers that a function binds with `let`, as the end of a message.
pub(super) fn layers_in(function: &Function<'_>) -> String {
    struct Bound(Vec<String>);
    impl Visit<'_> for Bound {
        fn visit_local(&mut self, local: &syn::Local) {
            let mut value = local.init.as_ref().map(|init| &*init.expr);
            if let Some(Expr::Try(tried)) = value {
                value = Some(&tried.expr);
            }
            if let (syn::Pat::Ident(name), Some(Expr::Call(call))) = (&local.pat, value)
                && let Expr::Path(called) = &*call.func
                && CONSTRUCTORS.iter().any(|start| super::leaves::last_word(&called.path).starts_with(start))
            {
                self.0.push(format!("`{}`", name.ident));
            }
            syn::visit::visit_local(self, local);
        }
    }
    let mut bound = Bound(Vec::new());
    bound.visit_block(function.body);
    if bound.0.is_empty() { String::new() } else { format!(". They are {}", bound.0.join(", ")) }
}

/// What stands in the way of training in one function of a model, each with the edit.
pub(super) fn of_function(function: &Function<'_>, calls: &Calls) -> Vec<(Span, String)> {
    let mut output = Names("Tensor", false);
    output.visit_return_type(&function.signature.output);
    let is_forward = output.1 && names_type(&function.signature.inputs.iter().collect::<Vec<_>>(), "Tensor");
    let of_methods =
        calls.methods.iter().filter(|_| is_forward).filter_map(|it| Some((it.call.method.span(), of_method(it)?)));
    of_methods.chain(calls.functions.iter().filter_map(|call| Some((call.span, of_call(call)?)))).collect()
}

fn of_method(MethodCall { call, bound_as }: &MethodCall) -> Option<String> {
    let name = call.method.to_string();
    let is_integer = |name: &&'static str| {
        let mut names = Names(name, false);
        call.turbofish.iter().for_each(|types| names.visit_angle_bracketed_generic_arguments(types));
        bound_as.iter().for_each(|ty| names.visit_type(ty));
        names.1
    };
    Some(match name.as_str() {
        _ if takes_last_position(call) => format!(
            "`{name}` keeps only the last position, and training needs them all; add a method that is the same without it"
        ),
        "to_vec1" | "to_vec2" | "to_vec3" if !INTEGERS.iter().any(is_integer) => format!(
            "`{name}` takes values out of the graph, so a router or any other layer that made them gets no gradient from \
             them; keep them as a tensor and pick with `gather` or `index_select`, reading only the indices"
        ),
        "slice_set" | "scatter_set" => {
            format!("`{name}` {CUT_OFF}; use `slice_assign` or `Tensor::cat` while training")
        }
        _ if name.starts_with("apply_op") && name.ends_with("_no_bwd") => {
            format!("`{name}` {CUT_OFF}; if that holds an adapter, compute this in tensor ops while training")
        }
        _ => return None,
    })
}

fn of_call(call: &FunctionCall) -> Option<String> {
    let written = &call.written;
    if let Some(op) = call.faulty_op().filter(|op| op != written || call.is_in_macro) {
        let place = if call.is_in_macro { "inside a macro" } else { "under another name" };
        return Some(format!("`{op}` {CUT_OFF}, and is not redirected {place}; call `lora_core::ops::{op}`"));
    }
    let is_cache = ["InterleavedKvCache", "RawInterleavedKvCache", "ScatteredCacheBuilder", "Cache", "RotatingCache"];
    if let Some(cache) = is_cache.into_iter().find(|cache| call.is_candles(&[cache, "new"])) {
        return Some(format!("`{cache}` {CUT_OFF}; train with a `KvCache`, or with no cache"));
    }
    (call.is_candles(&["moe_gemm"]) || call.is_candles(&["moe_gemm_gguf"]))
        .then(|| format!("`{written}` {CUT_OFF}; train with a loop over the experts' layers"))
}

/// `narrow(1, length - 1, 1)` or `i((.., length - 1, ..))`.
fn takes_last_position(call: &ExprMethodCall) -> bool {
    let is_one =
        |expr: &Expr| matches!(expr, Expr::Lit(ExprLit { lit: Lit::Int(int), .. }) if int.base10_digits() == "1");
    let is_last = |expr: &Expr| match expr {
        Expr::Range(range) => {
            range.end.is_none() && range.start.as_deref().is_some_and(|start| is_less_one(start, &is_one))
        }
        other => is_less_one(other, &is_one),
    };
    let is_of_positions =
        |dim: &Expr| is_one(dim) || matches!(dim, Expr::Path(path) if super::leaves::last_word(&path.path) == "Minus2");
    match (call.method.to_string().as_str(), &call.args.iter().collect::<Vec<_>>()[..]) {
        ("narrow", [dim, start, length]) => is_of_positions(dim) && is_last(start) && is_one(length),
        ("i", [Expr::Tuple(index)]) => index.elems.len() <= 3 && index.elems.get(1).is_some_and(is_last),
        _ => false,
    }
}

fn is_less_one(expr: &Expr, is_one: &dyn Fn(&Expr) -> bool) -> bool {
    match expr {
        Expr::Paren(inner) => is_less_one(&inner.expr, is_one),
        Expr::Binary(difference) => matches!(difference.op, BinOp::Sub(_)) && is_one(&difference.right),
        _ => false,
    }
}

fn names_type(inputs: &[&syn::FnArg], name: &'static str) -> bool {
    let mut names = Names(name, false);
    inputs.iter().for_each(|input| names.visit_fn_arg(input));
    names.1
}

/// Looks for one word.
struct Names(&'static str, bool);

impl Visit<'_> for Names {
    fn visit_ident(&mut self, ident: &syn::Ident) {
        self.1 |= ident == self.0;
    }
}
