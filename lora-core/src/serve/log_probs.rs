//! Log-probabilities in OpenAI's two forms.

use serde_json::{Value, json};

use crate::generate::TokenLogProbs;
use crate::tokenizer::Tokenizer;

pub(super) fn of_chat(tokens: &[TokenLogProbs], tokenizer: &Tokenizer) -> Value {
    let entry = |&(id, log_prob): &(u32, f32)| json!({"token": name(id, tokenizer), "logprob": log_prob, "bytes": tokenizer.bytes_of(id)});
    let with_top = |token: &TokenLogProbs| {
        let mut chosen = entry(&token.chosen);
        chosen["top_logprobs"] = token.top.iter().map(entry).collect();
        chosen
    };
    json!({"content": Value::from_iter(tokens.iter().map(with_top)), "refusal": null})
}

/// `offset` counts the characters of the choice's tokens so far.
pub(super) fn of_completion(tokens: &[TokenLogProbs], tokenizer: &Tokenizer, offset: &mut usize) -> Value {
    let top = |token: &TokenLogProbs| {
        Value::from_iter(token.top.iter().chain([&token.chosen]).map(|&(id, log_prob)| (name(id, tokenizer), log_prob)))
    };
    let offsets = tokens.iter().map(|token| {
        let first_bytes = tokenizer.bytes_of(token.chosen.0).iter().filter(|&&byte| byte & 0xC0 != 0x80);
        std::mem::replace(offset, *offset + first_bytes.count())
    });
    json!({
        "tokens": Value::from_iter(tokens.iter().map(|token| name(token.chosen.0, tokenizer))),
        "token_logprobs": Value::from_iter(tokens.iter().map(|token| token.chosen.1)),
        "top_logprobs": Value::from_iter(tokens.iter().map(top)),
        "text_offset": Value::from_iter(offsets),
    })
}

/// A part of a character is spelt out, as OpenAI does, so that two such tokens stay apart.
fn name(id: u32, tokenizer: &Tokenizer) -> String {
    let bytes = tokenizer.bytes_of(id);
    str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), str::to_owned)
}
