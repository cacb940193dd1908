//! Switches a chat template's reasoning on or off.

use super::Tokenizer;
use super::chat::{Chat, Message, THINKING};
use crate::error::Result;

/// OpenAI's, from the least.
#[cfg(feature = "serve")]
pub(crate) const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

impl Tokenizer {
    /// Whether an answer that is to be learnt has reasoning. If the template would then close the thought before it, and the
    /// chat leaves that open, this switches thinking on.
    pub(crate) fn make_room_for_reasoning(&self, chat: &mut Chat) -> Result<bool> {
        let Some(template) = self.template_for(chat)? else { return Ok(false) };
        let is_inline =
            |text: &str| template.conforming.inline_thought(text).is_some_and(|[_, it, ..]| !it.trim().is_empty());
        let reasons = |message: &Message| message.reasoning.is_some() || is_inline(&message.text());
        let has_reasoning = chat.messages.iter().any(|message| message.is_supervised && reasons(message));
        if has_reasoning && template.closes_thought() {
            chat.variables.entry(THINKING).or_insert(true.into());
        }
        Ok(has_reasoning)
    }

    /// Gives the template the effort, or the nearest one that it takes. The chat's own variables stay.
    #[cfg(feature = "serve")]
    pub(crate) fn set_effort(&self, chat: &mut Chat, effort: usize) -> Result<()> {
        const EFFORT: &str = "reasoning_effort";
        let Some(template) = self.template_for(chat)? else { return Ok(()) };
        if template.template.mentions(THINKING) {
            chat.variables.entry(THINKING).or_insert((effort > 0).into());
        }
        let mut nearest = Vec::from_iter((0..EFFORTS.len()).filter(|&other| other > 0 || effort == 0));
        nearest.sort_by_key(|&other| (other.abs_diff(effort), std::cmp::Reverse(other)));
        let is_taken = |name: &&str| {
            let mut probe = Chat::new([("user", "a")]);
            probe.variables.insert(EFFORT.to_owned(), (*name).into());
            template.render_prompt(&probe).is_ok()
        };
        let mut names = nearest.into_iter().map(|other| EFFORTS[other]).filter(|_| template.template.mentions(EFFORT));
        if let Some(name) = names.find(is_taken) {
            chat.variables.entry(EFFORT).or_insert(name.into());
        }
        Ok(())
    }
}
