//! The kinds of layer that have a matrix.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// `[out, in]`
    Linear,
    /// Also `[out, in]` here, but transposed in its checkpoint, which PEFT wants to be told.
    Conv1D,
    /// `[vocabulary, dim]`, that is `[in, out]`
    Embedding,
    /// A convolution over `k` tokens: `[out, in · k]`, and `[out, in, k]` in its checkpoint.
    Convolution(usize),
}
