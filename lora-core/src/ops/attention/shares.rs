//! Gathers what each query head of each sequence adds to the three gradients.

use std::ops::Range;

use super::{Angles, Attention, Packing};
use crate::ops::cpu::{Block, pool, vectorized};

/// Sums the `share` of each query head of each sequence. `prepare` gives what that needs of each key head of a group.
pub(super) fn by_head<Keys: Sync, E: Send>(
    (attention, angles): (&Attention, &Angles),
    ([q, k, v, output, grad], normalisers): ([&[f32]; 5], &[f32]),
    [queries, keys]: &[Packing; 2],
    wanted: [bool; 3],
    prepare: impl Fn(&Range<usize>) -> Vec<Keys>,
    share: impl Fn(&Head<'_>, &Keys) -> Result<[Vec<f32>; 3], E> + Sync,
) -> Result<[Vec<f32>; 3], E> {
    let (heads, dim) = (attention.heads, attention.dim);
    let mut gradients = [0, 1, 2].map(|part| pool::zeros(if wanted[part] { [q, k, v][part].len() } else { 0 }));
    // The last group comes first, so that the rows of a group have heard from all the sequences that share them.
    for group in keys.groups().into_iter().rev() {
        let prepared = prepare(&group);
        // What a head has to itself it writes at once, while that is still in the cache.
        let owns_keys = heads == attention.kv_heads && !keys.shares_starts();
        let [q_grad, k_grad, v_grad] = &mut gradients;
        let mut blocks = [(q_grad, queries, true), (k_grad, keys, owns_keys), (v_grad, keys, owns_keys)].map(
            |(gradient, packing, is_own)| {
                if is_own && !gradient.is_empty() {
                    head_blocks(attention, gradient, packing, &group)
                } else {
                    Vec::new()
                }
                .into_iter()
            },
        );
        let mut by_head = Vec::from_iter((0..group.len() * heads).map(|_| Ok(Default::default())));
        let tasks = by_head.iter_mut().enumerate().map(|task| (task, blocks.each_mut().map(Iterator::next)));
        pool::for_each(tasks, |((index, outcome), own)| {
            let (sequence, head) = (group.start + index / heads, index % heads);
            let (rows, start) = (queries.own_rows(sequence), keys.own_positions(sequence).start);
            let first = (rows.start * heads + head).min(normalisers.len());
            let head = Head {
                attention,
                angles,
                head,
                wanted,
                row: rows.start,
                queries: start..start + rows.len(),
                q: &q[first * dim..],
                output: &output[first * dim..],
                grad: &grad[first * dim..],
                normalisers: &normalisers[first..],
            };
            *outcome = share(&head, &prepared[attention.kv_index(index / heads, head.head)]).map(|mut shares| {
                for (part, block) in own.into_iter().enumerate().filter_map(|(part, block)| Some((part, block?))) {
                    write_own(block, &std::mem::take(&mut shares[part]), (part < 2).then_some((angles, start)));
                }
                shares
            });
        });
        let by_head = by_head.into_iter().collect::<Result<Vec<_>, E>>()?;
        let shares = Shares { attention, angles, by_head: &by_head, group: &group };
        for part in (1..3).filter(|&part| wanted[part] && !owns_keys) {
            shares.add_to(&mut gradients[part], part, keys);
        }
    }
    Ok(gradients)
}

/// The part of `gradient` that each head of each sequence of a group has.
fn head_blocks<'a>(
    attention: &Attention,
    gradient: &'a mut [f32],
    packing: &Packing,
    group: &Range<usize>,
) -> Vec<Block<'a>> {
    let (width, mut blocks) = (attention.heads * attention.dim, Vec::new());
    let mut rest = Block::new(gradient, packing.tokens(), width, width);
    rest.take_rows(packing.own_rows(group.start).start);
    for sequence in group.clone() {
        let mut rows = rest.take_rows(packing.own_rows(sequence).len());
        blocks.extend((0..attention.heads).map(|_| rows.take_columns(attention.dim)));
    }
    blocks
}

/// Writes a head's `share`, turned back from the positions that start at `turned`.
fn write_own(mut block: Block<'_>, share: &[f32], turned: Option<(&Angles, usize)>) {
    let mut rest = share;
    vectorized(
        #[inline(always)]
        || {
            for row in 0..block.rows() {
                let values = block.row(row);
                values.copy_from_slice(rest.split_off(..values.len()).unwrap_or_default());
                if let Some((angles, start)) = turned {
                    angles.rotate(values, start + row, -1.0);
                }
            }
        },
    );
}

/// What each query head of each sequence of a group adds to the gradients of keys and values.
struct Shares<'a> {
    attention: &'a Attention,
    angles: &'a Angles,
    by_head: &'a [[Vec<f32>; 3]],
    group: &'a Range<usize>,
}

impl Shares<'_> {
    /// Heads and sequences that share keys are summed in order, so that threads cannot change the rounding.
    fn add_to(&self, gradient: &mut [f32], part: usize, packing: &Packing) {
        let &Self { attention: &Attention { heads, kv_heads, dim, .. }, group, .. } = self;
        let (is_rotated, width, sharing_heads) = (part == 1, kv_heads * dim, heads / kv_heads);
        // For each sequence, those that reach its rows: which of the group, how many rows, and where in its shares.
        let mut readers = vec![Vec::new(); group.end];
        for (member, sequence) in group.clone().enumerate() {
            let mut offset = 0;
            for run in packing.runs(sequence).filter(|run| !run.is_empty()) {
                readers[packing.owner(run.start)].push((member, run.len(), offset));
                offset += run.len();
            }
        }
        let rows_each = (pool::CHUNK / width).max(1);
        let mut tasks = Vec::new();
        let mut rest = gradient;
        for (owner, rows) in packing.ranges().enumerate().take(group.end) {
            let own = rest.split_off_mut(..rows.len() * width).unwrap_or_default();
            let chunks = own.chunks_mut(rows_each * width).zip((0..).step_by(rows_each));
            tasks.extend(chunks.filter(|_| !readers[owner].is_empty()).map(|(sums, first)| (owner, sums, first)));
        }
        pool::for_each(tasks.into_iter(), |(owner, sums, first)| {
            let start = packing.own_positions(owner).start;
            vectorized(
                #[inline(always)]
                || {
                    // Each share is read in one run.
                    for &(member, rows, offset) in readers[owner].iter().filter(|reader| first < reader.1) {
                        for (head, share) in self.by_head[member * heads..][..heads].iter().enumerate() {
                            let values = share[part][(offset + first) * dim..(offset + rows) * dim].chunks_exact(dim);
                            for (sums, values) in sums.chunks_exact_mut(width).zip(values) {
                                let sums = &mut sums[head / sharing_heads * dim..][..dim];
                                sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
                            }
                        }
                    }
                    if is_rotated && group.contains(&owner) {
                        for (position, sums) in (start + first..).zip(sums.chunks_exact_mut(width)) {
                            for sums in sums.chunks_exact_mut(dim) {
                                self.angles.rotate(sums, position, -1.0);
                            }
                        }
                    }
                },
            );
        });
    }
}

/// One query head of one sequence. Each slice starts at its first query.
pub(super) struct Head<'a> {
    pub(super) attention: &'a Attention,
    pub(super) angles: &'a Angles,
    pub(super) head: usize,
    pub(super) wanted: [bool; 3],
    /// The place of its first query in the batch.
    pub(super) row: usize,
    /// The positions that have a query.
    pub(super) queries: Range<usize>,
    pub(super) q: &'a [f32],
    pub(super) output: &'a [f32],
    pub(super) grad: &'a [f32],
    pub(super) normalisers: &'a [f32],
}
