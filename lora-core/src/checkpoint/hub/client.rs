//! Requests to the hub: redirects, retries, and what each failure means.

use std::fmt;
use std::sync::LazyLock;
use std::time::Duration;

use ureq::{Agent, Response};
use url::Url;

use super::environment::{self, variable};
use super::pause::asked_pause;
use crate::terminal::{counted, warn};

const MAX_REDIRECTS: usize = 5;
const ATTEMPTS: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// Twice as long as the hub's rate limits last.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

/// Why a request gave nothing.
#[derive(Debug)]
pub(super) enum Failure {
    /// Only the hub's own `EntryNotFound` is certain. A mirror answers with a bare 404.
    NoSuchFile {
        is_certain: bool,
    },
    /// Asking again will not help.
    Refused(String),
    /// An answer that another attempt may improve on, and how long the server asks us to wait.
    Passing(String, Option<Duration>),
    NoAnswer(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoSuchFile { .. } => formatter.write_str("the hub has no such file"),
            Self::Refused(why) => formatter.write_str(why),
            Self::Passing(why, _) => write!(formatter, "{why}; try again later"),
            Self::NoAnswer(why) => write!(formatter, "the hub cannot be reached: {why}"),
        }
    }
}

/// What the hub says about one file.
#[derive(Debug, Clone)]
pub(super) struct Version {
    pub(super) commit: String,
    pub(super) etag: String,
    pub(super) bytes: Option<u64>,
}

/// One for the process, so that connections are used again.
static AGENT: LazyLock<Agent> = LazyLock::new(|| {
    let seconds = variable(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|seconds| seconds.parse::<u16>().ok());
    let endpoint = Url::parse(&environment::endpoint()).ok();
    let host = endpoint.as_ref().and_then(Url::host_str).unwrap_or_default();
    let no_proxy = variable(&["NO_PROXY", "no_proxy"]).unwrap_or_default();
    let mut direct = no_proxy.split(',').map(str::trim).chain(["localhost", "127.0.0.1"]);
    ureq::builder()
        .try_proxy_from_env(!direct.any(|end| end == "*" || (!end.is_empty() && host.ends_with(end))))
        .redirects(0)
        .timeout_connect(Duration::from_secs(10))
        .timeout_read(Duration::from_secs(seconds.unwrap_or(60).max(1).into()))
        .user_agent(concat!("lora-core/", env!("CARGO_PKG_VERSION")))
        .build()
});

/// Runs `attempt` until it succeeds or fails for good, with growing pauses.
pub(super) fn with_retries<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    for earlier in 0..ATTEMPTS - 1 {
        let asked = match attempt() {
            Err(Failure::Passing(why, Some(asked))) if asked > LONGEST_PAUSE => {
                return Err(Failure::Passing(format!("{why}, and asks to wait {} seconds", asked.as_secs()), None));
            }
            Err(Failure::Passing(why, Some(asked))) => {
                if let seconds @ 1.. = asked.as_secs() as usize {
                    warn(format_args!("{why}; waiting {} as it asks", counted(seconds, "second")));
                }
                asked
            }
            Err(Failure::Passing(..) | Failure::NoAnswer(_)) => Duration::ZERO,
            outcome => return outcome,
        };
        std::thread::sleep(asked.max(FIRST_PAUSE * 2_u32.pow(earlier)));
    }
    attempt()
}

pub(super) fn version(url: &Url) -> Result<Version, Failure> {
    // A redirect that describes the file points at its content, in a store that knows no commits.
    let is_described = |response: &Response| response.has("x-repo-commit") && response.has("x-linked-etag");
    let response = with_retries(|| follow("HEAD", url, None, is_described))?;
    let word = |name| {
        let value = response.header(name)?.trim_start_matches("W/").trim_matches('"');
        is_file_name(value).then(|| value.to_owned())
    };
    let own_length = response.header("content-length").filter(|_| !response.has("location"));
    let bytes = response.header("x-linked-size").or(own_length).and_then(|bytes| bytes.parse().ok());
    match (word("x-repo-commit"), word("x-linked-etag").or_else(|| word("etag"))) {
        (Some(commit), Some(etag)) => Ok(Version { commit, etag, bytes }),
        _ => Err(not_a_hub()),
    }
}

/// One attempt. `range` is written as in HTTP, such as `100-` or `0-7`.
pub(super) fn get(url: &Url, range: Option<&str>) -> Result<Response, Failure> {
    follow("GET", url, range, |_| false)
}

pub(super) fn not_a_hub() -> Failure {
    Failure::Refused(format!("{} does not answer as a hub; check HF_ENDPOINT", environment::endpoint()))
}

/// A commit or an etag becomes a file name, so the server must not be able to put a path there.
pub(super) fn is_file_name(word: &str) -> bool {
    (1..=128).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

fn follow(method: &str, first: &Url, range: Option<&str>, is_last: fn(&Response) -> bool) -> Result<Response, Failure> {
    let mut url = first.clone();
    for _ in 0..=MAX_REDIRECTS {
        let mut request = AGENT.request_url(method, &url).set("Accept-Encoding", "identity");
        if let Some(token) = environment::token().filter(|_| url.origin() == first.origin()) {
            request = request.set("Authorization", &format!("Bearer {token}"));
        }
        if let Some(range) = range {
            request = request.set("Range", &format!("bytes={range}"));
        }
        let response = request.call().map_err(|error| match error {
            ureq::Error::Status(_, response) => refusal(&response),
            ureq::Error::Transport(cause) => Failure::NoAnswer(cause.to_string()),
        })?;
        match response.header("location").filter(|_| response.status() >= 300 && !is_last(&response)) {
            Some(location) => url = url.join(location).map_err(|_| not_a_hub())?,
            None => return Ok(response),
        }
    }
    Err(Failure::Refused("the hub redirects too often".to_owned()))
}

fn refusal(response: &Response) -> Failure {
    let refused = |message: &str| Failure::Refused(message.to_owned());
    match (response.status(), response.header("x-error-code")) {
        (404, Some("EntryNotFound")) => Failure::NoSuchFile { is_certain: true },
        (404, None) => Failure::NoSuchFile { is_certain: false },
        (_, Some("GatedRepo")) => {
            refused("it is gated; accept its terms on its page of the hub, then set HF_TOKEN to an access token")
        }
        (_, Some("RevisionNotFound")) => refused("the hub has no such branch, tag or commit; check its spelling"),
        (401, _) | (_, Some("RepoNotFound")) => refused(
            "no such folder, and no such repository on the hub; check the spelling, or set HF_TOKEN if it is private",
        ),
        (403, _) => refused(
            "no such folder, and the hub refuses access (403); check the spelling, or set HF_TOKEN if it is gated",
        ),
        (status @ (408 | 429 | 500..), _) => {
            let header = |name: &str| response.all(name).join(",");
            let cause = if status == 429 { ", its rate limit" } else { "" };
            Failure::Passing(format!("the hub answered with status {status}{cause}"), asked_pause(status, header))
        }
        (status, _) => Failure::Refused(format!("the hub answered with status {status}")),
    }
}
