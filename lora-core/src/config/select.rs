//! PEFT's rules for which layer gets what, applied to paths.

use std::time::{Duration, Instant};

use fancy_regex::{Regex, RegexBuilder};

use super::{LoraConfig, Names};
use crate::error::{Error, Result};

const MAX_PATTERN_BYTES: usize = 1 << 16;
const MAX_COMPILED_BYTES: usize = 1 << 22;
const MAX_BACKTRACKS: usize = 100_000;
/// Each match is bounded; this bounds a config that holds very many slow ones.
const TIME_LIMIT: Duration = Duration::from_secs(10);

/// Whether `name` is `path`, or its end after a dot.
pub(crate) fn names_layer(name: &str, path: &str) -> bool {
    path.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Whether `name` names the layer at `path` or a module that holds it.
pub(crate) fn names_module(name: &str, path: &str) -> bool {
    names_layer(name, path) || path.match_indices('.').any(|(dot, _)| names_layer(name, &path[..dot]))
}

/// A regex from a config, in the frame that PEFT puts around it.
struct Pattern {
    setting: &'static str,
    source: String,
    regex: Regex,
    deadline: Instant,
}

impl Pattern {
    fn new(setting: &'static str, source: &str, (before, after): (&str, &str), deadline: Instant) -> Result<Self> {
        if source.len() > MAX_PATTERN_BYTES {
            return Err(Error::invalid(format!("{setting}: a regex is longer than {MAX_PATTERN_BYTES} bytes")));
        }
        let invalid = |cause| Error::invalid(format!("{setting}: {source:?} is not a usable regex: {cause}"));
        // On its own first, or a stray parenthesis could pair up with the frame's.
        fancy_regex::Expr::parse_tree(source).map_err(invalid)?;
        let regex = RegexBuilder::new(&format!("{before}(?:{source}){after}"))
            .backtrack_limit(MAX_BACKTRACKS)
            .delegate_size_limit(MAX_COMPILED_BYTES)
            .build()
            .map_err(invalid)?;
        let pattern = Self { setting, source: source.to_owned(), regex, deadline };
        pattern.in_time(Ok(()))?;
        Ok(pattern)
    }

    fn in_time<T>(&self, outcome: fancy_regex::Result<T>) -> Result<T> {
        outcome.ok().filter(|_| Instant::now() < self.deadline).ok_or_else(|| {
            Error::invalid(format!(
                "{}: the regex {:?} takes too long to match; simplify it",
                self.setting, self.source
            ))
        })
    }

    fn matches(&self, spellings: &[&str]) -> Result<bool> {
        for path in spellings {
            if self.in_time(self.regex.is_match(path))? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

enum Matcher<'a> {
    List(&'a [String]),
    Regex(Box<Pattern>),
}

impl<'a> Matcher<'a> {
    fn new(setting: &'static str, names: Option<&'a Names>, deadline: Instant) -> Result<Self> {
        Ok(match names {
            None => Self::List(&[]),
            Some(Names::List(names)) => Self::List(names),
            Some(Names::Regex(regex)) => Self::Regex(Box::new(Pattern::new(setting, regex, ("^", "$"), deadline)?)),
        })
    }
}

/// A config made ready to answer for layers. Each layer is given as all the spellings of its path.
pub(crate) struct Selector<'a> {
    config: &'a LoraConfig,
    targets: Matcher<'a>,
    exclude: Matcher<'a>,
    block_lists: Vec<Pattern>,
    ranks: Vec<(Pattern, usize)>,
    alphas: Vec<(Pattern, f64)>,
}

impl<'a> Selector<'a> {
    pub(crate) fn new(config: &'a LoraConfig) -> Result<Self> {
        config.validate()?;
        let deadline = Instant::now() + TIME_LIMIT;
        let suffix = |setting, source: &str| Pattern::new(setting, source, (r"^(?:.*\.)?", "$"), deadline);
        let block_list = |name: &String| Pattern::new("layers_pattern", name, (r"(?:^|\.)", r"\.(\d+)\."), deadline);
        let ranks = config.rank_pattern.iter().map(|(source, rank)| Ok((suffix("rank_pattern", source)?, *rank)));
        let alphas = config.alpha_pattern.iter().map(|(source, alpha)| Ok((suffix("alpha_pattern", source)?, *alpha)));
        Ok(Self {
            config,
            targets: Matcher::new("target_modules", config.targets.as_ref(), deadline)?,
            exclude: Matcher::new("exclude_modules", config.exclude.as_ref(), deadline)?,
            block_lists: config.layers_pattern.iter().map(block_list).collect::<Result<_>>()?,
            ranks: ranks.collect::<Result<_>>()?,
            alphas: alphas.collect::<Result<_>>()?,
        })
    }

    /// Whether the target list's `entry` names a layer. `in_all_linear` says if `all-linear` covers that layer.
    pub(crate) fn entry_matches(entry: &str, spellings: &[&str], in_all_linear: bool) -> bool {
        (in_all_linear && Names::is_all_linear(entry)) || spellings.iter().any(|path| names_layer(entry, path))
    }

    /// Whether the layer is a target and not excluded.
    pub(crate) fn is_target(&self, spellings: &[&str], in_all_linear: bool) -> Result<bool> {
        match &self.targets {
            _ if self.is_excluded(spellings)? => Ok(false),
            Matcher::Regex(pattern) => pattern.matches(spellings),
            // As in PEFT, a whole path counts whatever its block.
            Matcher::List(names) if names.iter().any(|name| spellings.contains(&name.as_str())) => Ok(true),
            Matcher::List(names) => Ok(names.iter().any(|name| Self::entry_matches(name, spellings, in_all_linear))
                && self.in_chosen_block(spellings)?),
        }
    }

    pub(crate) fn is_excluded(&self, spellings: &[&str]) -> Result<bool> {
        match &self.exclude {
            Matcher::List(names) => Ok(names.iter().any(|name| Self::entry_matches(name, spellings, false))),
            Matcher::Regex(pattern) => pattern.matches(spellings),
        }
    }

    fn in_chosen_block(&self, spellings: &[&str]) -> Result<bool> {
        let chosen = &self.config.layers_to_transform;
        if chosen.is_empty() {
            return Ok(true);
        }
        for path in spellings {
            if self.block_index(path)?.is_some_and(|index| chosen.contains(&index)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn block_index(&self, path: &str) -> Result<Option<usize>> {
        if self.block_lists.is_empty() {
            // PEFT looks from the third part on. The second serves where that finds nothing, as in `blocks.0.up`.
            let parts: Vec<_> = path.split('.').collect();
            let inner = &parts[..parts.len() - 1];
            return Ok(inner.iter().skip(2).chain(inner.get(1)).find_map(|part| part.parse().ok()));
        }
        for pattern in &self.block_lists {
            if let Some(groups) = pattern.in_time(pattern.regex.captures(path))? {
                return Ok(groups.get(groups.len() - 1).and_then(|index| index.as_str().parse().ok()));
            }
        }
        Ok(None)
    }

    pub(crate) fn is_saved_whole(&self, spellings: &[&str]) -> bool {
        self.config.modules_to_save.iter().any(|name| spellings.iter().any(|path| names_module(name, path)))
    }

    /// Whether `target_parameters` names this one. Exclusions and the choice of blocks are for modules alone.
    pub(crate) fn is_target_parameter(&self, parameter: &str) -> bool {
        self.config.target_parameters.iter().any(|name| names_layer(name, parameter))
    }

    /// Where no pattern matches, a layer that stands for `fused` modules gets the rank and the alpha of them all.
    pub(crate) fn rank_and_alpha(&self, spellings: &[&str], fused: usize) -> Result<(usize, f64)> {
        fn first<T: Copy>(patterns: &[(Pattern, T)], spellings: &[&str], default: T) -> Result<T> {
            for (pattern, value) in patterns {
                if pattern.matches(spellings)? {
                    return Ok(*value);
                }
            }
            Ok(default)
        }
        let (rank, alpha) = (self.config.rank * fused, self.config.alpha * fused as f64);
        Ok((first(&self.ranks, spellings, rank)?, first(&self.alphas, spellings, alpha)?))
    }
}
