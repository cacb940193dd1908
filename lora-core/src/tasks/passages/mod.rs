//! What embedders and rerankers share: records of a query with its passages, and finding further passages for it.

mod corpus;
mod lexical;
mod pool;
mod records;

pub(super) use self::corpus::read_corpus;
pub(super) use self::lexical::LexicalIndex;
pub(super) use self::pool::{HARD_NEGATIVES, Pool, highest};
pub(super) use self::records::{Hashes, Layout, POSITIVES, Text, Texts, has_positive};
