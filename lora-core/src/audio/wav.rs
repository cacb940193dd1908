//! A WAV that was written to a pipe, whose writer could not go back to state its length.

/// Writers put 0 in its place, or about 2 or 4 GiB, which is more than a clip may have.
const LEAST_STAND_IN: usize = 0x7fff_0000;
const HEADER_BYTES: usize = 8;

/// Makes the sound reach to the file's end if its length is not stated. Any other file stays as it is.
pub(super) fn fill_in_lengths(bytes: &mut Vec<u8>) {
    let is_unstated = |length: usize| length == 0 || length >= LEAST_STAND_IN;
    let Some((_, whole)) = chunk(bytes, 0).filter(|(name, _)| name == b"RIFF" && bytes[8..].starts_with(b"WAVE"))
    else {
        return;
    };
    let (mut at, mut frame_bytes) = (12, 1);
    let length = loop {
        match chunk(bytes, at) {
            Some(([b'd', b'a', b't', b'a'], length)) => break length,
            Some((name, length)) => {
                if let (b"fmt ", Some(&[low, high])) = (&name, bytes.get(at + 20..at + 22)) {
                    frame_bytes = u16::from_le_bytes([low, high]).max(1).into();
                }
                at = (at + HEADER_BYTES + length % 2).saturating_add(length);
            }
            None => return,
        }
    };
    let start = at + HEADER_BYTES;
    // Tags may follow a sound that really is empty.
    let rest = bytes.len() - start;
    let is_tag = |(name, length): ([u8; 4], usize)| name.iter().all(|it| (b' '..=b'z').contains(it)) && length < rest;
    if is_unstated(length) && !(length == 0 && chunk(bytes, start).is_some_and(is_tag)) {
        bytes.truncate(bytes.len() - rest % frame_bytes);
        state_rest(bytes, at);
    } else if !is_unstated(whole) {
        return;
    }
    state_rest(bytes, 0);
}

/// The name and the stated length of the chunk at `at`.
fn chunk(bytes: &[u8], at: usize) -> Option<([u8; 4], usize)> {
    let (name, rest) = bytes.get(at..)?.split_first_chunk()?;
    Some((*name, u32::from_le_bytes(*rest.first_chunk()?) as usize))
}

fn state_rest(bytes: &mut [u8], at: usize) {
    let length = (bytes.len() - at - HEADER_BYTES) as u32;
    bytes[at + 4..at + HEADER_BYTES].copy_from_slice(&length.to_le_bytes());
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::fill_in_lengths;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(23), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_piped_file_becomes_the_whole_one(
            frames in prop::collection::vec(any::<[u8; 4]>(), 0..20), tag in 0..9_usize, torn in 0..4_usize, cut in 0..99_usize,
            stand_in in prop::sample::select(vec![0, 0x7fff_f000, 0x8000_0000, u32::MAX]),
        ) {
            let chunk = |name: &[u8], length: Option<u32>, body: &[u8]| [name, &length.unwrap_or(body.len() as u32).to_le_bytes(), body].concat();
            let format = chunk(b"fmt ", None, &[0x2_0001_u32, 8000, 32_000, 0x10_0004].map(u32::to_le_bytes).concat());
            let head = [b"WAVE".to_vec(), format, chunk(b"LIST", None, &vec![7; tag]), vec![0; tag % 2]].concat();
            let file = |length| chunk(b"RIFF", length, &[head.clone(), chunk(b"data", length, &frames.concat())].concat());
            let filled = |mut bytes: Vec<u8>| { fill_in_lengths(&mut bytes); bytes };
            prop_assert_eq!(filled([file(Some(stand_in)), vec![1; torn]].concat()), file(None));
            let cut = Vec::from_iter(file(None).into_iter().take(cut));
            prop_assert_eq!(filled(cut.clone()), cut);
        }
    }
}
