//! Prompts that have no answers until the model writes some.

use std::sync::Arc;

use super::questions;
use super::reader::Verdict;
use super::records::TEXT_CONTEXT;
use crate::error::{Error, Result};
use crate::format::{Asked, Gaps, Transcript};
use crate::records::{Fields, values};
use crate::setting::{INSTRUCTION, MAX_LEN, PROMPT_FIELD, PROMPT_TEMPLATE};
use crate::tasks::prompt::Content;
use crate::tasks::sampling::{SampledPrompt, Sampling};
use crate::tasks::{DataOptions, Example, Number, Sequence, Source, check_vocabulary};
use crate::terminal::with_commas;
use crate::tokenizer::{Chat, Message};

/// Every objective that samples its answers has these, unless it declares one of the same name.
pub(crate) const SAMPLING_SETTINGS: [Number; 2] = [
    Number::new("generations", 8.0, "The answers that are sampled for each prompt").whole(2, 256),
    Number::new("max-tokens", 512.0, "The most tokens of a sampled answer").whole(1, usize::MAX),
];

pub(super) fn read(source: &mut Source<'_>) -> Result<Vec<Example<Verdict>>> {
    let own = source.facts.objective.entry().settings;
    let [generations, max_tokens] = SAMPLING_SETTINGS.map(|usual| {
        let number = own.iter().copied().find(|own| own.setting == usual.setting).unwrap_or(usual);
        source.derive(number, number.default)
    });
    let (generations, max_tokens, options) = (generations? as usize, max_tokens? as usize, source.encoder.options);
    source.heed_limit();
    source.heeded.extend([PROMPT_FIELD, PROMPT_TEMPLATE, INSTRUCTION]);
    let questions = questions::read(source.files, options)?;
    questions.warnings.iter().for_each(|warning| source.warnings.add("", warning));
    let (mut gaps, mut all) = (Gaps::default(), Vec::new());
    for ((question, record), place) in questions.inputs.into_iter().zip(questions.records).zip(questions.places) {
        let unanswered = unanswered(question.prompt.content, &record, options);
        if let Transcript::Completion { prompt, .. } = &unanswered {
            gaps.add(prompt, question.reference.as_deref().unwrap_or_default());
        }
        all.push((unanswered, record, place));
    }
    source.decide_by(&gaps)?;
    let (mut prompts, mut examples) = (Vec::new(), Vec::new());
    for (unanswered, record, place) in all {
        let (encoder, at_place) = (&source.encoder, |error| Error::invalid(format!("{place}: {error}")));
        let asked = Asked::of(encoder.formatted(&unanswered, true).map_err(at_place)?);
        let (ids, images) = asked.tokens(encoder.tokenizer()?, encoder.model, options.image_size).map_err(at_place)?;
        check_vocabulary(&ids, encoder.model).map_err(at_place)?;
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
        let is_apart = values::filled(&record, "prompt").is_some()
            && options.prompt_field.is_none()
            && options.prompt_template.is_none();
        if let Some(name) = TEXT_CONTEXT.into_iter().find(|name| is_apart && values::filled(&record, name).is_some()) {
            let fix = format!("pass {PROMPT_FIELD} prompt,{name} to show it, or {PROMPT_FIELD} prompt to leave it so");
            return Err(Error::invalid(format!(
                "{place}: \"{name}\" would reach the rewards but not the model; {fix}"
            )));
        }
        let example =
            Example::new([Sequence::new(ids.clone(), 0).with_images(&images)], Verdict::Unanswered(prompts.len()));
        examples.push(Example { record: source.count_record(|| record.clone()), continues: false, ..example });
        prompts.push(SampledPrompt { ids, images, asked, room, record, place });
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

/// A question as the record of supervised training that it would be, with an empty answer.
fn unanswered(content: Content, record: &Fields, options: &DataOptions) -> Transcript {
    let has = |name| values::filled(record, name).is_some();
    let is_named = options.prompt_field.is_some() || options.prompt_template.is_some();
    let is_instruction = has("instruction") && !has("prompt") && !is_named;
    match content {
        Content::Text(text) if is_instruction => {
            Transcript::Instruction(Chat::new([("user", &*text), ("assistant", "")]))
        }
        Content::Text(prompt) | Content::Plain(prompt) => {
            Transcript::Completion { system: None, prompt, completion: String::new() }
        }
        Content::Chat(mut chat) => {
            chat.messages.iter_mut().for_each(|message| message.is_supervised = false);
            chat.messages.push(Message::new("assistant", ""));
            let has_messages = has("messages")
                || has("conversations")
                || values::filled(record, "prompt").is_some_and(super::records::is_chat);
            if has_messages { Transcript::Chat(chat) } else { Transcript::Instruction(chat) }
        }
        Content::Audio(..) | Content::Tokens(_) => Transcript::Text { text: String::new(), is_chunked: false },
    }
}
