//! What a checkpoint and llama.cpp call a model's layers.

use super::spec::{BlockSpec, KeyValues, MixerSpec, MlpSpec};

/// A language model's last layer.
pub(crate) const HEAD: &str = "lm_head";

// These follow a block's path. PEFT adapts none of them.
pub(crate) const SHORT_CONV: &str = "conv.conv";
pub(crate) const DELTA_CONV: &str = "linear_attn.conv1d";
pub(crate) const DELTA_RATES: &str = "linear_attn.A_log";
pub(crate) const DELTA_BIASES: &str = "linear_attn.dt_bias";
pub(crate) const LAYER_SCALAR: &str = "layer_scalar";
pub(crate) const SINKS: &str = "self_attn.sinks";
pub(crate) const EXPERT_BIASES: [&str; 2] =
    ["mlp.experts.gate_up_proj_bias", "mlp.experts.down_proj_bias"];

/// MPNet's table, which follows the prefix. It is frozen too.
pub(crate) const DISTANCE_BIAS: &str = "encoder.relative_attention_bias";

/// The two layers of all experts. To transformers each is a parameter, here it is a layer's weight.
pub(crate) const EXPERTS: [&str; 2] = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"];
/// The layer that weighs a shared expert's output.
pub(crate) const SHARED_GATE: &str = "mlp.shared_expert_gate";

/// Whether a block's tensor is one of those above, which are read as numbers and not as layers.
pub(super) fn is_constant(name: &str) -> bool {
    let path = name.trim_end_matches(".weight").trim_end_matches(".bias");
    let ends = [SHORT_CONV, DELTA_CONV, DELTA_RATES, DELTA_BIASES, LAYER_SCALAR, SINKS];
    ends.iter().chain(&EXPERT_BIASES).any(|end| {
        path.strip_suffix(end).is_some_and(|block| {
            block.trim_end_matches('.').ends_with(|c: char| c.is_ascii_digit())
        })
    })
}

/// Paths in a checkpoint. A name is empty where the family has no such layer.
#[derive(Clone, Copy)]
pub(crate) struct Names {
    /// The body's place in the task model, such as `model.`. Files may leave it out.
    pub prefix: &'static str,

    // These follow the prefix.
    pub tokens: &'static str,
    pub positions: &'static str,
    pub token_types: &'static str,
    pub embedding_projection: &'static str,
    pub embedding_norm: &'static str,
    pub blocks: &'static str,
    pub final_norm: &'static str,

    // These follow a block's path.
    pub attention_norm: &'static str,
    /// Three layers, or one that is fused.
    pub qkv: &'static [&'static str],
    pub qk_norms: [&'static str; 2],
    pub attention_output: &'static str,
    pub mlp_norm: &'static str,
    /// The gate and the up projection, or one layer.
    pub mlp_inputs: &'static [&'static str],
    pub mlp_output: &'static str,
    /// The layer that chooses a token's experts.
    pub router: &'static str,
    /// The norms on the outputs of attention and of the MLP, before these are added to their input.
    pub output_norms: [&'static str; 2],

    // These are whole paths.
    pub pooler: &'static str,
    pub classifier: &'static str,

    /// Whether the blocks' weights are stored as `[in, out]`, as GPT-2's `Conv1D` has them.
    pub is_conv1d: bool,
    /// Whether one tensor for all experts is `[experts, in, out]`, and not `[experts, out, in]`.
    pub has_transposed_experts: bool,
    /// The endings of tensors that files hold, but that are no weights.
    pub buffers: &'static [&'static str],
}

/// A linear layer of a block.
#[derive(Clone, Copy)]
pub(crate) struct LinearSpec {
    pub name: &'static str,
    pub gguf_name: &'static str,
    pub inputs: usize,
    pub outputs: usize,
    pub bias: bool,
    pub role: LinearRole,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LinearRole {
    Plain,
    /// It weighs experts.
    Router,
    /// It stands for so many layers of its shape. Their biases are [apart](EXPERT_BIASES).
    Experts(usize),
}

impl LinearSpec {
    /// A plain one without a bias.
    pub fn new(name: &'static str, gguf_name: &'static str, inputs: usize, outputs: usize) -> Self {
        Self { name, gguf_name, inputs, outputs, bias: false, role: LinearRole::Plain }
    }
}

impl Names {
    /// The whole path of a layer in the body.
    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// The modules of a classifier's head, which are trained fully. The first gives the logits.
    pub fn head_modules(&self) -> [&'static str; 2] {
        let [output, pooler] =
            [self.classifier, self.pooler].map(|path| path.split('.').next().unwrap_or(path));
        [output, if ["pre_classifier", "head"].contains(&pooler) { pooler } else { output }]
    }

    pub fn block_path(&self, index: usize) -> String {
        format!("{}{}.{index}", self.prefix, self.blocks)
    }

    /// For the mixer and then for the MLP: the layers that read the input, and the one that gives
    /// the output.
    pub fn linears(&self, block: &BlockSpec, hidden: usize) -> [(Vec<LinearSpec>, LinearSpec); 2] {
        let inputs = |names: &[&'static str], layers: &[(&'static str, usize)], bias| {
            let layer = |(&name, &(gguf_name, outputs))| LinearSpec {
                bias,
                ..LinearSpec::new(name, gguf_name, hidden, outputs)
            };
            names.iter().zip(layers).map(layer).collect()
        };
        let output = |name, gguf_name, inputs, bias| LinearSpec {
            bias,
            ..LinearSpec::new(name, gguf_name, inputs, hidden)
        };
        let mixer = match block.mixer {
            MixerSpec::Attention(ref attention) => {
                let (q, kv) = (attention.heads.width(), attention.heads.kv_width());
                let all = [
                    ("attn_q", if attention.has_gate { 2 * q } else { q }),
                    ("attn_k", kv),
                    ("attn_v", kv),
                ];
                let qkv: &[_] = match (self.qkv, attention.key_values) {
                    ([_], _) => &[("attn_qkv", q + 2 * kv)],
                    (_, KeyValues::Projected) => &all,
                    (_, KeyValues::FromKeys) => &all[..2],
                    (_, KeyValues::Shared(_)) => &all[..1],
                };
                (
                    inputs(self.qkv, qkv, attention.qkv_bias),
                    output(self.attention_output, "attn_output", q, attention.output_bias),
                )
            }
            MixerSpec::ShortConv { bias, .. } => (
                inputs(&["conv.in_proj"], &[("shortconv.in_proj", 3 * hidden)], bias),
                output("conv.out_proj", "shortconv.out_proj", hidden, bias),
            ),
            MixerSpec::DeltaNet(delta) => {
                let names = [
                    "linear_attn.in_proj_qkv",
                    "linear_attn.in_proj_z",
                    "linear_attn.in_proj_b",
                    "linear_attn.in_proj_a",
                ];
                let heads = delta.value_heads;
                let layers = [
                    ("attn_qkv", delta.channels()),
                    ("attn_gate", delta.width()),
                    ("ssm_beta", heads),
                    ("ssm_alpha", heads),
                ];
                (
                    inputs(&names, &layers, false),
                    output("linear_attn.out_proj", "ssm_out", delta.width(), false),
                )
            }
        };
        let (mlp, inner) = (block.mlp, block.mlp.intermediate_size);
        if let Some(experts) = mlp.experts {
            let role = LinearRole::Experts(experts.routing.experts);
            let [up, down] = [
                LinearSpec::new(EXPERTS[0], "ffn_up_exps", hidden, 2 * inner),
                LinearSpec::new(EXPERTS[1], "ffn_down_exps", inner, hidden),
            ]
            .map(|layer| LinearSpec { role, ..layer });
            return [mixer, (vec![up], down)];
        }
        let up: &[_] = match self.mlp_inputs {
            [_] => &[("ffn_up", if mlp.gated { 2 * inner } else { inner })],
            _ => &[("ffn_gate", inner), ("ffn_up", inner)],
        };
        [
            mixer,
            (
                inputs(self.mlp_inputs, up, mlp.bias),
                output(self.mlp_output, "ffn_down", inner, mlp.bias),
            ),
        ]
    }

    /// The other layers of a block with experts: the router, and any shared expert's gate, up and
    /// down projections and the layer that weighs it.
    pub fn beside_experts(&self, mlp: MlpSpec, hidden: usize) -> Vec<LinearSpec> {
        let Some(experts) = mlp.experts else { return Vec::new() };
        let router = |name, gguf_name, outputs, bias| LinearSpec {
            bias,
            role: LinearRole::Router,
            ..LinearSpec::new(name, gguf_name, hidden, outputs)
        };
        let shared = experts.shared_size.into_iter().flat_map(|size| {
            [
                LinearSpec::new("mlp.shared_expert.gate_proj", "ffn_gate_shexp", hidden, size),
                LinearSpec::new("mlp.shared_expert.up_proj", "ffn_up_shexp", hidden, size),
                LinearSpec::new("mlp.shared_expert.down_proj", "ffn_down_shexp", size, hidden),
                router(SHARED_GATE, "ffn_gate_inp_shexp", 1, false),
            ]
        });
        let first = router(self.router, "ffn_gate_inp", experts.routing.experts, mlp.bias);
        [first].into_iter().chain(shared).collect()
    }
}
