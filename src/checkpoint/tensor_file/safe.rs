//! Finds the tensors in a safetensors file.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;

use safetensors::tensor::Metadata;

use super::Location;

/// The format's own limit on a header.
const MAX_HEADER: u64 = 100_000_000;

/// The header's free-form part.
pub(super) type FileMetadata = HashMap<String, String>;

pub(super) fn truncated(size: u64, needed: u64) -> String {
    format!("is truncated: it has {size} bytes and needs {needed}")
}

/// Reads the header after `start`, and checks it against the file's size. An error is what follows
/// the file's name.
pub(super) fn index(
    mut file: impl Read,
    start: [u8; 8],
    size: u64,
) -> Result<(BTreeMap<String, Location>, FileMetadata), String> {
    let header_len = u64::from_le_bytes(start);
    if header_len > MAX_HEADER {
        return Err("is not a safetensors file, nor one of PyTorch's".into());
    }
    let data_start = 8 + header_len;
    if data_start > size {
        return Err(truncated(size, data_start));
    }
    let mut header = vec![0; header_len as usize];
    file.read_exact(&mut header).map_err(|cause| format!("cannot be read: {cause}"))?;
    let header: Metadata = serde_json::from_slice(&header)
        .map_err(|cause| format!("has a damaged header: {cause}"))?;
    let needed = data_start.saturating_add(header.data_len() as u64);
    if needed > size {
        return Err(truncated(size, needed));
    } else if needed < size {
        return Err(format!("is damaged: it has {size} bytes and should have {needed}"));
    }
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let (first, end) = info.data_offsets;
        let (start, shape) = (data_start + first as u64, info.shape.clone());
        (name, Location { dtype: info.dtype, shape, start, len: end - first, strides: None })
    });
    Ok((tensors.collect(), header.metadata().clone().unwrap_or_default()))
}
