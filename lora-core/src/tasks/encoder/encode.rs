//! The tokens of each kind of record, and which of them are supervised.

use super::{Encoder, check_vocabulary};
use crate::config::Format;
use crate::error::{Error, Result};
use crate::format::Transcript;
use crate::images::{ChatImages, PlacedImage};
use crate::records::values::IGNORED;
use crate::setting::CHAT_TEMPLATE;
use crate::tasks::example::Sequence;
use crate::tasks::inputs::Input;
use crate::tokenizer::{Chat, Tokenizer, Turn};

/// The length of a chunk with no limit of the user's. A model's whole context is often too much for memory.
const USUAL_CHUNK: usize = 1024;

/// An example that is still growing.
#[derive(Default)]
struct Draft {
    ids: Vec<u32>,
    labels: Vec<u32>,
    images: Vec<PlacedImage>,
}

impl Draft {
    fn given(ids: Vec<u32>) -> Self {
        Self { labels: vec![IGNORED; ids.len()], ids, images: Vec::new() }
    }

    fn add(&mut self, ids: &[u32], is_supervised: bool) {
        self.ids.extend(ids);
        self.labels.extend(ids.iter().map(|&id| if is_supervised { id } else { IGNORED }));
    }
}

impl Encoder<'_> {
    /// Each target is what the tokens before it must predict. There may be nothing to supervise.
    pub(in crate::tasks) fn continuations(
        &self,
        record: &Transcript,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Sequence>> {
        self.sequences(&self.formatted(record, false)?, warnings)
    }

    fn sequences(&self, formatted: &Transcript, warnings: &mut Vec<String>) -> Result<Vec<Sequence>> {
        let drafts = match formatted {
            Transcript::Tokens { ids, labels } => vec![Draft { labels: labels.clone(), ..Draft::given(ids.clone()) }],
            Transcript::Completion { prompt, completion, .. } => vec![self.pair(prompt, completion)?],
            Transcript::Text { text, is_chunked } => self.text(text, *is_chunked)?,
            Transcript::Chat(chat) | Transcript::Instruction(chat) => self.chat(chat, warnings)?,
        };
        drafts.into_iter().map(|draft| self.finished(draft)).collect()
    }

    /// All of a record with its end token, as TRL gives it to a model that judges it. A long one loses its start.
    pub fn whole(&self, record: &Transcript) -> Result<Sequence> {
        self.whole_of(&self.formatted(record, true)?)
    }

    /// The same for an input, in the model's prompt format. A pair of texts is a prompt and its answer.
    pub fn whole_as_trained(&self, input: &Input) -> Result<Sequence> {
        let (usage, has_template) = (&self.trained, self.tokenizer()?.has_chat_template());
        let asked = match (input.transcript(), input.pair()) {
            (Some(Transcript::Chat(chat) | Transcript::Instruction(chat)), Some(_))
                if has_template || usage.is_plain() =>
            {
                let mut chat = chat.clone();
                chat.messages.pop();
                usage.ask_chat(chat, None)?
            }
            // With no format to go by, texts stay as they are, which is how TRL trains on them.
            (Some(own @ Transcript::Completion { .. }), _) if usage.format.is_none_or(|it| it == Format::Text) => {
                return self.whole_of(own);
            }
            (_, Some(_)) => usage.ask_text(input.text(), None, has_template)?,
            (Some(own), None) => return self.whole_of(own),
            (None, None) => {
                return self.whole_of(&Transcript::Text { text: input.text().to_owned(), is_chunked: false });
            }
        };
        self.whole_of(&asked.answered(input.pair().unwrap_or_default()))
    }

    fn whole_of(&self, formatted: &Transcript) -> Result<Sequence> {
        let (tokenizer, (prompt, answer)) = (self.tokenizer()?, formatted.prompt_and_answer());
        let mut ids = match formatted {
            Transcript::Tokens { ids, .. } => ids.clone(),
            Transcript::Chat(chat) if let Some(template) = tokenizer.template_for(chat)? => {
                tokenizer.encode(&template.render_whole(chat)?, false)?
            }
            _ => {
                let text = prompt + &answer;
                let mut ids = tokenizer.encode_start(&text)?;
                tokenizer.end(&mut ids, &text).map(|()| ids)?
            }
        };
        let lost = ids.drain(..ids.len().saturating_sub(self.max_len)).count();
        self.checked(Sequence::new(ids, lost))
    }

    /// One sequence in which all from the first answer on is judged, as in TRL. A blank answer is its end token.
    pub(in crate::tasks) fn judged_answer(&self, record: &Transcript, warnings: &mut Vec<String>) -> Result<Sequence> {
        let mut all = match &self.formatted(record, true)? {
            Transcript::Completion { prompt, completion, .. } => {
                vec![self.finished(self.completed(prompt, completion)?)?]
            }
            formatted => self.sequences(formatted, warnings)?,
        };
        let lost = all.iter().map(|sequence| sequence.lost).sum();
        all.retain(|sequence| sequence.supervised() > 0);
        if all.len() > 1 {
            let fix = "move all but its last turn to the prompt";
            return Err(Error::invalid(format!(
                "an answer has several turns, which this chat template rewrites; {fix}"
            )));
        }
        let (prompt, answer) = all.first().map(Sequence::prompt_and_answer).unwrap_or_default();
        let images = all.first().map(Sequence::images).unwrap_or_default();
        if images.last().is_some_and(|last| last.extent().end > prompt.len()) {
            return Err(Error::invalid(
                "an image follows the start of an answer that is judged; move it to the prompt",
            ));
        }
        Ok(Sequence { lost, ..Sequence::answering(prompt, answer).with_images(images) })
    }

    fn finished(&self, Draft { mut ids, mut labels, mut images }: Draft) -> Result<Sequence> {
        check_vocabulary(&ids, self.model).and(check_vocabulary(&labels, self.model))?;
        // An image is kept whole, or not at all.
        let cut = images.split_off(images.partition_point(|image| image.extent().end <= self.max_len));
        let length = cut.first().map_or(self.max_len, |image| image.extent().start.min(self.max_len));
        let lost = ids.len().saturating_sub(length);
        ids.truncate(length);
        labels.truncate(length);
        if let Some(first) = labels.first_mut() {
            *first = IGNORED;
        }
        Ok(Sequence::with_targets(ids, labels, lost).with_images(&images))
    }

    fn pair(&self, prompt: &str, completion: &str) -> Result<Draft> {
        if completion.trim().is_empty() { Ok(Draft::default()) } else { self.completed(prompt, completion) }
    }

    /// The parts are tokenised apart, so that no token straddles them: that is also how generation sees a prompt.
    fn completed(&self, prompt: &str, completion: &str) -> Result<Draft> {
        let tokenizer = self.tokenizer()?;
        let mut answer = match prompt {
            "" => tokenizer.encode(completion, false)?,
            _ => tokenizer.encode_continuation(completion)?,
        };
        tokenizer.end(&mut answer, completion)?;
        let mut draft = Draft::given(tokenizer.encode_start(prompt)?);
        draft.add(&answer, true);
        Ok(draft)
    }

    /// A chunk starts as any text does, and then with the last token of the one before, so each token is learnt once.
    fn text(&self, text: &str, is_chunked: bool) -> Result<Vec<Draft>> {
        if text.trim().is_empty() {
            return Ok(Vec::new());
        }
        let tokenizer = self.tokenizer()?;
        let mut ids = tokenizer.encode_start(text)?;
        tokenizer.end(&mut ids, text)?;
        let is_limited = self.options.max_len.is_some();
        let length = if is_chunked && !is_limited { self.max_len.min(USUAL_CHUNK) } else { self.max_len };
        // Only a limit of the user's own cuts a text short.
        let (first, rest) = ids.split_at(if is_chunked || !is_limited { length.min(ids.len()) } else { ids.len() });
        let mut drafts = vec![Draft { labels: first.to_vec(), ..Draft::given(first.to_vec()) }];
        let start = Some(tokenizer.start_tokens()).filter(|start| start.len() + 1 < length).unwrap_or_default();
        let mut done = first.len();
        for chunk in rest.chunks(length - start.len() - 1) {
            let mut draft = Draft::given([start, &ids[done - 1..done]].concat());
            draft.add(chunk, true);
            drafts.push(draft);
            done += chunk.len();
        }
        Ok(drafts)
    }

    /// Turns share an example for as long as each prompt is the tokens so far and then more.
    fn chat(&self, chat: &Chat, warnings: &mut Vec<String>) -> Result<Vec<Draft>> {
        let tokenizer = self.tokenizer()?;
        let template = tokenizer.template_for(chat)?.ok_or_else(|| {
            Error::invalid(format!(
                "this record is a chat, but {} has no chat template; use its instruct version, pass {CHAT_TEMPLATE} \
                 chat_template.jinja, or write \"prompt\" and \"completion\" records",
                self.checkpoint.name()
            ))
        })?;
        if !chat.messages.iter().any(|message| message.is_supervised) {
            return Ok(Vec::new());
        }
        let files = chat.images().map(|file| file.spilled(&self.spill)).collect::<Result<Vec<_>>>()?;
        let images = ChatImages::of(files, self.model, self.options.image_size)?;
        let (mut turns, mut drafts, mut draft) = (template.turns(chat)?, Vec::new(), Draft::default());
        // The text of the draft, while its ids are what tokenising that text gives.
        let mut text = Some(String::new());
        while let Some(Turn { prompt, answer, images: count }) = turns.next()? {
            let prompt = images.expanded(prompt, count)?;
            match added_by(tokenizer, &draft, text.as_deref(), &prompt)? {
                Some(ids) => draft.add(&ids, false),
                None => drafts.push(std::mem::replace(&mut draft, Draft::given(tokenizer.encode(&prompt, false)?))),
            }
            draft.images = images.placed(&draft.ids, count)?;
            let is_past_limit = draft.ids.len() >= self.max_len;
            let joined = tokenizer.encode_after(&draft.ids, &prompt, &answer)?;
            text = joined.is_some().then(|| prompt + &answer);
            draft.add(&joined.map_or_else(|| tokenizer.encode_continuation(&answer), Ok)?, true);
            if is_past_limit {
                break;
            }
        }
        // What follows the last answer is not learnt, but it counts among the record's tokens.
        let rest = turns.whole().and_then(|whole| images.expanded(whole, images.len())).ok();
        let rest = rest
            .filter(|_| draft.images.len() == images.len())
            .map(|whole| added_by(tokenizer, &draft, text.as_deref(), &whole));
        draft.add(&rest.transpose()?.flatten().unwrap_or_default(), false);
        drafts.push(draft);
        warnings.append(&mut turns.warnings);
        Ok(drafts)
    }
}

/// The ids that `longer` has after those of the draft, if it starts with them.
fn added_by(tokenizer: &Tokenizer, draft: &Draft, text: Option<&str>, longer: &str) -> Result<Option<Vec<u32>>> {
    match text.and_then(|text| Some((text, longer.strip_prefix(text)?))) {
        Some((text, more)) => tokenizer.encode_after(&draft.ids, text, more),
        None => Ok(None),
    }
}
