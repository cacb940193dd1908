//! The models that a server offers.

use std::path::Path;
use std::sync::Arc;

use super::ServeOptions;
use crate::adapter::AdapterFiles;
use crate::checkpoint::Checkpoint;
use crate::config::Usage;
use crate::error::{Error, Result};
use crate::generate::{Generator, probe};
use crate::model::{LoraOps, Snapshot};
use crate::network::{History, Model};
use crate::setting::ADAPTER;
use crate::terminal::quoted;

const BASE: &str = "base";

pub(super) struct Served {
    pub(super) model: Model,
    pub(super) offers: Vec<Offer>,
    pub(super) options: ServeOptions,
    /// Tells what a sequence's keys and values take.
    pub(super) sample: History,
}

/// The base, or one adapter.
pub(super) struct Offer {
    pub(super) name: String,
    pub(super) generator: Arc<Generator>,
    pub(super) usage: Usage,
}

impl Offer {
    pub(super) fn adapter(&self) -> Option<&str> {
        Some(&*self.name).filter(|name| *name != BASE)
    }
}

impl Served {
    pub(super) fn new(mut model: Model, checkpoint: &Checkpoint, options: ServeOptions) -> Result<Self> {
        model.disable_adapters()?;
        let (sample, generator) = (probe(&model)?, Arc::new(Generator::new(checkpoint)?));
        let offers = vec![Offer { name: BASE.to_owned(), generator: Arc::clone(&generator), usage: model.usage()? }];
        let mut served = Self { model: model.clone(), offers, options, sample };
        model.adapter_names().iter().try_for_each(|name| served.offer(name, model.clone(), Arc::clone(&generator)))?;
        Ok(served)
    }

    pub(super) fn add_adapter(&mut self, name: &str, source: &Path, base: &Checkpoint) -> Result<()> {
        self.check_name(name)?;
        let (mut model, own) = (self.model.clone(), base.clone().with_tokenizer_of(source)?);
        model.load_named_adapter(name, source)?;
        let has_own = own.has_other_tokenizer();
        let generator = if has_own { Arc::new(Generator::new(&own)?) } else { Arc::clone(&self.offers[0].generator) };
        self.offer(name, model, generator)
    }

    fn offer(&mut self, name: &str, mut model: Model, generator: Arc<Generator>) -> Result<()> {
        self.check_name(name)?;
        model.set_row_adapters(&[Some(name), None]).map_err(|cause| {
            Error::invalid(format!(
                "the adapter {} cannot run beside the base ({cause}); serve it merged",
                quoted(name)
            ))
        })?;
        model.disable_adapters()?;
        self.offers.push(Offer {
            name: name.to_owned(),
            generator,
            usage: model.usage_with(Snapshot::of(&model)?.adapter(name)?.usage()),
        });
        self.model = model;
        Ok(())
    }

    fn check_name(&self, name: &str) -> Result<()> {
        match name.is_empty() || self.offers.iter().any(|offer| offer.name == name) {
            true => Err(Error::invalid(format!(
                "the name {} is not free; pass {ADAPTER} NAME=PATH with another",
                quoted(name)
            ))),
            false => Ok(()),
        }
    }
}
