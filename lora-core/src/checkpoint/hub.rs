//! Downloads from the Hugging Face hub, into the cache that Python's `huggingface_hub` uses.
//!
//! The `hf-hub` crate is not used because it reads a file's version from a ranged GET. Mirrors give it only in the
//! answer to a HEAD, which is what Python sends.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use crate::atomic;
use crate::error::{Error, Result};

const MAX_REDIRECTS: usize = 5;
const ATTEMPTS: usize = 3;

/// One model repository. A file that the cache holds is used without asking the hub.
#[derive(Clone)]
pub(crate) struct Repository {
    id: String,
    /// This repository's folder in the cache.
    cache: PathBuf,
    endpoint: String,
    token: Option<String>,
    offline: bool,
    /// Set once the hub has failed to answer, so that each further file does not wait for it again.
    gave_up: Arc<AtomicBool>,
}

// By hand, to keep the token out of logs.
impl std::fmt::Debug for Repository {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Repository").field("id", &self.id).finish_non_exhaustive()
    }
}

/// What the hub says about one file.
struct Version {
    commit: String,
    etag: String,
    bytes: Option<u64>,
}

enum Answer {
    Found(Version),
    NoSuchFile,
    Refused(String),
    Unreachable(String),
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn folder_name(id: &str) -> String {
    format!("models--{}", id.replace('/', "--"))
}

impl Repository {
    pub(super) fn open(id: &str) -> Result<Self> {
        let user_cache =
            || variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = variable("HF_HOME").map(PathBuf::from).or_else(|| Some(user_cache()?.join("huggingface")));
        let cache = variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home.as_ref()?.join("hub")));
        let cache = cache.ok_or_else(|| Error::file(id, "there is no home folder to download into; set HF_HOME"))?;
        let token_file = variable("HF_TOKEN_PATH").map(PathBuf::from).or_else(|| Some(home?.join("token")));
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(token_file?).ok());
        let is_on = |value: String| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str());
        Ok(Self {
            id: id.to_owned(),
            cache: cache.join(folder_name(id)),
            endpoint: variable("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .to_owned(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| is_header_value(token)),
            offline: variable("HF_HUB_OFFLINE").is_some_and(is_on),
            gave_up: Arc::default(),
        })
    }

    pub(super) fn id(&self) -> &str {
        &self.id
    }

    pub(super) fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        // Once one file is cached, the others come from the same commit.
        let commit = fs::read_to_string(self.cache.join("refs/main")).ok().map(|commit| commit.trim().to_owned());
        let commit = commit.filter(|commit| is_file_name(commit));
        if let Some(commit) = &commit {
            let path = self.cache.join("snapshots").join(commit).join(name);
            if path.exists() {
                return Ok(Some(path));
            }
            let is_offline = self.offline || self.gave_up.load(Ordering::Relaxed);
            if is_offline || self.cache.join(".no_exist").join(commit).join(name).exists() {
                return Ok(None);
            }
        }
        if self.offline {
            return Err(
                self.error("is not a folder and not in the cache, and HF_HUB_OFFLINE is set; unset it to download")
            );
        }
        let revision = commit.as_deref().unwrap_or("main");
        match (self.ask(revision, name), &commit) {
            (Answer::Found(version), _) => self.download(revision, name, &version).map(Some),
            (Answer::NoSuchFile, Some(commit)) => {
                // Only a shortcut for next time: the cache may well be read-only.
                let _ = atomic::write(&self.cache.join(".no_exist").join(commit).join(name), "");
                Ok(None)
            }
            (Answer::NoSuchFile, None) => Ok(None),
            // A model that was downloaded keeps working without the network, or without its token.
            (Answer::Refused(_) | Answer::Unreachable(_), Some(commit)) if self.has_weights(commit) => {
                self.gave_up.store(true, Ordering::Relaxed);
                Ok(None)
            }
            (Answer::Refused(message), _) => Err(self.error(message)),
            (Answer::Unreachable(cause), _) => {
                Err(self.error(format!("is not a folder and not in the cache, and the hub cannot be reached: {cause}")))
            }
        }
    }

    fn error(&self, message: impl std::fmt::Display) -> Error {
        Error::file(&self.id, message)
    }

    fn url(&self, revision: &str, name: &str) -> String {
        format!("{}/{}/resolve/{revision}/{name}", self.endpoint, self.id)
    }

    fn request(&self, method: &str, url: &str, redirects: usize) -> ureq::Request {
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u16>().ok());
        let host = self.endpoint.split("://").last().and_then(|rest| rest.split([':', '/']).next()).unwrap_or_default();
        let no_proxy = variable("NO_PROXY").or_else(|| variable("no_proxy")).unwrap_or_default();
        let mut direct = no_proxy.split(',').map(str::trim).chain(["localhost", "127.0.0.1"]);
        let agent = ureq::builder()
            .try_proxy_from_env(!direct.any(|end| end == "*" || (!end.is_empty() && host.ends_with(end))))
            .redirects(redirects as u32)
            .redirect_auth_headers(ureq::RedirectAuthHeaders::SameHost)
            .timeout_connect(Duration::from_secs(10))
            .timeout_read(Duration::from_secs(seconds.unwrap_or(60).max(1).into()))
            .user_agent(concat!("lora-core/", env!("CARGO_PKG_VERSION")))
            .build();
        let request = agent.request(method, url).set("Accept-Encoding", "identity");
        match &self.token {
            Some(token) => request.set("Authorization", &format!("Bearer {token}")),
            None => request,
        }
    }

    fn ask(&self, revision: &str, name: &str) -> Answer {
        let mut url = self.url(revision, name);
        for _ in 0..MAX_REDIRECTS {
            let response = match self.request("HEAD", &url, 0).call() {
                Ok(response) => response,
                Err(ureq::Error::Status(status, response)) => {
                    return self.refusal(status, response.header("x-error-code"));
                }
                Err(ureq::Error::Transport(cause)) => return Answer::Unreachable(cause.to_string()),
            };
            // A redirect within the hub is a renamed repository. One that leaves it points at the file's content.
            let location = response.header("location");
            if let Some(path) = location.filter(|path| path.starts_with('/') && !path.starts_with("//")) {
                url = self.endpoint.splitn(4, '/').take(3).collect::<Vec<_>>().join("/") + path;
                continue;
            }
            let word = |name| {
                let value = response.header(name)?.trim_start_matches("W/").trim_matches('"');
                is_file_name(value).then(|| value.to_owned())
            };
            let bytes =
                response.header("x-linked-size").or(response.header("content-length").filter(|_| location.is_none()));
            return match (word("x-repo-commit"), word("x-linked-etag").or_else(|| word("etag"))) {
                (Some(commit), Some(etag)) => {
                    Answer::Found(Version { commit, etag, bytes: bytes.and_then(|bytes| bytes.parse().ok()) })
                }
                _ => Answer::Unreachable(format!("{} does not answer as a hub; check HF_ENDPOINT", self.endpoint)),
            };
        }
        Answer::Unreachable("it redirects too often".to_owned())
    }

    fn refusal(&self, status: u16, code: Option<&str>) -> Answer {
        let refused = |message: &str| Answer::Refused(message.to_owned());
        match (status, code) {
            (_, Some("GatedRepo")) => Answer::Refused(format!(
                "is gated; accept its terms at {}/{}, then set HF_TOKEN to an access token",
                self.endpoint, self.id
            )),
            (401, _) | (_, Some("RepoNotFound")) => refused(
                "no such folder, and no such repository on the hub; check the spelling, or set HF_TOKEN if it is private",
            ),
            (403, _) => refused(
                "no such folder, and the hub refuses access (403); check the spelling, or set HF_TOKEN if it is gated",
            ),
            (404, _) => Answer::NoSuchFile,
            _ => Answer::Unreachable(format!("it answered with status {status}")),
        }
    }

    fn has_weights(&self, commit: &str) -> bool {
        let is_weights = |path: PathBuf| path.extension().is_some_and(|end| end == "safetensors" || end == "bin");
        let snapshot = fs::read_dir(self.cache.join("snapshots").join(commit));
        snapshot.into_iter().flatten().flatten().any(|entry| is_weights(entry.path()))
    }

    fn download(&self, revision: &str, name: &str, version: &Version) -> Result<PathBuf> {
        let blob = self.cache.join("blobs").join(&version.etag);
        let link = self.cache.join("snapshots").join(&version.commit).join(name);
        let partial = blob.with_file_name(format!("{}.partial", version.etag));
        let lock_path =
            self.cache.with_file_name(".locks").join(folder_name(&self.id)).join(format!("{}.lock", version.etag));
        for folder in [blob.parent(), link.parent(), lock_path.parent()].into_iter().flatten() {
            fs::create_dir_all(folder).map_err(|cause| Error::io(folder, cause))?;
        }
        // Several processes, such as the ranks of one job, may want the file at once: one fetches, the others wait.
        let lock = File::create(&lock_path).and_then(|lock| lock.lock().map(|()| lock));
        let _lock = lock.map_err(|cause| Error::io(&lock_path, cause))?;
        if !link.exists() {
            if !blob.exists() {
                let attempt = |_| self.fetch(&self.url(revision, name), name, &partial, version.bytes);
                (1..ATTEMPTS)
                    .fold(attempt(()), |outcome, _| outcome.or_else(|_| attempt(())))
                    .map_err(|cause| self.error(format!("could not download {name}: {cause}; run again to resume")))?;
                fs::rename(&partial, &blob).map_err(|cause| Error::io(&blob, cause))?;
            }
            point_at(&blob, &link, name).map_err(|cause| Error::io(&link, cause))?;
        }
        let reference = self.cache.join("refs/main");
        if fs::read_to_string(&reference).ok().as_ref() != Some(&version.commit) {
            atomic::write(&reference, &version.commit)?;
        }
        Ok(link)
    }

    /// Completes the file at `partial`, from where an earlier attempt stopped.
    fn fetch(&self, url: &str, name: &str, partial: &Path, bytes: Option<u64>) -> io::Result<()> {
        let mut file = File::options().create(true).append(true).open(partial)?;
        let present = file.metadata()?.len();
        let mut request = self.request("GET", url, MAX_REDIRECTS);
        if present > 0 && bytes.is_some_and(|bytes| present < bytes) {
            request = request.set("Range", &format!("bytes={present}-"));
        }
        let response = request.call().map_err(io::Error::other)?;
        if response.status() != 206 {
            file.set_len(0)?;
        }
        let start = file.seek(io::SeekFrom::End(0))?;
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left");
        let bar = ProgressBar::new(bytes.unwrap_or(0))
            .with_style(style.map_err(io::Error::other)?)
            .with_message(format!("Downloading {}", name.escape_debug()))
            .with_position(start);
        let received = start + io::copy(&mut bar.wrap_read(response.into_reader()), &mut file)?;
        bar.finish_and_clear();
        match bytes {
            Some(bytes) if bytes != received => Err(io::Error::other(format!("got {received} bytes of {bytes}"))),
            _ => file.sync_all(),
        }
    }
}

/// A commit or an etag becomes a file name, so the server must not be able to put a path there.
fn is_file_name(word: &str) -> bool {
    (1..=128).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// The client would quote any other token in its error message.
fn is_header_value(token: &str) -> bool {
    !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic())
}

#[cfg(unix)]
fn point_at(blob: &Path, link: &Path, name: &str) -> io::Result<()> {
    let up = "../".repeat(name.split('/').count() + 1);
    let target = Path::new(&up).join("blobs").join(blob.file_name().unwrap_or_default());
    let _ = fs::remove_file(link);
    std::os::unix::fs::symlink(target, link).or_else(|_| fs::rename(blob, link))
}

#[cfg(not(unix))]
fn point_at(blob: &Path, link: &Path, _name: &str) -> io::Result<()> {
    fs::rename(blob, link)
}
