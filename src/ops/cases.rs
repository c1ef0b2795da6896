//! Small instances of every op, in awkward sizes, by which one backend is compared with another.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, Var};
use half::bf16;

use super::join::{Add, Concat, join};
use super::*;
use crate::engine::Backend;
use crate::engine::kernels::activation::{ClampedSwiglu, Function};
use crate::engine::kernels::attention::{AttnMask, DistanceBias, Heads};
use crate::engine::kernels::delta::DeltaHeads;
use crate::engine::kernels::norm::Normalizer;
use crate::engine::kernels::quantized::{Format, Quantization};
use crate::engine::kernels::random::derive;
use crate::engine::kernels::relative::Distances;
use crate::engine::kernels::{Matrix, Values};

/// An op with its input.
pub(crate) type Case = (AnyOp, Tensor);
type Cases = Result<Vec<Case>>;
type Make = fn(&Maker) -> Cases;

pub(crate) const ALL: [(&str, Make); 27] = [
    ("linear layers", Maker::linear_layers),
    ("stacked layers", Maker::stacked),
    ("int8 and 4-bit weights", Maker::quantized),
    ("initial factors and DoRA", Maker::initial_factors_and_magnitudes),
    ("trained weights, rows and biases", Maker::trained),
    ("embeddings", Maker::embeddings),
    ("norms", Maker::norms),
    ("activations", Maker::activations),
    ("RoPE", Maker::rope),
    ("attention", Maker::attention),
    ("attention with heads of usual sizes", Maker::usual_attention),
    ("long attention", Maker::long_attention),
    ("relative attention", Maker::relative_attention),
    ("capped scores and logits", Maker::capped),
    ("gates", Maker::gates),
    ("short convolutions and the delta rule", Maker::recurrent),
    ("attention sinks", Maker::sinks),
    ("windows on both sides, and a bias by distance", Maker::both_sides),
    ("pooling", Maker::pooled),
    ("experts", Maker::experts),
    ("convolutions", Maker::unfolding),
    ("loss", Maker::losses),
    ("log-probabilities", Maker::log_probs),
    ("ops of several inputs", Maker::joined),
    ("dropout and residuals", Maker::composed),
    ("residuals after a norm", Maker::pre_norm),
    ("gradient checkpointing", Maker::recomputed),
];

/// The output, then the gradient of each tracked tensor under a random weighting of the output.
pub(crate) fn results((op, x): &Case, backend: &Backend) -> Result<Vec<Vec<f32>>> {
    let y = apply(op.clone(), x, &Pass::eval(), backend)?;
    let store =
        (&y * Maker::new(y.device().clone()).tensor(y.dims(), 9)?)?.sum_all()?.backward()?;
    let tracked = op.trainable().into_iter().chain(x.track_op().then(|| x.clone()));
    let gradient = |of: Tensor| store.get(&of).cloned().map_or_else(|| of.zeros_like(), Ok);
    let all = [Ok(y)].into_iter().chain(tracked.map(gradient));
    all.map(|tensor| tensor?.detach().flatten_all()?.to_vec1()).collect()
}

/// The largest difference in any tensor, as a share of the reference's largest value there. A
/// result that is not finite, or a reference that is all zeros, gives infinity.
pub(crate) fn error(found: &[Vec<f32>], reference: &[Vec<f32>]) -> f64 {
    fn largest(values: impl Iterator<Item = f32>) -> f32 {
        values.map(|x| if x.is_nan() { f32::INFINITY } else { x.abs() }).fold(0.0, f32::max)
    }
    let error = |(found, reference): (&Vec<f32>, &Vec<f32>)| {
        let gap = largest(found.iter().zip(reference).map(|(a, b)| a - b));
        gap / largest(reference.iter().copied())
    };
    let is_whole = found.iter().map(Vec::len).eq(reference.iter().map(Vec::len));
    if is_whole { largest(found.iter().zip(reference).map(error)).into() } else { f64::INFINITY }
}

/// What [`error`] may be in a type of activations.
pub(crate) fn tolerance(dtype: DType) -> f64 {
    if dtype == DType::F32 { 1e-5 } else { 3e-2 }
}

pub(super) const HEADS: Heads = Heads::new(6, 2, 10, 0.7, AttnMask::Causal);

/// Between -1 and 1.
fn unrounded(len: usize, key: u64) -> Vec<f32> {
    (0..len as u64).map(|i| (derive(key, i) >> 40) as f32 / (1 << 23) as f32 - 1.0).collect()
}

/// The same, but exact in `bf16`.
pub(crate) fn numbers(len: usize, key: u64) -> Vec<f32> {
    unrounded(len, key).into_iter().map(|number| bf16::from_f32(number).to_f32()).collect()
}

fn mask(place: &str, rows: usize) -> Option<Mask> {
    Pass::train(3, 1).mask(place, 0.3, rows)
}

fn matrix(rows: usize, cols: usize) -> Arc<Matrix> {
    let values = numbers(rows * cols, rows as u64).into_iter().map(|v| bf16::from_f32(v / 4.0));
    Arc::new(Matrix::new(Values::Bf16(values.collect()), rows, cols))
}

fn bare(weight: Operand) -> LinearLayer {
    LinearLayer { weight, bias: None, factors: None }
}

fn linear(layers: Vec<LinearLayer>) -> AnyOp {
    projections(layers.into_iter().map(Projection::from).collect())
}

fn lookup(table: Operand, ids: Vec<u32>) -> AnyOp {
    Arc::new(Lookup { table, factors: None, padding: None, ids })
}

/// The targets go round the head's rows.
pub(super) fn cross_entropy(head: LinearLayer, rows: usize) -> CrossEntropy {
    let classes = head.weight.shape().0;
    let targets = (0..rows).map(|i| ((classes - 1 + 7 * i) % classes) as u32).collect();
    CrossEntropy { head: head.into(), targets, low_memory: false, softcap: None }
}

pub(super) fn attention(heads: Heads, sequences: &[Range<usize>], has_dropout: bool) -> Attention {
    let dropout = mask("attention", sequences[sequences.len() - 1].end).filter(|_| has_dropout);
    Attention { dropout, ..Attention::new(heads, sequences.into()) }
}

/// Makes the cases on a device.
pub(crate) struct Maker {
    device: Device,
    numbers: fn(usize, u64) -> Vec<f32>,
}

impl Maker {
    /// Its values use all the bits of `f32`.
    #[cfg(test)]
    pub(super) const UNROUNDED: Self = Self { device: Device::Cpu, numbers: unrounded };

    pub const fn new(device: Device) -> Self {
        Self { device, numbers }
    }

    pub(super) fn tensor(&self, dims: &[usize], key: u64) -> Result<Tensor> {
        Tensor::from_vec((self.numbers)(dims.iter().product(), key), dims, &self.device)
    }

    pub(super) fn var(&self, dims: &[usize], key: u64) -> Result<Tensor> {
        Ok(Var::from_tensor(&self.tensor(dims, key)?)?.into_inner())
    }

    /// With an input that needs a gradient.
    fn case(&self, op: AnyOp, dims: [usize; 2]) -> Result<Case> {
        Ok((op, self.var(&dims, 1)?))
    }

    /// With such an input, and with one that does not.
    fn both(&self, op: AnyOp, dims: [usize; 2]) -> Result<[Case; 2]> {
        Ok([self.case(op.clone(), dims)?, (op, self.tensor(&dims, 1)?)])
    }

    fn factors(&self, from: usize, to: usize, dropout: Option<Mask>) -> Result<Option<Factors>> {
        let (a, b) = (self.var(&[3, from], 5)?, self.var(&[to, 3], 6)?);
        Ok(Some(Factors { a, b, scale: 0.4, dropout, initial: None, magnitude: None }))
    }

    pub(super) fn layer(&self, from: usize, to: usize, mask: Option<Mask>) -> Result<LinearLayer> {
        let (bias, factors) = (Some(self.tensor(&[to], 4)?), self.factors(from, to, mask)?);
        Ok(LinearLayer { weight: Operand::Frozen(matrix(to, from)), bias, factors })
    }

    fn whole(&self, dims: &[usize], transposed: bool) -> Result<Operand> {
        Ok(Operand::Whole { values: self.var(dims, 11)?, transposed })
    }

    fn patched(&self, indices: &[u32], rows: usize, cols: usize) -> Result<Operand> {
        let values = self.var(&[indices.len(), cols], 12)?;
        Ok(Operand::Patched { base: matrix(rows, cols), indices: indices.into(), values })
    }

    fn norm(&self, centered: bool, width: usize, is_trained: bool) -> Result<Arc<Normalize>> {
        let vector =
            |key| if is_trained { self.var(&[width], key) } else { self.tensor(&[width], key) };
        let (normalizer, bias) =
            (Normalizer { centered, epsilon: 1e-3 }, centered.then(|| vector(8)));
        Ok(Arc::new(Normalize {
            normalizer,
            weight: vector(7)?,
            bias: bias.transpose()?,
            is_zero_centered: !centered && is_trained,
        }))
    }

    fn loss(&self, head: LinearLayer, rows: usize) -> Result<Case> {
        let width = head.weight.shape().1;
        self.case(Arc::new(cross_entropy(head, rows)), [rows, width])
    }

    fn linear_layers(&self) -> Cases {
        let mut cases = Vec::new();
        for (rows, width) in [(1, 37), (2, 37), (53, 37), (53, 40)] {
            let (plain, dropped) =
                (self.layer(width, 41, None)?, self.layer(width, 18, mask("v", rows))?);
            let layers = vec![plain, bare(Operand::Frozen(matrix(5, width))), dropped];
            cases.extend(self.both(linear(layers), [rows, width])?);
        }
        let layer = linear(vec![self.layer(9, 9, None)?]);
        cases.push(self.case(chain([layer.clone(), layer]), [4, 9])?);
        Ok(cases)
    }

    /// Of dense weights, of quantized ones, and of a mixture; with few rows, and with more.
    fn stacked(&self) -> Cases {
        let [nf4, int8] = [Quantization::Nf4, Quantization::Int8].map(|it| Some(Format::new(it)));
        let mut cases = Vec::new();
        for formats in [[None; 3], [nf4, int8, nf4], [nf4, None, int8]] {
            for (rows, width) in [(1, 37), (4, 72), (53, 40)] {
                let mut layers = Vec::new();
                for (format, outputs) in formats.into_iter().zip([41, 5, 18]) {
                    let dense = matrix(outputs, width);
                    let codes = format.and_then(|format| dense.quantized(format));
                    let weight = Operand::Frozen(codes.map_or(dense, Arc::new));
                    layers.push(LinearLayer { weight, ..self.layer(width, outputs, None)? });
                }
                layers[1] = bare(layers[1].weight.clone());
                cases.extend(self.both(linear(layers.clone()), [rows, width])?);
                // The same weights in another order, which cannot be joined a second time.
                layers.rotate_left(1);
                cases.push(self.case(linear(layers), [rows, width])?);
            }
        }
        Ok(cases)
    }

    /// Too narrow for the CPU's integer products, which are not exact.
    fn quantized(&self) -> Cases {
        let plain = Format { double: false, block: 32, ..Format::new(Quantization::Nf4) };
        let mut cases = Vec::new();
        for format in Quantization::ALL.map(Format::new).into_iter().chain([plain]) {
            for width in [37, 64, 72] {
                let table = matrix(601, width).quantized(format).expect("it is finite");
                let table = Operand::Frozen(Arc::new(table));
                cases.push(self.case(linear(vec![bare(table.clone())]), [5, width])?);
                for ids in [vec![600, 0, 311, 0], vec![7, 8, 9]] {
                    let dims = [ids.len(), width];
                    cases.push(self.case(residual(lookup(table.clone(), ids)), dims)?);
                }
            }
        }
        Ok(cases)
    }

    fn initial_factors_and_magnitudes(&self) -> Cases {
        let mut cases = Vec::new();
        for (has_initial, has_magnitude) in [(true, false), (false, true), (true, true)] {
            let layer = |outputs, dropout| -> Result<_> {
                let mut layer = self.layer(37, outputs, dropout)?;
                let initial = [self.tensor(&[3, 37], 20)?, self.tensor(&[outputs, 3], 21)?];
                let lengths = Ok((self.tensor(&[outputs], 23)? + 2.0)?);
                let magnitude = Magnitude { values: self.var(&[outputs], 22)?, lengths };
                layer.bias = Some(self.var(&[outputs], 4)?);
                layer.factors = layer.factors.map(|factors| Factors {
                    initial: has_initial.then_some(initial),
                    magnitude: has_magnitude.then_some(magnitude),
                    ..factors
                });
                Ok(layer)
            };
            let layers =
                vec![layer(41, None)?, self.layer(37, 5, None)?, layer(18, mask("v", 53))?];
            cases.extend(self.both(linear(layers), [53, 37])?);
            cases.push(self.loss(layer(43, mask("head", 300))?, 300)?);
        }
        Ok(cases)
    }

    /// Each is 23 by 18.
    pub(super) fn trained_weights(&self) -> Result<[Operand; 4]> {
        Ok([
            self.whole(&[23, 18], false)?,
            self.whole(&[18, 23], true)?,
            self.whole(&[23, 6, 3], false)?,
            self.patched(&[22, 3, 21], 21, 18)?,
        ])
    }

    fn trained(&self) -> Cases {
        let (weights, mut cases) = (self.trained_weights()?, Vec::new());
        for (weight, rows) in weights.iter().flat_map(|weight| [(weight, 1), (weight, 300)]) {
            let (bias, factors) = (Some(self.var(&[23], 4)?), self.factors(18, 23, None)?);
            let full = LinearLayer { bias, factors, ..bare(weight.clone()) };
            let layers = vec![self.layer(18, 5, None)?, bare(weight.clone()), full.clone()];
            cases.extend(self.both(linear(layers), [rows, 18])?);
            cases.push(self.loss(full, rows)?);
        }
        Ok(cases)
    }

    fn embeddings(&self) -> Cases {
        let tables = [
            Operand::Frozen(matrix(23, 19)),
            self.whole(&[23, 19], false)?,
            self.patched(&[22, 7, 21, 4], 21, 19)?,
        ];
        let mut cases = Vec::new();
        for table in tables {
            for factors in [self.factors(23, 19, None)?, None] {
                let ids = vec![4, 0, 22, 4, 7, 7, 1];
                let op = Lookup { table: table.clone(), factors, padding: Some(7), ids };
                cases.push(self.case(residual(Arc::new(op)), [7, 19])?);
            }
        }
        Ok(cases)
    }

    fn norms(&self) -> Cases {
        let mut cases = Vec::new();
        for (centered, width) in [(false, 77), (true, 77), (false, 4096), (true, 9001)] {
            cases.push(self.case(self.norm(centered, width, false)?, [9, width])?);
            cases.extend(self.both(self.norm(centered, width, true)?, [9, width])?);
        }
        for cols in [0..30, 30..40] {
            let op = PerHead { op: self.norm(false, 10, true)?, cols, head_dim: 10 };
            cases.extend(self.both(Arc::new(op), [9, 50])?);
        }
        Ok(cases)
    }

    fn activations(&self) -> Cases {
        let functions = [
            Function::Gelu,
            Function::GeluTanh,
            Function::Relu,
            Function::Silu,
            Function::Tanh,
            Function::Sigmoid,
            Function::Identity,
        ];
        let mut cases = Vec::<Case>::new();
        for (gated, width) in [(false, 74), (true, 74), (true, 1024)] {
            let x = Var::from_tensor(&(self.tensor(&[5, width], 1)? * 8.0)?)?.into_inner();
            let ops = functions.map(|function| Arc::new(Activation { function, gated }) as AnyOp);
            cases.extend(ops.map(|op| (op, x.clone())));
            cases.push((Scale::after(chain([]), 0.22), x));
        }
        Ok(cases)
    }

    fn rope(&self) -> Cases {
        let case = |(half, head_dim, gain): (usize, usize, f32)| {
            let frequencies = |base: f32| Vec::from_iter((0..half).map(|i| base.powi(i as i32)));
            let stretched = Vec::from_iter((gain > 1.0).then(|| (0..3, frequencies(0.4))));
            let angles = Angles::new(&frequencies(0.6), &[0, 1, 2, 0, 900]).scaled(gain, stretched);
            self.case(Arc::new(Rope { angles, num_heads: 3, head_dim }), [5, 4 * head_dim])
        };
        let all = [(1, 2, 1.0), (5, 10, 1.0), (32, 64, 1.0), (5, 10, 0.8), (3, 11, 1.2)];
        all.into_iter().map(case).collect()
    }

    fn capped(&self) -> Cases {
        let mut cases = Vec::new();
        for (head_dim, attn_mask) in [(10, AttnMask::Causal), (64, AttnMask::Sliding(9))] {
            let heads = Heads { head_dim, attn_mask, softcap: Some(1.5), ..HEADS };
            let op = attention(heads, &[0..1, 1..104, 104..120], head_dim == 10);
            cases.push(self.case(Arc::new(op), [120, heads.key_values().end])?);
        }
        let loss =
            CrossEntropy { softcap: Some(1.5), ..cross_entropy(self.layer(18, 43, None)?, 70) };
        cases.push(self.case(Arc::new(loss), [70, 18])?);
        Ok(cases)
    }

    fn gates(&self) -> Cases {
        let op = gated(Function::Sigmoid, columns([7..9, 0..3]), columns([2..6, 2..3]));
        let rows = ScaleRows(vec![0.5, 1.0, -2.0]);
        Ok(vec![self.case(chain([op, Arc::new(rows)]), [3, 10])?])
    }

    /// The sequences are shorter and longer than a filter, and than a chunk.
    fn recurrent(&self) -> Cases {
        let sequences: Arc<[_]> = [0..2, 2..133, 133..134, 134..151].into();
        let mut cases = Vec::new();
        for size in [1, 4] {
            let taps = (0..size).map(|key| (self.numbers)(37, key)).collect();
            let filter = Filter { taps, bias: (self.numbers)(37, 9) }.into();
            let op = CausalConv { filter, sequences: sequences.clone(), states: Vec::new() };
            cases.push(self.case(Arc::new(op), [151, 37])?);
        }
        for (key_heads, key_dim, value_dim) in [(2, 5, 7), (4, 16, 70)] {
            let (rates, biases) = (vec![0.01, 0.3, 1.0, 14.0], (self.numbers)(4, 3));
            let heads = DeltaHeads { key_heads, key_dim, value_dim, rates, biases };
            let cols = heads.columns(3).1[1] + 1;
            let op =
                DeltaRule { heads: heads.into(), sequences: sequences.clone(), states: Vec::new() };
            cases.push(self.case(Arc::new(op), [151, cols])?);
        }
        Ok(cases)
    }

    fn attention(&self) -> Cases {
        let case = |(has_dropout, attn_mask)| {
            let sequences = [0..11, 11..114, 114..115, 115..131];
            let op = attention(Heads { attn_mask, ..HEADS }, &sequences, has_dropout);
            self.case(Arc::new(op), [131, 100])
        };
        let all = [AttnMask::Causal, AttnMask::Full, AttnMask::Sliding(9), AttnMask::Sliding(60)];
        [(false, all[0])].into_iter().chain(all.map(|one| (true, one))).map(case).collect()
    }

    /// CUDA has kernels of their own for these, in `bf16`.
    fn usual_attention(&self) -> Cases {
        let kinds = [
            (64, [6, 2], AttnMask::Causal, false),
            (128, [2, 2], AttnMask::Causal, false),
            (8, [4, 2], AttnMask::Sliding(9), true),
            (64, [2, 1], AttnMask::Full, true),
            (80, [2, 1], AttnMask::Sliding(70), true),
        ];
        let cases = kinds.map(|(head_dim, [num_heads, num_kv_heads], attn_mask, has_dropout)| {
            let scale = 4.0 / f32::sqrt(head_dim as f32);
            let heads = Heads::new(num_heads, num_kv_heads, head_dim, scale, attn_mask);
            let op = attention(heads, &[0..1, 1..151, 151..215], has_dropout);
            self.case(Arc::new(op), [215, heads.key_values().end])
        });
        cases.into_iter().collect()
    }

    fn long_attention(&self) -> Cases {
        let case = |attn_mask| {
            let heads = Heads::new(2, 1, 4, 0.7, attn_mask);
            self.case(Arc::new(attention(heads, &[0..3, 3..1553], true)), [1553, 16])
        };
        [AttnMask::Causal, AttnMask::Full, AttnMask::Sliding(700)].into_iter().map(case).collect()
    }

    fn relative_attention(&self) -> Cases {
        let mut cases = Vec::new();
        for (has_queries, has_keys) in [(true, true), (true, false), (false, true)] {
            let rows = (0..2 * 53 - 1).map(|distance: u32| (distance.max(20) - 20) / 3).collect();
            let width = 20 * (usize::from(has_queries) + usize::from(has_keys));
            let table = lookup(self.whole(&[29, width], false)?, (0..29).collect());
            let distances = Arc::new(Distances { rows, has_queries, has_keys });
            let positions = Some(Positions { table, distances });
            let heads = Heads { num_heads: 2, attn_mask: AttnMask::Full, ..HEADS };
            let op = attention(heads, &[0..53, 53..54, 54..61], true);
            cases.extend(self.both(Arc::new(Attention { positions, ..op }), [61, 60])?);
        }
        Ok(cases)
    }

    fn sinks(&self) -> Cases {
        let case = |(head_dim, attn_mask)| {
            let (heads, sinks) =
                (Heads { head_dim, attn_mask, ..HEADS }, [3.0, -2.0, 0.5, 0.0, 9.0, 1.0]);
            let op = attention(heads, &[0..53, 53..54, 54..61], true);
            self.case(
                Arc::new(Attention { sinks: sinks.into(), ..op }),
                [61, heads.key_values().end],
            )
        };
        [(10, AttnMask::Causal), (16, AttnMask::Sliding(9))].into_iter().map(case).collect()
    }

    fn both_sides(&self) -> Cases {
        let case = |(head_dim, attn_mask, has_bias): (_, _, bool)| {
            let heads = Heads { head_dim, attn_mask, ..HEADS };
            let by_head = || DistanceBias((0..6).map(|head| numbers(21, head)).collect()).into();
            let op = attention(heads, &[0..153, 153..154, 154..161], true);
            let op = Attention { bias: has_bias.then(by_head), ..op };
            self.case(Arc::new(op), [161, heads.key_values().end])
        };
        let (near, far) = (AttnMask::Around(4), AttnMask::Around(70));
        [(10, near, false), (16, far, false), (16, far, true)].into_iter().map(case).collect()
    }

    fn pooled(&self) -> Cases {
        let sum = WeightedSum { sequences: [0..5, 5..6, 6..23].into(), weights: numbers(23, 4) };
        Ok(vec![self.case(Arc::new(sum), [23, 19])?])
    }

    /// The router reads five columns of the input as they are, so every engine makes the same choices.
    /// With one row, most experts get none. The limit is out of the reach of rounding.
    fn experts(&self) -> Cases {
        let stacked = |from: usize, to: usize| -> Result<_> {
            let part = |key| {
                let values = numbers(to * from, key).into_iter().map(|value| value / 4.0);
                Arc::new(Matrix::new(Values::F32(values.collect()), to, from))
            };
            let weight = Operand::Frozen(Matrix::stack((0..5).map(part).collect()).into());
            let mut layer = LinearLayer { weight, ..self.layer(from, 5 * to, None)? };
            let a = self.var(&[5 * 3, from], 5)?;
            layer.factors = layer.factors.map(|factors| Factors { a, scale: 0.125, ..factors });
            Ok(layer)
        };
        let silu = Gate::Plain(Activation { function: Function::Silu, gated: true });
        let clamped = Gate::Clamped(ClampedSwiglu { alpha: 1.702, limit: 7.0 });
        let mut cases = Vec::new();
        for (gate, renormalizes, rows) in [(silu, false, 1), (silu, true, 70), (clamped, true, 9)] {
            let mut layers = [stacked(13, 38)?, stacked(19, 13)?];
            if let Gate::Clamped(_) = gate {
                let biases = [20.0_f32, 0.5, 0.25, -20.0, 0.0].into_iter().cycle().take(5 * 38);
                layers[0].bias = Some(Tensor::from_iter(biases, &self.device)?);
            }
            let routing = Routing { experts: 5, per_token: 2, renormalizes };
            let op: AnyOp = Arc::new(Experts {
                router: columns(std::iter::once(3..8)),
                routing,
                layers,
                gate,
                probe: None,
            });
            cases.push(self.case(checkpointed(op.clone()), [rows, 13])?);
            cases.extend(self.both(op, [rows, 13])?);
        }
        let [value, weight] = [13, 1].map(|to| self.layer(13, to, None).map(|it| linear(vec![it])));
        cases.extend(self.both(weighted(value?, weight?), [8, 13])?);
        Ok(cases)
    }

    fn unfolding(&self) -> Cases {
        let sequences: Arc<[_]> = [0..6, 6..7, 7..9].into();
        let case = |n| {
            self.case(Arc::new(Unfold { kernel_size: n, sequences: sequences.clone() }), [9, 4])
        };
        [1, 3, 5].into_iter().map(case).collect()
    }

    pub(super) fn losses(&self) -> Cases {
        let (table, head) = (self.whole(&[23, 19], false)?, self.layer(19, 23, None)?);
        let part = |ids: Vec<u32>| {
            let targets = ids.iter().map(|id| (id + 5) % 23).collect();
            let loss = CrossEntropy { targets, ..cross_entropy(head.clone(), 0) };
            chain([lookup(table.clone(), ids), Arc::new(loss)])
        };
        let total = Total(vec![part(vec![4, 0, 22]), part(vec![4]), part((0..23).collect())]);
        Ok(vec![
            self.loss(self.layer(21, 43, mask("head", 600))?, 600)?,
            self.loss(self.layer(8, 9000, None)?, 20)?,
            (Arc::new(total), self.tensor(&[1, 1], 1)?),
        ])
    }

    /// Under a frozen head and under trained ones, each in several chunks.
    fn log_probs(&self) -> Cases {
        let op = |head| Arc::new(LogProbs(cross_entropy(head, 300)));
        let adapted = self.layer(21, 430, mask("head", 300))?;
        let mut cases = vec![self.case(op(bare(adapted.weight.clone())), [300, 21])?];
        for head in [adapted, bare(self.whole(&[430, 21], false)?)] {
            cases.extend(self.both(op(head), [300, 21])?);
        }
        Ok(cases)
    }

    /// Of three inputs, one of which has a backward pass only if `x` needs a gradient.
    fn joined(&self) -> Cases {
        let layer = || self.layer(13, 13, None).map(|layer| linear(vec![layer]));
        let (inputs, mut cases) = ([layer()?, Scale::after(chain([]), 3.0), layer()?], Vec::new());
        for op in [join(Add, inputs.clone()), join(Concat, inputs)] {
            cases.extend(self.both(checkpointed(op.clone()), [8, 13])?);
            cases.extend(self.both(op, [8, 13])?);
        }
        Ok(cases)
    }

    fn composed(&self) -> Cases {
        let branch = chain([
            self.norm(true, 13, false)? as AnyOp,
            linear(vec![self.layer(13, 22, mask("up", 8))?]),
            Arc::new(Activation { function: Function::Silu, gated: true }),
            linear(vec![self.layer(11, 13, None)?]),
        ]);
        let (block, mut cases) = (residual(Mask::after(branch, mask("out", 8))), Vec::new());
        for rows in [vec![6, 1, 6], vec![5, 0]] {
            cases.extend(self.both(chain([block.clone(), Arc::new(Rows(rows))]), [8, 13])?);
        }
        cases.push(self.case(block, [8, 13])?);
        Ok(cases)
    }

    /// A norm with the branch that follows it.
    pub(super) fn branch(
        &self,
        centered: bool,
        is_trained: bool,
    ) -> Result<(Arc<Normalize>, AnyOp)> {
        let layers = [
            linear(vec![self.layer(13, 11, None)?, self.layer(13, 11, None)?]),
            Arc::new(Activation { function: Function::Silu, gated: true }),
            linear(vec![self.layer(11, 13, None)?]),
        ];
        // As in a real model, it adds less than is there, so that errors do not grow from one to the next.
        Ok((self.norm(centered, 13, is_trained)?, Scale::after(chain(layers), 0.0625)))
    }

    /// The first announces the norm that follows it, and the second one that does not.
    fn pre_norm(&self) -> Cases {
        let mut cases = Vec::new();
        for (centered, is_trained) in [(false, false), (true, true)] {
            let (norm, branch) = self.branch(centered, is_trained)?;
            let (next, other) = self.branch(!centered, is_trained)?;
            let first = PreNorm { norm: norm.clone(), branch, next: Some(next.clone()) };
            let second = Arc::new(PreNorm { norm: next, branch: other, next: Some(norm) });
            let op = chain([Arc::new(first) as AnyOp, second.clone(), second]);
            cases.extend(self.both(checkpointed(op.clone()), [8, 13])?);
            cases.extend(self.both(op, [8, 13])?);
        }
        Ok(cases)
    }

    /// The same as [`composed`](Self::composed), and a layer that reads what a checkpointed norm or
    /// activation gives.
    fn recomputed(&self) -> Cases {
        let composed = self.composed()?.into_iter();
        let mut cases = Vec::from_iter(composed.map(|(op, x)| (checkpointed(op), x)));
        let activation: AnyOp = Arc::new(Activation { function: Function::Tanh, gated: false });
        for last in [self.norm(true, 13, false)?, activation] {
            let layer = linear(vec![self.layer(13, 5, None)?]);
            cases.push(self.case(chain([checkpointed(last), layer]), [8, 13])?);
        }
        Ok(cases)
    }
}
