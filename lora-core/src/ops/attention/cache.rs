//! Attention while generating, over the keys and values of earlier calls.

use std::fmt;
use std::sync::Arc;

use candle_core::{Result, Tensor, bail};

use super::pages::{PAGE_KEYS, Pages};
use super::{Attention, Packing, forward, plain};
use crate::ops::backend::Backend;
use crate::ops::cpu::{self, Floats, pool};

/// The keys and values that one attention layer has seen of one sequence. On the CPU it grows without copying.
#[derive(Clone, Default)]
pub struct KvCache {
    len: usize,
    /// How many heads there are, and their size.
    heads: (usize, usize),
    /// The frequencies by which the keys were turned.
    frequencies: Option<Arc<[f32]>>,
    entries: Entries,
}

#[derive(Clone)]
enum Entries {
    Paged(Vec<Pages>),
    Plain(Option<[Tensor; 2]>),
}

impl Default for Entries {
    fn default() -> Self {
        Self::Plain(None)
    }
}

impl KvCache {
    /// The number of tokens seen.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no token has been seen.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Forgets all but the first `len` tokens.
    pub(crate) fn truncate(&mut self, len: usize) -> Result<()> {
        self.len = self.len.min(len);
        match &mut self.entries {
            Entries::Paged(heads) => heads.iter_mut().for_each(|pages| pages.truncate(len)),
            Entries::Plain(tensors) => {
                for tensor in tensors.iter_mut().flatten() {
                    *tensor = tensor.narrow(2, 0, self.len)?;
                }
            }
        }
        Ok(())
    }

    /// The memory that this layer takes for so many tokens.
    pub(crate) fn bytes_for(&self, tokens: usize) -> usize {
        tokens.next_multiple_of(PAGE_KEYS) * 2 * self.heads.0 * self.heads.1 * size_of::<f32>()
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KvCache").field("len", &self.len).finish_non_exhaustive()
    }
}

impl Attention {
    /// Continues one sequence: adds the new keys and values to `cache`, then attends over all of it.
    ///
    /// This is for generation. The cache holds no graph, so no gradient reaches earlier calls.
    pub fn append(&self, q: &Tensor, k: &Tensor, v: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        self.append_each([q, k, v], &Packing::new([q.dim(0)?]), &mut [cache])
    }

    /// Continues each sequence of `packing` from a cache of its own. None of them is empty.
    pub(crate) fn append_each(
        &self,
        [q, k, v]: [&Tensor; 3],
        packing: &Packing,
        caches: &mut [&mut KvCache],
    ) -> Result<Tensor> {
        self.check([q, k, v], packing.tokens(), packing.tokens())?;
        let starts: Vec<usize> = caches.iter().map(|cache| cache.len).collect();
        self.remember([k, v], packing, caches)?;
        self.attend_to_caches(q, (packing, &starts), caches)
    }

    /// Adds the keys and values of each sequence of `packing` to its cache.
    pub(crate) fn remember(&self, [k, v]: [&Tensor; 2], packing: &Packing, caches: &mut [&mut KvCache]) -> Result<()> {
        if [k, v].iter().any(|tensor| tensor.dims() != [packing.tokens(), self.kv_heads.saturating_mul(self.dim)]) {
            bail!("attention: keys of {:?} and values of {:?} do not fit the tokens and heads", k.dims(), v.dims());
        }
        for cache in caches.iter_mut() {
            self.prepare(cache, Backend::of(&[k, v]) == Backend::Cpu)?;
        }
        let longest = packing.ranges().zip(caches.iter()).map(|(rows, cache)| cache.len + rows.len()).max();
        let (angles, mut paged) = (self.angles(longest.unwrap_or(0)), Vec::new());
        for (rows, cache) in packing.ranges().zip(caches) {
            cache.len += rows.len();
            match &mut cache.entries {
                Entries::Plain(earlier) => {
                    let [k, v] = [k, v].map(|tensor| tensor.detach().narrow(0, rows.start, rows.len()));
                    *earlier = Some(plain::extended(self, earlier.as_ref(), [&k?, &v?])?);
                }
                Entries::Paged(heads) => paged.extend(heads.iter_mut().enumerate().map(|head| (rows.clone(), head))),
            }
        }
        if !paged.is_empty() {
            let (k, v) = (Floats::of(k)?, Floats::of(v)?);
            let added = [k.as_slice(), v.as_slice()];
            pool::for_each(paged.into_iter(), |(rows, (head, pages))| pages.extend(self, &angles, added, rows, head));
        }
        Ok(())
    }

    /// Attends over each cache from its sequence of `packing`, whose positions go on from its entry in `starts`.
    pub(crate) fn attend_to_caches(
        &self,
        q: &Tensor,
        (packing, starts): (&Packing, &[usize]),
        caches: &[&mut KvCache],
    ) -> Result<Tensor> {
        if q.dims() != [packing.tokens(), self.heads.saturating_mul(self.dim)] {
            bail!("attention: queries of {:?} do not fit the tokens and heads", q.dims());
        }
        let (mut pages, mut plain) = (Vec::new(), Vec::new());
        for ((rows, cache), &start) in packing.ranges().zip(caches).zip(starts) {
            match &cache.entries {
                Entries::Plain(None) => bail!("there are no keys to attend to"),
                Entries::Plain(Some(seen)) => {
                    plain.push(plain::attend(self, &q.narrow(0, rows.start, rows.len())?, seen, start, rows.start)?);
                }
                Entries::Paged(heads) => pages.extend(heads),
            }
        }
        if pages.is_empty() {
            return Tensor::cat(&plain, 0);
        } else if !plain.is_empty() {
            bail!("these caches were made with different types or devices");
        }
        let angles = self.angles(caches.iter().map(|cache| cache.len).max().unwrap_or(0));
        let [mut output, mut normalisers] = [self.dim, 1].map(|width| vec![0.0; packing.tokens() * self.heads * width]);
        let results = [&mut output[..], &mut normalisers];
        forward::attend(self, &angles, Floats::of(q)?.as_slice(), &pages, (packing, starts, 0), results);
        cpu::tensor(output, q.shape())
    }

    fn prepare(&self, cache: &mut KvCache, is_fused: bool) -> Result<()> {
        let frequencies = self.rope.as_ref().map(|rope| rope.frequencies.clone());
        if cache.len > 0 && cache.frequencies != frequencies {
            bail!(
                "the rotation changes at this length, so the cached keys no longer hold; read the whole text in a new pass"
            );
        }
        if cache.len == 0 {
            (cache.heads, cache.frequencies) = ((self.kv_heads, self.dim), frequencies);
            cache.entries = match is_fused {
                true => Entries::Paged((0..self.kv_heads).map(|_| Pages::growing(self.dim)).collect()),
                false => Entries::Plain(None),
            };
        }
        if cache.heads != (self.kv_heads, self.dim) {
            bail!("this cache belongs to a layer with other heads; give each layer a cache of its own");
        }
        Ok(())
    }
}
