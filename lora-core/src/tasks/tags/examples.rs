//! Sentences as tokens, of which each word's first has a tag.

use candle_core::{D, Tensor};

use super::entities::Scheme;
use super::records::Schema;
use super::tagger;
use crate::config::{TaskName, Usage};
use crate::error::Result;
use crate::hash::Fnv;
use crate::network::{Loss, Model, Outcome, Verdict};
use crate::ops;
use crate::records::values::IGNORED;
use crate::records::{DataFiles, Fields, Warnings};
use crate::setting::{CLASS_NAMES, ENCODING, LABEL_FIELD, MAX_LEN, TEXT_FIELD};
use crate::tasks::classes::ClassIds;
use crate::tasks::kind::{Examples, Origin, Reading, Size};
use crate::tasks::sequences::{Sequence, Sequences, pack};
use crate::tasks::{DataOptions, Stats};
use crate::terminal::counted;

#[derive(Debug)]
pub(super) struct Sentences {
    sequences: Sequences,
    tags: ClassIds,
    usage: Usage,
}

impl Sentences {
    pub(super) fn read(files: &DataFiles, reading: Reading<'_>, warnings: &mut Warnings) -> Result<Self> {
        let schema = Schema::new(reading.options, reading.model.labels());
        let sequences = Sequences::read(files, reading, &schema, warnings)?;
        reading.options.warn_of_idle(&[MAX_LEN, ENCODING, TEXT_FIELD, LABEL_FIELD], warnings);
        if schema.tags.are_unnamed() {
            let doubt = format!(
                "the tags are numbers, so only words are scored; {CLASS_NAMES} O,B-PER,... names them for entities"
            );
            warnings.add(files.name.display(), doubt);
        }
        let DataOptions { text_field, label_field, .. } = reading.options.clone();
        let usage = Usage { text_field, label_field, task: Some(TaskName::Tag), ..Usage::default() };
        Ok(Self { sequences, tags: schema.tags, usage })
    }
}

impl Examples for Sentences {
    fn counts(&self) -> (usize, usize) {
        self.sequences.counts()
    }

    fn size(&self, index: usize) -> Size {
        self.sequences.all[index].size()
    }

    fn feed(&self, index: usize, hash: &mut Fnv) {
        self.sequences.all[index].feed_without_extra(hash);
    }

    /// An outcome is the example's index, and then the tags that its words were given.
    fn loss(&self, model: &Model, batch: &[usize], checkpointing: bool) -> Result<Option<Loss>> {
        let (Some(tagger), device) = (tagger(model), model.device()) else { return Ok(None) };
        let sequences = batch.iter().map(|&index| &self.sequences.all[index]);
        let (ids, pass) = pack(sequences.clone().map(|it| &it.ids[..]), &model.pass(checkpointing), device)?;
        let targets = (0u32..).zip(sequences.clone().flat_map(|it| it.targets.iter().copied()));
        let (rows, wanted): (Vec<u32>, Vec<u32>) = targets.filter(|&(_, tag)| tag != IGNORED).unzip();
        let logits = tagger.encode(&ids, &pass)?.contiguous()?.index_select(&Tensor::new(rows, device)?, 0)?;
        let given: Vec<u32> = logits.detach().argmax(D::Minus1)?.to_vec1()?;
        let correct = wanted.iter().zip(&given).filter(|(wanted, given)| wanted == given).count();
        let words = ops::Packing::new(sequences.map(|it| it.size().supervised));
        let outcomes =
            batch.iter().zip(words.ranges()).map(|(&index, words)| [&[index as u32], &given[words]].concat()).collect();
        let mean = ops::cross_entropy(&logits, &Tensor::new(wanted, device)?)?;
        Ok(Some(Loss { outcomes, ..Loss::from(mean).correct(correct) }))
    }

    /// The parts of a sentence are joined again, since an entity may lie across two.
    fn judge(&self, outcomes: &[Outcome]) -> Result<Verdict> {
        if self.tags.are_unnamed() {
            return Ok(Verdict::default());
        }
        let (scheme, of) =
            (Scheme::of(self.tags.names()), |outcome: &Outcome| &self.sequences.all[outcome[0] as usize]);
        let whole = |parts: &[Outcome]| {
            let mut words = Vec::new();
            for part in parts {
                let wanted = of(part).targets.iter().copied().filter(|&tag| tag != IGNORED);
                let (mut read, mut taken) = (wanted.zip(part[1..].iter().copied()), 0);
                for unread in of(part).extra.chunks(2).filter(|unread| !scheme.is_outside(unread[1])) {
                    words.extend(read.by_ref().take((unread[0] - taken) as usize).chain([(unread[1], IGNORED)]));
                    taken = unread[0];
                }
                words.extend(read);
            }
            <(Vec<u32>, Vec<u32>)>::from_iter(words).into()
        };
        Ok(scheme.judge(outcomes.chunk_by(|_, next| of(next).continues).map(whole)))
    }

    fn preview(&self, indices: &[usize]) -> Result<Vec<[String; 2]>> {
        let decode = self.sequences.decoder()?;
        let show = |&index: &usize| {
            let Sequence { ids, targets, .. } = &self.sequences.all[index];
            let token = |(&id, &tag): (&u32, &u32)| {
                let tag = if tag == IGNORED { String::new() } else { format!("⟦{}⟧", self.tags.name(tag)) };
                Ok(format!("{}{tag}", decode(&[id])?.trim()))
            };
            let tokens = ids.iter().zip(targets.iter()).map(token).collect::<Result<Vec<_>>>()?;
            Ok([format!(": {} tokens", ids.len()), tokens.join(" ")])
        };
        indices.iter().map(show).collect()
    }

    fn describe(&self, _: &[usize], stats: &Stats) -> String {
        let tags = counted(self.tags.names().len(), "tag");
        self.sequences.describe(stats, "", &format!(", {} with one of {tags}", counted(stats.supervised, "word")))
    }

    fn origin(&self) -> Origin {
        Origin { is_interpreted: true, ..Origin::default() }
    }

    fn usage(&self) -> Usage {
        self.usage.clone()
    }

    fn records(&self, indices: &[usize], files: &DataFiles, options: &DataOptions) -> Result<Vec<Fields>> {
        self.sequences.fields(indices, files, &Schema::new(options, Vec::new()), options)
    }
}
