//! Writes a safetensors file. The `safetensors` crate's writer orders metadata at random, so its
//! files differ from run to run.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::io::{self, Write};

use safetensors::Dtype;
use serde_json::{Map, Value, json};

use crate::engine::kernels::{Precision, Values};
use crate::error::Result;

pub(crate) fn dtype_of(precision: Precision) -> Dtype {
    match precision {
        Precision::F32 => Dtype::F32,
        Precision::Bf16 => Dtype::BF16,
        Precision::F16 => Dtype::F16,
    }
}

/// That of the float types that can be computed with.
pub(crate) fn precision_of(dtype: Dtype) -> Option<Precision> {
    [Precision::F32, Precision::Bf16, Precision::F16]
        .into_iter()
        .find(|&one| dtype_of(one) == dtype)
}

/// A tensor to write.
pub(crate) struct Entry<'a> {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    data: Data<'a>,
}

enum Data<'a> {
    Ready(Cow<'a, [u8]>),
    /// Made when its turn comes, so that one such tensor is in memory at a time.
    Later(Box<dyn FnOnce() -> Result<Values> + 'a>),
}

impl<'a> Entry<'a> {
    pub fn new(
        name: String,
        dtype: Dtype,
        shape: &[usize],
        bytes: impl Into<Cow<'a, [u8]>>,
    ) -> Self {
        let bytes = bytes.into();
        assert_eq!(shape.iter().product::<usize>() * dtype.bitsize(), 8 * bytes.len());
        Self { name, dtype, shape: shape.into(), data: Data::Ready(bytes) }
    }

    /// An error from `make` ends the writing, inside an [`io::Error`].
    pub fn later(
        name: String,
        shape: &[usize],
        precision: Precision,
        make: impl FnOnce() -> Result<Values> + 'a,
    ) -> Self {
        Self {
            name,
            dtype: dtype_of(precision),
            shape: shape.into(),
            data: Data::Later(Box::new(make)),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }

    pub fn floats(name: String, shape: &[usize], values: &'a [f32]) -> Self {
        Self::new(name, Dtype::F32, shape, bytemuck::cast_slice(values))
    }

    pub fn values(name: String, shape: &[usize], values: &'a Values) -> Self {
        Self::new(name, dtype_of(values.precision()), shape, values.as_bytes())
    }

    pub fn owned(name: String, shape: &[usize], values: Values) -> Self {
        Self::later(name, shape, values.precision(), || Ok(values))
    }
}

/// `metadata` go into the header's free-form part, after the entry that PyTorch's readers look for.
pub(crate) fn write_tensors(
    out: &mut impl Write,
    mut entries: Vec<Entry<'_>>,
    metadata: impl IntoIterator<Item = (&'static str, String)>,
) -> io::Result<()> {
    // The widest types go first, so that every tensor is aligned.
    entries.sort_by_cached_key(|entry| (Reverse(entry.dtype.bitsize()), entry.name.clone()));
    let metadata: Value = [("format", "pt".into())].into_iter().chain(metadata).collect();
    let mut header = Map::from_iter([("__metadata__".into(), metadata)]);
    let mut end = 0;
    for entry @ Entry { name, dtype, shape, .. } in &entries {
        let offsets = [end, end + entry.bytes()];
        header.insert(
            name.clone(),
            json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets }),
        );
        end = offsets[1];
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    entries.into_iter().try_for_each(|entry| match (entry.bytes(), entry.data) {
        (_, Data::Ready(bytes)) => out.write_all(&bytes),
        (len, Data::Later(make)) => {
            let values = make().map_err(io::Error::other)?;
            assert_eq!(values.as_bytes().len(), len);
            out.write_all(values.as_bytes())
        }
    })
}
