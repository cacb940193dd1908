//! An image as a grid of patches.

use candle_core::{Result, Tensor};

use crate::settings::Settings;

/// Columns and rows.
pub(crate) type Grid = (usize, usize);

/// The squares of `side` in `pixels` of `[3, height, width]`, row by row, as `[patches, 3, side, side]`.
pub(crate) fn patches(pixels: &Tensor, side: usize) -> Result<(Tensor, Grid)> {
    let (channels, height, width) = pixels.dims3()?;
    let (columns, rows) = (width / side, height / side);
    let cut = pixels.reshape((channels, rows, side, columns, side))?.permute((1, 3, 0, 2, 4))?;
    Ok((cut.reshape((rows * columns, channels, side, side))?, (columns, rows)))
}

/// The column and the row of each patch.
pub(crate) fn places((columns, rows): Grid) -> impl Iterator<Item = [usize; 2]> + Clone {
    (0..rows).flat_map(move |row| (0..columns).map(move |column| [column, row]))
}

/// Gathers `x` of `[patches, width]` into squares of `side` patches, as `[squares, side², width]`.
pub(crate) fn squares(x: &Tensor, (columns, rows): Grid, side: usize) -> Result<Tensor> {
    let (width, cut) = (x.dim(1)?, x.reshape((rows / side, side, columns / side, ()))?);
    cut.transpose(1, 2)?.contiguous()?.reshape(((), side * side, width))
}

/// The angles of a rotation along two axes, for [`Pass::with_angles`](lora_core::Pass::with_angles): for each place,
/// a quarter of `head_dim` by its first coordinate, and as many by its second.
pub(crate) fn axial_angles(places: impl Iterator<Item = [usize; 2]>, head_dim: usize, theta: f64) -> Vec<f64> {
    let pairs = head_dim / 4;
    let frequencies = Vec::from_iter((0..pairs).map(|pair| 1.0 / (theta as f32).powf(pair as f32 / pairs as f32)));
    places.flatten().flat_map(|at| frequencies.iter().map(move |frequency| f64::from(at as f32 * frequency))).collect()
}

/// The base of that rotation in `vision_config`.
pub(crate) fn axial_theta(settings: Settings, usual: f64) -> lora_core::Result<f64> {
    const KIND: &str = "vision_config.rope_parameters.rope_type";
    match settings.0.setting::<String>(KIND)? {
        Some(kind) if kind != "default" && kind != "axial" => Err(settings.unsupported(KIND, kind, "only axial is")),
        _ => settings.positive("vision_config.rope_parameters.rope_theta", usual),
    }
}
