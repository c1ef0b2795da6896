//! The values that an adapter starts from.

use candle_core::{DType, Device, Tensor};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use super::{Init, LoraConfig, Parameter, PlannedLayer};
use crate::engine::kernels::random::{derive, key_of};
use crate::engine::kernels::{Matrix, transpose};
use crate::error::Result;
use crate::nn::{Kind, Part, PartRef};

/// `[A, B]`, of which one is zero.
pub(super) fn factors(layer: &PlannedLayer, config: &LoraConfig) -> Result<[Tensor; 2]> {
    let mut rng = ChaCha8Rng::seed_from_u64(derive(config.seed, key_of(&layer.path)));
    let [a, b] = layer.shapes();
    let zeros = |shape: [usize; 2]| Tensor::zeros(&shape, DType::F32, &Device::Cpu);
    let mut draw = |shape: [usize; 2], sample: &dyn Fn(&mut ChaCha8Rng) -> f32| {
        let values = (0..shape[0] * shape[1]).map(|_| sample(&mut rng)).collect();
        Tensor::from_vec(values, &shape, &Device::Cpu)
    };
    let normal = |rng: &mut ChaCha8Rng| rng.sample::<f32, _>(StandardNormal);
    let bound = (layer.inputs as f32).sqrt().recip();
    Ok(match (layer.kind, &config.init) {
        (Kind::Embedding, _) => [zeros(a)?, draw(b, &normal)?],
        (_, Init::Gaussian) => [draw(a, &|rng| normal(rng) / layer.rank as f32)?, zeros(b)?],
        _ => [draw(a, &|rng| rng.random_range(-bound..bound))?, zeros(b)?],
    })
}

/// A parameter's trained values: those of the base, but for the rows of `new_tokens`.
pub(super) fn trained(
    parameter: &Parameter,
    part: PartRef<'_>,
    new_tokens: &[u32],
    seed: u64,
) -> Result<Tensor> {
    let weight = match part {
        Part::Vector(vector) => return Ok(vector.base.clone()),
        Part::Matrix(weight) => weight,
    };
    let (base, shape) = (&weight.base.on_host()?, parameter.trained().1);
    let new_rows =
        new_rows(base, new_tokens, derive(derive(seed, key_of("tokens")), key_of(&parameter.path)));
    let values = if parameter.indices().is_some() {
        new_rows
    } else if weight.kind == Kind::Conv1D {
        transpose(&base.to_f32(), base.cols())
    } else {
        let mut values = base.to_f32();
        values.resize(shape.iter().product(), 0.0);
        for (&id, row) in new_tokens.iter().zip(new_rows.chunks(base.cols())) {
            values[id as usize * row.len()..][..row.len()].copy_from_slice(row);
        }
        values
    };
    Ok(Tensor::from_vec(values, shape, &Device::Cpu)?)
}

/// Rows at the mean of the earlier tokens' rows. Such a token's logit is the mean logit, so it
/// takes little probability from the others. A little noise tells the new tokens apart.
fn new_rows(base: &Matrix, new_tokens: &[u32], key: u64) -> Vec<f32> {
    const NOISE: f64 = 0.01;
    let Some(&first) = new_tokens.first() else { return Vec::new() };
    let count = base.rows().min(first as usize).max(1);
    let (mut row, mut moments) = (vec![0.0; base.cols()], vec![(0.0, 0.0); base.cols()]);
    for index in 0..count {
        base.copy_row(index, &mut row);
        for ((mean, square), &value) in moments.iter_mut().zip(&row) {
            *mean += f64::from(value) / count as f64;
            *square += f64::from(value).powi(2) / count as f64;
        }
    }
    let mut rng = ChaCha8Rng::seed_from_u64(key);
    let mut draw = |&(mean, square): &(f64, f64)| {
        let deviation = (square - mean * mean).max(0.0).sqrt();
        (mean + NOISE * deviation * rng.sample::<f64, _>(StandardNormal)) as f32
    };
    new_tokens.iter().flat_map(|_| &moments).map(&mut draw).collect()
}
