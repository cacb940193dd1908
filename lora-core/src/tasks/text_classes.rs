//! Classification of a text, or of a pair of texts.

use lora_derive::task;

use super::classes::{self, Census, labels};
use super::text_fields::Names;
use super::{
    Batch, DataOptions, Decode, Encoder, Example, Input, Metric, Prediction, Preview, Source, Stats, TrainingTask,
    labelled_texts,
};
use crate::error::Result;
use crate::hash::Fnv;
use crate::heads::{ClassIds, Head};
use crate::network::Loss;
use crate::records::DataFiles;

#[derive(Debug)]
struct Classification(ClassIds);

#[task(id = "classify")]
impl TrainingTask for Classification {
    type Target = u32;

    const HEAD: Head = Head::CLASSES;
    const METRICS: &[Metric] = classes::METRICS;
    const FIELDS: &[&str] = &["label", "labels"];

    fn read(source: &mut Source<'_>) -> Result<(Self, Vec<Example<u32>>)> {
        let (classes, options) = (ClassIds::new(source.encoder.model.labels()), source.encoder.options);
        let examples = labelled_texts::examples(source, |record, text| labels::class(record, options, text, &classes))?;
        source.facts.classes = Some((classes.names().to_vec(), examples.iter().map(|it| it.target).collect()));
        Ok((Self(classes), examples))
    }

    fn loss(&self, batch: &Batch<'_, u32>) -> Result<Loss> {
        classes::loss(&batch.outputs()?, batch.examples().map(|example| example.target).collect())
    }

    fn preview(&self, example: &Example<u32>, decode: Decode<'_>) -> Result<Preview> {
        labelled_texts::preview(example, self.0.name(example.target), decode)
    }

    fn describe(&self, examples: &[&Example<u32>], stats: &Stats) -> String {
        stats.with_details(&format!(" {}", classes::describe_count(examples)), "")
    }

    fn classes(files: &DataFiles, options: &DataOptions) -> Result<Vec<String>> {
        Ok(Census::of_labels(files, &Names::new(options), options)?.classes())
    }

    fn predict(batches: &[&[Input]], encoder: &Encoder<'_>) -> Result<Vec<Prediction>> {
        let labels = encoder.model.labels();
        labelled_texts::predict(batches, encoder, |logits| classes::prediction(logits, &labels))
    }

    fn fingerprint(&self, example: &Example<u32>, hash: &mut Fnv) {
        example.add_to(hash, [example.target]);
    }
}
