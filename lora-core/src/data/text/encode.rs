//! The tokens of each kind of record, and which of them are supervised.

use super::Tokenizer;
use super::record::{Chat, Input, Record};
use crate::checkpoint::Checkpoint;
use crate::data::classes::ClassIds;
use crate::data::example::{Example, IGNORED};
use crate::error::{Error, Result};
use crate::task::Model;

pub(super) struct Encoder<'a> {
    model: &'a Model,
    checkpoint: &'a Checkpoint,
    /// Token records need none.
    tokenizer: Option<Tokenizer>,
    classes: ClassIds,
    max_len: usize,
}

impl<'a> Encoder<'a> {
    pub(super) fn new(model: &'a Model, checkpoint: &'a Checkpoint, max_len: usize) -> Result<Self> {
        let tokenizer = Tokenizer::from_checkpoint(checkpoint)?;
        Ok(Self { model, checkpoint, tokenizer, classes: ClassIds::new(model.labels()), max_len })
    }

    /// The example may have nothing to supervise.
    pub(super) fn encode(&self, record: &Record) -> Result<Example> {
        let (mut ids, mut labels) = match record {
            Record::Labelled { input, label } => return self.labelled(input, label),
            Record::Tokens { ids, labels } => (ids.clone(), labels.clone()),
            Record::Pair { prompt, completion } => self.pair(prompt, completion)?,
            Record::Text(text) => {
                let ids = self.tokenizer()?.encode_with_end(text)?;
                (ids.clone(), ids)
            }
            Record::Chat(chat) => self.chat(chat)?,
            // `generate` uses the chat template where there is one, so instructions are learnt in that form too.
            Record::Instruction { system, request, answer } if self.tokenizer()?.has_chat_template() => {
                let system = system.as_deref().map(|system| ("system", system));
                self.chat(&Chat::new(system.into_iter().chain([("user", &**request), ("assistant", &**answer)])))?
            }
            Record::Instruction { system, request, answer } => {
                let system = system.as_ref().map(|system| format!("{system}\n\n")).unwrap_or_default();
                self.pair(&format!("{system}{request}\n\n"), answer)?
            }
        };
        check_vocabulary(&ids, self.model).and(check_vocabulary(&labels, self.model))?;
        let cut = ids.len() > self.max_len;
        ids.truncate(self.max_len);
        labels.truncate(self.max_len);
        if let Some(first) = labels.first_mut() {
            *first = IGNORED;
        }
        Ok(Example::Sequence { ids: ids.into(), labels: labels.into(), cut })
    }

    fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().ok_or_else(|| Tokenizer::missing(self.checkpoint))
    }

    /// The parts are tokenised apart, so that no token straddles them: that is also how generation sees a prompt.
    fn pair(&self, prompt: &str, completion: &str) -> Result<(Vec<u32>, Vec<u32>)> {
        let tokenizer = self.tokenizer()?;
        let mut ids = tokenizer.encode(prompt, true)?;
        let mut labels = vec![IGNORED; ids.len()];
        ids.extend(tokenizer.encode(completion, false)?);
        ids.push(tokenizer.end_token()?);
        labels.extend(&ids[labels.len()..]);
        Ok((ids, labels))
    }

    fn chat(&self, chat: &Chat) -> Result<(Vec<u32>, Vec<u32>)> {
        let tokenizer = self.tokenizer()?;
        let template = tokenizer.chat_template()?.ok_or_else(|| {
            Error::invalid(format!(
                "this record is a chat, but {} has no chat template; use its instruct version, put a \
                 chat_template.jinja in its folder, or write \"prompt\" and \"completion\" records",
                self.checkpoint.name()
            ))
        })?;
        if chat.messages.is_empty() {
            return Ok((Vec::new(), Vec::new()));
        }
        let (text, turns) = template.render_with_turns(chat)?;
        let mut turns = turns.iter().peekable();
        let tokens = tokenizer.encode_with_places(&text)?.into_iter().map(|(id, place)| {
            while turns.next_if(|turn| turn.end <= place.start).is_some() {}
            (id, if turns.peek().is_some_and(|turn| place.end > turn.start) { id } else { IGNORED })
        });
        Ok(tokens.unzip())
    }

    fn labelled(&self, input: &Input, label: &str) -> Result<Example> {
        let (ids, cut) = match input {
            Input::Text(text) => self.tokenizer()?.encode_within(text, self.max_len)?,
            Input::Tokens(ids) if ids.is_empty() => return Err(Error::invalid("\"input_ids\" is empty")),
            Input::Tokens(ids) => (ids[..ids.len().min(self.max_len)].to_vec(), ids.len() > self.max_len),
        };
        check_vocabulary(&ids, self.model)?;
        Ok(Example::Text { ids: ids.into(), class: self.classes.get(label).map_err(Error::invalid)?, cut })
    }
}

pub(crate) fn check_vocabulary(ids: &[u32], model: &Model) -> Result<()> {
    let size = model.vocab_size().unwrap_or(usize::MAX);
    ids.iter().find(|&&id| id != IGNORED && id as usize >= size).map_or(Ok(()), |id| {
        let fix = "use the tokenizer that the model was made with";
        Err(Error::invalid(format!("token id {id} is past the model's vocabulary of {size}; {fix}")))
    })
}
