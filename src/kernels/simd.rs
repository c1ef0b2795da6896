//! Chooses the instruction set at run time.

use std::sync::LazyLock;

use pulp::{Arch, Simd, WithSimd};

static NATIVE: LazyLock<Arch> = LazyLock::new(Arch::new);

/// Runs `op`, compiled for the best instruction set that this CPU has.
#[inline(always)]
pub(super) fn dispatch<Op: WithSimd>(op: Op) -> Op::Output {
    #[cfg(test)]
    match forced::PATH.get() {
        forced::Path::Arch(arch) => arch.dispatch(op),
        forced::Path::FourLanes => pulp::Scalar128b.vectorize(op),
        forced::Path::SixteenLanes => pulp::Scalar512b.vectorize(op),
    }
    #[cfg(not(test))]
    NATIVE.dispatch(op)
}

/// AVX2, if the chosen instruction set includes it, for what the portable operations cannot say.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) fn avx2() -> Option<pulp::x86::V3> {
    #[cfg(test)]
    let forced::Path::Arch(arch) = forced::PATH.get() else { return None };
    #[cfg(not(test))]
    let arch = *NATIVE;
    match arch {
        Arch::V3(simd) => Some(simd),
        Arch::V4(simd) => Some(*simd),
        _ => None,
    }
}

/// The bound makes the closure `FnOnce` from the start. One that is inferred to be `Fn` is called
/// through a shim, which may not be inlined and is then compiled without the wider instructions.
#[inline(always)]
pub(super) fn run<R>(body: impl FnOnce() -> R) -> R {
    dispatch(body)
}

/// Compiles a block of plain loops once per instruction set, for the compiler to vectorize.
/// Whatever the block calls must be `#[inline(always)]`.
macro_rules! vectorized {
    ($($body:tt)*) => {
        $crate::kernels::simd::run(#[inline(always)] || { $($body)* })
    };
}
pub(super) use vectorized;

/// Asks for the cache line at `address`, which need not be valid. Only x86-64 acts on it.
#[inline(always)]
#[allow(unsafe_code)]
pub(super) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, and it neither reads nor faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
    let _ = address;
}

/// Asks for all cache lines of `values`.
pub(super) fn prefetch_all<T>(values: &[T]) {
    values.chunks(64 / size_of::<T>()).for_each(|line| prefetch(line.as_ptr()));
}

/// The `f32` values in one register.
pub(super) fn lanes() -> usize {
    struct Lanes;
    impl WithSimd for Lanes {
        type Output = usize;
        fn with_simd<S: Simd>(self, _: S) -> usize {
            S::F32_LANES
        }
    }
    dispatch(Lanes)
}

#[cfg(test)]
pub(crate) mod forced {
    use super::{Arch, NATIVE};
    use std::cell::Cell;

    /// The emulated widths check the layouts of NEON and AVX-512 on any machine.
    #[derive(Clone, Copy)]
    pub(super) enum Path {
        Arch(Arch),
        FourLanes,
        SixteenLanes,
    }

    thread_local! {
        pub(super) static PATH: Cell<Path> = Cell::new(Path::Arch(*NATIVE));
    }

    /// Runs `test` once per SIMD path, on three threads.
    pub(crate) fn on_every_path(test: impl Fn() + Sync) {
        let paths = [
            Some(Path::Arch(*NATIVE)),
            Some(Path::Arch(Arch::Scalar)),
            Some(Path::FourLanes),
            Some(Path::SixteenLanes),
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V4::try_new()
                .and(pulp::x86::V3::try_new())
                .map(|v3| Path::Arch(Arch::V3(v3))),
        ];
        for path in paths.into_iter().flatten() {
            let pool = rayon::ThreadPoolBuilder::new()
                .num_threads(3)
                .start_handler(move |_| PATH.set(path));
            pool.build().unwrap().install(&test);
        }
    }
}
