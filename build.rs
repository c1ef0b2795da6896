//! With the feature `cuda`, compiles the kernels to PTX. The driver finishes that for any GPU.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const SOURCE: &str = "src/device/cuda/kernels.cu";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    println!("cargo::rerun-if-changed={SOURCE}");
    println!("cargo::rerun-if-changed=src/device/cuda/views.cuh");
    println!("cargo::rerun-if-env-changed=NVCC");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join("kernels.ptx");
    let mut nvcc = Command::new(env::var_os("NVCC").unwrap_or("nvcc".into()));
    match nvcc.args(["--ptx", "-O3", "-std=c++17", SOURCE, "-o"]).arg(out).status() {
        Ok(status) if status.success() => {}
        Ok(status) => println!("cargo::error=nvcc failed on {SOURCE} ({status})"),
        Err(cause) => {
            println!("cargo::error=cannot run nvcc ({cause}); put it on PATH, or set NVCC")
        }
    }
}
