//! From text to tokens: a checkpoint's tokenizer, with its special tokens and chat template.

mod added;
mod bytes;
mod chat;
mod chat_template;
mod class_rules;
mod conforming;
mod encode;
mod gguf;
mod literal;
mod markup;
pub(crate) mod pair;
mod sentencepiece;
mod syntax;
mod template;
mod template_form;
mod thinking;
mod tools;
mod turns;
mod vocabulary;
mod words;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use chrono::{DateTime, FixedOffset};
use serde_json::{Map, Value};

pub(crate) use self::added::with_added_tokens;
pub use self::chat::{Chat, Message, Part};
use self::chat_template::ChatTemplate;
use self::class_rules::Class;
use self::encode::Frame;
pub(crate) use self::gguf::SPLITTERS;
pub(crate) use self::markup::Markup;
pub use self::syntax::{AnswerSyntax, CallSyntax};
use self::template::Template;
pub(crate) use self::template::python_json;
pub(crate) use self::template_form::REASONING_FIELDS;
#[cfg(feature = "serve")]
pub(crate) use self::thinking::EFFORTS;
pub(crate) use self::tools::wrapped;
pub(crate) use self::turns::Turn;
pub(crate) use self::words::word_spans;
use crate::checkpoint::{Checkpoint, MESSAGE_TOKENS, TEMPLATE_FILE, TOOL_TEMPLATE, VOCABULARIES};
use crate::error::{Error, Result};
use crate::setting::CHAT_TEMPLATE;
use crate::terminal::{printable, quoted};
use crate::untrusted::contain_panic;

const SPECIAL_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// Turns text into a model's token ids and back, as transformers does for the same checkpoint.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    path: PathBuf,
    /// The text of each special token, by its name in [`SPECIAL_NAMES`].
    special: Map<String, Value>,
    stop_tokens: Vec<u32>,
    class: Class,
    frame: Frame,
    template: Option<LazyTemplate>,
    /// The template for chats that have tools, where that is another.
    tool_template: Option<LazyTemplate>,
    markup: Markup,
    message_tokens: Vec<String>,
    token_bytes: OnceLock<Result<Vec<Vec<u8>>, String>>,
    /// The time that templates are told, if not the clock's.
    now: Option<DateTime<FixedOffset>>,
}

struct LazyTemplate {
    path: PathBuf,
    source: String,
    /// Compiled on first use, so that a template this crate cannot run only affects chats.
    compiled: OnceLock<Result<ChatTemplate, String>>,
}

impl LazyTemplate {
    /// The default template and the one for tools. Files take the place of all that the settings hold.
    fn both(checkpoint: &Checkpoint, settings: &Value) -> Result<[Option<Self>; 2]> {
        let new = |path: PathBuf, source: String| Self { path, source, compiled: OnceLock::new() };
        let file = |name| {
            Ok::<_, Error>(checkpoint.origin(name)?.zip(checkpoint.text(name)?).map(|(path, text)| new(path, text)))
        };
        if let Some(default) = file(TEMPLATE_FILE)? {
            return Ok([Some(default), file(TOOL_TEMPLATE)?]);
        }
        let (name, templates) = match &settings["chat_template"] {
            Value::Null => {
                let older = checkpoint.json("chat_template.json")?.unwrap_or_default();
                ("chat_template.json", older["chat_template"].clone())
            }
            templates => ("tokenizer_config.json", templates.clone()),
        };
        let path = checkpoint.origin(name)?.unwrap_or_default();
        let named = |name: &str| templates.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str();
        let sources = [templates.as_str().or_else(|| named("default")), named("tool_use")];
        Ok(sources.map(|source| Some(new(path.clone(), source?.to_owned()))))
    }
}

impl Tokenizer {
    /// Reads the vocabulary and the settings beside it. `None` if the checkpoint has no `tokenizer.json`,
    /// `tokenizer.model`, `vocab.json` or `vocab.txt`.
    pub fn from_checkpoint(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        let checkpoint = &gguf::unpacked(checkpoint)?;
        let mut files = VOCABULARIES
            .into_iter()
            .filter_map(|name| Some(checkpoint.origin(name).transpose()?.map(|path| (name, path))));
        let Some((name, path)) = files.next().transpose()? else { return Ok(None) };
        let json = |name| checkpoint.json(name).map(Option::unwrap_or_default);
        let (settings, older) = (json("tokenizer_config.json")?, json("special_tokens_map.json")?);
        let (config, generation) = (json("config.json")?, json("generation_config.json")?);

        // Only tokenizer.json describes a whole tokenizer. For the other files, the class gives the rest.
        let (is_whole, model_type) = (name == VOCABULARIES[0], checkpoint.model_type());
        let usual = if is_whole { Class::Other } else { Class::usual_for(model_type) };
        let class = Class::named_in(&settings, model_type).unwrap_or(usual);
        let mut inner = vocabulary::read(checkpoint, (name, &path), class, &settings)?;
        guarded(&path, "does not suit its tokenizer_class", || class_rules::apply(&mut inner, class, &settings))?;

        // SentencePiece's own special tokens are those of Llama's class.
        let tokens_of = if name == "tokenizer.model" { Class::Llama } else { class };
        let named = |name: &'static str| {
            let stated = [&settings[name], &older[name]].into_iter().find(|token| vocabulary::content(token).is_some());
            Some((
                name,
                stated.cloned().or_else(|| tokens_of.usual_token(name).filter(|_| !is_whole).map(Value::from))?,
            ))
        };
        let named: Vec<(&str, Value)> = SPECIAL_NAMES.into_iter().filter_map(named).collect();
        let lists = ["additional_special_tokens", "extra_special_tokens"].map(|key| [&settings[key], &older[key]]);
        let unnamed = lists.into_iter().flatten().filter_map(Value::as_array).flatten();
        let listed = listed_tokens(&settings, &json("added_tokens.json")?);
        guarded(&path, "does not take its added tokens", || {
            vocabulary::add_tokens(&mut inner, listed, named.iter().map(|(_, token)| token).chain(unnamed))
        })?;

        let mut special = Map::new();
        for name in SPECIAL_NAMES {
            let stated =
                named.iter().find(|(other, _)| *other == name).and_then(|(_, token)| vocabulary::content(token));
            // Some older checkpoints name no special token, but have their ids in the config.
            let by_id = || inner.id_to_token(*ids_in(&config[format!("{name}_id")]).first()?);
            special.extend(stated.map(str::to_owned).or_else(by_id).map(|token| (name.to_owned(), token.into())));
        }
        if !is_whole {
            guarded(&path, "does not suit its special tokens", || {
                vocabulary::set_frame(&mut inner, class, &settings, &special)
            })?;
        }
        let configured = [&generation, &config, &config["text_config"]].map(|settings| &settings["eos_token_id"]);
        let stop_tokens = configured.into_iter().find(|ids| !ids.is_null()).map(ids_in).unwrap_or_default();
        let [template, tool_template] = LazyTemplate::both(checkpoint, &settings)?;
        let sources = String::from_iter(template.iter().chain(&tool_template).map(|it| it.source.as_str()));
        let mut tokenizer = Self {
            markup: Markup::new(AnswerSyntax::of_template(&sources), &inner),
            message_tokens: serde_json::from_value(settings[MESSAGE_TOKENS].clone()).unwrap_or_default(),
            token_bytes: OnceLock::new(),
            inner,
            path,
            special,
            stop_tokens,
            class,
            frame: Frame::default(),
            template,
            tool_template,
            now: None,
        };
        tokenizer.frame = Frame::of(&tokenizer)?;
        tokenizer.stop_tokens = including(tokenizer.stop_tokens.clone(), tokenizer.special_id("eos_token"));
        Ok(Some(tokenizer))
    }

    /// Fixes the time that a template writes into its prompts.
    pub(crate) fn at(self, now: Option<DateTime<FixedOffset>>) -> Self {
        Self { now, ..self }
    }

    pub(crate) fn tells_date(&self) -> bool {
        self.template.iter().chain(&self.tool_template).any(|template| template.source.contains("strftime_now"))
    }

    pub(crate) fn required(checkpoint: &Checkpoint) -> Result<Self> {
        Self::from_checkpoint(checkpoint)?.ok_or_else(|| Self::missing(checkpoint))
    }

    pub(crate) fn missing(checkpoint: &Checkpoint) -> Error {
        Error::invalid(format!(
            "text needs a tokenizer, but {} has no tokenizer.json, tokenizer.model, vocab.json or vocab.txt; copy them \
             from the model that this one is based on",
            checkpoint.name()
        ))
    }

    /// The text of `chat`, up to where the assistant's next answer begins.
    pub(crate) fn chat_prompt(&self, chat: &Chat) -> Result<String> {
        let fix = format!("use its instruct version, or pass {CHAT_TEMPLATE} FILE");
        let none = || {
            Error::invalid(format!("this model has no chat template, which messages and a system prompt need; {fix}"))
        };
        let template = self.template_for(chat)?.ok_or_else(none)?;
        let (text, tools) = (template.render_prompt(chat)?, chat.tool_names());
        let shows_tools = tools.is_empty() || template.tool_form()?.shows_tools;
        if let Some(name) = tools.iter().find(|name| !shows_tools || (!text.contains(*name) && name.is_ascii())) {
            let why = format!("the chat template does not show the tool {} to the model", quoted(name));
            return Err(Error::invalid(format!("{why}; leave out the tools, or pass another {CHAT_TEMPLATE}")));
        }
        Ok(text)
    }

    /// `chat` for use with no template: its messages cannot make special tokens.
    pub(crate) fn as_text(&self, chat: &Chat) -> Result<Chat> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().values();
        let special = added.filter(|it| it.special && !self.message_tokens.contains(&it.content));
        let texts = Vec::from_iter(chat.messages.iter().map(Message::text));
        let found = special.map(|token| &*token.content).filter(|token| texts.iter().any(|text| text.contains(token)));
        let (literals, mut chat) = (literal::Literals::new(found).map_err(Error::invalid)?, chat.clone());
        for (message, text) in chat.messages.iter_mut().zip(&texts) {
            message.parts =
                message.images().cloned().map(Part::Image).chain([Part::Text(literals.text(text))]).collect();
        }
        Ok(chat)
    }

    /// The text of `ids`. Ids that the tokenizer does not know are left out.
    pub fn decode(&self, ids: &[u32], skip_special_tokens: bool) -> Result<String> {
        self.run(|| self.inner.decode(ids, skip_special_tokens))
    }

    /// Whether the checkpoint has a chat template.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// Whether its chat template needs a message's content as a list of parts, even for a text alone.
    pub(crate) fn takes_only_parts(&self) -> bool {
        self.template_for(&Chat::default()).is_ok_and(|found| found.is_some_and(|it| it.template.takes_only_parts))
    }

    /// A chat as text, up to where the assistant's next answer begins. `None` without a template.
    pub(crate) fn render_prompt(&self, chat: &Chat) -> Result<Option<String>> {
        self.template_for(chat)?.map(|template| template.render_prompt(chat)).transpose()
    }

    /// The id of the token that the tokenizer's settings call `name`, such as `pad_token`.
    pub fn special_id(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(self.special.get(name)?.as_str()?)
    }

    pub(crate) fn end_token(&self) -> Result<u32> {
        self.special_id("eos_token").or(self.stop_tokens.first().copied()).ok_or_else(|| {
            Error::file(&self.path, "has no end token; set \"eos_token\" in the tokenizer_config.json beside it")
        })
    }

    /// The ids that end generated text. In a chat, the token that closes the assistant's turn does so too.
    pub(crate) fn stop_tokens(&self, in_chat: bool) -> Result<Vec<u32>> {
        let template = if in_chat { self.template_for(&Chat::default())? } else { None };
        let closer = template.and_then(|template| self.inner.token_to_id(template.closer.as_ref()?));
        let further =
            self.inner.token_to_id(self.markup.syntax.end).filter(|_| in_chat && !self.markup.syntax.end.is_empty());
        Ok(including(including(self.stop_tokens.clone(), closer), further))
    }

    pub(crate) fn is_special(&self, id: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id).is_some_and(|token| token.special)
    }

    /// A model may have more rows than its tokenizer has tokens.
    pub(crate) fn has_token(&self, id: u32) -> bool {
        self.inner.id_to_token(id).is_some()
    }

    pub(crate) fn markup(&self) -> &Markup {
        &self.markup
    }

    /// The usual template, and that for chats with tools.
    pub(crate) fn template_sources(&self) -> [Option<&str>; 2] {
        [&self.template, &self.tool_template].map(|template| Some(template.as_ref()?.source.as_str()))
    }

    pub(crate) fn inner(&self) -> &tokenizers::Tokenizer {
        &self.inner
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn template_for(&self, chat: &Chat) -> Result<Option<&ChatTemplate>> {
        let for_tools = self.tool_template.as_ref().filter(|_| chat.uses_tools());
        let Some(LazyTemplate { path, source, compiled }) = for_tools.or(self.template.as_ref()) else {
            return Ok(None);
        };
        let template = compiled.get_or_init(|| {
            let added = self.inner.get_added_tokens_decoder().into_values();
            let is_for_messages = |token: &String| self.message_tokens.contains(token) && !source.contains(token);
            let added =
                Vec::from_iter(added.filter(|it| !is_for_messages(&it.content)).map(|it| (it.content, it.special)));
            let stops = self.stop_tokens.iter().filter_map(|&id| self.inner.id_to_token(id)).collect();
            let template = Template::compile(path, source, self.special.clone(), self.now);
            ChatTemplate::new(template.map_err(|error| error.to_string())?, self.markup.syntax, &added, stops)
        });
        template.as_ref().map(Some).map_err(Error::invalid)
    }

    fn run<T>(&self, call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
        guarded(&self.path, "the tokenizer failed", call)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("path", &self.path).field("special", &self.special).finish_non_exhaustive()
    }
}

fn guarded<T>(path: &Path, what: &str, call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    let outcome = contain_panic(call).and_then(|result| result.map_err(|error| error.to_string()));
    outcome.map_err(|cause| Error::file(path, format!("{what}: {}", printable(&cause))))
}

/// One id or a list of them, as configs give `eos_token_id`.
pub(crate) fn ids_in(value: &Value) -> Vec<u32> {
    let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    values.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}

fn including(mut ids: Vec<u32>, another: Option<u32>) -> Vec<u32> {
    ids.extend(another.filter(|id| !ids.contains(id)));
    ids
}

/// The added tokens by id, from `added_tokens_decoder` or else from the older `added_tokens.json`.
fn listed_tokens(settings: &Value, older: &Value) -> BTreeMap<u64, Value> {
    match settings["added_tokens_decoder"].as_object() {
        Some(tokens) => tokens.iter().filter_map(|(id, token)| Some((id.parse().ok()?, token.clone()))).collect(),
        None => (older.as_object().into_iter().flatten())
            .filter_map(|(text, id)| Some((id.as_u64()?, text.as_str().into())))
            .collect(),
    }
}
