//! What the CPU kernels are built from: threads, vector instructions and the matrix product.
//!
//! All of the kernels' `unsafe` is in this module, behind interfaces that check their bounds.

mod allocator;
mod block;
mod dots;
mod fma;
mod gemm;
mod halves;
mod integer;
pub(super) mod math;
mod matrix;
mod method;
mod outer;
mod pack;
mod parts;
pub(super) mod pool;
mod simd;
mod square;
mod tile;
mod vector;
mod view;
mod workers;

pub(crate) use allocator::keep_freed_memory;
pub(super) use block::Block;
pub(super) use fma::Fma;
pub(super) use gemm::{multiply, multiply_on_this_thread, product};
pub(super) use integer::{
    PATCH_COLUMNS, PATCH_ROWS, RoundedPanel, RoundedRows, Rounding, beats_floats, multiply_patch,
};
pub(super) use matrix::{Left, Right, Term};
pub(crate) use method::Method;
pub(super) use outer::sum_outer_products;
pub(super) use pack::{Packed, Panels};
pub(crate) use simd::is_enabled;
pub(super) use simd::{LANES, Line, isa_in_use, nibbles, prefetch, vectorized, vectorized_with};
pub(super) use square::transpose_lines;
pub(super) use tile::{Start, sweep};
pub(super) use vector::{Vector, Zeros, with_vectors};
pub(super) use view::{Floats, WeightView, change_in_place, tensor};
