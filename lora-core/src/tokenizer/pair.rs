//! Two texts as one sequence.

use super::Tokenizer;
use super::class_rules::Class;
use super::encode::room;
use crate::error::Result;

/// A token of the frame around a pair, or with `Err` the place of its first or second text. Each has its token type.
type Slot = (Result<u32, usize>, u32);

/// The special tokens around and between two texts.
#[derive(Debug, Clone)]
pub(crate) struct PairFrame(Vec<Slot>);

impl PairFrame {
    /// How many ids fit beside it.
    pub(crate) fn room(&self, max_len: usize) -> Result<usize> {
        room(max_len, self.0.iter().filter(|(slot, _)| slot.is_ok()).count())
    }

    /// The ids of both texts in it, their token types, and where the second starts.
    pub(crate) fn joined(&self, texts: [&[u32]; 2]) -> ([Vec<u32>; 2], usize) {
        let (mut ids, mut types, mut starts) = (Vec::new(), Vec::new(), [0; 2]);
        for &(slot, token_type) in &self.0 {
            match slot {
                Ok(id) => ids.push(id),
                Err(text) => {
                    starts[text] = ids.len();
                    ids.extend(texts[text]);
                }
            }
            types.resize(ids.len(), token_type);
        }
        ([ids, types], starts[1])
    }

    /// The same with at most `room` ids of the texts, and how many were cut. The longer text is cut first.
    pub(crate) fn joined_within(&self, texts: [&[u32]; 2], room: usize) -> ([Vec<u32>; 2], usize) {
        let kept = longest_first(texts.map(<[u32]>::len), room);
        (
            self.joined([0, 1].map(|text| &texts[text][..kept[text]])).0,
            texts[0].len() + texts[1].len() - kept[0] - kept[1],
        )
    }
}

impl Tokenizer {
    /// At most `max_len` ids, their token types, and how many were cut.
    pub(crate) fn encode_pair_within(&self, texts: [&str; 2], max_len: usize) -> Result<([Vec<u32>; 2], usize)> {
        let (texts, frame) =
            ([self.ids_in_pieces(texts[0], false)?, self.ids_in_pieces(texts[1], false)?], self.pair_frame()?);
        Ok(frame.joined_within([&texts[0], &texts[1]], frame.room(max_len)?))
    }

    pub(crate) fn pair_frame(&self) -> Result<PairFrame> {
        let around = |ids: &[u32], token_type| Vec::from_iter(ids.iter().map(|&id| (Ok(id), token_type)));
        let (before, after) = (&self.frame.before[..], &self.frame.after[..]);
        // transformers goes by these two classes, whatever tokenizer.json says.
        let (between, second) = match self.class {
            Class::Bert => (after.to_vec(), 1),
            Class::Roberta => (after.repeat(2), 0),
            _ => {
                let pair = self.run(|| self.inner.encode(("a", "a"), true))?;
                let slot =
                    |((&id, text), &token_type): ((&u32, Option<usize>), &u32)| (text.map_or(Ok(id), Err), token_type);
                let mut slots = Vec::from_iter(
                    pair.get_ids().iter().zip(pair.get_sequence_ids()).zip(pair.get_type_ids()).map(slot),
                );
                slots.dedup_by(|next, slot| next.0.is_err() && next.0 == slot.0);
                return Ok(PairFrame(slots));
            }
        };
        Ok(PairFrame(
            [around(before, 0), vec![(Err(0), 0)], around(&between, 0), vec![(Err(1), second)], around(after, second)]
                .concat(),
        ))
    }
}

/// How much of each text stays. If both are cut, an odd token goes to the longer one, or else to the second.
fn longest_first([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
}
