//! What the built-in models are trained for. Each objective is a [`Model`](crate::train::Model), and
//! the trainer knows none of them.
//!
//! A [`CausalLm`](crate::CausalLm) by itself learns the next token. Within a [`Dpo`] it learns from
//! pairs of replies, within a [`Kto`] from replies that are marked good or bad, and within a
//! [`Grpo`] from rewards for its own replies. Each takes the model as it is at that moment for its
//! reference, which shares the base's weights. None of them has any dropout.
//!
//! A [`Classifier`](crate::Classifier) and a [`Tagger`](crate::Tagger) learn by themselves, and an
//! [`Embedder`](crate::Embedder) within a [`Contrastive`].

mod causal_lm;
mod checksum;
mod classification;
mod contrastive;
mod dpo;
mod grpo;
mod kto;
mod reference;
mod tagging;

pub use contrastive::{Contrastive, ContrastiveConfig};
pub use dpo::{Dpo, DpoConfig, DpoLoss};
pub use grpo::{Group, Grpo, GrpoConfig};
pub use kto::{Kto, KtoConfig};
