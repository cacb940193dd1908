//! The server's limits and guards. `tests/python/check_server.py` uses it through OpenAI's own client.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use lora_core::checkpoint::LoadOptions;
use lora_core::serve::{self, ServeOptions};
use lora_core::{ArchRegistry, ModelFiles};
use lora_tests::fixture;
use serde_json::{Value, json};

use crate::command::{LORA, Workspace};
use crate::toy::assert_mentions;

pub(crate) struct Server {
    /// None for one on a thread of this process.
    process: Option<Child>,
    url: String,
}

impl Server {
    pub(crate) fn start(work: &Workspace, flags: &str) -> Self {
        let mut command = work.program(LORA, &format!("serve --port 0 --json {flags}"));
        let mut process = command.env_remove("LORA_API_KEY").stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self {
            process: Some(process),
            url: serde_json::from_str::<Value>(&line).unwrap()["url"].as_str().unwrap().to_owned(),
        }
    }

    fn post(&self, body: &Value, header: [&str; 2]) -> (u16, Value) {
        let route = if body["messages"].is_null() { "completions" } else { "chat/completions" };
        self.post_to(route, body, header)
    }

    pub(crate) fn get(&self, path: &str) -> (u16, String) {
        let response = ureq::OrAnyStatus::or_any_status(ureq::get(&self.url.replace("/v1", path)).call()).unwrap();
        (response.status(), response.into_string().unwrap())
    }

    pub(crate) fn post_to(&self, route: &str, body: &Value, header: [&str; 2]) -> (u16, Value) {
        let request = ureq::post(&format!("{}/{route}", self.url)).set(header[0], header[1]);
        let response = ureq::OrAnyStatus::or_any_status(request.send_string(&body.to_string())).unwrap();
        (response.status(), serde_json::from_reader(response.into_reader()).unwrap())
    }

    pub(crate) fn ask(&self, body: &Value) -> (u16, Value) {
        self.post(body, ["Accept", "*/*"])
    }

    /// Sends a request that claims `length` bytes, and returns once the status has come.
    fn open(&self, body: &str, length: usize) -> (TcpStream, String) {
        let mut stream = TcpStream::connect(self.url.split('/').nth(2).unwrap()).unwrap();
        write!(stream, "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n{body}")
            .unwrap();
        let mut start = [0; 12];
        stream.read_exact(&mut start).unwrap();
        (stream, String::from_utf8_lossy(&start[9..]).into_owned())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.as_mut().map(|process| process.kill().and_then(|()| process.wait()));
    }
}

#[test]
fn a_cached_start_serves_its_own_adapter_only() {
    let work = Workspace::new();
    work.succeeds("train --model @qwen3 --data train.jsonl --lr 0.05 --steps 3 --out a");
    let server = Server::start(&work, "--adapter one=a");
    for (model, flags, is_cached) in
        [("one", "--adapter a", false), ("base", "--model @qwen3", false), ("one", "--adapter a", true)]
    {
        let (_, reply) =
            server.ask(&json!({"model": model, "prompt": "cat,dog", "max_tokens": 9, "temperature": 1, "seed": 3}));
        let expected =
            work.json(&format!("generate {flags} --raw --prompt cat,dog --max-tokens 9 --temperature 1 --seed 3"));
        assert_eq!(
            (&reply["choices"][0]["text"], &reply["usage"]["completion_tokens"]),
            (&expected["text"], &expected["tokens"])
        );
        let cached = if is_cached { reply["usage"]["prompt_tokens"].as_u64().unwrap() - 1 } else { 0 };
        assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], cached);
    }
    assert_eq!(server.ask(&json!({"model": "a", "prompt": "a"})).1["error"]["code"], "model_not_found");
    assert_eq!(server.ask(&json!({"model": "one", "prompt": "a", "echo": true})).1["error"]["param"], "echo");
    assert_eq!(server.post(&json!({"model": "one", "prompt": "a"}), ["Origin", "http://page.example"]).0, 403);
    assert_mentions(&work.run("serve --adapter base=a --port 0").stderr, &["\"base\" is not free"]);
}

#[test]
fn other_machines_need_a_key() {
    let work = Workspace::new();
    assert_mentions(&work.run("serve --model @qwen3 --host 0.0.0.0 --port 0").stderr, &["needs --api-key"]);
    let server = Server::start(&work, "--model @qwen3 --api-key secret");
    let body = json!({"model": "base", "prompt": "a", "max_tokens": 1});
    let statuses =
        ["", "Bearer secre", "Basic secret", "Bearer secret"].map(|key| server.post(&body, ["Authorization", key]).0);
    assert_eq!(statuses, [401, 401, 401, 200]);
    assert_eq!(["/health", "/metrics"].map(|path| server.get(path).0), [200, 401]);
}

#[test]
fn limits_refuse_at_once_and_a_client_that_hangs_up_frees_its_place() {
    let work = Workspace::new();
    work.copy_model("qwen3", "endless");
    let config = work
        .text("endless/config.json")
        .replace("\"max_position_embeddings\": 256", "\"max_position_embeddings\": 900000");
    std::fs::write(work.path("endless/config.json"), config).unwrap();
    let server = Server::start(&work, "--model endless --batch-size 1 --queue 0 --cache-mb 100");
    let body =
        |tokens: usize, stream: bool| json!({"model": "base", "prompt": "a", "max_tokens": tokens, "stream": stream});
    assert_mentions(&server.ask(&body(800_000, false)).1.to_string(), &["limit of 100 MB"]);
    assert_eq!(server.open("", 1 << 40).1, "413");

    let long = body(150_000, true).to_string();
    let (client, status) = server.open(&long, long.len());
    assert_eq!((&*status, server.ask(&body(1, false)).0), ("200", 429));
    drop(client);
    let start = Instant::now();
    while server.ask(&body(1, false)).0 != 200 {
        assert!(start.elapsed() < Duration::from_secs(20));
    }
}

#[test]
fn a_client_that_stops_reading_loses_its_place() {
    let files = ModelFiles::open(Some(&fixture("models/llama")), None).unwrap();
    let model = files.load(&ArchRegistry::linked().unwrap(), LoadOptions::default()).unwrap();
    let options = ServeOptions::default().port(0).batch_size(1).queue(0).write_timeout(Duration::from_secs(1));
    let mut own = serve::Server::bind(model, files.checkpoint(), options).unwrap();
    // Each event has the model's name, so a few of them fill the system's buffers.
    let name = "a".repeat(900_000);
    own.add_adapter(&name, fixture("peft/llama-start")).unwrap();
    let server = Server { process: None, url: format!("http://{}/v1", own.address()) };
    std::thread::spawn(|| own.run());

    let long = json!({"model": name, "prompt": "a", "max_tokens": 60, "stream": true}).to_string();
    let (mut client, status) = server.open(&long, long.len());
    let short = || server.ask(&json!({"model": "base", "prompt": "a", "max_tokens": 1})).0;
    assert_eq!((&*status, short()), ("200", 429));
    let start = Instant::now();
    while short() != 200 {
        assert!(start.elapsed() < Duration::from_secs(20));
        std::thread::sleep(Duration::from_millis(50));
    }
    assert!(start.elapsed() > Duration::from_millis(500));
    let mut received = Vec::new();
    let _ = client.read_to_end(&mut received);
    assert!(!String::from_utf8_lossy(&received).contains("[DONE]"));
}

#[test]
fn a_chat_past_the_templates_limit_leaves_the_server_serving() {
    let work = Workspace::new();
    work.copy_model("qwen3", "model");
    let template =
        "{% for m in messages %}{{ m.content | indent(99999999999 if m.content == 'big' else 0, true) }}{% endfor %}";
    std::fs::write(work.path("model/chat_template.jinja"), template).unwrap();
    let server = Server::start(&work, "--model model");
    let chat = |content: &str| {
        let body = json!({"model": "base", "messages": [{"role": "user", "content": content}], "max_tokens": 1});
        let sent = ureq::post(&format!("{}/chat/completions", server.url)).send_string(&body.to_string());
        let response = ureq::OrAnyStatus::or_any_status(sent).unwrap();
        (response.status(), response.into_string().unwrap().contains("limit of 512 MiB of memory"))
    };
    assert_eq!(["a", "big", "b"].map(chat), [(200, false), (400, true), (200, false)]);
}
