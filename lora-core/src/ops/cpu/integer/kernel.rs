//! The innermost loops of the integer product. Each gives the same sums, to the bit.

use std::sync::LazyLock;

use super::levels::{ColumnQuad, MOST_LEVEL, Panel, RowQuad, Sums, TILE_ROWS, Tile, Words, pair};
#[cfg(target_arch = "x86_64")]
use super::x86;
use crate::ops::cpu::simd::{Address, LANES};
#[cfg(target_arch = "x86_64")]
use crate::ops::cpu::simd::{ISA, Isa, kernels_are};

/// A variant other than `Portable` exists only if the processor has its instructions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kernel {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Winograd256,
    #[cfg(target_arch = "x86_64")]
    Vnni256,
    #[cfg(target_arch = "x86_64")]
    Vnni512,
    /// Two sums in three are Winograd's, which keeps four vector pipes busy where only two multiply.
    #[cfg(target_arch = "x86_64")]
    Mixed512,
}

/// The best kernel that gives the portable one's sums on a sample.
pub(super) static KERNEL: LazyLock<Kernel> =
    LazyLock::new(|| Kernel::offered().into_iter().find(|kernel| kernel.is_right()).unwrap_or(Kernel::Portable));

impl Kernel {
    /// The best comes first.
    fn offered() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let has_vnni512 = *ISA == Isa::Avx512 && is_x86_feature_detected!("avx512vnni");
        let kernels = [
            #[cfg(target_arch = "x86_64")]
            (Self::Mixed512, has_vnni512 && x86::has_four_pipes()),
            #[cfg(target_arch = "x86_64")]
            (Self::Vnni512, has_vnni512),
            #[cfg(target_arch = "x86_64")]
            (Self::Vnni256, *ISA != Isa::Portable && !kernels_are("avx2") && is_x86_feature_detected!("avxvnni")),
            #[cfg(target_arch = "x86_64")]
            (Self::Winograd256, *ISA != Isa::Portable),
            (Self::Portable, true),
        ];
        kernels.into_iter().filter_map(|(kernel, is_offered)| is_offered.then_some(kernel)).collect()
    }

    /// Without VNNI it takes four vector pipes to outrun two that multiply floats.
    pub(super) fn beats_floats(self) -> bool {
        match self {
            Self::Portable => false,
            #[cfg(target_arch = "x86_64")]
            Self::Winograd256 => x86::has_four_pipes(),
            #[cfg(target_arch = "x86_64")]
            Self::Vnni256 | Self::Vnni512 | Self::Mixed512 => true,
        }
    }

    fn is_right(self) -> bool {
        let mut state = 1u32;
        let mut level = || {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            ((state >> 16) as i16).clamp(-MOST_LEVEL, MOST_LEVEL)
        };
        let rows = [[[[(); 4]; TILE_ROWS]; 7]; 2];
        let rows = rows.map(|tile| tile.map(|quad| RowQuad(quad.map(|row| row.map(|()| level())))));
        let mut line = || [(); LANES].map(|()| pair(level().into(), level().into()));
        let columns = [[(); 7]; 2].map(|panel| panel.map(|()| ColumnQuad([line(), line()])));
        let sums = |kernel: Self| {
            let (row_terms, column_terms) =
                (rows.each_ref().map(|it| kernel.row_terms(it)), columns.each_ref().map(|it| kernel.column_terms(it)));
            let tiles = [0, 1].map(|index| Tile { quads: &rows[index], terms: &row_terms[index] });
            let panels = [0, 1].map(|index| Panel { quads: &columns[index], terms: &column_terms[index] });
            kernel.sums(&tiles, &panels, &[]).0
        };
        sums(self) == sums(Self::Portable)
    }

    /// The products of some tiles' rows with some panels' columns. Meanwhile it fetches the lines at `ahead`.
    ///
    /// With AVX-512 there must be two of each.
    #[inline(always)]
    pub(super) fn sums<const TILES: usize, const PANELS: usize>(
        self,
        tiles: &[Tile<'_>; TILES],
        panels: &[Panel<'_>; PANELS],
        ahead: &[Address],
    ) -> Sums<TILES, PANELS> {
        let quads = tiles[0].quads.len();
        assert!(quads > 0 && tiles.iter().all(|it| it.quads.len() == quads));
        assert!(panels.iter().all(|it| it.quads.len() == quads));
        // SAFETY: the variant exists, so the processor has its instructions, and the lengths are equal.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            match self {
                Self::Portable => {}
                Self::Winograd256 => return x86::winograd256(tiles, panels, ahead),
                Self::Vnni256 => return x86::vnni256(tiles, panels, ahead),
                Self::Vnni512 => return x86::vnni512::<false, TILES, PANELS>(tiles, panels, ahead),
                Self::Mixed512 => return x86::vnni512::<true, TILES, PANELS>(tiles, panels, ahead),
            }
        }
        ahead.iter().for_each(|line| line.fetch());
        portable(tiles, panels)
    }

    /// What this kernel's sums hold beyond the product, for each row.
    #[inline(always)]
    pub(super) fn row_terms(self, rows: &[RowQuad]) -> [i32; TILE_ROWS] {
        let _ = rows;
        match self {
            // SAFETY: the variant exists, so the processor has its instructions.
            #[cfg(target_arch = "x86_64")]
            Self::Winograd256 => unsafe { x86::row_terms256(rows) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Self::Mixed512 => unsafe { x86::row_terms512(rows) },
            _ => [0; TILE_ROWS],
        }
    }

    /// The same for each column.
    #[inline(always)]
    pub(super) fn column_terms(self, panel: &[ColumnQuad]) -> Words {
        let _ = panel;
        match self {
            // SAFETY: the variant exists, so the processor has its instructions.
            #[cfg(target_arch = "x86_64")]
            Self::Winograd256 => unsafe { x86::column_terms256(panel) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Self::Mixed512 => unsafe { x86::column_terms512(panel) },
            _ => [0; LANES],
        }
    }
}

#[inline(never)]
fn portable<const TILES: usize, const PANELS: usize>(
    tiles: &[Tile<'_>; TILES],
    panels: &[Panel<'_>; PANELS],
) -> Sums<TILES, PANELS> {
    let mut sums = Sums::ZERO;
    for (sums, tile) in sums.0.iter_mut().zip(tiles) {
        for (index, panel) in panels.iter().enumerate() {
            for (rows, columns) in tile.quads.iter().zip(panel.quads) {
                for (sums, levels) in sums.iter_mut().zip(rows.0) {
                    for (&[earlier, later], pairs) in levels.map(i32::from).as_chunks().0.iter().zip(columns.0) {
                        for (sum, pair) in sums[index].iter_mut().zip(pairs) {
                            *sum = sum.wrapping_add(earlier * i32::from(pair as i16) + later * (pair >> 16));
                        }
                    }
                }
            }
        }
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_of_this_processor_gives_the_portable_sums() {
        assert_eq!(Vec::from_iter(Kernel::offered().into_iter().filter(|kernel| !kernel.is_right())), []);
    }

    #[test]
    fn the_portable_kernel_gives_the_dot_products() {
        let rows = [RowQuad([[1, 2, 3, 4], [-1, 0, 0, 0], [0, 0, 0, MOST_LEVEL], [0; 4]])];
        let columns = [ColumnQuad([[pair(5, -6); LANES], [pair(7, -MOST_LEVEL as i32); LANES]])];
        let sums = portable(&[Tile { quads: &rows, terms: &[0; 4] }], &[Panel { quads: &columns, terms: &[0; LANES] }]);
        assert_eq!(sums.0, [[5 - 12 + 21 - 4 * 16383, -5, -16383 * 16383, 0].map(|sum| [[sum; LANES]])]);
    }
}
