//! Whether a model can learn to write the token that ends its answers.

use std::collections::BTreeSet;

use candle_core::{DType, Tensor};

use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::layers::Part;
use crate::model::layers;
use crate::network::{Model, Task};
use crate::ops::dense;
use crate::tokenizer::Tokenizer;

const ROWS_AT_ONCE: usize = 2048;
/// A cosine. SmolLM2-135M's `<|im_end|>` has 1.000 to the unused rows, and 0.991 after instruction tuning.
const ALIKE: f32 = 0.999;

/// The stop tokens among the `last` ones of some answers, whose rows of the head neither the base nor an adapter trains.
pub(in crate::tasks) fn untrained_end_tokens(
    model: &Model,
    checkpoint: &Checkpoint,
    mut last: BTreeSet<u32>,
    in_chat: bool,
) -> Result<Vec<u32>> {
    let Task::CausalLm(decoder) = model.task() else { return Ok(Vec::new()) };
    let tokenizer = Tokenizer::required(checkpoint)?;
    let (head, layers) = (decoder.head().weight(), layers(model)?);
    let is_trained = |id: &u32| {
        let trains = |part: &Part| {
            part.update.is_some() || part.role.trains_weight || part.role.token_ids(&part.adapter.config).contains(id)
        };
        layers.iter().filter(|named| named.head).any(|named| named.layer.active_parts().any(trains))
    };
    let mut found = Vec::new();
    for id in tokenizer.stop_tokens(in_chat)?.into_iter().filter(|id| last.remove(id) && !is_trained(id)) {
        found.extend(is_untrained(head, id as usize)?.then_some(id));
    }
    Ok(found)
}

/// A row that training never reached is zero, or the same as the other unused rows, all having been pushed one way.
/// No hidden state can then give it a higher logit than theirs.
fn is_untrained(head: &Tensor, id: usize) -> Result<bool> {
    let row = dense(&head.narrow(0, id, 1)?, DType::F32)?;
    let norm = row.sqr()?.sum_all()?.to_scalar::<f32>()?.sqrt();
    let (rows, mut alike) = (head.dim(0)?, 0);
    for start in (0..rows).step_by(ROWS_AT_ONCE) {
        let others = dense(&head.narrow(0, start, ROWS_AT_ONCE.min(rows - start))?, DType::F32)?;
        let products = others.matmul(&row.t()?)?.flatten_all()?.to_vec1::<f32>()?;
        let squares = others.sqr()?.sum(1)?.to_vec1::<f32>()?;
        alike +=
            products.iter().zip(squares).filter(|&(&product, square)| product > ALIKE * norm * square.sqrt()).count();
    }
    Ok(norm < 1e-8 || alike > 1)
}
