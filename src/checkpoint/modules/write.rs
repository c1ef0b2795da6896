//! Writes the modules in the spelling that old and new releases of sentence-transformers read.

use serde_json::{Value, json};

use super::layers::*;
use crate::checkpoint::{Entry, write_tensors};
use crate::error::Result;

pub(crate) const HEAD_WEIGHTS: &str = "classifier/model.safetensors";

/// All that [`Modules::files`] may give.
pub(crate) const MODULE_FILES: [&str; 6 + 2 * MOST_DENSE] = [
    LIST,
    BODY,
    MODEL,
    "1_Pooling/config.json",
    "2_Dense/config.json",
    "2_Dense/model.safetensors",
    "3_Dense/config.json",
    "3_Dense/model.safetensors",
    "4_Dense/config.json",
    "4_Dense/model.safetensors",
    "classifier/config.json",
    HEAD_WEIGHTS,
];

/// The files of a `CrossEncoder`, whose score is its logit or the sigmoid of that.
pub(crate) fn cross_encoder_files(gives_logit: bool) -> Vec<(String, Vec<u8>)> {
    let class = "sentence_transformers.models.Transformer";
    let activation = if gives_logit { IDENTITY } else { SIGMOID };
    let text = json!({ "text": { "method": "forward", "method_output_name": "logits" } });
    let files = [
        (LIST, json!([{ "idx": 0, "name": "0", "path": "", "type": class }])),
        (
            BODY,
            json!({
                "transformer_task": "sequence-classification", "modality_config": text,
                "module_output_name": "scores",
            }),
        ),
        (MODEL, json!({ "model_type": "CrossEncoder", "activation_fn": activation })),
    ];
    files.map(|(name, json)| (name.into(), format!("{json:#}\n").into())).into()
}

impl Modules {
    /// Each with its path in a model's folder.
    pub fn files(&self) -> Result<Vec<(String, Vec<u8>)>> {
        let body = json!({ "max_seq_length": self.max_length, "do_lower_case": self.lowercases });
        let mut model = json!({
            "model_type": "SentenceTransformer", "prompts": self.prompts,
            "default_prompt_name": self.default_prompt, "similarity_fn_name": "cosine",
        });
        if let Some(size) = self.truncate_dim {
            model["truncate_dim"] = size.into();
        }
        let mut texts = vec![(BODY.into(), body), (MODEL.into(), model)];
        texts.push(("1_Pooling/config.json".into(), self.pooling_config()));

        let mut listed = vec![(String::new(), "Transformer"), ("1_Pooling".into(), "Pooling")];
        let (mut files, head) = (Vec::new(), self.head.clone().map(AfterPooling::Dense));
        for (index, stage) in self.stages.iter().chain(&head).enumerate() {
            let AfterPooling::Dense(dense) = stage else {
                listed.push((format!("{}_Normalize", listed.len()), "Normalize"));
                continue;
            };
            let is_head = index == self.stages.len();
            let folder = if is_head { HEAD.into() } else { format!("{}_Dense", 2 + files.len()) };
            texts.push((format!("{folder}/config.json"), dense.config()));
            files.push((format!("{folder}/model.safetensors"), dense.bytes()?));
            listed.push((folder, "Dense"));
        }
        let listed = listed.into_iter().enumerate().map(|(index, (path, class))| {
            let class = format!("sentence_transformers.models.{class}");
            json!({ "idx": index, "name": index.to_string(), "path": path, "type": class })
        });
        texts.push((LIST.into(), listed.collect()));
        files.extend(texts.into_iter().map(|(name, json)| (name, format!("{json:#}\n").into())));
        Ok(files)
    }

    fn pooling_config(&self) -> Value {
        let mut config =
            json!({ "word_embedding_dimension": self.width, "include_prompt": self.pools_prompt });
        let in_order = MODES.iter().map(|mode| mode.0).filter(|mode| self.pooling.contains(mode));
        if in_order.eq(self.pooling.iter().copied()) {
            MODES.iter().for_each(|mode| config[mode.2] = self.pooling.contains(&mode.0).into());
        } else {
            config["pooling_mode"] = self.mode_names().into();
        }
        config
    }
}

impl Dense {
    fn config(&self) -> Value {
        let activation = ACTIVATIONS.iter().find(|it| it.0 == self.activation).map(|it| it.1);
        json!({
            "in_features": self.weight.cols(), "out_features": self.weight.rows(),
            "bias": self.bias.is_some(), "activation_function": activation,
        })
    }

    fn bytes(&self) -> Result<Vec<u8>> {
        let (values, shape) = (self.weight.to_f32(), [self.weight.rows(), self.weight.cols()]);
        let mut entries = vec![Entry::floats("linear.weight".into(), &shape, &values)];
        entries.extend(
            self.bias.iter().map(|it| Entry::floats("linear.bias".into(), &shape[..1], it)),
        );
        let mut bytes = Vec::new();
        write_tensors(&mut bytes, entries, [])?;
        Ok(bytes)
    }
}
