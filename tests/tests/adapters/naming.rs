//! Layers take the names under which their weights were read.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Embedding, Func, LayerNorm, Linear, VarBuilder, VarMap};
use lora_core::prelude::*;
use lora_core::train::{Examples, Trainer};
use lora_tests::{assert_close, random};

use crate::common::*;

fn square(vb: VarBuilder) -> Result<Linear> {
    candle_nn::linear_no_bias(4, 4, vb)
}

fn everything(model: &mut impl LoraModel) -> lora_core::Summary {
    model.inject(&config().target_regex(".*")).unwrap()
}

#[replace_layer_fields]
#[derive(Clone, LoraModel)]
struct Decoder {
    tokens: Embedding,
    cross: Option<(Linear, LayerNorm)>,
    steps: Vec<Linear>,
    output: Linear,
}

#[replace_layer_fields]
impl Decoder {
    /// The steps are numbered as in a `Sequential` with activations between them.
    fn new(vb: VarBuilder) -> Result<Self> {
        let tokens = candle_nn::embedding(9, 4, vb.pp("model.embed_tokens"))?;
        Ok(Self {
            output: Linear::new(tokens.embeddings().clone(), None),
            tokens,
            cross: Some((
                square(vb.pp("model.encoder_attn"))?,
                candle_nn::layer_norm(4, 1e-5, vb.pp("model.attn_norm"))?,
            )),
            steps: (0..3).map(|index| square(vb.pp("steps").pp(2 * index))).collect::<Result<_>>()?,
        })
    }

    fn forward(&self) -> Result<Tensor> {
        let (attention, norm) = self.cross.as_ref().unwrap();
        let x = Tensor::new(&[1u32, 8], &Device::Cpu)?.apply(&self.tokens)?.apply(attention)?.apply(norm)?;
        self.steps.iter().try_fold(x, |x, step| x.apply(step))?.apply(&self.output)
    }
}

fn named() -> Decoder {
    with_checkpoint_names(seeded(DType::F32), Decoder::new).unwrap()
}

fn unnamed() -> Decoder {
    Decoder::new(seeded(DType::F32)).unwrap()
}

#[test]
fn saved_keys_are_the_names_that_were_read_and_a_tied_head_is_left_out() -> Result<()> {
    let mut model = named();
    assert_same(&model.forward()?, &unnamed().forward()?);
    let summary = model.inject(&config().modules_to_save(["attn_norm"]))?;
    assert_eq!(summary.layers(), ["model.encoder_attn", "steps.0", "steps.2", "steps.4"]);
    let notes: Vec<_> =
        summary.to_string().lines().filter(|line| line.starts_with("note:")).map(str::to_owned).collect();
    assert_eq!(notes, ["note: all-linear left out output, as the output head"]);

    nudge(&model, 1);
    let (folder, mut again) = (saved(&model), named());
    for key in ["model.encoder_attn.lora_A.weight", "steps.4.lora_B.weight", "model.attn_norm.bias"] {
        assert_same(&tensors(&folder)[&format!("base_model.model.{key}")], &var(&model, key));
    }
    again.load_adapter(&folder)?;
    assert_same(&again.forward()?, &model.forward()?);
    Ok(())
}

#[test]
fn without_the_call_paths_stay_and_the_summary_says_so() -> Result<()> {
    let summary = unnamed().inject(&config())?;
    assert_eq!(summary.layers(), ["cross.0", "steps.0", "steps.1", "steps.2", "output"]);
    for note in ["note: the paths come from field names alone", "note: all-linear adapted output; if that is the"] {
        assert!(summary.to_string().contains(note), "{summary}");
    }
    Ok(())
}

#[test]
fn adapters_and_runs_under_field_paths_still_work() -> Result<()> {
    let by_fields = config().targets(["cross.0", "steps.1", "steps.2"]).rank_pattern([("steps.1", 3)]);
    let (mut old, mut new, out) = (unnamed(), named(), tempfile::tempdir()?);
    old.inject(&by_fields)?;
    new.inject(&config().targets(["encoder_attn", "steps.2", "steps.4"]).rank_pattern([("steps.2", 3)]))?;

    let examples = Examples::new(1, |model: &Decoder, _| model.forward()?.sqr()?.mean_all());
    let trainer = Trainer::new().lr(0.1).steps(3).out(&out).resume(true);
    trainer.train(&mut old, &examples, |_| ())?;
    let mut loaded = named();
    loaded.load_adapter(&out)?;
    assert_same(&loaded.forward()?, &old.forward()?);
    trainer.train(&mut new, &examples, |_| panic!("the saved run is finished"))?;
    assert_same(&new.forward()?, &old.forward()?);

    loaded.load_adapter(saved(&new))?;
    assert_same(&loaded.forward()?, &old.forward()?);
    Ok(())
}

#[test]
#[expect(clippy::disallowed_methods, reason = "users' constructors call it")]
fn a_weight_is_followed_through_what_constructors_do() -> Result<()> {
    let changes: [fn(Tensor) -> Result<Tensor>; 5] = [
        |weight| weight.t(),
        |weight| weight.t()?.contiguous(),
        |weight| weight.to_dtype(DType::BF16),
        |weight| weight.to_dtype(DType::F16)?.t()?.contiguous(),
        |weight| weight.unsqueeze(0)?.copy()?.squeeze(0),
    ];
    let build = |changes: &[fn(Tensor) -> Result<Tensor>], vb: VarBuilder| -> Result<Vec<Adapted<Linear>>> {
        let init = candle_nn::init::DEFAULT_KAIMING_NORMAL;
        let read = (0..changes.len()).map(|index| vb.pp(index).get_with_hints((20, 20), "w.weight", init));
        let weights = read.collect::<Result<Vec<_>>>()?;
        weights
            .into_iter()
            .zip(changes)
            .rev()
            .map(|(weight, change)| Ok(Linear::new(change(weight)?, None).into()))
            .collect()
    };
    for vb in [seeded(DType::F32), VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu)] {
        let mut model = with_checkpoint_names(vb.pp("net"), |vb| build(&changes, vb))?;
        assert_eq!(everything(&mut model).layers(), ["net.4.w", "net.3.w", "net.2.w", "net.1.w", "net.0.w"]);
    }

    // Equal values tell nothing, so a view is still known and a copy is not guessed at.
    let zeros = VarBuilder::zeros(DType::F32, &Device::Cpu);
    let summary = everything(&mut with_checkpoint_names(zeros, |vb| build(&changes[..3], vb))?);
    assert_eq!(
        (summary.layers(), summary.unnamed_layers()),
        (vec!["0", "1", "0.w"], &["0", "1"].map(String::from)[..])
    );
    Ok(())
}

#[test]
fn what_is_left_over_on_either_side_is_listed() -> Result<()> {
    #[derive(LoraModel)]
    struct Bare(Tensor);

    #[replace_layer_fields]
    #[derive(LoraModel)]
    struct Net {
        trunk: Func<'static>,
        bare: Bare,
        halves: Vec<Linear>,
        last: Linear,
    }

    let mut model = with_checkpoint_names(seeded(DType::F32), |vb| {
        let (hidden, fused) = (square(vb.pp("trunk"))?, vb.get((8, 4), "qk.weight")?);
        vb.get(4, "scale.weight")?;
        Ok(Net {
            trunk: candle_nn::func(move |x| x.apply(&hidden)),
            bare: Bare(vb.get((4, 4), "mid.weight")?),
            halves: fused.chunk(2, 0)?.into_iter().map(|half| Linear::new(half, None).into()).collect(),
            last: square(vb.pp("out"))?.into(),
        })
    })?;
    let summary = everything(&mut model);
    assert_eq!(summary.layers(), ["halves.0", "halves.1", "out"]);
    assert_eq!(summary.unnamed_layers(), ["halves.0", "halves.1"]);
    assert_eq!(summary.unheld_weights(), ["mid.weight", "qk.weight", "trunk.weight"]);
    assert!(summary.to_string().contains("no layer holds mid.weight, qk.weight, trunk.weight,"), "{summary}");
    Ok(())
}

#[test]
fn a_rename_wins_unless_the_checkpoint_says_the_same_and_more() -> Result<()> {
    #[replace_layer_fields]
    #[derive(LoraModel)]
    struct Block {
        #[lora(rename = "up_proj")]
        up: Linear,
        #[lora(rename = "special")]
        down: Linear,
        #[lora(rename = "mlp")]
        plain: Option<Linear>,
        #[lora(rename = "mlp")]
        gated: Option<Linear>,
    }

    let block = |vb: VarBuilder, both: bool| -> Result<_> {
        let layer = |name| square(vb.pp("model.0").pp(name)).map(Adapted::from);
        let plain = both.then(|| layer("mlp")).transpose()?;
        Ok(vec![Block { up: layer("up_proj")?, down: layer("down_proj")?, plain, gated: Some(layer("mlp")?) }])
    };
    let mut model = with_checkpoint_names(seeded(DType::F32), |vb| block(vb, false))?;
    assert_eq!(everything(&mut model).layers(), ["model.0.up_proj", "0.special", "model.0.mlp"]);
    assert_fails(block(seeded(DType::F32), true)?.inject(&config()), &["two layers have the path \"0.mlp\""]);
    Ok(())
}

#[test]
fn a_tied_layer_takes_the_name_of_its_bias_and_the_weight_goes_to_the_kind_that_read_it() -> Result<()> {
    let mut masked = with_checkpoint_names(seeded(DType::F32), |vb| {
        let head = Linear::new(vb.get((9, 4), "words.weight")?, Some(vb.get(9, "cls.decoder.bias")?));
        Ok((Adapted::from(head), Adapted::from(candle_nn::embedding(9, 4, vb.pp("words"))?)))
    })?;
    assert_eq!(everything(&mut masked).layers(), ["cls.decoder", "words"]);

    let mut reversed = with_checkpoint_names(seeded(DType::F32), |vb| {
        let head = candle_nn::linear_no_bias(4, 9, vb.pp("lm_head"))?;
        Ok((Adapted::from(Embedding::new(head.weight().clone(), 4)), Adapted::from(head)))
    })?;
    let summary = everything(&mut reversed);
    assert_eq!(summary.layers(), ["0", "lm_head"]);
    assert!(summary.to_string().contains("note: 0 is tied to lm_head"), "{summary}");
    Ok(())
}

#[test]
fn merging_leaves_the_output_of_a_forward_pass_that_reads_weights() -> Result<()> {
    fn unannotated(model: &Decoder) -> Result<Tensor> {
        model.tokens.forward(&Tensor::new(&[1u32, 3], &Device::Cpu)?)?.matmul(&model.tokens.embeddings().t()?)
    }

    #[replace_layer_fields]
    fn annotated(model: &Decoder, x: &Tensor) -> Result<Tensor> {
        x.apply(&model.steps[0])?.matmul(model.steps[0].weight())?.matmul(&model.tokens.embeddings().t()?)
    }

    let (mut model, mut fresh, x) = (unnamed(), unnamed(), random(&[2, 4], 1));
    model.inject(&config().targets(["tokens", "steps.0"]))?;
    nudge(&model, 1);
    let before = (unannotated(&model)?, annotated(&model, &x)?);
    fresh.load_adapter(saved(&model))?;
    model.merge()?;
    fresh.merge()?;
    assert_close(&unannotated(&model)?, &before.0, 1e-5);
    assert_close(&annotated(&fresh, &x)?, &before.1, 1e-5);
    assert_differs(model.tokens.embeddings(), unnamed().tokens.embeddings());
    Ok(())
}
