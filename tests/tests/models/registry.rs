//! The registry as a collection, and its order of detection.

use lora_core::checkpoint::{Checkpoint, LoadOptions};
use lora_core::{ArchEntry, ArchOrder, ArchRegistry, Architecture, Error, Loader, Model, Result, architecture};
use lora_models::{Llama, Mistral};
use lora_tests::assert_close;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use crate::support::*;

/// Declared outside `lora-models`, with an id that sorts after `llama`: only `before` lets it win.
struct Marked;

#[architecture(id = "marked-llama", before = ["llama"])]
impl Architecture for Marked {
    fn detect(checkpoint: &Checkpoint) -> bool {
        Llama::detect(checkpoint) && matches!(checkpoint.setting("marked"), Ok(Some(true)))
    }

    fn load(loader: &mut Loader) -> Result<Model> {
        Llama::load(loader)
    }

    fn default_targets() -> &'static [&'static str] {
        &["v_proj"]
    }
}

fn entry(id: &str, before: &[&str]) -> ArchEntry {
    ArchEntry::new::<Llama>(id).before(before.iter().copied())
}

fn ids<'a>(entries: impl IntoIterator<Item = &'a ArchEntry>) -> Vec<&'a str> {
    entries.into_iter().map(ArchEntry::id).collect()
}

fn registry_of(entries: impl IntoIterator<Item = ArchEntry>) -> Result<ArchRegistry> {
    let mut registry = ArchRegistry::new();
    registry.add(entries)?;
    Ok(registry)
}

#[test]
fn an_architecture_of_a_second_crate_wins_through_before() {
    let marked = with_settings("llama", json!({ "marked": true }));
    assert!(ArchRegistry::linked().unwrap()["llama"].matches(&Checkpoint::open(&marked).unwrap()));
    let (model, plain) = (load(&marked), load(model_folder("llama")));
    assert_eq!((model.architecture(), plain.architecture()), ("marked-llama", "llama"));
    assert_eq!(model.default_targets(), ["v_proj"]);
    assert_close(&logits(&model), &logits(&plain), 0.0);
}

#[test]
fn linked_entries_are_added_in_the_order_of_their_ids() {
    let expected = [
        "bert",
        "convnet",
        "dinov2",
        "distilbert",
        "gemma3",
        "gemma4",
        "gpt2",
        "idefics3",
        "llama",
        "marked-llama",
        "mistral",
        "mixtral",
        "modernbert",
        "mpnet",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_5",
        "qwen3_moe",
        "resnet",
        "roberta",
        "smollm3",
        "t5",
        "vit",
        "whisper",
        "xlm-roberta",
    ];
    assert_eq!(ids(&ArchRegistry::linked().unwrap()), expected);
}

#[test]
fn an_entry_built_by_hand_has_its_own_detect_and_before() {
    let mut registry = ArchRegistry::linked().unwrap();
    let own = ArchEntry::new::<Mistral>("own").detect(|found| found.model_type() == Some("llama")).before(["llama"]);
    registry.add([own]).unwrap();
    assert_eq!(registry.load(&checkpoint("llama"), &LoadOptions::default()).unwrap().architecture(), "own");
    assert!(!registry["own"].matches(&checkpoint("mistral")));
}

#[test]
fn it_is_a_collection_whose_clones_are_independent() {
    let mut registry = ArchRegistry::new();
    assert!(registry.is_empty());
    assert_eq!(ids(&registry.add([entry("b", &[]), entry("a", &["b", "absent"])]).unwrap()), ["b", "a"]);
    let clone = registry.clone();
    assert_eq!(ids(&registry.add([entry("c", &[])]).unwrap()), ["c"]);

    assert_eq!((registry.len(), clone.len()), (3, 2));
    assert!(registry.contains("c") && !clone.contains("c") && registry.get("absent").is_none());
    assert_eq!(registry["a"].id(), "a");
    assert_eq!(ids(registry.iter()), ["b", "a", "c"]);
    assert_eq!(ids(registry.list(ArchOrder::Insertion)), ["b", "a", "c"]);
    assert_eq!(ids(registry.list(ArchOrder::Detection)), ["a", "b", "c"]);
}

#[test]
fn a_duplicate_id_is_an_error_unless_ignored() {
    let mut registry = registry_of([entry("a", &[])]).unwrap();
    assert_refused(registry.add([entry("b", &[]), entry("a", &[])]), &["two architectures", "\"a\""]);
    assert_refused(registry.add([entry("b", &[]), entry("b", &[])]), &["two architectures", "\"b\""]);
    assert_eq!(ids(&registry), ["a"]);

    let late = [entry("a", &[]).detect(|_| false), entry("b", &[]), entry("b", &["a"])];
    assert_eq!(ids(&registry.add_ignoring_duplicates(late).unwrap()), ["b"]);
    assert!(registry["a"].matches(&checkpoint("llama")));
    assert_eq!(ids(registry.list(ArchOrder::Detection)), ["a", "b"]);
}

#[test]
fn a_cycle_shows_its_path_and_changes_nothing() {
    assert_refused(registry_of([entry("a", &["a"])]), &["a -> a"]);
    assert_refused(registry_of([entry("a", &["b"]), entry("b", &["a"])]), &["a -> b -> a"]);
    let mut registry = registry_of([entry("x", &[]), entry("a", &["b", "x"]), entry("b", &["c"])]).unwrap();
    assert_refused(registry.add([entry("c", &["a"])]), &[": a -> b -> c -> a;"]);
    assert_eq!(ids(registry.list(ArchOrder::Detection)), ["a", "x", "b"]);
}

#[test]
fn no_match_names_the_architectures_and_some_tensors() {
    let unknown = checkpoint("pickles/zip.bin");
    let outcome = ArchRegistry::linked().unwrap().load(&unknown, &LoadOptions::default());
    assert!(matches!(outcome, Err(Error::UnsupportedModel(_))));
    assert_refused(outcome, &["zip.bin", "gpt2, idefics3, llama", "\"permuted\""]);
    assert_refused(ArchRegistry::new().load(&unknown, &LoadOptions::default()), &["use lora_models as _;"]);
}

const NODES: usize = 7;

/// An entry for each node, which comes before the nodes that its edges lead to. The last of those is never added.
fn graph(edges: &[(usize, usize)], order: &[usize]) -> Vec<ArchEntry> {
    let targets = |node| edges.iter().filter(move |edge| edge.0 == node).map(|edge| edge.1.to_string());
    order.iter().map(|&node| ArchEntry::new::<Llama>(node.to_string()).before(targets(node))).collect()
}

fn reachable(edges: &[(usize, usize)]) -> Vec<(usize, usize)> {
    let mut pairs = edges.to_vec();
    for via in 0..NODES {
        let ends: Vec<usize> = pairs.iter().filter(|pair| pair.0 == via).map(|pair| pair.1).collect();
        let starts: Vec<usize> = pairs.iter().filter(|pair| pair.1 == via).map(|pair| pair.0).collect();
        pairs.extend(starts.iter().flat_map(|&start| ends.iter().map(move |&end| (start, end))));
        pairs.sort_unstable();
        pairs.dedup();
    }
    pairs
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn detection_keeps_the_order_of_insertion_except_for_before(
        edges in prop::collection::vec((0..NODES, 0..=NODES), 0..8),
        inserted in Just((0..NODES).collect::<Vec<_>>()).prop_shuffle(),
        split in 0..NODES,
    ) {
        let (entries, reaches) = (graph(&edges, &inserted), reachable(&edges));
        let outcome = registry_of(entries.clone());
        prop_assert_eq!(outcome.is_err(), reaches.iter().any(|(from, to)| from == to));
        match outcome {
            Err(error) => {
                let message = error.to_string();
                let path: Vec<usize> = message.split([' ', ';']).filter_map(|word| word.parse().ok()).collect();
                prop_assert!(path.len() > 1 && path.first() == path.last(), "{}", message);
                prop_assert!(path.windows(2).all(|step| edges.contains(&(step[0], step[1]))), "{}", message);
            }
            Ok(registry) => {
                let order = ids(registry.list(ArchOrder::Detection));
                prop_assert_eq!(order.len(), NODES);
                let place = |node: usize| order.iter().position(|id| *id == node.to_string()).unwrap_or(NODES);
                prop_assert!(edges.iter().all(|&(from, to)| place(from) < place(to)));
                for (index, &earlier) in inserted.iter().enumerate() {
                    for &later in inserted[index + 1..].iter().filter(|&&later| place(later) < place(earlier)) {
                        // An entry overtakes only on its way to one that was added no later than the overtaken.
                        prop_assert!(inserted[..=index].iter().any(|&goal| reaches.contains(&(later, goal))));
                    }
                }
                let mut in_two = registry_of(entries[..split].to_vec()).unwrap();
                in_two.add(entries[split..].to_vec()).unwrap();
                prop_assert_eq!(ids(in_two.list(ArchOrder::Detection)), order);
            }
        }
    }
}
