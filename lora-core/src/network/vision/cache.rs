//! What a frozen tower has made of each tile.

use std::collections::{HashMap, VecDeque};

use crate::spill::{Spill, Spilled};

/// The rest is read back from the disk, which takes far less time than any step.
const MEMORY_BYTES: usize = 32 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct TileKey {
    /// A digest of the image and of the size that it is shown at.
    pub(crate) image: [u8; 32],
    pub(crate) tile: usize,
    /// Stands for the weights that were run, and for their precision.
    pub(crate) weights: u64,
}

#[derive(Default)]
pub(crate) struct FeatureCache {
    /// Each with the width of its rows.
    in_memory: HashMap<TileKey, (Vec<f32>, usize)>,
    /// The oldest first, each with whether it goes to the disk.
    order: VecDeque<(TileKey, bool)>,
    bytes: usize,
    on_disk: HashMap<TileKey, (Spilled, usize)>,
    spill: Spill,
}

impl FeatureCache {
    pub(crate) fn get(&self, key: &TileKey) -> Option<(Vec<f32>, usize)> {
        let from_disk = || {
            let (spilled, width) = self.on_disk.get(key)?;
            Some((bytemuck::pod_collect_to_vec(&spilled.read().ok()?), *width))
        };
        self.in_memory.get(key).cloned().or_else(from_disk)
    }

    /// Only what `will_recur` outlasts the memory's budget, so that a server's clients cannot fill its disk.
    pub(crate) fn insert(&mut self, key: TileKey, features: (Vec<f32>, usize), will_recur: bool) {
        if self.in_memory.contains_key(&key) {
            return;
        }
        self.bytes += size_of_val(&features.0[..]);
        self.in_memory.insert(key, features);
        self.order.push_back((key, will_recur));
        while self.bytes > MEMORY_BYTES
            && let Some((oldest, will_recur)) = self.order.pop_front()
            && let Some((values, width)) = self.in_memory.remove(&oldest)
        {
            self.bytes -= size_of_val(&values[..]);
            // On a full disk the tile is encoded again, to the same bits.
            let spilled = will_recur.then(|| self.spill.add(bytemuck::cast_slice(&values)).ok()).flatten();
            self.on_disk.extend(spilled.map(|spilled| (oldest, (spilled, width))));
        }
    }
}

#[cfg(test)]
#[test]
fn what_passes_the_budget_comes_back_from_the_disk_if_it_will_recur() {
    let key = |tile| TileKey { image: [0; 32], tile, weights: 0 };
    let features = |tile: usize| (vec![tile as f32; MEMORY_BYTES / 8], tile);
    let mut cache = FeatureCache::default();
    (0..5).for_each(|tile| cache.insert(key(tile), features(tile), tile != 1));
    assert_eq!((cache.bytes, cache.on_disk.len()), (MEMORY_BYTES, 2));
    assert!((0..5).all(|tile| cache.get(&key(tile)) == (tile != 1).then(|| features(tile))));
}
