//! The one walk over a model's layers. Injecting, merging, counting and saving are built on it.

use super::{Embedding, Linear, Norm, Weight};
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

/// What the injector and the adapter files know of a model beyond its layers.
#[derive(Clone, Debug, Default)]
pub struct ModelInfo {
    pub(crate) name: Option<String>,
    pub(crate) revision: Option<String>,
    /// PEFT's `task_type`.
    pub(crate) task: Option<&'static str>,
    pub(crate) default_targets: Vec<String>,
    pub(crate) head: Option<String>,
}

impl ModelInfo {
    /// No head and no default targets.
    pub fn new() -> Self {
        Self::default()
    }

    /// The whole path of the output layer, which [`AllLinear`](crate::lora::Targets::AllLinear) leaves out.
    #[must_use]
    pub fn head(mut self, path: impl Into<String>) -> Self {
        self.head = Some(path.into());
        self
    }

    /// The names of the layers to adapt when a config names none.
    #[must_use]
    pub fn default_targets(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.default_targets = names.into_iter().map(Into::into).collect();
        self
    }
}

/// A layer, or a struct of them. [`module_tree!`](crate::module_tree) implements it.
pub trait ModuleTree {
    /// Hands `visitor` each layer with its path, such as `model.layers.0.mlp.up_proj`. `path` is
    /// that of `self`, and empty for a whole model.
    fn visit(
        &self,
        path: &str,
        visitor: &mut dyn FnMut(&str, Layer<'_>) -> Result<()>,
    ) -> Result<()>;

    /// The same layers in the same order, to change.
    fn visit_mut(
        &mut self,
        path: &str,
        visitor: &mut dyn FnMut(&str, LayerMut<'_>) -> Result<()>,
    ) -> Result<()>;

    /// Facts about the model as a whole.
    fn info(&self) -> ModelInfo {
        ModelInfo::default()
    }
}

/// Joins a struct to the walk over layers: list the fields that hold layers.
///
/// A field may be a layer, another such struct, or a `Vec`, `Option` or `Box` of these. A layer's
/// path is made of the fields' names, so name them as the checkpoint does. After the fields
/// may come a function that gives the [`ModelInfo`] of a whole model.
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
#[macro_export]
macro_rules! module_tree {
    ($type:ty { $($field:ident),+ $(,)? } $(, $info:expr)?) => {
        impl $crate::nn::ModuleTree for $type {
            $(fn info(&self) -> $crate::nn::ModelInfo {
                let info: fn(&Self) -> $crate::nn::ModelInfo = $info;
                info(self)
            })?

            fn visit(
                &self,
                path: &str,
                visitor: &mut dyn FnMut(&str, $crate::nn::Layer<'_>) -> $crate::Result<()>,
            ) -> $crate::Result<()> {
                $($crate::nn::ModuleTree::visit(
                    &self.$field,
                    &$crate::nn::join_path(path, stringify!($field)),
                    visitor,
                )?;)+
                Ok(())
            }

            fn visit_mut(
                &mut self,
                path: &str,
                visitor: &mut dyn FnMut(&str, $crate::nn::LayerMut<'_>) -> $crate::Result<()>,
            ) -> $crate::Result<()> {
                $($crate::nn::ModuleTree::visit_mut(
                    &mut self.$field,
                    &$crate::nn::join_path(path, stringify!($field)),
                    visitor,
                )?;)+
                Ok(())
            }
        }
    };
}

/// The path of the child `name` of the module at `path`, for a [`ModuleTree`] written by hand.
pub fn join_path(path: &str, name: &str) -> String {
    let name = name.trim_start_matches("r#");
    if path.is_empty() { name.into() } else { format!("{path}.{name}") }
}

macro_rules! leaves {
    ($($layer:ident),+) => {$(
        impl ModuleTree for $layer {
            fn visit(&self, path: &str, visitor: &mut dyn FnMut(&str, Layer<'_>) -> Result<()>) -> Result<()> {
                visitor(path, Layer::$layer(self))
            }

            fn visit_mut(
                &mut self,
                path: &str,
                visitor: &mut dyn FnMut(&str, LayerMut<'_>) -> Result<()>,
            ) -> Result<()> {
                visitor(path, LayerMut::$layer(self))
            }
        }
    )+};
}
leaves!(Linear, Embedding, Norm);

impl<T: ModuleTree> ModuleTree for Vec<T> {
    fn visit(
        &self,
        path: &str,
        visitor: &mut dyn FnMut(&str, Layer<'_>) -> Result<()>,
    ) -> Result<()> {
        self.iter()
            .enumerate()
            .try_for_each(|(i, item)| item.visit(&join_path(path, &i.to_string()), visitor))
    }

    fn visit_mut(
        &mut self,
        path: &str,
        visitor: &mut dyn FnMut(&str, LayerMut<'_>) -> Result<()>,
    ) -> Result<()> {
        self.iter_mut()
            .enumerate()
            .try_for_each(|(i, item)| item.visit_mut(&join_path(path, &i.to_string()), visitor))
    }
}

impl<T: ModuleTree> ModuleTree for Option<T> {
    fn visit(
        &self,
        path: &str,
        visitor: &mut dyn FnMut(&str, Layer<'_>) -> Result<()>,
    ) -> Result<()> {
        self.iter().try_for_each(|item| item.visit(path, visitor))
    }

    fn visit_mut(
        &mut self,
        path: &str,
        visitor: &mut dyn FnMut(&str, LayerMut<'_>) -> Result<()>,
    ) -> Result<()> {
        self.iter_mut().try_for_each(|item| item.visit_mut(path, visitor))
    }
}

impl<T: ModuleTree + ?Sized> ModuleTree for Box<T> {
    fn visit(
        &self,
        path: &str,
        visitor: &mut dyn FnMut(&str, Layer<'_>) -> Result<()>,
    ) -> Result<()> {
        T::visit(self, path, visitor)
    }

    fn visit_mut(
        &mut self,
        path: &str,
        visitor: &mut dyn FnMut(&str, LayerMut<'_>) -> Result<()>,
    ) -> Result<()> {
        T::visit_mut(self, path, visitor)
    }

    fn info(&self) -> ModelInfo {
        T::info(self)
    }
}

/// Visits the weight of each layer that can carry an adapter.
pub(crate) fn for_each_weight(
    model: &impl ModuleTree,
    mut visitor: impl FnMut(&str, &Weight) -> Result<()>,
) -> Result<()> {
    model.visit("", &mut |path, layer| match layer {
        Layer::Linear(Linear { weight, .. }) | Layer::Embedding(Embedding { weight, .. }) => {
            visitor(path, weight)
        }
        Layer::Norm(_) => Ok(()),
    })
}

pub(crate) fn for_each_weight_mut(
    model: &mut impl ModuleTree,
    mut visitor: impl FnMut(&str, &mut Weight) -> Result<()>,
) -> Result<()> {
    model.visit_mut("", &mut |path, layer| match layer {
        LayerMut::Linear(Linear { weight, .. }) | LayerMut::Embedding(Embedding { weight, .. }) => {
            visitor(path, weight)
        }
        LayerMut::Norm(_) => Ok(()),
    })
}
