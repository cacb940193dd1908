//! Downloads from the Hugging Face hub, into the cache that Python's `huggingface_hub` uses.
//!
//! The `hf-hub` crate is not used because it reads a file's version from a ranged GET. Mirrors give it only in the
//! answer to a HEAD, which is what Python sends.

mod cache;
mod client;
mod environment;
mod pause;
mod transfer;

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};
use url::Url;

use self::cache::Cache;
use self::client::{Failure, Version};
pub(super) use self::transfer::RemoteFile;
use super::hub_id::HubId;
use crate::atomic;
use crate::error::{Error, Result};
use crate::terminal::{printable, warn};

/// One repository at one revision. A file that the cache holds is used without asking the hub.
#[derive(Debug, Clone)]
pub(crate) struct Repository {
    id: HubId,
    is_data_set: bool,
    cache: Cache,
    /// Set once the hub has failed to answer at all, so that each further file does not wait for it again.
    is_unreachable: Arc<AtomicBool>,
}

enum Lookup {
    Cached(PathBuf),
    OnHub(Version),
    Absent,
}

/// The part of the hub's description of a repository that names its files.
#[derive(Serialize, Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Serialize, Deserialize)]
struct Sibling {
    rfilename: String,
}

/// The files that a mirror did not find. That is believed for the life of the process, and not written down.
fn not_found() -> MutexGuard<'static, BTreeSet<PathBuf>> {
    static NOT_FOUND: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    NOT_FOUND.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Repository {
    pub(super) fn model(id: HubId) -> Result<Self> {
        Self::open(id, false)
    }

    /// Its files are named from the top of the repository, whatever path the id has inside it.
    pub(crate) fn data_set(id: &HubId) -> Result<Self> {
        Self::open(HubId { inside: String::new(), ..id.clone() }, true)
    }

    fn open(id: HubId, is_data_set: bool) -> Result<Self> {
        let homeless = || Error::file(id.to_string(), "there is no home folder to download into; set HF_HOME");
        let folder =
            format!("{}--{}", if is_data_set { "datasets" } else { "models" }, id.repository.replace('/', "--"));
        let cache = Cache(environment::cache().ok_or_else(homeless)?.join(folder));
        Ok(Self { id, is_data_set, cache, is_unreachable: Arc::default() })
    }

    pub(super) fn id(&self) -> &HubId {
        &self.id
    }

    /// The local path of the file `name`, downloaded if need be, or `None` if the repository has no such file.
    pub(crate) fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let name = &self.full_name(name);
        let version = match self.look_up(name)? {
            Lookup::Cached(path) => return Ok(Some(path)),
            Lookup::Absent => return Ok(None),
            Lookup::OnHub(version) => version,
        };
        let url = self.file_url(&version.commit, name)?;
        let path = self.cache.store(name, &version, |partial| {
            transfer::download(&url, name, &version, partial).map_err(|failure| self.could_not_fetch(name, &failure))
        })?;
        self.cache.set_commit(self.revision(), &version.commit).map(|()| Some(path))
    }

    /// The file `name`, and the path that it will have, if it is on the hub and not yet in the cache.
    pub(super) fn remote(&self, name: &str) -> Result<Option<(PathBuf, RemoteFile)>> {
        let name = &self.full_name(name);
        let Lookup::OnHub(Version { commit, bytes: Some(length), .. }) = self.look_up(name)? else { return Ok(None) };
        // What is fetched later must be the file whose header is read now.
        self.cache.set_commit(self.revision(), &commit)?;
        Ok(Some((self.cache.snapshot(&commit, name), RemoteFile::new(self.file_url(&commit, name)?, length))))
    }

    /// The names of all the files.
    pub(crate) fn list(&self) -> Result<Vec<String>> {
        let commit = self.cache.commit(self.revision());
        let cached = commit.as_ref().and_then(|commit| fs::read(self.cache.listing(commit)).ok());
        let listing: Listing = match cached.and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
            Some(listing) => listing,
            None => self.fetch_listing(commit.as_deref().unwrap_or(self.revision()))?,
        };
        let names = listing.siblings.into_iter().map(|sibling| sibling.rfilename);
        Ok(names.filter(|name| super::names::stays_inside(name)).collect())
    }

    fn fetch_listing(&self, revision: &str) -> Result<Listing> {
        self.refuse_if_offline()?;
        let repository = ["api", "datasets"].into_iter().chain(self.id.repository.split('/'));
        let url = self.url(repository.chain(["revision", revision]))?;
        let fetched = client::with_retries(|| {
            let text = client::get(&url, None)?.into_string().map_err(|cause| Failure::NoAnswer(cause.to_string()))?;
            let listing = serde_json::from_str::<Listing>(&text).ok();
            Ok((listing.filter(|it| client::is_file_name(&it.sha)).ok_or_else(client::not_a_hub)?, text))
        });
        let (listing, text) = fetched.map_err(|failure| match failure {
            Failure::NoSuchFile { .. } => self.error("no such file or folder, and no such data set on the hub"),
            other => self.error(format!("no such file or folder here; as a data set of the hub: {other}")),
        })?;
        // Only a shortcut for next time.
        let _ = atomic::write(&self.cache.listing(&listing.sha), text);
        self.cache.set_commit(self.revision(), &listing.sha).map(|()| listing)
    }

    fn look_up(&self, name: &str) -> Result<Lookup> {
        // Once one file is cached, the others come from the same commit.
        let commit = self.cache.commit(self.revision());
        let absence = commit.as_ref().map(|commit| self.cache.absence(commit, name));
        if let Some((commit, absence)) = commit.as_ref().zip(absence.as_ref()) {
            let path = self.cache.snapshot(commit, name);
            if path.exists() {
                return Ok(Lookup::Cached(path));
            }
            let is_cut_off = environment::is_offline() || self.is_unreachable.load(Ordering::Relaxed);
            if is_cut_off || absence.exists() || not_found().contains(absence) {
                return Ok(Lookup::Absent);
            }
        }
        self.refuse_if_offline()?;
        let revision = commit.as_deref().unwrap_or(self.revision());
        match (client::version(&self.file_url(revision, name)?), absence) {
            (Ok(version), _) => return Ok(Lookup::OnHub(version)),
            (Err(Failure::NoSuchFile { is_certain }), Some(absence)) => {
                // Only a shortcut for next time: the cache may well be read-only.
                let _ = is_certain.then(|| atomic::write(&absence, ""));
                not_found().insert(absence);
            }
            (Err(Failure::NoSuchFile { .. }), None) => {}
            (Err(failure @ Failure::NoAnswer(_)), Some(_)) if self.is_usable_without_network(revision)? => {
                self.is_unreachable.store(true, Ordering::Relaxed);
                let (id, fix) = (&self.id, "HF_HUB_OFFLINE=1 skips this wait");
                warn(format_args!("{id}: {failure}; going on with the cached files, which lack {name}; {fix}"));
            }
            (Err(failure), Some(_)) => return Err(self.could_not_fetch(name, &failure)),
            (Err(failure), None) => return Err(self.error(printable(&failure.to_string()))),
        }
        Ok(Lookup::Absent)
    }

    /// Weights are fetched last, so a cache that has them is whole. It is trusted only when the hub as a whole is gone.
    fn is_usable_without_network(&self, commit: &str) -> Result<bool> {
        let is_weights = |path: PathBuf| path.extension().is_some_and(|end| end == "safetensors" || end == "bin");
        let folder = fs::read_dir(self.cache.snapshot(commit, &self.id.inside));
        Ok(folder.into_iter().flatten().flatten().any(|entry| is_weights(entry.path()))
            && matches!(client::get(&self.file_url(commit, "config.json")?, Some("0-0")), Err(Failure::NoAnswer(_))))
    }

    fn refuse_if_offline(&self) -> Result<()> {
        if environment::is_offline() {
            let why = "no such file or folder, and not in the cache while HF_HUB_OFFLINE is set; unset it to download";
            return Err(self.error(why));
        }
        Ok(())
    }

    fn revision(&self) -> &str {
        self.id.revision.as_deref().unwrap_or("main")
    }

    fn full_name(&self, name: &str) -> String {
        if self.id.inside.is_empty() { name.to_owned() } else { format!("{}/{name}", self.id.inside) }
    }

    fn file_url(&self, revision: &str, name: &str) -> Result<Url> {
        let repository = self.is_data_set.then_some("datasets").into_iter().chain(self.id.repository.split('/'));
        self.url(repository.chain(["resolve", revision]).chain(name.split('/')))
    }

    fn url<'a>(&self, parts: impl Iterator<Item = &'a str>) -> Result<Url> {
        let bad = || Error::invalid("HF_ENDPOINT is not a URL such as https://example.org");
        let mut url = Url::parse(&environment::endpoint()).map_err(|_| bad())?;
        url.path_segments_mut().map_err(|()| bad())?.pop_if_empty().extend(parts);
        Ok(url)
    }

    fn could_not_fetch(&self, name: &str, failure: &Failure) -> Error {
        self.error(printable(&format!("could not fetch {name}: {failure}. HF_HUB_OFFLINE=1 uses only what is cached")))
    }

    fn error(&self, message: impl std::fmt::Display) -> Error {
        Error::file(self.id.to_string(), message)
    }
}
