//! Where the trainer finds its gradients.

use std::sync::Arc;

use candle_core::{Result, Tensor, Var};
use parking_lot::Mutex;

use crate::engine::Gradients;

/// Takes the gradients of variables past candle, which would copy each one twice, and do so on a
/// thread pool of its own that knows neither our thread count nor a container's quota.
#[derive(Clone, Default)]
pub(crate) struct Collector(pub(super) Arc<Mutex<Gradients>>);

impl Collector {
    /// Adds the gradients of `loss`, whose pass had this collector, to the sums so far.
    pub fn backward<'a>(&self, loss: &Tensor, vars: impl Iterator<Item = &'a Var>) -> Result<()> {
        let mut store = loss.backward()?;
        for var in vars {
            if let Some(gradient) = store.remove(var) {
                self.0.lock().add_with(var, || Ok(gradient.detach()))?;
            }
        }
        Ok(())
    }

    pub fn take(&self, var: &Var) -> Result<Option<Tensor>> {
        self.0.lock().remove(var)
    }
}
