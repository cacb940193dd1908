//! Folders of `CLASS/image`.

use std::path::{Path, PathBuf};

use super::folder::{files_below, visible_entries};
use crate::error::{Error, Result};

const EXTENSIONS: [&str; 10] = ["bmp", "gif", "jfif", "jpe", "jpeg", "jpg", "png", "tif", "tiff", "webp"];
/// Pictures that cannot be decoded. Skipping these like stray files would lose data unnoticed.
const UNREADABLE: [&str; 4] = ["avif", "heic", "heif", "jxl"];
const SPLITS: [&str; 9] = ["train", "training", "test", "testing", "val", "valid", "validation", "dev", "eval"];

/// The images of each class, both in sorted order.
#[derive(Default)]
pub(crate) struct ImageFolder {
    pub(crate) classes: Vec<(String, Vec<PathBuf>)>,
    pub(crate) skipped: Vec<PathBuf>,
}

impl ImageFolder {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let mut listing = Self::default();
        for entry in visible_entries(folder)? {
            if !entry.is_dir() {
                listing.skipped.push(entry);
                continue;
            }
            let mut images = Vec::new();
            listing.collect(&entry, &mut images)?;
            if !images.is_empty() {
                listing.classes.push((entry.file_name().unwrap_or_default().to_string_lossy().into_owned(), images));
            }
        }
        // Training on "train" against "test" would run, and mean nothing.
        let is_split = |(name, images): &(String, Vec<PathBuf>)| {
            let nested = images.iter().all(|image| image.parent() != Some(&folder.join(name)));
            (nested || listing.classes.len() > 1) && SPLITS.contains(&name.to_lowercase().as_str())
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

    /// Every image below `folder`, whatever its class, and the other files.
    pub(crate) fn unlabelled(folder: &Path) -> Result<[Vec<PathBuf>; 2]> {
        let (mut listing, mut images) = (Self::default(), Vec::new());
        listing.collect(folder, &mut images).map(|()| [images, listing.skipped])
    }

    fn collect(&mut self, folder: &Path, images: &mut Vec<PathBuf>) -> Result<()> {
        for file in files_below(folder)? {
            let extension = file.extension().unwrap_or_default().to_string_lossy().to_lowercase();
            if EXTENSIONS.contains(&extension.as_str()) {
                images.push(file);
            } else if UNREADABLE.contains(&extension.as_str()) {
                return Err(Error::file(file, "this image format cannot be read; convert it to JPEG or PNG"));
            } else {
                self.skipped.push(file);
            }
        }
        Ok(())
    }
}
