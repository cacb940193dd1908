//! What `#[derive(LoraModel)]` walks, and the paths that it gives.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;

use candle_nn::Linear;
use lora_core::prelude::*;

use crate::{adapt_all, linear};

#[derive(Clone, LoraModel)]
struct Leaf {
    dense: Adapted<Linear>,
}

fn leaf() -> Leaf {
    Leaf { dense: linear(0).into() }
}

struct NotAModel;

#[test]
fn rename_flatten_and_skip_change_a_fields_path() {
    #[derive(LoraModel)]
    struct Model {
        plain: Leaf,
        #[lora(rename = "model.layers")]
        blocks: Vec<Leaf>,
        #[lora(flatten)]
        inner: Leaf,
        #[lora(skip)]
        _skipped: (Leaf, NotAModel),
        r#type: Arc<Leaf>,
    }

    let mut model = Model {
        plain: leaf(),
        blocks: vec![leaf()],
        inner: leaf(),
        _skipped: (leaf(), NotAModel),
        r#type: Arc::new(leaf()),
    };
    assert_eq!(adapt_all(&mut model), ["plain.dense", "model.layers.0.dense", "dense", "type.dense"]);
}

#[test]
fn tuple_structs_use_indices_and_unit_structs_are_empty() {
    #[derive(LoraModel)]
    struct Unit;

    #[derive(LoraModel)]
    struct Tuple(Unit, Leaf, #[lora(rename = "last")] Leaf, #[lora(flatten)] Leaf);

    assert_eq!(adapt_all(&mut Tuple(Unit, leaf(), leaf(), leaf())), ["1.dense", "last.dense", "dense"]);
}

#[test]
fn a_variant_adds_to_the_path_only_if_renamed() {
    #[derive(LoraModel)]
    enum Never {}

    #[derive(LoraModel)]
    enum Choice {
        Nothing(Option<Never>),
        One(Leaf),
        Two(Leaf, Leaf),
        Named {
            visitor: Leaf,
            #[lora(skip)]
            _other: NotAModel,
        },
        #[lora(rename = "moe")]
        Renamed(Leaf),
        #[lora(rename = "moe")]
        RenamedFields {
            gate: Leaf,
        },
        #[lora(skip)]
        Skipped {
            _leaf: Leaf,
        },
    }

    let mut model = [
        Choice::Nothing(None),
        Choice::One(leaf()),
        Choice::Two(leaf(), leaf()),
        Choice::Named { visitor: leaf(), _other: NotAModel },
        Choice::Renamed(leaf()),
        Choice::RenamedFields { gate: leaf() },
        Choice::Skipped { _leaf: leaf() },
    ];
    let expected = ["1.dense", "2.0.dense", "2.1.dense", "3.visitor.dense", "4.moe.dense", "5.moe.gate.dense"];
    assert_eq!(adapt_all(&mut model), expected);
}

#[test]
fn only_what_is_walked_must_be_a_model() {
    trait Family {
        type Member;
    }
    impl Family for NotAModel {
        type Member = Leaf;
    }

    #[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
    enum Key {
        Left,
    }

    #[derive(LoraModel)]
    struct Generic<'a, T, K, F: Family, S, const N: usize = 1>
    where
        K: Ord,
    {
        items: [T; N],
        map: BTreeMap<K, T>,
        member: F::Member,
        marker: PhantomData<&'a S>,
        #[lora(skip)]
        _state: S,
    }

    let mut model: Generic<'_, Leaf, Key, NotAModel, NotAModel> = Generic {
        items: [leaf()],
        map: BTreeMap::from([(Key::Left, leaf())]),
        member: leaf(),
        marker: PhantomData,
        _state: NotAModel,
    };
    assert_eq!(adapt_all(&mut model), ["items.0.dense", "map.Left.dense", "member.dense"]);
}

#[test]
fn a_recursive_type_is_walked_to_its_end() {
    #[derive(LoraModel)]
    struct Tree<T> {
        value: T,
        children: Vec<Tree<T>>,
        next: Option<Box<Self>>,
    }

    let node = |children, next| Tree { value: leaf(), children, next };
    let mut tree = node(vec![node(vec![], Some(Box::new(node(vec![], None))))], None);
    assert_eq!(adapt_all(&mut tree), ["value.dense", "children.0.value.dense", "children.0.next.value.dense"]);
}

#[test]
fn bound_settles_types_that_contain_each_other() {
    #[derive(LoraModel)]
    #[lora(bound = "T: LoraModel")]
    struct Even<T> {
        value: T,
        odd: Option<Box<Odd<T>>>,
    }

    #[derive(LoraModel)]
    struct Odd<T> {
        #[lora(bound = "T: LoraModel")]
        even: Even<T>,
    }

    let mut model = Even { value: leaf(), odd: Some(Box::new(Odd { even: Even { value: leaf(), odd: None } })) };
    assert_eq!(adapt_all(&mut model), ["value.dense", "odd.even.value.dense"]);
}
