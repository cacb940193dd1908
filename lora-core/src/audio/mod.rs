//! From sound files to the tensor that a model takes.

mod channels;
mod decode;
mod features;
mod wav;

pub(crate) use self::features::Features;
