//! Decodes an image file to upright 8-bit RGB.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, Rgb, RgbImage, RgbaImage};
use libjpeg_turbo_rs::PixelFormat;

use super::tiffs;
use crate::network::Pixels;
use crate::terminal::printable;
use crate::untrusted::contain_panic;

/// The format is told from the content. What is transparent is laid on white.
pub(super) fn decoded(bytes: &[u8], most_pixels: u64) -> Result<Pixels, String> {
    let image = contain_panic(|| decode(bytes, most_pixels).map_err(|error| error.to_string())).flatten();
    let image = image.map_err(|cause| match contain_panic(|| tiffs::unreadable_kind(bytes)).ok().flatten() {
        Some(kind) => format!("is a TIFF {kind}, which cannot be read; convert it to PNG"),
        None => format!("cannot be read as an image ({}); replace or remove it", printable(cause.trim())),
    })?;
    Ok(Pixels { width: image.width() as usize, height: image.height() as usize, bytes: image.into_raw(), channels: 3 })
}

fn decode(bytes: &[u8], most_pixels: u64) -> Result<RgbImage, Box<dyn std::error::Error>> {
    let check_size = |(width, height): (u32, u32)| match u64::from(width) * u64::from(height) {
        pixels if (1..=most_pixels).contains(&pixels) => Ok(()),
        _ => Err(format!("it is {width} x {height}, and the limit is {most_pixels} pixels")),
    };
    let mut reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?;
    let format = reader.format().ok_or("it is not JPEG, PNG, WebP, GIF, BMP or TIFF")?;
    let tiff_alpha = if format == ImageFormat::Tiff { tiffs::alpha(bytes) } else { None };
    let (mut image, orientation) = if tiff_alpha.is_some_and(|it| it.is_grey) {
        tiffs::grey_with_alpha(bytes, check_size)?
    } else {
        let mut limits = Limits::default();
        limits.max_alloc = Some(8 * most_pixels);
        reader.limits(limits);
        let mut decoder = reader.into_decoder()?;
        check_size(decoder.dimensions())?;
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let exact = if format == ImageFormat::Jpeg { decode_jpeg(bytes, most_pixels)? } else { None };
        (exact.map_or_else(|| DynamicImage::from_decoder(decoder), |image| Ok(image.into()))?, orientation)
    };
    image.apply_orientation(orientation);
    // Many programs write a BMP's fourth byte as zero, and mean nothing by it.
    let is_padding = format == ImageFormat::Bmp && image.as_rgba8().is_some_and(|it| it.pixels().all(|it| it[3] == 0));
    if !image.has_alpha() || is_padding {
        return Ok(image.into_rgb8());
    }
    Ok(on_white(&image.into_rgba8(), tiff_alpha.is_some_and(|it| it.is_premultiplied)))
}

/// The colour under a transparent pixel is anything, and mostly black, like the ink that is drawn on it.
fn on_white(image: &RgbaImage, is_premultiplied: bool) -> RgbImage {
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [colour @ .., alpha] = image.get_pixel(x, y).0.map(u32::from);
        let weight = if is_premultiplied { 255 } else { alpha };
        Rgb(colour.map(|value| ((value * weight + 127) / 255 + 255 - alpha).min(255) as u8))
    })
}

/// JPEG decoders may round differently, enough to move logits by hundredths. This one gives the pixels of
/// libjpeg-turbo, which Pillow uses. It leaves print files, in CMYK, to the other.
fn decode_jpeg(bytes: &[u8], most_pixels: u64) -> Result<Option<RgbImage>, Box<dyn std::error::Error>> {
    let mut decoder = libjpeg_turbo_rs::Decoder::new(bytes)?;
    if decoder.header().components.len() == 4 {
        return Ok(None);
    }
    decoder.set_max_pixels(most_pixels as usize);
    decoder.set_scan_limit(500);
    decoder.set_output_format(PixelFormat::Rgb);
    let image = decoder.decode_image()?;
    Ok(RgbImage::from_raw(image.width as u32, image.height as u32, image.data))
}
