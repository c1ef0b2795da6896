//! What the built-in models are trained for. Each file implements [`Model`](crate::train::Model)
//! for one objective, and the trainer knows none of them.

mod causal_lm;
mod checksum;
mod classification;
