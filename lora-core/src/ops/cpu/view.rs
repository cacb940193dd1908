//! Borrowing a CPU tensor's elements without a copy.

use std::cell::Cell;
use std::ops::{Deref, Range};

use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Result, Shape, Storage, Tensor, bail};

use super::matrix::{Elements, Right};
use crate::ops::backend::Backend;
use crate::ops::weight::Weight;

pub(in crate::ops) fn tensor(values: Vec<f32>, shape: impl Into<Shape>) -> Result<Tensor> {
    Tensor::from_vec(values, shape.into(), &Device::Cpu)
}

/// Lends `change` the elements of a contiguous f32 CPU tensor, which all its views share.
pub(in crate::ops) fn change_in_place(tensor: &Tensor, change: impl FnOnce(&mut [f32])) -> Result<()> {
    struct Change<F>(Cell<Option<F>>);
    impl<F: FnOnce(&mut [f32])> InplaceOp1 for Change<F> {
        fn name(&self) -> &'static str {
            "change-in-place"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
            let (CpuStorage::F32(values), Some((start, end))) = (storage, layout.contiguous_offsets()) else {
                bail!("only a contiguous f32 tensor can be changed in place");
            };
            self.0.take().into_iter().for_each(|change| change(&mut values[start..end]));
            Ok(())
        }
    }
    tensor.inplace_op1(&Change(Cell::new(Some(change))))
}

/// candle does not export the type of its read guard.
type Guard<'a> = Box<dyn Deref<Target = Storage> + 'a>;

/// The elements of an f32 CPU tensor in row-major order: borrowed if they lie so, else copied.
pub(in crate::ops) enum Floats<'a> {
    Borrowed(Guard<'a>, Range<usize>),
    Copied(Vec<f32>),
}

impl<'a> Floats<'a> {
    pub(in crate::ops) fn of(tensor: &'a Tensor) -> Result<Self> {
        match tensor.layout().contiguous_offsets() {
            Some((start, end)) if tensor.dtype() == DType::F32 && tensor.device().is_cpu() => {
                Ok(Self::Borrowed(Box::new(tensor.storage_and_layout().0), start..end))
            }
            _ => tensor.detach().to_dtype(DType::F32)?.flatten_all()?.to_vec1().map(Self::Copied),
        }
    }

    pub(in crate::ops) fn as_slice(&self) -> &[f32] {
        match self {
            Self::Borrowed(guard, range) => match &***guard {
                Storage::Cpu(CpuStorage::F32(values)) => &values[range.clone()],
                _ => unreachable!("`of` borrows f32 CPU tensors only"),
            },
            Self::Copied(values) => values,
        }
    }
}

/// A weight that the matrix product can read as it is stored.
pub(in crate::ops) struct WeightView<'a> {
    guard: Guard<'a>,
    weight: &'a Tensor,
}

impl<'a> WeightView<'a> {
    pub(in crate::ops) fn takes(weight: &Tensor) -> bool {
        let is_float = matches!(weight.dtype(), DType::F32 | DType::F16 | DType::BF16);
        let is_laid_out = weight.is_contiguous() || (is_float && weight.is_fortran_contiguous());
        let is_known = is_float || Weight::of(weight).format().is_some();
        weight.device().is_cpu() && weight.elem_count() > 0 && is_known && is_laid_out
    }

    pub(in crate::ops) fn of(weight: &'a Tensor) -> Self {
        Self { guard: Box::new(weight.storage_and_layout().0), weight }
    }

    /// The `[out, in]` matrix.
    pub(in crate::ops) fn matrix(&self) -> Result<Right<'_>> {
        let start = self.weight.layout().start_offset();
        let elements = match (&**self.guard, Weight::of(self.weight).format()) {
            (Storage::Cpu(CpuStorage::F32(data)), _) => Elements::F32(&data[start..]),
            (Storage::Cpu(CpuStorage::F16(data)), _) => Elements::F16(&data[start..]),
            (Storage::Cpu(CpuStorage::BF16(data)), _) => Elements::BF16(&data[start..]),
            (Storage::Cpu(CpuStorage::U8(data)), Some(format)) => Elements::Quantized(&data[start..], format),
            _ => bail!("the CPU kernels cannot read a {:?} weight", self.weight.dtype()),
        };
        let (outputs, inputs) = Weight::of(self.weight).dims()?;
        let transposed = !self.weight.is_contiguous();
        let (runs, width) = if transposed { (inputs, outputs) } else { (outputs, inputs) };
        Ok(Right { elements, runs, width, transposed, in_integers: false })
    }
}

impl Backend {
    /// The one that takes `tensors` beside a frozen `weight`, which may have any format.
    pub(in crate::ops) fn beside(weight: &Tensor, tensors: &[&Tensor]) -> Self {
        match Self::of(tensors) {
            Self::Cpu if !WeightView::takes(weight) => Self::Candle,
            backend => backend,
        }
    }
}
