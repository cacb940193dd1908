//! A model with its adapter summed in, as a folder that transformers loads.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use candle_core::{DType, Tensor};
use serde_json::{Value, json};

use super::rounding::{Updates, check_fits};
use crate::atomic;
use crate::checkpoint::{
    Checkpoint, MODEL_SETTINGS, SENTENCE_FILES, TOKENIZER_FILES, stream_tensors, with_image_settings,
};
use crate::error::{Error, Result};
use crate::heads;
use crate::layers::{Kind, Layer};
use crate::model::{NamedLayer, layers};
use crate::network::{Model, Task};
use crate::outputs::{FolderClaim, Handover, Outputs};
use crate::setting::{MODEL, OUT, OVERWRITE};

/// Stands in the folder while its files are replaced, so that an interrupted merge can be told from a user's files.
const UNFINISHED: &str = ".merge.partial";
const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const SHARD_INDEXES: [&str; 2] = ["model.safetensors.index.json", "pytorch_model.bin.index.json"];

/// Writes `model`, with its active adapters summed in, as a folder that transformers loads.
///
/// `checkpoint` is the one that the model was loaded from; it gives the untouched tensors, the config and the
/// tokenizer. Each update is summed in f32 and rounded once, to `dtype`. With none that is the checkpoint's type, or f32
/// if rounding would lose the update. The model is not changed, and only a slice of a tensor at a time is held beside it.
///
/// A head that was tied to the embedding is untied if the adapter makes them differ. The config records that, a grown
/// vocabulary, a classifier's labels and the prompt format, which is also the chat template.
/// `generation_config.json` lists every token that ends generation here, and
/// has the language that a speech adapter was trained on.
///
/// An earlier model in `out` stays whole until this one is. Then its tokenizer files, settings and shard index are
/// replaced or removed.
pub fn save_merged(
    model: &Model,
    checkpoint: &Checkpoint,
    out: impl AsRef<Path>,
    dtype: impl Into<Option<DType>>,
) -> Result<()> {
    let mut outputs = Outputs::default();
    checkpoint.protect(&mut outputs);
    let mut folder = MergeFolder::claim(&outputs, checkpoint, out.as_ref(), true)?;
    let dtype = match dtype.into() {
        None if !Updates::of(model)?.survive(usual_type(checkpoint), None)? => Some(DType::F32),
        dtype => dtype,
    };
    folder.stage(model, checkpoint, dtype).and_then(|_| folder.commit())
}

/// The claimed folder of a merged model.
pub(super) struct MergeFolder(FolderClaim);

impl MergeFolder {
    pub(super) fn claim(outputs: &Outputs, checkpoint: &Checkpoint, out: &Path, overwrite: bool) -> Result<Self> {
        if checkpoint.weight_files().filter_map(Path::parent).any(|folder| crate::outputs::is_same(folder, out)) {
            return Err(Error::file(out, "holds the base model, which would be lost; choose another folder"));
        }
        let claim = outputs.folder(out)?;
        replaced_files().into_iter().try_for_each(|name| claim.check(name))?;
        if claim.holds(crate::adapter::CONFIG_FILE) {
            let why = "holds an adapter, which transformers would apply twice; choose another folder";
            return Err(Error::file(out, why));
        }
        if !(overwrite || claim.is_empty() || claim.holds(UNFINISHED)) {
            return Err(Error::file(out, format!("already exists; pass {OVERWRITE} to replace it, or another {OUT}")));
        }
        Ok(Self(claim))
    }

    /// Writes the model aside, and says where.
    pub(super) fn stage(&mut self, model: &Model, checkpoint: &Checkpoint, dtype: Option<DType>) -> Result<PathBuf> {
        let staged = self.0.stage()?;
        write_merged(model, checkpoint, &staged, dtype).map(|()| staged)
    }

    pub(super) fn commit(self) -> Result<()> {
        self.0.commit(Handover { marker: UNFINISHED, keystones: &[CONFIG], stale: &replaced_files() })
    }
}

fn replaced_files() -> Vec<&'static str> {
    [&[CONFIG, WEIGHTS][..], &SHARD_INDEXES, &SENTENCE_FILES, &TOKENIZER_FILES, &MODEL_SETTINGS].concat()
}

fn write_merged(model: &Model, checkpoint: &Checkpoint, out: &Path, dtype: Option<DType>) -> Result<()> {
    if checkpoint.gguf_file().is_some() {
        let fix = format!("pass the original model with {MODEL}, or write another GGUF file with `lora export`");
        return Err(
            checkpoint.error(format!("is a GGUF file, which lacks what a folder for transformers needs; {fix}"))
        );
    }
    let stored_names = checkpoint.names().filter(|_| model.facts().keeps_stored_names);
    let stored_names = BTreeMap::from_iter(stored_names.map(|name| ((model.facts().tensor_name)(name), name)));
    let checkpoint = checkpoint.renamed(model.facts().tensor_name)?;
    let float_type = dtype.unwrap_or_else(|| usual_type(&checkpoint));
    if !matches!(float_type, DType::F32 | DType::F16 | DType::BF16) {
        return Err(Error::invalid(format!("cannot save a model in {}; choose f32, f16 or bf16", float_type.as_str())));
    }

    let layers = layers(model)?;
    let untied = untied_layers(model, &layers);
    // In T5, the setting that unties a head also changes its scale.
    let can_untie = !matches!(model.task(), Task::TextToText(_));
    let stay_tied = |one: &Layer, other: &Layer| one.stays_tied_to(other) || other.stays_tied_to(one);
    let shares_weight = |named: &NamedLayer| {
        layers
            .iter()
            .any(|it| it.path != named.path && it.layer.is_tied_to(&named.layer) && !stay_tied(&it.layer, &named.layer))
    };
    if let Some(named) = layers.iter().find(|it| !can_untie && it.layer.is_changed() && shares_weight(it)) {
        let why = "shares its weight with another layer, which this architecture cannot part";
        return Err(Error::invalid(format!("the adapter changes {}, which {why}; use it unmerged", named.path)));
    }
    let mut tensors: BTreeMap<String, Planned<'_>> = BTreeMap::new();
    for name in checkpoint.names() {
        if let (Some(shape), Some(stored)) = (checkpoint.shape(name), checkpoint.dtype(name)) {
            let dtype = dtype.filter(|_| stored.is_float()).unwrap_or(stored);
            tensors.insert(name.to_owned(), Planned { origin: Origin::Checkpoint, dtype, shape: shape.to_vec() });
        }
    }
    let is_used = |named: &&NamedLayer| !model.facts().conventions.unused.contains(&named.path);
    for named in layers.iter().filter(is_used) {
        let is_own_head = named.head && !model.labels().is_empty();
        let is_implied = named.layer.active_parts().any(|part| part.role.follows.is_some())
            && checkpoint.shape(&named.parameter()).is_none();
        if (named.layer.is_changed() && !is_implied) || is_own_head || untied.contains(&named.path.as_str()) {
            tensors.extend(plan_layer(model, &checkpoint, named, float_type)?);
        }
    }
    let config = merged_config(model, &checkpoint, float_type, !untied.is_empty());
    let further = heads::further_files(model, &checkpoint)?;
    let copies = TOKENIZER_FILES.into_iter().chain(MODEL_SETTINGS);
    let of_processor = model.usage()?.processor_settings;
    let copy = |name| {
        with_image_settings(&checkpoint, name, &of_processor)?.map_or_else(|| checkpoint.bytes(name), |it| Ok(Some(it)))
    };
    let copies: Vec<_> = copies.map(|name| Ok((name, copy(name)?))).collect::<Result<_>>()?;

    #[cfg(feature = "text")]
    let generation = generation_config(model, &checkpoint)?;
    #[cfg(feature = "text")]
    let copies = with_format(copies, model, &checkpoint)?;

    let (names, written) = (Vec::from_iter(tensors.keys()), |name| stored_names.get(name).copied());
    let layout: Vec<_> =
        tensors.iter().map(|(name, plan)| (written(name).unwrap_or(name), plan.dtype, &plan.shape[..])).collect();
    stream_tensors(&out.join(WEIGHTS), &layout, &[("format", "pt")], |index, write| {
        let (name, plan) = (names[index], &tensors[names[index]]);
        plan.origin.slices(&checkpoint, name, &mut |slice| {
            // Some checkpoints store the huge number with which their attention is masked.
            if slice.rank() > 0 {
                check_fits(name, slice, plan.dtype)?;
            }
            write(slice)
        })
    })?;
    for (name, bytes) in copies {
        bytes.map_or(Ok(()), |bytes| atomic::write(&out.join(name), bytes))?;
    }
    #[cfg(feature = "text")]
    if let Some(generation) = generation {
        atomic::write(&out.join("generation_config.json"), format!("{generation:#}\n"))?;
    }
    further.into_iter().try_for_each(|(name, bytes)| atomic::write(&out.join(name), bytes))?;
    atomic::write(&out.join(CONFIG), format!("{config:#}\n"))
}

#[cfg(feature = "text")]
type Files<'a> = Vec<(&'a str, Option<Vec<u8>>)>;

/// The tokenizer's files, with the prompt format as a chat template.
#[cfg(feature = "text")]
fn with_format<'a>(mut files: Files<'a>, model: &Model, checkpoint: &Checkpoint) -> Result<Files<'a>> {
    use crate::checkpoint::{TEMPLATE_FILE, TOOL_TEMPLATE};
    use crate::format::{Reader, exported_templates};

    let tokenizer =
        crate::tokenizer::Tokenizer::from_checkpoint(checkpoint)?.filter(|_| matches!(model.task(), Task::CausalLm(_)));
    let exported = tokenizer.map(|it| exported_templates(&model.usage()?, &it, Reader::Transformers)).transpose()?;
    let Some((usual, for_tools)) = exported.flatten() else { return Ok(files) };
    for (name, bytes) in &mut files {
        match *name {
            TEMPLATE_FILE => *bytes = Some(usual.clone().into()),
            TOOL_TEMPLATE => *bytes = for_tools.clone().map(Into::into),
            "chat_template.json" => *bytes = None,
            // Some programs look there first.
            "tokenizer_config.json" if let Some(Value::Object(mut settings)) = checkpoint.json(name)? => {
                settings.shift_remove("chat_template");
                *bytes = Some(format!("{:#}\n", Value::Object(settings)).into());
            }
            _ => {}
        }
    }
    Ok(files)
}

/// The settings under which transformers generates as this crate does, unless the checkpoint's own do that.
#[cfg(feature = "text")]
fn generation_config(model: &Model, checkpoint: &Checkpoint) -> Result<Option<Value>> {
    if model.task().decoder().is_none() {
        return Ok(None);
    }
    let of_config = || {
        let setting = |key| Some((key, checkpoint.config()?.get(key)?.clone()));
        let keys = ["bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"];
        keys.into_iter().filter_map(setting).collect()
    };
    let mut settings = checkpoint.json("generation_config.json")?.filter(Value::is_object).unwrap_or_else(of_config);
    if model.task().has_encoder() {
        // transformers refuses a language for a model of English alone.
        let is_multilingual = settings["is_multilingual"] != false;
        let language = model.usage()?.language;
        let is_choice = |code: &String| is_multilingual && (code != "en" || settings["lang_to_id"].is_object());
        let Some(language) = language.filter(is_choice) else { return Ok(None) };
        (settings["language"], settings["task"]) = (json!(language), json!("transcribe"));
        // The older way to say both.
        settings["forced_decoder_ids"] = Value::Null;
    } else {
        let Some(tokenizer) = crate::tokenizer::Tokenizer::from_checkpoint(checkpoint)? else { return Ok(None) };
        let stops = tokenizer.stop_tokens(true).or_else(|_| tokenizer.stop_tokens(false))?;
        if stops.is_empty() || crate::tokenizer::ids_in(&settings["eos_token_id"]) == stops {
            return Ok(None);
        }
        settings["eos_token_id"] = json!(stops);
    }
    // With this mark, transformers makes the settings anew from config.json.
    settings.as_object_mut().map(|settings| settings.shift_remove("_from_model_config"));
    Ok(Some(settings))
}

struct Planned<'a> {
    origin: Origin<'a>,
    dtype: DType,
    shape: Vec<usize>,
}

enum Origin<'a> {
    Checkpoint,
    Weight(&'a Layer),
    Transposed(&'a Layer),
    /// `[experts, outputs, inputs]`.
    Stacked(&'a Layer),
    Bias(&'a Layer),
    Piece {
        layer: &'a Layer,
        expert: usize,
        piece: usize,
    },
}

impl Origin<'_> {
    /// Gives `take` the tensor, whole or some rows at a time.
    fn slices(&self, checkpoint: &Checkpoint, name: &str, take: &mut dyn FnMut(&Tensor) -> Result<()>) -> Result<()> {
        match self {
            Self::Checkpoint => checkpoint.tensor_slices(name, take),
            Self::Weight(layer) => layer.merged_slices()?.try_for_each(|slice| take(&slice?)),
            Self::Transposed(layer) => take(&layer.merged_f32()?.weight.t()?.contiguous()?),
            Self::Stacked(layer) => layer.merged_slices()?.try_for_each(|expert| take(&expert?.unsqueeze(0)?)),
            Self::Piece { layer, expert, piece } => take(&layer.merged_piece(*expert, *piece)?),
            Self::Bias(layer) => {
                take(&layer.merged_bias()?.ok_or_else(|| checkpoint.tensor_error(name, "is missing"))?)
            }
        }
    }
}

/// The type of the largest floating-point tensor.
pub(super) fn usual_type(checkpoint: &Checkpoint) -> DType {
    let floats = checkpoint.names().filter(|name| checkpoint.dtype(name).is_some_and(|dtype| dtype.is_float()));
    let largest = floats.max_by_key(|name| checkpoint.shape(name).map(|shape| shape.iter().product::<usize>()));
    largest.and_then(|name| checkpoint.dtype(name)).unwrap_or(DType::F32)
}

/// The paths of a head and an embedding that share a weight, if the adapter makes them differ.
fn untied_layers<'a>(model: &Model, layers: &'a [NamedLayer]) -> Vec<&'a str> {
    let heads = layers.iter().filter(|named| named.head && model.labels().is_empty());
    let tables = layers.iter().filter(|named| matches!(named.layer.kind(), Kind::Embedding));
    let pairs = heads.flat_map(|head| tables.clone().map(move |table| [head, table]));
    pairs
        .filter(|[head, table]| head.layer.is_tied_to(&table.layer))
        .filter(|[head, table]| !head.layer.stays_tied_to(&table.layer))
        .flatten()
        .map(|named| named.path.as_str())
        .collect()
}

fn plan_layer<'a>(
    model: &Model,
    checkpoint: &Checkpoint,
    named: &'a NamedLayer,
    dtype: DType,
) -> Result<Vec<(String, Planned<'a>)>> {
    let NamedLayer { path, aliases, layer, .. } = named;
    if !layer.base().weight.dtype().is_float() {
        return Err(Error::invalid(format!(
            "{path} is quantised, and merging would keep that loss; load the model and the adapter without quantisation"
        )));
    }
    if layer.kind().is_experts() {
        return Ok(plan_experts(checkpoint, named, dtype));
    }
    let is_stored = |spelling: &&String| checkpoint.shape(&format!("{spelling}.weight")).is_some();
    let stored = std::iter::once(path).chain(aliases).find(is_stored);
    if stored.is_none() && !named.head {
        return Err(checkpoint.error(format!("has no tensor for the layer {path}; if that shares another's, as T5's embeddings do, use the adapter unmerged")));
    }
    let stored = stored.unwrap_or(path);

    let name = format!("{stored}.weight");
    let transposed = matches!(layer.kind(), Kind::Linear) && (model.facts().transposed)(&name);
    let mut shape = layer.dims();
    if transposed {
        shape.reverse();
    }
    let origin = if transposed { Origin::Transposed(layer) } else { Origin::Weight(layer) };
    let mut planned = vec![(name, Planned { origin, dtype, shape })];
    if let Some(bias) = layer.bias().filter(|_| layer.base().bias.is_some()) {
        let shape = bias.dims().to_vec();
        planned.push((format!("{stored}.bias"), Planned { origin: Origin::Bias(layer), dtype, shape }));
    } else if layer.bias().is_some() || layer.factors().iter().any(|factors| factors.bias.is_some()) {
        return Err(Error::invalid(format!(
            "the adapter gives {path} a bias (lora_bias), which this architecture has no place for; use it unmerged"
        )));
    }
    Ok(planned)
}

/// In one tensor or piece by piece, as the checkpoint has them.
fn plan_experts<'a>(checkpoint: &Checkpoint, named: &'a NamedLayer, dtype: DType) -> Vec<(String, Planned<'a>)> {
    let (layer, kind) = (&named.layer, named.layer.kind());
    let pieces = (0..kind.experts()).flat_map(|expert| (0..kind.pieces().len()).map(move |piece| (expert, piece)));
    let pieces = pieces.map(|(expert, piece)| {
        (format!("{}.{expert}.{}.weight", named.parent(), kind.pieces()[piece]), Origin::Piece { layer, expert, piece })
    });
    let planned =
        |(name, origin): (String, _)| Some((Planned { origin, dtype, shape: checkpoint.shape(&name)?.to_vec() }, name));
    let all = pieces.chain([(named.path.clone(), Origin::Stacked(layer))]);
    all.filter_map(planned).map(|(plan, name)| (name, plan)).collect()
}

fn merged_config(model: &Model, checkpoint: &Checkpoint, dtype: DType, untied: bool) -> Value {
    let mut config = checkpoint.config().and_then(Value::as_object).cloned().unwrap_or_default();
    let dtype = match dtype {
        DType::F16 => "float16",
        DType::BF16 => "bfloat16",
        _ => "float32",
    };
    // transformers 4 reads the first, and 5 the second.
    config.extend(["torch_dtype", "dtype"].map(|key| (key.to_owned(), json!(dtype))));
    let mut text = config.get("text_config").and_then(Value::as_object).cloned();
    if untied {
        text.iter_mut()
            .chain([&mut config])
            .for_each(|it| drop(it.insert("tie_word_embeddings".to_owned(), json!(false))));
    }
    if let Some(vocab_size) = model.vocab_size() {
        // Further tables with a row for each token have grown too.
        let section = text.as_mut().unwrap_or(&mut config);
        let old = section.insert("vocab_size".to_owned(), json!(vocab_size));
        let alike =
            section.iter_mut().filter(|(key, size)| key.starts_with("vocab_size") && Some(&**size) == old.as_ref());
        alike.for_each(|(_, size)| *size = json!(vocab_size));
    }
    config.extend(text.map(|text| ("text_config".to_owned(), Value::Object(text))));
    heads::record_in_config(model, &model.usage().unwrap_or_default(), &mut config);
    Value::Object(config)
}
