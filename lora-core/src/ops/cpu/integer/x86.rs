//! The integer kernels of x86-64. Each needs tiles and panels of one length, which is not zero.
//!
//! Winograd's inner product, `(a₀ + b₂)(a₂ + b₀) − a₀a₂ − b₀b₂`, trades half of the multiplications for additions, and is
//! exact in wrapping integers. Its last two *terms* belong to the row and to the column alone.

#![expect(clippy::needless_range_loop, reason = "constant ranges unroll, which keeps the sums in registers")]

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::MaybeUninit;

use bytemuck::cast;

use super::levels::{ColumnQuad, Panel, RowQuad, Sums, TILE_ROWS, Tile, Words};
use crate::ops::cpu::simd::{Address, Line};

/// Whether two vector pipes can add while two others multiply, as on AMD's cores.
pub(super) fn has_four_pipes() -> bool {
    __cpuid(0).ebx.to_le_bytes() == *b"Auth"
}

#[inline(always)]
fn register(words: Words) -> __m512i {
    // SAFETY: both types are sixteen words, and any bits are valid in either.
    unsafe { std::mem::transmute::<Words, __m512i>(words) }
}

#[inline(always)]
fn words(register: __m512i) -> Words {
    // SAFETY: as for `register`.
    unsafe { std::mem::transmute::<__m512i, Words>(register) }
}

/// A row's two pairs of levels.
#[inline(always)]
fn pairs(quad: &RowQuad, row: usize) -> [i32; 2] {
    cast(quad.0[row])
}

/// Two tiles by two panels, of whose sixteen sums two in three are Winograd's if `IS_MIXED`.
///
/// It is assembly because the compiler splits `vpdpwssd` in two, and keeps the sums in memory.
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
#[inline(never)]
pub(super) unsafe fn vnni512<const IS_MIXED: bool, const TILES: usize, const PANELS: usize>(
    tiles: &[Tile<'_>; TILES],
    panels: &[Panel<'_>; PANELS],
    ahead: &[Address],
) -> Sums<TILES, PANELS> {
    assert!(TILES == 2 && PANELS == 2);
    let (quads, mut sums) = (tiles[0].quads.len(), MaybeUninit::<Sums<TILES, PANELS>>::uninit());
    let (spread, rest) = ahead.split_at(ahead.len().min(quads - 1));
    rest.iter().for_each(|line| line.fetch());
    macro_rules! sum {
        ($sum:literal, $earlier:literal, $later:literal) => {
            concat!(
                concat!(".if {is_mixed} * (", $sum, " % 3)\n"),
                concat!("vpaddw zmm22, zmm20, ", $later, "\n vpaddw zmm23, zmm21, ", $earlier, "\n"),
                concat!("vpdpwssd zmm", $sum, ", zmm22, zmm23\n.else\n"),
                concat!("vpdpwssd zmm", $sum, ", zmm20, ", $earlier, "\n"),
                concat!("vpdpwssd zmm", $sum, ", zmm21, ", $later, "\n.endif\n"),
            )
        };
    }
    // `at` counts up to zero from the operands' ends. A core that runs two threads has no room for more instructions.
    macro_rules! step {
        ($($tile:literal $row:literal => $left:literal $right:literal),+) => {
            concat!(
                "vmovdqa64 zmm16, [{left} + 4 * {at}]\n vmovdqa64 zmm17, [{left} + 4 * {at} + 64]\n",
                "vmovdqa64 zmm18, [{right} + 4 * {at}]\n vmovdqa64 zmm19, [{right} + 4 * {at} + 64]\n",
                $(
                    concat!("vpbroadcastd zmm20, dword ptr [{", $tile, "} + {at} + 8 * ", $row, "]\n"),
                    concat!("vpbroadcastd zmm21, dword ptr [{", $tile, "} + {at} + 8 * ", $row, " + 4]\n"),
                    sum!($left, "zmm16", "zmm17"),
                    sum!($right, "zmm18", "zmm19"),
                )+
                "add {at}, 32",
            )
        };
    }
    macro_rules! kernel {
        ($($tile:literal $row:literal => $left:literal $right:literal),+) => {
            asm!(
                $(
                    concat!("vpxord zmm", $left, ", zmm", $left, ", zmm", $left),
                    concat!("vpxord zmm", $right, ", zmm", $right, ", zmm", $right),
                    ".if {is_mixed}",
                    concat!("vpsubd zmm22, zmm", $left, ", dword ptr [{", $tile, "_terms} + 4 * ", $row, "]{{1to16}}"),
                    concat!(".if ", $left, " % 3\n vpsubd zmm", $left, ", zmm22, zmm16\n .endif"),
                    concat!(".if ", $right, " % 3\n vpsubd zmm", $right, ", zmm22, zmm17\n .endif"),
                    ".endif",
                )+
                // Lines that are asked for all at once would hold up the loop until most had come.
                "jmp 3f",
                "2:",
                "mov {upper_terms}, [{ahead}]\n prefetcht1 [{upper_terms}]\n add {ahead}, 8",
                step!($($tile $row => $left $right),+),
                "3:",
                "cmp {ahead}, {ahead_end}\n jne 2b",
                ".p2align 6",
                "4:",
                step!($($tile $row => $left $right),+),
                "jnz 4b",
                $(
                    concat!("vmovdqa64 [{sums} + 64 * ", $left, "], zmm", $left),
                    concat!("vmovdqa64 [{sums} + 64 * ", $right, "], zmm", $right),
                )+
                is_mixed = const IS_MIXED as u8,
                upper = in(reg) tiles[0].quads.as_ptr_range().end,
                lower = in(reg) tiles[1].quads.as_ptr_range().end,
                upper_terms = inout(reg) tiles[0].terms.as_ptr() => _,
                lower_terms = in(reg) tiles[1].terms.as_ptr(),
                left = in(reg) panels[0].quads.as_ptr_range().end,
                right = in(reg) panels[1].quads.as_ptr_range().end,
                at = inout(reg) size_of_val(tiles[0].quads).wrapping_neg() => _,
                ahead = inout(reg) spread.as_ptr() => _,
                ahead_end = in(reg) spread.as_ptr_range().end,
                sums = in(reg) sums.as_mut_ptr(),
                inout("zmm16") register(*panels[0].terms) => _,
                inout("zmm17") register(*panels[1].terms) => _,
                out("zmm0") _, out("zmm1") _, out("zmm2") _, out("zmm3") _, out("zmm4") _, out("zmm5") _,
                out("zmm6") _, out("zmm7") _, out("zmm8") _, out("zmm9") _, out("zmm10") _, out("zmm11") _,
                out("zmm12") _, out("zmm13") _, out("zmm14") _, out("zmm15") _, out("zmm18") _, out("zmm19") _,
                out("zmm20") _, out("zmm21") _, out("zmm22") _, out("zmm23") _,
                options(nostack),
            )
        };
    }
    // SAFETY: the loop reads one quad of each operand at a time, and writes all sixteen sums.
    unsafe {
        kernel!(
            "upper" 0 => 0 1, "upper" 1 => 2 3, "upper" 2 => 4 5, "upper" 3 => 6 7,
            "lower" 0 => 8 9, "lower" 1 => 10 11, "lower" 2 => 12 13, "lower" 3 => 14 15
        );
        sums.assume_init()
    }
}

#[target_feature(enable = "avx2,avxvnni")]
#[inline(never)]
pub(super) unsafe fn vnni256<const TILES: usize, const PANELS: usize>(
    tiles: &[Tile<'_>; TILES],
    panels: &[Panel<'_>; PANELS],
    ahead: &[Address],
) -> Sums<TILES, PANELS> {
    one_by_one(tiles, panels, ahead, |tile, panel| {
        let mut sums = [[_mm256_setzero_si256(); 2]; TILE_ROWS];
        for (rows, columns) in tile.quads.iter().zip(panel.quads) {
            let lines: [[__m256i; 2]; 2] = cast(columns.0);
            for step in 0..2 {
                for r in 0..TILE_ROWS {
                    let left = _mm256_set1_epi32(pairs(rows, r)[step]);
                    for half in 0..2 {
                        sums[r][half] = _mm256_dpwssd_avx_epi32(sums[r][half], left, lines[step][half]);
                    }
                }
            }
        }
        cast(sums)
    })
}

#[target_feature(enable = "avx2")]
#[inline]
pub(super) unsafe fn winograd256<const TILES: usize, const PANELS: usize>(
    tiles: &[Tile<'_>; TILES],
    panels: &[Panel<'_>; PANELS],
    ahead: &[Address],
) -> Sums<TILES, PANELS> {
    // SAFETY: the caller has checked the lengths.
    one_by_one(tiles, panels, ahead, |tile, panel| unsafe { winograd_tile(tile, panel) })
}

/// Sixteen registers hold only one tile by one panel.
#[inline(always)]
fn one_by_one<const TILES: usize, const PANELS: usize>(
    tiles: &[Tile<'_>; TILES],
    panels: &[Panel<'_>; PANELS],
    ahead: &[Address],
    kernel: impl Fn(Tile<'_>, Panel<'_>) -> [Words; TILE_ROWS],
) -> Sums<TILES, PANELS> {
    ahead.iter().for_each(|line| line.fetch());
    let mut stored = Sums::ZERO;
    for p in 0..PANELS {
        for t in 0..TILES {
            let sums = kernel(tiles[t], panels[p]);
            for r in 0..TILE_ROWS {
                stored.0[t][r][p] = sums[r];
            }
        }
    }
    stored
}

/// It is assembly because it takes nearly all registers. One operand is faster to read from memory than to load first.
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn winograd_tile(tile: Tile<'_>, panel: Panel<'_>) -> [Words; TILE_ROWS] {
    macro_rules! row {
        ($offset:literal, $low:literal, $high:literal) => {
            concat!(
                concat!("vpbroadcastd ymm12, dword ptr [{rows} + ", $offset, "]\n"),
                concat!("vpbroadcastd ymm13, dword ptr [{rows} + ", $offset, " + 4]\n"),
                "vpaddw ymm14, ymm12, ymm10\n vpaddw ymm15, ymm13, ymm8\n vpmaddwd ymm14, ymm14, ymm15\n",
                concat!("vpaddd ", $low, ", ", $low, ", ymm14\n"),
                "vpaddw ymm12, ymm12, [{panel} + 96]\n vpaddw ymm13, ymm13, ymm9\n vpmaddwd ymm12, ymm12, ymm13\n",
                concat!("vpaddd ", $high, ", ", $high, ", ymm12\n"),
            )
        };
    }
    let (columns, mut sums) = (cast::<_, [__m256i; 2]>(*panel.terms), [[_mm256_setzero_si256(); 2]; TILE_ROWS]);
    for (sums, term) in sums.iter_mut().zip(tile.terms) {
        let start = _mm256_set1_epi32(term.wrapping_neg());
        *sums = [_mm256_sub_epi32(start, columns[0]), _mm256_sub_epi32(start, columns[1])];
    }
    // SAFETY: the loop reads one quad of each operand for each of the tile's, and changes only the registers that it names.
    unsafe {
        asm!(
            ".p2align 6",
            "2:",
            "vmovdqa ymm8, [{panel}]",
            "vmovdqa ymm10, [{panel} + 64]",
            "vmovdqa ymm9, [{panel} + 32]",
            row!(0, "ymm0", "ymm1"),
            row!(8, "ymm2", "ymm3"),
            row!(16, "ymm4", "ymm5"),
            row!(24, "ymm6", "ymm7"),
            "add {rows}, 32",
            "add {panel}, 128",
            "cmp {rows}, {end}",
            "jne 2b",
            rows = inout(reg) tile.quads.as_ptr() => _,
            panel = inout(reg) panel.quads.as_ptr() => _,
            end = in(reg) tile.quads.as_ptr_range().end,
            inout("ymm0") sums[0][0], inout("ymm1") sums[0][1], inout("ymm2") sums[1][0], inout("ymm3") sums[1][1],
            inout("ymm4") sums[2][0], inout("ymm5") sums[2][1], inout("ymm6") sums[3][0], inout("ymm7") sums[3][1],
            out("ymm8") _, out("ymm9") _, out("ymm10") _,
            out("ymm12") _, out("ymm13") _, out("ymm14") _, out("ymm15") _,
            options(readonly, nostack),
        );
    }
    cast(sums)
}

/// Swaps the two pairs of each row.
const SWAP_PAIRS: i32 = 0b10_11_00_01;

#[target_feature(enable = "avx2")]
pub(super) fn row_terms256(rows: &[RowQuad]) -> [i32; TILE_ROWS] {
    let mut sums = _mm256_setzero_si256();
    for quad in rows {
        let pairs: __m256i = cast(quad.0);
        sums = _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_shuffle_epi32::<SWAP_PAIRS>(pairs)));
    }
    cast::<_, [[i32; 2]; TILE_ROWS]>(sums).map(|[term, _]| term)
}

#[target_feature(enable = "avx512f,avx512bw")]
pub(super) fn row_terms512(rows: &[RowQuad]) -> [i32; TILE_ROWS] {
    let ((twos, rest), mut sums) = (rows.as_chunks(), _mm512_setzero_si512());
    for [first, second] in twos {
        let pairs = register(cast([first.0, second.0]));
        sums = _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_shuffle_epi32::<SWAP_PAIRS>(pairs)));
    }
    let ([first, second], mut terms) = (cast::<_, [[[i32; 2]; TILE_ROWS]; 2]>(words(sums)), row_terms256(rest));
    for r in 0..TILE_ROWS {
        terms[r] = terms[r].wrapping_add(first[r][0]).wrapping_add(second[r][0]);
    }
    terms
}

#[target_feature(enable = "avx2")]
pub(super) fn column_terms256(panel: &[ColumnQuad]) -> Words {
    let mut sums = [_mm256_setzero_si256(); 2];
    for quad in panel {
        let [earlier, later]: [[__m256i; 2]; 2] = cast(quad.0);
        for half in 0..2 {
            sums[half] = _mm256_add_epi32(sums[half], _mm256_madd_epi16(earlier[half], later[half]));
        }
    }
    cast(sums)
}

#[target_feature(enable = "avx512f,avx512bw")]
pub(super) fn column_terms512(panel: &[ColumnQuad]) -> Words {
    let mut sums = _mm512_setzero_si512();
    for ColumnQuad([earlier, later]) in panel {
        sums = _mm512_add_epi32(sums, _mm512_madd_epi16(register(*earlier), register(*later)));
    }
    words(sums)
}

/// Sets `quads` to the nearest levels of a line from each row of a tile.
#[target_feature(enable = "avx512f,avx512bw")]
#[inline]
pub(super) fn set_quads512(quads: &mut [RowQuad; 4], rows: [Line; TILE_ROWS]) {
    let level = |row: usize| _mm512_cvtps_epi32(_mm512_castsi512_ps(register(cast(rows[row]))));
    let (upper, lower) = (_mm512_packs_epi32(level(0), level(1)), _mm512_packs_epi32(level(2), level(3)));
    let orders = [_mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15)];
    // Stored a quad at a time, they would hold up the loads of whole registers that follow.
    for (two, order) in quads.as_chunks_mut::<2>().0.iter_mut().zip(orders) {
        // SAFETY: two quads are as large as a register.
        unsafe { _mm512_storeu_si512(two.as_mut_ptr().cast(), _mm512_permutex2var_epi64(upper, order, lower)) };
    }
}

#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn set_quads256(quads: &mut [RowQuad; 4], rows: [Line; TILE_ROWS]) {
    let rows: [[__m256; 2]; TILE_ROWS] = cast(rows);
    for half in 0..2 {
        let level = |row: usize| _mm256_cvtps_epi32(rows[row][half]);
        let (upper, lower) = (_mm256_packs_epi32(level(0), level(1)), _mm256_packs_epi32(level(2), level(3)));
        quads[2 * half].0 = cast(_mm256_permute2x128_si256::<0x20>(upper, lower));
        quads[2 * half + 1].0 = cast(_mm256_permute2x128_si256::<0x31>(upper, lower));
    }
}
