//! `candle-tune doctor`

use candle_tune::candle_core::DType;
use candle_tune::doctor::{self, Check};
use candle_tune::job::Job;
use candle_tune::{Error, ErrorKind, Result};
use serde_json::json;

use crate::console::{Console, Report};

pub fn run(job: Job, is_json: bool, console: &Console) -> Result<Report> {
    // The first lines name the device, so the job need not.
    let backend = job.on_event(|_| {}).backend()?;
    let (simd, threads) = (candle_tune::simd()?, rayon::current_num_threads());
    let show = |line: String| {
        if is_json {
            console.note(&line);
            return Ok(());
        }
        console.result(&line)
    };
    let features = [
        ("cuda", cfg!(feature = "cuda")),
        ("metal", cfg!(feature = "metal")),
        ("mpi", cfg!(feature = "mpi")),
    ];
    let features =
        Vec::from_iter(features.into_iter().filter_map(|(name, is_on)| is_on.then_some(name)));
    let built = if features.is_empty() {
        "without cuda, metal or mpi".into()
    } else {
        format!("with {}", features.join(", "))
    };
    show(format!(
        "candle-tune {}, built {built}\ndevice: {backend}\nSIMD: {simd}\nthreads: {threads}",
        env!("CARGO_PKG_VERSION")
    ))?;

    // bf16's rounding could hide a small fault, so a device that works in it is checked in f32 too.
    let mut backends = vec![backend.clone().with_dtype(DType::F32)?];
    backends.extend((backend.dtype() != DType::F32).then(|| backend.clone()));
    let (mut rows, mut failed) = (Vec::new(), Vec::new());
    for backend in &backends {
        let dtype = backend.dtype().as_str();
        show(format!(
            "\n{dtype:<44} {:>8} {:>8} {:>9} {:>10}",
            "error", "allowed", "time", "reference"
        ))?;
        for check in doctor::checks(backend) {
            let Check { name, error, tolerance, duration, reference_duration, .. } = &check;
            let [own, other] = [duration, reference_duration].map(|time| 1e3 * time.as_secs_f64());
            let verdict = if check.passes() { "ok" } else { "FAILED" };
            show(match error {
                Ok(error) => format!(
                    "{name:<44} {error:>8.1e} {tolerance:>8.0e} {own:>6.1} ms {other:>7.1} ms  {verdict}"
                ),
                Err(fault) => format!("{name:<44} {verdict}: {fault}"),
            })?;
            failed.extend((!check.passes()).then(|| format!("{name} in {dtype}")));
            rows.push(json!({
                "name": name, "dtype": dtype, "error": error.as_ref().ok(), "tolerance": tolerance,
                "seconds": own / 1e3, "reference_seconds": other / 1e3,
            }));
        }
    }
    if !failed.is_empty() {
        let message =
            format!("{backend} cannot be trusted; it has failed on {}", failed.join("; "));
        return Err(Error::new(ErrorKind::Tensor, message));
    }
    Ok(Report {
        text: format!("\nAll {} checks have passed.", rows.len()),
        json: json!({ "device": backend.to_string(), "features": features, "simd": simd, "threads": threads, "checks": rows }),
    })
}
