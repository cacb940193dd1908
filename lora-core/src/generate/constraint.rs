//! Keeps sampling to the tokens that a grammar allows.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::error::{Error, Result};
use crate::terminal::printable;
use crate::tokenizer::Tokenizer;
use crate::untrusted::contain_panic;

const MOST_SHOWN: usize = 300;

/// Compiles grammars for one vocabulary.
pub(super) struct Compiler(ParserFactory);

pub(super) struct Constraint(Matcher);

impl Compiler {
    pub(super) fn new(tokenizer: &Tokenizer) -> Result<Self> {
        let (mut words, stops) = (tokenizer.token_bytes()?.to_vec(), tokenizer.stop_tokens(true)?);
        for (id, word) in (0..).zip(&mut words) {
            let is_control = word.is_empty() || tokenizer.markup().mark_of(id).is_some() || stops.contains(&id);
            if is_control && word.first() != Some(&TokTrie::SPECIAL_TOKEN_MARKER) {
                *word = [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{id}]>").as_bytes()].concat();
            }
        }
        let info = TokRxInfo::new(words.len() as u32, tokenizer.end_token()?);
        let mut factory = followed(|| {
            let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&info, &words)));
            ParserFactory::new_simple(&vocabulary)
        })?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    pub(super) fn compile(&self, grammar: String) -> Result<Constraint> {
        let mut matcher = Matcher::new(Ok(followed(|| self.0.create_parser(TopLevelGrammar::from_lark(grammar)))?));
        followed(|| matcher.compute_mask_or_eos()).map(|_| Constraint(matcher))
    }
}

impl std::fmt::Debug for Compiler {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Compiler")
    }
}

impl Constraint {
    /// Rules out what may not come next. The `stop_tokens` may come once the answer is whole.
    pub(super) fn mask(&mut self, logits: &mut [f32], stop_tokens: &[u32]) -> Result<()> {
        let allowed = followed(|| self.0.compute_mask_or_eos())?;
        let is_whole = self.0.is_stopped() || followed(|| self.0.is_accepting())?;
        let stops = Vec::from_iter(stop_tokens.iter().filter_map(|&id| Some((id as usize, *logits.get(id as usize)?))));
        let words = allowed.as_slice().iter().chain(std::iter::repeat(&0));
        for (logits, word) in logits.chunks_mut(32).zip(words).filter(|(_, word)| **word != u32::MAX) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        stops.into_iter().for_each(|(id, logit)| logits[id] = if is_whole { logit } else { f32::NEG_INFINITY });
        Ok(())
    }

    pub(super) fn advance(&mut self, token: u32) -> Result<()> {
        followed(|| self.0.consume_token(token))
    }
}

impl Clone for Constraint {
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

fn followed<T, E: std::fmt::Display>(step: impl FnOnce() -> Result<T, E>) -> Result<T> {
    contain_panic(step).and_then(|result| result.map_err(|cause| cause.to_string())).map_err(|cause| {
        // Later lines quote the grammar, which the user has never seen.
        let cause = cause.lines().next().unwrap_or_default();
        let cause = cause.strip_prefix("at ").and_then(|it| it.split_once(": ")).map_or(cause, |(_, rest)| rest);
        let cause = String::from_iter(cause.chars().take(MOST_SHOWN));
        Error::invalid(format!("the JSON schema cannot be followed: {}; change or remove that part", printable(&cause)))
    })
}
