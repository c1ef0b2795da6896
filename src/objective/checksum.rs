//! How a resumed run knows its examples.

use crate::data::Example;
use crate::engine::kernels::random::derive;

pub(super) fn checksum(key: u64, values: &[u32]) -> u64 {
    values.iter().fold(key, |key, &value| derive(key, value.into()))
}

pub(super) fn of_examples(examples: &[Example]) -> u64 {
    examples.iter().fold(0, |key, it| checksum(derive(key, it.ids().len() as u64), it.values()))
}
