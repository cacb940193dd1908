//! The part of a language model that turns images into tokens.

mod cache;
mod pixels;
mod spans;

use candle_core::Tensor;
use serde_json::Value;

pub(crate) use self::cache::{FeatureCache, TileKey};
pub use self::pixels::{Filter, Pixels};
pub use self::spans::ImageSpan;
pub(crate) use self::spans::ImageTokens;
use super::{GgufLayout, Pass};
use crate::error::Result;
use crate::model::LoraModel;

/// A vision tower with its connector and its processor, which [`CausalLm::vision`](super::CausalLm::vision) gives.
///
/// `longest_edge` is the size that the user asks for, in the place of the checkpoint's own.
pub trait Vision: Send + Sync {
    /// What the chat template writes for an image, such as `<image>`.
    fn placeholder(&self) -> &str;

    /// The token whose embeddings an image replaces.
    fn token_id(&self) -> u32;

    /// How an image of this width and height stands in a prompt.
    fn layout(&self, size: (usize, usize), longest_edge: Option<usize>) -> Result<ImageLayout>;

    /// The image, resized and cut up as the tower takes it, in the order of its tokens.
    fn tiles(&self, image: Pixels, longest_edge: Option<usize>) -> Result<Vec<Pixels>>;

    /// The tower's output for one tile, `[rows, width]`. It is kept for as long as [`tower`](Self::tower) has no adapter.
    fn encode(&self, tile: &Pixels, pass: &Pass) -> candle_core::Result<Tensor>;

    /// From that to the embeddings of the tile's tokens, `[tokens, hidden]`.
    fn connect(&self, encoded: &Tensor) -> candle_core::Result<Tensor>;

    /// The layers that [`encode`](Self::encode) runs.
    fn tower(&self) -> &dyn LoraModel;

    /// The layers that [`connect`](Self::connect) runs.
    fn connector(&self) -> &dyn LoraModel;

    /// The settings, as an object, under which transformers' processor resizes as `longest_edge` does here. A merged
    /// model and an adapter's card get them.
    fn processor_settings(&self, longest_edge: usize) -> Value;

    /// What llama.cpp calls these layers and their settings, so that they can be exported.
    fn projector(&self, longest_edge: Option<usize>) -> Result<Option<GgufLayout>> {
        let _ = longest_edge;
        Ok(None)
    }
}

/// How one image stands in a prompt.
#[derive(Debug, Clone, PartialEq)]
pub struct ImageLayout {
    pub(crate) text: String,
    pub(crate) tiles: usize,
    pub(crate) size: (usize, usize),
    pub(crate) grid: (usize, usize),
}

impl ImageLayout {
    /// One tile of this width and height, whose tokens form a `grid` of so many columns and rows. `text` takes the
    /// place of the [placeholder](Vision::placeholder), and has the [image token](Vision::token_id) once for each of those.
    pub fn new(text: String, size: (usize, usize), grid: (usize, usize)) -> Self {
        Self { text, tiles: 1, size, grid }
    }

    /// For an image of several tiles. The size is then that of the whole, and the grid that of each.
    #[must_use]
    pub fn tiles(self, tiles: usize) -> Self {
        Self { tiles, ..self }
    }

    pub(crate) fn tokens(&self) -> usize {
        self.tiles * self.grid.0 * self.grid.1
    }
}
