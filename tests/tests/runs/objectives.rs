//! DPO, KTO and GRPO, against what TRL gave in tests/python/trl_runs.py.

use std::cell::{Cell, RefCell};
use std::fs;

use lora_core::checkpoint::LoadOptions;
use lora_core::data::{DataOptions, Dataset, Objective};
use lora_core::prelude::*;
use lora_core::train::{Examples, Reward, Trainer};
use lora_core::{ArchRegistry, Model, ModelFiles};
use lora_models as _;
use lora_tests::{fixture, values};
use serde_json::{Value, json};

use crate::command::{LORA, Outcome, Workspace, metrics};
use crate::toy::{assert_mentions, assert_near};

const START: &str = "--model @llama --adapter %../peft/llama-start";
const STEPS: &str = "--lr 0.005 --schedule constant --weight-decay 0.01 --precision exact";
const SAMPLING: &str = "--reward regex:e --reward regex:^[^t]*$ --generations 4 --max-tokens 6";

fn data(name: &str) -> String {
    format!("--data %../preferences/{name}.jsonl")
}

fn column(work: &Workspace, out: &str, key: &str) -> Vec<f32> {
    metrics(&work.path(out), key).into_iter().map(|value| value as f32).collect()
}

fn adapted(name: &str, options: &DataOptions) -> (Model, Dataset) {
    let files = ModelFiles::open(Some(&fixture("models/llama")), Some(&fixture("peft/llama-start"))).unwrap();
    let model = files.load(&ArchRegistry::linked().unwrap(), LoadOptions::default()).unwrap();
    let dataset =
        Dataset::load(fixture(&format!("preferences/{name}.jsonl")), &model, files.checkpoint(), options).unwrap();
    (model, dataset)
}

#[test]
fn six_steps_follow_trl_with_or_without_checkpointing_and_kernels() {
    let work = Workspace::new();
    for line in fs::read_to_string(fixture("preferences/expected.jsonl")).unwrap().lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let job =
            format!("{START} {} {STEPS} --batch-size {}", data(case["name"].as_str().unwrap()), case["batch_size"]);
        for (flag, kernels) in [("", ""), ("--checkpointing", ""), ("", "plain")] {
            let mut command =
                work.program(LORA, &format!("train {job} --steps 6 --no-shuffle --out out --overwrite {flag}"));
            let outcome = Outcome::of(command.envs((!kernels.is_empty()).then_some(("LORA_KERNELS", kernels))));
            assert!(outcome.status == Some(0) && !outcome.stderr.contains("warning"), "{job}\n{}", outcome.stderr);
            for key in ["loss", "grad_norm"] {
                assert_near(
                    &column(&work, "out", key),
                    &serde_json::from_value::<Vec<f32>>(case[key].clone()).unwrap(),
                    2e-4,
                );
            }
        }
    }
}

#[test]
fn a_resumed_or_repeated_run_has_the_same_bytes_and_keeps_its_objective() {
    let work = Workspace::new();
    for (name, flags) in [("dpo-chats", ""), ("kto-texts", ""), ("dpo-chats", SAMPLING)] {
        let job = format!(
            "train {START} {} {flags} --beta 0.2 --lr 0.005 --schedule constant --batch-size 3 --eval-split 0.25",
            data(name)
        );
        work.succeeds(&format!("{job} --steps 5 --out whole --overwrite"));
        work.succeeds(&format!("{job} --steps 3 --out parts --overwrite"));
        assert_mentions(
            &work.run("train --resume --out parts --steps 5 --beta 0.3").stderr,
            &["beta was 0.2 and is now 0.3"],
        );
        work.succeeds("train --resume --out parts --steps 5");
        work.succeeds("train --config whole/run.toml --out again --overwrite");
        for out in ["parts", "again"] {
            assert_eq!(work.adapter(out), work.adapter("whole"), "{job}");
        }
        let metric = if flags.is_empty() { "accuracy" } else { "reward" };
        assert_eq!(column(&work, "parts", metric), column(&work, "whole", metric));
        assert_eq!([metric, &format!("eval_{metric}")].map(|key| column(&work, "whole", key).len()), [5, 3]);
        assert_eq!(work.text("whole/loss.svg").contains(">Reward<"), !flags.is_empty());
    }
}

#[test]
fn accumulation_gives_the_update_of_one_large_batch() {
    let work = Workspace::new();
    for flags in ["", SAMPLING] {
        let job = format!("train {START} {} {flags} {STEPS} --steps 3 --overwrite", data("dpo-texts"));
        work.succeeds(&format!("{job} --batch-size 4 --out large"));
        work.succeeds(&format!("{job} --batch-size 1 --grad-accum 4 --out summed"));
        assert_near(&work.adapter("summed"), &work.adapter("large"), 1e-4);
        assert_near(&column(&work, "summed", "loss"), &column(&work, "large", "loss"), 1e-5);
    }
}

#[test]
fn eval_takes_the_base_as_the_reference_and_a_new_adapter_learns_the_preferences() {
    let work = Workspace::new();
    for (name, first) in [("dpo-chats", 2f64.ln()), ("kto-chats", 0.5)] {
        let job = format!(
            "train --model @llama {} --quantize q8_0 --dropout 0.5 --lr 0.01 --steps 12 --out out --overwrite",
            data(name)
        );
        assert_mentions(&work.succeeds(&job).stderr, &["dropout has no effect"]);
        assert!((metrics(&work.path("out"), "loss")[0] - first).abs() < 1e-3);
        let score = work.json(&format!("eval --adapter out {} --quantize q8_0 --compare-base", data(name)));
        assert!(score["loss"].as_f64().unwrap() < 0.9 * first && score["margin"].as_f64() > Some(0.1), "{score}");
        assert!(
            score["accuracy"].as_f64() > Some(0.7) && score["base"]["margin"].as_f64().unwrap().abs() < 1e-5,
            "{score}"
        );
    }
}

#[test]
fn every_form_of_a_pair_gives_the_same_tokens() {
    let work = Workspace::new();
    let (ask, [good, bad]) = (
        json!({"role": "user", "content": "Hi"}),
        ["Hello.", ""].map(|it| json!({"role": "assistant", "content": it})),
    );
    let forms = [
        json!({"prompt": [ask], "chosen": [good], "rejected": [bad]}),
        json!({"prompt": [ask], "chosen": "Hello.", "rejected": ""}),
        json!({"prompt": "Hi", "chosen": [ask, good], "rejected": [ask, bad], "messages": [ask, good]}),
        json!({"conversations": [{"from": "human", "value": "Hi"}], "chosen": {"from": "gpt", "value": "Hello."}, "rejected": {"from": "gpt", "value": ""}}),
        json!({"instruction": "Hi", "chosen": "Hello.", "rejected": ""}),
    ];
    for form in forms {
        work.write_records("pairs.jsonl", [form.clone()]);
        let shown = work.json("train --model @llama --data pairs.jsonl --dry-run");
        assert_mentions(
            shown["preview"].as_str().unwrap(),
            &["Hi<|im_end|>\n<|im_start|>assistant\n⟦Hello.<|im_end|>\n⟧", "assistant\n⟦<|im_end|>\n⟧"],
        );
        assert_eq!(shown["warnings"], json!([]), "{form}");
        let shown = work.json("train --model @llama --data pairs.jsonl --completion-field chosen --dry-run");
        assert_mentions(
            shown["preview"].as_str().unwrap(),
            &["supervised\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n⟦Hello."],
        );
    }
}

#[test]
fn log_probs_give_the_supervised_loss_and_the_gradient_of_finite_differences() {
    let (model, pairs) = adapted("dpo-chats", &DataOptions::default());
    let (_, chosen) = adapted("dpo-texts", &DataOptions::default().completion_field("chosen"));
    let tokens = Vec::from_iter(chosen.log_probs(&model, &[0, 3], false).unwrap().iter().flat_map(values));
    let loss = values(chosen.loss(&model, &[0, 3], false).unwrap().mean());
    assert_near(&[-tokens.iter().sum::<f32>() / tokens.len() as f32], &loss, 1e-5);
    assert_eq!(pairs.log_probs(&model, &[0, 1, 2], false).unwrap().len(), 6);
    lora_core::check_gradients(&model, |model| Ok(pairs.loss(model, &[0, 1, 2], false)?.mean().clone())).unwrap();
}

#[test]
fn a_closure_is_a_reward_that_the_model_learns_to_earn() {
    let (mut model, prompts) =
        adapted("dpo-texts", &DataOptions::default().objective(Objective::Grpo).generations(16).max_tokens(2));
    let (seen, earned) = (Cell::new(0), RefCell::new(Vec::new()));
    let rewards = [Reward::new(|answer| {
        seen.set(seen.get() + usize::from(answer.record().contains_key("chosen")));
        f64::from(answer.ids()[0] < 80)
    })];
    model.add_adapter("head", &LoraConfig::new(8, 16.0, None).targets(["lm_head"]).seed(0)).unwrap();
    model.set_adapter("head").unwrap();
    let examples = Examples::from_rewards(&prompts, &rewards, false).unwrap();
    Trainer::new()
        .lr(0.02)
        .batch_size(2)
        .steps(40)
        .train(&mut model, &examples, |step| earned.borrow_mut().extend(step.metric("reward")))
        .unwrap();
    let earned = earned.take();
    assert!(earned[..3].iter().sum::<f64>() < 1.5 && earned[37..].iter().sum::<f64>() > 2.4, "{earned:?}");
    assert_eq!(seen.get(), 40 * 2 * 16);
}

#[cfg(unix)]
#[test]
fn a_reward_that_fails_hangs_or_is_not_finite_loses_no_step() {
    let work = Workspace::new();
    let job = format!(
        "train {START} {} --generations 3 --max-tokens 5 --steps 4 --reward-timeout 1 --reward ./score --overwrite",
        data("dpo-chats")
    );
    let write = |fault: &str| {
        let script = format!(
            "#!/bin/sh\necho >> calls\nif [ $(wc -l < calls) = 3 ]; then {fault}; exit; fi\nawk '{{ print length($0) }}'\n"
        );
        fs::write(work.path("score"), script).unwrap();
        fs::set_permissions(work.path("score"), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
        fs::write(work.path("calls"), "").unwrap();
    };
    write("awk '{ print length($0) }'");
    work.succeeds(&format!("{job} --out whole"));
    for (fault, message) in [
        ("exit 3", "exit status: 3"),
        ("sleep 30", "--reward-timeout"),
        ("echo NaN", "\"NaN\""),
        ("echo 1; echo 1e300; echo 2", "not finite"),
        ("echo 1", "1 numbers for 3 answers"),
    ] {
        write(fault);
        assert_mentions(&work.run(&format!("{job} --out parts")).stderr, &["saved after step 2", "./score", message]);
        work.succeeds("train --resume --out parts");
        assert_eq!(work.adapter("parts"), work.adapter("whole"));
    }
    // The third call now scores the first step.
    let job = format!("{job} --eval-split 0.1 --eval-every 1 --keep-best --lr 0.02");
    write("awk '{ print length($0) }'");
    work.succeeds(&format!("{job} --out whole"));
    write("exit 3");
    assert_mentions(&work.run(&format!("{job} --out parts")).stderr, &["saved after step 1"]);
    work.succeeds("train --resume --out parts");
    assert_eq!(
        (work.adapter("parts"), column(&work, "parts", "eval_loss")),
        (work.adapter("whole"), column(&work, "whole", "eval_loss"))
    );
}

#[test]
fn the_built_in_rewards_judge_the_text() {
    let work = Workspace::new();
    let job = "eval --model @llama --data one.jsonl --generations 256 --max-tokens 1 --reward";
    work.write_records("one.jsonl", [json!({"prompt": "Hi", "answer": 7})]);
    let reward = |spec: &str| work.json(&format!("{job} {spec}"))["reward"].as_f64().unwrap();
    assert!(reward("json") > 0.0 && reward("json") < 0.2);
    assert_eq!([reward("json"), reward("equals:answer")], [reward("regex:^[0-9]$"), reward("regex:^7$")]);
    assert_eq!(reward("regex:^ --reward regex:$"), 2.0);
}

#[test]
fn what_cannot_be_trained_is_an_error_that_says_the_fix() {
    let work = Workspace::new();
    let [pairs, marked] = ["dpo-texts", "kto-texts"].map(data);
    for (flags, parts) in [
        (format!("{pairs} --objective grpo"), &["needs a reward", "--reward"][..]),
        (format!("{pairs} --objective dpo --reward json"), &["--objective grpo"]),
        (format!("{pairs} --reward nice"), &["\"nice\"", "regex:PATTERN"]),
        (format!("{pairs} --reward regex:("), &["regex:("]),
        (format!("{pairs} --reward equals:answer"), &["dpo-texts.jsonl:1", "\"answer\""]),
        (format!("{pairs} --reward program:no-such-program"), &["cannot start"]),
        (format!("{pairs} --reward json --generations 1"), &["--generations must be from 2"]),
        (format!("{pairs} --beta 0"), &["--beta must be above 0"]),
        (format!("{pairs} --objective kto"), &["dpo-texts.jsonl:1", "\"label\""]),
        (format!("{pairs} --max-len 3"), &["raise --max-len"]),
        (format!("{marked} --objective dpo"), &["kto-texts.jsonl:1", "\"chosen\""]),
        (format!("{marked} --batch-size 1"), &["--batch-size must be at least 2"]),
    ] {
        let outcome = work.run(&format!("train --model @llama {flags} --out out --overwrite"));
        assert_eq!(outcome.status, Some(1), "{flags}");
        assert_mentions(&outcome.stderr, parts);
    }
    assert_mentions(
        &work.run(&format!("train --model @t5 {pairs} --objective dpo --dry-run")).stderr,
        &["for decoders"],
    );
}

#[test]
fn equal_rewards_change_nothing_and_get_a_warning() {
    let work = Workspace::new();
    let job = format!("train {START} {} --reward regex:^ --max-tokens 3 --steps 3 --out out", data("dpo-chats"));
    assert_mentions(&work.succeeds(&job).stderr, &["equal rewards"]);
    assert_eq!((column(&work, "out", "tied"), column(&work, "out", "grad_norm")), (vec![1.0; 3], vec![0.0; 3]));
    assert_eq!(work.adapter("out"), work.adapter(fixture("peft/llama-start").to_str().unwrap()));
}

#[test]
fn what_a_record_loses_is_said() {
    let work = Workspace::new();
    let chat = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "So?"}]);
    let train = "train --model @llama --data one.jsonl --dry-run";
    work.write_records("one.jsonl", [json!({"messages": chat, "label": false})]);
    assert_mentions(&work.succeeds(train).stderr, &["after the last answer"]);
    work.write_records("one.jsonl", [json!({"prompt": "Add ", "input": "2+2"})]);
    let refusal = work.run(&format!("{train} --reward json")).stderr;
    assert_mentions(&refusal, &["\"input\" would reach the rewards but not the model"]);
    let shown = |fields: &str| work.succeeds(&format!("{train} --reward json --prompt-field {fields}")).stdout;
    assert_eq!([shown("prompt,input").contains("2+2"), shown("prompt").contains("2+2")], [true, false]);
}

#[test]
fn kto_never_gives_a_prompt_its_own_answer() {
    let work = Workspace::new();
    let record =
        |prompt: &str, completion: &str, label| json!({"prompt": prompt, "completion": completion, "label": label});
    work.write_records("one.jsonl", [record("Fish?\n", "Cod.", true), record("Fish?\n", "Cod, yes.", false)]);
    work.succeeds("train --model @llama --data one.jsonl --ignore-field label --lr 0.02 --steps 20 --out fond");
    // The adapter makes both answers far likelier than the base does, but neither answers another prompt.
    let scores = work.json("eval --adapter fond --data one.jsonl --label-field label");
    assert_eq!((&scores["kl"], &scores["accuracy"]), (&json!(0.0), &json!(0.5)));

    // The last batch has one record, which takes the answer of the record before it.
    let marked = "--data %../cases/records/kto-bool.jsonl";
    work.succeeds(&format!("train --model @llama {marked} --ignore-field label --lr 0.02 --steps 20 --out all"));
    let line = format!("train --adapter all {marked} --label-field label --batch-size 4 --no-shuffle --lr 0.02");
    work.succeeds(&format!("{line} --steps 6 --out out"));
    let kl = |records: [Value; 2]| {
        work.write_records("two.jsonl", records);
        work.json("eval --adapter all --data two.jsonl --objective kto --label-field label")["kl"].as_f64().unwrap()
    };
    let owl = || record("Bird?\n", "Owl.", true);
    assert!(kl([owl(), record("Tree?\n", "Eel.", false)]) > 0.0 && kl([owl(), owl()]) == 0.0);
    assert_eq!(column(&work, "out", "kl").len(), 6);
}

#[cfg(unix)]
fn write_program(work: &Workspace, name: &str, script: &str) {
    fs::write(work.path(name), format!("#!/bin/sh\n{script}\n")).unwrap();
    fs::set_permissions(work.path(name), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
}

#[cfg(unix)]
#[test]
fn an_answer_with_no_reward_is_left_out_of_its_group() {
    let work = Workspace::new();
    work.write_records("one.jsonl", [json!({"prompt": "Hi"})]);
    let job = format!("{START} --data one.jsonl --generations 4 --max-tokens 3");
    let flags = |programs: &[&str]| {
        let flag = |(index, lines)| {
            write_program(&work, &format!("score{index}"), &format!("printf '%s\\n' {lines}"));
            format!(" --reward ./score{index}")
        };
        job.clone() + &String::from_iter(programs.iter().enumerate().map(flag))
    };
    let step = |programs: &[&str]| {
        let said = work.succeeds(&format!("train {} --steps 1 --out out --overwrite", flags(programs))).stderr;
        (column(&work, "out", "grad_norm")[0], column(&work, "out", "reward"), said.contains("teaches nothing"))
    };
    // An answer at the mean has no advantage either, but it narrows the spread from 1 to the root of 2/3.
    let (left_out, at_the_mean) = (step(&["5 null 7 6"]), step(&["5 6 7 6"]));
    assert_near(&[left_out.0 / at_the_mean.0, left_out.1[0]], &[(2.0_f32 / 3.0).sqrt(), 6.0], 1e-4);
    assert_eq!(step(&["5 '{\"reward\": null}' null 2", "null null 7 4"]), left_out);
    assert_eq!(step(&["null 3 null null"]), (0.0, vec![3.0], true));
    assert_eq!(step(&["null null null null"]), (0.0, vec![], true));
    assert_eq!(work.json(&format!("eval {}", flags(&["5 null 7 null"])))["reward"], 6.0);
}

#[cfg(unix)]
#[test]
fn a_hung_reward_program_ends_with_the_command_and_so_do_its_children() {
    use std::io::{BufRead, BufReader, Read};

    let work = Workspace::new();
    write_program(&work, "score", "sleep 60 &\necho hanging >&2\nsleep 60");
    let mut command =
        work.program(LORA, &format!("train {START} {} --reward ./score --max-tokens 2 --out out", data("dpo-texts")));
    let mut lora = command.stderr(std::process::Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(lora.stderr.take().unwrap());
    assert!(said.by_ref().lines().any(|line| line.unwrap() == "hanging"));
    lora.kill().and_then(|()| lora.wait()).unwrap();
    // The pipe ends when the last process that has it does.
    let start = std::time::Instant::now();
    said.read_to_end(&mut Vec::new()).unwrap();
    assert!(start.elapsed().as_secs() < 20);
}
