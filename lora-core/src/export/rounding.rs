//! What rounding to a smaller type does to weights, and to the updates in them.

use candle_core::{DType, Tensor};

use crate::error::{Error, Result};
use crate::layers::Kind;
use crate::model::Snapshot;
use crate::network::Model;
use crate::ops::{self, Quantization};
use crate::setting::DTYPE;

const SAMPLED_LAYERS: usize = 4;
const SAMPLED_ROWS: usize = 64;
/// A type keeps an update if rounding to it errs by less than this share of the update.
const MOST_ROUNDING: f64 = 0.25;
const VALUES_AT_ONCE: usize = 1 << 20;

/// Some rows of merged weights, each with the update in them.
#[derive(Debug)]
pub(super) struct Updates(Vec<(Tensor, Tensor)>);

impl Updates {
    pub(super) fn of(model: &Model) -> Result<Self> {
        let (snapshot, mut samples) = (Snapshot::of(model)?, Vec::new());
        let layers = snapshot.layers.iter().map(|named| &named.layer);
        let adapted =
            Vec::from_iter(layers.filter(|layer| layer.kind() == Kind::Linear && !layer.factors().is_empty()));
        for layer in adapted.iter().step_by(adapted.len() / SAMPLED_LAYERS + 1) {
            let base = layer.unmerged_weight()?;
            let rows = |weight: Tensor| {
                ops::copy_of(&weight.narrow(0, 0, SAMPLED_ROWS.min(weight.dim(0)?).min(base.dim(0)?))?)
            };
            let Some(merged) = layer.merged_slices()?.next().transpose()?.map(rows).transpose()? else { continue };
            let update = (&merged - ops::dense(&base.narrow(0, 0, merged.dim(0)?)?, DType::F32)?)?;
            samples.push((merged, update));
        }
        Ok(Self(samples))
    }

    /// Whether merged weights keep the updates when rounded to `format`, or where there is none that fits, to `dtype`.
    pub(super) fn survive(&self, dtype: DType, format: Option<Quantization>) -> Result<bool> {
        let (mut error, mut size) = (0.0, 0.0);
        for (merged, update) in &self.0 {
            let rounded = match format.filter(|format| merged.dims()[1].is_multiple_of(format.block_size())) {
                Some(format) => ops::quantize(merged, format)?,
                None => merged.to_dtype(dtype)?,
            };
            (error, size) = (error + squares(&(ops::dense(&rounded, DType::F32)? - merged)?)?, size + squares(update)?);
        }
        Ok(size == 0.0 || error.sqrt() < MOST_ROUNDING * size.sqrt())
    }
}

pub(super) fn squares(tensor: &Tensor) -> Result<f64> {
    let (values, count) = (tensor.flatten_all()?, tensor.elem_count());
    (0..count).step_by(VALUES_AT_ONCE).try_fold(0.0, |sum, start| {
        let values =
            values.narrow(0, start, VALUES_AT_ONCE.min(count - start))?.to_dtype(DType::F32)?.to_vec1::<f32>()?;
        Ok(sum + values.into_iter().map(|value| f64::from(value).powi(2)).sum::<f64>())
    })
}

/// Refuses a tensor that is not finite, or would not be as `dtype`.
pub(super) fn check_fits(name: &str, tensor: &Tensor, dtype: DType) -> Result<()> {
    let limit = match dtype {
        DType::F16 => half::f16::MAX.to_f32(),
        DType::BF16 => half::bf16::MAX.to_f32(),
        _ => f32::MAX,
    };
    let (values, count) = (tensor.flatten_all()?, if tensor.dtype().is_float() { tensor.elem_count() } else { 0 });
    for start in (0..count).step_by(VALUES_AT_ONCE) {
        let values = values.narrow(0, start, VALUES_AT_ONCE.min(count - start))?.to_dtype(DType::F32)?.to_vec1()?;
        let why = match values.into_iter().find(|value: &f32| value.is_nan() || value.abs() > limit) {
            None => continue,
            Some(value) if value.is_finite() => {
                format!("has the value {value:e}, which is not finite in {}; pass {DTYPE} f32", dtype.as_str())
            }
            Some(_) => "is not finite (NaN or infinite); check the model's and the adapter's weights".to_owned(),
        };
        return Err(Error::invalid(format!("nothing was written, since {name} {why}")));
    }
    Ok(())
}
