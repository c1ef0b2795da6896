//! The engines against one another. PEFT's results check them from outside.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor};

use super::cases::{ALL, Case, HEADS, Maker, attention, cross_entropy, error, results, tolerance};
use super::*;
use crate::engine::Backend;
use crate::engine::kernels::simd::forced::on_every_path;

const MAKER: Maker = Maker::new(Device::Cpu);

fn every_case(maker: &Maker) -> impl Iterator<Item = (String, Case)> {
    ALL.into_iter().flat_map(|(name, make)| {
        (0..).zip(make(maker).unwrap()).map(move |(i, case)| (format!("{name} {i}"), case))
    })
}

/// The reference and CUDA engines, in both precisions.
fn backends() -> Vec<Backend> {
    let mut all = vec![Backend::cpu().portable()];
    #[cfg(target_os = "linux")]
    all.push(Backend::emulated());
    let both = |one: Backend| [one.clone(), one.with_dtype(DType::BF16).unwrap()];
    all.into_iter().flat_map(both).collect()
}

#[test]
fn the_fused_forms_agree_with_the_reference_on_every_path() {
    for (name, case) in every_case(&MAKER).chain(every_case(&Maker::UNROUNDED)) {
        let expected = results(&case, &Backend::cpu().portable()).unwrap();
        on_every_path(|| {
            let error = error(&results(&case, &Backend::cpu()).unwrap(), &expected);
            assert!(error <= 1e-5, "{name}: {error}");
        });
    }
}

#[test]
fn each_engine_agrees_with_the_cpu_in_chunks_of_any_size() {
    let mut faults = Vec::new();
    for (name, case) in every_case(&MAKER) {
        let expected = results(&case, &Backend::cpu()).unwrap();
        for backend in backends().into_iter().flat_map(|one| [one.in_small_chunks(), one]) {
            match results(&case, &backend).map(|found| error(&found, &expected)) {
                Ok(error) if error <= tolerance(backend.dtype()) => {}
                outcome => faults.push(format!(
                    "{name} on {backend}, by {}: {outcome:?}",
                    backend.tensors.chunk()
                )),
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn a_trained_weight_is_saved_as_it_is_computed_with() {
    for weight in Maker::UNROUNDED.trained_weights().unwrap() {
        let in_graph = Backend::cpu().in_graph(&weight).unwrap().flatten_all().unwrap();
        assert_eq!(weight.rows(0..23), in_graph.to_vec1::<f32>().unwrap());
    }
}

#[test]
fn the_loss_case_has_right_guesses_to_count() {
    for maker in [MAKER, Maker::UNROUNDED] {
        let scores = &results(&maker.losses().unwrap()[0], &Backend::cpu()).unwrap()[0];
        assert!(scores[1] > 0.0);
    }
}

/// All engines share an op's backward pass, so those with logic of their own are held against candle's.
fn assert_gradients_are_candles(case @ (op, x): &Case, y: Tensor) {
    let weighted = (&y * MAKER.tensor(y.dims(), 9).unwrap()).unwrap();
    let store = weighted.sum_all().unwrap().backward().unwrap();
    let tracked = op.trainable().into_iter().chain([x.clone()]);
    let all = [y].into_iter().chain(tracked.map(|tensor| store.get(&tensor).unwrap().clone()));
    let expected = Vec::from_iter(all.map(|one| one.flatten_all().unwrap().to_vec1().unwrap()));
    let error = error(&results(case, &Backend::cpu()).unwrap(), &expected);
    assert!(error <= 1e-5, "{error}");
}

#[test]
fn log_probs_are_the_log_softmax_of_the_logits() -> candle_core::Result<()> {
    let (x, adapted) = (MAKER.var(&[300, 21], 1)?, MAKER.layer(21, 43, None)?);
    for head in [LinearLayer { factors: None, ..adapted.clone() }, adapted] {
        let loss = cross_entropy(head, 300);
        let logits =
            apply(projections(vec![loss.head.clone()]), &x, &Pass::eval(), &Backend::cpu());
        let targets = Tensor::new(&loss.targets[..], &Device::Cpu)?.unsqueeze(1)?;
        let y = candle_nn::ops::log_softmax(&logits?, 1)?.gather(&targets, 1)?;
        assert_gradients_are_candles(&(Arc::new(LogProbs(loss)), x.clone()), y);
    }
    Ok(())
}

#[test]
fn each_input_of_an_op_gets_its_gradient() -> candle_core::Result<()> {
    let (x, layer) = (MAKER.var(&[8, 13], 1)?, MAKER.layer(13, 13, None)?);
    let inputs = [chain([]), projections(vec![layer.into()]), Scale::after(chain([]), 3.0)];
    let parts = inputs.clone().map(|op| apply(op, &x, &Pass::eval(), &Backend::cpu()).unwrap());
    for (op, y) in [
        (join::join(join::Add, inputs.clone()), Tensor::stack(&parts, 0)?.sum(0)?),
        (join::join(join::Concat, inputs), Tensor::cat(&parts, 1)?),
    ] {
        assert_gradients_are_candles(&(checkpointed(op.clone()), x.clone()), y.clone());
        assert_gradients_are_candles(&(op, x.clone()), y);
    }
    Ok(())
}

#[test]
fn a_residual_after_a_norm_is_its_parts_whichever_norm_it_announces() -> candle_core::Result<()> {
    let (x, (norm, branch)) = (MAKER.var(&[8, 13], 1)?, MAKER.branch(true, true)?);
    let run = |op: AnyOp, x: &Tensor| apply(op, x, &Pass::eval(), &Backend::cpu());
    let block = |x: &Tensor| x + run(branch.clone(), &run(norm.clone(), x)?)?;
    for next in [None, Some(norm.clone()), Some(MAKER.branch(false, false)?.0)] {
        let op: AnyOp = Arc::new(PreNorm { norm: norm.clone(), branch: branch.clone(), next });
        let (op, y) = (chain([op.clone(), op]), block(&block(&x)?)?);
        assert_gradients_are_candles(&(checkpointed(op.clone()), x.clone()), y.clone());
        assert_gradients_are_candles(&(op, x.clone()), y);
    }
    Ok(())
}

#[test]
fn what_is_not_finite_or_empty_counts_as_an_error() {
    let good = [vec![1.0, -4.0]];
    assert_eq!(error(&[vec![2.0, -4.0]], &good), 0.25);
    for bad in [vec![vec![f32::NAN, -4.0]], vec![vec![1.0]], vec![]] {
        assert_eq!(error(&bad, &good), f64::INFINITY);
    }
    assert_eq!(error(&[vec![0.0]], &[vec![0.0]]), f64::INFINITY);
}

#[test]
fn cached_attention_equals_attention_over_the_whole_sequence() {
    use crate::engine::kernels::attention::{AttnMask, Heads};
    for backend in backends().iter().map(Backend::in_small_chunks).chain([Backend::cpu()]) {
        for (head_dim, attn_mask) in
            [10, 16, 72].map(|n| [(n, AttnMask::Causal), (n, AttnMask::Sliding(9))]).concat()
        {
            let heads = Heads { head_dim, attn_mask, ..HEADS };
            let x = [1, 2].map(|key| MAKER.tensor(&[90, heads.key_values().end], key).unwrap());
            let run = |rows: [std::ops::Range<usize>; 2], caches, backend: &Backend| {
                let parts = [0, 1].map(|i| x[i].narrow(0, rows[i].start, rows[i].len()).unwrap());
                let seam = rows[0].len();
                let op = attention(heads, &[0..seam, seam..seam + rows[1].len()], false);
                let (op, x) = (Arc::new(Attention { caches, ..op }), Tensor::cat(&parts, 0));
                let y = apply(op, &x.unwrap(), &Pass::eval(), backend).unwrap();
                let y = y.to_vec2::<f32>().unwrap();
                [y[..seam].to_vec(), y[seam..].to_vec()]
            };
            // The second has to grow.
            let caches = Vec::from([90, 5].map(|room| Arc::new(KvCache::with_room(room))));
            let parts = [[0..7, 0..1], [7..8, 1..88], [8..89, 88..89], [89..90, 89..90]]
                .map(|rows| run(rows, caches.clone(), &backend));
            for (i, whole) in run([0..90, 0..90], Vec::new(), &Backend::cpu()).iter().enumerate() {
                let error = error(&parts.each_ref().map(|part| part[i].clone()).concat(), whole);
                assert!(error <= tolerance(backend.dtype()), "{backend}: {error}");
            }
        }
    }
}

#[test]
fn a_frugal_loss_gives_the_same_bits() {
    let (adapted, x) = (MAKER.layer(5, 40_000, None).unwrap(), MAKER.var(&[230, 5], 1).unwrap());
    for head in [LinearLayer { factors: None, ..adapted.clone() }, adapted] {
        let [ample, low_memory] = [false, true].map(|low_memory| {
            let op = CrossEntropy {
                head: head.clone().into(),
                targets: (0..230).collect(),
                low_memory,
                softcap: None,
            };
            results(&(Arc::new(op), x.clone()), &Backend::cpu()).unwrap()
        });
        assert!(ample == low_memory);
    }
}

#[test]
fn recomputing_gives_the_same_bits() {
    for (_, (op, x)) in every_case(&MAKER).filter(|(name, _)| name.starts_with("dropout")) {
        for backend in backends().into_iter().chain([Backend::cpu()]) {
            let [kept, again] = [op.clone(), checkpointed(op.clone())]
                .map(|op| results(&(op, x.clone()), &backend).unwrap());
            assert_eq!(kept, again, "{backend}");

            let sum = apply(op.clone(), &x, &Pass::eval(), &backend).unwrap().sum_all().unwrap();
            let gradient = || {
                sum.backward().unwrap().get(&op.trainable()[0]).unwrap().to_vec2::<f32>().unwrap()
            };
            assert_eq!(gradient(), gradient(), "a second backward pass on {backend}");
        }
    }
}
