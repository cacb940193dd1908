//! Resizes 8-bit images to the very bytes that torchvision gives, which transformers' image processors call.
//!
//! Each axis is filtered in turn, the width first, in fixed point, and rounded to 8 bits in between. Models notice the
//! difference from resizing in floating point, as the `image` crate does.

use std::f64::consts::PI;

/// An image of 8 bits a channel. One that a [`Vision`](super::Vision) gets is RGB.
#[derive(Clone)]
pub struct Pixels {
    pub(crate) bytes: Vec<u8>,
    pub(crate) width: usize,
    pub(crate) height: usize,
    pub(crate) channels: usize,
}

/// How an image is resampled.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Filter {
    Nearest,
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Filter {
    pub(crate) fn of_pillow(number: u64) -> Option<Self> {
        [Self::Nearest, Self::Lanczos, Self::Bilinear, Self::Bicubic].get(usize::try_from(number).ok()?).copied()
    }

    fn radius(self) -> f64 {
        match self {
            Self::Nearest => 0.5,
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let x = distance.abs();
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match self {
            _ if x >= self.radius() => 0.0,
            Self::Nearest => 1.0,
            Self::Bilinear => 1.0 - x,
            // Keys' cubic with a = -0.5.
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// For each output position, the first input position that it draws on and the weights from there on.
struct Taps {
    windows: Vec<(usize, Vec<i32>)>,
    /// The weights' fractional bits: as many as let the largest fit in 16.
    bits: u32,
}

impl Taps {
    fn new(from: usize, to: usize, filter: Filter) -> Self {
        let scale = from as f64 / to as f64;
        // When shrinking, the filter widens so that every input pixel counts.
        let stretch = scale.max(1.0);
        let window = |position: usize| {
            if filter == Filter::Nearest {
                return ((((position as f32 + 0.5) * scale as f32) as usize).min(from - 1), vec![1.0]);
            }
            let (centre, reach) = (scale * (position as f64 + 0.5), filter.radius() * stretch);
            let (first, end) = ((centre - reach + 0.5) as usize, ((centre + reach + 0.5) as usize).min(from));
            let weights = (first..end).map(|input| filter.weight((input as f64 - centre + 0.5) * (1.0 / stretch)));
            let total: f64 = weights.clone().sum();
            (first, weights.map(|weight| weight / total).collect())
        };
        let exact: Vec<(usize, Vec<f64>)> = (0..to).map(window).collect();
        let largest = exact.iter().flat_map(|(_, weights)| weights).fold(0.0, |largest, &w| w.max(largest));
        let fixed = |weight: f64, bits: u32| (weight * f64::from(1 << bits)).round() as i32;
        let bits = (1..22).find(|&bits| fixed(largest, bits + 1) >= 1 << 15).unwrap_or(22);
        let rounded = |(first, weights): (usize, Vec<f64>)| (first, weights.iter().map(|&w| fixed(w, bits)).collect());
        Self { windows: exact.into_iter().map(rounded).collect(), bits }
    }

    /// Resamples `input`, in which each position holds `lanes` independent bytes, onto the end of `output`.
    fn apply(&self, input: &[u8], lanes: usize, output: &mut Vec<u8>) {
        let mut sums = vec![0_i32; lanes];
        for (first, weights) in &self.windows {
            sums.fill(1 << (self.bits - 1));
            for (&weight, values) in weights.iter().zip(input[first * lanes..].chunks_exact(lanes)) {
                sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum += weight * i32::from(value));
            }
            output.extend(sums.iter().map(|sum| (sum >> self.bits).clamp(0, 255) as u8));
        }
    }
}

impl Pixels {
    /// Its width and height.
    pub fn size(&self) -> (usize, usize) {
        (self.width, self.height)
    }

    /// Stretched to this size, with antialiasing.
    #[must_use]
    pub fn resized(mut self, width: usize, height: usize, filter: Filter) -> Self {
        if width != self.width {
            let (taps, mut bytes) = (Taps::new(self.width, width, filter), Vec::new());
            let rows = self.bytes.chunks_exact(self.width * self.channels);
            rows.for_each(|row| taps.apply(row, self.channels, &mut bytes));
            self = Self { bytes, width, ..self };
        }
        if height != self.height {
            let mut bytes = Vec::new();
            Taps::new(self.height, height, filter).apply(&self.bytes, width * self.channels, &mut bytes);
            self = Self { bytes, height, ..self };
        }
        self
    }

    /// The middle of the image, with black around it where the image is too small.
    pub(crate) fn centre_cropped(self, width: usize, height: usize) -> Self {
        let start = |have: usize, want: usize| (have as isize - want as isize) / 2;
        let corner = (start(self.width, width), start(self.height, height));
        self.cropped(corner, width, height)
    }

    /// The part from this corner on, with black where that leaves the image.
    #[must_use]
    pub fn cropped(&self, (left, top): (isize, isize), width: usize, height: usize) -> Self {
        let mut bytes = vec![0; width * height * self.channels];
        for (index, pixel) in bytes.chunks_exact_mut(self.channels).enumerate() {
            let x = (index % width).checked_add_signed(left).filter(|&x| x < self.width);
            let y = (index / width).checked_add_signed(top).filter(|&y| y < self.height);
            if let (Some(x), Some(y)) = (x, y) {
                pixel.copy_from_slice(&self.bytes[(y * self.width + x) * self.channels..][..self.channels]);
            }
        }
        Self { bytes, width, height, channels: self.channels }
    }
}

impl std::fmt::Debug for Pixels {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Pixels({} x {})", self.width, self.height)
    }
}
