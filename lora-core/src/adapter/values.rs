//! Reads and compares an adapter's tensors, and lists those at fault.

use candle_core::{DType, Tensor};

use super::SavedAdapter;
use crate::error::{Error, Result};
use crate::terminal::counted;

/// How many faults of one kind an error spells out.
pub(super) const LISTED_FAULTS: usize = 12;
/// Tables are compared this many rows at a time, so that no widened copy of one is made.
const COMPARED_ROWS: usize = 1024;

impl SavedAdapter {
    /// A tensor of finite floats, in its stored type.
    pub(super) fn read(&self, name: &str) -> Result<Tensor> {
        let fault = |problem: &str| Error::file(self.tensors.path(), format!("{} {problem}", shown(name)));
        let tensor = self.tensors.read(name)?;
        if !tensor.dtype().is_float() {
            return Err(fault(&format!("has type {}; an adapter is f32, f16 or bf16", tensor.dtype().as_str())));
        }
        // NaN is the one value that does not equal itself, and infinity times zero is NaN.
        if !all_rows(&tensor, &tensor, |rows, _| Ok((rows * 0.0)?.sum_all()?.to_scalar::<f32>()? == 0.0))? {
            return Err(fault("holds values that are not finite; the run that saved it had diverged"));
        }
        Ok(tensor)
    }
}

/// A heading and the first few `faults`, each on a new line. It is empty if there are none.
pub(super) fn list_of_tensors(what: &str, faults: &[String]) -> String {
    if faults.is_empty() {
        return String::new();
    }
    let lines = String::from_iter(faults.iter().take(LISTED_FAULTS).map(|fault| format!("\n  {fault}")));
    let more = if faults.len() > LISTED_FAULTS { "\n  ..." } else { "" };
    format!("\n{} {what}:{lines}{more}", counted(faults.len(), "tensor"))
}

fn all_rows(left: &Tensor, right: &Tensor, holds: impl Fn(&Tensor, &Tensor) -> Result<bool>) -> Result<bool> {
    let rows = left.dim(0)?;
    for start in (0..rows).step_by(COMPARED_ROWS) {
        let run = |tensor: &Tensor| tensor.narrow(0, start, COMPARED_ROWS.min(rows - start))?.to_dtype(DType::F32);
        if !holds(&run(left)?, &run(right)?)? {
            return Ok(false);
        }
    }
    Ok(true)
}

pub(super) fn equal(left: &Tensor, right: &Tensor) -> Result<bool> {
    let same = |left: &Tensor, right: &Tensor| Ok(left.eq(right)?.min_all()?.to_scalar::<u8>()? == 1);
    Ok(left.dims() == right.dims() && all_rows(left, right, same)?)
}

/// A file's text, made short and harmless for a terminal.
pub(super) fn shown(text: &str) -> String {
    text.chars().take(200).flat_map(char::escape_debug).collect()
}
