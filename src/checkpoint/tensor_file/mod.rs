//! Reads a safetensors, PyTorch or GGUF file tensor by tensor. It is not mapped, so no page is in
//! memory twice.

mod gguf;
mod location;
mod pickle;
mod safe;
mod torch;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::Dtype;

pub(super) use gguf::Packed;
use location::Location;

use crate::engine::kernels::Values;
use crate::error::{Error, ErrorKind, Result};

#[cfg(target_endian = "big")]
compile_error!("tensors are read in place, which needs a little-endian target");

pub(crate) struct TensorFile {
    path: PathBuf,
    file: File,
    tensors: BTreeMap<String, Location>,
    /// Those of a GGUF file, which have to be decoded.
    packed: Arc<BTreeMap<String, Packed>>,
    /// Tensors of another file that count as its own, each with its name there.
    joined: BTreeMap<String, (Arc<Self>, String)>,
    metadata: safe::FileMetadata,
    pub(super) kind: ErrorKind,
}

impl TensorFile {
    /// Reads what the file says of its tensors; its first bytes decide the format. Faults are
    /// errors of `kind`.
    pub fn open(path: &Path, kind: ErrorKind) -> Result<Self> {
        let fault = |what: String| Error::new(kind, format!("{} {what}", path.display()));
        let mut file = File::open(path).map_err(Error::io("read", path))?;
        let size = file.metadata().map_err(Error::io("read", path))?.len();
        if size < 8 {
            return Err(fault(safe::truncated(size, 8)));
        }
        let mut start = [0; 8];
        file.read_exact(&mut start).map_err(Error::io("read", path))?;
        let (tensors, metadata) = if &start == b"version " {
            Err("is a Git LFS pointer, not the weights; run `git lfs pull`".into())
        } else if torch::is_start(&start) {
            torch::index(&file, &start, size).map(|tensors| (tensors, safe::FileMetadata::new()))
        } else {
            safe::index(&file, start, size)
        }
        .map_err(fault)?;
        let (packed, joined) = Default::default();
        Ok(Self { path: path.into(), file, tensors, packed, joined, metadata, kind })
    }

    pub(super) fn of_gguf(path: &Path, packed: Arc<BTreeMap<String, Packed>>) -> Result<Self> {
        let file = File::open(path).map_err(Error::io("read", path))?;
        let tensors = packed.iter().map(|(name, one)| (name.clone(), one.location())).collect();
        let (metadata, kind) = (safe::FileMetadata::new(), ErrorKind::Model);
        Ok(Self {
            path: path.into(),
            file,
            tensors,
            packed,
            joined: BTreeMap::new(),
            metadata,
            kind,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn names(&self) -> Vec<String> {
        self.tensors.keys().cloned().collect()
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.tensors.get(name)?.shape)
    }

    pub fn dtype(&self, name: &str) -> Option<Dtype> {
        Some(self.tensors.get(name)?.dtype)
    }

    /// An entry of the header's free-form part.
    pub(super) fn metadata(&self, key: &str) -> Option<&str> {
        Some(self.metadata.get(key)?)
    }

    pub fn fault(&self, name: &str, what: &str) -> Error {
        Error::new(self.kind, format!("tensor `{name}` {what}")).at(self.path.display())
    }

    /// A tensor's bytes, whatever its type, as `u8` or `i8`.
    pub fn read_bytes<T: bytemuck::Pod>(&self, name: &str) -> Result<Vec<T>> {
        const { assert!(size_of::<T>() == 1) };
        if self.packed.contains_key(name) {
            return Ok(bytemuck::cast_slice(self.read(name)?.as_bytes()).into());
        }
        self.read_as(self.locate(name)?)
    }

    /// The bytes at one `index` of a tensor's first dimension.
    pub(super) fn read_slice_bytes(&self, name: &str, index: usize) -> Result<Vec<u8>> {
        self.read_as(&self.locate(name)?.slice(index))
    }

    /// A tensor's values, which must all be finite.
    pub fn read(&self, name: &str) -> Result<Values> {
        match self.joined.get(name) {
            Some((other, stored)) => other.read(stored),
            None => self.read_slice(name, None),
        }
    }

    /// Lists and [reads](Self::read) the tensors of `other` too, under their `new` names.
    pub fn join(&mut self, other: Self, new: impl Fn(&str) -> String) {
        let other = Arc::new(other);
        for (name, location) in &other.tensors {
            self.tensors.insert(new(name), location.clone());
            self.joined.insert(new(name), (other.clone(), name.clone()));
        }
    }

    /// The same, or only those at one `index` of its first dimension.
    pub(super) fn read_slice(&self, name: &str, index: Option<usize>) -> Result<Values> {
        let whole = self.locate(name)?;
        let slice = index.map(|index| whole.slice(index));
        let tensor = slice.as_ref().unwrap_or(whole);
        let values = match tensor.dtype {
            _ if self.packed.contains_key(name) => self.packed[name].read(&self.path)?,
            Dtype::F32 => Values::F32(self.read_as(tensor)?),
            Dtype::BF16 => Values::Bf16(self.read_as(tensor)?),
            Dtype::F16 => Values::F16(self.read_as(tensor)?),
            other => {
                return Err(
                    self.fault(name, &format!("is {other}; only F32, F16 and BF16 are supported"))
                );
            }
        };
        if values.is_finite() { Ok(values) } else { Err(self.fault(name, "holds NaN or infinity")) }
    }

    /// Changes the names that its tensors are known by, and leaves out those that get none.
    pub fn rename(&mut self, new: impl Fn(&str) -> Option<String>) {
        let renamed = std::mem::take(&mut self.tensors).into_iter();
        self.tensors = renamed.filter_map(|(name, tensor)| Some((new(&name)?, tensor))).collect();
    }

    fn locate(&self, name: &str) -> Result<&Location> {
        self.tensors.get(name).ok_or_else(|| self.fault(name, "is missing"))
    }

    /// In row-major order. An element is one or more `T`.
    fn read_as<T: bytemuck::Pod>(&self, tensor: &Location) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec::<T>(tensor.len / size_of::<T>());
        read_at(&self.file, tensor.start, bytemuck::cast_slice_mut(&mut values))
            .map_err(Error::io("read", &self.path))?;
        let Some(strides) = &tensor.strides else { return Ok(values) };
        let width = tensor.dtype.bitsize() / 8 / size_of::<T>();
        let elements = (0..tensor.shape.iter().product()).flat_map(|index: usize| {
            let axes = tensor.shape.iter().zip(strides).rev();
            let (_, at) = axes.fold((index, 0), |(rest, at), (size, stride)| {
                (rest / size, at + rest % size * stride)
            });
            &values[at * width..][..width]
        });
        Ok(elements.copied().collect())
    }
}

/// On several threads, since most of the time goes into faulting in the memory.
#[cfg(unix)]
fn read_at(file: &File, start: u64, bytes: &mut [u8]) -> io::Result<()> {
    use std::os::unix::fs::FileExt;
    const PART: usize = 256 << 10;
    let read = |(i, part): (usize, &mut [u8])| file.read_exact_at(part, start + (i * PART) as u64);
    crate::engine::kernels::parallel::map(bytes.chunks_mut(PART).enumerate(), read)
        .into_iter()
        .collect()
}

#[cfg(not(unix))]
fn read_at(mut file: &File, start: u64, bytes: &mut [u8]) -> io::Result<()> {
    // Threads that read one file share its position.
    static READING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _alone = READING.lock();
    io::Seek::seek(&mut file, io::SeekFrom::Start(start))?;
    file.read_exact(bytes)
}
