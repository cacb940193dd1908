//! Sequences that are generated together, and that join and leave between steps.
//!
//! Prompts are read by one kernel and new tokens by another, in passes of their own. So on the fused CPU path a
//! sequence gets the same bits whatever runs beside it, and whatever part of its prompt was cached.

use candle_core::{DType, Module, Tensor};

use super::generation::Generation;
use super::prompt_cache::PromptCache;
use super::request::Request;
use super::writer::{Piece, Writer};
use crate::error::{Error, Result};
use crate::images::{Occasion, PlacedImage, embeddings, image_tokens};
use crate::model::LoraOps;
use crate::network::{CausalLm, ImageTokens, Model, Pass, SequenceCache};
use crate::ops::{self, Method, Packing};
use crate::setting::DATA;
use crate::tasks::{self, AdapterChoice};
use crate::tokenizer::Tokenizer;
use crate::untrusted::contain_panic;

/// A step reads at most this many tokens of prompts, which bounds the activations and the wait of the other rows.
const PROMPT_PIECE: usize = 512;

pub(crate) enum Event {
    Piece(Piece),
    /// The sequence has left the batch.
    Done(Result<Generation>),
}

/// `T` tells the caller's sequences apart. Either all of them name an adapter, or none does.
pub(crate) struct Batch<'a, T> {
    model: Model,
    rows: Vec<Row<'a, T>>,
    /// What the model's adapters are set for.
    routed: Option<(Vec<Option<String>>, Packing)>,
    prompts: PromptCache,
    /// Cached prompts keep within what the rows leave of this.
    cache_bytes: usize,
}

struct Row<'a, T> {
    tag: T,
    writer: Writer<'a>,
    history: SequenceCache,
    /// How many tokens of the prompt are in the cache, and how many of those came from the cache.
    read: usize,
    cached: usize,
    /// The model's [stage](CausalLm::rotation_stage) for this row, and how many written tokens it reads again for that.
    stage: usize,
    reread: usize,
    /// The image that it is reading, by its digest.
    embedded: Option<([u8; 32], Tensor)>,
    /// Once it has ended: whether it was cut.
    ending: Option<Result<bool>>,
}

pub(super) fn decoder(model: &Model) -> Result<&dyn CausalLm> {
    let refusal = || format!("{}; use `lora {}`", writes_no_text(model), tasks::way_to_ask(model, false).0);
    model.task().decoder().ok_or_else(|| Error::invalid(refusal()))
}

pub(crate) fn writes_no_text(model: &Model) -> String {
    let kind = if model.labels().is_empty() { "an embedder" } else { "a classifier" };
    format!("this model is {kind} and writes no text")
}

/// A cache of one token, which tells how much memory any other takes.
pub(crate) fn probe(model: &Model) -> Result<SequenceCache> {
    if model.task().has_encoder() {
        return Err(Error::invalid(format!("a model with an encoder cannot be served; use `lora generate {DATA}`")));
    }
    let history = SequenceCache::default();
    let pass = Pass::continuing(Packing::new([1]), vec![history.clone()]);
    ops::no_grad(|| Ok(decoder(model)?.hidden_states(&Tensor::new(&[0u32], model.device())?, &pass)?)).map(|_| history)
}

impl<'a, T: Clone> Batch<'a, T> {
    pub(crate) fn new(model: &Model, cached_prompts: usize, cache_bytes: usize) -> Self {
        let prompts = PromptCache::new(cached_prompts);
        Self { model: model.clone(), rows: Vec::new(), routed: None, prompts, cache_bytes }
    }

    pub(crate) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn is_reading(&self) -> bool {
        self.rows.iter().any(|row| row.read < row.to_read())
    }

    /// The length that each row may reach.
    pub(crate) fn most_tokens(&self) -> impl Iterator<Item = usize> {
        self.rows.iter().map(|row| row.writer.request.most_tokens())
    }

    pub(crate) fn join(&mut self, tag: T, tokenizer: &'a Tokenizer, request: Request) {
        self.rows.push(Row {
            tag,
            history: SequenceCache::default(),
            read: 0,
            cached: 0,
            stage: 0,
            reread: 0,
            embedded: None,
            ending: (request.options.max_tokens == 0).then_some(Ok(true)),
            writer: Writer::new(tokenizer, request),
        });
    }

    pub(crate) fn retain(&mut self, is_wanted: impl Fn(&T) -> bool) {
        self.rows.retain(|row| is_wanted(&row.tag));
    }

    /// Gives a token to each row that has read its prompt, and reads on in the prompts of the others.
    pub(crate) fn step(&mut self) -> Vec<(T, Event)> {
        self.follow_stages();
        let running = self.rows.iter().enumerate().filter(|(_, row)| row.ending.is_none() && row.read >= row.to_read());
        let writing: Vec<_> =
            running.filter_map(|(index, row)| Some((index, vec![*row.writer.written().last()?]))).collect();
        self.run_by_stage(Method::Dots, writing);
        let pieces = self.prompt_pieces();
        self.run_by_stage(Method::Tiles, pieces);

        let mut events = Vec::new();
        for mut row in std::mem::take(&mut self.rows) {
            let tag = row.tag.clone();
            let (piece, done) = match row.ending.take() {
                Some(ending) => match ending.and_then(|is_cut| row.writer.finish(is_cut, row.cached)) {
                    Ok((piece, generation)) => (piece, Some(Ok(generation))),
                    Err(error) => (Piece::default(), Some(Err(error))),
                },
                None => {
                    let piece = row.writer.take();
                    self.rows.push(row);
                    (piece, None)
                }
            };
            let piece = (!piece.is_empty()).then_some(Event::Piece(piece));
            events.extend(piece.into_iter().chain(done.map(Event::Done)).map(|event| (tag.clone(), event)));
        }
        let of_rows: usize = self.rows.iter().map(|row| row.history.bytes_for(row.writer.request.most_tokens())).sum();
        self.prompts.shrink_to(self.cache_bytes.saturating_sub(of_rows));
        events
    }

    /// A row whose rotation has changed starts again, with what it has written as a part of its prompt.
    fn follow_stages(&mut self) {
        let Ok(decoder) = decoder(&self.model) else { return };
        for row in &mut self.rows {
            let stage = decoder.rotation_stage(row.len());
            if stage != row.stage {
                (row.stage, row.history, row.read, row.reread) =
                    (stage, SequenceCache::default(), 0, row.writer.written().len());
            }
        }
    }

    fn run_by_stage(&mut self, method: Method, mut pieces: Vec<(usize, Vec<u32>)>) {
        let stages = Vec::from_iter(self.rows.iter().map(|row| row.stage));
        pieces.sort_by_key(|(index, _)| stages[*index]);
        // Each source is encoded by itself, which bounds the activations.
        let alone = self.has_encoder() && matches!(method, Method::Tiles);
        pieces.chunk_by(|left, right| !alone && stages[left.0] == stages[right.0]).for_each(|it| self.run(method, it));
    }

    fn has_encoder(&self) -> bool {
        self.model.task().has_encoder()
    }

    fn prompt_pieces(&mut self) -> Vec<(usize, Vec<u32>)> {
        let (mut pieces, mut room) = (Vec::new(), PROMPT_PIECE);
        for (index, row) in self.rows.iter_mut().enumerate() {
            let request @ Request { ids, images, .. } = &row.writer.request;
            if room == 0 || row.read == row.to_read() || row.ending.is_some() {
                continue;
            }
            if row.read == 0 && row.stage == 0 {
                (row.history, row.cached) = self.prompts.longest_start(request).unwrap_or_default();
                row.read = row.cached;
            }
            // An image's tokens may all see each other, so no piece ends among them.
            let entered =
                images.iter().flat_map(|placed| &placed.runs).find(|run| run.contains(&(row.read + room - 1)));
            let length = entered.map_or(room, |run| run.end - row.read);
            let piece = Vec::from_iter(
                ids.iter().chain(&row.writer.written()[..row.reread]).skip(row.read).take(length).copied(),
            );
            (row.read, room) = (row.read + piece.len(), room.saturating_sub(piece.len()));
            pieces.push((index, piece));
        }
        pieces
    }

    /// One pass over some tokens of some rows. If it fails, those rows end.
    fn run(&mut self, method: Method, pieces: &[(usize, Vec<u32>)]) {
        let logits = contain_panic(|| ops::no_grad(|| self.last_logits(method, pieces)));
        let mut logits = logits.and_then(|logits| logits.map_err(|error| error.to_string()));
        // The same prompt gives other states after another source.
        let caches_prompts = !self.has_encoder();
        for (place, (index, _)) in pieces.iter().enumerate() {
            let row = &mut self.rows[*index];
            let outcome = match &mut logits {
                Err(why) => Err(Error::invalid(why)),
                Ok(_) if row.read < row.to_read() => Ok(None),
                Ok(logits) if row.writer.written().is_empty() && row.stage == 0 && caches_prompts => (self.prompts)
                    .add(&row.writer.request, &row.history)
                    .and_then(|()| row.writer.write(&mut logits[place])),
                Ok(logits) => row.writer.write(&mut logits[place]),
            };
            row.ending = outcome.transpose();
        }
    }

    /// The logits after the last token of each piece.
    fn last_logits(&mut self, method: Method, pieces: &[(usize, Vec<u32>)]) -> Result<Vec<Vec<f32>>> {
        let packing = Packing::new(pieces.iter().map(|(_, ids)| ids.len()));
        let images = self.image_tokens(pieces, &packing)?;
        let source = self.source(method, pieces[0].0)?;
        if source.is_none() {
            self.route(pieces, &packing)?;
        }
        let (decoder, device) = (decoder(&self.model)?, self.model.device());
        let ids = Tensor::from_iter(pieces.iter().flat_map(|(_, ids)| ids).copied(), device)?;
        let last = Tensor::from_iter(packing.ranges().map(|rows| rows.end as u32 - 1), device)?;
        let histories = pieces.iter().map(|(index, _)| self.rows[*index].history.clone()).collect();
        let pass = Pass::continuing(packing, histories).scoring((ids.dim(0)? > pieces.len()).then_some(last));
        let pass = pass.of_length(pieces.iter().map(|(index, _)| self.rows[*index].len()).max()).showing(images);
        let pass = source.into_iter().fold(pass, |pass, (encoded, packing)| pass.with_source(encoded, packing));
        let mut hidden = method.during(|| decoder.hidden_states(&ids, &pass))?;
        if hidden.dim(0)? > pieces.len() {
            hidden = pass.scored_tokens(&hidden)?;
        }
        Ok(Method::Dots.during(|| decoder.head().forward(&hidden))?.to_dtype(DType::F32)?.to_vec2()?)
    }

    /// The encoder's output for a row that has yet to read it. The whole model is then set to that row's adapter.
    fn source(&mut self, method: Method, row: usize) -> Result<Option<(Tensor, Packing)>> {
        let request = &mut self.rows[row].writer.request;
        let Some(encode) = request.encode.take() else { return Ok(None) };
        self.switch_to(row)?;
        method.during(|| encode(&self.model)).map(Some)
    }

    /// Embeds the images that the pieces reach. A row keeps the latest, of which its next piece may have more.
    fn image_tokens(&mut self, pieces: &[(usize, Vec<u32>)], packing: &Packing) -> Result<Option<ImageTokens>> {
        let of_row = |(index, _): &(usize, _)| {
            (self.rows[*index].writer.request.images.clone(), self.rows[*index].history.tokens())
        };
        let of_rows = Vec::from_iter(pieces.iter().map(of_row));
        let sequences = Vec::from_iter(of_rows.iter().map(|(images, seen)| (&images[..], *seen)));
        image_tokens(packing, &sequences, |sequence, PlacedImage { image, .. }| {
            let row = pieces[sequence].0;
            let embedded = match self.rows[row].embedded.take().filter(|(digest, _)| *digest == image.digest) {
                Some((_, known)) => known,
                None => self.switch_to(row).and_then(|()| embeddings(&self.model, image, Occasion::Request))?,
            };
            Ok(self.rows[row].embedded.insert((image.digest, embedded)).1.clone())
        })
    }

    /// Sets the whole model to the adapter of one row.
    fn switch_to(&mut self, row: usize) -> Result<()> {
        self.routed = None;
        match &self.rows[row].writer.request.adapter {
            AdapterChoice::Named(Some(name)) => self.model.set_adapter(name),
            AdapterChoice::Named(None) => self.model.disable_adapters(),
            AdapterChoice::Active => Ok(()),
        }
    }

    fn route(&mut self, pieces: &[(usize, Vec<u32>)], packing: &Packing) -> Result<()> {
        let name = |(index, _): &(usize, _)| match &self.rows[*index].writer.request.adapter {
            AdapterChoice::Named(name) => Some(name.clone()),
            AdapterChoice::Active => None,
        };
        let wanted = pieces.iter().map(name).collect::<Option<Vec<_>>>().map(|names| (names, packing.clone()));
        if let Some((names, _)) = wanted.as_ref().filter(|_| wanted != self.routed) {
            self.model.set_packed_adapters(&Vec::from_iter(names.iter().map(Option::as_deref)), packing)?;
            self.routed = wanted;
        }
        Ok(())
    }
}

impl<T> Row<'_, T> {
    fn len(&self) -> usize {
        self.writer.request.ids.len() + self.writer.written().len()
    }

    fn to_read(&self) -> usize {
        self.writer.request.ids.len() + self.reread
    }
}
