//! `#[shapes]`.

use std::collections::{BTreeMap, HashMap};

use candle_core::{Tensor, Var};
use lora_core::prelude::*;
use lora_core::{Error, Result};
use lora_tests::random;

fn tensor(dims: &[usize]) -> Tensor {
    random(dims, 0)
}

#[track_caller]
fn message<T: std::fmt::Debug>(result: Result<T>) -> String {
    match result.unwrap_err() {
        Error::Shape(message) => message,
        other => panic!("not a shape error: {other}"),
    }
}

#[test]
fn a_named_dimension_must_agree_and_the_body_runs_only_then() {
    #[shapes(ids = [batch, seq], labels = [batch, seq])]
    fn loss(ids: &Tensor, labels: Tensor, calls: &mut u32) -> Result<usize> {
        *calls += 1;
        Ok(ids.elem_count() + labels.elem_count())
    }

    let (ids, mut calls) = (tensor(&[2, 128]), 0);
    assert_eq!(loss(&ids, tensor(&[2, 128]), &mut calls).unwrap(), 512);
    assert_eq!(
        message(loss(&ids, tensor(&[2, 127]), &mut calls)),
        "labels: dimension 1 is 127, but seq = 128 from ids"
    );
    assert_eq!(message(loss(&ids, tensor(&[2]), &mut calls)), "labels: the shape is [2], but must be [batch, seq]");
    assert_eq!(calls, 1);
}

#[test]
fn a_size_is_fixed_free_or_an_expression() {
    const CHANNELS: usize = 3;

    struct Patches {
        side: usize,
        scale: Var,
    }

    impl Patches {
        #[shapes(x = [_, { CHANNELS }, self.side * 2, 1], self.scale = [])]
        fn check(&self, x: &Tensor) -> Result<()> {
            Ok(())
        }
    }

    let patches = Patches { side: 2, scale: Var::from_tensor(&tensor(&[])).unwrap() };
    patches.check(&tensor(&[7, 3, 4, 1])).unwrap();
    assert_eq!(message(patches.check(&tensor(&[7, 2, 4, 1]))), "x: dimension 1 is 2, but must be 3");
    assert_eq!(message(patches.check(&tensor(&[7, 3, 5, 1]))), "x: dimension 2 is 5, but must be 4");
    assert_eq!(message(patches.check(&tensor(&[7]))), "x: the shape is [7], but must be [_, 3, 4, 1]");
}

#[test]
fn integers_are_fixed_or_share_names_with_dimensions() {
    #[shapes(rows = batch, x = [batch], axis = -1)]
    fn check(rows: u32, x: &Tensor, axis: Option<i64>) -> Result<()> {
        Ok(())
    }

    check(2, &tensor(&[2]), Some(-1)).unwrap();
    assert_eq!(message(check(3, &tensor(&[2]), None)), "x: dimension 0 is 2, but batch = 3 from rows");
    assert_eq!(message(check(2, &tensor(&[2]), Some(0))), "axis: the value is 0, but must be -1");
}

#[test]
fn a_spec_covers_each_element_of_an_option_or_a_slice() {
    #[shapes(mask = [seq], layers = [seq, _])]
    fn check(mask: Option<&Tensor>, layers: &[Vec<Option<Tensor>>]) -> Result<()> {
        Ok(())
    }

    let layers = [vec![Some(tensor(&[5, 1]))], vec![None, Some(tensor(&[4, 1]))]];
    check(None, &[]).unwrap();
    check(Some(&tensor(&[5])), &layers[..1]).unwrap();
    assert_eq!(message(check(None, &layers)), "layers[1][1]: dimension 0 is 4, but seq = 5 from layers[0][0]");
    assert_eq!(message(check(Some(&tensor(&[6])), &layers)), "layers[0][0]: dimension 0 is 5, but seq = 6 from mask");
}

#[test]
fn a_path_picks_a_field_an_element_or_a_key() {
    struct Batch {
        inputs: HashMap<String, Vec<Tensor>>,
        pair: (usize, Tensor),
    }

    #[shapes(batch.pair.0 = n, batch.pair.1 = [n], batch.inputs["ids"][1] = [n], extra["a"] = n)]
    fn check(batch: &Batch, extra: &BTreeMap<&str, u8>) -> Result<()> {
        Ok(())
    }

    let run = |key: &str, sizes: &[usize]| {
        let inputs = HashMap::from([(key.to_owned(), sizes.iter().map(|&size| tensor(&[size])).collect())]);
        check(&Batch { inputs, pair: (2, tensor(&[2])) }, &BTreeMap::from([("a", 2)]))
    };
    run("ids", &[9, 2, 9]).unwrap();
    assert_eq!(
        message(run("ids", &[2, 3])),
        r#"batch.inputs["ids"][1]: dimension 0 is 3, but n = 2 from batch.pair.0"#
    );
    assert_eq!(
        message(run("ids", &[2])),
        r#"batch.inputs["ids"]: the spec needs a length of at least 2, but the length is 1"#
    );
    assert_eq!(message(run("mask", &[])), r#"batch.inputs: no key "ids" (found "mask")"#);
}

#[test]
fn the_error_converts_to_the_functions_own() {
    type Fallible = std::result::Result<(), Box<dyn std::error::Error>>;

    #[shapes(x = [1])]
    fn for_candle(x: &Tensor) -> candle_core::Result<()> {
        Ok(())
    }

    #[shapes(x = [1])]
    fn through_an_alias((x, _): (&Tensor, u8)) -> Fallible {
        Ok(())
    }

    let expected = "x: dimension 0 is 2, but must be 1";
    assert_eq!(for_candle(&tensor(&[2])).unwrap_err().to_string(), expected);
    assert_eq!(through_an_alias((&tensor(&[2]), 0)).unwrap_err().to_string(), expected);
}
