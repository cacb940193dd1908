//! Products in 16-bit integers. Their sums are exact, and the scales depend on the shapes alone, so threads never
//! change a result.

mod by_columns;
mod by_rows;
mod group;
mod kernel;
mod levels;
mod pairs;
mod panel;
mod pass;
mod patch;
mod product;
mod round;
mod rows;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(super) use self::panel::BLOCK_DEPTH;
pub(in crate::ops) use self::panel::RoundedPanel;
pub(in crate::ops) use self::patch::{PATCH_COLUMNS, PATCH_ROWS, multiply_patch};
pub(super) use self::product::multiply;
pub(in crate::ops) use self::round::Rounding;
pub(in crate::ops) use self::rows::RoundedRows;

/// Whether integer products are faster than f32 ones on this processor.
pub(in crate::ops) fn beats_floats() -> bool {
    kernel::KERNEL.beats_floats()
}
