//! An adapter is asked the way that it was trained, for one prompt or a file of them.

use std::fs;

use serde_json::{Value, json};

use crate::command::{LORA, Outcome, Workspace};
use crate::toy::assert_mentions;

const TRAIN: &str = "train --model @qwen3 --rank 2 --lr 0.02 --steps 3 --out out";
/// Sampling shows a small change of the prompt far sooner than the greedy choice does.
const ASK: &str = "generate --adapter out --max-tokens 16 --temperature 1";

fn answer(work: &Workspace, flags: &[&str]) -> String {
    let outcome = Outcome::of(work.program(LORA, ASK).args(flags).arg("--json"));
    serde_json::from_str::<Value>(&outcome.stdout).expect(&outcome.stderr)["text"].as_str().unwrap().to_owned()
}

#[test]
fn a_completion_adapter_remembers_its_ending_and_its_fields() {
    let work = Workspace::new();
    fs::write(work.path("qa.csv"), "id,q,a\n1,\"cat\n\",a dog\n2,\"=dog \n\",a cat\n").unwrap();
    let reading = "--data qa.csv --prompt-field q --completion-field a --separator =>";
    work.succeeds(&format!("{TRAIN} {reading}"));
    let trained = answer(&work, &["--raw", "--prompt", "cat\n=>"]);
    for prompt in ["cat", "cat\n", "cat\n=>"] {
        assert_eq!(answer(&work, &["--prompt", prompt]), trained);
    }
    assert_eq!(answer(&work, &["--prompt", "ca", "--separator", "t\\n=>"]), trained);
    assert_ne!(answer(&work, &["--raw", "--prompt", "cat"]), trained);
    assert_mentions(&work.run(&format!("{ASK} --prompt a --system b")).stderr, &["trained on plain text"]);

    let score = work.json(&format!("eval --adapter out {reading}"));
    work.write_records(
        "usual.jsonl",
        [("cat\n", "a dog"), ("=dog \n", "a cat")].map(|(q, a)| json!({"prompt": q, "completion": a})),
    );
    for data in ["qa.csv", "usual.jsonl"] {
        assert_eq!(work.json(&format!("eval --adapter out --data {data}")), score);
    }

    let all = work.json(&format!("{ASK} --data qa.csv"));
    assert_eq!(all[0], json!({"id": "1", "q": "cat\n", "a": "a dog", "generated": trained}));
    assert_eq!(all[1]["generated"], answer(&work, &["--prompt", "=dog \n", "--seed", "1"]));
    assert_eq!(work.json(&format!("{ASK} {reading}")), all);
    work.write_records("blank.jsonl", [json!({"prompt": ""})]);
    assert_eq!(work.json(&format!("{ASK} --data blank.jsonl"))[0]["generated"], answer(&work, &["--prompt", ""]));
    fs::write(work.path("lines.txt"), "cat\r\n\r\ndog\r\n").unwrap();
    assert_eq!(work.json(&format!("{ASK} --data lines.txt"))[0]["generated"], trained);

    assert_mentions(&work.succeeds(&format!("{ASK} --data qa.csv --out new.csv")).stderr, &["formula"]);
    assert_mentions(&work.text("new.csv"), &["id,q,a,generated\n", "\"'=dog \n\""]);
    assert_mentions(&work.run(&format!("{ASK} --data qa.csv --out new.csv")).stderr, &["--overwrite"]);
    assert_mentions(&work.run(&format!("{ASK} --data qa.csv --out ./qa.csv --overwrite")).stderr, &["the data itself"]);
}

#[test]
fn a_chat_adapter_remembers_a_system_prompt_that_all_chats_share() {
    let work = Workspace::new();
    let chat = |system: &str| json!({"system": system, "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]});
    for (second, remembered, other) in [("<cat>", "<cat>", ""), ("dog", "", "<cat>")] {
        work.write_records("chats.jsonl", [chat("<cat>"), chat(second)]);
        work.succeeds(&format!("{TRAIN} --data chats.jsonl --overwrite"));
        let [plain, with, without] = [&[][..], &["--system", remembered], &["--system", other]]
            .map(|flags| answer(&work, &[flags, &["--prompt", "a"]].concat()));
        assert!(plain == with && plain != without);
        assert_eq!(work.text("out/README.md").contains("&#60;cat&#62;"), !remembered.is_empty());
    }
    assert_eq!(
        work.json(&format!("{ASK} --data chats.jsonl"))[0]["generated"],
        answer(&work, &["--prompt", "a", "--system", "<cat>"])
    );

    fs::write(work.path("typed"), "a\nb\n/clear\na\n/exit\nc\n").unwrap();
    let mut chat = work.program(LORA, &format!("{} --json", ASK.replace("generate", "chat")));
    let turns: Value =
        serde_json::from_str(&Outcome::of(chat.stdin(fs::File::open(work.path("typed")).unwrap())).stdout).unwrap();
    let turns = turns["messages"].as_array().unwrap();
    assert_eq!(
        (turns.len(), &turns[1]["content"], &turns[5]),
        (6, &json!(answer(&work, &["--prompt", "a"])), &turns[1])
    );
}

#[test]
fn a_classifier_reads_a_file_and_shows_each_class() {
    let work = Workspace::new();
    fs::write(work.path("mail.csv"), "body,label\ngood,ham\nvery good,ham\nbad,spam\n").unwrap();
    work.succeeds(
        "train --model @bert --data mail.csv --text-field body --out out --rank 2 --alpha 4 --lr 0.02 --steps 12",
    );
    assert_mentions(&work.run("predict --adapter out mail.csv").stderr, &["is a file", "--data mail.csv"]);
    let (all, one) =
        (work.json("predict --adapter out --data mail.csv --batch-size 1"), work.json("predict --adapter out bad"));
    assert_eq!(
        (&all[2]["probabilities"], &all[2]["given_label"], &all[2]["body"]),
        (&one[0]["probabilities"], &json!("spam"), &json!("bad"))
    );

    fs::write(work.path("test.csv"), "body,label\ngood,ham\nvery good,spam\nbad,spam\nbad,spam\n").unwrap();
    let score = work.json("eval --adapter out --data test.csv --allow-overlap");
    assert_eq!(score["confusion"], json!([[1, 0], [1, 2]]));
    assert_eq!(score["classes"]["spam"], json!({"precision": 1.0, "recall": 2.0 / 3.0, "f1": 0.8, "count": 3}));
    assert_mentions(
        &work.succeeds("eval --adapter out --data test.csv --allow-overlap").stdout,
        &["f1 73.3%", "\nspam                1     2"],
    );
    assert_mentions(&work.run("eval --adapter out --data test.csv --compare-base").stderr, &["that of chance"]);
    for (weights, why) in [("spam", "spam=5"), ("spam=0", "above 0"), ("eggs=2", "eggs"), ("ham=1,ham=2", "already")] {
        let line = format!("train --model @bert --data mail.csv --text-field body --dry-run --class-weights {weights}");
        assert_mentions(&work.run(&line).stderr, &["--class-weights", why]);
    }
}
