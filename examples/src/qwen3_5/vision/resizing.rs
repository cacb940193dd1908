//! How Qwen's processor brings an image to whole tokens, and its area within bounds.

use std::num::NonZeroU32;

use lora_core::vision::Preprocessor;
use lora_core::{Error, Result};
use serde_json::{Value, json};

use crate::patches::Grid;

/// The keys of the least and the most pixels. The edges in the name of the second are a misnomer of transformers'.
const BOUNDS: [[&str; 2]; 2] = [["min_pixels", "size.shortest_edge"], ["max_pixels", "size.longest_edge"]];
const MOST_ASPECT: usize = 200;
/// 8,192 by 8,192.
const MOST_PIXELS: usize = 1 << 26;

#[derive(Debug, Clone, Copy)]
pub(super) struct Resizing {
    /// Of the square of pixels that becomes one token.
    pub(super) side: usize,
    pixels: [usize; 2],
    /// Whether the file has one of the older keys, which overrule `size`.
    has_older_keys: bool,
}

impl Resizing {
    pub(super) fn defaults() -> Value {
        json!({"resample": 3, "patch_size": 14, "merge_size": 2,
            "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
            "image_mean": [0.481_454_66, 0.457_827_5, 0.408_210_73],
            "image_std": [0.268_629_54, 0.261_302_58, 0.275_777_11]})
    }

    /// The tower makes a token of `merge_size` by `merge_size` patches.
    pub(super) fn read(preprocessor: &Preprocessor, patch_size: usize, merge_size: usize) -> Result<Self> {
        preprocessor.only("do_resize", true)?;
        for (key, size) in [("patch_size", patch_size), ("merge_size", merge_size)] {
            if preprocessor.setting::<usize>(key)? != size {
                return Err(preprocessor.error(key, format!("must be {size}, which is the tower's")));
            }
        }
        let [least, most] = BOUNDS.map(|[older, key]| {
            let stated = preprocessor.optional::<NonZeroU32>(older)?;
            let pixels = stated.map_or_else(|| preprocessor.setting(key), Ok)?.get() as usize;
            Result::<_>::Ok((pixels.min(MOST_PIXELS), stated.is_some()))
        });
        let (least, most) = (least?, most?);
        Ok(Self { side: patch_size * merge_size, pixels: [least.0, most.0], has_older_keys: least.1 || most.1 })
    }

    /// With `edge`, an image has at most the pixels of a square of that size.
    pub(super) fn pixels(self, edge: Option<usize>) -> [usize; 2] {
        edge.map_or(self.pixels, |edge| [self.pixels[0].min(edge * edge), edge * edge])
    }

    pub(super) fn settings(self, edge: usize) -> Value {
        let [least, most] = self.pixels(Some(edge));
        let size = json!({"shortest_edge": least, "longest_edge": most});
        match self.has_older_keys {
            true => json!({"size": size, "min_pixels": least, "max_pixels": most}),
            false => json!({"size": size}),
        }
    }

    /// The tokens of an image of this size, in transformers' arithmetic.
    pub(super) fn grid(self, (width, height): (usize, usize), edge: Option<usize>) -> Result<Grid> {
        if width.max(height) > MOST_ASPECT * width.min(height) {
            let fault = format!("is {width} x {height}, but Qwen takes no edge of over {MOST_ASPECT} times the other");
            return Err(Error::invalid(format!("{fault}; crop it or pad it")));
        }
        let ([least, most], side) = (self.pixels(edge).map(|pixels| pixels as f64), self.side as f64);
        let (lengths, area) = ([width as f64, height as f64], (width * height) as f64);
        let nearest = lengths.map(|length| (length / side).round_ties_even());
        let [columns, rows] = match nearest[0] * nearest[1] * side * side {
            pixels if pixels > most => lengths.map(|length| (length / (area / most).sqrt() / side).floor().max(1.0)),
            pixels if pixels < least => lengths.map(|length| (length * (least / area).sqrt() / side).ceil()),
            _ => nearest,
        };
        Ok((columns as usize, rows as usize))
    }
}
