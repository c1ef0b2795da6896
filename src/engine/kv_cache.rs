//! What generation keeps of a sequence: keys and values, or the state of a recurrent layer.

use candle_core::{Result, Tensor};
use parking_lot::{Mutex, MutexGuard};

use crate::engine::kernels::View;

/// One layer's rows `[keys | values]` for the tokens so far of one sequence. Its memory is allocated
/// when the first rows come, and later ones are written in place.
pub(crate) struct KvCache {
    /// The rows to allocate. If more come, the memory doubles.
    room: usize,
    floats: Mutex<Vec<f32>>,
    /// With the number of rows that are in use.
    tensor: Mutex<Option<(Tensor, usize)>>,
}

impl KvCache {
    pub fn with_room(room: usize) -> Self {
        Self { room, floats: Mutex::default(), tensor: Mutex::default() }
    }

    /// A copy, for a sequence that goes on in another way.
    pub fn fork(&self) -> Result<Self> {
        let (floats, tensor) = (self.floats.lock(), self.tensor.lock());
        let mut own = Vec::with_capacity(floats.capacity());
        own.extend_from_slice(&floats);
        let tensor =
            tensor.as_ref().map(|(all, len)| all.force_contiguous().map(|all| (all, *len)));
        Ok(Self { room: self.room, floats: own.into(), tensor: tensor.transpose()?.into() })
    }

    /// Appends rows, and returns all.
    pub(super) fn push_floats(&self, new: View<'_>) -> MutexGuard<'_, Vec<f32>> {
        let mut all = self.floats.lock();
        if all.is_empty() {
            all.reserve_exact(self.room * new.cols());
        }
        (0..new.rows()).for_each(|i| all.extend_from_slice(new.row(i)));
        all
    }

    /// The same on a device.
    pub(super) fn push_tensor(&self, new: &Tensor) -> Result<Tensor> {
        let (mut stored, (rows, cols)) = (self.tensor.lock(), new.dims2()?);
        let zeros = |rows: usize| Tensor::zeros((rows, cols), new.dtype(), new.device());
        let (mut all, len) = match stored.take() {
            Some(stored) => stored,
            None => (zeros(self.room.max(rows))?, 0),
        };
        if len + rows > all.dim(0)? {
            all = Tensor::cat(&[&all, &zeros(len + rows)?], 0)?;
        }
        all.slice_set(&new.contiguous()?, 0, len)?;
        stored.insert((all, len + rows)).0.narrow(0, 0, len + rows)
    }
}

/// What a recurrent layer knows of one sequence, in `f32`. It is empty before the first token.
#[derive(Default)]
pub(crate) struct State {
    pub(super) floats: Mutex<Vec<f32>>,
    pub(super) tensor: Mutex<Option<Tensor>>,
}

impl State {
    /// A copy. The tensor is never written to, but replaced.
    pub fn fork(&self) -> Self {
        Self {
            floats: self.floats.lock().clone().into(),
            tensor: self.tensor.lock().clone().into(),
        }
    }
}
