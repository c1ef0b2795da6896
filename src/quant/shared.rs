//! A model as the quantizer sees it: its distinct matrices.

use std::sync::Arc;

use crate::engine::kernels::Matrix;
use crate::error::Result;
use crate::nn::{Kind, ModuleTree, Weight, for_each_weight};

/// A matrix, with the layers that use it. There are several if they are tied.
pub(crate) struct TiedMatrix {
    pub matrix: Arc<Matrix>,
    pub paths: Vec<String>,
    /// The kind of the first.
    pub kind: Kind,
    /// Whether one of them is an embedding, a head, a router or a layer that is trained whole anyway, which
    /// are quantized only on request.
    pub is_end: bool,
}

/// The matrices that `of` picks from the model's layers, in their order.
pub(crate) fn matrices(
    model: &impl ModuleTree,
    of: impl Fn(&Weight) -> &Arc<Matrix>,
) -> Result<Vec<TiedMatrix>> {
    let (mut all, info) = (Vec::<TiedMatrix>::new(), model.info());
    for_each_weight(model, |path, weight| {
        let matrix = of(weight);
        let is_end = !weight.kind.is_linear() || weight.is_new || info.is_head(path);
        match all.iter_mut().find(|shared| Arc::ptr_eq(&shared.matrix, matrix)) {
            Some(shared) => {
                shared.paths.push(path.into());
                shared.is_end |= is_end;
            }
            None => all.push(TiedMatrix {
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
