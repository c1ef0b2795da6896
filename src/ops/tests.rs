//! The forms of each op against one another. PEFT's results check them from outside.

use candle_core::{DType, Device};

use super::cases::{ALL, Case, HEADS, Maker, attention, error, results, tolerance};
use super::*;
use crate::device::Backend;
use crate::kernels::simd::forced::on_every_path;

const MAKER: Maker = Maker::new(Device::Cpu);

fn every_case(maker: &Maker) -> impl Iterator<Item = (String, Case)> {
    ALL.into_iter().flat_map(|(name, make)| {
        make(maker)
            .unwrap()
            .into_iter()
            .enumerate()
            .map(move |(i, case)| (format!("{name} {i}"), case))
    })
}

/// The portable forms on each engine, in both precisions.
fn backends() -> Vec<Backend> {
    let mut all = vec![Backend::cpu().portable()];
    #[cfg(target_os = "linux")]
    all.push(Backend::emulated());
    let both = |one: Backend| [one.clone(), one.with_dtype(DType::BF16).unwrap()];
    all.into_iter().flat_map(both).collect()
}

#[test]
fn the_fused_forms_agree_with_the_portable_ones_on_every_path() {
    for (name, case) in every_case(&MAKER).chain(every_case(&Maker::UNROUNDED)) {
        let expected = results(&case, &Backend::cpu().portable()).unwrap();
        on_every_path(|| {
            let error = error(&results(&case, &Backend::cpu()).unwrap(), &expected);
            assert!(error <= 1e-5, "{name}: {error}");
        });
    }
}

#[test]
fn each_engine_agrees_with_the_fused_forms_in_chunks_of_any_size() {
    let mut faults = Vec::new();
    for (name, case) in every_case(&MAKER) {
        let expected = results(&case, &Backend::cpu()).unwrap();
        for backend in backends().into_iter().flat_map(|one| [one.in_small_chunks(), one]) {
            match results(&case, &backend).map(|found| error(&found, &expected)) {
                Ok(error) if error <= tolerance(backend.dtype()) => {}
                outcome => {
                    faults.push(format!("{name} on {backend}, by {}: {outcome:?}", backend.chunk()))
                }
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn a_trained_weight_is_saved_as_it_is_computed_with() {
    for weight in Maker::UNROUNDED.trained_weights().unwrap() {
        let in_graph = weight.in_graph(&Backend::cpu()).unwrap().flatten_all().unwrap();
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
    use crate::kernels::attention::{Heads, Reach};
    for backend in backends().iter().map(Backend::in_small_chunks).chain([Backend::cpu()]) {
        for (size, reach) in [10, 16]
            .into_iter()
            .flat_map(|size| [Reach::Past, Reach::Window(9)].map(|reach| (size, reach)))
        {
            let x = MAKER.tensor(&[90, 10 * size], 1).unwrap();
            let run = |start, len, cache, backend: &Backend| {
                let op = attention(
                    Heads { size, reach, ..HEADS },
                    std::slice::from_ref(&(0..len)),
                    false,
                );
                let (op, x) =
                    (Arc::new(Attention { cache, ..op }), x.narrow(0, start, len).unwrap());
                apply(op, &x, &Pass::eval(), backend).unwrap().to_vec2::<f32>().unwrap()
            };
            let cache = KvCache::default();
            let parts = [(0, 7), (7, 1), (8, 81), (89, 1)]
                .map(|(start, len)| run(start, len, Some(cache.clone()), &backend));
            let error = error(&parts.concat(), &run(0, 90, None, &Backend::cpu()));
            assert!(error <= tolerance(backend.dtype()), "{backend}: {error}");
        }
    }
}

#[test]
fn a_frugal_loss_gives_the_same_bits() {
    let (adapted, x) =
        (MAKER.projection(5, 40_000, None).unwrap(), MAKER.var(&[230, 5], 1).unwrap());
    for head in [Projection { factors: None, ..adapted.clone() }, adapted] {
        let [ample, frugal] = [false, true].map(|frugal| {
            let op = CrossEntropy { head: head.clone(), targets: (0..230).collect(), frugal };
            results(&(Arc::new(op), x.clone()), &Backend::cpu()).unwrap()
        });
        assert!(ample == frugal);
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
