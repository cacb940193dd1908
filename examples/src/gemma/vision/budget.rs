//! How Gemma 4's processor scales an image to a budget of tokens.

use lora_core::Result;
use lora_core::vision::Preprocessor;
use serde_json::{Value, json};

use crate::patches::Grid;

pub(super) const TOKENS: &str = "max_soft_tokens";
/// The only ones that transformers takes.
const BUDGETS: [usize; 5] = [70, 140, 280, 560, 1120];

#[derive(Debug, Clone, Copy)]
pub(super) struct Budget {
    usual: usize,
    /// Of the square of pixels that becomes one token.
    pub(super) side: usize,
}

impl Budget {
    pub(super) fn defaults() -> Value {
        json!({"resample": 3, "do_normalize": false, "image_mean": 0.0, "image_std": 1.0, TOKENS: 280,
            "patch_size": 16, "pooling_kernel_size": 3})
    }

    /// The tower makes a token of `pooling` by `pooling` patches.
    pub(super) fn read(preprocessor: &Preprocessor, patch_size: usize, pooling: usize) -> Result<Self> {
        preprocessor.only("do_resize", true)?;
        for (key, size) in [("patch_size", patch_size), ("pooling_kernel_size", pooling)] {
            if preprocessor.setting::<usize>(key)? != size {
                return Err(preprocessor.error(key, format!("must be {size}, which is the tower's")));
            }
        }
        match (preprocessor.setting(TOKENS)?, patch_size * pooling) {
            (_, 257..) => {
                Err(preprocessor.error("pooling_kernel_size", "makes a token of more than 256 pixels across"))
            }
            (usual, side) if BUDGETS.contains(&usual) => Ok(Self { usual, side }),
            _ => Err(preprocessor.error(TOKENS, format!("must be one of {BUDGETS:?}"))),
        }
    }

    /// The largest budget that has no more pixels than a square of `edge`, or else the smallest.
    pub(super) fn tokens(self, edge: Option<usize>) -> usize {
        let fitting = |edge: usize| BUDGETS.into_iter().rfind(|tokens| tokens * self.side.pow(2) <= edge.pow(2));
        edge.map_or(self.usual, |edge| fitting(edge).unwrap_or(BUDGETS[0]))
    }

    /// The tokens of an image of this size, in transformers' arithmetic.
    pub(super) fn grid(self, (width, height): (usize, usize), edge: Option<usize>) -> Grid {
        let most = self.tokens(edge);
        let scale = ((most * self.side.pow(2)) as f64 / (width * height) as f64).sqrt();
        match [width, height].map(|length| (scale * length as f64 / self.side as f64) as usize) {
            [_, 0] => ((width / height).min(most), 1),
            [0, _] => (1, (height / width).min(most)),
            [columns, rows] => (columns, rows),
        }
    }
}
