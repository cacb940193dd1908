//! Downloads of models, adapters and data sets.

use std::fs;
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde_json::json;
use tempfile::TempDir;

use crate::mock_hub::{COMMIT, Hub};
use crate::support::*;

fn is_whole_download(request: &str, name: &str) -> bool {
    request.starts_with("GET") && request.contains(name) && !request.contains("Range:")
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
    assert_eq!(hub.take_requests().iter().filter(|request| is_whole_download(request, "")).count(), 6);

    assert_scores_like(&mut hub.eval("tiny/llama3"), "llama3");
    assert_eq!(hub.take_requests(), [""; 0]);
}

#[test]
fn redirects_are_followed_and_a_broken_download_resumes() {
    let hub = Hub::start();
    for id in ["renamed/llama", "moved/llama", "lfs/llama", "mirror/llama", "flaky/llama"] {
        assert_scores_like(&mut hub.eval(id), "llama");
    }
    assert!(
        hub.take_requests().iter().any(|request| request.contains("flaky")
            && request.lines().any(|it| it.starts_with("Range") && it.ends_with('-')))
    );
}

#[test]
fn several_processes_can_fetch_one_model_at_once() {
    let hub = Hub::start();
    let start = |_| hub.eval("tiny/llama").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    assert_eq!([0; 3].map(start).map(|mut child| child.wait().unwrap().code()), [Some(0); 3]);
    let is_download = |request: &&String| is_whole_download(request, "model.safetensors");
    assert_eq!(hub.take_requests().iter().filter(is_download).count(), 1);
}

#[test]
fn with_no_network_a_cached_model_still_loads() {
    let hub = Hub::start();
    json_of(&mut hub.eval("tiny/mistral"));
    json_of(&mut hub.eval("mirror/mistral"));
    hub.state.is_down.store(true, Ordering::SeqCst);
    assert_scores_like(&mut hub.eval("tiny/mistral"), "mistral");
    // Only the hub itself says for certain that a file is absent, so this cache may lack one.
    let unsure = hub.eval("mirror/mistral").output().unwrap();
    assert!(
        unsure.status.success() && unsure.stderr.starts_with(b"warning: mirror/mistral: the hub cannot be reached")
    );
    let message = failure_of(&mut hub.eval("tiny/qwen2"));
    assert!(message.contains("tiny/qwen2") && message.contains("cannot be reached"), "{message}");
}

#[test]
fn hf_hub_offline_sends_nothing() {
    let (hub, cache) = (Hub::start(), TempDir::new().unwrap());
    json_of(hub.eval("tiny/mistral").env("HF_HUB_CACHE", cache.path()));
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
    json_of(hub.eval("gated/mistral").env("HUGGING_FACE_HUB_TOKEN", "letmein"));
    assert_scores_like(&mut hub.eval("gated/mistral"), "mistral");
    fs::write(hub.home.path().join("token"), "letmein\n").unwrap();
    assert!(failure_of(hub.eval("gated/qwen2").env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")).contains("is gated"));
    assert_scores_like(&mut hub.eval("gated/qwen2"), "qwen2");
}

#[test]
fn a_server_cannot_choose_where_files_go() {
    let hub = Hub::start();
    assert!(failure_of(&mut hub.eval("stray/llama")).contains("does not answer as a hub"));
    assert_eq!(fs::read_dir(&hub.home).unwrap().count(), 0);
}

#[test]
fn an_error_is_never_taken_for_an_absent_file() {
    let hub = Hub::start();
    hub.publish_folder("chat", model_folder("llama"));
    hub.publish("chat/chat_template.jinja", "{% for m in messages %}~{{ m.content }}{% endfor %}");
    let data = hub.home.path().join("a.jsonl");
    fs::write(&data, r#"{"instruction": "a", "output": "b"}"#).unwrap();
    let dry_run = |id: &str| {
        let mut command = hub.lora();
        command.args(["eval", "--dry-run", "--model", id, "--data"]).arg(&data);
        command
    };
    let shows_template = |id| json_of(&mut dry_run(id))["preview"].as_str().unwrap().contains("~a⟦~b⟧");
    let fail =
        |status, headers, times| *hub.state.fault.lock().unwrap() = ("chat_template.jinja", status, headers, times);

    // No answer at all is status 0.
    for (status, cause) in [(503, "status 503"), (0, "cannot be reached"), (403, "403")] {
        fail(status, "", 99);
        let message = failure_of(&mut dry_run("tiny/chat"));
        assert!(message.contains("chat_template.jinja") && message.contains(cause), "{message}");
    }
    let start = Instant::now();
    fail(429, "Retry-After: 2\r\n", 1);
    assert!(shows_template("tiny/chat") && start.elapsed() > Duration::from_secs(2));

    // A bare 404 is believed once, and not remembered. With the weights cached, an error is still an error.
    fail(404, "", 1);
    assert!(!shows_template("other/chat"));
    fail(500, "Retry-After: 9999\r\n", 1);
    assert!(failure_of(&mut dry_run("other/chat")).contains("asks to wait 9999 seconds"));
    assert!(shows_template("other/chat"));
}

#[test]
fn a_download_with_the_wrong_hash_is_not_kept() {
    let hub = Hub::start();
    for (owner, name) in [("corrupt-safetensors", "model.safetensors"), ("corrupt-json", "config.json")] {
        let message = failure_of(&mut hub.eval(&format!("{owner}/mistral")));
        assert!(message.contains("hash"), "{message}");
        assert!(!hub.home.path().join(format!("hub/models--{owner}--mistral/snapshots/{COMMIT}/{name}")).exists());
    }
}

#[test]
fn refusing_and_inspecting_fetch_no_weights() {
    let hub = Hub::start();
    for (name, settings, cause, may_read_header) in [
        ("unknown", json!({"model_type": "mamba"}), "\"mamba\" is not supported", false),
        ("packed", json!({"quantization_config": {"bits": 4}}), "original one with --model", false),
        ("windowed", json!({"sliding_window": 4}), "sliding_window", true),
    ] {
        hub.publish_folder(name, with_settings("llama", settings).path().into());
        assert!(failure_of(&mut hub.eval(&format!("tiny/{name}"))).contains(cause));
        let is_forbidden = |it: &String| {
            if may_read_header { is_whole_download(it, ".safetensors") } else { it.contains(".safetensors") }
        };
        assert!(!hub.take_requests().iter().any(is_forbidden), "{name}");
    }
    assert!(failure_of(&mut hub.eval("tiny/bert")).contains("no classification head"));
    assert!(!hub.take_requests().iter().any(|it| is_whole_download(it, ".safetensors")));
    hub.publish("pickled/pytorch_model.bin", fs::read(model_folder("pickles/vit.pth")).unwrap());
    hub.publish("pickled/config.json", fs::read(model_folder("vit/config.json")).unwrap());
    hub.publish_folder("adapter", peft("llama-dora"));
    for (id, local) in [
        ("tiny/llama3", model_folder("llama3")),
        ("tiny/pickled", model_folder("vit")),
        ("tiny/adapter", peft("llama-dora")),
    ] {
        let remote = json_of(hub.lora().args(["inspect", id]));
        assert!(
            !hub.take_requests()
                .iter()
                .any(|it| is_whole_download(it, ".safetensors ") || is_whole_download(it, ".bin "))
        );
        assert_eq!(remote["layers"], json_of(hub.lora().arg("inspect").arg(local))["layers"]);
    }
    hub.state.bytes_sent.store(0, Ordering::SeqCst);
    json_of(hub.lora().args(["inspect", "tiny/llama"]));
    let weights = fs::metadata(model_folder("llama/model.safetensors")).unwrap().len();
    assert!((hub.state.bytes_sent.load(Ordering::SeqCst) as u64) < weights / 4);
}

#[test]
fn a_revision_and_a_subfolder_are_followed_and_an_adapter_keeps_its_bases_revision() {
    let (hub, out) = (Hub::start(), TempDir::new().unwrap());
    for (path, model) in
        [("many", "llama"), ("many/small", "mistral"), ("many/v2", "qwen2"), ("many/v2/small", "qwen3")]
    {
        hub.publish_folder(path, model_folder(model));
    }
    for (id, model) in [
        ("tiny/many/small", "mistral"),
        ("tiny/many@v2", "qwen2"),
        ("tiny/many@v2/small", "qwen3"),
        ("tiny/many", "llama"),
    ] {
        assert_scores_like(&mut hub.eval(id), model);
    }
    assert!(failure_of(&mut hub.eval("tiny/many@v9")).contains("no such branch"));

    let train = ["train", "--model", "tiny/many@v2", "--steps", "0", "--data"];
    json_of(hub.lora().args(train).arg(peft("tokens.jsonl")).arg("--out").arg(out.path()));
    let config = read_json(out.path().join("adapter_config.json"));
    assert_eq!([&config["base_model_name_or_path"], &config["revision"]], ["tiny/many", "v2"]);
    assert_scores_like(
        hub.lora().arg("eval").arg("--adapter").arg(out.path()).arg("--data").arg(peft("tokens.jsonl")),
        "qwen2",
    );
}

#[test]
fn the_cache_is_where_pythons_variables_put_it_and_needs_no_locks() {
    let (hub, home) = (Hub::start(), TempDir::new().unwrap());
    json_of(hub.eval("tiny/mistral").env("HOME", home.path()).env("HF_HOME", "~/hf"));
    json_of(hub.eval("tiny/mistral").env("HOME", home.path()).env("HUGGINGFACE_HUB_CACHE", "~/older"));
    assert!(["hf/hub", "older"].iter().all(|cache| home.path().join(cache).join("models--tiny--mistral").is_dir()));
    assert!(failure_of(hub.eval("tiny/mistral").env("TRANSFORMERS_OFFLINE", "1")).contains("not in the cache"));

    // A folder in a lock file's place cannot be locked.
    for lock in fs::read_dir(home.path().join("older/.locks/models--tiny--mistral")).unwrap() {
        fs::create_dir_all(hub.home.path().join("hub/.locks/models--tiny--mistral").join(lock.unwrap().file_name()))
            .unwrap();
    }
    assert_scores_like(&mut hub.eval("tiny/mistral"), "mistral");
}

#[test]
fn a_data_set_is_read_by_its_id_and_split() {
    let hub = Hub::start();
    let files = [("data/train-00000-of-00002", 1), ("data/train-00001-of-00002", 2), ("data/test-00000-of-00001", 4)];
    for (name, records) in files.into_iter().chain([("data/validation-00000-of-00001", 5)]) {
        hub.publish(&format!("set/{name}.jsonl"), "{\"input_ids\": [5, 6]}\n".repeat(records));
    }
    hub.publish("set/README.md", "About it");
    hub.publish("tongues/en/train.csv", "text\na cat\n");
    hub.publish("tongues/fr/train.csv", "text\nun chat\nun chien\n");
    let train = |data: &str| {
        let mut command = hub.lora();
        command.args(["train", "--dry-run", "--model", "tiny/llama", "--data", data]);
        command
    };
    let both = json_of(train("tiny/set").args(["--eval-data", "tiny/set"]));
    assert_eq!([&both["records"], &both["held_out"]], [3, 5]);
    assert!(both["warnings"][0].as_str().unwrap().contains("only \"train\" is read"));
    assert!(!hub.take_requests().iter().any(|request| request.contains("test-0")));
    assert_eq!(json_of(&mut train("tiny/set:test"))["records"], 4);
    assert_eq!(json_of(train("tiny/set:test").env("HF_HUB_OFFLINE", "1"))["warnings"], json!([]));
    assert!(failure_of(&mut train("tiny/tongues")).contains("subsets \"en\", \"fr\""));
    assert_eq!(json_of(&mut train("tiny/tongues/fr"))["records"], 2);
    assert_eq!(json_of(&mut train("tiny/tongues/en/train.csv"))["records"], 1);
    assert!(failure_of(&mut train("tiny/nothing")).contains("no such file or folder"));
}

#[test]
fn a_rate_limit_is_waited_out() {
    let hub = Hub::start();
    *hub.state.fault.lock().unwrap() = ("config.json", 429, "RateLimit: \"api\";r=0;t=2\r\n", 1);
    let (start, output) = (Instant::now(), hub.eval("tiny/llama").output().unwrap());
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains("its rate limit; waiting 3 seconds"), "{said}");
    assert!(start.elapsed() > Duration::from_secs(3));
}
