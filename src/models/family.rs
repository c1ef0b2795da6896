//! The families that share Llama's code, and how each differs from it.

use super::config;
use crate::error::Result;
use crate::json::Json;
use crate::kernels::attention::Reach;

/// The `model_type` of each.
pub(crate) const FAMILIES: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];

pub(super) struct Family {
    /// What transformers takes for keys that the config leaves out.
    pub defaults: Defaults,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    /// Whether each head's queries and keys go through an RMS norm.
    pub head_norms: bool,
    /// The tokens in a sliding window, and the first block that has one.
    window: Option<(usize, usize)>,
}

pub(super) struct Defaults {
    pub vocabulary: usize,
    pub inner: usize,
    pub shared_heads: Option<usize>,
    pub head_size: Option<usize>,
}

impl Family {
    pub fn read(model_type: &str, json: &Json) -> Result<Self> {
        let bias = json.get_or("attention_bias", false)?;
        let usual =
            Defaults { vocabulary: 32_000, inner: 11_008, shared_heads: None, head_size: None };
        let qwen = Defaults { vocabulary: 151_936, inner: 22_016, shared_heads: Some(32), ..usual };
        let plain = |defaults| Self {
            defaults,
            qkv_bias: false,
            output_bias: false,
            mlp_bias: false,
            head_norms: false,
            window: None,
        };
        Ok(match model_type {
            "mistral" => Self {
                window: window(json)?.map(|size| (size, 0)),
                ..plain(Defaults { inner: 14_336, shared_heads: Some(8), ..usual })
            },
            "qwen2" => Self { qkv_bias: true, window: qwen_window(json)?, ..plain(qwen) },
            "qwen3" => Self {
                qkv_bias: bias,
                output_bias: bias,
                head_norms: true,
                window: qwen_window(json)?,
                ..plain(Defaults { head_size: Some(128), ..qwen })
            },
            _ => Self {
                qkv_bias: bias,
                output_bias: bias,
                mlp_bias: json.get_or("mlp_bias", false)?,
                ..plain(usual)
            },
        })
    }

    /// What a token sees in one of the model's `blocks`.
    pub fn reach(&self, json: &Json, block: usize, blocks: usize) -> Result<Reach> {
        let Some(kinds) = json.get::<Vec<String>>("layer_types")? else {
            return Ok(match self.window {
                Some((size, first)) if block >= first => Reach::Window(size),
                _ => Reach::Past,
            });
        };
        if kinds.len() != blocks {
            let what = format!("`layer_types` has {} entries for {blocks} layers", kinds.len());
            return Err(json.error(what));
        }
        match (kinds[block].as_str(), self.window) {
            ("full_attention", _) => Ok(Reach::Past),
            ("sliding_attention", Some((size, _))) => Ok(Reach::Window(size)),
            ("sliding_attention", None) => {
                Err(json
                    .error("`layer_types` has `sliding_attention`, but the model has no window"))
            }
            (other, _) => Err(json.error(format!("`{other}` in `layer_types` is not supported"))),
        }
    }
}

/// A config without the key has a window, and one with `null` has none.
fn window(json: &Json) -> Result<Option<usize>> {
    const KEY: &str = "sliding_window";
    (!json.is_null(KEY)).then(|| config::size(json, KEY, 4096)).transpose()
}

fn qwen_window(json: &Json) -> Result<Option<(usize, usize)>> {
    let size = if json.get_or("use_sliding_window", false)? { window(json)? } else { None };
    Ok(size.zip(Some(json.get_or("max_window_layers", 28)?)))
}
