//! Tool calls and their results, through templates that each want another form of them.

use serde_json::{Value, json};

use crate::support::{Folder, Loaded, assert_mentions, assert_warns, examples};

/// A template that shows the tools' names, then each message, with `call` for each `c` and `result` for a tool's `m`.
fn template(call: &str, result: &str) -> Loaded {
    let source = format!(
        "{{% for t in tools or [] %}}{{{{ t.function.name }}}}:{{% endfor %}}{{% for m in messages %}}\
         {{% if m.tool_calls %}}{{% for c in m.tool_calls %}}{call}{{% endfor %}}{{% elif m.role == 'tool' %}}{result}\
         {{% else %}}{{{{ m.content }}}}{{% endif %}}<|im_end|>{{% endfor %}}"
    );
    Folder::of("llama").with_template(&source).load()
}

const AS_JSON: &str = "{{ c.function.name }}{{ c.function.arguments | tojson }}";

fn call(id: &str, place: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": "f", "arguments": json!({"x": place}).to_string()}})
}

fn record(turns: &[Value]) -> String {
    let messages =
        [&[json!({"role": "user", "content": "q"})], turns, &[json!({"role": "assistant", "content": "z"})]].concat();
    json!({"messages": messages, "tools": [{"name": "f", "parameters": {}}]}).to_string()
}

fn shown(loaded: &Loaded, record: &str) -> String {
    examples(&loaded.read("a.jsonl", record)).join("¦").replace("<|im_end|>", "$")
}

fn two_calls() -> String {
    record(&[
        json!({"role": "assistant", "content": null, "tool_calls": [call("call_first", "a"), call("call_second", "b")]}),
        json!({"role": "tool", "tool_call_id": "call_second", "content": {"ok": true}}),
        json!({"role": "tool", "tool_call_id": "call_first", "content": "1"}),
    ])
}

#[test]
fn arguments_and_results_are_json_whatever_the_template_does_with_them() {
    let expected = r#"f:q$⟦f{"x": "a"}f{"x": "b"}$⟧{"ok": true}$1$⟦z$⟧"#;
    assert_eq!(shown(&template(AS_JSON, "{{ m.content }}"), &two_calls()), expected);
    assert_eq!(shown(&template(AS_JSON, "{{ m.content if m.content is string }}"), &two_calls()), expected);
    assert_eq!(shown(&template(AS_JSON, "{{ m.content | tojson }}"), &two_calls()), expected.replace("$1$", "$\"1\"$"));
    for as_text in ["{{ c.function.name + c.function.arguments }}", "{{ c.function.name }}{{ c.function.arguments }}"] {
        assert_eq!(shown(&template(as_text, "{{ m.content }}"), &two_calls()), expected.replace("\"x\": ", "\"x\":"));
    }
}

#[test]
fn calls_in_a_row_are_one_turn_in_every_form() {
    let loaded = template(AS_JSON, "{{ m.content }}");
    let bare = |place| json!({"name": "f", "arguments": {"x": place}});
    let sharegpt = |value: Value| json!({"from": "function_call", "value": value.to_string()});
    let result = json!({"from": "observation", "value": "1"});
    for turns in [
        vec![sharegpt(json!([bare("a"), bare("b")])), result.clone()],
        vec![sharegpt(bare("a")), sharegpt(bare("b")), result.clone()],
        vec![
            json!({"role": "assistant", "function_call": bare("a")}),
            json!({"role": "assistant", "tool_calls": [call("i", "b")]}),
            result,
        ],
    ] {
        assert_eq!(shown(&loaded, &record(&turns)), r#"f:q$⟦f{"x": "a"}f{"x": "b"}$⟧1$⟦z$⟧"#);
    }
}

#[test]
fn a_template_of_one_call_a_turn_gets_each_with_its_own_result() {
    let loaded =
        template(&format!("{{{{ raise_exception('one call') if not loop.first }}}}{AS_JSON}"), "{{ m.content }}");
    assert_eq!(shown(&loaded, &two_calls()), r#"f:q$⟦f{"x": "a"}$⟧1$⟦f{"x": "b"}$⟧{"ok": true}$⟦z$⟧"#);
    assert_warns(&loaded.read("a.jsonl", two_calls()), &[&["one tool call a turn"]]);
}

#[test]
fn a_template_that_wants_short_ids_gets_them_on_the_call_and_its_result() {
    let checked = |id: &str| {
        format!("{{{{ raise_exception('nine') if {id} is undefined or {id} | length != 9 }}}}#{{{{ {id} }}}}#")
    };
    let loaded = template(
        &format!("{}{AS_JSON}", checked("c.id")),
        &format!("{}{{{{ m.content }}}}", checked("m.tool_call_id")),
    );
    let ids = |record: &str| Vec::from_iter(shown(&loaded, record).split('#').skip(1).step_by(2).map(str::to_owned));
    let [first, second, of_second, of_first] = &ids(&two_calls())[..] else { panic!() };
    assert!(first == of_first && second == of_second && first != second);
    assert_warns(&loaded.read("a.jsonl", two_calls()), &[&["ids of nine characters"]]);

    let without = record(&[
        json!({"from": "function_call", "value": {"name": "f"}}),
        json!({"from": "observation", "value": "1"}),
    ]);
    assert!(matches!(&ids(&without)[..], [call, result] if call == result));
}

#[test]
fn a_template_that_only_describes_calls_gets_them_as_text() {
    let source = "{{ 'Use <tool_call>.' if tools }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}";
    let record = record(&[json!({"role": "assistant", "content": "So:", "tool_calls": [call("i", "a")]})]);
    let expected =
        "Use <tool_call>.q$⟦So:\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": \"a\"}}\n</tool_call>$z$⟧";
    assert_eq!(shown(&Folder::of("llama").with_template(source).load(), &record), expected);
}

#[test]
fn a_call_that_would_lose_something_is_refused() {
    let loaded = template(AS_JSON, "{{ m.content }}");
    let with_text = record(&[json!({"role": "assistant", "content": "Let me see.", "tool_calls": [call("i", "a")]})]);
    assert_mentions(loaded.refusal("a.jsonl", with_text), &["cannot show text beside a tool call", "`chat_template`"]);
    let broken = record(&[json!({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{'x': 1}"}]})]);
    assert_mentions(loaded.refusal("a.jsonl", broken), &["a.jsonl:1:", "\"arguments\"", "not JSON"]);
    let unnamed = record(&[json!({"from": "function_call", "value": "f(1)"})]);
    assert_mentions(loaded.refusal("a.jsonl", unnamed), &["messages[1] has a tool call that is not JSON"]);
}
