//! A copy of a model that training the original does not change.

use std::collections::hash_map::{Entry, HashMap};

use candle_core::Var;

use crate::engine::kernels::random::derive;
use crate::error::Result;
use crate::nn::{Lora, ModuleTree, Part, for_each_part_mut};

/// It shares the base's weights, and has its own copy of any adapter's values, of which it also
/// returns a checksum. Factors that change nothing yet are left out.
pub(crate) fn frozen<M: ModuleTree + Clone>(model: &M) -> Result<(M, Option<u64>)> {
    let (mut model, mut outcome) = (model.clone(), Ok(()));
    let (mut copies, mut checksum) = (HashMap::new(), None);
    let mut copy = |var: &mut Var| -> Result<()> {
        if let Entry::Vacant(place) = copies.entry(var.id()) {
            let add = |sum, value: f32| derive(sum, value.to_bits().into());
            checksum = Some(values(var)?.into_iter().fold(checksum.unwrap_or(0), add));
            place.insert(Var::from_tensor(&var.as_detached_tensor())?);
        }
        *var = copies[&var.id()].clone();
        Ok(())
    };
    for_each_part_mut(&mut model, |part| {
        let mut vars = Vec::new();
        match part {
            Part::Vector(vector) if vector.enabled => vars.extend(&mut vector.trained),
            Part::Vector(vector) => vector.trained = None,
            Part::Matrix(weight) => {
                weight.adapter.take_if(|adapter| !adapter.enabled);
                if let Some(adapter) = &mut weight.adapter {
                    adapter.lora.take_if(|lora| is_idle(lora));
                    vars.extend(adapter.trained.as_mut().map(|trained| &mut trained.values));
                    if let Some(Lora { a, b, magnitude, .. }) = &mut adapter.lora {
                        vars.extend([a, b].into_iter().chain(magnitude));
                    }
                }
            }
        }
        if outcome.is_ok() {
            outcome = vars.into_iter().try_for_each(&mut copy);
        }
    })?;
    outcome.map(|()| (model, checksum))
}

fn values(var: &Var) -> Result<Vec<f32>> {
    Ok(var.as_detached_tensor().flatten_all()?.to_vec1()?)
}

fn is_idle(lora: &Lora) -> bool {
    let is_zero = |var| values(var).is_ok_and(|values| values.iter().all(|&value| value == 0.0));
    lora.initial.is_none() && lora.magnitude.is_none() && (is_zero(&lora.b) || is_zero(&lora.a))
}
