//! The tokenizer classes of transformers 5, and which of them a model gets.

use crate::arch;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::json::Json;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    /// Takes `tokenizer.json` as it is.
    Generic,
    /// One that we do not know. It is treated like the generic one.
    Other,
    Gpt2,
    Qwen2,
    Llama,
    CodeLlama,
    Bert,
    MpNet,
    Roberta,
    XlmRoberta,
    DebertaV2,
}

impl Class {
    /// The choice of `AutoTokenizer`.
    pub fn of(checkpoint: &Checkpoint, settings: &Json) -> Result<Self> {
        const KEY: &str = "tokenizer_class";
        let declared = settings.get::<String>(KEY)?.or(checkpoint.config.get(KEY)?);
        Ok(Self::named(arch::tokenizer_class(&checkpoint.config, declared.as_deref())))
    }

    fn named(name: &str) -> Self {
        match name.trim_end_matches("Fast") {
            "PreTrainedTokenizer" | "TokenizersBackend" => Self::Generic,
            "GPT2Tokenizer" => Self::Gpt2,
            "Qwen2Tokenizer" => Self::Qwen2,
            "LlamaTokenizer" => Self::Llama,
            "CodeLlamaTokenizer" => Self::CodeLlama,
            "BertTokenizer" | "DistilBertTokenizer" | "ElectraTokenizer" => Self::Bert,
            "MPNetTokenizer" => Self::MpNet,
            "RobertaTokenizer" => Self::Roberta,
            "XLMRobertaTokenizer" => Self::XlmRoberta,
            "DebertaV2Tokenizer" => Self::DebertaV2,
            _ => Self::Other,
        }
    }

    /// The special tokens that it has unless the settings name others, as their roles and texts.
    pub fn special_tokens(self) -> Vec<(&'static str, &'static str)> {
        const END: &str = "<|endoftext|>";
        let llama = [("bos", "<s>"), ("eos", "</s>"), ("unk", "<unk>")];
        let bert = [
            ("unk", "[UNK]"),
            ("sep", "[SEP]"),
            ("pad", "[PAD]"),
            ("cls", "[CLS]"),
            ("mask", "[MASK]"),
        ];
        let roberta = [("sep", "</s>"), ("pad", "<pad>"), ("cls", "<s>"), ("mask", "<mask>")];
        let infilling =
            [("prefix", "▁<PRE>"), ("middle", "▁<MID>"), ("suffix", "▁<SUF>"), ("eot", "▁<EOT>")];
        match self {
            Self::Generic | Self::Other => Vec::new(),
            Self::Gpt2 => vec![("bos", END), ("eos", END), ("unk", END)],
            Self::Qwen2 => vec![("eos", END), ("unk", END), ("pad", END)],
            Self::Llama => llama.into(),
            Self::CodeLlama => [&llama[..], &infilling].concat(),
            Self::Bert => bert.into(),
            Self::MpNet => [&llama[..2], &bert[..1], &roberta].concat(),
            Self::Roberta | Self::XlmRoberta => [&llama[..], &roberta].concat(),
            Self::DebertaV2 => [&[("bos", "[CLS]"), ("eos", "[SEP]")], &bert[..]].concat(),
        }
    }
}
