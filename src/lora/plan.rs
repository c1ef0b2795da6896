//! An adapter described in full, without its values.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use crate::arch::{EXPERTS, SHARED_GATE};
use crate::engine::kernels::Precision;
use crate::nn::matching::ends_in;
use crate::nn::{Kind, ModelInfo, Origin, Settings, Vocabulary};
use crate::wording::grouped;

/// What an adapter does to each layer of a model. It prints as a table.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) settings: Settings,
    pub(crate) layers: Vec<PlannedLayer>,
    /// Every tensor of the model, in its order.
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) info: ModelInfo,
    pub(crate) vocabulary: Arc<Vocabulary>,
}

/// One tensor of the model. Those that share something name the first of them by its index.
#[derive(Clone, Debug)]
pub(crate) struct Parameter {
    /// Its layer.
    pub path: String,
    /// `weight` or `bias`
    pub part: &'static str,
    /// A vector has none.
    pub kind: Option<Kind>,
    /// As in a checkpoint. An adapter may change the first dimension.
    pub shape: Vec<usize>,
    /// The first dimension in the base.
    pub base_rows: usize,
    /// Of the base, or of its replacement.
    pub precision: Precision,
    /// Whether the checkpoint lacks it.
    pub is_new: bool,
    /// The first parameter with this base.
    pub tie: usize,
    /// The first parameter with this frozen replacement.
    pub replaced: Option<usize>,
    pub training: Option<Training>,
}

/// Values of a parameter itself that are trained.
#[derive(Clone, Debug)]
pub(crate) struct Training {
    pub owner: usize,
    /// The rows, unless it is all values.
    pub indices: Option<Arc<[u32]>>,
}

impl Training {
    pub fn whole(owner: usize) -> Option<Self> {
        Some(Self { owner, indices: None })
    }
}

impl Parameter {
    /// One that comes from the checkpoint in `f32`, and has no adapter.
    pub fn frozen(
        path: &str,
        part: &'static str,
        kind: Option<Kind>,
        shape: Vec<usize>,
        tie: usize,
    ) -> Self {
        Self {
            path: path.into(),
            part,
            kind,
            base_rows: shape[0],
            shape,
            precision: Precision::F32,
            is_new: false,
            tie,
            replaced: None,
            training: None,
        }
    }

    pub fn name(&self) -> String {
        format!("{}.{}", self.path, self.part)
    }

    pub fn is_whole(&self) -> bool {
        self.training.as_ref().is_some_and(|training| training.indices.is_none())
    }

    /// The rows that are trained, if only some are.
    pub fn indices(&self) -> Option<&Arc<[u32]>> {
        self.training.as_ref()?.indices.as_ref()
    }

    /// Its [`indices`](Self::indices), or no rows.
    pub fn trained_rows(&self) -> &[u32] {
        self.indices().map_or(&[], |rows| rows)
    }

    /// The first parameter with its trained values, if it has any.
    pub fn owner(&self) -> Option<usize> {
        Some(self.training.as_ref()?.owner)
    }

    /// PEFT's name for the trained values, and their shape.
    pub fn trained(&self) -> (String, Vec<usize>) {
        match self.indices() {
            Some(indices) => (
                format!("{}.token_adapter.trainable_tokens_delta", self.path),
                vec![indices.len(), self.shape[1]],
            ),
            None => (self.name(), self.shape.clone()),
        }
    }

    /// Factors for it, if it is a matrix.
    pub fn layer(&self, rank: usize, alpha: f64) -> Option<PlannedLayer> {
        let kind = self.kind?;
        let shape = &self.shape[kind.is_experts().into()..];
        let (first, rest) = (shape[0], shape[1..].iter().product());
        let (inputs, outputs) = if matches!(kind, Kind::Embedding | Kind::Conv1D) {
            (first, rest)
        } else {
            (rest, first)
        };
        Some(PlannedLayer { path: self.path.clone(), inputs, outputs, rank, alpha, kind })
    }
}

/// A layer that has factors. One that stands for the experts of a block has the sizes of one expert.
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
    /// The shapes of A and B in a model.
    pub(crate) fn shapes(&self) -> [[usize; 2]; 2] {
        let count = self.kind.count();
        [[count * self.rank, self.inputs], [count * self.outputs, self.rank]]
    }

    /// Whether a target of this name takes it. Experts also go by `experts`, and by the names that
    /// each one's projections have in a checkpoint.
    pub(super) fn is_named(&self, name: &str) -> bool {
        let is_first = ends_in(&self.path, EXPERTS[0]);
        let stored: &[_] = if is_first { &["gate_proj", "up_proj", "w1", "w3"] } else { &["w2"] };
        ends_in(&self.path, name)
            || (self.kind.is_experts() && (stored.contains(&name) || ends_in(self.parent(), name)))
    }

    fn parent(&self) -> &str {
        self.path.rsplit_once('.').map_or("", |(parent, _)| parent)
    }

    /// Whether transformers has its weight outside any linear layer, so that PEFT reaches it only
    /// by `target_parameters`.
    pub(crate) fn is_parameter(&self) -> bool {
        self.kind.is_experts() || (self.kind == Kind::Router && !ends_in(&self.path, SHARED_GATE))
    }

    /// That of its weight in transformers.
    pub(crate) fn parameter_name(&self) -> String {
        if self.kind.is_experts() { self.path.clone() } else { format!("{}.weight", self.path) }
    }
}

impl Plan {
    /// The plan that changes nothing.
    pub(crate) fn bare(parameters: Vec<Parameter>, info: ModelInfo) -> Self {
        Self {
            settings: Settings::default(),
            layers: Vec::new(),
            parameters,
            info,
            vocabulary: Arc::default(),
        }
    }

    /// The layers that have factors, in the model's order.
    pub fn layers(&self) -> &[PlannedLayer] {
        &self.layers
    }

    /// The model's parameters once the plan is carried out.
    pub fn count(&self) -> ParameterCount {
        let tensors = self.layers.iter().flat_map(|layer| self.tensors_of(layer));
        let factors: usize = tensors.map(|(_, shape)| shape.iter().product::<usize>()).sum();
        let trained: usize =
            self.owners().map(|parameter| parameter.trained().1.iter().product::<usize>()).sum();
        let mut seen = HashSet::new();
        let distinct = self.parameters.iter().filter(|parameter| {
            let owner = parameter.owner().filter(|_| parameter.is_whole());
            seen.insert((parameter.tie, parameter.replaced, owner))
        });
        let own: usize = distinct.map(|parameter| parameter.shape.iter().product::<usize>()).sum();
        ParameterCount { trainable: factors + trained, total: factors + own }
    }

    /// PEFT's names and shapes for a layer's A and B, and with DoRA for its magnitudes.
    pub(crate) fn tensors_of(&self, layer: &PlannedLayer) -> Vec<(String, Vec<usize>)> {
        // PEFT wraps the experts' module once for each adapted layer, the first layer innermost.
        let is_wrapped_again = || {
            let block = layer.path.strip_suffix(EXPERTS[0]);
            block.is_some_and(|block| self.layer_at(&format!("{block}{}", EXPERTS[1])).is_some())
        };
        let name = |factor| match layer.kind {
            Kind::Embedding => format!("{}.lora_embedding_{factor}", layer.path),
            Kind::Experts(_) if is_wrapped_again() => {
                format!("{}.base_layer.lora_{factor}.weight", layer.parent())
            }
            Kind::Experts(_) => format!("{}.lora_{factor}.weight", layer.parent()),
            _ => format!("{}.lora_{factor}.weight", layer.path),
        };
        let ranks = layer.kind.count() * layer.rank;
        let mut tensors =
            vec![(name("A"), vec![ranks, layer.inputs]), (name("B"), vec![layer.outputs, ranks])];
        if self.settings.dora {
            tensors.push((format!("{}{}", layer.path, crate::nn::MAGNITUDE), vec![layer.outputs]));
        }
        tensors
    }

    /// Whether the layer keeps its initial factors.
    pub(crate) fn keeps_initial(&self, layer: &PlannedLayer) -> bool {
        self.settings.origin == Origin::Decomposition && layer.kind.is_decomposable()
    }

    /// The plan as a file has it. Initial factors lie beside the trained ones there, which doubles
    /// the rank, and alpha makes up for that.
    pub(crate) fn stored(&self) -> Self {
        self.with_ranks(|rank, alpha| (2 * rank, alpha * self.doubling()))
    }

    /// The reverse of [`stored`](Self::stored), for even ranks.
    pub(crate) fn unstored(&self) -> Self {
        let factor = self.doubling();
        self.with_ranks(|rank, alpha| {
            // The alpha that gives this one again, so that saving anew changes no digit.
            let near = alpha / factor;
            let exact = [near, near.next_down(), near.next_up()]
                .into_iter()
                .find(|half| half * factor == alpha);
            (rank / 2, exact.unwrap_or(near))
        })
    }

    /// What alpha is multiplied by to keep the scale at twice the rank.
    fn doubling(&self) -> f64 {
        if self.settings.rslora { std::f64::consts::SQRT_2 } else { 2.0 }
    }

    fn with_ranks(&self, new: impl Fn(usize, f64) -> (usize, f64)) -> Self {
        let change = |rank: &mut usize, alpha: &mut f64| (*rank, *alpha) = new(*rank, *alpha);
        let mut plan = self.clone();
        if self.settings.origin == Origin::Decomposition {
            change(&mut plan.settings.rank, &mut plan.settings.alpha);
        }
        for layer in plan.layers.iter_mut().filter(|layer| self.keeps_initial(layer)) {
            change(&mut layer.rank, &mut layer.alpha);
        }
        plan
    }

    /// The factors on the layer at `path`.
    pub(crate) fn layer_at(&self, path: &str) -> Option<&PlannedLayer> {
        self.layers.iter().find(|layer| layer.path == path)
    }

    /// Whether the parameter has trained values, and is the first to have these.
    pub(crate) fn owns(&self, index: usize) -> bool {
        self.parameters[index].owner() == Some(index)
    }

    pub(crate) fn owners(&self) -> impl Iterator<Item = &Parameter> {
        (0..self.parameters.len())
            .filter(|&index| self.owns(index))
            .map(|index| &self.parameters[index])
    }

    /// The first parameter of the model's head.
    pub(crate) fn head(&self) -> Option<usize> {
        let head = self.info.head.as_ref()?;
        self.parameters.iter().position(|parameter| parameter.path == *head)
    }

    /// The parameters with a row per token: the first embedding, and the head of a language model.
    pub(crate) fn ends(&self) -> Vec<usize> {
        let all = &self.parameters;
        let embedding = all.iter().position(|parameter| parameter.kind == Some(Kind::Embedding));
        let Some(embedding) = embedding else { return Vec::new() };
        let head = self.head().filter(|&head| {
            self.info.classifier.is_none() && all[head].base_rows == all[embedding].base_rows
        });
        [embedding].into_iter().chain(head).collect()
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
        for parameter in &self.parameters {
            if let Some(rows) = parameter.indices() {
                writeln!(f, "{}: {} of its rows are trained", parameter.name(), rows.len())?;
            } else if parameter.is_whole() {
                writeln!(f, "{}: {:?} is trained fully", parameter.name(), parameter.shape)?;
            }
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
    /// The model's own values, frozen or trained, and the factors.
    pub total: usize,
}

impl fmt::Display for ParameterCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let share = 100.0 * self.trainable as f64 / self.total.max(1) as f64;
        let [trainable, total] = [self.trainable, self.total].map(grouped);
        write!(f, "{trainable} trainable parameters of {total} ({share:.2}%)")
    }
}
