//! What a model computes: its embeddings, a spec for each block, and its head.

use std::sync::Arc;

use super::rope::RopeSpec;
use crate::engine::kernels::activation::{ClampedSwiglu, Function};
use crate::engine::kernels::attention::{AttnMask, Heads};
use crate::ops::Routing;

pub(crate) struct Spec {
    pub hidden_size: usize,
    pub embeddings: EmbeddingSpec,
    pub blocks: Vec<BlockSpec>,
    /// That of the norms outside the blocks.
    pub norm: NormSpec,
    pub head: HeadSpec,
    pub deberta: DebertaSpec,
    pub gemma4: Option<Gemma4Spec>,
    /// Whether the embeddings' norm stands in for the first of the first block, as in ModernBERT.
    pub skips_first_norm: bool,
}

/// What only Gemma 4 has. Each block also gets an input of its own for each token, from a table
/// and from the token's embedding, and its output is scaled.
#[derive(Clone, Copy)]
pub(crate) struct Gemma4Spec {
    /// The width of a block's own input. The larger models have none.
    pub per_layer_size: usize,
    pub per_layer_vocab_size: usize,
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

/// A block adds a branch that mixes tokens to its input, and then a feed-forward branch.
#[derive(Clone)]
pub(crate) struct BlockSpec {
    pub mixer: MixerSpec,
    pub mlp: MlpSpec,
    pub branches: BranchSpec,
}

#[derive(Clone)]
pub(crate) enum MixerSpec {
    Attention(AttentionSpec),
    /// LFM2's `c ⊙ conv(b ⊙ x)`.
    ShortConv {
        kernel_size: usize,
        bias: bool,
    },
    /// Qwen3.5's convolution and gated delta rule.
    DeltaNet(DeltaSpec),
}

#[derive(Clone, Copy)]
pub(crate) struct DeltaSpec {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub kernel_size: usize,
    /// After the convolution.
    pub activation: Function,
}

/// Which values of queries and keys a norm takes together.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum QkNorm {
    PerHead,
    AllHeads,
}

/// Where attention gets its keys and values.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum KeyValues {
    Projected,
    /// The keys' projection gives the values too.
    FromKeys,
    /// Those of an earlier block.
    Shared(usize),
}

#[derive(Clone)]
pub(crate) struct AttentionSpec {
    pub heads: Heads,
    pub rope: Option<Arc<RopeSpec>>,
    pub qk_norm: Option<QkNorm>,
    /// Whether each head's values go through a norm without weights.
    pub v_norm: bool,
    pub key_values: KeyValues,
    /// Whether the queries' projection also gives a gate on the output, after each head's queries.
    pub has_gate: bool,
    /// `(β, n)`, for Llama 4's factor `1 + β ln(1 + ⌊position / n⌋)` on the queries.
    pub query_scaling: Option<(f32, u32)>,
    /// Whether each head has a learned score that takes its share of the softmax, and has no value.
    pub has_sinks: bool,
    /// Whether each head adds a learned number for the distance of two tokens, as in MPNet.
    pub has_distance_bias: bool,
    /// On its output, in place of the branch's.
    pub output_dropout: Option<f64>,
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
    /// In a mixture, the other fields describe each expert.
    pub experts: Option<ExpertsSpec>,
}

/// A router sends each token through some of many MLPs, and adds up what these give.
#[derive(Clone, Copy)]
pub(crate) struct ExpertsSpec {
    pub routing: Routing,
    /// The intermediate size of one more MLP, which takes every token and has a gate of its own.
    pub shared_size: Option<usize>,
    /// In place of the usual activation.
    pub clamped: Option<ClampedSwiglu>,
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
    Layer {
        epsilon: f64,
    },
    /// The same without a bias.
    Centered {
        epsilon: f64,
    },
    Rms {
        epsilon: f64,
    },
    /// An RMS norm that multiplies by `1 + weight`.
    ZeroCentered {
        epsilon: f64,
    },
}

#[derive(Clone, Copy)]
pub(crate) enum HeadSpec {
    /// A decoder's `lm_head`. As a classifier, it has a `score` layer on the last token instead.
    LanguageModel {
        /// Whether the head is the token embedding.
        tied: bool,
        logit_scale: f32,
        /// The logits become `softcap · tanh(logit / softcap)`.
        softcap: Option<f32>,
    },
    Pooler(PoolerSpec),
}

/// An encoder's two layers on the first token. As a tagger, it has the second on every token.
#[derive(Clone, Copy)]
pub(crate) struct PoolerSpec {
    pub activation: Function,
    /// Before each layer.
    pub dropouts: [f64; 2],
    /// Before a tagger's last layer.
    pub token_dropout: f64,
    /// Whether the first layer has one.
    pub bias: bool,
    /// Whether it reads the mean of all tokens instead.
    pub takes_mean: bool,
    /// A norm that follows the first layer. A tagger then has both of these too.
    pub norm: Option<&'static str>,
}

impl PoolerSpec {
    pub(super) fn new(activation: Function, dropouts: [f64; 2], token_dropout: f64) -> Self {
        Self { activation, dropouts, token_dropout, bias: true, takes_mean: false, norm: None }
    }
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
    pub(super) fn new(
        hidden_size: usize,
        embeddings: EmbeddingSpec,
        blocks: Vec<BlockSpec>,
        norm: NormSpec,
        head: HeadSpec,
    ) -> Self {
        Self {
            hidden_size,
            embeddings,
            blocks,
            norm,
            head,
            deberta: DebertaSpec::default(),
            gemma4: None,
            skips_first_norm: false,
        }
    }

    /// Those of the blocks that have attention.
    pub fn attentions(&self) -> impl Iterator<Item = &AttentionSpec> {
        self.blocks.iter().filter_map(BlockSpec::attention)
    }

    pub(super) fn attentions_mut(&mut self) -> impl Iterator<Item = &mut AttentionSpec> {
        self.blocks.iter_mut().filter_map(BlockSpec::attention_mut)
    }

    /// Whether no token sees a later one.
    pub fn is_causal(&self) -> bool {
        self.attentions().all(|attention| attention.heads.attn_mask.is_causal())
    }

    /// Those of the first block that has any.
    pub fn experts(&self) -> Option<ExpertsSpec> {
        self.blocks.iter().find_map(|block| block.mlp.experts)
    }

    /// Whether a language model's head is its token embedding.
    pub fn is_tied(&self) -> bool {
        matches!(self.head, HeadSpec::LanguageModel { tied: true, .. })
    }
}

impl BlockSpec {
    pub fn attention(&self) -> Option<&AttentionSpec> {
        if let MixerSpec::Attention(attention) = &self.mixer { Some(attention) } else { None }
    }

    pub(super) fn attention_mut(&mut self) -> Option<&mut AttentionSpec> {
        if let MixerSpec::Attention(attention) = &mut self.mixer { Some(attention) } else { None }
    }
}

impl DeltaSpec {
    /// The width of the values, and of the output.
    pub fn width(self) -> usize {
        self.value_heads * self.value_dim
    }

    /// That of `[queries | keys | values]`, which the convolution takes.
    pub fn channels(self) -> usize {
        2 * self.key_heads * self.key_dim + self.width()
    }
}

impl NormSpec {
    pub fn epsilon(self) -> f64 {
        let (Self::Layer { epsilon }
        | Self::Centered { epsilon }
        | Self::Rms { epsilon }
        | Self::ZeroCentered { epsilon }) = self;
        epsilon
    }
}

impl HeadSpec {
    pub(super) fn language_model(tied: bool) -> Self {
        Self::LanguageModel { tied, logit_scale: 1.0, softcap: None }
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
        Self {
            heads: Heads::new(num_heads, num_kv_heads, head_dim, scale, attn_mask),
            rope: None,
            qk_norm: None,
            v_norm: false,
            key_values: KeyValues::Projected,
            has_gate: false,
            query_scaling: None,
            has_sinks: false,
            has_distance_bias: false,
            output_dropout: None,
            qkv_bias: true,
            output_bias: true,
            dropout: 0.0,
        }
    }

    /// The widths of the norms on queries and on keys, as far as the block has these.
    pub fn norm_widths(&self) -> Vec<usize> {
        let mut widths = match self.qk_norm {
            None => Vec::new(),
            Some(QkNorm::PerHead) => vec![self.heads.head_dim; 2],
            Some(QkNorm::AllHeads) => vec![self.heads.width(), self.heads.kv_width()],
        };
        widths.truncate(if matches!(self.key_values, KeyValues::Shared(_)) { 1 } else { 2 });
        widths
    }
}
