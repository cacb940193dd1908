//! Image classification.

mod sources;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use lora_derive::task;

use super::example::Media;
use super::prediction::rows;
use super::{
    Batch, DataOptions, Decode, Encoder, Example, Input, Inputs, Metric, Prediction, Preview, Source, Stats,
    TrainingTask, classes,
};
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::heads::{ClassIds, Head};
use crate::images::{Augmentation, ImageFile, Processor};
use crate::model::next_training_key;
use crate::network::{ImageClassifier, Loss, Model, Pass, Task};
use crate::parallel;
use crate::records::{DataFiles, Fields, ImageFolder};
use crate::terminal::counted;

#[derive(Debug)]
struct ImageClassification {
    classes: ClassIds,
    processor: Processor,
    augmentation: Augmentation,
}

#[task(id = "classify")]
impl TrainingTask for ImageClassification {
    type Target = u32;

    const HEAD: Head = Head::IMAGE_CLASSES;
    const METRICS: &[Metric] = classes::METRICS;

    /// Decodes every image once, so that a damaged one stops the run before its first step.
    fn read(source: &mut Source<'_>) -> Result<(Self, Vec<Example<u32>>)> {
        let (classes, options) = (ClassIds::new(source.encoder.model.labels()), source.encoder.options);
        let (images, processor) = (sources::labelled(source, &classes)?, processor(&source.encoder)?);
        let digests = parallel::try_map(&images, 16, |(file, _)| processor.digest(file))?;
        source.facts.classes = Some((classes.names().to_vec(), images.iter().map(|&(_, class)| class).collect()));
        let example = |((file, class), digest): ((ImageFile, u32), u64)| {
            let label = ("label".to_owned(), classes.name(class).into());
            let record = source.count_record(|| record_of(&file.path).into_iter().chain([label]).collect());
            Example { record, continues: false, ..Example::new([], class).of_media(Media::Image(file), digest) }
        };
        let examples = images.into_iter().zip(digests).map(example).collect();
        let augmentation = Augmentation { crop: options.random_crop, flip: options.random_flip };
        Ok((Self { classes, processor, augmentation }, examples))
    }

    fn loss(&self, batch: &Batch<'_, u32>) -> Result<Loss> {
        let (model, files) = (batch.model(), Vec::from_iter(batch.examples().flat_map(images).cloned()));
        let key = (self.augmentation != Augmentation::default()).then(|| next_training_key(model)).flatten();
        let pixels =
            self.processor.batch(&files, key.map(|key| (self.augmentation, key)).unwrap_or_default(), model)?;
        let logits = classifier(model)?.logits(&pixels, &batch.pass())?;
        classes::loss(&logits, batch.examples().map(|example| example.target).collect())
    }

    fn preview(&self, example: &Example<u32>, _: Decode<'_>) -> Result<Preview> {
        let path = String::from_iter(images(example).map(|file| file.path.to_string_lossy()));
        Ok(Preview { size: Some(String::new()), text: format!("{path} ⟦{}⟧", self.classes.name(example.target)) })
    }

    fn describe(&self, examples: &[&Example<u32>], stats: &Stats) -> String {
        let classes = classes::describe_count(examples);
        format!("{} {classes}; {} skipped", counted(stats.records, "image"), counted(stats.skipped, "file"))
    }

    fn classes(files: &DataFiles, _: &DataOptions) -> Result<Vec<String>> {
        folder_names(files)
    }

    /// The files that were named, and all images in the folders.
    fn inputs(files: &DataFiles, _: &DataOptions) -> Result<Inputs<Input>> {
        let (mut all, mut paths) = (Inputs::empty(), Vec::from_iter(files.files().map(Path::to_owned)));
        for folder in files.folders() {
            let [images, others] = ImageFolder::unlabelled(&folder)?;
            let left_out = |first: &PathBuf| {
                format!("left out {}, such as {}", counted(others.len(), "other file"), first.display())
            };
            all.warnings.extend(others.first().map(left_out));
            paths.extend(images);
        }
        for path in &paths {
            all.push(Input::new(&path.to_string_lossy(), None), record_of(path), path.display().to_string());
        }
        if paths.is_empty() { Err(Error::file(&files.name, "holds no images")) } else { Ok(all) }
    }

    fn predict(batches: &[&[Input]], encoder: &Encoder<'_>) -> Result<Vec<Prediction>> {
        let (model, processor) = (encoder.model, processor(encoder)?);
        let (labels, mut predictions) = (model.labels(), Vec::new());
        for batch in batches {
            let files = batch.iter().map(|input| input.single(model).map(ImageFile::at)).collect::<Result<Vec<_>>>()?;
            let logits =
                classifier(model)?.logits(&processor.batch(&files, Default::default(), model)?, &Pass::default())?;
            predictions.extend(rows(&logits)?.into_iter().map(|logits| classes::prediction(logits, &labels)));
        }
        Ok(predictions)
    }

    fn fingerprint(&self, example: &Example<u32>, hash: &mut Fnv) {
        example.add_to(hash, [example.target]);
    }
}

/// The classes of folders of `CLASS/image`.
pub(super) fn folder_names(files: &DataFiles) -> Result<Vec<String>> {
    let mut names = BTreeSet::new();
    for folder in files.folders() {
        names.extend(ImageFolder::read(&folder)?.classes.into_iter().map(|(name, _)| name));
    }
    Ok(Vec::from_iter(names))
}

fn classifier(model: &Model) -> Result<&dyn ImageClassifier> {
    let Task::ImageClassifier(classifier) = model.task() else {
        return Err(Error::invalid("this model reads no images"));
    };
    Ok(classifier)
}

fn processor(encoder: &Encoder<'_>) -> Result<Processor> {
    Processor::from_checkpoint(encoder.checkpoint, classifier(encoder.model)?.takes_any_size())
}

fn images(example: &Example<u32>) -> impl Iterator<Item = &ImageFile> {
    example.media.iter().filter_map(|(media, _)| if let Media::Image(file) = media { Some(file) } else { None })
}

fn record_of(path: &Path) -> Fields {
    Fields::from_iter([("image".to_owned(), path.to_string_lossy().into())])
}
