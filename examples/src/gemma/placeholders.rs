//! The tokens that hold the place of an image, a video or audio.

use candle_core::Tensor;
use lora_core::Result;

use crate::settings::Settings;

#[derive(Debug, Clone)]
pub(super) struct Placeholders {
    pub(super) image: u32,
    /// Those for which transformers looks up `stand_in`. That shows in Gemma 4's inputs to each block.
    hidden: Vec<u32>,
    stand_in: u32,
}

impl Placeholders {
    pub(super) fn read(settings: Settings, vocab_size: usize) -> Result<Self> {
        let id = |key, usual: u32| settings.0.setting(key).map(|stated| stated.unwrap_or(usual));
        Ok(match settings.0.model_type() {
            Some("gemma3") => {
                let image = id("image_token_index", id("image_token_id", 262_144)?)?;
                Self { image, hidden: Vec::from_iter((image as usize >= vocab_size).then_some(image)), stand_in: 0 }
            }
            Some("gemma4" | "gemma4_unified") => {
                let image = id("image_token_id", 258_880)?;
                let hidden = vec![image, id("video_token_id", 258_884)?, id("audio_token_id", 258_881)?];
                Self { image, hidden, stand_in: id("text_config.pad_token_id", 0)? }
            }
            _ => Self { image: u32::MAX, hidden: Vec::new(), stand_in: 0 },
        })
    }

    pub(super) fn replaced(&self, ids: &Tensor) -> candle_core::Result<Tensor> {
        self.hidden.iter().try_fold(ids.clone(), |ids, &hidden| {
            let stand_in =
                Tensor::new(self.stand_in, ids.device())?.to_dtype(ids.dtype())?.broadcast_as(ids.shape())?;
            ids.eq(hidden)?.where_cond(&stand_in, &ids)
        })
    }
}
