//! WAV, FLAC, MP3 and Ogg, as one channel at a given rate.

use std::io::{Cursor, ErrorKind};

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Async, FixedAsync, Resampler, SincInterpolationParameters, WindowFunction};
use symphonia::core::codecs::audio::well_known::CODEC_ID_OPUS;
use symphonia::core::errors::Error as Fault;
use symphonia::core::formats::TrackType;
use symphonia::core::io::MediaSourceStream;

use super::{channels, wav};

const RATES: std::ops::RangeInclusive<usize> = 1_000..=768_000;
const SINC_TAPS: usize = 256;

/// One channel, and its rate.
pub(super) struct Sound {
    samples: Vec<f32>,
    rate: usize,
}

impl Sound {
    /// The format is told from the content. Decoding ends as soon as the sound is longer than `most_seconds`.
    pub(super) fn decode(mut bytes: Vec<u8>, most_seconds: usize) -> Result<Self, String> {
        wav::fill_in_lengths(&mut bytes);
        let unreadable = |fault: Fault| match fault {
            Fault::IoError(cause) if cause.kind() == ErrorKind::UnexpectedEof => {
                "ends before its audio does; replace or remove it".to_owned()
            }
            other => format!("cannot be read as WAV, FLAC, MP3 or Ogg Vorbis ({other}); convert, replace or remove it"),
        };
        let stream = MediaSourceStream::new(Box::new(Cursor::new(bytes)), Default::default());
        let probe = symphonia::default::get_probe();
        let mut file =
            probe.probe(&Default::default(), stream, Default::default(), Default::default()).map_err(unreadable)?;
        let track = file.default_track(TrackType::Audio);
        let (id, codec) =
            track.and_then(|it| Some((it.id, it.codec_params.as_ref()?.audio()?))).ok_or("holds no audio")?;
        if codec.codec == CODEC_ID_OPUS {
            return Err("holds Opus, which cannot be decoded; convert it, as with `ffmpeg -i IN OUT.flac`".to_owned());
        }
        let mut decoder =
            symphonia::default::get_codecs().make_audio_decoder(codec, &Default::default()).map_err(unreadable)?;

        let (mut samples, mut frames, mut layout) = (Vec::new(), Vec::<f32>::new(), None);
        while let Some(packet) = file.next_packet().map_err(unreadable)? {
            if packet.track_id != id {
                continue;
            }
            let decoded = decoder.decode(&packet).map_err(unreadable)?;
            let (rate, channels) = (decoded.spec().rate() as usize, decoded.spec().channels().count().max(1));
            if !RATES.contains(&rate) {
                return Err(format!("has a rate of {rate} Hz, which is not one of audio; convert it"));
            } else if *layout.get_or_insert((rate, channels)) != (rate, channels) {
                return Err("changes its rate or its channels on the way; convert it".to_owned());
            }
            decoded.copy_to_vec_interleaved(&mut frames);
            samples.extend_from_slice(&frames);
            if samples.len() > most_seconds * rate * channels {
                return Err(format!("is longer than the {most_seconds} seconds that this model hears; split it"));
            }
        }
        let (rate, channels) = layout.filter(|_| !samples.is_empty()).ok_or("holds no audio; replace or remove it")?;
        match channels::mixed(samples, channels) {
            samples if samples.iter().all(|it| it.is_finite()) => Ok(Self { samples, rate }),
            _ => Err("has samples that are not finite".to_owned()),
        }
    }

    pub(super) fn seconds(&self) -> f64 {
        self.samples.len() as f64 / self.rate as f64
    }

    pub(super) fn resampled(self, rate: usize) -> Result<Vec<f32>, Box<dyn std::error::Error>> {
        if rate == self.rate {
            return Ok(self.samples);
        }
        let (ratio, count) = (rate as f64 / self.rate as f64, self.samples.len());
        let sinc = SincInterpolationParameters::new(SINC_TAPS, WindowFunction::BlackmanHarris2);
        let mut resampler = Async::<f32>::new_sinc(ratio, 1.0, &sinc, 1024, 1, FixedAsync::Input)?;
        Ok(resampler.process_all(&InterleavedSlice::new(&self.samples, 1, count)?, count, None)?.take_data())
    }
}
