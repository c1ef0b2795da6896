//! What others have made of a value, kept for as long as that value.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Copies(Mutex<Vec<Arc<dyn Any + Send + Sync>>>);

impl Copies {
    /// The copy that `fits`, which is made if there is none.
    pub fn get<T: Any + Send + Sync, E>(
        &self,
        fits: impl Fn(&T) -> bool,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<Arc<T>, E> {
        let fitting = |copy: &Arc<dyn Any + Send + Sync>| {
            copy.clone().downcast().ok().filter(|copy| fits(copy))
        };
        if let Some(known) = self.0.lock().iter().find_map(fitting) {
            return Ok(known);
        }
        // The lock is not held meanwhile, since a thread of the pool that waits may come back here.
        let made = Arc::new(make()?);
        self.0.lock().push(made.clone());
        Ok(made)
    }
}
