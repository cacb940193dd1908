//! Token sequences with their supervised positions, and a decoder's loss on them.

use candle_core::Tensor;

use super::records::Schema;
use super::{LanguageModel, end_token};
use crate::config::Usage;
use crate::error::Result;
use crate::hash::Fnv;
use crate::network::{Loss, Model};
use crate::records::values::IGNORED;
use crate::records::{DataFiles, Fields, Warnings};
use crate::tasks::kind::{Examples, Origin, Reading, Size, TaskKind};
use crate::tasks::next_token::{LogProbs, next_token_loss};
use crate::tasks::sequences::{Decode, Sequence, Sequences};
use crate::tasks::{DataOptions, Stats};
use crate::terminal::with_commas;

#[derive(Debug)]
pub(super) struct Continuations {
    sequences: Sequences,
    origin: Origin,
    usage: Usage,
}

impl Continuations {
    pub(super) fn read(files: &DataFiles, reading: Reading<'_>, warnings: &mut Warnings) -> Result<Self> {
        let schema = Schema::new(reading.options);
        let sequences = Sequences::read(files, reading, &schema, warnings)?;
        reading.options.warn_of_idle(&schema.flags_in_effect(), warnings);
        Ok(Self { origin: schema.origin(sequences.tells_date), sequences, usage: schema.usage() })
    }
}

impl Examples for Continuations {
    fn counts(&self) -> (usize, usize) {
        self.sequences.counts()
    }

    fn size(&self, index: usize) -> Size {
        self.sequences.all[index].size()
    }

    #[cfg(feature = "cli")]
    fn tokens_run(&self, model: &Model, batch: &[usize]) -> usize {
        let batch: Vec<_> = batch.iter().map(|&index| &self.sequences.all[index]).collect();
        let drops = model.facts().has_dropout || crate::model::has_dropout(model);
        LanguageModel
            .decoder(model)
            .map_or(0, |decoder| crate::tasks::next_token::inputs(decoder, &batch, drops).0.tokens())
    }

    fn feed(&self, index: usize, hash: &mut Fnv) {
        self.sequences.all[index].feed(hash);
    }

    fn loss(&self, model: &Model, batch: &[usize], checkpointing: bool) -> Result<Option<Loss>> {
        let batch: Vec<_> = batch.iter().map(|&index| &self.sequences.all[index]).collect();
        let mean = LanguageModel
            .decoder(model)
            .map(|decoder| next_token_loss(decoder, &batch, &model.pass(checkpointing), model.device()));
        Ok(mean.transpose()?.map(Loss::from))
    }

    fn log_probs(&self, model: &Model, batch: &[usize], checkpointing: bool) -> Result<Option<Vec<Tensor>>> {
        let whole = |&index: &usize| self.sequences.all[index].part(0..self.sequences.all[index].ids.len());
        LogProbs::of(model, &Vec::from_iter(batch.iter().map(whole)), checkpointing)?.tensors().map(Some)
    }

    fn preview(&self, indices: &[usize]) -> Result<Vec<[String; 2]>> {
        let decode = self.sequences.decoder()?;
        let show = |&index: &usize| {
            let (Size { tokens, supervised, .. }, sequence) = (self.size(index), &self.sequences.all[index]);
            Ok([
                format!(": {tokens} tokens, {supervised} supervised"),
                marked(&sequence.ids, &sequence.targets, &decode)?,
            ])
        };
        indices.iter().map(show).collect()
    }

    fn describe(&self, _: &[usize], stats: &Stats) -> String {
        self.sequences.describe(stats, "", &format!(", {} supervised", with_commas(stats.supervised)))
    }

    fn untrained_end_tokens(&self, model: &Model) -> Result<Vec<u32>> {
        end_token::untrained(model, &self.sequences, self.origin)
    }

    fn origin(&self) -> Origin {
        self.origin
    }

    fn usage(&self) -> Usage {
        self.usage.clone()
    }

    fn records(&self, indices: &[usize], files: &DataFiles, options: &DataOptions) -> Result<Vec<Fields>> {
        if !self.sequences.has_chunks() {
            return self.sequences.fields(indices, files, &Schema::new(options), options);
        }
        let tokens = |Sequence { ids, targets, .. }: &Sequence| {
            let labels = targets.iter().map(|&id| if id == IGNORED { -100 } else { i64::from(id) });
            Fields::from_iter([("input_ids".to_owned(), ids[..].into()), ("labels".to_owned(), labels.collect())])
        };
        Ok(indices.iter().map(|&index| tokens(&self.sequences.all[index])).collect())
    }
}

pub(super) fn marked(ids: &[u32], labels: &[u32], decode: &Decode) -> Result<String> {
    let mut shown = String::new();
    let mut start = 0;
    for run in labels.chunk_by(|left, right| (*left == IGNORED) == (*right == IGNORED)) {
        // A decoder treats the space before a first token specially, so each run is decoded after some context.
        let context = start - start.min(4);
        let (before, with_run) = (decode(&ids[context..start])?, decode(&ids[context..start + run.len()])?);
        let text = match with_run.strip_prefix(&before) {
            Some(text) => text.to_owned(),
            None => decode(&ids[start..start + run.len()])?,
        };
        shown += &if run[0] == IGNORED { text } else { format!("⟦{text}⟧") };
        start += run.len();
    }
    Ok(shown)
}
