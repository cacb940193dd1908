//! `#[capture]`.

use std::cell::Cell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Linear, VarBuilder, VarMap};
use lora_core::prelude::*;
use lora_tests::{assert_close, max_difference, random};

use crate::{adapt_all, linear, output, perturb};

#[capture]
fn repeat(word: &str, mut times: usize) -> String {
    times += 1;
    word.repeat(times)
}

#[test]
fn any_value_is_captured_and_derefs() {
    #[capture]
    #[expect(unused_variables, reason = "an expectation about the body must follow the body")]
    fn answer() -> u32 {
        let unused = 0;
        42
    }

    #[capture]
    fn sum((a, b): (i32, i32), _: bool) -> i32 {
        a + b
    }

    let mut number = answer();
    *number += 1;
    assert_eq!((*number, *number.reinit().unwrap(), number.to_string()), (43, 42, "43".to_owned()));
    assert_eq!(repeat("ab", 1).into_inner(), "abab");
    assert_eq!(*sum((1, 2), true).reinit_with(|args| args.arg0.1 = 5).unwrap(), 6);
}

#[test]
fn reinit_is_unaffected_by_changes_to_the_first_value() {
    let mut first: Captured<String, RepeatArgs> = repeat("a", 1);
    first.push('!');
    let changed = first.reinit_with(|args| args.word = "b".to_owned()).unwrap();
    assert_eq!([&*first, &*first.reinit().unwrap(), &*changed, &*changed.reinit().unwrap()], ["aa!", "aa", "bb", "bb"]);
    assert_eq!((first.args().word.as_str(), first.args().times), ("a", 1));
}

#[test]
fn the_constructor_runs_once_for_each_value() {
    #[capture]
    fn count(calls: Rc<Cell<u32>>) -> u32 {
        calls.set(calls.get() + 1);
        calls.get()
    }

    let first = count(Rc::default());
    assert_eq!([*first, *first.clone(), *first.reinit().unwrap(), *reinit(&first).unwrap()], [1, 1, 2, 3]);
}

#[test]
fn a_result_wraps_the_captured_value_and_any_error_comes_back() {
    #[derive(Debug, PartialEq)]
    struct TooWide(usize);

    #[capture]
    fn parsed(text: &str) -> std::result::Result<u8, std::num::ParseIntError> {
        text.parse()
    }

    #[capture]
    fn narrow(width: usize) -> std::result::Result<usize, TooWide> {
        if width > 9 { Err(TooWide(width)) } else { Ok(width) }
    }

    #[capture]
    fn column(rows: usize) -> Result<Tensor> {
        random(&[4], 0).reshape((rows, 1))
    }

    let unparsed = parsed("7").unwrap().reinit_with(|args| args.text.push('x')).unwrap_err();
    assert_eq!(unparsed.to_string(), "invalid digit found in string");
    assert_eq!(narrow(10).unwrap_err(), TooWide(10));
    assert_eq!(narrow(1).unwrap().reinit_with(|args| args.width = 11).unwrap_err().to_string(), "TooWide(11)");
    assert!(matches!(column(4).unwrap().reinit_with(|args| args.rows = 3), Err(lora_core::Error::Candle(_))));
}

#[test]
fn arguments_print_by_debug_or_else_as_their_type() {
    #[derive(Clone)]
    struct Opaque;

    #[capture]
    fn build<T: Clone, U: Clone + std::fmt::Debug>(r#type: &str, _plain: Opaque, _any: T, _shown: U) -> usize {
        r#type.len()
    }

    let opaque = std::any::type_name::<Opaque>();
    assert_eq!(
        format!("{:?}", build("ab", Opaque, 1u8, 2u8).args()),
        format!(r#"BuildArgs {{ type: "ab", _plain: <{opaque}>, _any: <u8>, _shown: 2 }}"#)
    );
    assert_eq!(format!("{:?}", repeat("a", 0)), r#"Captured { value: "a", args: RepeatArgs { word: "a", times: 0 } }"#);
}

#[test]
fn a_value_outlives_what_it_borrowed() {
    #[capture]
    fn describe<'a>(
        path: &'a Path,
        sizes: &[usize],
        names: &[&'a str],
        label: Option<&str>,
        pairs: Vec<(&str, u8)>,
        ends: [&Tensor; 2],
        fixed: &'static str,
    ) -> String {
        format!("{} {sizes:?} {names:?} {label:?} {pairs:?} {} {fixed}", path.display(), ends[1].rank())
    }

    let described = {
        let (path, sizes, text, tensor) = (PathBuf::from("p"), Vec::from([1, 2]), String::from("t"), random(&[1], 0));
        describe(&path, &sizes, &[&text], Some(&text), vec![(&text, 3)], [&tensor, &tensor], "f")
    };
    assert_eq!(*described.reinit().unwrap(), r#"p [1, 2] ["t"] Some("t") [("t", 3)] 1 f"#);
    let changed = described.reinit_with(|args| {
        args.path.push("q");
        args.names.push("u".to_owned());
        args.label = None;
    });
    let expected = format!(r#"{} [1, 2] ["t", "u"] None [("t", 3)] 1 f"#, Path::new("p").join("q").display());
    assert_eq!(*changed.unwrap(), expected);
}

#[test]
fn generics_and_impl_trait_work() {
    #[capture]
    fn fill<T, const N: usize>(value: &T, change: impl Fn(&T) -> T, name: impl Into<String>) -> (String, [T; N])
    where
        T: Clone,
    {
        (name.into(), std::array::from_fn(|_| change(value)))
    }

    #[capture]
    fn default<T: Default>() -> T {
        T::default()
    }

    let filled = fill(&2, |value| value * 10, "tens");
    assert_eq!(*filled.reinit_with(|args| args.value = 3).unwrap(), ("tens".to_owned(), [30, 30]));
    assert_eq!(*default::<u8>().reinit().unwrap(), 0);
}

#[replace_layer_fields]
#[derive(Debug, LoraModel)]
struct Net {
    layer: Linear,
    name: String,
}

#[capture]
#[replace_layer_fields]
impl Net {
    /// A documented constructor.
    #[capture]
    fn new(width: usize, name: &str, vb: VarBuilder) -> Result<Self> {
        Ok(Self { layer: candle_nn::linear_no_bias(4, width, vb.pp(name))?, name: name.to_owned() })
    }

    #[capture]
    fn square(vb: &VarBuilder<'_>) -> Result<Net> {
        Ok(Self::new(4, "square", vb.clone())?.into_inner())
    }

    fn width(&self) -> usize {
        self.layer.weight().dims()[0]
    }
}

impl Module for Net {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.layer.forward(x)
    }
}

#[test]
fn a_builder_over_a_var_map_gives_the_same_variables_again() {
    let mut weights = VarMap::new();
    let net = Net::new(3, "a", VarBuilder::from_varmap(&weights, DType::F32, &Device::Cpu)).unwrap();
    weights.set_one("a.weight", random(&[3, 4], 5)).unwrap();
    assert_close(net.reinit().unwrap().layer.weight(), &random(&[3, 4], 5), 0.0);

    let wider = net.reinit_with(|args: &mut NetNewArgs| (args.width, args.name) = (6, "b".to_owned())).unwrap();
    assert_eq!((wider.width(), wider.name.as_str(), weights.all_vars().len()), (6, "b", 2));
}

#[test]
fn a_captured_model_is_a_module_and_a_lora_model_and_constructors_nest() {
    let weights = HashMap::from([("square.weight".to_owned(), linear(0).weight().clone())]);
    let mut net = Net::square(&VarBuilder::from_tensors(weights, DType::F32, &Device::Cpu)).unwrap();
    assert_eq!(adapt_all(&mut net), ["layer"]);
    perturb(&net);
    assert!(max_difference(&output(&net), &output(&linear(0))) > 0.1);
    assert_close(&output(&net.reinit().unwrap()), &output(&linear(0)), 1e-6);
}

#[test]
fn the_attributes_combine_in_either_order() {
    #[replace_layer_fields(Net)]
    #[capture]
    fn replace_first(seed: u64) -> Net {
        Net { layer: linear(seed), name: String::new() }
    }

    #[capture]
    #[replace_layer_fields(Net)]
    #[shapes(weight = [4, 4])]
    fn capture_first(weight: &Tensor) -> Result<Net> {
        Ok(Net { layer: Linear::new(weight.clone(), None), name: String::new() })
    }

    assert_close(&output(&replace_first(0).reinit_with(|args| args.seed = 1).unwrap()), &output(&linear(1)), 1e-6);
    let error = capture_first(linear(0).weight()).unwrap().reinit_with(|args| args.weight = random(&[4, 5], 0));
    assert!(error.unwrap_err().to_string().starts_with("weight: dimension 1 is 5, but must be 4"));
}

#[test]
fn a_generic_impl_can_take_its_own_type() {
    #[derive(Clone)]
    struct List<'a, T>(&'a str, Vec<T>);

    #[capture]
    impl<'a, T: Clone> List<'a, T> {
        #[capture]
        fn pushed(list: &Self, last: T) -> Self {
            List(list.0, [&list.1[..], &[last]].concat())
        }
    }

    let list = List::pushed(&List("name", vec![1]), 2).reinit_with(|args| args.last = 3).unwrap();
    assert_eq!((list.0, &list.1[..]), ("name", &[1, 3][..]));
}

#[derive(Debug, Clone, PartialEq)]
struct Counter(u32);

impl Reinit for Counter {
    fn reinit(&self) -> lora_core::Result<Self> {
        Ok(Self(self.0 + 100))
    }
}

#[test]
fn a_types_own_way_takes_precedence_where_the_signature_shows_it() {
    #[capture]
    fn concrete(start: u32) -> Result<Counter> {
        Ok(Counter(start))
    }

    #[capture]
    fn bounded<T: Reinit + Clone>(value: T) -> T {
        value
    }

    #[capture]
    fn unbounded<T: Clone>(value: T) -> T {
        value
    }

    let counter = concrete(1).unwrap();
    assert_eq!(*counter.reinit().unwrap().reinit().unwrap(), Counter(201));
    assert_eq!(*counter.reinit_with(|args| args.start = 2).unwrap(), Counter(2));
    assert_eq!(*reinit(&bounded(Counter(1))).unwrap(), Counter(101));
    assert_eq!(*reinit(&unbounded(Counter(1))).unwrap(), Counter(1));
    assert_eq!(reinit(&Counter(1)).unwrap(), Counter(101));
}

#[derive(Clone)]
struct Settings(u32);

#[capture]
impl Counter {
    #[capture]
    pub fn with(settings: &Settings) -> Self {
        Self(settings.0)
    }
}

#[test]
fn a_public_constructor_of_a_private_type_may_take_private_types() {
    assert_eq!(*Counter::with(&Settings(1)).reinit_with(|args| args.settings.0 = 2).unwrap(), Counter(2));
}
