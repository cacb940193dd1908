//! Prompts that have no answers until the model writes some.

use std::sync::Arc;

use super::questions;
use super::reader::Verdict;
use crate::config::{Format, Usage};
use crate::error::{Error, Result};
use crate::records::{Fields, values};
use crate::setting::{MAX_LEN, PROMPT_FIELD, SEPARATOR};
use crate::tasks::format::{ROUND_BREAK, of_completion};
use crate::tasks::prompt::Content;
use crate::tasks::sampling::{SampledPrompt, Sampling};
use crate::tasks::{DataOptions, Example, Number, Sequence, Source, check_vocabulary};
use crate::terminal::with_commas;
use crate::tokenizer::{Chat, Tokenizer};

/// Every objective that samples its answers has these.
pub(crate) const SAMPLING_SETTINGS: [Number; 2] = [
    Number::new("generations", 8.0, "The answers that are sampled for each prompt").whole(2, 256),
    Number::new("max-tokens", 512.0, "The most tokens of a sampled answer").whole(1, usize::MAX),
];

pub(super) fn read(source: &mut Source<'_>) -> Result<Vec<Example<Verdict>>> {
    let [generations, max_tokens] = SAMPLING_SETTINGS.map(|number| source.derive(number, number.default));
    let (generations, max_tokens, options) = (generations? as usize, max_tokens? as usize, source.encoder.options);
    source.heed_limit();
    source.heeded.insert(PROMPT_FIELD);
    let questions = questions::read(source.files, &DataOptions { separator: None, ..options.clone() })?;
    questions.warnings.iter().for_each(|warning| source.warnings.add("", warning));
    let (mut prompts, mut examples) = (Vec::new(), Vec::new());
    for ((question, record), place) in questions.inputs.into_iter().zip(questions.records).zip(questions.places) {
        let tokenizer = source.encoder.tokenizer()?;
        let (content, usage) = as_trained(question.prompt.content, &record, options, tokenizer);
        let (ids, is_chat) = match &content {
            Content::Chat(chat) => (tokenizer.encode_chat(chat), true),
            Content::Text(text) | Content::Plain(text) => (tokenizer.encode_start(text), false),
            Content::Audio(..) => continue,
        };
        let ids = ids.and_then(|ids| check_vocabulary(&ids, source.encoder.model).map(|()| ids));
        let ids = ids.map_err(|error| Error::invalid(format!("{place}: {error}")))?;
        let room = source.encoder.max_len.saturating_sub(ids.len()).min(max_tokens);
        if room == 0 || ids.is_empty() {
            let limit = with_commas(source.encoder.max_len);
            source.warnings.count(
                || place,
                &format!("skipped, since its prompt is blank or fills the limit of {limit} tokens ({MAX_LEN})"),
            );
            source.facts.skipped += 1;
            continue;
        }
        if !is_chat && tokenizer.has_chat_template() && options.separator.is_none() {
            let doubt =
                "a prompt that is text is continued as it is; for the chat template, write it as a list of messages";
            source.warnings.count(|| place.clone(), doubt);
        }
        let has = |name| values::filled(&record, name).is_some();
        let is_apart = has("prompt") || options.prompt_field.is_some();
        for (name, _) in [("input", is_apart), ("context", is_apart), ("system", !is_chat)].into_iter().filter(
            |&(name, is_unused)| {
                is_unused && has(name) && !options.prompt_field.as_ref().is_some_and(|own| values::same_name(own, name))
            },
        ) {
            source.warnings.count(
                || place.clone(),
                &format!("the field \"{name}\" reaches the rewards but not the model; join it to the prompt"),
            );
        }
        source.encoder.note(usage, is_chat);
        source.heeded.extend((!is_chat).then_some(SEPARATOR));
        let example = Example::new([Sequence::new(ids.clone(), 0)], Verdict::Unanswered(prompts.len()));
        examples.push(Example { record: source.count_record(|| record.clone()), continues: false, ..example });
        prompts.push(SampledPrompt { ids, content, room, record, place });
    }
    if prompts.is_empty() {
        return Err(Error::file(
            &source.files.name,
            format!("has no prompt that leaves room for an answer; raise {MAX_LEN}, or shorten them"),
        ));
    }
    let checkpoint = source.encoder.checkpoint.clone();
    source.facts.sampling = Some(Arc::new(Sampling { prompts, generations, max_tokens, checkpoint }));
    Ok(examples)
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
    let usage = Usage { format: Some(Format::Chat), system: chat.system(), ..Usage::default() };
    (Content::Chat(chat), usage)
}
