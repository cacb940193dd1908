//! The tail of a training step: clipping and AdamW in one pass.

use candle_core::{Result, Var, bail};

use super::buffer::Buffer;
use super::cpu::{change_in_place, pool, vectorized};

const BETA_1: f64 = 0.9;
const BETA_2: f64 = 0.999;
const EPSILON: f32 = 1e-8;

/// The settings of one update.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AdamWStep {
    pub(crate) lr: f64,
    pub(crate) weight_decay: f64,
    /// Counted from 1.
    pub(crate) step: usize,
    /// Multiplies the gradient first, which is how it is clipped.
    pub(crate) gradient_scale: f64,
}

impl AdamWStep {
    /// What the decay keeps, the size of the step, and the factor on the second moment's root.
    fn factors(&self) -> [f64; 3] {
        let &Self { lr, weight_decay, step, .. } = self;
        [
            1.0 - lr * weight_decay,
            lr / (1.0 - BETA_1.powf(step as f64)),
            (1.0 - BETA_2.powf(step as f64)).sqrt().recip(),
        ]
    }
}

/// Updates `var` and its two moments as PyTorch's AdamW does.
pub(crate) fn adamw_update(
    var: &Var,
    gradient: &Buffer,
    [first, second]: &mut [Buffer; 2],
    step: &AdamWStep,
) -> Result<()> {
    if let (Buffer::Floats(gradient), Buffer::Floats(first), Buffer::Floats(second)) =
        (gradient, &mut *first, &mut *second)
    {
        if [gradient.len(), first.len(), second.len()] != [var.elem_count(); 3] {
            bail!("the optimiser's state does not fit a variable of {:?}", var.dims());
        }
        return change_in_place(var, |weights| update(weights, gradient, [first, second], step));
    }
    let ([kept, step_size, unbias], gradient) = (step.factors(), (gradient.tensor()? * step.gradient_scale)?);
    let mean = ((first.tensor()? * BETA_1)? + (&gradient * (1.0 - BETA_1))?)?;
    let squares = ((second.tensor()? * BETA_2)? + (gradient.sqr()? * (1.0 - BETA_2))?)?;
    let change = ((&mean * step_size)? / squares.sqrt()?.affine(unbias, EPSILON.into())?)?;
    (*first, *second) = (Buffer::Tensor(mean), Buffer::Tensor(squares));
    var.set(&((var.as_detached_tensor() * kept)? - change.reshape(var.shape())?)?)
}

fn update(weights: &mut [f32], gradient: &[f32], [first, second]: [&mut [f32]; 2], step: &AdamWStep) {
    let ([kept, step_size, unbias], gradient_scale) = (step.factors().map(|it| it as f32), step.gradient_scale as f32);
    let moments = first.chunks_mut(pool::CHUNK).zip(second.chunks_mut(pool::CHUNK));
    let tasks = weights.chunks_mut(pool::CHUNK).zip(gradient.chunks(pool::CHUNK)).zip(moments);
    pool::for_each(tasks, |((weights, gradient), (first, second))| {
        vectorized(
            #[inline(always)]
            || {
                for (((weight, gradient), first), second) in weights.iter_mut().zip(gradient).zip(first).zip(second) {
                    let gradient = gradient * gradient_scale;
                    *first += (gradient - *first) * (1.0 - BETA_1) as f32;
                    *second = *second * BETA_2 as f32 + gradient * gradient * (1.0 - BETA_2) as f32;
                    *weight = *weight * kept - step_size * *first / (second.sqrt() * unbias + EPSILON);
                }
            },
        );
    });
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Tensor};
    use candle_nn::{AdamW, Optimizer, ParamsAdamW};

    use super::*;

    #[test]
    fn follows_candles_adamw_on_a_scaled_gradient() -> Result<()> {
        for (len, is_fused) in [(1, true), (37, true), (37, false), (2 * pool::CHUNK + 5, true)] {
            let buffer = |values: Vec<f32>| {
                if is_fused {
                    Ok(Buffer::Floats(values))
                } else {
                    Tensor::new(values, &Device::Cpu).map(Buffer::Tensor)
                }
            };
            let start = Tensor::from_iter((0..len).map(|i| (i as f32 + 0.5).sin()), &Device::Cpu)?;
            let (ours, theirs) = (Var::from_tensor(&start)?, Var::from_tensor(&start)?);
            let settings = ParamsAdamW { lr: 0.01, weight_decay: 0.1, ..Default::default() };
            let mut optimizer = AdamW::new(vec![theirs.clone()], settings)?;
            let mut moments = [buffer(vec![0.0; len])?, buffer(vec![0.0; len])?];
            for step in 1..=5 {
                let gradient: Vec<f32> = (0..len).map(|i| ((i * step) as f32).cos()).collect();
                let squares: f64 = gradient.iter().map(|&value| f64::from(value).powi(2)).sum();
                assert!((Buffer::sum_of_squares([&buffer(gradient.clone())?])? / squares - 1.0).abs() < 1e-6);

                let settings = AdamWStep { lr: 0.01, weight_decay: 0.1, step, gradient_scale: 1.0 / step as f64 };
                adamw_update(&ours, &buffer(gradient.clone())?, &mut moments, &settings)?;
                let scaled = (Tensor::new(gradient, &Device::Cpu)? * settings.gradient_scale)?;
                optimizer.backward_step(&(theirs.as_tensor() * scaled)?.sum_all()?)?;
            }
            assert!((ours.as_tensor() - theirs.as_tensor())?.abs()?.max_all()?.to_scalar::<f32>()? < 1e-6);
        }
        Ok(())
    }
}
