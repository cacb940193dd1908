//! Image folders, and the checkpoint's preprocessing.

use std::fs;

use lora_core::data::{self, DataOptions};
use lora_tests::fixture;
use serde_json::json;

use crate::support::{Folder, assert_logits, assert_mentions, read_json};

const KEPT: &str = "data/images/kept";

fn png() -> Vec<u8> {
    fs::read(fixture(KEPT).join("red/tall.png")).unwrap()
}

/// The fingerprint covers the pixels after resizing, and transformers' results need none, so they pass unchanged.
#[test]
fn every_kind_of_image_gets_the_very_pixels_of_transformers() {
    let mut paths = Vec::from_iter(fs::read_dir(fixture(KEPT).join("red")).unwrap().map(|entry| entry.unwrap().path()));
    paths.sort();
    let unchanged = Folder::of("vit").load();
    for settings in ["bilinear", "nearest", "lanczos", "bicubic-crop", "crop-only"] {
        let loaded = Folder::of("vit").with(&format!("data/images/{settings}")).load();
        let strip = image::open(loaded.folder.path("fitted.png")).unwrap();
        assert_eq!(strip.height() as usize, 16 * paths.len());
        for (path, top) in paths.iter().zip((0..).step_by(16)) {
            let copy = loaded
                .folder
                .write(format!("ours/red/{}", path.file_name().unwrap().display()), fs::read(path).unwrap());
            let ours = loaded.open(loaded.folder.path("ours"), &DataOptions::default()).unwrap();
            fs::remove_file(copy).unwrap();
            strip.crop_imm(0, top, 16, 16).save(unchanged.folder.write("theirs/red/a.png", "")).unwrap();
            let theirs = unchanged.open(unchanged.folder.path("theirs"), &DataOptions::default()).unwrap();
            assert_eq!(ours.fingerprint(), theirs.fingerprint(), "{settings}: {}", path.display());
        }
    }
}

#[test]
fn logits_and_loss_are_those_of_transformers() {
    let loaded = Folder::of("vit").with("data/images/normalised").load();
    let expected = read_json(&loaded.folder.path("logits.json")).as_object().unwrap().clone();
    let paths = Vec::from_iter(expected.keys().map(|name| fixture(KEPT).join("red").join(name).display().to_string()));
    let predictions = data::predict(&loaded.model, &loaded.checkpoint, &paths, &DataOptions::default(), 4).unwrap();
    let mut loss = 0.0;
    for (prediction, logits) in predictions.iter().zip(expected.values()) {
        let ours = prediction.logits();
        assert_logits(ours, logits);
        loss += (ours.iter().map(|logit| logit.exp()).sum::<f32>().ln() - ours[2]) / paths.len() as f32;
    }
    assert!((loaded.loss(&loaded.open(fixture(KEPT), &DataOptions::default()).unwrap()) - loss).abs() < 1e-4);
}

#[test]
fn stray_files_are_passed_over() {
    let loaded = Folder::of("vit").load();
    for image in ["red/a.PNG", "red/2024/b.png", "blue/c.png", ".thumbnails/d.png", "__MACOSX/red/e.png", "cover.png"] {
        loaded.folder.write(format!("data/{image}"), png());
    }
    for stray in [".DS_Store", "red/.DS_Store", "red/._a.PNG", "red/Thumbs.db", "notes/README"] {
        loaded.folder.write(format!("data/{stray}"), "not an image");
    }
    let (path, options) = (loaded.folder.path("data"), DataOptions::default());
    assert_eq!(data::labels(&path, &options).unwrap().unwrap(), ["blue", "red"]);
    let dataset = loaded.open(path, &options).unwrap();
    assert_eq!(dataset.stats().to_string(), "3 images in 2 classes; 3 files skipped");
    assert_mentions(dataset.preview(3).unwrap(), &["c.png ⟦blue⟧", "b.png ⟦red⟧"]);
}

#[test]
fn a_bad_folder_is_refused_before_the_first_batch() {
    let jpeg = fs::read(fixture(KEPT).join("red/baseline.JPG")).unwrap();
    let mut vast = fs::read(fixture(KEPT).join("red/small.bmp")).unwrap();
    vast[18..26].copy_from_slice(&[30_000_u32.to_le_bytes(); 2].concat());
    let cases = [
        ("red/cut.png", png()[..200].to_vec(), "cut.png: cannot be read as an image"),
        ("red/cut.jpg", jpeg[..jpeg.len() - 150].to_vec(), "cut.jpg: cannot be read as an image"),
        ("red/empty.jpg", Vec::new(), "empty.jpg: cannot be read as an image"),
        ("red/vast.bmp", vast, "the limit is 250000000 pixels"),
        ("red/phone.HEIC", png(), "convert it"),
        ("pink/a.png", png(), "no class \"pink\""),
        ("a.png", png(), "has no images in class folders"),
        ("train/red/a.png", png(), "holds splits, not classes"),
    ];
    for (name, bytes, cause) in cases {
        let loaded = Folder::of("vit").load();
        loaded.folder.write(format!("data/{name}"), bytes);
        assert_mentions(loaded.open(loaded.folder.path("data"), &DataOptions::default()).unwrap_err(), &[cause]);
    }
}

#[test]
fn settings_that_are_not_implemented_are_refused_by_name() {
    let cases = [
        ("do_pad", json!(true), "do_pad"),
        ("crop_pct", json!(0.875), "crop_pct"),
        ("resample", json!(5), "resample"),
        ("size", json!({"shortest_edge": 16, "longest_edge": 20}), "longest_edge"),
        ("size", json!(1_000_000), "size"),
        ("size", json!(20), "must be 16 x 16"),
        ("image_std", json!([0.5, 0.0, 0.5]), "image_std"),
        ("image_mean", json!([0.5]), "image_mean"),
    ];
    for (key, value, cause) in cases {
        let loaded = Folder::of("vit").set("preprocessor_config.json", key, value).load();
        let error = loaded.open(fixture(KEPT), &DataOptions::default()).unwrap_err();
        assert_mentions(error, &["preprocessor_config.json", cause]);
    }
}

/// Each file has the same ink, over a transparent ground whose hidden colour is black.
#[test]
fn what_is_transparent_is_laid_on_white() {
    let loaded = Folder::of("vit").load();
    let pixels = |path: &std::path::Path| {
        loaded.folder.write("data/red/a.png", fs::read(path).unwrap());
        loaded.open(loaded.folder.path("data"), &DataOptions::default()).unwrap().fingerprint()
    };
    for (kind, count) in [("hard", 6), ("soft", 8)] {
        let expected = pixels(&fixture(&format!("data/images/ink/{kind}.png")));
        let files = Vec::from_iter(fs::read_dir(fixture(&format!("data/images/ink/{kind}"))).unwrap());
        assert_eq!(files.len(), count);
        for path in files.into_iter().map(|entry| entry.unwrap().path()) {
            assert_eq!(pixels(&path), expected, "{}", path.display());
        }
    }
}

#[test]
fn splits_are_never_taken_for_classes() {
    let loaded = Folder::of("vit").load();
    ["train/a.png", "test/b.png"].iter().for_each(|image| _ = loaded.folder.write(format!("data/{image}"), png()));
    assert_mentions(loaded.open(loaded.folder.path("data"), &DataOptions::default()).unwrap_err(), &["holds splits"]);
}

#[test]
fn a_table_of_other_labels_is_not_ignored() {
    let loaded = Folder::of("vit").load();
    ["red/a.png", "blue/b.png"].iter().for_each(|image| _ = loaded.folder.write(format!("data/{image}"), png()));
    let open = |label: &str| {
        loaded.folder.write("data/metadata.csv", format!("file_name,label\nred/a.png,red\n./blue/b.png,{label}\n"));
        loaded.open(loaded.folder.path("data"), &DataOptions::default())
    };
    assert_eq!(open("blue").unwrap().len(), 2);
    assert_mentions(open("red").unwrap_err(), &["metadata.csv", "other than the names", "remove this table"]);
}
