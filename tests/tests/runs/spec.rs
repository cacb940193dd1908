//! A run through the library's `RunSpec`.

use std::fs;

use lora_core::RunSpec;
use lora_tests::fixture;
use serde_json::json;

use crate::command::{TRAIN, Workspace};
use crate::toy::assert_mentions;

#[test]
fn one_call_writes_the_bytes_that_the_command_does() -> lora_core::Result<()> {
    let work = Workspace::new();
    work.succeeds(&format!("{TRAIN} --rank 2 --dropout 0.1 --eval-split 0.2 --keep-best --epochs 2 --out command"));
    let trained = RunSpec::open(work.path("command/run.toml"))?.set("out", work.path("library"))?.run(|_| ())?;
    assert_eq!(trained.report.steps(), 4);
    for name in ["adapter_model.safetensors", "adapter_config.json", "README.md", "resume.state", "loss.svg"] {
        let [command, library] = ["command", "library"].map(|out| fs::read(work.path(out).join(name)).unwrap());
        assert!(command == library, "{name}");
    }
    assert_eq!(work.text("library/run.toml").replace("library", "command"), work.text("command/run.toml"));

    let resumed = RunSpec::new().set("out", work.path("library"))?.set("resume", true)?;
    assert_eq!(resumed.run(|_| panic!("the run is finished"))?.report.steps(), 4);
    Ok(())
}

#[test]
fn what_was_derived_follows_what_is_given_anew() -> lora_core::Result<()> {
    let work = Workspace::new();
    let given = RunSpec::new().set("model", fixture("models/llama"))?.set("data", work.path("train.jsonl"))?;
    let first = given.set("steps", 1)?.set("out", work.path("out"))?.run(|_| ())?.spec;
    let values = |spec: &RunSpec| json!(["rank", "alpha", "lr", "objective"].map(|name| spec.get(name)));
    assert_eq!(values(&first), json!([16, 32, 1e-3, null]));
    assert!(first.is_given("steps") && !first.is_given("alpha"));
    assert_eq!(
        serde_json::from_value::<RunSpec>(json!(first)).unwrap().set("dora", false)?.get("alpha"),
        first.get("alpha")
    );

    let varied = |spec: RunSpec| {
        let spec = spec.set("rank", 4)?.set("data", fixture("preferences/dpo-texts.jsonl"))?;
        spec.set("out", work.path("varied"))?.set("overwrite", true)?.run(|_| ()).map(|trained| values(&trained.spec))
    };
    let file = work.path("out/run.toml");
    assert_eq!(varied(RunSpec::open(&file)?)?, json!([4, 32, 2e-4, "dpo"]));
    // A value that was given stays, though it is the default. So does one that was edited.
    assert_eq!(varied(first.set("alpha", 32)?.set("lr", 2e-3)?)?, json!([4, 32, 2e-3, "dpo"]));
    fs::write(&file, work.text("out/run.toml").replace("\nalpha = 32", "\nalpha = 5")).unwrap();
    assert_eq!(varied(RunSpec::open(&file)?)?, json!([4, 5, 2e-4, "dpo"]));
    // The second release did not say what it had derived.
    assert_eq!(RunSpec::open(fixture("formats/runs-e1165f4/dpo/run.toml"))?.set("rank", 4)?.get("alpha"), None);
    Ok(())
}

#[test]
fn a_wrong_setting_is_named_without_a_flag() {
    let refusal =
        |name, value| RunSpec::new().set(name, value).and_then(|spec| spec.run(|_| ())).unwrap_err().to_string();
    assert_mentions(&refusal("batchsize", json!(1)), &["\"batch-size\""]);
    assert_mentions(&refusal("max_len", json!("long")), &["'long'", "`max_len`"]);
    assert_mentions(&refusal("objective", json!("ppo")), &["simpo"]);
    assert_mentions(&refusal("rank", json!(2)), &["needs its data"]);
}
