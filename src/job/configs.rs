//! The configs of the library's parts, from a job's settings.

use std::time::Duration;

use candle_core::DType;

use super::builder::{Job, note, warning, with};
use super::settings::Settings;
use crate::Backend;
use crate::adapter::Info;
use crate::data::Labels;
use crate::error::{Result, ensure};
use crate::lora::{Init, LoraConfig};
use crate::nn::Origin;
use crate::quant::{QuantConfig, Quantization};
use crate::train::{Cluster, Schedule, TrainConfig};

impl Job {
    /// Joins the other ranks, if `mpirun` or `srun` has started several and the job is not
    /// [alone](Self::alone). Call it once, and give the result to [`across`](Self::across).
    pub fn join(&self) -> Result<Cluster> {
        let Settings { alone, rank_timeout, .. } = self.settings()?;
        let timeout = Duration::from_secs(rank_timeout as u64);
        let joined = if alone { Ok(Cluster::default()) } else { Cluster::join(timeout) };
        joined.map_err(|fault| fault.followed_by(". For separate runs, give `.alone(true)`"))
    }

    /// Where the job computes. Ranks on one machine take its GPUs in turn.
    pub fn backend(&self) -> Result<Backend> {
        let Settings { device, dtype, portable, .. } = self.settings()?;
        let (kind, index) = device.split_once(':').unwrap_or((&device, ""));
        let is_built = [("cuda", cfg!(feature = "cuda")), ("metal", cfg!(feature = "metal"))];
        ensure!(
            !is_built.contains(&(kind, false)),
            Config,
            "this build cannot use `.device(\"{kind}\")`; build it with --features {kind}"
        );
        let gpus = if kind == "cpu" { 0 } else { Backend::gpu_count() };
        let backend = match kind {
            "cpu" | "auto" if gpus == 0 => Backend::cpu(),
            _ => Backend::gpu(index.parse().unwrap_or(self.cluster.local_rank() % gpus.max(1)))?,
        };
        // Settings of an earlier version keep the arithmetic that they meant.
        let was_portable =
            self.has_fixed_defaults && backend.is_fused() && dtype == Some(DType::BF16);
        let backend = match dtype {
            Some(dtype) => backend.with_dtype(dtype)?,
            None if self.has_fixed_defaults => backend,
            None => backend.training_in_integers(),
        };
        let backend = if portable || was_portable { backend.portable() } else { backend };
        if kind == "auto" && gpus == 0 && cfg!(feature = "cuda") {
            warning!(self, "no GPU was found, so the CPU computes; `.device(\"cuda\")` says why");
        } else if !backend.is_fused() {
            note!(self, "computing on {backend}");
        }
        Ok(backend)
    }
}

impl Settings {
    pub fn labels(&self) -> Result<Option<Labels>> {
        let names = self.labels.iter().map(|name| name.trim());
        (!self.labels.is_empty())
            .then(|| Labels::for_problem(names, self.problem_type.unwrap_or_default()))
            .transpose()
    }

    /// `recorded` is the adapter's. It stands unless the settings say more than its method.
    pub fn quant_config(&self, recorded: Option<QuantConfig>) -> Result<Option<QuantConfig>> {
        let method = self.quantize.unwrap_or(recorded.as_ref().map(QuantConfig::method));
        let (skip, include) = (&self.quantize_skip, &self.quantize_include);
        if skip.is_empty() && include.is_empty() && !self.no_double_quant {
            let recorded = recorded.filter(|recorded| Some(recorded.method()) == method);
            return Ok(recorded.or(method.map(QuantConfig::new)));
        }
        ensure!(
            self.quantize.flatten().is_some(),
            Config,
            "`.quantize_skip(..)`, `.quantize_include(..)` and `.no_double_quant(true)` need `.quantize(..)` with a method"
        );
        ensure!(
            method != Some(Quantization::Int8) || !self.no_double_quant,
            Config,
            "`.no_double_quant(true)` is for 4-bit methods; int8 has no double quantization"
        );
        let config = method.map(|method| QuantConfig::new(method).skip(skip).include(include));
        Ok(config.map(|config| config.double_quant(!self.no_double_quant)))
    }

    /// Without new tokens, which need the model's tokenizer.
    pub fn lora_config(&self) -> Result<LoraConfig> {
        let calibration = ["calibration_data", "calibration_tokens", "calibration_memory"];
        ensure!(
            self.init.needs_data() || !calibration.iter().any(|name| self.job.has(name)),
            Config,
            "the settings of a calibration need `.init(Init::CordaIpm)` or `.init(Init::CordaKpm)`"
        );
        ensure!(
            self.pissa_iterations.is_none() || matches!(self.init, Init::PissaRandomized(_)),
            Config,
            "`.pissa_iterations(..)` needs `.init(Init::PissaRandomized)`"
        );
        let mut config = LoraConfig::new(self.rank).dropout(self.dropout).seed(self.seed);
        config = config.rslora(self.rslora).dora(self.dora).bias(self.bias);
        config = config.train_fully(&self.train_fully).train_vectors(self.train_vectors);
        config =
            config.init(self.pissa_iterations.map_or(self.init.clone(), Init::PissaRandomized));
        config = with(config, self.alpha, LoraConfig::alpha);
        config = with(config, self.targets.clone(), LoraConfig::targets);
        config = with(config, self.exclude.clone(), LoraConfig::exclude);
        if !self.layers.is_empty() {
            config = config.layers(self.layers.iter().cloned().flatten());
        }
        for (pattern, rank) in &self.rank_pattern {
            config = config.rank_pattern(pattern, *rank);
        }
        for (pattern, alpha) in &self.alpha_pattern {
            config = config.alpha_pattern(pattern, *alpha);
        }
        config.validate().map(|()| config)
    }

    /// A run may yet choose how often it evaluates, so that is not looked for.
    pub fn check_configs(&self) -> Result<()> {
        self.lora_config().map(drop)?;
        self.job.clone().eval_every(1).parsed()?.train_config().map(drop)
    }

    pub fn train_config(&self) -> Result<TrainConfig> {
        ensure!(
            self.power.is_none() || matches!(self.schedule, Schedule::Polynomial(_)),
            Config,
            "`.power(..)` needs `.schedule(Schedule::Polynomial)`"
        );
        ensure!(
            !self.no_shuffle || self.weights.is_empty(),
            Config,
            "`.weights(..)` mixes the files by shuffling, so it does not go with `.no_shuffle(true)`"
        );
        let mut config = TrainConfig::new().lr(self.lr).lr_ratio(self.lr_ratio).seed(self.seed);
        config = config.schedule(self.power.map_or(self.schedule, Schedule::Polynomial));
        config = config.warmup(self.warmup).epochs(self.epochs).keep_best(self.keep_best);
        config = config.batch_size(self.batch_size).grad_accum(self.grad_accum);
        config = config.weight_decay(self.weight_decay).max_grad_norm(self.max_grad_norm);
        config =
            config.gradient_checkpointing(self.gradient_checkpointing).shuffle(!self.no_shuffle);
        config = with(config, self.micro_batch_tokens, TrainConfig::micro_batch_tokens);
        config = with(config, self.steps, TrainConfig::steps);
        config = with(config, self.early_stopping, TrainConfig::early_stopping);
        config = with(config, self.eval_every, TrainConfig::eval_every);
        config.validate().map(|()| config)
    }

    /// What a chosen learning rate is multiplied by, against a new adapter with an alpha of 32.
    /// `trained` is the adapter that the run goes on with.
    pub fn rate_factor(&self, trained: Option<&Info>) -> Result<f64> {
        let own = trained.and_then(|info| info.settings);
        let own = own.map_or_else(|| self.lora_config().map(|config| config.settings), Ok)?;
        // The first updates grow with alpha and with B's rate, whatever the rank.
        let gain = own.scale(own.alpha, own.rank) * own.rank as f64 * self.lr_ratio;
        let (gain, of_init) = match self.init {
            // It is saved at twice the rank that it trains at.
            _ if trained.is_some() && own.origin == Origin::Decomposition => (gain / 2.0, 0.2),
            Init::Pissa | Init::PissaRandomized(_) | Init::Olora | Init::CordaIpm => (gain, 0.2),
            _ => (gain, 1.0),
        };
        Ok((32.0 / gain).sqrt().min(2.0) * of_init)
    }

    /// The examples in an optimizer step.
    pub fn step_size(&self) -> usize {
        self.batch_size.saturating_mul(self.grad_accum)
    }
}

#[test]
fn the_fallbacks_are_the_trainers_defaults() {
    assert_eq!(Job::new().parsed().unwrap().train_config().unwrap(), TrainConfig::new());
}
