//! From hidden states to a sentence embedding, as the modules of sentence-transformers say.

use std::ops::Range;
use std::sync::Arc;

use candle_core::Tensor;

use super::body::Body;
use super::tokens::Tokens;
use crate::checkpoint::{AfterPooling, Dense, Modules, PoolingMode};
use crate::engine::Backend;
use crate::engine::kernels::activation::Function;
use crate::error::{Result, ensure};
use crate::ops::{
    Activation, AnyOp, Largest, LinearLayer, Operand, Projection, Rows, Scale, Unweighted,
    WeightedSum, chain, concat, projections,
};

/// The model as ops, whose last gives `then` of each sequence's embedding. `prompts` has the tokens
/// of each one's prompt, or is empty.
pub(super) fn stages(
    body: &Body,
    modules: &Modules,
    (tokens, prompts): (&Tokens<'_>, &[usize]),
    then: AnyOp,
) -> Result<Vec<AnyOp>> {
    let pooled = |(at, rows): (usize, &Range<usize>)| {
        let skipped = prompts.get(at).filter(|_| !modules.pools_prompt).unwrap_or(&0);
        (rows.start + skipped).min(rows.end - 1)..rows.end
    };
    let runs = Vec::from_iter(tokens.sequences.iter().enumerate().map(pooled));
    let mut rest = Vec::new();
    let mut width = modules.width * modules.pooling.len();
    for stage in &modules.stages {
        rest.push(match stage {
            AfterPooling::Dense(layer) => {
                width = layer.weight.rows();
                dense(layer, body.backend())?
            }
            // As PyTorch does, it divides by no less than 1e-12.
            AfterPooling::Normalize => Scale::after(
                Arc::new(Unweighted(1e-24 / width as f32)),
                (width as f32).sqrt().recip(),
            ),
        });
    }
    rest.push(then);
    if let [mode] = modules.pooling[..]
        && let Some(rows) = single_rows(mode, &runs)
    {
        return Ok(body.stages_for(tokens, rows, chain(rest)));
    }
    let modes = modules.pooling.iter().map(|&mode| pool(mode, tokens, &runs));
    let head = [concat(Vec::from_iter(modes))].into_iter().chain(rest);
    Ok(body.stages(tokens, &tokens.rows(), chain(head)))
}

pub(super) fn check(modules: &Modules, hidden_size: usize) -> Result<()> {
    ensure!(
        modules.width == hidden_size,
        Model,
        "the Pooling module is for {} values, but the model's hidden size is {hidden_size}",
        modules.width
    );
    Ok(())
}

/// The one row that a mode reads of each run, if it reads only one.
fn single_rows(mode: PoolingMode, runs: &[Range<usize>]) -> Option<Vec<u32>> {
    let row = |run: &Range<usize>| match mode {
        PoolingMode::Cls => Some(run.start as u32),
        PoolingMode::LastToken => Some(run.end as u32 - 1),
        _ => None,
    };
    runs.iter().map(row).collect()
}

/// `runs` are the rows of each sequence that count.
pub(super) fn pool(mode: PoolingMode, tokens: &Tokens<'_>, runs: &[Range<usize>]) -> AnyOp {
    if let Some(rows) = single_rows(mode, runs) {
        return Arc::new(Rows(rows));
    } else if mode == PoolingMode::Max {
        return Arc::new(Largest(runs.into()));
    }
    let mut weights = vec![0.0; tokens.len()];
    for run in runs {
        let own = |row: usize| match mode {
            PoolingMode::WeightedMean => tokens.positions[row] as f32 + 1.0,
            _ => 1.0,
        };
        let total: f32 = run.clone().map(own).sum();
        let total = if mode == PoolingMode::MeanSqrtLen { total.sqrt() } else { total };
        run.clone().for_each(|row| weights[row] = own(row) / total);
    }
    Arc::new(WeightedSum { sequences: tokens.sequences.clone(), weights })
}

fn dense(Dense { weight, bias, activation }: &Dense, backend: &Backend) -> Result<AnyOp> {
    let bias = bias.as_deref().map(|bias| Tensor::new(bias, backend.device())).transpose()?;
    let layer = LinearLayer { weight: Operand::Frozen(weight.clone()), bias, factors: None };
    let activation = (*activation != Function::Identity)
        .then(|| Arc::new(Activation { function: *activation, gated: false }) as AnyOp);
    Ok(chain([projections(vec![Projection { layer, probe: None }])].into_iter().chain(activation)))
}
