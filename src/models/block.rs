//! A block of any family: a branch that mixes tokens, and then a feed-forward network.

use std::sync::Arc;

use super::loader::Loader;
use super::mixer::Mixer;
use super::mixture::Mixture;
use super::named::{Group, Named};
use super::tokens::Tokens;
use crate::arch::{Architecture, BlockSpec, BranchSpec, LinearSpec};
use crate::error::Result;
use crate::module_tree;
use crate::nn::{Linear, Norm, Pass};
use crate::ops::{
    Activation, AnyOp, Mask, Normalize, Positions, PreNorm, Rows, Scale, chain, checkpointed,
    residual,
};

#[derive(Clone)]
pub(super) struct Block {
    pub spec: BlockSpec,
    index: usize,
    /// The layers around the `mixer`.
    pub mixing: Branch,
    pub mixer: Mixer,
    /// With a `mixture`, its two layers are those of all experts.
    mlp: Branch,
    mixture: Option<Mixture>,
}

/// The layers of one branch.
#[derive(Clone)]
pub(super) struct Branch {
    pre_norm: Option<Named<Norm>>,
    /// Their outputs lie side by side, as `[q | k | v]` or `[gate | up]`.
    pub inputs: Group<Linear>,
    /// DeBERTa's own projections of distances.
    pub relative: Group<Linear>,
    output: Named<Linear>,
    /// Before the branch is added to its input.
    output_norm: Option<Named<Norm>>,
    /// After that.
    post_norm: Option<Named<Norm>>,
}

module_tree!(Block { mixing as "", mixer as "", mlp as "", mixture as "" });
module_tree!(Branch { pre_norm as "", inputs as "", relative as "", output as "", output_norm as "", post_norm as "" });

impl Branch {
    /// `norms` are the names of its usual norm, and of the one on its output.
    pub fn load(
        weights: &mut Loader<'_>,
        (model, index): (&Architecture, usize),
        norms: [&'static str; 2],
        (inputs, output): (Vec<LinearSpec>, LinearSpec),
    ) -> Result<Self> {
        let (path, spec) = (model.names.block_path(index) + ".", model.spec.blocks[index].branches);
        let [norm, output_norm] =
            norms.map(|name| weights.norm(&path, name, model.spec.hidden_size, spec.norm));
        let (pre_norm, post_norm) = if spec.pre_norm { (norm?, None) } else { (None, norm?) };
        let mut linear = |layer| weights.block_linear(&path, layer);
        Ok(Self {
            pre_norm,
            inputs: Group(inputs.into_iter().map(&mut linear).collect::<Result<_>>()?),
            relative: Group(Vec::new()),
            output: linear(output)?,
            output_norm: output_norm?,
            post_norm,
        })
    }

    fn around(&self, core: AnyOp, pass: &Pass, rows: usize) -> AnyOp {
        chain([self.opening(pass, rows), core, self.closing(pass, rows)])
    }

    /// Its first layers.
    pub fn opening(&self, pass: &Pass, rows: usize) -> AnyOp {
        Linear::op(&self.inputs.layers(), pass, rows)
    }

    /// Its last layer, and the norm on that.
    pub fn closing(&self, pass: &Pass, rows: usize) -> AnyOp {
        let norm = self.output_norm.as_ref().map(|norm| norm.op(pass) as AnyOp);
        chain([Linear::op(&[&self.output], pass, rows)].into_iter().chain(norm))
    }
}

impl Block {
    pub fn load(weights: &mut Loader<'_>, model: &Architecture, index: usize) -> Result<Self> {
        let (names, hidden, spec) =
            (&model.names, model.spec.hidden_size, &model.spec.blocks[index]);
        let ([mixing, mlp], [after_mixing, after_mlp]) =
            (names.linears(spec, hidden), names.output_norms);
        let first_norm =
            if model.spec.skips_first_norm && index == 0 { "" } else { names.attention_norm };
        Ok(Self {
            mixing: Branch::load(weights, (model, index), [first_norm, after_mixing], mixing)?,
            mlp: Branch::load(weights, (model, index), [names.mlp_norm, after_mlp], mlp)?,
            mixer: Mixer::load(weights, names, (index, spec), hidden)?,
            mixture: Mixture::load(weights, model, index)?,
            spec: spec.clone(),
            index,
        })
    }

    /// The norm that the block begins with, if it does.
    pub fn first_norm(&self, pass: &Pass) -> Option<Arc<Normalize>> {
        self.mixing.pre_norm.as_ref().map(|norm| norm.op(pass))
    }

    /// If only some rows of the output are `wanted`, the others are dropped after the mixer, since
    /// no row looks at another from there on. `norms` are the [first](Self::first_norm) of this
    /// block and of the next.
    pub fn op(
        &self,
        tokens: &Tokens<'_>,
        relative: Option<Positions>,
        wanted: Option<&[u32]>,
        [first, next]: Norms,
    ) -> AnyOp {
        let (pass, core) = (&tokens.pass, self.mixer.op(tokens, relative));
        let second = self.mlp.pre_norm.as_ref().map(|norm| norm.op(pass));
        let branch = self.mixing.around(core, pass, tokens.len());
        let dropout = self.spec.attention().and_then(|attention| attention.output_dropout);
        let branch = self.finish(branch, ("attention", dropout), pass, tokens.len());
        let mut ops = vec![with_skip(branch, [first, second.clone().filter(|_| wanted.is_none())])];

        ops.extend(wanted.map(|rows| Arc::new(Rows(rows.into())) as AnyOp));
        let (pass, rows) =
            &wanted.map_or((pass.clone(), tokens.len()), |rows| (pass.with_rows(rows), rows.len()));
        ops.extend(self.mixing.post_norm.as_ref().map(|norm| norm.op(pass) as AnyOp));
        // A block that is checkpointed would keep the normalized input too.
        let next = next.filter(|_| !pass.checkpointing());
        ops.push(with_skip(self.mlp_branch(pass, *rows), [second, next]));
        ops.extend(self.mlp.post_norm.as_ref().map(|norm| norm.op(pass) as AnyOp));
        if pass.checkpointing() { checkpointed(chain(ops)) } else { chain(ops) }
    }

    /// `x + mlp(norm(x))`, apart from the rest of the block.
    pub fn feed_forward(&self, pass: &Pass, rows: usize) -> AnyOp {
        with_skip(
            self.mlp_branch(pass, rows),
            [self.mlp.pre_norm.as_ref().map(|norm| norm.op(pass)), None],
        )
    }

    fn mlp_branch(&self, pass: &Pass, rows: usize) -> AnyOp {
        let activation =
            Activation { function: self.spec.mlp.activation, gated: self.spec.mlp.gated };
        let branch = match &self.mixture {
            Some(mixture) => {
                mixture.op([&self.mlp.inputs.0[0], &self.mlp.output], activation, pass, rows)
            }
            None => self.mlp.around(Arc::new(activation), pass, rows),
        };
        self.finish(branch, ("mlp", None), pass, rows)
    }

    /// `scale · dropout(branch(x))`. `name` keys the mask, whose probability may be the branch's `own`.
    fn finish(
        &self,
        branch: AnyOp,
        (name, own): (&str, Option<f64>),
        pass: &Pass,
        rows: usize,
    ) -> AnyOp {
        let BranchSpec { scale, dropout, .. } = self.spec.branches;
        let mask = pass.mask(&format!("{name} {}", self.index), own.unwrap_or(dropout), rows);
        Scale::after(Mask::after(branch, mask), scale)
    }
}

/// The norm before some ops, and the one that their output goes to.
type Norms = [Option<Arc<Normalize>>; 2];

/// `x + branch(norm(x))`, or without a norm `x + branch(x)`.
fn with_skip(branch: AnyOp, [norm, next]: Norms) -> AnyOp {
    match norm {
        Some(norm) => Arc::new(PreNorm { norm, branch, next }),
        None => residual(branch),
    }
}
