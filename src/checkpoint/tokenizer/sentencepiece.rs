//! Builds DeBERTa's tokenizer from its `spm.model`, as transformers does.

use prost::Message;
use tokenizers::models::unigram::Unigram;
use tokenizers::normalizers::replace::ReplacePattern;
use tokenizers::normalizers::{Lowercase, NFC, Precompiled, Replace, Sequence, Strip};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::{punctuation::Punctuation, sequence};
use tokenizers::processors::template::TemplateProcessing;
use tokenizers::{AddedToken, NormalizerWrapper, PreTokenizerWrapper, Result, Tokenizer};

use super::files::token_text;
use crate::json::Json;

pub(super) const FILE: &str = "spm.model";

/// The fields that we need of SentencePiece's `ModelProto`.
#[derive(Message)]
pub(super) struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, optional, tag = "2")]
    trainer: Option<Trainer>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<Normalizer>,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, tag = "3")]
    kind: i32,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, optional, tag = "3")]
    algorithm: Option<i32>,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    character_map: Vec<u8>,
}

const UNIGRAM: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;

impl Model {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let model = Self::decode(bytes)?;
        // The normalizer is written last, so a file that was cut between two pieces lacks it.
        if model.pieces.is_empty() || model.normalizer.is_none() {
            return Err("it is incomplete".into());
        }
        Ok(model)
    }

    /// `settings` are those of `tokenizer_config.json`, and `listed` the tokens that other files add.
    pub fn tokenizer(
        self,
        settings: &Json,
        listed: impl FnOnce(&mut Tokenizer) -> crate::Result<()>,
    ) -> Result<Tokenizer> {
        if self
            .trainer
            .and_then(|trainer| trainer.algorithm)
            .is_some_and(|algorithm| algorithm != UNIGRAM)
        {
            return Err("it is not a unigram model".into());
        }
        let unknown = self.pieces.iter().position(|piece| piece.kind == UNKNOWN);
        let vocabulary = self.pieces.iter().map(|piece| (piece.text.clone(), piece.score.into()));
        let mut tokenizer = Tokenizer::new(Unigram::from(vocabulary.collect(), unknown, false)?);

        let replace = |pattern: &str| Replace::new(ReplacePattern::Regex(pattern.into()), " ");
        let mut steps = Vec::<NormalizerWrapper>::from_iter(
            settings.get_or("do_lower_case", false)?.then(|| Lowercase.into()),
        );
        let trim = Strip::new(false, true).into();
        steps.extend(
            match self.normalizer.filter(|normalizer| !normalizer.character_map.is_empty()) {
                Some(normalizer) => [
                    Precompiled::from(&normalizer.character_map)?.into(),
                    trim,
                    replace(" {2,}")?.into(),
                ],
                None => [replace(r"\s{2,}|[\n\r\t]")?.into(), NFC.into(), trim],
            },
        );
        tokenizer.with_normalizer(Some(Sequence::new(steps)))?;

        let prepend = if settings.get_or("add_prefix_space", true)? {
            PrependScheme::Always
        } else {
            PrependScheme::First
        };
        let spaces = Metaspace::new('▁', prepend, true);
        let mut splits = Vec::<PreTokenizerWrapper>::from_iter(
            settings.get_or("split_by_punct", false)?.then(|| Punctuation::default().into()),
        );
        splits.push(spaces.clone().into());
        tokenizer
            .with_pre_tokenizer(Some(sequence::Sequence::new(splits)))
            .with_decoder(Some(spaces));

        listed(&mut tokenizer)?;
        let named = |role: &str| -> crate::Result<String> {
            Ok(token_text(settings, &format!("{role}_token"))?
                .unwrap_or_else(|| format!("[{}]", role.to_uppercase())))
        };
        let mut special = ["unk", "sep", "pad", "cls", "mask"]
            .map(named)
            .into_iter()
            .collect::<crate::Result<Vec<_>>>()?;
        special.extend(
            self.pieces.into_iter().filter(|piece| piece.kind == CONTROL).map(|piece| piece.text),
        );
        let known = tokenizer.get_added_tokens_decoder();
        special.retain(|text| known.values().all(|token| token.content != *text));
        tokenizer
            .add_special_tokens(special.into_iter().map(|text| AddedToken::from(text, true)))?;

        let (cls, sep) = (named("cls")?, named("sep")?);
        let frame = [&cls, &sep]
            .into_iter()
            .filter_map(|text| Some((text.clone(), tokenizer.token_to_id(text)?)));
        let template = TemplateProcessing::builder()
            .try_single(format!("{cls}:0 $A:0 {sep}:0"))?
            .try_pair(format!("{cls}:0 $A:0 {sep}:0 $B:1 {sep}:1"))?
            .special_tokens(frame.collect::<Vec<_>>())
            .build()?;
        tokenizer.with_post_processor(Some(template));
        Ok(tokenizer)
    }
}
