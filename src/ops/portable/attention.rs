//! Attention, in one piece where the engine can, and otherwise a [tile](super::tiles) at a time.
//! The backward pass makes the scores again.

use std::ops::Range;
use std::sync::Arc;

use candle_core::DType::F32;
use candle_core::{Result, Tensor};

use super::tiles::{Group, Tile, Tiling};
use super::{Context, Held, Outcome, Portable, backward, through};
use crate::device::{Attending, Draw, Softmax, add_at, differentiate};
use crate::kernels::attention::Heads;
use crate::kernels::random::key_of;
use crate::kernels::relative::Distances;
use crate::ops::Attention;

/// One call's inputs.
struct Call {
    op: Arc<Attention>,
    tiling: Arc<Tiling>,
    /// Both have one head per row. They differ only with a cache.
    x: Tensor,
    keys_and_values: Tensor,
    table: Option<Tensor>,
    dropout: Option<Draw>,
    on: Context,
}

/// `[queries, keys, values]` of a tile, each `[matrices, rows, head size]`.
type Parts = [Tensor; 3];

impl Call {
    fn pick(&self, from: &Tensor, indices: &Tensor, group: &Group) -> Result<Tensor> {
        from.index_select(indices, 0)?.reshape((group.matrices, (), self.op.heads.size))
    }

    fn for_tiles(
        &self,
        group: &Group,
        mut work: impl FnMut(&Tile, Parts) -> Result<()>,
    ) -> Result<()> {
        let [keys, values] =
            [&group.keys, &group.values].map(|all| self.pick(&self.keys_and_values, all, group));
        let (keys, values) = (keys?, values?);
        group.tiles.iter().try_for_each(|tile| {
            let seen =
                |all: &Tensor| all.narrow(1, tile.positions[1].start, tile.positions[1].len());
            work(tile, [self.pick(&self.x, &tile.inputs, group)?, seen(&keys)?, seen(&values)?])
        })
    }

    /// One row for each query.
    fn scores(&self, tile: &Tile, [q, k, _]: &Parts) -> Result<Tensor> {
        let mut scores = self.on.engine().batched(q, &k.t()?, F32)?;
        if let Some(table) = &self.table {
            let inputs = [q, k, table].map(|input| input.to_dtype(F32));
            scores = (scores
                + self.relative(tile, &inputs.into_iter().collect::<Result<Vec<_>>>()?)?)?;
        }
        scores.flatten_to(1)
    }

    /// What the distances add to the scores, from `[queries, keys, table]`. No heads share keys.
    fn relative(&self, tile: &Tile, inputs: &[Tensor]) -> Result<Tensor> {
        let distances = &self.op.positions.as_ref().expect("the table is theirs").distances;
        let [queries, keys] = tile.positions.clone();
        let rows = self.on.once(distances, key_of(&format!("{:?}", tile.positions)), || {
            let Distances { rows, .. } = &**distances;
            let row =
                |i: usize, j| rows[(rows.len() / 2 + i).saturating_sub(j).min(rows.len() - 1)];
            let all = queries.clone().flat_map(|i| keys.clone().map(move |j| row(i, j)));
            self.on.indices(&Vec::from_iter(all))?.reshape((1, queries.len(), keys.len()))
        })?;
        let (heads, table) = (self.op.heads, &inputs[2]);
        let term = |tokens: &Tensor, cols: Range<usize>, rows: Tensor| {
            let (count, len) = (tokens.dim(0)?, table.dim(0)?);
            let vectors =
                table.narrow(1, cols.start, heads.width())?.reshape((len, (), heads.size))?;
            let vectors = vectors.permute((1, 2, 0))?.broadcast_left(count / heads.queries)?;
            let products =
                tokens.contiguous()?.matmul(&vectors.reshape((count, heads.size, len))?)?;
            products
                .gather(&rows.broadcast_as((count, rows.dim(1)?, rows.dim(2)?))?.contiguous()?, 2)
        };
        let mut sum =
            Tensor::zeros((inputs[0].dim(0)?, queries.len(), keys.len()), F32, table.device())?;
        let [of_queries, of_keys] = distances.columns(0, heads.size, heads.width());
        if let Some(cols) = of_queries {
            sum = (sum + term(&inputs[1], cols, rows.t()?)?.t()?)?;
        }
        of_keys
            .into_iter()
            .try_fold(sum, |sum, cols| sum + term(&inputs[0], cols, (*rows).clone())?)
    }

    fn softmax<'a>(&'a self, tile: &'a Tile) -> Softmax<'a> {
        Softmax {
            queries: &tile.queries,
            scale: self.op.heads.scale,
            dropout: self.dropout.as_ref(),
        }
    }

    /// The heads of all `parts`, in the `order` of a matrix with one row per token.
    fn join(&self, parts: &[Tensor], order: &Tensor) -> Result<Tensor> {
        let parts = parts.iter().map(|part| self.on.narrowed(part)?.flatten_to(1));
        let all = Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?;
        all.index_select(order, 0)?
            .reshape((self.op.sequences.last().map_or(0, |rows| rows.end), ()))
    }

    fn forward(&self) -> Result<Tensor> {
        let (engine, dtype, mut outputs) = (self.on.engine(), self.on.dtype(), Vec::new());
        for group in &self.tiling.groups {
            self.for_tiles(group, |tile, parts| {
                let weights =
                    engine.softmax(&self.scores(tile, &parts)?, self.softmax(tile), dtype)?;
                let weights = weights.reshape((group.matrices, (), weights.dim(1)?))?;
                outputs.push(engine.batched(&weights, &parts[2], dtype)?);
                Ok(())
            })?;
        }
        self.join(&outputs, &self.tiling.outputs)
    }

    /// The gradients of the input and of the table.
    fn backward(&self, dy: &Tensor) -> Result<(Tensor, Option<Tensor>)> {
        let (engine, dtype) = (self.on.engine(), self.on.dtype());
        let dy = self.on.narrowed(dy)?.reshape(((), self.op.heads.size))?;
        let (mut all, mut dtable) = (Vec::new(), None::<Tensor>);
        for group in &self.tiling.groups {
            let wide = if group.tiles.len() > 1 || self.table.is_some() { F32 } else { dtype };
            let zeros = || {
                Tensor::zeros((group.matrices, group.len, self.op.heads.size), wide, dy.device())
            };
            let (dk, dv) = (zeros()?, zeros()?);
            self.for_tiles(group, |tile, parts| {
                let ([q, k, v], dy) = (&parts, self.pick(&dy, &tile.outputs, group)?);
                let [weights, dscores] = {
                    let dweights = engine.batched(&dy, &v.t()?, F32)?.flatten_to(1)?;
                    engine.softmax_back(
                        &self.scores(tile, &parts)?,
                        self.softmax(tile),
                        &dweights,
                        dtype,
                    )?
                }
                .map(|rows| rows.reshape((group.matrices, (), tile.positions[1].len())));
                let (first, dscores) = (tile.positions[1].start, dscores?);
                engine.add_batched(&dv, first, &weights?.t()?, &dy)?;
                engine.add_batched(&dk, first, &dscores.t()?, q)?;
                let mut dq = engine.batched(&dscores, k, wide)?;
                if let Some(table) = &self.table {
                    let inputs = [q.clone(), k.clone(), table.clone()];
                    let more =
                        differentiate(&inputs, &dscores, |inputs| self.relative(tile, inputs))?;
                    dq = (dq + &more[0])?;
                    add_at(&dk, first, &more[1])?;
                    dtable =
                        Some(dtable.take().map_or(Ok(more[2].clone()), |sum| &more[2] + &sum)?);
                }
                all.push(self.on.narrowed(&dq)?);
                Ok(())
            })?;
            all.extend([dk, dv]);
        }
        Ok((self.join(&all, &self.tiling.gradients)?, dtable))
    }
}

impl Portable for Attention {
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, on: &Context) -> Result<Outcome> {
        let table = self
            .positions
            .as_ref()
            .map(|positions| positions.table.clone().portable(x.clone(), false, on));
        let (table, table_step) =
            table.transpose()?.map_or((None, None), |(table, step)| (Some(table.tensor), step));
        let (heads @ Heads { size, .. }, x) = (self.heads, on.narrowed(&x.tensor)?);
        let new = heads.key_values();
        let cached = self
            .cache
            .as_ref()
            .map(|cache| cache.extend_placed(&x.narrow(1, new.start, new.len())?));
        let cached = cached.transpose()?;
        let dropout = self.dropout.as_ref().map(|mask| mask.draw(on)).transpose()?;
        if let Some(kernels) = on.engine().attention(size, on.dtype()).filter(|_| table.is_none()) {
            let blocks =
                on.once(&self.sequences, 0, || kernels.blocks(&self.sequences, x.device()))?;
            let call = Attending { heads, x, cached, blocks: (*blocks).clone(), dropout };
            let (out, on) = (kernels.forward(&call)?, on.clone());
            let y = out.y.clone();
            let dx = move |dy| {
                let kernels = on.engine().attention(size, on.dtype()).expect("they have just run");
                kernels.backward(&call, &out, &on.narrowed(&dy)?)
            };
            return Ok((y.into(), through(needs_dx, dx)));
        }
        let past = cached.as_ref().map(|all| all.dims()[0] - x.dims()[0]);
        let variant = key_of(&format!("{heads:?} {past:?}"));
        let call = Call {
            tiling: on
                .once(&self.sequences, variant, || Tiling::new(heads, &self.sequences, past, on))?,
            keys_and_values: cached.as_ref().unwrap_or(&x).reshape(((), size))?,
            x: x.reshape(((), size))?,
            table,
            dropout,
            on: on.clone(),
            op: self,
        };
        let y = call.forward()?;
        let step = backward(needs_dx || table_step.is_some(), move |dy, gradients| {
            let (dx, dtable) = call.backward(&dy)?;
            if let Some((step, dtable)) = table_step.zip(dtable) {
                step(dtable, gradients)?;
            }
            Ok(needs_dx.then_some(dx))
        });
        Ok((y.into(), step))
    }
}
