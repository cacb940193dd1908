//! Transposes, a square of sixteen lines at a time.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

#[cfg(target_arch = "x86_64")]
use super::simd::Lanes;
use super::simd::{Isa, LANES, Line};
use super::vector::Vector;

/// Sets `to` to the transpose of `from`, whose rows are `width` lines long and a multiple of sixteen in number.
#[inline(always)]
pub(in crate::ops) fn transpose_lines<V: Vector>(_: V, from: &[Line], width: usize, to: &mut [Line]) {
    let (isa, height) = (V::ISA, from.len() / width / LANES);
    for (down, from) in from.chunks_exact(LANES * width).enumerate() {
        for (across, to) in to.chunks_exact_mut(LANES * height).enumerate().take(width) {
            transpose(
                isa,
                #[inline(always)]
                |row| from[row * width + across],
                #[inline(always)]
                |row, line| to[row * height + down] = line,
            );
        }
    }
}

/// Gives `take` each column of the square whose rows come from `row`.
#[inline(always)]
pub(super) fn transpose(isa: Isa, row: impl Fn(usize) -> Line, mut take: impl FnMut(usize, Line)) {
    match isa {
        // SAFETY: the variant exists, so the processor has its instructions.
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => unsafe {
            let mut fours = [[_mm512_setzero_ps(); 4]; 4];
            for (group, fours) in fours.iter_mut().enumerate() {
                let load = <[__m512; 1]>::load;
                let ([a], [b]) = (load(row(4 * group)), load(row(4 * group + 1)));
                let ([c], [d]) = (load(row(4 * group + 2)), load(row(4 * group + 3)));
                let (low, high) = (
                    [_mm512_unpacklo_ps(a, b), _mm512_unpacklo_ps(c, d)],
                    [_mm512_unpackhi_ps(a, b), _mm512_unpackhi_ps(c, d)],
                );
                *fours = [
                    _mm512_shuffle_ps::<0x44>(low[0], low[1]),
                    _mm512_shuffle_ps::<0xEE>(low[0], low[1]),
                    _mm512_shuffle_ps::<0x44>(high[0], high[1]),
                    _mm512_shuffle_ps::<0xEE>(high[0], high[1]),
                ];
            }
            // Each quarter of a register is transposed now, which leaves the quarters themselves.
            let [first, second, third, fourth] = fours;
            for column in 0..4 {
                let (a, b, c, d) = (first[column], second[column], third[column], fourth[column]);
                let even = [_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0x88>(c, d)];
                let odd = [_mm512_shuffle_f32x4::<0xDD>(a, b), _mm512_shuffle_f32x4::<0xDD>(c, d)];
                take(column, [_mm512_shuffle_f32x4::<0x88>(even[0], even[1])].store());
                take(column + 4, [_mm512_shuffle_f32x4::<0x88>(odd[0], odd[1])].store());
                take(column + 8, [_mm512_shuffle_f32x4::<0xDD>(even[0], even[1])].store());
                take(column + 12, [_mm512_shuffle_f32x4::<0xDD>(odd[0], odd[1])].store());
            }
        },
        _ => {
            let mut rows = [[[0.0; 8]; 2]; LANES];
            for (index, halves) in rows.iter_mut().enumerate() {
                *halves = bytemuck::cast(row(index));
            }
            for half in [0, 1] {
                let (mut upper, mut lower) = ([&rows[0][half]; 8], [&rows[8][half]; 8]);
                for index in 1..8 {
                    (upper[index], lower[index]) = (&rows[index][half], &rows[8 + index][half]);
                }
                let (upper, lower) = (transpose_eight(isa, upper), transpose_eight(isa, lower));
                for column in 0..8 {
                    take(8 * half + column, bytemuck::cast([upper[column], lower[column]]));
                }
            }
        }
    }
}

/// The sum of each of sixteen registers, in the order of [`Lanes::total`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
#[inline]
pub(super) fn totals(lines: [__m512; LANES]) -> __m512 {
    let halves = |a, b| _mm512_add_ps(_mm512_shuffle_f32x4::<0x44>(a, b), _mm512_shuffle_f32x4::<0xEE>(a, b));
    let quarters = |a, b| _mm512_add_ps(_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0xDD>(a, b));
    let pairs = |a, b| _mm512_add_ps(_mm512_shuffle_ps::<0x44>(a, b), _mm512_shuffle_ps::<0xEE>(a, b));
    let four = |at: usize| quarters(halves(lines[at], lines[at + 4]), halves(lines[at + 8], lines[at + 12]));
    let (first, second) = (pairs(four(0), four(1)), pairs(four(2), four(3)));
    _mm512_add_ps(_mm512_shuffle_ps::<0x88>(first, second), _mm512_shuffle_ps::<0xDD>(first, second))
}

#[inline(always)]
fn transpose_eight(isa: Isa, rows: [&[f32; 8]; 8]) -> [[f32; 8]; 8] {
    #[cfg(target_arch = "x86_64")]
    if isa != Isa::Portable {
        // SAFETY: both of the other variants imply AVX, and each load reads one whole array.
        return unsafe {
            let mut mixed = [_mm256_setzero_ps(); 8];
            for half in 0..2 {
                // Rows `i` and `i + 4` share a register, which leaves a 4 × 4 transpose in each of its halves.
                let mut pairs = [_mm256_setzero_ps(); 4];
                for i in 0..4 {
                    pairs[i] = _mm256_loadu2_m128(rows[i + 4].as_ptr().add(4 * half), rows[i].as_ptr().add(4 * half));
                }
                let low = [_mm256_unpacklo_ps(pairs[0], pairs[1]), _mm256_unpacklo_ps(pairs[2], pairs[3])];
                let high = [_mm256_unpackhi_ps(pairs[0], pairs[1]), _mm256_unpackhi_ps(pairs[2], pairs[3])];
                mixed[4 * half] = _mm256_shuffle_ps::<0x44>(low[0], low[1]);
                mixed[4 * half + 1] = _mm256_shuffle_ps::<0xEE>(low[0], low[1]);
                mixed[4 * half + 2] = _mm256_shuffle_ps::<0x44>(high[0], high[1]);
                mixed[4 * half + 3] = _mm256_shuffle_ps::<0xEE>(high[0], high[1]);
            }
            std::mem::transmute::<[__m256; 8], [[f32; 8]; 8]>(mixed)
        };
    }
    let _ = isa;
    std::array::from_fn(|column| rows.map(|row| row[column]))
}
