//! Puts the fuzzer's bytes in the place of one file of a sample, and uses the sample as a user
//! would. Any error is fine; a panic, a hang or a huge allocation is a finding. See `fuzz/run`.

#![no_main]

mod mutate;
mod uses;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};

struct Site {
    /// In a copy of its folder.
    file: PathBuf,
    /// If the input is only the header of a safetensors file, what follows that.
    values: Option<Vec<u8>>,
    work: uses::Use,
}

static SITE: LazyLock<Site> = LazyLock::new(|| {
    // libFuzzer's hook would abort even on other crates' panics that the library turns into errors.
    drop(std::panic::take_hook());
    let variable = |name| std::env::var(name).expect("fuzz/run sets it");
    let file = PathBuf::from(variable("FUZZ_FILE"));
    let values = file.extension().is_some_and(|end| end == "safetensors").then(|| {
        let bytes = fs::read(&file).unwrap();
        bytes[8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize..].to_vec()
    });
    Site { file, values, work: uses::named(&variable("FUZZ_USE")) }
});

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(path)
}

fuzz_target!(|bytes: &[u8]| {
    let Site { file, values, work } = &*SITE;
    match values {
        Some(values) => {
            fs::write(file, [&(bytes.len() as u64).to_le_bytes(), bytes, values].concat())
        }
        None => fs::write(file, bytes),
    }
    .unwrap();
    let _ = work(file);
});

fuzz_mutator!(|bytes: &mut [u8], size: usize, most: usize, seed: u32| {
    match mutate::json(&bytes[..size], seed).filter(|text| text.len() <= most) {
        Some(text) => {
            bytes[..text.len()].copy_from_slice(&text);
            text.len()
        }
        None => libfuzzer_sys::fuzzer_mutate(bytes, size, most),
    }
});
