//! Which layers are quantized, and how.

use std::fmt;
use std::str::FromStr;

use super::{Quantization, TiedMatrix};
use crate::engine::kernels::Matrix;
use crate::engine::kernels::quantized::Format;
use crate::error::{Error, Result, ensure, error};
use crate::nn::matching::{advice, has_part};
use crate::wording::some_of;

/// How to quantize a model. A bare [`Quantization`] converts to the defaults: every linear layer
/// but the head, and in 4 bits with double quantization.
///
/// A name in [`skip`](Self::skip) or [`include`](Self::include) matches any run of whole parts of
/// a layer's path: `down_proj`, `mlp` and `layers.0` all match `model.layers.0.mlp.down_proj`.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct QuantConfig {
    pub(crate) format: Format,
    pub(crate) skip: Vec<String>,
    pub(crate) include: Vec<String>,
}

impl From<Quantization> for QuantConfig {
    fn from(method: Quantization) -> Self {
        Self::new(method)
    }
}

impl FromStr for Quantization {
    type Err = Error;

    /// Reads what it prints as, in any letter case.
    fn from_str(name: &str) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|one| one.to_string().eq_ignore_ascii_case(name));
        known.ok_or_else(|| {
            error!(Config, "there is no quantization `{name}`, only {}", some_of(Self::ALL, ", "))
        })
    }
}

impl QuantConfig {
    /// The defaults for a method.
    pub fn new(method: Quantization) -> Self {
        Self { format: Format::new(method), skip: Vec::new(), include: Vec::new() }
    }

    /// Whether the scales of 4-bit blocks are quantized too, which takes a weight from 4.5 bits to
    /// 4.13. It is on by default, and means nothing to int8.
    pub fn double_quant(mut self, on: bool) -> Self {
        self.format.double = on && self.method() != Quantization::Int8;
        self
    }

    /// Leaves these layers as they are stored, even if they are included. A later call adds to them.
    pub fn skip(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.skip.extend(names.into_iter().map(Into::into));
        self
    }

    /// Also quantizes these embeddings or heads. Tied ones stay tied, so naming one takes both.
    /// A later call adds to them.
    pub fn include(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.include.extend(names.into_iter().map(Into::into));
        self
    }

    /// The method.
    pub fn method(&self) -> Quantization {
        self.format.method
    }

    pub(crate) fn skips(&self, shared: &TiedMatrix) -> bool {
        self.skip.iter().any(|name| shared.is_named(name))
    }

    fn selects(&self, shared: &TiedMatrix) -> bool {
        self.selects_layers(&shared.paths, shared.is_end)
    }

    /// Whether it quantizes the matrix that the layers at `paths` share.
    pub(crate) fn selects_layers(&self, paths: &[String], is_end: bool) -> bool {
        let is_named = |name: &String| paths.iter().any(|path| has_part(path, name));
        !self.skip.iter().any(is_named) && (!is_end || self.include.iter().any(is_named))
    }

    /// Refuses names that match none of the layers' `paths`.
    pub(crate) fn check_names<'a>(
        &self,
        paths: impl Iterator<Item = &'a str> + Clone,
    ) -> Result<()> {
        for (names, verb) in [(&self.skip, "skip"), (&self.include, "include")] {
            for name in names {
                ensure!(
                    paths.clone().any(|path| has_part(path, name)),
                    Config,
                    "quantization is to {verb} `{name}`, which matches no linear or embedding layer. {}",
                    advice(name, paths.clone())
                );
            }
        }
        Ok(())
    }

    /// Refuses names that cannot have an effect, since they are most likely mistakes.
    pub(crate) fn check(&self, all: &[TiedMatrix]) -> Result<()> {
        self.check_names(all.iter().flat_map(|shared| &shared.paths).map(String::as_str))?;
        for name in &self.include {
            ensure!(
                all.iter().any(|shared| shared.is_end && shared.is_named(name)),
                Config,
                "including `{name}` in the quantization has no effect: that adds heads and embeddings, and other linear layers are quantized anyway"
            );
        }
        ensure!(
            all.iter().any(|shared| self.selects(shared)),
            Config,
            "no layer is left to quantize"
        );
        Ok(())
    }

    /// The matrix quantized, if it is to be and is not yet.
    pub(crate) fn encode(&self, shared: &TiedMatrix) -> Result<Option<Matrix>> {
        if !self.selects(shared) || shared.matrix.is_packed() {
            return Ok(None);
        }
        let path = &shared.paths[0];
        let Some(stored) = shared.matrix.format() else {
            let fault = || error!(NonFinite, "tensor `{path}.weight` holds NaN or infinity");
            return shared.matrix.quantized(self.format).ok_or_else(fault).map(Some);
        };
        let [stored_as, wanted] =
            [stored, self.format].map(|format| Self { format, ..Self::new(format.method) });
        ensure!(
            stored.method == self.method() && (self.format.double || !stored.double),
            Config,
            "`{path}` is already {stored_as}, and rounding it again to {wanted} could only lose more; start from the dense model"
        );
        Ok(None)
    }
}

impl TiedMatrix {
    fn is_named(&self, name: &str) -> bool {
        self.paths.iter().any(|path| has_part(path, name))
    }
}

impl fmt::Display for QuantConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Format { method, block, double }, usual) = (self.format, Format::new(self.method()));
        write!(f, "{method}")?;
        if block != usual.block {
            write!(f, " in blocks of {block}")?;
        }
        if double != usual.double {
            write!(f, " without double quantization")?;
        }
        for (names, word) in [(&self.include, "including"), (&self.skip, "skipping")] {
            if !names.is_empty() {
                write!(f, " ({word} {})", some_of(names, ", "))?;
            }
        }
        Ok(())
    }
}

/// The configs that would turn the dense model into these matrices: one per method in use.
pub(crate) fn describe(all: &[TiedMatrix]) -> Vec<QuantConfig> {
    let mut configs = Vec::<QuantConfig>::new();
    for format in all.iter().filter_map(|shared| shared.matrix.format()) {
        match configs.iter_mut().find(|config| config.method() == format.method) {
            // Single layers may have kept plain scales.
            Some(config) => config.format.double |= format.double,
            None => configs.push(QuantConfig { format, ..QuantConfig::new(format.method) }),
        }
    }
    for config in &mut configs {
        for TiedMatrix { matrix, paths, is_end, .. } in all {
            let taken = matrix.format().is_some_and(|format| format.method == config.method());
            match (is_end, taken) {
                (true, true) => config.include.push(paths[0].clone()),
                (false, false) => config.skip.push(paths[0].clone()),
                _ => {}
            }
        }
    }
    configs
}
