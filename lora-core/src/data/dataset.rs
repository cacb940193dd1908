//! A checked data set, and the parts that it splits into.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::example::{Digest, Example};
use super::{DataOptions, Stats};
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::task::{Model, Task};

/// Examples that have all been read and checked for one model. A clone shares them.
///
/// It keeps token ids, or the paths of images. It does not keep the text or the tokenizer.
#[derive(Debug, Clone)]
pub struct Dataset {
    pub(super) contents: Arc<Contents>,
    /// The examples of `contents` that belong to this part.
    members: Arc<[usize]>,
    /// What was left out of the file. Only one part of a split reports it.
    skipped: usize,
}

/// All that was read from one file or folder.
#[derive(Debug, Default)]
pub(super) struct Contents {
    pub(super) examples: Vec<Example>,
    pub(super) skipped: usize,
    pub(super) max_len: Option<usize>,
    pub(super) encoding: Option<&'static str>,
    /// The model's class names; empty for a language model.
    pub(super) classes: Vec<String>,
    /// Where a preview finds the tokenizer again.
    pub(super) tokenizer_file: Option<PathBuf>,
    #[cfg(feature = "image")]
    pub(super) processor: Option<super::images::Processor>,
}

impl Dataset {
    /// Reads a file of records, or a folder of `CLASS/image`, with the tokenizer or preprocessing of `checkpoint`.
    ///
    /// # Errors
    /// The first bad record or image is named with its place. Data with nothing to supervise is an error too.
    #[cfg_attr(not(feature = "text"), allow(unused_variables))]
    pub fn load(path: impl AsRef<Path>, model: &Model, checkpoint: &Checkpoint, options: &DataOptions) -> Result<Self> {
        let path = path.as_ref();
        let contents = match model.task() {
            #[cfg(feature = "image")]
            Task::ImageClassifier(_) => super::images::load(path, model, checkpoint)?,
            #[cfg(not(feature = "image"))]
            Task::ImageClassifier(_) => return Err(super::needs_feature(path, "image")),
            #[cfg(feature = "text")]
            _ => super::text::load(super::files::DataFile::open(path)?, model, checkpoint, options)?,
            #[cfg(not(feature = "text"))]
            _ => return Err(super::needs_feature(path, "text")),
        };
        Ok(Self::whole(contents))
    }

    /// Reads records from JSON Lines, JSON or CSV in memory. Errors give `name` as the file.
    #[cfg(feature = "text")]
    pub fn from_text(
        name: &str,
        text: &str,
        model: &Model,
        checkpoint: &Checkpoint,
        options: &DataOptions,
    ) -> Result<Self> {
        let file = super::files::DataFile::from_bytes(Path::new(name), text.into())?;
        super::text::load(file, model, checkpoint, options).map(Self::whole)
    }

    fn whole(contents: Contents) -> Self {
        Self { members: (0..contents.examples.len()).collect(), skipped: contents.skipped, contents: contents.into() }
    }

    /// The number of examples, which is never zero.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// The number of tokens in an example; 1 for an image.
    ///
    /// # Panics
    /// If `index` is not below [`len`](Self::len).
    pub fn tokens(&self, index: usize) -> usize {
        self.example(index).tokens()
    }

    /// The number of targets in an example, which is at least 1.
    ///
    /// # Panics
    /// If `index` is not below [`len`](Self::len).
    pub fn supervised(&self, index: usize) -> usize {
        self.example(index).supervised()
    }

    /// Counts of the records, tokens and supervised tokens, and of what was cut or skipped.
    pub fn stats(&self) -> Stats {
        let classes: std::collections::HashSet<u32> = self.examples().filter_map(Example::class).collect();
        Stats {
            records: self.len(),
            tokens: self.examples().map(Example::tokens).sum(),
            supervised: self.examples().map(Example::supervised).sum(),
            cut: self.examples().filter(|example| example.is_cut()).count(),
            skipped: self.skipped,
            max_len: self.contents.max_len,
            classes: (!classes.is_empty()).then_some(classes.len()),
            encoding: self.contents.encoding,
        }
    }

    /// A hash of the tokens, pixels and targets in their order. It is the same in every build and on every machine.
    pub fn fingerprint(&self) -> u64 {
        let mut digest = Digest::new();
        self.examples().for_each(|example| example.feed(&mut digest));
        digest.0
    }

    /// Holds out a random `share` of the examples, at least one. Returns the rest and then those, each in file order.
    pub fn split(&self, share: f64, seed: u64) -> Result<(Self, Self)> {
        if !(share > 0.0 && share < 1.0) {
            return Err(Error::invalid(format!("--eval-split must be between 0 and 1, such as 0.1, not {share}")));
        }
        if self.len() < 2 {
            return Err(Error::invalid("--eval-split needs at least two examples, but the data has one"));
        }
        let held_out = ((self.len() as f64 * share).round() as usize).clamp(1, self.len() - 1);
        // Sorting by raw draws, unlike rand's shuffle, gives the same split in every release of rand.
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut drawn: Vec<(u64, usize)> = self.members.iter().map(|&member| (rng.next_u64(), member)).collect();
        drawn.sort_unstable();
        let part = |drawn: &[(u64, usize)], skipped| {
            let mut members: Vec<usize> = drawn.iter().map(|&(_, member)| member).collect();
            members.sort_unstable();
            Self { contents: self.contents.clone(), members: members.into(), skipped }
        };
        Ok((part(&drawn[held_out..], self.skipped), part(&drawn[..held_out], 0)))
    }

    pub(super) fn example(&self, index: usize) -> &Example {
        &self.contents.examples[self.members[index]]
    }

    pub(super) fn examples(&self) -> impl Iterator<Item = &Example> {
        (0..self.len()).map(|index| self.example(index))
    }
}
