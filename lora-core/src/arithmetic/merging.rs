//! The ways to make one update of several.

use candle_core::{Device, Tensor};
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::Energy;
use super::factors::squares;
use super::svd::LowRank;
use crate::error::Result;
use crate::setting::Choice;

/// How updates are combined.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// Their weighted sum.
    #[default]
    Exact,
    /// Each keeps its largest values, and those that agree with the sign of their sum are averaged (Yadav et al., 2023).
    /// It is PEFT's `ties_svd`.
    Ties,
    /// Each keeps a random share of its values, scaled up to make up for the rest (Yu et al., 2023). It is PEFT's
    /// `dare_linear_svd`.
    Dare,
}

impl Choice for Method {
    fn all() -> Vec<(&'static str, Self)> {
        vec![("exact", Self::Exact), ("ties", Self::Ties), ("dare", Self::Dare)]
    }
}

impl Method {
    /// One update of at most `rank`, from some of one shape with their weights. `seed` is for DARE.
    pub(super) fn merge(
        self,
        updates: &[(LowRank, f64)],
        rank: usize,
        (density, seed): (f64, u64),
        energy: &mut Energy,
    ) -> Result<LowRank> {
        let values = match self {
            Self::Exact => {
                let ups = updates.iter().map(|(update, weight)| &update.b * *weight).collect::<Result<Vec<_>, _>>()?;
                let downs = Vec::from_iter(updates.iter().map(|(update, _)| &update.a));
                let sum = LowRank { a: Tensor::cat(&downs, 0)?, b: Tensor::cat(&ups, 1)?.contiguous()? };
                let (whole, kept) = (sum.squares()?, sum.truncated(rank)?);
                energy.add(whole, kept.squares()?);
                return Ok(kept);
            }
            Self::Ties => ties(updates, density)?,
            Self::Dare => dare(updates, density, seed)?,
        };
        let matrix = Tensor::from_vec(values, (updates[0].0.b.dim(0)?, ()), &Device::Cpu)?;
        let kept = LowRank::nearest(&matrix, rank)?;
        energy.add(squares(&matrix)?, kept.squares()?);
        Ok(kept)
    }
}

fn values_of(update: &LowRank) -> Result<Vec<f32>> {
    Ok(update.dense()?.flatten_all()?.to_vec1()?)
}

fn ties(updates: &[(LowRank, f64)], density: f64) -> Result<Vec<f32>> {
    // At each place: the plain sum, and for either sign the weighted sum and the count.
    let mut places = Vec::<(f32, [f32; 2], [u16; 2])>::new();
    for (update, weight) in updates {
        let values = values_of(update)?;
        places.resize(values.len(), Default::default());
        let Some(last) = ((density * values.len() as f64) as usize).checked_sub(1) else { continue };
        let mut sizes = Vec::from_iter(values.iter().map(|value| value.abs()));
        let least = *sizes.select_nth_unstable_by(last, |left, right| right.total_cmp(left)).1;
        for (value, (sum, sums, counts)) in
            values.into_iter().zip(&mut places).filter(|(it, _)| it.abs() >= least && *it != 0.0)
        {
            let side = usize::from(value < 0.0);
            (*sum, sums[side], counts[side]) = (*sum + value, sums[side] + *weight as f32 * value, counts[side] + 1);
        }
    }
    let elected = |(sum, sums, counts): (f32, [f32; 2], [u16; 2])| {
        let side = usize::from(sum < 0.0);
        sums[side] / f32::from(counts[side].max(1))
    };
    Ok(places.into_iter().map(elected).collect())
}

fn dare(updates: &[(LowRank, f64)], density: f64, seed: u64) -> Result<Vec<f32>> {
    let (mut sums, mut rng) = (Vec::new(), ChaCha8Rng::seed_from_u64(seed));
    for (update, weight) in updates {
        let values = values_of(update)?;
        sums.resize(values.len(), 0.0);
        let kept = sums.iter_mut().zip(values).filter(|_| f64::from(rng.next_u32()) < density * 2f64.powi(32));
        kept.for_each(|(sum, value)| *sum += (weight / density) as f32 * value);
    }
    Ok(sums)
}
