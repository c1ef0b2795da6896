//! A model's tensors, under the checkpoint's names and llama.cpp's.

use super::order::Order;
use crate::arch::architecture::Architecture;
use crate::arch::dialect::Gguf;
use crate::arch::names::*;
use crate::arch::spec::{BlockSpec, ExpertsSpec, MixerSpec, MlpSpec, NormSpec};

const EXPERT_LAYERS: [&str; 3] = ["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"];

#[derive(Clone)]
pub(crate) struct GgufWeight {
    /// Its whole name in the checkpoint.
    pub source: String,
    /// llama.cpp's name for its layer, such as `attn_q`.
    pub layer: &'static str,
    pub block: Option<usize>,
    /// Its index in llama.cpp's tensor, if it is one expert's matrix.
    pub expert: Option<usize>,
    /// What follows the layer's name in llama.cpp.
    ending: &'static str,
    /// `[out, in]` for a matrix, and `[experts, out, in]` for those of all experts.
    pub shape: Vec<usize>,
    pub role: Role,
    /// Whether it is only the gate or the up projection of experts that have both in one tensor.
    is_half: bool,
    pub rows: Option<Order>,
    pub columns: Option<Order>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Table,
    Linear,
    /// It weighs experts, and llama.cpp never quantizes it.
    Router,
    Experts,
    /// A convolution's. The checkpoint has it as `[channels, 1, size]`.
    Kernel,
    Vector,
    /// A norm's weight, which llama.cpp wants with the 1 added.
    ZeroCentered,
    /// The logarithms of rates of decay. llama.cpp wants the rates, and negative.
    LogRates,
}

impl Role {
    pub fn is_matrix(self) -> bool {
        matches!(self, Self::Table | Self::Linear | Self::Router | Self::Experts)
    }

    /// What llama.cpp's file has for a value of the checkpoint.
    pub fn convert(self, value: f32) -> f32 {
        match self {
            Self::ZeroCentered => value + 1.0,
            Self::LogRates => -value.exp(),
            _ => value,
        }
    }

    /// The reverse.
    pub fn revert(self, value: f32) -> f32 {
        match self {
            Self::ZeroCentered => value - 1.0,
            Self::LogRates => (-value).ln(),
            _ => value,
        }
    }
}

impl GgufWeight {
    pub fn name(&self) -> String {
        let block = self.block.map(|index| format!("blk.{index}.")).unwrap_or_default();
        format!("{block}{}{}", self.layer, self.ending)
    }

    /// Itself, or for experts each one's matrix, as Mixtral's or as Qwen's checkpoints name it.
    pub(super) fn apart(self, is_mixtral: bool) -> Vec<Self> {
        let (module, names) = match is_mixtral {
            true => ("block_sparse_moe", ["w1", "w3", "w2"]),
            false => ("mlp", ["gate_proj", "up_proj", "down_proj"]),
        };
        let Some((block, rest)) = self.source.split_once(".mlp.") else { return vec![self] };
        if self.role != Role::Experts {
            return vec![Self { source: format!("{block}.{module}.{rest}"), ..self }];
        }
        let name = names[EXPERT_LAYERS.iter().position(|it| *it == self.layer).expect("it is one")];
        let of_expert = |expert| Self {
            source: format!("{block}.{module}.experts.{expert}.{name}.weight"),
            expert: Some(expert),
            shape: self.shape[1..].into(),
            role: Role::Linear,
            is_half: false,
            rows: None,
            columns: None,
            ..self
        };
        (0..self.shape[0]).map(of_expert).collect()
    }

    pub fn source_shape(&self) -> Vec<usize> {
        match self.role {
            Role::Kernel => vec![self.shape[0], 1, self.shape[1]],
            _ if self.is_half => [&[self.shape[0], 2 * self.shape[1]], &self.shape[2..]].concat(),
            _ => self.shape.clone(),
        }
    }
}

/// Collects the tensors of one block, or those outside the blocks.
struct Part<'a> {
    all: &'a mut Vec<GgufWeight>,
    /// What their names begin with in the checkpoint.
    prefix: String,
    block: Option<usize>,
}

impl Part<'_> {
    fn tensor(
        &mut self,
        name: &str,
        (layer, ending): (&'static str, &'static str),
        role: Role,
        shape: &[usize],
    ) {
        let (source, block, shape) = (format!("{}{name}", self.prefix), self.block, shape.into());
        let (is_half, rows, columns) = (false, None, None);
        self.all.push(GgufWeight {
            source,
            layer,
            block,
            expert: None,
            ending,
            shape,
            role,
            is_half,
            rows,
            columns,
        });
    }

    fn weight(&mut self, name: &str, layer: &'static str, role: Role, shape: &[usize]) {
        self.tensor(&format!("{name}.weight"), (layer, ".weight"), role, shape);
    }

    fn bias(&mut self, name: &str, layer: &'static str, size: usize) {
        self.tensor(&format!("{name}.bias"), (layer, ".bias"), Role::Vector, &[size]);
    }

    fn linear(&mut self, LinearSpec { name, gguf_name, inputs, outputs, bias, role }: LinearSpec) {
        let role = if role == LinearRole::Router { Role::Router } else { Role::Linear };
        self.weight(name, gguf_name, role, &[outputs, inputs]);
        if bias {
            self.bias(name, gguf_name, outputs);
        }
    }

    /// llama.cpp has a tensor for the gates and one for the up projections.
    fn experts(&mut self, mlp: MlpSpec, experts: ExpertsSpec, hidden: usize) {
        let (count, inner) = (experts.routing.experts, mlp.intermediate_size);
        let period = if experts.clamped.is_some() { 2 } else { 2 * inner };
        for (at, layer) in EXPERT_LAYERS.into_iter().enumerate() {
            let (first, is_half) = (self.all.len(), at < 2);
            let shape = if is_half { [count, inner, hidden] } else { [count, hidden, inner] };
            self.weight(EXPERTS[at / 2], layer, Role::Experts, &shape);
            if mlp.bias {
                self.tensor(EXPERT_BIASES[at / 2], (layer, ".bias"), Role::Vector, &shape[..2]);
            }
            for weight in &mut self.all[first..] {
                weight.is_half = is_half;
                weight.rows = is_half.then(|| Order::halves(2 * count * inner, period, at));
            }
        }
    }

    /// An empty name stands for none.
    fn norm(&mut self, name: &str, layer: &'static str, norm: NormSpec, size: usize) {
        match norm {
            _ if name.is_empty() => {}
            NormSpec::Rms { .. } | NormSpec::Centered { .. } => {
                self.weight(name, layer, Role::Vector, &[size])
            }
            NormSpec::ZeroCentered { .. } => self.weight(name, layer, Role::ZeroCentered, &[size]),
            NormSpec::Layer { .. } => {
                self.weight(name, layer, Role::Vector, &[size]);
                self.bias(name, layer, size);
            }
        }
    }

    fn block(&mut self, Architecture { names, spec, .. }: &Architecture, block: &BlockSpec) {
        let (hidden, norm) = (spec.hidden_size, block.branches.norm);
        let norms = [
            [(names.attention_norm, "attn_norm"), (names.output_norms[0], "post_attention_norm")],
            [(names.mlp_norm, "ffn_norm"), (names.output_norms[1], "post_ffw_norm")],
        ];
        for ([before, after], (inputs, output)) in
            norms.into_iter().zip(names.linears(block, hidden))
        {
            self.norm(before.0, before.1, norm, hidden);
            match block.mlp.experts.filter(|_| output.role != LinearRole::Plain) {
                Some(experts) => self.experts(block.mlp, experts, hidden),
                None => inputs.into_iter().chain([output]).for_each(|layer| self.linear(layer)),
            }
            self.norm(after.0, after.1, norm, hidden);
        }
        names.beside_experts(block.mlp, hidden).into_iter().for_each(|layer| self.linear(layer));
        match block.mixer {
            MixerSpec::Attention(ref attention) => {
                if attention.has_sinks {
                    let heads = [attention.heads.num_heads];
                    self.tensor(SINKS, ("attn_sinks", ".weight"), Role::Vector, &heads);
                }
                let layers = names.qk_norms.into_iter().zip(["attn_q_norm", "attn_k_norm"]);
                for ((name, layer), width) in layers.zip(attention.norm_widths()) {
                    self.norm(name, layer, norm, width);
                }
            }
            MixerSpec::ShortConv { kernel_size, .. } => {
                self.weight(SHORT_CONV, "shortconv.conv", Role::Kernel, &[hidden, kernel_size]);
            }
            MixerSpec::DeltaNet(delta) => {
                let (kernel, heads) = ([delta.channels(), delta.kernel_size], [delta.value_heads]);
                self.weight(DELTA_CONV, "ssm_conv1d", Role::Kernel, &kernel);
                self.tensor(DELTA_RATES, ("ssm_a", ""), Role::LogRates, &heads);
                self.tensor(DELTA_BIASES, ("ssm_dt", ".bias"), Role::Vector, &heads);
                self.weight("linear_attn.norm", "ssm_norm", Role::Vector, &[delta.value_dim]);
            }
        }
        let Some(size) = spec.gemma4.map(|own| own.per_layer_size) else { return };
        self.tensor(LAYER_SCALAR, ("layer_output_scale", ".weight"), Role::Vector, &[1]);
        if size > 0 {
            self.weight("per_layer_input_gate", "inp_gate", Role::Linear, &[size, hidden]);
            self.weight("per_layer_projection", "proj", Role::Linear, &[hidden, size]);
            self.norm("post_per_layer_input_norm", "post_norm", norm, hidden);
        }
    }
}

impl Gguf {
    /// The token embedding is first, and the head last.
    pub fn weights(self, model: &Architecture) -> Vec<GgufWeight> {
        let (Architecture { names, spec, .. }, mut all) = (model, Vec::new());
        let (hidden, table) = (spec.hidden_size, [spec.embeddings.vocab_size, spec.hidden_size]);
        let mut body = Part { all: &mut all, prefix: names.prefix.into(), block: None };
        body.weight(names.tokens, "token_embd", Role::Table, &table);
        if let Some(rows) = spec.embeddings.positions {
            body.weight(names.positions, "position_embd", Role::Table, &[rows, hidden]);
        }
        if let Some(own) = spec.gemma4.filter(|own| own.per_layer_size > 0) {
            let (size, width) = (own.per_layer_size, own.per_layer_size * spec.blocks.len());
            let (table, matrix) = ([own.per_layer_vocab_size, width], [width, hidden]);
            body.weight("embed_tokens_per_layer", "per_layer_token_embd", Role::Table, &table);
            body.weight(
                "per_layer_model_projection",
                "per_layer_model_proj",
                Role::Linear,
                &matrix,
            );
            body.norm("per_layer_projection_norm", "per_layer_proj_norm", spec.norm, size);
        }
        for (index, block) in spec.blocks.iter().enumerate() {
            let prefix = format!("{}.", names.block_path(index));
            Part { all: body.all, prefix, block: Some(index) }.block(model, block);
        }
        body.norm(names.final_norm, "output_norm", spec.norm, hidden);
        body.prefix.clear();
        body.weight(HEAD, "output", Role::Linear, &table);

        for weight in &mut all {
            if let Some(index) = weight.block {
                self.reorder(weight, &spec.blocks[index].mixer);
            }
            let renamed = self.renamed.iter().find(|names| names.0 == weight.layer);
            weight.layer = renamed.map_or(weight.layer, |names| names.1);
        }
        all
    }

    fn reorder(self, weight: &mut GgufWeight, mixer: &MixerSpec) {
        let rows = weight.shape[0];
        match (mixer, weight.layer) {
            (MixerSpec::Attention(attention), "attn_q" | "attn_k") if self.interleaves_heads => {
                weight.rows = Some(Order::interleaved(rows, attention.heads.head_dim));
            }
            (&MixerSpec::DeltaNet(delta), "attn_qkv" | "attn_gate" | "ssm_conv1d") => {
                weight.rows = Some(Order::tiled(rows, delta, delta.value_dim));
            }
            (&MixerSpec::DeltaNet(delta), "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt") => {
                weight.rows = Some(Order::tiled(rows, delta, 1));
            }
            (&MixerSpec::DeltaNet(delta), "ssm_out") => {
                weight.columns = Some(Order::tiled(delta.width(), delta, delta.value_dim));
            }
            _ => {}
        }
    }
}
