//! The two operands of a matrix product.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::simd::{Address, prefetch};
use crate::ops::formats::Quantization;

/// One product of a sum of products.
pub(in crate::ops) type Term<'a> = (Left<'a>, Right<'a>);

/// The left operand: f32, read where it lies. One of its two strides is 1.
#[derive(Clone, Copy)]
pub(in crate::ops) struct Left<'a> {
    pub(super) data: &'a [f32],
    pub(super) rows: usize,
    pub(super) depth: usize,
    pub(super) row_stride: usize,
    pub(super) depth_stride: usize,
    pub(super) has_negligible_tail: bool,
}

impl<'a> Left<'a> {
    /// A row-major matrix that fills `data`.
    pub(in crate::ops) fn new(data: &'a [f32], width: usize) -> Self {
        Self::strided(data, data.len() / width, width, width)
    }

    pub(in crate::ops) fn strided(data: &'a [f32], rows: usize, depth: usize, row_stride: usize) -> Self {
        Self { data, rows, depth, row_stride, depth_stride: 1, has_negligible_tail: false }
    }

    /// Says that elements far below a row's largest do not matter, as in a softmax, so integers may round them away.
    pub(in crate::ops) fn with_negligible_tail(self) -> Self {
        Self { has_negligible_tail: true, ..self }
    }

    pub(in crate::ops) fn t(self) -> Self {
        let Self { rows, depth, row_stride, depth_stride, .. } = self;
        Self { rows: depth, depth: rows, row_stride: depth_stride, depth_stride: row_stride, ..self }
    }

    pub(super) fn part(self, rows: &Range<usize>, depth: &Range<usize>) -> Self {
        let data = &self.data[rows.start * self.row_stride + depth.start * self.depth_stride..];
        Self { data, rows: rows.len(), depth: depth.len(), ..self }
    }

    pub(super) fn is_in_bounds(&self) -> bool {
        self.rows == 0
            || self.depth == 0
            || (self.rows - 1) * self.row_stride + (self.depth - 1) * self.depth_stride < self.data.len()
    }
}

#[derive(Clone, Copy)]
pub(super) enum Elements<'a> {
    F32(&'a [f32]),
    F16(&'a [f16]),
    BF16(&'a [bf16]),
    Quantized(&'a [u8], Quantization),
}

/// The right operand, in the type that it is stored in: `runs` contiguous runs of `width` elements.
/// They are its rows, or its columns if it is transposed.
#[derive(Clone, Copy)]
pub(in crate::ops) struct Right<'a> {
    pub(super) elements: Elements<'a>,
    pub(super) runs: usize,
    pub(super) width: usize,
    pub(super) transposed: bool,
    pub(super) in_integers: bool,
}

impl<'a> Right<'a> {
    /// A row-major matrix that fills `data`.
    pub(in crate::ops) fn new(data: &'a [f32], width: usize) -> Self {
        Self { elements: Elements::F32(data), runs: data.len() / width, width, transposed: false, in_integers: false }
    }

    /// Whether products of many rows with this matrix round both operands to 16-bit integers.
    pub(in crate::ops) fn in_integers(self, in_integers: bool) -> Self {
        Self { in_integers, ..self }
    }

    pub(in crate::ops) fn t(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    /// Some rows of a matrix that is not transposed.
    pub(in crate::ops) fn rows(self, rows: &Range<usize>) -> Self {
        assert!(!self.transposed && rows.end <= self.runs);
        let start = rows.start * self.width;
        let elements = match self.elements {
            Elements::F32(data) => Elements::F32(&data[start..]),
            Elements::F16(data) => Elements::F16(&data[start..]),
            Elements::BF16(data) => Elements::BF16(&data[start..]),
            Elements::Quantized(data, format) => Elements::Quantized(&data[format.bytes_for(start)..], format),
        };
        Self { elements, runs: rows.len(), ..self }
    }

    pub(super) fn depth(&self) -> usize {
        if self.transposed { self.width } else { self.runs }
    }

    pub(super) fn columns(&self) -> usize {
        if self.transposed { self.runs } else { self.width }
    }

    /// A part of one run as f32: in place if it is stored so, else widened into `buffer`.
    #[inline(always)]
    pub(in crate::ops) fn widen<'b>(&self, run: usize, part: &Range<usize>, buffer: &'b mut [f32]) -> &'b [f32]
    where
        'a: 'b,
    {
        let range = run * self.width + part.start..run * self.width + part.end;
        if let Elements::F32(data) = self.elements {
            return &data[range];
        }
        let buffer = &mut buffer[..part.len()];
        match self.elements {
            Elements::F32(_) => {}
            Elements::F16(data) => data[range].convert_to_f32_slice(buffer),
            Elements::BF16(data) => {
                for (wide, narrow) in buffer.iter_mut().zip(&data[range]) {
                    *wide = widen_bf16(*narrow);
                }
            }
            Elements::Quantized(data, format) => format.decode(data, range, buffer),
        }
        buffer
    }

    /// Where a part of one run starts, which may be past the end, and its bytes.
    #[inline(always)]
    fn extent(&self, run: usize, part: &Range<usize>) -> (*const u8, usize) {
        let start = run * self.width + part.start;
        match self.elements {
            Elements::F32(data) => (data.as_ptr().wrapping_add(start).cast(), 4 * part.len()),
            Elements::F16(data) => (data.as_ptr().wrapping_add(start).cast(), 2 * part.len()),
            Elements::BF16(data) => (data.as_ptr().wrapping_add(start).cast(), 2 * part.len()),
            Elements::Quantized(data, format) => (
                data.as_ptr().wrapping_add(format.bytes_for(start)),
                format.bytes_for(part.len() + 2 * format.block_size()),
            ),
        }
    }

    /// Starts fetching a part of one run.
    #[inline(always)]
    pub(super) fn prefetch(&self, run: usize, part: &Range<usize>) {
        let (start, bytes) = self.extent(run, part);
        prefetch(start, bytes);
    }

    /// Sets `lines` to the cache lines of a rectangle.
    pub(super) fn list_lines(&self, depth: &Range<usize>, columns: &Range<usize>, lines: &mut Vec<Address>) {
        let (runs, part) = if self.transposed { (columns, depth) } else { (depth, columns) };
        let ((first, bytes), (second, _)) = (self.extent(runs.start, part), self.extent(runs.start + 1, part));
        Address::list(
            first,
            [if part.is_empty() { 0 } else { runs.len() }, second.addr() - first.addr(), bytes],
            lines,
        );
    }
}

/// `bf16::to_f32` without its branch for NaN.
#[inline(always)]
pub(super) fn widen_bf16(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}
