//! Opens a model with the linked architectures, and says which settings will have no effect on it.

use std::path::Path;

use crate::checkpoint::{Checkpoint, LoadOptions};
use crate::error::Result;
use crate::model::layers;
use crate::network::Model;
use crate::open::ModelFiles;
use crate::ops::{Precision, Quantization};
use crate::registry::ArchRegistry;
use crate::setting::{BASE_DROPOUT, CHAT_TEMPLATE, PRECISION, QUANTIZE};
use crate::tasks::Dataset;
use crate::terminal::size;
use crate::train::memory;

pub(crate) type Warn<'a> = &'a dyn Fn(&str);

/// Refuses what no linked architecture can load before its weights are fetched.
pub(crate) fn open(model: Option<&Path>, adapter: Option<&Path>, chat_template: Option<&Path>) -> Result<ModelFiles> {
    let files = ModelFiles::open_for(Some(&ArchRegistry::linked()?), model, adapter)?;
    chat_template.into_iter().try_fold(files, ModelFiles::with_chat_template)
}

/// Loads the model in one of the ways in which `files` do.
pub(crate) fn load_by(
    files: &ModelFiles,
    options: LoadOptions,
    warn: Warn<'_>,
    way: impl FnOnce(&ArchRegistry, LoadOptions) -> Result<Model>,
) -> Result<Model> {
    warn_unless_it_fits(&files.checkpoint, &options, warn);
    if options.precision == Precision::Fast && !(options.device.is_cpu() && options.dtype == candle_core::DType::F32) {
        warn(&format!("{PRECISION} fast has no effect: it is for f32 arithmetic on the CPU"));
    }
    let (is_quantized, wants_dropout) = (options.quantization.is_some(), options.base_dropout);
    let model = way(&ArchRegistry::linked()?, options)?;
    if wants_dropout && !model.facts().has_dropout {
        warn(&format!("{BASE_DROPOUT} has no effect: this model's config asks for no dropout"));
    }
    let is_stored_so = |name| matches!(files.checkpoint.storage(name), Some((Some(_), _)));
    if is_quantized && files.checkpoint.names().any(is_stored_so) {
        warn(&format!("{QUANTIZE} has no effect on the weights that the GGUF file has quantised already"));
    } else if is_quantized && !layers(&model)?.iter().any(|named| named.layer.is_quantized()) {
        warn(&format!("{QUANTIZE} has no effect: no linear layer's input size is a multiple of the block size"));
    }
    Ok(model)
}

/// Loading a model that does not fit gets the process killed with no word of why, so this comes first.
fn warn_unless_it_fits(checkpoint: &Checkpoint, options: &LoadOptions, warn: Warn<'_>) {
    let needed = memory::bytes_to_load(checkpoint, options.quantization);
    if let Some(available) = memory::available().filter(|&available| options.device.is_cpu() && needed > available) {
        let least = memory::bytes_to_load(checkpoint, Some(Quantization::Q4_0));
        let advice = match least < available {
            true => format!("{QUANTIZE} q4_0 would bring them to about {}", size(least)),
            false => "choose a smaller model".to_owned(),
        };
        warn(&format!("the weights take {} and only {} is available; {advice}", size(needed), size(available)));
    }
}

/// What reading these data sets dropped, changed or guessed.
pub(crate) fn data_warnings(datasets: &[&Dataset], has_own_template: bool) -> Vec<String> {
    let mut warnings: Vec<String> = Vec::new();
    for warning in datasets.iter().flat_map(|dataset| dataset.warnings()) {
        warnings.extend((!warnings.contains(warning)).then(|| warning.clone()));
    }
    if has_own_template && !datasets.iter().any(|dataset| dataset.has_chats()) {
        warnings.push(format!("{CHAT_TEMPLATE} has no effect on these records, none of which is a chat"));
    }
    warnings
}
