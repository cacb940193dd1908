//! A linear layer for each expert of a mixture, each applied to the rows that chose it.

use candle_core::{Result, Tensor, bail};

use super::backend::Backend;
use super::cpu::{self, Floats, Left, Right, WeightView, math, product};
use super::linear::{LowRank, linear, outer_products};
use super::precision::Precision;
use super::tape::{Fused, keep};
use super::weight::Weight;

/// Gives `[choices, out]`. Each row of `x` serves as many consecutive `choices`.
///
/// `weight` has the `experts` one above another, `[experts · out, in]`. The factors of each update are in PEFT's layout:
/// `a` is `[experts, rank, in]` and `b` is `[out, rank, experts]`, each flattened to a matrix.
pub(crate) fn expert_linear(
    precision: Precision,
    (x, choices): (&Tensor, &[u32]),
    (weight, experts): (&Tensor, usize),
    updates: &[LowRank<'_>],
) -> Result<Tensor> {
    let routes = Routes::new(x, choices, weight, experts)?;
    let operands = Vec::from_iter(updates.iter().flat_map(|it| [it.a, it.b]).chain([x]));
    if Backend::beside(weight, &operands) != Backend::Cpu || !weight.is_contiguous() {
        return routes.plain(x, weight, updates);
    }
    let none = cpu::tensor(Vec::new(), (0, 0))?;
    let first = updates.first().copied().unwrap_or(LowRank::new(&none, &none, 0.0));
    let y = routes.clone().fused(precision, x, Some(weight), &first)?;
    updates.iter().skip(1).try_fold(y, |y, update| y + routes.clone().fused(precision, x, None, update)?)
}

#[derive(Clone)]
struct Routes {
    /// For each expert, the places in the choices that name it.
    places: Vec<Vec<usize>>,
    choices: usize,
    choices_per_row: usize,
    inputs: usize,
    outputs: usize,
}

/// One expert's factors, as `[rank, in]` and `[out, rank]`.
struct Factors<'a> {
    rank: usize,
    a: &'a [f32],
    b: Vec<f32>,
}

impl Routes {
    fn new(x: &Tensor, choices: &[u32], weight: &Tensor, experts: usize) -> Result<Self> {
        let ((rows, width), (stacked, inputs)) = (x.dims2()?, Weight::of(weight).dims()?);
        if width != inputs || choices.is_empty() || !choices.len().is_multiple_of(rows) {
            bail!("experts with {inputs} inputs were given {:?} for {} choices", x.dims(), choices.len());
        }
        let mut places = vec![Vec::new(); experts];
        for (place, &expert) in choices.iter().enumerate() {
            let Some(places) = places.get_mut(expert as usize) else {
                bail!("expert {expert} is not one of {experts}")
            };
            places.push(place);
        }
        Ok(Self {
            places,
            choices: choices.len(),
            choices_per_row: choices.len() / rows,
            inputs,
            outputs: stacked / experts,
        })
    }

    fn reached(&self) -> impl Iterator<Item = (usize, &[usize])> {
        self.places.iter().map(Vec::as_slice).enumerate().filter(|(_, places)| !places.is_empty())
    }

    fn rows_of(&self, x: &[f32], places: &[usize]) -> Vec<f32> {
        gathered(x, self.inputs, places.iter().map(|place| place / self.choices_per_row))
    }

    fn factors<'a>(&self, expert: usize, a: &'a [f32], b: &[f32]) -> Factors<'a> {
        let size = a.len() / self.places.len();
        let b = b.iter().skip(expert).step_by(self.places.len()).copied().collect();
        Factors { rank: size / self.inputs, a: &a[expert * size..][..size], b }
    }

    fn matrix<'a>(&self, weight: Right<'a>, expert: usize, precision: Precision) -> Right<'a> {
        weight.rows(&(expert * self.outputs..(expert + 1) * self.outputs)).in_integers(precision.is_integer())
    }

    /// `scale · rows Aᵀ`.
    fn hidden(&self, rows: &[f32], factors: &Factors<'_>, scale: f32) -> Vec<f32> {
        let mut hidden = product(&[(Left::new(rows, self.inputs), Right::new(factors.a, self.inputs).t())], None);
        math::scale(&mut hidden, scale);
        hidden
    }

    /// Without a `weight` it gives the update alone. Empty factors are no update.
    fn fused(self, precision: Precision, x: &Tensor, weight: Option<&Tensor>, update: &LowRank<'_>) -> Result<Tensor> {
        let (Self { inputs, outputs, .. }, LowRank { a, b, .. }, scale) = (self.clone(), *update, update.scale as f32);
        let mut y = vec![0.0; self.choices * outputs];
        {
            let (x, a, b, view) = (Floats::of(x)?, Floats::of(a)?, Floats::of(b)?, weight.map(WeightView::of));
            let stacked = view.as_ref().map(WeightView::matrix).transpose()?;
            for (expert, places) in self.reached() {
                let (rows, factors) =
                    (self.rows_of(x.as_slice(), places), self.factors(expert, a.as_slice(), b.as_slice()));
                let (rank, hidden) = (factors.rank, (factors.rank > 0).then(|| self.hidden(&rows, &factors, scale)));
                let base = stacked.map(|all| (Left::new(&rows, inputs), self.matrix(all, expert, precision).t()));
                let change = hidden.as_ref().map(|hidden| (Left::new(hidden, rank), Right::new(&factors.b, rank).t()));
                let own = product(&Vec::from_iter(base.into_iter().chain(change)), None);
                add_rows(&mut y, outputs, places.iter().copied(), &own);
            }
        }
        let (input, weight, stored, shape) =
            (keep(x), weight.cloned(), [a.detach(), b.detach()], (self.choices, outputs));
        Fused::new("experts", [x, a, b], y, shape).rounded(precision.is_integer()).record(move |[x, a, b], grad| {
            let (input, view) = (input()?, weight.as_ref().map(WeightView::of));
            let (input, grad, down, up) =
                (Floats::of(&input)?, Floats::of(grad)?, Floats::of(&stored[0])?, Floats::of(&stored[1])?);
            let (input, down, up) = (input.as_slice(), down.as_slice(), up.as_slice());
            let stacked = view.as_ref().map(WeightView::matrix).transpose()?;
            // An expert that no row chose has a gradient of zeros, as in PEFT.
            let [mut x_grad, mut a_grad, mut b_grad] = [input, down, up].map(|values| vec![0.0; values.len()]);
            for (expert, places) in self.reached() {
                let (grad, factors) =
                    (gathered(grad.as_slice(), outputs, places.iter().copied()), self.factors(expert, down, up));
                let hidden_grad = (factors.rank > 0).then(|| {
                    let (rank, rows) = (factors.rank, self.rows_of(input, places));
                    let mut hidden_grad = product(&[(Left::new(&grad, outputs), Right::new(&factors.b, rank))], None);
                    math::scale(&mut hidden_grad, scale);
                    add_rows(&mut a_grad, rank * inputs, [expert], &outer_products(&hidden_grad, rank, &rows, inputs));
                    let own = outer_products(&grad, outputs, &self.hidden(&rows, &factors, scale), rank);
                    add_rows(&mut b_grad, 1, (expert..).step_by(self.places.len()), &own);
                    hidden_grad
                });
                if x.is_tracked() {
                    let base = stacked.map(|all| (Left::new(&grad, outputs), self.matrix(all, expert, precision)));
                    let change =
                        hidden_grad.as_ref().map(|it| (Left::new(it, factors.rank), Right::new(factors.a, inputs)));
                    let own = product(&Vec::from_iter(base.into_iter().chain(change)), None);
                    add_rows(&mut x_grad, inputs, places.iter().map(|place| place / self.choices_per_row), &own);
                }
            }
            Ok([x.gradient(|| x_grad)?, a.gradient(|| a_grad)?, b.gradient(|| b_grad)?])
        })
    }

    /// One expert at a time, on any device.
    fn plain(&self, x: &Tensor, weight: &Tensor, updates: &[LowRank<'_>]) -> Result<Tensor> {
        let (experts, mut results, mut order) = (self.places.len(), Vec::new(), vec![0; self.choices]);
        for (row, &place) in self.places.iter().flatten().enumerate() {
            order[place] = row as u32;
        }
        for (expert, places) in self.reached() {
            let rows = Tensor::from_iter(places.iter().map(|place| (place / self.choices_per_row) as u32), x.device())?;
            let rows = x.contiguous()?.index_select(&rows, 0)?;
            let mut y = linear(&rows, &weight.narrow(0, expert * self.outputs, self.outputs)?, None)?;
            for &LowRank { a, b, scale, .. } in updates {
                let a = a.reshape((experts, (), self.inputs))?.get(expert)?;
                let b = b.reshape((self.outputs, (), experts))?.narrow(2, expert, 1)?.squeeze(2)?;
                let change = linear(&(linear(&rows.to_dtype(a.dtype())?, &a, None)? * scale)?, &b, None)?;
                y = (y + change.to_dtype(x.dtype())?)?;
            }
            results.push(y);
        }
        Tensor::cat(&results, 0)?.index_select(&Tensor::new(order, x.device())?, 0)
    }
}

fn gathered(values: &[f32], width: usize, rows: impl Iterator<Item = usize>) -> Vec<f32> {
    Vec::from_iter(rows.map(|row| &values[row * width..][..width])).concat()
}

fn add_rows(sums: &mut [f32], width: usize, rows: impl IntoIterator<Item = usize>, values: &[f32]) {
    for (values, row) in values.chunks_exact(width).zip(rows) {
        sums[row * width..].iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Var};
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::ops::{Quantization, quantize};

    #[test]
    fn the_kernel_has_the_values_and_gradients_of_the_plain_graph() -> Result<()> {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        for case in 0..24 {
            let [experts, rows, each, outputs, rank] = [6, 30, 3, 40, 4].map(|most| rng.random_range(1..=most));
            let choices = Vec::from_iter((0..rows * each).map(|_| rng.random_range(0..experts as u32)));
            let mut random = |rows: usize, columns: usize| {
                let values = Vec::from_iter((0..rows * columns).map(|_| rng.random_range(-0.5f32..0.5)));
                Var::from_vec(values, (rows, columns), &Device::Cpu)
            };
            let vars = [random(rows, 32)?, random(experts * rank, 32)?, random(outputs, rank * experts)?];
            let (weight, [x, a, b]) = (random(experts * outputs, 32)?.as_detached_tensor(), &vars);
            let weight = if case % 2 == 0 { weight } else { quantize(&weight, Quantization::Q5_0)? };
            let updates = &[LowRank::new(a, b, 0.7), LowRank::new(a, b, 0.2)][..case % 3];
            let fused = expert_linear(Precision::Exact, (x, &choices), (&weight, experts), updates)?;
            let plain = Routes::new(x, &choices, &weight, experts)?.plain(x, &weight, updates)?;
            let gap = |left: &Tensor, right: &Tensor| (left - right)?.abs()?.max_all()?.to_scalar::<f32>();
            assert!(gap(&fused, &plain)? < 1e-5, "case {case}: {}", gap(&fused, &plain)?);
            let (fused, plain) = (fused.sin()?.sum_all()?.backward()?, plain.sin()?.sum_all()?.backward()?);
            for var in &vars[..if updates.is_empty() { 1 } else { 3 }] {
                assert!(gap(fused.get(var).unwrap(), plain.get(var).unwrap())? < 1e-4);
            }
        }
        Ok(())
    }
}
