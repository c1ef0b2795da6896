//! Loads a body under any head but a language model's.

use super::LoadOptions;
use super::body::Body;
use super::deberta::UNADAPTABLE;
use super::loader::Loader;
use super::named::Named;
use crate::arch::{Architecture, Purpose, is_multimodal};
use crate::checkpoint::Checkpoint;
use crate::engine::Backend;
use crate::engine::kernels::parallel::in_pool;
use crate::error::{Result, ensure};
use crate::nn::{self, ModelInfo, ModuleTree};

/// `finish` loads the head, and puts the model together.
pub(super) fn load<M: ModuleTree + Send>(
    (checkpoint, options, backend): (&Checkpoint, &LoadOptions, &Backend),
    purpose: Purpose,
    finish: impl FnOnce(&mut Loader<'_>, &Architecture, Named<Body>, ModelInfo) -> Result<M> + Send,
) -> Result<M> {
    let mut loaded = in_pool(|| {
        options.validate()?;
        let model = Architecture::to_run(checkpoint.config(), options.dropout)?;
        let (names, embeddings, kind) =
            (model.names, model.spec.embeddings, model.family.model_type);
        ensure!(
            !is_multimodal(checkpoint.config()),
            Model,
            "a multimodal checkpoint loads only as a language model"
        );
        ensure!(
            purpose != Purpose::Classifier || !names.classifier.is_empty(),
            Model,
            "`{kind}` cannot classify, since transformers has no such class"
        );
        ensure!(
            purpose != Purpose::Tagger || model.family.is_encoder,
            Model,
            "`{kind}` sees only the words before each, so it cannot tag; take an encoder, such as BERT"
        );
        let mut weights = Loader::open(checkpoint, names, options, backend)?;
        let tokens =
            weights.embedding(&names.path(names.tokens), embeddings.vocab_size, embeddings.size)?;
        let mut body = Body::load(&mut weights, &model, tokens)?;
        if purpose.is_headless() {
            body.0 = "";
        }
        let info = ModelInfo {
            purpose: Some(purpose),
            unadaptable: &UNADAPTABLE,
            dropout: options.dropout,
            ..ModelInfo::of(checkpoint)
                .default_targets(model.family.default_targets.iter().copied())
        };
        let loaded = finish(&mut weights, &model, body, info)?;
        weights.finish(&model)?;
        options.check_loaded(&loaded).map(|()| loaded)
    })?;
    nn::move_to(&mut loaded, backend).map(|()| loaded)
}
