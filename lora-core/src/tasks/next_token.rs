//! A decoder's loss on a batch of sequences, and the log-probabilities of their targets.

use std::collections::{BTreeSet, HashMap};

use candle_core::{DType, Device, Tensor};

use crate::error::{Error, Result};
use crate::images::{Occasion, PlacedImage, embeddings, image_tokens};
use crate::model::is_dropping;
use crate::network::{CausalLm, Model, Pass};
use crate::ops::{Divergence, Packing, grad_enabled, no_grad};
use crate::records::values::IGNORED;
use crate::tasks::example::Sequence;

/// With more tiles in a batch, an adapted tower computes its activations again, since they would dwarf the decoder's.
const MOST_KEPT_TILES: usize = 2;

/// The sequence of a decoder that begins with `start`, and is to write all of `labels`.
pub(super) fn after_start(start: u32, labels: &[u32], lost: usize) -> Sequence {
    Sequence::with_targets([&[start], labels].concat(), [&[IGNORED], labels].concat(), lost)
}

/// The layout of the tokens that `decoder` has to run, and those tokens.
pub(super) fn inputs(decoder: &dyn CausalLm, batch: &[&Sequence], has_dropout: bool) -> (Packing, Vec<u32>) {
    // Attention looks only backwards, so the last target and all that follows it cannot change the loss.
    let needed = batch.iter().map(|it| &it.ids[..it.targets.iter().rposition(|&id| id != IGNORED).unwrap_or(0)]);
    // Under dropout each sequence has masks of its own, so their starts are not the same.
    if !decoder.shares_starts() || has_dropout {
        return (Packing::new(needed.clone().map(<[u32]>::len)), needed.flatten().copied().collect());
    }
    let Some(vision) = decoder.vision() else { return Packing::sharing_starts(needed) };
    // While starts are compared, each distinct image has a token of its own, past any vocabulary.
    let (mut distinct, mut told_apart) = (HashMap::new(), Vec::from_iter(needed.map(<[u32]>::to_vec)));
    for (ids, sequence) in told_apart.iter_mut().zip(batch) {
        for (placed, at) in
            sequence.images().iter().flat_map(|it| it.runs.iter().cloned().flatten().map(move |at| (it, at)))
        {
            let next = u32::MAX - distinct.len() as u32;
            ids.get_mut(at).into_iter().for_each(|id| *id = *distinct.entry(placed.image.digest).or_insert(next));
        }
    }
    let (packing, mut ids) = Packing::sharing_starts(told_apart.iter().map(Vec::as_slice));
    ids.iter_mut().filter(|id| **id > u32::MAX - distinct.len() as u32).for_each(|id| *id = vision.token_id());
    (packing, ids)
}

fn decoder(model: &Model) -> Result<&dyn CausalLm> {
    model.task().decoder().ok_or_else(|| Error::invalid("log-probabilities need a decoder that writes text"))
}

pub(super) fn next_token_loss(model: &Model, batch: &[&Sequence], pass: &Pass) -> Result<Tensor> {
    let (decoder, device) = (decoder(model)?, model.device());
    let layout = Layout::of(model, batch, pass)?;
    let (hidden, targets) = layout.head_inputs(decoder, &layout.targets, device)?;
    Ok(decoder.head().cross_entropy(&hidden, &targets)?)
}

/// The mean over the targets of `batch` of how the two models' distributions differ.
pub(super) fn divergence(
    [student, teacher]: [&Model; 2],
    batch: &[&Sequence],
    pass: &Pass,
    direction: Divergence,
) -> Result<Tensor> {
    let hidden = |model: &Model, pass: &Pass| {
        let layout = Layout::of(model, batch, pass)?;
        Ok::<_, Error>(layout.head_inputs(decoder(model)?, &layout.targets, model.device())?.0)
    };
    // The teacher goes first, and has let go of its activations when the student keeps its own.
    let of_teacher = no_grad(|| hidden(teacher, &teacher.pass(false)))?;
    Ok(decoder(student)?.head().divergence(
        &hidden(student, pass)?,
        (decoder(teacher)?.head(), &of_teacher),
        direction,
    )?)
}

/// The log-probabilities of some answers' tokens, with their gradient. It gives them in f64 on the CPU.
#[derive(Debug)]
pub struct LogProbs {
    /// End to end, as the model gave them.
    all: Tensor,
    counts: Vec<usize>,
}

impl LogProbs {
    pub(super) fn of(model: &Model, batch: &[&Sequence], checkpointing: bool) -> Result<Self> {
        let decoder = decoder(model)?;
        let layout = Layout::of(model, batch, &model.pass(checkpointing))?;
        // Answers to one prompt often start alike.
        let distinct = Vec::from_iter(BTreeSet::from_iter(layout.targets.iter().copied()));
        let (hidden, targets) = layout.head_inputs(decoder, &distinct, model.device())?;
        let all = select(&decoder.head().log_probs(&hidden, &targets)?, &distinct, &layout.targets)?;
        Ok(Self { all, counts: batch.iter().map(|sequence| sequence.supervised()).collect() })
    }

    /// `[tokens]`: those of all answers end to end.
    pub fn tokens(&self) -> Result<Tensor> {
        Ok(self.all.to_device(&Device::Cpu)?.to_dtype(DType::F64)?)
    }

    /// `[answers]`: that of each whole answer.
    pub fn sums(&self) -> Result<Tensor> {
        Ok(Tensor::zeros(self.counts.len(), DType::F64, &Device::Cpu)?.index_add(
            &self.owners()?,
            &self.tokens()?,
            0,
        )?)
    }

    /// `[answers]`: how many tokens each has.
    pub fn lengths(&self) -> Result<Tensor> {
        Ok(Tensor::from_iter(self.counts.iter().map(|&count| count as f64), &Device::Cpu)?)
    }

    /// `[answers]`: the mean over each one's tokens.
    pub fn means(&self) -> Result<Tensor> {
        Ok((self.sums()? / self.lengths()?)?)
    }

    /// `[tokens]`: each of `values`, `[answers]`, for every token of its answer.
    pub fn spread(&self, values: &Tensor) -> Result<Tensor> {
        Ok(values.contiguous()?.index_select(&self.owners()?, 0)?)
    }

    /// Those of each answer, as the model gave them.
    pub(super) fn each(&self) -> Result<Vec<Tensor>> {
        let ranges = Packing::new(self.counts.iter().copied());
        ranges.ranges().map(|range| Ok(self.all.narrow(0, range.start, range.len())?)).collect()
    }

    /// Those of the tokens for which `is_second` is false, and the others.
    pub(super) fn parted(&self, is_second: &[bool]) -> Result<(Self, Self)> {
        let layout = Packing::new(self.counts.iter().copied());
        let part = |wanted: bool| {
            let places =
                Vec::from_iter(layout.ranges().map(|own| Vec::from_iter(own.filter(|&at| is_second[at] == wanted))));
            let indices = Tensor::from_iter(places.iter().flatten().map(|&at| at as u32), self.all.device())?;
            let all = if indices.elem_count() == 0 {
                self.all.detach().narrow(0, 0, 0)?
            } else {
                self.all.index_select(&indices, 0)?
            };
            Ok::<_, Error>(Self { all, counts: places.iter().map(Vec::len).collect() })
        };
        Ok((part(false)?, part(true)?))
    }

    /// The answer of each token.
    fn owners(&self) -> Result<Tensor> {
        let owners = (0u32..).zip(&self.counts).flat_map(|(answer, &count)| std::iter::repeat_n(answer, count));
        Ok(Tensor::from_iter(owners, &Device::Cpu)?)
    }
}

/// A batch as the decoder takes it.
struct Layout {
    ids: Vec<u32>,
    pass: Pass,
    /// Each target in the sequences' order, after the row that is to predict it. A shared row may have several.
    targets: Vec<(u32, u32)>,
}

impl Layout {
    fn of(model: &Model, batch: &[&Sequence], pass: &Pass) -> Result<Self> {
        let decoder = decoder(model)?;
        let (packing, ids) =
            inputs(decoder, batch, !pass.may_share_starts() || (grad_enabled() && is_dropping(decoder)));
        let with_next = |(index, sequence): (usize, &&Sequence)| {
            let pairs = packing.runs(index).flatten().zip(sequence.targets.iter().skip(1));
            Vec::from_iter(pairs.filter(|&(_, &target)| target != IGNORED).map(|(row, &target)| (row as u32, target)))
        };
        let targets = batch.iter().enumerate().flat_map(with_next).collect();
        let tiles = batch.iter().flat_map(|it| it.images()).map(|it| (it.image.digest, it.image.layout.tiles));
        let tiles: usize = HashMap::<_, _>::from_iter(tiles).values().sum();
        let occasion = Occasion::DataSet { checkpointing: pass.is_checkpointing() || tiles > MOST_KEPT_TILES };
        let mut embedded = HashMap::<_, Tensor>::new();
        let embed = |_, PlacedImage { image, .. }: &PlacedImage| {
            let own = embedded.remove(&image.digest).map_or_else(|| embeddings(model, image, occasion), Ok)?;
            Ok(embedded.entry(image.digest).or_insert(own).clone())
        };
        let images = image_tokens(&packing, &Vec::from_iter(batch.iter().map(|it| (it.images(), 0))), embed)?;
        let pass = pass.packed(packing).of_length(batch.iter().map(|it| it.ids.len()).max()).showing(images);
        Ok(Self { ids, targets, pass })
    }

    /// Runs the decoder. Gives the hidden state and the target of each of `wanted`.
    fn head_inputs(&self, decoder: &dyn CausalLm, wanted: &[(u32, u32)], device: &Device) -> Result<(Tensor, Tensor)> {
        let (rows, targets): (Vec<u32>, Vec<u32>) = wanted.iter().copied().unzip();
        let (distinct, tokens) = (Vec::from_iter(BTreeSet::from_iter(rows.iter().copied())), self.ids.len());
        let scored = (distinct.len() < tokens).then(|| Tensor::new(&distinct[..], device)).transpose()?;
        let pass = self.pass.clone().scoring(scored);
        let mut hidden = decoder.hidden_states(&Tensor::new(&self.ids[..], device)?, &pass)?;
        if hidden.dim(0)? == tokens {
            hidden = pass.scored_tokens(&hidden)?;
        }
        Ok((select(&hidden, &distinct, &rows)?, Tensor::new(targets, device)?))
    }
}

/// The rows of `values` for `wanted`, given that it has one for each of the sorted `keys`.
fn select<K: Ord>(values: &Tensor, keys: &[K], wanted: &[K]) -> Result<Tensor> {
    if keys == wanted {
        return Ok(values.clone());
    }
    let places = wanted.iter().map(|key| keys.partition_point(|other| other < key) as u32);
    Ok(values.contiguous()?.index_select(&Tensor::from_iter(places, values.device())?, 0)?)
}
