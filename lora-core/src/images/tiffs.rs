//! What the `image` crate does not tell or read of a TIFF.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageBuffer};
use tiff::decoder::{Decoder, DecodingResult, Limits};
use tiff::tags::{ExtraSamples, PhotometricInterpretation, Tag};

#[derive(Clone, Copy)]
pub(super) struct Alpha {
    /// Whether the colours have been multiplied by it.
    pub(super) is_premultiplied: bool,
    pub(super) is_grey: bool,
}

pub(super) fn alpha(bytes: &[u8]) -> Option<Alpha> {
    let mut decoder = Decoder::new(Cursor::new(bytes)).ok()?;
    let is_premultiplied = match ExtraSamples::from_u16(*decoder.get_tag_u16_vec(Tag::ExtraSamples).ok()?.first()?)? {
        ExtraSamples::AssociatedAlpha => true,
        ExtraSamples::UnassociatedAlpha => false,
        _ => return None,
    };
    let is_grey = matches!(decoder.colortype().ok()?, tiff::ColorType::Multiband { num_samples: 2, bit_depth: 8 | 16 });
    Some(Alpha { is_premultiplied, is_grey })
}

pub(super) fn grey_with_alpha(
    bytes: &[u8],
    check_size: impl Fn((u32, u32)) -> Result<(), String>,
) -> Result<(DynamicImage, Orientation), Box<dyn std::error::Error>> {
    let mut decoder = Decoder::new(Cursor::new(bytes))?;
    let (width, height) = decoder.dimensions()?;
    check_size((width, height))?;
    let orientation = decoder.get_tag_unsigned(Tag::Orientation).ok().and_then(Orientation::from_exif);
    let mut limits = Limits::default();
    limits.decoding_buffer_size = 4 * width as usize * height as usize;
    let image = match decoder.with_limits(limits).read_image()? {
        DecodingResult::U8(samples) => ImageBuffer::from_raw(width, height, samples).map(DynamicImage::ImageLumaA8),
        DecodingResult::U16(samples) => ImageBuffer::from_raw(width, height, samples).map(DynamicImage::ImageLumaA16),
        _ => None,
    };
    Ok((image.ok_or("its samples are not as stated")?, orientation.unwrap_or(Orientation::NoTransforms)))
}

/// What kind of TIFF this is, if it is of one that the decoder lacks.
pub(super) fn unreadable_kind(bytes: &[u8]) -> Option<&'static str> {
    let mut decoder = Decoder::new(Cursor::new(bytes)).ok()?;
    let samples: u16 = decoder.get_tag_unsigned(Tag::SamplesPerPixel).unwrap_or(1);
    match PhotometricInterpretation::from_u16(decoder.get_tag_unsigned(Tag::PhotometricInterpretation).ok()?)? {
        PhotometricInterpretation::RGBPalette => Some("with a palette of colours"),
        PhotometricInterpretation::BlackIsZero | PhotometricInterpretation::WhiteIsZero if samples > 1 => {
            Some("in grey with further channels")
        }
        PhotometricInterpretation::CIELab => Some("in Lab colours"),
        _ => None,
    }
}
