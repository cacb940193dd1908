//! LoRA files of any tool, added to the weights of a model with no attributes. `tests/upstream` compares with diffusers.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Linear, VarBuilder};
use lora_core::prelude::*;
use lora_core::{BiasMode, with_merged_adapters};
use lora_tests::{assert_close, random};
use proptest::prelude::*;
use tempfile::TempDir;

use crate::common::*;

const KOHYA: [&str; 2] = ["lora_down.weight", "lora_up.weight"];
const DIFFUSERS: [&str; 2] = ["lora_A.weight", "lora_B.weight"];

#[derive(Default)]
struct File(HashMap<String, Tensor>);

impl File {
    /// Adds factors of rank 2 for a weight of `dims`, and returns their product.
    fn add(&mut self, module: &str, [down, up]: [&str; 2], dims: &[usize]) -> Tensor {
        let seed = self.0.len() as u64;
        let a = random(&[&[2], &dims[1..]].concat(), seed);
        let b = random(&[&[dims[0], 2], &vec![1; dims.len() - 2][..]].concat(), seed + 1);
        let product = b.flatten_from(1).unwrap().matmul(&a.flatten_from(1).unwrap()).unwrap();
        self.0.extend([(format!("{module}.{down}"), a), (format!("{module}.{up}"), b)]);
        product.reshape(dims).unwrap()
    }

    fn write(&self, folder: &TempDir, name: &str) -> PathBuf {
        candle_core::safetensors::save(&self.0, folder.path().join(name)).unwrap();
        folder.path().join(name)
    }
}

/// What the files add to each of these weights.
fn added(files: &[(&Path, f64)], weights: &[(&str, &[usize])]) -> Result<Vec<Tensor>> {
    let zeros = |(name, dims): &(&str, &[usize])| (format!("{name}.weight"), random(dims, 0).zeros_like().unwrap());
    let vb = VarBuilder::from_tensors(weights.iter().map(zeros).collect(), DType::F32, &Device::Cpu);
    with_merged_adapters(vb, files, |vb| weights.iter().map(|(name, dims)| vb.pp(name).get(*dims, "weight")).collect())
}

#[test]
fn files_add_up_each_with_its_scale_and_strength() -> Result<()> {
    let (folder, [mut kohya, mut diffusers, mut older]) = (TempDir::new()?, <[File; 3]>::default());
    let weights: [(_, &[_]); 2] = [("mid_block.attn1.to_out.0", &[4, 3]), ("mid_block.resnets.0.conv1", &[4, 2, 3, 3])];
    let first = kohya.add("lora_unet_mid_block_attn1_to_out_0", KOHYA, weights[0].1);
    let convolution = kohya.add("lora_unet_mid_block_resnets_0_conv1", KOHYA, weights[1].1);
    kohya.0.insert("lora_unet_mid_block_attn1_to_out_0.alpha".into(), Tensor::new(6i64, &Device::Cpu)?);
    let second = diffusers.add("unet.mid_block.attn1.to_out.0", DIFFUSERS, weights[0].1);
    let third =
        older.add("unet.mid_block.attn1.processor", ["to_out_lora.down.weight", "to_out_lora.up.weight"], &[4, 3]);
    let config =
        HashMap::from([("lora_adapter_metadata".to_owned(), r#"{"unet.r": 2, "unet.lora_alpha": 8}"#.to_owned())]);
    let with_config = folder.path().join("pytorch_lora_weights.safetensors");
    safetensors::serialize_to_file(&diffusers.0, Some(config), &with_config).unwrap();

    let files = [(&*kohya.write(&folder, "a"), 0.5), (folder.path(), -1.0), (&*older.write(&folder, "b"), 2.0)];
    let found = added(&files, &weights)?;
    assert_close(&found[0], &(((first * 1.5)? - (second * 4.0)?)? + (third * 2.0)?)?, 1e-5);
    assert_close(&found[1], &(convolution * 0.5)?, 1e-6);
    Ok(())
}

#[test]
fn sdxls_original_names_find_diffusers_layers() -> Result<()> {
    let names = [
        ("down_blocks.0.resnets.0.conv1", "input_blocks_1_0_in_layers_2"),
        ("down_blocks.0.resnets.1.conv1", "input_blocks_2_0_in_layers_2"),
        ("down_blocks.0.downsamplers.0.conv", "input_blocks_3_0_op"),
        (
            "down_blocks.2.attentions.1.transformer_blocks.9.attn2.to_k",
            "input_blocks_8_1_transformer_blocks_9_attn2_to_k",
        ),
        ("mid_block.attentions.0.proj_in", "middle_block_1_proj_in"),
        ("mid_block.resnets.1.time_emb_proj", "middle_block_2_emb_layers_1"),
        ("up_blocks.1.attentions.0.proj_in", "output_blocks_3_1_proj_in"),
        ("up_blocks.1.upsamplers.0.conv", "output_blocks_5_2_conv"),
        ("up_blocks.2.resnets.2.conv_shortcut", "output_blocks_8_0_skip_connection"),
    ];
    let (folder, mut file) = (TempDir::new()?, File::default());
    let expected = names.map(|(_, original)| file.add(&format!("lora_unet_{original}"), KOHYA, &[4, 3]));
    let found = added(&[(&file.write(&folder, "a"), 1.0)], &names.map(|(name, _)| (name, &[4, 3][..])))?;
    found.iter().zip(&expected).for_each(|(found, expected)| assert_close(found, expected, 1e-6));
    Ok(())
}

#[test]
fn fluxs_fused_layers_take_and_give_their_pieces() -> Result<()> {
    let (folder, [mut split, mut fused]) = (TempDir::new()?, <[File; 2]>::default());
    let key = split.add("transformer.single_transformer_blocks.3.attn.to_k", DIFFUSERS, &[2, 2]);
    let mlp = split.add("transformer.single_transformer_blocks.3.proj_mlp", DIFFUSERS, &[8, 2]);
    let last = split.add("transformer.norm_out.linear", DIFFUSERS, &[4, 2]).chunk(2, 0)?;
    let (split, none) = (split.write(&folder, "split"), key.zeros_like()?);
    let weights: [(_, &[_]); 2] = [("single_blocks.3.linear1", &[14, 2]), ("final_layer.adaLN_modulation.1", &[4, 2])];
    let (found, expected) = (added(&[(&split, 1.0)], &weights)?, Tensor::cat(&[&none, &key, &none, &mlp], 0)?);
    assert_close(&found[0], &expected, 1e-6);
    assert_close(&found[1], &Tensor::cat(&[&last[1], &last[0]], 0)?, 1e-6);

    let layer = |(name, dims): (_, &[_])| (name, Linear::new(random(dims, 0).zeros_like().unwrap(), None).into());
    let mut model: BTreeMap<&str, Adapted<Linear>> = weights.map(layer).into();
    model.load_adapter(&split)?;
    assert_close(&model[weights[0].0].forward(&Tensor::eye(2, DType::F32, &Device::Cpu)?)?, &expected.t()?, 1e-6);

    let all = fused.add("lora_unet_double_blocks_0_txt_attn_qkv", KOHYA, &[6, 2]).chunk(3, 0)?;
    let names = ["q", "k", "v"].map(|it| format!("transformer_blocks.0.attn.add_{it}_proj"));
    let found = added(&[(&fused.write(&folder, "fused"), 1.0)], &names.each_ref().map(|it| (&**it, &[2, 2][..])))?;
    found.iter().zip(&all).for_each(|(found, expected)| assert_close(found, expected, 1e-6));
    Ok(())
}

#[test]
fn each_model_of_a_pipeline_takes_its_own_part() -> Result<()> {
    let (folder, mut file, dims) = (TempDir::new()?, File::default(), &[3, 3][..]);
    let (text, projection) = (("text_model.encoder.layers.0.mlp.fc1", dims), ("text_projection", dims));
    let unet = file.add("lora_unet_down_blocks_0_proj_in", KOHYA, dims);
    let unet_only = file.write(&folder, "unet");
    let [first, second] =
        ["te1", "te2"].map(|it| file.add(&format!("lora_{it}_text_model_encoder_layers_0_mlp_fc1"), KOHYA, dims));
    let files = [(&*file.write(&folder, "all"), 1.0)];
    assert_close(&added(&files, &[("down_blocks.0.proj_in", dims)])?[0], &unet, 1e-6);
    assert_close(&added(&files, &[text])?[0], &first, 1e-6);
    assert_close(&added(&files, &[text, projection])?[0], &second, 1e-6);
    assert_same(&added(&[(&unet_only, 1.0)], &[text])?[0], &first.zeros_like()?);

    assert_fails(added(&files, &[("down_blocks.1.proj_in", dims)]), &["2 tensors with no layer", "0_proj_in.lora_up"]);
    assert_fails(added(&files, &[(text.0, &[5, 5])]), &["1 tensor of the wrong shape", "[2, 3]", "[5, 5]"]);
    assert_fails(added(&files, &[("other", dims)]), &["6 tensors with no layer"]);
    assert_fails(added(&[(files[0].0, f64::NAN)], &[text]), &["strength NaN"]);
    file.0.insert("lora_unet_down_blocks_0_proj_in.hada_w1_a".into(), unet);
    assert_fails(added(&[(&file.write(&folder, "loha"), 1.0)], &[text]), &["LoHa", "proj_in.hada_w1_a"]);
    Ok(())
}

#[test]
fn a_peft_adapter_gives_what_it_gives_when_loaded() -> Result<()> {
    let inner = || config().targets(["mix", "up", "down"]);
    let configs = [
        inner().rslora(true).alpha_pattern([("1.up", 9.0)]).lora_bias(true).exclude_modules(["down"]),
        inner().dora(true).bias(BiasMode::LoraOnly).modules_to_save(["gate", "norm"]).trainable_tokens([2, 7]),
    ];
    for config in configs {
        let mut model = trained(&config, 1);
        model.set_adapters(&[("default", 0.7)])?;
        let merged = with_merged_adapters(seeded(DType::F32), &[(saved(&model), 0.7)], |vb| Net::load(3, vb))?;
        assert_close(&merged.output(), &model.output(), 1e-4);
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(27), cases: 300, failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_keys_and_shapes_are_merged_whole_or_refused(
        tensors in prop::collection::vec(
            (
                prop::sample::select(&["", "unet.", "lora_unet_", "lora_te2_", "transformer."][..]),
                prop::sample::select(&["img_in", "x_embedder", "double_blocks.0.img_attn.qkv", "transformer_blocks.0.attn.to_v", ""][..]),
                prop::sample::select(&[KOHYA, DIFFUSERS, ["lora_a", "lora_b"], ["alpha", "lora_up.weight"]][..]),
                prop::collection::vec(prop::sample::select(&[2usize, 2, 2, 2, 6, 1, 0][..]), 1..4),
                prop::sample::select(&[2usize, 6][..]),
            ),
            1..3,
        )
    ) {
        let (folder, mut file) = (TempDir::new().unwrap(), File::default());
        for (start, path, [down, up], dims, rows) in tensors {
            let ones = |dims: &[usize]| Tensor::ones(dims, DType::F32, &Device::Cpu).unwrap();
            file.0.extend([(format!("{start}{path}.{down}"), ones(&dims)), (format!("{start}{path}.{up}"), ones(&[rows, 2]))]);
        }
        let weights: [(_, &[_]); 2] = [("img_in", &[2, 2]), ("double_blocks.0.img_attn.qkv", &[6, 2])];
        if let Ok(found) = added(&[(&file.write(&folder, "any"), 1.0)], &weights) {
            let own = file.0.iter().filter(|(name, _)| name.contains("lora_up") || name.contains("lora_B"));
            let rows: usize = own.filter(|(name, _)| !name.contains("te2")).map(|(_, up)| up.dims()[0]).sum();
            let sum: f32 = found.iter().flat_map(lora_tests::values).sum();
            prop_assert!(sum == 4.0 * rows as f32 || file.0.keys().any(|name| name.contains("te2")), "{sum} for {rows} rows");
        }
    }
}
