//! Writes a safetensors file. The `safetensors` crate's writer orders metadata at random, so its
//! files differ from run to run.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::io::{self, Write};

use safetensors::Dtype;
use serde_json::{Map, Value, json};

use crate::kernels::{Precision, Values};

pub(crate) fn dtype_of(precision: Precision) -> Dtype {
    match precision {
        Precision::F32 => Dtype::F32,
        Precision::Bf16 => Dtype::BF16,
        Precision::F16 => Dtype::F16,
    }
}

/// A tensor to write.
pub(crate) struct Entry<'a> {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Cow<'a, [u8]>,
}

impl<'a> Entry<'a> {
    pub(super) fn new(
        name: String,
        dtype: Dtype,
        shape: &[usize],
        bytes: impl Into<Cow<'a, [u8]>>,
    ) -> Self {
        let bytes = bytes.into();
        assert_eq!(shape.iter().product::<usize>() * dtype.bitsize(), 8 * bytes.len());
        Self { name, dtype, shape: shape.into(), bytes }
    }

    pub fn floats(name: String, shape: &[usize], values: &'a [f32]) -> Self {
        Self::new(name, Dtype::F32, shape, bytemuck::cast_slice(values))
    }

    pub fn values(name: String, shape: &[usize], values: &'a Values) -> Self {
        Self::new(name, dtype_of(values.precision()), shape, values.as_bytes())
    }

    pub fn into_owned(self) -> Entry<'static> {
        Entry { bytes: self.bytes.into_owned().into(), ..self }
    }
}

/// `notes` go into the header's free-form part, after the entry that PyTorch's readers look for.
pub(crate) fn write_tensors(
    out: &mut impl Write,
    mut entries: Vec<Entry<'_>>,
    notes: impl IntoIterator<Item = (&'static str, String)>,
) -> io::Result<()> {
    // The widest types go first, so that every tensor is aligned.
    entries.sort_by_cached_key(|entry| (Reverse(entry.dtype.bitsize()), entry.name.clone()));
    let notes: Value = [("format", "pt".into())].into_iter().chain(notes).collect();
    let mut header = Map::from_iter([("__metadata__".into(), notes)]);
    let mut end = 0;
    for Entry { name, dtype, shape, bytes } in &entries {
        let offsets = [end, end + bytes.len()];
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
    entries.iter().try_for_each(|entry| out.write_all(&entry.bytes))
}
