//! What a checkpoint and llama.cpp call a model's layers.

use super::spec::BlockSpec;

/// A language model's last layer.
pub(crate) const HEAD: &str = "lm_head";

/// Paths in a checkpoint. A name is empty where the family has no such layer.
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

    // These are whole paths.
    pub pooler: &'static str,
    pub classifier: &'static str,

    /// Whether the blocks' weights are stored as `[in, out]`, as GPT-2's `Conv1D` has them.
    pub is_conv1d: bool,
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
}

impl Names {
    /// The whole path of a layer in the body.
    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn block_path(&self, index: usize) -> String {
        format!("{}{}.{index}", self.prefix, self.blocks)
    }

    /// For attention and then for the MLP: the layers that read the input, and the one that gives
    /// the output.
    pub fn linears(&self, block: &BlockSpec, hidden: usize) -> [(Vec<LinearSpec>, LinearSpec); 2] {
        let BlockSpec { attention, mlp, .. } = block;
        let (q, kv) = (attention.heads.width(), attention.heads.kv_width());
        let qkv: &[_] = match self.qkv {
            [_] => &[("attn_qkv", q + 2 * kv)],
            _ => &[("attn_q", q), ("attn_k", kv), ("attn_v", kv)],
        };
        let inner = mlp.intermediate_size;
        let up: &[_] = match self.mlp_inputs {
            [_] => &[("ffn_up", if mlp.gated { 2 * inner } else { inner })],
            _ => &[("ffn_gate", inner), ("ffn_up", inner)],
        };
        let inputs = |names: &[&'static str], layers: &[(&'static str, usize)], bias| {
            let layer = |(&name, &(gguf_name, outputs))| LinearSpec {
                name,
                gguf_name,
                inputs: hidden,
                outputs,
                bias,
            };
            names.iter().zip(layers).map(layer).collect()
        };
        let output = |name, gguf_name, inputs, bias| LinearSpec {
            name,
            gguf_name,
            inputs,
            outputs: hidden,
            bias,
        };
        [
            (
                inputs(self.qkv, qkv, attention.qkv_bias),
                output(self.attention_output, "attn_output", q, attention.output_bias),
            ),
            (
                inputs(self.mlp_inputs, up, mlp.bias),
                output(self.mlp_output, "ffn_down", inner, mlp.bias),
            ),
        ]
    }
}
