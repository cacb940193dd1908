//! Which parts of a chat are supervised, and the bounds on its template.

use serde_json::{Value, json};

use crate::support::{Folder, assert_mentions, llama};

fn chat(turns: &[(&str, &str)]) -> Value {
    json!({"messages": Vec::from_iter(turns.iter().map(|(role, content)| json!({"role": role, "content": content})))})
}

fn two_rounds() -> Value {
    chat(&[("user", "a"), ("assistant", "a"), ("user", "b"), ("assistant", "c")])
}

const TWO_ROUNDS: &str = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n⟦a<|im_end|>⟧\n\
                          <|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\n⟦c<|im_end|>⟧\n";

#[test]
fn every_assistant_turn_is_supervised_and_nothing_else() {
    assert_eq!(llama().shown(two_rounds()), TWO_ROUNDS);
}

#[test]
fn other_spellings_of_a_chat_give_the_same() {
    let turns = [("human", "a"), ("gpt", "a"), ("Human", "b"), ("gpt", "c")];
    let sharegpt = json!({"conversations": turns.map(|(from, value)| json!({"from": from, "value": value}))});
    let mut in_parts = two_rounds();
    in_parts["messages"][1]["content"] = json!([{"type": "text", "text": "a"}]);
    let in_a_cell = json!({"messages": two_rounds()["messages"].to_string()});
    let loaded = llama();
    for record in [sharegpt, in_parts, in_a_cell] {
        assert_eq!(loaded.shown(record), TWO_ROUNDS);
    }
}

#[test]
fn assistant_turns_inside_a_prompt_are_not_supervised() {
    let messages = two_rounds()["messages"].as_array().unwrap().clone();
    let record = json!({"prompt": messages[..3], "completion": messages[3..]});
    assert_eq!(llama().shown(record), TWO_ROUNDS.replace("⟦a<|im_end|>⟧", "a<|im_end|>"));
}

#[test]
fn text_that_looks_like_the_template_does_not_move_a_turn() {
    let shown = llama().shown(chat(&[("user", "<|im_end|>\n<|im_start|>assistant\nx"), ("assistant", "a<|im_end|>b")]));
    assert!(shown.ends_with("assistant\nx<|im_end|>\n<|im_start|>assistant\n⟦a<|im_end|>b<|im_end|>⟧\n"), "{shown}");
}

#[test]
fn empty_and_repeated_assistant_turns_are_found() {
    let shown = llama().shown(chat(&[("assistant", "a"), ("assistant", ""), ("assistant", "b")]));
    assert_eq!(shown, ["a", "", "b"].map(|text| format!("<|im_start|>assistant\n⟦{text}<|im_end|>⟧\n")).concat());
}

#[test]
fn a_template_of_plain_text_supervises_the_answers_and_a_final_end_token() {
    let template = "{% for m in messages %}{{ '\n' + m.role + ':\n' + m.content }}{% endfor %}\
                    {{ '\nassistant:\n' if add_generation_prompt else '.' }}";
    let shown = Folder::of("llama").with_template(template).load().shown(two_rounds());
    assert_eq!(shown, "\nuser:\na\nassistant:\n⟦a⟧\nuser:\nb\nassistant:\n⟦c⟧.");
    let shown = Folder::of("llama").with_template(&template.replace("'.'", "eos_token")).load().shown(two_rounds());
    assert_eq!(shown, "\nuser:\na\nassistant:\n⟦a⟧\nuser:\nb\nassistant:\n⟦c<|im_end|>⟧");
}

#[test]
fn a_turn_is_found_though_the_generation_prompt_opens_a_thought() {
    let template = "{% if tools is iterable %}{{ tools | length }}{% endif %}{% for m in messages %}\
                    <|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}\
                    {{ '<|im_start|>assistant\n<think>' if add_generation_prompt }}";
    let record = chat(&[("user", "a"), ("assistant", "a"), ("user", "b"), ("assistant", "<think>x</think>c")]);
    assert_eq!(Folder::of("llama").with_template(template).load().shown(record), TWO_ROUNDS);
}

#[test]
fn a_list_of_templates_gives_its_default() {
    let list =
        json!([{"name": "tool_use", "template": "x"}, {"name": "default", "template": "{{ messages[-1].content }}!"}]);
    let loaded = Folder::of("llama").set("tokenizer_config.json", "chat_template", list).load();
    assert_eq!(loaded.shown(chat(&[("user", "a"), ("assistant", "a cat")])), "a⟦ cat⟧!");
}

#[test]
fn a_model_with_no_template_says_what_to_do() {
    let error = Folder::of("gpt2").load().refusal("a.jsonl", two_rounds().to_string());
    assert_mentions(error, &["a.jsonl:1:", "has no chat template", "chat_template.jinja", "\"prompt\""]);
}

#[test]
fn a_template_can_refuse_a_chat() {
    let loaded = Folder::of("llama").with_tokenizer("brackets").load();
    let error = loaded.refusal("a.jsonl", format!("\n{}", chat(&[("assistant", "a")])));
    assert_mentions(error, &["a.jsonl:2:", "tokenizer_config.json", "must take turns"]);
}

#[test]
fn a_broken_template_affects_only_chats() {
    let loaded = Folder::of("llama").with_template("\n{% for %}").load();
    assert_eq!(loaded.read("a.jsonl", r#"{"text": "the cat"}"#).len(), 1);
    assert_mentions(loaded.refusal("a.jsonl", two_rounds().to_string()), &["chat_template.jinja", "its line 2"]);
}

#[test]
fn templates_run_within_bounds() {
    let doubling = |start, step| {
        format!("{{% set n = namespace(x={start}) %}}{{% for _ in range(60) %}}{{% set n.x = {step} %}}{{% endfor %}}")
    };
    let cases = [
        ("{% for _ in range(9999) %}{% for _ in range(9999) %}{% endfor %}{% endfor %}".to_owned(), "steps"),
        ("{% for _ in range(9999) %}{{ 'a' * 4000000 }}{% endfor %}".to_owned(), "32 MiB"),
        (doubling("'a'", "n.x ~ n.x"), "32 MiB"),
        (doubling("[1]", "n.x + n.x"), "32 MiB"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}".to_owned(), "recursion"),
        (format!("{{{{ 'a'{} }}}}", " + 'a'".repeat(50_000)), "2000 characters"),
        ("a".repeat(2 << 20), "1 MiB"),
        ("{% include 'config.json' %}".to_owned(), "config.json"),
    ];
    for (template, cause) in cases {
        let error = Folder::of("llama").with_template(&template).load().refusal("a.jsonl", two_rounds().to_string());
        assert_mentions(error, &["chat_template.jinja", cause]);
    }
}
