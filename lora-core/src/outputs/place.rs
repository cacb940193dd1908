//! Which file a path stands for, however it is spelt.

use std::fs::File;
use std::path::{Component, Path, PathBuf};

/// The same for all paths and links to one file or folder.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct FileId(#[cfg(unix)] [u64; 2], #[cfg(not(unix))] PathBuf);

#[cfg(unix)]
impl FileId {
    pub(crate) fn of(path: &Path) -> Option<Self> {
        path.metadata().ok().map(Self::from_metadata)
    }

    /// Whether `path` still leads to the `file` that was opened there.
    pub(super) fn is_at(file: &File, path: &Path) -> bool {
        file.metadata().ok().map(Self::from_metadata) == Self::of(path)
    }

    fn from_metadata(metadata: std::fs::Metadata) -> Self {
        use std::os::unix::fs::MetadataExt;

        Self([metadata.dev(), metadata.ino()])
    }
}

#[cfg(not(unix))]
impl FileId {
    pub(crate) fn of(path: &Path) -> Option<Self> {
        path.canonicalize().ok().map(Self)
    }

    pub(super) fn is_at(_: &File, path: &Path) -> bool {
        path.exists()
    }
}

/// Whether both paths lead to one file or folder that exists.
pub(crate) fn is_same(one: &Path, other: &Path) -> bool {
    FileId::of(&resolved(one)).is_some_and(|id| Some(id) == FileId::of(&resolved(other)))
}

/// Whether `path` is, or would be, inside `folder`.
pub(crate) fn is_below(path: &Path, folder: &Path) -> bool {
    resolved(path).starts_with(resolved(folder))
}

/// Where `path` would lead once its missing folders were made: absolute, with no link and no `..`.
pub(super) fn resolved(path: &Path) -> PathBuf {
    let mut place = PathBuf::new();
    for part in std::path::absolute(Path::new(".").join(path)).unwrap_or_else(|_| path.to_owned()).components() {
        match part {
            Component::ParentDir => _ = place.pop(),
            _ => place.push(part),
        }
        place = place.canonicalize().unwrap_or(place);
    }
    place
}

/// `path` as it was named, unless it goes by way of a folder that is not there.
pub(super) fn direct(path: &Path) -> PathBuf {
    let is_detour = |part: &Path| part.ends_with("..") && !part.exists();
    if path.ancestors().any(is_detour) {
        resolved(path)
    } else if path.as_os_str().is_empty() {
        ".".into()
    } else {
        path.to_owned()
    }
}

/// Whether `path` is among a repository's files in a cache of the Hugging Face hub.
pub(crate) fn is_in_hub_cache(path: &Path) -> bool {
    let is_repository = |folder: &Path| {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        ["models--", "datasets--"].iter().any(|kind| name.starts_with(kind)) && folder.join("snapshots").is_dir()
    };
    [path, path.parent().unwrap_or(path)].iter().any(|path| resolved(path).ancestors().any(is_repository))
}
