//! Gathers what each query head of each sequence adds to the three gradients.

use std::ops::Range;

use super::{Angles, Attention, Packing};
use crate::ops::cpu::{Block, pool, vectorized};

/// Runs of tokens start at multiples of this, so that only the last ends in a part of a block.
const RUN_STEP: usize = 64;

/// How the queries of a sequence are cut into tasks.
#[derive(Clone, Copy)]
pub(super) struct Split {
    /// So many heads, which read the same keys, are in one task.
    pub(super) together: usize,
    /// Their tokens are cut into this many runs.
    pub(super) runs: usize,
}

impl Split {
    pub(super) const BY_HEAD: Self = Self { together: 1, runs: 1 };

    /// The first head and the tokens of each task of a sequence that has `len` queries.
    fn tasks(self, heads: usize, len: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let edge = move |run: usize| len.min((len * run / self.runs).next_multiple_of(RUN_STEP));
        (0..heads)
            .step_by(self.together)
            .flat_map(move |head| (0..self.runs).map(move |run| (head, edge(run)..edge(run + 1))))
    }
}

/// Sums the `share` of each task. `prepare` gives what those need of each key head of a group.
pub(super) fn by_head<Keys: Sync, E: Send>(
    (attention, angles): (&Attention, &Angles),
    ([q, k, v, output, grad], normalisers): ([&[f32]; 5], &[f32]),
    [queries, keys]: &[Packing; 2],
    (wanted, split): ([bool; 3], Split),
    prepare: impl Fn(&Range<usize>) -> Vec<Keys>,
    share: impl Fn(&Head<'_>, &Keys) -> Result<[Vec<f32>; 3], E> + Sync,
) -> Result<[Vec<f32>; 3], E> {
    let &Attention { heads, kv_heads, dim, .. } = attention;
    let each = heads / split.together * split.runs;
    // What a task has to itself it writes at once, while that is still in the cache.
    let owns_keys = each == kv_heads && !keys.shares_starts();
    let mut gradients = [0, 1, 2].map(|part| pool::zeros(if wanted[part] { [q, k, v][part].len() } else { 0 }));
    // The last group comes first, so that the rows of a group have heard from all the sequences that share them.
    for group in keys.groups().into_iter().rev() {
        let (prepared, [q_grad, k_grad, v_grad]) = (prepare(&group), &mut gradients);
        let of_keys = |gradient| blocks(gradient, [kv_heads, dim], (keys, &group), Split::BY_HEAD);
        let [of_keys, of_values] = [k_grad, v_grad].map(|gradient| of_keys(if owns_keys { gradient } else { &mut [] }));
        let mut blocks =
            [blocks(q_grad, [heads, dim], (queries, &group), split), of_keys, of_values].map(Vec::into_iter);
        let mut outcomes = Vec::from_iter((0..group.len() * each).map(|_| Ok(Default::default())));
        let places = group.clone().flat_map(|sequence| {
            split.tasks(heads, queries.own_rows(sequence).len()).map(move |task| (sequence, task))
        });
        let mut tasks =
            Vec::from_iter(places.zip(&mut outcomes).map(|task| (task, blocks.each_mut().map(Iterator::next))));
        // The tasks with the most scores start first, so that the threads finish together.
        tasks.sort_by_key(|(((sequence, (_, tokens)), _), _)| {
            let positions = keys.own_positions(*sequence);
            tokens.len() * attention.visible(positions.start + tokens.start + tokens.len() / 2, positions.end).len()
        });
        pool::for_each(tasks.into_iter().rev(), |(((sequence, (head, tokens)), outcome), own)| {
            let (row, start) =
                (queries.own_rows(sequence).start + tokens.start, keys.own_positions(sequence).start + tokens.start);
            let first = (row * heads + head).min(normalisers.len());
            let head = Head {
                attention,
                angles,
                head,
                wanted,
                row,
                queries: start..start + tokens.len(),
                q: &q[first * dim..],
                output: &output[first * dim..],
                grad: &grad[first * dim..],
                normalisers: &normalisers[first..],
            };
            *outcome =
                share(&head, &prepared[attention.kv_index(sequence - group.start, head.head)]).map(|mut shares| {
                    for (part, block) in own.into_iter().enumerate().filter_map(|(part, block)| Some((part, block?))) {
                        write_own(
                            block,
                            (&std::mem::take(&mut shares[part]), dim),
                            (part < 2).then_some((angles, start)),
                        );
                    }
                    shares
                });
        });
        let by_task = outcomes.into_iter().collect::<Result<Vec<_>, E>>()?;
        let shares = Shares { attention, angles, by_task: &by_task, group: &group };
        for part in (1..3).filter(|&part| wanted[part] && !owns_keys) {
            shares.add_to(&mut gradients[part], part, keys);
        }
    }
    Ok(gradients)
}

/// The part of `gradient` that each task of a group has, unless it is empty.
fn blocks<'a>(
    gradient: &'a mut [f32],
    [heads, dim]: [usize; 2],
    (packing, group): (&Packing, &Range<usize>),
    split: Split,
) -> Vec<Block<'a>> {
    let (mut blocks, rows) = (Vec::new(), gradient.len() / (heads * dim));
    let mut rest = Block::new(gradient, rows, heads * dim, heads * dim);
    rest.take_rows(packing.own_rows(group.start).start);
    for len in group.clone().filter(|_| rows > 0).map(|sequence| packing.own_rows(sequence).len()) {
        let (mut sequence, mut columns) = (rest.take_rows(len), rest.take_rows(0));
        for (index, (_, tokens)) in split.tasks(heads, len).enumerate() {
            if index % split.runs == 0 {
                columns = sequence.take_columns(split.together * dim);
            }
            blocks.push(columns.take_rows(tokens.len()));
        }
    }
    blocks
}

/// Writes a task's `share`, whose heads of `dim` are turned back from the positions that start at `turned`.
fn write_own(mut block: Block<'_>, (mut share, dim): (&[f32], usize), turned: Option<(&Angles, usize)>) {
    vectorized(
        #[inline(always)]
        || {
            for row in 0..block.rows() {
                let values = block.row(row);
                values.copy_from_slice(share.split_off(..values.len()).unwrap_or_default());
                if let Some((angles, start)) = turned {
                    for head in values.chunks_exact_mut(dim) {
                        angles.rotate(head, start + row, -1.0);
                    }
                }
            }
        },
    );
}

/// What each task of a group adds to the gradients of keys and values.
struct Shares<'a> {
    attention: &'a Attention,
    angles: &'a Angles,
    by_task: &'a [[Vec<f32>; 3]],
    group: &'a Range<usize>,
}

impl Shares<'_> {
    /// Heads and sequences that share keys are summed in order, so that threads cannot change the rounding.
    fn add_to(&self, gradient: &mut [f32], part: usize, packing: &Packing) {
        let &Self { attention: &Attention { kv_heads, dim, .. }, group, .. } = self;
        let (is_rotated, width, each) = (part == 1, kv_heads * dim, self.by_task.len() / group.len());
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
                        for (task, share) in self.by_task[member * each..][..each].iter().enumerate() {
                            let values = share[part][(offset + first) * dim..(offset + rows) * dim].chunks_exact(dim);
                            for (sums, values) in sums.chunks_exact_mut(width).zip(values) {
                                let sums = &mut sums[task / (each / kv_heads) * dim..][..dim];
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

/// The queries of one task: of its `head`, and of those after it that it takes too. Each slice starts at its first query.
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
