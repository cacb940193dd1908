//! `lora extract`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Written;
use super::changes::{Change, Changes};
use super::difference::{Checkpoints, Side};
use super::folder::AdapterFolder;
use crate::adapter::{self, Section, public_name};
use crate::checkpoint::{Checkpoint, LoadOptions, TOKENIZER_FILES};
use crate::config::{BiasMode, LoraConfig, TokenPlace, USUAL_ALPHA};
use crate::error::{Error, Result};
use crate::layers::{Adapter, Part, Role, Slot};
use crate::model::{DEFAULT_ADAPTER, Snapshot, link_tied, roles};
use crate::network::Model;
use crate::open::ModelFiles;
use crate::outputs::Outputs;
use crate::registry::ArchRegistry;
use crate::setting::{FROM, MODEL};
use crate::terminal::{listed, warn};

/// The starts of the settings that change what a model computes and show in no tensor's shape.
const UNSEEN_SETTINGS: [&str; 7] =
    ["rope_", "hidden_act", "rms_norm_eps", "layer_norm_eps", "num_attention_heads", "num_hidden_layers", "n_layer"];

/// The adapter that brings a base nearest to a fine-tuned copy of it.
///
/// Each layer that differs gets the best update of the rank. Norms, biases, a classifier's head and single rows of
/// tokens are kept exactly.
#[derive(Debug, Clone)]
#[must_use = "an extraction does nothing until `save` is called"]
pub struct Extraction {
    base: PathBuf,
    tuned: PathBuf,
    rank: usize,
    overwrite: bool,
}

impl Extraction {
    /// Each model is a hub id, a folder or a weights file, of an architecture that is linked into the program.
    pub fn new(base: impl AsRef<Path>, tuned: impl AsRef<Path>, rank: usize) -> Self {
        Self { base: base.as_ref().to_owned(), tuned: tuned.as_ref().to_owned(), rank, overwrite: false }
    }

    /// Whether an adapter in the folder may be replaced.
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self { overwrite, ..self }
    }

    /// Writes it to the folder `out`, with the tuned model's tokenizer if that is not the base's.
    pub fn save(&self, out: impl AsRef<Path>) -> Result<Written> {
        let config = LoraConfig::new(self.rank, USUAL_ALPHA, None);
        config.validate()?;
        let (registry, mut outputs) = (ArchRegistry::linked()?, Outputs::default());
        let [base, tuned] =
            [&self.base, &self.tuned].map(|path| ModelFiles::open_for(Some(&registry), Some(path), None));
        let (base, tuned) = (base?.checkpoint, tuned?.checkpoint);
        [&base, &tuned].into_iter().for_each(|checkpoint| checkpoint.protect(&mut outputs));
        let folder = AdapterFolder::claim(&outputs, out.as_ref(), self.overwrite)?;
        check_alike(&base, &tuned)?;

        let shapes = || LoadOptions { shapes_only: true, ..LoadOptions::default() };
        let mut model = registry.load(&tuned, &shapes())?;
        let mut checkpoints = Checkpoints::new(&base, &tuned, &model)?;
        let mut changes = Changes::find(&model, &mut checkpoints, &config)?;
        if changes.each.iter().all(Option::is_none) && !changes.has_biases {
            return Err(Error::invalid(format!(
                "{FROM} has the same layers as {MODEL}, so there is nothing to extract"
            )));
        }
        let others = checkpoints.other_changes()?;
        others.iter().for_each(|(_, squares)| changes.energy.add(*squares, 0.0));
        if !others.is_empty() {
            warn(format_args!("an adapter cannot hold the changes to {}", listed(others.iter().map(|(name, _)| name))));
        }
        attach(&mut model, config.base_model(base.name()), (&changes, &mut checkpoints))?;

        let written = changes.energy.written(self.rank);
        let facts = [
            ("Difference to", public_name(tuned.name())),
            ("Share of the update kept", format!("{:.4}", written.kept)),
        ];
        folder.save(&tokenizer_of(&base, &tuned)?, |staged| {
            adapter::save_active(&model, staged, &[Section::new("Made from", facts)])?;
            ModelFiles::open(Some(&self.base), Some(staged))?.load(&registry, shapes()).map(drop)
        })?;
        Ok(written)
    }
}

fn check_alike(base: &Checkpoint, tuned: &Checkpoint) -> Result<()> {
    if let Some(gguf) = [base, tuned].into_iter().find(|checkpoint| checkpoint.gguf_file().is_some()) {
        return Err(gguf.error("is a GGUF file, whose rounding would hide the difference; pass the original model"));
    }
    let keys = tuned.config().and_then(|config| config.as_object()).into_iter().flatten().map(|(key, _)| key);
    for key in keys.filter(|key| *key == "model_type" || UNSEEN_SETTINGS.iter().any(|start| key.starts_with(start))) {
        if let (Some(own), Some(other)) =
            (tuned.setting::<serde_json::Value>(key)?, base.setting::<serde_json::Value>(key)?)
            && own != other
            && own.as_f64().is_none_or(|own| Some(own) != other.as_f64())
        {
            return Err(tuned
                .setting_error(key, format!("is {own}, and the base's is {other}; no adapter can make up for that")));
        }
    }
    Ok(())
}

/// Gives the model, which has no weights, the adapter that holds `changes`.
fn attach(
    model: &mut Model,
    mut config: LoraConfig,
    (changes, checkpoints): (&Changes, &mut Checkpoints),
) -> Result<()> {
    let mut snapshot = Snapshot::of(model)?;
    let mut adapted = Vec::new();
    for (named, change) in snapshot.layers.iter().zip(&changes.each) {
        match change {
            Some(Change::Factors(_)) => adapted.push((named.path.as_str(), config.rank, config.alpha)),
            Some(Change::Rows(ids, _)) => {
                config.trainable_tokens.push((TokenPlace::Layer(named.path.clone()), ids.clone()))
            }
            Some(Change::Whole) => config.modules_to_save.push(named.path.clone()),
            None => {}
        }
    }
    (config.bias, config.ensure_weight_tying) =
        (if changes.has_biases { BiasMode::All } else { BiasMode::None }, changes.stays_tied);
    snapshot.name_exactly(&mut config, &adapted);
    let adapter = Arc::new(Adapter::new(DEFAULT_ADAPTER, snapshot.completed(&config)));
    adapter.set_usage(&model.facts().usage);

    let mut parts = Vec::new();
    for (position, role) in
        roles(&snapshot.layers, &adapter.config)?.into_iter().enumerate().filter(|(_, role)| *role != Role::default())
    {
        let named = &snapshot.layers[position];
        let mut whole =
            |is_saved: bool, ending| if is_saved { checkpoints.tensor(Side::Tuned, named, ending) } else { Ok(None) };
        let (weight, bias) = (whole(role.trains_weight, "weight")?, whole(role.trains_bias, "bias")?);
        let given = |slot| match (slot, &changes.each[position]) {
            (Slot::A, Some(Change::Factors([a, _]))) => Some(a.clone()),
            (Slot::B, Some(Change::Factors([_, b]))) => Some(b.clone()),
            (Slot::Tokens, Some(Change::Rows(_, rows))) => Some(rows.clone()),
            (Slot::Weight, _) => weight.clone(),
            (Slot::Bias, _) => bias.clone(),
            _ => None,
        };
        parts.push((
            position,
            Part::new(&named.layer, &named.path, &adapter, role, given).map_err(|error| named.blame(error))?,
        ));
    }
    for (position, part) in link_tied(&snapshot.layers, parts)? {
        snapshot.layers[position].add(part);
    }
    snapshot.activate(&[(DEFAULT_ADAPTER, 1.0)]).and_then(|()| snapshot.commit(model))
}

/// All of the tuned model's files, if any is not the base's.
fn tokenizer_of(base: &Checkpoint, tuned: &Checkpoint) -> Result<Vec<(&'static str, Vec<u8>)>> {
    let (mut files, mut differs) = (Vec::new(), false);
    for name in TOKENIZER_FILES {
        let Some(bytes) = tuned.bytes(name)? else { continue };
        differs |= base.bytes(name)?.as_ref() != Some(&bytes);
        files.push((name, bytes));
    }
    Ok(if differs { files } else { Vec::new() })
}
