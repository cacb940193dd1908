//! One example, in the form that the model takes it.
#![cfg_attr(not(all(feature = "text", feature = "image")), allow(dead_code))]

use std::ops::{Deref, Range};
use std::path::PathBuf;
use std::sync::Arc;

/// Marks a position that adds nothing to the loss.
pub(super) const IGNORED: u32 = u32::MAX;

#[derive(Debug)]
pub(super) enum Example {
    /// Tokens to continue. `labels[i]` is what the tokens before `i` must predict, so `labels[0]` is [`IGNORED`].
    Sequence { ids: Ids, labels: Ids, cut: bool },
    /// Tokens to classify.
    Text { ids: Ids, class: u32, cut: bool },
    /// An image to classify, decoded again for each batch. `digest` stands for its pixels.
    Image { path: PathBuf, class: u32, digest: u64 },
}

impl Example {
    pub(super) fn ids(&self) -> &[u32] {
        match self {
            Self::Sequence { ids, .. } | Self::Text { ids, .. } => ids,
            Self::Image { .. } => &[],
        }
    }

    pub(super) fn class(&self) -> Option<u32> {
        match self {
            Self::Sequence { .. } => None,
            Self::Text { class, .. } | Self::Image { class, .. } => Some(*class),
        }
    }

    pub(super) fn tokens(&self) -> usize {
        self.ids().len().max(1)
    }

    pub(super) fn supervised(&self) -> usize {
        match self {
            Self::Sequence { labels, .. } => labels.iter().filter(|&&label| label != IGNORED).count(),
            Self::Text { .. } | Self::Image { .. } => 1,
        }
    }

    pub(super) fn is_cut(&self) -> bool {
        matches!(self, Self::Sequence { cut: true, .. } | Self::Text { cut: true, .. })
    }

    /// Adds all that the model sees of this example to `digest`.
    pub(super) fn feed(&self, digest: &mut Digest) {
        digest.add(self.ids().len() as u64);
        self.ids().iter().for_each(|&id| digest.add(id.into()));
        match self {
            Self::Sequence { labels, .. } => labels.iter().for_each(|&label| digest.add(label.into())),
            Self::Text { class, .. } => digest.add((*class).into()),
            Self::Image { class, digest: pixels, .. } => {
                digest.add((*class).into());
                digest.add(*pixels);
            }
        }
    }
}

/// Token ids, in a buffer that other examples may share.
#[derive(Debug)]
pub(super) struct Ids {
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
pub(super) fn share_buffer(examples: &mut [Example]) {
    let mut lists = Vec::new();
    for example in examples {
        match example {
            Example::Sequence { ids, labels, .. } => lists.extend([ids, labels]),
            Example::Text { ids, .. } => lists.push(ids),
            Example::Image { .. } => {}
        }
    }
    let buffer: Arc<[u32]> = lists.iter().map(|ids| &ids[..]).collect::<Vec<_>>().concat().into();
    let mut start = 0;
    for ids in lists {
        *ids = Ids { buffer: buffer.clone(), range: start..start + ids.len() };
        start = ids.range.end;
    }
}

/// A hash that is the same in every build, since saved runs hold it: FNV-1a over little-endian words.
pub(super) struct Digest(pub(super) u64);

impl Digest {
    pub(super) fn new() -> Self {
        Self(0xcbf2_9ce4_8422_2325)
    }

    pub(super) fn add(&mut self, word: u64) {
        self.add_bytes(&word.to_le_bytes());
    }

    pub(super) fn add_bytes(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().fold(self.0, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3));
    }
}
