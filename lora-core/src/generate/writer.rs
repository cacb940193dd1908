//! One answer in the making: from logits to a token, and from tokens to a message.

use std::time::Instant;

use super::generation::Generation;
use super::log_probs::TokenLogProbs;
use super::request::Request;
use super::sampler::Sampler;
use super::stream::TextStream;
use crate::error::Result;
use crate::format::AnswerParser;
use crate::tasks::likeliest;
use crate::tokenizer::Tokenizer;

/// What is new in an answer.
#[derive(Debug, Default)]
pub(crate) struct Piece {
    pub(crate) reasoning: String,
    pub(crate) text: String,
    pub(crate) log_probs: Vec<TokenLogProbs>,
}

pub(super) struct Writer<'a> {
    pub(super) request: Request,
    sampler: Sampler,
    stream: TextStream<'a>,
    parser: AnswerParser<'a>,
    /// Those that have not been handed out.
    log_probs: Vec<TokenLogProbs>,
    started: Instant,
    stop: Option<u32>,
}

impl Piece {
    pub(super) fn is_empty(&self) -> bool {
        self.reasoning.is_empty() && self.text.is_empty() && self.log_probs.is_empty()
    }
}

impl<'a> Writer<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer, request: Request) -> Self {
        let goes_on = !request.expected.is_chat() && request.encode.is_none();
        Self {
            sampler: Sampler::new(request.options.clone(), &request.ids),
            stream: TextStream::new(tokenizer, goes_on && !request.ids.iter().all(|&id| tokenizer.is_special(id))),
            parser: AnswerParser::new(tokenizer.markup(), request.expected.clone(), request.options.stops.clone()),
            log_probs: Vec::new(),
            started: Instant::now(),
            stop: None,
            request,
        }
    }

    /// The tokens so far.
    pub(super) fn written(&self) -> &[u32] {
        &self.stream.ids
    }

    /// Adds a token. If that ends the answer, says whether it was cut.
    pub(super) fn write(&mut self, logits: &mut [f32]) -> Result<Option<bool>> {
        let Request { ids, options, stop_tokens, rules, constraint, .. } = &mut self.request;
        if let Some([candidates, rest]) = rules.open_choice.take() {
            ids.extend(likeliest(&candidates, logits).into_iter().chain(rest));
            return Ok(None);
        }
        let unchanged = options.top_log_probs.map(|top| (logits.to_vec(), top));
        for &token in rules.never.iter().chain(rules.never_first.iter().filter(|_| self.stream.ids.is_empty())) {
            logits.get_mut(token as usize).into_iter().for_each(|logit| *logit = f32::NEG_INFINITY);
        }
        constraint.iter_mut().try_for_each(|constraint| constraint.mask(logits, stop_tokens))?;
        let token = self.sampler.pick(logits)?;
        if !stop_tokens.contains(&token) {
            constraint.iter_mut().try_for_each(|constraint| constraint.advance(token))?;
            self.log_probs.extend(unchanged.map(|(logits, top)| TokenLogProbs::of(&logits, token, top)));
        }
        self.add(token)
    }

    /// The same for a token that has been chosen.
    pub(super) fn add(&mut self, token: u32) -> Result<Option<bool>> {
        if self.request.stop_tokens.contains(&token) {
            self.stop = Some(token);
            return Ok(Some(false));
        }
        self.parser.push(&self.stream.push(token)?);
        let is_at_limit = self.stream.ids.len() == self.request.options.max_tokens;
        Ok((self.parser.is_stopped || is_at_limit).then_some(!self.parser.is_stopped))
    }

    pub(super) fn take(&mut self) -> Piece {
        let [reasoning, text] = self.parser.take();
        Piece { reasoning, text, log_probs: std::mem::take(&mut self.log_probs) }
    }

    /// What has not been taken, and the result.
    pub(super) fn finish(mut self, is_cut: bool, cached_tokens: usize) -> Result<(Piece, Generation)> {
        self.parser.push(&self.stream.flush(is_cut)?);
        let ([reasoning, text], mut message) = self.parser.finish();
        if self.request.options.demands.has_one_call_at_most {
            message.calls.truncate(1);
        }
        let (ids, prompt_ids, seconds) = (self.stream.ids, self.request.ids, self.started.elapsed().as_secs_f64());
        let generation = Generation { message, ids, seconds, prompt_ids, cached_tokens, is_cut, stop: self.stop };
        Ok((Piece { reasoning, text, log_probs: self.log_probs }, generation))
    }
}
