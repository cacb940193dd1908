//! The bytes that each token stands for.

use serde_json::json;

use super::{Tokenizer, guarded};
use crate::error::{Error, Result};

impl Tokenizer {
    /// By id. Those of a special token start with the byte 0xFF.
    pub(crate) fn token_bytes(&self) -> Result<&[Vec<u8>]> {
        let read = || {
            let added = self.inner.get_added_tokens_decoder().into_iter();
            let added =
                Vec::from_iter(added.map(|(id, it)| json!({"id": id, "content": it.content, "special": it.special})));
            let model = json!({"vocab": self.inner.get_vocab(false)});
            let definition = json!({"decoder": self.inner.get_decoder(), "added_tokens": added, "model": model});
            let bytes = || Ok(llguidance::token_bytes_from_tokenizer_json(&definition)?);
            guarded(&self.path, "does not tell its tokens' bytes", bytes).map_err(|error| error.to_string())
        };
        self.token_bytes.get_or_init(read).as_deref().map_err(Error::invalid)
    }

    /// With nothing for an id that the tokenizer does not know.
    #[cfg(feature = "serve")]
    pub(crate) fn bytes_of(&self, id: u32) -> &[u8] {
        let bytes = self.token_bytes().ok().and_then(|all| all.get(id as usize)).map_or(&[][..], Vec::as_slice);
        bytes
            .strip_prefix(&[llguidance::toktrie::TokTrie::SPECIAL_TOKEN_MARKER])
            .filter(|rest| !rest.is_empty())
            .unwrap_or(bytes)
    }
}
