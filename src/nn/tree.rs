//! The one walk over a model's layers. Injecting, merging, counting and saving are built on it.

use std::sync::Arc;

use super::matching::root;
use super::{Embedding, Linear, Norm};
use crate::arch::Purpose;
use crate::checkpoint::{Checkpoint, Modules};
use crate::data::Labels;
use crate::error::Result;

/// A layer met on a walk.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Layer<'a> {
    /// A linear layer, GPT-2's `Conv1D` included.
    Linear(&'a Linear),
    /// An embedding.
    Embedding(&'a Embedding),
    /// A norm.
    Norm(&'a Norm),
}

/// A layer met on a walk that may change it.
#[derive(Debug)]
#[non_exhaustive]
pub enum LayerMut<'a> {
    /// A linear layer, GPT-2's `Conv1D` included.
    Linear(&'a mut Linear),
    /// An embedding.
    Embedding(&'a mut Embedding),
    /// A norm.
    Norm(&'a mut Norm),
}

/// Is handed each layer of a walk, with its path.
pub type Visitor<'a> = &'a mut dyn FnMut(&str, Layer<'_>) -> Result<()>;

/// The same for a walk that may change the layers.
pub type VisitorMut<'a> = &'a mut dyn FnMut(&str, LayerMut<'_>) -> Result<()>;

/// What the injector and the adapter files know of a model beyond its layers.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ModelInfo {
    pub(crate) name: Option<String>,
    pub(crate) revision: Option<String>,
    /// Where its weights came from.
    pub(crate) checkpoint: Option<Checkpoint>,
    /// The probability that replaces those of the checkpoint's config.
    pub(crate) dropout: Option<f64>,
    /// That of a built-in model.
    pub(crate) purpose: Option<Purpose>,
    /// Those that a new adapter on a body without a head is saved with.
    pub(crate) modules: Option<Arc<Modules>>,
    pub(crate) default_targets: Vec<String>,
    pub(crate) head: Option<String>,
    /// The modules of a classifier or a tagger that are always trained and saved. The head is in the first.
    pub(crate) classifier: Option<([&'static str; 2], Labels)>,
    /// The layers on which PEFT would not apply our factors.
    pub(crate) unadaptable: &'static [&'static str],
}

impl ModelInfo {
    /// No head and no default targets.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn of(checkpoint: &Checkpoint) -> Self {
        Self {
            name: Some(checkpoint.name().into()),
            revision: checkpoint.revision().map(Into::into),
            checkpoint: Some(checkpoint.clone()),
            ..Self::default()
        }
    }

    /// The whole path of the output layer, which [`AllLinear`](crate::lora::Targets::AllLinear) leaves out.
    pub fn head(self, path: impl Into<String>) -> Self {
        Self { head: Some(path.into()), ..self }
    }

    /// Whether the layer is the head, or belongs to a classifier's.
    pub(crate) fn is_head(&self, path: &str) -> bool {
        self.head.as_deref() == Some(path) || self.is_classifier(path)
    }

    pub(crate) fn is_classifier(&self, path: &str) -> bool {
        self.classifier.as_ref().is_some_and(|(modules, _)| modules.contains(&root(path)))
    }

    /// The names of the layers to adapt when a config names none.
    pub fn default_targets(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { default_targets: names.into_iter().map(Into::into).collect(), ..self }
    }
}

/// A layer, or a struct of them. [`module_tree!`](crate::module_tree) implements it.
pub trait ModuleTree {
    /// Hands `visitor` each layer with its path, such as `model.layers.0.mlp.up_proj`. `path` is
    /// that of `self`, and empty for a whole model.
    fn visit(&self, path: &str, visitor: Visitor<'_>) -> Result<()>;

    /// The same layers in the same order, to change.
    fn visit_mut(&mut self, path: &str, visitor: VisitorMut<'_>) -> Result<()>;

    /// Facts about the model as a whole.
    fn info(&self) -> ModelInfo {
        ModelInfo::default()
    }
}

/// Joins a struct to the walk over layers: list the fields that hold layers.
///
/// A field may be a layer, another such struct, or a `Vec`, `Option` or `Box` of these. A layer's
/// path is made of the fields' names, so name them as the checkpoint does, or write
/// `norm as "LayerNorm"`. After the fields may come a function that gives the [`ModelInfo`] of a whole model.
///
/// ```
/// use candle_tune::nn::{Linear, ModelInfo, Norm};
///
/// struct Block { norm: Norm, up: Linear, down: Linear }
/// struct Net { blocks: Vec<Block>, head: Linear, classes: usize }
///
/// candle_tune::module_tree!(Block { norm, up, down });
/// candle_tune::module_tree!(Net { blocks, head }, |_net| ModelInfo::new().head("head"));
/// ```
///
/// A struct that wraps a whole model, to give it another loss, must add nothing to its paths and
/// pass on its info. Otherwise the adapter would not fit the plain model.
///
/// ```
/// struct Wrapper { inner: candle_tune::CausalLm }
/// candle_tune::module_tree!(Wrapper { inner as "" }, |wrapper| wrapper.inner.info());
/// ```
#[macro_export]
macro_rules! module_tree {
    ($type:ty { $($field:ident $(as $name:literal)?),+ $(,)? } $(, $info:expr)?) => {
        impl $crate::nn::ModuleTree for $type {
            $(fn info(&self) -> $crate::nn::ModelInfo {
                let info: fn(&Self) -> $crate::nn::ModelInfo = $info;
                info(self)
            })?

            fn visit(&self, path: &str, visitor: $crate::nn::Visitor<'_>) -> $crate::Result<()> {
                $($crate::nn::ModuleTree::visit(
                    &self.$field,
                    &$crate::nn::join_path(path, [$($name,)? stringify!($field)][0]),
                    visitor,
                )?;)+
                Ok(())
            }

            fn visit_mut(
                &mut self,
                path: &str,
                visitor: $crate::nn::VisitorMut<'_>,
            ) -> $crate::Result<()> {
                $($crate::nn::ModuleTree::visit_mut(
                    &mut self.$field,
                    &$crate::nn::join_path(path, [$($name,)? stringify!($field)][0]),
                    visitor,
                )?;)+
                Ok(())
            }
        }
    };
}

/// The path of the child `name` of the module at `path`, for a [`ModuleTree`] written by hand.
/// An empty name adds nothing.
pub fn join_path(path: &str, name: &str) -> String {
    let name = name.trim_start_matches("r#");
    if path.is_empty() || name.is_empty() {
        [path, name].concat()
    } else {
        format!("{path}.{name}")
    }
}

macro_rules! leaves {
    ($($layer:ident),+) => {$(
        impl ModuleTree for $layer {
            fn visit(&self, path: &str, visitor: Visitor<'_>) -> Result<()> {
                visitor(path, Layer::$layer(self))
            }

            fn visit_mut(&mut self, path: &str, visitor: VisitorMut<'_>) -> Result<()> {
                visitor(path, LayerMut::$layer(self))
            }
        }
    )+};
}
leaves!(Linear, Embedding, Norm);

impl<T: ModuleTree> ModuleTree for Vec<T> {
    fn visit(&self, path: &str, visitor: Visitor<'_>) -> Result<()> {
        self.iter()
            .enumerate()
            .try_for_each(|(i, item)| item.visit(&join_path(path, &i.to_string()), visitor))
    }

    fn visit_mut(&mut self, path: &str, visitor: VisitorMut<'_>) -> Result<()> {
        self.iter_mut()
            .enumerate()
            .try_for_each(|(i, item)| item.visit_mut(&join_path(path, &i.to_string()), visitor))
    }
}

impl<T: ModuleTree> ModuleTree for Option<T> {
    fn visit(&self, path: &str, visitor: Visitor<'_>) -> Result<()> {
        self.iter().try_for_each(|item| item.visit(path, visitor))
    }

    fn visit_mut(&mut self, path: &str, visitor: VisitorMut<'_>) -> Result<()> {
        self.iter_mut().try_for_each(|item| item.visit_mut(path, visitor))
    }
}

impl<T: ModuleTree + ?Sized> ModuleTree for Box<T> {
    fn visit(&self, path: &str, visitor: Visitor<'_>) -> Result<()> {
        T::visit(self, path, visitor)
    }

    fn visit_mut(&mut self, path: &str, visitor: VisitorMut<'_>) -> Result<()> {
        T::visit_mut(self, path, visitor)
    }

    fn info(&self) -> ModelInfo {
        T::info(self)
    }
}
