//! A batch whose records start alike, against the same records one at a time.

use candle_core::{Device, Tensor};
use lora_core::Model;
use lora_core::data::{DataOptions, Dataset};
use lora_core::prelude::*;
use lora_tests::{relative_error, values};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use crate::support::*;

/// Each record leaves an earlier one at some point, which may be its end, and is supervised from some point.
fn records() -> impl Strategy<Value = String> {
    let branch = (any::<Index>(), any::<Index>(), prop::collection::vec(3..6i64, 0..9), any::<Index>());
    prop::collection::vec(branch, 2..7).prop_map(|branches| {
        let (mut all, mut text) = (vec![vec![9, 8, 7, 6, 5, 4, 3, 9]], String::new());
        for (parent, cut, own, first_target) in branches {
            let parent = parent.get(&all);
            let ids = [&parent[..2 + cut.index(parent.len() - 1)], &own].concat();
            let ignored = 1 + first_target.index(ids.len() - 1);
            let labels = [&vec![-100; ignored], &ids[ignored..]].concat();
            text += &format!("{}\n", json!({ "input_ids": ids, "labels": labels }));
            all.push(ids);
        }
        text
    })
}

fn gradient(model: &Model, loss: &Tensor) -> Tensor {
    let store = loss.backward().unwrap();
    let of_vars = model.trainable_vars().into_iter().flat_map(|var| values(store.get(&var).unwrap()));
    Tensor::from_iter(of_vars, &Device::Cpu).unwrap()
}

proptest! {
    #![proptest_config(Config { cases: 36, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    /// Mistral's window is shorter than the records, and GPT-2 has a table of positions.
    #[test]
    fn sharing_changes_neither_the_loss_nor_the_gradients(text in records(), name in select(&DECODERS[..]), checkpointing: bool) {
        let model = adapted(name, &format!("{name}-dora"));
        prop_assert!(decoder(&model).shares_starts());
        let data = Dataset::from_text("tree.jsonl", &text, &model, &checkpoint(name), &DataOptions::default())?;
        let (all, targets) = (Vec::from_iter(0..data.len()), data.stats().supervised() as f64);
        let shared = data.loss(&model, &all, checkpointing)?.mean().clone();
        let mut apart = shared.zeros_like()?;
        for index in all {
            apart = (apart + data.loss(&model, &[index], false)?.mean() * (data.supervised(index) as f64 / targets))?;
        }
        prop_assert!(relative_error(&shared, &apart) < 1e-6);
        prop_assert!(relative_error(&gradient(&model, &shared), &gradient(&model, &apart)) < 2e-5);
    }
}
