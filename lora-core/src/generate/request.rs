//! From a prompt to the tokens that the model is given.

use super::GenerateOptions;
use super::constraint::Constraint;
use crate::checkpoint::Checkpoint;
use crate::config::Usage;
use crate::error::{Error, Result};
use crate::format::{Asked, Expected};
use crate::images::PlacedImage;
use crate::network::Model;
use crate::setting::{IMAGE_SIZE, RAW, SYSTEM};
use crate::tasks::{self, AdapterChoice, Asking, Content, Encode, Opening, Prompt, Rules, check_vocabulary};
use crate::tokenizer::Tokenizer;

/// One sequence to generate, checked.
pub(crate) struct Request {
    pub(super) ids: Vec<u32>,
    pub(super) images: Vec<PlacedImage>,
    pub(super) adapter: AdapterChoice,
    /// Its token limit keeps within the context.
    pub(super) options: GenerateOptions,
    pub(super) stop_tokens: Vec<u32>,
    pub(super) expected: Expected,
    pub(super) constraint: Option<Constraint>,
    /// For a model with an encoder, until that has run.
    pub(super) encode: Option<Encode>,
    pub(super) rules: Rules,
}

impl Request {
    pub(super) fn new(
        (tokenizer, checkpoint): (&Tokenizer, &Checkpoint),
        model: &Model,
        prompt: &Prompt,
        usage: &Usage,
        options: GenerateOptions,
    ) -> Result<Self> {
        options.check()?;
        let content = &match &prompt.content {
            Content::Text(text) if options.raw => Content::Plain(text.clone()),
            content => content.clone(),
        };
        let ((mut ids, images), expected, encode, rules) =
            match tasks::opening(Asking { content, model, checkpoint, tokenizer, usage })? {
                Some(_) if options.system.as_ref().is_some_and(|system| !system.is_empty()) => {
                    return Err(Error::invalid(format!(
                        "a system prompt needs a chat, but this model takes none; leave out {SYSTEM}"
                    )));
                }
                Some(Opening { encode, ids, rules }) => ((ids, Vec::new()), Expected::default(), Some(encode), rules),
                None => {
                    let asked = asked(&prompt.content, usage, &options, tokenizer)?;
                    let (ids, images) = asked.tokens(tokenizer, model, usage.image_size)?;
                    let expected = Expected::after(&asked, &ids, tokenizer, usage.has_reasoning)?;
                    ((ids, images), expected, None, Rules::default())
                }
            };
        if ids.is_empty() {
            let no_start = || Error::invalid("the prompt is empty, and this model has no start token to begin from");
            ids.push(tokenizer.special_id("bos_token").ok_or_else(no_start)?);
        }
        check_vocabulary(&ids, model)?;
        let (length, context) = (ids.len() + rules.further_tokens(), model.context_len().unwrap_or(usize::MAX));
        if length >= context {
            let why = format!("the prompt has {length} tokens, which fills the model's context of {context}");
            let fix = if images.is_empty() { String::new() } else { format!(", or lower {IMAGE_SIZE}") };
            return Err(Error::TooLong(format!("{why}; shorten it{fix}")));
        }
        Ok(Self {
            ids,
            images,
            adapter: prompt.adapter.clone(),
            options: GenerateOptions { max_tokens: options.max_tokens.min(context - length), ..options },
            stop_tokens: tokenizer.stop_tokens(expected.is_chat())?,
            expected,
            constraint: None,
            encode,
            rules,
        })
    }

    /// The same again, as the one at `index` among several answers. A model with an encoder cannot have that.
    #[cfg(feature = "serve")]
    pub(crate) fn another(&self, index: usize) -> Self {
        let options = self.options.clone().seed(self.options.seed.wrapping_add(index as u64));
        let (ids, adapter, stop_tokens) = (self.ids.clone(), self.adapter.clone(), self.stop_tokens.clone());
        let (images, expected, constraint) = (self.images.clone(), self.expected.clone(), self.constraint.clone());
        Self { ids, images, adapter, options, stop_tokens, expected, constraint, encode: None, rules: Rules::default() }
    }

    /// The length of the sequence if it runs to its limit.
    pub(crate) fn most_tokens(&self) -> usize {
        self.ids.len() + self.options.max_tokens
    }
}

fn asked(content: &Content, usage: &Usage, options: &GenerateOptions, tokenizer: &Tokenizer) -> Result<Asked> {
    let (system, has_template) = (options.system.as_deref(), tokenizer.has_chat_template());
    let raw = |text: &str, why: &str| match system.is_some_and(|system| !system.is_empty()) {
        true => Err(Error::invalid(format!("a system prompt needs a chat, but {why}; leave out {SYSTEM}"))),
        false => Ok(Asked::Plain(text.to_owned())),
    };
    match content {
        Content::Audio(..) => Err(Error::invalid("this model reads text, and takes no audio")),
        Content::Plain(text) => raw(text, "this prompt is plain text"),
        Content::Text(text) if options.raw => raw(text, &format!("{RAW} continues plain text")),
        Content::Text(text) => usage.ask_text(text, system, has_template),
        Content::Chat(_) if options.raw => {
            Err(Error::invalid(format!("a chat needs the chat template; leave out {RAW}")))
        }
        Content::Tokens(ids) => Ok(Asked::Tokens(ids.clone())),
        Content::Chat(chat) if usage.is_plain() => usage.ask_chat(tokenizer.as_text(chat)?, system),
        Content::Chat(chat) => usage.ask_chat(chat.clone(), system),
    }
}
