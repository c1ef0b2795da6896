//! How ranks reach one another.

/// What carries bytes between ranks. All call the same methods in the same order.
pub(super) trait ProcessGroup: Send + Sync {
    /// Every rank's bytes.
    fn gather(&self, own: &[u8]) -> Vec<Vec<u8>>;

    /// Gives every rank the bytes of rank 0.
    fn broadcast(&self, bytes: &mut [u8]);

    /// Gives every rank the same sums.
    fn sum(&self, values: &mut [f32]);
}
