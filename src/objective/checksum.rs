//! How a resumed run knows its examples.

use crate::engine::kernels::random::derive;

pub(super) fn checksum(key: u64, values: &[u32]) -> u64 {
    values.iter().fold(key, |key, &value| derive(key, value.into()))
}
