//! The one thread that runs the models. Requests join its batch in the order of their arrival.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::mpsc::Receiver;

use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::oneshot;

use super::served::{Kind, Served};
use crate::error::{Error, Result};
use crate::generate::{Batch, Event, Request};
use crate::tasks::{DataOptions, Input, Prediction, Predictor};
use crate::untrusted::contain_panic;

/// How many prompts are cached beside one for each model.
const FURTHER_PROMPTS: usize = 8;

pub(super) enum Job {
    Answer(Box<Answering>),
    Predict(Predicting),
}

/// It closes when the client hangs up. The request's token limit bounds what it holds.
type Events = UnboundedSender<(usize, Event)>;

pub(super) struct Answering {
    /// The place of its model among the offers.
    pub(super) offer: usize,
    /// Which of its reply's choices it is.
    pub(super) choice: usize,
    pub(super) request: Request,
    pub(super) events: Events,
}

pub(super) struct Predicting {
    pub(super) offer: usize,
    pub(super) inputs: Vec<Input>,
    /// The predictions so far, and the tokens that were read for them.
    pub(super) done: (Vec<Prediction>, usize),
    pub(super) result: oneshot::Sender<Result<(Vec<Prediction>, usize)>>,
}

/// Returns when nothing can send a job any more.
pub(super) fn run(served: &Served, jobs: &Receiver<Job>) {
    let (options, mut waiting, mut predicting) = (&served.options, VecDeque::new(), VecDeque::new());
    let mut batch: Batch<'_, Rc<(usize, Events)>> =
        Batch::new(&served.model, served.offers.len() + FURTHER_PROMPTS, options.cache_bytes());
    let mut predictors = Predictors { served, reading: &DataOptions::default(), ready: HashMap::new() };
    loop {
        for (state, count) in [("running", batch.len()), ("waiting", waiting.len() + predicting.len())] {
            served.metrics.sequences.with_label_values(&[state]).set(count as i64);
        }
        let is_idle = batch.len() == 0 && waiting.is_empty() && predicting.is_empty();
        let Ok(first) = is_idle.then(|| jobs.recv()).transpose() else { return };
        for job in first.into_iter().chain(jobs.try_iter()) {
            match job {
                Job::Answer(job) => waiting.push_back(job),
                Job::Predict(job) => predicting.push_back(job),
            }
        }
        // These take turns, a batch at a time, so that a long one holds up nobody.
        let next = predicting.pop_front().filter(|job| !job.result.is_closed());
        predicting.extend(next.and_then(|job| predictors.advance(job)));

        waiting.retain(|job| !job.events.is_closed());
        batch.retain(|tag| !tag.1.is_closed());
        while let Some(job) = waiting.pop_front_if(|job| {
            let lengths = batch.most_tokens().chain([job.request.most_tokens()]);
            let bytes: usize = lengths.map(|tokens| served.sample.bytes_for(tokens)).sum();
            batch.len() < options.batch_size && bytes <= options.cache_bytes()
        }) {
            if let Some(generator) = served.offers[job.offer].generator() {
                batch.join(Rc::new((job.choice, job.events)), &generator.tokenizer, job.request);
            }
        }
        for (tag, event) in batch.step() {
            // A client that has gone leaves before the next step.
            let _ = tag.1.send((tag.0, event));
        }
    }
}

struct Predictors<'a> {
    served: &'a Served,
    reading: &'a DataOptions,
    ready: HashMap<usize, Predictor<'a>>,
}

impl Predictors<'_> {
    /// Gives the job back if it has inputs left.
    fn advance(&mut self, mut job: Predicting) -> Option<Predicting> {
        match contain_panic(|| self.predict(&mut job)).unwrap_or_else(|why| Err(Error::invalid(why))) {
            Ok(()) if job.done.0.len() < job.inputs.len() => return Some(job),
            outcome => drop(job.result.send(outcome.map(|()| job.done))),
        }
        None
    }

    fn predict(&mut self, job: &mut Predicting) -> Result<()> {
        let (offer, batch_size) = (&self.served.offers[job.offer], self.served.options.batch_size);
        let Kind::Predicting(own) = &offer.kind else { return Err(Error::invalid("this model writes text")) };
        if !self.ready.contains_key(&job.offer) {
            self.ready.insert(job.offer, Predictor::new(&own.0, &own.1, self.reading)?);
        }
        let (predictor, (predictions, tokens)) = (&self.ready[&job.offer], &mut job.done);
        let inputs = job.inputs[predictions.len()..].chunks(batch_size).next().unwrap_or_default();
        for (input, prediction) in inputs.iter().zip(predictor.predict(inputs, batch_size)?) {
            let whole = predictor.encoder.texts(input.text(), input.pair());
            *tokens +=
                whole.map_or(0, |it| (it.ids().len() + it.lost_tokens()).saturating_sub(prediction.lost_tokens()));
            predictions.push(prediction);
        }
        Ok(())
    }
}
