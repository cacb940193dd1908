//! Binding, on seeded random trees.

use lora_core::prelude::*;
use lora_core::shapes::{Call, CallSpec, Dim, Sizes, Spec, Value};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// A value, a spec that it matches, and the spec that each of its leaves must get.
#[derive(Debug, Clone)]
struct Tree {
    value: Value,
    spec: Spec,
    expected: Vec<Spec>,
}

impl Tree {
    fn leaf(value: Value, spec: Spec) -> Self {
        Self { value, expected: vec![spec.clone()], spec }
    }

    fn expected_if(&self, described: bool) -> Vec<Spec> {
        self.expected.iter().map(|spec| if described { spec.clone() } else { Spec::None }).collect()
    }
}

/// A name stands for one size, so that generated specs never clash.
fn name_of(size: usize) -> String {
    format!("n{size}")
}

fn leaf() -> impl Strategy<Value = Tree> {
    let dim = (0..4usize).prop_flat_map(|size| {
        (Just(size), prop_oneof![Just(Dim::Free), Just(Dim::Fixed(size)), Just(Dim::Named(name_of(size)))])
    });
    prop_oneof![
        Just(Tree::leaf(Value::None, Spec::None)),
        any::<i64>().prop_map(|integer| Tree::leaf(Value::Int(integer), Spec::Int(integer))),
        (0..4usize).prop_map(|size| Tree::leaf(Value::Int(size as i64), Spec::NamedInt(name_of(size)))),
        vec(dim, 0..4).prop_map(|dims| {
            let (sizes, dims) = dims.into_iter().unzip();
            Tree::leaf(Value::Shape(sizes), Spec::Tensor(dims))
        }),
    ]
}

/// Named subtrees in any order, each with whether a spec describes it.
fn entries(tree: impl Strategy<Value = Tree>) -> impl Strategy<Value = Vec<(String, (Tree, bool))>> {
    let key = (0..6u8).prop_map(|key| format!("k{key}"));
    btree_map(key, (tree, any::<bool>()), 0..4).prop_map(Vec::from_iter).prop_shuffle()
}

fn tree() -> impl Strategy<Value = Tree> {
    leaf().prop_recursive(3, 24, 4, |inner| {
        let sequence = (vec(inner.clone(), 0..4), 0..4usize).prop_map(|(trees, described)| Tree {
            value: Value::sequence(trees.iter().map(|tree| tree.value.clone())),
            spec: Spec::sequence(trees.iter().take(described).map(|tree| tree.spec.clone())),
            expected: trees.iter().enumerate().flat_map(|(index, tree)| tree.expected_if(index < described)).collect(),
        });
        let named = (entries(inner), any::<bool>()).prop_map(|(entries, is_map)| {
            let values = entries.iter().map(|(key, (tree, _))| (key.clone(), tree.value.clone())).collect();
            let described = entries.iter().rev().filter(|(_, (_, described))| *described);
            let specs = described.map(|(key, (tree, _))| (key.clone(), tree.spec.clone())).collect();
            let expected = entries.iter().flat_map(|(_, (tree, described))| tree.expected_if(*described)).collect();
            let (value, spec) = if is_map {
                (Value::Map(values), Spec::Map(specs))
            } else {
                (Value::Object(values), Spec::Object(specs))
            };
            Tree { value, spec, expected }
        });
        prop_oneof![sequence, named]
    })
}

#[shapes(a = [x, y], b = [y, 2, _], n = x)]
fn annotated(a: &candle_core::Tensor, b: &candle_core::Tensor, n: i64) -> lora_core::Result<()> {
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn specs_align_with_leaves_by_region_then_by_value(arguments in entries(tree()), regions in vec(0..4usize, 4)) {
        let (mut call, mut spec, mut extra) = (Call::new(), CallSpec::new(), 0);
        let mut expected = [const { Vec::new() }; 4];
        for ((name, (tree, described)), region) in arguments.into_iter().zip(regions) {
            expected[region].extend(tree.expected_if(described));
            spec = match region {
                _ if !described => spec,
                1 => spec.extra_positional(extra, tree.spec),
                3 => spec.extra_named(&name, tree.spec),
                _ => spec.argument(&name, tree.spec),
            };
            extra += usize::from(region == 1);
            call = match region {
                0 => call.positional(name, tree.value),
                1 => call.extra_positional(tree.value),
                2 => call.by_name(name, tree.value),
                _ => call.extra_named(name, tree.value),
            };
        }
        let (binding, expected) = (spec.bind(&call).unwrap(), expected.concat());
        prop_assert_eq!(binding.specs(), Vec::from_iter(&expected));
        prop_assert_eq!((binding.leaves().len(), binding.paths().len()), (expected.len(), expected.len()));
    }

    #[test]
    fn leaves_and_structure_rebuild_the_call_whatever_the_spec(tree in tree()) {
        let call = Call::new().positional("x", tree.value.clone());
        let whole = Value::Sequence(vec![Value::Sequence(vec![tree.value]), Value::Map(vec![])]);
        for spec in [CallSpec::new(), CallSpec::new().argument("x", tree.spec)] {
            let binding = spec.bind(&call).unwrap();
            let rebuilt = binding.structure().rebuild(binding.leaves().iter().copied().cloned()).unwrap();
            prop_assert_eq!(format!("{rebuilt:?}"), format!("{whole:?}"));
        }
    }

    #[test]
    fn one_wrong_leaf_is_an_error_at_its_path(tree in tree(), choice: prop::sample::Index) {
        let (spec, call) = (CallSpec::new().argument("x", tree.spec.clone()), Call::new().positional("x", tree.value));
        let binding = spec.bind(&call).unwrap();
        let described: Vec<_> = (0..tree.expected.len()).filter(|&index| tree.expected[index] != Spec::None).collect();
        prop_assume!(!described.is_empty());
        let wrong = *choice.get(&described);

        let mut leaves: Vec<_> = binding.leaves().iter().copied().cloned().collect();
        leaves[wrong] = Value::shape([9; 5]);
        let broken = binding.structure().rebuild(leaves).unwrap();
        let error = Sizes::new().check("", &Spec::sequence([Spec::sequence([tree.spec])]), &broken).unwrap_err();
        let path = binding.paths()[wrong].replacen('x', "[0][0]", 1);
        prop_assert!(error.to_string().starts_with(&format!("{path}: ")), "{} is not at {}", error, path);
    }

    #[test]
    fn the_attribute_and_a_spec_give_the_same_verdict(a in vec(1..3usize, 2..4), b in vec(1..3usize, 3), n in 1..3i64) {
        let matches = a.len() == 2 && a[1] == b[0] && b[1] == 2 && n == a[0] as i64;
        let (a, b) = (lora_tests::random(&a, 0), lora_tests::random(&b, 0));
        let spec = CallSpec::new()
            .argument("a", Spec::tensor(["x", "y"]))
            .argument("b", Spec::tensor([Dim::named("y"), Dim::Fixed(2), Dim::Free]))
            .argument("n", Spec::named_int("x"));
        let call = Call::new().positional("a", &a).positional("b", &b).by_name("n", n);
        let verdict = spec.bind(&call).err().map(|error| error.to_string());
        prop_assert_eq!(verdict.is_none(), matches);
        prop_assert_eq!(annotated(&a, &b, n).err().map(|error| error.to_string()), verdict);
    }
}
