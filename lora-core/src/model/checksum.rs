//! Tells one base from another.

use candle_core::DType;

use super::{LoraModel, layers};
use crate::error::Result;

/// So that no widened copy of a whole weight is made.
const ROWS_AT_ONCE: usize = 1024;

/// Of the weights and biases that the active adapters leave frozen. A new head is drawn anew at each start.
pub(crate) fn base_checksum<M: LoraModel + ?Sized>(model: &M) -> Result<u32> {
    let mut checksum = crc32fast::Hasher::new();
    for named in layers(model)?.iter().filter(|named| !named.layer.active_parts().any(|part| part.role.trains_weight)) {
        for tensor in [named.layer.base_weight()?].iter().chain(&named.layer.base().bias) {
            let rows = tensor.dim(0)?;
            for start in (0..rows).step_by(ROWS_AT_ONCE) {
                let block = tensor.narrow(0, start, ROWS_AT_ONCE.min(rows - start))?.to_dtype(DType::F32)?;
                checksum.update(bytemuck::cast_slice(&block.flatten_all()?.to_vec1::<f32>()?));
            }
        }
    }
    Ok(checksum.finalize())
}
