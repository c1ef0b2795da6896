//! What llama.cpp knows of tokenizers. A GGUF file only names its rules for splitting text.

/// llama.cpp's types of tokens.
pub(super) const NORMAL: i32 = 1;
pub(super) const UNKNOWN: i32 = 2;
pub(super) const CONTROL: i32 = 3;
pub(super) const USER_DEFINED: i32 = 4;
pub(super) const UNUSED: i32 = 5;
pub(super) const BYTE: i32 = 6;

pub(super) const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub(super) const MISTRAL_WORDS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub(super) const GPT2_WORDS: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O_WORDS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub(super) const DIGIT: &str = r"\p{N}";

/// llama.cpp's name, the patterns that cut a text in turn, and whether a word that is a token is
/// taken whole, without any merges.
pub(super) const KNOWN: [(&str, &[&str], bool); 8] = [
    ("gpt-2", &[GPT2_WORDS], false),
    ("smollm", &[DIGIT, GPT2_WORDS], false),
    ("qwen2", &[QWEN2_WORDS], false),
    ("qwen35", &[QWEN35_WORDS], false),
    ("gpt-4o", &[GPT4O_WORDS], false),
    ("llama-bpe", &[LLAMA3_WORDS], true),
    ("dbrx", &[LLAMA3_WORDS], false),
    ("tekken", &[MISTRAL_WORDS], true),
];

/// The rules that llama.cpp has under this name. It has several names for most.
pub(super) fn named(name: &str) -> Option<(&'static str, &'static [&'static str], bool)> {
    let usual = match name {
        "phi-2" => "gpt-2",
        "refact" | "starcoder" => "smollm",
        "deepseek-r1-qwen" => "qwen2",
        "llama3" | "llama-v3" | "falcon3" | "pixtral" | "lfm2" => "llama-bpe",
        "smaug-bpe" => "dbrx",
        other => other,
    };
    KNOWN.into_iter().find(|known| known.0 == usual)
}

/// If a model's name has this in it, llama.cpp drops the white space after its added tokens.
pub(super) const PHI3: &str = "phi3";
/// But not after these.
pub(super) const KEEPING: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

/// Whether llama.cpp drops the white space after an added token, in a model of this name.
pub(super) fn strips_after(model: &str, token: &str) -> bool {
    let model = model.to_lowercase();
    [PHI3, "phi-3"].iter().any(|name| model.contains(name)) && !KEEPING.contains(&token)
}
