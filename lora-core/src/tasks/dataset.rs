//! A checked data set, and the parts that it splits into.

use std::sync::Arc;

use candle_core::Tensor;
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Map, Value};

use super::kind::{Examples, Origin, Size};
use super::{DataOptions, Objective, Reference, Stats, weights};
use crate::config::Usage;
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::network::{Loss, Model, Outcome, Verdict};
use crate::records::DataFiles;
use crate::setting::{CLASS_WEIGHTS, EVAL_SPLIT};
use crate::terminal::printable;

/// Examples that have all been read and checked for one model. A clone shares them.
///
/// It keeps token ids, or the paths of images. It does not keep the text or the tokenizer.
#[derive(Debug, Clone)]
pub struct Dataset {
    examples: Arc<dyn Examples>,
    /// The examples that belong to this part.
    members: Arc<[usize]>,
    /// What was left out of the file. Only one part of a split reports it.
    skipped: usize,
    warnings: Arc<[String]>,
    class_weights: Option<Arc<[f32]>>,
    ignored_fields: Arc<[String]>,
}

impl Dataset {
    pub(super) fn whole(examples: Box<dyn Examples>, warnings: Vec<String>, options: &DataOptions) -> Self {
        let (count, skipped) = examples.counts();
        Self {
            members: (0..count).collect(),
            skipped,
            examples: examples.into(),
            warnings: warnings.into(),
            class_weights: None,
            ignored_fields: options.ignored_fields[..].into(),
        }
    }

    /// The number of examples, which is never zero.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// The number of tokens in an example; 1 for an image.
    ///
    /// # Panics
    /// If `index` is not below [`len`](Self::len).
    pub fn tokens(&self, index: usize) -> usize {
        self.size(index).tokens
    }

    /// The number of targets in an example, which is at least 1.
    ///
    /// # Panics
    /// If `index` is not below [`len`](Self::len).
    pub fn supervised(&self, index: usize) -> usize {
        self.size(index).supervised
    }

    /// How many tokens of the batch at `indices` go through `model`. A start that they share may count once.
    #[cfg(feature = "cli")]
    pub(crate) fn tokens_run(&self, model: &Model, indices: &[usize]) -> usize {
        self.examples.tokens_run(model, &Vec::from_iter(indices.iter().map(|&index| self.members[index])))
    }

    /// Counts of the records, tokens and supervised tokens, and of what was cut or skipped.
    pub fn stats(&self) -> Stats {
        let mut stats = Stats { examples: self.len(), skipped: self.skipped, ..Stats::default() };
        for size in (0..self.len()).map(|index| self.size(index)) {
            stats.tokens += size.tokens;
            stats.supervised += size.supervised;
            stats.records += usize::from(!size.continues);
            stats.cut += usize::from(size.lost > 0);
            stats.lost += size.lost;
        }
        Stats { line: self.examples.describe(&self.members, &stats), ..stats }
    }

    /// All that reading dropped, changed or guessed: one line for each kind, with a count and its first place.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The tokens that end these answers, and that `model` with its adapter can never write, since its base left their
    /// rows untrained. [`ModelFiles::train_end_tokens`](crate::ModelFiles::train_end_tokens) mends that.
    pub fn untrained_end_tokens(&self, model: &Model) -> Result<Vec<u32>> {
        self.examples.untrained_end_tokens(model)
    }

    /// What a model learns from these examples.
    pub fn objective(&self) -> Objective {
        self.examples.objective()
    }

    /// The objective and its settings, under their flags' names. Supervised training has none.
    pub(crate) fn settings(&self) -> Vec<(&'static str, String)> {
        let objective = Some(self.objective()).filter(|&it| it != Objective::Sft);
        objective.map(|it| ("objective", it.to_string())).into_iter().chain(self.examples.settings()).collect()
    }

    /// The prompts whose answers are to be sampled, and the place among them of each example.
    #[cfg(feature = "text")]
    pub(crate) fn prompts(&self) -> Option<(&super::sampling::Sampling, &[usize])> {
        Some((self.examples.prompts()?, &self.members))
    }

    pub(crate) fn judge(&self, outcomes: &[Outcome]) -> Result<Verdict> {
        self.examples.judge(outcomes)
    }

    pub(crate) fn least_batch(&self) -> usize {
        self.examples.least_batch()
    }

    pub(crate) fn origin(&self) -> Origin {
        self.examples.origin()
    }

    pub(crate) fn usage(&self) -> Usage {
        Usage { ignored_fields: self.ignored_fields.to_vec(), ..self.examples.usage() }
    }

    /// Weighs each example's loss by its class, as the `weight` of torch's cross-entropy does.
    ///
    /// `weights` is `balanced`, which makes all classes count alike, or a list such as `spam=5,ham=1`. A class that
    /// the list leaves out has 1.
    pub fn with_class_weights(self, weights: &str) -> Result<Self> {
        let no_classes = || {
            Error::setting(
                CLASS_WEIGHTS,
                "is for classifiers that give one class, and this data has no classes of that kind",
            )
        };
        let (names, classes) = self.examples.classes().ok_or_else(no_classes)?;
        let weights = weights::parse(weights, names, self.members.iter().map(|&member| classes[member]))?;
        Ok(Self { class_weights: Some(weights.into()), ..self })
    }

    /// The records of this part, as the `files` and `options` that it was read with have them.
    ///
    /// Where long texts were split into chunks, each example is given as its tokens instead.
    pub fn records(&self, files: &DataFiles, options: &DataOptions) -> Result<Vec<Map<String, Value>>> {
        self.examples.records(&self.members, files, options)
    }

    /// A hash of the tokens, pixels and targets in their order. It is the same in every build and on every machine.
    pub fn fingerprint(&self) -> u64 {
        let mut hash = Fnv::new();
        self.members.iter().for_each(|&member| self.examples.feed(member, &mut hash));
        hash.0
    }

    /// Holds out a random `share` of the records, at least one. Returns the rest and then those, each in file order.
    pub fn split(&self, share: f64, seed: u64) -> Result<(Self, Self)> {
        if !(share > 0.0 && share < 1.0) {
            return Err(Error::setting(EVAL_SPLIT, format!("must be between 0 and 1, such as 0.1, not {share}")));
        }
        // The examples of one chat stay together, or its held-out turns would be in the training prompts.
        let records = Vec::from_iter(self.members.chunk_by(|_, &next| self.examples.size(next).continues));
        if records.len() < 2 {
            return Err(Error::setting(EVAL_SPLIT, "needs at least two records, but the data has one"));
        }
        let held_out = ((records.len() as f64 * share).round() as usize).clamp(1, records.len() - 1);
        // Sorting by raw draws, unlike rand's shuffle, gives the same split in every release of rand.
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut drawn: Vec<(u64, &[usize])> = records.into_iter().map(|members| (rng.next_u64(), members)).collect();
        drawn.sort_unstable();
        let part = |drawn: &[(u64, &[usize])], is_rest: bool| {
            let mut members: Vec<usize> = drawn.iter().flat_map(|&(_, members)| members).copied().collect();
            members.sort_unstable();
            let (skipped, warnings) = if is_rest { (self.skipped, self.warnings.clone()) } else { Default::default() };
            Self { members: members.into(), skipped, warnings, ..self.clone() }
        };
        Ok((part(&drawn[held_out..], true), part(&drawn[..held_out], false)))
    }

    /// The task's mean loss over the targets of the examples at `indices`, run as one batch with no padding.
    ///
    /// With `checkpointing`, the backward pass computes each block's activations again. To score without a backward
    /// pass, call this inside [`no_grad`](crate::ops::no_grad). The reference of preferences is the model's base.
    pub fn loss(&self, model: &Model, indices: &[usize], checkpointing: bool) -> Result<Loss> {
        self.loss_against(&Reference::default(), model, indices, checkpointing)
    }

    pub(crate) fn loss_against(
        &self,
        reference: &Reference,
        model: &Model,
        indices: &[usize],
        checkpointing: bool,
    ) -> Result<Loss> {
        let loss =
            self.examples.loss_against((reference, &self.members), model, &self.batch(indices)?, checkpointing)?;
        let loss = loss.ok_or_else(|| Error::invalid("this data set was loaded for another kind of model"))?;
        let loss = match &self.class_weights {
            Some(of_class) => weights::apply(loss, of_class)?,
            None => loss,
        };
        let sum = |of: fn(&Self, usize) -> usize| Some(indices.iter().map(|&index| of(self, index)).sum());
        let count = if self.objective() == Objective::Sft { sum(Self::supervised) } else { Some(indices.len()) };
        Ok(Loss { count, tokens: sum(Self::tokens), ..loss })
    }

    /// For each answer of the examples at `indices`, the log-probability of each of its tokens, with its gradient.
    ///
    /// A preference pair has two answers, the chosen one first. They all run as one batch, each prompt only once.
    pub fn log_probs(&self, model: &Model, indices: &[usize], checkpointing: bool) -> Result<Vec<Tensor>> {
        let answers = self.examples.log_probs(model, &self.batch(indices)?, checkpointing)?;
        answers.ok_or_else(|| {
            Error::invalid("log-probabilities need a decoder that writes text, and records with answers")
        })
    }

    fn batch(&self, indices: &[usize]) -> Result<Vec<usize>> {
        if indices.is_empty() || indices.iter().any(|&index| index >= self.len()) {
            return Err(Error::invalid(format!("a batch needs one or more indices below {}", self.len())));
        }
        Ok(indices.iter().map(|&index| self.members[index]).collect())
    }

    /// The first `count` examples as text that is safe to print, with each supervised part between `⟦` and `⟧`.
    pub fn preview(&self, count: usize) -> Result<String> {
        let mut preview = String::from(match self.objective() {
            Objective::Sft => "The model learns to predict what stands between ⟦ and ⟧.\n",
            Objective::Dpo | Objective::Kto => "The answers that are judged stand between ⟦ and ⟧.\n",
            Objective::Grpo => "The model writes its own answers after these prompts.\n",
        });
        for (index, [size, shown]) in self.examples.preview(&self.members[..count.min(self.len())])?.iter().enumerate()
        {
            let cut = if self.size(index).lost > 0 { ", cut" } else { "" };
            preview += &format!("\n--- example {}{size}{cut}\n{}\n", index + 1, printable(shown));
        }
        Ok(preview)
    }

    fn size(&self, index: usize) -> Size {
        self.examples.size(self.members[index])
    }
}
