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
    /// A linear layer that weighs experts. It is adapted or quantized only on request.
    Router,
    /// A linear layer of each of so many experts: `[experts · out, in]`, and `[experts, out, in]` in
    /// its checkpoint. Each has factors of its own, which lie one below another too.
    Experts(usize),
}

impl Kind {
    /// The layers that it stands for.
    pub fn count(self) -> usize {
        if let Self::Experts(count) = self { count } else { 1 }
    }

    pub fn is_experts(self) -> bool {
        matches!(self, Self::Experts(_))
    }

    /// Whether it is one of the linear layers that are adapted and quantized without being named.
    pub fn is_linear(self) -> bool {
        matches!(self, Self::Linear | Self::Conv1D | Self::Experts(_))
    }

    /// Whether its factors can start from its weights. PEFT has no such start for the others.
    pub fn is_decomposable(self) -> bool {
        !matches!(self, Self::Embedding | Self::Experts(_))
    }
}
