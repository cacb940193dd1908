//! What a decoder remembers of one sequence.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::Result;

use crate::ops::{DeltaState, KvCache};

/// One cache for each attention layer. A clone is the same cache.
#[derive(Clone, Default)]
pub(crate) struct SequenceCache {
    own: Arc<Mutex<Vec<KvCache>>>,
    /// The keys and values that the layers made of an encoder's output.
    of_source: Arc<Mutex<Vec<KvCache>>>,
    recurrent: Arc<Mutex<Vec<Option<DeltaState>>>>,
}

impl SequenceCache {
    pub(super) fn layers(&self) -> MutexGuard<'_, Vec<KvCache>> {
        self.own.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn source_layers(&self) -> MutexGuard<'_, Vec<KvCache>> {
        self.of_source.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn recurrent_layers(&self) -> MutexGuard<'_, Vec<Option<DeltaState>>> {
        self.recurrent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn tokens(&self) -> usize {
        let recurrent = self.recurrent_layers().iter().flatten().map(|state| state.tokens).max();
        self.layers().iter().map(KvCache::len).chain(recurrent).max().unwrap_or(0)
    }

    /// A recurrent layer cannot forget its latest tokens.
    pub(crate) fn can_branch(&self, tokens: usize) -> bool {
        self.recurrent_layers().iter().flatten().all(|state| state.tokens == tokens)
    }

    /// Another cache, which starts with this one's first `tokens` and shares their memory.
    pub(crate) fn branch(&self, tokens: usize) -> Result<Self> {
        let mut layers = self.layers().clone();
        layers.iter_mut().try_for_each(|cache| cache.truncate(tokens))?;
        let recurrent = Arc::new(Mutex::new(self.recurrent_layers().clone()));
        Ok(Self { own: Arc::new(Mutex::new(layers)), of_source: Arc::clone(&self.of_source), recurrent })
    }

    /// The memory that a cache of this model takes for so many tokens. This one must have seen a token.
    pub(crate) fn bytes_for(&self, tokens: usize) -> usize {
        let recurrent: usize = self.recurrent_layers().iter().flatten().map(DeltaState::bytes).sum();
        recurrent + self.layers().iter().map(|cache| cache.bytes_for(tokens)).sum::<usize>()
    }
}
