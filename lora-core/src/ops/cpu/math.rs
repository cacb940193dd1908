//! Scalar functions and reductions, written without branches or calls so that they vectorise.

use super::{Fma, LANES};

/// `e^x` to about two units in the last place. Results below 1e-30 are zero, since subnormals are slow.
#[inline(always)]
pub(in crate::ops) fn exp(fma: Fma, x: f32) -> f32 {
    decay(fma, if x > 88.0 { 88.0 } else { x })
}

/// [`exp`] for an `x` that is known not to overflow, as a negative one is.
#[inline(always)]
pub(in crate::ops) fn decay(fma: Fma, x: f32) -> f32 {
    // Adding this pushes the fraction out of the mantissa, and leaves the nearest power's exponent in the low bits.
    const ROUNDER: f32 = ((3 << 22) + 127) as f32;
    // ln 2 in two parts, of which the first multiplies exactly.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    // The minimax fit to e^r within ±ln 2 / 2 that starts with one. Its relative error is under 1e-7.
    const FIT: [f32; 6] = [1.0, 0.999_999_7, 0.499_991_48, 0.166_676_39, 0.041_898_16, 0.008_290_273];

    let shifted = fma.mul_add(x, std::f32::consts::LOG2_E, ROUNDER);
    let power = shifted - ROUNDER;
    let r = fma.mul_add(power, -LN_2_LOW, fma.mul_add(power, -LN_2_HIGH, x));
    let value = fma.polynomial(r, FIT) * f32::from_bits(shifted.to_bits() << 23);
    if x < -69.0 { 0.0 } else { value }
}

/// Folds `term(left[i], right[i])` with `combine`, in a fixed order that suits vector registers.
#[inline(always)]
fn reduce(
    left: &[f32],
    right: &[f32],
    identity: f32,
    term: impl Fn(f32, f32) -> f32,
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    const WIDTH: usize = 2 * LANES;
    let (left_lines, left_rest) = left.as_chunks::<WIDTH>();
    let (right_lines, right_rest) = right.as_chunks::<WIDTH>();
    let mut lanes = [identity; WIDTH];
    for (left, right) in left_lines.iter().zip(right_lines) {
        for lane in 0..WIDTH {
            lanes[lane] = combine(lanes[lane], term(left[lane], right[lane]));
        }
    }
    let mut eight = [identity; 8];
    for lane in 0..8 {
        eight[lane] = combine(combine(lanes[lane], lanes[lane + 8]), combine(lanes[lane + 16], lanes[lane + 24]));
    }
    let (left_eights, left_rest) = left_rest.as_chunks::<8>();
    let (right_eights, right_rest) = right_rest.as_chunks::<8>();
    for (left, right) in left_eights.iter().zip(right_eights) {
        for lane in 0..8 {
            eight[lane] = combine(eight[lane], term(left[lane], right[lane]));
        }
    }
    // If the compiler sees the lanes being folded, it does the loops above in narrower vectors.
    let [a, b, c, d, e, f, g, h] = std::hint::black_box(eight);
    let mut total = combine(combine(combine(a, e), combine(c, g)), combine(combine(b, f), combine(d, h)));
    for (&left, &right) in left_rest.iter().zip(right_rest) {
        total = combine(total, term(left, right));
    }
    total
}

/// The sum of `term(left[i], right[i])` over two slices of one length.
#[inline(always)]
pub(in crate::ops) fn sum_of(left: &[f32], right: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    reduce(left, right, 0.0, term, |total, value| total + value)
}

#[inline(always)]
pub(in crate::ops) fn dot(left: &[f32], right: &[f32]) -> f32 {
    sum_of(left, right, |left, right| left * right)
}

#[inline(always)]
pub(in crate::ops) fn sum(values: &[f32]) -> f32 {
    sum_of(values, values, |value, _| value)
}

/// `f32::max` in one instruction, which passes over a `value` that is NaN.
#[inline(always)]
fn higher(most: f32, value: f32) -> f32 {
    if value > most { value } else { most }
}

#[inline(always)]
fn max(values: &[f32]) -> f32 {
    reduce(values, values, f32::NEG_INFINITY, |value, _| value, higher)
}

/// The largest magnitude.
#[inline(always)]
pub(in crate::ops) fn peak(values: &[f32]) -> f32 {
    reduce(values, values, 0.0, |value, _| value.abs(), higher)
}

#[inline(always)]
pub(in crate::ops) fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

/// Replaces each value with `e^(value - shift)`.
#[inline(always)]
fn exp_shifted(fma: Fma, values: &mut [f32], shift: f32) {
    for value in values {
        *value = decay(fma, *value - shift);
    }
}

/// Replaces logits with probabilities, and returns the logarithm of their normaliser.
#[inline(always)]
pub(in crate::ops) fn softmax(fma: Fma, values: &mut [f32]) -> f64 {
    let most = max(values);
    exp_shifted(fma, values, most);
    // Partial sums keep the rounding error of a large vocabulary down.
    let mut total = 0.0;
    for part in values.chunks(1024) {
        total += f64::from(sum(part));
    }
    scale(values, total.recip() as f32);
    f64::from(most) + total.ln()
}

/// Takes more `scores` into a running softmax, whose sums are relative to the `highest` score so far.
///
/// The scores become weights, `mixed` is rescaled to match them, and the new total of all weights is returned.
#[inline(always)]
pub(in crate::ops) fn extend_softmax(
    fma: Fma,
    scores: &mut [f32],
    highest: &mut f32,
    mut total: f64,
    mixed: &mut [f32],
) -> f64 {
    let most = max(scores);
    if most > *highest {
        let shrink = decay(fma, *highest - most);
        scale(mixed, shrink);
        (*highest, total) = (most, total * f64::from(shrink));
    }
    exp_shifted(fma, scores, *highest);
    total + f64::from(sum(scores))
}

#[cfg(test)]
mod tests {
    use super::{Fma, exp};

    #[test]
    fn exp_is_accurate_over_its_whole_range() {
        for fma in [Fma::Fused, Fma::Apart] {
            for step in -69_000..88_000 {
                let x = step as f32 / 1000.0;
                let error = (f64::from(exp(fma, x)) / f64::from(x).exp() - 1.0).abs();
                assert!(error < 3e-7, "exp({x}) is off by {error} with {fma:?}");
            }
            assert_eq!(exp(fma, f32::NEG_INFINITY), 0.0);
            assert_eq!(exp(fma, 0.0), 1.0);
            assert!(exp(fma, f32::NAN).is_nan());
        }
    }
}
