//! Clones, and layers or data behind shared pointers.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use candle_core::{Module, Result, Tensor};
use candle_nn::Linear;
use lora_core::prelude::*;
use lora_tests::random;

use crate::common::*;

type Layer = Adapted<Linear>;

fn layer(name: &str) -> Layer {
    linear(3, 3, name).into()
}

fn run(layer: &Layer) -> Tensor {
    layer.forward(&random(&[2, 3], 1)).unwrap()
}

#[test]
fn a_clone_shares_the_base_and_the_variables_but_no_later_change() -> Result<()> {
    let base = net();
    let mut model = base.clone();
    model.inject(&everywhere())?;
    assert_eq!(model.embed.embeddings().id(), base.embed.embeddings().id());
    assert!(base.trainable_vars().is_empty());

    let mut clone = model.clone();
    nudge(&model, 1);
    let before = model.output();
    assert_same(&clone.output(), &before);
    clone.load_adapter(saved(&trained(&everywhere(), 2)))?;
    clone.merge()?;
    assert_same(&model.output(), &before);
    assert_same(&base.output(), &net().output());
    Ok(())
}

#[derive(Clone, LoraModel)]
struct Side {
    embed: Arc<Layer>,
    own: Layer,
}

#[derive(Clone, LoraModel)]
struct Both {
    encoder: Arc<Side>,
    decoder: Arc<Side>,
}

fn both() -> Both {
    let embed = Arc::new(layer("embed"));
    let side = |name| Arc::new(Side { embed: embed.clone(), own: layer(name) });
    Both { encoder: side("encoder"), decoder: side("decoder") }
}

#[test]
fn a_layer_in_two_fields_keeps_one_adapter_under_either_name() -> Result<()> {
    let base = both();
    let mut model = base.clone();
    assert_eq!(model.inject(&config().targets(["decoder.embed"]))?.layers(), ["encoder.embed"]);
    assert_eq!(model.trainable_vars().len(), 2);
    nudge(&model, 1);
    assert!(Arc::ptr_eq(&model.encoder.embed, &model.decoder.embed));
    assert_differs(&run(&model.decoder.embed), &run(&layer("embed")));
    assert_same(&run(&base.decoder.embed), &run(&layer("embed")));

    let mut loaded = both();
    loaded.load_adapter(saved(&model))?;
    assert_same(&run(&loaded.decoder.embed), &run(&model.encoder.embed));
    loaded.merge()?;
    assert!(Arc::ptr_eq(&loaded.encoder.embed, &loaded.decoder.embed));
    Ok(())
}

#[test]
fn training_mode_does_not_reach_a_clone_through_an_arc() -> Result<()> {
    let mut model = both();
    model.inject(&LoraConfig::new(2, 5.0, Some(0.5)))?;
    nudge(&model, 1);
    let (serving, quiet) = (model.clone(), run(&model.encoder.embed));
    model.set_training(true);
    assert_differs(&run(&model.encoder.embed), &quiet);
    assert_same(&run(&serving.encoder.embed), &quiet);
    Ok(())
}

#[derive(LoraModel)]
struct NotClone {
    inner: Layer,
}

#[test]
fn what_cannot_be_cloned_works_while_unique_and_is_else_refused_by_name() -> Result<()> {
    let shared = Arc::new(layer("shared"));
    let mut model = (shared.clone(), Arc::new(NotClone { inner: layer("inner") }), shared);
    let other_owner = model.1.clone();
    assert_fails(model.inject(&config()), &["1 is shared through an Arc", "Clone"]);
    assert!(model.trainable_vars().is_empty() && Arc::ptr_eq(&model.0, &model.2));

    drop(other_owner);
    assert_eq!(model.inject(&config())?.layers(), ["0", "1.inner"]);
    Ok(())
}

#[derive(LoraModel)]
struct Tables {
    angles: Tensor,
}

#[derive(LoraModel)]
struct WithData<'a> {
    layer: Layer,
    tables: Arc<Tables>,
    cache: Arc<Mutex<Option<(Tensor, Tensor)>>>,
    count: Rc<RefCell<usize>>,
    name: &'a str,
}

#[test]
fn shared_plain_data_stays_shared() -> Result<()> {
    let (tables, cache) = (Arc::new(Tables { angles: random(&[2], 1) }), Arc::default());
    let (layer, count) = (layer("a"), Rc::default());
    let mut model = WithData { layer, tables: tables.clone(), cache: Arc::clone(&cache), count, name: "a" };
    assert_eq!(model.inject(&config())?.layers(), ["layer"]);
    model.set_training(true);
    assert!(Arc::ptr_eq(&model.tables, &tables) && Arc::ptr_eq(&model.cache, &cache));
    Ok(())
}

#[test]
fn containers_give_paths_and_are_copied_on_write() -> Result<()> {
    let shared = Arc::new(vec![Some([Box::new((layer("a"), 1usize))]), None]);
    let slice: Rc<[Layer]> = Rc::new([layer("b")]);
    let boxed: Box<dyn LoraModel> = Box::new(BTreeMap::from([(7, Mutex::new(layer("c")))]));
    let mut model = (shared.clone(), slice.clone(), boxed);
    assert_eq!(model.inject(&config())?.layers(), ["0.0.0.0", "1.0", "2.7"]);
    assert_eq!(model.2.trainable_vars().len(), 2);
    assert!(shared.trainable_vars().is_empty() && slice.trainable_vars().is_empty());

    let lent = layer("d");
    assert_fails((&lent,).inject(&config()), &["0 is only borrowed"]);
    Ok(())
}
