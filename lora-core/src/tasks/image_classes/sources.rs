//! Labelled images as a data set holds them: in a folder for each class, or inside Parquet.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::heads::ClassIds;
use crate::images::ImageFile;
use crate::records::{DataFiles, Entry, ImageFolder, Warnings, holds_data_files};
use crate::setting::{LABEL_FIELD, RANDOM_CROP, RANDOM_FLIP};
use crate::tasks::{DataOptions, Source};
use crate::terminal::counted;

const LAYOUT: &str = "this model needs a folder with one folder of images for each class, such as cat/1.jpg, or Parquet with images in it";

/// Each image with the id of its class, and how many files were left out.
pub(super) fn labelled(source: &mut Source<'_>, classes: &ClassIds) -> Result<Vec<(ImageFile, u32)>> {
    let (files, options, warnings) = (source.files, source.encoder.options, &mut source.warnings);
    let (mut images, mut skipped, mut taken) = (Vec::new(), Vec::new(), Vec::<PathBuf>::new());
    for folder in files.folders() {
        let listing = ImageFolder::read(&folder)?;
        if listing.classes.is_empty() {
            continue;
        }
        listing.skipped.iter().try_for_each(|file| refuse_other_labels(file, &folder))?;
        for (name, paths) in listing.classes {
            let class = classes.get(&name).map_err(|why| Error::file(folder.join(&name), why))?;
            images.extend(paths.into_iter().map(|path| (ImageFile::at(path), class)));
        }
        skipped.extend(listing.skipped);
        taken.push(folder);
    }
    if let Some(first) = skipped.first() {
        let count = counted(skipped.len(), "file");
        warnings.add(first.display(), format_args!("is not an image in a class's folder, and is left out ({count})"));
    }
    let rest = files.without_folders(|folder: &Path| taken.iter().any(|it| it == folder));
    let no_images = |path: &Path| Error::file(path, format!("has no images in class folders; {LAYOUT}"));
    if let Some(folder) = rest.folders().iter().find(|folder| !holds_data_files(folder)) {
        return Err(no_images(folder));
    }
    let entries = rest.entries(warnings)?;
    source.heeded.extend([RANDOM_CROP, RANDOM_FLIP].into_iter().chain(entries.first().map(|_| LABEL_FIELD)));
    source.facts.skipped = skipped.len();
    for entry in entries {
        if !embedded(&entry, classes, options, warnings, &mut images)? {
            return Err(Error::file(entry.path, format!("is a file with no images in it; {LAYOUT}")));
        }
    }
    if images.is_empty() { Err(no_images(&files.name)) } else { Ok(images) }
}

/// The `datasets` library takes labels from a `metadata` table, where folders then need not be classes.
fn refuse_other_labels(file: &Path, folder: &Path) -> Result<()> {
    use crate::records::{AnyOf, Fields, values};

    if file.file_stem().is_none_or(|stem| stem != "metadata") {
        return Ok(());
    }
    let differs = |fields: &Fields| {
        let text = |name| values::text(name, values::filled(fields, name)?).ok();
        text("file_name").zip(text("label")).is_some_and(|(name, label)| {
            !file.with_file_name(name.trim().replace('\\', "/")).starts_with(folder.join(label.trim()))
        })
    };
    let fix = "move each image to its label's folder, or remove this table if the folders are the classes";
    match DataFiles::open([file])?.find_record(&AnyOf(&["file_name", "label"]), None, differs) {
        Some(_) => Err(Error::file(file, format!("has labels other than the names of the images' folders; {fix}"))),
        None => Ok(()),
    }
}

/// Whether the file is a table with images.
#[cfg(feature = "parquet")]
fn embedded(
    entry: &Entry,
    classes: &ClassIds,
    options: &DataOptions,
    warnings: &mut Warnings,
    images: &mut Vec<(ImageFile, u32)>,
) -> Result<bool> {
    use crate::records::values::same_name;
    use crate::records::{DataFile, Record};

    if !entry.is_parquet() {
        return Ok(false);
    }
    let file = DataFile::open(entry, None, warnings)?;
    let is_label =
        |name: &str| [options.label_field.as_deref().unwrap_or("label"), "labels"].iter().any(|it| same_name(name, it));
    file.for_each_image(&is_label, &mut |place, fields, bytes| {
        let record = Record::in_file(&fields, &file, place);
        let class = crate::tasks::classes::labels::class(&record, options, "image", classes);
        images.push((
            ImageFile::in_memory(place.name(&file.path), bytes),
            class.map_err(|why| place.error(&file.path, why))?,
        ));
        record.finish().iter().for_each(|warning| warnings.count(|| place.name(&file.path), warning));
        Ok(())
    })
}

#[cfg(not(feature = "parquet"))]
fn embedded(
    entry: &Entry,
    _: &ClassIds,
    _: &DataOptions,
    _: &mut Warnings,
    _: &mut Vec<(ImageFile, u32)>,
) -> Result<bool> {
    if entry.is_parquet() { Err(crate::records::needs_feature(&entry.path, "parquet")) } else { Ok(false) }
}
