//! Clips with the tokens of their transcripts.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::preamble::Preamble;
use super::records::{self, FILE_NAME, Listed};
use super::{common_voice, listening, network};
use crate::audio::Features;
use crate::checkpoint::Checkpoint;
use crate::config::Usage;
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::network::{Loss, Model};
use crate::parallel;
use crate::records::{DataFiles, Fields, Warnings};
use crate::setting::{COMPLETION_FIELD, ENCODING, LANGUAGE, TEXT_FIELD};
use crate::tasks::kind::{Examples, Origin, Reading, Size};
use crate::tasks::next_token::{after_start, next_token_loss};
use crate::tasks::sequences::{Sequence, check_vocabulary};
use crate::tasks::{DataOptions, Stats};
use crate::terminal::{counted, quoted, with_commas};
use crate::tokenizer::Tokenizer;

/// The language is detected from this many clips, from all over the data.
const SAMPLED_CLIPS: usize = 8;

#[derive(Debug)]
pub(super) struct Clips {
    all: Vec<Clip>,
    skipped: usize,
    features: Features,
    usage: Usage,
    /// Where the tokenizer is found again.
    checkpoint: Checkpoint,
}

/// It is decoded again for each batch. `digest` stands for its sound.
#[derive(Debug)]
struct Clip {
    path: PathBuf,
    digest: u64,
    seconds: f64,
    transcript: Sequence,
}

impl Clips {
    /// Decodes every clip once, so that a damaged one stops the run before its first step.
    pub(super) fn read(
        files: &DataFiles,
        Reading { model, checkpoint, options }: Reading<'_>,
        warnings: &mut Warnings,
    ) -> Result<Self> {
        let (mut listed, skipped) = records::read(files, options, true, warnings)?;
        options.warn_of_idle(&[ENCODING, TEXT_FIELD, COMPLETION_FIELD, LANGUAGE], warnings);
        let (features, tokenizer) = (Features::from_checkpoint(checkpoint)?, Tokenizer::required(checkpoint)?);
        let preamble = Preamble::read(checkpoint, &tokenizer)?;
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
            warnings.add(
                "",
                format_args!("the model takes the language of the clips for {}; {LANGUAGE} states it", quoted(&code)),
            );
            usual = Some(code);
        }

        let (mut all, mut spoken, context) = (Vec::new(), BTreeSet::new(), model.context_len().unwrap_or(usize::MAX));
        for (Listed { path, text, language, place, .. }, (digest, seconds)) in listed.into_iter().zip(checked) {
            let refusal = |why: String| Error::file(&place, why);
            let code =
                language.map(|language| preamble.code_of(&language)).transpose().map_err(refusal)?.or(usual.clone());
            let mut labels = preamble.tokens(code.as_deref().unwrap_or_default());
            labels.extend(
                tokenizer.encode(&text.unwrap_or_default(), false)?.into_iter().chain([tokenizer.end_token()?]),
            );
            if labels.len() > context {
                let count = labels.len();
                return Err(refusal(format!(
                    "the transcript has {count} tokens, but the model writes at most {context}; split the clip"
                )));
            }
            let transcript = after_start(preamble.start, &labels, 0);
            check_vocabulary(&transcript.ids, model).map_err(|error| refusal(error.to_string()))?;
            spoken.insert(code);
            all.push(Clip { path, digest, seconds, transcript });
        }
        let language = spoken.pop_first().filter(|_| spoken.is_empty()).flatten();
        let DataOptions { text_field, completion_field, .. } = options.clone();
        let usage = Usage { language, text_field, completion_field, ..Usage::default() };
        Ok(Self { all, skipped, features, usage, checkpoint: checkpoint.clone() })
    }
}

impl Examples for Clips {
    fn counts(&self) -> (usize, usize) {
        (self.all.len(), self.skipped)
    }

    fn size(&self, index: usize) -> Size {
        Size { tokens: 1, ..self.all[index].transcript.size() }
    }

    fn feed(&self, index: usize, hash: &mut Fnv) {
        hash.add(self.all[index].digest);
        self.all[index].transcript.feed(hash);
    }

    fn loss(&self, model: &Model, batch: &[usize], checkpointing: bool) -> Result<Option<Loss>> {
        let (Some(network), pass) = (network(model), model.pass(checkpointing)) else { return Ok(None) };
        let (paths, transcripts): (Vec<&Path>, Vec<&Sequence>) =
            batch.iter().map(|&index| (&*self.all[index].path, &self.all[index].transcript)).unzip();
        let (encoded, packing) = listening::encode(model, &self.features, &paths, &pass)?;
        Ok(Some(next_token_loss(network, &transcripts, &pass.with_source(encoded, packing), model.device())?.into()))
    }

    fn preview(&self, indices: &[usize]) -> Result<Vec<[String; 2]>> {
        let tokenizer = Tokenizer::required(&self.checkpoint)?;
        let show = |Clip { path, seconds, transcript, .. }: &Clip| {
            Ok([
                format!(": {seconds:.1} s"),
                format!("{} ⟦{}⟧", path.display(), tokenizer.decode(&transcript.ids[1..], false)?),
            ])
        };
        indices.iter().map(|&index| show(&self.all[index])).collect()
    }

    fn describe(&self, indices: &[usize], stats: &Stats) -> String {
        let minutes = indices.iter().map(|&index| self.all[index].seconds).sum::<f64>() / 60.0;
        let skipped =
            if stats.skipped > 0 { format!("; {} skipped", with_commas(stats.skipped)) } else { String::new() };
        format!(
            "{} of {minutes:.1} minutes in all, {} supervised tokens{skipped}",
            counted(stats.records, "clip"),
            with_commas(stats.supervised)
        )
    }

    fn origin(&self) -> Origin {
        Origin { is_interpreted: true, ..Origin::default() }
    }

    fn usage(&self) -> Usage {
        self.usage.clone()
    }

    /// Each names its clip in a way that holds wherever the records are saved.
    fn records(&self, indices: &[usize], files: &DataFiles, options: &DataOptions) -> Result<Vec<Fields>> {
        let (listed, _) = records::read(files, options, true, &mut Warnings::default())?;
        let record = |&index: &usize| {
            let Listed { path, fields, .. } =
                listed.get(index).ok_or_else(|| Error::file(&files.name, "has changed since it was read"))?;
            let mut fields = fields.clone();
            fields.insert(
                FILE_NAME.to_owned(),
                std::path::absolute(path).map_err(|cause| Error::io(path, cause))?.to_string_lossy().into(),
            );
            Ok(fields)
        };
        indices.iter().map(record).collect()
    }
}
