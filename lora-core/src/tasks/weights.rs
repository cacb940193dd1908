//! Makes some classes count for more in the loss.

use candle_core::{DType, Tensor};

use crate::error::{Error, Result};
use crate::heads::ClassIds;
use crate::network::Loss;
use crate::setting::CLASS_WEIGHTS;
use crate::terminal::quoted;

/// A weight for each of `names`, from `balanced` or from a list such as `spam=5,ham=1`.
pub(super) fn parse(spec: &str, names: Vec<String>, examples: impl Iterator<Item = u32>) -> Result<Vec<f32>> {
    if spec == "balanced" {
        let mut counts = vec![0.0_f64; names.len()];
        examples.for_each(|class| counts[class as usize] += 1.0);
        let mean = counts.iter().sum::<f64>() / counts.iter().filter(|&&count| count > 0.0).count() as f64;
        return Ok(counts.into_iter().map(|count| (mean / count.max(1.0)) as f32).collect());
    }
    let (mut weights, classes) = (vec![None; names.len()], ClassIds::new(names));
    for entry in spec.split(',') {
        let refusal = |why: &str| Error::setting(CLASS_WEIGHTS, format!("has {}: {why}", quoted(entry)));
        let (name, weight) = entry.rsplit_once('=').ok_or_else(|| refusal("write balanced, or as in spam=5,ham=1"))?;
        let weight = weight.trim().parse().ok().filter(|weight: &f32| weight.is_normal() && *weight > 0.0);
        let weight = weight.ok_or_else(|| refusal("a weight must be a number above 0"))?;
        if weights[classes.get(name.trim()).map_err(|why| refusal(&why))? as usize].replace(weight).is_some() {
            return Err(refusal("that class has a weight already"));
        }
    }
    Ok(weights.into_iter().map(|weight| weight.unwrap_or(1.0)).collect())
}

/// The weighted mean of the examples' losses, as torch's cross-entropy takes it.
pub(super) fn apply(loss: Loss, of_class: &[f32]) -> Result<Loss> {
    let Some(batch) = &loss.classified else { return Ok(loss) };
    let weights: Vec<f32> = batch.truths.iter().map(|&class| of_class[class as usize]).collect();
    let (total, device) = (weights.iter().copied().map(f64::from).sum::<f64>(), batch.logits.device());
    let logs = candle_nn::ops::log_softmax(&batch.logits.to_dtype(DType::F32)?, 1)?;
    let of_truths = logs.gather(&Tensor::new(&batch.truths[..], device)?.unsqueeze(1)?, 1)?.squeeze(1)?;
    let mean = ((of_truths * Tensor::new(weights, device)?)?.sum_all()? / -total)?;
    Ok(Loss { mean, weight: Some(total), ..loss })
}
