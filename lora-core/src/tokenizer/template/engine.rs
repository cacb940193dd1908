//! minijinja, set up as transformers sets up Jinja.

use std::fmt::Write as _;
use std::io;

use chrono::DateTime;
use minijinja::{Environment, ErrorKind, Value as Jinja};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::json::{self, failure};
use super::limits::{Failure, Limit, TEXT_BYTES};
use super::prepare::prepare;
use super::python::printed;
use crate::error::{Error, Result};
use crate::untrusted::contain_panic;

const NAME: &str = "chat template";

#[derive(Serialize, Deserialize)]
pub(super) struct Setup {
    pub(super) source: String,
    pub(super) special: Map<String, Value>,
    /// In the form of RFC 3339.
    pub(super) now: Option<String>,
}

/// A chat as [`Engine::render`] takes it.
pub(super) fn request(
    messages: &[impl Serialize],
    variables: &Map<String, Value>,
    generation_prompt: bool,
) -> Result<Vec<u8>> {
    serde_json::to_vec(&(messages, variables, generation_prompt)).map_err(Error::invalid)
}

pub(super) struct Engine(Environment<'static>);

impl Engine {
    /// `steps` stands in for the time limit where the system keeps none.
    pub(super) fn compile(setup: &Setup, steps: Option<u64>) -> Result<Self, Failure> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_debug(false);
        environment.set_fuel(steps);
        environment.set_formatter(|out, state, value| minijinja::escape_formatter(out, state, &printed(value)));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("string", |value: &Jinja| printed(value).to_string());
        environment.add_filter("tojson", json::filter);
        // minijinja can loop over none, but templates use this test to rule it out.
        environment.add_test("iterable", |value: &Jinja| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("raise_exception", |message: String| Err::<Jinja, _>(failure(message)));
        let now = setup.now.as_deref().and_then(|now| DateTime::parse_from_rfc3339(now).ok());
        environment.add_function("strftime_now", move |format: &str| {
            let (mut text, now) = (String::new(), now.unwrap_or_else(|| chrono::Local::now().fixed_offset()));
            write!(text, "{}", now.format(format)).map(|()| text).map_err(|_| failure("bad date format"))
        });
        for (name, token) in &setup.special {
            environment.add_global(name.clone(), Jinja::from_serialize(token));
        }
        attempt(|| environment.add_template_owned(NAME, prepare(&setup.source)))?;
        Ok(Self(environment))
    }

    pub(super) fn render(&self, request: &[u8]) -> Result<String, Failure> {
        let (messages, variables, add_generation_prompt): (Jinja, Jinja, bool) = serde_json::from_slice(request)
            .map_err(|_| Failure::Other("the chat nests past the limit of 128 levels".to_owned()))?;
        let given = |name| variables.get_attr(name).ok().filter(|value| !value.is_undefined());
        let (tools, documents) = (given("tools"), given("documents"));
        let context = minijinja::context! { messages, tools, documents, add_generation_prompt, ..variables };
        let mut text = BoundedText(Vec::new());
        attempt(|| self.0.get_template(NAME)?.render_captured_to(context, &mut text).map(drop))?;
        String::from_utf8(text.0).map_err(|cause| Failure::Other(cause.to_string()))
    }
}

fn attempt(work: impl FnOnce() -> Result<(), minijinja::Error>) -> Result<(), Failure> {
    contain_panic(work).map_err(Failure::Other)?.map_err(|error| match error.kind() {
        ErrorKind::OutOfFuel => Failure::Overrun(Limit::Time),
        ErrorKind::WriteFailure => Failure::Overrun(Limit::Text),
        kind => {
            let line = error.line().map(|line| format!(" (its line {line})")).unwrap_or_default();
            let cause = error.detail().map_or_else(|| kind.to_string(), |it| it.chars().take(300).collect());
            Failure::Other(cause + &line)
        }
    })
}

struct BoundedText(Vec<u8>);

impl io::Write for BoundedText {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > TEXT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
