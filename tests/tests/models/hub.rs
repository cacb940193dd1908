//! Downloads, from a stand-in for the hub that each test starts on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use tempfile::TempDir;

use crate::support::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves each tiny model under every owner. The owner's name says how it behaves.
struct Hub {
    endpoint: String,
    home: TempDir,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    requests: Mutex<Vec<String>>,
    is_down: AtomicBool,
}

impl Hub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (endpoint, state) = (format!("http://{}", listener.local_addr().unwrap()), Arc::<State>::default());
        let (address, shared) = (endpoint.clone(), state.clone());
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| serve(&stream, &address, &shared)));
        Self { endpoint, home: TempDir::new().unwrap(), state }
    }

    fn lora(&self) -> Command {
        let mut command = lora();
        command.env_clear().env("RAYON_NUM_THREADS", "1");
        command.env("HF_ENDPOINT", &self.endpoint).env("HF_HOME", self.home.path());
        command
    }

    fn eval(&self, id: &str) -> Command {
        let mut command = self.lora();
        command.args(["eval", "--model", id, "--data"]).arg(peft("tokens.jsonl"));
        command
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.requests.lock().unwrap())
    }
}

fn serve(mut stream: &TcpStream, address: &str, state: &State) {
    let lines = BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let request = lines.collect::<Vec<_>>().join("\n");
    state.requests.lock().unwrap().push(request.clone());
    if !state.is_down.load(Ordering::SeqCst) {
        let (status, headers, body) = answer(&request, address);
        let _ = write!(stream, "HTTP/1.1 {status} -\r\nConnection: close\r\n{headers}\r\n");
        let _ = stream.write_all(if request.starts_with("HEAD") { &[] } else { &body });
    }
}

fn answer(request: &str, address: &str) -> (u16, String, Vec<u8>) {
    let empty = |status, headers: &str| (status, format!("{headers}Content-Length: 0\r\n"), Vec::new());
    let path = request.split(' ').nth(1).unwrap_or_default();
    let ["", owner, model, "resolve", _, name] = path.split('/').collect::<Vec<_>>()[..] else { return empty(400, "") };
    if !model_folder(model).exists() {
        return empty(401, "X-Error-Code: RepoNotFound\r\n");
    }
    if owner == "gated" && !request.contains("Bearer letmein") {
        return empty(401, "X-Error-Code: GatedRepo\r\n");
    }
    if owner == "renamed" {
        return empty(307, &format!("Location: {}\r\n", path.replace("renamed", "tiny")));
    }
    let Ok(content) = fs::read(model_folder(model).join(name)) else {
        return empty(404, "X-Error-Code: EntryNotFound\r\n");
    };
    let etag = if owner == "stray" { "../../../stray".to_owned() } else { name.replace('.', "-") };
    let version = format!("X-Repo-Commit: {COMMIT}\r\n");
    if owner == "lfs" {
        let storage = format!("Location: {address}{}\r\n", path.replace("lfs", "tiny"));
        return empty(
            302,
            &format!("{version}{storage}X-Linked-Etag: \"{etag}\"\r\nX-Linked-Size: {}\r\n", content.len()),
        );
    }
    let start = request.split_once("Range: bytes=").map(|(_, rest)| rest.split('-').next().unwrap().parse().unwrap());
    let mut body = content[start.unwrap_or(0)..].to_vec();
    let headers = format!("{version}ETag: W/\"{etag}\"\r\nContent-Length: {}\r\n", body.len());
    if owner == "flaky" && start.is_none() {
        body.truncate(body.len() / 2);
    }
    (if start.is_some() { 206 } else { 200 }, headers, body)
}

#[track_caller]
fn assert_scores_like(command: &mut Command, name: &str) {
    let expected = loss(&load(model_folder(name)), &peft("tokens.jsonl"));
    assert!((json_of(command)["loss"].as_f64().unwrap() - expected).abs() < 1e-4);
}

#[test]
fn a_model_is_downloaded_once_into_pythons_cache() {
    let hub = Hub::start();
    assert_scores_like(&mut hub.eval("tiny/llama3"), "llama3");
    let repository = hub.home.path().join("hub/models--tiny--llama3");
    assert_eq!(fs::read_to_string(repository.join("refs/main")).unwrap(), COMMIT);
    let cached = repository.join("snapshots").join(COMMIT).join("config.json");
    assert_eq!(read_json(cached), read_json(model_folder("llama3/config.json")));
    assert_eq!(hub.take_requests().iter().filter(|request| request.starts_with("GET")).count(), 5);

    assert_scores_like(&mut hub.eval("tiny/llama3"), "llama3");
    assert_eq!(hub.take_requests(), [""; 0]);
}

#[test]
fn redirects_are_followed_and_a_broken_download_resumes() {
    let hub = Hub::start();
    for id in ["renamed/llama", "lfs/llama", "flaky/llama"] {
        assert_scores_like(&mut hub.eval(id), "llama");
    }
    assert!(hub.take_requests().iter().any(|request| request.contains("flaky") && request.contains("Range: bytes=")));
}

#[test]
fn several_processes_can_fetch_one_model_at_once() {
    let hub = Hub::start();
    let start = |_| hub.eval("tiny/llama").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    assert_eq!([0; 3].map(start).map(|mut child| child.wait().unwrap().code()), [Some(0); 3]);
    let is_download = |request: &&String| request.starts_with("GET") && request.contains("model.safetensors");
    assert_eq!(hub.take_requests().iter().filter(is_download).count(), 1);
}

#[test]
fn with_no_network_a_cached_model_still_loads() {
    let hub = Hub::start();
    json_of(hub.lora().args(["inspect", "tiny/mistral"]));
    hub.state.is_down.store(true, Ordering::SeqCst);
    assert_scores_like(&mut hub.eval("tiny/mistral"), "mistral");
    let message = failure_of(&mut hub.eval("tiny/qwen2"));
    assert!(message.contains("tiny/qwen2") && message.contains("cannot be reached"), "{message}");
}

#[test]
fn hf_hub_offline_sends_nothing() {
    let (hub, cache) = (Hub::start(), TempDir::new().unwrap());
    json_of(hub.lora().env("HF_HUB_CACHE", cache.path()).args(["inspect", "tiny/mistral"]));
    hub.take_requests();
    assert_scores_like(
        hub.eval("tiny/mistral").env("HF_HUB_CACHE", cache.path()).env("HF_HUB_OFFLINE", "1"),
        "mistral",
    );
    let message = failure_of(hub.eval("tiny/mistral").env("HF_HUB_OFFLINE", "true"));
    assert!(message.contains("tiny/mistral") && message.contains("HF_HUB_OFFLINE"), "{message}");
    assert_eq!(hub.take_requests(), [""; 0]);
}

#[test]
fn a_misspelt_id_is_named() {
    let hub = Hub::start();
    let message = failure_of(&mut hub.eval("tiny/lamma"));
    assert!(message.contains("tiny/lamma") && message.contains("spelling"), "{message}");
    assert_eq!(fs::read_dir(&hub.home).unwrap().count(), 0);
}

#[test]
fn a_gated_model_needs_a_token() {
    let hub = Hub::start();
    let message = failure_of(hub.eval("gated/llama").env("HF_TOKEN", "wrong-secret"));
    assert!(message.contains("is gated") && message.contains("HF_TOKEN") && !message.contains("secret"), "{message}");
    assert_scores_like(hub.eval("gated/llama").env("HF_TOKEN", "letmein"), "llama");
    json_of(hub.lora().env("HF_TOKEN", "letmein").args(["inspect", "gated/mistral"]));
    assert_scores_like(&mut hub.eval("gated/mistral"), "mistral");
    fs::write(hub.home.path().join("token"), "letmein\n").unwrap();
    assert_scores_like(&mut hub.eval("gated/qwen2"), "qwen2");
}

#[test]
fn a_server_cannot_choose_where_files_go() {
    let hub = Hub::start();
    assert!(failure_of(&mut hub.eval("stray/llama")).contains("does not answer as a hub"));
    assert_eq!(fs::read_dir(&hub.home).unwrap().count(), 0);
}
