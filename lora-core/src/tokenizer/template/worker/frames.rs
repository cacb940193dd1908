//! What a worker and its parent send each other: a kind, a length, and that many bytes.

use std::io::{self, BufRead, Read, Write};

use crate::tokenizer::template::limits::{Failure, Limit};

const TEXT: u8 = 1;
const ERROR: u8 = 2;
const TOO_MUCH_TEXT: u8 = 3;
const MORE_FOLLOW: u8 = 4;

pub(super) type Reply = Result<String, Failure>;

pub(super) fn greet(to: &mut impl Write) -> io::Result<()> {
    to.write_all(&[0]).and_then(|()| to.flush())
}

/// Passes over whatever the program's other constructors have printed.
pub(super) fn await_greeting(from: &mut impl BufRead) -> io::Result<()> {
    from.skip_until(0).map(drop)
}

/// In one write, since each wakes the other side.
pub(super) fn write_requests(to: &mut impl Write, requests: &[&[u8]]) -> io::Result<()> {
    let mut all = Vec::new();
    for (number, request) in (1..).zip(requests) {
        write(&mut all, if number < requests.len() { MORE_FOLLOW } else { TEXT }, request)?;
    }
    to.write_all(&all)
}

/// All that were written together. The parent reads no reply before it has written the last.
pub(super) fn read_requests(from: &mut impl Read) -> io::Result<Vec<Vec<u8>>> {
    let mut requests = Vec::new();
    loop {
        let (kind, request) = read(from)?;
        requests.push(request);
        if kind != MORE_FOLLOW {
            return Ok(requests);
        }
    }
}

pub(super) fn write_reply(to: &mut impl Write, reply: &Reply) -> io::Result<()> {
    match reply {
        Ok(text) => write(to, TEXT, text.as_bytes()),
        Err(Failure::Overrun(Limit::Text)) => write(to, TOO_MUCH_TEXT, &[]),
        Err(why) => write(to, ERROR, why.to_string().as_bytes()),
    }
}

pub(super) fn read_reply(from: &mut impl Read) -> io::Result<Reply> {
    let (kind, bytes) = read(from)?;
    let text = String::from_utf8(bytes).map_err(io::Error::other)?;
    Ok(match kind {
        TEXT => Ok(text),
        TOO_MUCH_TEXT => Err(Failure::Overrun(Limit::Text)),
        _ => Err(Failure::Other(text)),
    })
}

fn write(to: &mut impl Write, kind: u8, bytes: &[u8]) -> io::Result<()> {
    [&[kind], &bytes.len().to_le_bytes()[..], bytes].into_iter().try_for_each(|part| to.write_all(part))
}

fn read(from: &mut impl Read) -> io::Result<(u8, Vec<u8>)> {
    let mut head = [0; 1 + size_of::<usize>()];
    from.read_exact(&mut head)?;
    let [kind, length @ ..] = head;
    let mut bytes = vec![0; usize::from_le_bytes(length)];
    from.read_exact(&mut bytes).map(|()| (kind, bytes))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::{Failure, Limit, await_greeting, greet, read_reply, read_requests, write_reply, write_requests};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(23), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn requests_arrive_in_their_groups(groups in prop::collection::vec(prop::collection::vec(any::<Vec<u8>>(), 1..4), 0..4)) {
            let mut sent = Vec::new();
            groups.iter().for_each(|group| write_requests(&mut sent, &Vec::from_iter(group.iter().map(Vec::as_slice))).unwrap());
            let received = &mut &sent[..];
            prop_assert_eq!(Vec::from_iter(std::iter::from_fn(|| read_requests(received).ok())), groups);
        }

        #[test]
        fn replies_arrive_whole_or_not_at_all(noise in "\\PC{0,9}", texts in prop::collection::vec((0..3, any::<String>()), 1..5), cut in 1..9_usize) {
            let replies = Vec::from_iter(texts.into_iter().map(|(kind, text)| match kind {
                0 => Ok(text),
                1 => Err(Failure::Other(text)),
                _ => Err(Failure::Overrun(Limit::Text)),
            }));
            let mut sent = noise.into_bytes();
            greet(&mut sent).unwrap();
            replies.iter().chain(&replies[..1]).for_each(|reply| write_reply(&mut sent, reply).unwrap());
            let received = &mut &sent[..sent.len() - cut];
            await_greeting(received).unwrap();
            for reply in replies {
                prop_assert_eq!(read_reply(received).unwrap(), reply);
            }
            prop_assert!(read_reply(received).is_err());
        }
    }
}
