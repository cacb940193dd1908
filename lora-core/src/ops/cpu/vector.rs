//! A line in registers, for kernels that the compiler does not vectorise reliably by itself.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::ops::{Add, Mul, Sub};

use super::fma::Fma;
use super::simd::{ISA, Isa, LANES, Line};

/// Sixteen floats. A value exists only if the processor has its instructions, so each is made from another.
pub(in crate::ops) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self>
{
    const ISA: Isa;

    fn splat(self, value: f32) -> Self;
    fn load(self, line: &Line) -> Self;
    fn convert(self, words: &[i32; LANES]) -> Self;
    fn line(self) -> Line;
    /// `self · factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// It passes over the lanes of `other` that are NaN.
    fn max(self, other: Self) -> Self;
    /// `then` where `self` is below `other`, and else `otherwise`.
    fn if_below(self, other: Self, then: Self, otherwise: Self) -> Self;
    fn and_bits(self, mask: u32) -> Self;
    fn or_bits(self, other: Self) -> Self;
    fn shift_bits(self, left: u32) -> Self;
    /// Combines the lanes, each half with the other.
    fn fold(self, combine: impl Fn(Self, Self) -> Self) -> f32;
    /// Runs `kernel` compiled for these instructions.
    fn enter<R>(self, kernel: impl FnOnce(Self) -> R) -> R;

    #[inline(always)]
    fn load_four(self, [a, b, c, d]: [&Line; 4]) -> [Self; 4] {
        [self.load(a), self.load(b), self.load(c), self.load(d)]
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self.and_bits(u32::MAX >> 1)
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self.fold(
            #[inline(always)]
            |left, right| left + right,
        )
    }

    #[inline(always)]
    fn highest(self) -> f32 {
        self.fold(
            #[inline(always)]
            |left, right| left.max(right),
        )
    }
}

/// A vector of zeros, of the widest kind that is in use.
pub(in crate::ops) enum Zeros {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
}

impl Zeros {
    #[inline(always)]
    pub(in crate::ops) fn new() -> Self {
        match *ISA {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => Self::Avx2(Avx2::of([0.0; LANES])),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => Self::Avx512(Avx512::of([0.0; LANES])),
            _ => Self::Portable(Portable([0.0; LANES])),
        }
    }
}

/// Runs a kernel on a [`Vector`] of zeros. Mark what it calls, closures too, `#[inline(always)]`.
macro_rules! with_vectors {
    (|$zeros:ident| $kernel:expr) => {{
        use $crate::ops::cpu::{Vector, Zeros};
        match Zeros::new() {
            Zeros::Portable(zeros) => Vector::enter(
                zeros,
                #[inline(always)]
                |$zeros| $kernel,
            ),
            #[cfg(target_arch = "x86_64")]
            Zeros::Avx2(zeros) => Vector::enter(
                zeros,
                #[inline(always)]
                |$zeros| $kernel,
            ),
            #[cfg(target_arch = "x86_64")]
            Zeros::Avx512(zeros) => Vector::enter(
                zeros,
                #[inline(always)]
                |$zeros| $kernel,
            ),
        }
    }};
}
pub(in crate::ops) use with_vectors;

#[derive(Clone, Copy)]
pub(in crate::ops) struct Portable(Line);

impl Portable {
    #[inline]
    fn each(lane: impl FnMut(usize) -> f32) -> Self {
        Self(std::array::from_fn(lane))
    }
}

impl Vector for Portable {
    const ISA: Isa = Isa::Portable;

    #[inline]
    fn splat(self, value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline]
    fn load(self, line: &Line) -> Self {
        Self(*line)
    }

    #[inline]
    fn convert(self, words: &[i32; LANES]) -> Self {
        Self::each(|lane| words[lane] as f32)
    }

    #[inline]
    fn line(self) -> Line {
        self.0
    }

    #[inline]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self::each(|lane| Fma::BASELINE.mul_add(self.0[lane], factor.0[lane], addend.0[lane]))
    }

    #[inline]
    fn max(self, other: Self) -> Self {
        self.if_below(other, other, self)
    }

    #[inline]
    fn if_below(self, other: Self, then: Self, otherwise: Self) -> Self {
        Self::each(|lane| if self.0[lane] < other.0[lane] { then.0[lane] } else { otherwise.0[lane] })
    }

    #[inline]
    fn and_bits(self, mask: u32) -> Self {
        Self::each(|lane| f32::from_bits(self.0[lane].to_bits() & mask))
    }

    #[inline]
    fn or_bits(self, other: Self) -> Self {
        Self::each(|lane| f32::from_bits(self.0[lane].to_bits() | other.0[lane].to_bits()))
    }

    #[inline]
    fn shift_bits(self, left: u32) -> Self {
        Self::each(|lane| f32::from_bits(self.0[lane].to_bits() << left))
    }

    fn fold(self, combine: impl Fn(Self, Self) -> Self) -> f32 {
        [8, 4, 2, 1].into_iter().fold(self, |it, apart| combine(it, Self::each(|lane| it.0[lane ^ apart]))).0[0]
    }

    fn enter<R>(self, kernel: impl FnOnce(Self) -> R) -> R {
        kernel(self)
    }
}

macro_rules! portable_operators {
    ($($operator:ident $method:ident),+) => {$(
        impl $operator for Portable {
            type Output = Self;

            #[inline]
            fn $method(self, other: Self) -> Self {
                Self::each(|lane| self.0[lane].$method(other.0[lane]))
            }
        }
    )+};
}
portable_operators!(Add add, Sub sub, Mul mul);

/// A vector of `$registers`. Each method is an expression for the register at `$at`.
#[cfg(target_arch = "x86_64")]
macro_rules! x86_vector {
    (
        $name:ident($registers:ty, $words:ty) with $features:literal, at $at:ident,
        operators { $($operator:ident $method:ident $intrinsic:ident),+ }
        methods { $(fn $lanewise:ident($this:ident $(, $argument:ident: $kind:ty)*) = $register:expr;)+ }
        convert $convert:ident, fold |$folded:ident, $combine:ident| $fold:block
    ) => {
        #[derive(Clone, Copy)]
        pub(in crate::ops) struct $name($registers);

        impl $name {
            #[inline(always)]
            fn of(line: Line) -> Self {
                // SAFETY: both types are sixteen floats, and any bits are valid in either.
                Self(unsafe { std::mem::transmute::<Line, $registers>(line) })
            }
        }

        $(impl $operator for $name {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                each_register!($name, $at => $intrinsic(self.0[$at], other.0[$at]))
            }
        })+

        impl Vector for $name {
            const ISA: Isa = Isa::$name;

            $(#[inline(always)]
            fn $lanewise($this $(, $argument: $kind)*) -> Self {
                each_register!($name, $at => $register)
            })+

            #[inline(always)]
            fn load(self, line: &Line) -> Self {
                Self::of(*line)
            }

            #[inline(always)]
            fn convert(self, words: &[i32; LANES]) -> Self {
                each_register!($name, $at => $convert(std::mem::transmute::<[i32; LANES], $words>(*words)[$at]))
            }

            #[inline(always)]
            fn line(self) -> Line {
                // SAFETY: as for `of`.
                unsafe { std::mem::transmute::<$registers, Line>(self.0) }
            }

            #[inline(always)]
            fn fold(self, $combine: impl Fn(Self, Self) -> Self) -> f32 {
                let mut $folded = self;
                $fold
                $folded.line()[0]
            }

            #[inline(always)]
            fn enter<R>(self, kernel: impl FnOnce(Self) -> R) -> R {
                #[target_feature(enable = $features)]
                fn compiled<R>(kernel: impl FnOnce($name) -> R) -> R {
                    kernel($name::of([0.0; LANES]))
                }
                // SAFETY: a value exists, so the processor has the instructions.
                unsafe { compiled(kernel) }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
macro_rules! each_register {
    (Avx2, $at:ident => $register:expr) => {
        Avx2([each_register!($at = 0, $register), each_register!($at = 1, $register)])
    };
    (Avx512, $at:ident => $register:expr) => {
        Avx512([each_register!($at = 0, $register)])
    };
    ($at:ident = $index:literal, $register:expr) => {{
        #[allow(unused_variables, reason = "a splat is the same in each register")]
        let $at = $index;
        // SAFETY: a value exists, so the processor has the instructions.
        unsafe { $register }
    }};
}

#[cfg(target_arch = "x86_64")]
x86_vector! {
    Avx2([__m256; 2], [__m256i; 2]) with "avx2,fma", at at,
    operators { Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps }
    methods {
        fn splat(self, value: f32) = _mm256_set1_ps(value);
        fn mul_add(self, factor: Self, addend: Self) = _mm256_fmadd_ps(self.0[at], factor.0[at], addend.0[at]);
        fn max(self, other: Self) = _mm256_max_ps(other.0[at], self.0[at]);
        fn if_below(self, other: Self, then: Self, otherwise: Self) =
            _mm256_blendv_ps(otherwise.0[at], then.0[at], _mm256_cmp_ps::<_CMP_LT_OQ>(self.0[at], other.0[at]));
        fn and_bits(self, mask: u32) = _mm256_and_ps(self.0[at], _mm256_set1_ps(f32::from_bits(mask)));
        fn or_bits(self, other: Self) = _mm256_or_ps(self.0[at], other.0[at]);
        fn shift_bits(self, left: u32) =
            _mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_castps_si256(self.0[at]), _mm256_set1_epi32(left as i32)));
    }
    convert _mm256_cvtepi32_ps,
    fold |it, combine| {
        it = combine(it, Avx2([it.0[1], it.0[0]]));
        it = combine(it, each_register!(Avx2, at => _mm256_permute2f128_ps::<1>(it.0[at], it.0[at])));
        it = combine(it, each_register!(Avx2, at => _mm256_permute_ps::<0b01_00_11_10>(it.0[at])));
        it = combine(it, each_register!(Avx2, at => _mm256_permute_ps::<0b10_11_00_01>(it.0[at])));
    }
}

#[cfg(target_arch = "x86_64")]
x86_vector! {
    Avx512([__m512; 1], [__m512i; 1]) with "avx512f,avx512bw", at at,
    operators { Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps }
    methods {
        fn splat(self, value: f32) = _mm512_set1_ps(value);
        fn mul_add(self, factor: Self, addend: Self) = _mm512_fmadd_ps(self.0[at], factor.0[at], addend.0[at]);
        fn max(self, other: Self) = _mm512_max_ps(other.0[at], self.0[at]);
        fn if_below(self, other: Self, then: Self, otherwise: Self) =
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0[at], other.0[at]), otherwise.0[at], then.0[at]);
        fn and_bits(self, mask: u32) =
            _mm512_castsi512_ps(_mm512_and_si512(_mm512_castps_si512(self.0[at]), _mm512_set1_epi32(mask as i32)));
        fn or_bits(self, other: Self) =
            _mm512_castsi512_ps(_mm512_or_si512(_mm512_castps_si512(self.0[at]), _mm512_castps_si512(other.0[at])));
        fn shift_bits(self, left: u32) =
            _mm512_castsi512_ps(_mm512_sllv_epi32(_mm512_castps_si512(self.0[at]), _mm512_set1_epi32(left as i32)));
    }
    convert _mm512_cvtepi32_ps,
    fold |it, combine| {
        it = combine(it, each_register!(Avx512, at => _mm512_shuffle_f32x4::<0b01_00_11_10>(it.0[at], it.0[at])));
        it = combine(it, each_register!(Avx512, at => _mm512_shuffle_f32x4::<0b10_11_00_01>(it.0[at], it.0[at])));
        it = combine(it, each_register!(Avx512, at => _mm512_permute_ps::<0b01_00_11_10>(it.0[at])));
        it = combine(it, each_register!(Avx512, at => _mm512_permute_ps::<0b10_11_00_01>(it.0[at])));
    }
}
