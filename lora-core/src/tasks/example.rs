//! One example: the tokens and the media that a model reads, and what it is to make of them.

use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::hash::Fnv;
use crate::images::PlacedImage;
use crate::records::values::IGNORED;

/// Tokens that attend to each other. A clone shares them.
#[derive(Debug, Clone)]
pub struct Sequence {
    pub(crate) ids: Ids,
    /// What each token is to be taken for, or nothing. An [`IGNORED`] one has no weight in the loss.
    pub(super) targets: Ids,
    /// Which text of a pair each token belongs to, or nothing.
    pub(super) types: Ids,
    /// The tokens that the length limit cut off.
    pub(super) lost: usize,
    /// Those whose tokens it has, in their order.
    pub(super) images: Option<Arc<Vec<PlacedImage>>>,
}

/// What a model is shown or played. It is decoded again for each batch.
#[derive(Debug)]
pub(super) enum Media {
    #[cfg(feature = "image")]
    Image(crate::images::ImageFile),
    #[cfg_attr(not(feature = "audio"), expect(dead_code))]
    Audio(PathBuf),
}

impl Media {
    pub(super) fn audio(&self) -> Option<&Path> {
        match self {
            #[cfg(feature = "image")]
            Self::Image(_) => None,
            Self::Audio(path) => Some(path),
        }
    }
}

/// What a record becomes, in whole or in part.
#[derive(Debug)]
pub struct Example<T: ?Sized> {
    pub(super) sequences: Box<[Sequence]>,
    /// Each with a hash of its content.
    pub(super) media: Box<[(Media, u64)]>,
    /// Its size in what the task counts, and how many terms it adds to the loss.
    pub(super) tokens: usize,
    pub(super) supervised: usize,
    /// The tokens that the length limit cut off.
    pub(super) lost: usize,
    /// Whether it belongs with the example before it, so that no split may part them.
    pub(super) continues: bool,
    /// How many records come before its own, in all files.
    pub(super) record: usize,
    /// Hashes of what it was said to be about.
    pub(super) subjects: Box<[u64]>,
    /// What the model is to make of it.
    pub target: T,
}

impl<T> Example<T> {
    /// An example with no token is skipped and counted.
    pub fn new(sequences: impl IntoIterator<Item = Sequence>, target: T) -> Self {
        let sequences: Box<[Sequence]> = sequences.into_iter().collect();
        let sum = |of: fn(&Sequence) -> usize| sequences.iter().map(of).sum::<usize>();
        let (tokens, lost) = (sum(|it| it.ids.len()), sum(|it| it.lost));
        let supervised = if sum(|it| it.targets.len()) > 0 { sum(Sequence::supervised) } else { tokens.min(1) };
        let (media, subjects) = Default::default();
        Self { sequences, media, tokens, supervised, lost, continues: true, record: 0, subjects, target }
    }

    /// Names the texts that it is about, such as its passage. Examples that share one are held out together, and count as
    /// one in a confidence interval. Without this, those are its images or its audio file, or else its prompt or its first text.
    #[must_use]
    pub fn about<'a>(self, subjects: impl IntoIterator<Item = &'a str>) -> Self {
        Self { subjects: subjects.into_iter().map(|text| Fnv::of(text.as_bytes())).collect(), ..self }
    }

    /// The same example with `more` sequences after its own, and another target.
    pub fn extended(&self, more: impl IntoIterator<Item = Sequence>, target: T) -> Self {
        let (own, subjects) = (Self::new(self.sequences.iter().cloned().chain(more), target), self.subjects.clone());
        Self { lost: self.lost, continues: self.continues, record: self.record, subjects, ..own }
    }

    /// An image or an audio file counts as one token.
    #[cfg(any(feature = "image", feature = "audio"))]
    pub(super) fn of_media(self, media: Media, digest: u64) -> Self {
        Self { media: [(media, digest)].into(), tokens: 1, supervised: self.supervised.max(1), ..self }
    }
}

impl<T: ?Sized> Example<T> {
    /// In the order in which they were given.
    pub fn sequences(&self) -> &[Sequence] {
        &self.sequences
    }

    /// Whether it is a further part of the same record as the example before it.
    pub fn continues(&self) -> bool {
        self.continues
    }

    /// Adds its content to `hash`, with numbers that stand for its target. Saved runs hold such hashes, so the order is fixed.
    pub fn add_to(&self, hash: &mut Fnv, target: impl IntoIterator<Item = u32>) {
        let each = |of: fn(&Sequence) -> &Ids| self.sequences.iter().flat_map(move |it| of(it).iter().copied());
        let (clips, images): (Vec<_>, Vec<_>) = self.media.iter().partition(|it| it.0.audio().is_some());
        let words = each(|it| &it.ids).chain(each(|it| &it.targets)).chain(target).chain(each(|it| &it.types));
        let start = clips.iter().map(|it| it.1).chain([each(|it| &it.ids).count() as u64]);
        start.chain(words.map(u64::from)).chain(images.iter().map(|it| it.1)).for_each(|word| hash.add(word));
        self.images().for_each(|placed| hash.add_bytes(&placed.image.digest));
    }

    /// Hashes of what it is [about](Example::about).
    pub(super) fn subjects(&self) -> Vec<u64> {
        let media = self.media.iter().map(|it| it.1).chain(self.images().map(|it| Fnv::of(&it.image.digest)));
        let mut subjects = Vec::from_iter(self.subjects.iter().copied().chain(media));
        if subjects.is_empty() {
            subjects.extend(self.sequences.first().map(|first| Fnv::of(bytemuck::cast_slice(first.subject()))));
        }
        subjects
    }

    pub(super) fn images(&self) -> impl Iterator<Item = &PlacedImage> {
        self.sequences.iter().flat_map(Sequence::images)
    }
}

impl Sequence {
    /// Tokens as they are, of which `lost` more were cut off.
    pub fn new(ids: Vec<u32>, lost: usize) -> Self {
        Self::with_targets(ids, Vec::new(), lost)
    }

    pub(super) fn with_targets(ids: Vec<u32>, targets: Vec<u32>, lost: usize) -> Self {
        Self { ids: ids.into(), targets: targets.into(), types: Vec::new().into(), lost, images: None }
    }

    pub(crate) fn with_images(self, images: &[PlacedImage]) -> Self {
        Self { images: (!images.is_empty()).then(|| images.to_vec().into()), ..self }
    }

    pub(super) fn images(&self) -> &[PlacedImage] {
        self.images.as_deref().map_or(&[], Vec::as_slice)
    }

    /// The sequence in which all of `answer` is to be predicted.
    pub(crate) fn answering(prompt: &[u32], answer: &[u32]) -> Self {
        Self::with_targets([prompt, answer].concat(), [&vec![IGNORED; prompt.len()], answer].concat(), 0)
    }

    /// Says how many tokens the length limit cut off.
    #[must_use]
    pub fn having_lost(self, lost: usize) -> Self {
        Self { lost, ..self }
    }

    /// Its tokens.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// How many tokens the length limit cut off.
    pub fn lost_tokens(&self) -> usize {
        self.lost
    }

    /// The tokens before its first target, and the rest.
    pub(super) fn prompt_and_answer(&self) -> (&[u32], &[u32]) {
        self.ids.split_at(self.targets.iter().take_while(|&&target| target == IGNORED).count().min(self.ids.len()))
    }

    /// All before its last answer, or the first text of a pair, or else the whole.
    fn subject(&self) -> &[u32] {
        let last_answer = self.targets.windows(2).rposition(|pair| pair[0] == IGNORED && pair[1] != IGNORED);
        // A start token alone is no prompt.
        let end = last_answer.filter(|&at| at > 0).map(|at| at + 1).or(self.types.iter().position(|&it| it != 0));
        end.and_then(|end| self.ids.get(..end)).unwrap_or(&self.ids)
    }

    pub(super) fn supervised(&self) -> usize {
        self.targets.iter().filter(|&&target| target != IGNORED).count()
    }
}

/// Token ids, in a buffer that other examples may share.
#[derive(Debug, Clone)]
pub(crate) struct Ids {
    buffer: Arc<[u32]>,
    range: Range<usize>,
}

impl From<Vec<u32>> for Ids {
    fn from(ids: Vec<u32>) -> Self {
        Self { range: 0..ids.len(), buffer: ids.into() }
    }
}

impl Deref for Ids {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        &self.buffer[self.range.clone()]
    }
}

/// Moves the ids of `examples` into one buffer. Left as small allocations among the tokenizer's short-lived ones, they
/// fragment the heap, and each further record takes longer to read.
pub(super) fn share_buffer<T>(examples: &mut [Example<T>]) {
    examples.iter_mut().for_each(|example| example.sequences = example.sequences.clone());
    let sequences = examples.iter_mut().flat_map(|example| &mut example.sequences);
    let lists: Vec<_> = sequences.flat_map(|it| [&mut it.ids, &mut it.targets, &mut it.types]).collect();
    let buffer: Arc<[u32]> = lists.iter().map(|ids| &ids[..]).collect::<Vec<_>>().concat().into();
    let mut start = 0;
    for ids in lists {
        *ids = Ids { buffer: buffer.clone(), range: start..start + ids.len() };
        start = ids.range.end;
    }
}
