//! The output folder: saving, resuming, overwriting and diverging.

use std::cell::Cell;
use std::fs;

use lora_core::prelude::*;
use lora_core::train::{Ending, Examples, Schedule, Trainer};

use crate::command::{files, metrics};
use crate::toy::*;

fn trainer() -> Trainer {
    Trainer::new().lr(0.02).schedule(Schedule::Cosine).warmup(2).weight_decay(0.1).batch_size(2).grad_accum(2).steps(8)
}

#[test]
fn a_run_resumed_after_every_step_ends_with_the_same_bytes() {
    let (whole, broken) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    train(&trainer().out(&whole), &mut toy(Some(0.3)));
    for last in 1..=8 {
        let report = train_until(last, &trainer().out(&broken).resume(true), &mut toy(Some(0.3)));
        assert_eq!(
            (report.steps(), report.ending()),
            (last, if last < 8 { Ending::Interrupted } else { Ending::Finished })
        );
    }
    assert_eq!(metrics(broken.path(), "step"), [1., 2., 3., 4., 5., 6., 7., 8.]);
    assert_eq!(metrics(broken.path(), "loss"), metrics(whole.path(), "loss"));
    for name in ["adapter_model.safetensors", "resume.state", "loss.svg"] {
        assert!(fs::read(broken.path().join(name)).unwrap() == fs::read(whole.path().join(name)).unwrap(), "{name}");
    }
}

#[test]
fn steps_after_the_last_save_are_logged_once() {
    let (out, calls) = (tempfile::tempdir().unwrap(), Cell::new(0));
    let failing = Examples::new(EXAMPLES, |model, indices| match calls.replace(calls.get() + 1) {
        5 => panic!("the power went"),
        _ => loss(model, indices),
    });
    let trainer = Trainer::new().steps(7).save_every(3).no_gradient_check(true).out(&out).resume(true);
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| trainer.train(&mut toy(None), &failing, |_| ())))
        .unwrap_err();
    let log = out.path().join("metrics.jsonl");
    fs::write(&log, fs::read_to_string(&log).unwrap() + "{\"step\":6,\"lo").unwrap();

    assert_eq!(train(&trainer, &mut toy(None))[0].number(), 4);
    assert_eq!(metrics(out.path(), "step"), [1., 2., 3., 4., 5., 6., 7.]);
}

#[test]
fn repeating_a_finished_run_changes_nothing_and_gives_its_adapter() {
    let (out, mut first, mut second) = (tempfile::tempdir().unwrap(), toy(None), toy(None));
    let trainer = trainer().out(&out).resume(true);
    train(&trainer, &mut first);
    let before = files(out.path());
    assert!(train(&trainer, &mut second).is_empty());
    assert_eq!(weights(&second), weights(&first));
    assert!(files(out.path()) == before);
}

#[test]
fn a_run_at_a_constant_rate_can_be_extended() {
    let (out, mut extended, mut whole) = (tempfile::tempdir().unwrap(), toy(Some(0.2)), toy(Some(0.2)));
    let constant = trainer().schedule(Schedule::Constant);
    train(&constant.clone().steps(3).out(&out), &mut toy(Some(0.2)));
    train(&constant.clone().out(&out).resume(true), &mut extended);
    train(&constant, &mut whole);
    assert_eq!(weights(&extended), weights(&whole));

    let shorter = constant.steps(5).out(&out).resume(true).train(&mut toy(Some(0.2)), &examples(), |_| ());
    assert_mentions(&shorter.unwrap_err().to_string(), &["taken 8 steps", "only 5"]);
}

#[test]
fn resuming_with_other_settings_or_data_names_the_difference() {
    let out = tempfile::tempdir().unwrap();
    let same = || trainer().out(&out).resume(true).setting("base", "one");
    train_until(3, &same(), &mut toy(None));
    let before = files(out.path());
    let refused = |trainer: Trainer, mut model: Toy, examples, expected: &str| {
        let untouched = weights(&model);
        assert_mentions(&trainer.train(&mut model, &examples, |_| ()).unwrap_err().to_string(), &[expected]);
        assert_eq!(weights(&model), untouched);
    };
    refused(same().lr(0.5), toy(None), examples(), "lr was 0.02 and is now 0.5");
    refused(same().seed(1), toy(None), examples(), "seed was 0 and is now 1");
    refused(same().steps(9), toy(None), examples(), "steps was 8 and is now 9");
    refused(same().setting("base", "two"), toy(None), examples(), "base was one and is now two");
    refused(same(), toy(Some(0.5)), examples(), "dropout was 0.0 and is now 0.5");
    refused(same(), toy(None), Examples::new(9, loss), "the data was 10 examples and is now 9");
    refused(same(), toy(None), examples().fingerprint("abc"), "fingerprint abc");
    refused(same(), toy(None)[..1].to_vec(), examples(), "the checksum of the base model's weights was");
    let mut fewer = toy(None);
    fewer.remove_adapter("default").unwrap();
    fewer.inject(&LoraConfig::new(2, 3.0, None).targets(["0"])).unwrap();
    refused(same(), fewer, examples(), "4 tensors and the model now has 2");
    assert!(files(out.path()) == before);
}

#[test]
fn a_used_folder_needs_overwrite_which_spares_other_files() {
    let out = tempfile::tempdir().unwrap();
    fs::create_dir(out.path().join("notes")).unwrap();
    let own = ["notes/plan.txt", "README.md", "model.safetensors"].map(|name| out.path().join(name));
    own.iter().for_each(|path| fs::write(path, "mine").unwrap());
    train(&trainer().out(&out), &mut toy(None));
    let before = files(out.path());

    let error = trainer().out(&out).train(&mut toy(None), &examples(), |_| ()).unwrap_err();
    assert_mentions(&error.to_string(), &["`resume`", "`overwrite`"]);
    let overwriting = trainer().steps(2).out(&out).overwrite(true);
    overwriting.train(&mut toy(None), &Examples::new(1, |model, _| loss(model, &[99])), |_| ()).unwrap_err();
    assert!(files(out.path()) == before);

    let mut model = toy(None);
    train(&overwriting, &mut model);
    assert_eq!(metrics(out.path(), "step"), [1., 2.]);
    assert_eq!(saved_weights(out.path()), weights(&model));
    own.iter().for_each(|path| assert_eq!(fs::read_to_string(path).unwrap(), "mine"));
}

#[cfg(unix)]
#[test]
fn two_runs_cannot_write_one_folder_at_once() {
    let (out, mut messages) = (tempfile::tempdir().unwrap(), Vec::new());
    let trainer = trainer().steps(1).out(&out).resume(true);
    let second = |_: &_| messages.push(trainer.train(&mut toy(None), &examples(), |_| ()).unwrap_err().to_string());
    trainer.train(&mut toy(None), &examples(), second).unwrap();
    assert_mentions(&messages[0], &["another run is writing"]);
}

#[test]
fn a_batch_with_no_finite_loss_stops_the_run_and_the_steps_before_it_are_saved() {
    let (out, mut expected) = (tempfile::tempdir().unwrap(), toy(None));
    let poisoned = Examples::new(EXAMPLES, |model, it| loss(model, it)? * if it[0] == 4 { f64::NAN } else { 1.0 });
    let trainer = Trainer::new().schedule(Schedule::Constant).batch_size(1).shuffle(false);
    let error = trainer.clone().out(&out).train(&mut toy(None), &poisoned, |_| ()).unwrap_err();
    assert_mentions(&error.to_string(), &["the loss is not finite", "at step 5", "after step 4"]);
    train(&trainer.steps(4), &mut expected);
    assert_eq!(saved_weights(out.path()), weights(&expected));
    assert_eq!(metrics(out.path(), "step"), [1., 2., 3., 4.]);
}

#[test]
fn ruined_weights_never_replace_a_good_save() {
    for steps in [1, 5] {
        let out = tempfile::tempdir().unwrap();
        let trainer = Trainer::new().lr(1e38).steps(steps).save_every(1).out(&out);
        let error = trainer.train(&mut toy(None), &examples(), |_| ()).unwrap_err();
        assert_mentions(&error.to_string(), &["not finite", "after step 0", "`lr`"]);
        assert_eq!(saved_weights(out.path()), weights(&toy(None)));
    }
}

#[test]
fn the_plot_draws_each_score_and_stays_small() {
    let plot = |steps| {
        let out = tempfile::tempdir().unwrap();
        let trainer = Trainer::new().steps(steps).eval_every(1000).out(&out);
        let one = Examples::new(1, loss);
        let report = trainer.train_with_eval(&mut toy(None), &one, &one, |_| ()).unwrap();
        let svg = fs::read_to_string(out.path().join("loss.svg")).unwrap();
        assert!(!svg.contains("NaN") && !svg.contains("inf") && svg.len() < 30_000, "{svg}");
        assert_mentions(
            &svg,
            &[&format!("held out {:.3}", report.eval_loss().or(report.initial_eval_loss()).unwrap())],
        );
        svg.matches("r=\"3.5\" fill=\"#ea580c\"").count()
    };
    assert_eq!([plot(0), plot(1), plot(1500)], [1, 2, 3]);
}

#[test]
fn divergence_keeps_the_adapter_from_before_the_ruinous_update() {
    let trainer = Trainer::new().schedule(Schedule::Constant).steps(9);
    let after = |steps| {
        let mut model = toy(None);
        train(&trainer.clone().steps(steps), &mut model);
        weights(&model)
    };
    let (good, ruined) = (after(3), after(4));
    let fragile =
        Examples::new(EXAMPLES, |it, rows| loss(it, rows)? * if weights(it) == ruined { f64::NAN } else { 1.0 });
    for (examples, held_out) in [(&fragile, &examples()), (&examples(), &fragile)] {
        let out = tempfile::tempdir().unwrap();
        let error = trainer.clone().out(&out).train_with_eval(&mut toy(None), examples, held_out, |_| ()).unwrap_err();
        assert_mentions(&error.to_string(), &["not finite", "last good adapter, after step 3"]);
        assert_eq!(saved_weights(out.path()), good);
    }
}

#[test]
fn resuming_spares_an_adapter_with_no_state_unless_its_first_save_was_cut_short() {
    let out = tempfile::tempdir().unwrap();
    train(&trainer().out(&out), &mut toy(None));
    fs::remove_file(out.path().join("resume.state")).unwrap();
    let (before, resuming) = (files(out.path()), trainer().out(&out).resume(true));
    let error = resuming.train(&mut toy(None), &examples(), |_| ()).unwrap_err();
    assert_mentions(&error.to_string(), &["no resume.state", "`overwrite`"]);
    assert!(files(out.path()) == before);

    // A folder in the plot's place fails the save between the adapter and the state.
    let (out, mut model) = (tempfile::tempdir().unwrap(), toy(None));
    let (plot, resuming) = (out.path().join("loss.svg"), resuming.out(&out));
    resuming.train(&mut toy(None), &examples(), |_| fs::create_dir_all(&plot).unwrap()).unwrap_err();
    assert!(out.path().join("adapter_model.safetensors").exists());
    fs::remove_dir(plot).unwrap();
    train(&resuming, &mut model);
    assert_eq!(saved_weights(out.path()), weights(&model));
    assert!(!out.path().join("resume.pending").exists());
}
