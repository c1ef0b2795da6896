//! Launches the kernels of `attention.cuh`.

use std::ops::Range;

use candle_core::DType::F32;
use candle_core::{Device, Result, Tensor};

use super::launch::Argument::{Float, Int};
use super::launch::{Driver, Grid, Kernels, dropout_arguments};
use crate::engine::kernels::attention::{AttnMask, Heads};
use crate::engine::primitives::{FlashAttention, FlashInputs};

/// As in attention.cuh.
const OWN: usize = 64;
const THREADS: usize = 128;
/// Further than any sequence is long, and safe to add to a position in 32 bits.
const FAR: usize = 1 << 29;

/// The kernels' size for heads of this one.
pub(super) fn padded_head_dim(head_dim: usize) -> Option<usize> {
    [64, 128].into_iter().find(|&padded| head_dim <= padded && head_dim.is_multiple_of(8))
}

/// `[queries, keys, values]`. The last two are the last columns of `others`.
fn split(heads: Heads, x: &Tensor, others: &Tensor) -> Result<[Tensor; 3]> {
    let width = heads.kv_width();
    let first = others.dim(1)? - 2 * width;
    let [keys, values] = [first, first + width].map(|first| others.narrow(1, first, width));
    Ok([x.narrow(1, 0, heads.width())?, keys?, values?])
}

impl<D: Driver> Kernels<D> {
    /// `back` is the output's gradient, and room for the input's.
    fn run_attention(
        &self,
        (name, count): (&str, usize),
        FlashInputs { heads, x, cached, blocks, dropout }: &FlashInputs,
        [y, logsumexp]: [&Tensor; 2],
        back: Option<[&Tensor; 2]>,
    ) -> Result<()> {
        let [q, k, v] = split(*heads, x, cached.as_ref().unwrap_or(x))?;
        let parts = back.map(|[_, dx]| split(*heads, dx, dx)).transpose()?;
        let mut views = Vec::from([&q, &k, &v, y, logsumexp, blocks].map(Some));
        views.extend([dropout.as_ref().map(|dropout| &dropout.row_keys), back.map(|[dy, _]| dy)]);
        views.extend(parts.as_ref().map_or([None; 3], |parts| parts.each_ref().map(Some)));
        let (behind, ahead) = match heads.attn_mask {
            AttnMask::Full => (FAR, FAR),
            AttnMask::Causal => (FAR, 0),
            AttnMask::Sliding(size) => (size.min(FAR) - 1, 0),
            AttnMask::Around(radius) => (radius.min(FAR), radius.min(FAR)),
        };
        let sizes = [heads.head_dim, k.dim(0)? - q.dim(0)?, behind, ahead].map(|n| Int(n as i64));
        let padded = padded_head_dim(heads.head_dim).expect("the engine has offered it");
        self.launch(
            &format!("attention_{name}_{padded}"),
            Grid::new(blocks.dim(0)? * count, THREADS)?,
            &views,
            sizes
                .into_iter()
                .chain([Float(heads.scale)])
                .chain(dropout_arguments(dropout.as_ref())),
        )
    }
}

impl<D: Driver> FlashAttention for Kernels<D> {
    fn blocks(&self, sequences: &[Range<usize>], device: &Device) -> Result<Tensor> {
        let mut blocks = Vec::from_iter(sequences.iter().flat_map(|rows| {
            (0..rows.len()).step_by(OWN).map(|first| [rows.start, rows.len(), first])
        }));
        blocks.sort_by_key(|&[.., first]| first);
        Tensor::from_iter(blocks.as_flattened().iter().map(|&n| n as u32), device)?.reshape(((), 3))
    }

    fn forward(&self, call @ FlashInputs { heads, x, .. }: &FlashInputs) -> Result<[Tensor; 2]> {
        let y = self.0.uninitialized((x.dim(0)?, heads.width()).into(), x.dtype())?;
        // The backward pass puts a number of its own beside each.
        let logsumexp = self.0.uninitialized((heads.num_heads, 2 * x.dim(0)?).into(), F32)?;
        self.run_attention(("forward", heads.num_heads), call, [&y, &logsumexp], None)?;
        Ok([y, logsumexp])
    }

    fn backward(&self, call: &FlashInputs, out: [&Tensor; 2], dy: &Tensor) -> Result<Tensor> {
        let (dx, heads) = (self.like(&call.x, dy.dtype())?, call.heads);
        for kernel in [("back_to_queries", heads.num_heads), ("back_to_keys", heads.num_kv_heads)] {
            self.run_attention(kernel, call, out, Some([dy, &dx]))?;
        }
        Ok(dx)
    }
}
