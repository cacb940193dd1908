//! What a file holds for one layer, whichever tool wrote it.

use std::collections::BTreeMap;
use std::fmt;

use crate::checkpoint::TensorFile;
use crate::layers::Slot;

/// The model of a pipeline that some of a file's tensors are for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Component {
    /// The file is for one model, and does not say which.
    Only,
    /// A UNet or a diffusion transformer.
    Denoiser,
    /// Counted from 1.
    TextEncoder(u8),
}

impl fmt::Display for Component {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Only => formatter.write_str("the model"),
            Self::Denoiser => formatter.write_str("the UNet or transformer"),
            Self::TextEncoder(number) => write!(formatter, "text encoder {number}"),
        }
    }
}

/// One layer's tensors.
#[derive(Debug, Clone)]
pub(super) struct Module {
    pub(super) component: Component,
    /// Within its component. kohya's have underscores for dots.
    pub(super) path: String,
    /// The name in the file of each tensor.
    pub(super) tensors: BTreeMap<Slot, String>,
    /// Of `B A`.
    pub(super) scale: f64,
    /// mlx-lm stores both factors so.
    pub(super) has_transposed_factors: bool,
    /// Whether the weight is `[in, out]`, as an embedding's and GPT-2's are.
    pub(super) has_transposed_weight: bool,
}

impl Module {
    pub(super) fn new(component: Component, path: &str) -> Self {
        let (tensors, has_transposed_factors, has_transposed_weight) = Default::default();
        Self { component, path: path.to_owned(), tensors, scale: 1.0, has_transposed_factors, has_transposed_weight }
    }

    /// The shape of a factor in PEFT's layout.
    pub(super) fn dims(&self, slot: Slot, file: &TensorFile) -> Vec<usize> {
        let shape = self.tensors.get(&slot).map_or(&[][..], |name| &file.tensors()[name].shape);
        if self.has_transposed_factors { shape.iter().rev().copied().collect() } else { shape.to_vec() }
    }

    /// With its component, and with dots around its indices, so that the layers of all blocks look alike.
    pub(super) fn shown_path(&self) -> String {
        let is_index = |part: &str| part.parse::<usize>().is_ok();
        let parts = Vec::from_iter(self.path.split('_'));
        let joints = parts.windows(2).map(|pair| if pair.iter().any(|part| is_index(part)) { "." } else { "_" });
        let dotted = String::from_iter(parts.iter().zip(joints.chain([""])).flat_map(|(part, joint)| [*part, joint]));
        let path = if self.path.contains('.') { &self.path } else { &dotted };
        match self.component {
            Component::Only => path.clone(),
            Component::Denoiser => format!("denoiser.{path}"),
            Component::TextEncoder(number) => format!("text_encoder_{number}.{path}"),
        }
    }

    pub(super) fn rank(&self, file: &TensorFile) -> usize {
        self.dims(Slot::A, file).first().copied().unwrap_or(0)
    }
}
