//! The prompts of GRPO, which have no answers until the model writes some.

use super::questions;
use super::records::ROUND_BREAK;
use super::shared::{Shared, of_completion};
use crate::config::{Format, Usage};
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::network::{Loss, Model};
use crate::records::{DataFiles, Fields, Warnings, values};
use crate::setting::{BETA, ENCODING, GENERATIONS, MAX_LEN, MAX_TOKENS, PROMPT_FIELD, SEPARATOR};
use crate::tasks::kind::{Examples, Origin, Reading, Size};
use crate::tasks::prompt::Content;
use crate::tasks::sampling::{SampledPrompt, Sampling};
use crate::tasks::sequences::{Encoding, check_vocabulary};
use crate::tasks::{DataOptions, Objective, Stats};
use crate::terminal::{counted, with_commas};
use crate::tokenizer::{Chat, Tokenizer};

const USUAL_GENERATIONS: usize = 8;
const MOST_GENERATIONS: usize = 256;
const USUAL_MAX_TOKENS: usize = 512;

#[derive(Debug)]
pub(super) struct Prompts {
    sampling: Sampling,
    max_tokens: usize,
    skipped: usize,
    origin: Origin,
    usage: Usage,
}

/// The generations, the token limit and beta.
fn checked_settings(options: &DataOptions) -> Result<(usize, usize, f64)> {
    let settings = (
        options.generations.unwrap_or(USUAL_GENERATIONS),
        options.max_tokens.unwrap_or(USUAL_MAX_TOKENS),
        options.beta.unwrap_or(0.0),
    );
    Err(Error::invalid(match settings {
        (count, ..) if !(2..=MOST_GENERATIONS).contains(&count) => {
            format!("{GENERATIONS} must be from 2 to {MOST_GENERATIONS}, since answers are compared, not {count}")
        }
        (_, 0, _) => format!("{MAX_TOKENS} must be at least 1"),
        (.., beta) if !(beta >= 0.0 && beta.is_finite()) => format!("{BETA} must be 0 or more, not {beta}"),
        _ => return Ok(settings),
    }))
}

impl Prompts {
    pub(super) fn read(files: &DataFiles, reading: Reading<'_>, warnings: &mut Warnings) -> Result<Self> {
        let (options, encoding) = (reading.options, Encoding::new(reading, warnings)?);
        let ((generations, max_tokens, beta), tokenizer) = (checked_settings(options)?, encoding.tokenizer()?);
        let questions = questions::read(files, &DataOptions { separator: None, ..options.clone() })?;
        questions.warnings.iter().for_each(|warning| warnings.add("", warning));
        let (mut prompts, mut skipped, shared) = (Vec::new(), 0, Shared::default());
        for ((question, record), place) in questions.inputs.into_iter().zip(questions.records).zip(questions.places) {
            let (content, usage) = as_trained(question.prompt.content, &record, options, tokenizer);
            let (ids, is_chat) = match &content {
                Content::Chat(chat) => (tokenizer.encode_chat(chat), true),
                Content::Text(text) | Content::Plain(text) => (tokenizer.encode_start(text), false),
                Content::Audio(..) => continue,
            };
            let ids = ids.and_then(|ids| check_vocabulary(&ids, reading.model).map(|()| ids));
            let ids = ids.map_err(|error| Error::invalid(format!("{place}: {error}")))?;
            let room = encoding.max_len.saturating_sub(ids.len()).min(max_tokens);
            if room == 0 || ids.is_empty() {
                let limit = with_commas(encoding.max_len);
                warnings.count(
                    || place,
                    &format!("skipped, since its prompt is blank or fills the limit of {limit} tokens ({MAX_LEN})"),
                );
                skipped += 1;
                continue;
            }
            if !is_chat && tokenizer.has_chat_template() && options.separator.is_none() {
                let doubt = "a prompt that is text is continued as it is; for the chat template, write it as a list of messages";
                warnings.count(|| place.clone(), doubt);
            }
            let has = |name| values::filled(&record, name).is_some();
            let is_apart = has("prompt") || options.prompt_field.is_some();
            for (name, _) in [("input", is_apart), ("context", is_apart), ("system", !is_chat)].into_iter().filter(
                |&(name, is_unused)| {
                    is_unused
                        && has(name)
                        && !options.prompt_field.as_ref().is_some_and(|own| values::same_name(own, name))
                },
            ) {
                warnings.count(
                    || place.clone(),
                    &format!("the field \"{name}\" reaches the rewards but not the model; join it to the prompt"),
                );
            }
            shared.meet(usage);
            prompts.push(SampledPrompt { ids, is_chat, room, record, place });
        }
        if prompts.is_empty() {
            return Err(Error::file(
                &files.name,
                format!("has no prompt that leaves room for an answer; raise {MAX_LEN}, or shorten them"),
            ));
        }
        let has_chats = prompts.iter().any(|prompt| prompt.is_chat);
        let separator = if prompts.iter().all(|prompt| prompt.is_chat) { MAX_LEN } else { SEPARATOR };
        options.warn_of_idle(&[MAX_LEN, ENCODING, PROMPT_FIELD, BETA, GENERATIONS, MAX_TOKENS, separator], warnings);
        Ok(Self {
            sampling: Sampling { prompts, generations, beta, checkpoint: reading.checkpoint.clone() },
            max_tokens,
            skipped,
            origin: Origin { is_interpreted: true, has_chats, is_dated: has_chats && tokenizer.tells_date() },
            usage: Usage { prompt_field: options.prompt_field.clone(), ..shared.usage() },
        })
    }
}

/// A prompt in the form that supervised training gives it, and that form.
fn as_trained(content: Content, record: &Fields, options: &DataOptions, tokenizer: &Tokenizer) -> (Content, Usage) {
    let has = |name| values::filled(record, name).is_some();
    let is_instruction = has("instruction") && !has("prompt") && options.prompt_field.is_none();
    let chat = match content {
        Content::Chat(chat) => chat,
        Content::Text(text) if is_instruction && tokenizer.has_chat_template() => Chat::new([("user", text.as_str())]),
        Content::Text(text) | Content::Plain(text) => {
            let separator = if is_instruction { Some(ROUND_BREAK) } else { options.separator.as_deref() };
            let text = text + separator.unwrap_or_default();
            let usage = of_completion(&text, separator);
            return (Content::Plain(text), usage);
        }
        Content::Audio(..) => return (content, Usage::default()),
    };
    let usage = Usage { format: Some(Format::Chat), system: chat.system().map(str::to_owned), ..Usage::default() };
    (Content::Chat(chat), usage)
}

impl Examples for Prompts {
    fn counts(&self) -> (usize, usize) {
        (self.sampling.prompts.len(), self.skipped)
    }

    fn size(&self, index: usize) -> Size {
        Size { tokens: self.sampling.prompts[index].ids.len(), supervised: 1, lost: 0, continues: false }
    }

    /// If every answer runs to its limit.
    #[cfg(feature = "cli")]
    fn tokens_run(&self, _: &Model, batch: &[usize]) -> usize {
        let Sampling { prompts, generations, .. } = &self.sampling;
        batch.iter().map(|&index| prompts[index].ids.len() + generations * prompts[index].room).sum()
    }

    /// A reward may read any field.
    fn feed(&self, index: usize, hash: &mut Fnv) {
        let SampledPrompt { ids, record, .. } = &self.sampling.prompts[index];
        ids.iter().for_each(|&id| hash.add(id.into()));
        hash.add_bytes(serde_json::Value::from(record.clone()).to_string().as_bytes());
    }

    fn loss(&self, _: &Model, _: &[usize], _: bool) -> Result<Option<Loss>> {
        Err(Error::invalid("GRPO's prompts have no loss without rewards; use `Examples::from_rewards`"))
    }

    fn objective(&self) -> Objective {
        Objective::Grpo
    }

    fn settings(&self) -> Vec<(&'static str, String)> {
        let Sampling { generations, beta, .. } = self.sampling;
        vec![
            ("beta", beta.to_string()),
            ("generations", generations.to_string()),
            ("max-tokens", self.max_tokens.to_string()),
        ]
    }

    fn prompts(&self) -> Option<&Sampling> {
        Some(&self.sampling)
    }

    fn preview(&self, indices: &[usize]) -> Result<Vec<[String; 2]>> {
        let tokenizer = Tokenizer::required(&self.sampling.checkpoint)?;
        let ids = indices.iter().map(|&index| &self.sampling.prompts[index].ids);
        ids.map(|ids| Ok([format!(": {} tokens", ids.len()), tokenizer.decode(ids, false)?])).collect()
    }

    fn describe(&self, _: &[usize], stats: &Stats) -> String {
        let (prompts, tokens) = (counted(stats.records, "prompt"), counted(stats.tokens, "token"));
        let (generations, limit) = (self.sampling.generations, counted(self.max_tokens, "token"));
        format!(
            "{prompts}, {tokens}; {generations} answers of up to {limit} each; {} skipped",
            with_commas(stats.skipped)
        )
    }

    fn origin(&self) -> Origin {
        self.origin
    }

    fn usage(&self) -> Usage {
        self.usage.clone()
    }

    fn records(&self, indices: &[usize], _: &DataFiles, _: &DataOptions) -> Result<Vec<Fields>> {
        Ok(indices.iter().map(|&index| self.sampling.prompts[index].record.clone()).collect())
    }
}
