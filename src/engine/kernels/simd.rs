//! Chooses the instruction set at run time.

use std::sync::LazyLock;

use pulp::{Arch, Simd, WithSimd};

/// The environment variable that names another path than the fastest.
const VARIABLE: &str = "CANDLE_TUNE_SIMD";

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
struct Path {
    name: &'static str,
    arch: Arch,
    pairing: Pairing,
}

/// How 16-bit pairs are multiplied, at the full width of a register.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(super) enum Pairing {
    /// As integers, and then added.
    Plain,
    /// As integers, and added in the same instruction.
    Vnni,
    /// Likewise, but with [additions in place of some multiplications](super::winograd).
    Winograd,
    Bf16,
}

/// The default first. Those in bf16 are never it: they are no faster on x86, and on ARM they have
/// run only in an emulator.
fn paths() -> Vec<Path> {
    use Pairing::*;
    let mut paths = Vec::new();
    let mut add = |name, arch: Option<Arch>, pairing| {
        paths.extend(arch.map(|arch| Path { name, arch, pairing }));
    };
    #[cfg(target_arch = "x86_64")]
    {
        let avx512 = pulp::x86::V4::try_new().map(Arch::V4);
        let avx2 = pulp::x86::V3::try_new().map(Arch::V3);
        let vnni = avx512.filter(|_| is_x86_feature_detected!("avx512vnni"));
        add("avx512-winograd", vnni.filter(|_| has_spare_adders()), Winograd);
        add("avx512-vnni", vnni, Vnni);
        add("avx512-winograd", vnni.filter(|_| !has_spare_adders()), Winograd);
        add("avx512", avx512, Plain);
        add("avx512-bf16", avx512.filter(|_| is_x86_feature_detected!("avx512bf16")), Bf16);
        add("avx2-vnni", avx2.filter(|_| is_x86_feature_detected!("avxvnni")), Vnni);
        add("avx2", avx2, Plain);
    }
    #[cfg(target_arch = "aarch64")]
    {
        let neon = pulp::aarch64::Neon::try_new().map(Arch::Neon);
        add("neon", neon, Plain);
        add("neon-bf16", neon.filter(|_| std::arch::is_aarch64_feature_detected!("bf16")), Bf16);
    }
    add("scalar", Some(Arch::Scalar), Plain);
    paths
}

/// Whether it adds two registers while it multiplies two, as AMD's family 26 (Zen 5) does. On
/// Intel's chips, the additions would take the multiplications' place.
#[cfg(target_arch = "x86_64")]
fn has_spare_adders() -> bool {
    let [vendor, version] = [0, 1].map(std::arch::x86_64::__cpuid);
    let family = (version.eax >> 8 & 0xf) + (version.eax >> 20 & 0xff);
    vendor.ebx.to_le_bytes() == *b"Auth" && family == 26
}

fn asked_for() -> Option<String> {
    Some(std::env::var_os(VARIABLE)?.to_string_lossy().into_owned()).filter(|name| !name.is_empty())
}

static CHOSEN: LazyLock<Path> = LazyLock::new(|| {
    let (paths, name) = (paths(), asked_for());
    *paths.iter().find(|path| Some(path.name) == name.as_deref()).unwrap_or(&paths[0])
});

#[inline(always)]
fn path() -> Path {
    #[cfg(test)]
    return forced::PATH.get();
    #[cfg(not(test))]
    *CHOSEN
}

/// The name of the path in use, or what is wrong with the one that [`VARIABLE`] asks for.
pub(crate) fn name() -> Result<&'static str, String> {
    match asked_for() {
        Some(name) if name != CHOSEN.name => {
            let names: Vec<_> = paths().iter().map(|path| path.name).collect();
            Err(format!("{VARIABLE} is `{name}`, but this CPU has only {}", names.join(", ")))
        }
        _ => Ok(CHOSEN.name),
    }
}

/// Runs `op`, compiled for the chosen instruction set.
#[inline(always)]
pub(super) fn dispatch<Op: WithSimd>(op: Op) -> Op::Output {
    #[cfg(test)]
    if path().name == forced::EMULATED {
        return pulp::Scalar512b.vectorize(op);
    }
    path().arch.dispatch(op)
}

#[inline(always)]
pub(super) fn pairing() -> Pairing {
    path().pairing
}

/// The chosen instruction set, if it is AVX2.
#[cfg(target_arch = "x86_64")]
pub(super) fn avx2() -> Option<pulp::x86::V3> {
    if let Arch::V3(simd) = path().arch { Some(simd) } else { None }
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
        $crate::engine::kernels::simd::run(#[inline(always)] || { $($body)* })
    };
}
pub(super) use vectorized;

/// Defines a function whose body is compiled once per instruction set, with that set as `simd: S`.
/// Its references must all have the lifetime `'a`. Whatever it calls must be `#[inline(always)]`.
macro_rules! dispatched {
    (
        $(#[$attribute:meta])*
        $visibility:vis fn $name:ident<$a:lifetime, $S:ident>(
            $simd:ident, $($argument:ident: $type:ty),+ $(,)?
        ) $(-> $output:ty)? $body:block
    ) => {
        $(#[$attribute])*
        $visibility fn $name<$a>($($argument: $type),+) $(-> $output)? {
            struct Call<$a>(($($type,)+));
            #[allow(unused_parens)]
            impl<$a> pulp::WithSimd for Call<$a> {
                type Output = ($($output)?);
                #[inline(always)]
                fn with_simd<$S: pulp::Simd>(self, $simd: $S) -> Self::Output {
                    #[allow(unused_mut)]
                    let ($(mut $argument,)+) = self.0;
                    $body
                }
            }
            $crate::engine::kernels::simd::dispatch(Call(($($argument,)+)))
        }
    };
}
pub(super) use dispatched;

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
#[allow(unsafe_code)]
pub(super) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, and it neither reads nor faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: likewise on every 64-bit ARM CPU.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Asks for all cache lines of `values`.
#[inline(always)]
pub(super) fn prefetch_all<T>(values: &[T]) {
    let (start, end) = (values.as_ptr().cast::<u8>(), size_of_val(values));
    let mut at = 0;
    while at < end + start.addr() % 64 {
        prefetch(start.wrapping_add(at));
        at += 64;
    }
}

/// The `f32` values in one register, and the number of registers.
pub(super) fn registers() -> (usize, usize) {
    struct Registers;
    impl WithSimd for Registers {
        type Output = (usize, usize);
        fn with_simd<S: Simd>(self, _: S) -> (usize, usize) {
            (S::F32_LANES, S::REGISTER_COUNT)
        }
    }
    dispatch(Registers)
}

#[cfg(test)]
pub(crate) mod forced {
    use std::cell::Cell;

    use super::{Arch, CHOSEN, Pairing, Path, paths};

    /// AVX-512's width in plain arithmetic, which checks its layouts on any machine.
    pub(super) const EMULATED: &str = "emulated";

    thread_local! {
        pub(super) static PATH: Cell<Path> = Cell::new(*CHOSEN);
    }

    /// Runs `test` on three threads, once on each path that the CPU has, but those in bf16.
    pub(crate) fn on_every_path(test: impl Fn() + Sync) {
        let emulated = Path { name: EMULATED, arch: Arch::Scalar, pairing: Pairing::Plain };
        let exact = paths().into_iter().filter(|path| path.pairing != Pairing::Bf16);
        on_each(exact.chain([emulated]), test);
    }

    pub(crate) fn on_paths_in_bf16(test: impl Fn() + Sync) {
        on_each(paths().into_iter().filter(|path| path.pairing == Pairing::Bf16), test);
    }

    /// The result of `work` on the path of that name, if the CPU has it.
    pub(crate) fn on_path<R: Send>(name: &str, work: impl Fn() -> R + Sync) -> Option<R> {
        paths().into_iter().find(|path| path.name == name).map(|path| on(path, &work))
    }

    fn on_each(paths: impl Iterator<Item = Path>, test: impl Fn() + Sync) {
        paths.for_each(|path| on(path, &test));
    }

    fn on<R: Send>(path: Path, work: &(impl Fn() -> R + Sync)) -> R {
        println!("on {}", path.name);
        let pool =
            rayon::ThreadPoolBuilder::new().num_threads(3).start_handler(move |_| PATH.set(path));
        pool.build().unwrap().install(work)
    }
}
