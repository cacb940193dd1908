//! Types that hold no adaptable layer, so that fields of them need no `#[lora(skip)]`.

use std::cell::{Cell, OnceCell};
use std::collections::{BTreeSet, HashSet};
use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::ops::{Range, RangeInclusive};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use candle_nn::kv_cache;

use super::{LoraModel, Visitor, VisitorMut};
use crate::error::Result;
use crate::ops;

macro_rules! plain {
    (@one {$($generics:tt)*} $type:ty) => {
        impl<$($generics)*> LoraModel for $type {
            fn visit(&self, _: &mut Visitor<'_>) -> Result<()> {
                Ok(())
            }

            fn visit_mut(&mut self, _: &mut VisitorMut<'_>) -> Result<()> {
                Ok(())
            }

            crate::__duplicate_if_clone!();
        }
    };
    ($generics:tt $($type:ty),+ $(,)?) => {$(plain!(@one $generics $type);)+};
}

plain!({}(), bool, char, u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, f32, f64);
plain!({} half::f16, half::bf16, NonZeroUsize, AtomicBool, AtomicU32, AtomicU64, AtomicUsize);
plain!({} str, String, std::borrow::Cow<'_, str>, std::path::Path, std::path::PathBuf, std::time::Duration);
plain!({T: ?Sized} PhantomData<T>);
plain!({T} Range<T>, RangeInclusive<T>, BTreeSet<T>);
plain!({T, S} HashSet<T, S>);
plain!({T: Copy} Cell<T>);
plain!({} OnceCell<candle_core::Tensor>, OnceLock<candle_core::Tensor>);

plain!({} candle_core::Var, candle_core::Device, candle_core::DType, candle_core::Shape, candle_core::D);
plain!({} candle_core::quantized::QTensor, candle_nn::VarMap, candle_nn::VarBuilder<'_>, candle_nn::Init);
plain!({} candle_nn::Activation, candle_nn::PReLU, candle_nn::Dropout, candle_nn::Func<'_>, candle_nn::FuncT<'_>);
plain!({} candle_nn::BatchNorm, candle_nn::GroupNorm, candle_nn::ConvTranspose1d, candle_nn::ConvTranspose2d);
plain!({} candle_nn::Conv1dConfig, candle_nn::Conv2dConfig, candle_nn::LayerNormConfig, candle_nn::BatchNormConfig);
plain!({} candle_nn::ConvTranspose1dConfig, candle_nn::ConvTranspose2dConfig);
plain!({} kv_cache::ScatteredKvCache, kv_cache::InterleavedKvCache, kv_cache::RawInterleavedKvCache);

plain!({} ops::Attention, ops::GatedDelta, ops::Rope, ops::Packing, ops::KvCache, crate::config::LoraConfig, serde_json::Value);
plain!({} tracing::Span);

impl LoraModel for candle_core::Tensor {
    fn visit(&self, visitor: &mut Visitor<'_>) -> Result<()> {
        visitor.tensor(self);
        Ok(())
    }

    fn visit_mut(&mut self, _: &mut VisitorMut<'_>) -> Result<()> {
        Ok(())
    }

    crate::__duplicate_if_clone!();
}

macro_rules! caches {
    ($($cache:ident),+) => {$(
        impl LoraModel for kv_cache::$cache {
            fn visit(&self, _: &mut Visitor<'_>) -> Result<()> {
                Ok(())
            }

            fn visit_mut(&mut self, visitor: &mut VisitorMut<'_>) -> Result<()> {
                if visitor.empties_caches() {
                    self.reset();
                }
                Ok(())
            }

            crate::__duplicate_if_clone!();
        }
    )+};
}

caches!(Cache, KvCache, RotatingCache, RotatingKvCache, ConcatKvCache);
