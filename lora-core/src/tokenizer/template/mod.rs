//! Runs a Jinja chat template as transformers does, within one bound on its time, memory and stack.

mod engine;
mod json;
mod limits;
mod parts;
mod prepare;
mod python;
mod renderer;
#[cfg(any(target_os = "linux", target_os = "macos"))]
mod worker;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use chrono::{DateTime, FixedOffset};
use serde_json::{Map, Value, json};

use self::engine::{Setup, request};
pub(crate) use self::json::python_json;
use self::limits::Failure;
pub(super) use self::parts::IMAGE;
use self::parts::in_parts;
use self::renderer::Renderer;
use crate::error::{Error, Result};
use crate::terminal::printable;

/// A longer chat gains nothing by being rendered ahead, and would be kept in memory many times.
const MOST_AHEAD_BYTES: usize = 64 << 10;
const PROBE: &str = "\u{fdd0}";

pub(super) struct Template {
    renderer: Arc<Renderer>,
    path: PathBuf,
    /// Only while the template is probed: the first rendering that ran past a limit.
    overrun: Option<OnceLock<Failure>>,
    /// Whether it loses a message's content that is a string.
    pub(super) takes_only_parts: bool,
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
        let of_strings =
            Self { renderer: Arc::new(renderer), path: path.to_owned(), overrun: None, takes_only_parts: false };
        let shows = |template: &Self, content: Value| {
            let text = template.render(&[json!({"role": "user", "content": content})], &Map::new(), true);
            text.is_ok_and(|text| text.contains(PROBE))
        };
        let only_parts = |it: &Self| !shows(it, PROBE.into()) && shows(it, json!([{"type": "text", "text": PROBE}]));
        let takes_only_parts = source.contains("image") && of_strings.probe(only_parts)?;
        Ok(Self { takes_only_parts, ..of_strings })
    }

    /// `variables` are what else the template may name: `tools`, and the likes of `enable_thinking`.
    pub(super) fn render(
        &self,
        messages: &[Value],
        variables: &Map<String, Value>,
        generation_prompt: bool,
    ) -> Result<String> {
        self.check_overrun()?;
        self.renderer.render(self.request(messages, variables, generation_prompt)?).map_err(|why| {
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
        let requests = renderings.map(|(messages, prompt)| self.request(messages.iter().copied(), variables, prompt));
        let short = requests.map_while(|request| request.ok().filter(|it| it.len() <= MOST_AHEAD_BYTES));
        self.renderer.render_ahead(short.collect()).map_err(|why| failed(&self.path, "failed", &why))
    }

    /// Runs renderings whose errors are answers, such as whether the template takes a tool call. A limit is no answer,
    /// so the first that is passed ends the rest at once, and is the result.
    pub(super) fn probe<T>(&self, renderings: impl FnOnce(&Self) -> T) -> Result<T> {
        let probed =
            Self { renderer: self.renderer.clone(), path: self.path.clone(), overrun: Some(OnceLock::new()), ..*self };
        let found = renderings(&probed);
        probed.check_overrun().map(|()| found)
    }

    fn request<'a>(
        &self,
        messages: impl IntoIterator<Item = &'a Value>,
        variables: &Map<String, Value>,
        generation_prompt: bool,
    ) -> Result<Vec<u8>> {
        let messages = Vec::from_iter(messages.into_iter().map(|message| in_parts(message, self.takes_only_parts)));
        request(&messages, variables, generation_prompt)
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
