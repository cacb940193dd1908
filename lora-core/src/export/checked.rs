//! Writes a model aside, reads it back, and only then puts it in its place.

use std::path::{Path, PathBuf};

use candle_core::DType;

use super::gguf::{GgufType, Projector, write_gguf, write_gguf_adapter};
use super::merged::{MergeFolder, usual_type};
use super::rounding::Updates;
use super::{Agreement, Reference};
use crate::checkpoint::LoadOptions;
use crate::error::{Error, Result};
use crate::format::modelfile;
use crate::network::Model;
use crate::open::ModelFiles;
use crate::ops::Quantization;
use crate::outputs::Outputs;
use crate::registry::ArchRegistry;
use crate::setting::{ADAPTER_ONLY, OLLAMA};
use crate::tokenizer::Tokenizer;

/// A type that nobody chose must keep this much of the adapter's effect, or f32 takes its place.
const KEPT_BY_DEFAULT: f64 = 0.95;
/// With less, the written model is hardly nearer to the adapted one than to the base.
const LEAST_KEPT: f64 = 0.5;

/// A model's files, and the way to load them. A second try loads them again, so only one model is ever in memory.
pub(crate) struct Original<'a> {
    pub(crate) files: &'a ModelFiles,
    pub(crate) registry: &'a ArchRegistry,
    pub(crate) load: &'a dyn Fn() -> Result<Model>,
}

/// What was written.
pub(crate) struct Written {
    pub(crate) dtype: &'static str,
    /// The smaller type that was passed over, since it could not hold these weights or their update.
    pub(crate) instead_of: Option<&'static str>,
    /// `None` for GGUF of an architecture that reads no such files.
    pub(crate) agreement: Option<Agreement>,
    /// The smallest type that keeps the update, if the chosen one has lost it.
    pub(crate) better: Option<&'static str>,
    pub(crate) modelfile: Option<PathBuf>,
    pub(crate) projector: Option<PathBuf>,
    /// Whether the model sees, but what was written does not.
    pub(crate) lacks_projector: bool,
}

/// What to export.
pub(crate) struct GgufExport<'a> {
    pub(crate) out: &'a Path,
    pub(crate) dtype: Option<GgufType>,
    pub(crate) adapter_only: bool,
    pub(crate) ollama: bool,
    pub(crate) overwrite: bool,
}

impl Original<'_> {
    /// Writes a folder for transformers. With no `dtype` that is the checkpoint's, or f32 if that loses the update.
    pub(crate) fn merge(&self, out: &Path, dtype: Option<DType>, overwrite: bool) -> Result<Written> {
        let (checkpoint, mut outputs) = (&self.files.checkpoint, Outputs::default());
        self.files.protect(&mut outputs);
        let mut folder = MergeFolder::claim(&outputs, checkpoint, out, overwrite)?;
        let model = (self.load)()?;
        let (updates, stored) = (Updates::of(&model)?, usual_type(checkpoint));
        let mut write = |model: Model, dtype: Option<DType>| {
            let staged = folder.stage(&model, checkpoint, dtype)?;
            self.read_back(model, &staged).map(Some)
        };
        let (agreement, is_widened) = match dtype {
            None if stored != DType::F32 => {
                let is_promising = updates.survive(stored, None)?;
                self.or_in_f32(model, is_promising, |model, is_wide| write(model, is_wide.then_some(DType::F32)))?
            }
            _ => (write(model, dtype)?, false),
        };
        let written = if is_widened { DType::F32 } else { dtype.unwrap_or(stored) };
        let finer = if written == DType::BF16 { &[("f16", None)][..] } else { &[] };
        let better = better_type(agreement.filter(|_| written != DType::F32), &updates, finer)?;
        folder.commit()?;
        let instead_of = is_widened.then(|| stored.as_str());
        Ok(Written {
            dtype: written.as_str(),
            instead_of,
            agreement,
            better,
            modelfile: None,
            projector: None,
            lacks_projector: false,
        })
    }

    /// Writes GGUF. With no `dtype` that is f16, or f32 if that loses the update.
    pub(crate) fn export(&self, export: &GgufExport<'_>) -> Result<Written> {
        let (checkpoint, mut outputs) = (&self.files.checkpoint, Outputs::default());
        if export.ollama && export.adapter_only {
            return Err(Error::setting(
                OLLAMA,
                format!("needs the merged model, since Ollama takes no adapters; leave out {ADAPTER_ONLY}"),
            ));
        }
        self.files.protect(&mut outputs);
        let file = outputs.file(export.out, export.overwrite)?;
        let for_ollama = export.ollama.then(|| outputs.file(&export.out.with_file_name("Modelfile"), export.overwrite));
        let for_ollama = for_ollama.transpose()?;
        let model = (self.load)()?;
        let projector = if export.adapter_only { None } else { Projector::of(&model)? };
        let lacks_projector = projector.is_none() && model.vision().is_some() && !export.adapter_only;
        let claim_beside = |it| Ok::<_, Error>((it, outputs.file(&Projector::path(export.out), export.overwrite)?));
        let (projector, for_images) = projector.map(claim_beside).transpose()?.unzip();
        if let Some(claim) = &for_ollama {
            let beside = |path: &Path| Path::new(".").join(path.file_name().unwrap_or_default());
            let written = Vec::from_iter([&file].into_iter().chain(&for_images).map(|claim| beside(claim.path())));
            let text = modelfile(&model.usage()?, &Tokenizer::required(checkpoint)?, &written)?;
            claim.stage(|staged| crate::atomic::write(staged, text))?;
        }
        let updates = Updates::of(&model)?;
        let write = |model: Model, dtype: GgufType| {
            if export.adapter_only {
                file.stage(|staged| write_gguf_adapter(&model, staged, dtype))?;
                return Reference::of(&model, checkpoint)?.compare_gguf_adapter(&model, file.staged()).map(Some);
            }
            file.stage(|staged| write_gguf(&model, checkpoint, staged, dtype))?;
            if let Some((projector, claim)) = projector.as_ref().zip(for_images.as_ref()) {
                claim.stage(|staged| projector.write(&model, checkpoint, staged, dtype))?;
            }
            match self.read_back(model, &file.staged()) {
                Err(Error::UnsupportedModel(_)) => Ok(None),
                compared => compared.map(Some),
            }
        };
        let usual = |is_wide| if is_wide { GgufType::F32 } else { GgufType::F16 };
        let (agreement, is_widened) = match export.dtype {
            Some(dtype) => (write(model, dtype)?, false),
            None => {
                let is_promising = export.adapter_only || updates.survive(DType::F16, None)?;
                self.or_in_f32(model, is_promising, |model, is_wide| write(model, usual(is_wide)))?
            }
        };
        let (written, finer) =
            (export.dtype.unwrap_or(usual(is_widened)), [("q8_0", Some(Quantization::Q8_0)), ("f16", None)]);
        let finer = match written {
            GgufType::Q4_0 | GgufType::Q4_K_M => &finer[..],
            GgufType::Q8_0 => &finer[1..],
            _ => &[],
        };
        let better = better_type(agreement.filter(|_| written != GgufType::F32), &updates, finer)?;
        [&file].into_iter().chain(&for_images).chain(&for_ollama).try_for_each(|claim| claim.commit())?;
        let (instead_of, modelfile) = (is_widened.then_some("f16"), for_ollama.map(|claim| claim.path().to_owned()));
        let projector = for_images.map(|claim| claim.path().to_owned());
        Ok(Written { dtype: written.name(), instead_of, agreement, better, modelfile, projector, lacks_projector })
    }

    /// Has `write` try the usual type if that `is_promising`, and f32 if that cannot hold the weights or loses the
    /// update. Also returns whether it came to f32.
    fn or_in_f32(
        &self,
        model: Model,
        is_promising: bool,
        mut write: impl FnMut(Model, bool) -> Result<Option<Agreement>>,
    ) -> Result<(Option<Agreement>, bool)> {
        if !is_promising {
            return Ok((write(model, true)?, true));
        }
        match write(model, false) {
            Ok(agreement) if keeps(agreement, KEPT_BY_DEFAULT) => Ok((agreement, false)),
            Ok(_) | Err(Error::Invalid(_)) => Ok((write((self.load)()?, true)?, true)),
            Err(error) => Err(error),
        }
    }

    /// Loads what was written once `model` is gone, and compares the two.
    fn read_back(&self, model: Model, staged: &Path) -> Result<Agreement> {
        let reference = Reference::of(&model, &self.files.checkpoint)?;
        let options = LoadOptions::default().task(model.task_name());
        drop(model);
        let written = ModelFiles::open(Some(staged), None).and_then(|files| files.load(self.registry, options));
        reference.compare(&written.map_err(|error| match error {
            Error::UnsupportedModel(_) | Error::Io { .. } => error,
            _ => Error::invalid(format!("nothing was written, since the result could not be read back: {error}")),
        })?)
    }
}

fn keeps(agreement: Option<Agreement>, share: f64) -> bool {
    agreement.and_then(|agreement| agreement.kept()).is_none_or(|kept| kept >= share)
}

/// `finer` are the types between the written one and f32, from the smallest.
fn better_type(
    agreement: Option<Agreement>,
    updates: &Updates,
    finer: &[(&'static str, Option<Quantization>)],
) -> Result<Option<&'static str>> {
    if keeps(agreement, LEAST_KEPT) {
        return Ok(None);
    }
    for &(name, format) in finer {
        if updates.survive(DType::F16, format)? {
            return Ok(Some(name));
        }
    }
    Ok(Some("f32"))
}
