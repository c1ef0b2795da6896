//! Reads a safetensors file tensor by tensor. It is not mapped, so no page is in memory twice.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::error::{Error, ErrorKind, Result};
use crate::kernels::Values;

#[cfg(target_endian = "big")]
compile_error!("tensors are read in place, which needs a little-endian target");

/// The format's own limit on a header.
const MAX_HEADER: u64 = 100_000_000;

pub(crate) struct TensorFile {
    path: PathBuf,
    file: File,
    header: Metadata,
    data_start: u64,
    kind: ErrorKind,
}

impl TensorFile {
    /// Reads the header, and checks it against the file's size. Faults are errors of `kind`.
    pub fn open(path: &Path, kind: ErrorKind) -> Result<Self> {
        let fault = |what: String| Error::new(kind, format!("{} {what}", path.display()));
        let mut file = File::open(path).map_err(Error::io("read", path))?;
        let size = file.metadata().map_err(Error::io("read", path))?.len();
        let truncated =
            |needed: u64| fault(format!("is truncated: it has {size} bytes and needs {needed}"));
        if size < 8 {
            return Err(truncated(8));
        }
        let mut start = [0; 8];
        file.read_exact(&mut start).map_err(Error::io("read", path))?;
        let header_len = u64::from_le_bytes(start);
        if &start == b"version " {
            return Err(fault("is a Git LFS pointer, not the weights; run `git lfs pull`".into()));
        } else if header_len > MAX_HEADER {
            return Err(fault("is not a safetensors file".into()));
        } else if 8 + header_len > size {
            return Err(truncated(8 + header_len));
        }
        let mut header = vec![0; header_len as usize];
        file.read_exact(&mut header).map_err(Error::io("read", path))?;
        let header: Metadata = serde_json::from_slice(&header)
            .map_err(|cause| fault(format!("has a damaged header: {cause}")))?;
        let data_start = 8 + header_len;
        match data_start.saturating_add(header.data_len() as u64) {
            needed if needed > size => Err(truncated(needed)),
            needed if needed < size => {
                Err(fault(format!("is damaged: it has {size} bytes and should have {needed}")))
            }
            _ => Ok(Self { path: path.into(), file, header, data_start, kind }),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.header.info(name)?.shape)
    }

    pub fn dtype(&self, name: &str) -> Option<Dtype> {
        Some(self.header.info(name)?.dtype)
    }

    /// An entry of the header's free-form part.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        Some(self.header.metadata().as_ref()?.get(key)?)
    }

    /// A tensor's bytes, whatever its type, as `u8` or `i8`.
    pub fn read_bytes<T: bytemuck::Pod>(&self, name: &str) -> Result<Vec<T>> {
        const { assert!(size_of::<T>() == 1) };
        let info = self.header.info(name).ok_or_else(|| self.fault(name, "is missing"))?;
        self.read_as(info.data_offsets)
    }

    pub fn fault(&self, name: &str, what: &str) -> Error {
        Error::new(self.kind, format!("tensor `{name}` {what}")).at(self.path.display())
    }

    /// A tensor's values, which must all be finite.
    pub fn read(&self, name: &str) -> Result<Values> {
        let fault = |what: &str| self.fault(name, what);
        let info = self.header.info(name).ok_or_else(|| fault("is missing"))?;
        let values = match info.dtype {
            Dtype::F32 => Values::F32(self.read_as(info.data_offsets)?),
            Dtype::BF16 => Values::Bf16(self.read_as(info.data_offsets)?),
            Dtype::F16 => Values::F16(self.read_as(info.data_offsets)?),
            other => {
                return Err(fault(&format!("is {other}; only F32, F16 and BF16 are supported")));
            }
        };
        if values.is_finite() { Ok(values) } else { Err(fault("holds NaN or infinity")) }
    }

    fn read_as<T: bytemuck::Pod>(&self, (start, end): (usize, usize)) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); (end - start) / size_of::<T>()];
        let mut file = &self.file;
        file.seek(SeekFrom::Start(self.data_start + start as u64))
            .and_then(|_| file.read_exact(bytemuck::cast_slice_mut(&mut values)))
            .map_err(Error::io("read", &self.path))?;
        Ok(values)
    }
}
