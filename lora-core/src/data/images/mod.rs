//! Folders of `CLASS/image`.

mod decode;
mod processor;
mod resize;

use std::fs;
use std::path::{Path, PathBuf};

pub(super) use processor::Processor;

use super::classes::ClassIds;
use super::dataset::Contents;
use super::example::{Digest, Example};
use super::parallel;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::task::Model;

const EXTENSIONS: [&str; 10] = ["bmp", "gif", "jfif", "jpe", "jpeg", "jpg", "png", "tif", "tiff", "webp"];
/// Pictures that cannot be decoded. Skipping these like stray files would lose data unnoticed.
const UNREADABLE: [&str; 4] = ["avif", "heic", "heif", "jxl"];
/// What archivers and file servers leave beside a user's folders.
const LITTER: [&str; 4] = ["__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"];
/// How deep folders may nest inside a class. It also ends a loop of links.
const MAX_DEPTH: usize = 16;

/// The images of each class, both in sorted order.
#[derive(Default)]
struct Listing {
    classes: Vec<(String, Vec<PathBuf>)>,
    skipped: usize,
}

pub(super) fn class_names(folder: &Path) -> Result<Vec<String>> {
    Ok(Listing::read(folder)?.classes.into_iter().map(|(name, _)| name).collect())
}

/// Decodes every image once, so that a damaged one stops the run before its first step, and keeps only the paths.
pub(super) fn load(folder: &Path, model: &Model, checkpoint: &Checkpoint) -> Result<Contents> {
    const LAYOUT: &str = "this model needs a folder with one folder of images for each class, such as cat/1.jpg";
    if folder.is_file() {
        return Err(Error::file(folder, format!("is a file; {LAYOUT}")));
    }
    let listing = Listing::read(folder)?;
    if listing.classes.is_empty() {
        return Err(Error::file(folder, format!("has no images in class folders; {LAYOUT}")));
    }
    let processor = Processor::from_checkpoint(checkpoint)?;
    let ids = ClassIds::new(model.labels());
    let mut files = Vec::new();
    for (name, paths) in listing.classes {
        let class = ids.get(&name).map_err(|why| Error::file(folder.join(&name), why))?;
        files.extend(paths.into_iter().map(|path| (path, class)));
    }
    let examples = parallel::try_map(&files, 16, |(path, class)| {
        let mut digest = Digest::new();
        digest.add_bytes(&processor.fitted(path)?.bytes);
        Ok(Example::Image { path: path.clone(), class: *class, digest: digest.0 })
    })?;
    let (classes, skipped) = (model.labels(), listing.skipped);
    Ok(Contents { examples, skipped, classes, processor: Some(processor), ..Contents::default() })
}

impl Listing {
    fn read(folder: &Path) -> Result<Self> {
        let mut listing = Self::default();
        for entry in visible_entries(folder)? {
            if !entry.is_dir() {
                listing.skipped += 1;
                continue;
            }
            let mut images = Vec::new();
            listing.collect(&entry, 0, &mut images)?;
            if !images.is_empty() {
                listing.classes.push((entry.file_name().unwrap_or_default().to_string_lossy().into_owned(), images));
            }
        }
        // Training on "train" against "test" would run, and mean nothing.
        let is_split = |(name, images): &(String, Vec<PathBuf>)| {
            let nested = images.iter().all(|image| image.parent() != Some(&folder.join(name)));
            nested && ["train", "test", "val", "valid", "validation"].contains(&name.to_lowercase().as_str())
        };
        if let Some((name, _)) = listing.classes.first().filter(|_| listing.classes.iter().all(is_split)) {
            let part = folder.join(name);
            return Err(Error::file(
                folder,
                format!("holds splits, not classes; name one, such as {}", part.display()),
            ));
        }
        Ok(listing)
    }

    fn collect(&mut self, folder: &Path, depth: usize, images: &mut Vec<PathBuf>) -> Result<()> {
        if depth > MAX_DEPTH {
            return Err(Error::file(folder, format!("nests deeper than the limit of {MAX_DEPTH} folders")));
        }
        for entry in visible_entries(folder)? {
            let extension = entry.extension().unwrap_or_default().to_string_lossy().to_lowercase();
            if entry.is_dir() {
                self.collect(&entry, depth + 1, images)?;
            } else if EXTENSIONS.contains(&extension.as_str()) {
                images.push(entry);
            } else if UNREADABLE.contains(&extension.as_str()) {
                return Err(Error::file(entry, "this image format cannot be read; convert it to JPEG or PNG"));
            } else {
                self.skipped += 1;
            }
        }
        Ok(())
    }
}

fn visible_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.map_err(|cause| Error::io(folder, cause))?;
    entries.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        !name.starts_with('.') && !LITTER.contains(&&*name)
    });
    entries.sort();
    Ok(entries)
}
