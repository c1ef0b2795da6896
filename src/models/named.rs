//! Layers under the names that their family gives them.

use std::ops::Deref;

use crate::error::Result;
use crate::nn::{ModuleTree, Visitor, VisitorMut, join_path};

#[derive(Clone)]
pub(super) struct Named<T>(pub &'static str, pub T);

/// Several layers of one module. Unlike a `Vec`, it adds no index to their paths.
#[derive(Clone)]
pub(super) struct Group<T>(pub Vec<Named<T>>);

impl<T> Deref for Named<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.1
    }
}

impl<T> Group<T> {
    pub fn layers(&self) -> Vec<&T> {
        self.0.iter().map(Deref::deref).collect()
    }
}

impl<T: ModuleTree> ModuleTree for Named<T> {
    fn visit(&self, path: &str, visitor: Visitor<'_>) -> Result<()> {
        self.1.visit(&join_path(path, self.0), visitor)
    }

    fn visit_mut(&mut self, path: &str, visitor: VisitorMut<'_>) -> Result<()> {
        self.1.visit_mut(&join_path(path, self.0), visitor)
    }
}

impl<T: ModuleTree> ModuleTree for Group<T> {
    fn visit(&self, path: &str, visitor: Visitor<'_>) -> Result<()> {
        self.0.iter().try_for_each(|layer| layer.visit(path, visitor))
    }

    fn visit_mut(&mut self, path: &str, visitor: VisitorMut<'_>) -> Result<()> {
        self.0.iter_mut().try_for_each(|layer| layer.visit_mut(path, visitor))
    }
}
