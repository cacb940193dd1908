//! Tiny models with the chat template and the special tokens of some family.

use std::fs;
use std::path::Path;

use candle_core::{Device, Tensor, safetensors};
use serde_json::{Value, json};

use crate::{fixture, random};

const VOCABULARY: usize = 384;
const SPECIAL: &str = "<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|\"|> <|tool_response> <tool_response|> \
    <|think|> [INST] [/INST] [THINK] [/THINK] [TOOL_CALLS] [ARGS] </s> <|start_header_id|> <|end_header_id|> <|eot_id|> \
    <|system|> <|user|> <|assistant|> <|end|> <|tool|> <|/tool|> <|im_sep|>";
/// Qwen's and SmolLM3's tokenizers have these as tokens that are not special.
const ADDED: &str = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>";

/// Writes a random Llama with `template` to `folder`.
pub fn model_with_template(template: &str, folder: &Path) {
    let edit = |name: &str, change: &dyn Fn(&mut Value)| {
        let mut json = serde_json::from_slice(&fs::read(fixture("models/llama").join(name)).unwrap()).unwrap();
        change(&mut json);
        fs::write(folder.join(name), json.to_string()).unwrap();
    };
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("chat_template.jinja"), template).unwrap();
    edit("config.json", &|config| {
        (config["vocab_size"], config["max_position_embeddings"]) = (VOCABULARY.into(), 8192.into())
    });
    edit("tokenizer_config.json", &|config| {
        (config["chat_template"], config["bos_token"]) = (Value::Null, "<|endoftext|>".into())
    });
    edit("tokenizer.json", &|tokenizer| {
        let tags = [(SPECIAL, true), (ADDED, false)]
            .into_iter()
            .flat_map(|(tags, is)| tags.split(' ').map(move |it| (it, is)));
        let (first, own) =
            (tokenizer["model"]["vocab"].as_object().unwrap().len(), tokenizer["added_tokens"][0].clone());
        for (id, (tag, is_special)) in (first..).zip(tags.filter(|(tag, _)| template.contains(tag))) {
            let mut token = own.clone();
            (token["id"], token["content"], token["special"]) = (json!(id), json!(tag), json!(is_special));
            tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
        }
    });
    let mut tensors = safetensors::load(fixture("models/llama/model.safetensors"), &Device::Cpu).unwrap();
    let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
    let further = (random(&[VOCABULARY - table.dims()[0], table.dims()[1]], 0) * 0.3).unwrap();
    *table = Tensor::cat(&[&*table, &further.to_dtype(table.dtype()).unwrap()], 0).unwrap();
    safetensors::save(&tensors, folder.join("model.safetensors")).unwrap();
}

/// The name and the text of each template in `folder`.
pub fn templates_in(folder: &Path) -> Vec<(String, String)> {
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = files.filter(|path| path.extension().is_some_and(|end| end == "jinja"));
    let named = |path: std::path::PathBuf| {
        (path.file_stem().unwrap().to_str().unwrap().to_owned(), fs::read_to_string(path).unwrap())
    };
    let mut templates = Vec::from_iter(files.map(named));
    templates.sort();
    templates
}
