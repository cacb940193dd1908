//! What a model must do for the trainer and the command to use it.

mod cache;
mod conformance;
mod confusion;
mod gguf;
mod image_pass;
mod loss;
mod model;
mod pass;
mod traits;
mod vision;

pub(crate) use self::cache::SequenceCache;
pub(crate) use self::conformance::{any_tokens, check_obeys_pass};
pub use self::confusion::{ClassScore, Confusion};
pub(crate) use self::gguf::GgufSetting;
pub use self::gguf::{GgufLayer, GgufLayout};
pub(crate) use self::loss::{ACCURACY, Classified, F1, MARGIN};
pub use self::loss::{Loss, Metrics, Scores};
pub use self::model::Model;
pub(crate) use self::model::{Facts, Network};
pub use self::pass::Pass;
pub use self::traits::{CausalLm, EncoderDecoder, ImageClassifier, Task, TextClassifier, TokenEncoder};
pub(crate) use self::vision::{FeatureCache, ImageTokens, TileKey};
pub use self::vision::{Filter, ImageLayout, ImageSpan, Pixels, Vision};
