//! Prompts that a model answers while it trains.

use super::Stats;
use crate::checkpoint::Checkpoint;
use crate::format::Asked;
use crate::hash::Fnv;
use crate::images::PlacedImage;
use crate::records::Fields;
use crate::terminal::{counted, with_commas};

#[derive(Debug)]
pub(crate) struct Sampling {
    pub(crate) prompts: Vec<SampledPrompt>,
    pub(crate) generations: usize,
    pub(crate) max_tokens: usize,
    /// Where the tokenizer is found again.
    pub(crate) checkpoint: Checkpoint,
}

#[derive(Debug)]
pub(crate) struct SampledPrompt {
    pub(crate) ids: Vec<u32>,
    pub(crate) images: Vec<PlacedImage>,
    pub(crate) asked: Asked,
    /// The most tokens that an answer may have.
    pub(crate) room: usize,
    pub(crate) record: Fields,
    /// Its file and line.
    pub(crate) place: String,
}

impl Sampling {
    pub(super) fn describe(&self, stats: &Stats) -> String {
        let (prompts, tokens) = (counted(stats.records, "prompt"), counted(stats.tokens, "token"));
        let (limit, skipped) = (counted(self.max_tokens, "token"), with_commas(stats.skipped));
        format!("{prompts}, {tokens}; {} of up to {limit} each; {skipped} skipped", counted(self.generations, "answer"))
    }
}

impl SampledPrompt {
    pub(crate) fn is_chat(&self) -> bool {
        matches!(self.asked, Asked::Chat(_))
    }

    /// A reward may read any field.
    pub(super) fn add_to(&self, hash: &mut Fnv) {
        self.ids.iter().for_each(|&id| hash.add(id.into()));
        self.images.iter().for_each(|placed| hash.add_bytes(&placed.image.digest));
        hash.add_bytes(serde_json::Value::from(self.record.clone()).to_string().as_bytes());
    }
}
