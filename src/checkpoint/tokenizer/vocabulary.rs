//! Reads a vocabulary from `tokenizer.json`, or from the older files that a class takes in its place.

use std::path::{Path, PathBuf};

use tokenizers::models::bpe::BPE;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::{Model, Tokenizer};

use super::class::Class;
use super::files::{Origin, TOKENIZER, guarded, token_text};
use super::sentencepiece;
use crate::error::{Error, ErrorKind, Result, error};
use crate::json::Json;

const WORD_PIECES: &str = "vocab.txt";
const BYTE_PAIRS: &str = "vocab.json";
const MERGES: &str = "merges.txt";
const DEBERTA: &str = "spm.model";
const XLM_ROBERTA: &str = "sentencepiece.bpe.model";

pub(super) fn from_file(origin: &Origin) -> Result<Option<Tokenizer>> {
    origin.read(TOKENIZER, |path, text| {
        parsed(path, || {
            let mut tokenizer: Tokenizer = text.parse()?;
            // Files keep the settings of their last use, which would cut or pad in silence.
            tokenizer.with_padding(None).with_truncation(None)?;
            Ok(tokenizer)
        })
    })
}

/// What the class reads where there is no `tokenizer.json`, in words.
pub(super) fn older_files(class: Class) -> Option<String> {
    match class {
        Class::Bert | Class::MpNet => Some(WORD_PIECES.into()),
        Class::Gpt2 | Class::Qwen2 | Class::Roberta => Some(format!("{BYTE_PAIRS} with {MERGES}")),
        Class::DebertaV2 => Some(DEBERTA.into()),
        Class::XlmRoberta => Some(XLM_ROBERTA.into()),
        Class::Generic | Class::Other | Class::Llama | Class::CodeLlama => None,
    }
}

/// A vocabulary without rules, if the class's files are there.
pub(super) fn from_older_files(
    origin: &Origin,
    class: Class,
    settings: &Json,
) -> Result<Option<Tokenizer>> {
    let source = &origin.checkpoint.source;
    match class {
        Class::Bert | Class::MpNet => source.read(WORD_PIECES, |path| {
            let text = crate::text::read(path, ErrorKind::Model)?;
            let unknown = token_text(settings, "unk_token")?.unwrap_or_else(|| "[UNK]".into());
            parsed(path, || {
                let vocabulary = WordPiece::read_bytes(text.as_bytes())?;
                let model = WordPiece::builder().vocab(vocabulary).unk_token(unknown).build()?;
                match model.token_to_id(&model.unk_token) {
                    Some(_) => Ok(Tokenizer::new(model)),
                    None => Err(format!("it lacks the token `{}`", model.unk_token).into()),
                }
            })
        }),
        Class::Gpt2 | Class::Qwen2 | Class::Roberta => {
            let Some(merges) = source.read(MERGES, |path| Ok(PathBuf::from(path)))? else {
                return Ok(None);
            };
            source.read(BYTE_PAIRS, |path| {
                let model = BPE::from_file(&path.to_string_lossy(), &merges.to_string_lossy());
                guarded(|| model.build()).map(Tokenizer::new).map_err(|cause| {
                    error!(Model, "{} with {MERGES} is not a tokenizer: {cause}", path.display())
                })
            })
        }
        Class::DebertaV2 | Class::XlmRoberta => {
            let is_fairseq = class == Class::XlmRoberta;
            source.read(if is_fairseq { XLM_ROBERTA } else { DEBERTA }, |path| {
                let bytes = std::fs::read(path).map_err(Error::io("read", path))?;
                parsed(path, || sentencepiece::vocabulary(&bytes, is_fairseq))
            })
        }
        Class::Generic | Class::Other | Class::Llama | Class::CodeLlama => Ok(None),
    }
}

fn parsed(path: &Path, parse: impl FnOnce() -> tokenizers::Result<Tokenizer>) -> Result<Tokenizer> {
    guarded(parse).map_err(|cause| error!(Model, "{} is not a tokenizer: {cause}", path.display()))
}
