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
        let snapshot = Snapshot::of(model)?;
        let layers = snapshot.layers.iter().map(|named| &named.layer);
        let adapted =
            Vec::from_iter(layers.filter(|layer| layer.kind() == Kind::Linear && !layer.factors().is_empty()));
        let sampled = adapted.iter().step_by(adapted.len() / SAMPLED_LAYERS + 1);
        sampled.map(|layer| layer.merged_sample(SAMPLED_ROWS)).collect::<Result<_>>().map(Self)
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

/// The elements of `tensor` in f32, a bounded number at a time.
fn stretches(tensor: &Tensor) -> Result<impl Iterator<Item = Result<Vec<f32>>>> {
    let (values, count) = (tensor.flatten_all()?, tensor.elem_count());
    Ok((0..count).step_by(VALUES_AT_ONCE).map(move |start| {
        Ok(values.narrow(0, start, VALUES_AT_ONCE.min(count - start))?.to_dtype(DType::F32)?.to_vec1()?)
    }))
}

pub(super) fn squares(tensor: &Tensor) -> Result<f64> {
    stretches(tensor)?.map(|values| Ok(values?.into_iter().map(|value| f64::from(value).powi(2)).sum::<f64>())).sum()
}

/// Refuses a tensor that is not finite, or would not be as `dtype`.
pub(super) fn check_fits(name: &str, tensor: &Tensor, dtype: DType) -> Result<()> {
    let limit = match dtype {
        DType::F16 => half::f16::MAX.to_f32(),
        DType::BF16 => half::bf16::MAX.to_f32(),
        _ => f32::MAX,
    };
    if !tensor.dtype().is_float() {
        return Ok(());
    }
    for values in stretches(tensor)? {
        let why = match values?.into_iter().find(|value| value.is_nan() || value.abs() > limit) {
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
