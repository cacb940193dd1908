//! An image in a prompt: checked, measured, and then found among the tokens.

use std::ops::Range;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::file::ImageFile;
use crate::error::{Error, Result};
use crate::network::{ImageLayout, Model, Pixels, Vision};
use crate::setting::{CHAT_TEMPLATE, IMAGE_SIZE};
use crate::terminal::{counted, printable};

/// 8,192 by 8,192.
const MOST_PIXELS: u64 = 1 << 26;
const MOST_EDGE: usize = 1 << 15;
const EDGES: std::ops::RangeInclusive<usize> = 16..=8192;

#[derive(Debug)]
pub(crate) struct ShownImage {
    pub(crate) file: ImageFile,
    /// Of the file's bytes and the size that was asked for. A server's clients must not be able to make two agree.
    pub(crate) digest: [u8; 32],
    pub(crate) layout: ImageLayout,
    size: (usize, usize),
    longest_edge: Option<usize>,
}

/// An image with the positions of its tokens in one sequence.
#[derive(Debug, Clone)]
pub(crate) struct PlacedImage {
    pub(crate) image: Arc<ShownImage>,
    pub(crate) runs: Vec<Range<usize>>,
}

pub(super) fn vision_of(model: &Model) -> Result<&dyn Vision> {
    model.vision().ok_or_else(|| {
        let why = model.facts().why_no_vision.as_deref();
        let why = why.unwrap_or("it needs a preprocessor_config.json beside the weights");
        match model.facts().conventions.towers.is_empty() {
            true => Error::invalid("this model reads only text; choose a model that takes images"),
            false => Error::invalid(format!("this model's vision tower is not loaded; {why}")),
        }
    })
}

pub(crate) fn check_longest_edge(longest_edge: Option<usize>) -> Result<()> {
    longest_edge.filter(|edge| !EDGES.contains(edge)).map_or(Ok(()), |edge| {
        Err(Error::setting(IMAGE_SIZE, format!("must be from {} to {}, not {edge}", EDGES.start(), EDGES.end())))
    })
}

fn digest(bytes: &[u8], longest_edge: Option<usize>) -> [u8; 32] {
    Sha256::new().chain_update((longest_edge.unwrap_or(0) as u64).to_le_bytes()).chain_update(bytes).finalize().into()
}

impl ShownImage {
    /// Decodes it once, so that a broken one is found before the long work.
    fn new(file: ImageFile, vision: &dyn Vision, longest_edge: Option<usize>) -> Result<Arc<Self>> {
        let bytes = check_longest_edge(longest_edge).and_then(|()| file.bytes())?;
        let size = file.decoded(&bytes, MOST_PIXELS)?.size();
        if size.0.max(size.1) > MOST_EDGE {
            return Err(Error::file(
                &file.path,
                format!("has an edge past the limit of {MOST_EDGE} pixels; shrink it"),
            ));
        }
        let layout = vision.layout(size, longest_edge).map_err(|why| Error::file(&file.path, why))?;
        Ok(Arc::new(Self { digest: digest(&bytes, longest_edge), file, layout, size, longest_edge }))
    }

    pub(super) fn tiles(&self, vision: &dyn Vision) -> Result<Vec<Pixels>> {
        let bytes = self.file.bytes()?;
        if digest(&bytes, self.longest_edge) != self.digest {
            return Err(Error::file(
                &self.file.path,
                "has changed since it was first read; put it back, or start again",
            ));
        }
        vision.tiles(self.file.decoded(&bytes, MOST_PIXELS)?, self.longest_edge)
    }
}

impl std::fmt::Display for ShownImage {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = self
            .file
            .path()
            .and_then(|path| path.file_name())
            .map(|name| printable(&name.to_string_lossy()).into_owned());
        let (name, (width, height), shown) = (name.unwrap_or("image".to_owned()), self.size, self.layout.size);
        let (tiles, tokens) = (counted(self.layout.tiles, "tile"), counted(self.layout.tokens(), "token"));
        write!(formatter, "{name}: {width} x {height}, shown at {} x {} in {tiles}, {tokens}", shown.0, shown.1)
    }
}

/// The images of one chat, in their order.
pub(crate) struct ChatImages<'a>(Option<&'a dyn Vision>, Vec<Arc<ShownImage>>);

impl<'a> ChatImages<'a> {
    pub(crate) fn of(
        files: impl IntoIterator<Item = ImageFile>,
        model: &'a Model,
        longest_edge: Option<usize>,
    ) -> Result<Self> {
        let images = files.into_iter().map(|file| ShownImage::new(file, vision_of(model)?, longest_edge));
        let images = images.collect::<Result<Vec<_>>>()?;
        Ok(Self(model.vision().filter(|_| !images.is_empty()), images))
    }

    pub(crate) fn len(&self) -> usize {
        self.1.len()
    }

    /// A rendering that has the first `count`, with each one's own text in the place of its placeholder.
    pub(crate) fn expanded(&self, prompt: String, count: usize) -> Result<String> {
        let Some(vision) = self.0 else { return Ok(prompt) };
        let pieces = Vec::from_iter(prompt.split(vision.placeholder()));
        if pieces.len() != count + 1 {
            let shown = counted(pieces.len() - 1, "image");
            let fix = format!("give images in the user's messages, or pass another {CHAT_TEMPLATE}");
            return Err(Error::invalid(format!("the chat template shows {shown}, but the chat has {count}; {fix}")));
        }
        let texts = self.1.iter().take(count).map(|image| image.layout.text.as_str()).chain([""]);
        Ok(pieces.into_iter().zip(texts).flat_map(<[&str; 2]>::from).collect())
    }

    /// Finds the tokens of the first `count` in the `ids` of such a text.
    pub(crate) fn placed(&self, ids: &[u32], count: usize) -> Result<Vec<PlacedImage>> {
        let Some(token) = self.0.map(Vision::token_id) else { return Ok(Vec::new()) };
        let (mut positions, mut all) = ((0..ids.len()).filter(|&at| ids[at] == token), Vec::new());
        for image in self.1.iter().take(count) {
            let own = Vec::from_iter(positions.by_ref().take(image.layout.tokens()));
            if own.len() < image.layout.tokens() {
                let fix = "use the tokenizer that the model was made with";
                return Err(Error::invalid(format!("the tokenizer does not give an image the token {token}; {fix}")));
            }
            let runs = own.chunk_by(|left, right| left + 1 == *right).map(|run| run[0]..run[0] + run.len());
            all.push(PlacedImage { image: image.clone(), runs: runs.collect() });
        }
        Ok(all)
    }
}

impl PlacedImage {
    /// From its first token to its last.
    pub(crate) fn extent(&self) -> Range<usize> {
        self.runs.first().map_or(0, |run| run.start)..self.runs.last().map_or(0, |run| run.end)
    }
}

impl PartialEq for PlacedImage {
    fn eq(&self, other: &Self) -> bool {
        self.image.digest == other.image.digest && self.runs == other.runs
    }
}
