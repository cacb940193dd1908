//! The threaded matrix product in integers.
//!
//! Both operands are rounded a block of the depth at a time, as they are needed, so no weight is kept in another form.

use std::ops::Range;

use super::group::Source;
use super::{by_columns, by_rows};
use crate::ops::cpu::block::Block;
use crate::ops::cpu::matrix::Term;
use crate::ops::cpu::simd::ISA;
use crate::ops::cpu::tile::Start;

/// The widest kernel outruns the last-level cache, and the second-level one holds the levels of no more rows.
const MOST_CACHED_ROWS: usize = 768;

/// Sets `out` to `start`, plus one block of a term's depth in integers, plus the whole of a `shallow` term in f32.
///
/// Both ways to share the work give the same bits.
pub(in crate::ops::cpu) fn multiply(
    threads: usize,
    out: &mut Block<'_>,
    start: Start<'_>,
    ((left, right), depth): (&Term<'_>, &Range<usize>),
    shallow: Option<&Term<'_>>,
) {
    let multiply =
        if ISA.is_widest() && left.rows > MOST_CACHED_ROWS { by_rows::multiply } else { by_columns::multiply };
    multiply(threads, out, start, &left.part(&(0..left.rows), depth), Source { right, depth, shallow });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::cpu::matrix::{Left, Right};

    #[test]
    fn tasks_of_rows_give_the_bits_of_tasks_of_columns() {
        let wavy = |len: usize, pace: f32| Vec::from_iter((0..len).map(|at| (at as f32 * pace).sin()));
        for (rows, depth, columns, threads) in [(5, 8, 3, 1), (141, 37, 150, 2), (70, 64, 129, 3)] {
            let (mut x, mut weight, bias) = (wavy(rows * depth, 1.0), wavy(columns * depth, 0.7), wavy(columns, 0.3));
            // Outliers send two rows and a panel to f32.
            (x[1], x[rows * depth - 1], weight[columns * depth - 2]) = (1e9, -1e9, 1e9);
            let (hidden, up) = (wavy(rows * 3, 0.2), wavy(columns * 3, 0.9));
            let shallow = (Left::new(&hidden, 3), Right::new(&up, 3).t());
            for (right, start, shallow) in [
                (Right::new(&weight, depth).t(), Start::Bias(&bias), Some(&shallow)),
                (Right::new(&weight, columns), Start::Output, None),
            ] {
                let source = Source { right: &right, depth: &(0..depth), shallow };
                let [first, second] = [by_rows::multiply, by_columns::multiply].map(|multiply| {
                    let mut out = wavy(rows * columns, 0.1);
                    let block = &mut Block::new(&mut out, rows, columns, columns);
                    multiply(threads, block, start, &Left::new(&x, depth), source);
                    out
                });
                assert!(first == second && first != wavy(rows * columns, 0.1), "{rows} × {depth} × {columns}");
            }
        }
    }
}
