//! How well a model's numbers follow those of the data. Each pair has the model's first.

/// It is NaN where either side is constant.
pub(crate) fn pearson(pairs: &[(f64, f64)]) -> f64 {
    let mean =
        |of: &dyn Fn(&(f64, f64)) -> f64| pairs.iter().map(of).sum::<f64>() / pairs.len() as f64;
    let (x, y) = (mean(&|it| it.0), mean(&|it| it.1));
    let spreads = mean(&|it| (it.0 - x).powi(2)) * mean(&|it| (it.1 - y).powi(2));
    mean(&|it| (it.0 - x) * (it.1 - y)) / spreads.sqrt()
}

pub(crate) fn spearman(pairs: &[(f64, f64)]) -> f64 {
    let (own, wanted): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
    pearson(&Vec::from_iter(ranks(&own).into_iter().zip(ranks(&wanted))))
}

/// Equal values share the mean of theirs.
fn ranks(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = |value: &f64| {
        sorted.partition_point(|it| it < value) + sorted.partition_point(|it| it <= value)
    };
    values.iter().map(|value| rank(value) as f64 / 2.0).collect()
}

/// The area under precision and recall, as scikit-learn has it, where the data has 0 and 1.
pub(crate) fn average_precision(pairs: &[(f64, f64)]) -> f64 {
    let mut sorted = pairs.to_vec();
    sorted.sort_by(|a, b| b.0.total_cmp(&a.0));
    let (mut seen, mut found, mut area) = (0, 0.0, 0.0);
    for tied in sorted.chunk_by(|a, b| a.0 == b.0) {
        let own: f64 = tied.iter().map(|it| it.1).sum();
        (seen, found) = (seen + tied.len(), found + own);
        area += own * found / seen as f64;
    }
    area / found
}

/// One over the place of the first relevant text, if there are also others. A tie counts against it.
pub(crate) fn reciprocal_rank(pairs: &[(f64, f64)]) -> Option<f64> {
    let (relevant, others): (Vec<&(f64, f64)>, Vec<_>) = pairs.iter().partition(|it| it.1 > 0.5);
    let best = relevant.iter().map(|it| it.0).reduce(f64::max).filter(|_| !others.is_empty())?;
    Some(1.0 / (1 + others.iter().filter(|it| it.0 >= best).count()) as f64)
}
