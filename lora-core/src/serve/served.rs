//! The models that a server offers.

use std::path::Path;
use std::sync::Arc;

use axum::http::StatusCode;

use super::ServeOptions;
use super::metrics::Metrics;
use super::refusal::Refusal;
use crate::adapter::{AdapterFiles, SavedAdapter};
use crate::checkpoint::{Checkpoint, LoadOptions};
use crate::config::Usage;
use crate::error::{Error, Result};
use crate::generate::{Generator, probe};
use crate::heads;
use crate::model::{LoraOps, Snapshot};
use crate::network::{Model, SequenceCache, Task};
use crate::open::ModelFiles;
use crate::registry::ArchRegistry;
use crate::setting::ADAPTER;
use crate::tasks::{DataOptions, Predictor};
use crate::terminal::{listed, quoted};

const BASE: &str = "base";

pub(super) struct Served {
    /// The base, with every adapter that writes text.
    pub(super) model: Model,
    pub(super) offers: Vec<Offer>,
    pub(super) options: ServeOptions,
    /// Tells what a sequence's keys and values take.
    pub(super) sample: SequenceCache,
    pub(super) metrics: Metrics,
}

/// The base, or one adapter.
pub(super) struct Offer {
    pub(super) name: String,
    pub(super) usage: Usage,
    pub(super) kind: Kind,
}

pub(super) enum Kind {
    Generating(Arc<Generator>),
    /// It has a head of its own, on the base's weights.
    Predicting(Box<(Model, Checkpoint)>),
}

impl Offer {
    pub(super) fn adapter(&self) -> Option<&str> {
        Some(&*self.name).filter(|name| *name != BASE)
    }

    pub(super) fn generator(&self) -> Option<&Arc<Generator>> {
        if let Kind::Generating(generator) = &self.kind { Some(generator) } else { None }
    }

    /// For a request on another model's route.
    pub(super) fn misused(&self) -> Refusal {
        let routes = match &self.kind {
            Kind::Generating(_) => "/v1/chat/completions or /v1/completions",
            Kind::Predicting(own) if matches!(own.0.task(), Task::Embedder(_)) => "/v1/embeddings",
            Kind::Predicting(_) => "/v1/classify, or /v1/rerank if it gives one number",
        };
        Refusal::invalid(format!("the model {} is not for this route; use {routes}", quoted(&self.name))).about("model")
    }
}

impl Served {
    pub(super) fn new(mut model: Model, checkpoint: &Checkpoint, options: ServeOptions) -> Result<Self> {
        model.disable_adapters()?;
        let (writes, metrics) = (model.task().decoder().is_some(), Metrics::new().map_err(Error::invalid)?);
        let sample = if writes { probe(&model)? } else { SequenceCache::default() };
        let mut served = Self { model: model.clone(), offers: Vec::new(), options, sample, metrics };
        if writes {
            let generator = Arc::new(Generator::new(checkpoint)?);
            served.offers.push(Offer {
                name: BASE.to_owned(),
                usage: model.usage()?,
                kind: Kind::Generating(Arc::clone(&generator)),
            });
            model
                .adapter_names()
                .iter()
                .try_for_each(|name| served.offer(name, model.clone(), Arc::clone(&generator)))?;
            return Ok(served);
        }
        served.offer_head(BASE, model.clone(), checkpoint.clone())?;
        for name in model.adapter_names() {
            let mut own = model.clone();
            own.set_adapter(&name)?;
            served.offer_head(&name, own, checkpoint.clone())?;
        }
        Ok(served)
    }

    pub(super) fn add_adapter(
        &mut self,
        name: &str,
        source: &Path,
        base: &Checkpoint,
        loading: &LoadOptions,
    ) -> Result<()> {
        self.check_name(name)?;
        let saved = SavedAdapter::open(source)?;
        let writer = self.offers[0].generator().filter(|_| heads::task_of_adapter(&saved, None).is_none()).cloned();
        let files = ModelFiles::of(base.clone(), Some((source.to_owned(), saved)))?;
        let Some(of_base) = writer else {
            return self.offer_head(name, files.load(&ArchRegistry::linked()?, loading.clone())?, files.checkpoint);
        };
        let mut model = self.model.clone();
        model.load_named_adapter(name, source)?;
        let has_own = files.checkpoint.has_other_tokenizer();
        self.offer(name, model, if has_own { Arc::new(Generator::new(&files.checkpoint)?) } else { of_base })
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
        let usage = model.usage_with(Snapshot::of(&model)?.adapter(name)?.usage());
        self.offers.push(Offer { name: name.to_owned(), usage, kind: Kind::Generating(generator) });
        self.model = model;
        Ok(())
    }

    fn offer_head(&mut self, name: &str, model: Model, checkpoint: Checkpoint) -> Result<()> {
        self.check_name(name)?;
        // Its inputs are paths, which no request may make this server open.
        if matches!(model.task(), Task::ImageClassifier(_)) {
            return Err(Error::invalid("a model of images cannot be served; use `lora predict`"));
        }
        Predictor::new(&model, &checkpoint, &DataOptions::default())?.encoder.tokenizer()?;
        self.offers.push(Offer {
            name: name.to_owned(),
            usage: model.usage()?,
            kind: Kind::Predicting(Box::new((model, checkpoint))),
        });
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

    /// The place of the model that a request names.
    pub(super) fn find(&self, name: &str) -> Result<usize, Refusal> {
        self.offers.iter().position(|offer| offer.name == name).ok_or_else(|| {
            let names = listed(self.offers.iter().map(|it| &it.name));
            let why = format!("there is no model {}; use one of {names}", quoted(name));
            Refusal::new(StatusCode::NOT_FOUND, "model_not_found", why).about("model")
        })
    }
}
