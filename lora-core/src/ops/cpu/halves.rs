//! Slices to and from f16. The `half` crate converts eight at a time, each in a call of its own.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::mem::MaybeUninit;

use half::f16;

#[cfg(target_arch = "x86_64")]
use super::simd::{ISA, Isa};

pub(super) fn narrow(values: &[f32], halves: &mut [MaybeUninit<f16>]) {
    let done = match () {
        // SAFETY: both of the other variants imply F16C.
        #[cfg(target_arch = "x86_64")]
        () if *ISA != Isa::Portable => unsafe { narrow_eights(values, halves) },
        () => 0,
    };
    halves[done..].iter_mut().zip(&values[done..]).for_each(|(half, value)| _ = half.write(f16::from_f32(*value)));
}

pub(super) fn widen(halves: &[f16], values: &mut [f32]) {
    let done = match () {
        // SAFETY: both of the other variants imply F16C.
        #[cfg(target_arch = "x86_64")]
        () if *ISA != Isa::Portable => unsafe { widen_eights(halves, values) },
        () => 0,
    };
    half::slice::HalfFloatSliceExt::convert_to_f32_slice(&halves[done..], &mut values[done..]);
}

/// Returns how many it has written.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "f16c")]
fn narrow_eights(values: &[f32], halves: &mut [MaybeUninit<f16>]) -> usize {
    for (halves, values) in halves.as_chunks_mut::<8>().0.iter_mut().zip(values.as_chunks::<8>().0) {
        halves.write_copy_of_slice(&bytemuck::cast::<_, [f16; 8]>(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(
            bytemuck::cast(*values),
        )));
    }
    values.len() / 8 * 8
}

/// Likewise.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "f16c")]
fn widen_eights(halves: &[f16], values: &mut [f32]) -> usize {
    for (values, halves) in values.as_chunks_mut::<8>().0.iter_mut().zip(halves.as_chunks::<8>().0) {
        *values = bytemuck::cast(_mm256_cvtph_ps(bytemuck::cast(*halves)));
    }
    halves.len() / 8 * 8
}
