//! The adapted embedding on the CPU.

use super::linear::back_through_b;
use crate::engine::args::{Lookup, Saved};
use crate::engine::kernels::gemm::{Write, product};
use crate::engine::kernels::{Buffer, Pool, vector};
use crate::engine::{Array, Floats, Gradients};

/// An adapter saves `u = s · A[:, t]`.
pub(super) fn forward(Lookup { table, factors, ids, .. }: &Lookup, pool: &Pool) -> (Array, Saved) {
    let ((vocabulary, dim), places) = (table.shape(), table.places(ids));
    let (mut y, table) = (pool.take(ids.len(), dim), table.borrow());
    y.for_each_row(|i, y| table.copy_row(ids[i] as usize, places[i], y));
    let Some(factors) = factors else { return (y.into(), Saved::new()) };
    let (mut u, a): (_, &[f32]) = (y.with_cols(factors.a.dims()[0]), &Floats::of(&factors.a));
    u.for_each_row(|i, u| {
        let column = a[ids[i] as usize..].iter().step_by(vocabulary);
        u.iter_mut().zip(column).for_each(|(u, a)| *u = factors.scale * a);
    });
    product(y.view_mut(), Write::Add, u.view(), Floats::of(&factors.b).view().t());
    (y.into(), vec![u.into()])
}

pub(super) fn backward(lookup: &Lookup, u: Option<&Buffer>, dy: &Buffer, to: &mut Gradients) {
    let (vocabulary, dim) = lookup.table.shape();
    if let Some(values) = lookup.table.trainable() {
        let (sums, places) = (to.of(values), lookup.table.places(&lookup.ids));
        for (i, place) in lookup.unpadded().filter_map(|(i, _)| Some((i, places[i]?))) {
            vector::add_scaled(&mut sums[place * dim..][..dim], 1.0, dy.row(i));
        }
    }
    let Some((factors, u)) = lookup.factors.as_ref().zip(u) else { return };
    let du = back_through_b(&[(factors, u, dy.view())], to).remove(0);
    let da = to.of(&factors.a);
    for (i, id) in lookup.unpadded() {
        let column = da[id as usize..].iter_mut().step_by(vocabulary);
        column.zip(du.row(i)).for_each(|(da, du)| *da += du);
    }
}
