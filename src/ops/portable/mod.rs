//! The ops on candle's tensors, for any device.
//!
//! These forms have backward passes of their own, like the fused ones: a frozen weight gets no
//! gradient, and what is large and cheap is computed again. Their arithmetic is an [`Engine`]'s.

mod attention;
mod compose;
mod linear;
mod lookup;
mod loss;
mod rowwise;
mod tiles;

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{DType, Result, Tensor};

use super::Gradients;
use crate::device::{Backend, Engine, Sum, Term, differentiate};

pub(crate) trait Portable {
    /// As [`Op::fused`](super::Op::fused).
    fn portable(self: Arc<Self>, x: Held, needs_dx: bool, on: &Context) -> Result<Outcome>;

    /// The backward pass alone, where the output is not needed.
    fn portable_backward(
        self: Arc<Self>,
        x: Held,
        needs_dx: bool,
        on: &Context,
    ) -> Result<Option<Backward>> {
        Ok(self.portable(x, needs_dx, on)?.1)
    }
}

pub(crate) type Outcome = (Held, Option<Backward>);

/// As [`super::Backward`].
pub(crate) type Backward = Box<dyn FnOnce(Tensor, &mut Gradients) -> Result<Option<Tensor>> + Send>;

fn backward(
    is_needed: bool,
    step: impl FnOnce(Tensor, &mut Gradients) -> Result<Option<Tensor>> + Send + 'static,
) -> Option<Backward> {
    is_needed.then(|| Box::new(step) as Backward)
}

/// The backward pass of an op with nothing to train.
fn through(
    needs_dx: bool,
    dx: impl FnOnce(Tensor) -> Result<Tensor> + Send + 'static,
) -> Option<Backward> {
    backward(needs_dx, |dy, _| dx(dy).map(Some))
}

type Kept = Arc<dyn Fn() -> Result<Tensor> + Send + Sync>;

/// A contiguous activation that no graph tracks.
#[derive(Clone)]
pub(crate) struct Held {
    pub tensor: Tensor,
    remake: Option<Kept>,
}

impl Held {
    /// One that is cheaper to compute again than to store. `make` gets the tensor of `x`.
    fn cheap(
        x: Self,
        make: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<(Self, Kept)> {
        let (tensor, x) = (make(&x.tensor)?, x.keep());
        let input = x.clone();
        Ok((Self { tensor, remake: Some(Arc::new(move || make(&input()?))) }, x))
    }

    /// For a backward pass that needs it.
    fn keep(self) -> Kept {
        self.remake.unwrap_or_else(|| Arc::new(move || Ok(self.tensor.clone())))
    }
}

impl From<Tensor> for Held {
    fn from(tensor: Tensor) -> Self {
        Self { tensor, remake: None }
    }
}

type Shared = Arc<dyn Any + Send + Sync>;
/// By an owner's address, a variant and a type: the owner, so that its address stays its own, and
/// what was made.
type Memo = HashMap<(usize, u64, TypeId), (Shared, Shared)>;

/// What the ops of one call share.
#[derive(Clone)]
pub(crate) struct Context {
    backend: Backend,
    /// The type of linear layers' outputs.
    output: DType,
    memo: Arc<Mutex<Memo>>,
}

impl Context {
    pub fn new(backend: &Backend) -> Self {
        Self { backend: backend.clone(), output: backend.dtype(), memo: Arc::default() }
    }

    fn precise(&self) -> Self {
        Self { output: DType::F32, ..self.clone() }
    }

    fn engine(&self) -> &dyn Engine {
        self.backend.engine()
    }

    fn dtype(&self) -> DType {
        self.backend.dtype()
    }

    /// In the type that products take, and out of any graph.
    fn narrowed(&self, tensor: &Tensor) -> Result<Tensor> {
        tensor.detach().to_dtype(self.dtype())
    }

    fn indices(&self, indices: &[u32]) -> Result<Tensor> {
        Tensor::new(indices, self.backend.device())
    }

    fn sum(&self, terms: impl Into<Vec<Term>>, dtype: DType) -> Result<Tensor> {
        self.engine().products(&[Sum { start: None, terms: terms.into() }], dtype)
    }

    /// What `make` gives, once for all layers that share `owner`.
    fn once<K: ?Sized + Send + Sync + 'static, T: Any + Send + Sync>(
        &self,
        owner: &Arc<K>,
        variant: u64,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let key = (Arc::as_ptr(owner).addr(), variant, TypeId::of::<T>());
        let memo = || self.memo.lock().unwrap_or_else(PoisonError::into_inner);
        let known = memo().get(&key).and_then(|(_, made)| made.clone().downcast().ok());
        if let Some(known) = known {
            return Ok(known);
        }
        let made = Arc::new(make()?);
        memo().insert(key, (Arc::new(owner.clone()), made.clone()));
        Ok(made)
    }
}

/// In the type of `first`.
fn plus(first: &Tensor, second: &Tensor) -> Result<Tensor> {
    first + second.to_dtype(first.dtype())?
}

/// An op that is a `formula` of its input and then its `tensors`, in `f32`. Only the input is kept.
fn by_formula(
    x: Held,
    tensors: Vec<Tensor>,
    needs_dx: bool,
    formula: impl Fn(&[Tensor]) -> Result<Tensor> + Send + 'static,
) -> Result<Outcome> {
    let (dtype, own) = (x.tensor.dtype(), Vec::from_iter(tensors.iter().map(Tensor::detach)));
    let y = formula(&[vec![x.tensor.to_dtype(DType::F32)?], own.clone()].concat())?;
    let x = x.keep();
    let step = backward(needs_dx || tensors.iter().any(Tensor::track_op), move |dy, gradients| {
        let found = differentiate(&[vec![x()?], own].concat(), &dy, formula)?;
        for (tensor, gradient) in tensors.iter().zip(&found[1..]) {
            gradients.add_with(tensor, || Ok(gradient.clone()))?;
        }
        needs_dx.then(|| found[0].to_dtype(dtype)).transpose()
    });
    Ok((y.to_dtype(dtype)?.contiguous()?.into(), step))
}
