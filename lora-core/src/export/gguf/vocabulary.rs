//! Describes a tokenizer to llama.cpp, which has its own implementations and picks one by name.

use std::collections::HashMap;

use serde_json::Value;

use super::cannot;
use super::file::{GgufFile, Meta};
use crate::error::{Error, Result};
use crate::tokenizer::{SPLITTERS, Tokenizer};

#[derive(Clone, Copy)]
enum TokenKind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    Added = 4,
    Unused = 5,
    Byte = 6,
}

/// `rows` is the size of the embedding table, which llama.cpp needs one token for each row of.
pub(super) fn describe(file: &mut GgufFile<'_>, tokenizer: &Tokenizer, rows: usize) -> Result<()> {
    let spec = serde_json::to_value(tokenizer.inner()).map_err(|error| Error::file(tokenizer.path(), error))?;
    let model = &spec["model"];
    let unknown = || cannot(format!("llama.cpp has no tokenizer like {}", tokenizer.path().display()));
    let merges = model["merges"].as_array().ok_or_else(unknown)?;
    let merges: Vec<(&str, &str)> = merges.iter().filter_map(|pair| pair[0].as_str().zip(pair[1].as_str())).collect();
    let is_sentencepiece = model["byte_fallback"] == true;
    let tokens = tokens(tokenizer, rows, model["unk_token"].as_str(), is_sentencepiece)?;
    let mut set = |key: &str, value| file.set(format!("tokenizer.ggml.{key}"), value);

    let (normalizers, splitters) =
        (steps(&spec["normalizer"], "normalizers"), steps(&spec["pre_tokenizer"], "pretokenizers"));
    if is_sentencepiece {
        let adds_space = sentencepiece_adds_space(normalizers, splitters).ok_or_else(unknown)?;
        // llama.cpp merges the pair whose result scores highest, so a score is minus the rank of the first merge.
        let ranks: HashMap<String, usize> =
            merges.iter().enumerate().rev().map(|(rank, (left, right))| (format!("{left}{right}"), rank)).collect();
        let score = |(text, _): &(String, _)| Meta::F32(ranks.get(text).map_or(-1e9, |&rank| -(rank as f32)));
        set("model", Meta::Text("llama".into()));
        set("pre", Meta::Text("default".into()));
        set("scores", Meta::List(tokens.iter().map(score).collect()));
        set("add_space_prefix", Meta::Bool(adds_space));
    } else {
        set("model", Meta::Text("gpt2".into()));
        set("pre", Meta::Text(byte_level_name(normalizers, splitters).ok_or_else(unknown)?.into()));
        set("merges", Meta::List(merges.iter().map(|(left, right)| Meta::Text(format!("{left} {right}"))).collect()));
    }
    set("token_type", Meta::List(tokens.iter().map(|&(_, kind)| Meta::I32(kind as i32)).collect()));
    set("tokens", Meta::List(tokens.into_iter().map(|(text, _)| Meta::Text(text)).collect()));

    let (bare, wrapped) = (tokenizer.encode("a", false)?, tokenizer.encode("a", true)?);
    let start = wrapped.first().copied().filter(|_| !wrapped.starts_with(&bare));
    set("add_bos_token", Meta::Bool(start.is_some()));
    set("add_eos_token", Meta::Bool(!wrapped.ends_with(&bare)));
    let mut stops = Vec::from_iter(tokenizer.special_id("eos_token"));
    for stop in tokenizer.stop_tokens(true).or_else(|_| tokenizer.stop_tokens(false))? {
        stops.extend(Some(stop).filter(|stop| !stops.contains(stop)));
    }
    let special = [
        // llama.cpp would otherwise assume ids of its own for these two.
        ("bos", start.or(tokenizer.special_id("bos_token")).or(stops.first().copied())),
        ("eos", stops.first().copied()),
        ("eot", stops.get(1).copied()),
        ("eom", stops.get(2).copied()),
        ("unknown", tokenizer.special_id("unk_token")),
        ("padding", tokenizer.special_id("pad_token")),
    ];
    for (name, id) in special {
        if let Some(id) = id.filter(|&id| (id as usize) < rows) {
            set(&format!("{name}_token_id"), Meta::U32(id));
        }
    }
    Ok(())
}

fn tokens(
    tokenizer: &Tokenizer,
    rows: usize,
    unknown: Option<&str>,
    has_bytes: bool,
) -> Result<Vec<(String, TokenKind)>> {
    let inner = tokenizer.inner();
    if inner.get_vocab(false).values().any(|&id| id as usize >= rows) {
        return Err(Error::file(
            tokenizer.path(),
            format!("has more tokens than the model's {rows}; use the model's own"),
        ));
    }
    let added = inner.get_added_tokens_decoder();
    let token = |id: u32| {
        let Some(text) = inner.id_to_token(id) else { return (format!("[PAD{id}]"), TokenKind::Unused) };
        let kind = match added.get(&id) {
            _ if Some(text.as_str()) == unknown => TokenKind::Unknown,
            Some(token) if token.special => TokenKind::Control,
            Some(_) => TokenKind::Added,
            None if has_bytes && text.len() == 6 && text.starts_with("<0x") && text.ends_with('>') => TokenKind::Byte,
            None => TokenKind::Normal,
        };
        (text, kind)
    };
    Ok((0..rows as u32).map(token).collect())
}

/// A stage of the tokenizer as a list: none, one step, or the steps of a sequence.
fn steps<'a>(stage: &'a Value, key: &str) -> &'a [Value] {
    if stage.is_null() { &[] } else { stage[key].as_array().map_or(std::slice::from_ref(stage), Vec::as_slice) }
}

fn byte_level_name(normalizers: &[Value], splitters: &[Value]) -> Option<&'static str> {
    let (last, earlier) = splitters.split_last()?;
    // llama.cpp does not compose accents, but nearly all text has them composed already.
    if normalizers.iter().any(|step| step["type"] != "NFC")
        || last["type"] != "ByteLevel"
        || last["add_prefix_space"] == true
    {
        return None;
    }
    match (earlier, last["use_regex"] == true) {
        ([], true) => Some("gpt-2"),
        ([digits], true) if digits["type"] == "Digits" && digits["individual_digits"] == true => Some("smollm"),
        ([split], false) => {
            SPLITTERS.iter().find(|(_, pattern)| split["pattern"]["Regex"] == *pattern).map(|(names, _)| names[0])
        }
        _ => None,
    }
}

/// Whether a SentencePiece tokenizer puts a space before the text. `None` if it does more than mark spaces.
fn sentencepiece_adds_space(normalizers: &[Value], splitters: &[Value]) -> Option<bool> {
    let mut adds_space = false;
    for step in normalizers.iter().chain(splitters) {
        adds_space |= match step["type"].as_str()? {
            "Prepend" => true,
            "Metaspace" => step["prepend_scheme"] != "never",
            "Replace" if step["content"] == "▁" => false,
            // Gemma's, which finds nothing once spaces are marked.
            "Split" if step["pattern"]["String"] == " " && !normalizers.is_empty() => false,
            _ => return None,
        };
    }
    Some(adds_space)
}
