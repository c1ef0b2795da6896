//! What a body is loaded for, which decides its head and the names of its layers.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    LanguageModel,
    /// With the head of transformers' class.
    Classifier,
    /// With one layer on the body's sentence embedding.
    PooledClassifier,
    Tagger,
    Embedder,
}

impl Purpose {
    /// PEFT's name for it.
    pub const fn task_type(self) -> &'static str {
        match self {
            Self::LanguageModel => "CAUSAL_LM",
            Self::Classifier => "SEQ_CLS",
            Self::Tagger => "TOKEN_CLS",
            Self::PooledClassifier | Self::Embedder => "FEATURE_EXTRACTION",
        }
    }

    /// Whether transformers' model is the body alone, whose layers have no prefix.
    pub fn is_headless(self) -> bool {
        matches!(self, Self::PooledClassifier | Self::Embedder)
    }

    pub fn classifies(self) -> bool {
        matches!(self, Self::Classifier | Self::PooledClassifier)
    }
}
