//! The teacher of a run.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::loading::{Warn, load_by};
use super::machine::Quantized;
use crate::checkpoint::LoadOptions;
use crate::config::Usage;
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::open::ModelFiles;
use crate::outputs::Outputs;
use crate::registry::ArchRegistry;
use crate::setting::{TEACHER, TEACHER_QUANTIZE, settings};
use crate::tasks::DataOptions;

settings! {
    pub(crate) struct Teaching, set by Teaching [] {}

    "Distillation" {
        // Its checksum is compared.
        /// Learn from this model's distribution over each token: a hub id, a folder, a GGUF file, or an adapter on its base.
        teacher() "MODEL": Option<PathBuf> = None, [MayChange];
        /// Keep the teacher's linear layers quantised. Default: as `quantize`.
        teacher_quantize() "TYPE": Option<Quantized> = None, [];
    }
}

/// A teacher of which only the headers have been read.
pub(crate) struct TeacherFiles {
    files: ModelFiles,
    loading: LoadOptions,
}

impl Teaching {
    /// Where the teacher is the `student`'s own base, both are then loaded with the same weights.
    pub(crate) fn open(&self, student: &ModelFiles, loading: &mut LoadOptions) -> Result<Option<TeacherFiles>> {
        let Some(location) = self.teacher.as_deref() else {
            let needless = |_| Err(Error::setting(TEACHER_QUANTIZE, format!("needs {TEACHER}")));
            return self.teacher_quantize.map_or(Ok(None), needless);
        };
        let files = ModelFiles::open_either(Some(&ArchRegistry::linked()?), location)?;
        let quantization = self.teacher_quantize.map_or(loading.quantization, |it| it.0);
        let weights = |files: &ModelFiles| {
            BTreeSet::from_iter(
                files.checkpoint.weight_files().map(|file| file.canonicalize().unwrap_or_else(|_| file.into())),
            )
        };
        if quantization == loading.quantization && weights(&files) == weights(student) {
            loading.shared = Some(Default::default());
        }
        let loading =
            LoadOptions { quantization, base_dropout: false, task: None, class_names: None, ..loading.clone() };
        Ok(Some(TeacherFiles { files, loading }))
    }
}

impl TeacherFiles {
    pub(crate) fn protect(&self, outputs: &mut Outputs) {
        self.files.protect(outputs);
    }

    /// The student's prompt format, or else its teacher's.
    pub(crate) fn usage(teacher: Option<&Self>, student: &ModelFiles) -> Usage {
        let of_teacher =
            teacher.filter(|_| student.usage() == Usage::default()).map(|it| it.files.usage().without_objective());
        of_teacher.unwrap_or_else(|| student.usage())
    }

    /// `reading` with the teacher loaded.
    pub(crate) fn teaching(&self, reading: DataOptions, is_text_only: bool, warn: Warn<'_>) -> Result<DataOptions> {
        let loading =
            LoadOptions { is_text_only: is_text_only && self.files.adapter.is_none(), ..self.loading.clone() };
        let model = load_by(&self.files, loading, warn, |registry, options| self.files.load(registry, options))?;
        Ok(reading.teacher(model, &self.files.checkpoint))
    }

    /// Of its weights and its adapter.
    pub(super) fn checksum(&self) -> Result<u64> {
        let mut hash = Fnv(self.files.checkpoint.fingerprint()?);
        self.files.adapter.iter().try_for_each(|(_, saved)| hash.add_file(saved.weights_file()))?;
        Ok(hash.0)
    }
}
