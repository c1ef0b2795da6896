//! Resolves a config against a model, without changing it.

use std::sync::Arc;

use super::config::{Chooser, check_rank};
use super::{Bias, Choice, LoraConfig, Plan, Training, Unmatched, bare, select};
use crate::Tokenizer;
use crate::error::{Result, ensure};
use crate::nn::matching::{advice, has_part, leaf};
use crate::nn::{BIAS, Kind, ModuleTree, Origin, Settings, Vocabulary};

/// What [`inject`](super::inject) would do. A target, block index, pattern or other choice that has
/// no effect is an error, since it is most likely a mistake; so is an exclusion that names no layer.
pub fn plan(model: &impl ModuleTree, config: &LoraConfig) -> Result<Plan> {
    config.validate()?;
    let mut plan = Plan { settings: config.settings, ..bare(model)? };
    let paths = plan.parameters.iter().map(|parameter| parameter.path.as_str());
    for name in &config.full {
        ensure!(
            paths.clone().any(|path| has_part(path, name)),
            Config,
            "`{name}` is to be trained fully, but matches no layer. {}",
            advice(name, paths)
        );
    }
    let mut choices = Vec::new();
    if let Some(Chooser(choose)) = &config.chooser {
        choices.extend(plan.parameters.iter().map(|one| choose(&one.name(), &one.shape)));
    }
    let whole = plan.parameters.iter().enumerate().filter(|&(index, parameter)| {
        parameter.is_new
            || plan.info.is_classifier(&parameter.path)
            || config.full.iter().any(|name| has_part(&parameter.path, name))
            || (config.vectors && parameter.kind.is_none())
            || choices.get(index) == Some(&Choice::Full)
    });
    let whole: Vec<_> = whole.map(|(_, parameter)| parameter.tie).collect();
    for parameter in plan.parameters.iter_mut().filter(|parameter| whole.contains(&parameter.tie)) {
        parameter.training = Training::whole(parameter.tie);
    }
    if let Some(tokenizer) = &config.tokenizer {
        add_rows(&mut plan, tokenizer)?;
    }
    plan.layers = select(&plan, config, &choices, Unmatched::Refuse)?;
    check_experts(&plan)?;
    if plan.settings.origin != Origin::Plain {
        check_decomposable(&plan)?;
    }
    ensure!(
        train_biases(&mut plan, config.bias) > 0 || config.bias == Bias::None,
        Config,
        "biases are to be trained, but {}",
        if config.bias == Bias::All {
            "the model has none"
        } else {
            "the adapted layers have none"
        }
    );
    plan.vocabulary = Arc::new(Vocabulary {
        tokenizer: config.tokenizer.as_ref().map(|tokenizer| tokenizer.files()).transpose()?,
        labels: plan.info.classifier.as_ref().map(|(_, labels)| labels.clone()),
        modules: plan.info.modules.clone(),
        ..Vocabulary::default()
    });
    Ok(plan)
}

/// Refuses what PEFT could not load.
fn check_experts(plan: &Plan) -> Result<()> {
    for parameter in plan.parameters.iter().filter(|it| it.kind.is_some_and(Kind::is_experts)) {
        ensure!(
            !parameter.is_whole(),
            Config,
            "the experts `{}` cannot be trained fully; give them factors instead",
            parameter.path
        );
    }
    let Settings { dora, dropout, .. } = plan.settings;
    let Some(layer) = plan.layers.iter().find(|layer| layer.is_parameter()) else { return Ok(()) };
    ensure!(
        !dora && dropout == 0.0,
        Config,
        "PEFT has no {} for experts and routers such as `{}`; go without it, or exclude `{}`",
        if dora { "DoRA" } else { "dropout" },
        layer.path,
        if layer.kind.is_experts() { "experts" } else { leaf(&layer.path) }
    );
    Ok(())
}

fn check_decomposable(plan: &Plan) -> Result<()> {
    let linear = || plan.layers.iter().filter(|layer| layer.kind.is_decomposable());
    ensure!(
        linear().count() > 0,
        Config,
        "this start decomposes linear layers, but all the targets are embeddings or experts"
    );
    for parameter in plan.parameters.iter().filter(|parameter| parameter.kind.is_some()) {
        let Some(layer) = linear().find(|layer| layer.path == parameter.path) else { continue };
        let components = parameter.base_rows.min(parameter.shape[1]);
        ensure!(
            layer.rank <= components,
            Config,
            "`{}` has only {components} components to start from, so its rank cannot be {}",
            layer.path,
            layer.rank
        );
    }
    let stored = plan.stored();
    let mut ranks = stored.layers.iter().map(|layer| layer.rank).chain([stored.settings.rank]);
    ranks
        .try_for_each(check_rank)
        .map_err(|fault| fault.at("this start is saved at twice its rank"))
}

/// Marks the biases that the rule selects, and counts them.
pub(crate) fn train_biases(plan: &mut Plan, rule: Bias) -> usize {
    let mut count = 0;
    for index in 0..plan.parameters.len() {
        let parameter = &plan.parameters[index];
        if parameter.part == BIAS
            && (rule == Bias::All
                || (rule == Bias::LoraOnly && plan.layer_at(&parameter.path).is_some()))
        {
            plan.parameters[index].training = Training::whole(index);
            count += 1;
        }
    }
    count
}

/// Makes room for the new tokens. Where a matrix has rows to spare, they take those first.
fn add_rows(plan: &mut Plan, tokenizer: &Tokenizer) -> Result<()> {
    let (ids, ends) = (tokenizer.new_tokens(), plan.ends());
    ensure!(!ids.is_empty(), Config, "the tokenizer has no new tokens; add some with `add_tokens`");
    ensure!(
        plan.info.modules.is_none(),
        Config,
        "sentence-transformers could not load an adapter with new tokens; go without them, or give a classifier `.pooling(Pooling::Stock)`"
    );
    ensure!(!ends.is_empty(), Config, "the model has no embedding to give new tokens a row in");
    for index in ends {
        let path = &plan.parameters[index].path;
        let has_bias = plan.parameters.get(index + 1).is_some_and(|next| next.path == *path);
        ensure!(!has_bias, Config, "`{path}` has a bias, so it cannot get rows for new tokens");
        let parameter = &mut plan.parameters[index];
        ensure!(
            ids[0] as usize <= parameter.base_rows,
            Config,
            "the tokenizer had {} tokens before the new ones, but `{}` has only {} rows",
            ids[0],
            parameter.path,
            parameter.base_rows
        );
        parameter.shape[0] = parameter.base_rows.max(ids[ids.len() - 1] as usize + 1);
        parameter
            .training
            .get_or_insert(Training { owner: parameter.tie, indices: Some(ids.into()) });
    }
    Ok(())
}
