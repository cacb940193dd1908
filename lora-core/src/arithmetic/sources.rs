//! The adapters that are to become one: whether they can, and what they have in common.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::adapter::contents::{Contents, Layout, NewContents};
use crate::adapter::{self, TrainedRecords};
use crate::checkpoint::{Source as Location, TEMPLATE_FILE, TOKENIZER_FILES, VOCABULARIES, read_bytes};
use crate::config::{LoraConfig, Names, USUAL_ALPHA, Usage};
use crate::error::{Error, Result};
use crate::layers::Slot;
use crate::outputs::Outputs;
use crate::setting::MODEL;
use crate::terminal::{listed, quoted, warn};

pub(super) struct Source {
    pub(super) path: PathBuf,
    pub(super) contents: Contents,
    pub(super) weight: f64,
}

impl Source {
    fn config(&self) -> &LoraConfig {
        &self.contents.saved.config
    }

    fn clash(&self, other: &Self, why: impl std::fmt::Display) -> Error {
        Error::invalid(format!("{} and {} cannot be combined: {why}", self.path.display(), other.path.display()))
    }
}

/// There is at least one.
pub(super) struct Sources(pub(super) Vec<Source>);

impl Sources {
    pub(super) fn open(adapters: &[(PathBuf, f64)]) -> Result<Self> {
        let open = |(path, weight): &(PathBuf, f64)| {
            Ok(Source { path: path.clone(), contents: Contents::open(path)?, weight: *weight })
        };
        let all = adapters.iter().map(open).collect::<Result<Vec<_>>>()?;
        if all.is_empty() { Err(Error::invalid("name at least one adapter")) } else { Ok(Self(all)) }
    }

    pub(super) fn protect(&self, outputs: &mut Outputs) {
        for Source { path, contents, .. } in &self.0 {
            let weights = contents.saved.weights_file();
            let beside = adapter::FILES.iter().chain(&TOKENIZER_FILES).map(|name| weights.with_file_name(name));
            outputs.protect(beside.chain([weights.to_owned()]), "a file of an adapter that is read");
            outputs.protect(Some(path).filter(|path| path.is_dir()), "the folder of an adapter that is read");
        }
    }

    /// Each adapted layer by its path.
    pub(super) fn layouts(&self) -> Result<BTreeMap<&str, &Layout>> {
        let mut layouts = BTreeMap::new();
        for (source, (path, update)) in
            self.0.iter().flat_map(|it| it.contents.updates.iter().map(move |own| (it, own)))
        {
            let (first, layout) = *layouts.entry(path.as_str()).or_insert((source, &update.layout));
            if *layout != update.layout {
                return Err(first
                    .clash(source, format!("they are for different bases, whose {} differs in size", quoted(path))));
            }
        }
        Ok(layouts.into_iter().map(|(path, (_, layout))| (path, layout)).collect())
    }

    /// Refuses adapters of different bases or heads, unless the base is `stated`.
    pub(super) fn check_alike(&self, is_base_stated: bool) -> Result<()> {
        for (index, own) in self.0.iter().enumerate() {
            if own.config().dora && (self.0.len() > 1 || own.weight != 1.0) {
                return Err(Error::file(
                    &own.path,
                    "uses DoRA, whose update is no sum of factors; merge it, and extract a plain one",
                ));
            }
            for other in &self.0[..index] {
                let [left, right] = [other, own].map(Source::config);
                if let (false, Some(one), Some(another)) = (is_base_stated, base_of(left), base_of(right))
                    && (one.0 != another.0
                        || one.1.as_ref().zip(another.1.as_ref()).is_some_and(|(one, another)| one != another))
                {
                    let bases = listed([left, right].iter().filter_map(|config| config.base_model.as_ref()));
                    return Err(other.clash(
                        own,
                        format!("they are for different bases, {bases}; if those are one model, name it with {MODEL}"),
                    ));
                }
                let tasks = [other, own].map(|it| &it.contents.saved.usage.task);
                let has_other_type =
                    left.task_type.as_ref().zip(right.task_type.as_ref()).is_some_and(|(one, another)| one != another);
                if has_other_type
                    || left.labels != right.labels
                    || tasks[0].as_ref().zip(tasks[1].as_ref()).is_some_and(|(one, another)| one != another)
                {
                    return Err(other.clash(own, "they have different heads, for other tasks or classes"));
                }
                if left.trainable_tokens != right.trainable_tokens {
                    return Err(
                        other.clash(own, "they train different tokens; merge one, and train the other on the result")
                    );
                }
            }
        }
        Ok(())
    }

    /// Adds what is saved whole, such as a head. Without the base it cannot be weighed, so all must have the same.
    pub(super) fn copy_others(&self, into: &mut NewContents) -> Result<()> {
        let mut owners = BTreeMap::new();
        self.0
            .iter()
            .for_each(|source| source.contents.others().for_each(|place| _ = owners.entry(place).or_insert(source)));
        for (place @ (path, slot), owner) in owners {
            for source in &self.0 {
                let is_same = match source.contents.tensor(path, *slot)? {
                    Some(tensor) => {
                        !into.differs((path, *slot), &tensor)?
                            && into.add((path, *slot), &tensor, false).map(|()| true)?
                    }
                    None => owner.contents.is_copy_of_base(place)?,
                };
                if !is_same {
                    let what = if *slot == Slot::Tokens {
                        "rows of tokens"
                    } else {
                        "heads, or other weights that are saved whole"
                    };
                    return Err(owner.clash(
                        source,
                        format!(
                            "they have different {what}, as in {}; train one adapter on all the data",
                            quoted(path)
                        ),
                    ));
                }
            }
        }
        Ok(())
    }

    /// That of an adapter with this `rank` in each of the `layouts`.
    pub(super) fn config(&self, rank: usize, layouts: &BTreeMap<&str, &Layout>) -> LoraConfig {
        let (first, all) = (self.0[0].config(), || self.0.iter().map(Source::config));
        let union = |of: fn(&LoraConfig) -> &[String]| Vec::from_iter(BTreeSet::from_iter(all().flat_map(of).cloned()));
        let mut config = LoraConfig {
            rank,
            alpha: USUAL_ALPHA,
            dropout: first.dropout.filter(|_| all().all(|other| other.dropout == first.dropout)),
            rank_pattern: Vec::new(),
            alpha_pattern: Vec::new(),
            rslora: false,
            target_parameters: union(|config| &config.target_parameters),
            modules_to_save: union(|config| &config.modules_to_save),
            lora_bias: all().any(|config| config.lora_bias),
            fan_in_fan_out: all().any(|config| config.fan_in_fan_out),
            ensure_weight_tying: all().all(|config| config.ensure_weight_tying),
            base_model: all().find_map(|config| config.base_model.clone().filter(|base| !base.is_empty())),
            task_type: all().find_map(|config| config.task_type.clone()),
            ..first.clone()
        };
        let narrow_alike = all().all(|it| {
            (&it.exclude, &it.layers_to_transform, &it.layers_pattern)
                == (&first.exclude, &first.layers_to_transform, &first.layers_pattern)
        });
        if narrow_alike && all().all(|it| it.targets == first.targets) {
            return config;
        }
        if narrow_alike && all().all(|it| matches!(it.targets, Some(Names::List(_))) && !it.has_all_linear()) {
            return config.targets(union(|it| if let Some(Names::List(names)) = &it.targets { names } else { &[] }));
        }
        (config.exclude, config.layers_to_transform, config.layers_pattern) = Default::default();
        let modules =
            layouts.iter().filter(|(_, layout)| !layout.is_parameter).map(|(path, _)| fancy_regex::escape(path));
        config.target_regex(Vec::from_iter(modules).join("|"))
    }

    /// The first prompt format that any has.
    pub(super) fn usage(&self) -> Usage {
        let mut known =
            self.0.iter().map(|it| (it, &it.contents.saved.usage)).filter(|(_, usage)| **usage != Usage::default());
        let Some((first, usage)) = known.next() else { return Usage::default() };
        if let Some((other, _)) = known.find(|(_, other)| other.format_alone() != usage.format_alone()) {
            let (first, other) = (first.path.display(), other.path.display());
            warn(format_args!(
                "{first} and {other} have different prompt formats; the result has that of {first}, which comes first"
            ));
        }
        usage.clone().without_objective()
    }

    /// The files that belong beside the result.
    pub(super) fn companions(&self) -> Result<Vec<(&'static str, Vec<u8>)>> {
        let mut files = BTreeMap::new();
        for source in &self.0 {
            let location = Location::open(&source.path)?;
            for name in TOKENIZER_FILES {
                let Some(bytes) = location.file(name)?.as_deref().map(read_bytes).transpose()? else { continue };
                let (first, known) = files.entry(name).or_insert((source, bytes.clone()));
                if *known != bytes && [VOCABULARIES[0], TEMPLATE_FILE].contains(&name) {
                    return Err(first.clash(source, format!("each brings its own {name}; remove that of one")));
                }
            }
        }
        let trained = self
            .0
            .iter()
            .try_fold(TrainedRecords::default(), |all, it| TrainedRecords::of(&it.path).map(|own| all.joined(own)))?;
        Ok(files.into_iter().map(|(name, (_, bytes))| (name, bytes)).chain(trained.file()).collect())
    }
}

/// One spelling of the base that a config names, and its revision.
fn base_of(config: &LoraConfig) -> Option<(PathBuf, Option<String>)> {
    let (base, revision) = config.base_and_revision().filter(|(base, _)| !base.is_empty())?;
    Some((Path::new(base).canonicalize().unwrap_or_else(|_| base.into()), revision))
}
