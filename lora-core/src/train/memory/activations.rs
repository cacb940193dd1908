//! What a step holds beside the weights and the adapter. The constants are fitted to the peaks that
//! `tests/bench/memory.py` measures.

use std::collections::BTreeMap;

use crate::layers::Kind;
use crate::model::NamedLayer;
use crate::ops::{self, Precision};

/// For each input and output of a linear layer, how many values the fused ops keep for the backward pass.
const KEPT_PER_FEATURE: f64 = 0.6;
/// The same where integer products let activations keep their inputs in f16.
const KEPT_PER_ROUNDED_FEATURE: f64 = 0.46;
/// What DoRA adds to that.
const KEPT_FOR_DORA: f64 = 0.25;
/// And how many gradients and remade values they hold in the block that the backward pass has reached.
const IN_FLIGHT_PER_FEATURE: f64 = 0.7;

/// Off the CPU kernels, the ops keep as much, but each makes several whole copies on its way.
const UNFUSED_IN_FLIGHT_PER_FEATURE: f64 = 1.6;
/// DoRA's steps stay in candle's graph there.
const UNFUSED_KEPT_FOR_DORA: f64 = 3.0;
/// For each score of a chunk of queries, and each logit of a chunk of the head.
const UNFUSED_BYTES_PER_SCORE: f64 = 28.0;
const UNFUSED_BYTES_PER_LOGIT: f64 = 11.0;

/// What goes through the model at once.
#[derive(Clone, Copy, Default)]
pub(super) struct Batch {
    pub(super) positions: f64,
    /// The pairs of a key and one of a chunk of queries, in all heads.
    pub(super) scores: f64,
    pub(super) targets: f64,
    /// Those of its largest tile, and of all its images.
    pub(super) patches: [f64; 2],
}

/// The linear layers of one block of the model, in sums.
#[derive(Default)]
struct Block {
    features: f64,
    /// The values that fused ops keep for each position.
    kept: f64,
    /// Those of layers that have more than a low-rank update.
    dora_features: f64,
    ranks: f64,
    /// The narrowest input, which is taken for the block's own.
    width: f64,
}

/// The sizes that a step's memory depends on.
pub(super) struct Outline {
    blocks: Vec<Block>,
    classes: f64,
    is_fused: bool,
    /// Of one activation.
    bytes: f64,
}

impl Outline {
    pub(super) fn new(layers: &[NamedLayer], experts_per_token: usize, is_fused: bool, bytes: usize) -> Self {
        let (mut blocks, mut classes) = (BTreeMap::<String, Block>::new(), 0.0);
        for NamedLayer { layer, path, head, .. } in layers {
            let (kind @ (Kind::Linear | Kind::Experts { .. }), &[outputs, inputs]) = (layer.kind(), &layer.dims()[..])
            else {
                continue;
            };
            // Routing is not fused, and keeps about as much again.
            let uses = if kind.is_experts() { 2.0 * experts_per_token as f64 } else { 1.0 };
            let (outputs, inputs) = ((outputs / kind.experts()) as f64 * uses, inputs as f64 * uses);
            if *head {
                classes += outputs;
                continue;
            }
            let block = blocks.entry(block_of(path)).or_insert(Block { width: inputs, ..Block::default() });
            block.features += inputs + outputs;
            let is_exact = layer.precision == Precision::Exact || !is_fused;
            block.kept += (inputs + outputs) * if is_exact { KEPT_PER_FEATURE } else { KEPT_PER_ROUNDED_FEATURE };
            block.dora_features += if layer.is_only_low_rank() { 0.0 } else { inputs + outputs };
            block.ranks += layer.factors().iter().map(|factors| factors.a.elem_count() as f64 / inputs).sum::<f64>();
            block.width = block.width.min(inputs);
        }
        Self { blocks: blocks.into_values().collect(), classes, is_fused, bytes: bytes as f64 }
    }

    pub(super) fn bytes(&self, batch: &Batch, checkpointing: bool) -> f64 {
        let floats = |count: f64| 4.0 * batch.positions * count;
        let (narrow, for_dora) = (self.bytes / 4.0, if self.is_fused { KEPT_FOR_DORA } else { UNFUSED_KEPT_FOR_DORA });
        let kept = |block: &Block| floats(narrow * block.kept + for_dora * block.dora_features + block.ranks);
        let most = |bytes: &dyn Fn(&Block) -> f64| self.blocks.iter().map(bytes).fold(0.0, f64::max);
        let of_blocks = match checkpointing {
            true => most(&kept) + narrow * floats(self.blocks.iter().map(|block| block.width).sum()),
            false => self.blocks.iter().map(kept).sum(),
        };
        of_blocks
            + match self.is_fused {
                true => most(&|block| floats(IN_FLIGHT_PER_FEATURE * block.features)),
                false => {
                    let logits = batch.targets.min(ops::chunk_rows(self.classes as usize) as f64) * self.classes;
                    let in_block = most(&|block| floats(UNFUSED_IN_FLIGHT_PER_FEATURE * block.features));
                    (in_block + UNFUSED_BYTES_PER_SCORE * batch.scores).max(UNFUSED_BYTES_PER_LOGIT * logits)
                }
            }
    }
}

/// `model.layers.3` for `model.layers.3.mlp.up_proj`.
fn block_of(path: &str) -> String {
    let parts: Vec<&str> = path.split('.').collect();
    parts[..parts.iter().position(|part| part.parse::<usize>().is_ok()).map_or(parts.len(), |index| index + 1)]
        .join(".")
}
