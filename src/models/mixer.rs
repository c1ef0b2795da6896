//! What lies between the projections of a block's first branch: attention, a short convolution, or
//! the gated delta rule.

use std::sync::Arc;

use super::loader::Loader;
use super::named::Group;
use super::tokens::Tokens;
use crate::arch::{
    self, AttentionSpec, BlockSpec, DeltaSpec, KeyValues, MixerSpec, Names, NormSpec,
};
use crate::engine::kernels::activation::Function;
use crate::engine::kernels::attention::{DistanceBias, Heads};
use crate::engine::kernels::delta::DeltaHeads;
use crate::error::Result;
use crate::module_tree;
use crate::nn::Norm;
use crate::ops::{
    Activation, AnyOp, Attention, CausalConv, DeltaRule, Filter, PerHead, Positions, ScaleRows,
    Unweighted, chain, columns, concat, gated,
};

#[derive(Clone)]
pub(super) struct Mixer {
    kind: Kind,
    /// Its block's index.
    block: usize,
    /// On attention's queries and keys, or on the delta rule's output.
    norms: Group<Norm>,
    /// Attention's, if it has any.
    sinks: Arc<[f32]>,
    bias: Option<Arc<DistanceBias>>,
}

#[derive(Clone)]
enum Kind {
    Attention(AttentionSpec, NormSpec),
    ShortConv(Arc<Filter>),
    DeltaNet(DeltaSpec, Arc<Filter>, Arc<DeltaHeads>),
}

module_tree!(Mixer { norms as "" });

impl Mixer {
    pub fn load(
        weights: &mut Loader<'_>,
        names: &Names,
        (block, spec): (usize, &BlockSpec),
        hidden: usize,
    ) -> Result<Self> {
        let (path, norm, mut norms) =
            (names.block_path(block) + ".", spec.branches.norm, Vec::new());
        let named = |name: &str| format!("{path}{name}");
        let (mut sinks, mut bias) = (Vec::new(), None);
        let kind = match spec.mixer {
            MixerSpec::Attention(ref attention) => {
                for (name, width) in names.qk_norms.into_iter().zip(attention.norm_widths()) {
                    norms.extend(weights.norm(&path, name, width, norm)?);
                }
                if attention.has_sinks {
                    sinks = weights.numbers(&named(arch::SINKS), &[attention.heads.num_heads])?;
                }
                if attention.has_distance_bias {
                    bias = Some(distance_bias(weights, names, attention.heads)?.into());
                }
                Kind::Attention(attention.clone(), norm)
            }
            MixerSpec::ShortConv { kernel_size, bias } => Kind::ShortConv(weights.filter(
                &named(arch::SHORT_CONV),
                hidden,
                kernel_size,
                bias,
            )?),
            MixerSpec::DeltaNet(
                delta @ DeltaSpec { key_heads, value_heads, key_dim, value_dim, .. },
            ) => {
                let plain = NormSpec::Rms { epsilon: norm.epsilon() };
                norms.extend(weights.norm(&path, "linear_attn.norm", value_dim, plain)?);
                let filter = weights.filter(
                    &named(arch::DELTA_CONV),
                    delta.channels(),
                    delta.kernel_size,
                    false,
                )?;
                let logs = weights.numbers(&named(arch::DELTA_RATES), &[value_heads])?;
                let rates = logs.into_iter().map(f32::exp).collect();
                let biases = weights.numbers(&named(arch::DELTA_BIASES), &[value_heads])?;
                Kind::DeltaNet(
                    delta,
                    filter,
                    DeltaHeads { key_heads, key_dim, value_dim, rates, biases }.into(),
                )
            }
        };
        Ok(Self { kind, block, norms: Group(norms), sinks: sinks.into(), bias })
    }

    /// From the outputs of the branch's first layers to the input of its last.
    pub fn op(&self, tokens: &Tokens<'_>, relative: Option<Positions>) -> AnyOp {
        match &self.kind {
            Kind::Attention(attention @ AttentionSpec { heads, has_gate, .. }, _) => {
                let attend = tokens.attend(self.block, *heads, attention.dropout);
                let attend = Arc::new(Attention {
                    positions: relative,
                    sinks: self.sinks.clone(),
                    bias: self.bias.clone(),
                    ..attend
                });
                let plain = chain([self.before_attention(tokens), attend]);
                if !has_gate {
                    return plain;
                }
                let size = heads.head_dim;
                let halves = |half| {
                    (half..2 * heads.num_heads).step_by(2).map(|at| at * size..(at + 1) * size)
                };
                let key_values = 2 * heads.width()..2 * (heads.width() + heads.kv_width());
                let qkv = columns(halves(0).chain([key_values]));
                gated(Function::Sigmoid, columns(halves(1)), chain([qkv, plain]))
            }
            Kind::ShortConv(filter) => {
                let [b, c, x] =
                    [0, 1, 2].map(|at| at * filter.bias.len()..(at + 1) * filter.bias.len());
                let product = Arc::new(Activation { function: Function::Identity, gated: true });
                let mixed = chain([columns([b, x]), product, self.convolution(filter, tokens)]);
                gated(Function::Identity, columns([c]), mixed)
            }
            Kind::DeltaNet(delta, filter, heads) => {
                let (qkv, z) =
                    (0..delta.channels(), delta.channels()..delta.channels() + delta.width());
                let rates = z.end..z.end + 2 * delta.value_heads;
                let activation = Arc::new(Activation { function: delta.activation, gated: false });
                let mixed = chain([columns([qkv]), self.convolution(filter, tokens), activation]);
                let (sequences, states) =
                    (tokens.sequences.clone(), tokens.cached(self.block, |it| &it.delta));
                let rule = Arc::new(DeltaRule { heads: heads.clone(), sequences, states });
                let rule = tokens.along_sequences(rule);
                let op = self.norms.0[0].op(&tokens.pass);
                let norm =
                    Arc::new(PerHead { op, cols: 0..delta.width(), head_dim: delta.value_dim });
                gated(
                    Function::Silu,
                    columns([z]),
                    chain([concat([mixed, columns([rates])]), rule, norm]),
                )
            }
        }
    }

    fn convolution(&self, filter: &Arc<Filter>, tokens: &Tokens<'_>) -> AnyOp {
        let states = tokens.cached(self.block, |cache| &cache.convolution);
        let (filter, sequences) = (filter.clone(), tokens.sequences.clone());
        tokens.along_sequences(Arc::new(CausalConv { filter, sequences, states }))
    }

    /// Normalizes and turns `[q | k | v]`, or `q` alone if the others are an earlier block's.
    pub fn before_attention(&self, tokens: &Tokens<'_>) -> AnyOp {
        let Kind::Attention(attention @ AttentionSpec { heads, .. }, norm) = &self.kind else {
            return chain([]);
        };
        let (queries, keys) = (0..heads.width(), heads.width()..heads.width() + heads.kv_width());
        let values = keys.end..heads.key_values().end;
        let per_head = |op, cols, head_dim| Arc::new(PerHead { op, cols, head_dim }) as AnyOp;
        let mut ops = Vec::new();
        if attention.key_values == KeyValues::FromKeys {
            ops.push(columns([0..keys.end, keys.clone()]));
        }
        let norms = self.norms.layers().into_iter().zip(attention.norm_widths());
        for ((norm, width), cols) in norms.zip([queries.clone(), keys]) {
            ops.push(per_head(norm.op(&tokens.pass), cols, width));
        }
        let has_own = !matches!(attention.key_values, KeyValues::Shared(_));
        if attention.v_norm && has_own {
            ops.push(per_head(Arc::new(Unweighted(norm.epsilon() as f32)), values, heads.head_dim));
        }
        let turned = heads.num_heads + if has_own { heads.num_kv_heads } else { 0 };
        ops.extend(attention.rope.as_ref().map(|rope| tokens.rope(rope, turned, heads.head_dim)));
        if let Some((beta, period)) = attention.query_scaling
            && tokens.positions.iter().any(|&position| position >= period)
        {
            let factors =
                tokens.positions.iter().map(|at| 1.0 + beta * ((at / period) as f32).ln_1p());
            ops.push(per_head(Arc::new(ScaleRows(factors.collect())), queries, heads.width()));
        }
        chain(ops)
    }

    /// The values that generation keeps of a sequence for each token, and whatever its length.
    pub fn cached_values(&self) -> [usize; 2] {
        let of_filter = |filter: &Filter| filter.taps.len() * filter.bias.len();
        match &self.kind {
            Kind::Attention(attention, _) => [attention.heads.key_values().len(), 0],
            Kind::ShortConv(filter) => [0, of_filter(filter)],
            Kind::DeltaNet(delta, filter, _) => {
                [0, of_filter(filter) + delta.key_dim * delta.width()]
            }
        }
    }
}

fn distance_bias(weights: &mut Loader<'_>, names: &Names, heads: Heads) -> Result<DistanceBias> {
    let name = names.path(arch::DISTANCE_BIAS) + ".weight";
    let table = &weights.numbers(&name, &[arch::DISTANCE_BUCKETS, heads.num_heads])?;
    let of_head = |head| {
        arch::distance_buckets()
            .map(|row| table[row * heads.num_heads + head] / heads.scale)
            .collect()
    };
    Ok(DistanceBias((0..heads.num_heads).map(of_head).collect()))
}
