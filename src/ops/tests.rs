//! Each fused op against its portable form, whose gradients come from candle.

use candle_core::Var;

use super::*;
use crate::kernels::Values;
use crate::kernels::activation::Function;
use crate::kernels::attention::{Heads, Reach};
use crate::kernels::norm::Normalizer;
use crate::kernels::random::derive;
use crate::kernels::simd::forced::on_every_path;

fn numbers(len: usize, key: u64) -> Vec<f32> {
    (0..len as u64).map(|i| (derive(key, i) >> 40) as f32 / (1 << 23) as f32 - 1.0).collect()
}

fn tensor(dims: &[usize], key: u64) -> Tensor {
    Tensor::from_vec(numbers(dims.iter().product(), key), dims, &Device::Cpu).unwrap()
}

fn var(dims: &[usize], key: u64) -> Tensor {
    Var::from_tensor(&tensor(dims, key)).unwrap().into_inner()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

fn mask(place: &str, rows: usize) -> Option<Mask> {
    Pass::train(3, 1).mask(place, 0.3, rows)
}

fn matrix(rows: usize, cols: usize) -> Arc<Matrix> {
    let values =
        numbers(rows * cols, rows as u64).into_iter().map(|v| half::bf16::from_f32(v / 4.0));
    Arc::new(Matrix::new(Values::Bf16(values.collect()), rows, cols))
}

fn factors(inputs: usize, outputs: usize, dropout: Option<Mask>) -> Option<Factors> {
    Some(Factors {
        a: var(&[3, inputs], 5),
        b: var(&[outputs, 3], 6),
        scale: 0.4,
        dropout,
        initial: None,
        magnitude: None,
    })
}

fn projection(inputs: usize, outputs: usize, dropout: Option<Mask>) -> Projection {
    Projection {
        weight: Operand::Frozen(matrix(outputs, inputs)),
        bias: Some(tensor(&[outputs], 4)),
        factors: factors(inputs, outputs, dropout),
        probe: None,
    }
}

fn norm(centered: bool, width: usize) -> AnyOp {
    let normalizer = Normalizer { centered, epsilon: 1e-3 };
    Arc::new(Normalize {
        normalizer,
        weight: tensor(&[width], 7),
        bias: centered.then(|| tensor(&[width], 8)),
    })
}

#[track_caller]
fn assert_close(fused: &Tensor, portable: &Tensor) {
    assert_eq!(fused.dims(), portable.dims());
    let (fused, portable) = (values(fused), values(portable));
    let scale = portable.iter().fold(0.0_f32, |scale, v| scale.max(v.abs()));
    assert!(scale > 0.0, "the reference is all zeros");
    for (i, (a, b)) in fused.iter().zip(&portable).enumerate() {
        assert!((a - b).abs() <= 1e-5 * scale, "value {i} is {a}, not {b} (scale {scale})");
    }
}

/// The output, then the gradient of each tracked tensor under a random weighting of the output.
fn results(y: Tensor, tracked: &[Tensor]) -> Vec<Tensor> {
    let store = (&y * tensor(y.dims(), 9)).unwrap().sum_all().unwrap().backward().unwrap();
    [y].into_iter()
        .chain(tracked.iter().map(|t| store.get(t).expect("a gradient").clone()))
        .collect()
}

fn assert_forms_agree(op: AnyOp, x: Tensor) {
    let mut tracked = op.trainable();
    tracked.extend(x.track_op().then(|| x.clone()));
    let expected = results(op.portable(&x).unwrap(), &tracked);
    on_every_path(|| {
        let found = results(apply(op.clone(), &x, &Pass::eval()).unwrap(), &tracked);
        found.iter().zip(&expected).for_each(|(fused, portable)| assert_close(fused, portable));
    });
}

#[test]
fn linear_layers() {
    for rows in [1, 2, 53] {
        let frozen = Projection {
            weight: Operand::Frozen(matrix(5, 37)),
            bias: None,
            factors: None,
            probe: None,
        };
        let layers = vec![projection(37, 41, None), frozen, projection(37, 18, mask("v", rows))];
        let op = Arc::new(Projections(layers));
        assert_forms_agree(op.clone(), var(&[rows, 37], 1));
        assert_forms_agree(op, tensor(&[rows, 37], 1));
    }
}

#[test]
fn initial_factors_and_magnitudes() {
    for (has_initial, has_magnitude) in [(true, false), (false, true), (true, true)] {
        let layer = |outputs, dropout| {
            let mut layer =
                Projection { bias: Some(var(&[outputs], 4)), ..projection(37, outputs, dropout) };
            let factors = layer.factors.as_mut().unwrap();
            factors.initial =
                has_initial.then(|| [tensor(&[3, 37], 20), tensor(&[outputs, 3], 21)]);
            let lengths = (tensor(&[outputs], 23) + 2.0).unwrap();
            factors.magnitude =
                has_magnitude.then(|| Magnitude { values: var(&[outputs], 22), lengths });
            layer
        };
        let op =
            projections(vec![layer(41, None), projection(37, 5, None), layer(18, mask("v", 53))]);
        assert_forms_agree(op.clone(), var(&[53, 37], 1));
        assert_forms_agree(op, tensor(&[53, 37], 1));
        let (head, targets) = (layer(43, mask("head", 300)), (0..300).map(|i| i % 43).collect());
        assert_forms_agree(
            Arc::new(CrossEntropy { head, targets, frugal: false }),
            var(&[300, 37], 1),
        );
    }
}

#[test]
fn embedding_with_repeats_and_padding() {
    let ids = vec![4, 0, 22, 4, 7, 7, 1];
    for table in
        [Operand::Frozen(matrix(23, 19)), whole(&[23, 19], false), patched(&[22, 7, 21, 4], 21, 19)]
    {
        for factors in [factors(23, 19, None), None] {
            let op = Lookup { table: table.clone(), factors, padding: Some(7), ids: ids.clone() };
            assert_forms_agree(residual(Arc::new(op)), var(&[7, 19], 1));
        }
    }
}

fn whole(dims: &[usize], transposed: bool) -> Operand {
    Operand::Whole { values: var(dims, 11), transposed }
}

fn patched(indices: &[u32], rows: usize, cols: usize) -> Operand {
    Operand::Patched {
        base: matrix(rows, cols),
        indices: indices.into(),
        values: var(&[indices.len(), cols], 12),
    }
}

#[test]
fn trained_weights_rows_and_biases() {
    let weights = [
        whole(&[23, 18], false),
        whole(&[18, 23], true),
        whole(&[23, 6, 3], false),
        patched(&[22, 3, 21], 21, 18),
    ];
    for (weight, rows) in weights.iter().flat_map(|weight| [(weight, 1), (weight, 300)]) {
        assert_eq!(weight.to_f32(), values(&weight.portable(&Device::Cpu).unwrap()));
        let bare = Projection { weight: weight.clone(), bias: None, factors: None, probe: None };
        let full = Projection {
            bias: Some(var(&[23], 4)),
            factors: factors(18, 23, None),
            ..bare.clone()
        };
        let op = Arc::new(Projections(vec![projection(18, 5, None), bare, full.clone()]));
        assert_forms_agree(op.clone(), var(&[rows, 18], 1));
        assert_forms_agree(op, tensor(&[rows, 18], 1));
        let targets = (0..rows as u32).map(|i| (22 + i) % 23).collect();
        assert_forms_agree(
            Arc::new(CrossEntropy { head: full, targets, frugal: true }),
            var(&[rows, 18], 1),
        );
    }
}

#[test]
fn norms() {
    for centered in [false, true] {
        assert_forms_agree(norm(centered, 77), var(&[9, 77], 1));
        let normalizer = Normalizer { centered, epsilon: 1e-3 };
        let trained =
            Arc::new(Normalize { normalizer, weight: var(&[77], 7), bias: Some(var(&[77], 8)) });
        assert_forms_agree(trained.clone(), var(&[9, 77], 1));
        assert_forms_agree(trained, tensor(&[9, 77], 1));
    }
}

#[test]
fn norms_on_some_heads() {
    let normalizer = Normalizer { centered: false, epsilon: 1e-3 };
    for cols in [0..30, 30..40] {
        let op = Arc::new(Normalize { normalizer, weight: var(&[10], 7), bias: None });
        let op = Arc::new(PerHead { op, cols, size: 10 });
        assert_forms_agree(op.clone(), var(&[9, 50], 1));
        assert_forms_agree(op, tensor(&[9, 50], 1));
    }
}

#[test]
fn unfolding_stays_within_each_sequence() {
    for taps in [1, 3, 5] {
        assert_forms_agree(
            Arc::new(Unfold { taps, sequences: [0..6, 6..7, 7..9].into() }),
            var(&[9, 4], 1),
        );
    }
}

#[test]
fn activations() {
    for function in
        [Function::Gelu, Function::GeluTanh, Function::Relu, Function::Silu, Function::Tanh]
    {
        for gated in [false, true] {
            let x = Var::from_tensor(&(tensor(&[5, 74], 1) * 6.0).unwrap()).unwrap();
            assert_forms_agree(Arc::new(Activation { function, gated }), x.into_inner());
        }
    }
}

#[test]
fn rope() {
    let angles = Angles::new(&[1.0, 0.3, 0.1, 0.03, 0.01], &[0, 1, 2, 0, 900]);
    assert_forms_agree(Arc::new(Rope { angles, heads: 3 }), var(&[5, 40], 1));
}

const HEADS: Heads = Heads { queries: 6, shared: 2, size: 10, scale: 0.7, reach: Reach::Past };

#[test]
fn attention_over_sequences_longer_and_shorter_than_a_block() {
    let dropped = [Reach::Past, Reach::All, Reach::Window(9), Reach::Window(60)];
    let dropped = dropped.map(|reach| (mask("attention", 120), reach));
    for (dropout, reach) in [(None, Reach::Past)].into_iter().chain(dropped) {
        let sequences = [0..103, 103..104, 104..120].into();
        assert_forms_agree(
            Arc::new(Attention {
                heads: Heads { reach, ..HEADS },
                sequences,
                dropout,
                cache: None,
                positions: None,
            }),
            var(&[120, 100], 1),
        );
    }
}

#[test]
fn attention_over_a_sequence_that_threads_share() {
    for reach in [Reach::Past, Reach::All, Reach::Window(700)] {
        let op = Attention {
            heads: Heads { queries: 2, shared: 1, size: 4, scale: 0.7, reach },
            sequences: [0..3, 3..1553].into(),
            dropout: mask("attention", 1553),
            cache: None,
            positions: None,
        };
        assert_forms_agree(Arc::new(op), var(&[1553, 16], 1));
    }
}

#[test]
fn attention_with_relative_positions() {
    for (has_queries, has_keys) in [(true, true), (true, false), (false, true)] {
        let rows = (0..2 * 53 - 1).map(|distance: u32| (distance.max(20) - 20) / 3).collect();
        let width = 20 * (usize::from(has_queries) + usize::from(has_keys));
        let table = Lookup {
            table: whole(&[29, width], false),
            factors: None,
            padding: None,
            ids: (0..29).collect(),
        };
        let distances =
            Arc::new(crate::kernels::relative::Distances { rows, has_queries, has_keys });
        let op = Arc::new(Attention {
            heads: Heads { queries: 2, reach: Reach::All, ..HEADS },
            sequences: [0..53, 53..54, 54..61].into(),
            dropout: mask("attention", 61),
            cache: None,
            positions: Some(Positions { table: Arc::new(table), distances }),
        });
        assert_forms_agree(op.clone(), var(&[61, 60], 1));
        assert_forms_agree(op, tensor(&[61, 60], 1));
    }
}

#[test]
fn cached_attention_equals_attention_over_the_whole_sequence() {
    let x = tensor(&[60, 100], 1);
    let op = |rows: usize, cache| {
        Arc::new(Attention {
            heads: HEADS,
            sequences: std::iter::once(0..rows).collect(),
            dropout: None,
            cache,
            positions: None,
        })
    };
    let whole = op(60, None).portable(&x).unwrap();
    let (fused, portable) = (KvCache::default(), KvCache::default());
    for (start, len) in [(0, 7), (7, 1), (8, 52)] {
        let (x, expected) =
            (x.narrow(0, start, len).unwrap(), whole.narrow(0, start, len).unwrap());
        assert_close(&apply(op(len, Some(fused.clone())), &x, &Pass::eval()).unwrap(), &expected);
        assert_close(&op(len, Some(portable.clone())).portable(&x).unwrap(), &expected);
    }
}

#[test]
fn loss_over_several_chunks_with_an_adapted_head() {
    let targets = (0..600).map(|i| i * 7 % 43).collect();
    let op = Arc::new(CrossEntropy {
        head: projection(21, 43, mask("head", 600)),
        targets,
        frugal: false,
    });
    assert!(op.portable(&tensor(&[600, 21], 1)).map(|y| values(&y)[1] > 0.0).unwrap());
    assert_forms_agree(op, var(&[600, 21], 1));
}

#[test]
fn a_total_of_losses() {
    let (table, head) = (whole(&[23, 19], false), projection(19, 23, None));
    let part = |ids: Vec<u32>| {
        let targets = ids.iter().map(|id| (id + 5) % 23).collect();
        let lookup: AnyOp =
            Arc::new(Lookup { table: table.clone(), factors: None, padding: None, ids });
        chain([lookup, Arc::new(CrossEntropy { head: head.clone(), targets, frugal: false })])
    };
    let total = Total(vec![part(vec![4, 0, 22]), part(vec![4]), part((0..23).collect())]);
    assert_forms_agree(Arc::new(total), tensor(&[1, 1], 1));
}

#[test]
fn a_frugal_loss_gives_the_same_bits() {
    let (adapted, x) = (projection(5, 40_000, None), var(&[230, 5], 1));
    for head in [Projection { factors: None, ..adapted.clone() }, adapted] {
        let [ample, frugal] = [false, true].map(|frugal| {
            let op =
                Arc::new(CrossEntropy { head: head.clone(), targets: (0..230).collect(), frugal });
            let tracked = [op.trainable(), vec![x.clone()]].concat();
            let y = apply(op, &x, &Pass::eval()).unwrap();
            results(y, &tracked).iter().map(values).collect::<Vec<_>>()
        });
        assert!(ample == frugal);
    }
}

fn block() -> AnyOp {
    let activation = Activation { function: Function::Silu, gated: true };
    let branch = chain([
        norm(true, 13),
        Arc::new(Projections(vec![projection(13, 22, mask("up", 8))])),
        Arc::new(activation),
        Arc::new(Projections(vec![projection(11, 13, None)])),
    ]);
    chain([residual(Mask::after(branch, mask("out", 8))), Arc::new(Rows(vec![6, 1, 6]))])
}

#[test]
fn composed_ops() {
    assert_forms_agree(block(), var(&[8, 13], 1));
    assert_forms_agree(block(), tensor(&[8, 13], 1));
}

#[test]
fn recomputing_gives_the_same_bits() {
    let (op, x) = (block(), var(&[8, 13], 1));
    let tracked = [op.trainable(), vec![x.clone()]].concat();
    let bits = |y: &Tensor| results(y.clone(), &tracked).iter().map(values).collect::<Vec<_>>();
    let y = apply(op.clone(), &x, &Pass::eval()).unwrap();
    let first = bits(&y);
    assert_eq!(bits(&y), first, "a second backward pass");
    assert_eq!(bits(&apply(checkpointed(op), &x, &Pass::eval()).unwrap()), first);
}

#[test]
fn a_tensor_used_twice_gets_both_gradients() {
    let layer: AnyOp = Arc::new(Projections(vec![projection(9, 9, None)]));
    assert_forms_agree(chain([layer.clone(), layer]), var(&[4, 9], 1));
}
