//! A call's arguments and their specs.

use std::collections::{BTreeMap, HashSet};

use super::bind::by_name;
use super::{Binding, Sizes, Spec, Structure, Value};
use crate::error::{Error, Result};

/// The arguments of one call, in four regions. Leaves are ordered by region as listed here, then as they were added.
///
/// 1. [`positional`](Self::positional): named parameters, passed by position.
/// 2. [`extra_positional`](Self::extra_positional): any further ones, known by index.
/// 3. [`by_name`](Self::by_name): named parameters, passed by name.
/// 4. [`extra_named`](Self::extra_named): any further ones, whose names are no parameter's.
#[derive(Debug, Clone, Default)]
pub struct Call {
    positional: Vec<(String, Value)>,
    extra_positional: Vec<Value>,
    by_name: Vec<(String, Value)>,
    extra_named: Vec<(String, Value)>,
}

impl Call {
    /// A call with no arguments.
    pub fn new() -> Self {
        Self::default()
    }

    /// Passes the parameter `name` by position.
    pub fn positional(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.positional.push((name.into(), value.into()));
        self
    }

    /// Passes one more positional argument than there are parameters. Errors call it `args[index]`.
    pub fn extra_positional(mut self, value: impl Into<Value>) -> Self {
        self.extra_positional.push(value.into());
        self
    }

    /// Passes the parameter `name` by name.
    pub fn by_name(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.by_name.push((name.into(), value.into()));
        self
    }

    /// Passes an argument under a name that is no parameter's.
    pub fn extra_named(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.extra_named.push((name.into(), value.into()));
        self
    }

    fn check_names_differ(&self) -> Result<()> {
        let mut seen = HashSet::new();
        let mut named = self.positional.iter().chain(&self.by_name).chain(&self.extra_named);
        match named.find(|(name, _)| !seen.insert(name)) {
            Some((name, _)) => Err(Error::Shape(format!("the call: the argument {name:?} is passed twice"))),
            None => Ok(()),
        }
    }
}

/// Specs for some of a [`Call`]'s arguments. Each needs its argument to be passed, even if it is [`Spec::None`].
#[derive(Debug, Clone, Default)]
pub struct CallSpec {
    arguments: Vec<(String, Spec)>,
    extra_positional: Vec<(usize, Spec)>,
    extra_named: Vec<(String, Spec)>,
}

impl CallSpec {
    /// No specs: any call binds, and every leaf gets [`Spec::None`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Describes the parameter `name`, whether it is passed by position or by name.
    pub fn argument(mut self, name: impl Into<String>, spec: Spec) -> Self {
        self.arguments.push((name.into(), spec));
        self
    }

    /// Describes the extra positional argument at `index`, counted from the first extra one.
    pub fn extra_positional(mut self, index: usize, spec: Spec) -> Self {
        self.extra_positional.push((index, spec));
        self
    }

    /// Describes the extra argument called `name`.
    pub fn extra_named(mut self, name: impl Into<String>, spec: Spec) -> Self {
        self.extra_named.push((name.into(), spec));
        self
    }

    /// Checks `call`, and pairs each of its leaves with its spec. Any mismatch is an [`Error::Shape`].
    pub fn bind<'a>(&'a self, call: &'a Call) -> Result<Binding<'a>> {
        call.check_names_differ()?;
        let named = by_name("the call", "argument", &self.arguments, call.positional.iter().chain(&call.by_name))?;
        let extra_named = by_name("the call", "extra named argument", &self.extra_named, call.extra_named.iter())?;
        let by_index = self.by_index(call.extra_positional.len())?;

        let mut binding = Binding::new(Sizes::new());
        let positional = binding.add_named(&named, &call.positional, str::to_owned)?;
        let mut positional: Vec<_> = positional.into_iter().map(|(_, structure)| structure).collect();
        for (index, value) in call.extra_positional.iter().enumerate() {
            let spec = by_index.get(&index).copied().unwrap_or(&Spec::None);
            positional.push(binding.add(format!("args[{index}]"), spec, value)?);
        }
        let mut passed_by_name = binding.add_named(&named, &call.by_name, str::to_owned)?;
        passed_by_name.extend(binding.add_named(&extra_named, &call.extra_named, str::to_owned)?);
        binding.structure = Structure::Sequence(vec![Structure::Sequence(positional), Structure::Map(passed_by_name)]);
        Ok(binding)
    }

    fn by_index(&self, passed: usize) -> Result<BTreeMap<usize, &Spec>> {
        let mut specs = BTreeMap::new();
        for (index, spec) in &self.extra_positional {
            let problem = match (*index < passed, specs.insert(*index, spec)) {
                (true, None) => continue,
                (true, Some(_)) => format!("args[{index}] has two specs"),
                (false, _) if passed == 0 => format!("no extra positional argument args[{index}] (found none)"),
                (false, _) => format!("no extra positional argument args[{index}] (found args[0..{passed}])"),
            };
            return Err(Error::Shape(format!("the call: {problem}")));
        }
        Ok(specs)
    }
}
