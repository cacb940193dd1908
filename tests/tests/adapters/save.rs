//! What is written, and that it stays readable.

use std::fs;

use candle_core::Result;
use lora_core::BiasMode;
use lora_core::prelude::*;
use lora_tests::{assert_close, fixture};
use serde_json::json;

use crate::common::*;

const FILES: [&str; 3] = ["README.md", CONFIG, WEIGHTS];

fn rich() -> LoraConfig {
    LoraConfig::new(2, 5.0, Some(0.05))
        .targets(["embed", "mix", "up"])
        .rank_pattern([("mix", 3)])
        .dora(true)
        .bias(BiasMode::LoraOnly)
        .modules_to_save(["lm_head"])
        .base_model("org/base")
        .task_type("CAUSAL_LM")
        .labels(["yes", "no"])
}

fn card(config: &LoraConfig) -> String {
    fs::read_to_string(saved(&trained(config, 1)).path().join("README.md")).unwrap()
}

/// `fixtures/formats/adapter-1` is `trained(&rich(), 1)` as release 0.1 saved it. It must open for ever.
#[test]
fn the_first_releases_format_opens() -> Result<()> {
    let mut model = net();
    model.load_adapter(fixture("formats/adapter-1"))?;
    assert_eq!(model.adapter_config("default"), Some(rich()));
    assert_close(&model.output(), &trained(&rich(), 1).output(), 1e-5);
    Ok(())
}

#[test]
fn the_same_adapter_gives_the_same_bytes() -> Result<()> {
    let first = saved(&trained(&rich(), 1));
    let mut again = net();
    again.load_adapter(&first)?;
    again.merge()?;
    for other in [saved(&trained(&rich(), 1)), saved(&again)] {
        for file in FILES {
            assert_eq!(fs::read(first.path().join(file))?, fs::read(other.path().join(file))?, "{file}");
        }
    }
    let bytes = fs::read(first.path().join(WEIGHTS))?;
    let (_, header) = safetensors::SafeTensors::read_metadata(&bytes)?;
    assert_eq!(header.metadata().as_ref().unwrap()["format"], "pt");
    assert_eq!(read_config(&first)["lora_dropout"], json!(0.05));
    Ok(())
}

#[test]
fn targets_that_peft_would_read_otherwise_are_spelt_out() {
    let targets = |config: LoraConfig| read_config(saved(&trained(&config, 1)))["target_modules"].clone();
    assert_eq!(targets(config().all_linear()), json!(["down", "gate", "up"]));
    assert_eq!(targets(config().target_regex(r".*\.up")), json!(r".*\.up"));
    assert_eq!(targets(config().target_regex(r"blocks\.0.*")), json!(["blocks.0.up", "blocks.0.down"]));
    assert_eq!(targets(config().targets(["up"]).layers_to_transform([1])), json!(["blocks.1.up"]));
    assert_eq!(targets(config().targets(["up"]).layers_to_transform([1]).layers_pattern(["blocks"])), json!(["up"]));
}

#[test]
fn a_path_that_ends_another_is_saved_as_a_regex() -> Result<()> {
    let layer = |name| Adapted::from(linear(2, 2, name));
    let mut model = (layer("a"), (layer("b"),));
    model.inject(&config().all_linear().exclude_regex("1.0"))?;
    model.combine_adapters("copy", &[("default", 1.0)])?;
    model.set_adapter("copy")?;
    assert_eq!(read_config(saved(&model))["target_modules"], json!("0"));
    Ok(())
}

#[test]
fn saving_over_another_adapter_leaves_only_the_new_one() -> Result<()> {
    let (folder, new) = (saved(&trained(&rich(), 1)), trained(&config(), 2));
    new.save_adapter(&folder)?;
    let mut names: Vec<_> = fs::read_dir(&folder)?.map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, FILES);

    // The state between the two renames of that save.
    fs::remove_file(folder.path().join(CONFIG))?;
    let mut loaded = net();
    loaded.load_adapter(&folder)?;
    assert_same(&loaded.output(), &new.output());
    Ok(())
}

#[test]
fn a_save_that_fails_leaves_the_old_adapter() -> Result<()> {
    let old = trained(&rich(), 1);
    let folder = saved(&old);
    let before = FILES.map(|file| fs::read(folder.path().join(file)).unwrap());
    fs::create_dir(folder.path().join(format!(".{WEIGHTS}.next")))?;
    assert_fails(trained(&config(), 2).save_adapter(&folder), &[WEIGHTS]);
    assert_fails(net().save_adapter(&folder), &["no adapter to save"]);
    assert_eq!(FILES.map(|file| fs::read(folder.path().join(file)).unwrap()), before);
    Ok(())
}

#[test]
fn the_card_has_the_hubs_front_matter() {
    let front = "---\nlibrary_name: peft\nbase_model: \"org/base\"\nbase_model_relation: adapter\n\
                 pipeline_tag: text-generation\ntags:\n- lora\n- candle\n---\n";
    assert!(card(&rich()).starts_with(front), "{}", card(&rich()));
    assert!(!card(&config().base_model("/models/base")).contains("base_model:"));
}

#[test]
fn users_text_stays_text_in_the_card() {
    let text = "<script>x</script> [a](b) | `c`\n---\n# d\u{1b}[2J";
    let card = card(&config().base_model(text).labels([text, "猫"]));
    assert!(card.contains("&#60;script&#62;x") && card.contains("猫"));
    assert!(!["<script", "[a]", "`c`", "\n# d", "\u{1b}"].iter().any(|active| card.contains(active)), "{card}");
    assert_eq!(card.lines().filter(|line| *line == "---").count(), 2);
}

#[test]
fn a_readme_of_the_users_own_is_kept() -> Result<()> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("README.md"), "mine")?;
    trained(&config(), 1).save_adapter(&folder)?;
    assert_eq!(fs::read_to_string(folder.path().join("README.md"))?, "mine");
    Ok(())
}
