//! What a model computes: its embeddings, a spec for each block, and its head.

use std::sync::Arc;

use crate::engine::kernels::activation::Function;
use crate::engine::kernels::attention::{AttnMask, Heads};

pub(crate) struct Spec {
    pub hidden_size: usize,
    pub embeddings: EmbeddingSpec,
    pub blocks: Vec<BlockSpec>,
    /// That of the norms outside the blocks.
    pub norm: NormSpec,
    pub head: HeadSpec,
    pub deberta: DebertaSpec,
}

/// What only DeBERTa has.
#[derive(Clone, Copy, Default)]
pub(crate) struct DebertaSpec {
    /// Attention to the distance between two tokens.
    pub relative: Option<RelativeSpec>,
    /// Whether there is a norm for the table of distances. It may exist without that table.
    pub has_relative_norm: bool,
    /// The kernel size and the activation of v2's convolution beside the first block.
    pub convolution: Option<(usize, Function)>,
}

#[derive(Clone, Copy)]
pub(crate) struct EmbeddingSpec {
    pub vocab_size: usize,
    /// The tables' width. If it is not the hidden size, a projection follows.
    pub size: usize,
    /// The token whose row gets no gradient.
    pub padding: Option<u32>,
    /// The factor on the token's row.
    pub scale: f32,
    /// The rows of a learned table of positions.
    pub positions: Option<usize>,
    /// RoBERTa's padding token. Positions count from after its id, and skip it.
    pub positions_after: Option<u32>,
    pub token_types: usize,
    pub dropout: f64,
}

/// A block adds an attention branch to its input, and then a feed-forward branch.
#[derive(Clone)]
pub(crate) struct BlockSpec {
    pub attention: AttentionSpec,
    pub mlp: MlpSpec,
    pub branches: BranchSpec,
}

#[derive(Clone)]
pub(crate) struct AttentionSpec {
    pub heads: Heads,
    /// The frequencies of the rotary position embedding.
    pub rope: Option<Arc<[f32]>>,
    /// Whether each head's queries and keys go through a norm.
    pub qk_norm: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub dropout: f64,
}

#[derive(Clone, Copy)]
pub(crate) struct MlpSpec {
    pub intermediate_size: usize,
    pub activation: Function,
    /// Whether it is `down(activation(gate) * up)`, and not `down(activation(up))`.
    pub gated: bool,
    pub bias: bool,
}

/// What surrounds each of a block's two branches.
#[derive(Clone, Copy)]
pub(crate) struct BranchSpec {
    pub norm: NormSpec,
    /// Whether it is `x + branch(norm(x))`, and not `norm(x + branch(x))`.
    pub pre_norm: bool,
    /// The factor on the branch's output.
    pub scale: f32,
    /// On the branch's output.
    pub dropout: f64,
}

#[derive(Clone, Copy)]
pub(crate) enum NormSpec {
    Layer { epsilon: f64 },
    Rms { epsilon: f64 },
}

#[derive(Clone, Copy)]
pub(crate) enum HeadSpec {
    /// A decoder's `lm_head`. As a classifier, it has a `score` layer on the last token instead.
    LanguageModel {
        /// Whether the head is the token embedding.
        tied: bool,
        logit_scale: f32,
    },
    /// An encoder's two layers on the first token, each with dropout before it.
    Pooler { activation: Function, dropouts: [f64; 2] },
}

#[derive(Clone, Copy)]
pub(crate) struct RelativeSpec {
    /// Whether keys meet the distances' queries.
    pub p2c: bool,
    /// Whether queries meet the distances' keys.
    pub c2p: bool,
    /// Whether distances go through the tokens' projections, and have none of their own.
    pub shares_projections: bool,
    pub max_distance: usize,
    /// Beyond half of this, distances share rows that widen logarithmically.
    pub buckets: Option<usize>,
}

impl Spec {
    /// Whether a language model's head is its token embedding.
    pub fn is_tied(&self) -> bool {
        matches!(self.head, HeadSpec::LanguageModel { tied: true, .. })
    }
}

impl EmbeddingSpec {
    /// A table of tokens, and nothing else.
    pub(super) fn new(vocab_size: usize, size: usize) -> Self {
        Self {
            vocab_size,
            size,
            padding: None,
            scale: 1.0,
            positions: None,
            positions_after: None,
            token_types: 0,
            dropout: 0.0,
        }
    }
}

impl AttentionSpec {
    /// With biases, scores divided by the root of `head_dim`, and no positions.
    pub(super) fn new(
        num_heads: usize,
        num_kv_heads: usize,
        head_dim: usize,
        attn_mask: AttnMask,
    ) -> Self {
        let scale = (head_dim as f32).sqrt().recip();
        let heads = Heads { num_heads, num_kv_heads, head_dim, scale, attn_mask };
        Self { heads, rope: None, qk_norm: false, qkv_bias: true, output_bias: true, dropout: 0.0 }
    }
}
