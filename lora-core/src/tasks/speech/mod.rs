//! Speech to text.

mod common_voice;
mod languages;
mod listening;
mod preamble;
mod records;

use std::collections::BTreeSet;
use std::path::Path;

use lora_derive::task;

pub(super) use self::listening::opening;
use self::preamble::Preamble;
pub(super) use self::records::questions;
use self::records::{FILE_NAME, Listed};
use super::example::Media;
use super::next_token::{after_start, next_token_loss};
use super::{Batch, Decode, Example, Preview, Source, Stats, TrainingTask};
use crate::audio::Features;
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::heads::Head;
use crate::network::{Loss, Task};
use crate::parallel;
use crate::setting::{COMPLETION_FIELD, ENCODING, LANGUAGE, TEXT_FIELD};
use crate::terminal::{counted, quoted, with_commas};

/// The language is detected from this many clips, from all over the data.
const SAMPLED_CLIPS: usize = 8;

/// An example is a clip, and the tokens of its transcript.
#[derive(Debug)]
struct Speech(Features);

#[task(id = "speech-to-text")]
impl TrainingTask for Speech {
    /// The clip's length in seconds.
    type Target = f64;

    const HEAD: Head = Head::writing(|network| matches!(network, Task::SpeechToText(_)));
    const LR: f64 = 2e-3;
    const MOST_EPOCHS: usize = 3;
    const UNIT: &str = "supervised token";

    /// Decodes every clip once, so that a damaged one stops the run before its first step.
    fn read(source: &mut Source<'_>) -> Result<(Self, Vec<Example<f64>>)> {
        let (model, checkpoint, options) = (source.encoder.model, source.encoder.checkpoint, source.encoder.options);
        let mut listed;
        (listed, source.facts.skipped) = records::read(source.files, options, true, &mut source.warnings)?;
        source.heeded.extend([ENCODING, TEXT_FIELD, COMPLETION_FIELD, LANGUAGE]);
        let features = Features::from_checkpoint(checkpoint)?;
        let preamble = Preamble::read(checkpoint, source.encoder.tokenizer()?)?;
        let checked = parallel::try_map(&listed, 16, |clip| features.check(&clip.path))?;

        let given = options.language.as_deref().map(|language| preamble.code_of(language));
        let mut usual = given.transpose().map_err(Error::invalid)?.or(preamble.own_language.clone());
        // A locale only saves a guess, since Common Voice has many that the model has no token for.
        for clip in listed.iter_mut().filter(|clip| clip.language.is_none() && usual.is_none()) {
            clip.language = common_voice::locale(&clip.fields).and_then(|locale| preamble.code_of(locale).ok());
        }
        let unnamed = Vec::from_iter(listed.iter().filter(|clip| clip.language.is_none()).map(|clip| &*clip.path));
        if usual.is_none() && !unnamed.is_empty() && !preamble.languages.is_empty() {
            let sample = Vec::from_iter(unnamed.iter().copied().step_by(unnamed.len().div_ceil(SAMPLED_CLIPS)));
            let code = listening::detect_language(model, &features, &preamble, &sample)?;
            source.warnings.add(
                "",
                format_args!("the model takes the language of the audio for {}; {LANGUAGE} states it", quoted(&code)),
            );
            usual = Some(code);
        }

        let (mut all, mut spoken, context) = (Vec::new(), BTreeSet::new(), model.context_len().unwrap_or(usize::MAX));
        for (Listed { path, text, language, mut fields, place }, (digest, seconds)) in listed.into_iter().zip(checked) {
            let refusal = |why: String| Error::file(&place, why);
            let code =
                language.map(|language| preamble.code_of(&language)).transpose().map_err(refusal)?.or(usual.clone());
            let (mut labels, tokenizer) =
                (preamble.tokens(code.as_deref().unwrap_or_default()), source.encoder.tokenizer()?);
            labels.extend(
                tokenizer.encode(&text.unwrap_or_default(), false)?.into_iter().chain([tokenizer.end_token()?]),
            );
            if labels.len() > context {
                let count = labels.len();
                return Err(refusal(format!(
                    "the transcript has {count} tokens, but the model writes at most {context}; split the audio file"
                )));
            }
            let transcript = source.encoder.checked(after_start(preamble.start, &labels, 0));
            let example = Example::new([transcript.map_err(|error| refusal(error.to_string()))?], seconds);
            // A record that is saved again names its clip in a way that holds wherever that is.
            let whole = std::path::absolute(&path).map_err(|cause| Error::io(&path, cause))?;
            fields.insert(FILE_NAME.to_owned(), whole.to_string_lossy().into());
            let record = source.count_record(|| fields);
            all.push(Example { record, continues: false, ..example.of_media(Media::Audio(path), digest) });
            spoken.insert(code);
        }
        source.facts.usage.language = spoken.pop_first().filter(|_| spoken.is_empty()).flatten();
        Ok((Self(features), all))
    }

    fn loss(&self, batch: &Batch<'_, f64>) -> Result<Loss> {
        let (model, pass, paths) = (batch.model(), batch.pass(), Vec::from_iter(batch.examples().flat_map(clips)));
        let (encoded, packing) = listening::encode(model, &self.0, &paths, &pass)?;
        Ok(next_token_loss(model, &batch.sequences(), &pass.with_source(encoded, packing))?.into())
    }

    fn preview(&self, example: &Example<f64>, decode: Decode<'_>) -> Result<Preview> {
        let path = String::from_iter(clips(example).map(Path::to_string_lossy));
        let text = format!("{path} ⟦{}⟧", decode(&example.sequences[0].ids[1..])?);
        Ok(Preview { size: Some(format!(": {:.1} s", example.target)), text })
    }

    fn describe(&self, examples: &[&Example<f64>], stats: &Stats) -> String {
        let minutes = examples.iter().map(|example| example.target).sum::<f64>() / 60.0;
        let skipped =
            if stats.skipped > 0 { format!("; {} skipped", with_commas(stats.skipped)) } else { String::new() };
        let (clips, tokens) = (counted(stats.records, "audio file"), with_commas(stats.supervised));
        format!("{clips} of {minutes:.1} minutes in all, {tokens} supervised tokens{skipped}")
    }

    fn fingerprint(&self, example: &Example<f64>, hash: &mut Fnv) {
        example.add_to(hash, []);
    }
}

fn clips(example: &Example<f64>) -> impl Iterator<Item = &Path> {
    example.media.iter().filter_map(|(media, _)| media.audio())
}
