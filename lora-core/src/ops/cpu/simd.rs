//! Vector instructions, chosen when the program runs.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::sync::LazyLock;

use half::f16;

use super::fma::Fma;

/// Floats in a cache line, which is the width that the kernels work in on every processor.
pub(in crate::ops) const LANES: usize = 16;

pub(in crate::ops) type Line = [f32; LANES];

/// The instructions in use. A variant other than `Portable` exists only if the processor has its features.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::ops) enum Isa {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

impl Isa {
    /// Whether a register holds a whole line.
    #[inline(always)]
    pub(super) fn is_widest(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => true,
            _ => false,
        }
    }
}

/// The name of the instructions in use, and whether training may rely on them without a check.
pub(in crate::ops) fn isa_in_use() -> (&'static str, bool) {
    match *ISA {
        Isa::Portable => ("portable", cfg!(target_arch = "x86_64")),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => ("AVX2", true),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => ("AVX-512", false),
        #[cfg(target_arch = "aarch64")]
        Isa::Neon => ("NEON", false),
    }
}

pub(super) fn kernels_are(choice: &str) -> bool {
    std::env::var_os("LORA_KERNELS").is_some_and(|value| value == choice)
}

/// Whether the fused kernels are used at all.
pub(crate) fn is_enabled() -> bool {
    static PLAIN: LazyLock<bool> = LazyLock::new(|| kernels_are("plain"));
    !*PLAIN
}

pub(super) static ISA: LazyLock<Isa> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    if !kernels_are("portable")
        && is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
    {
        return if !kernels_are("avx2") && is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw") {
            Isa::Avx512
        } else {
            Isa::Avx2
        };
    }
    #[cfg(target_arch = "aarch64")]
    if !kernels_are("portable") && cfg!(target_feature = "neon") {
        return Isa::Neon;
    }
    Isa::Portable
});

/// Runs `kernel` compiled for the processor's vector instructions.
///
/// Only what is inlined here is compiled so: mark the closure, and what it calls, `#[inline(always)]`.
#[inline(always)]
pub(in crate::ops) fn vectorized<R>(kernel: impl FnOnce() -> R) -> R {
    vectorized_with(
        #[inline(always)]
        |_| kernel(),
    )
}

/// As [`vectorized`], for a kernel that needs to know whether those instructions have a multiply-add.
#[inline(always)]
pub(in crate::ops) fn vectorized_with<R>(kernel: impl FnOnce(Fma) -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if *ISA != Isa::Portable {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<R>(kernel: impl FnOnce(Fma) -> R) -> R {
            kernel(Fma::Fused)
        }
        #[target_feature(enable = "avx512f,avx512bw")]
        fn with_avx512<R>(kernel: impl FnOnce(Fma) -> R) -> R {
            kernel(Fma::Fused)
        }
        // SAFETY: each variant implies its function's instructions.
        return unsafe { if *ISA == Isa::Avx512 { with_avx512(kernel) } else { with_avx2(kernel) } };
    }
    kernel(Fma::BASELINE)
}

/// Hints that `len` elements from `start` are about to be used. The addresses need not be valid.
#[inline(always)]
pub(in crate::ops) fn prefetch<T>(start: *const T, len: usize) {
    let bytes = start.addr() % size_of::<Line>() + len * size_of::<T>();
    for offset in 0..bytes.div_ceil(size_of::<Line>()) {
        prefetch_line::<_, false>(start.cast::<Line>().wrapping_add(offset));
    }
}

/// A `STREAM` from memory goes to the second-level cache only, which lets far more lines be under way at once.
#[inline(always)]
pub(super) fn prefetch_line<T, const STREAM: bool>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch neither faults nor changes anything.
    unsafe {
        if STREAM { _mm_prefetch::<_MM_HINT_T1>(address.cast()) } else { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    };
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Where a cache line lies that will be read soon. It need not be valid.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Address(usize);

impl Address {
    /// Sets `lines` to those of `runs` runs of so many `bytes`, which lie `stride` bytes apart.
    pub(super) fn list(first: *const u8, [runs, stride, bytes]: [usize; 3], lines: &mut Vec<Self>) {
        const LINE: usize = size_of::<Line>();
        let offset = if stride.is_multiple_of(LINE) { first.addr() % LINE } else { LINE - 1 };
        let (each, at) = ((offset + bytes).div_ceil(LINE), |run, line| Self(first.addr() + run * stride + line * LINE));
        lines.resize(runs * each, Self(0));
        for (run, lines) in lines.chunks_exact_mut(each.max(1)).enumerate() {
            lines.iter_mut().enumerate().for_each(|(line, address)| *address = at(run, line));
        }
    }

    /// Adds to `lines` those of so many `bytes` that start one.
    pub(super) fn extend(lines: &mut Vec<Self>, first: *const u8, bytes: usize) {
        lines.extend((0..bytes / size_of::<Line>()).map(|line| Self(first.addr() + line * size_of::<Line>())));
    }

    #[inline(always)]
    pub(super) fn fetch(self) {
        prefetch_line::<u8, true>(std::ptr::without_provenance(self.0));
    }
}

/// A [`Line`] held in registers.
///
/// # Safety
///
/// Each method needs the processor to have the instructions of the implementing type.
pub(super) trait Lanes: Copy {
    unsafe fn splat(value: f32) -> Self;
    /// `self + left * right`.
    unsafe fn add_product(self, left: Self, right: Self) -> Self;
    unsafe fn scaled(levels: [i8; LANES], scale: f32) -> Self;
    unsafe fn widened(halves: &[f16; LANES]) -> Self;
    /// The sum of the lanes.
    unsafe fn total(self) -> f32;
    fn load(line: Line) -> Self;
    fn store(self) -> Line;
}

impl Lanes for Line {
    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        [value; LANES]
    }

    #[inline(always)]
    unsafe fn add_product(mut self, left: Self, right: Self) -> Self {
        for lane in 0..LANES {
            self[lane] = Fma::BASELINE.mul_add(left[lane], right[lane], self[lane]);
        }
        self
    }

    #[inline(always)]
    unsafe fn scaled(levels: [i8; LANES], scale: f32) -> Self {
        levels.map(|level| f32::from(level) * scale)
    }

    #[inline(always)]
    unsafe fn widened(halves: &[f16; LANES]) -> Self {
        let mut line = [0.0; LANES];
        half::slice::HalfFloatSliceExt::convert_to_f32_slice(&halves[..], &mut line);
        line
    }

    #[inline(always)]
    unsafe fn total(mut self) -> f32 {
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                self[lane] += self[lane + half];
            }
        }
        self[0]
    }

    #[inline(always)]
    fn load(line: Line) -> Self {
        line
    }

    #[inline(always)]
    fn store(self) -> Line {
        self
    }
}

#[cfg(target_arch = "x86_64")]
macro_rules! x86_lanes {
    (
        $registers:ty, [$($index:literal),+], $splat:ident, $fused:ident, $multiply:ident,
        $extend:ident then $convert:ident, $widen:ident from $halves:ty
    ) => {
        impl Lanes for $registers {
            #[inline(always)]
            unsafe fn splat(value: f32) -> Self {
                // SAFETY: the caller has checked for the instruction.
                [unsafe { $splat(value) }; _]
            }

            #[inline(always)]
            unsafe fn add_product(self, left: Self, right: Self) -> Self {
                // SAFETY: the caller has checked for the instruction.
                unsafe { [$($fused(left[$index], right[$index], self[$index])),+] }
            }

            #[inline(always)]
            unsafe fn scaled(levels: [i8; LANES], scale: f32) -> Self {
                // Each register takes the low bytes of its own share.
                let share = |index: usize| bytemuck::cast(u128::from_le_bytes(bytemuck::cast(levels)) >> (64 * index));
                // SAFETY: the caller has checked for the instructions.
                unsafe { [$($multiply($convert($extend(share($index))), $splat(scale))),+] }
            }

            #[inline(always)]
            unsafe fn widened(halves: &[f16; LANES]) -> Self {
                // SAFETY: the caller has checked for the instruction, and each register reads its share of the array.
                unsafe { [$($widen(halves.as_ptr().add(8 * $index).cast::<$halves>().read_unaligned())),+] }
            }

            #[inline(always)]
            unsafe fn total(self) -> f32 {
                // SAFETY: both types are sixteen floats, and either instruction set includes AVX.
                unsafe {
                    let [low, high] = std::mem::transmute::<Line, [__m256; 2]>(self.store());
                    let eight = _mm256_add_ps(low, high);
                    let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
                    let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
                    _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
                }
            }

            #[inline(always)]
            fn load(line: Line) -> Self {
                // SAFETY: both types are sixteen floats, and any bits are valid in either.
                unsafe { std::mem::transmute::<Line, Self>(line) }
            }

            #[inline(always)]
            fn store(self) -> Line {
                // SAFETY: as for `load`.
                unsafe { std::mem::transmute::<Self, Line>(self) }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
x86_lanes!(
    [__m256; 2], [0, 1], _mm256_set1_ps, _mm256_fmadd_ps, _mm256_mul_ps,
    _mm256_cvtepi8_epi32 then _mm256_cvtepi32_ps, _mm256_cvtph_ps from __m128i
);
#[cfg(target_arch = "x86_64")]
x86_lanes!(
    [__m512; 1], [0], _mm512_set1_ps, _mm512_fmadd_ps, _mm512_mul_ps,
    _mm512_cvtepi8_epi32 then _mm512_cvtepi32_ps, _mm512_cvtph_ps from __m256i
);

/// A tile of six rows takes 24 of the 32 registers, and a line of the right operand four more.
#[cfg(target_arch = "aarch64")]
pub(super) type Neon = [float32x4_t; 4];

#[cfg(target_arch = "aarch64")]
impl Lanes for Neon {
    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the caller has checked for NEON.
        [unsafe { vdupq_n_f32(value) }; 4]
    }

    #[inline(always)]
    unsafe fn add_product(mut self, left: Self, right: Self) -> Self {
        for index in 0..4 {
            // SAFETY: the caller has checked for NEON.
            self[index] = unsafe { vfmaq_f32(self[index], left[index], right[index]) };
        }
        self
    }

    #[inline(always)]
    unsafe fn scaled(levels: [i8; LANES], scale: f32) -> Self {
        // SAFETY: the caller has checked for NEON, and the load reads the whole array.
        unsafe {
            let bytes = vld1q_s8(levels.as_ptr());
            let (low, high) = (vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes));
            let words = [
                vmovl_s16(vget_low_s16(low)),
                vmovl_high_s16(low),
                vmovl_s16(vget_low_s16(high)),
                vmovl_high_s16(high),
            ];
            words.map(|words| vmulq_n_f32(vcvtq_f32_s32(words), scale))
        }
    }

    #[inline(always)]
    unsafe fn widened(halves: &[f16; LANES]) -> Self {
        // SAFETY: a `Line` needs no particular instructions.
        Self::load(unsafe { Line::widened(halves) })
    }

    #[inline(always)]
    unsafe fn total(self) -> f32 {
        // SAFETY: the caller has checked for NEON.
        unsafe {
            let four = vaddq_f32(vaddq_f32(self[0], self[2]), vaddq_f32(self[1], self[3]));
            vaddv_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)))
        }
    }

    #[inline(always)]
    fn load(line: Line) -> Self {
        // SAFETY: both types are sixteen floats, and any bits are valid in either.
        unsafe { std::mem::transmute::<Line, Self>(line) }
    }

    #[inline(always)]
    fn store(self) -> Line {
        // SAFETY: as for `load`.
        unsafe { std::mem::transmute::<Self, Line>(self) }
    }
}

/// The high or the low four bits of each byte, less eight. The compiler would take the bytes one at a time.
#[inline(always)]
pub(in crate::ops) fn nibbles(bytes: [u8; LANES], high: bool) -> [i8; LANES] {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE2 is part of x86-64.
    return bytemuck::cast(unsafe {
        let bytes = if high { _mm_srli_epi16::<4>(bytemuck::cast(bytes)) } else { bytemuck::cast(bytes) };
        _mm_sub_epi8(_mm_and_si128(bytes, _mm_set1_epi8(15)), _mm_set1_epi8(8))
    });
    #[cfg(not(target_arch = "x86_64"))]
    bytes.map(|byte| (if high { byte >> 4 } else { byte & 15 }) as i8 - 8)
}
