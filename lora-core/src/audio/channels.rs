//! Several channels as one.

/// Below this correlation, two channels cancel more than half of their power. Microphones in a room stay above it.
const INVERTED_BELOW: f64 = -0.5;

/// The mean of interleaved channels. One that is inverted against the loudest, as by a miswired cable, is turned over.
pub(super) fn mixed(samples: Vec<f32>, channels: usize) -> Vec<f32> {
    if channels == 1 {
        return samples;
    }
    let frames = || samples.chunks_exact(channels);
    let mean = |channel: usize| frames().map(|frame| f64::from(frame[channel])).sum::<f64>() / frames().len() as f64;
    let means = Vec::from_iter((0..channels).map(mean));
    let covariance = |a: usize, b: usize| {
        frames().map(|frame| (f64::from(frame[a]) - means[a]) * (f64::from(frame[b]) - means[b])).sum::<f64>()
    };
    let powers = Vec::from_iter((0..channels).map(|channel| covariance(channel, channel)));
    let loudest = (0..channels).rev().max_by(|&a, &b| powers[a].total_cmp(&powers[b])).unwrap_or(0);
    let is_inverted = |it: usize| covariance(loudest, it) < INVERTED_BELOW * (powers[loudest] * powers[it]).sqrt();
    let signs = Vec::from_iter((0..channels).map(|channel| if is_inverted(channel) { -1.0 } else { 1.0 }));
    frames().map(|frame| frame.iter().zip(&signs).map(|(it, sign)| it * sign).sum::<f32>() / channels as f32).collect()
}
