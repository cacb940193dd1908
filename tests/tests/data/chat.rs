//! Which parts of a chat are supervised, and the bounds on its template.

use serde_json::{Value, json};

use crate::support::{Folder, assert_mentions, assert_warns, examples, llama};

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
fn repeated_assistant_turns_are_found_and_a_blank_one_is_not_learnt() {
    let shown = llama().shown(chat(&[("assistant", "a"), ("assistant", ""), ("assistant", "b")]));
    let turns = ["⟦a<|im_end|>⟧", "<|im_end|>", "⟦b<|im_end|>⟧"];
    assert_eq!(shown, turns.map(|turn| format!("<|im_start|>assistant\n{turn}\n")).concat());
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
    let loaded = Folder::of("llama").with_template(template).load();
    let dataset = loaded.read("a.jsonl", record.to_string());
    let (first, second) = (
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\n",
    );
    let expected = [
        format!("{first}<think>⟦\n</think>\n\na<|im_end|>⟧"),
        format!("{first}a<|im_end|>\n{second}<think>⟦x</think>c<|im_end|>⟧"),
    ];
    assert_eq!(examples(&dataset), expected);
    assert_eq!((dataset.stats().records(), dataset.stats().examples()), (1, 2));
    assert_warns(&dataset, &[&["a.jsonl:1:", "has no reasoning"]]);
}

#[test]
fn a_list_of_templates_gives_its_default_and_one_for_tools() {
    let each = "{% for m in messages %}{{ m.content }}!{% endfor %}";
    let list = json!([{"name": "tool_use", "template": format!("{{{{ tools[0].name }}}}:{each}")}, {"name": "default", "template": each}]);
    let loaded = Folder::of("llama").set("tokenizer_config.json", "chat_template", list).load();
    let mut record = chat(&[("user", "a"), ("assistant", "a cat")]);
    assert_eq!(loaded.shown(record.clone()), "a!⟦a cat⟧!");
    record["tools"] = json!([{"name": "find"}]);
    assert_eq!(loaded.shown(record.clone()), "find:a!⟦a cat⟧!");

    loaded.folder.write("chat_template.jinja", each);
    loaded.folder.write("additional_chat_templates/tool_use.jinja", format!("{{{{ tools }}}}{each}"));
    assert_eq!(loaded.shown(record), "[{'name': 'find'}]a!⟦a cat⟧!");
}

#[test]
fn reasoning_is_learnt_in_whichever_field_it_stands() {
    let answer = |message: Value| json!({"messages": [{"role": "user", "content": "a"}, message]});
    let parts = json!([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "b"}]);
    let records = [
        json!({"role": "assistant", "content": "<think>\nhm\n</think>\n\nb"}),
        json!({"role": "assistant", "content": "b", "reasoning_content": "hm"}),
        json!({"role": "assistant", "content": "b", "thinking": "hm"}),
        json!({"role": "assistant", "content": parts}),
    ];
    let loaded = llama();
    for message in records {
        assert_mentions(loaded.shown(answer(message)), &["assistant\n⟦<think>\nhm\n</think>\n\nb<|im_end|>⟧"]);
    }
}

#[test]
fn a_records_variables_reach_the_template() {
    let template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}\
                    {{ '<think></think>' if add_generation_prompt and enable_thinking is false }}";
    let loaded = Folder::of("llama").with_template(template).load();
    let record = |answer: &str| {
        let mut record = chat(&[("user", "a"), ("assistant", answer)]);
        record["chat_template_kwargs"] = json!({"enable_thinking": false, "mood": "calm"});
        record.to_string()
    };
    let dataset = loaded.read("a.jsonl", record("b"));
    assert_eq!(examples(&dataset), ["a<|im_end|><think></think>⟦b<|im_end|>⟧"]);
    assert_warns(&dataset, &[&["makes no use of \"mood\""]]);
    assert_mentions(
        loaded.refusal("a.jsonl", record("<think>hm</think>b")),
        &["closes the thought", "enable_thinking"],
    );
}

#[test]
fn no_token_straddles_the_end_of_the_generation_prompt() {
    let template =
        "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else ' th' }}{% endfor %}";
    let loaded = Folder::of("llama").with_template(template).load();
    assert_eq!(loaded.shown(chat(&[("user", "a"), ("assistant", "e cat")])), "a th⟦e cat<|im_end|>⟧");
}

#[test]
fn text_that_a_template_leaves_out_is_refused_or_warned_of() {
    let without = |role: &str| {
        let template =
            format!("{{% for m in messages %}}{{{{ m.content if m.role != '{role}' }}}}<|im_end|>{{% endfor %}}");
        Folder::of("llama").with_template(&template).load()
    };
    let record = chat(&[("system", "Be kind."), ("user", "Why?"), ("assistant", "So.")]).to_string();
    assert_mentions(
        without("system").refusal("a.jsonl", &record),
        &["leaves out the system prompt", "`chat_template`"],
    );
    let mut cited = chat(&[("user", "Why?"), ("assistant", "So.")]);
    cited["documents"] = json!([{"text": "So it is."}]);
    assert_mentions(without("tool").refusal("a.jsonl", cited.to_string()), &["`ignore_field` documents"]);
    assert_mentions(without("user").refusal("a.jsonl", &record), &["message 2", "text of the user", "`chat_template`"]);
    assert_mentions(without("assistant").refusal("a.jsonl", &record), &["message 3", "text of the assistant"]);
}

#[test]
fn a_split_keeps_the_examples_of_one_chat_together() {
    let loaded = Folder::of("llama").with_tokenizer("thinking").load();
    let own = |word| chat(&[("user", word), ("assistant", "a"), ("user", "b"), ("assistant", "c")]).to_string();
    let dataset = loaded.read("a.jsonl", ["a", "b", "c", "d", "e"].map(own).join("\n"));
    for seed in 0..5 {
        let (train, held_out) = dataset.split(0.4, seed).unwrap();
        assert_eq!([train.len(), train.stats().records(), held_out.len(), held_out.stats().records()], [6, 3, 4, 2]);
    }
}

#[test]
fn a_template_is_told_the_date_that_was_given() {
    let loaded = Folder::of("llama")
        .with_template("{{ strftime_now('%d %b %Y %H') }}{{ messages|map(attribute='content')|join }}")
        .load();
    let options = lora_core::data::DataOptions::default().date("2026-01-31T23:00:00-08:00");
    let dataset =
        loaded.read_with("a.jsonl", chat(&[("user", ":"), ("assistant", "b")]).to_string(), &options).unwrap();
    assert_eq!(examples(&dataset), ["31 Jan 2026 23:⟦b⟧"]);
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

fn refusal_by(template: &str) -> String {
    Folder::of("llama").with_template(template).load().refusal("a.jsonl", two_rounds().to_string())
}

#[test]
fn a_whole_rendering_has_one_bound_of_memory_and_stack() {
    let repeating = |start, step, times| {
        format!(
            "{{% set n = namespace(x={start}) %}}{{% for _ in range({times}) %}}{{% set n.x = {step} %}}{{% endfor %}}"
        )
    };
    let (memory, stack) = ("limit of 512 MiB of memory", "limit of 2 MiB of stack");
    let cases = [
        (String::from_iter((0..200).map(|n| format!("{{% set v{n} = 'a' * (30000000 + messages|length) %}}"))), memory),
        (repeating("'a'", "n.x ~ n.x", 60), memory),
        ("{{ 'a' | indent(99999999999, true) }}".to_owned(), memory),
        ("{% set x %}{% for _ in range(9999) %}{{ 'a' * 4000000 }}{% endfor %}{% endset %}".to_owned(), memory),
        ("{% for _ in range(9999) %}{{ 'a' * 4000000 }}{% endfor %}".to_owned(), "limit of 32 MiB"),
        (format!("{{% if 0 %}}{}{{% endif %}}", "{% elif 0 %}".repeat(8000)), stack),
        (format!("{{{{ x{} }}}}", " + x".repeat(50_000)), stack),
        (repeating("[]", "[n.x]", 99_999), stack),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}".to_owned(), "limit"),
        ("{% include 'config.json' %}".to_owned(), "config.json"),
    ];
    for (template, cause) in cases {
        assert_mentions(refusal_by(&template), &["chat_template.jinja", cause]);
    }
}

#[test]
fn a_few_slow_steps_end_at_the_limit_of_time() {
    let slow = "{% set s='a '*100000 %}{% for a in range(99999) %}{% if s.split()|sort|unique|list|length %}{% endif %}{% endfor %}";
    assert_mentions(refusal_by(slow), &["chat_template.jinja", "limit of 5 seconds", "`chat_template`"]);
}

#[test]
fn a_chat_past_the_limit_leaves_the_template_to_the_others() {
    let template = "{% for m in messages %}{% if m.content == 'big' or tools %}{{ 'a' | indent(99999999999, true) }}\
                    {% endif %}<{{ m.content }}>{% endfor %}";
    let loaded = Folder::of("llama").with_template(template).load();
    let mut with_tools = chat(&[("user", "a"), ("assistant", "b")]);
    with_tools["tools"] = json!([{"name": "find"}]);
    for record in [chat(&[("user", "big"), ("assistant", "b")]), with_tools] {
        assert_mentions(loaded.refusal("a.jsonl", record.to_string()), &["a.jsonl:1:", "512 MiB of memory"]);
    }
    assert_eq!(loaded.shown(chat(&[("user", "a"), ("assistant", "b")])), "<a>⟦<b⟧>");
}
