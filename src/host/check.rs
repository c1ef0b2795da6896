//! Compares a model's gradients with finite differences.
//!
//! Along a random direction, the slope of the loss must be the one that the gradient predicts. A
//! gradient that lacks a part, as where a residual connection goes around a cut, fails this too.
//! The tensors that have one role in all blocks are moved together, and singly only if they fail,
//! so the cost does not grow with the depth.

use std::collections::{BTreeMap, HashMap};

use candle_core::{Tensor, TensorId, Var};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use crate::engine::kernels::random::{derive, key_of};
use crate::error::{Result, ensure, error};
use crate::lora;
use crate::nn::{ModuleTree, Pass, for_each_part};
use crate::train::Loss;
use crate::wording::some_of;

/// How far a step moves a layer's weights, as a share of their norm.
const STEP: f64 = 0.025;
/// Multiples of it to try in turn: smaller for a loss with kinks, larger for a noisy one.
const RETRIES: [f64; 7] = [1.0, 0.25, 0.0625, 4.0, 1.6e-2, 4e-3, 1e-3];
/// The error that a slope may have, as a share of a typical slope.
const TOLERANCE: f64 = 0.05;
/// The share of a loss that its rounding can change.
const NOISE: f64 = 1e-6;
const DIRECTIONS: u64 = 2;
/// The search ends once so many wrong gradients have been found.
const ENOUGH: usize = 8;

const ADVICE: &str = "candle's fused ops have no backward pass, and cut gradients without an error. In the model, replace
  `softmax_last_dim` by `candle_nn::ops::softmax`, and `sdpa` by products around that,
  `RmsNorm::forward` and `rms_norm` by `RmsNorm::forward_diff` or `rms_norm_slow`,
  `LayerNorm::forward` and `layer_norm` by `layer_norm_slow`,
  `rope`, `rope_i` and `rope_thd` by `rope_slow` or `rope_i_slow`,
and use no KV cache, `slice_set`, `QMatMul` or `detach` in training.
The architectures of `CausalLm` and `Classifier` need none of this.
For a loss that stops gradients on purpose, or jumps, there is `Hosted::without_gradient_check`";

/// The loss of one batch, with a graph if the argument says so.
type LossOf<'a> = &'a dyn Fn(bool) -> Result<Loss>;

/// A trainable tensor.
struct Subject {
    name: String,
    var: Var,
    /// The size of a step in each of its values.
    step: f64,
    /// Its values during the check.
    centre: Tensor,
    gradient: Option<Tensor>,
}

/// Leaves the model's tensors as it found them, bit for bit. Returns whether there was anything to
/// check: a loss that is flat here agrees with any cut.
pub(super) fn gradients(model: &impl ModuleTree, loss: LossOf<'_>) -> Result<bool> {
    let parameters = lora::parameters(model)?;
    let saved = parameters.iter().map(|(_, var)| var.as_detached_tensor().force_contiguous());
    let saved = saved.collect::<candle_core::Result<Vec<_>>>()?;
    let outcome = compare(model, &parameters, loss);
    parameters.iter().zip(&saved).try_for_each(|((_, var), values)| var.set(values))?;
    outcome
}

fn compare(
    model: &impl ModuleTree,
    parameters: &[(String, Var)],
    loss: LossOf<'_>,
) -> Result<bool> {
    let steps = steps(model)?;
    let tracked = loss(true)?;
    let (value, again) = (tracked.value()?, loss(false)?.value()?);
    ensure!(value.is_finite(), NonFinite, "the loss of the first examples is {value}");
    ensure!(
        (value - again).abs() <= 10.0 * NOISE * value.abs(),
        Model,
        "the same examples gave the losses {value} and {again}, so the gradients cannot be checked; \
         keep no state between calls, and use dropout only if the pass `is_training`"
    );
    let store = tracked.sum().backward()?;
    let mut roles = BTreeMap::<String, Vec<Subject>>::new();
    for (name, var) in parameters {
        roles.entry(name.replace(|c: char| c.is_ascii_digit(), "")).or_default().push(Subject {
            name: name.clone(),
            var: var.clone(),
            step: steps[&var.id()],
            centre: var.as_detached_tensor().force_contiguous()?,
            gradient: store.get(var).map(Tensor::detach),
        });
    }
    drop((store, tracked));

    let (mut missing, mut wrong) = (Vec::new(), Vec::new());
    let agrees = |subjects: &[&Subject]| slopes_agree(subjects, loss, NOISE * value.abs());
    for subjects in roles.values() {
        let (with, without): (Vec<_>, Vec<_>) =
            subjects.iter().partition(|one| one.gradient.is_some());
        // A tensor that these examples do not use has no slope either.
        if !without.is_empty() && !agrees(&without)? {
            missing.extend(without.iter().map(|one| &one.name));
        }
        if !with.is_empty() && wrong.len() < ENOUGH && !agrees(&with)? {
            for one in with {
                if wrong.len() < ENOUGH && !agrees(&[one])? {
                    wrong.push(&one.name);
                }
            }
        }
    }
    let more = if wrong.len() == ENOUGH { "\n  and perhaps more" } else { "" };
    let faults = [("gets no gradient", missing, ""), ("gets a wrong gradient", wrong, more)];
    let faults = faults.iter().filter(|(_, names, _)| !names.is_empty());
    let faults: String = faults
        .map(|(what, names, more)| format!("What {what}:\n  {}{more}\n", some_of(names, "\n  ")))
        .collect();
    if faults.is_empty() {
        let gradients = roles.values().flatten().filter_map(|one| one.gradient.as_ref());
        return Ok(gradients.map(|gradient| scalar(gradient.abs())).sum::<Result<f64>>()? > 0.0);
    }
    Err(error!(
        Model,
        "the model cannot be trained, because its gradients disagree with finite differences.\n{faults}{ADVICE}"
    ))
}

fn normal(like: &Tensor, key: u64) -> Result<Tensor> {
    let mut rng = ChaCha8Rng::seed_from_u64(key);
    let values = (0..like.elem_count()).map(|_| rng.sample::<f32, _>(StandardNormal));
    Ok(Tensor::from_vec(values.collect(), like.shape(), like.device())?)
}

fn scalar(tensor: candle_core::Result<Tensor>) -> Result<f64> {
    Ok(tensor?.sum_all()?.to_scalar::<f32>()?.into())
}

/// The step of each trainable tensor. A factor that is all zeros gets random values first, since
/// it hides the other factor's gradient.
fn steps(model: &impl ModuleTree) -> Result<HashMap<TensorId, f64>> {
    let mut steps = HashMap::new();
    for_each_part(model, |path, _, part| {
        let served = || part.in_graph(&Pass::eval());
        let step_of = |var: &Var| -> Result<f64> {
            const PROBE: f64 = 0.01;
            let (values, before) =
                (var.as_detached_tensor().force_contiguous()?, served()?.force_contiguous()?);
            var.set(&(&values + (normal(var, 0)? * PROBE)?)?)?;
            let change = scalar((served()? - &before)?.sqr());
            var.set(&values)?;
            // Weights that are all zeros count as if they were 0.1.
            let size = scalar(before.sqr())?;
            let size = if size > 0.0 { size } else { 0.01 * before.elem_count() as f64 };
            let step = STEP * PROBE * (size / change?).sqrt();
            Ok(if step.is_finite() { step } else { STEP })
        };
        let lora = part.adapter().and_then(|adapter| adapter.lora.as_ref());
        let factors = Vec::from_iter(lora.iter().flat_map(|lora| [&lora.b, &lora.a]));
        for var in &factors {
            if scalar(var.as_detached_tensor().abs())? == 0.0 {
                var.set(&(normal(var, key_of(path))? * (4.0 * step_of(var)?))?)?;
            }
        }
        let magnitude = lora.and_then(|lora| lora.magnitude.as_ref());
        for var in factors.into_iter().chain(magnitude).chain(part.trained()) {
            steps.insert(var.id(), step_of(var)?);
        }
        Ok(())
    })?;
    Ok(steps)
}

/// `noise` is what rounding can do to the loss.
fn slopes_agree(subjects: &[&Subject], loss: LossOf<'_>, noise: f64) -> Result<bool> {
    for turn in 0..DIRECTIONS {
        let (mut directions, mut predicted, mut typical) = (Vec::new(), 0.0, 0.0);
        for Subject { name, var, step, gradient, .. } in subjects {
            let step = step / (subjects.len() as f64).sqrt();
            let direction = (normal(var, derive(key_of(name), turn))? * step)?;
            if let Some(gradient) = gradient {
                predicted += scalar(gradient * &direction)?;
                typical += scalar(gradient.sqr())? * step * step;
            }
            directions.push(direction);
        }
        let shift = |length: f64| {
            subjects.iter().zip(&directions).try_for_each(|(one, direction)| {
                one.var.set(&(&one.centre + (direction * length)?)?)
            })
        };
        let loss_at =
            |length| shift(length).map_err(Into::into).and_then(|()| loss(false)?.value());
        let mut agrees = false;
        for length in RETRIES {
            let slope = (loss_at(length)? - loss_at(-length)?) / (2.0 * length);
            let allowed = TOLERANCE * typical.sqrt() + if length == 1.0 { noise } else { 0.0 };
            agrees = (slope - predicted).abs() <= allowed;
            if agrees || typical == 0.0 {
                break;
            }
        }
        subjects.iter().try_for_each(|one| one.var.set(&one.centre))?;
        if !agrees {
            return Ok(false);
        }
    }
    Ok(true)
}
