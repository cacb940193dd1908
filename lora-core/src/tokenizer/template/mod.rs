//! Runs a Jinja chat template as transformers does, within one bound on its time, memory and stack.

mod engine;
mod json;
mod limits;
mod prepare;
mod python;
mod renderer;
#[cfg(any(target_os = "linux", target_os = "macos"))]
mod worker;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use chrono::{DateTime, FixedOffset};
use serde_json::{Map, Value};

use self::engine::{Setup, request};
pub(crate) use self::json::python_json;
use self::limits::Failure;
use self::renderer::Renderer;
use crate::error::{Error, Result};
use crate::terminal::printable;

/// A longer chat gains nothing by being rendered ahead, and would be kept in memory many times.
const MOST_AHEAD_BYTES: usize = 64 << 10;

pub(super) struct Template {
    renderer: Arc<Renderer>,
    path: PathBuf,
    /// Only while the template is probed: the first rendering that ran past a limit.
    overrun: Option<OnceLock<Failure>>,
}

impl Template {
    /// `special` holds the tokens that a template may name, such as `bos_token`. Without `now`, the clock is read.
    pub(super) fn compile(
        path: &Path,
        source: &str,
        special: Map<String, Value>,
        now: Option<DateTime<FixedOffset>>,
    ) -> Result<Self> {
        let setup = Setup { source: source.to_owned(), special, now: now.map(|now| now.to_rfc3339()) };
        let renderer = Renderer::new(setup).map_err(|why| failed(path, "cannot be read", &why))?;
        Ok(Self { renderer: Arc::new(renderer), path: path.to_owned(), overrun: None })
    }

    /// `variables` are what else the template may name: `tools`, and the likes of `enable_thinking`.
    pub(super) fn render(
        &self,
        messages: &[Value],
        variables: &Map<String, Value>,
        generation_prompt: bool,
    ) -> Result<String> {
        self.check_overrun()?;
        self.renderer.render(request(messages, variables, generation_prompt)?).map_err(|why| {
            if let (Some(first), Failure::Overrun(_)) = (&self.overrun, &why) {
                first.get_or_init(|| why.clone());
            }
            failed(&self.path, "failed", &why)
        })
    }

    /// Saves time on renderings that this thread is about to ask for, each with its choice of the generation prompt.
    pub(super) fn render_ahead<'a>(
        &self,
        renderings: impl Iterator<Item = (&'a [&'a Value], bool)>,
        variables: &Map<String, Value>,
    ) -> Result<()> {
        let requests = renderings.map(|(messages, prompt)| request(messages, variables, prompt));
        let short = requests.map_while(|request| request.ok().filter(|it| it.len() <= MOST_AHEAD_BYTES));
        self.renderer.render_ahead(short.collect()).map_err(|why| failed(&self.path, "failed", &why))
    }

    /// Runs renderings whose errors are answers, such as whether the template takes a tool call. A limit is no answer,
    /// so the first that is passed ends the rest at once, and is the result.
    pub(super) fn probe<T>(&self, renderings: impl FnOnce(&Self) -> T) -> Result<T> {
        let probed = Self { renderer: self.renderer.clone(), path: self.path.clone(), overrun: Some(OnceLock::new()) };
        let found = renderings(&probed);
        probed.check_overrun().map(|()| found)
    }

    fn check_overrun(&self) -> Result<()> {
        self.overrun.as_ref().and_then(OnceLock::get).map_or(Ok(()), |why| Err(failed(&self.path, "failed", why)))
    }

    /// Whether the template has any use for the variable `name`.
    pub(super) fn mentions(&self, name: &str) -> bool {
        self.renderer.source().contains(name)
    }

    pub(super) fn error(&self, what: impl Display) -> Error {
        Error::file(&self.path, format!("the chat template {what}"))
    }
}

fn failed(path: &Path, what: &str, why: &Failure) -> Error {
    Error::file(path, format!("the chat template {what}: {}", printable(&why.to_string())))
}
