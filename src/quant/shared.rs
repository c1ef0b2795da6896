//! A model as the quantizer sees it: its distinct matrices.

use std::sync::Arc;

use super::QuantConfig;
use crate::error::Result;
use crate::kernels::Matrix;
use crate::nn::{Kind, ModuleTree, Weight, for_each_weight};

/// A matrix, with the layers that use it. There are several if they are tied.
pub(crate) struct Shared {
    pub matrix: Arc<Matrix>,
    pub paths: Vec<String>,
    /// The kind of the first.
    pub kind: Kind,
    /// Whether one of them is an embedding, a head or a layer that is trained whole anyway, which
    /// are quantized only on request.
    pub is_end: bool,
}

/// The matrices that `of` picks from the model's layers, in their order.
pub(crate) fn matrices(
    model: &impl ModuleTree,
    of: impl Fn(&Weight) -> &Arc<Matrix>,
) -> Result<Vec<Shared>> {
    let (mut all, info) = (Vec::<Shared>::new(), model.info());
    for_each_weight(model, |path, weight| {
        let matrix = of(weight);
        let is_end = !matches!(weight.kind, Kind::Linear | Kind::Conv1D)
            || weight.is_new
            || info.is_head(path);
        match all.iter_mut().find(|shared| Arc::ptr_eq(&shared.matrix, matrix)) {
            Some(shared) => {
                shared.paths.push(path.into());
                shared.is_end |= is_end;
            }
            None => all.push(Shared {
                matrix: matrix.clone(),
                paths: vec![path.into()],
                kind: weight.kind,
                is_end,
            }),
        }
        Ok(())
    })?;
    Ok(all)
}

/// The configs that would turn the dense model into these matrices: one per method in use.
pub(crate) fn describe(all: &[Shared]) -> Vec<QuantConfig> {
    let mut configs = Vec::<QuantConfig>::new();
    for format in all.iter().filter_map(|shared| shared.matrix.format()) {
        match configs.iter_mut().find(|config| config.method() == format.method) {
            // Single layers may have kept plain scales.
            Some(config) => config.format.double |= format.double,
            None => configs.push(QuantConfig { format, ..QuantConfig::new(format.method) }),
        }
    }
    for config in &mut configs {
        for Shared { matrix, paths, is_end, .. } in all {
            let taken = matrix.format().is_some_and(|format| format.method == config.method());
            match (is_end, taken) {
                (true, true) => config.include.push(paths[0].clone()),
                (false, false) => config.skip.push(paths[0].clone()),
                _ => {}
            }
        }
    }
    configs
}
