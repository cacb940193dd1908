//! `checkpointed` against the plain graph.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use lora_core::BiasMode;
use lora_core::prelude::*;
use lora_tests::{assert_close, random};

use crate::common::*;

fn assert_same_gradients(left: (&impl LoraModel, Tensor), right: (&impl LoraModel, Tensor)) -> Result<()> {
    assert_close(&left.1, &right.1, 1e-6);
    let (left_gradients, right_gradients) = (left.1.backward()?, right.1.backward()?);
    for (ours, theirs) in left.0.trainable_vars().iter().zip(right.0.trainable_vars()) {
        assert_close(left_gradients.get(ours).unwrap(), right_gradients.get(&theirs).unwrap(), 1e-5);
    }
    Ok(())
}

#[test]
fn the_gradients_are_the_same_with_dropout_step_after_step() -> Result<()> {
    let dropping = LoraConfig::new(2, 5.0, Some(0.4));
    for config in [dropping.clone(), dropping.targets(["embed", "up"]).dora(true).bias(BiasMode::All)] {
        let (mut plain, mut saving) = (trained(&config, 1), trained(&config, 1));
        plain.set_training(true);
        saving.set_training(true);
        for _ in 0..3 {
            assert_same_gradients((&plain, plain.loss(false)?), (&saving, saving.loss(true)?))?;
        }
    }
    Ok(())
}

#[test]
fn a_shared_block_that_runs_twice_replays_each_of_its_masks() -> Result<()> {
    let shared = || {
        let mut block = Arc::new(trained(&LoraConfig::new(2, 5.0, Some(0.4)), 1).blocks.remove(1));
        block.set_training(true);
        block
    };
    let (plain, saving, x) = (shared(), shared(), random(&[4, WIDTH], 1));
    let run = |x: &Tensor| checkpointed(&saving, x, |block, x| block.forward(x));
    for _ in 0..2 {
        let expected = plain.forward(&plain.forward(&x)?)?.sqr()?.mean_all()?;
        assert_same_gradients((&plain, expected), (&saving, run(&run(&x)?)?.sqr()?.mean_all()?))?;
    }
    Ok(())
}

#[test]
fn a_blocks_activations_are_not_in_the_graph() -> Result<()> {
    let model = trained(&config(), 1);
    let wide = |checkpointing| -> Result<usize> {
        Ok(model.loss(checkpointing)?.sorted_nodes().iter().filter(|node| node.dims() == [2, 5, 12]).count())
    };
    assert!(wide(false)? >= 6);
    assert_eq!(wide(true)?, 0);
    Ok(())
}

#[test]
fn an_adapter_outside_the_block_still_gets_its_gradient() -> Result<()> {
    let (model, x) = (trained(&config(), 1), random(&[4, WIDTH], 1));
    let outside = model.blocks[1].clone();
    let saving = checkpointed(&model.blocks[0], &x, move |block, x| outside.forward(&block.forward(x)?))?;
    let plain = model.blocks[1].forward(&model.blocks[0].forward(&x)?)?;
    let used = &model.blocks[..2];
    assert_same_gradients((&used, plain.sqr()?.mean_all()?), (&used, saving.sqr()?.mean_all()?))
}

#[test]
fn a_block_that_cannot_be_replayed_is_an_error() -> Result<()> {
    let (model, x) = (trained(&config(), 1), random(&[16, WIDTH], 1));
    let y = checkpointed(&model.blocks[0], &x, |block, x| candle_nn::ops::dropout(&block.forward(x)?, 0.5))?;
    assert_fails(y.sum_all()?.backward(), &["another result", "candle's own dropout"]);
    Ok(())
}
