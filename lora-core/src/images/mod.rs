//! From image files to the tensor that a model takes.

#[cfg(feature = "image")]
mod augment;
#[cfg(feature = "image")]
mod decode;
mod embed;
mod file;
#[cfg(feature = "image")]
mod processor;
mod shown;
#[cfg(feature = "image")]
mod tiffs;

pub(crate) use self::embed::{Occasion, embeddings, image_tokens};
pub use self::file::ImageFile;
pub(crate) use self::shown::{ChatImages, PlacedImage, check_longest_edge};
#[cfg(feature = "image")]
pub(crate) use self::{augment::Augmentation, processor::Processor};
