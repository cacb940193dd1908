//! The special tokens before a transcript, which say its language.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::languages::code;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::records::values::Refusal;
use crate::tasks::opening::Rules;
use crate::terminal::{listed, quoted};
use crate::tokenizer::{Tokenizer, ids_in};

#[derive(Debug)]
pub(super) struct Preamble {
    pub(super) start: u32,
    /// The token of each code. A model of English alone has none.
    pub(super) languages: BTreeMap<String, u32>,
    /// The code of the language that the checkpoint is set to.
    pub(super) own_language: Option<String>,
    /// The tokens after the language, which name the task and ask for no times.
    rest: Vec<u32>,
    suppressed: [Vec<u32>; 2],
}

const GENERATION: &str = "generation_config.json";
const TASKS: [&str; 2] = ["transcribe", "translate"];

impl Preamble {
    pub(super) fn read(checkpoint: &Checkpoint, tokenizer: &Tokenizer) -> Result<Self> {
        let generation = checkpoint.json(GENERATION)?.unwrap_or_default();
        let config = checkpoint.config().unwrap_or(&Value::Null);
        let setting = |key: &str| if generation[key].is_null() { &config[key] } else { &generation[key] };
        let id = |value: &Value, token: &str| {
            ids_in(value).first().copied().or_else(|| tokenizer.inner().token_to_id(token))
        };
        let start = id(&config["decoder_start_token_id"], "<|startoftranscript|>");

        let listed = BTreeMap::<String, u32>::deserialize(&generation["lang_to_id"]).unwrap_or_default();
        let mut languages = BTreeMap::from_iter(listed.into_iter().map(|(token, id)| (code(&token), id)));
        if languages.is_empty() && generation["is_multilingual"] != false {
            let is_language = |token: &str| token.starts_with("<|") && (6..=7).contains(&token.len());
            let added = tokenizer.inner().get_added_tokens_decoder().into_iter();
            languages.extend(added.filter(|(_, it)| is_language(&it.content)).map(|(id, it)| (code(&it.content), id)));
        }
        let refuse = |key: &str, fix: &str| {
            let value = quoted(&generation[key].as_str().map_or_else(|| generation[key].to_string(), str::to_owned));
            checkpoint.error(format!("has the {key} {value} in its {GENERATION}, which the model does not know; {fix}"))
        };
        // Older checkpoints list the prompt's tokens, which count only where neither setting is there.
        let is_older = generation["language"].is_null() && generation["task"].is_null();
        let pairs = setting("forced_decoder_ids").as_array().filter(|_| is_older).into_iter().flatten();
        let forced = Vec::from_iter(pairs.flat_map(|pair| ids_in(&pair[1])));

        let own_language = match &generation["language"] {
            _ if languages.is_empty() => None,
            Value::Null => {
                let of_tokenizer = checkpoint.json("tokenizer_config.json")?.unwrap_or_default();
                let forced = languages.iter().find(|(_, id)| forced.contains(id)).map(|(code, _)| code.clone());
                forced.or(of_tokenizer["language"].as_str().map(code).filter(|code| languages.contains_key(code)))
            }
            stated => {
                let only = stated.as_array().filter(|list| list.len() == 1).map_or(stated, |list| &list[0]);
                let known = only.as_str().map(code).filter(|code| languages.contains_key(code));
                Some(known.ok_or_else(|| refuse("language", "set it to one code, such as en, or remove it"))?)
            }
        };
        let tasks = TASKS.map(|task| id(&generation["task_to_id"][task], &format!("<|{task}|>")));
        let task = match &generation["task"] {
            _ if languages.is_empty() => None,
            Value::Null => tasks.into_iter().flatten().find(|id| forced.contains(id)).or(tasks[0]),
            stated => {
                let known = TASKS.iter().zip(tasks).find(|(task, _)| stated == **task).and_then(|(_, id)| id);
                Some(known.ok_or_else(|| refuse("task", "set it to transcribe or translate"))?)
            }
        };
        Ok(Self {
            start: start.ok_or_else(|| checkpoint.setting_error("decoder_start_token_id", "is missing"))?,
            rest: task.into_iter().chain(id(&generation["no_timestamps_token_id"], "<|notimestamps|>")).collect(),
            suppressed: ["suppress_tokens", "begin_suppress_tokens"].map(|key| ids_in(setting(key))),
            languages,
            own_language,
        })
    }

    /// The code of `language`, if the model knows it.
    pub(super) fn code_of(&self, language: &str) -> Result<String, Refusal> {
        match code(language) {
            code if self.languages.contains_key(&code) || (self.languages.is_empty() && code == "en") => Ok(code),
            _ if self.languages.is_empty() => {
                Err(format!("this model knows only English, and not {}", quoted(language)))
            }
            _ => Err(format!(
                "this model has no language {}; give its name in English, or a code such as {}",
                quoted(language),
                listed(self.languages.keys())
            )),
        }
    }

    /// What follows the start for a language's code.
    pub(super) fn tokens(&self, code: &str) -> Vec<u32> {
        self.languages.get(code).into_iter().chain(&self.rest).copied().collect()
    }

    /// The decoder's prompt and its rules. With no language, the model picks one.
    pub(super) fn prompt(self, code: Option<&str>) -> (Vec<u32>, Rules) {
        let known = code
            .or(self.own_language.as_deref())
            .or(self.languages.is_empty().then_some("en"))
            .map(|code| self.tokens(code));
        let open_choice = known.is_none().then(|| [self.languages.into_values().collect(), self.rest]);
        let [never, never_first] = self.suppressed;
        (
            [self.start].into_iter().chain(known.into_iter().flatten()).collect(),
            Rules { open_choice, never, never_first },
        )
    }
}
