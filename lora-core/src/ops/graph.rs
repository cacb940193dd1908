//! Puts results that were computed outside candle into its graph.

use std::cell::RefCell;
use std::sync::Mutex;

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, Error, Layout, MetalStorage, Result, Shape, Storage,
    Tensor, TensorId, bail,
};

use super::mutex::lock;

/// The adapters' variables that count as constants.
pub(super) enum Frozen {
    None,
    All,
    Only(Vec<TensorId>),
}

thread_local!(static FROZEN: RefCell<Frozen> = const { RefCell::new(Frozen::None) });

/// Runs `work` with this thread's adapters treated as constants, so that no graph keeps activations alive.
///
/// Wrap evaluation and generation in it.
pub fn no_grad<R>(work: impl FnOnce() -> R) -> R {
    with_frozen(Frozen::All, work)
}

/// Whether this thread's results may be differentiated.
pub(crate) fn grad_enabled() -> bool {
    FROZEN.with_borrow(|frozen| matches!(frozen, Frozen::None))
}

/// Whether `variable` is to be left out of the graph for now.
pub(crate) fn is_frozen(variable: &Tensor) -> bool {
    FROZEN.with_borrow(|frozen| match frozen {
        Frozen::None => false,
        Frozen::All => true,
        Frozen::Only(ids) => ids.contains(&variable.id()),
    })
}

pub(super) fn with_frozen<R>(frozen: Frozen, work: impl FnOnce() -> R) -> R {
    struct Restore(Frozen);
    impl Drop for Restore {
        fn drop(&mut self) {
            FROZEN.set(std::mem::replace(&mut self.0, Frozen::None));
        }
    }
    let _restore = Restore(FROZEN.replace(frozen));
    work()
}

/// The gradient of each input. One that is tracked and is not a variable must have one, or candle panics.
pub(super) type Gradients<const N: usize> = Result<[Option<Tensor>; N]>;

/// From an operation's inputs and its output's gradient.
type Backward<const N: usize> = Box<dyn Fn([&Tensor; N], &Tensor) -> Gradients<N> + Send + Sync>;

/// An operation on `N` tensors whose result is already known.
pub(super) struct Node<const N: usize> {
    name: &'static str,
    output: Mutex<Option<(Storage, Shape)>>,
    backward: Backward<N>,
}

impl<const N: usize> Node<N> {
    pub(super) fn new(
        name: &'static str,
        output: impl Into<Output>,
        backward: impl Fn([&Tensor; N], &Tensor) -> Gradients<N> + Send + Sync + 'static,
    ) -> Self {
        let Output(storage, shape) = output.into();
        Self { name, output: Mutex::new(Some((storage, shape))), backward: Box::new(backward) }
    }

    fn take(&self) -> Result<(Storage, Shape)> {
        let output = lock(&self.output).take();
        output.ok_or_else(|| Error::msg(format!("{} was applied twice", self.name)))
    }
}

/// The elements and shape of a node's result.
pub(super) struct Output(Storage, Shape);

impl Output {
    /// A copy of a tensor on any device.
    pub(super) fn copy_of(tensor: &Tensor) -> Result<Self> {
        let is_compact = tensor.is_contiguous() && tensor.layout().start_offset() == 0;
        let compact = if is_compact { tensor.detach() } else { tensor.detach().force_contiguous()? };
        let (storage, layout) = compact.storage_and_layout();
        Ok(Self(storage.try_clone(layout)?, tensor.shape().clone()))
    }
}

impl<S: Into<Shape>> From<(Vec<f32>, S)> for Output {
    fn from((values, shape): (Vec<f32>, S)) -> Self {
        Self(Storage::Cpu(CpuStorage::F32(values)), shape.into())
    }
}

macro_rules! hand_over {
    ($($input:ident),+) => {
        fn name(&self) -> &'static str {
            self.name
        }
        hand_over!(@on cpu_fwd, Cpu, CpuStorage, $($input),+);
        hand_over!(@on cuda_fwd, Cuda, CudaStorage, $($input),+);
        hand_over!(@on metal_fwd, Metal, MetalStorage, $($input),+);
    };
    (@on $method:ident, $device:ident, $storage:ty, $($input:ident),+) => {
        fn $method(&self, $($input: &$storage, _: &Layout),+) -> Result<($storage, Shape)> {
            match self.take()? {
                (Storage::$device(storage), shape) => Ok((storage, shape)),
                _ => bail!("the result of {} is not on the device of its inputs", self.name),
            }
        }
    };
}

impl CustomOp1 for Node<1> {
    hand_over!(_a);

    fn bwd(&self, a: &Tensor, _: &Tensor, grad: &Tensor) -> Result<Option<Tensor>> {
        (self.backward)([a], grad).map(|[a]| a)
    }
}

impl CustomOp2 for Node<2> {
    hand_over!(_a, _b);

    fn bwd(&self, a: &Tensor, b: &Tensor, _: &Tensor, grad: &Tensor) -> Result<(Option<Tensor>, Option<Tensor>)> {
        (self.backward)([a, b], grad).map(Into::into)
    }
}

impl CustomOp3 for Node<3> {
    hand_over!(_a, _b, _c);

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        c: &Tensor,
        _: &Tensor,
        grad: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        (self.backward)([a, b, c], grad).map(Into::into)
    }
}

/// `y`, which was computed from `x` outside the graph, with `backward` to turn `x` and its gradient into that of `x`.
pub(crate) fn attach(
    x: &Tensor,
    y: &Tensor,
    backward: impl Fn(&Tensor, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    x.apply_op1(Node::new("attached", Output::copy_of(y)?, move |[x], grad| Ok([Some(backward(x, grad)?)])))
}

/// The backward pass of `index_select` fails on a strided gradient; that of a product with one makes it dense.
pub(crate) fn with_dense_gradient(selected: &Tensor) -> Result<Tensor> {
    if selected.track_op() { selected.affine(1.0, 0.0) } else { Ok(selected.clone()) }
}

/// Applies a node to as many tensors as it takes.
pub(super) trait Apply<const N: usize> {
    fn apply(self, inputs: [&Tensor; N]) -> Result<Tensor>;
}

impl Apply<1> for Node<1> {
    fn apply(self, [a]: [&Tensor; 1]) -> Result<Tensor> {
        a.apply_op1(self)
    }
}

impl Apply<2> for Node<2> {
    fn apply(self, [a, b]: [&Tensor; 2]) -> Result<Tensor> {
        a.apply_op2(b, self)
    }
}

impl Apply<3> for Node<3> {
    fn apply(self, [a, b, c]: [&Tensor; 3]) -> Result<Tensor> {
        a.apply_op3(b, c, self)
    }
}
