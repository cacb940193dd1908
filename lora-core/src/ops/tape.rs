//! Records the fused operations in candle's graph without keeping their results alive.
//!
//! A node of candle's graph owns its value, so each intermediate would live until the backward pass, needed or
//! not. Here an operation is two nodes: a scalar *link*, which has the backward function, and the result, whose
//! only parent is the link. A fused operation that takes such a result hangs on its link instead, so the result is
//! freed once the caller drops it, unless a backward function has kept it.
//!
//! Between links, gradients go through an inbox, which also spares candle's habit of adding each to fresh zeros.
//! What candle passes along those edges is a count of the deliveries.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, Weak};

use candle_core::{DType, Result, Shape, Tensor, TensorId};

use super::backend::Backend;
use super::cpu::{Floats, change_in_place, pool, tensor};
use super::graph::{Apply, Gradients, Node, Output};
use super::inbox::Inbox;
use super::mutex::lock;

/// The link of each live result.
static LINKS: LazyLock<Mutex<HashMap<TensorId, Weak<Link>>>> = LazyLock::new(Mutex::default);

/// Gives an untracked value back, in the backward pass.
pub(super) type Kept = Arc<dyn Fn() -> Result<Tensor> + Send + Sync>;

/// Keeps the value of `x`, or a way to compute it again if its operation offers one.
pub(super) fn keep(x: &Tensor) -> Kept {
    match Link::of(x).and_then(|link| link.remake.clone()) {
        Some(remake) => {
            remake.keepers.fetch_add(1, Ordering::Relaxed);
            Arc::new(move || remake.value())
        }
        None => {
            let value = x.detach();
            Arc::new(move || Ok(value.clone()))
        }
    }
}

/// Whether `x` is a tracked result that its operation has [marked](Fused::rounded).
pub(super) fn is_rounded(x: &Tensor) -> bool {
    Link::of(x).is_some_and(|link| link.is_rounded)
}

/// Computes a result again, once for all the operations that kept it.
struct Remake {
    compute: Kept,
    keepers: AtomicUsize,
    /// The value, and how many keepers are still to ask for it.
    waiting: Mutex<Option<(Tensor, usize)>>,
}

impl Remake {
    fn value(&self) -> Result<Tensor> {
        let mut waiting = lock(&self.waiting);
        let (value, left) = match waiting.take() {
            Some(known) => known,
            None => ((self.compute)()?, self.keepers.load(Ordering::Relaxed)),
        };
        *waiting = (left > 1).then(|| (value.clone(), left - 1));
        Ok(value)
    }
}

struct Link {
    node: Tensor,
    inbox: Arc<Inbox>,
    remake: Option<Arc<Remake>>,
    is_rounded: bool,
    result: OnceLock<TensorId>,
}

impl Link {
    fn of(x: &Tensor) -> Option<Arc<Self>> {
        lock(&LINKS).get(&x.id())?.upgrade()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if let Some(result) = self.result.get() {
            lock(&LINKS).remove(result);
        }
    }
}

/// What a backward function knows of an input. To have its value, it must [`keep`] it.
pub(super) struct Input {
    shape: Shape,
    dtype: DType,
    is_tracked: bool,
    inbox: Option<Arc<Inbox>>,
}

impl Input {
    pub(super) fn is_tracked(&self) -> bool {
        self.is_tracked
    }

    /// The gradient that `compute` gives, if anything needs it.
    pub(super) fn gradient(&self, compute: impl FnOnce() -> Vec<f32>) -> Result<Option<Tensor>> {
        self.is_tracked.then(|| tensor(compute(), &self.shape)).transpose()
    }

    /// The same for a `compute` that adds the gradients which came earlier, and so spares a pass over memory.
    pub(super) fn gradient_with_earlier(
        &self,
        compute: impl FnOnce(Option<&[f32]>) -> Vec<f32>,
    ) -> Result<Option<Tensor>> {
        let earlier = self.inbox.as_deref().and_then(Inbox::take);
        let earlier = earlier.as_ref().map(Floats::of).transpose()?;
        self.gradient(|| compute(earlier.as_ref().map(Floats::as_slice)))
    }

    /// The same for a gradient that can also be added in place, to one that an earlier call has made.
    pub(super) fn gradient_or_add(
        &self,
        compute: impl FnOnce() -> Vec<f32>,
        add: impl FnOnce(&mut [f32]),
    ) -> Result<Option<Tensor>> {
        let sum = match self.inbox.as_deref().and_then(Inbox::take_unshared) {
            Some(sum) => change_in_place(&sum, add).map(|()| Some(sum))?,
            None => self.gradient(compute)?,
        };
        self.inbox.iter().zip(&sum).for_each(|(inbox, sum)| inbox.expect_unshared(sum));
        Ok(sum)
    }

    /// The same for a gradient that is a tensor, of any type and with as many elements.
    pub(super) fn tensor(&self, compute: impl FnOnce() -> Result<Tensor>) -> Result<Option<Tensor>> {
        self.is_tracked.then(|| compute()?.to_dtype(self.dtype)?.contiguous()?.reshape(&self.shape)).transpose()
    }
}

enum Value {
    Floats(Vec<f32>, Shape),
    /// Outside the graph, on any device.
    Tensor(Tensor),
}

/// A fused operation whose result has been computed.
pub(super) struct Fused<'a, const N: usize> {
    name: &'static str,
    inputs: [&'a Tensor; N],
    value: Value,
    remake: Option<Arc<Remake>>,
    is_rounded: bool,
}

impl<'a, const N: usize> Fused<'a, N>
where
    Node<N>: Apply<N>,
{
    pub(super) fn new(name: &'static str, inputs: [&'a Tensor; N], values: Vec<f32>, shape: impl Into<Shape>) -> Self {
        Self { name, inputs, value: Value::Floats(values, shape.into()), remake: None, is_rounded: false }
    }

    /// For a `result` that candle's operations made from the inputs' detached values.
    pub(super) fn of_tensor(name: &'static str, inputs: [&'a Tensor; N], result: Tensor) -> Self {
        Self { name, inputs, value: Value::Tensor(result), remake: None, is_rounded: false }
    }

    /// Says whether the result comes from operands that were rounded to 16 bits.
    pub(super) fn rounded(self, is_rounded: bool) -> Self {
        Self { is_rounded, ..self }
    }

    /// Offers a cheap way to compute the result again, from what the backward function keeps anyway.
    pub(super) fn remade_by(self, remake: impl Fn() -> Result<Tensor> + Send + Sync + 'static) -> Self {
        let remake = Remake { compute: Arc::new(remake), keepers: AtomicUsize::new(0), waiting: Mutex::default() };
        Self { remake: Some(Arc::new(remake)), ..self }
    }

    /// The result. `backward` turns its gradient into one for each tracked input.
    pub(super) fn record(
        self,
        backward: impl Fn(&[Input; N], &Tensor) -> Gradients<N> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        if !self.inputs.iter().any(|input| input.track_op()) {
            return match self.value {
                Value::Floats(values, shape) => tensor(values, shape),
                Value::Tensor(result) => Ok(result),
            };
        }
        let output = match self.value {
            Value::Floats(values, shape) => (values, shape).into(),
            Value::Tensor(result) if Backend::of(&[&result]) == Backend::Cpu => {
                let [copy] = pool::map_elements([Floats::of(&result)?.as_slice()], |_, value| value);
                (copy, result.shape()).into()
            }
            Value::Tensor(result) => Output::copy_of(&result)?,
        };
        let (links, nothing) = (self.inputs.map(Link::of), Tensor::zeros((), DType::F32, self.inputs[0].device())?);
        let parents = std::array::from_fn(|index| match &links[index] {
            Some(link) => &link.node,
            None if self.inputs[index].track_op() => self.inputs[index],
            None => &nothing,
        });
        let inputs: [Input; N] = std::array::from_fn(|index| Input {
            shape: self.inputs[index].shape().clone(),
            dtype: self.inputs[index].dtype(),
            is_tracked: self.inputs[index].track_op(),
            inbox: links[index].as_ref().map(|link| link.inbox.clone()),
        });

        let inbox = Arc::<Inbox>::default();
        let own_inbox = inbox.clone();
        let node = Node::new(self.name, Output::copy_of(&nothing)?, move |_, deliveries| {
            let mut gradients = backward(&inputs, &own_inbox.collect(deliveries)?)?;
            for (gradient, input) in gradients.iter_mut().zip(&inputs) {
                if let Some(inbox) = &input.inbox {
                    *gradient = gradient.take().map(|gradient| inbox.deliver(gradient)).transpose()?;
                }
            }
            Ok(gradients)
        });
        let (remake, is_rounded) = (self.remake, self.is_rounded);
        let link = Arc::new(Link { node: node.apply(parents)?, inbox, remake, is_rounded, result: OnceLock::new() });

        let owned = link.clone();
        let deliver = move |_: [&Tensor; 1], grad: &Tensor| Ok([Some(owned.inbox.deliver(grad.clone())?)]);
        let result = link.node.apply_op1(Node::new(self.name, output, deliver))?;
        lock(&LINKS).insert(*link.result.get_or_init(|| result.id()), Arc::downgrade(&link));
        Ok(result)
    }

    /// As [`record`](Self::record), for a `backward` that takes the result before its gradient.
    pub(super) fn record_keeping_result(
        self,
        backward: impl Fn(&[Input; N], &Tensor, &Tensor) -> Gradients<N> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let slot = Arc::<OnceLock<Tensor>>::default();
        let kept = slot.clone();
        let result = self.record(move |inputs, grad| backward(inputs, kept.wait(), grad))?;
        slot.get_or_init(|| result.detach());
        Ok(result)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Var};

    use super::*;

    fn doubled(x: &Tensor) -> Result<Tensor> {
        let twice = |x: &Tensor| (x.detach() * 2.0)?.to_vec1::<f32>();
        Fused::new("double", [x], twice(x)?, x.shape()).record(move |[x], grad| {
            let grad = twice(grad)?;
            Ok([x.gradient(|| grad)?])
        })
    }

    #[test]
    fn a_dropped_intermediate_is_freed_and_the_gradient_still_flows() -> Result<()> {
        let x = Var::new(&[1f32, 2.], &Device::Cpu)?;
        let middle = doubled(&x)?;
        let (id, y) = (middle.id(), doubled(&middle)?);
        assert!(lock(&LINKS).contains_key(&id));
        drop(middle);
        assert!(!lock(&LINKS).contains_key(&id));
        assert_eq!(y.sum_all()?.backward()?.get(&x).unwrap().to_vec1::<f32>()?, [4., 4.]);
        Ok(())
    }

    #[test]
    fn gradients_add_up_over_fused_and_plain_users_in_every_pass() -> Result<()> {
        let x = Var::new(&[1f32, 2.], &Device::Cpu)?;
        let middle = doubled(&x)?;
        let loss = ((doubled(&middle)? + doubled(&middle)?)? + middle.sqr()?)?.sum_all()?;
        for _ in 0..2 {
            assert_eq!(loss.backward()?.get(&x).unwrap().to_vec1::<f32>()?, [16., 24.]);
        }
        Ok(())
    }

    #[test]
    fn a_result_is_remade_once_for_all_its_keepers_and_then_let_go() -> Result<()> {
        let (x, runs) = (Var::new(&[1f32], &Device::Cpu)?, Arc::new(AtomicUsize::new(0)));
        let remake = move || tensor(vec![runs.fetch_add(1, Ordering::Relaxed) as f32], ());
        let y = Fused::new("count", [&x], vec![0.0], ()).remade_by(remake).record(|_, _| Ok([None]))?;
        let keepers = [keep(&y), keep(&y), keep(&y)];
        let asked: Result<Vec<f32>> = keepers.iter().cycle().take(6).map(|kept| kept()?.to_scalar()).collect();
        assert_eq!(asked?, [0., 0., 0., 1., 1., 1.]);
        Ok(())
    }

    #[test]
    fn what_a_failed_pass_left_behind_is_an_error_and_not_a_wrong_gradient() -> Result<()> {
        let x = Var::new(&[1f32, 2.], &Device::Cpu)?;
        let y = doubled(&x)?;
        Link::of(&y).unwrap().inbox.deliver(x.ones_like()?)?;
        assert!(y.sum_all()?.backward().unwrap_err().to_string().contains("run the forward pass again"));
        Ok(())
    }
}
