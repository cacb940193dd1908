//! Runs the encoder on clips.

use std::path::Path;

use candle_core::{DType, Module, Tensor};

use super::preamble::Preamble;
use crate::audio::Features;
use crate::error::{Error, Result};
use crate::network::{EncoderDecoder, Model, Pass, Task};
use crate::ops::{self, Packing};
use crate::setting::{DATA, LANGUAGE};
use crate::tasks::opening::{Asking, Opening, likeliest};
use crate::tasks::prompt::Content;

/// A probability among the languages.
const SURE_ABOVE: f32 = 0.9;

fn listener(model: &Model) -> Result<&dyn EncoderDecoder> {
    let Task::SpeechToText(network) = model.task() else {
        return Err(Error::invalid("this model has no encoder of speech"));
    };
    Ok(network)
}

pub(super) fn encode(model: &Model, features: &Features, clips: &[&Path], pass: &Pass) -> Result<(Tensor, Packing)> {
    let encoded = listener(model)?.encode(&features.batch(clips, model)?, pass)?;
    let positions = encoded.dim(0)? / clips.len();
    Ok((encoded, Packing::new(vec![positions; clips.len()])))
}

/// The code of the language that the model finds likeliest for all of `clips` together. It is an error if the model is
/// sure that one of them is in another.
pub(super) fn detect_language(
    model: &Model,
    features: &Features,
    preamble: &Preamble,
    clips: &[&Path],
) -> Result<String> {
    let (network, mut sum, mut sure) = (listener(model)?, None::<Tensor>, Vec::new());
    for clip in clips {
        let logits = ops::no_grad(|| {
            let (encoded, packing) = encode(model, features, &[clip], &Pass::default())?;
            let start = Tensor::new(&[preamble.start], model.device())?;
            let hidden = network.hidden_states(&start, &Pass::default().with_source(encoded, packing))?;
            Ok::<_, Error>(network.head().forward(&hidden)?.to_dtype(DType::F32)?.flatten_all()?)
        })?;
        sure.extend(sure_language(preamble, &logits.to_vec1()?).map(|code| (clip, code)));
        sum = Some(sum.map_or_else(|| Ok(logits.clone()), |sum| sum + &logits)?);
    }
    let logits = sum.map(|sum| sum.to_vec1::<f32>()).transpose()?.unwrap_or_default();
    let best = likeliest(&Vec::from_iter(preamble.languages.values().copied()), &logits);
    let code = preamble.languages.iter().find(|(_, token)| Some(**token) == best).map(|(code, _)| code.clone());
    let code = code.ok_or_else(|| Error::invalid(format!("the language could not be detected; pass {LANGUAGE}")))?;
    match sure.into_iter().find(|(_, own)| **own != code) {
        Some((clip, own)) => {
            let fix = format!("give each record a \"language\", or pass {LANGUAGE} if all have one");
            Err(Error::file(
                clip,
                format!("seems to be in the language {own:?}, and other audio files in {code:?}; {fix}"),
            ))
        }
        None => Ok(code),
    }
}

fn sure_language<'a>(preamble: &'a Preamble, logits: &[f32]) -> Option<&'a String> {
    let scored = || preamble.languages.iter().filter_map(|(code, &token)| Some((code, *logits.get(token as usize)?)));
    let (code, best) = scored().max_by(|left, right| left.1.total_cmp(&right.1))?;
    (scored().map(|(_, logit)| (logit - best).exp()).sum::<f32>().recip() > SURE_ABOVE).then_some(code)
}

pub(in crate::tasks) fn opening(Asking { content, checkpoint, tokenizer, usage, .. }: Asking<'_>) -> Result<Opening> {
    let Content::Audio(path, language) = content else {
        return Err(Error::invalid(format!(
            "this model transcribes speech and takes no text; pass {DATA} AUDIO.wav to `lora generate`"
        )));
    };
    let (features, preamble) = (Features::from_checkpoint(checkpoint)?, Preamble::read(checkpoint, tokenizer)?);
    features.check(path)?;
    let code = language.as_ref().or(usage.language.as_ref()).map(|language| preamble.code_of(language));
    let ((ids, rules), path) = (preamble.prompt(code.transpose().map_err(Error::invalid)?.as_deref()), path.clone());
    Ok(Opening { encode: Box::new(move |model| encode(model, &features, &[&path], &Pass::default())), ids, rules })
}
