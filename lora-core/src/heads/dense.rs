//! sentence-transformers' `Dense` module, which follows the pooling. It stays frozen.

use candle_core::{DType, Tensor};
use serde_json::Value;

use crate::checkpoint::{Checkpoint, TensorFile};
use crate::error::Result;
use crate::ops;
use crate::terminal::quoted;

pub(super) const WEIGHT_FILES: [&str; 2] = ["model.safetensors", "pytorch_model.bin"];

#[derive(Debug, Clone)]
pub(crate) struct Dense {
    weight: Tensor,
    bias: Option<Tensor>,
    activation: fn(&Tensor) -> candle_core::Result<Tensor>,
}

impl Dense {
    /// The module in this `folder` of the checkpoint.
    pub(super) fn read(checkpoint: &Checkpoint, folder: &str) -> Result<Self> {
        let refusal = |why: String| checkpoint.error(format!("its module {} {why}", quoted(folder)));
        let missing = || refusal("lacks its config or its weights; copy that folder too".to_owned());
        let config = checkpoint.json(&format!("{folder}/config.json"))?.ok_or_else(missing)?;
        let activation: fn(&Tensor) -> _ =
            match config["activation_function"].as_str().and_then(|it| it.rsplit('.').next()) {
                None | Some("Tanh") => Tensor::tanh,
                Some("Identity") => |x| Ok(x.clone()),
                Some("ReLU") => Tensor::relu,
                Some("GELU") => |x| ops::activate(x, candle_nn::Activation::Gelu),
                Some(other) => {
                    return Err(refusal(format!("has the activation {}, which is not supported", quoted(other))));
                }
            };
        let is_on_vectors = |name: &Value| name.is_null() || *name == "sentence_embedding";
        if config["use_residual"] == true
            || !is_on_vectors(&config["module_input_name"])
            || !is_on_vectors(&config["module_output_name"])
        {
            return Err(refusal("has a residual, or is not for whole texts, which is not supported".to_owned()));
        }
        let file = WEIGHT_FILES.iter().find_map(|name| checkpoint.file(&format!("{folder}/{name}")).transpose());
        let file = TensorFile::open(&file.ok_or_else(missing)??)?;
        let read = |name| Ok::<_, crate::error::Error>(file.read(name)?.to_dtype(DType::F32)?);
        let bias = (config["bias"] != false).then(|| read("linear.bias")).transpose()?;
        Ok(Self { weight: read("linear.weight")?, bias, activation })
    }

    pub(crate) fn forward(&self, vectors: &Tensor) -> Result<Tensor> {
        let bias = self.bias.as_ref().map(|bias| bias.to_device(vectors.device())).transpose()?;
        Ok((self.activation)(&ops::linear(vectors, &self.weight.to_device(vectors.device())?, bias.as_ref())?)?)
    }
}
