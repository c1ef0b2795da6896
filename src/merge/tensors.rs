//! Makes the merged tensors, one at a time.

use std::sync::Arc;

use parking_lot::Mutex;

use super::inventory::{Inventory, Slot};
use super::report::Rounding;
use crate::adapter::Checksums;
use crate::checkpoint::{Piece, Stack, Weights, precision_of};
use crate::engine::Floats;
use crate::engine::kernels::{Matrix, Precision, Values};
use crate::error::{Result, ensure};
use crate::lora::Plan;
use crate::models::as_loaded;
use crate::nn::{Adapter, Kind, Weight};
use crate::ops::Operand;
use crate::quant::QuantConfig;

pub(super) struct Tensors {
    weights: Mutex<Weights>,
    pub inventory: Inventory,
    quantization: Option<QuantConfig>,
    came_quantized: bool,
    /// For each slot: what the adapter does to it, and its shape after that.
    pub adapters: Vec<Option<Adapter>>,
    pub shapes: Vec<Vec<usize>>,
}

impl Tensors {
    pub fn new(weights: Weights, inventory: Inventory, quantization: Option<QuantConfig>) -> Self {
        Self {
            came_quantized: weights.is_quantized(),
            weights: weights.into(),
            quantization,
            adapters: Vec::new(),
            shapes: inventory.slots.iter().map(|slot| slot.shape.clone()).collect(),
            inventory,
        }
    }

    pub fn adapt(&mut self, plan: &Plan, adapters: Vec<Option<Adapter>>) {
        self.adapters = adapters;
        self.adapters.resize(self.shapes.len(), None);
        for (shape, parameter) in self.shapes.iter_mut().zip(&plan.parameters) {
            shape.clone_from(&parameter.shape);
        }
    }

    fn source(&self, index: usize) -> &str {
        let Slot { name, source, .. } = &self.inventory.slots[index];
        source.as_ref().unwrap_or(name)
    }

    /// The head, if it is one matrix with the embedding even under the adapter.
    pub fn tied_head(&self) -> Option<usize> {
        let ends = self.inventory.tied_ends()?;
        let [embedding, head] = ends.map(|end| self.adapters[end].as_ref().map(Adapter::sources));
        (embedding == head).then_some(ends[1])
    }

    /// Whether the adapter sets a tied head and embedding apart.
    pub fn unties(&self) -> bool {
        self.inventory.tied_ends().is_some() && self.tied_head().is_none()
    }

    /// The type that most of the checkpoint's dense values have.
    pub fn usual_precision(&self) -> Precision {
        let count = |precision| {
            let slots = self.inventory.slots.iter().filter(|slot| slot.place.is_some());
            let slots = slots.filter(|slot| slot.precision() == Some(precision));
            slots.map(|slot| slot.shape.iter().product::<usize>()).sum::<usize>()
        };
        let all = [Precision::F16, Precision::Bf16, Precision::F32];
        all.into_iter().max_by_key(|&precision| count(precision)).unwrap_or(Precision::F32)
    }

    /// A matrix as the checkpoint holds it, but `[out, in]` where that is transposed.
    fn stored(&self, index: usize) -> Result<Matrix> {
        let (Slot { shape, kind, .. }, source) = (&self.inventory.slots[index], self.source(index));
        let (first, rest) = (shape[0], shape[1..].iter().product());
        let path = source.strip_suffix(".weight").unwrap_or(source);
        match kind {
            Some(Kind::Experts(_)) => {
                self.weights.lock().matrix(path, [first * shape[1], shape[2]], false)
            }
            Some(Kind::Linear | Kind::Embedding | Kind::Router) => {
                self.weights.lock().matrix(path, [first, rest], false)
            }
            Some(Kind::Conv1D) => self.weights.lock().matrix(path, [rest, first], true),
            _ => Ok(Matrix::new(self.weights.lock().take(source, shape)?, first, rest)),
        }
    }

    /// The matrix that the adapter is added to.
    pub fn base(&self, index: usize) -> Result<Arc<Matrix>> {
        let tied = self.inventory.tied_ends().filter(|ends| ends.contains(&index));
        let (slots, sharers) = (&self.inventory.slots, tied.map_or(vec![index], Vec::from));
        let paths: Vec<_> = sharers.iter().map(|&at| slots[at].path()).collect();
        let kind = slots[sharers[0]].kind.unwrap_or(Kind::Linear);
        let config = self.quantization.as_ref();
        as_loaded(self.stored(index)?, kind, &paths, config, self.came_quantized)
    }

    /// Those of the matrices that have factors.
    pub fn checksums(&self, plan: &Plan) -> Result<Checksums> {
        let mut checksums = Checksums::default();
        for (index, parameter) in plan.parameters.iter().enumerate() {
            if parameter.kind.and(plan.layer_at(&parameter.path)).is_some() {
                checksums.push(self.stored(index)?.checksum());
            }
        }
        Ok(checksums)
    }

    /// The bytes of a tensor that is no number to compute with, such as a list of positions, or a
    /// single bound, which may be infinite.
    pub fn foreign(&self, index: usize) -> Result<Option<(safetensors::Dtype, Vec<u8>)>> {
        let Slot { dtype, shape, .. } = &self.inventory.slots[index];
        let dtype = dtype.filter(|&dtype| {
            (precision_of(dtype).is_none() || shape.is_empty()) && self.adapters[index].is_none()
        });
        dtype.map(|dtype| Ok((dtype, self.weights.lock().bytes(self.source(index))?))).transpose()
    }

    /// Hands `take` a matrix as `[out, in]`, some rows at a time: without the adapter, and with it.
    /// The first are left out where the adapter changes nothing, and for the rows of new tokens.
    pub fn merged_rows(
        &self,
        index: usize,
        mut take: impl FnMut(&[f32], &[f32]) -> Result<()>,
    ) -> Result<()> {
        let kind = self.inventory.slots[index].kind.unwrap_or(Kind::Linear);
        if let Kind::Experts(count) = kind {
            return (0..count).try_for_each(|expert| {
                let [before, exact] = self.expert(index, expert)?;
                take(&before, &exact)
            });
        }
        let (base, adapter) = (self.base(index)?, self.adapters[index].clone());
        let (earlier, mut outcome) = (if adapter.is_some() { base.rows() } else { 0 }, Ok(()));
        Weight { adapter, ..Weight::new(kind, base.clone()) }.merged_rows(|first, block| {
            let rows = earlier.saturating_sub(first).min(block.len() / base.cols());
            if outcome.is_ok() {
                outcome = take(&Operand::Frozen(base.clone()).rows(first..first + rows), block);
            }
        });
        outcome
    }

    /// The slot's layer of experts, if it is one, and its path in the checkpoint.
    fn stack(&self, index: usize) -> Option<(Stack, &str)> {
        let path = self.source(index).strip_suffix(".weight")?;
        Some((self.weights.lock().stack(path)?, path))
    }

    /// All that [`merged_rows`](Self::merged_rows) gives for one expert.
    fn expert(&self, index: usize, expert: usize) -> Result<[Vec<f32>; 2]> {
        let (stack, path) = self.stack(index).expect("the slot is that of experts");
        let (matrix, count) = (stack.read(&mut self.weights.lock(), path, expert)?, stack.shape[0]);
        let (paths, config) = ([self.inventory.slots[index].path()], self.quantization.as_ref());
        let base = as_loaded(matrix, Kind::Experts(count), &paths, config, self.came_quantized)?;
        let Some(adapter) = &self.adapters[index] else { return Ok([Vec::new(), base.to_f32()]) };
        let (before, adapter) = (base.to_f32(), Some(adapter.of_expert(expert, count)?));
        let mut exact = Vec::with_capacity(before.len());
        Weight { adapter, ..Weight::new(Kind::Linear, base) }
            .merged_rows(|_, block| exact.extend_from_slice(block));
        Ok([before, exact])
    }

    /// The tensors that a file has for the slot, each with its name and shape. Only experts are
    /// stored in [pieces](Piece).
    pub fn outputs(&self, index: usize) -> Vec<(String, Vec<usize>, Option<Piece>)> {
        let name = &self.inventory.slots[index].name;
        let Some((stack, _)) = self.stack(index) else {
            return vec![(name.clone(), self.shapes[index].clone(), None)];
        };
        let pieces = stack.pieces(name.trim_end_matches(".weight")).into_iter();
        pieces.map(|piece| (piece.name.clone(), piece.shape.clone(), Some(piece))).collect()
    }

    /// Any other tensor, or a `piece` of it. What `precision` does to the adapter's part in it goes into `rounding`.
    pub fn values(
        &self,
        (index, piece): (usize, Option<&Piece>),
        precision: Precision,
        mut rounding: Option<&mut Rounding>,
    ) -> Result<Values> {
        let (slot, adapter) = (&self.inventory.slots[index], self.adapters[index].as_ref());
        let stored = || self.weights.lock().take(self.source(index), &slot.shape);
        let is_plain = adapter.is_none()
            && slot.dtype.is_some()
            && !slot.kind.is_some_and(Kind::is_experts)
            && (self.quantization.is_none() || slot.kind.is_none());
        let whole = adapter.and_then(|adapter| adapter.trained.as_ref());
        let values = if let Some(piece) = piece {
            piece.fill(precision, |expert| {
                let [before, exact] = self.expert(index, expert)?;
                if let (Some(rounding), Some(before)) =
                    (&mut rounding, before.get(piece.values.clone()))
                {
                    rounding.add(before, &exact[piece.values.clone()], precision);
                }
                Ok(exact)
            })?
        } else if is_plain {
            stored()?.to(precision)
        } else if let Some(trained) = whole.filter(|_| slot.kind.is_none() || slot.source.is_none())
        {
            let exact = Floats::of(&trained.values);
            if let Some(rounding) = rounding.filter(|_| slot.source.is_some()) {
                rounding.add(&stored()?.to_f32(), &exact, precision);
            }
            Values::rounded(&exact, precision)
        } else {
            let shape = &self.shapes[index];
            let (mut values, mut done) = (Values::zeros(shape.iter().product(), precision), 0);
            self.merged_rows(index, |before, exact| {
                values.set(done, exact);
                done += exact.len();
                if let Some(rounding) = &mut rounding {
                    rounding.add(before, &exact[..before.len()], precision);
                }
                Ok(())
            })?;
            if slot.kind == Some(Kind::Conv1D) { values.transposed(shape[0]) } else { values }
        };
        let dtype = super::options::dtype_of(precision).as_str();
        ensure!(
            values.is_finite(),
            NonFinite,
            "`{}` has values beyond the range of {dtype}",
            slot.name
        );
        Ok(values)
    }
}
