//! Makes one adapter of the weighted updates of several.

use std::collections::BTreeMap;

use candle_core::{Device, Tensor};
use faer::{Mat, MatRef};

use super::config::check_rank;
use super::{Plan, Start, attach, current};
use crate::engine::kernels::{parallel, spectrum};
use crate::error::{Result, ensure, error};
use crate::nn::{Kind, ModuleTree, Settings, Update, Weight, for_each_part, weights_by_index};

/// How [`Adapters::combine`](crate::adapter::Adapters::combine) makes one adapter of several.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Combination {
    /// The factors side by side. It is exact, and a layer's rank is the sum of its ranks.
    Concatenate,
    /// The best approximation of that with at most this rank.
    Svd(usize),
}

/// One of the adapters.
struct Source<'a> {
    name: &'a str,
    weight: f64,
    plan: Plan,
    /// One per parameter, with all that it holds but factors.
    rest: Vec<Start>,
    matrices: BTreeMap<usize, Weight>,
}

impl<'a> Source<'a> {
    fn new(name: &'a str, model: &impl ModuleTree, weight: f64) -> Result<Self> {
        let plan = current(model)?;
        ensure!(!plan.layers.is_empty(), Config, "`{name}` has no factors to combine");
        ensure!((weight as f32).is_finite(), Config, "the weight of `{name}` cannot be {weight}");
        ensure!(
            !plan.settings.dora,
            Config,
            "`{name}` uses DoRA, whose update is not of low rank, so it cannot be combined"
        );
        let mut matrices = weights_by_index(model)?;
        ensure!(
            matrices.values().all(|matrix| matrix.adapter.is_some() == matrix.active().is_some()),
            Config,
            "`{name}` is switched off; switch it on, or leave it out"
        );
        for matrix in matrices.values_mut() {
            *matrix = matrix.with_adapter_on_cpu()?;
        }
        let mut rest = Vec::new();
        for_each_part(model, |_, _, part| {
            let replacement = part.adapter().and_then(|adapter| adapter.replacement.clone());
            let mut start = Start { replacement, ..Start::default() };
            if let Some(var) = part.trained().filter(|_| plan.owns(rest.len())) {
                start.trained = Some(var.as_tensor().force_contiguous()?.detach());
            }
            rest.push(start);
            Ok(())
        })?;
        Ok(Self { name, weight, plan, rest, matrices })
    }

    /// The first tensor that it changes otherwise than by factors.
    fn beyond_factors(&self) -> Option<String> {
        let mut all = self.plan.parameters.iter();
        Some(all.find(|part| part.training.is_some() || part.replaced.is_some())?.name())
    }

    /// Of a matrix that has factors. `expert` counts only if it is that of experts.
    fn update(&self, index: usize, expert: usize) -> Result<Option<Update>> {
        let Some(weight) = self.matrices.get(&index) else { return Ok(None) };
        let own = weight.kind.is_experts().then(|| weight.expert(expert)).transpose()?;
        Ok(own.as_ref().unwrap_or(weight).lora().map(|lora| Update::new(lora, weight.kind)))
    }
}

/// Puts the combination on `base`, of which the sources are adapted clones. Returns the share of
/// the update's norm that was left out.
pub(crate) fn combine<M: ModuleTree>(
    base: &mut M,
    sources: &[(&str, &M, f64)],
    how: Combination,
) -> Result<f64> {
    if let Combination::Svd(rank) = how {
        check_rank(rank)?;
    }
    let sources = sources.iter().map(|&(name, model, weight)| Source::new(name, model, weight));
    let mut sources = sources.collect::<Result<Vec<_>>>()?;
    let leader = leader(&sources)?;
    let mut starts = std::mem::take(&mut sources[leader].rest);
    let mut plan = Plan { layers: Vec::new(), ..sources[leader].plan.clone() };

    let parts = parallel::map(0..starts.len(), |index| layer(&sources, index, how));
    let (mut lost, mut whole) = (0.0, 0.0);
    for ((parameter, start), part) in plan.parameters.iter().zip(&mut starts).zip(parts) {
        let Some(Combined { factors: [a, b], squares }) = part? else { continue };
        let rank = b.dims()[1];
        check_rank(rank)?;
        let layer = parameter
            .layer(rank, rank as f64)
            .filter(|layer| !parameter.is_whole() && layer.shapes() == [a.dims(), b.dims()]);
        plan.layers.push(layer.ok_or_else(|| clash(&parameter.path))?);
        start.factors = Some([a, b]);
        (lost, whole) = (lost + squares[0], whole + squares[1]);
    }
    let rank = plan.layers.iter().map(|layer| layer.rank).max().unwrap_or(1);
    plan.settings = Settings { rank, alpha: rank as f64, ..Settings::default() };
    attach(base, &plan, starts)?;
    Ok(if whole > 0.0 { (lost / whole).sqrt() } else { 0.0 })
}

/// The source whose trained tensors come along. These cannot be added up.
fn leader(sources: &[Source<'_>]) -> Result<usize> {
    ensure!(!sources.is_empty(), Config, "there are no adapters to combine");
    let mut holders = sources.iter().enumerate();
    let mut next = || holders.find_map(|(at, source)| Some((at, source, source.beyond_factors()?)));
    let Some((index, Source { name, weight, .. }, tensor)) = next() else { return Ok(0) };
    if let Some((_, other, its)) = next() {
        return Err(error!(
            Config,
            "only one adapter of a combination may hold more than factors, but `{name}` holds `{tensor}` and `{}` holds `{its}`",
            other.name
        ));
    }
    ensure!(
        *weight == 1.0,
        Config,
        "`{name}` holds `{tensor}`, which comes along as it is, so its weight must be 1, not {weight}"
    );
    Ok(index)
}

fn clash(path: &str) -> crate::Error {
    error!(Config, "one adapter has factors on `{path}`, which another trains fully or resizes")
}

struct Combined {
    /// `[A, B]`, for a scale of 1.
    factors: [Tensor; 2],
    /// What an approximation leaves out of the update, and the whole.
    squares: [f64; 2],
}

/// Each expert is combined by itself.
fn layer(sources: &[Source<'_>], index: usize, how: Combination) -> Result<Option<Combined>> {
    let count = sources[0].plan.parameters[index].kind.map_or(1, Kind::count);
    let parts = (0..count).map(|expert| matrix(sources, [index, expert], how));
    let Some(parts) = parts.collect::<Result<Option<Vec<_>>>>()? else { return Ok(None) };
    let [a, b] =
        [0, 1].map(|at| Tensor::cat(&Vec::from_iter(parts.iter().map(|it| &it.factors[at])), 0));
    let squares = [0, 1].map(|at| parts.iter().map(|part| part.squares[at]).sum());
    Ok(Some(Combined { factors: [a?, b?], squares }))
}

fn matrix(
    sources: &[Source<'_>],
    [index, expert]: [usize; 2],
    how: Combination,
) -> Result<Option<Combined>> {
    let path = &sources[0].plan.parameters[index].path;
    // A row of A and a column of B for each rank of each source.
    let (mut rows, mut columns) = (Vec::<Vec<f64>>::new(), Vec::<Vec<f64>>::new());
    for source in sources {
        let Some(Update { a, b, rank, .. }) = source.update(index, expert)? else { continue };
        rows.extend(a.chunks(a.len() / rank).map(|row| row.iter().map(|&v| v.into()).collect()));
        let column = |j| b.chunks(rank).map(|row| source.weight * f64::from(row[j])).collect();
        columns.extend((0..rank).map(column));
    }
    let Some((inputs, outputs)) = rows.first().map(|row| (row.len(), columns[0].len())) else {
        return Ok(None);
    };
    if rows.iter().zip(&columns).any(|(a, b)| (a.len(), b.len()) != (inputs, outputs)) {
        return Err(clash(path));
    }
    let mut a = Mat::from_fn(rows.len(), inputs, |i, j| rows[i][j]);
    let mut b = Mat::from_fn(outputs, rows.len(), |i, j| columns[j][i]);
    let mut squares = [0.0; 2];
    if let Combination::Svd(rank) = how {
        let noise = 1e-24 * a.squared_norm_l2() * b.squared_norm_l2();
        ([b, a], squares[0]) = spectrum::truncated(b.as_ref(), a.as_ref(), rank)
            .ok_or_else(|| error!(NonFinite, "the factors of `{path}` hold NaN or infinity"))?;
        squares[1] = squares[0] + b.squared_norm_l2();
        // Of updates that cancel, only rounding is left.
        if squares[1] <= noise {
            squares = [0.0; 2];
        }
    }
    Ok(Some(Combined { factors: [tensor(a.as_ref())?, tensor(b.as_ref())?], squares }))
}

fn tensor(matrix: MatRef<'_, f64>) -> Result<Tensor> {
    let (rows, cols) = matrix.shape();
    let values = (0..rows * cols).map(|at| matrix[(at / cols, at % cols)] as f32);
    Ok(Tensor::from_vec(values.collect(), (rows, cols), &Device::Cpu)?)
}
