//! Named adapters that share one base model.

use std::collections::BTreeMap;
use std::path::Path;

use crate::error::{Error, Result, ensure, error};
use crate::lora::{self, Combination, Plan};
use crate::nn::ModuleTree;
use crate::wording::some_of;

/// Several adapters on one base model, whose weights are in memory once.
///
/// Each adapter is a clone of the base with that adapter on it. So whatever takes a model takes
/// one of these, and threads that use different ones share no switch.
///
/// ```no_run
/// use candle_tune::adapter::Adapters;
/// use candle_tune::generate::{self, GenerateConfig};
/// use candle_tune::lora::{self, Combination};
/// use candle_tune::{CausalLm, Checkpoint, LoadOptions};
///
/// let base = Checkpoint::open("HuggingFaceTB/SmolLM2-135M")?;
/// let mut adapters = Adapters::new(CausalLm::load(&base, LoadOptions::new())?)?;
/// adapters.load("orders", "out/orders")?;
/// adapters.load("polite", "out/polite")?;
/// adapters.combine("both", &[("orders", 1.0), ("polite", 0.5)], Combination::Svd(16))?;
/// lora::set_scale(adapters.get_mut("polite")?, 0.8)?;
///
/// let (tokenizer, config) = (base.tokenizer()?, GenerateConfig::new());
/// let answer = |name| generate::text(adapters.get(name)?, &tokenizer, "Two teas.", &config);
/// std::thread::scope(|scope| {
///     for name in adapters.names() {
///         scope.spawn(move || println!("{name}: {:?}", answer(name)));
///     }
/// });
/// # Ok::<(), candle_tune::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Adapters<M> {
    base: M,
    models: BTreeMap<String, M>,
    active: Option<String>,
}

impl<M: ModuleTree + Clone> Adapters<M> {
    /// No adapters yet. `base` must have none on it.
    pub fn new(base: M) -> Result<Self> {
        ensure!(
            lora::current(&base)?.layers().is_empty(),
            Config,
            "the base model has an adapter already; call `lora::remove` first"
        );
        Ok(Self { base, models: BTreeMap::new(), active: None })
    }

    /// [Loads](super::load) an adapter from a folder or the hub, under a new name.
    pub fn load(
        &mut self,
        name: impl Into<String>,
        id_or_folder: impl AsRef<Path>,
    ) -> Result<Plan> {
        self.add(name, |model| super::load(model, id_or_folder))
    }

    /// Adds whatever adapter `attach` puts on a clone of the base, as by [`lora::inject`] or
    /// [`load_on_other_base`](super::load_on_other_base). On an error nothing is added.
    pub fn add<T>(
        &mut self,
        name: impl Into<String>,
        attach: impl FnOnce(&mut M) -> Result<T>,
    ) -> Result<T> {
        let (name, mut model) = (self.new_name(name.into())?, self.base.clone());
        let outcome = attach(&mut model)?;
        self.models.insert(name, model);
        Ok(outcome)
    }

    /// Adds an adapter whose update is the weighted sum of those of others, each at its own
    /// [scale](lora::set_scale). Returns the share of that sum's norm that is lost, which is 0
    /// unless [`Combination::Svd`] lowers a rank.
    ///
    /// # Errors
    ///
    /// DoRA cannot be combined. One of the adapters may hold more than factors, such as a head or
    /// new tokens; these come along as they are, so its weight must be 1.
    pub fn combine(
        &mut self,
        name: impl Into<String>,
        weights: &[(&str, f64)],
        how: Combination,
    ) -> Result<f64> {
        let (name, mut model) = (self.new_name(name.into())?, self.base.clone());
        let sources = weights.iter().map(|&(name, weight)| Ok((name, self.get(name)?, weight)));
        let lost = lora::combine(&mut model, &sources.collect::<Result<Vec<_>>>()?, how)?;
        self.models.insert(name, model);
        Ok(lost)
    }

    /// Takes an adapter out, and frees it. If it was active, none is.
    pub fn unload(&mut self, name: &str) -> Result<()> {
        self.models.remove(name).ok_or_else(|| self.unknown(name))?;
        self.active.take_if(|active| active == name);
        Ok(())
    }

    /// The adapters' names, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.models.keys().map(String::as_str)
    }

    /// The model without any adapter.
    pub fn base(&self) -> &M {
        &self.base
    }

    /// The model with this adapter.
    pub fn get(&self, name: &str) -> Result<&M> {
        self.models.get(name).ok_or_else(|| self.unknown(name))
    }

    /// The same, to train, scale or merge. The other adapters and the base do not change.
    pub fn get_mut(&mut self, name: &str) -> Result<&mut M> {
        let unknown = self.unknown(name);
        self.models.get_mut(name).ok_or(unknown)
    }

    /// The model with the adapter that was last [switched to](Self::switch), or else the base.
    pub fn active(&self) -> &M {
        self.active.as_ref().and_then(|name| self.models.get(name)).unwrap_or(&self.base)
    }

    /// Makes this adapter the [active](Self::active) one.
    pub fn switch(&mut self, name: &str) -> Result<()> {
        self.get(name)?;
        self.active = Some(name.into());
        Ok(())
    }

    /// Makes the base the [active](Self::active) model.
    pub fn disable(&mut self) {
        self.active = None;
    }

    fn new_name(&self, name: String) -> Result<String> {
        ensure!(
            !self.models.contains_key(&name),
            Config,
            "there is an adapter named `{name}` already; unload it, or choose another name"
        );
        Ok(name)
    }

    fn unknown(&self, name: &str) -> Error {
        let known = some_of(self.names().map(|name| format!("`{name}`")), ", ");
        let known = if known.is_empty() { "none".into() } else { known };
        error!(Config, "there is no adapter named `{name}`; those loaded are: {known}")
    }
}
