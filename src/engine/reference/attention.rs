//! Attention, in one piece where there are kernels for that, and otherwise a [tile](super::tiles)
//! at a time.

use std::ops::Range;
use std::sync::Arc;

use candle_core::DType::F32;
use candle_core::{Result, Tensor};

use super::Tensors;
use super::formulas::{add_at, differentiate};
use super::tiles::{Group, Tile, Tiling};
use crate::engine::Array;
use crate::engine::args::{AttentionCall, Saved};
use crate::engine::kernels::attention::{DistanceBias, Heads};
use crate::engine::kernels::random::key_of;
use crate::engine::kernels::relative::Distances;
use crate::engine::primitives::{DeviceMask, FlashAttention, FlashInputs, Softmax, WithGrad};

/// One call's inputs.
struct Tiled<'a> {
    call: &'a AttentionCall,
    heads: Heads,
    tiling: Arc<Tiling>,
    tokens: usize,
    /// Both have one head per row. They differ only with a cache.
    x: Tensor,
    keys_and_values: Tensor,
    table: Option<&'a Tensor>,
    dropout: Option<DeviceMask>,
    on: &'a Tensors,
}

/// `[queries, keys, values]` of a tile, each `[matrices, rows, head_dim]`.
type Parts = [Tensor; 3];

impl Tiled<'_> {
    fn pick(&self, from: &Tensor, indices: &Tensor, group: &Group) -> Result<Tensor> {
        from.index_select(indices, 0)?.reshape((group.matrices, (), self.heads.head_dim))
    }

    /// Each tile of the group, with its parts when it is reached.
    fn tiles<'g>(
        &self,
        group: &'g Group,
    ) -> Result<impl Iterator<Item = Result<(&'g Tile, Parts)>>> {
        let keys = self.pick(&self.keys_and_values, &group.keys, group)?;
        let values = self.pick(&self.keys_and_values, &group.values, group)?;
        Ok(group.tiles.iter().map(move |tile @ Tile { positions: [_, seen], .. }| {
            let [k, v] = [&keys, &values].map(|all| all.narrow(1, seen.start, seen.len()));
            Ok((tile, [self.pick(&self.x, &tile.inputs, group)?, k?, v?]))
        }))
    }

    /// One row for each query.
    fn scores(&self, tile: &Tile, [q, k, _]: &Parts) -> Result<Tensor> {
        let mut scores = self.on.primitives().batched(q, &k.t()?, F32)?;
        if let Some(bias) = &self.call.bias {
            let bias = self.biases(tile, bias)?;
            let by_sequence = scores.reshape(((), bias.dim(1)?))?;
            scores = by_sequence.broadcast_add(&bias)?.reshape(scores.shape())?;
        }
        let Some(table) = self.table else { return scores.flatten_to(1) };
        let inputs = [q.to_dtype(F32)?, k.to_dtype(F32)?, table.to_dtype(F32)?];
        (scores + self.relative(tile, &inputs)?)?.flatten_to(1)
    }

    /// One row, with those of all heads of a sequence.
    fn biases(&self, tile: &Tile, bias: &Arc<DistanceBias>) -> Result<Tensor> {
        self.on.once(bias, key_of(&format!("{:?}", tile.positions)), || {
            let [queries, keys] = &tile.positions;
            let rows =
                (0..self.heads.num_heads).flat_map(|head| queries.clone().map(move |i| (head, i)));
            let all = rows.flat_map(|(head, i)| keys.clone().map(move |j| bias.at(head, i, j)));
            Tensor::from_iter(all, self.x.device())?.unsqueeze(0)
        })
    }

    /// What the distances add to the scores, from `[queries, keys, table]`. No heads share keys.
    fn relative(&self, tile: &Tile, inputs: &[Tensor]) -> Result<Tensor> {
        let distances = &self.call.relative.as_ref().expect("the table is theirs").1;
        let [queries, keys] = tile.positions.clone();
        let rows = self.on.once(distances, key_of(&format!("{:?}", tile.positions)), || {
            let Distances { rows, .. } = &**distances;
            let row =
                |i: usize, j| rows[(rows.len() / 2 + i).saturating_sub(j).min(rows.len() - 1)];
            let all = queries.clone().flat_map(|i| keys.clone().map(move |j| row(i, j)));
            self.on.indices(&Vec::from_iter(all))?.reshape((1, queries.len(), keys.len()))
        })?;
        let (table, width, head_dim) = (&inputs[2], self.heads.width(), self.heads.head_dim);
        let (count, len) = (inputs[0].dim(0)?, table.dim(0)?);
        let term = |tokens: &Tensor, cols: Range<usize>, rows: Tensor| {
            let vectors = table.narrow(1, cols.start, width)?.reshape((len, (), head_dim))?;
            let vectors =
                vectors.permute((1, 2, 0))?.broadcast_left(count / self.heads.num_heads)?;
            let products =
                tokens.contiguous()?.matmul(&vectors.reshape((count, head_dim, len))?)?;
            let rows = rows.broadcast_as((count, rows.dim(1)?, rows.dim(2)?))?;
            products.gather(&rows.contiguous()?, 2)
        };
        let mut sum = Tensor::zeros((count, queries.len(), keys.len()), F32, table.device())?;
        let [of_queries, of_keys] = distances.columns(0, head_dim, width);
        if let Some(cols) = of_queries {
            sum = (sum + term(&inputs[1], cols, rows.t()?)?.t()?)?;
        }
        let Some(cols) = of_keys else { return Ok(sum) };
        sum + term(&inputs[0], cols, rows)?
    }

    /// The weights, and given their gradient, that of the scores.
    fn softmax(&self, tile: &Tile, parts: &Parts, dweights: Option<&Tensor>) -> WithGrad {
        let (scale, dropout, sinks) = (self.heads.scale, self.dropout.as_ref(), &*self.call.sinks);
        let how = Softmax { queries: &tile.queries, scale, dropout, sinks, dtype: self.on.dtype };
        let primitives = if sinks.is_empty() { self.on.primitives() } else { &self.on.formulas };
        let (mut scores, cap) =
            (self.scores(tile, parts)?, self.heads.unscaled_cap().map(f64::from));
        if let Some(cap) = cap {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        let (weights, mut dscores) = primitives.softmax(&scores, dweights, how)?;
        if let (Some(cap), Some(capped)) = (cap, &dscores) {
            let slopes = (scores / cap)?.sqr()?.affine(-1.0, 1.0)?;
            dscores = Some((capped.to_dtype(F32)? * slopes)?.to_dtype(capped.dtype())?);
        }
        let shape = (parts[0].dim(0)?, (), weights.dim(1)?);
        Ok((weights.reshape(shape)?, dscores.map(|rows| rows.reshape(shape)).transpose()?))
    }

    /// The heads of all `parts`, in the `order` of a matrix with one row per token.
    fn join(&self, parts: &[Tensor], order: &Tensor) -> Result<Tensor> {
        let parts = parts.iter().map(|part| self.on.cast(part)?.flatten_to(1));
        let all = Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?;
        all.index_select(order, 0)?.reshape((self.tokens, ()))
    }

    fn forward(&self) -> Result<Tensor> {
        let mut outputs = Vec::new();
        for group in &self.tiling.groups {
            for tile in self.tiles(group)? {
                let (tile, parts) = tile?;
                let (weights, _) = self.softmax(tile, &parts, None)?;
                outputs.push(self.on.primitives().batched(&weights, &parts[2], self.on.dtype)?);
            }
        }
        self.join(&outputs, &self.tiling.outputs)
    }

    fn backward(&self, dy: &Tensor) -> WithGrad {
        let (primitives, dtype, head_dim) =
            (self.on.primitives(), self.on.dtype, self.heads.head_dim);
        let dy = dy.reshape(((), head_dim))?;
        let (mut all, mut dtable) = (Vec::new(), None::<Tensor>);
        for group in &self.tiling.groups {
            let wide = if group.tiles.len() > 1 || self.table.is_some() { F32 } else { dtype };
            let zeros = || Tensor::zeros((group.matrices, group.len, head_dim), wide, dy.device());
            let (dk, dv) = (zeros()?, zeros()?);
            for tile in self.tiles(group)? {
                let (tile, parts) = tile?;
                let ([q, k, v], dy) = (&parts, self.pick(&dy, &tile.outputs, group)?);
                let dweights = primitives.batched(&dy, &v.t()?, F32)?.flatten_to(1)?;
                let (weights, dscores) = self.softmax(tile, &parts, Some(&dweights))?;
                drop(dweights);
                let (first, dscores) =
                    (tile.positions[1].start, dscores.expect("it was asked for"));
                primitives.add_batched(&dv, first, &weights.t()?, &dy)?;
                drop(weights);
                primitives.add_batched(&dk, first, &dscores.t()?, q)?;
                let mut dq = primitives.batched(&dscores, k, wide)?;
                if let Some(table) = self.table {
                    let inputs = [q.clone(), k.clone(), table.clone()];
                    let more = differentiate(&inputs, &dscores, |all| self.relative(tile, all))?;
                    dq = (dq + &more[0])?;
                    add_at(&dk, first, &more[1])?;
                    dtable = Some(dtable.map_or(Ok(more[2].clone()), |sum| &more[2] + &sum)?);
                }
                all.push(self.on.cast(&dq)?);
            }
            all.extend([dk, dv]);
        }
        Ok((self.join(&all, &self.tiling.gradients)?, dtable))
    }
}

/// The way that a call takes.
enum Route<'a> {
    Flash(&'a dyn FlashAttention, FlashInputs),
    Tiled(Tiled<'a>),
}

/// With `cached` keys and values, `x` is the newest tokens of one sequence.
fn route<'a>(
    on: &'a Tensors,
    x: Tensor,
    cached: Option<Tensor>,
    call: &'a AttentionCall,
) -> Result<Route<'a>> {
    let (heads, tokens) = (call.heads, x.dim(0)?);
    let whole = 0..tokens;
    let sequences = if cached.is_some() { std::slice::from_ref(&whole) } else { &call.sequences };
    let dropout = call.dropout.as_ref().map(|mask| on.mask(mask)).transpose()?;
    let table = call.relative.as_ref().map(|(table, _)| table.tensor());
    let flash = on.primitives().flash_attention(heads.head_dim, on.dtype);
    if let (Some(flash), None, None, None, []) =
        (flash, table, &call.bias, heads.softcap, &*call.sinks)
    {
        let blocks =
            on.once(&call.sequences, tokens as u64, || flash.blocks(sequences, x.device()))?;
        return Ok(Route::Flash(flash, FlashInputs { heads, x, cached, blocks, dropout }));
    }
    let past = cached.as_ref().map(|all| all.dims()[0] - tokens);
    let variant = key_of(&format!("{heads:?} {tokens} {past:?}"));
    let tiling = || Tiling::new(heads, sequences, past, on).map(Arc::new);
    let tiling = on.once(&call.sequences, variant, tiling)?;
    let keys_and_values = cached.as_ref().unwrap_or(&x).reshape(((), heads.head_dim))?;
    let x = x.reshape(((), heads.head_dim))?;
    Ok(Route::Tiled(Tiled { call, heads, tiling, tokens, x, keys_and_values, table, dropout, on }))
}

pub(super) fn forward(on: &Tensors, x: Tensor, call: &AttentionCall) -> Result<(Array, Saved)> {
    if call.caches.is_empty() {
        return attend(route(on, x, None, call)?);
    }
    let (cols, mut outputs) = (call.heads.key_values(), Vec::new());
    let new = x.narrow(1, cols.start, cols.len())?.contiguous()?;
    for (rows, cache) in call.sequences.iter().zip(&call.caches) {
        let [x, new] = [&x, &new].map(|all| all.narrow(0, rows.start, rows.len()));
        let (y, _) = attend(route(on, x?, Some(cache.push_tensor(&new?)?), call)?)?;
        outputs.push(y.into_tensor()?);
    }
    Ok((Tensor::cat(&outputs, 0)?.into(), Saved::new()))
}

fn attend(route: Route<'_>) -> Result<(Array, Saved)> {
    match route {
        Route::Tiled(tiled) => Ok((tiled.forward()?.into(), Saved::new())),
        Route::Flash(flash, inputs) => {
            let out = flash.forward(&inputs)?.map(Array::from);
            Ok((out[0].clone(), out.into()))
        }
    }
}

/// The gradients of the input and of the table.
pub(super) fn backward(
    on: &Tensors,
    [x, dy]: [Tensor; 2],
    call: &AttentionCall,
    y: Saved,
) -> WithGrad {
    match route(on, x, None, call)? {
        Route::Tiled(tiled) => tiled.backward(&dy),
        Route::Flash(flash, inputs) => {
            Ok((flash.backward(&inputs, [0, 1].map(|i| y[i].tensor()), &dy)?, None))
        }
    }
}
