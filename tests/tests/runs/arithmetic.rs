//! `combine`, `resize` and `extract`. `tests/python/check_arithmetic.py` compares them with PEFT and torch.

use std::collections::HashMap;
use std::fs;

use candle_core::{DType, Device, Tensor};
use lora_core::arithmetic::{Combination, Method};
use lora_tests::{fixture, max_difference, relative_error};
use serde_json::json;

use crate::bad_input::fails;
use crate::command::{TRAIN, Workspace};

type Tensors = HashMap<String, Tensor>;

fn tensors(path: impl AsRef<std::path::Path>) -> Tensors {
    candle_core::safetensors::load(path, &Device::Cpu).unwrap()
}

/// What the adapter in `folder` adds to each tensor of `model`.
fn updates(work: &Workspace, model: &str, folder: &str) -> Tensors {
    work.succeeds(&format!("merge --model @{model} --adapter {folder} --dtype f32 --overwrite --out {folder}-merged"));
    let base = tensors(fixture("models").join(model).join("model.safetensors"));
    let less_base = |(name, merged): (String, Tensor)| {
        let base = [&name, name.split_once('.')?.1, "model.embed_tokens.weight"]
            .iter()
            .find_map(|it| base.get(*it))?
            .to_dtype(DType::F32)
            .unwrap();
        Some((name, (merged - base).ok()?))
    };
    tensors(work.path(&format!("{folder}-merged/model.safetensors"))).into_iter().filter_map(less_base).collect()
}

fn squares(tensors: impl IntoIterator<Item = Tensor>) -> f64 {
    tensors.into_iter().flat_map(|tensor| lora_tests::values(&tensor)).map(|value| f64::from(value).powi(2)).sum()
}

#[track_caller]
fn assert_alike(actual: &Tensors, expected: &Tensors, what: &str) {
    assert!(squares(expected.values().cloned()) > 0.0, "{what}");
    for (name, expected) in expected {
        assert!(max_difference(&actual[name], expected) < 2e-5, "{what}: {name}");
    }
}

#[test]
fn the_exact_combination_is_the_weighted_sum_for_any_ranks_scales_and_targets() {
    let work = Workspace::new();
    for (model, first, second) in [
        ("llama", "peft/llama-regex", "peft/llama-layers"),
        ("llama", "peft/llama-end", "peft/llama-start"),
        ("mixtral", "families/mixtral", "families/mixtral"),
    ] {
        let work = Workspace::new();
        [(first, "a"), (second, "b")].into_iter().for_each(|(from, to)| work.copy(fixture(from), to));
        let said = work.json("combine --adapter a --adapter b --weights 0.7,-0.3 --out both");
        assert!((said["kept"].as_f64().unwrap() - 1.0).abs() < 1e-6 && said["out"] == "both");
        let [a, b, both] = ["a", "b", "both"].map(|folder| updates(&work, model, folder));
        let sum = a.iter().map(|(name, own)| (name.clone(), ((own * 0.7).unwrap() - &b[name] * 0.3).unwrap()));
        assert_alike(&both, &sum.collect(), first);
    }
    // It has patterns, rsLoRA and a bias of B.
    work.copy(fixture("peft/llama-patterns"), "a");
    work.succeeds("combine --adapter a --adapter a --weights 0.25,0.75 --out both");
    assert!((work.loss("--model @llama --adapter both") - work.loss("--model @llama --adapter a")).abs() < 1e-5);
}

#[test]
fn a_lower_rank_keeps_what_it_says_and_a_higher_one_trains_on() {
    let work = Workspace::new();
    work.succeeds(&format!("{TRAIN} --rank 4 --steps 6 --out wide"));
    let kept = work.json("resize --adapter wide --rank 1 --out narrow")["kept"].as_f64().unwrap();
    let [wide, narrow] = ["wide", "narrow"].map(|folder| updates(&work, "llama", folder));
    let lost = squares(wide.iter().map(|(name, own)| (own - &narrow[name]).unwrap())) / squares(wide.values().cloned());
    assert!((0.3..0.99).contains(&kept) && (kept + lost - 1.0).abs() < 1e-4, "{kept} {lost}");

    assert_eq!(work.json("resize --adapter wide --rank 9 --out wider")["kept"], 1.0);
    assert_alike(&updates(&work, "llama", "wider"), &wide, "wider");
    work.succeeds("train --adapter wider --data train.jsonl --steps 6 --out further");
    assert!(work.json("resize --adapter further --rank 4 --out back")["kept"].as_f64().unwrap() < 0.999);
}

#[test]
fn resizing_keeps_heads_magnitudes_and_convolutions() {
    let cases = [
        ("bert", "bert-pairs", "pairs.jsonl --class-names maybe,other,same"),
        ("resnet", "resnet-images-convolution", "images --class-names a,b,c"),
        ("llama", "../../peft/llama-dora-embedding", "../peft/tokens.jsonl"),
    ];
    for (model, adapter, data) in cases {
        let work = Workspace::new();
        work.copy(fixture("tasks/adapters").join(adapter), "own");
        work.succeeds("resize --adapter own --rank 8 --out resized");
        let loss = |folder| {
            work.json(&format!("eval --model @{model} --adapter {folder} --data %{data}"))["loss"].as_f64().unwrap()
        };
        assert!((loss("own") - loss("resized")).abs() < 1e-5, "{adapter}");
    }
}

#[test]
fn ties_elects_a_sign_and_dare_keeps_the_sum_on_average() -> lora_core::Result<()> {
    let work = Workspace::new();
    let save = |folder: &str, values: &[f32]| {
        let (a, b) =
            (Tensor::new(values, &Device::Cpu)?.unsqueeze(0)?, Tensor::ones((1, 1), DType::F32, &Device::Cpu)?);
        let config = json!({"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["x"]});
        fs::create_dir(work.path(folder))
            .and_then(|()| fs::write(work.path(folder).join("adapter_config.json"), config.to_string()))?;
        let named = HashMap::from([("base_model.model.x.lora_A.weight", a), ("base_model.model.x.lora_B.weight", b)]);
        candle_core::safetensors::save(&named, work.path(folder).join("adapter_model.safetensors"))
    };
    let result = |combination: Combination| {
        combination.overwrite(true).save(work.path("out"))?;
        let saved = tensors(work.path("out/adapter_model.safetensors"));
        let [a, b] = ["A", "B"].map(|factor| &saved[&format!("base_model.model.x.lora_{factor}.weight")]);
        Ok::<_, lora_core::Error>((b.matmul(a)? * 32.0)?.flatten_all()?)
    };
    save("a", &[4.0, -3.0, 0.1, 2.0, 0.2, 0.3])?;
    save("b", &[6.0, 5.0, -7.0, 0.1, 0.2, 0.3])?;
    let ties = result(Combination::new([(work.path("a"), 1.0), (work.path("b"), 2.0)]).method(Method::Ties))?;
    assert!(relative_error(&ties, &Tensor::new(&[8f32, 10.0, -14.0, 2.0, 0.0, 0.0], &Device::Cpu)?) < 1e-6);

    save("ones", &[1.0; 4000])?;
    let dare =
        |seed| result(Combination::new([(work.path("ones"), 1.0)]).method(Method::Dare).density(0.25).seed(seed));
    let values = lora_tests::values(&dare(0)?);
    assert!(values.iter().all(|value| value.abs() < 1e-4 || (value - 4.0).abs() < 1e-4));
    assert!((values.iter().sum::<f32>() / 4000.0 - 1.0).abs() < 0.08);
    assert!(max_difference(&dare(0)?, &dare(0)?) == 0.0 && max_difference(&dare(0)?, &dare(1)?) > 3.9);
    Ok(())
}

#[test]
fn adapters_of_other_bases_or_heads_are_refused() {
    let work = Workspace::new();
    work.copy_model("llama", "copy");
    for (flags, out) in [("--model @llama", "a"), ("--model copy", "b"), ("--model @llama --dora", "dora")] {
        work.succeeds(&format!("train {flags} --data train.jsonl --rank 2 --steps 1 --out {out}"));
    }
    for seed in 0..2 {
        work.succeeds(&format!(
            "train --model @bert --data %pairs.jsonl --rank 2 --steps 1 --seed {seed} --out head{seed}"
        ));
    }
    let both = |flags: &str| format!("combine --out both --adapter {flags}");
    fails(&work, &both("a --adapter b"), &["different bases", "--model"]);
    fails(&work, &both("head0 --adapter head1"), &["different heads", "classifier"]);
    fails(&work, &both("a --adapter head1 --model @llama"), &["different heads"]);
    fails(&work, &both("a --adapter dora"), &["DoRA"]);
    fails(&work, &both("a --adapter a --weights 1"), &["1 number for 2 adapters"]);
    fails(&work, &both("a --adapter a --weights 1,nan"), &["--weights"]);
    fails(&work, &both("a --adapter a --weights 1,1e300"), &["too large"]);
    fails(&work, &both("a --method ties --density 0"), &["--density"]);
    fails(&work, "resize --adapter a --rank 0 --out both", &["rank 0"]);
    fails(&work, "resize --adapter a --rank 1 --out b --overwrite", &["holds a training run"]);
    fails(&work, "extract --model @llama --from copy --rank 2 --out both", &["nothing to extract"]);
    fails(&work, "extract --model @llama --from @qwen2 --rank 2 --out both", &["model_type"]);
    work.succeeds(&both("a --adapter b --model @llama"));
    fails(&work, &both("a"), &["--overwrite"]);
}

#[test]
fn extraction_recovers_a_merged_adapter() {
    let cases = [
        ("llama", "peft/llama-embedding"),
        ("llama", "peft/llama-grown"),
        ("gpt2", "peft/gpt2-regex"),
        ("mistral", "peft/mistral-saved-embedding"),
        ("qwen3_moe", "families/qwen3_moe"),
        ("bert", "tasks/adapters/bert-pairs"),
        ("resnet", "tasks/adapters/resnet-images-convolution"),
        ("flan-t5", "tasks/adapters/flan-t5-rewritings"),
    ];
    for (model, adapter) in cases {
        let work = Workspace::new();
        work.copy(fixture(adapter), "own");
        let expected = updates(&work, model, "own");
        let kept = &work.json(&format!("extract --model @{model} --from own-merged --rank 32 --out found"))["kept"];
        assert!(kept.as_f64().unwrap() > 0.9999, "{adapter}: {kept}");
        assert_alike(&updates(&work, model, "found"), &expected, adapter);
    }
}

#[test]
fn a_whole_fine_tune_keeps_its_norms_and_its_tied_head() {
    let work = Workspace::new();
    work.copy_model("llama", "tuned");
    let changed = |(seed, (name, own)): (u64, (String, Tensor))| {
        (name, (lora_tests::random(own.dims(), seed) * 0.05 + own).unwrap())
    };
    let tuned = Tensors::from_iter((0..).zip(tensors(work.path("tuned/model.safetensors"))).map(changed));
    candle_core::safetensors::save(&tuned, work.path("tuned/model.safetensors")).unwrap();
    work.succeeds("extract --model @llama --from tuned --rank 32 --out found");
    assert!((work.loss("--adapter found") - work.loss("--model tuned")).abs() < 1e-4);

    let direct = work.json("extract --model @llama --from tuned --rank 4 --out direct")["kept"].as_f64().unwrap();
    assert!((0.2..0.4).contains(&direct), "{direct}");
    work.succeeds("resize --adapter found --rank 4 --out resized");
    assert!((work.loss("--adapter direct") - work.loss("--adapter resized")).abs() < 1e-3);
    assert_eq!(work.config("resized")["ensure_weight_tying"], true);
}
