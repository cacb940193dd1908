//! Updates, batches and seeds.

use std::cell::RefCell;

use candle_core::{Module, Tensor};
use lora_core::prelude::*;
use lora_core::train::{Examples, Loss, Schedule, Trainer};
use lora_tests::{fixture, values};
use serde_json::Value;

use crate::toy::*;

#[test]
fn follows_torch_and_transformers_step_for_step() {
    let cases: Vec<Value> = serde_json::from_slice(&std::fs::read(fixture("trainer/steps.json")).unwrap()).unwrap();
    assert_eq!(cases.len(), 4);
    for case in cases {
        let schedule = match case["schedule"].as_str().unwrap() {
            "constant" => Schedule::Constant,
            "linear" => Schedule::Linear,
            _ => Schedule::Cosine,
        };
        let number = |key: &str| case[key].as_f64().unwrap();
        let trainer = Trainer::new().lr(0.02).schedule(schedule).warmup(number("warmup") as usize);
        let trainer = trainer.weight_decay(number("weight_decay")).clip(number("clip"));
        let mut model = toy(None);
        let steps = train(&trainer.batch_size(4).steps(8).shuffle(false), &mut model);

        assert_eq!(steps.len(), 8);
        for (step, torch) in steps.iter().zip(case["steps"].as_array().unwrap()) {
            assert!((step.lr() - torch["lr"].as_f64().unwrap()).abs() < 1e-15, "{step:?} {torch}");
            assert!((step.loss() - torch["loss"].as_f64().unwrap()).abs() < 1e-5, "{step:?} {torch}");
            assert!((step.grad_norm() - torch["grad_norm"].as_f64().unwrap()).abs() < 1e-5, "{step:?} {torch}");
        }
        assert_near(&weights(&model), &serde_json::from_value::<Vec<f32>>(case["weights"].clone()).unwrap(), 1e-6);
    }
}

#[test]
fn accumulation_gives_the_update_of_one_large_batch() {
    // Example n counts n + 1 times, as a record of that many supervised tokens would.
    let uneven = Examples::new(EXAMPLES, |model, indices| {
        let rows: Vec<usize> = indices.iter().flat_map(|&index| vec![index; index + 1]).collect();
        Ok(Loss::mean_over(loss(model, &rows)?, rows.len()))
    });
    let run = |batch_size, grad_accum| {
        let (mut model, mut seen) = (toy(None), Vec::new());
        let trainer = Trainer::new().lr(0.02).epochs(2).batch_size(batch_size).grad_accum(grad_accum);
        let log =
            |it: &lora_core::train::Step| seen.extend([it.loss() as f32, it.grad_norm() as f32, it.tokens() as f32]);
        trainer.train(&mut model, &uneven, log).unwrap();
        [weights(&model), seen].concat()
    };
    assert_near(&run(2, 3), &run(6, 1), 1e-5);
    assert_near(&run(1, 6), &run(6, 1), 1e-5);
}

fn batches_of(trainer: Trainer) -> Vec<Vec<usize>> {
    let seen = RefCell::new(Vec::new());
    let examples = Examples::new(EXAMPLES, |model, indices| {
        seen.borrow_mut().push(indices.to_vec());
        loss(model, indices)
    });
    trainer.batch_size(4).no_gradient_check(true).train(&mut toy(None), &examples, |_| ()).unwrap();
    seen.take()
}

#[test]
fn steps_override_epochs_and_run_no_extra_pass() {
    let expected = [vec![0, 1, 2, 3], vec![4, 5, 6, 7], vec![8, 9], vec![0, 1, 2, 3]];
    assert_eq!(batches_of(Trainer::new().shuffle(false).epochs(9).steps(4)), expected);
}

#[test]
fn each_epoch_takes_every_example_once_in_a_new_order() {
    let order = batches_of(Trainer::new().epochs(2)).concat();
    for epoch in order.chunks(EXAMPLES) {
        assert!((0..EXAMPLES).all(|index| epoch.contains(&index)), "{order:?}");
    }
    assert_ne!(order[..EXAMPLES], order[EXAMPLES..]);
    assert_ne!(order, batches_of(Trainer::new().epochs(2).seed(1)).concat());
}

#[test]
fn small_data_is_repeated_by_default() {
    assert_eq!(batches_of(Trainer::new()).len(), 5 * 3);
    let many = Examples::new(60, |model, _| loss(model, &[0]));
    assert_eq!(Trainer::new().batch_size(1).train(&mut toy(None), &many, |_| ()).unwrap().steps(), 120);
}

#[test]
fn the_seed_fixes_dropout_and_each_step_has_its_own_mask() {
    let losses = |seed| {
        let (mut model, trainer) = (toy(Some(0.5)), Trainer::new().lr(0.0).shuffle(false).batch_size(EXAMPLES));
        let steps = train(&trainer.steps(2).seed(seed), &mut model);
        let without_dropout = values(&loss(&toy(None), &[0, 1]).unwrap());
        assert_eq!(values(&loss(&model, &[0, 1]).unwrap()), without_dropout);
        [steps[0].loss(), steps[1].loss()]
    };
    assert_eq!(losses(1), losses(1));
    assert_ne!(losses(1), losses(2));
    assert_ne!(losses(1)[0], losses(1)[1]);
}

#[test]
fn own_batches_are_taken_whole_by_a_model_behind_dyn() {
    let (mut model, batches) = (toy(None), [vec![0, 1, 2], vec![3]]);
    let twin = model.clone();
    let examples = Examples::batches(&batches, |_: &(dyn LoraModel + 'static), rows: &Vec<usize>| loss(&twin, rows));
    let (expected, mut losses) = (batches.clone().map(|rows| values(&loss(&twin, &rows).unwrap())[0]), Vec::new());
    let trainer = Trainer::new().lr(0.0).shuffle(false).epochs(1);
    trainer.train(&mut model as &mut dyn LoraModel, &examples, |step| losses.push(step.loss() as f32)).unwrap();
    assert_eq!(losses, expected);
}

#[test]
fn refuses_to_start_when_a_tensor_gets_no_gradient() {
    let cut = Examples::new(1, |model: &Toy, _| {
        // candle's fused softmax has no backward pass.
        let hidden = candle_nn::ops::softmax_last_dim(&model[0].forward(&pattern(&[2, 4], 0))?)?;
        model[1].forward(&hidden)?.sqr()?.mean_all()
    });
    let (mut model, folder) = (toy(None), tempfile::tempdir().unwrap());
    let (before, out) = (weights(&model), folder.path().join("out"));
    let trainer = Trainer::new().weight_decay(0.5).save_every(1).out(&out);
    let error = trainer.train(&mut model, &cut, |_| panic!("no step may finish")).unwrap_err();
    assert_mentions(&error.to_string(), &["2 of 4 trainable tensors", "0.lora_A", "replace_layer_fields"]);
    assert_eq!(weights(&model), before);
    assert!(!out.exists());

    let trainer = trainer.allow_missing_gradients(true);
    assert_mentions(&trainer.train(&mut model, &cut, |_| ()).unwrap_err().to_string(), &["lies after 0,"]);

    // As in torch, a tensor with no gradient is not even decayed.
    trainer.no_gradient_check(true).train(&mut model, &cut, |_| ()).unwrap();
    assert_eq!(weights(&model)[..18], before[..18]);
    assert_ne!(weights(&model)[18..], before[18..]);
}

#[test]
fn a_batch_that_counts_for_nothing_changes_nothing() {
    let examples = Examples::new(2, |model, indices| match indices[0] {
        0 => Ok(Loss::mean_over((loss(model, indices)? * f64::NAN)?, 0)),
        _ => loss(model, indices).map(Loss::from),
    });
    let (mut with, mut without) = (toy(None), toy(None));
    Trainer::new().batch_size(1).grad_accum(2).train(&mut with, &examples, |_| ()).unwrap();
    Trainer::new().train(&mut without, &Examples::new(1, |model, _| loss(model, &[1])), |_| ()).unwrap();
    assert_eq!(weights(&with), weights(&without));
}

#[test]
fn a_deep_graph_does_not_overflow_the_stack() {
    let deep =
        Examples::new(1, |model, indices| (0..200_000).try_fold(loss(model, indices)?, |it: Tensor, _| it + 0.0));
    let (mut model, mut shallow) = (toy(None), toy(None));
    let trainer = Trainer::new().steps(1);
    trainer.train(&mut model, &deep, |_| ()).unwrap();
    trainer.train(&mut shallow, &Examples::new(1, loss), |_| ()).unwrap();
    assert_eq!(weights(&model), weights(&shallow));
}

#[test]
fn wrong_settings_are_named() {
    let message = |trainer: Trainer| trainer.train(&mut toy(None), &examples(), |_| ()).unwrap_err().to_string();
    assert_mentions(&message(Trainer::new().lr(f64::NAN)), &["lr is NaN"]);
    assert_mentions(&message(Trainer::new().clip(-1.0)), &["clip is -1"]);
    assert_mentions(&message(Trainer::new().grad_accum(0)), &["grad-accum is 0"]);
    assert_mentions(&message(Trainer::new().keep_best(true)), &["keep-best", "train_with_eval"]);
    assert_mentions(&message(Trainer::new().resume(true)), &["resume needs a folder"]);

    let fails = |model: &mut Toy, examples| Trainer::new().train(model, &examples, |_| ()).unwrap_err().to_string();
    assert_mentions(&fails(&mut Vec::new(), examples()), &["inject"]);
    assert_mentions(&fails(&mut toy(None), Examples::new(0, loss)), &["no examples"]);
    assert_mentions(&fails(&mut toy(None), Examples::new(1, |_, _| Ok(pattern(&[2], 0)))), &["shape [2]", "mean_all"]);
}
