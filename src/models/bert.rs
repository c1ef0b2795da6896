//! BERT, and RoBERTa, which differs in its positions and its head.

use super::classifier::{Network, Outline};
use super::encoder::{Block, Defaults, Embeddings, Head, Named, Settings, first_rows};
use super::loader::Loader;
use super::tokens::Tokens;
use super::{LoadOptions, config};
use crate::checkpoint::Checkpoint;
use crate::data::Labels;
use crate::error::Result;
use crate::kernels::activation::Function;
use crate::module_tree;
use crate::ops::AnyOp;

#[derive(Clone)]
pub(super) struct Bert {
    body: Named<Body>,
    head: Head,
    settings: Settings,
    /// RoBERTa's padding token. Positions count from after its id, and skip it.
    skipped: Option<u32>,
}

#[derive(Clone)]
struct Body {
    embeddings: Embeddings,
    layer: Vec<Block>,
}

module_tree!(Bert { body as "", head as "" });
module_tree!(Body { embeddings, layer as "encoder.layer" });

impl Bert {
    pub fn load(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<(Self, Labels)> {
        let (json, is_bert) = (checkpoint.config(), checkpoint.model_type() == "bert");
        let (prefix, [pooler, classifier], vocabulary, padding) = if is_bert {
            ("bert.", ["bert.pooler.dense", "classifier"], 30_522, 0)
        } else {
            ("roberta.", ["classifier.dense", "classifier.out_proj"], 50_265, 1)
        };
        let defaults = Defaults {
            vocabulary,
            hidden: 768,
            layers_and_heads: 12,
            types: 2,
            epsilon: 1e-12,
            padding,
        };
        let settings = Settings::read(json, options, defaults)?;
        if let Some(kind) =
            json.get::<String>("position_embedding_type")?.filter(|kind| kind != "absolute")
        {
            return Err(json.error(format!(
                "`position_embedding_type` is `{kind}`; only absolute is supported"
            )));
        }
        let dropout = config::dropout(json, "classifier_dropout", settings.dropout, options)?;
        let skipped = (!is_bert).then(|| settings.padding.unwrap_or(padding));

        let mut weights = Loader::open(checkpoint, prefix, options)?;
        let mut embeddings =
            Embeddings::load(&mut weights, prefix, &settings, settings.hidden, true)?;
        embeddings.position_embeddings.iter_mut().for_each(|table| table.padding = skipped);
        let layers = format!("{prefix}encoder.layer.");
        let block = |i| {
            Block::load(&mut weights, &format!("{layers}{i}"), &settings, ["query", "key", "value"])
        };
        let layer = (0..settings.layers).map(block).collect::<Result<_>>()?;
        let pooler =
            Named(pooler, weights.linear_or_new(pooler, settings.hidden, settings.hidden)?);
        let (last, labels) = weights.classifier(classifier, settings.hidden, true)?;
        weights.finish(&layers, &[])?;

        let dropouts = [if is_bert { 0.0 } else { dropout }, dropout];
        let head = Head {
            pooler,
            classifier: Named(classifier, last),
            function: Function::Tanh,
            dropouts,
        };
        let body = Named(prefix.trim_end_matches('.'), Body { embeddings, layer });
        Ok((Self { body, head, settings, skipped }, labels))
    }

    fn positions(&self, tokens: &Tokens<'_>) -> Vec<u32> {
        let Some(padding) = self.skipped else { return tokens.positions.clone() };
        let count = |last: &mut u32, &id: &u32| {
            *last += u32::from(id != padding);
            Some(if id == padding { padding } else { *last })
        };
        tokens
            .sequences
            .iter()
            .flat_map(|rows| tokens.ids[rows.clone()].iter().scan(padding, count))
            .collect()
    }
}

impl Network for Bert {
    fn outline(&self) -> Outline<'_> {
        let unused = self.skipped.map_or(0, |padding| padding as usize + 1);
        Outline {
            embedding: &self.body.1.embeddings.word_embeddings,
            max_positions: Some(self.settings.positions.saturating_sub(unused)),
            types: self.settings.types,
            head: (self.head.classifier.0, &self.head.classifier.1),
            default_targets: &["query", "value"],
            unadaptable: &[],
        }
    }

    fn stages(&self, tokens: &Tokens<'_>) -> Vec<AnyOp> {
        let (Body { embeddings, layer }, first) = (&self.body.1, first_rows(tokens));
        let mut ops = vec![embeddings.op(tokens, self.positions(tokens), self.settings.dropout)];
        for (i, block) in layer.iter().enumerate() {
            ops.push(block.op(
                i,
                tokens,
                &self.settings,
                None,
                (i + 1 == layer.len()).then_some(&first),
            ));
        }
        ops.push(self.head.op(&tokens.pass.with_rows(&first), first.len()));
        ops
    }
}
