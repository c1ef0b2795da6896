//! What llama.cpp computes under one architecture's name.

use super::terms::Settings;
use crate::arch::spec::Spec;
use crate::engine::kernels::activation::Function;
use crate::json::Json;

/// How llama.cpp knows a family.
#[derive(Clone, Copy)]
pub(crate) struct Gguf {
    pub architecture: &'static str,
    /// Whether its converter interleaves the two halves of each query and key head, for RoPE.
    pub(in crate::arch) interleaves_heads: bool,
    /// The layers that it calls otherwise than most: the usual name, and its own.
    pub(in crate::arch) renamed: &'static [(&'static str, &'static str)],
    /// Its only activation, and the words for any other.
    pub(in crate::arch) activation: (Function, &'static str),
    pub(in crate::arch) biases: Biases,
    /// Whether the heads together may be wider or narrower than the hidden state.
    pub(in crate::arch) has_head_size: bool,
    pub(in crate::arch) head: Head,
    pub(in crate::arch) windows: Windows,
    /// Whether it can scale each frequency of RoPE by a factor of its own.
    pub(in crate::arch) has_rope_factors: bool,
    pub(in crate::arch) has_long_rope: bool,
    /// Whether it reads YaRN's betas and `mscale_all_dim`.
    pub(in crate::arch) has_yarn_options: bool,
    /// Whether the family's own files have YaRN without `truncate`, which llama.cpp runs as if with.
    pub(in crate::arch) is_published_truncated: bool,
    /// Its own keys, from the spec and the whole config. They replace the usual ones.
    pub(in crate::arch) settings: fn(&Spec, &Json) -> Settings,
    /// What else a model has that llama.cpp would not compute.
    pub(in crate::arch) lacks: fn(&Spec) -> Option<&'static str>,
}

/// The linear layers that may have one.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::arch) enum Biases {
    None,
    Qkv,
    All,
}

/// Whether the head is the token embedding.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::arch) enum Head {
    Tied,
    Separate,
    Either,
}

/// Which blocks have a sliding window.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::arch) enum Windows {
    None,
    /// All but every n-th. This is n unless the file gives another.
    Periodic(usize),
    Listed,
}

/// The words of the first case that holds.
pub(in crate::arch) fn first_of<const N: usize>(
    cases: [(bool, &'static str); N],
) -> Option<&'static str> {
    cases.into_iter().find_map(|(holds, words)| holds.then_some(words))
}

impl Gguf {
    /// The least that an architecture has.
    pub(in crate::arch) const fn named(architecture: &'static str) -> Self {
        Self {
            architecture,
            interleaves_heads: false,
            renamed: &[],
            activation: (Function::Silu, "any `hidden_act` but silu"),
            biases: Biases::None,
            has_head_size: false,
            head: Head::Either,
            windows: Windows::None,
            has_rope_factors: false,
            has_long_rope: false,
            has_yarn_options: false,
            is_published_truncated: false,
            settings: |_, _| Vec::new(),
            lacks: |_| None,
        }
    }

    /// Fails with the words for what llama.cpp lacks.
    pub(in crate::arch) fn check(self, spec: &Spec) -> Result<(), &'static str> {
        let mlp = spec.blocks[0].mlp;
        let has_bias = spec.attentions().any(|it| match self.biases {
            Biases::None => it.qkv_bias || it.output_bias,
            Biases::Qkv => it.output_bias,
            Biases::All => false,
        });
        let has_head_size = spec.attentions().any(|it| it.heads.width() != spec.hidden_size);
        let lacking = first_of([
            (spec.attentions().next().is_none(), "models without attention"),
            (mlp.activation != self.activation.0, self.activation.1),
            (has_bias, "`attention_bias`"),
            (mlp.bias && self.biases != Biases::All, "`mlp_bias`"),
            (
                has_head_size && !self.has_head_size,
                "a `head_dim` other than the hidden size over the number of heads",
            ),
            (
                self.head == Head::Tied && !spec.is_tied(),
                "a head that differs from the token embedding",
            ),
        ]);
        lacking.or_else(|| (self.lacks)(spec)).map_or(Ok(()), Err)
    }
}
