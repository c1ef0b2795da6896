//! Group relative policy optimization (Shao et al., 2024), with the loss of DAPO (Yu et al., 2025).

mod config;
mod group;
mod policy;

pub use config::GrpoConfig;
pub use group::Group;
pub use policy::Grpo;
