//! Where transformers 5 follows the `tokenizer_class` instead of `tokenizer.json`.
//!
//! An adapter should meet the same tokens in PEFT as it did in training, so these rules apply here too.

use serde_json::Value;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;
use tokenizers::{ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Class {
    Bert,
    Gpt2,
    Llama,
    Qwen2,
    Roberta,
    /// T5's and XLM-RoBERTa's.
    Unigram,
    Other,
}

impl Class {
    /// `settings` is the content of `tokenizer_config.json`.
    pub(super) fn named_in(settings: &Value, model_type: Option<&str>) -> Option<Self> {
        Some(match settings["tokenizer_class"].as_str()?.trim_end_matches("Fast") {
            "BertTokenizer" | "DistilBertTokenizer" => Self::Bert,
            "GPT2Tokenizer" => Self::Gpt2,
            // For these types of model, transformers disregards the class.
            "LlamaTokenizer" if !matches!(model_type, Some("mistral" | "mixtral" | "phi3")) => Self::Llama,
            "Qwen2Tokenizer" => Self::Qwen2,
            "RobertaTokenizer" => Self::Roberta,
            "T5Tokenizer" | "XLMRobertaTokenizer" => Self::Unigram,
            _ => Self::Other,
        })
    }

    /// The class that transformers takes when the settings name none.
    pub(super) fn usual_for(model_type: Option<&str>) -> Self {
        match model_type.unwrap_or_default() {
            "bert" | "distilbert" => Self::Bert,
            "gpt2" => Self::Gpt2,
            "llama" => Self::Llama,
            "qwen2" | "qwen3" => Self::Qwen2,
            "roberta" => Self::Roberta,
            _ => Self::Other,
        }
    }

    /// The special token of this name, unless the settings have another.
    pub(super) fn usual_token(self, name: &str) -> Option<&'static str> {
        Some(match (self, name.trim_end_matches("_token")) {
            (Self::Bert, "cls") => "[CLS]",
            (Self::Bert, "sep") => "[SEP]",
            (Self::Bert, "unk") => "[UNK]",
            (Self::Bert, "pad") => "[PAD]",
            (Self::Bert, "mask") => "[MASK]",
            (Self::Gpt2, "bos" | "eos" | "unk") | (Self::Qwen2, "eos" | "unk" | "pad") => "<|endoftext|>",
            (Self::Roberta, "bos" | "cls") | (Self::Llama, "bos") => "<s>",
            (Self::Roberta, "eos" | "sep") | (Self::Llama, "eos") => "</s>",
            (Self::Roberta | Self::Llama, "unk") => "<unk>",
            (Self::Roberta, "pad") => "<pad>",
            (Self::Roberta, "mask") => "<mask>",
            _ => return None,
        })
    }
}

pub(super) fn apply(tokenizer: &mut Tokenizer, class: Class, settings: &Value) -> tokenizers::Result<()> {
    let flag = |name: &str| settings[name].as_bool();
    let prefix_space = flag("add_prefix_space").unwrap_or(false);
    match (class, tokenizer.get_pre_tokenizer(), tokenizer.get_model()) {
        // Digits are not split off first, which changes how the whitespace before a number is grouped.
        (Class::Gpt2, Some(PreTokenizerWrapper::Sequence(steps)), _) => {
            if let &[PreTokenizerWrapper::Digits(_), PreTokenizerWrapper::ByteLevel(bytes)] = steps.as_ref() {
                tokenizer.with_pre_tokenizer(Some(bytes.add_prefix_space(prefix_space)));
            }
        }
        (Class::Gpt2 | Class::Roberta, Some(&PreTokenizerWrapper::ByteLevel(bytes)), _) => {
            tokenizer.with_pre_tokenizer(Some(bytes.add_prefix_space(prefix_space)));
        }
        (Class::Bert, _, ModelWrapper::WordPiece(_)) => {
            let [chinese, lowercase] = ["tokenize_chinese_chars", "do_lower_case"].map(|it| flag(it).unwrap_or(true));
            tokenizer.with_normalizer(Some(BertNormalizer::new(true, chinese, flag("strip_accents"), lowercase)))?;
        }
        // Older files put a space after every special token, which the class does only if it is `legacy`.
        (Class::Llama, _, ModelWrapper::BPE(model)) if model.byte_fallback => {
            let scheme = match (flag("add_prefix_space"), flag("legacy")) {
                (Some(false), _) => PrependScheme::Never,
                (_, Some(true)) => PrependScheme::Always,
                _ => PrependScheme::First,
            };
            tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
            tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
        }
        // Any run of white space is one gap, and none at the ends counts.
        (Class::Unigram, _, ModelWrapper::Unigram(_)) => {
            let is_prefixed = flag("add_prefix_space").unwrap_or(true) || settings["extra_ids"].is_number();
            let scheme = if is_prefixed { PrependScheme::Always } else { PrependScheme::Never };
            let steps = vec![WhitespaceSplit.into(), Metaspace::new('▁', scheme, true).into()];
            tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)));
        }
        _ => {}
    }
    Ok(())
}
