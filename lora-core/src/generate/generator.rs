//! Answers one prompt, or many at once.

use std::sync::OnceLock;

use super::batch::{Batch, Event, decoder};
use super::constraint::Compiler;
use super::request::Request;
use super::writer::{Piece, Writer};
use super::{GenerateOptions, Generation};
use crate::checkpoint::Checkpoint;
use crate::config::Usage;
use crate::error::{Error, Result};
use crate::model::Snapshot;
use crate::network::Model;
use crate::tasks::{AdapterChoice, Prompt};
use crate::tokenizer::Tokenizer;

/// How many earlier prompts a file's later ones may share a start with.
const CACHED_PROMPTS: usize = 4;

/// Generates text with the tokenizer, chat template and stop tokens of one checkpoint.
///
/// It holds no model, so one generator serves any number of adapters and threads.
#[derive(Debug)]
pub struct Generator {
    pub(crate) tokenizer: Tokenizer,
    repetition_penalty: Option<f64>,
    checkpoint: Checkpoint,
    compiler: OnceLock<Result<Compiler, String>>,
}

impl Generator {
    /// Reads the checkpoint's tokenizer. It is an error if there is none.
    pub fn new(checkpoint: &Checkpoint) -> Result<Self> {
        let config = checkpoint.json("generation_config.json")?.unwrap_or_default();
        Ok(Self {
            tokenizer: Tokenizer::required(checkpoint)?,
            repetition_penalty: config["repetition_penalty"].as_f64(),
            checkpoint: checkpoint.clone(),
            compiler: OnceLock::new(),
        })
    }

    /// Answers `prompt` until a stop token, the token limit or the end of the model's context.
    ///
    /// `on_text` gets each piece of the answer, without its reasoning, once its characters are whole. An error from it ends generation.
    pub fn generate(
        &self,
        model: &Model,
        prompt: &str,
        options: &GenerateOptions,
        on_text: impl FnMut(&str) -> Result<()>,
    ) -> Result<Generation> {
        self.answer(model, &prompt.into(), options, on_text)
    }

    /// As [`generate`](Self::generate), for a prompt that may be a chat with tools.
    pub fn answer(
        &self,
        model: &Model,
        prompt: &Prompt,
        options: &GenerateOptions,
        on_text: impl FnMut(&str) -> Result<()>,
    ) -> Result<Generation> {
        self.answer_as(model, (prompt, &usage(model, &Snapshot::of(model)?, prompt)?), options, of_text(on_text))
    }

    pub(crate) fn answer_as(
        &self,
        model: &Model,
        (prompt, usage): (&Prompt, &Usage),
        options: &GenerateOptions,
        on_piece: impl FnMut(&Piece) -> Result<()>,
    ) -> Result<Generation> {
        let request = self.request(model, prompt, usage, options)?;
        self.run_alone(&mut Batch::new(model, 0, 0), request, on_piece)
    }

    /// Reads `ids` as if `model` had written them for `prompt`, up to a stop token. They may come from another program.
    pub fn parse(
        &self,
        model: &Model,
        prompt: &Prompt,
        ids: &[u32],
        on_text: impl FnMut(&str) -> Result<()>,
    ) -> Result<Generation> {
        let usage = usage(model, &Snapshot::of(model)?, prompt)?;
        let request = self.request(model, prompt, &usage, &GenerateOptions::default().max_tokens(usize::MAX))?;
        let (mut writer, mut on_piece, mut ending) = (Writer::new(&self.tokenizer, request), of_text(on_text), None);
        for &id in ids {
            if ending.is_none() {
                ending = writer.add(id)?;
                on_piece(&writer.take())?;
            }
        }
        let (rest, generation) = writer.finish(ending.unwrap_or(true), 0)?;
        on_piece(&rest).map(|()| generation)
    }

    /// Answers all `prompts`, a batch at a time. Each may name an adapter of its own, or else none may.
    ///
    /// `on_answer` is told each prompt's index as it ends. Sampling takes the seed plus that index.
    pub fn answer_all(
        &self,
        model: &Model,
        prompts: &[Prompt],
        options: &GenerateOptions,
        mut on_answer: impl FnMut(usize),
    ) -> Result<Vec<Generation>> {
        let named = prompts.iter().filter(|prompt| prompt.adapter != AdapterChoice::Active).count();
        if (1..prompts.len()).contains(&named) {
            return Err(Error::invalid("some prompts name an adapter and some do not; call `adapter` on each of them"));
        }
        let snapshot = Snapshot::of(model)?;
        decoder(model).and(options.check())?;
        let request = |(index, prompt): (usize, &Prompt)| {
            let request = self.numbered_request(model, (index, prompt), &usage(model, &snapshot, prompt)?, options);
            request
                .map(|request| (index, request))
                .map_err(|error| Error::invalid(format!("prompt {}: {error}", index + 1)))
        };
        // Every prompt is checked before any is answered.
        let requests: Vec<_> = prompts.iter().enumerate().map(request).collect::<Result<_>>()?;
        let mut answers = vec![None; prompts.len()];
        self.run_all(model, requests.into_iter().map(Ok), options.batch_size, |index, answer| {
            answers[index] = Some(answer);
            on_answer(index);
            Ok(())
        })?;
        Ok(answers.into_iter().flatten().collect())
    }

    pub(crate) fn request(
        &self,
        model: &Model,
        prompt: &Prompt,
        usage: &Usage,
        options: &GenerateOptions,
    ) -> Result<Request> {
        decoder(model)?;
        let repetition_penalty = options.repetition_penalty.or(self.repetition_penalty);
        let mut request = Request::new(
            (&self.tokenizer, &self.checkpoint),
            model,
            prompt,
            usage,
            GenerateOptions { repetition_penalty, ..options.clone() },
        )?;
        if let Some(grammar) = options.demands.grammar(&request.expected, self.tokenizer.markup())? {
            let compiler = self.compiler.get_or_init(|| Compiler::new(&self.tokenizer).map_err(|it| it.to_string()));
            request.constraint = Some(compiler.as_ref().map_err(Error::invalid)?.compile(grammar)?);
        }
        Ok(request)
    }

    /// The request for one of many prompts, whose sampling goes by its index alone.
    pub(super) fn numbered_request(
        &self,
        model: &Model,
        (index, prompt): (usize, &Prompt),
        usage: &Usage,
        options: &GenerateOptions,
    ) -> Result<Request> {
        self.request(model, prompt, usage, &options.clone().seed(options.seed.wrapping_add(index as u64)))
    }

    pub(super) fn run_alone<'a>(
        &'a self,
        batch: &mut Batch<'a, ()>,
        request: Request,
        mut on_piece: impl FnMut(&Piece) -> Result<()>,
    ) -> Result<Generation> {
        // An answer that its listener ended may still be there.
        batch.retain(|()| false);
        batch.join((), &self.tokenizer, request);
        loop {
            for ((), event) in batch.step() {
                match event {
                    Event::Piece(piece) => on_piece(&piece)?,
                    Event::Done(generation) => return generation,
                }
            }
        }
    }

    /// Takes each request, with its index, only when the batch has room for it.
    pub(super) fn run_all(
        &self,
        model: &Model,
        requests: impl Iterator<Item = Result<(usize, Request)>>,
        batch_size: usize,
        mut on_answer: impl FnMut(usize, Generation) -> Result<()>,
    ) -> Result<()> {
        let (mut batch, mut waiting) = (Batch::new(model, CACHED_PROMPTS, usize::MAX), requests.fuse());
        loop {
            for next in waiting.by_ref().take(batch_size - batch.len()) {
                let (index, request) = next?;
                batch.join(index, &self.tokenizer, request);
            }
            if batch.len() == 0 {
                return Ok(());
            }
            for (index, event) in batch.step() {
                if let Event::Done(generation) = event {
                    on_answer(index, generation?)?;
                }
            }
        }
    }
}

pub(super) fn of_text(mut on_text: impl FnMut(&str) -> Result<()>) -> impl FnMut(&Piece) -> Result<()> {
    move |piece| if piece.text.is_empty() { Ok(()) } else { on_text(&piece.text) }
}

fn usage(model: &Model, snapshot: &Snapshot, prompt: &Prompt) -> Result<Usage> {
    Ok(model.usage_with(match &prompt.adapter {
        AdapterChoice::Active => snapshot.usage(),
        AdapterChoice::Named(Some(name)) => snapshot.adapter(name)?.usage(),
        AdapterChoice::Named(None) => Usage::default(),
    }))
}
