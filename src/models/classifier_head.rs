//! From the hidden state of one token of each sequence to its logits.

use std::ops::Range;
use std::sync::Arc;

use super::loader::Loader;
use super::named::Named;
use super::tokens::Tokens;
use crate::arch::{Architecture, HeadSpec, token_ids};
use crate::data::Labels;
use crate::error::Result;
use crate::json::Json;
use crate::module_tree;
use crate::nn::{Linear, Pass};
use crate::ops::{Activation, AnyOp, F32Output, Mask, chain};

#[derive(Clone)]
pub(super) struct ClassifierHead {
    spec: HeadSpec,
    /// An encoder's first layer.
    pooler: Option<Named<Linear>>,
    pub output: Named<Linear>,
    padding: Option<u32>,
}

module_tree!(ClassifierHead { pooler as "", output as "" });

impl ClassifierHead {
    pub fn load(
        weights: &mut Loader<'_>,
        model: &Architecture,
        config: &Json,
    ) -> Result<(Self, Labels)> {
        let (names, spec, hidden) = (&model.names, model.spec.head, model.spec.hidden_size);
        let has_pooler = matches!(spec, HeadSpec::Pooler { .. });
        let pooler = has_pooler.then(|| weights.linear_or_new(names.pooler, hidden, hidden));
        let pooler = pooler.transpose()?.map(|layer| Named(names.pooler, layer));
        let (output, labels) = weights.classifier(names.classifier, hidden, has_pooler)?;
        let padding = token_ids(config, "pad_token_id")?.first().copied();
        Ok((Self { spec, pooler, output: Named(names.classifier, output), padding }, labels))
    }

    /// The row that it reads of each sequence: an encoder's first token, or a decoder's last one
    /// that is not padding.
    pub fn rows(&self, tokens: &Tokens<'_>) -> Vec<u32> {
        let row = |rows: &Range<usize>| match self.spec {
            HeadSpec::Pooler { .. } => rows.start,
            HeadSpec::LanguageModel { .. } => rows
                .clone()
                .rfind(|&row| Some(tokens.ids[row]) != self.padding)
                .unwrap_or(rows.start),
        };
        tokens.sequences.iter().map(|rows| row(rows) as u32).collect()
    }

    pub fn op(&self, pass: &Pass, rows: usize) -> AnyOp {
        let output = Linear::op(&[&self.output], pass, rows);
        let (HeadSpec::Pooler { activation, dropouts }, Some(pooler)) = (self.spec, &self.pooler)
        else {
            return Arc::new(F32Output(output));
        };
        let activation = Arc::new(Activation { function: activation, gated: false });
        let pooled = chain([Linear::op(&[pooler], pass, rows), activation]);
        chain([
            Mask::after(chain([]), pass.mask("pooler", dropouts[0], rows)),
            Mask::after(pooled, pass.mask("classifier", dropouts[1], rows)),
            output,
        ])
    }
}
