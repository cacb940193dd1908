//! Scalar multiply-adds that are one instruction wherever the processor has it.

/// How to multiply and add. It is a constant once inlined, so the choice costs nothing.
#[derive(Clone, Copy, Debug)]
pub(in crate::ops) enum Fma {
    /// In one instruction. Where there is none, this is a slow library call.
    Fused,
    Apart,
}

impl Fma {
    /// What every processor of the target has.
    pub(in crate::ops) const BASELINE: Self = if cfg!(target_arch = "aarch64") { Self::Fused } else { Self::Apart };

    #[inline(always)]
    pub(in crate::ops) fn mul_add(self, left: f32, right: f32, addend: f32) -> f32 {
        match self {
            Self::Fused => left.mul_add(right, addend),
            Self::Apart => left * right + addend,
        }
    }

    /// The polynomial in `x` with these coefficients, of which the constant comes first.
    #[inline(always)]
    pub(in crate::ops) fn polynomial<const N: usize>(self, x: f32, coefficients: [f32; N]) -> f32 {
        let mut value = coefficients[N - 1];
        for power in (0..N - 1).rev() {
            value = self.mul_add(value, x, coefficients[power]);
        }
        value
    }
}
