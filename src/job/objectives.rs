//! The settings that belong to some tasks: which task takes each, and the configs that they make.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use super::builder::{Job, note, warning, with};
use super::settings::Settings;
use super::values::RewardName;
use super::values::Task::{self, Classify, Dpo, Embed, Grpo, Kto, Tag};
use crate::error::{Result, ensure, error};
use crate::objective::{ContrastiveConfig, DpoConfig, GrpoConfig, KtoConfig};
use crate::reward::Reward;
use crate::train::Step;
use crate::wording::{counted, option};

/// Each setting with a task that takes it, and with the default that a run of that task stores.
const OWN: [(&str, Task, Option<&str>); 26] = [
    ("problem_type", Classify, None),
    ("class_weights", Classify, None),
    ("add_labels", Classify, None),
    ("pooling", Classify, None),
    ("scale", Embed, Some("20")),
    ("matryoshka", Embed, None),
    ("query_prompt", Embed, None),
    ("document_prompt", Embed, None),
    ("beta", Dpo, Some("0.1")),
    ("loss_type", Dpo, Some("sigmoid")),
    ("label_smoothing", Dpo, Some("0")),
    ("sft_weight", Dpo, Some("0")),
    ("beta", Kto, Some("0.1")),
    ("desirable_weight", Kto, Some("1")),
    ("undesirable_weight", Kto, Some("1")),
    ("beta", Grpo, Some("0")),
    ("reward", Grpo, None),
    ("reward_command", Grpo, None),
    ("reward_weights", Grpo, None),
    ("reward_timeout", Grpo, None),
    ("generations", Grpo, Some("8")),
    ("max_tokens", Grpo, Some("512")),
    ("temperature", Grpo, Some("1")),
    ("iterations", Grpo, Some("1")),
    ("epsilon", Grpo, Some("0.2")),
    ("epsilon_high", Grpo, None),
];

/// So many steps in a row without a group to learn from are no longer chance.
const IDLE_STEPS: usize = 5;

impl Job {
    /// Gives each of the task's own settings that is open its default.
    pub(super) fn settle_objective(&mut self, task: Task) {
        for (name, _, default) in OWN.into_iter().filter(|own| own.1 == task) {
            if !self.has(name) {
                self.put(name, default.map(String::from));
            }
        }
    }
}

impl Settings {
    /// Refuses what the task has no use for, and its own settings if they are out of range.
    pub fn check_objective(&self, task: Task) -> Result<()> {
        let job = &self.job;
        for (name, ..) in OWN.into_iter().filter(|own| job.has(own.0)) {
            let tasks = Vec::from_iter(OWN.iter().filter(|own| own.0 == name).map(|own| own.1));
            let named = Vec::from_iter(tasks.iter().map(|task| format!("`.task(Task::{task:?})`")));
            ensure!(tasks.contains(&task), Config, "{} needs {}", option(name), named.join(" or "));
        }
        ensure!(job.rewards.is_empty() || task == Grpo, Config, "rewards need `.task(Task::Grpo)`");
        match task {
            Task::CausalLm | Tag => return Ok(()),
            Classify => {
                ensure!(
                    self.add_labels.is_empty() || self.adapter.is_some(),
                    Config,
                    "`.add_labels(..)` needs `.adapter(..)`; a new one takes its labels from the data"
                );
                return Ok(());
            }
            Embed => return self.contrastive_config().validate(),
            Dpo => self.dpo_config().validate()?,
            Kto => self.kto_config().validate()?,
            Grpo => self.grpo_config_with(|_| Ok(Reward::new("", |_| 0.0)))?.validate()?,
        }
        ensure!(
            task != Dpo || !job.has("completion_column"),
            Config,
            "DPO takes its replies from `chosen` and `rejected`, not from `.completion_column(..)`"
        );
        ensure!(
            self.add_tokens.is_empty(),
            Config,
            "new tokens have to be taught first: give `.add_tokens(..)` to a supervised run, and go on from its `.adapter(..)`"
        );
        let place = |path: &Option<PathBuf>| path.as_ref()?.canonicalize().ok();
        let has_reference = task != Grpo || self.beta.is_some_and(|beta| beta > 0.0);
        ensure!(
            !has_reference || place(&self.adapter).is_none_or(|it| Some(it) != place(&self.out)),
            Config,
            "`.adapter(..)` is this run's reference, and has to stay as it is; give another `.out(..)`"
        );
        if self.dropout > 0.0 || self.model_dropout.is_some_and(|share| share > 0.0) {
            note!(job, "this task compares log-probabilities, so it trains without dropout");
        }
        Ok(())
    }

    pub fn contrastive_config(&self) -> ContrastiveConfig {
        let config = ContrastiveConfig::new().matryoshka(self.matryoshka.iter().copied());
        with(config, self.scale, ContrastiveConfig::scale)
    }

    pub fn dpo_config(&self) -> DpoConfig {
        let mut config = with(DpoConfig::new(), self.beta, DpoConfig::beta);
        config = with(config, self.loss_type, DpoConfig::loss);
        config = with(config, self.label_smoothing, DpoConfig::label_smoothing);
        with(config, self.sft_weight, DpoConfig::sft_weight)
    }

    pub fn kto_config(&self) -> KtoConfig {
        let mut config = with(KtoConfig::new(), self.beta, KtoConfig::beta);
        config = with(config, self.desirable_weight, KtoConfig::desirable_weight);
        with(config, self.undesirable_weight, KtoConfig::undesirable_weight)
    }

    /// It starts any reward command.
    pub fn grpo_config(&self) -> Result<GrpoConfig> {
        let timeout = Duration::from_secs(self.reward_timeout.unwrap_or(60) as u64);
        self.grpo_config_with(|command| Reward::command(command, timeout))
    }

    fn grpo_config_with(&self, start: impl Fn(Command) -> Result<Reward>) -> Result<GrpoConfig> {
        // A pattern's commas are its own.
        let names = self.reward.iter().flat_map(|RewardName(word)| {
            let (list, pattern) = word.split_at(word.find("regex:").unwrap_or(word.len()));
            list.split(',').chain([pattern]).filter(|name| !name.is_empty())
        });
        let mut rewards = names.map(str::parse).collect::<Result<Vec<Reward>>>()?;
        rewards
            .extend(self.reward_command.as_deref().map(|line| start(command(line)?)).transpose()?);
        let (weights, count) = (&self.reward_weights, rewards.len());
        ensure!(
            weights.is_empty() || weights.len() == count,
            Config,
            "`.reward_weights(..)` has {} for {}",
            counted(weights.len(), "number"),
            counted(count, "reward")
        );
        let weighted = |(at, reward)| with(reward, weights.get(at).copied(), Reward::weight);
        let rewards = rewards.into_iter().enumerate().map(weighted).chain(self.job.rewards.clone());
        let mut config = with(GrpoConfig::new(rewards), self.beta, GrpoConfig::beta);
        config = with(config, self.generations, GrpoConfig::generations);
        config = with(config, self.max_tokens, GrpoConfig::max_tokens);
        config = with(config, self.temperature, GrpoConfig::temperature);
        config = with(config, self.iterations, GrpoConfig::iterations);
        config = with(config, self.epsilon, GrpoConfig::epsilon);
        Ok(with(config, self.epsilon_high, GrpoConfig::epsilon_high))
    }
}

/// The words of a line, quoted as in a shell. Nothing in them is expanded.
fn command(line: &str) -> Result<Command> {
    let words = shlex::split(line).filter(|words| !words.is_empty());
    let words = words
        .ok_or_else(|| error!(Config, "`.reward_command(..)` is empty, or has an open quote"))?;
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    Ok(command)
}

/// Watches GRPO's steps for groups whose rewards are all equal.
#[derive(Default)]
pub(super) struct Spread {
    idle_steps: usize,
    has_warned: bool,
}

impl Spread {
    /// `steps` is the length of the run.
    pub fn watch(&mut self, job: &Job, step: &Step, steps: usize) {
        let is_idle = step.metrics.get("no_spread") == Some(1.0);
        self.idle_steps = if is_idle { self.idle_steps + 1 } else { 0 };
        if self.idle_steps < IDLE_STEPS.min(steps) || std::mem::replace(&mut self.has_warned, true)
        {
            return;
        }
        let advice = match step.metrics.get("unfinished").is_some_and(|share| share > 0.5) {
            true => "Most completions are cut off; `.max_tokens(..)` allows longer ones",
            false => {
                "Unless the task is solved, give partial rewards, raise `.generations(..)` or `.temperature(..)`, or begin with a supervised run"
            }
        };
        warning!(
            job,
            "the rewards have had no spread for {}: all completions of a prompt get the same, now {} on average, so nothing is learned. {advice}",
            counted(self.idle_steps, "step"),
            step.metrics.get("reward").unwrap_or(f64::NAN) as f32
        );
    }
}

#[test]
fn the_stored_defaults_are_the_librarys() {
    let [dpo, kto, grpo, embed] = [Dpo, Kto, Grpo, Embed].map(|task| {
        let mut job = Job::new();
        job.settle_objective(task);
        job.parsed().unwrap()
    });
    assert_eq!(embed.contrastive_config(), ContrastiveConfig::new());
    assert_eq!((dpo.dpo_config(), kto.kto_config()), (DpoConfig::new(), KtoConfig::new()));
    assert_eq!(format!("{:?}", grpo.grpo_config().unwrap()), format!("{:?}", GrpoConfig::new([])));
}
