//! The tokenizer inside a GGUF file, as the files that transformers would have for it.

use serde::Deserialize;
use serde_json::{Value, json};

use super::sentencepiece;
use super::vocabulary::QWEN_WORDS;
use crate::checkpoint::{Checkpoint, TEMPLATE_FILE, TOOL_TEMPLATE, VOCABULARIES, read_gguf_tokenizer};
use crate::error::{Error, Result};
use crate::setting::QUANTIZE;
use crate::terminal::quoted;

/// The patterns that split text into words, with llama.cpp's names for each.
pub(crate) const SPLITTERS: [(&[&str], &str); 5] = [
    (
        &["llama-bpe", "llama3", "llama-v3", "dbrx", "smaug-bpe"],
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    (&["qwen2", "deepseek-r1-qwen"], QWEN_WORDS),
    (
        &["qwen35"],
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
    (
        &["tekken"],
        concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
            r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ),
    ),
    (
        &["gpt-4o"],
        concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
            r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ),
    ),
];
/// These take a word that is a token whole, and put a start token first unless the file says otherwise.
const LIKE_LLAMA_3: [&str; 4] = ["llama-bpe", "llama3", "llama-v3", "tekken"];
const NORMAL: i32 = 1;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Vocabulary {
    model: String,
    pre: Option<String>,
    tokens: Vec<String>,
    token_type: Vec<i32>,
    /// One that is not finite is absent.
    scores: Vec<Option<f32>>,
    merges: Vec<String>,
    add_space_prefix: Option<bool>,
    add_bos_token: Option<bool>,
    add_eos_token: bool,
    bos_token_id: Option<usize>,
    eos_token_id: Option<usize>,
    eot_token_id: Option<usize>,
    eom_token_id: Option<usize>,
    unknown_token_id: Option<usize>,
    padding_token_id: Option<usize>,
}

/// `checkpoint` with its GGUF file's tokenizer as files, where it has been given no other.
pub(super) fn unpacked(checkpoint: &Checkpoint) -> Result<Checkpoint> {
    let Some(path) = checkpoint.gguf_file() else { return Ok(checkpoint.clone()) };
    let Value::Object(mut all) = read_gguf_tokenizer(path)? else { return Ok(checkpoint.clone()) };
    let templates = [(TEMPLATE_FILE, "chat_template"), (TOOL_TEMPLATE, "chat_template.tool_use")];
    let templates = templates.map(|(name, key)| Some((name, all.remove(key)?.as_str()?.as_bytes().to_vec())));
    let own = all.into_iter().filter_map(|(key, value)| Some((key.strip_prefix("ggml.")?.to_owned(), value)));
    let mut vocabulary = Vocabulary::deserialize(Value::from_iter(own))
        .map_err(|cause| Error::file(path, format!("its tokenizer is damaged: {cause}")))?;
    if vocabulary.model == "llama" {
        for (id, usual) in
            [&mut vocabulary.unknown_token_id, &mut vocabulary.bos_token_id, &mut vocabulary.eos_token_id]
                .into_iter()
                .zip(0..)
        {
            id.get_or_insert(usual);
        }
    }
    let stops = Vec::from_iter(
        [vocabulary.eos_token_id, vocabulary.eot_token_id, vocabulary.eom_token_id].into_iter().flatten(),
    );
    let mut files = vec![("generation_config.json", json!({ "eos_token_id": stops }).to_string().into_bytes())];
    let given = VOCABULARIES.into_iter().map(|name| checkpoint.origin(name)).collect::<Result<Vec<_>>>()?;
    if given.iter().all(Option::is_none) && !vocabulary.tokens.is_empty() {
        let definition = vocabulary.definition().map_err(|why| Error::file(path, why))?;
        let named = [
            ("bos", vocabulary.bos_token_id),
            ("eos", vocabulary.eos_token_id),
            ("unk", vocabulary.unknown_token_id),
            ("pad", vocabulary.padding_token_id),
        ];
        let mut settings = Value::from_iter(
            named.into_iter().filter_map(|(name, id)| Some((format!("{name}_token"), vocabulary.text(id)?))),
        );
        settings["tokenizer_class"] = json!("PreTrainedTokenizerFast");
        files.extend(
            [(VOCABULARIES[0], definition), ("tokenizer_config.json", settings)]
                .map(|(name, it)| (name, it.to_string().into_bytes())),
        );
        files.extend(templates.into_iter().flatten());
    }
    Ok(checkpoint.holding(files))
}

impl Vocabulary {
    fn text(&self, id: Option<usize>) -> Option<&str> {
        self.tokens.get(id?).map(String::as_str)
    }

    fn kinds(&self) -> impl Iterator<Item = (&str, i32)> {
        self.tokens.iter().map(String::as_str).zip(self.token_type.iter().copied().chain(std::iter::repeat(NORMAL)))
    }

    fn definition(&self) -> Result<Value, String> {
        let (unknown, pre) = (self.text(self.unknown_token_id), self.pre.as_deref().unwrap_or("gpt-2"));
        let mut definition = match self.model.as_str() {
            "llama" => {
                let scores = self.scores.iter().map(|score| score.unwrap_or(f32::MIN)).chain(std::iter::repeat(0.0));
                let pieces = self.kinds().zip(scores).map(|((text, kind), score)| (text.to_owned(), score, kind));
                sentencepiece::of_pieces(pieces, unknown.map(str::to_owned), self.add_space_prefix.unwrap_or(true))
            }
            "gemma4" => {
                let replace =
                    |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
                let decoders = [replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
                let mut definition = self.with_merges(
                    json!({"normalizer": replace(" ", "▁"), "decoder": {"type": "Sequence", "decoders": decoders}}),
                );
                (definition["model"]["byte_fallback"], definition["model"]["unk_token"]) =
                    (json!(true), json!(unknown));
                definition
            }
            "gpt2" => {
                let mut definition = self.with_merges(byte_level(pre)?);
                definition["model"]["ignore_merges"] = json!(LIKE_LLAMA_3.contains(&pre));
                definition
            }
            other => return Err(unsupported(other)),
        };
        let adds_start = self.add_bos_token.unwrap_or(self.model != "gpt2" || LIKE_LLAMA_3.contains(&pre));
        let ends = [
            ("start", self.bos_token_id.filter(|_| adds_start)),
            ("end", self.eos_token_id.filter(|_| self.add_eos_token)),
        ];
        let [start, end] =
            ends.map(|(name, id)| Some((name, json!({"id": name, "ids": [id?], "tokens": [self.text(id)?]}))));
        let step = |end: &Option<(&str, Value)>| {
            end.as_ref().map(|(name, _)| json!({"SpecialToken": {"id": name, "type_id": 0}}))
        };
        let framed = |id: &str| {
            [step(&start), Some(json!({"Sequence": {"id": id, "type_id": 0}})), step(&end)].into_iter().flatten()
        };
        definition["post_processor"] = json!({"type": "TemplateProcessing", "single": Value::from_iter(framed("A")),
            "pair": Value::from_iter(framed("A").chain(framed("B"))), "special_tokens": Value::from_iter(start.iter().chain(&end).cloned())});
        Ok(definition)
    }

    fn with_merges(&self, mut definition: Value) -> Value {
        let merges = Vec::from_iter(self.merges.iter().filter_map(|merge| merge.split_once(' ')));
        definition["model"] = json!({"type": "BPE", "vocab": Value::from_iter(self.tokens.iter().cloned().zip(0_u32..)), "merges": merges});
        definition["added_tokens"] = sentencepiece::added_tokens(self.kinds());
        definition
    }
}

fn byte_level(name: &str) -> Result<Value, String> {
    let bytes = |use_regex: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex});
    let steps = match (name, SPLITTERS.iter().find(|(names, _)| names.contains(&name))) {
        ("gpt-2", _) => vec![bytes(true)],
        ("smollm", _) => vec![json!({"type": "Digits", "individual_digits": true}), bytes(true)],
        (_, Some((_, words))) => vec![
            json!({"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false}),
            bytes(false),
        ],
        (_, None) => return Err(unsupported(name)),
    };
    Ok(json!({"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "decoder": bytes(true)}))
}

fn unsupported(name: &str) -> String {
    format!(
        "its tokenizer {} is not supported; use the model's original files, with {QUANTIZE} if need be",
        quoted(name)
    )
}
