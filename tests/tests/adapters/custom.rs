//! Base layers of a user's own.

use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Module, Result, Tensor, Var};
use candle_nn::{Conv1d, Conv1dConfig, Linear};
use lora_core::prelude::*;
use lora_core::{BiasMode, Conv1dLayerLike, LinearLayerLike, OpaqueLinear};
use lora_tests::{assert_close, random};

use crate::common::*;

#[derive(Debug)]
struct Scaled(Linear, f64);

impl Module for Scaled {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)? * self.1
    }
}

impl Saveable for Scaled {}

impl LinearLayerLike for Scaled {
    fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    fn bias(&self) -> Option<&Tensor> {
        self.0.bias()
    }
}

#[derive(Debug)]
struct Wrapped(Conv1d);

impl Module for Wrapped {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}

impl Saveable for Wrapped {}

impl Conv1dLayerLike for Wrapped {
    fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    fn bias(&self) -> Option<&Tensor> {
        self.0.bias()
    }

    fn config(&self) -> &Conv1dConfig {
        self.0.config()
    }
}

/// The output, and the gradients of the input and the adapter.
fn run<L>(layer: &mut Adapted<L>, config: &LoraConfig, x: &Var) -> Result<Vec<Tensor>> {
    layer.inject(&config.clone().target_regex(".*"))?;
    nudge(layer, 1);
    let y = layer.forward(x)?;
    let gradients = (&y * random(y.dims(), 5))?.sum_all()?.backward()?;
    let vars = [x.clone()].into_iter().chain(layer.trainable_vars());
    Ok([y].into_iter().chain(vars.map(|var| gradients.get(&var).unwrap().clone())).collect())
}

#[test]
fn a_custom_layer_matches_candles_and_merges() -> Result<()> {
    let conv = candle_nn::conv1d(3, 4, 2, Conv1dConfig::default(), seeded(DType::F32))?;
    let x = Var::from_tensor(&random(&[2, 3, 5], 1))?;
    for config in [config(), config().dora(true).bias(BiasMode::LoraOnly)] {
        let mut custom = Adapted::new(Wrapped(conv.clone()));
        let ours = run(&mut custom, &config, &x)?;
        for (ours, candles) in ours.iter().zip(run(&mut Adapted::from(conv.clone()), &config, &x)?) {
            assert_close(ours, &candles, 1e-5);
        }
        custom.merge()?;
        assert_close(&custom.forward(&x)?, &ours[0], 1e-5);
    }
    Ok(())
}

#[test]
fn a_custom_forward_is_kept_and_never_swapped_in_silence() -> Result<()> {
    let (base, x) = (linear(4, 3, "base"), random(&[2, 4], 1));
    let mut layer = Adapted::from(Scaled(base.clone(), 2.0));
    assert_fails(layer.inject(&config().dora(true)), &["not a plain linear"]);
    layer.inject(&config())?;
    assert_close(&layer.forward(&x)?, &(base.forward(&x)? * 2.0)?, 1e-6);
    assert_fails(layer.merge(), &["not a plain linear"]);
    Ok(())
}

#[test]
fn a_custom_layers_variables_get_no_gradient() -> Result<()> {
    let (weight, x) = (Var::from_tensor(&random(&[3, 4], 1))?, Var::from_tensor(&random(&[2, 4], 2))?);
    let layer = Adapted::from(Scaled(Linear::new(weight.as_tensor().clone(), None), 2.0));
    let gradients = layer.forward(&x)?.sum_all()?.backward()?;
    assert!(gradients.get(&weight).is_none());
    assert_close(gradients.get(&x).unwrap(), &(weight.sum_keepdim(0)? * 2.0)?.repeat((2, 1))?, 1e-6);
    assert!(!layer.forward(&x.detach())?.track_op());
    Ok(())
}

#[replace_layer_fields]
#[derive(LoraModel)]
struct Quantised {
    #[lora(layer)]
    projection: QMatMul,
}

#[replace_layer_fields]
impl Quantised {
    fn new(weight: &Tensor) -> Result<Self> {
        Ok(Self { projection: QMatMul::from_qtensor(QTensor::quantize(weight, GgmlDType::Q8_0)?)? })
    }
}

#[test]
fn gradients_flow_through_candles_quantised_matmul() -> Result<()> {
    let x = Var::from_tensor(&random(&[3, 32], 2))?;
    for config in [config(), config().dora(true)] {
        let mut model = Quantised::new(&random(&[8, 32], 1))?;
        let mut dense = Adapted::from(Linear::new(model.projection.base().dense_weight()?, None));
        let (ours, exact) = (run(&mut model.projection, &config, &x)?, run(&mut dense, &config, &x)?);
        // candle's quantised product rounds its input too, which the input's gradient does not depend on.
        assert_close(&ours[0], &exact[0], 0.03);
        (1..4).for_each(|index| assert_close(&ours[index], &exact[index], 1e-5));
        assert_fails(model.merge(), &["projection", "quantised"]);
    }
    Ok(())
}
