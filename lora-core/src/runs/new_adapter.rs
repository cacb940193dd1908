//! The adapter that a run makes, unless it starts from one.

use crate::config::{LoraConfig, USUAL_ALPHA};
use crate::error::{Error, Result};
use crate::setting::{ADAPTER, ADD_TOKENS, ALPHA, DORA, DROPOUT, RANK, RSLORA, TARGET, settings};

const DEFAULT_RANK: usize = 16;

// The trainer records the config of the adapter itself.
settings! {
    pub(super) struct NewAdapter, set by NewAdapter [] {}

    "New adapter" {
        /// The rank of each layer's update. An `adapter` keeps its own, and all of these. Default: 16.
        rank() "RANK": Option<usize> = None, [MayChange, Follows(&["adapter"])];
        /// The update is scaled by alpha / rank. Default: 32, whatever the rank.
        alpha() "ALPHA": Option<f64> = None, [MayChange, Follows(&["adapter", "rank"])];
        /// Dropout on the adapter's input. Default: 0.
        dropout() "SHARE": Option<f32> = None, [MayChange, Follows(&["adapter"])];
        /// The layers to adapt: all-linear, or names such as q_proj,v_proj. Default: the architecture's choice.
        target() "NAMES": Vec<String> = Vec::new(), [MayChange, Commas];
        /// Make each of these one token, and train its rows in the embedding and the head, such as '<|user|>,<|end|>'.
        add_tokens() "TOKENS": Vec<String> = Vec::new(), [MayChange, Commas, AnyText];
        /// Also train each output's magnitude (DoRA).
        dora() "": bool = false, [MayChange];
        /// Scale by alpha / sqrt(rank) (rsLoRA).
        rslora() "": bool = false, [MayChange];
    }
}

impl NewAdapter {
    pub(super) fn config(&self) -> LoraConfig {
        let rank = self.rank.unwrap_or(DEFAULT_RANK);
        let config = LoraConfig::new(rank, self.alpha.unwrap_or(USUAL_ALPHA), self.dropout);
        let config = config.dora(self.dora).rslora(self.rslora);
        if self.target.is_empty() { config } else { config.targets(self.target.iter().map(|name| name.trim())) }
    }

    pub(super) fn with_defaults(&self) -> Self {
        let LoraConfig { rank, alpha, dropout, .. } = self.config();
        Self { rank: Some(rank), alpha: Some(alpha), dropout: dropout.or(Some(0.0)), ..self.clone() }
    }

    /// A setting that contradicts a loaded adapter would have no effect, so it is an error.
    pub(super) fn check_against(&self, loaded: &LoraConfig, tokens: &[u32]) -> Result<()> {
        let refusal = |which: String| Error::setting(ADAPTER, format!("is trained with its own config, which {which}"));
        if !tokens.iter().all(|id| loaded.trainable_tokens.iter().any(|(_, ids)| ids.contains(id))) {
            return Err(refusal(format!("lacks these tokens; leave out {ADD_TOKENS}, or merge it first")));
        }
        let shown = |config: &LoraConfig, key: &str| match config.to_json()[key].take() {
            serde_json::Value::Array(names) => {
                let names = std::collections::BTreeSet::from_iter(names.iter().filter_map(|name| name.as_str()));
                Vec::from_iter(names).join(",")
            }
            other => other.to_string().replace('"', ""),
        };
        let each = [
            (RANK, self.rank.is_some(), "r"),
            (ALPHA, self.alpha.is_some(), "lora_alpha"),
            (DROPOUT, self.dropout.is_some(), "lora_dropout"),
            (DORA, self.dora, "use_dora"),
            (RSLORA, self.rslora, "use_rslora"),
            (TARGET, !self.target.is_empty(), "target_modules"),
        ];
        match each.into_iter().find(|&(_, is_given, key)| is_given && shown(&self.config(), key) != shown(loaded, key))
        {
            Some((setting, _, key)) => Err(refusal(format!("has {key} = {}; leave out {setting}", shown(loaded, key)))),
            None => Ok(()),
        }
    }
}
