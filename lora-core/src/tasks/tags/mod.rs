//! Token classification: a tag for each word, which makes entities of the words.

mod entities;
mod predict;
mod records;
mod spans;

use candle_core::{D, Tensor};
use lora_derive::task;

use self::entities::Scheme;
pub(super) use self::records::spans_of;
use self::records::{Schema, Unread};
use super::{
    Batch, DataOptions, Decode, Encoder, Example, Input, Inputs, Metric, Prediction, Preview, Source, Stats,
    TrainingTask,
};
use crate::error::Result;
use crate::hash::Fnv;
use crate::heads::{ClassIds, Head};
use crate::network::{F1, Loss, Scores};
use crate::ops;
use crate::records::values::IGNORED;
use crate::records::{DataFiles, Fields};
use crate::setting::CLASS_NAMES;
use crate::terminal::counted;

/// Each word's first token has the word's tag as its target.
#[derive(Debug)]
struct Tagging(ClassIds);

#[task(id = "tag", before = ["embed", "multi-label"])]
impl TrainingTask for Tagging {
    type Target = Vec<Unread>;

    const HEAD: Head = Head::TAGS;
    const UNIT: &str = "word";
    const METRICS: &[Metric] =
        &[Metric::ACCURACY, Metric::share(F1), Metric::share("precision"), Metric::share("recall")];
    const FIELDS: &[&str] = &["tokens", "entities", "spans"];

    fn read(source: &mut Source<'_>) -> Result<(Self, Vec<Example<Self::Target>>)> {
        let schema = Schema::new(source.encoder.options, source.encoder.model.labels());
        let examples = source.examples(&schema)?;
        if schema.tags.are_unnamed() {
            let fix = format!("{CLASS_NAMES} O,B-PER,... names them for entities");
            source
                .warnings
                .add(source.files.name.display(), format!("the tags are numbers, so only words are scored; {fix}"));
        }
        Ok((Self(schema.tags), examples))
    }

    /// An example's outputs are the tags that its words were given.
    fn loss(&self, batch: &Batch<'_, Self::Target>) -> Result<Loss> {
        let targets = (0u32..).zip(batch.sequences().into_iter().flat_map(|it| it.targets.iter().copied()));
        let (rows, wanted): (Vec<u32>, Vec<u32>) = targets.filter(|&(_, tag)| tag != IGNORED).unzip();
        let device = batch.model().device();
        let logits = batch.outputs()?.contiguous()?.index_select(&Tensor::new(rows, device)?, 0)?;
        let given: Vec<u32> = logits.detach().argmax(D::Minus1)?.to_vec1()?;
        let correct = wanted.iter().zip(&given).filter(|(wanted, given)| wanted == given).count();
        let mut given = given.into_iter().map(|tag| tag as f32);
        let outputs = batch.examples().map(|example| given.by_ref().take(example.supervised).collect()).collect();
        Ok(Loss::from(ops::cross_entropy(&logits, &Tensor::new(wanted, device)?)?).correct(correct).outputs(outputs))
    }

    fn preview(&self, example: &Example<Self::Target>, decode: Decode<'_>) -> Result<Preview> {
        let token = |(&id, &tag): (&u32, &u32)| {
            let tag = if tag == IGNORED { String::new() } else { format!("⟦{}⟧", self.0.name(tag)) };
            Ok(format!("{}{tag}", decode(&[id])?.trim()))
        };
        let sequence = &example.sequences[0];
        Ok(sequence.ids.iter().zip(sequence.targets.iter()).map(token).collect::<Result<Vec<_>>>()?.join(" ").into())
    }

    /// The parts of a sentence are joined again, since an entity may lie across two.
    fn score(&self, outputs: &[(&Example<Self::Target>, &[f32])], scores: &mut Scores) -> Result<()> {
        let scheme = Scheme::of(self.0.names());
        let whole = |parts: &[(&Example<Self::Target>, &[f32])]| {
            let mut words = Vec::new();
            for (part, given) in parts {
                let wanted = part.sequences[0].targets.iter().copied().filter(|&tag| tag != IGNORED);
                let (mut read, mut taken) = (wanted.zip(given.iter().map(|&tag| tag as u32)), 0);
                for &Unread { after, tag } in part.target.iter().filter(|unread| !scheme.is_outside(unread.tag)) {
                    words.extend(read.by_ref().take(after - taken).chain([(tag, IGNORED)]));
                    taken = after;
                }
                words.extend(read);
            }
            <(Vec<u32>, Vec<u32>)>::from_iter(words).into()
        };
        if !self.0.are_unnamed() {
            scheme.score(outputs.chunk_by(|_, (next, _)| next.continues).map(whole), scores);
        }
        Ok(())
    }

    fn describe(&self, _: &[&Example<Self::Target>], stats: &Stats) -> String {
        let tags = counted(self.0.names().len(), "tag");
        stats.with_details("", &format!(", {} with one of {tags}", counted(stats.supervised, "word")))
    }

    fn recognises(record: &Fields, options: &DataOptions) -> bool {
        Schema::new(options, Vec::new()).fits(record)
    }

    fn classes(files: &DataFiles, options: &DataOptions) -> Result<Vec<String>> {
        Schema::new(options, Vec::new()).tags_in(files)
    }

    fn inputs(files: &DataFiles, options: &DataOptions) -> Result<Inputs<Input>> {
        records::inputs(files, options)
    }

    fn predict(batches: &[&[Input]], encoder: &Encoder<'_>) -> Result<Vec<Prediction>> {
        predict::entities(batches, encoder)
    }

    fn fingerprint(&self, example: &Example<Self::Target>, hash: &mut Fnv) {
        example.add_to(hash, []);
    }
}
