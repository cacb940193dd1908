//! How Idefics3's processor resizes an image and cuts it into tiles.

use lora_core::Result;
use lora_core::vision::{Filter, ImageLayout, Pixels, Preprocessor};
use serde_json::{Value, json};

pub(super) const IMAGE: &str = "<image>";
const AROUND: &str = "<fake_token_around_image>";
const MOST_EDGE: usize = 4096;

type Size = (usize, usize);

#[derive(Debug, Clone)]
pub(super) struct Tiling {
    /// `None` leaves an image its size.
    pub(super) longest_edge: Option<usize>,
    pub(super) side: usize,
    pub(super) splits: bool,
    filter: Filter,
}

impl Tiling {
    pub(super) fn defaults() -> Value {
        json!({"resample": 1, "image_mean": 0.5, "image_std": 0.5, "do_resize": true, "do_image_splitting": true,
            "size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}})
    }

    /// The tower takes tiles of `side` pixels.
    pub(super) fn read(preprocessor: &Preprocessor, side: usize) -> Result<Self> {
        const SIDE: &str = "max_image_size.longest_edge";
        if preprocessor.setting::<usize>(SIDE)? != side {
            return Err(preprocessor.error(SIDE, format!("must be {side}, which is the tower's image_size")));
        }
        let edge = || preprocessor.setting("size.longest_edge").map(std::num::NonZeroU16::get).map(usize::from);
        Ok(Self {
            longest_edge: preprocessor.setting::<bool>("do_resize")?.then(edge).transpose()?,
            side,
            splits: preprocessor.setting("do_image_splitting")?,
            filter: preprocessor.filter()?,
        })
    }

    /// The size with that longest edge, and then the size that whole tiles fill.
    fn sizes(&self, size: Size, longest_edge: Option<usize>) -> [Size; 2] {
        let fit = |edge| {
            let even = with_longest_edge(size, edge, |other| other.next_multiple_of(2));
            if edge > MOST_EDGE { with_longest_edge(even, MOST_EDGE, |other| other) } else { even }
        };
        let fitted = longest_edge.or(self.longest_edge).map_or(size, fit);
        let whole = |length: usize| length.max(1).next_multiple_of(self.side);
        let filled = with_longest_edge(fitted, whole(fitted.0.max(fitted.1)), whole);
        [fitted, if self.splits { filled } else { (self.side, self.side) }]
    }

    /// Each tile has a square of tokens with this side. After the tiles comes the whole image as one more.
    pub(super) fn layout(&self, size: Size, longest_edge: Option<usize>, tokens_across: usize) -> ImageLayout {
        let ([_, filled], tokens) = (self.sizes(size, longest_edge), IMAGE.repeat(tokens_across.pow(2)));
        let (columns, rows, mut text) = (filled.0 / self.side, filled.1 / self.side, String::new());
        let parts = if columns * rows > 1 { columns * rows } else { 0 };
        for part in 0..parts {
            let (row, column) = (part / columns + 1, part % columns + 1);
            text += &format!("{AROUND}<row_{row}_col_{column}>{tokens}{}", if column == columns { "\n" } else { "" });
        }
        text += &format!("{}{AROUND}<global-img>{tokens}{AROUND}", if parts > 0 { "\n" } else { "" });
        ImageLayout::new(text, filled, (tokens_across, tokens_across)).tiles(parts + 1)
    }

    pub(super) fn tiles(&self, image: Pixels, longest_edge: Option<usize>) -> Vec<Pixels> {
        let (sizes, side) = (self.sizes(image.size(), longest_edge), self.side);
        let filled = sizes.into_iter().fold(image, |image, (width, height)| image.resized(width, height, self.filter));
        let (width, height) = filled.size();
        let corners = (0..height).step_by(side).flat_map(|top| (0..width).step_by(side).map(move |left| (left, top)));
        let parts = corners.filter(|_| width.max(height) > side);
        let mut tiles =
            Vec::from_iter(parts.map(|(left, top)| filled.cropped((left as isize, top as isize), side, side)));
        tiles.push(filled.resized(side, side, self.filter));
        tiles
    }
}

/// The other edge keeps its share, in transformers' arithmetic, and is then `rounded`.
fn with_longest_edge((width, height): Size, edge: usize, rounded: impl Fn(usize) -> usize) -> Size {
    let aspect = width as f64 / height as f64;
    match width >= height {
        true => (edge, rounded((edge as f64 / aspect) as usize).max(1)),
        false => (rounded((edge as f64 * aspect) as usize).max(1), edge),
    }
}
