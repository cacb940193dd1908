//! Weights files of each format, whole and damaged.

use std::fs;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use lora_core::checkpoint::Checkpoint;
use lora_tests::{assert_close, values};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

const INDEX: &str = "model.safetensors.index.json";
const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:5af571cb\nsize 269060552\n";

fn open_bytes(name: &str, bytes: impl AsRef<[u8]>) -> lora_core::Result<Checkpoint> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(name), bytes).unwrap();
    Checkpoint::open(folder.path().join(name))
}

fn safetensors_with(header: &serde_json::Value) -> Vec<u8> {
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 8]].concat()
}

#[test]
fn tensors_equal_those_of_candles_reader() {
    let sharded = checkpoint("llama3");
    let shards = (1..=3).map(|shard| model_folder(&format!("llama3/model-0000{shard}-of-00003.safetensors")));
    let expected: Vec<_> = shards.flat_map(read_tensors).collect();
    assert_eq!(sharded.names().count(), expected.len());
    assert_eq!(sharded.parameter_count(), expected.iter().map(|(_, tensor)| tensor.elem_count()).sum::<usize>());
    for (name, tensor) in expected {
        assert_eq!((sharded.shape(&name), sharded.dtype(&name)), (Some(tensor.dims()), Some(DType::BF16)));
        assert_close(&sharded.tensor(&name).unwrap(), &tensor, 0.0);
    }
}

#[test]
fn a_tied_tensor_that_is_stored_under_its_other_name_is_found() {
    const TABLE: &str = "model.embed_tokens.weight";
    let copy = with_names("llama", |name| Some(name.replace(TABLE, "lm_head.weight")));
    let (path, tied) = (copy.path().join("model.safetensors"), [(TABLE.to_owned(), "lm_head.weight".to_owned())]);
    safetensors::serialize_to_file(read_tensors(&path), Some(tied.into()), &path).unwrap();

    assert_eq!(Checkpoint::open(&copy).unwrap().parameter_count(), checkpoint("llama").parameter_count());
    assert_close(&logits(&load(&copy)), &logits(&load(model_folder("llama"))), 0.0);
}

#[test]
fn each_layout_of_torch_save_is_read() {
    let counted = Tensor::arange(0f32, 24.0, &Device::Cpu).unwrap();
    for file in ["zip.bin", "legacy.bin", "nested.pth"] {
        let opened = checkpoint(&format!("pickles/{file}"));
        let read = |name| opened.tensor(name).unwrap();
        assert_eq!(opened.names().collect::<Vec<_>>(), ["half", "permuted", "plain", "view"]);
        assert_close(&read("plain"), &counted.reshape((4, 6)).unwrap(), 0.0);
        assert_close(&read("permuted"), &counted.reshape((2, 3, 4)).unwrap().permute((2, 0, 1)).unwrap(), 0.0);
        assert_eq!(values(&read("view")), [6.0, 7.0, 8.0, 9.0, 10.0, 11.0]);
        assert_eq!((read("half").dtype(), values(&read("half"))), (DType::BF16, vec![0.0, 1.0, 2.0]));
    }
}

#[test]
fn shards_of_bin_files_are_read() {
    let folder = TempDir::new().unwrap();
    fs::copy(model_folder("pickles/zip.bin"), folder.path().join("1.bin")).unwrap();
    fs::copy(model_folder("pickles/legacy.bin"), folder.path().join("2.bin")).unwrap();
    let index = json!({ "weight_map": { "half": "1.bin", "view": "2.bin" } });
    fs::write(folder.path().join("pytorch_model.bin.index.json"), index.to_string()).unwrap();
    let opened = Checkpoint::open(&folder).unwrap();
    assert_eq!(opened.names().map(|name| values(&opened.tensor(name).unwrap())[1]).collect::<Vec<_>>(), [1.0, 7.0]);
}

#[test]
fn a_cut_off_file_is_named() {
    for file in ["llama/model.safetensors", "pickles/zip.bin", "pickles/legacy.bin"] {
        let bytes = fs::read(model_folder(file)).unwrap();
        for length in [5, 100, bytes.len() / 2, bytes.len() - 1] {
            assert_refused(open_bytes("weights.bin", &bytes[..length]), &["weights.bin", "cut off"]);
        }
    }
    assert_refused(open_bytes("weights.bin", ""), &["weights.bin", "is empty"]);
}

#[test]
fn a_file_of_another_kind_is_named() {
    assert_refused(open_bytes("a.safetensors", LFS_POINTER), &["a.safetensors", "git lfs pull"]);
    assert_refused(open_bytes("a.safetensors", "<!DOCTYPE html><html>"), &["neither"]);
    assert_refused(open_bytes("a.gguf", "GGUF\x03\0\0\0\0\0\0"), &["GGUF"]);
    assert_refused(Checkpoint::open(peft("llama-regex")), &["is an adapter", "`adapter`"]);
    assert_refused(Checkpoint::open(TempDir::new().unwrap().path()), &["no model.safetensors"]);
    assert_refused(Checkpoint::open("./no/such/folder"), &["no/such/folder", "no such file or folder"]);
}

#[test]
fn the_command_exits_1_on_bad_weights() {
    let folder = copy_of("llama");
    fs::write(folder.path().join("model.safetensors"), LFS_POINTER).unwrap();
    let message = failure_of(lora().arg("inspect").arg(folder.path()));
    assert!(message.contains("model.safetensors") && message.contains("Git LFS"), "{message}");
}

#[test]
fn a_bad_config_is_named() {
    let deep = "[".repeat(100_000);
    for (content, cause) in [("{\n\"a\": }", "config.json:2"), (&deep, "limit"), ("[]", "object"), (LFS_POINTER, "LFS")]
    {
        let folder = copy_of("llama");
        fs::write(folder.path().join("config.json"), content).unwrap();
        assert_refused(Checkpoint::open(&folder), &["config.json", cause]);
    }
    let folder = copy_of("llama");
    fs::File::create(folder.path().join("config.json")).unwrap().set_len(300 << 20).unwrap();
    assert_refused(Checkpoint::open(&folder), &["config.json", "256 MiB"]);
}

#[test]
fn a_missing_or_wrong_shard_is_named() {
    let folder = copy_of("llama3");
    let shard = |number| folder.path().join(format!("model-0000{number}-of-00003.safetensors"));
    fs::remove_file(shard(2)).unwrap();
    assert_refused(Checkpoint::open(&folder), &[INDEX, "model-00002-of-00003.safetensors", "missing"]);
    fs::copy(shard(1), shard(2)).unwrap();
    assert_refused(Checkpoint::open(&folder), &["model-00002-of-00003.safetensors", "lacks the tensor"]);
}

#[test]
fn shard_paths_stay_inside_their_folder() {
    let outer = copy_of("llama");
    let (inner, outside) = (outer.path().join("inner"), outer.path().join("model.safetensors"));
    fs::create_dir(&inner).unwrap();
    for shard in [Path::new("../model.safetensors"), Path::new("a/../../model.safetensors"), &outside] {
        fs::write(inner.join(INDEX), json!({ "weight_map": { "model.norm.weight": shard } }).to_string()).unwrap();
        assert_refused(Checkpoint::open(&inner), &[INDEX, "not a file inside"]);
    }
}

#[test]
fn a_header_cannot_claim_what_is_not_there() {
    let open = |tensor| open_bytes("a.safetensors", safetensors_with(&json!({ "w": tensor })));
    assert_eq!(open(json!({ "dtype": "F32", "shape": [2], "data_offsets": [0, 8] })).unwrap().parameter_count(), 2);
    assert_refused(
        open(json!({ "dtype": "F32", "shape": [1u64 << 40], "data_offsets": [0, 1u64 << 42] })),
        &["cut off"],
    );
    assert_refused(open(json!({ "dtype": "F32", "shape": [3], "data_offsets": [0, 8] })), &["damaged header"]);
    assert_refused(open(json!({ "dtype": "F32", "shape": [0, u64::MAX, 2], "data_offsets": [0, 0] })), &["\"w\""]);
    assert_refused(open_bytes("a.safetensors", [&u64::MAX.to_le_bytes()[..], b"{}"].concat()), &["the limit is"]);
}

#[test]
fn a_pickle_can_neither_nest_nor_multiply_its_way_out() {
    let magic = &fs::read(model_folder("pickles/legacy.bin")).unwrap()[..15];
    let as_state = |pickle: Vec<u8>| open_bytes("a.bin", [magic, b"N.N.", &pickle, b".]."].concat());
    // A tuple a million deep; then one that doubles two hundred times by naming itself twice.
    assert_refused(as_state([&b"N"[..], &[0x85; 1_000_000]].concat()), &["no state dict"]);
    assert_refused(as_state([&b"N"[..], &b"q\0h\0\x86".repeat(200)].concat()), &["no state dict"]);
    assert_refused(as_state(b"X\xff\xff\xff\xffshort".to_vec()), &["cut off"]);
    assert_refused(as_state(vec![b'N'; 4_100_000]), &["limit of 4000000 objects"]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_mutated_file_is_read_consistently_or_refused_by_name(
        file in prop::sample::select(vec![
            "pickles/zip.bin", "pickles/legacy.bin", "pickles/nested.pth", "convnet/model.safetensors",
            "llama3/model.safetensors.index.json", "llama3/config.json",
        ]),
        edits in prop::collection::vec((any::<Index>(), prop_oneof![any::<u8>(), b'0'..=b'9']), 1..4),
        cut in prop::option::weighted(0.1, any::<Index>()),
    ) {
        let (model, name) = file.split_once('/').unwrap();
        let mut bytes = fs::read(model_folder(file)).unwrap();
        let structured = if name == "model.safetensors" { 320 } else { bytes.len() };
        for (place, byte) in edits {
            bytes[place.index(structured)] = byte;
        }
        bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
        let folder = copy_of(model);
        fs::write(folder.path().join(name), bytes).unwrap();

        match Checkpoint::open(if model == "pickles" { folder.path().join(name) } else { folder.path().to_owned() }) {
            Ok(opened) => {
                for name in opened.names() {
                    let tensor = opened.tensor(name).unwrap();
                    prop_assert_eq!(Some(tensor.dims()), opened.shape(name));
                }
            }
            Err(error) => prop_assert!(error.to_string().contains(folder.path().to_str().unwrap()), "{}", error),
        }
    }
}
