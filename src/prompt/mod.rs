//! How prompts are worded: chat templates, and the format that an adapter was trained with.
//!
//! # Ask an adapter as it was trained
//!
//! ```no_run
//! use candle_tune::generate::{self, GenerateConfig};
//! use candle_tune::prompt::Request;
//! use candle_tune::{CausalLm, Checkpoint, adapter};
//!
//! let base = Checkpoint::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let info = adapter::inspect("out")?;
//! let mut model = CausalLm::load(&base, info.load_options())?;
//! adapter::load(&mut model, "out")?;
//! let tokenizer = adapter::tokenizer(&base, "out")?;
//! let format = info.prompt_format.unwrap_or_default();
//! let prompt = format.prompt(&tokenizer, &Request::new().text("Two lattes, please."))?;
//! generate::stream(&model, &tokenizer, &prompt, &GenerateConfig::new(), |text| Ok(print!("{text}")))?;
//! # Ok::<(), candle_tune::Error>(())
//! ```

pub(crate) mod alpaca;
mod asker;
mod chat;
pub(crate) mod conversation;
mod format;
mod frame;
mod growth;
pub(crate) mod harmony;
mod jinja;
mod marks;
mod preamble;
mod render;
mod serving;
mod spans;
mod template;
mod training_text;
mod turns;

pub(crate) use asker::Asker;
pub use chat::ChatTemplate;
pub(crate) use conversation::Conversation;
pub(crate) use format::Wording;
pub use format::{Prompt, PromptFormat, Request};
pub(crate) use frame::Frame;
pub(crate) use preamble::Preamble;
pub(crate) use serving::Serving;
pub(crate) use template::Template;
pub(crate) use training_text::TrainingText;
pub(crate) use turns::Turns;
