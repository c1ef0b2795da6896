//! The CPU's [`Engine`].

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::linear::{add_to_bias, dropout};
use super::{convolution, embedding, linear};
use crate::engine::api::{Engine, WithGrad};
use crate::engine::args::*;
use crate::engine::kernels::activation::ClampedSwiglu;
use crate::engine::kernels::attention::Extras;
use crate::engine::kernels::relative::Relative;
use crate::engine::kernels::{Pool, View, activation, end_to_end, parallel, vector};
use crate::engine::{Array, Floats, Gradients};

/// With whether it multiplies dense frozen weights in integers too.
pub(in crate::engine) struct Cpu(pub Pool, pub bool);

/// Changes each row in place, in parallel.
fn map_rows(x: Array, change: impl Fn(usize, &mut [f32]) + Sync) -> Result<Array> {
    let mut x = x.into_buffer();
    x.for_each_row(change);
    Ok(x.into())
}

fn extras(call: &AttentionCall) -> Extras<'_> {
    let relative = call.relative.as_ref();
    let relative =
        relative.map(|(table, distances)| Relative { table: table.buffer().view(), distances });
    Extras { relative, bias: call.bias.as_deref(), sinks: &call.sinks, unasked: &call.unasked }
}

fn attention_dropout(call: &AttentionCall) -> impl Fn(usize, usize, &mut [f32]) + Sync {
    |token, head, weights| {
        if let Some(mask) = &call.dropout {
            mask.apply(token, head, weights);
        }
    }
}

impl Engine for Cpu {
    fn import(&self, x: &Tensor) -> Array {
        self.0.copy(Floats::of(x).view()).into()
    }

    fn add(&self, x: Array, y: &Array) -> Result<Array> {
        assert_eq!(x.shape(), y.shape());
        map_rows(x, |i, x| vector::add_scaled(x, 1.0, y.buffer().row(i)))
    }

    fn sub(&self, x: &Array, y: Array) -> Result<Array> {
        map_rows(y, |i, y| y.iter_mut().zip(x.buffer().row(i)).for_each(|(y, x)| *y = x - *y))
    }

    fn scale(&self, x: Array, factor: f32) -> Result<Array> {
        map_rows(x, |_, row| vector::scale(row, factor))
    }

    fn scale_rows(&self, x: Array, factors: &Array) -> Result<Array> {
        let factors = factors.buffer();
        map_rows(x, |i, row| vector::scale(row, factors.row(i % factors.rows())[0]))
    }

    fn sum_rows(&self, x: &Array) -> Result<Array> {
        let (x, [rows, cols]) = (x.buffer(), x.shape());
        let sum = |j| (0..rows).map(|i| f64::from(x.row(i)[j])).sum::<f64>() as f32;
        Ok(self.0.copy(View::new(&Vec::from_iter((0..cols).map(sum)), 1, cols)).into())
    }

    fn dot_rows(&self, x: &Array, y: &Array) -> Result<Array> {
        let (x, y) = (x.buffer(), y.buffer());
        map_rows(x.with_cols(1).into(), |i, dot| {
            dot[0] = vector::dot(x.row(i), y.row(i % y.rows()))
        })
    }

    fn sum_picked(&self, parts: Vec<Array>, places: &[u32], count: usize) -> Result<Array> {
        let cols = parts[0].shape()[1];
        let rows = Vec::from_iter(parts.iter().flat_map(|part| part.buffer().chunks(cols)));
        map_rows(self.0.take(places.len() / count, cols).into(), |i, sum| {
            sum.fill(0.0);
            for &place in &places[i * count..][..count] {
                vector::add_scaled(sum, 1.0, rows[place as usize]);
            }
        })
    }

    fn narrow(&self, x: &Array, dim: usize, range: Range<usize>) -> Result<Array> {
        let x = x.buffer().view();
        Ok(self.0.copy(if dim == 0 { x.t().columns(range).t() } else { x.columns(range) }).into())
    }

    fn cat(&self, mut parts: Vec<Array>, dim: usize) -> Result<Array> {
        if parts.len() == 1 {
            return Ok(parts.remove(0));
        }
        let mut shape = parts[0].shape();
        shape[dim] = parts.iter().map(|part| part.shape()[dim]).sum();
        let (mut y, parts) = (self.0.take(shape[0], shape[1]), parts.iter().map(Array::buffer));
        // Fills `out` with the pieces, end to end.
        let fill = |mut out: &mut [f32], pieces: &mut dyn Iterator<Item = &[f32]>| {
            for piece in pieces {
                out.split_off_mut(..piece.len()).expect("it has room").copy_from_slice(piece);
            }
        };
        match dim {
            0 => fill(&mut y, &mut parts.map(|part| &part[..])),
            _ => y.for_each_row(|i, y| fill(y, &mut parts.clone().map(|part| part.row(i)))),
        }
        Ok(y.into())
    }

    fn select_rows(&self, x: &Array, rows: &[u32]) -> Result<Array> {
        let y = self.0.take(rows.len(), x.shape()[1]);
        map_rows(y.into(), |i, y| y.copy_from_slice(x.buffer().row(rows[i] as usize)))
    }

    fn select_rows_backward(&self, dy: &Array, rows: &[u32], len: usize) -> Result<Array> {
        let mut dx = self.0.zeros(len, dy.shape()[1]);
        for (i, &row) in rows.iter().enumerate() {
            vector::add_scaled(dx.view_mut().row(row as usize), 1.0, dy.buffer().row(i));
        }
        Ok(dx.into())
    }

    fn select_columns(&self, x: &Array, runs: &[Range<usize>]) -> Result<Array> {
        let (x, places) = (x.buffer(), Vec::from_iter(end_to_end(runs.iter().map(Range::len))));
        map_rows(x.with_cols(runs.iter().map(Range::len).sum()).into(), |i, y| {
            for (run, place) in runs.iter().zip(&places) {
                y[place.clone()].copy_from_slice(&x.row(i)[run.clone()]);
            }
        })
    }

    fn select_columns_backward(
        &self,
        dy: &Array,
        runs: &[Range<usize>],
        len: usize,
    ) -> Result<Array> {
        let (dy, places) = (dy.buffer(), Vec::from_iter(end_to_end(runs.iter().map(Range::len))));
        map_rows(dy.with_cols(len).into(), |i, dx| {
            dx.fill(0.0);
            for (run, place) in runs.iter().zip(&places) {
                vector::add_scaled(&mut dx[run.clone()], 1.0, &dy.row(i)[place.clone()]);
            }
        })
    }

    fn split_heads(&self, x: &Array, cols: Range<usize>, head_dim: usize) -> Result<Array> {
        let (x, count) = (x.buffer(), cols.len() / head_dim);
        map_rows(self.0.take(x.rows() * count, head_dim).into(), |i, head| {
            head.copy_from_slice(&x.row(i / count)[cols.start + i % count * head_dim..][..head_dim])
        })
    }

    fn merge_heads(&self, x: Array, cols: Range<usize>, heads: &Array) -> Result<Array> {
        let (heads, width) = (heads.buffer(), cols.len());
        map_rows(x, |i, row| row[cols.clone()].copy_from_slice(&heads[i * width..][..width]))
    }

    fn unfold(&self, x: &Array, unfold: &Unfold) -> Result<Array> {
        let (x, kernel_size) = (x.buffer(), unfold.kernel_size);
        map_rows(self.0.zeros(x.rows(), x.cols() * kernel_size).into(), |i, y| {
            for at in 0..kernel_size {
                let Some(other) = unfold.neighbour(i, at) else { continue };
                let y = y[at..].iter_mut().step_by(kernel_size);
                y.zip(x.row(other)).for_each(|(y, x)| *y = *x);
            }
        })
    }

    fn unfold_backward(&self, dy: &Array, unfold: &Unfold) -> Result<Array> {
        let (dy, kernel_size) = (dy.buffer(), unfold.kernel_size);
        map_rows(self.0.zeros(dy.rows(), dy.cols() / kernel_size).into(), |i, dx| {
            for at in 0..kernel_size {
                let Some(other) = unfold.neighbour(i, kernel_size - 1 - at) else { continue };
                let dy = dy.row(other)[at..].iter().step_by(kernel_size);
                dx.iter_mut().zip(dy).for_each(|(dx, dy)| *dx += dy);
            }
        })
    }

    fn dropout(&self, x: Array, mask: &Mask) -> Result<Array> {
        Ok(dropout(x.into_buffer(), mask).into())
    }

    fn rope(&self, x: Array, rope: &Arc<Rope>, sign: f32) -> Result<Array> {
        let (values, width, head_dim) = (rope.angles.values(), rope.angles.width(), rope.head_dim);
        map_rows(x, |i, row| {
            let (cos, sin) = values[i * width..][..width].split_at(width / 2);
            vector::rotate(&mut row[..rope.num_heads * head_dim], head_dim, cos, sin, sign);
        })
    }

    fn activation(&self, x: &Array, Activation { function, gated }: Activation) -> Result<Array> {
        Ok(activation::forward(function, gated, x.buffer()).into())
    }

    fn activation_backward(&self, of: PointwiseBackward<'_>, how: Activation) -> Result<Array> {
        let mut dx = of.x.into_buffer();
        activation::backward(how.function, &mut dx, of.dy.buffer());
        Ok(dx.into())
    }

    fn clamped_swiglu(&self, x: &Array, how: ClampedSwiglu) -> Result<Array> {
        Ok(how.forward(x.buffer()).into())
    }

    fn clamped_swiglu_backward(&self, x: Array, dy: &Array, how: ClampedSwiglu) -> Result<Array> {
        let mut dx = x.into_buffer();
        how.backward(&mut dx, dy.buffer());
        Ok(dx.into())
    }

    fn norm(&self, x: &Array, norm: &Normalize) -> Result<Array> {
        let norm = norm.with_gain()?;
        let bias = norm.bias.as_ref().map(Floats::of);
        Ok(norm.normalizer.forward(x.buffer(), &Floats::of(&norm.weight), bias.as_deref()).into())
    }

    fn add_and_norm(&self, x: Array, y: &Array, norm: &Normalize) -> Result<[Array; 2]> {
        let sum = self.add(x, y)?;
        self.norm(&sum, norm).map(|normalized| [sum, normalized])
    }

    fn norm_backward(
        &self,
        of: PointwiseBackward<'_>,
        skip: Option<&Array>,
        norm: &Normalize,
    ) -> Result<Array> {
        let norm = norm.with_gain()?;
        let weight = Floats::of(&norm.weight);
        let dx = norm.normalizer.backward(of.x.buffer(), &weight, of.dy.into_buffer()).into();
        if let Some(skip) = skip { self.add(dx, skip) } else { Ok(dx) }
    }

    fn norm_grad(&self, x: &Array, dy: &Array, norm: &Normalize, to: &mut Gradients) -> Result<()> {
        if norm.weight.track_op() {
            norm.normalizer.add_to_weight(x.buffer(), dy.buffer(), to.of(&norm.weight));
        }
        Ok(())
    }

    fn bias_grad(&self, dy: &Array, bias: Option<&Tensor>, to: &mut Gradients) -> Result<()> {
        add_to_bias(bias, dy.buffer().view(), to);
        Ok(())
    }

    fn dora(&self, x: Array, magnitude: &Magnitude, bias: Option<&Tensor>) -> Result<Array> {
        let (gains, bias) = (magnitude.gains(), bias.map(|bias| Floats::of(bias).to_vec()));
        map_rows(x, |_, y| {
            y.iter_mut().zip(&gains).for_each(|(y, gain)| *y *= gain);
            if let Some(bias) = &bias {
                vector::add_scaled(y, 1.0, bias);
            }
        })
    }

    fn dora_grad(&self, x: &Array, dy: &Array, of: &Magnitude, to: &mut Gradients) -> Result<()> {
        let (x, dy, mut sums) = (x.buffer(), dy.buffer(), vec![0.0; x.shape()[1]]);
        for i in 0..x.rows() {
            sums.iter_mut().zip(x.row(i)).zip(dy.row(i)).for_each(|((sum, x), dy)| *sum += x * dy);
        }
        sums.iter_mut().zip(Floats::of(of.lengths()?).iter()).for_each(|(sum, len)| *sum /= len);
        to.add_floats(of.values.id(), sums);
        Ok(())
    }

    fn linear(&self, x: &Array, layers: &[LinearLayer], _: bool) -> Result<(Array, Saved)> {
        let inner = linear::inner(x.buffer(), layers);
        Ok((linear::forward(x.buffer(), layers, &inner, self.1).into(), inner))
    }

    fn linear_saved(&self, x: &Array, layers: &[LinearLayer]) -> Result<Saved> {
        Ok(linear::inner(x.buffer(), layers))
    }

    fn linear_backward(&self, of: LinearBackward<'_>, to: &mut Gradients) -> Result<Option<Array>> {
        linear::backward(of, to, self.1)
    }

    fn embedding(&self, lookup: &Lookup) -> Result<(Array, Saved)> {
        Ok(embedding::forward(lookup, &self.0))
    }

    fn embedding_grad(&self, dy: &Array, of: &Lookup, u: Saved, to: &mut Gradients) -> Result<()> {
        embedding::backward(of, u.first().map(Array::buffer), dy.buffer(), to);
        Ok(())
    }

    fn attention(&self, x: &Array, call: &AttentionCall) -> Result<(Array, Saved)> {
        let (x, dropout) = (x.buffer(), attention_dropout(call));
        let AttentionCall { heads, sequences, caches, .. } = call;
        let new = |rows: &Range<usize>| x.view().block(rows.clone(), heads.key_values());
        let cached = caches.iter().zip(&**sequences);
        let cached = Vec::from_iter(cached.map(|(cache, rows)| cache.push_floats(new(rows))));
        let cols = heads.key_values().len();
        let pasts = Vec::from_iter(cached.iter().map(|all| View::new(all, all.len() / cols, cols)));
        Ok((heads.forward(x, sequences, &pasts, &dropout, extras(call)).into(), Saved::new()))
    }

    fn attention_backward(&self, x: Array, dy: &Array, call: &AttentionCall, _: Saved) -> WithGrad {
        let (mut dx, dy) = (x.into_buffer(), dy.buffer());
        let (extras, dropout) = (extras(call), attention_dropout(call));
        let trained = extras.relative.filter(|_| call.needs_dtable);
        let mut dtable = trained.map(|of| self.0.zeros(of.table.rows(), of.table.cols()));
        call.heads.backward(&mut dx, &call.sequences, dy, &dropout, extras, dtable.as_mut());
        Ok((dx.into(), dtable.map(Array::from)))
    }

    fn causal_conv(&self, x: &Array, call: &CausalConv) -> Result<Array> {
        Ok(convolution::forward(x.buffer(), call).into())
    }

    fn causal_conv_backward(&self, dy: &Array, call: &CausalConv) -> Result<Array> {
        Ok(convolution::backward(dy.buffer(), call).into())
    }

    fn delta_rule(&self, x: &Array, call: &DeltaRule) -> Result<Array> {
        let mut states = Vec::from_iter(call.states.iter().map(|state| state.floats.lock()));
        let states = states.iter_mut().map(|state| &mut **state).collect();
        Ok(call.heads.forward(x.buffer(), &call.sequences, states).into())
    }

    fn delta_rule_backward(&self, x: Array, dy: &Array, call: &DeltaRule) -> Result<Array> {
        let mut dx = x.into_buffer();
        call.heads.backward(&mut dx, &call.sequences, dy.buffer());
        Ok(dx.into())
    }

    /// Each row of logits turns into its gradient on the way.
    fn cross_entropy(&self, logits: Array, (all, range): Targets<'_>, grad: bool) -> WithGrad {
        let (cols, mut logits) = (logits.shape()[1], logits.into_buffer());
        let score = |(row, &target): (&mut [f32], &u32)| {
            let target = target as usize;
            let (logit, is_right) = (row[target], vector::argmax(row) == target);
            let (largest, sum) = vector::softmax(row, 1.0);
            row[target] -= 1.0;
            [largest - logit + sum.ln() as f32, f32::from(is_right)]
        };
        let rows = (1_usize << 14).div_ceil(cols);
        let tasks = logits.chunks_mut(rows * cols).zip(all[range].chunks(rows));
        let scores = parallel::map(tasks, |(logits, targets)| {
            Vec::from_iter(logits.chunks_mut(cols).zip(targets).flat_map(score))
        });
        // They outlive the logits, so in the same arena they could keep the next ones from fitting.
        let scores = Pool::default().copy(View::new(&scores.concat(), logits.rows(), 2));
        Ok((scores.into(), grad.then(|| logits.into())))
    }

    fn add_grads(&self, from: Gradients, factor: &Array, to: &mut Gradients) -> Result<()> {
        for (id, mut part) in from.floats {
            if factor.buffer()[0] != 1.0 {
                vector::scale(&mut part, factor.buffer()[0]);
            }
            to.add_floats(id, part);
        }
        Ok(())
    }
}
