//! Base layers that bring their own forward pass.

use std::fmt::{self, Debug};
use std::sync::Arc;

use candle_core::backend::BackendStorage;
use candle_core::quantized::QMatMul;
use candle_core::{CpuStorage, CudaStorage, CustomOp2, DType, Device, Layout, MetalStorage, Module, Shape, Tensor};

use super::{Draws, Kind, Layer};
use crate::error::{Error, Result};
use crate::ops;

/// A linear layer that has no dense weight to lend, such as a quantised one. Its forward needs no backward pass.
///
/// Mark such a field `#[lora(layer)]`, or wrap it with [`Adapted::new`](super::Adapted::new). It cannot be merged.
pub trait OpaqueLinear: Module + Debug + Send + Sync {
    /// How many outputs and inputs it has.
    fn sizes(&self) -> (usize, usize);

    /// Where it computes.
    fn device(&self) -> Device;

    /// Works out the weight, `[outputs, inputs]`. The result is used once and dropped.
    fn dense_weight(&self) -> candle_core::Result<Tensor>;

    /// The bias that its forward adds.
    fn bias(&self) -> Option<&Tensor> {
        None
    }

    /// The gradient of the input, `gradient · W`, given that of the output.
    fn input_gradient(&self, gradient: &Tensor) -> candle_core::Result<Tensor> {
        ops::linear(gradient, &self.dense_weight()?.detach().t()?, None)
    }
}

impl OpaqueLinear for QMatMul {
    fn sizes(&self) -> (usize, usize) {
        let shape = match self {
            Self::QTensor(weight) => weight.shape(),
            Self::Tensor(weight) | Self::TensorF16(weight) => weight.shape(),
        };
        shape.dims2().unwrap_or_default()
    }

    fn device(&self) -> Device {
        match self {
            Self::QTensor(weight) => weight.device(),
            Self::Tensor(weight) | Self::TensorF16(weight) => weight.device().clone(),
        }
    }

    fn dense_weight(&self) -> candle_core::Result<Tensor> {
        match self {
            Self::QTensor(weight) => weight.dequantize(&weight.device()),
            Self::Tensor(weight) | Self::TensorF16(weight) => Ok(weight.clone()),
        }
    }
}

#[derive(Clone)]
pub(super) enum Custom {
    /// A differentiable forward over constant weights.
    Constant(Arc<dyn Module + Send + Sync>),
    /// A differentiable forward over variables, which must get no gradient.
    Variable(Arc<dyn Module + Send + Sync>),
    Opaque(Arc<dyn OpaqueLinear>),
}

impl Custom {
    pub(super) fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        match self {
            Self::Constant(layer) => layer.forward(x),
            Self::Variable(layer) if x.track_op() => {
                let layer = Arc::clone(layer);
                // Only the input's gradient is taken from the second run.
                ops::recompute(x, &[], move |x: &Tensor| {
                    layer.forward(x).map(|y| if ops::grad_enabled() { y } else { y.detach() })
                })
            }
            Self::Variable(layer) => Ok(layer.forward(x)?.detach()),
            Self::Opaque(layer) => {
                let y = layer.forward(&x.detach().contiguous()?)?.detach();
                if x.track_op() { x.apply_op2(&y.force_contiguous()?, Reattach(Arc::clone(layer))) } else { Ok(y) }
            }
        }
    }
}

impl Debug for Custom {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Custom")
    }
}

/// Returns its second operand, an opaque layer's output, and sends the gradient to the first, that layer's input.
struct Reattach(Arc<dyn OpaqueLinear>);

macro_rules! second_operand {
    ($($method:ident: $storage:ty),*) => {$(
        fn $method(&self, _: &$storage, _: &Layout, y: &$storage, at: &Layout) -> candle_core::Result<($storage, Shape)> {
            Ok((y.try_clone(at)?, at.shape().clone()))
        }
    )*};
}

impl CustomOp2 for Reattach {
    fn name(&self) -> &'static str {
        "opaque-linear"
    }

    second_operand!(cpu_fwd: CpuStorage, cuda_fwd: CudaStorage, metal_fwd: MetalStorage);

    fn bwd(
        &self,
        x: &Tensor,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> candle_core::Result<(Option<Tensor>, Option<Tensor>)> {
        Ok((Some(self.0.input_gradient(gradient)?.to_dtype(x.dtype())?), None))
    }
}

impl Layer {
    /// Refuses a custom layer that does more than apply its weights, before those are used in its stead.
    pub(super) fn check_plain_forward(&self) -> Result<()> {
        let Some(Custom::Constant(custom) | Custom::Variable(custom)) = &self.custom else { return Ok(()) };
        let (dims, weight) = (self.base_dims(), &self.base.weight);
        let dilation = match self.kind {
            Kind::Conv1d(config) => config.dilation,
            Kind::Conv2d(config) => config.dilation,
            _ => 1,
        };
        let probe = if self.kind == Kind::Embedding {
            Tensor::new(&[[0, dims[0] as u32 - 1]], weight.device())?
        } else {
            let window = dims[2..].iter().map(|kernel| kernel * dilation + 1);
            let shape: Vec<_> = [2, self.kind.sizes(&dims).1].into_iter().chain(window).collect();
            let dtype = if weight.dtype().is_float() { weight.dtype() } else { DType::F32 };
            Draws::new(0).uniform(1.0, &shape, weight.device())?.to_dtype(dtype)?
        };
        let plain = self.kind.apply(&probe, weight, self.base.bias.as_ref())?.to_dtype(DType::F32)?;
        // A layer that does not take this input cannot be compared, so it is taken at its word.
        let Ok(own) = custom.forward(&probe) else { return Ok(()) };
        let largest = |tensor: &Tensor| tensor.abs()?.max_all()?.to_scalar::<f32>();
        let tolerance = if weight.dtype() == DType::F32 { 1e-3 } else { 3e-2 };
        if own.dims() == plain.dims()
            && largest(&(own.to_dtype(DType::F32)? - &plain)?)? <= tolerance * largest(&plain)?
        {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "this custom layer's forward is not a plain {} of its weight and bias, which merging, DoRA and training \
             its own tensors rely on; use an unmerged low-rank adapter on it",
            self.kind
        )))
    }
}
