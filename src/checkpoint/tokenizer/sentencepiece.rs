//! Reads the vocabulary of a SentencePiece model, as DeBERTa and XLM-RoBERTa have.

use prost::Message;
use tokenizers::models::unigram::Unigram;
use tokenizers::normalizers::Precompiled;
use tokenizers::{AddedToken, Result, Tokenizer};

/// The fields that we need of SentencePiece's `ModelProto`.
#[derive(Message)]
struct Model {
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
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;

/// The pieces, with the model's table of characters as the only rule. With `is_fairseq`, they get
/// the ids that fairseq gave them for XLM-RoBERTa.
pub(super) fn vocabulary(bytes: &[u8], is_fairseq: bool) -> Result<Tokenizer> {
    let Model { mut pieces, trainer, normalizer } = Model::decode(bytes)?;
    // The normalizer is written last, so a file that was cut between two pieces lacks it.
    let Some(normalizer) = normalizer.filter(|_| !pieces.is_empty()) else {
        return Err("it is incomplete".into());
    };
    if trainer.and_then(|trainer| trainer.algorithm).is_some_and(|algorithm| algorithm != UNIGRAM) {
        return Err("it is not a unigram model".into());
    }
    if is_fairseq {
        let piece = |(text, kind): (&str, i32)| Piece { text: text.into(), score: 0.0, kind };
        let first = [("<s>", CONTROL), ("<pad>", CONTROL), ("</s>", CONTROL), ("<unk>", UNKNOWN)];
        pieces.splice(..pieces.len().min(3), first.map(piece));
        pieces.push(piece(("<mask>", NORMAL)));
    }
    let unknown = pieces.iter().position(|piece| piece.kind == UNKNOWN);
    let scores = pieces.iter().map(|piece| (piece.text.clone(), piece.score.into()));
    let mut tokenizer = Tokenizer::new(Unigram::from(scores.collect(), unknown, false)?);
    if !normalizer.character_map.is_empty() {
        tokenizer.with_normalizer(Some(Precompiled::from(&normalizer.character_map)?))?;
    }
    let control = pieces.into_iter().filter(|piece| piece.kind == CONTROL);
    tokenizer.add_special_tokens(control.map(|piece| AddedToken::from(piece.text, true)))?;
    Ok(tokenizer)
}
