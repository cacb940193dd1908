//! How a checkpoint turns its encoder's states into an embedding, as sentence-transformers saves that.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use serde::Deserialize;
use serde_json::Value;

use super::dense::{self, Dense};
use crate::checkpoint::{Checkpoint, SENTENCE_FILES};
use crate::error::{Error, Result};
use crate::setting::PROMPT_NAME;
use crate::terminal::{listed, quoted};

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
pub(crate) enum Pooling {
    #[serde(rename = "cls")]
    First,
    #[serde(rename = "max")]
    Max,
    #[serde(rename = "mean")]
    Mean,
    #[serde(rename = "mean_sqrt_len_tokens")]
    SumByRoot,
    #[serde(rename = "weightedmean")]
    WeightedMean,
    #[serde(rename = "lasttoken")]
    Last,
}

/// Older files have a switch for each, and join the results in this order.
const SWITCHES: [(&str, Pooling); 6] = [
    ("cls_token", Pooling::First),
    ("max_tokens", Pooling::Max),
    ("mean_tokens", Pooling::Mean),
    ("mean_sqrt_len_tokens", Pooling::SumByRoot),
    ("weightedmean_tokens", Pooling::WeightedMean),
    ("lasttoken", Pooling::Last),
];

#[derive(Debug, Clone, Default)]
pub(crate) struct Recipe {
    pub(crate) poolings: Vec<Pooling>,
    pub(crate) dense_folders: Vec<String>,
    /// Empty until they are [read](Self::with_dense).
    pub(crate) dense: Vec<Dense>,
    pub(crate) pools_prompt: bool,
    pub(crate) normalises: bool,
    pub(crate) lowercases: bool,
    /// Whether a text is a user's message in the chat template, and its prompt the system's.
    pub(crate) is_chat: bool,
    pub(crate) max_len: Option<usize>,
    /// Its `truncate_dim`.
    pub(crate) kept_dimensions: Option<NonZeroUsize>,
    pub(crate) prompts: BTreeMap<String, String>,
    pub(crate) default_prompt: Option<String>,
    /// Those that it was read from, and none if it is only the default.
    pub(crate) files: Vec<String>,
}

impl Recipe {
    pub(crate) fn read(checkpoint: &Checkpoint) -> Result<Self> {
        let mut recipe = Self { poolings: vec![Pooling::Mean], pools_prompt: true, ..Self::default() };
        let refusal = |name: &str, why: String| checkpoint.error(format!("its {name} {why}"));
        let [of_modules, of_encoder, of_model] = SENTENCE_FILES;
        let Some(modules) = checkpoint.json(of_modules)? else {
            return Ok(Self {
                poolings: vec![if is_decoder(checkpoint) { Pooling::Last } else { Pooling::Mean }],
                ..recipe
            });
        };
        recipe.files = SENTENCE_FILES.map(str::to_owned).into();
        let kind = |module: &Value| module["type"].as_str().and_then(|it| it.rsplit('.').next()).map(str::to_owned);
        let kinds = Vec::from_iter(modules.as_array().into_iter().flatten().map(|it| kind(it).unwrap_or_default()));
        recipe.normalises = kinds.last().is_some_and(|kind| kind == "Normalize");
        let further = kinds.get(2..kinds.len() - usize::from(recipe.normalises));
        let is_known = further
            .is_some_and(|further| kinds[..2] == ["Transformer", "Pooling"] && further.iter().all(|it| it == "Dense"));
        if !is_known || modules[0]["path"] != "" {
            let supported =
                "only a Transformer in the folder itself, Pooling, any Dense and then Normalize are supported";
            return Err(refusal(of_modules, format!("lists {}, but {supported}", listed(&kinds))));
        }
        let folder_of = |index: usize| modules[index]["path"].as_str().unwrap_or_default().to_owned();
        recipe.dense_folders = (2..kinds.len() - usize::from(recipe.normalises)).map(folder_of).collect();
        let weights =
            recipe.dense_folders.iter().flat_map(|folder| dense::WEIGHT_FILES.map(|name| format!("{folder}/{name}")));
        recipe.files.extend(weights);
        let config_of = |module: &Value| Some(format!("{}/config.json", module["path"].as_str()?));
        let name = config_of(&modules[1]).unwrap_or_default();
        let pooling =
            checkpoint.json(&name)?.ok_or_else(|| refusal(&name, "is missing; copy that folder too".into()))?;
        recipe
            .files
            .extend([name.clone()].into_iter().chain((2..kinds.len()).filter_map(|index| config_of(&modules[index]))));
        let poolings = match &pooling["pooling_mode"] {
            Value::Null => Ok(SWITCHES
                .iter()
                .filter(|it| pooling[format!("pooling_mode_{}", it.0)] == true)
                .map(|it| it.1)
                .collect()),
            several @ Value::Array(_) => Vec::deserialize(several),
            one => Pooling::deserialize(one).map(|it| vec![it]),
        };
        recipe.poolings = poolings.map_err(|cause| refusal(&name, format!("has an unknown pooling_mode: {cause}")))?;
        recipe.poolings.extend(recipe.poolings.is_empty().then_some(Pooling::Mean));
        recipe.pools_prompt = pooling["include_prompt"] != false;

        let json = |name| checkpoint.json(name).map(Option::unwrap_or_default);
        let (encoder, model, tokenizer) = (json(of_encoder)?, json(of_model)?, json("tokenizer_config.json")?);
        recipe.lowercases = encoder["do_lower_case"] == true;
        recipe.is_chat = !encoder["modality_config"]["message"].is_null();
        if encoder["processing_kwargs"].as_object().is_some_and(|it| !it.is_empty()) {
            return Err(refusal(of_encoder, "has processing_kwargs, which are not supported".to_owned()));
        }
        if recipe.is_chat && !recipe.pools_prompt {
            return Err(refusal(&name, "leaves the prompt out of a chat, which is not supported".to_owned()));
        }
        recipe.max_len =
            encoder["max_seq_length"].as_u64().or(tokenizer["model_max_length"].as_u64()).map(|it| it as usize);
        recipe.prompts = Option::deserialize(&model["prompts"])
            .map_err(|cause| refusal(of_model, format!("has prompts that are not texts by name: {cause}")))?
            .unwrap_or_default();
        recipe.kept_dimensions = Option::deserialize(&model["truncate_dim"])
            .map_err(|cause| refusal(of_model, format!("has a truncate_dim that is no size: {cause}")))?;
        recipe.default_prompt = model["default_prompt_name"].as_str().map(str::to_owned);
        Ok(recipe)
    }

    pub(crate) fn with_dense(self, checkpoint: &Checkpoint) -> Result<Self> {
        let dense = self.dense_folders.iter().map(|folder| Dense::read(checkpoint, folder)).collect::<Result<_>>()?;
        Ok(Self { dense, ..self })
    }

    /// The prompt of this name, or else the default one.
    pub(crate) fn prompt(&self, name: Option<&str>) -> Result<&str> {
        let Some(name) = name.or(self.default_prompt.as_deref()) else { return Ok("") };
        let unknown = || format!("this model has no prompt {} (it has {})", quoted(name), listed(self.prompts.keys()));
        self.prompts.get(name).map(String::as_str).ok_or_else(|| Error::invalid(unknown()))
    }

    /// The prompts of a query and of a passage.
    pub(crate) fn prompts_by_role(&self) -> Result<[&str; 2]> {
        let first = |names: &[&'static str]| {
            names.iter().copied().find(|it| self.prompts.get(*it).is_some_and(|it| !it.is_empty()))
        };
        Ok([self.prompt(first(&["query"]))?, self.prompt(first(&["document", "passage", "corpus"]))?])
    }

    /// `takes_default` says whether the texts get the default prompt.
    pub(crate) fn warnings(&self, takes_default: bool) -> Vec<String> {
        let named = Vec::from_iter(self.prompts.iter().filter(|(_, text)| !text.is_empty()).map(|(name, _)| name));
        let is_bare = takes_default && self.default_prompt.is_none() && !named.is_empty();
        let usual =
            if self.poolings == [Pooling::Last] { "the state of its last token" } else { "the mean of its tokens" };
        let warnings = [
            (self.files.is_empty(), format!("this checkpoint has no modules.json, so a text's embedding is {usual}")),
            (
                is_bare,
                format!(
                    "no prompt is put before the texts, though the model has {}; {PROMPT_NAME} picks one",
                    listed(named)
                ),
            ),
        ];
        warnings.into_iter().filter(|(applies, _)| *applies).map(|(_, warning)| warning).collect()
    }
}

/// As sentence-transformers tells it. Only the last token of such a model has seen all of a text.
fn is_decoder(checkpoint: &Checkpoint) -> bool {
    let class = checkpoint.config().and_then(|config| config["architectures"][0].as_str());
    class.is_some_and(|class| class.ends_with("ForCausalLM")) || checkpoint.gguf_architecture().is_some()
}
