//! Saves a run, and takes a saved one up again.

use std::path::Path;

use super::Run;
use crate::adapter;
use crate::error::Result;
use crate::model::{DEFAULT_ADAPTER, LoraModel, LoraOps};
use crate::train::card;
use crate::train::folder::{Folder, kept_step};
use crate::train::page::{Page, Samples};
use crate::train::parameter::Parameter;

impl<M: LoraModel + ?Sized> Run<'_, '_, '_, M> {
    pub(super) fn restore(&mut self) -> Result<()> {
        let Some(mut state) = self.folder.as_ref().map(Folder::saved_state).transpose()?.flatten() else {
            return Ok(());
        };
        let warning = state.header.migrate(&self.identity, self.model, self.examples);
        self.progress = state.restore(&self.identity, self.plan.total_steps, &mut self.parameters)?;
        self.saved_step = Some(self.progress.step);
        warning.into_iter().for_each(crate::terminal::warn);
        Ok(())
    }

    pub(super) fn save(&mut self) -> Result<()> {
        self.trainer.cluster.agree(self.write_files())?;
        self.saved_step = self.trainer.out.is_some().then_some(self.progress.step);
        self.last_save = std::time::Instant::now();
        Ok(())
    }

    /// The state goes last. A run killed before that resumes from the earlier state and writes the same files again.
    fn write_files(&mut self) -> Result<()> {
        let Some(folder) = &mut self.folder else { return Ok(()) };
        let target = folder.start_save(self.progress.step)?;
        self.write_adapter(&target)?;
        self.write_report(Some(&target), None)?;
        let run = (&self.identity, &self.progress);
        self.folder.as_mut().map_or(Ok(()), |folder| folder.finish_save(&target, run, &self.parameters))
    }

    /// Saves the adapter with no state, unless that would replace an earlier run. Returns whether it did.
    pub(super) fn save_adapter_alone(&mut self) -> Result<bool> {
        let Some(folder) = self.folder.as_mut().filter(|folder| !folder.is_replacing()) else { return Ok(false) };
        let target = folder.start_save(self.progress.step)?;
        self.write_adapter(&target)?;
        self.folder.iter().try_for_each(Folder::finish_without_state).map(|()| true)
    }

    /// Into `target`, or else into the run's folder.
    pub(super) fn write_report(&self, target: Option<&Path>, samples: Option<Samples>) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let (records, progress) = (folder.records(), &self.progress);
        let [data, training, _] = card::sections(self.trainer, self.examples, &self.identity, progress, records);
        let config = self.model.adapter_config(DEFAULT_ADAPTER);
        let page = Page {
            base: config.as_ref().and_then(|it| Some(adapter::public_name(it.base_and_revision()?.0))),
            start: if self.trainer.starts_from_base { "The base" } else { "Before training" },
            sections: &Vec::from_iter(
                [data].into_iter().chain(config.as_ref().map(card::adapter_section)).chain([training]),
            ),
            records,
            progress,
            kept: kept_step(progress, &self.parameters),
            samples,
        };
        page.write(folder.path(), target.unwrap_or(folder.path()))
    }

    fn write_adapter(&mut self, target: &Path) -> Result<()> {
        let records = self.folder.as_ref().map_or(&[][..], Folder::records);
        let sections = card::sections(self.trainer, self.examples, &self.identity, &self.progress, records);
        self.parameters.iter_mut().try_for_each(Parameter::swap_best)?;
        let saved = adapter::save_active(self.model, target, &sections);
        self.parameters.iter_mut().try_for_each(Parameter::swap_best)?;
        saved
    }
}
