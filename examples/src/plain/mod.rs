//! Two models as anyone would write them in candle, with the two attributes added. Read these first.
//!
//! They are not registered: the command runs the full versions, which have faster kernels and serve many families.

pub mod llama;
pub mod vit;
