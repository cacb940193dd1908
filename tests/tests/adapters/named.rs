//! Several adapters on one base.

use candle_core::{Module, Result};
use lora_core::BiasMode;
use lora_core::prelude::*;
use lora_tests::{assert_close, random};

use crate::common::*;
use crate::parity::with_adapter;

fn first() -> Net {
    trained(&everywhere().rank_pattern([("up", 3)]), 1)
}

fn second() -> Net {
    trained(&LoraConfig::new(4, 3.0, None).targets(["0.up", "mix", "embed"]).rslora(true).modules_to_save(["norm"]), 2)
}

fn with_both(first: &Net, second: &Net) -> Net {
    let mut model = net();
    model.load_named_adapter("first", saved(first)).unwrap();
    model.load_named_adapter("second", saved(second)).unwrap();
    model
}

#[test]
fn adapters_are_added_switched_disabled_and_removed() -> Result<()> {
    let mut model = with_both(&first(), &second());
    assert_eq!(model.adapter_names(), ["first", "second"]);
    assert_same(&model.output(), &first().output());
    model.set_adapter("second")?;
    assert_same(&model.output(), &second().output());
    assert_eq!(var_names(&model), var_names(&second()));
    model.disable_adapters()?;
    assert_same(&model.output(), &net().output());
    assert!(model.trainable_vars().is_empty());

    model.add_adapter("third", &config())?;
    model.set_adapter("second")?;
    model.remove_adapter("first")?;
    assert_same(&model.output(), &second().output());
    model.remove_adapter("second")?;
    assert_same(&model.output(), &net().output());
    assert_eq!(model.adapter_config("third"), Some(config().all_linear()));
    Ok(())
}

#[test]
fn wrong_names_and_weights_change_nothing() {
    let mut model = with_both(&first(), &second());
    assert_fails(model.set_adapter("frist"), &["\"frist\"", r#"["first", "second"]"#]);
    assert_fails(model.remove_adapter("third"), &["\"third\""]);
    assert_fails(model.add_adapter("second", &config()), &["already has"]);
    assert_fails(model.load_named_adapter("second", saved(&first())), &["already has"]);
    assert_fails(model.combine_adapters("second", &[("first", 1.0)]), &["already has"]);
    assert_fails(model.combine_adapters("none", &[]), &["at least one"]);
    assert_fails(model.set_adapters(&[("second", 1.0), ("second", 1.0)]), &["twice"]);
    assert_fails(model.set_adapters(&[("second", f64::NAN)]), &["NaN"]);
    assert_same(&model.output(), &first().output());
}

#[test]
fn weighted_updates_add_up() -> Result<()> {
    let mut model = with_both(&first(), &second());
    model.set_adapters(&[("first", 0.25), ("second", -2.0)])?;
    let x = random(&[3, WIDTH], 1);
    let up = |model: &Net| model.blocks[0].up.forward(&x);
    let expected = ((up(&net())? * 2.75)? + up(&first())? * 0.25)? - up(&second())? * 2.0;
    assert_close(&up(&model)?, &expected?, 1e-5);
    assert!(var_names(&model).contains(&"mix.lora_A.weight@second".to_owned()));
    assert_fails(model.save_adapter("unwritten"), &["save_named_adapter", "combine_adapters"]);
    Ok(())
}

#[test]
fn a_weighted_mix_with_dora_merges_to_the_same_output() -> Result<()> {
    let mut model = with_both(&trained(&config().lora_bias(true), 1), &trained(&everywhere().dora(true), 2));
    for mix in [[("first", 0.7), ("second", 0.6)], [("second", 0.6), ("first", 0.7)]] {
        model.set_adapters(&mix)?;
        let unmerged = model.output();
        model.merge()?;
        assert_close(&model.output(), &unmerged, 1e-5);
    }
    model.set_adapters(&[("second", 0.0)])?;
    assert_same(&model.output(), &net().output());
    Ok(())
}

#[test]
fn combining_is_exact_and_survives_a_file() -> Result<()> {
    let mix = [("first", 0.7), ("second", -1.3)];
    let mut model = with_both(&first(), &second());
    model.combine_adapters("both", &mix)?;
    assert_same(&model.output(), &first().output());
    model.set_adapters(&mix)?;
    let together = model.output();
    model.set_adapter("both")?;
    assert_close(&model.output(), &together, 1e-5);
    assert_eq!(var(&model, "blocks.0.up.lora_A.weight").dims(), [7, WIDTH]);

    let mut loaded = net();
    loaded.load_adapter(saved(&model))?;
    assert_same(&loaded.output(), &model.output());

    nudge(&model, 3);
    model.set_adapters(&mix)?;
    assert_same(&model.output(), &together);
    Ok(())
}

#[test]
fn grouped_convolutions_and_biases_combine() -> Result<()> {
    let mut model = with_adapter("grouped");
    let other = LoraConfig::new(2, 3.0, None).targets(["grouped2d", "linear"]).bias(BiasMode::LoraOnly);
    model.add_adapter("other", &other)?;
    model.set_adapter("other")?;
    nudge(&model, 1);
    let mix = [("default", 0.5), ("other", 2.0)];
    model.set_adapters(&mix)?;
    let together = model.output();
    model.combine_adapters("both", &mix)?;
    model.set_adapter("both")?;
    assert_close(&model.output(), &together, 1e-5);
    Ok(())
}

#[test]
fn what_has_no_sum_is_refused() {
    let mix = [("first", 1.0), ("second", 1.0)];
    let mut model = with_both(&first(), &trained(&config().dora(true), 2));
    assert_fails(model.combine_adapters("both", &mix), &["\"second\" uses DoRA"]);
    let mut model = with_both(&second(), &second());
    assert_fails(model.set_adapters(&mix), &["blocks.0.norm", "each bring their own weight"]);
    let mut model = with_both(&first(), &trained(&config().modules_to_save(["mix"]), 2));
    assert_fails(model.combine_adapters("both", &mix), &["mix: ", "set_adapters"]);
    let mut model = with_both(&first(), &trained(&config().lora_bias(true), 2));
    assert_fails(model.combine_adapters("both", &mix), &["embed: ", "set_adapters"]);
}

#[test]
fn clones_on_threads_each_use_their_own_adapter_on_one_base() {
    let model = with_both(&first(), &second());
    std::thread::scope(|scope| {
        for (name, expected) in [("first", first().output()), ("second", second().output())] {
            let (mut own, base) = (model.clone(), model.blocks[0].up.weight().id());
            scope.spawn(move || {
                own.set_adapter(name).unwrap();
                assert_eq!(own.blocks[0].up.weight().id(), base);
                (0..5).for_each(|_| assert_same(&own.output(), &expected));
            });
        }
    });
}
