//! Random changes to an image in training.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::network::Pixels;

/// As torchvision's `RandomResizedCrop` has them.
const LEAST_AREA: f64 = 0.08;
const MOST_ASPECT: f64 = 4.0 / 3.0;
const ATTEMPTS: usize = 10;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Augmentation {
    pub(crate) crop: bool,
    pub(crate) flip: bool,
}

impl Augmentation {
    /// The same key gives the same changes.
    pub(super) fn apply(self, mut pixels: Pixels, key: u64) -> Pixels {
        let mut rng = ChaCha8Rng::seed_from_u64(key);
        if self.crop {
            let (width, height) = random_size(pixels.width, pixels.height, &mut rng);
            let (left, top) =
                (rng.random_range(0..=pixels.width - width), rng.random_range(0..=pixels.height - height));
            pixels = pixels.cropped((left as isize, top as isize), width, height);
        }
        if self.flip && rng.random() {
            for row in pixels.bytes.chunks_exact_mut(pixels.width * pixels.channels) {
                row.reverse();
                row.chunks_exact_mut(pixels.channels).for_each(<[u8]>::reverse);
            }
        }
        pixels
    }
}

fn random_size(width: usize, height: usize, rng: &mut ChaCha8Rng) -> (usize, usize) {
    let attempt = |_| {
        let area = (width * height) as f64 * rng.random_range(LEAST_AREA..1.0);
        let aspect = MOST_ASPECT.powf(rng.random_range(-1.0..1.0));
        ((area * aspect).sqrt().round() as usize, (area / aspect).sqrt().round() as usize)
    };
    let fitting =
        (0..ATTEMPTS).map(attempt).find(|size| (1..=width).contains(&size.0) && (1..=height).contains(&size.1));
    let longest = |other: usize| (other as f64 * MOST_ASPECT).round() as usize;
    fitting.unwrap_or((width.min(longest(height)), height.min(longest(width))))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each pixel holds its column and its row.
    fn changed(augmentation: Augmentation, key: u64) -> Pixels {
        let bytes = (0..30).flat_map(|y| (0..40).flat_map(move |x| [x, y])).collect();
        augmentation.apply(Pixels { bytes, width: 40, height: 30, channels: 2 }, key)
    }

    #[test]
    fn half_of_the_images_are_mirrored() {
        let starts = Vec::from_iter(
            (0..400).map(|key| changed(Augmentation { crop: false, flip: true }, key).bytes[..4].to_vec()),
        );
        let count = |start: [u8; 4]| starts.iter().filter(|it| **it == start).count();
        assert_eq!(count([0, 0, 1, 0]) + count([39, 0, 38, 0]), 400);
        assert!((170..230).contains(&count([39, 0, 38, 0])));
    }

    #[test]
    fn a_crop_is_a_part_of_the_image_of_any_usual_area() {
        let areas = Vec::from_iter((0..400).map(|key| {
            let Pixels { bytes, width, height, .. } = changed(Augmentation { crop: true, flip: false }, key);
            assert_eq!(bytes[bytes.len() - 2..], [bytes[0] + width as u8 - 1, bytes[1] + height as u8 - 1]);
            assert!((0.65..1.5).contains(&(width as f64 / height as f64)));
            width * height
        }));
        assert!((85..130).contains(areas.iter().min().unwrap()) && areas.iter().max().unwrap() > &1050);
    }
}
