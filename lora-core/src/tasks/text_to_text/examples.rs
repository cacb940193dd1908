//! Prompts for the encoder, with the completions that the decoder is to write.

use candle_core::Tensor;

use super::network;
use crate::checkpoint::Checkpoint;
use crate::config::Usage;
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::network::{Loss, Model, Pass};
use crate::ops::Packing;
use crate::records::meaning::Meaning;
use crate::records::values::{self, Refusal, same_name};
use crate::records::{Columns, DataFile, DataFiles, Fields, Place, Record, Warnings};
use crate::setting::{COMPLETION_FIELD, ENCODING, MAX_LEN, PROMPT_FIELD, SEPARATOR};
use crate::tasks::kind::{Examples, Origin, Reading, Size};
use crate::tasks::next_token::{after_start, next_token_loss};
use crate::tasks::opening::{Asking, Opening, Rules};
use crate::tasks::prompt::Content;
use crate::tasks::sequences::{Encoding, RecordReader, Sequence, Sequences, check_vocabulary, pack};
use crate::tasks::{DataOptions, Stats};
use crate::terminal::with_commas;

struct Schema<'a> {
    /// The fields of the prompt and of the completion.
    names: [&'a str; 2],
    separator: &'a str,
}

impl<'a> Schema<'a> {
    fn new(options: &'a DataOptions) -> Self {
        let (prompt, completion) = (options.prompt_field.as_deref(), options.completion_field.as_deref());
        let separator = options.separator.as_deref().unwrap_or_default();
        Self { names: [prompt.unwrap_or("prompt"), completion.unwrap_or("completion")], separator }
    }
}

fn start_token(checkpoint: &Checkpoint) -> Result<u32> {
    const KEY: &str = "decoder_start_token_id";
    let start = checkpoint.setting(KEY)?.or(checkpoint.setting("pad_token_id")?);
    start.ok_or_else(|| checkpoint.setting_error(KEY, "is missing"))
}

impl RecordReader for Schema<'_> {
    type Parsed = [String; 2];

    fn parse(&self, record: &Record<'_>, _: &DataFile, place: Place) -> Result<Self::Parsed, Refusal> {
        if matches!(place, Place::Document) || record.peek("messages").is_some() {
            return Err("is plain text or a chat, but this model needs records with a \"prompt\" and a \"completion\""
                .to_owned());
        }
        let text =
            |place: usize, flag| values::text(self.names[place], record.need(self.names[place], flag, self.names)?);
        Ok([text(0, PROMPT_FIELD)? + self.separator, text(1, COMPLETION_FIELD)?])
    }

    fn objection(&self, _: &Self::Parsed, meaning: Meaning, _: &str) -> Option<String> {
        let why = "judges this answer, but this model learns only from right ones; keep only the good answers";
        matches!(meaning, Meaning::Label | Meaning::Score | Meaning::Rejected).then(|| why.to_owned())
    }

    /// The decoder's tokens, with the encoder's as `extra`.
    fn encode(
        &self,
        encoding: &Encoding<'_>,
        [prompt, completion]: &Self::Parsed,
        doubts: &mut Vec<String>,
    ) -> Result<Vec<Sequence>> {
        let (tokenizer, Reading { model, checkpoint, .. }) = (encoding.tokenizer()?, encoding.reading);
        let (source, lost_of_source) = tokenizer.encode_within(prompt, encoding.max_len)?;
        let (labels, lost) = tokenizer.encode_within(completion, encoding.max_len)?;
        for (text, ids, name) in [(prompt, &source, "prompt"), (completion, &labels, "completion")] {
            if text.trim().contains('\n') && !tokenizer.decode(ids, false)?.contains('\n') {
                doubts
                    .push(format!("the {name} has line breaks, which this model has no token for and reads as spaces"));
            }
            if tokenizer.special_id("unk_token").is_some_and(|unknown| ids.contains(&unknown)) {
                doubts.push(format!(
                    "the {name} has a character that this model has no token for, which becomes its unknown token"
                ));
            }
        }
        let sequence = after_start(start_token(checkpoint)?, &labels, lost + lost_of_source);
        check_vocabulary(&sequence.ids, model).and(check_vocabulary(&source, model))?;
        Ok(vec![sequence.with_extra(source)])
    }
}

impl Columns for Schema<'_> {
    fn is_wanted(&self, name: &str) -> bool {
        self.names.iter().any(|wanted| same_name(name, wanted))
    }

    fn make_a_record(&self, names: &[String]) -> bool {
        self.names.iter().all(|wanted| names.iter().any(|name| same_name(name, wanted)))
    }
}

#[derive(Debug)]
pub(super) struct Rewritings {
    sequences: Sequences,
    usage: Usage,
}

impl Rewritings {
    pub(super) fn read(files: &DataFiles, reading: Reading<'_>, warnings: &mut Warnings) -> Result<Self> {
        let sequences = Sequences::read(files, reading, &Schema::new(reading.options), warnings)?;
        let flags = [MAX_LEN, ENCODING, PROMPT_FIELD, COMPLETION_FIELD, SEPARATOR];
        reading.options.warn_of_idle(&flags, warnings);
        let DataOptions { prompt_field, completion_field, separator, .. } = reading.options.clone();
        Ok(Self { sequences, usage: Usage { prompt_field, completion_field, separator, ..Usage::default() } })
    }
}

fn encode(model: &Model, sources: &[&[u32]], pass: &Pass) -> Result<(Tensor, Packing)> {
    let network = network(model).ok_or_else(|| Error::invalid("this model has no encoder of text"))?;
    let (ids, pass) = pack(sources.iter().copied(), pass, model.device())?;
    Ok((network.encode(&ids, &pass)?, Packing::new(sources.iter().map(|ids| ids.len()))))
}

impl Examples for Rewritings {
    fn counts(&self) -> (usize, usize) {
        self.sequences.counts()
    }

    fn size(&self, index: usize) -> Size {
        let sequence = &self.sequences.all[index];
        Size { tokens: sequence.extra.len() + sequence.ids.len() - 1, ..sequence.size() }
    }

    /// Each token goes through one of two stacks of blocks.
    #[cfg(feature = "cli")]
    fn tokens_run(&self, _: &Model, batch: &[usize]) -> usize {
        batch.iter().map(|&index| self.size(index).tokens).sum::<usize>() / 2
    }

    fn feed(&self, index: usize, hash: &mut Fnv) {
        self.sequences.all[index].feed(hash);
    }

    fn loss(&self, model: &Model, batch: &[usize], checkpointing: bool) -> Result<Option<Loss>> {
        let Some(network) = network(model) else { return Ok(None) };
        let (batch, pass) =
            (Vec::from_iter(batch.iter().map(|&index| &self.sequences.all[index])), model.pass(checkpointing));
        let (encoded, packing) = encode(model, &Vec::from_iter(batch.iter().map(|it| &it.extra[..])), &pass)?;
        Ok(Some(next_token_loss(network, &batch, &pass.with_source(encoded, packing), model.device())?.into()))
    }

    fn preview(&self, indices: &[usize]) -> Result<Vec<[String; 2]>> {
        let decode = self.sequences.decoder()?;
        let show = |&index: &usize| {
            let (Size { tokens, supervised, .. }, Sequence { ids, extra, .. }) =
                (self.size(index), &self.sequences.all[index]);
            Ok([
                format!(": {tokens} tokens, {supervised} supervised"),
                format!("{}\n⟦{}⟧", decode(extra)?, decode(&ids[1..])?),
            ])
        };
        indices.iter().map(show).collect()
    }

    fn describe(&self, _: &[usize], stats: &Stats) -> String {
        self.sequences.describe(stats, "", &format!(", {} supervised", with_commas(stats.supervised)))
    }

    fn origin(&self) -> Origin {
        Origin { is_interpreted: true, ..Origin::default() }
    }

    fn usage(&self) -> Usage {
        self.usage.clone()
    }

    fn records(&self, indices: &[usize], files: &DataFiles, options: &DataOptions) -> Result<Vec<Fields>> {
        self.sequences.fields(indices, files, &Schema::new(options), options)
    }
}

pub(super) fn opening(Asking { content, model, checkpoint, tokenizer, usage }: Asking<'_>) -> Result<Opening> {
    let text = match content {
        Content::Text(text) => usage.ended(text),
        Content::Plain(text) => text.clone(),
        _ => return Err(Error::invalid("this model takes a plain prompt, and no chat or sound")),
    };
    let context = model.context_len().unwrap_or(usize::MAX);
    let (source, 0) = tokenizer.encode_within(&text, context)? else {
        return Err(Error::invalid(format!(
            "the prompt is longer than the model's context of {context} tokens; shorten it"
        )));
    };
    check_vocabulary(&source, model)?;
    let encode = Box::new(move |model: &Model| encode(model, &[&source], &Pass::default()));
    Ok(Opening { encode, ids: vec![start_token(checkpoint)?], rules: Rules::default() })
}
