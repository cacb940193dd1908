//! Dropout whose mask is a function of a key, so that it can be seeded and need not be stored.

use candle_core::{DType, Device, Result, Tensor, bail};

use super::backend::Backend;
use super::cpu::{Floats, pool, vectorized};
use super::lean::{Resident, resident};
use super::tape::{Fused, keep};

/// One dropout mask, for a tensor of any size.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    probability: f64,
    key: u64,
}

impl Dropout {
    /// Drops each element with `probability`. Equal keys drop the same elements on one kind of device.
    pub fn new(probability: f64, key: u64) -> Self {
        Self { probability, key }
    }

    pub(super) fn check(self) -> Result<()> {
        if !(0.0..1.0).contains(&self.probability) {
            bail!("dropout must be at least 0 and below 1, not {}", self.probability);
        }
        Ok(())
    }

    /// An unrelated mask, for one row of a matrix that is never whole in memory.
    #[inline(always)]
    pub(super) fn of_row(self, row: usize) -> Self {
        Self { key: self.key.wrapping_add((row as u64) << 32), ..self }
    }

    pub(super) fn apply(self, values: &[f32]) -> Vec<f32> {
        let [output] = pool::build(values.len(), 1, |range, [output]| {
            output.copy_from_slice(&values[range.clone()]);
            vectorized(
                #[inline(always)]
                || self.apply_from(range.start, output),
            );
        });
        output
    }

    /// `x` with this mask, which is made on its device.
    pub(super) fn applied_to(self, x: &Tensor) -> Result<Tensor> {
        let factors = match x.device() {
            Device::Cpu => Tensor::from_vec(self.apply(&vec![1.0; x.elem_count()]), x.shape(), x.device())?,
            device => self.drawn_on(device, x.elem_count())?.reshape(x.shape())?,
        };
        x * factors.to_dtype(x.dtype())?
    }

    /// candle's operations cannot hash, and its generators have one state for all. So an element's draw is the fraction
    /// of a product and a sum of its row's and its column's draws, which the key picks from a table on the device.
    fn drawn_on(self, device: &Device, len: usize) -> Result<Tensor> {
        const COLUMNS: usize = 1024;
        const CHOICES: usize = 1 << 18;
        let (rows, draw) =
            (len.div_ceil(COLUMNS), |at: usize| (scramble(scramble(at as u32 + 1)) >> 8) as f32 / 16_777_216.0);
        let needed = CHOICES + rows.max(CHOICES).next_power_of_two();
        let table = resident(
            Resident::Draws,
            device,
            |table| table.elem_count() >= needed,
            || Tensor::from_iter((0..needed).map(draw), device),
        )?;
        let seed = scramble(self.key as u32 ^ scramble((self.key >> 32) as u32 ^ 0x9e37_79b9));
        let pick = |which: u32, shape: (usize, usize)| {
            table
                .narrow(0, scramble(seed.wrapping_add(scramble(which))) as usize % CHOICES, shape.0 * shape.1)?
                .reshape(shape)
        };
        let product =
            pick(1, (rows, 1))?.affine(32.0, 1.0)?.broadcast_mul(&pick(2, (1, COLUMNS))?.affine(32.0, 1.0)?)?;
        let sum = product.broadcast_add(&pick(3, (rows, 1))?)?.broadcast_add(&pick(4, (1, COLUMNS))?)?;
        let is_kept = ((&sum - sum.floor()?)? - self.probability)?.ge(&sum.zeros_like()?)?;
        (is_kept.to_dtype(DType::F32)? / (1.0 - self.probability))?.flatten_all()?.narrow(0, 0, len)
    }

    /// Masks `values`, which start at the element `first`.
    #[inline(always)]
    pub(super) fn apply_from(self, first: usize, values: &mut [f32]) {
        let threshold = (self.probability * 4_294_967_296.0) as u32;
        let gain = (1.0 - self.probability).recip() as f32;
        // Scrambled first, so that consecutive keys give unrelated masks.
        let outer = scramble(self.key as u32 ^ scramble((self.key >> 32) as u32 ^ 0x9e37_79b9));
        let inner = scramble(outer.wrapping_add((self.key >> 32) as u32));
        for (offset, value) in values.iter_mut().enumerate() {
            let draw = scramble(scramble((first as u32).wrapping_add(offset as u32) ^ inner).wrapping_add(outer));
            *value *= if draw < threshold { 0.0 } else { gain };
        }
    }
}

/// A bijection in which each input bit affects every output bit. The constants are MurmurHash3's.
#[inline(always)]
fn scramble(bits: u32) -> u32 {
    let bits = (bits ^ (bits >> 16)).wrapping_mul(0x85eb_ca6b);
    let bits = (bits ^ (bits >> 13)).wrapping_mul(0xc2b2_ae35);
    bits ^ (bits >> 16)
}

/// Zeroes the elements that `mask` drops, and scales the rest to keep the mean.
pub fn dropout(x: &Tensor, mask: Dropout) -> Result<Tensor> {
    if Backend::of(&[x]) != Backend::Cpu {
        let op = Fused::of_tensor("dropout", [x], mask.check().and_then(|()| mask.applied_to(&x.detach()))?);
        return op.record(move |[x], grad| Ok([x.tensor(|| mask.applied_to(grad))?]));
    }
    record(masked(x, mask)?, mask)
}

/// [`dropout`] of an input that the kernels take. The backward pass computes the result again instead of keeping it.
pub(super) fn remade_dropout(x: &Tensor, mask: Dropout) -> Result<Tensor> {
    let input = keep(x);
    record(masked(x, mask)?.remade_by(move || dropout(&input()?, mask)), mask)
}

fn masked(x: &Tensor, mask: Dropout) -> Result<Fused<'_, 1>> {
    mask.check()?;
    Ok(Fused::new("dropout", [x], mask.apply(Floats::of(x)?.as_slice()), x.shape()))
}

fn record(op: Fused<'_, 1>, mask: Dropout) -> Result<Tensor> {
    op.record(move |[x], grad| {
        let grad = Floats::of(grad)?;
        Ok([x.gradient(|| mask.apply(grad.as_slice()))?])
    })
}

/// The reference implementation of [`dropout`](super::dropout()).
pub fn plain_dropout(x: &Tensor, mask: Dropout) -> Result<Tensor> {
    mask.check().and_then(|()| mask.applied_to(x))
}

#[cfg(test)]
#[test]
fn masks_that_are_drawn_on_a_device_have_the_right_share_and_are_unrelated() -> Result<()> {
    let (len, share) = (300_001, 0.25);
    let dropped = |key| {
        Ok(Vec::from_iter(
            Dropout::new(share, key).drawn_on(&Device::Cpu, len)?.to_vec1::<f32>()?.iter().map(|&it| it == 0.0),
        ))
    };
    let (first, second): (Result<Vec<bool>>, Result<Vec<bool>>) = (dropped(7), dropped(8));
    let (first, second) = (first?, second?);
    let both = |left: &[bool], right: &[bool]| {
        left.iter().zip(right).filter(|(a, b)| **a && **b).count() as f64 / right.len() as f64
    };
    assert!((both(&first, &first) - share).abs() < 0.004 && first == dropped(7)?);
    for other in [&second[..], &first[1..], &first[576..], &first[1024..]] {
        assert!((both(&first, other) - share * share).abs() < 0.003);
    }
    assert_eq!(Dropout::new(share, 7).drawn_on(&Device::Cpu, 99)?.max_all()?.to_scalar::<f32>()?, 4.0 / 3.0);
    Ok(())
}
