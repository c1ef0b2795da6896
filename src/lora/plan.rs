//! Resolves a config against a model, without changing it.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use super::{LoraConfig, Targets};
use crate::error::{Result, ensure};
use crate::nn::matching::{Pattern, advice, block_index, ends_in};
use crate::nn::{
    Embedding, Kind, Layer, Linear, ModelInfo, ModuleTree, Settings, Weight, for_each_weight,
};

/// The layers that a [`LoraConfig`] selects. It prints as a table.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(super) settings: Settings,
    layers: Vec<PlannedLayer>,
    frozen: usize,
}

/// One layer of a [`Plan`].
#[derive(Clone, Debug, PartialEq)]
pub struct PlannedLayer {
    /// The layer's path in the model.
    pub path: String,
    /// The width of its input; for an embedding, the vocabulary.
    pub inputs: usize,
    /// The width of its output.
    pub outputs: usize,
    /// Its rank.
    pub rank: usize,
    /// Its alpha.
    pub alpha: f64,
    pub(crate) kind: Kind,
}

impl PlannedLayer {
    /// Of A and B.
    pub(crate) fn shapes(&self) -> [[usize; 2]; 2] {
        [[self.rank, self.inputs], [self.outputs, self.rank]]
    }
}

impl Plan {
    /// The adapted layers, in the model's order.
    pub fn layers(&self) -> &[PlannedLayer] {
        &self.layers
    }

    /// The model's parameters once the plan is carried out.
    pub fn count(&self) -> ParameterCount {
        let trainable =
            self.layers.iter().map(|layer| layer.rank * (layer.inputs + layer.outputs)).sum();
        ParameterCount { trainable, total: self.frozen + trainable }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.layers.iter().map(|layer| layer.path.len()).max().unwrap_or(0).max(5);
        writeln!(
            f,
            "{:width$}  {:>7}  {:>7}  {:>5}  {:>6}",
            "layer", "inputs", "outputs", "rank", "alpha"
        )?;
        for PlannedLayer { path, inputs, outputs, rank, alpha, .. } in &self.layers {
            writeln!(f, "{path:width$}  {inputs:>7}  {outputs:>7}  {rank:>5}  {alpha:>6}")?;
        }
        self.count().fmt(f)
    }
}

/// The size of a model. Tied weights count once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParameterCount {
    /// The adapter's values.
    pub trainable: usize,
    /// The base model's and the adapter's together.
    pub total: usize,
}

impl fmt::Display for ParameterCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn grouped(n: usize) -> String {
            if n < 1000 { n.to_string() } else { format!("{},{:03}", grouped(n / 1000), n % 1000) }
        }
        let share = 100.0 * self.trainable as f64 / self.total.max(1) as f64;
        write!(
            f,
            "{} trainable parameters of {} ({share:.2}%)",
            grouped(self.trainable),
            grouped(self.total)
        )
    }
}

/// Counts the model's parameters.
pub fn count(model: &impl ModuleTree) -> Result<ParameterCount> {
    let (mut frozen, mut trainable) = (0, 0);
    let mut seen = HashSet::new();
    let mut matrix = |weight: &Weight| {
        trainable += weight
            .adapter
            .as_ref()
            .map_or(0, |adapter| adapter.a.elem_count() + adapter.b.elem_count());
        if seen.insert(Arc::as_ptr(&weight.base)) {
            weight.base.rows() * weight.base.cols()
        } else {
            0
        }
    };
    model.visit("", &mut |_, layer| {
        frozen += match layer {
            Layer::Linear(Linear { weight, bias }) => {
                matrix(weight) + bias.as_ref().map_or(0, |bias| bias.elem_count())
            }
            Layer::Embedding(Embedding { weight, .. }) => matrix(weight),
            Layer::Norm(norm) => {
                norm.vectors().iter().flatten().map(|vector| vector.elem_count()).sum()
            }
        };
        Ok(())
    })?;
    Ok(ParameterCount { trainable, total: frozen + trainable })
}

/// What [`inject`](super::inject) would do. A target, block index or pattern that has no effect is
/// an error, since it is most likely a typing mistake; so is an exclusion that names no layer.
pub fn plan(model: &impl ModuleTree, config: &LoraConfig) -> Result<Plan> {
    resolve(model, config, Unmatched::Refuse)
}

/// What to do about a part of a config that matches nothing.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Unmatched {
    Refuse,
    /// For configs from PEFT, which writes such parts.
    Ignore,
}

pub(crate) fn resolve(
    model: &impl ModuleTree,
    config: &LoraConfig,
    unmatched: Unmatched,
) -> Result<Plan> {
    config.validate()?;
    let settings = config.settings;
    let mut all = Vec::new();
    for_each_weight(model, |path, weight| {
        let (inputs, outputs) = weight.features();
        all.push(PlannedLayer {
            path: path.into(),
            inputs,
            outputs,
            rank: settings.rank,
            alpha: settings.alpha,
            kind: weight.kind,
        });
        Ok(())
    })?;
    let info = model.info();
    if let Some(head) = &info.head {
        ensure!(
            paths(&all).any(|path| path == head),
            Config,
            "the model's head `{head}` is not the whole path of one of its layers"
        );
    }
    let resolver = Resolver { all, info, lenient: unmatched == Unmatched::Ignore };

    let mut layers = resolver.select(&config.targets, "target")?;
    if let Some(exclude) = &config.exclude {
        let excluded = resolver.select(exclude, "exclusion")?;
        layers.retain(|layer| !excluded.contains(layer));
    }
    if let Some(blocks) = &config.layers {
        layers = resolver.within(layers, blocks, config)?;
    }
    ensure!(resolver.lenient || !layers.is_empty(), Config, "no layer is left to adapt");
    if let Targets::Names(names) = &config.targets {
        for name in names {
            let used = layers.iter().any(|layer| ends_in(&layer.path, name));
            ensure!(
                resolver.lenient || used,
                Config,
                "the target `{name}` is left out everywhere by the exclusions or the choice of blocks"
            );
        }
    }
    resolver.apply(&config.rank_patterns, "rank", &mut layers, |layer, rank| layer.rank = rank)?;
    resolver
        .apply(&config.alpha_patterns, "alpha", &mut layers, |layer, alpha| layer.alpha = alpha)?;

    let count = count(model)?;
    Ok(Plan { settings, layers, frozen: count.total - count.trainable })
}

struct Resolver {
    /// Every layer that can carry an adapter.
    all: Vec<PlannedLayer>,
    info: ModelInfo,
    lenient: bool,
}

fn paths(layers: &[PlannedLayer]) -> impl Iterator<Item = &str> + Clone {
    layers.iter().map(|layer| layer.path.as_str())
}

impl Resolver {
    fn select(&self, targets: &Targets, role: &str) -> Result<Vec<PlannedLayer>> {
        let mut layers = self.all.clone();
        let must_match = |found: bool, name: &str| {
            ensure!(
                found || self.lenient,
                Config,
                "the {role} `{name}` matches no linear or embedding layer. {}",
                advice(name, paths(&self.all))
            );
            Ok(())
        };
        match targets {
            Targets::Default => {
                let names = &self.info.default_targets;
                ensure!(
                    !names.is_empty(),
                    Config,
                    "this model has no default targets; name some, or take all linear layers. {}",
                    advice("", paths(&layers))
                );
                return self.select(&Targets::names(names), role);
            }
            Targets::AllLinear => layers.retain(|layer| {
                layer.kind != Kind::Embedding && Some(&layer.path) != self.info.head.as_ref()
            }),
            Targets::Names(names) => {
                names.iter().try_for_each(|name| {
                    must_match(paths(&layers).any(|path| ends_in(path, name)), name)
                })?;
                layers.retain(|layer| names.iter().any(|name| ends_in(&layer.path, name)));
            }
            Targets::Regex(text) => {
                let pattern = Pattern::whole(text)?;
                let mut matches = paths(&layers)
                    .map(|path| pattern.matches(path))
                    .collect::<Result<Vec<_>>>()?
                    .into_iter();
                layers.retain(|_| matches.next() == Some(true));
                must_match(!layers.is_empty(), text)
                    .map_err(|fault| fault.at("a regular expression must cover a whole path"))?;
            }
        }
        Ok(layers)
    }

    /// The layers in the given blocks.
    fn within(
        &self,
        layers: Vec<PlannedLayer>,
        blocks: &[usize],
        config: &LoraConfig,
    ) -> Result<Vec<PlannedLayer>> {
        let lists = config
            .layer_lists
            .iter()
            .map(|list| Pattern::ending(list))
            .collect::<Result<Vec<_>>>()?;
        let (mut kept, mut seen) = (Vec::new(), HashSet::new());
        for layer in layers {
            let index = block_index(&layer.path, &lists)?;
            seen.extend(index);
            let named_in_full =
                matches!(&config.targets, Targets::Names(names) if names.contains(&layer.path));
            if named_in_full || index.is_some_and(|index| blocks.contains(&index)) {
                kept.push(layer);
            }
        }
        for block in blocks {
            let range = || {
                seen.iter()
                    .min()
                    .zip(seen.iter().max())
                    .map_or("no block".into(), |(first, last)| format!("blocks {first} to {last}"))
            };
            ensure!(
                self.lenient || seen.contains(block),
                Config,
                "there is no target in block {block}; the targets lie in {}",
                range()
            );
        }
        Ok(kept)
    }

    /// Gives each layer the value of the first pattern that matches it.
    fn apply<T: Copy>(
        &self,
        patterns: &[(String, T)],
        what: &str,
        layers: &mut [PlannedLayer],
        set: impl Fn(&mut PlannedLayer, T),
    ) -> Result<()> {
        let mut taken = vec![false; layers.len()];
        for (text, value) in patterns {
            let pattern = Pattern::ending(text)?;
            let (mut matched, mut won) = (false, false);
            for (layer, taken) in layers.iter_mut().zip(&mut taken) {
                if pattern.matches(&layer.path)? {
                    matched = true;
                    if !std::mem::replace(taken, true) {
                        won = true;
                        set(layer, *value);
                    }
                }
            }
            ensure!(
                self.lenient || matched,
                Config,
                "the {what} pattern `{text}` matches no target. {}",
                advice(text, paths(layers))
            );
            ensure!(
                self.lenient || won,
                Config,
                "the {what} pattern `{text}` has no effect, because earlier patterns take all that it matches"
            );
        }
        Ok(())
    }
}
