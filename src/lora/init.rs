//! Draws the starting factors.

use candle_core::{DType, Device, Tensor};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use super::{Init, LoraConfig, PlannedLayer};
use crate::error::Result;
use crate::kernels::random::{derive, key_of};
use crate::nn::Kind;

/// `[A, B]`
pub(super) fn factors(layer: &PlannedLayer, config: &LoraConfig) -> Result<[Tensor; 2]> {
    let mut rng = ChaCha8Rng::seed_from_u64(derive(config.seed, key_of(&layer.path)));
    let [a, b] = layer.shapes();
    let zeros = |shape: [usize; 2]| Tensor::zeros(&shape, DType::F32, &Device::Cpu);
    let mut draw = |shape: [usize; 2], sample: &dyn Fn(&mut ChaCha8Rng) -> f32| {
        Tensor::from_vec(
            (0..shape[0] * shape[1]).map(|_| sample(&mut rng)).collect(),
            &shape,
            &Device::Cpu,
        )
    };
    let normal = |rng: &mut ChaCha8Rng| rng.sample::<f32, _>(StandardNormal);
    let bound = (layer.inputs as f32).sqrt().recip();
    Ok(match (layer.kind, &config.init) {
        (Kind::Embedding, _) => [zeros(a)?, draw(b, &normal)?],
        (_, Init::Default) => [draw(a, &|rng| rng.random_range(-bound..bound))?, zeros(b)?],
        (_, Init::Gaussian) => [draw(a, &|rng| normal(rng) / layer.rank as f32)?, zeros(b)?],
    })
}
