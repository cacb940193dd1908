//! Grows a checkpoint's tokenizer.

use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::{Tokenizer, guarded};
use crate::checkpoint::{Checkpoint, MESSAGE_TOKENS, TEMPLATE_FILE, TOOL_TEMPLATE, VOCABULARIES};
use crate::error::{Error, Result};
use crate::setting::ADD_TOKENS;

/// `checkpoint` with a tokenizer in which each of `tokens` is one token, and their ids.
///
/// A new token is special, and so is left out of answers, if it has the form `<|…|>`, or is no plain word and stands in
/// the chat template.
pub(crate) fn with_added_tokens(checkpoint: &Checkpoint, tokens: &[String]) -> Result<(Checkpoint, Vec<u32>)> {
    if tokens.iter().any(|token| token.is_empty() || (token.starts_with(' ') && !token.trim().is_empty())) {
        return Err(Error::invalid(format!(
            "a token to add is empty or starts with a space; give them as in {ADD_TOKENS} '<|user|>,<|end|>'"
        )));
    }
    let mut tokenizer = Tokenizer::required(checkpoint)?;
    let mut new = Vec::new();
    for token in tokens {
        if tokenizer
            .inner
            .token_to_id(token)
            .is_none_or(|id| tokenizer.encode(token, false).is_ok_and(|ids| !ids.contains(&id)))
        {
            let is_markup = token.starts_with("<|") && token.ends_with("|>");
            let is_word = token.chars().all(|it| it.is_alphanumeric() || it == '_' || it.is_whitespace());
            let is_special =
                is_markup || (!is_word && tokenizer.template_sources()[0].is_some_and(|source| source.contains(token)));
            new.push(AddedToken::from(token, is_special).normalized(false));
        }
    }
    let beyond_ascii = Vec::from_iter(new.iter().map(|token| token.content.clone()).filter(|text| !text.is_ascii()));
    let mut for_messages = tokenizer.message_tokens.clone();
    for_messages.extend(new.iter().filter(|token| token.special).map(|token| token.content.clone()));
    let (is_grown, Tokenizer { inner, path, .. }) = (!new.is_empty(), &mut tokenizer);
    guarded(path, "does not take these tokens", || inner.add_tokens(new))?;
    // A byte-level decoder takes letters such as é for the bytes that they stand for in its vocabulary.
    let decoded = |token: &str| inner.decode(&[inner.token_to_id(token)?], false).ok();
    if let Some(token) = beyond_ascii.iter().find(|token| decoded(token).is_none_or(|text| text.trim() != token.trim()))
    {
        let token = crate::terminal::quoted(token);
        return Err(Error::invalid(format!(
            "this tokenizer would garble {token} as one token; leave it out of {ADD_TOKENS}"
        )));
    }
    let mut seen = std::collections::HashSet::new();
    let ids = tokens.iter().filter_map(|token| inner.token_to_id(token)).filter(|&id| seen.insert(id)).collect();
    if !is_grown {
        return Ok((checkpoint.clone(), ids));
    }
    let definition = guarded(path, "cannot be written", || inner.to_string(false))?;
    let mut settings =
        checkpoint.json("tokenizer_config.json")?.and_then(|it| it.as_object().cloned()).unwrap_or_default();
    // The definition has all added tokens, and the templates get files of their own.
    settings.retain(|key, _| !["added_tokens_decoder", "chat_template"].contains(&key.as_str()));
    settings.extend(tokenizer.special.clone());
    settings.extend((!for_messages.is_empty()).then(|| (MESSAGE_TOKENS.to_owned(), json!(for_messages))));
    settings.entry("tokenizer_class").or_insert(json!("PreTrainedTokenizerFast"));
    let templates = [(TEMPLATE_FILE, tokenizer.template), (TOOL_TEMPLATE, tokenizer.tool_template)];
    let templates = templates.into_iter().filter_map(|(name, template)| Some((name, template?.source)));
    let files = [(VOCABULARIES[0], definition), ("tokenizer_config.json", format!("{:#}\n", Value::Object(settings)))];
    Ok((checkpoint.holding(files.into_iter().chain(templates).map(|(name, text)| (name, text.into_bytes()))), ids))
}
