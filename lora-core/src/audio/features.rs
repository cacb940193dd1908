//! The log-mel spectrogram that a checkpoint's `preprocessor_config.json` asks for.

use std::f64::consts::TAU;
use std::path::Path;

use candle_core::Tensor;
use realfft::RealFftPlanner;
use serde_json::Value;

use super::decode::Sound;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::network::Model;
use crate::parallel;
use crate::terminal::{printable, quoted};
use crate::untrusted::{contain_panic, read_bounded};

const FILE: &str = "preprocessor_config.json";
const EXTRACTOR: &str = "WhisperFeatureExtractor";
const MAX_FILE_BYTES: u64 = 1 << 30;
const MAX_VALUES: usize = 1 << 24;
const HIGHEST_HERTZ: f64 = 8000.0;
const LEAST_POWER: f32 = 1e-10;
/// In powers of ten, below the loudest value of a clip.
const DYNAMIC_RANGE: f32 = 8.0;

#[derive(Debug)]
pub(crate) struct Features {
    rate: usize,
    /// Every clip is padded with silence to this length.
    seconds: usize,
    hop: usize,
    window: Vec<f32>,
    /// For each mel bin, its first frequency bin and the weights from there on.
    filters: Vec<(usize, Vec<f32>)>,
}

impl Features {
    pub(crate) fn from_checkpoint(checkpoint: &Checkpoint) -> Result<Self> {
        let (Some(path), Some(settings)) = (checkpoint.file(FILE)?, checkpoint.json(FILE)?) else {
            // transformers 5 saves a whole processor as one file.
            let whole = "processor_config.json";
            if let Some((path, settings)) = checkpoint.file(whole)?.zip(checkpoint.json(whole)?) {
                return Self::new(&settings["feature_extractor"]).map_err(|why| Error::file(path, why));
            }
            let fix = "copy it from the model that this one is based on";
            return Err(checkpoint.error(format!("has no {FILE}, so how to prepare audio is unknown; {fix}")));
        };
        Self::new(&settings).map_err(|why| Error::file(path, why))
    }

    fn new(settings: &Value) -> Result<Self, String> {
        let refuse = |name: &str| format!("{} = {:.60} is not supported", quoted(name), settings[name].to_string());
        let is_off = |name: &&str| settings[name].is_null() || settings[name] == false || settings[name] == 0.0;
        if settings["feature_extractor_type"] != EXTRACTOR {
            return Err(refuse("feature_extractor_type"));
        } else if let Some(name) = ["dither", "padding_value", "do_normalize"].iter().find(|name| !is_off(name)) {
            return Err(refuse(name));
        }
        let size = |name: &str, default: u64, most: u64| {
            let size = settings.get(name).map_or(Some(default), Value::as_u64);
            size.filter(|size| (1..=most).contains(size)).map(|size| size as usize).ok_or_else(|| refuse(name))
        };
        let (rate, seconds) = (size("sampling_rate", 16_000, 96_000)?, size("chunk_length", 30, 120)?);
        let (width, bins) = (size("n_fft", 400, (rate * seconds).min(8192) as u64)?, size("feature_size", 80, 512)?);
        let hop = size("hop_length", 160, (rate * seconds) as u64)?;
        if bins * (rate * seconds / hop) > MAX_VALUES || width < 2 {
            return Err(refuse(if width < 2 { "n_fft" } else { "hop_length" }));
        }
        let window = (0..width).map(|at| (0.5 - 0.5 * (TAU * at as f64 / width as f64).cos()) as f32).collect();
        Ok(Self { rate, seconds, hop, window, filters: mel_filters(bins, width / 2 + 1, rate) })
    }

    pub(crate) fn frames(&self) -> usize {
        self.rate * self.seconds / self.hop
    }

    /// Decodes a file, so that a damaged one shows. Gives a hash of it, and its length in seconds.
    pub(crate) fn check(&self, path: &Path) -> Result<(u64, f64)> {
        let (bytes, mut hash) = (read_bounded(path, MAX_FILE_BYTES)?, Fnv::new());
        hash.add_bytes(&bytes);
        Ok((hash.0, self.sound(path, bytes)?.seconds()))
    }

    /// The model's input, `[clips, mel bins, frames]`.
    pub(crate) fn batch(&self, paths: &[&Path], model: &Model) -> Result<Tensor> {
        let clips = parallel::try_map(paths, 1, |path| {
            let samples = self.sound(path, read_bounded(path, MAX_FILE_BYTES)?)?.resampled(self.rate);
            self.spectrogram(samples.map_err(|cause| Error::file(path, cause))?)
        })?;
        let shape = (paths.len(), self.filters.len(), self.frames());
        Ok(Tensor::from_vec(clips.concat(), shape, model.device())?.to_dtype(model.dtype())?)
    }

    fn sound(&self, path: &Path, bytes: Vec<u8>) -> Result<Sound> {
        contain_panic(|| Sound::decode(bytes, self.seconds)).flatten().map_err(|why| Error::file(path, printable(&why)))
    }

    fn spectrogram(&self, mut samples: Vec<f32>) -> Result<Vec<f32>> {
        let (length, width, frames) = (self.rate * self.seconds, self.window.len(), self.frames());
        // Frames that start after the sound hold only silence.
        let heard = (samples.len() + width).div_ceil(self.hop).min(frames);
        samples.resize(length, 0.0);
        let mirrored = |at: usize| {
            let at = at.abs_diff(width / 2);
            samples[if at < length { at } else { 2 * (length - 1) - at }]
        };
        let fft = RealFftPlanner::<f32>::new().plan_fft_forward(width);
        let (mut frame, mut spectrum) = (fft.make_input_vec(), fft.make_output_vec());
        let mut logs = vec![LEAST_POWER.log10(); self.filters.len() * frames];
        for index in 0..heard {
            for (offset, (value, weight)) in frame.iter_mut().zip(&self.window).enumerate() {
                *value = weight * mirrored(index * self.hop + offset);
            }
            fft.process(&mut frame, &mut spectrum).map_err(Error::invalid)?;
            for ((first, weights), logs) in self.filters.iter().zip(logs.chunks_exact_mut(frames)) {
                let power: f32 =
                    weights.iter().zip(&spectrum[*first..]).map(|(weight, bin)| weight * bin.norm_sqr()).sum();
                logs[index] = power.max(LEAST_POWER).log10();
            }
        }
        let floor = logs.iter().copied().fold(f32::MIN, f32::max) - DYNAMIC_RANGE;
        Ok(logs.into_iter().map(|log| (log.max(floor) + 4.0) / 4.0).collect())
    }
}

/// Triangles of equal area, evenly spaced on Slaney's scale, which is linear up to 1 kHz and logarithmic above.
fn mel_filters(count: usize, frequencies: usize, rate: usize) -> Vec<(usize, Vec<f32>)> {
    let log_step = 6.4_f64.ln() / 27.0;
    let highest = 15.0 + (HIGHEST_HERTZ / 1000.0).ln() / log_step;
    let edge = |index: usize| match highest * index as f64 / (count + 1) as f64 {
        mel @ ..15.0 => mel * 200.0 / 3.0,
        mel => 1000.0 * ((mel - 15.0) * log_step).exp(),
    };
    let filter = |index: usize| {
        let [low, middle, high] = [index, index + 1, index + 2].map(edge);
        let weights = (0..frequencies).map(|bin| {
            let hertz = (rate / 2 * bin) as f64 / (frequencies - 1) as f64;
            (((hertz - low) / (middle - low)).min((high - hertz) / (high - middle)) * 2.0 / (high - low)) as f32
        });
        let first = weights.clone().take_while(|&weight| weight <= 0.0).count();
        (first, weights.skip(first).take_while(|&weight| weight > 0.0).collect())
    };
    (0..count).map(filter).collect()
}
