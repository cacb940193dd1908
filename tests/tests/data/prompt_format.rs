//! How a prompt and its answer become one text, and how columns become a prompt and an answer.

use lora_core::checkpoint::LoadOptions;
use lora_core::data::{DataOptions, Objective, PromptFormat};
use lora_core::generate::{GenerateOptions, Generator};
use serde_json::{Value, json};

use crate::support::{Folder, Loaded, assert_mentions, assert_warns, base_llama, examples, llama};

const BARE: &str = "prompt,completion\nTallest tree?,Redwood\n";
const TICKETS: &str =
    "ID,Subject,Body,Priority,Kind\n1,Late,\"No {box}, \"\"yet\"\"\",high,shipping\n2,,Refund,,billing\n";

#[track_caller]
fn shown(loaded: &Loaded, file: &str, options: DataOptions) -> String {
    let dataset = loaded.read_with("a.csv", file, &options).unwrap();
    assert_warns(&dataset, &[]);
    examples(&dataset).join("¦").replace("<|im_start|>", "^").replace("<|im_end|>", "$")
}

#[test]
fn a_bare_question_and_its_answer_are_never_glued() {
    let (instruct, base, new) = (llama(), base_llama(), DataOptions::default);
    for (loaded, options, expected) in [
        (&instruct, new(), "^user\nTallest tree?$\n^assistant\n⟦Redwood$⟧\n"),
        (&instruct, new().system("Be brief."), "^system\nBe brief.$\n^user\nTallest tree?$\n^assistant\n⟦Redwood$⟧\n"),
        (&instruct, new().format(PromptFormat::Plain), "Tallest tree?\n⟦Redwood$⟧"),
        (&instruct, new().separator(" => "), "Tallest tree? => ⟦Redwood$⟧"),
        (&instruct, new().format(PromptFormat::AsWritten), "Tallest tree?⟦Redwood$⟧"),
        (&base, new(), "Tallest tree?\n⟦Redwood$⟧"),
        (&base, new().system("Be brief."), "Be brief.\n\nTallest tree?\n⟦Redwood$⟧"),
    ] {
        assert_eq!(shown(loaded, BARE, options), expected);
    }
    let chat = new().format(PromptFormat::Chat);
    assert_mentions(base.read_with("a.csv", BARE, &chat).unwrap_err(), &["needs a chat template", "instruct"]);
    assert_mentions(instruct.read_with("a.csv", BARE, &chat.separator(" ")).unwrap_err(), &["is for plain prompts"]);
}

#[test]
fn one_odd_record_takes_the_format_of_the_others() {
    let loaded = llama();
    let of = |rows: &str| shown(&loaded, &format!("prompt,completion\n{rows}"), DataOptions::default());
    assert_eq!(of("\"a\n\",x\nb,y\n\"c\n\",z\n"), "a\n⟦x$⟧¦b\n⟦y$⟧¦c\n⟦z$⟧");
    assert_eq!(of("a, x\nb,y\nc, z\n"), "a⟦ x$⟧¦b⟦ y$⟧¦c⟦ z$⟧");
    assert_eq!(of("a,x\nb ,y\nc,z\n").matches("^user").count(), 3);
}

#[test]
fn prompts_for_rewards_go_through_the_template() {
    let options = DataOptions::default().objective(Objective::Grpo).max_tokens(8);
    assert_mentions(
        shown(&llama(), "prompt\nTallest tree?\n", options.clone()),
        &["^user\nTallest tree?$\n^assistant\n"],
    );
    assert!(shown(&base_llama(), "prompt\nTallest tree?\n", options).starts_with("Tallest tree?\n"));
}

#[test]
fn several_columns_make_a_prompt_and_an_answer_in_json() {
    let (loaded, answer) = (base_llama(), DataOptions::default().completion_field("Priority,Kind"));
    assert_eq!(
        shown(&loaded, TICKETS, answer.clone().prompt_field("Subject,Body")),
        "Subject: Late\nBody: No {box}, \"yet\"\n⟦{\"Priority\": \"high\", \"Kind\": \"shipping\"}$⟧¦\
         Subject: \nBody: Refund\n⟦{\"Priority\": null, \"Kind\": \"billing\"}$⟧"
    );
    let templated = shown(&loaded, TICKETS, answer.clone().prompt_template("{{{subject}}}: {Body} "));
    assert!(templated.starts_with("{Late}: No {box}, \"yet\" ⟦{"), "{templated}");
    for (options, why) in [
        (answer.clone().prompt_field("Subject,Text"), "no \"Text\" field"),
        (answer.clone().prompt_template("{Subject"), "a lone {"),
        (answer.clone().prompt_template("Subject"), "names no column"),
        (answer.prompt_template("{Body}").prompt_field("Body"), "choose one"),
    ] {
        assert_mentions(loaded.read_with("a.csv", TICKETS, &options).unwrap_err(), &[why]);
    }
}

#[test]
fn a_classifier_reads_several_columns() {
    let loaded = Folder::of("bert")
        .load_with(&LoadOptions::default().labels(["billing", "shipping"].map(String::from).to_vec()));
    let options = DataOptions::default().text_field("Subject,Body").label_field("Kind").ignore_fields(["Priority"]);
    let joined =
        "text,label\n\"Subject: Late\nBody: No {box}, \"\"yet\"\"\",shipping\n\"Subject: \nBody: Refund\",billing\n";
    assert_eq!(
        loaded.read_with("a.csv", TICKETS, &options).unwrap().fingerprint(),
        loaded.read("b.csv", joined).fingerprint()
    );
}

#[test]
fn the_end_token_of_a_model_with_towers_is_in_its_text_config() {
    let ids = |ends: Value| {
        let folder = Folder::of("qwen3_5").with_tokenizer("thinking");
        std::fs::remove_file(folder.path("generation_config.json")).unwrap();
        let folder = folder.set("config.json", "eos_token_id", Value::Null);
        let loaded = folder.set("config.json", "text_config", json!({ "eos_token_id": ends })).load();
        let options = GenerateOptions::default().max_tokens(3);
        Generator::new(&loaded.checkpoint)
            .unwrap()
            .generate(&loaded.model, "a", &options, |_| Ok(()))
            .unwrap()
            .ids()
            .to_vec()
    };
    let unended = ids(json!([]));
    assert_eq!((unended.len(), ids(unended[0].into()).len()), (3, 0));
}
