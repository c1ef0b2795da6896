//! The kinds of layer that have a matrix.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// `[out, in]`
    Linear,
    /// Also `[out, in]` here, but transposed in its checkpoint, which PEFT wants to be told.
    Conv1D,
    /// `[vocabulary, dim]`, that is `[in, out]`
    Embedding,
    /// A convolution over so many tokens: `[out, in · taps]`, and `[out, in, taps]` in its checkpoint.
    Convolution(usize),
}
