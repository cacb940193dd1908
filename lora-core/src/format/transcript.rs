//! What a record means to a model that writes text.

use super::plain::ROUND_BREAK;
use crate::tokenizer::Chat;

/// A prompt with its answer, in the form that its record gave it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Transcript {
    /// Two texts, of which only the second is learnt. The format says whether they are a chat.
    Completion {
        /// The record's own system prompt.
        system: Option<String>,
        /// What is asked.
        prompt: String,
        /// What follows it.
        completion: String,
    },
    /// Plain text that is all learnt.
    Text {
        /// The whole of it.
        text: String,
        /// Whether it is learnt in chunks, where it is too long.
        is_chunked: bool,
    },
    /// Messages, which go through the chat template.
    Chat(Chat),
    /// A request and its answer, as Alpaca and Dolly have them. They are a chat if the model has a template.
    Instruction(Chat),
    /// A record that came as tokens.
    Tokens {
        /// Its `input_ids`.
        ids: Vec<u32>,
        /// Its `labels`, with `u32::MAX` for -100.
        labels: Vec<u32>,
    },
}

impl Transcript {
    /// What the user says, of an instruction and the texts that go with it.
    pub(crate) fn request(parts: impl Iterator<Item = String>) -> String {
        Vec::from_iter(parts).join(ROUND_BREAK)
    }

    /// All that comes before the last answer, and that answer, as plain text.
    pub fn prompt_and_answer(&self) -> (String, String) {
        match self {
            Self::Completion { system, prompt, completion } => (
                system.iter().map(|system| format!("{system}{ROUND_BREAK}")).collect::<String>() + prompt,
                completion.clone(),
            ),
            Self::Text { text, .. } => (String::new(), text.clone()),
            Self::Chat(chat) | Self::Instruction(chat) => {
                let (answer, earlier) = chat.messages.split_last().unzip();
                let prompt = earlier.into_iter().flatten().map(|message| message.text() + ROUND_BREAK).collect();
                (prompt, answer.map(|answer| answer.text()).unwrap_or_default())
            }
            Self::Tokens { .. } => Default::default(),
        }
    }
}
