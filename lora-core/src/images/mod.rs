//! From image files to the tensor that a model takes.

mod augment;
mod decode;
mod processor;
mod resize;
mod tiffs;

pub(crate) use self::augment::Augmentation;
pub(crate) use self::decode::ImageFile;
pub(crate) use processor::Processor;
