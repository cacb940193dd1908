//! The keys and values of recent prompts, for later ones that start alike.

use std::collections::VecDeque;

use super::request::Request;
use crate::error::Result;
use crate::network::SequenceCache;
use crate::tasks::AdapterChoice;

pub(super) struct PromptCache {
    most_entries: usize,
    /// The most recently used comes last.
    entries: VecDeque<Entry>,
}

struct Entry {
    /// Another adapter gives the same tokens other keys and values.
    adapter: AdapterChoice,
    ids: Vec<u32>,
    /// Where each image starts, and its digest. All images have the same ids.
    images: Vec<(usize, [u8; 32])>,
    history: SequenceCache,
    bytes: usize,
}

fn images_of(request: &Request) -> Vec<(usize, [u8; 32])> {
    request.images.iter().map(|placed| (placed.extent().start, placed.image.digest)).collect()
}

impl Entry {
    /// How many tokens at the start have the same keys and values in both.
    fn in_common(&self, request: &Request) -> usize {
        let same_ids = self.ids.iter().zip(&request.ids).take_while(|(own, other)| own == other).count();
        let others = images_of(request);
        let same_images = self.images.iter().zip(&others).take_while(|(own, other)| own == other).count();
        let differing = self.images.get(same_images).into_iter().chain(others.get(same_images));
        if self.adapter == request.adapter { differing.fold(same_ids, |least, it| least.min(it.0)) } else { 0 }
    }
}

impl PromptCache {
    pub(super) fn new(most_entries: usize) -> Self {
        Self { most_entries, entries: VecDeque::new() }
    }

    /// The cache of the longest known start of a prompt, and its length. The last token is left to be read.
    pub(super) fn longest_start(&mut self, request: &Request) -> Result<(SequenceCache, usize)> {
        let entries = self.entries.iter().enumerate();
        let starts = entries.map(|(place, entry)| (entry.in_common(request).min(request.ids.len() - 1), place));
        let Some((length @ 1.., place)) =
            starts.filter(|&(length, place)| self.entries[place].history.can_branch(length)).max()
        else {
            return Ok((SequenceCache::default(), 0));
        };
        let history = self.entries[place].history.branch(length)?;
        let used = self.entries.remove(place);
        self.entries.extend(used);
        Ok((history, length))
    }

    pub(super) fn add(&mut self, request: &Request, history: &SequenceCache) -> Result<()> {
        self.entries.retain(|entry| entry.in_common(request) < entry.ids.len());
        let Request { adapter, ids, .. } = request;
        let (history, bytes) = (history.branch(ids.len())?, history.bytes_for(ids.len()));
        self.entries.push_back(Entry {
            adapter: adapter.clone(),
            ids: ids.clone(),
            images: images_of(request),
            history,
            bytes,
        });
        self.entries.drain(..self.entries.len().saturating_sub(self.most_entries));
        Ok(())
    }

    pub(super) fn shrink_to(&mut self, bytes: usize) {
        while self.entries.iter().map(|entry| entry.bytes).sum::<usize>() > bytes {
            self.entries.pop_front();
        }
    }
}
