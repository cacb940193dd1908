//! Attention over shared prefixes, against the same sequences written out.

use candle_core::{DType, Device, Result, Tensor, Var};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{Attention, Packing, Precision, Rope};

/// Each sequence leaves an earlier one at some point, and goes on with tokens of a small vocabulary.
fn tree() -> impl Strategy<Value = Vec<Vec<u32>>> {
    let own = prop_oneof![3 => prop::collection::vec(0..3u32, 0..6), 1 => prop::collection::vec(0..3u32, 40..150)];
    prop::collection::vec((any::<prop::sample::Index>(), any::<prop::sample::Index>(), own), 1..7).prop_map(|steps| {
        let mut sequences = vec![vec![0]];
        for (parent, cut, own) in steps {
            let parent = parent.get(&sequences);
            sequences.push([&parent[..cut.index(parent.len() + 1)], &own].concat());
        }
        sequences
    })
}

fn rows_of(packing: &Packing) -> Vec<usize> {
    (0..packing.ranges().len()).flat_map(|sequence| packing.runs(sequence).flatten()).collect()
}

fn wavy(rows: usize, columns: usize, phase: f64) -> Result<Tensor> {
    Tensor::arange(0f32, (rows * columns) as f32, &Device::Cpu)?.affine(1.7, phase)?.sin()?.reshape((rows, columns))
}

proptest! {
    #![proptest_config(Config { cases: 40, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn each_distinct_start_has_one_row(sequences in tree()) {
        let (packing, ids) = Packing::sharing_starts(sequences.iter().map(Vec::as_slice));
        let starts = sequences.iter().flat_map(|sequence| (1..=sequence.len()).map(|end| &sequence[..end]));
        prop_assert_eq!(ids.len(), std::collections::BTreeSet::from_iter(starts).len());
        let (rows, positions) = (rows_of(&packing), packing.positions());
        prop_assert_eq!(Vec::from_iter(rows.iter().map(|&row| ids[row])), sequences.concat());
        let written_out = Packing::new(sequences.iter().map(Vec::len));
        prop_assert_eq!(Vec::from_iter(rows.iter().map(|&row| positions[row])), written_out.positions());
    }

    #[test]
    fn sharing_changes_no_value_or_gradient(sequences in tree(), window in prop::option::of(1..140usize), fused: bool) {
        let (packing, _) = Packing::sharing_starts(sequences.iter().map(Vec::as_slice));
        let written_out = Packing::new(sequences.iter().map(Vec::len));
        let rows = Tensor::from_iter(rows_of(&packing).into_iter().map(|row| row as u32), &Device::Cpu)?;
        let attention = Attention::new(4, 2, 4).causal().window(window.unwrap_or(usize::MAX));
        let attention = attention.rope(Rope::new(vec![1.0, 0.1]));
        let [q, k, v] = [(16, 0.0), (8, 1.0), (8, 2.0)]
            .map(|(width, phase)| Var::from_tensor(&wavy(packing.tokens(), width, phase).unwrap()).unwrap());

        let typed = |x: &Var| x.to_dtype(if fused { DType::F32 } else { DType::F64 });
        let shared = attention.forward(&typed(&q)?, &typed(&k)?, &typed(&v)?, &packing)?;
        let spread = |x: &Var| x.to_dtype(DType::F64)?.index_select(&rows, 0);
        let apart = super::plain_attention(&attention, &spread(&q)?, &spread(&k)?, &spread(&v)?, &written_out)?;
        let [shared, apart] = [shared.contiguous()?.index_select(&rows, 0)?, apart].map(|output| {
            let output = output.to_dtype(DType::F32).unwrap();
            let gradients = (&output * wavy(written_out.tokens(), 16, 3.0)).unwrap().sum_all().unwrap().backward().unwrap();
            [&output, gradients.get(&q).unwrap(), gradients.get(&k).unwrap(), gradients.get(&v).unwrap()].map(Tensor::clone)
        });
        for (shared, apart) in shared.iter().zip(&apart) {
            prop_assert!((shared - apart)?.abs()?.max_all()?.to_scalar::<f32>()? < 2e-5);
        }
    }
}

#[test]
fn attention_that_looks_ahead_refuses_shared_prefixes() -> Result<()> {
    let ((packing, _), x) = (Packing::sharing_starts([&[1, 2][..], &[1, 3]]), wavy(3, 2, 0.0)?);
    assert!(Attention::new(1, 1, 2).forward(&x, &x, &x, &packing).unwrap_err().to_string().contains("must be causal"));
    Ok(())
}

/// The output and the gradients of `q`, `k` and `v`, computed in `dtype`.
fn with_gradients(
    attention: &Attention,
    [queries, keys]: [&Packing; 2],
    dtype: DType,
    is_reference: bool,
) -> Result<Vec<Tensor>> {
    let input = |rows, width, phase| Var::from_tensor(&wavy(rows, width, phase)?);
    let inputs = [input(queries.tokens(), 16, 0.0)?, input(keys.tokens(), 8, 1.0)?, input(keys.tokens(), 8, 2.0)?];
    let [q, k, v] = inputs.each_ref().map(|input| input.to_dtype(dtype));
    let across = if is_reference { super::plain::across } else { Attention::across };
    let output = across(attention, [&q?, &k?, &v?], queries, keys)?.to_dtype(DType::F32)?;
    let gradients = (&output * wavy(queries.tokens(), 16, 3.0)?)?.sum_all()?.backward()?;
    Ok(inputs.iter().filter_map(|input| gradients.get(input).cloned()).chain([output]).collect())
}

proptest! {
    #![proptest_config(Config { cases: 30, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn other_keys_a_position_bias_and_dropout_follow_the_reference(
        lengths in prop::collection::vec((1..70usize, 1..170usize), 1..4),
        is_causal: bool,
        reach in prop::option::of(0..150usize),
        key: Option<u64>,
    ) {
        let keys = Packing::new(lengths.iter().map(|lengths| lengths.1));
        let queries = if is_causal { keys.clone() } else { Packing::new(lengths.iter().map(|lengths| lengths.0)) };
        let bias = reach.map(|reach| super::PositionBias::new(&wavy(2 * reach + 1, 4, 4.0)?)).transpose()?;
        let mask = key.map(|key| super::Dropout::new(0.3, key));
        let attention = Attention { causal: is_causal, bias, mask, ..Attention::new(4, 2, 4) };
        let [fused, chunked, plain] = [(DType::F32, false), (DType::F64, false), (DType::F64, true)]
            .map(|(dtype, is_reference)| with_gradients(&attention, [&queries, &keys], dtype, is_reference).unwrap());
        prop_assert_eq!((fused.len(), chunked.len(), plain.len()), (4, 4, 4));
        for (fused, plain) in fused.iter().zip(&plain).chain(chunked.iter().zip(&plain)) {
            prop_assert!((fused - plain)?.abs()?.max_all()?.to_scalar::<f32>()? < 5e-5);
        }
    }
}

#[test]
fn integers_follow_f32_over_shared_prefixes_other_keys_and_constant_inputs() -> Result<()> {
    let start = Vec::from_iter(0..150);
    let sequences = [[&start[..], &[1; 45]].concat(), [&start[..141], &[2; 70]].concat(), start[..20].to_vec()];
    let (shared, _) = Packing::sharing_starts(sequences.iter().map(Vec::as_slice));
    let (plain, apart) = (Attention::new(2, 2, 32), [Packing::new([70, 0, 66]), Packing::new([131, 5, 90])]);
    let (long, grouped) = (Packing::new([270]), Attention::new(2, 1, 32).causal().rope(Rope::new(vec![0.2; 16])));
    let cases = [
        (grouped.clone(), [&long, &long], 7),
        (grouped, [&shared, &shared], 7),
        (plain.clone().causal(), [&shared, &shared], 7),
        (plain.clone(), apart.each_ref(), 5),
        (plain, apart.each_ref(), 2),
    ];
    for (attention, [queries, keys], trained) in cases {
        let input = |(index, rows): (usize, usize)| {
            let values = wavy(rows, if index == 0 { 64 } else { 32 * attention.kv_heads }, index as f64)?
                .affine(9.0, 0.0)?
                .sin()?;
            if trained >> index & 1 == 1 { Var::from_tensor(&values).map(Var::into_inner) } else { Ok(values) }
        };
        let inputs = [queries.tokens(), keys.tokens(), keys.tokens()]
            .into_iter()
            .enumerate()
            .map(input)
            .collect::<Result<Vec<_>>>()?;
        let results = |precision| -> Result<Vec<Tensor>> {
            let output =
                attention.clone().precision(precision).across([&inputs[0], &inputs[1], &inputs[2]], queries, keys)?;
            let gradients = (&output * wavy(queries.tokens(), 64, 3.0)?)?.sum_all()?.backward()?;
            Ok(inputs
                .iter()
                .filter(|it| it.is_variable())
                .map(|it| gradients.get(it).unwrap().clone())
                .chain([output])
                .collect())
        };
        let norm = |x: &Tensor| x.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
        for (fast, exact) in results(Precision::Fast)?.iter().zip(results(Precision::Exact)?) {
            let error = norm(&(fast - &exact)?)? / norm(&exact)?;
            assert!(error > 2e-6 && error < 2e-3, "{error} with {trained}");
        }
    }
    Ok(())
}
