use candle_core::{DType, Device, Result, Tensor};
use lora_core::Pass;
use lora_core::ops::{self, Attention, KvCache, Packing, Rope, plain};
use lora_tests::{assert_close, random};
use proptest::prelude::*;

use crate::{assert_near, assert_runs_in_bf16, assert_twins, seeded};

#[derive(Clone, Debug)]
struct Case {
    attention: Attention,
    widths: [usize; 3],
}

impl Case {
    fn inputs(&self, tokens: usize) -> [Tensor; 3] {
        [0, 1, 2].map(|index| (random(&[tokens, self.widths[index]], index as u64) * 2.0).unwrap())
    }
}

prop_compose! {
    fn case()(
        kv_heads in 1..3usize, group in 1..3usize, dim in 1..21usize, rotary: bool, window in prop::option::of(1..150usize),
    ) -> Case {
        let dim = if rotary { dim.next_multiple_of(2) } else { dim };
        let mut attention = Attention::new(kv_heads * group, kv_heads, dim).window(window.unwrap_or(usize::MAX));
        if rotary {
            attention = attention.rope(Rope::new((0..dim / 2).map(|pair| 0.6f32.powi(pair as i32)).collect()));
        }
        Case { attention, widths: [kv_heads * group * dim, kv_heads * dim, kv_heads * dim] }
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn attention_matches_its_twin(
        case in case(), causal: bool, first in prop_oneof![1..60usize, 120..200usize],
        others in prop::collection::vec(0..20usize, 0..3),
    ) {
        let packing = Packing::new(others.iter().copied().chain([first]).chain(others.first().copied()));
        let attention = if causal { case.attention.clone().causal() } else { case.attention.clone() };
        assert_twins(
            &case.inputs(packing.tokens()),
            &|t| attention.forward(&t[0], &t[1], &t[2], &packing),
            &|t| plain::attention(&attention, &t[0], &t[1], &t[2], &packing),
        );
    }

    #[test]
    fn constant_inputs_leave_the_others_their_gradients(case in case(), tokens in 1..150usize, trained in 1..7usize) {
        let (packing, all) = (Packing::new([tokens, 3]), case.inputs(tokens + 3));
        let is_trained = |index: &usize| trained >> index & 1 == 1;
        let among_constants = |inputs: &[Tensor]| {
            let mut all = all.each_ref().map(|constant| constant.to_dtype(inputs[0].dtype()).unwrap());
            (0..3).filter(is_trained).zip(inputs).for_each(|(index, input)| all[index] = input.clone());
            all
        };
        assert_twins(
            &Vec::from_iter((0..3).filter(is_trained).map(|index| all[index].clone())),
            &|t| {
                let [q, k, v] = among_constants(t);
                case.attention.forward(&q, &k, &v, &packing)
            },
            &|t| {
                let [q, k, v] = among_constants(t);
                plain::attention(&case.attention, &q, &k, &v, &packing)
            },
        );
    }

    #[test]
    fn attention_from_first_tokens_is_their_rows_of_the_whole(
        case in case(), causal: bool, fused: bool, lengths in prop::collection::vec(prop_oneof![1..9usize, 120..150usize], 1..4),
    ) {
        let (packing, dtype) = (Packing::new(lengths), if fused { DType::F32 } else { DType::F64 });
        let pass = Pass::new(packing.clone());
        let attention = if causal { case.attention.clone().causal() } else { case.attention.clone() };
        assert_twins(
            &case.inputs(packing.tokens()),
            &|t| {
                let (q, k, v) = (pass.first_tokens(&t[0])?.to_dtype(dtype)?, t[1].to_dtype(dtype)?, t[2].to_dtype(dtype)?);
                pass.attend_first(&attention, &q, &k, &v)?.to_dtype(t[0].dtype())
            },
            &|t| pass.first_tokens(&plain::attention(&attention, &t[0], &t[1], &t[2], &packing)?.contiguous()?),
        );
    }

    #[test]
    fn appending_in_pieces_gives_the_whole(
        case in case(), prompt in prop_oneof![1..9usize, 120..130usize],
        steps in prop::collection::vec(1..4usize, 1..6), fused: bool,
    ) {
        let (attention, pieces) = (case.attention.clone().causal(), Packing::new([prompt].into_iter().chain(steps)));
        let [q, k, v] = case.inputs(pieces.tokens());
        let whole = plain::attention(&attention, &q, &k, &v, &Packing::new([pieces.tokens()]))?;
        let mut cache = KvCache::default();
        for rows in pieces.ranges() {
            let dtype = if fused { DType::F32 } else { DType::F64 };
            let piece = |tensor: &Tensor| tensor.narrow(0, rows.start, rows.len())?.to_dtype(dtype);
            assert_near(&attention.append(&piece(&q)?, &piece(&k)?, &piece(&v)?, &mut cache)?, &piece(&whole)?, 1e-5);
            prop_assert_eq!(cache.len(), rows.end);
        }
    }
}

#[test]
fn a_window_covers_that_many_tokens() -> Result<()> {
    let values = Tensor::new(&[[1f32], [3.], [8.], [4.]], &Device::Cpu)?;
    let zeros = values.zeros_like()?;
    let mixed = Attention::new(1, 1, 1).causal().window(2).forward(&zeros, &zeros, &values, &Packing::new([4]))?;
    assert_eq!(mixed.to_vec2::<f32>()?, [[1.], [2.], [5.5], [6.]]);
    Ok(())
}

#[test]
fn sdpa_shares_key_heads_masks_and_caps() -> Result<()> {
    let (q, k, v) = (random(&[2, 4, 3, 5], 1), random(&[2, 2, 6, 5], 2), random(&[2, 2, 6, 7], 3));
    let repeated = |t: &Tensor| t.index_select(&Tensor::new(&[0u32, 0, 1, 1], &Device::Cpu)?, 1);
    let hidden = (Tensor::tril2(6, DType::F32, &Device::Cpu)?.narrow(0, 3, 3)? - 1.0)?.affine(1e9, 0.0)?;
    let scores = ((q.matmul(&repeated(&k)?.t()?)? * (0.9 / 2.0))?.tanh()? * 2.0)?.broadcast_add(&hidden)?;
    let expected = candle_nn::ops::softmax_last_dim(&scores)?.matmul(&repeated(&v)?)?;
    assert_close(&ops::sdpa(&q, &k, &v, None, true, 0.9, 2.0)?, &expected, 1e-6);
    assert_close(&ops::sdpa(&q, &k, &v, Some(&hidden), false, 0.9, 2.0)?, &expected, 1e-6);
    Ok(())
}

#[test]
fn half_precision_falls_back_on_the_twin() {
    let attention = Attention::new(2, 1, 4).causal().rope(Rope::new(vec![1.0, 0.1]));
    let inputs = [random(&[7, 8], 1), random(&[7, 4], 2), random(&[7, 4], 3)];
    assert_runs_in_bf16(&inputs, &|t| attention.forward(&t[0], &t[1], &t[2], &Packing::new([3, 4])));
}

#[test]
fn misfitting_sizes_are_errors() {
    let x = random(&[3, 4], 1);
    let message =
        |attention: Attention, tokens| attention.forward(&x, &x, &x, &Packing::new([tokens])).unwrap_err().to_string();
    assert!(message(Attention::new(2, 2, 2), 4).contains("q is [3, 4], not 4 tokens"));
    assert!(message(Attention::new(2, 0, 2), 3).contains("cannot share"));
    assert!(message(Attention::new(2, 2, 2).rope(Rope::new(vec![1.0; 3])), 3).contains("6 dimensions"));
}
