//! Spares a checkpointed block its last matrix multiplication when it runs again.
//!
//! Most blocks end in `add(residual, linear(x))`, and no gradient needs that product. The first run notices such an
//! ending, and the second has zeros in the product's place.

use std::cell::RefCell;

use candle_core::{Result, Tensor, TensorId};

/// The last two operations of a block.
pub(super) struct Ending {
    /// Used nowhere else in the block.
    pub(super) weight: TensorId,
    pub(super) input: Tensor,
    pub(super) residual: Tensor,
}

#[derive(Default)]
enum Run {
    #[default]
    Ordinary,
    First(Trace),
    /// The weight whose product is skipped, and then that product's input.
    Again(TensorId, Option<Tensor>),
}

#[derive(Default)]
struct Trace {
    weights: Vec<TensorId>,
    /// The block's input, and each sum so far.
    sums: Vec<TensorId>,
    last: Option<Product>,
    /// With the result of its sum.
    ending: Option<(Ending, TensorId)>,
}

struct Product {
    weight: TensorId,
    input: Tensor,
    result: TensorId,
    /// So many sums came before it, and so cannot depend on it.
    earlier: usize,
}

thread_local!(static RUN: RefCell<Run> = RefCell::default());

fn during<R>(run: Run, work: impl FnOnce() -> R) -> (R, Run) {
    struct Restore(Run);
    impl Drop for Restore {
        fn drop(&mut self) {
            RUN.set(std::mem::take(&mut self.0));
        }
    }
    let _restore = Restore(RUN.replace(run));
    (work(), RUN.take())
}

/// `forward(x)`, and its ending if it has one.
pub(super) fn watch(x: &Tensor, forward: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<(Tensor, Option<Ending>)> {
    let (output, run) = during(Run::First(Trace { sums: vec![x.id()], ..Trace::default() }), || forward(x));
    let output = output?;
    let Run::First(Trace { weights, ending: Some((ending, sum)), .. }) = run else { return Ok((output, None)) };
    let is_last = sum == output.id() && weights.iter().filter(|&&id| id == ending.weight).count() == 1;
    Ok((output, is_last.then_some(ending)))
}

/// Runs `forward` without the product with `weight`. Also gives that product's input, if it came up.
pub(super) fn skipping(
    weight: Option<TensorId>,
    forward: impl FnOnce() -> Result<Tensor>,
) -> Result<(Tensor, Option<Tensor>)> {
    let (output, run) = during(weight.map_or(Run::Ordinary, |weight| Run::Again(weight, None)), forward);
    Ok((output?, if let Run::Again(_, input) = run { input } else { None }))
}

/// Whether zeros will do for the product of `x` with `weight`.
pub(super) fn is_skipped(x: &Tensor, weight: &Tensor) -> bool {
    RUN.with_borrow_mut(|run| match run {
        Run::Again(id, input @ None) if *id == weight.id() => {
            *input = Some(x.detach());
            true
        }
        _ => false,
    })
}

pub(super) fn note_product(x: &Tensor, weight: &Tensor, result: &Tensor) {
    with_trace(|trace| {
        let (weight, earlier) = (weight.id(), trace.sums.len());
        trace.weights.push(weight);
        (trace.last, trace.ending) = (Some(Product { weight, input: x.detach(), result: result.id(), earlier }), None);
    });
}

pub(super) fn note_sum([left, right]: [&Tensor; 2], result: &Tensor) {
    with_trace(|trace| {
        trace.ending = trace.last.take().and_then(|Product { weight, input, result: product, earlier }| {
            let fits = |[one, other]: &[&Tensor; 2]| one.id() == product && trace.sums[..earlier].contains(&other.id());
            let [_, residual] = [[left, right], [right, left]].into_iter().find(fits)?;
            Some((Ending { weight, input, residual: residual.detach() }, result.id()))
        });
        trace.sums.push(result.id());
    });
}

fn with_trace(note: impl FnOnce(&mut Trace)) {
    RUN.with_borrow_mut(|run| {
        if let Run::First(trace) = run {
            note(trace);
        }
    });
}
