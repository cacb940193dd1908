//! No finished step is lost, and a run goes on only where it is the same run.

use std::cell::Cell;
use std::fs;

use lora_core::prelude::*;
use lora_core::train::{Examples, Trainer};
use lora_tests::fixture;
use serde_json::json;

use crate::command::{LORA, Outcome, Workspace, metrics};
use crate::toy::*;

#[test]
fn any_error_saves_the_finished_steps() {
    for fails_in_scoring in [false, true] {
        let (out, calls, mut whole) = (tempfile::tempdir().unwrap(), Cell::new(0), toy(None));
        let failing = Examples::new(EXAMPLES, |model, indices| match calls.replace(calls.get() + 1) {
            5 => candle_core::bail!("an image has gone"),
            _ => loss(model, indices),
        });
        let trainer = Trainer::new().steps(7).batch_size(EXAMPLES).no_gradient_check(true);
        let (sound, saving) = (examples(), trainer.clone().out(&out).resume(true));
        let (first, second) = if fails_in_scoring { (&sound, &failing) } else { (&failing, &sound) };
        assert_mentions(
            &saving.train_with_eval(&mut toy(None), first, second, |_| ()).unwrap_err().to_string(),
            &["has gone"],
        );

        let mut steps = Vec::new();
        saving.train_with_eval(&mut toy(None), &sound, &sound, |step| steps.push(step.number())).unwrap();
        train(&trainer, &mut whole);
        // A step is reported once it has its score.
        let unreported = if fails_in_scoring { vec![5, 6, 7] } else { vec![6, 7] };
        assert_eq!((steps, saved_weights(out.path())), (unreported, weights(&whole)));
        assert_eq!(metrics(out.path(), "eval_loss").len(), 7);
        assert_eq!(metrics(out.path(), "step"), [1., 2., 3., 4., 5., 6., 7.]);
    }
}

#[test]
fn a_folder_that_is_removed_is_made_again_with_all_its_metrics() {
    let (parent, mut model) = (tempfile::tempdir().unwrap(), toy(None));
    let out = parent.path().join("out");
    let remove =
        |step: &lora_core::train::Step| [2, 4].contains(&step.number()).then(|| fs::remove_dir_all(&out).unwrap());
    Trainer::new().steps(4).out(&out).train(&mut model, &examples(), |step| _ = remove(step)).unwrap();
    assert_eq!((metrics(&out, "step"), saved_weights(&out)), (vec![1., 2., 3., 4.], weights(&model)));
}

#[cfg(target_os = "linux")]
#[test]
fn a_folder_that_cannot_take_the_run_is_refused_before_the_first_step() {
    let refusal = Trainer::new().out("/proc/run").train(&mut toy(None), &examples(), |_| panic!("a step was taken"));
    assert_mentions(&refusal.unwrap_err().to_string(), &["/proc", "cannot be written", "`out`"]);
}

#[test]
fn resuming_compares_the_settings_of_a_named_adapter() {
    let out = tempfile::tempdir().unwrap();
    let run = |alpha| {
        let mut model = toy(None);
        model.remove_adapter("default").unwrap();
        model.add_adapter("own", &LoraConfig::new(2, alpha, None)).unwrap();
        Trainer::new().steps(1).out(&out).resume(true).train(&mut model, &examples(), |_| ())
    };
    run(4.0).and_then(|_| run(4.0)).unwrap();
    assert_mentions(&run(8.0).unwrap_err().to_string(), &["alpha of the adapter \"own\" was 4 and is now 8"]);
}

#[test]
fn resuming_refuses_a_base_that_differs_in_one_value_or_setting() {
    let (work, line) =
        (Workspace::new(), "train --model base --data train.jsonl --rank 2 --steps 1 --out out --resume");
    work.copy_model("llama", "base");
    work.succeeds(line);
    let weights = work.path("base/model.safetensors");
    let mut tensors = candle_core::safetensors::load(&weights, &candle_core::Device::Cpu).unwrap();
    candle_core::safetensors::save(&tensors, &weights).unwrap();
    work.succeeds(line);

    let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
    *table = table.slice_assign(&[319..320, 0..1], &table.narrow(0, 0, 1).unwrap().narrow(1, 0, 1).unwrap()).unwrap();
    candle_core::safetensors::save(&tensors, &weights).unwrap();
    assert_mentions(&work.run(line).stderr, &["the base model's checksum was"]);

    work.copy_model("llama", "base");
    let config = fs::read_to_string(work.path("base/config.json")).unwrap();
    fs::write(work.path("base/config.json"), config.replace("silu", "gelu")).unwrap();
    assert_mentions(&work.run(line).stderr, &["the base model's checksum was"]);
}

#[test]
fn a_dated_template_resumes_on_another_day_with_the_first_days_date() {
    let work = Workspace::new();
    for (from, to) in [("cases/templates/dated.jinja", "dated.jinja"), ("cases/records/system.jsonl", "chat.jsonl")] {
        fs::copy(fixture(from), work.path(to)).unwrap();
    }
    // These zones are a whole day apart.
    for (zone, steps, out) in [("<+13>-13", 1, "broken"), ("<-11>11", 2, "broken"), ("<+13>-13", 2, "whole")] {
        let flags = format!("--schedule constant --rank 2 --steps {steps} --out {out} --resume");
        let mut command =
            work.program(LORA, &format!("train --model @llama --data chat.jsonl --chat-template dated.jinja {flags}"));
        let outcome = Outcome::of(command.env("TZ", zone));
        assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
    }
    assert_eq!(work.adapter("broken"), work.adapter("whole"));
}

#[test]
fn a_first_release_run_whose_tokens_were_corrected_goes_on_with_a_warning() {
    let work = Workspace::new();
    let resume = |fixtures: &str, flags: &str| {
        fs::create_dir_all(work.path("old")).unwrap();
        fs::copy(fixture(fixtures).join("resume.state"), work.path("old/resume.state")).unwrap();
        work.run(&format!(
            "train --model @llama --data data.jsonl --rank 2 --schedule constant --steps 6 {flags} --out old --resume"
        ))
    };
    fs::copy(fixture("cases/records/already-ended.jsonl"), work.path("data.jsonl")).unwrap();
    assert_mentions(
        &resume("formats/resume-v1-text", "--target q_proj").stderr,
        &["warning:", "other tokens", "resuming after step 2"],
    );
    assert_eq!(metrics(&work.path("old"), "step"), [3., 4., 5., 6.]);

    // From then on the data is held to, as it always is for token records.
    work.write_records("data.jsonl", [json!({"text": "a cat"})]);
    let again = "train --model @llama --data data.jsonl --rank 2 --schedule constant --steps 6 --target q_proj --out old --resume";
    assert_mentions(&work.run(again).stderr, &["error:", "the data was"]);
    work.write_records("data.jsonl", [json!({"input_ids": [1, 2]})]);
    let flags = "--target q_proj,v_proj --dropout 0.1 --lr 0.01 --batch-size 2";
    assert_mentions(&resume("formats/resume-v1", flags).stderr, &["error:", "the data was"]);
}
