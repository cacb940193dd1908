//! Held-out scores, and what a run does about them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{Device, Tensor};
use lora_core::train::{self, Ending, Examples, Loss, Schedule, Trainer};
use lora_tests::values;

use crate::toy::*;

#[test]
fn the_score_is_the_mean_over_all_examples_whatever_the_batch_size() {
    let model = toy(None);
    let whole = values(&loss(&model, &Vec::from_iter(0..EXAMPLES)).unwrap())[0];
    let judged = Examples::new(EXAMPLES, |model, indices| {
        Ok(Loss::from(loss(model, indices)?).correct(indices.iter().filter(|&&index| index < 3).count()))
    });
    for batch_size in [1, 3, 64] {
        let score = train::evaluate(&model, &judged, batch_size).unwrap();
        assert_near(&[score.loss() as f32], &[whole], 1e-6);
        assert_eq!((score.count(), score.accuracy()), (EXAMPLES, Some(0.3)));
    }
    assert_eq!(train::evaluate(&model, &examples(), 4).unwrap().accuracy(), None);
}

#[test]
fn scores_before_training_on_schedule_and_at_the_end_without_dropout() {
    for (trainer, expected) in [(Trainer::new(), vec![3, 6, 7]), (Trainer::new().eval_every(2), vec![2, 4, 6, 7])] {
        let (mut model, mut scored, trainer) = (toy(Some(0.3)), Vec::new(), trainer.lr(0.02).batch_size(4).steps(7));
        let before = train::evaluate(&model, &examples(), 4).unwrap().loss();
        let on_step = |step: &train::Step| scored.extend(step.eval_loss().map(|_| step.number()));
        let report = trainer.train_with_eval(&mut model, &examples(), &examples(), on_step).unwrap();
        assert_eq!(scored, expected);
        assert_eq!(report.initial_eval_loss(), Some(before));
        assert_eq!(report.eval_loss(), Some(train::evaluate(&model, &examples(), 4).unwrap().loss()));

        let mut unscored = toy(Some(0.3));
        train(&Trainer::new().lr(0.02).batch_size(4).steps(7), &mut unscored);
        assert_eq!(weights(&model), weights(&unscored));
    }
}

fn constant() -> Trainer {
    Trainer::new().lr(0.02).schedule(Schedule::Constant)
}

/// Held-out data whose loss is the distance from the weights after step 3, so that this step is the best.
fn best_at_step_three() -> (Vec<f32>, Examples<'static, Toy>) {
    let mut model = toy(None);
    train(&constant().steps(3), &mut model);
    let best = weights(&model);
    let held_out = Examples::new(1, move |now: &Toy, _| {
        let distance: f32 = weights(now).iter().zip(weights(&model)).map(|(now, best)| (now - best).abs()).sum();
        Tensor::new(distance, &Device::Cpu)
    });
    (best, held_out)
}

#[test]
fn patience_stops_early_and_the_best_adapter_is_kept() {
    let ((best, held_out), out, mut model) = (best_at_step_three(), tempfile::tempdir().unwrap(), toy(None));
    let trainer = constant().steps(20).eval_every(1).keep_best(true).patience(2).out(&out);
    let report = trainer.train_with_eval(&mut model, &examples(), &held_out, |_| ()).unwrap();
    assert_eq!((report.ending(), report.steps(), report.best()), (Ending::OutOfPatience, 5, Some((3, 0.0))));
    assert_eq!(weights(&model), best);
    assert_eq!(saved_weights(out.path()), best);
}

#[test]
fn the_best_adapter_and_the_patience_survive_a_resume() {
    let ((best, held_out), out) = (best_at_step_three(), tempfile::tempdir().unwrap());
    let trainer = constant().steps(20).eval_every(1).keep_best(true).patience(3).out(&out).resume(true);
    let flag = Arc::new(AtomicBool::new(false));
    let stop = |step: &train::Step| flag.store(step.number() == 4, Ordering::SeqCst);
    trainer.clone().stop_flag(flag.clone()).train_with_eval(&mut toy(None), &examples(), &held_out, stop).unwrap();
    assert_eq!(saved_weights(out.path()), best);

    let (mut model, mut losses) = (toy(None), Vec::new());
    let report = trainer.train_with_eval(&mut model, &examples(), &held_out, |step| losses.push(step.loss())).unwrap();
    assert_eq!((report.ending(), report.steps()), (Ending::OutOfPatience, 6));
    assert_eq!(losses, train(&constant().steps(6), &mut toy(None))[4..].iter().map(|it| it.loss()).collect::<Vec<_>>());
    assert_eq!(weights(&model), best);
}
