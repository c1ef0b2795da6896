//! A reward as a function with a name and a weight.

use std::fmt;
use std::sync::Arc;

use crate::data::Problem;
use crate::error::{Result, ensure, error};

/// What a model has written.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Completion<'a> {
    /// Without the prompt, and without the end of its turn.
    pub text: &'a str,
    /// Its length in tokens.
    pub tokens: usize,
    /// What the model was asked, with all the columns of that row.
    pub problem: &'a Problem,
}

type Function = dyn Fn(Completion<'_>) -> Result<f64> + Send + Sync;

/// A number for each completion, which is higher for a better one. Only the differences between
/// the completions of one prompt matter.
#[derive(Clone)]
#[must_use]
pub struct Reward {
    pub(crate) name: String,
    /// What a resumed run must keep to.
    pub(crate) definition: String,
    pub(crate) weight: f64,
    /// Refuses a problem that it could not judge.
    pub(crate) check: fn(&Problem) -> Result<()>,
    function: Arc<Function>,
}

impl Reward {
    /// One of your own. Where there are several, each is logged under its `name`.
    pub fn new(
        name: impl Into<String>,
        function: impl Fn(Completion<'_>) -> f64 + Send + Sync + 'static,
    ) -> Self {
        Self::fallible(name, move |completion| Ok(function(completion)))
    }

    /// The same for a function that can fail. That ends the run, after a checkpoint.
    pub fn fallible(
        name: impl Into<String>,
        function: impl Fn(Completion<'_>) -> Result<f64> + Send + Sync + 'static,
    ) -> Self {
        let (name, function) = (name.into(), Arc::new(function));
        Self { definition: name.clone(), name, weight: 1.0, check: |_| Ok(()), function }
    }

    /// Its factor in the sum of several rewards; 1.
    pub fn weight(self, weight: f64) -> Self {
        Self { weight, ..self }
    }

    /// What it gives `text` as the answer to `problem`, without its weight.
    ///
    /// # Errors
    ///
    /// Of the kind [`Reward`](crate::ErrorKind::Reward), also if the number is not finite.
    pub fn of(&self, problem: &Problem, text: &str, tokens: usize) -> Result<f64> {
        let finite = |value: f64| {
            ensure!(value.is_finite(), Reward, "it gave {value}");
            Ok(value)
        };
        (self.function)(Completion { text, tokens, problem }).and_then(finite).map_err(|fault| {
            let place = problem.line().map_or(String::new(), |line| format!(" for line {line}"));
            error!(Reward, "the reward `{}` failed{place}: {fault}", self.name)
        })
    }
}

impl fmt::Debug for Reward {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, weight, .. } = self;
        f.debug_struct("Reward").field("name", name).field("weight", weight).finish_non_exhaustive()
    }
}
