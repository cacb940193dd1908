//! How typed records become tokens.

mod encode;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use candle_core::Tensor;

use super::batch::head_outputs;
use super::example::Sequence;
use super::number::Number;
use super::{DataOptions, Objective};
use crate::checkpoint::Checkpoint;
use crate::config::{Format, Usage};
use crate::error::{Error, Result};
use crate::format::{Decided, Shared, Transcript};
use crate::network::{Model, Pass, Task};
use crate::records::values::IGNORED;
use crate::setting::MAX_LEN;
use crate::spill::Spill;
use crate::terminal::quoted;
use crate::tokenizer::Tokenizer;

/// Makes the tokens that one model reads, within its limit.
#[derive(Debug)]
pub struct Encoder<'a> {
    pub(super) model: &'a Model,
    pub(super) checkpoint: &'a Checkpoint,
    pub(super) options: &'a DataOptions,
    pub(super) max_len: usize,
    /// Token records need none.
    tokenizer: Option<Tokenizer>,
    /// How the model has been asked so far.
    pub(super) trained: Usage,
    pub(super) objective: Objective,
    pub(super) format: Decided,
    /// What the transcripts so far have in common.
    shared: Shared,
    /// For images that came inside their records.
    spill: Spill,
    pub(super) has_text: AtomicBool,
    pub(super) has_chats: AtomicBool,
    pub(super) has_plain_prompts: AtomicBool,
}

impl<'a> Encoder<'a> {
    pub(super) fn new(model: &'a Model, checkpoint: &'a Checkpoint, options: &'a DataOptions) -> Result<Self> {
        options.composers().and(crate::images::check_longest_edge(options.image_size))?;
        let teacher = options.teacher.as_ref().map(|teacher| &teacher.model);
        let context = [model].into_iter().chain(teacher).filter_map(Model::context_len).min();
        let max_len = options.token_limit(context.unwrap_or(usize::MAX));
        // A student that has no prompt format of its own takes its teacher's.
        let trained = match (model.usage()?, teacher) {
            (own, Some(teacher)) if own == Usage::default() => teacher.usage()?.without_objective(),
            (own, _) => own,
        };
        if max_len < 2 {
            return Err(Error::setting(MAX_LEN, format!("must be at least 2, not {max_len}")));
        }
        let parse = |date| {
            let bad =
                |_| Error::invalid(format!("the date {} is not written as 2026-01-31T09:00:00+01:00", quoted(date)));
            chrono::DateTime::parse_from_rfc3339(date).map_err(bad)
        };
        let date = options.date.as_deref().map(parse).transpose()?;
        let tokenizer = model.vocab_size().map(|_| Tokenizer::from_checkpoint(checkpoint)).transpose()?.flatten();
        let (tokenizer, (format, shared, has_text, has_chats, has_plain_prompts)) =
            (tokenizer.map(|it| it.at(date)), Default::default());
        Ok(Self {
            model,
            checkpoint,
            options,
            max_len,
            tokenizer,
            trained,
            objective: Objective::Sft,
            format,
            shared,
            spill: Spill::default(),
            has_text,
            has_chats,
            has_plain_prompts,
        })
    }

    /// The model that is to read the tokens.
    pub fn model(&self) -> &'a Model {
        self.model
    }

    /// What the user has said about reading the data.
    pub fn options(&self) -> &'a DataOptions {
        self.options
    }

    /// The model's tokenizer. It is an error if it has none.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.as_ref().ok_or_else(|| Tokenizer::missing(self.checkpoint))
    }

    /// The most tokens of a sequence: the user's limit, or else `usual`, and never more than the model's context.
    pub fn max_len_or(&self, usual: usize) -> usize {
        if self.options.max_len.is_some() { self.max_len } else { self.max_len.min(usual) }
    }

    /// The value that the user gave, or else the one that the model was trained with, or else the default.
    pub fn setting(&self, number: Number) -> Result<f64> {
        let (name, usage) = (number.setting.name(), &self.trained);
        // Two objectives may mean different things by one name.
        let is_own = usage.objective.as_ref().is_none_or(|trained| *trained == self.objective.to_string());
        let found = self.options.numbers.get(name).or(usage.settings.get(name).filter(|_| is_own)).copied();
        found.map_or(Ok(number.default), |value| number.checked(value))
    }

    /// A text, or a pair of them, with the tokenizer's special tokens. The longer one is cut first.
    pub fn texts(&self, text: &str, pair: Option<&str>) -> Result<Sequence> {
        let Some(pair) = pair else {
            let (ids, lost) = self.tokenizer()?.encode_within(text, self.max_len)?;
            return self.checked(Sequence::new(ids, lost));
        };
        let ([ids, types], lost) = self.tokenizer()?.encode_pair_within([text, pair], self.max_len)?;
        self.checked(Sequence { types: types.into(), ..Sequence::new(ids, lost) })
    }

    /// How many tokens two texts may have together, so that their pair has no more than `max_len`.
    pub fn room_of_pair(&self, max_len: usize) -> Result<usize> {
        self.tokenizer()?.pair_frame()?.room(max_len)
    }

    /// The tokens of two texts as a pair, and where in it the second starts.
    pub fn joined(&self, first: &[u32], second: &[u32]) -> Result<(Sequence, usize)> {
        let ([ids, types], start) = self.tokenizer()?.pair_frame()?.joined([first, second]);
        Ok((self.checked(Sequence { types: types.into(), ..Sequence::new(ids, 0) })?, start))
    }

    /// What the model's head gives: `[sequences, outputs]` for whole texts, and else `[tokens, outputs]`.
    pub fn outputs(&self, sequences: &[&Sequence]) -> Result<Tensor> {
        head_outputs(self.model, sequences, &Pass::default())
    }

    /// Refuses a sequence that the model cannot read.
    pub(super) fn checked(&self, sequence: Sequence) -> Result<Sequence> {
        if !sequence.types.is_empty() && matches!(self.model.task(), Task::TextClassifier(it) if !it.takes_pairs()) {
            let fix = "join them in one text, or have it use Pass::token_types and return true from `takes_pairs`";
            return Err(Error::invalid(format!("this is a pair of texts, but this architecture reads one; {fix}")));
        }
        check_vocabulary(&sequence.ids, self.model).map(|()| sequence)
    }

    /// A record in the data set's format. A blank answer is left out, unless it `is_judged`.
    pub(super) fn formatted(&self, record: &Transcript, is_judged: bool) -> Result<Transcript> {
        let (mut formatted, mut usage) = self.format.applied(record, is_judged)?;
        if let (Transcript::Chat(chat), Some(tokenizer)) = (&mut formatted, &self.tokenizer) {
            usage.has_reasoning = tokenizer.make_room_for_reasoning(chat)? || self.format.usage.has_reasoning;
            usage.thinking = chat.thinking();
        }
        self.has_text.fetch_or(usage.format.is_some(), Relaxed);
        self.has_chats.fetch_or(usage.format == Some(Format::Chat), Relaxed);
        self.has_plain_prompts.fetch_or(usage.format == Some(Format::Completion), Relaxed);
        self.shared.meet(usage);
        Ok(formatted)
    }

    pub(super) fn usage(&self) -> Usage {
        self.shared.usage()
    }
}

pub(crate) fn check_vocabulary(ids: &[u32], model: &Model) -> Result<()> {
    let size = model.vocab_size().unwrap_or(usize::MAX);
    ids.iter().find(|&&id| id != IGNORED && id as usize >= size).map_or(Ok(()), |id| {
        let fix = "use the tokenizer that the model was made with";
        Err(Error::invalid(format!("token id {id} is past the model's vocabulary of {size}; {fix}")))
    })
}
