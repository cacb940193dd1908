//! From the images of a batch to the embeddings of their tokens, with each frozen part run once.

use std::sync::PoisonError;

use candle_core::{DType, Tensor};

use super::shown::{PlacedImage, ShownImage, vision_of};
use crate::error::{Error, Result};
use crate::model::frozen_identity;
use crate::network::{ImageSpan, ImageTokens, Model, TileKey};
use crate::ops::{self, Packing};

/// Whether an image will be asked for again, and what its gradient may keep.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Occasion {
    Request,
    DataSet { checkpointing: bool },
}

/// `[tokens, hidden]`. Each tile runs alone, so its bits do not depend on the batch in which it is first met.
pub(crate) fn embeddings(model: &Model, image: &ShownImage, occasion: Occasion) -> Result<Tensor> {
    let (vision, mut tiles) = (vision_of(model)?, Vec::new());
    let pass = model.pass(occasion == Occasion::DataSet { checkpointing: true }).dropping(None);
    let mut encode = |tile: usize| -> Result<Tensor> {
        if tiles.is_empty() {
            tiles = image.tiles(vision)?;
        }
        let missing = || Error::invalid("the architecture cuts an image into fewer tiles than its layout has");
        Ok(vision.encode(tiles.get(tile).ok_or_else(missing)?, &pass)?)
    };
    let (tower, both) = (frozen_identity(&[vision.tower()]), frozen_identity(&[vision.tower(), vision.connector()]));
    let embed = |tile: usize| {
        let key = |weights| (TileKey { image: image.digest, tile, weights }, occasion != Occasion::Request);
        match (tower, both) {
            (_, Some(both)) => cached(model, key(!both), || Ok(vision.connect(&encode(tile)?)?)),
            (Some(tower), _) => Ok(vision.connect(&cached(model, key(tower), || encode(tile))?)?),
            _ => Ok(vision.connect(&encode(tile)?)?),
        }
    };
    let all = Tensor::cat(&(0..image.layout.tiles).map(embed).collect::<Result<Vec<_>>>()?, 0)?;
    match (all.dim(0)?, image.layout.tokens()) {
        (made, needed) if made == needed => Ok(all),
        (made, needed) => Err(Error::invalid(format!("the architecture makes {made} of an image's {needed} tokens"))),
    }
}

fn cached(model: &Model, (key, will_recur): (TileKey, bool), make: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    let cache = || model.facts().image_features.lock().unwrap_or_else(PoisonError::into_inner);
    let known = cache().get(&key);
    let (values, width) = match known {
        Some(known) => known,
        None => {
            // A check of the gradient must leave the bits that a run without it would have.
            let made = ops::no_grad(|| ops::at_own_precision(make))?;
            let features = (made.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?, made.dim(1)?);
            cache().insert(key, features.clone(), will_recur);
            features
        }
    };
    let rows = values.len() / width;
    Ok(Tensor::from_vec(values, (rows, width), model.device())?.to_dtype(model.dtype())?)
}

/// The image tokens of a pass, or `None` if no sequence has any. Each sequence comes with its images, and with the number of its
/// tokens that earlier passes have read. `embed` is asked for the images that this one has rows of.
pub(crate) fn image_tokens(
    packing: &Packing,
    sequences: &[(&[PlacedImage], usize)],
    mut embed: impl FnMut(usize, &PlacedImage) -> Result<Tensor>,
) -> Result<Option<ImageTokens>> {
    if sequences.iter().all(|(images, _)| images.is_empty()) {
        return Ok(None);
    }
    let mut tokens = ImageTokens::new(packing);
    for (sequence, (&(images, seen), rows)) in sequences.iter().zip(packing.ranges()).enumerate() {
        let start = seen + packing.own_positions(sequence).start;
        for placed in images {
            let mut first = 0;
            for run in placed.runs.iter().filter(|run| run.start < start + rows.len()) {
                if run.start >= start {
                    let row = rows.start + run.start - start;
                    tokens.replace(row..row + run.len(), &embed(sequence, placed)?, first);
                }
                tokens.spans[sequence].push(ImageSpan { positions: run.clone(), grid: placed.image.layout.grid });
                first += run.len();
            }
        }
    }
    Ok(Some(tokens))
}
