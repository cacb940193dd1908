//! Prompts that a model answers while it trains.

use super::Stats;
use super::format::Transcript;
use super::prompt::Content;
use crate::checkpoint::Checkpoint;
use crate::hash::Fnv;
use crate::records::Fields;
use crate::terminal::{counted, with_commas};
use crate::tokenizer::Message;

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
    pub(super) content: Content,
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
        format!("{prompts}, {tokens}; {} answers of up to {limit} each; {skipped} skipped", self.generations)
    }
}

impl SampledPrompt {
    pub(crate) fn is_chat(&self) -> bool {
        matches!(self.content, Content::Chat(_))
    }

    pub(crate) fn answered(&self, answer: &str) -> Transcript {
        match self.content.clone() {
            Content::Chat(mut chat) => {
                chat.messages.push(Message::new("assistant", answer));
                Transcript::Chat(chat)
            }
            Content::Text(prompt) | Content::Plain(prompt) => {
                Transcript::Completion { prompt, completion: answer.to_owned() }
            }
            Content::Audio(..) => Transcript::Text { text: answer.to_owned(), is_chunked: false },
        }
    }

    /// A reward may read any field.
    pub(super) fn add_to(&self, hash: &mut Fnv) {
        self.ids.iter().for_each(|&id| hash.add(id.into()));
        hash.add_bytes(serde_json::Value::from(self.record.clone()).to_string().as_bytes());
    }
}
