//! A field that changes what a record means is used, or the record is refused.

use std::fs;

use lora_core::Result;
use lora_core::data::{DataFiles, DataOptions, Dataset, Objective};
use lora_tests::fixture;
use serde_json::{Value, json};

use crate::support::{Folder, Loaded, assert_mentions, assert_warns, base_llama, examples, llama};

fn case(loaded: &Loaded, name: &str) -> Result<Dataset> {
    loaded.open(fixture("cases/records").join(name), &DataOptions::default())
}

/// The objective, and the examples with ChatML's marks shortened.
fn taught(dataset: &Dataset) -> (Objective, String) {
    let text = examples(dataset).join("¦").replace("<|im_start|>", "^").replace("<|im_end|>", "$");
    (dataset.objective(), text.replace("\n--- and rejected\n", " over "))
}

fn lines(records: &[Value]) -> String {
    records.iter().map(|record| format!("{record}\n")).collect()
}

#[test]
fn answers_marked_bad_in_any_usual_way_are_judged() {
    let loaded = base_llama();
    for (name, good) in [("kto-words.csv", "2 records, 1 marked good"), ("kto-01.jsonl", "5 records, 3 marked good")] {
        let dataset = case(&loaded, name).unwrap();
        assert_eq!(dataset.objective(), Objective::Kto);
        assert_mentions(dataset.stats(), &[good]);
        assert_mentions(dataset.preview(2).unwrap(), &["tokens, good\nFish?", "tokens, bad\nFish?"]);
    }
    let table = |cells: [&str; 3]| {
        format!("prompt,completion,label\na ,x,{}\nb ,y,{}\nc ,z,{}\n", cells[0], cells[1], cells[2])
    };
    for cells in [["👍", "👎", "👍"], ["Correct", "INCORRECT", "correct"], ["1.0", "0.0", "1.0"]] {
        assert_mentions(loaded.read("a.csv", table(cells)).stats(), &["3 records, 2 marked good"]);
    }
    assert_mentions(
        loaded.read("a.csv", table(["", "bad", "good"])).stats(),
        &["2 records, 1 marked good", "1 skipped"],
    );
    assert_mentions(loaded.refusal("a.csv", table(["good", "bad", "meh"])), &["a.csv:4:", "\"meh\"", "good or bad"]);
    assert_eq!(loaded.read("a.csv", table(["good"; 3])).objective(), Objective::Sft);

    // These may as well be what the prompts ask for.
    let unclear = table(["yes", "no", "yes"]);
    assert_mentions(
        loaded.refusal("a.csv", &unclear),
        &["`objective` kto `label_field` label", "`ignore_field` label"],
    );
    let chosen = loaded.read_with("a.csv", &unclear, &DataOptions::default().objective(Objective::Kto)).unwrap();
    assert_mentions(chosen.stats(), &["2 marked good"]);
    let classes = "prompt,completion,label\na ,sad,0\nb ,glad,1\nc ,sad,0\n";
    assert_mentions(loaded.refusal("a.csv", classes), &["a.csv:2:", "`objective` kto", "`ignore_field` label"]);
    assert_eq!(taught(&loaded.read("a.csv", "prompt,completion,label\na ,0,0\nb ,1,1\n")).1, "a ⟦0$⟧¦b ⟦1$⟧");
}

#[test]
fn a_pair_is_read_whole_in_each_layout() {
    let (loaded, fish) = (llama(), "^user\nName a fish.$\n^assistant\n");
    let pair =
        |before: &str, [chosen, rejected]: [&str; 2]| format!("{before}⟦{chosen}$\n⟧ over {before}⟦{rejected}$\n⟧");
    for name in ["rejected-response.jsonl", "dpo-openai.jsonl"] {
        let dataset = case(&loaded, name).unwrap();
        assert_eq!(taught(&dataset), (Objective::Dpo, pair(fish, ["Cod.", "Oak."])), "{name}");
        assert_warns(&dataset, &[]);
    }
    let orca = case(&loaded, "dpo-orca.jsonl").unwrap();
    let both = [
        pair(&format!("^system\nBe brief.$\n{fish}"), ["Cod.", "Oak."]),
        pair(&fish.replace("fish", "tree"), ["Oak.", "Cod."]),
    ];
    assert_eq!(taught(&orca), (Objective::Dpo, both.join("¦")));
    assert_warns(&orca, &[]);
    for names in ["completion,rejected", "chosen_response,rejected_response"] {
        let dataset = loaded.read("a.csv", format!("prompt,{names}\na ,x,y\n"));
        assert_eq!(taught(&dataset), (Objective::Dpo, "a ⟦x$⟧ over a ⟦y$⟧".to_owned()));
    }

    let scored = |scores: [u8; 2]| {
        format!("prompt,chosen,rejected,score_chosen,score_rejected\na ,x,y,{},{}\n", scores[0], scores[1])
    };
    assert_warns(&loaded.read("a.csv", scored([8, 2])), &[]);
    assert_mentions(loaded.refusal("a.csv", scored([2, 8])), &["a.csv:2:", "swap the two answers"]);
    assert_mentions(
        loaded.refusal("a.csv", "task,chosen,rejected\na,x,y\n"),
        &["no \"prompt\" field", "`prompt_field` NAME"],
    );
    let unknown = loaded.refusal("a.csv", "q,good_answer,bad_answer\na,x,y\n");
    assert!(unknown.contains("\"chosen\" and \"rejected\"") && !unknown.contains("`completion_field`"), "{unknown}");
}

#[test]
fn a_field_that_cannot_be_used_is_refused_until_it_is_ignored() {
    let (decoder, t5) = (llama(), Folder::of("t5").load());
    for (name, value, cause) in [
        ("rating", json!(1), "keep only the good"),
        ("is_correct", json!(false), "good"),
        ("verdict", json!("bad"), "good"),
        ("wrong_answer", json!("y"), "answer"),
        ("weight", json!(0), "weighs this record"),
        ("file_name", json!("scan.jpg"), "names images"),
        ("audio", json!({"path": "a"}), "names audio"),
    ] {
        let plain = json!({"prompt": "a ", "completion": "x"});
        let file = lines(&[plain.clone(), json!({"prompt": "a ", "completion": "x", name: value})]);
        for loaded in [&decoder, &t5] {
            assert_mentions(
                loaded.refusal("a.jsonl", &file),
                &["a.jsonl:2:", cause, &format!("`ignore_field` {name}")],
            );
            let ignored = loaded.read_with("a.jsonl", &file, &DataOptions::default().ignore_fields([name])).unwrap();
            assert_eq!(
                ignored.fingerprint(),
                loaded.read("b.jsonl", lines(&[plain.clone(), plain.clone()])).fingerprint()
            );
        }
    }
    let named = DataOptions::default().prompt_field("q").completion_field("a");
    let refusal = decoder.read_with("a.csv", "q,a,score,image\nx ,y,1,\n", &named).unwrap_err();
    assert_mentions(refusal, &["a.csv:2:", "\"score\" rates this answer"]);
    let hidden = decoder.refusal("a.csv", "context,prompt,completion\nIt is blue.,Its colour? ,blue\n");
    assert_mentions(hidden, &["would not see the field \"context\"", "`ignore_field` context"]);
    assert_mentions(case(&decoder, "moods.jsonl").unwrap_err(), &["`task` classify", "`objective` sft"]);

    let path = decoder.folder.write("ask.jsonl", json!({"file_name": "a.png", "prompt": "What is it?"}).to_string());
    assert_mentions(
        DataFiles::open([path]).unwrap().questions(&DataOptions::default()).unwrap_err(),
        &["names images"],
    );
}

#[test]
fn a_system_prompt_beside_a_prompt_is_used() {
    let loaded = llama();
    let dataset = loaded.read("a.csv", "system,prompt,completion\nBe brief.,Hi,Yo\n,Bye,So long\n");
    assert_eq!(
        taught(&dataset).1,
        "^system\nBe brief.$\n^user\nHi$\n^assistant\n⟦Yo$⟧\n¦^user\nBye$\n^assistant\n⟦So long$⟧\n"
    );
    assert_warns(&dataset, &[]);
    let outside = json!({"system": "Be brief.", "data": [{"prompt": "Hi", "completion": "Yo"}]});
    assert_eq!(examples(&loaded.read("a.json", outside.to_string()))[0], examples(&dataset)[0]);
}

#[test]
fn advice_names_only_a_field_that_fits() {
    let loaded = llama();
    assert_mentions(loaded.refusal("a.csv", "question,completion\na,b\n"), &["pass `prompt_field` question"]);
    for file in ["completion,label\nb,x\n", "id,completion\n1,b\n", "answer,completion\na,b\n"] {
        assert_mentions(loaded.refusal("a.csv", file), &["pass `prompt_field` NAME"]);
    }
    let embedder = crate::targets::read("a.csv", "positive,negative\na,b\n", &DataOptions::default());
    assert_mentions(embedder.unwrap_err(), &["no \"anchor\" field", "pass `text_field` NAME"]);
}

#[test]
fn a_record_with_an_empty_prompt_is_skipped_and_counted() {
    let loaded = base_llama();
    let dataset = case(&loaded, "blank-prompt.csv").unwrap();
    assert_eq!((taught(&dataset).1.as_str(), dataset.stats().skipped()), ("Where is my parcel?\n⟦shipping$⟧", 1));
    assert_mentions(
        dataset.warnings().join("\n"),
        &["blank-prompt.csv:3: skipped, since its \"prompt\" is empty (1 record)"],
    );
    for blank in [
        json!({"prompt": null, "completion": "x"}),
        json!({"prompt": "a", "completion": null}),
        json!({"instruction": " ", "output": "x"}),
    ] {
        let dataset = loaded.read("a.jsonl", lines(&[blank, json!({"prompt": "a ", "completion": "x"})]));
        assert_eq!((dataset.len(), dataset.stats().skipped()), (1, 1));
    }
    let pairs = loaded.read("a.csv", "prompt,chosen,rejected\n,the cat,the dog\na ,x,y\n");
    assert_eq!((pairs.len(), pairs.stats().skipped()), (1, 1));
    assert_mentions(
        loaded.refusal("a.csv", "prompt,completion\n,x\n"),
        &["nothing to supervise", "\"prompt\" is empty"],
    );
}

#[test]
fn a_stray_quote_changes_no_other_row() {
    let loaded = base_llama();
    let expected = "Size?\n⟦\"5\" disk$⟧¦Quote?\n⟦He said \"hi\" twice$⟧¦Colour?\n⟦Red$⟧";
    assert_eq!(taught(&case(&loaded, "one-stray-quote.tsv").unwrap()).1, expected);
    let file = "prompt\tcompletion\na \t\"open\nb \t\"two\nlines\"\n\"c \t\"x \"\"y\"\"\"\nd \tshut\"\n";
    assert_eq!(taught(&loaded.read("a.tsv", file)).1, "a ⟦\"open$⟧¦b ⟦two\nlines$⟧¦\"c ⟦x \"y\"$⟧¦d ⟦shut\"$⟧");
}

#[test]
fn a_tool_call_has_an_object_for_its_arguments() {
    let loaded =
        Folder::of("llama").with_template(&fs::read_to_string(fixture("cases/templates/tools.jinja")).unwrap()).load();
    let expected = "^user\nTide?$\n^assistant\n⟦<tool_call>tide {\"port\": \"Brest\"}</tool_call>$⟧\n";
    for name in ["call-part.jsonl", "args-twice.jsonl"] {
        assert_eq!(taught(&case(&loaded, name).unwrap()).1, expected, "{name}");
    }
    let chat = |answer: Value| json!({"messages": [{"role": "user", "content": "Tide?"}, answer]}).to_string();
    let part = json!({"type": "tool_use", "id": "t", "name": "tide", "input": {"port": "Brest"}});
    assert_eq!(taught(&loaded.read("a.jsonl", chat(json!({"role": "assistant", "content": [part]})))).1, expected);
    let listed = json!({"role": "assistant", "tool_calls": [{"name": "tide", "arguments": "[1]"}]});
    assert_mentions(loaded.refusal("a.jsonl", chat(listed)), &["must be a JSON object"]);
    let weighed = json!({"role": "assistant", "content": "High.", "weight": 0.5});
    assert_mentions(loaded.refusal("a.jsonl", chat(weighed)), &["weight 0.5", "write 1 or 0"]);
}

#[test]
fn line_breaks_that_t5_cannot_hold_are_counted() {
    let warnings = case(&Folder::of("t5").load(), "t5-lines.jsonl").unwrap().warnings().join("\n");
    assert_mentions(warnings, &["t5-lines.jsonl:1: the completion has line breaks", "2 records"]);
}

#[test]
fn a_text_past_the_context_is_learnt_whole() {
    let (loaded, record) = (llama(), json!({"text": "a cat sat. ".repeat(100)}).to_string());
    let dataset = loaded.read("a.jsonl", &record);
    assert_eq!(examples(&dataset).concat().matches("cat").count(), 100);
    assert_eq!((dataset.stats().lost_tokens(), dataset.tokens(0)), (0, 256));
    assert_eq!(loaded.read_with("a.jsonl", &record, &DataOptions::default().max_len(9)).unwrap().stats().tokens(), 9);
}
