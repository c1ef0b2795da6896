//! The kernels at SmolLM2-135M's shapes: `cargo bench --bench kernels`.
//!
//! An element is a floating-point operation, so Gelem/s reads as GFLOP/s. `limit` is what the
//! threads reach when they touch no memory. For norms and activations an element is a value. For
//! `memory` and for one token it is a byte.

// The kernels are private to the crate and need only its error type, so both are compiled again here.
#[path = "../src/engine"]
#[allow(dead_code, unused_imports)]
mod engine {
    pub(crate) mod kernels;
}
#[path = "../src/error.rs"]
#[allow(dead_code, unnameable_types)]
mod error;

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use engine::kernels::activation::{self, Function};
use engine::kernels::attention::{AttnMask, Heads};
use engine::kernels::gemm::{Rhs, Sum, Write, compute, product};
use engine::kernels::norm::Normalizer;
use engine::kernels::quantized::{Format, Quantization};
use engine::kernels::{
    Buffer, Matrix, Pool, Precision, Values, even_spans, parallel, random, vector,
};
use error::{Error, ErrorKind};
use pulp::{Simd, WithSimd};

const TOKENS: usize = 512;
const HIDDEN: usize = 576;
const INNER: usize = 1536;
const RANK: usize = 16;
/// As in a model, a weight has left the caches when its turn comes again.
const UNCACHED_BYTES: usize = 1 << 28;

fn matrix(rows: usize, cols: usize) -> Buffer {
    let mut matrix = Pool::default().take(rows, cols);
    for (value, i) in matrix.iter_mut().zip(0..) {
        *value = (random::derive(1, i) % 2001) as f32 / 1000.0 - 1.0;
    }
    matrix
}

fn time(criterion: &mut Criterion, name: &str, elements: usize, mut work: impl FnMut() + Send) {
    let mut group = criterion.benchmark_group("kernels");
    group.throughput(Throughput::Elements(elements as u64)).bench_function(name, |bencher| {
        bencher.iter_custom(|count| {
            parallel::in_pool(|| {
                let start = std::time::Instant::now();
                (0..count).for_each(|_| work());
                start.elapsed()
            })
        });
    });
}

/// So many multiply-adds of single values, in twelve registers.
struct MultiplyAdds(usize);

impl WithSimd for MultiplyAdds {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (mut sums, half) = black_box(([simd.splat_f32s(1.0); 12], simd.splat_f32s(0.5)));
        for _ in 0..self.0 / (sums.len() * S::F32_LANES) {
            for sum in &mut sums {
                *sum = simd.mul_add_e_f32s(*sum, half, half);
            }
        }
        black_box(sums.map(|sum| simd.reduce_sum_f32s(sum)));
    }
}

fn limit(criterion: &mut Criterion) {
    let (tasks, each) = (16 * rayon::current_num_threads(), 3 << 22);
    time(criterion, "limit", 2 * tasks * each, || {
        parallel::for_each(0..tasks, |_| pulp::Arch::new().dispatch(MultiplyAdds(each)));
    });
}

fn memory(criterion: &mut Criterion) {
    let values = matrix(1, UNCACHED_BYTES / size_of::<f32>());
    time(criterion, "memory", UNCACHED_BYTES, || {
        parallel::for_each(values.chunks(1 << 20), |part| _ = black_box(vector::sum(part)));
    });
}

/// The layers that widen, in SmolLM2-135M, Llama-3.2-1B and Llama-3.1-8B.
fn products(criterion: &mut Criterion) {
    let forms = [
        ("f32", None),
        ("16-bit", None),
        ("int8", Some(Quantization::Int8)),
        ("nf4", Some(Quantization::Nf4)),
    ];
    for (hidden, inner) in [(HIDDEN, INNER), (2048, 8192), (4096, 14_336)] {
        let (values, pool) = (matrix(inner, hidden), Pool::default());
        for (name, method) in forms {
            let weight = || {
                let dense = Matrix::new(Values::rounded(&values, Precision::Bf16), inner, hidden);
                method.and_then(|method| dense.quantized(Format::new(method))).unwrap_or(dense)
            };
            let bytes = weight().bytes();
            let weights = Vec::from_iter((0..UNCACHED_BYTES.div_ceil(bytes)).map(|_| weight()));
            for (pass, rows) in [("forward", TOKENS), ("backward", TOKENS), ("one token", 1)] {
                let (mut x, mut y) = (matrix(rows, hidden), matrix(rows, inner));
                let mut weights = weights.iter().map(Rhs::from).cycle();
                let elements = if rows == 1 { bytes } else { 2 * rows * hidden * inner };
                time(criterion, &format!("{hidden} {name} {pass}"), elements, || {
                    let weight = weights.next().expect("a cycle has no end");
                    let weight = weight.in_integers(name != "f32");
                    let sum = match pass {
                        "backward" => Sum::of(x.view_mut(), Write::Replace, y.view(), weight),
                        _ => Sum::of(y.view_mut(), Write::Replace, x.view(), weight.t()),
                    };
                    compute(&pool, vec![sum]);
                });
            }
        }
    }
}

fn adapters(criterion: &mut Criterion) {
    let (x, mut u, mut a) = (matrix(TOKENS, INNER), matrix(TOKENS, RANK), matrix(RANK, INNER));
    let (mut b, work) = (matrix(INNER, RANK), 2 * TOKENS * INNER * RANK);
    time(criterion, "adapter down", work, || {
        product(u.view_mut(), Write::Replace, x.view(), a.view().t())
    });
    time(criterion, "adapter gradient of A", work, || {
        product(a.view_mut(), Write::Replace, u.view().t(), x.view())
    });
    time(criterion, "adapter gradient of B", work, || {
        product(b.view_mut(), Write::Replace, x.view().t(), u.view())
    });
}

fn attention(criterion: &mut Criterion) {
    let heads = Heads::new(9, 3, 64, 0.125, AttnMask::Causal);
    for len in [256, 2048] {
        let rows = len.max(TOKENS);
        let (x, dy) = (matrix(rows, heads.key_values().end), matrix(rows, HIDDEN));
        let (sequences, triangle) = (Vec::from_iter(even_spans(rows, len)), rows * len * HIDDEN);
        time(criterion, &format!("attention {len} forward"), 2 * triangle, || {
            black_box(heads.forward(&x, &sequences, &[], &|_, _, _| {}, Default::default()));
        });
        time(criterion, &format!("attention {len} backward"), 5 * triangle, || {
            heads.backward(
                &mut x.clone(),
                &sequences,
                &dy,
                &|_, _, _| {},
                Default::default(),
                None,
            );
        });
    }
}

fn rows(criterion: &mut Criterion) {
    let (x, weight) = (matrix(TOKENS, HIDDEN), matrix(1, HIDDEN));
    let normalizer = Normalizer { centered: false, epsilon: 1e-5 };
    time(criterion, "rms norm", x.len(), || drop(normalizer.forward(&x, &weight, None)));
    let x = matrix(TOKENS, 2 * INNER);
    time(criterion, "swiglu", x.len(), || drop(activation::forward(Function::Silu, true, &x)));
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for bench in [limit, memory, products, adapters, attention, rows] {
        bench(&mut criterion);
    }
    criterion.final_summary();
}
