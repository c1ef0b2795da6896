//! Randomness as a function of keys, so that it can be drawn again in any order.

use super::simd::vectorized;

/// Derives a key from a key and a number, with SplitMix64's finalizer.
pub(crate) fn derive(key: u64, number: u64) -> u64 {
    let mix = |mut z: u64| {
        z = z.wrapping_add(0x9e37_79b9_7f4a_7c15);
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    };
    mix(mix(key) ^ number)
}

/// The key of a name, such as a layer's path.
pub(crate) fn key_of(name: &str) -> u64 {
    name.bytes().fold(0, |key, byte| derive(key, byte.into()))
}

/// A value is dropped if its hash is below this.
pub(crate) fn dropout_threshold(probability: f32) -> u32 {
    (f64::from(probability) * 2f64.powi(32)) as u32
}

/// Zeroes each value with the given probability and scales the others up to keep the mean.
/// Which are zeroed depends on `key` and their index alone.
pub(crate) fn dropout(row: &mut [f32], key: u64, probability: f32) {
    /// MurmurHash3's finalizer.
    #[inline(always)]
    fn mix(mut h: u32) -> u32 {
        h = (h ^ (h >> 16)).wrapping_mul(0x85eb_ca6b);
        h = (h ^ (h >> 13)).wrapping_mul(0xc2b2_ae35);
        h ^ (h >> 16)
    }
    let threshold = dropout_threshold(probability);
    let gain = (1.0 - probability).recip();
    let (low, high) = (key as u32, (key >> 32) as u32);
    vectorized! {
        for (i, value) in row.iter_mut().enumerate() {
            let draw = mix(mix(low.wrapping_add(i as u32)) ^ high);
            *value *= if draw < threshold { 0.0 } else { gain };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dropout_has_its_rate_keeps_the_mean_and_is_independent_between_keys() {
        let [a, b] = [0, 1].map(|number| {
            let mut row = vec![1.0; 200_000];
            dropout(&mut row, derive(7, number), 0.25);
            row
        });
        let share = |count: usize| count as f64 / 200_000.0;
        assert!((share(a.iter().filter(|&&v| v == 0.0).count()) - 0.25).abs() < 0.005);
        assert!(a.iter().all(|&v| v == 0.0 || v == 1.0 / 0.75));
        for other in [&b[..], &a[1..]] {
            let both = a.iter().zip(other).filter(|&(&a, &b)| a == 0.0 && b == 0.0).count();
            assert!((share(both) - 0.0625).abs() < 0.003);
        }
    }
}
