//! Finds the layers that get factors, with their ranks and alphas.

use std::collections::{BTreeSet, HashSet};

use super::config::check_rank;
use super::{Choice, LoraConfig, Plan, PlannedLayer, Targets};
use crate::error::{Result, ensure};
use crate::nn::matching::{Pattern, advice, block_index, ends_in};
use crate::nn::{ModelInfo, Settings};

/// What to do about a part of a config that matches nothing.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Unmatched {
    Refuse,
    /// For configs from PEFT, which writes such parts.
    Ignore,
}

/// The layers of a plan whose shapes and fully trained matrices are settled. `choices` are those
/// of the config's closure, one per parameter, or none.
pub(crate) fn select(
    plan: &Plan,
    config: &LoraConfig,
    choices: &[Choice],
    unmatched: Unmatched,
) -> Result<Vec<PlannedLayer>> {
    let Settings { rank, alpha, .. } = config.settings;
    let all = plan.parameters.iter().filter_map(|parameter| parameter.layer(rank, alpha));
    let (parameters, lenient) =
        (config.parameters.as_deref().unwrap_or_default(), unmatched == Unmatched::Ignore);
    let resolver = Resolver { all: all.collect(), info: &plan.info, parameters, lenient };
    if let Some(head) = &plan.info.head {
        ensure!(
            paths(&resolver.all).any(|path| path == head),
            Config,
            "the model's head `{head}` is not the whole path of one of its layers"
        );
    }

    let mut layers = Vec::new();
    for (parameter, choice) in plan.parameters.iter().zip(choices) {
        let &Choice::Rank(rank) = choice else { continue };
        check_rank(rank).map_err(|fault| fault.at(parameter.name()))?;
        ensure!(
            parameter.kind.is_some(),
            Config,
            "`{}` is a vector, so it can be frozen or trained fully but has no rank",
            parameter.name()
        );
        layers.extend(parameter.layer(rank, alpha));
    }
    if choices.is_empty() {
        layers = resolver.select(&config.targets, "target")?;
    }
    if let Some(exclude) = &config.exclude {
        let excluded = resolver.select(exclude, "exclusion")?;
        layers.retain(|layer| !excluded.contains(layer));
    }
    if let Some(blocks) = &config.layers {
        layers = resolver.within(layers, blocks, config)?;
    }
    if config.parameters.is_some() {
        let is_taken = |layer: &&PlannedLayer| {
            resolver.is_parameter(layer) || (!layer.kind.is_experts() && layers.contains(layer))
        };
        layers = resolver.all.iter().filter(is_taken).cloned().collect();
    }
    let whole =
        plan.parameters.iter().filter(|parameter| parameter.kind.is_some() && parameter.is_whole());
    let whole: HashSet<_> = whole.map(|parameter| &parameter.path).collect();
    layers.retain(|layer| !whole.contains(&layer.path));

    if !resolver.lenient {
        if let Targets::Names(names) = &config.targets {
            for name in names {
                ensure!(
                    layers.iter().any(|layer| layer.is_named(name)),
                    Config,
                    "the target `{name}` is left out everywhere: it is excluded, outside the chosen blocks, or trained fully"
                );
            }
        }
        ensure!(
            !layers.is_empty(),
            Config,
            "no layer is left to adapt, and PEFT loads no adapter without factors"
        );
        for path in paths(&layers) {
            ensure!(
                !plan.info.unadaptable.contains(&path),
                Config,
                "PEFT could not apply factors on `{path}`; leave it frozen, or train it fully"
            );
        }
    }
    resolver.apply(&config.rank_patterns, "rank", &mut layers, |layer, rank| layer.rank = rank)?;
    resolver
        .apply(&config.alpha_patterns, "alpha", &mut layers, |layer, alpha| layer.alpha = alpha)?;
    Ok(layers)
}

struct Resolver<'a> {
    /// Every layer that can carry an adapter.
    all: Vec<PlannedLayer>,
    info: &'a ModelInfo,
    /// PEFT's `target_parameters`.
    parameters: &'a [String],
    lenient: bool,
}

fn paths(layers: &[PlannedLayer]) -> impl Iterator<Item = &str> + Clone {
    layers.iter().map(|layer| layer.path.as_str())
}

impl Resolver<'_> {
    fn is_parameter(&self, layer: &PlannedLayer) -> bool {
        self.parameters.iter().any(|name| ends_in(&layer.parameter_name(), name))
    }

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
                layer.kind.is_linear() && Some(&layer.path) != self.info.head.as_ref()
            }),
            Targets::Names(names) => {
                names.iter().try_for_each(|name| {
                    must_match(layers.iter().any(|layer| layer.is_named(name)), name)
                })?;
                layers.retain(|layer| names.iter().any(|name| layer.is_named(name)));
            }
            Targets::Regex(text) => {
                let pattern = Pattern::whole(text)?;
                layers.clear();
                for layer in &self.all {
                    if pattern.matches(&layer.path)? {
                        layers.push(layer.clone());
                    }
                }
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
        let lists = config.layer_lists.iter().map(|list| Pattern::ending(list));
        let lists = lists.collect::<Result<Vec<_>>>()?;
        let (mut kept, mut seen) = (Vec::new(), BTreeSet::new());
        for layer in layers {
            let index = block_index(&layer.path, &lists)?;
            seen.extend(index);
            let named_in_full =
                matches!(&config.targets, Targets::Names(names) if names.contains(&layer.path));
            if named_in_full || index.is_some_and(|index| blocks.contains(&index)) {
                kept.push(layer);
            }
        }
        let range = match seen.first().zip(seen.last()) {
            Some((first, last)) => format!("blocks {first} to {last}"),
            None => "no block".into(),
        };
        for block in blocks {
            ensure!(
                self.lenient || seen.contains(block),
                Config,
                "there is no target in block {block}; the targets lie in {range}"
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
                let name = self.is_parameter(layer).then(|| layer.parameter_name());
                if pattern.matches(name.as_ref().unwrap_or(&layer.path))? {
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
