//! Which fields `#[replace_layer_fields]` replaces.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use candle_core::{Module, Result, Tensor};
use candle_nn::{self as nn, Linear};
use lora_core::prelude::*;
use lora_core::{LinearLayerLike, Saveable};
use lora_tests::{assert_close, max_difference, random};

use crate::{adapt_all, linear, output, perturb};

#[test]
fn every_kind_is_replaced_however_its_path_is_spelt() {
    #[replace_layer_fields]
    #[derive(LoraModel)]
    struct Kinds {
        bare: Linear,
        renamed: nn::Conv1d,
        deep: ::candle_nn::conv::Conv2d,
        table: candle_nn::Embedding,
        rms: nn::RmsNorm,
        norm: nn::layer_norm::LayerNorm,
    }

    #[replace_layer_fields(Kinds)]
    fn build() -> Kinds {
        Kinds {
            bare: linear(0),
            renamed: nn::Conv1d::new(random(&[2, 2, 3], 1), None, nn::Conv1dConfig { stride: 2, ..Default::default() }),
            deep: nn::Conv2d::new(random(&[2, 2, 3, 3], 2), Some(random(&[2], 3)), Default::default()),
            table: nn::Embedding::new(random(&[5, 4], 4), 4),
            rms: nn::RmsNorm::new(random(&[4], 5), 1e-5),
            norm: nn::LayerNorm::new(random(&[4], 6), random(&[4], 7), 1e-5),
        }
    }

    let mut model = build();
    assert_eq!(adapt_all(&mut model), ["bare", "renamed", "deep", "table"]);
    assert_close(model.bare.weight(), linear(0).weight(), 0.0);
    assert_eq!(model.renamed.config().stride, 2);
    assert_close(model.deep.bias().unwrap(), &random(&[2], 3), 0.0);
    assert_close(model.table.embeddings(), &random(&[5, 4], 4), 0.0);

    let x = candle_core::Var::from_tensor(&random(&[2, 4], 8)).unwrap();
    for normed in [model.rms.forward(&x), model.norm.forward(&x)] {
        assert!(normed.unwrap().sqr().unwrap().sum_all().unwrap().backward().unwrap().get(&x).is_some());
    }
}

#[test]
fn layers_are_replaced_inside_containers_to_any_depth() {
    #[replace_layer_fields]
    #[derive(LoraModel)]
    struct Containers {
        option: Option<Linear>,
        queue: VecDeque<Linear>,
        boxed: Box<Linear>,
        slice: Box<[Linear]>,
        arc: Arc<Linear>,
        array: [Linear; 2],
        tuple: (usize, Linear),
        hashed: HashMap<String, Linear>,
        sorted: BTreeMap<usize, Linear>,
        deep: Vec<Option<(Linear, Vec<Linear>)>>,
    }

    #[replace_layer_fields(Containers)]
    fn build() -> Containers {
        Containers {
            option: Some(linear(0)),
            queue: [linear(1)].into(),
            boxed: Box::new(linear(2)),
            slice: Box::new([linear(3)]),
            arc: Arc::new(linear(4)),
            array: [linear(5), linear(6)],
            tuple: (7, linear(7)),
            hashed: HashMap::from([("b".to_owned(), linear(8)), ("a".to_owned(), linear(9))]),
            sorted: (3..4).map(|key| (key, linear(10))).collect(),
            deep: vec![None, Some((linear(11), vec![linear(12)]))],
        }
    }

    let mut model = build();
    let expected = "option queue.0 boxed slice.0 arc array.0 array.1 tuple.1 hashed.a hashed.b sorted.3 deep.1.0 \
        deep.1.1.0";
    assert_eq!(adapt_all(&mut model).join(" "), expected);
    assert_eq!(model.tuple.0, 7);
    assert_close(&output(&model.array[1]), &output(&linear(6)), 1e-6);
    assert_close(&output(&model.hashed["a"]), &output(&linear(9)), 1e-6);
}

#[replace_layer_fields]
#[derive(Clone, LoraModel)]
struct Stack {
    shared: Arc<Linear>,
}

#[replace_layer_fields]
impl Stack {
    fn new(shared: Arc<Linear>) -> Self {
        Self { shared }
    }
}

#[test]
fn a_layer_shared_through_an_arc_keeps_one_adapter() {
    let shared = Arc::new(linear(0));
    let mut model = (Stack::new(shared.clone()), Stack::new(shared));
    assert!(Arc::ptr_eq(&model.0.shared, &model.1.shared));

    adapt_all(&mut model);
    assert_eq!(model.trainable_vars().len(), 2);
    perturb(&model);
    assert!(max_difference(&output(&*model.0.shared), &output(&linear(0))) > 0.1);
    assert_close(&output(&*model.0.shared), &output(&*model.1.shared), 0.0);
}

#[test]
fn two_models_built_from_one_arc_get_an_adapter_each() {
    let shared = Arc::new(linear(0));
    let (mut first, second) = (Stack::new(shared.clone()), Stack::new(shared.clone()));
    adapt_all(&mut first);
    perturb(&first);
    for untouched in [second, Stack::new(shared)] {
        assert_close(&output(&*untouched.shared), &output(&linear(0)), 1e-6);
    }
}

/// A base layer of the user's own.
#[derive(Debug)]
struct Custom(Tensor);

impl Module for Custom {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.matmul(&self.0.t()?)
    }
}

impl Saveable for Custom {}

impl LinearLayerLike for Custom {
    fn weight(&self) -> &Tensor {
        &self.0
    }

    fn bias(&self) -> Option<&Tensor> {
        None
    }
}

#[test]
fn layer_settles_aliases_custom_layers_and_type_parameters() {
    type Projection = Linear;

    #[replace_layer_fields]
    #[derive(LoraModel)]
    struct Model<L> {
        #[lora(layer)]
        alias: Vec<(Projection, usize)>,
        #[lora(layer)]
        custom: Custom,
        #[lora(layer)]
        generic: Option<L>,
    }

    #[replace_layer_fields(Model)]
    fn build() -> Model<Linear> {
        Model { alias: vec![(linear(0), 1)], custom: Custom(random(&[4, 4], 1)), generic: Some(linear(2)) }
    }

    let mut model = build();
    assert_eq!(adapt_all(&mut model), ["alias.0.0", "custom", "generic"]);
    assert_close(&output(&model.custom), &output(&linear(1)), 1e-6);
}

#[test]
fn nested_settles_a_wrapper_that_shares_a_layers_name() {
    mod traced {
        use lora_core::prelude::*;

        #[replace_layer_fields]
        #[derive(LoraModel)]
        pub(super) struct Linear {
            #[lora(flatten)]
            pub(super) inner: candle_nn::Linear,
        }
    }

    #[replace_layer_fields]
    #[derive(LoraModel)]
    struct Model {
        #[lora(nested)]
        query: traced::Linear,
    }

    #[replace_layer_fields(Model, traced::Linear)]
    fn build() -> Model {
        Model { query: traced::Linear { inner: linear(0) } }
    }

    assert_eq!(adapt_all(&mut build()), ["query"]);
}

#[test]
fn a_skipped_layer_and_one_that_is_adapted_already_stay_as_written() {
    #[replace_layer_fields]
    #[derive(LoraModel)]
    struct Model {
        #[lora(skip)]
        frozen: Linear,
        spelt_out: Adapted<Linear>,
    }

    let mut model = Model { frozen: linear(0), spelt_out: linear(1).into() };
    assert_eq!(adapt_all(&mut model), ["spelt_out"]);
    let plain: &Linear = &model.frozen;
    assert_close(plain.weight(), linear(0).weight(), 0.0);
}

#[test]
fn the_derive_may_come_first_or_be_left_out() {
    #[derive(Clone, LoraModel)]
    #[replace_layer_fields]
    struct DeriveFirst<T> {
        #[lora(rename = "renamed")]
        pair: (Linear, T),
    }

    #[replace_layer_fields]
    #[derive(Clone)]
    struct NoDerive {
        #[lora(skip)]
        plain: Linear,
        adapted: Linear,
    }

    assert_eq!(adapt_all(&mut DeriveFirst { pair: (linear(0).into(), 1u8) }.clone()), ["renamed.0"]);
    let by_hand = NoDerive { plain: linear(0), adapted: Adapted::new(linear(0)) };
    assert_close(&output(&by_hand.adapted), &output(&by_hand.plain), 1e-6);
}
