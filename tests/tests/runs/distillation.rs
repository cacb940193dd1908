//! A student learns from a teacher's distribution, or from its answers.

use serde_json::{Value, json};

use crate::bad_input::fails;
use crate::command::{TRAIN, Workspace, metrics};
use crate::toy::{assert_mentions, assert_near};

/// A workspace whose `teacher` is the tiny Llama with an adapter that has learnt the data.
fn with_teacher() -> Workspace {
    let work = Workspace::new();
    work.succeeds(&format!("{TRAIN} --rank 8 --lr 0.02 --steps 30 --out teacher"));
    work
}

#[test]
fn a_student_nears_its_teacher_however_that_is_stored() {
    let work = with_teacher();
    assert!(work.loss("--model @llama --teacher @llama").abs() < 1e-6);
    let start = work.loss("--model @llama --teacher teacher");
    work.succeeds("merge --adapter teacher --dtype f32 --out merged");
    work.succeeds("export --adapter teacher --dtype f32 --out teacher.gguf");
    for (stored, bound) in [("merged", 1e-4), ("teacher.gguf", 1e-3), ("teacher --teacher-quantize q8_0", 0.05)] {
        assert!((work.loss(&format!("--model @llama --teacher {stored}")) / start - 1.0).abs() < bound, "{stored}");
    }
    work.succeeds(&format!("{TRAIN} --teacher teacher --lr 0.02 --steps 30 --out student"));
    assert!(work.loss("--adapter student --teacher teacher") < start / 3.0);
    // With no teacher, its loss is the data's.
    assert!((work.loss("--adapter student") - work.loss("--adapter teacher")).abs() < start / 2.0);
}

#[test]
fn the_steps_do_not_depend_on_their_batches_or_on_a_stop() {
    let work = with_teacher();
    let job = format!("{TRAIN} --teacher teacher --schedule constant --precision exact --target all-linear,lm_head");
    work.succeeds(&format!("{job} --steps 3 --batch-size 4 --out whole"));
    work.succeeds(&format!("{job} --steps 3 --batch-size 2 --grad-accum 2 --checkpointing --out split"));
    assert_near(&work.adapter("split"), &work.adapter("whole"), 1e-4);
    work.succeeds(&format!("{job} --steps 1 --batch-size 4 --out broken"));
    work.succeeds(&format!("{job} --steps 3 --batch-size 4 --resume --out broken"));
    assert_eq!(work.adapter("broken"), work.adapter("whole"));
    work.succeeds("train --adapter teacher --data train.jsonl --steps 1 --out other");
    let with_other = job.replace("--teacher teacher", "--teacher other");
    fails(&work, &format!("{with_other} --steps 4 --batch-size 4 --resume --out broken"), &["teacher"]);
}

#[test]
fn prompts_alone_are_distilled_on_policy() {
    let work = with_teacher();
    work.write_records(
        "prompts.jsonl",
        ["cat", "dog", "film", "park"].map(|it| json!({"prompt": format!("the {it}")})),
    );
    let job = "--model @llama --data prompts.jsonl --teacher teacher --max-tokens 8";
    work.succeeds(&format!("train {job} --lr 0.02 --steps 40 --out student"));
    assert_mentions(&work.text("student/run.toml"), &["distill-on-policy"]);
    assert!(metrics(&work.path("student"), "answer_tokens").iter().all(|tokens| (1.0..=8.0).contains(tokens)));
    let loss = |flags: &str| work.json(&format!("eval {job} {flags}"))["loss"].as_f64().unwrap();
    assert!(loss("--adapter student") < 0.7 * loss(""));
}

#[test]
fn a_teacher_with_other_tokens_is_refused_and_its_answers_train() {
    let work = Workspace::new();
    work.write_records("prompts.jsonl", ["cat", "dog"].map(|it| json!({"prompt": format!("the {it}")})));
    let job = "train --model @llama --data prompts.jsonl --out out";
    work.copy_model("gpt2", "other");
    std::fs::write(
        work.path("other/tokenizer.json"),
        work.text("other/tokenizer.json").replace("<|im_start|>", "<|turn|>"),
    )
    .unwrap();
    fails(&work, &format!("{job} --teacher other"), &["other tokens", "lora generate"]);
    fails(&work, &format!("{job} --teacher @llama --reward json"), &["--teacher"]);
    work.copy(lora_tests::fixture("peft/llama-start"), "orphan");
    fails(&work, &format!("{job} --teacher orphan"), &["cannot open its base model", "lora merge --model BASE"]);
    fails(&work, &format!("{job} --teacher-quantize q8_0"), &["needs --teacher"]);

    work.succeeds("generate --model @gpt2 --data prompts.jsonl --max-tokens 4 --out answers.jsonl");
    let records = work.text("answers.jsonl");
    let records = records.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    work.write_records("pairs.jsonl", records.map(|it| json!({"prompt": it["prompt"], "completion": it["generated"]})));
    for name in ["answers", "pairs"] {
        work.succeeds(&format!("train --model @llama --data {name}.jsonl --steps 2 --out {name}"));
    }
    assert_eq!(work.adapter("answers"), work.adapter("pairs"));
}
