//! A model whose forward pass takes `&mut self` trains as it is.

use candle_core::{Result, Tensor};
use candle_nn::Linear;
use candle_nn::kv_cache::KvCache;
use lora_core::prelude::*;
use lora_core::train::{Examples, Trainer, evaluate, evaluate_mut};
use lora_tests::{random, values};

use crate::common::*;

/// As upstream's decoders, it has no way to empty its caches.
#[replace_layer_fields]
#[derive(LoraModel)]
struct Attention {
    project: Linear,
    pair: Option<(Tensor, Tensor)>,
    cache: KvCache,
    table: Option<(Tensor, Tensor)>,
}

#[replace_layer_fields]
impl Attention {
    fn new(name: &str) -> Self {
        let table = Some((random(&[4], 1), random(&[4], 2)));
        Self { project: linear(4, 4, name), pair: None, cache: KvCache::new(0, 8), table }
    }

    fn forward(&mut self, x: &Tensor) -> Result<Tensor> {
        let own = x.apply(&self.project)?.broadcast_mul(&self.table.as_ref().unwrap().0)?;
        let keys = self.pair.as_ref().map_or_else(|| Ok(own.clone()), |(keys, _)| Tensor::cat(&[keys, &own], 0))?;
        self.pair = Some((keys.clone(), keys.clone()));
        // This fails once the two caches differ in length.
        let values = self.cache.append(&own, &own)?.1;
        x + candle_nn::ops::softmax_last_dim(&own.matmul(&keys.t()?)?)?.matmul(&values.contiguous()?)?
    }
}

type Decoder = [Attention; 2];

fn decoder() -> Decoder {
    let mut decoder = ["first", "second"].map(Attention::new);
    decoder.inject(&config()).unwrap();
    decoder
}

fn loss(decoder: &mut Decoder, x: &Tensor) -> Result<Tensor> {
    decoder.iter_mut().try_fold(x.clone(), |x, layer| layer.forward(&x))?.sqr()?.mean_all()
}

#[test]
fn each_batch_starts_with_empty_caches() -> Result<()> {
    let batches = [random(&[3, 4], 5), random(&[2, 4], 6)];
    let cleared = |decoder: &mut Decoder, x: &Tensor| {
        decoder.iter_mut().for_each(|layer| (layer.pair, layer.cache) = (None, KvCache::new(0, 8)));
        loss(decoder, x)
    };
    let run = |examples: Examples<'_, Decoder>| -> Result<_> {
        let mut decoder = decoder();
        // What the user ran before must not reach the first batch either.
        loss(&mut decoder, &batches[0])?;
        Trainer::new().lr(0.02).steps(6).train_with_eval(&mut decoder, &examples, &examples, |_| ())?;
        assert!(decoder.iter().all(|layer| layer.pair.is_none() && layer.table.is_some()));
        assert_fails(evaluate(&decoder, &examples, 1), &["evaluate_mut"]);
        let score = evaluate_mut(&mut decoder, &examples, 1)?.loss();
        Ok((score, Vec::from_iter(decoder.trainable_vars().iter().map(|var| values(var)))))
    };
    let as_it_is = run(Examples::batches_mut(&batches, loss))?;
    assert_eq!(as_it_is, run(Examples::batches_mut(&batches, cleared))?);
    assert!(as_it_is.0 < evaluate_mut(&mut decoder(), &Examples::batches_mut(&batches, loss), 1)?.loss());
    assert_eq!(check_gradients_mut(&mut decoder(), |decoder| loss(decoder, &batches[0]))?.checked().len(), 2);
    Ok(())
}
