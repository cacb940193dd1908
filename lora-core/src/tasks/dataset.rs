//! A checked data set, and the parts that it splits into.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::sync::Arc;

use candle_core::Tensor;

use super::batch::Run;
use super::entry::{Examples, TaskEntry};
use super::example::{Example, Sequence};
use super::facts::Facts;
use super::language_model::untrained_end_tokens;
use super::next_token::LogProbs;
use super::objectives::{Answers, Group, Objective, Records, Reference};
use super::sampling::Sampling;
use super::task::{Preview, Role};
use super::{Metric, Stats, weights};
use crate::config::Usage;
use crate::error::{Error, Result};
use crate::hash::Fnv;
use crate::network::{Loss, Metrics, Model, Scores, Task};
use crate::records::Fields;
use crate::records::values::IGNORED;
use crate::setting::{CLASS_WEIGHTS, OBJECTIVE, SAVE_EVAL_SPLIT, Setting};
use crate::terminal::printable;
use crate::tokenizer::Tokenizer;

/// Examples that have all been read and checked for one model. A clone shares them.
///
/// It keeps token ids, or the paths of images. It does not keep the text or the tokenizer.
#[derive(Debug, Clone)]
pub struct Dataset {
    task: &'static TaskEntry,
    examples: Arc<dyn Examples>,
    facts: Arc<Facts>,
    /// The examples that belong to this part.
    members: Arc<[usize]>,
    /// What was left out of the file. Only one part of a split reports it.
    skipped: usize,
    warnings: Arc<[String]>,
    class_weights: Option<Arc<[f32]>>,
}

impl Dataset {
    pub(super) fn whole(
        task: &'static TaskEntry,
        examples: Box<dyn Examples>,
        facts: Facts,
        warnings: Vec<String>,
    ) -> Self {
        Self {
            task,
            members: (0..examples.count()).collect(),
            skipped: facts.skipped,
            examples: examples.into(),
            facts: facts.into(),
            warnings: warnings.into(),
            class_weights: None,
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
        self.at(index).tokens
    }

    /// An example's tokens: one sequence, or one for each answer or text of its record.
    ///
    /// # Panics
    /// If `index` is not below [`len`](Self::len).
    pub fn sequences(&self, index: usize) -> &[super::Sequence] {
        &self.at(index).sequences
    }

    /// The number of targets in an example, which is at least 1.
    ///
    /// # Panics
    /// If `index` is not below [`len`](Self::len).
    pub fn supervised(&self, index: usize) -> usize {
        self.at(index).supervised
    }

    /// How many tokens of the batch at `indices` go through `model` at once. A prefix that they share may count once.
    pub(crate) fn tokens_at_once(&self, model: &Model, indices: &[usize]) -> usize {
        self.examples.tokens_at_once(&Vec::from_iter(indices.iter().map(|&index| self.members[index])), model)
    }

    /// The pixels of the largest tile of the batch at `indices`, and of all its distinct images.
    pub(crate) fn pixels(&self, indices: &[usize]) -> [usize; 2] {
        let images = indices.iter().flat_map(|&index| self.at(index).images());
        let layouts = BTreeMap::from_iter(images.map(|placed| (placed.image.digest, &placed.image.layout)));
        layouts.values().fold([0; 2], |[tile, all], layout| {
            let whole = layout.size.0 * layout.size.1;
            [tile.max(whole / layout.tiles), all + whole]
        })
    }

    /// Counts of the records, tokens and supervised tokens, and of what was cut or skipped.
    pub fn stats(&self) -> Stats {
        let (max_len, encodings) = (self.facts.max_len, self.facts.encodings.clone());
        let mut stats = Stats { examples: self.len(), skipped: self.skipped, max_len, encodings, ..Stats::default() };
        for example in self.each() {
            stats.tokens += example.tokens;
            stats.supervised += example.supervised;
            stats.records += usize::from(!example.continues);
            stats.cut += usize::from(example.lost > 0);
            stats.lost += example.lost;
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
        if !self.facts.has_text {
            return Ok(Vec::new());
        }
        let last_target = |sequence: &Sequence| sequence.targets.iter().rev().copied().find(|&id| id != IGNORED);
        let last = self.each().flat_map(|example| &example.sequences).filter_map(last_target).collect();
        untrained_end_tokens(model, &self.facts.checkpoint, last, self.facts.has_chats)
    }

    /// What a model learns from these examples.
    pub fn objective(&self) -> Objective {
        self.facts.objective
    }

    /// The rate that its objective declares, or in supervised training its task.
    pub(crate) fn declared_lr(&self) -> f64 {
        if self.objective() == Objective::Sft { self.task.lr } else { self.objective().entry().lr }
    }

    /// How often it is repeated at the most, if its task says.
    pub(crate) fn most_epochs(&self) -> Option<usize> {
        (self.objective() == Objective::Sft).then_some(self.task.most_epochs)
    }

    /// The objective, unless it is supervised, and the values of its and the task's own settings.
    pub(crate) fn settings(&self) -> Vec<(Setting, String)> {
        let objective = Some(self.objective()).filter(|&it| it != Objective::Sft).map(|it| (OBJECTIVE, it.to_string()));
        objective.into_iter().chain(self.numbers().map(|(setting, value)| (setting, value.to_string()))).collect()
    }

    pub(crate) fn class_weights(&self) -> Option<&[f32]> {
        self.class_weights.as_deref()
    }

    pub(crate) fn numbers(&self) -> impl Iterator<Item = (Setting, f64)> {
        self.facts.settings.iter().copied().filter(|(_, value)| value.is_finite())
    }

    /// The prompts whose answers are to be sampled, and the place among them of each example.
    pub(crate) fn prompts(&self) -> Option<(&Sampling, &[usize])> {
        Some((self.facts.sampling.as_ref()?, &self.members))
    }

    /// Adds the metrics that need the outputs of all batches. Each comes after its example's index.
    pub(crate) fn score(&self, outputs: &[(usize, Vec<f32>)], scores: &mut Scores) -> Result<()> {
        self.examples
            .score(&Vec::from_iter(outputs.iter().map(|(index, own)| (self.members[*index], &own[..]))), scores)
    }

    /// The metrics that are shown in words.
    pub(crate) fn metrics(&self) -> &'static [Metric] {
        if self.objective() == Objective::Sft { self.task.metrics } else { self.objective().entry().metrics }
    }

    /// A loss with its metrics, in words.
    pub(crate) fn in_words(&self, loss: f64, metrics: &Metrics) -> String {
        format!("loss {loss:.4}{}", String::from_iter(self.metrics().iter().filter_map(|it| it.in_words(metrics))))
    }

    /// Whether an example's loss depends on the others of its batch.
    pub(crate) fn compares_in_batch(&self) -> bool {
        self.pools_batches() || self.objective().records() == Records::Marked
    }

    /// Whether all batches of a step are one for its loss.
    pub(crate) fn pools_batches(&self) -> bool {
        self.examples.compares_in_batch()
    }

    pub(crate) fn teacher(&self) -> Option<&Model> {
        self.facts.teacher.as_ref().map(|teacher| &teacher.model)
    }

    /// Ready to be trained on: with any hard negatives that were asked for, which `model` finds among these examples.
    pub fn for_training(self, model: &Model) -> Result<Self> {
        self.completed(model, Role::Training)
    }

    /// Ready to be scored: with the passages that its queries are ranked against, if its task has such.
    pub fn for_scoring(self, model: &Model) -> Result<Self> {
        self.completed(model, Role::HeldOut)
    }

    fn completed(self, model: &Model, role: Role) -> Result<Self> {
        Ok(match crate::ops::no_grad(|| self.examples.completed(&self.members, model, role))? {
            Some(examples) => Self { members: (0..self.len()).collect(), examples: examples.into(), ..self },
            None => self,
        })
    }

    /// One of the things that its loss is a mean of.
    pub(crate) fn unit(&self) -> &'static str {
        match self.objective().records() {
            Records::Supervised => self.task.unit,
            _ if self.objective().needs_teacher() => "token",
            Records::Pairs => "pair",
            Records::Marked | Records::Sampled => "answer",
        }
    }

    pub(crate) fn least_batch(&self) -> usize {
        self.facts.least_batch
    }

    /// Whether a tokenizer, or the reading of labels, stands between its files and its examples.
    pub(crate) fn is_from_text(&self) -> bool {
        self.facts.has_text || self.task.head.like.is_some()
    }

    pub(crate) fn has_chats(&self) -> bool {
        self.facts.has_chats
    }

    pub(crate) fn is_dated(&self) -> bool {
        self.facts.is_dated
    }

    pub(crate) fn format(&self) -> &crate::format::Decided {
        &self.facts.format
    }

    /// Its prompt format in words, if its records have one.
    pub(crate) fn format_in_words(&self) -> Option<String> {
        let origin = if self.facts.format.is_inherited { " (the model's own prompt format)" } else { "" };
        Some(self.facts.usage.format_in_words().filter(|_| self.facts.has_text)? + origin)
    }

    pub(crate) fn usage(&self) -> &Usage {
        &self.facts.usage
    }

    /// Weighs each example's loss by its class, as the `weight` of torch's cross-entropy does.
    ///
    /// `weights` is `balanced`, which makes all classes count alike, or a list such as `spam=5,ham=1`. A class that
    /// the list leaves out has 1.
    pub fn with_class_weights(self, weights: &str) -> Result<Self> {
        let why = "is for classifiers that give one class, and this data has no classes of that kind";
        let (names, classes) = self.facts.classes.as_ref().ok_or_else(|| Error::setting(CLASS_WEIGHTS, why))?;
        let weights = weights::parse(weights, names.clone(), self.members.iter().map(|&member| classes[member]))?;
        Ok(Self { class_weights: Some(weights.into()), ..self })
    }

    /// The records of this part, if they were kept. Where long texts were split into chunks, each example is given as its
    /// tokens instead.
    pub(crate) fn records(&self) -> Result<Vec<Fields>> {
        let is_chunk = |index| {
            let [earlier, own] = [index - 1, index].map(|index| self.examples.get(index));
            earlier.record == own.record && !own.continues
        };
        let tokens = |Sequence { ids, targets, .. }: &Sequence| {
            let labels = targets.iter().map(|&id| if id == IGNORED { -100 } else { i64::from(id) });
            Fields::from_iter([("input_ids".to_owned(), ids[..].into()), ("labels".to_owned(), labels.collect())])
        };
        if (1..self.examples.count()).any(is_chunk) {
            if self.each().any(|example| example.images().next().is_some()) {
                let why = "cannot save images beside texts that are split into chunks; hold out a file of its own";
                return Err(Error::setting(SAVE_EVAL_SPLIT, why));
            }
            return Ok(self.each().flat_map(|example| &example.sequences).map(tokens).collect());
        }
        let (kept, own) = (self.facts.records.iter().flatten(), BTreeSet::from_iter(self.each().map(|it| it.record)));
        let own = kept.enumerate().filter(|(index, _)| own.contains(index));
        own.map(|(_, json)| serde_json::from_str(json).map_err(Error::invalid)).collect()
    }

    /// A hash of the tokens, pixels and targets in their order. It is the same in every build and on every machine.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint_of(0..self.len())
    }

    /// The examples at `indices`, which are sorted. What reading left out stays with the part that `is_rest`.
    pub(super) fn part(&self, indices: impl IntoIterator<Item = usize>, is_rest: bool) -> Self {
        let (skipped, warnings) = if is_rest { (self.skipped, self.warnings.clone()) } else { Default::default() };
        Self {
            members: indices.into_iter().map(|index| self.members[index]).collect(),
            skipped,
            warnings,
            ..self.clone()
        }
    }

    /// A hash of the examples at `indices`.
    pub(super) fn fingerprint_of(&self, indices: impl IntoIterator<Item = usize>) -> u64 {
        let mut hash = Fnv::new();
        indices.into_iter().for_each(|index| self.examples.fingerprint(self.members[index], &mut hash));
        hash.0
    }

    /// The task's mean loss over the targets of the examples at `indices`, run as one batch with no padding.
    ///
    /// With `checkpointing`, the backward pass computes each block's activations again. To score without a backward
    /// pass, call this inside [`no_grad`](crate::ops::no_grad). The reference of preferences is the model's base.
    pub fn loss(&self, model: &Model, indices: &[usize], checkpointing: bool) -> Result<Loss> {
        self.loss_against(&Reference::default(), model, (indices, usize::MAX), checkpointing)
    }

    pub(crate) fn loss_against(
        &self,
        reference: &Reference,
        model: &Model,
        (indices, at_once): (&[usize], usize),
        checkpointing: bool,
    ) -> Result<Loss> {
        if !std::ptr::eq(TaskEntry::of(model)?, self.task) {
            return Err(Error::invalid("this data set was loaded for another kind of model"));
        }
        let (teacher, at_once) = (self.teacher(), self.pools_batches().then_some(at_once));
        let run = Run {
            model,
            checkpointing,
            at_once,
            reference,
            teacher,
            indices: &self.batch(indices)?,
            members: &self.members,
        };
        let loss = self.examples.loss(run)?;
        let loss = match &self.class_weights {
            Some(of_class) => weights::apply(loss, of_class)?,
            None => loss,
        };
        let sum = |of: fn(&Self, usize) -> usize| indices.iter().map(|&index| of(self, index)).sum();
        let usual =
            if self.objective().records() == Records::Supervised { sum(Self::supervised) } else { indices.len() };
        Ok(Loss { count: loss.count.or(Some(usual)), tokens: loss.tokens.or(Some(sum(Self::tokens))), ..loss })
    }

    /// The loss of answers that `model` has written to some of these prompts.
    pub(crate) fn loss_of_groups(
        &self,
        reference: &Reference,
        model: &Model,
        groups: &[Group<'_>],
        checkpointing: bool,
    ) -> Result<Loss> {
        let (settings, (records, mismatched, means)) = (&self.facts.settings, Default::default());
        let answers =
            Answers { model, checkpointing, reference, teacher: self.teacher(), settings, records, mismatched, means };
        self.objective().entry().loss_of_groups(groups, answers)
    }

    /// For each answer of the examples at `indices`, the log-probability of each of its tokens, with its gradient.
    ///
    /// A preference pair has two answers, the chosen one first. They all run as one batch, each prompt only once.
    pub fn log_probs(&self, model: &Model, indices: &[usize], checkpointing: bool) -> Result<Vec<Tensor>> {
        let sequences =
            Vec::from_iter(self.batch(indices)?.into_iter().flat_map(|it| &self.examples.get(it).sequences));
        let is_own = matches!(model.task(), Task::CausalLm(_)) && std::ptr::eq(TaskEntry::of(model)?, self.task);
        if !is_own || self.objective().records() == Records::Sampled {
            return Err(Error::invalid("log-probabilities need a decoder that writes text, and records with answers"));
        }
        LogProbs::of(model, &sequences, checkpointing)?.each()
    }

    fn batch(&self, indices: &[usize]) -> Result<Vec<usize>> {
        if indices.is_empty() || indices.iter().any(|&index| index >= self.len()) {
            return Err(Error::invalid(format!("a batch needs one or more indices below {}", self.len())));
        }
        Ok(indices.iter().map(|&index| self.members[index]).collect())
    }

    /// The first `count` examples as text that is safe to print, with each supervised part between `⟦` and `⟧`.
    pub fn preview(&self, count: usize) -> Result<String> {
        let mut preview = String::from(match self.objective().records() {
            Records::Supervised => "The model learns to predict what stands between ⟦ and ⟧.\n",
            Records::Pairs | Records::Marked => "The answers that are judged stand between ⟦ and ⟧.\n",
            Records::Sampled => "The model writes its own answers after these prompts.\n",
        });
        for (index, Preview { size, text }) in self.previews(0..count.min(self.len()))?.into_iter().enumerate() {
            let size = size.unwrap_or_else(|| format!(": {} tokens", self.at(index).tokens));
            let cut = if self.at(index).lost > 0 { ", cut" } else { "" };
            preview += &format!("\n--- example {}{size}{cut}\n{}\n", index + 1, printable(&text));
        }
        Ok(preview)
    }

    pub(crate) fn previews(&self, indices: impl Iterator<Item = usize>) -> Result<Vec<Preview>> {
        let has_tokens = self.each().any(|example| !example.sequences.is_empty());
        let tokenizer = has_tokens.then(|| Tokenizer::from_checkpoint(&self.facts.checkpoint)).transpose()?.flatten();
        let decode = |ids: &[u32]| match &tokenizer {
            Some(tokenizer) => tokenizer.decode(ids, false),
            None => Ok(Vec::from_iter(ids.iter().map(u32::to_string)).join(" ")),
        };
        indices.map(|index| self.examples.preview(self.members[index], &decode)).collect()
    }

    pub(super) fn at(&self, index: usize) -> &Example<dyn Debug> {
        self.examples.get(self.members[index])
    }

    fn each(&self) -> impl Iterator<Item = &Example<dyn Debug>> {
        self.members.iter().map(|&member| self.examples.get(member))
    }
}
