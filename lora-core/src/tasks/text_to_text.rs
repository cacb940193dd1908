//! Text to text: one text is written for another, with an encoder and a decoder.

use candle_core::Tensor;
use lora_derive::task;

use super::next_token::{after_start, next_token_loss};
use super::opening::{Asking, Opening, Rules};
use super::parts::pack;
use super::prompt::Content;
use super::{
    Batch, DataOptions, Decode, Encoder, Example, Preview, Reader, Sequence, Source, Stats, TrainingTask,
    check_vocabulary,
};
use crate::checkpoint::Checkpoint;
use crate::config::Usage;
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::heads::Head;
use crate::network::{Loss, Model, Pass, Task};
use crate::ops::Packing;
use crate::records::meaning::Meaning;
use crate::records::values::{self, Refusal, same_name};
use crate::records::{Columns, Record};
use crate::setting::{COMPLETION_FIELD, PROMPT_FIELD, SEPARATOR};
use crate::terminal::with_commas;

/// An example's sequences are the encoder's and the decoder's.
#[derive(Debug)]
struct TextToText;

#[task(id = "text-to-text")]
impl TrainingTask for TextToText {
    type Target = ();

    const HEAD: Head = Head::writing(|network| matches!(network, Task::TextToText(_)));
    const UNIT: &str = "supervised token";

    fn read(source: &mut Source<'_>) -> Result<(Self, Vec<Example<()>>)> {
        source.heeded.insert(SEPARATOR);
        Ok((Self, source.examples(&Schema::new(source.encoder.options))?))
    }

    fn loss(&self, batch: &Batch<'_, ()>) -> Result<Loss> {
        let [sources, answers] = [0, 1].map(|side| Vec::from_iter(batch.examples().map(|it| &it.sequences[side])));
        let (model, pass) = (batch.model(), batch.pass());
        let (encoded, packing) = encode(model, &sources, &pass)?;
        Ok(next_token_loss(model, &answers, &pass.with_source(encoded, packing))?.into())
    }

    fn preview(&self, example: &Example<()>, decode: Decode<'_>) -> Result<Preview> {
        let Example { sequences, tokens, supervised, .. } = example;
        let text = format!("{}\n⟦{}⟧", decode(&sequences[0].ids)?, decode(&sequences[1].ids[1..])?);
        Ok(Preview { size: Some(format!(": {tokens} tokens, {supervised} supervised")), text })
    }

    fn describe(&self, _: &[&Example<()>], stats: &Stats) -> String {
        stats.with_details("", &format!(", {} supervised", with_commas(stats.supervised)))
    }

    fn fingerprint(&self, example: &Example<()>, hash: &mut Fnv) {
        Example::new([example.sequences[1].clone()], ()).add_to(hash, example.sequences[0].ids.iter().copied());
    }

    /// Each token goes through one of two stacks of blocks.
    fn tokens_at_once(&self, examples: &[&Example<()>], _: &Model) -> usize {
        examples.iter().map(|example| example.tokens).sum::<usize>() / 2
    }
}

struct Schema<'a> {
    /// The fields of the prompt and of the completion.
    names: [&'a str; 2],
    /// With the separator.
    usage: Usage,
}

impl<'a> Schema<'a> {
    fn new(options: &'a DataOptions) -> Self {
        let (prompt, completion) = (options.prompt_field.as_deref(), options.completion_field.as_deref());
        let usage = Usage { separator: options.separator.clone(), ..Usage::default() };
        Self { names: [prompt.unwrap_or("prompt"), completion.unwrap_or("completion")], usage }
    }
}

fn start_token(checkpoint: &Checkpoint) -> Result<u32> {
    const KEY: &str = "decoder_start_token_id";
    let start = checkpoint.setting(KEY)?.or(checkpoint.setting("pad_token_id")?);
    start.ok_or_else(|| checkpoint.setting_error(KEY, "is missing"))
}

impl Reader for Schema<'_> {
    type Typed = [String; 2];
    type Target = ();

    fn columns(&self) -> &dyn Columns {
        self
    }

    fn parse(&self, record: &Record<'_>) -> Result<Self::Typed, Refusal> {
        if record.is_prose() || record.peek("messages").is_some() {
            return Err("is plain text or a chat, but this model needs records with a \"prompt\" and a \"completion\""
                .to_owned());
        }
        let text = |place: usize, setting| {
            values::text(self.names[place], record.need(self.names[place], setting, self.names)?)
        };
        Ok([self.usage.ended(&text(0, PROMPT_FIELD)?), text(1, COMPLETION_FIELD)?])
    }

    fn objection(&self, _: &Self::Typed, meaning: Meaning, _: &str) -> Option<String> {
        let why = "judges this answer, but this model learns only from right ones; keep only the good answers";
        matches!(meaning, Meaning::Label | Meaning::Score | Meaning::Rejected).then(|| why.to_owned())
    }

    fn encode(
        &self,
        [prompt, completion]: &Self::Typed,
        encoder: &Encoder<'_>,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Example<()>>> {
        let (tokenizer, source) = (encoder.tokenizer()?, encoder.texts(prompt, None)?);
        let (labels, lost) = tokenizer.encode_within(completion, encoder.max_len)?;
        for (text, ids, name) in [(prompt, source.ids(), "prompt"), (completion, &labels, "completion")] {
            if text.trim().contains('\n') && !tokenizer.decode(ids, false)?.contains('\n') {
                warnings
                    .push(format!("the {name} has line breaks, which this model has no token for and reads as spaces"));
            }
            if tokenizer.special_id("unk_token").is_some_and(|unknown| ids.contains(&unknown)) {
                warnings.push(format!(
                    "the {name} has a character that this model has no token for, which becomes its unknown token"
                ));
            }
        }
        let answer = encoder.checked(after_start(start_token(encoder.checkpoint)?, &labels, lost))?;
        let example = Example::new([source, answer], ());
        // The decoder's last token is only a target.
        Ok(vec![Example { tokens: example.tokens - 1, ..example }])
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

fn encode(model: &Model, sources: &[&Sequence], pass: &Pass) -> Result<(Tensor, Packing)> {
    let Task::TextToText(network) = model.task() else {
        return Err(Error::invalid("this model has no encoder of text"));
    };
    let (ids, pass) = pack(model, sources, pass)?;
    Ok((network.encode(&ids, &pass)?, Packing::new(sources.iter().map(|source| source.ids.len()))))
}

pub(super) fn opening(Asking { content, model, checkpoint, tokenizer, usage }: Asking<'_>) -> Result<Opening> {
    let text = match content {
        Content::Text(text) => usage.ended(text),
        Content::Plain(text) => text.clone(),
        _ => return Err(Error::invalid("this model takes a plain prompt, and no chat or audio")),
    };
    let context = model.context_len().unwrap_or(usize::MAX);
    let (source, 0) = tokenizer.encode_within(&text, context)? else {
        return Err(Error::invalid(format!(
            "the prompt is longer than the model's context of {context} tokens; shorten it"
        )));
    };
    check_vocabulary(&source, model)?;
    let encode = Box::new(move |model: &Model| encode(model, &[&Sequence::new(source, 0)], &Pass::default()));
    Ok(Opening { encode, ids: vec![start_token(checkpoint)?], rules: Rules::default() })
}
