//! `lora combine` and `lora resize`.

use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};

use super::folder::AdapterFolder;
use super::merging::Method;
use super::sources::{Source, Sources};
use super::{Energy, Written};
use crate::adapter::contents::{Layout, NewContents};
use crate::adapter::{Section, public_name};
use crate::checkpoint::Source as Location;
use crate::config::{LoraConfig, USUAL_ALPHA};
use crate::error::{Error, Result};
use crate::layers::{Slot, mix, salt};
use crate::outputs::Outputs;
use crate::setting::{DENSITY, WEIGHTS, Word};
use crate::terminal::quoted;

/// One adapter that stands for some others, of any ranks, scales and targets. It needs only their files.
#[derive(Debug, Clone)]
#[must_use = "a combination does nothing until `save` is called"]
pub struct Combination {
    adapters: Vec<(PathBuf, f64)>,
    method: Method,
    rank: Option<usize>,
    density: f64,
    seed: u64,
    model: Option<PathBuf>,
    overwrite: bool,
}

impl Combination {
    /// Of PEFT's adapters, each a hub id, a folder or a weights file, and the weights of their updates.
    pub fn new(adapters: impl IntoIterator<Item = (impl AsRef<Path>, f64)>) -> Self {
        let adapters = adapters.into_iter().map(|(path, weight)| (path.as_ref().to_owned(), weight)).collect();
        Self { adapters, method: Method::Exact, rank: None, density: 0.5, seed: 0, model: None, overwrite: false }
    }

    /// The adapter of `rank` that is nearest to `adapter`. A higher rank computes the same, and has room to train on.
    pub fn resize(adapter: impl AsRef<Path>, rank: usize) -> Self {
        Self::new([(adapter, 1.0)]).rank(rank)
    }

    /// Default: the exact sum.
    pub fn method(self, method: Method) -> Self {
        Self { method, ..self }
    }

    /// Default: the sum of the ranks, which loses nothing. For TIES and DARE it is the largest of them, as in PEFT.
    pub fn rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// The share of each update's values that TIES and DARE keep. Default: 0.5.
    pub fn density(self, density: f64) -> Self {
        Self { density, ..self }
    }

    /// Fixes what DARE keeps. Default: 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// States the base of all adapters, where they name it in different ways or not at all.
    pub fn model(self, base: impl AsRef<Path>) -> Self {
        Self { model: Some(base.as_ref().to_owned()), ..self }
    }

    /// Whether an adapter in the folder may be replaced.
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self { overwrite, ..self }
    }

    /// Writes it to the folder `out`.
    ///
    /// # Errors
    /// If the adapters are for different bases, or have different heads.
    pub fn save(&self, out: impl AsRef<Path>) -> Result<Written> {
        self.check_settings()?;
        let (sources, mut outputs, mut contents) =
            (Sources::open(&self.adapters)?, Outputs::default(), NewContents::default());
        sources.protect(&mut outputs);
        let folder = AdapterFolder::claim(&outputs, out.as_ref(), self.overwrite)?;
        sources.check_alike(self.model.is_some())?;
        let (layouts, companions) = (sources.layouts()?, sources.companions()?);
        sources.copy_others(&mut contents)?;

        let usual_rank = |path: &&str| {
            let ranks =
                sources.0.iter().filter_map(|source| source.contents.updates.get(*path)).map(|update| update.rank);
            if self.method == Method::Exact { ranks.sum() } else { ranks.max().unwrap_or(1) }
        };
        let rank = self.rank.or(layouts.keys().map(usual_rank).max()).unwrap_or(1);
        let mut config = sources.config(rank, &layouts);
        config.base_model =
            self.model.as_ref().map(Location::open).transpose()?.map(|it| it.portable_name()).or(config.base_model);
        config.validate()?;

        let (mut energy, mut followers) = (Energy::default(), Vec::new());
        for (&path, layout) in &layouts {
            let holders = Vec::from_iter(sources.0.iter().filter(|source| source.contents.updates.contains_key(path)));
            match holders[0].contents.leader_of(path)?.filter(|_| config.ensure_weight_tying) {
                Some(leader) => followers.push((path, leader)),
                None => self.add_layer((path, layout), &holders, &config, (&mut contents, &mut energy))?,
            }
        }
        for (path, leader) in followers {
            for (own, other) in [(Slot::A, Slot::B), (Slot::B, Slot::A)] {
                let factor = contents.get(leader, other).map(Tensor::t).transpose()?;
                factor.iter().try_for_each(|factor| contents.add((path, own), factor, false))?;
            }
        }
        let written = energy.written(rank);
        let sections = [self.section(written)];
        folder
            .save(&companions, |staged| contents.write(staged, (&config, &sources.usage()), &sections))
            .map(|()| written)
    }

    fn add_layer(
        &self,
        (path, layout): (&str, &Layout),
        holders: &[&Source],
        config: &LoraConfig,
        (contents, energy): (&mut NewContents, &mut Energy),
    ) -> Result<()> {
        let mut updates = vec![Vec::new(); layout.groups * layout.experts];
        let (scale, mut bias) =
            (config.scale(config.rank, USUAL_ALPHA), Tensor::zeros(layout.outputs, DType::F32, &Device::Cpu)?);
        for Source { contents, weight, .. } in holders {
            let own_scale = contents.updates[path].scale;
            let matrices = layout.matrices(&contents.factors(path)?, own_scale)?;
            updates.iter_mut().zip(matrices).for_each(|(all, matrix)| all.push((matrix, *weight)));
            if let Some(own) = contents.tensor(path, Slot::BiasOfB)? {
                bias = (bias + (own.to_dtype(DType::F32)? * (weight * own_scale / scale))?)?;
            }
        }
        let rank = layout.rank_of_each(path, config.rank)?;
        let merge = |(index, updates): (u64, &Vec<_>)| {
            self.method.merge(updates, rank, (self.density, mix(salt(self.seed, path), index)), energy)
        };
        let merged = (0..).zip(&updates).map(merge).collect::<Result<Vec<_>>>()?;
        if !energy.whole.is_finite() {
            return Err(Error::setting(WEIGHTS, format!("make the update of {} too large for f32", quoted(path))));
        }
        for (slot, factor) in [Slot::A, Slot::B].into_iter().zip(layout.factors(path, &merged, (config.rank, scale))?) {
            contents.add((path, slot), &factor, layout.is_embedding)?;
        }
        match config.lora_bias {
            true if layout.is_embedding || layout.is_parameter => Err(Error::invalid(format!(
                "one adapter has lora_bias, which {} cannot take; they cannot be combined",
                quoted(path)
            ))),
            true => contents.add((path, Slot::BiasOfB), &bias, false),
            false => Ok(()),
        }
    }

    fn check_settings(&self) -> Result<()> {
        if let Some((_, weight)) = self.adapters.iter().find(|(_, weight)| !weight.is_finite()) {
            return Err(Error::setting(WEIGHTS, format!("has {weight}; each must be a number")));
        }
        if !(self.density > 0.0 && self.density <= 1.0) {
            return Err(Error::setting(DENSITY, format!("must be above 0 and at most 1, not {}", self.density)));
        }
        Ok(())
    }

    fn section(&self, Written { kept, .. }: Written) -> Section {
        let each = self
            .adapters
            .iter()
            .map(|(path, weight)| ("Adapter", format!("{}, times {weight}", public_name(&path.to_string_lossy()))));
        let density = (self.method != Method::Exact).then(|| ("Density", self.density.to_string()));
        let facts = [
            ("Method", self.method.word().to_string_lossy().into_owned()),
            ("Share of the update kept", format!("{kept:.4}")),
        ];
        Section::new("Made from", each.chain(density).chain(facts))
    }
}
