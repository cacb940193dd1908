//! Reasoning, tool calls, schemas and encoders, through the commands and the server.

use std::fs;

use lora_tests::{fixture, model_with_template, templates_in};
use serde_json::{Value, json};

use crate::bad_input::fails;
use crate::command::Workspace;
use crate::serving::Server;
use crate::toy::assert_mentions;

const BY_HEART: &str = "--target all-linear,lm_head --lr 0.01 --steps 80";

fn in_style(style: &str) -> Workspace {
    let work = Workspace::new();
    model_with_template(
        &fs::read_to_string(fixture(&format!("data/templates/answers/{style}.jinja"))).unwrap(),
        &work.path("model"),
    );
    work
}

fn user() -> Value {
    json!({"role": "user", "content": "Q"})
}

fn tool(name: &str, properties: &Value, required: &[&str]) -> Value {
    let parameters =
        json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

/// With the keys of `more` too.
fn ask(server: &Server, model: &str, more: Value) -> (u16, Value) {
    let mut body = json!({"model": model, "messages": [user()], "max_tokens": 200});
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    server.ask(&body)
}

#[test]
fn an_empty_thought_is_no_part_of_the_answer() {
    let work = in_style("json");
    work.write_records(
        "a.jsonl",
        [json!({"messages": [user(), {"role": "assistant", "content": "yes"}], "right": "yes"})],
    );
    work.succeeds(&format!("train --model model --data a.jsonl --ignore-field right {BY_HEART} --out out"));
    assert_eq!(work.json("eval --adapter out --data a.jsonl --generate")["exact_match"], 1.0);
    assert_eq!(work.succeeds("generate --adapter out --prompt Q").stdout, "yes\n");
    work.write_records("b.jsonl", [json!({"prompt": "Q", "wanted": "yes"})]);
    let score = work.json("eval --adapter out --data b.jsonl --reward equals:wanted --max-tokens 12");
    assert!(score["reward"].as_f64().unwrap() > 0.6, "{score}");
}

#[test]
fn reasoning_and_calls_reach_every_command() {
    for style in ["channels", "tagged"] {
        let (work, tools) = (in_style(style), json!([tool("wx", &json!({"city": {"type": "string"}}), &["city"])]));
        let call = json!({"type": "function", "function": {"name": "wx", "arguments": r#"{"city": "75"}"#}});
        let answer = json!({"role": "assistant", "content": null, "reasoning_content": "hm", "tool_calls": [call]});
        work.write_records("a.jsonl", [json!({"messages": [user(), answer], "tools": tools})]);
        work.succeeds(&format!("train --model model --data a.jsonl {BY_HEART} --out out"));
        assert_eq!(work.json("eval --adapter out --data a.jsonl --generate")["exact_match"], 1.0);
        let row = work.json("generate --adapter out --data a.jsonl")[0].take();
        assert_eq!(
            json!([row["generated"], row["reasoning"], row["tool_calls"]]),
            json!(["", "hm", [{"name": "wx", "arguments": {"city": "75"}}]])
        );

        let server = Server::start(&work, "--adapter out");
        for choice in [json!("auto"), json!("required"), json!({"type": "function", "function": {"name": "wx"}})] {
            let more = json!({"tools": tools, "tool_choice": choice, "parallel_tool_calls": false, "prompt_cache_retention": "24h"});
            let reply = ask(&server, "out", more).1["choices"][0].take();
            let (message, function) = (&reply["message"], json!({"name": "wx", "arguments": r#"{"city":"75"}"#}));
            assert_eq!(
                json!([reply["finish_reason"], message["content"], message["reasoning_content"]]),
                json!(["tool_calls", null, "hm"])
            );
            assert_eq!(message["tool_calls"][0]["function"], function);
        }
        let length = |effort| {
            ask(&server, "out", json!({"reasoning_effort": effort, "max_tokens": 1})).1["usage"]["prompt_tokens"]
                .as_u64()
        };
        assert!(length("none") > length("high"));
    }
}

#[test]
fn a_forced_call_fits_its_schema_in_every_syntax() {
    let work = Workspace::new();
    let properties = json!({
        "unit": {"type": "string", "enum": ["C", "F"]}, "days": {"type": "integer", "minimum": 1, "maximum": 5},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"}, "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    });
    let tools = json!([tool("wx", &properties, &["days", "code"]), tool("now", &json!({}), &[])]);
    for (name, template) in templates_in(&fixture("data/templates/answers")) {
        model_with_template(&template, &work.path(&name));
        let server = Server::start(&work, &format!("--model {name}"));
        let more = json!({"tools": tools, "tool_choice": "required", "parallel_tool_calls": false, "reasoning_effort": "none", "temperature": 1, "seed": 0, "n": 10});
        let (_, reply) = ask(&server, "base", more);
        let ended = Vec::from_iter(
            reply["choices"].as_array().expect(&name).iter().filter(|it| it["finish_reason"] != "length"),
        );
        assert!(
            ended.len() > 4 && ended.iter().any(|it| it["message"]["tool_calls"][0]["function"]["name"] == "wx"),
            "{reply}"
        );
        for choice in ended {
            let [call] = &choice["message"]["tool_calls"].as_array().unwrap_or_else(|| panic!("{name}: {choice}"))[..]
            else {
                panic!()
            };
            let arguments: Value = call["function"]["arguments"].as_str().unwrap().parse().unwrap();
            let fits = arguments["days"].as_u64().is_some_and(|days| (1..=5).contains(&days))
                && arguments["code"].as_str().is_some_and(|code| code.len() == 2)
                && [json!("C"), json!("F"), Value::Null].contains(&arguments["unit"]);
            assert!(if call["function"]["name"] == "wx" { fits } else { arguments == json!({}) }, "{name}: {call}");
        }
    }
}

#[test]
fn the_server_follows_or_refuses_each_parameter() {
    let work = Workspace::new();
    let server = Server::start(&work, "--model @qwen3");
    let text = |reply: &Value, index: usize| reply["choices"][index]["message"]["content"].clone();
    let sampled = |seed, n| ask(&server, "base", json!({"temperature": 1, "seed": seed, "n": n, "max_tokens": 5})).1;
    let (two, second) = (sampled(4, 2), sampled(5, 1));
    assert_eq!((text(&two, 1), &two["usage"]["prompt_tokens"]), (text(&second, 0), &second["usage"]["prompt_tokens"]));

    let (_, biased) =
        ask(&server, "base", json!({"logit_bias": {"67": 100}, "max_tokens": 2, "logprobs": true, "top_logprobs": 2}));
    let first = &biased["choices"][0]["logprobs"]["content"][0];
    assert_eq!(json!([text(&biased, 0), first["token"], first["bytes"]]), json!(["aa", "a", [97]]));
    assert!(first["logprob"].as_f64() < first["top_logprobs"][1]["logprob"].as_f64());

    let complete = |prompt: Value| {
        server.ask(&json!({"model": "base", "prompt": prompt, "max_tokens": 4, "logprobs": 1})).1["choices"].take()
    };
    let (listed, alone) = (complete(json!(["b", "a"])), complete(json!([67])));
    assert_eq!(json!([listed[1]["text"], listed[1]["logprobs"]]), json!([alone[0]["text"], alone[0]["logprobs"]]));

    let unsatisfiable =
        json!({"type": "json_schema", "json_schema": {"schema": {"type": "string", "minLength": 2, "maxLength": 1}}});
    for more in [
        json!({"tools": [tool("a", &json!({}), &[])], "messages": [{"role": "user", "content": "a"}]}),
        json!({"response_format": unsatisfiable, "stream": true}),
        json!({"tool_choice": "required"}),
        json!({"top_logprobs": 2}),
        json!({"logit_bias": {"9999": 1}}),
        json!({"n": 129}),
        json!({"reasoning_effort": "some"}),
    ] {
        assert_eq!(ask(&server, "base", more.clone()).0, 400, "{more}");
    }
    let counted = [
        r#"lora_requests_total{route="/v1/chat/completions",status="400"} 7"#,
        r#"lora_tokens_total{kind="completion",model="base"} 29"#,
    ];
    assert_mentions(&server.get("/metrics").1, &counted);
}

#[test]
fn the_commands_take_a_schema_from_a_file() {
    let work = Workspace::new();
    fs::write(work.path("s.json"), r#"{"name": "a", "schema": {"enum": [[1, "a"]]}}"#).unwrap();
    fs::write(work.path("example.json"), r#"{"kind": "cat"}"#).unwrap();
    let answer = work.json("generate --model @qwen3 --prompt a --json-schema s.json");
    assert_eq!(answer["text"].as_str().unwrap().parse::<Value>().unwrap(), json!([1, "a"]));
    fails(
        &work,
        "generate --model @qwen3 --prompt a --json-schema example.json",
        &["example.json", "is no JSON schema"],
    );
    work.write_records("a.jsonl", [json!({"prompt": "a", "completion": "b"})]);
    for command in ["generate", "eval --generate"] {
        fails(
            &work,
            &format!("{command} --model @qwen3 --data a.jsonl --json-schema s.json --out s.json --overwrite"),
            &["the JSON schema"],
        );
    }
}

#[test]
fn adapters_with_heads_of_their_own_share_a_server() {
    let work = Workspace::new();
    fs::write(work.path("mail.csv"), "text,label\ngood,ham\nvery good,ham\nbad,spam\n").unwrap();
    fs::write(work.path("scored.csv"), "text,text_pair,score\ngood,film,0.9\ngood,bad,0.1\n").unwrap();
    for (data, out) in [("mail.csv", "mail"), ("scored.csv --label-field score", "rank"), ("%triplets.jsonl", "near")] {
        work.succeeds(&format!("train --model @bert --data {data} --lr 0.02 --steps 2 --out {out}"));
    }
    let server = Server::start(&work, "--adapter mail --adapter rank --adapter near");
    let post = |route, body: Value| server.post_to(route, &body, ["Accept", "*/*"]);
    let classes = post("classify", json!({"model": "mail", "input": "bad"})).1;
    assert_eq!(classes["data"][0]["probabilities"], work.json("predict --adapter mail bad")[0]["probabilities"]);
    let vectors = post("embeddings", json!({"model": "near", "input": ["good", "bad"]})).1;
    assert_eq!(vectors["data"][1]["embedding"], work.json("embed --adapter near good bad")[1]);

    let values = work.json("predict --adapter rank good --pair film --pair bad");
    let [first, second] = [0, 1].map(|index| values[index]["value"].as_f64().unwrap());
    let ranked =
        post("rerank", json!({"model": "rank", "query": "good", "documents": ["film", {"text": "bad"}], "top_n": 1})).1;
    let [best] = &ranked["results"].as_array().unwrap()[..] else { panic!("{ranked}") };
    assert_eq!(best["index"], usize::from(second > first));
    assert!((best["relevance_score"].as_f64().unwrap() - 1.0 / (1.0 + (-first.max(second)).exp())).abs() < 1e-6);

    let long = "good ".repeat(900);
    assert_eq!(
        post("embeddings", json!({"model": "near", "input": long})).1["error"]["code"],
        "context_length_exceeded"
    );
    assert_eq!(post("embeddings", json!({"model": "near", "input": long, "truncate": true})).0, 200);
    assert_mentions(&post("embeddings", json!({"model": "mail", "input": "a"})).1.to_string(), &["/v1/classify"]);
    assert_mentions(&ask(&server, "near", json!({})).1.to_string(), &["/v1/embeddings"]);
    fails(&work, "serve --model @vit --port 0", &["images cannot be served"]);
}
