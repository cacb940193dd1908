//! The gated delta rule: attention whose memory is one matrix a head, however long the sequence.

mod kernel;
mod plain;

use std::ops::Range;

use candle_core::{DType, Result, Tensor, bail};

use self::kernel::Lane;
use super::attention::Packing;
use super::backend::Backend;
use super::cpu::{self, Floats, pool};
use super::tape::{Fused, keep};

/// What is added to a query's or key's squared length before it is normalised.
const EPSILON: f32 = 1e-6;

/// The part of a Gated DeltaNet layer between its projections, as in Qwen3.5.
///
/// Queries, keys and values go through a short causal convolution and SiLU, and queries and keys get a length of 1. Each
/// token then fades its head's memory, corrects what that returns for the key towards the value, and reads it by the query.
/// The backward pass keeps the memory at only about `2 √tokens` places.
#[derive(Clone, Debug)]
pub struct GatedDelta {
    key_heads: usize,
    value_heads: usize,
    key_dim: usize,
    value_dim: usize,
    /// `[taps, channels]`, the oldest token's first.
    taps: Tensor,
    /// `[2, value heads]`: the rate at which each head forgets, and the bias of its time step.
    fading: Tensor,
}

/// What one layer remembers of one sequence.
#[derive(Clone)]
pub(crate) struct DeltaState {
    pub(crate) tokens: usize,
    /// The latest inputs of the convolution, `[taps - 1, channels]`.
    tail: Tensor,
    /// `[value heads, key dim, value dim]`.
    memory: Tensor,
}

impl DeltaState {
    pub(crate) fn bytes(&self) -> usize {
        (self.tail.elem_count() + self.memory.elem_count()) * size_of::<f32>()
    }
}

impl GatedDelta {
    /// Each pair is a number of heads and their size. Consecutive value heads share a key head.
    ///
    /// The tensors stay frozen. `convolution` has the taps of each channel in turn; the others have a number a value head.
    pub fn new(
        (key_heads, key_dim): (usize, usize),
        (value_heads, value_dim): (usize, usize),
        convolution: &Tensor,
        [log_rates, step_bias]: [&Tensor; 2],
    ) -> Result<Self> {
        if [key_heads, key_dim, value_heads, value_dim].contains(&0) || !value_heads.is_multiple_of(key_heads) {
            bail!("{value_heads} value heads of {value_dim} cannot share {key_heads} key heads of {key_dim} evenly");
        }
        let channels =
            key_heads.saturating_mul(key_dim).saturating_mul(2).saturating_add(value_heads.saturating_mul(value_dim));
        if convolution.dims().first() != Some(&channels) || convolution.elem_count() == 0 {
            bail!("a convolution of {:?} does not fit {channels} channels", convolution.dims());
        }
        let wide = |tensor: &Tensor| tensor.detach().to_dtype(DType::F32);
        let taps = wide(convolution)?.reshape((channels, ()))?.t()?.contiguous()?;
        let fading =
            Tensor::stack(&[wide(log_rates)?.exp()?.reshape(value_heads)?, wide(step_bias)?.reshape(value_heads)?], 0)?;
        Ok(Self { key_heads, value_heads, key_dim, value_dim, taps, fading })
    }

    /// Runs over each sequence of `packing`, and gives `[tokens, value heads · value dim]`.
    ///
    /// `qkv` has each token's queries, keys and values side by side. `steps` and `strengths` are `[tokens, value heads]`,
    /// before their softplus and sigmoid.
    pub fn forward(&self, qkv: &Tensor, steps: &Tensor, strengths: &Tensor, packing: &Packing) -> Result<Tensor> {
        let inputs = [qkv, steps, strengths];
        if Backend::of(&inputs) != Backend::Cpu {
            return plain::run(self, inputs, packing, &mut []);
        }
        let (output, shape) =
            (self.fused(inputs, packing, &mut [])?, (packing.tokens(), self.value_heads * self.value_dim));
        let (layer, packing, kept) = (self.clone(), packing.clone(), inputs.map(keep));
        Fused::new("gated-delta", inputs, output, shape).record(move |[qkv, steps, strengths], grad| {
            let [of_qkv, of_steps, of_strengths] =
                layer.gradients([&kept[0]()?, &kept[1]()?, &kept[2]()?], &packing, grad)?;
            Ok([qkv.gradient(|| of_qkv)?, steps.gradient(|| of_steps)?, strengths.gradient(|| of_strengths)?])
        })
    }

    /// Continues each sequence from its state, for generation.
    pub(crate) fn append(
        &self,
        inputs: [&Tensor; 3],
        packing: &Packing,
        states: &mut [&mut Option<DeltaState>],
    ) -> Result<Tensor> {
        match Backend::of(&inputs) {
            Backend::Cpu => {
                cpu::tensor(self.fused(inputs, packing, states)?, (packing.tokens(), self.value_heads * self.value_dim))
            }
            Backend::Candle => plain::run(self, inputs.map(Tensor::detach).each_ref(), packing, states),
        }
    }

    fn check(&self, inputs: [&Tensor; 3], packing: &Packing) -> Result<()> {
        if packing.shares_starts() {
            bail!("a model with a gated delta rule cannot share prefixes; return false from `shares_starts`");
        }
        let widths = [self.taps.dim(1)?, self.value_heads, self.value_heads];
        if inputs.iter().zip(widths).any(|(input, width)| input.dims() != [packing.tokens(), width]) {
            bail!("gated delta rule: {:?} are not {} tokens of {widths:?}", inputs.map(Tensor::dims), packing.tokens());
        }
        Ok(())
    }

    /// The state before a sequence's first token.
    fn blank(&self) -> Result<DeltaState> {
        let ((taps, channels), device) = (self.taps.dims2()?, self.taps.device());
        let memory = Tensor::zeros((self.value_heads, self.key_dim, self.value_dim), DType::F32, device)?;
        Ok(DeltaState { tokens: 0, tail: Tensor::zeros((taps - 1, channels), DType::F32, device)?, memory })
    }

    /// The results of `work` for each key head of each sequence, which share nothing.
    fn by_lane<T: Send>(
        &self,
        inputs: [&Tensor; 3],
        packing: &Packing,
        starts: &[DeltaState],
        work: impl Fn(&Lane<'_>, usize) -> T + Sync,
    ) -> Result<Vec<(Range<usize>, usize, T)>> {
        let tails = starts.iter().map(|state| &state.tail);
        let floats = inputs
            .into_iter()
            .chain([&self.taps, &self.fading])
            .chain(tails)
            .map(Floats::of)
            .collect::<Result<Vec<_>>>()?;
        let (slices, sequences) =
            (Vec::from_iter(floats.iter().map(Floats::as_slice)), Vec::from_iter(packing.ranges()));
        Ok(pool::map(sequences.len() * self.key_heads, |index| {
            let (sequence, head) = (index / self.key_heads, index % self.key_heads);
            let tail = slices.get(5 + sequence).copied();
            let lane = Lane::new(self, std::array::from_fn(|at| slices[at]), tail, sequences[sequence].clone(), head);
            (sequences[sequence].clone(), head, work(&lane, sequence))
        }))
    }

    /// `states` is empty unless they are to be continued.
    fn fused(
        &self,
        inputs: [&Tensor; 3],
        packing: &Packing,
        states: &mut [&mut Option<DeltaState>],
    ) -> Result<Vec<f32>> {
        self.check(inputs, packing)?;
        let starts =
            states.iter_mut().map(|state| state.take().map_or_else(|| self.blank(), Ok)).collect::<Result<Vec<_>>>()?;
        let memories = starts.iter().map(|state| Floats::of(&state.memory)).collect::<Result<Vec<_>>>()?;
        let (memories, width) =
            (Vec::from_iter(memories.iter().map(Floats::as_slice)), self.value_heads * self.value_dim);
        let lanes =
            self.by_lane(inputs, packing, &starts, |lane, sequence| lane.forward(memories.get(sequence).copied()))?;
        let (mut output, own) = (vec![0.0; packing.tokens() * width], width / self.key_heads);
        for (rows, head, (values, _)) in &lanes {
            scatter(
                &mut output[rows.start * width..],
                width,
                std::slice::from_ref(&(head * own..(head + 1) * own)),
                values,
            );
        }
        for (((state, start), lanes), rows) in
            states.iter_mut().zip(&starts).zip(lanes.chunks(self.key_heads)).zip(packing.ranges())
        {
            let memory = Vec::from_iter(lanes.iter().map(|(.., (_, memory))| &memory[..])).concat();
            let seen = Tensor::cat(&[&start.tail, &inputs[0].detach().narrow(0, rows.start, rows.len())?], 0)?;
            **state = Some(start.after(&seen, cpu::tensor(memory, start.memory.shape())?)?);
        }
        Ok(output)
    }

    fn gradients(&self, inputs: [&Tensor; 3], packing: &Packing, grad: &Tensor) -> Result<[Vec<f32>; 3]> {
        let (grad, group) = (Floats::of(grad)?, self.value_heads / self.key_heads);
        let (grad, mut gradients) = (grad.as_slice(), inputs.map(|input| vec![0.0; input.elem_count()]));
        for (rows, head, own) in self.by_lane(inputs, packing, &[], |lane, _| lane.backward(grad))? {
            let gates: [_; 1] = (head * group..(head + 1) * group,).into();
            for (index, columns) in [&self.channels(head)[..], &gates, &gates].into_iter().enumerate() {
                let width = inputs[index].dim(1)?;
                scatter(&mut gradients[index][rows.start * width..], width, columns, &own[index]);
            }
        }
        Ok(gradients)
    }

    /// The columns of a key head's query, its key, and the values that share them.
    fn channels(&self, head: usize) -> [Range<usize>; 3] {
        let (keys, values) = (self.key_heads * self.key_dim, self.value_heads / self.key_heads * self.value_dim);
        [(0, self.key_dim), (keys, self.key_dim), (2 * keys, values)]
            .map(|(at, size)| at + head * size..at + (head + 1) * size)
    }
}

impl DeltaState {
    /// `seen` is this state's tail and then the new inputs.
    fn after(&self, seen: &Tensor, memory: Tensor) -> Result<Self> {
        let (kept, added) = (self.tail.dim(0)?, seen.dim(0)? - self.tail.dim(0)?);
        Ok(Self { tokens: self.tokens + added, tail: seen.narrow(0, added, kept)?.force_contiguous()?, memory })
    }
}

/// Writes rows of `values` to some `columns` of rows that are `width` wide.
fn scatter(out: &mut [f32], width: usize, columns: &[Range<usize>], values: &[f32]) {
    for (out, mut values) in out.chunks_mut(width).zip(values.chunks(columns.iter().map(Range::len).sum())) {
        for columns in columns {
            out[columns.clone()].copy_from_slice(values.split_off(..columns.len()).unwrap_or_default());
        }
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Var};
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn the_kernel_has_the_values_and_gradients_of_the_plain_graph_also_in_pieces() -> Result<()> {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        for _ in 0..12 {
            let [heads, group, key_dim, value_dim, taps, first, second] =
                [2, 3, 20, 20, 4, 12, 3].map(|most| rng.random_range(1..=most));
            let (value_heads, packing, key_dim) = (heads * group, Packing::new([first, second]), key_dim + 2);
            let (channels, tokens) = (2 * heads * key_dim + value_heads * value_dim, first + second);
            let mut random = |rows: usize, columns: usize| {
                let values = Vec::from_iter((0..rows * columns).map(|_| rng.random_range(-1.5f32..1.5)));
                Var::from_vec(values, (rows, columns), &Device::Cpu)
            };
            let [convolution, rates, bias] =
                [random(channels, taps)?, random(1, value_heads)?, random(1, value_heads)?];
            let layer = GatedDelta::new((heads, key_dim), (value_heads, value_dim), &convolution, [&rates, &bias])?;
            let vars = [random(tokens, channels)?, random(tokens, value_heads)?, random(tokens, value_heads)?];
            let inputs = vars.each_ref().map(Var::as_tensor);
            let (fused, plain) = (
                layer.forward(inputs[0], inputs[1], inputs[2], &packing)?,
                plain::run(&layer, inputs, &packing, &mut [])?,
            );
            let gap = |left: &Tensor, right: &Tensor| (left - right)?.abs()?.max_all()?.to_scalar::<f32>();
            assert!(gap(&fused, &plain)? < 1e-5);

            let (mut of_kernel, mut of_plain) = (None, None);
            for row in 0..first {
                let (token, one) = (inputs.map(|input| input.detach().narrow(0, row, 1).unwrap()), Packing::new([1]));
                assert_eq!(
                    gap(&layer.append(token.each_ref(), &one, &mut [&mut of_kernel])?, &fused.narrow(0, row, 1)?)?,
                    0.0
                );
                assert!(
                    gap(&plain::run(&layer, token.each_ref(), &one, &mut [&mut of_plain])?, &fused.narrow(0, row, 1)?)?
                        < 1e-5
                );
            }
            let (fused, plain) = (fused.exp()?.sum_all()?.backward()?, plain.exp()?.sum_all()?.backward()?);
            for var in &vars {
                assert!(gap(fused.get(var).unwrap(), plain.get(var).unwrap())? < 1e-4);
            }
        }
        Ok(())
    }
}
