//! Sequences that grow a few tokens at a time, with their keys and values cached.

use std::sync::Arc;

use super::CausalLm;
use super::tokens::{self, Cache, Tokens, run};
use crate::engine::kernels::gemm::FEW_ROWS;
use crate::error::Result;
use crate::nn::Pass;
use crate::ops::KvCache;

/// What a model has read of one sequence.
pub(crate) struct Past {
    /// One per block.
    caches: Vec<Cache>,
    ids: Vec<u32>,
    /// The tokens that the caches are allocated for.
    room: usize,
}

impl Past {
    /// A copy, for a sequence that goes on in another way.
    pub fn fork(&self) -> Result<Self> {
        let fork = |Cache { keys_and_values, convolution, delta }: &Cache| {
            let (convolution, delta) = (convolution.fork().into(), delta.fork().into());
            Ok(Cache { keys_and_values: keys_and_values.fork()?.into(), convolution, delta })
        };
        let caches = self.caches.iter().map(fork).collect::<Result<_>>()?;
        Ok(Self { caches, ids: self.ids.clone(), room: self.room })
    }
}

/// A model that reads on in any number of sequences, and is not trained meanwhile.
pub(crate) struct Session<'a> {
    model: &'a CausalLm,
    pass: Pass,
}

impl<'a> Session<'a> {
    pub fn new(model: &'a CausalLm) -> Self {
        Self { model, pass: Pass::frozen() }
    }

    /// A sequence whose cache is allocated for so many tokens.
    pub fn start(&self, room: usize) -> Past {
        let room = room.min(self.model.max_len().unwrap_or(usize::MAX));
        let cache = |_| Cache {
            keys_and_values: KvCache::with_room(room).into(),
            convolution: Arc::default(),
            delta: Arc::default(),
        };
        Past { caches: self.model.body.blocks.iter().map(cache).collect(), ids: Vec::new(), room }
    }

    /// What the cache of a sequence of so many tokens takes.
    pub fn bytes(&self, tokens: usize) -> usize {
        let size = self.model.backend().dtype().size_in_bytes();
        let values = self.model.body.blocks.iter().map(|block| block.mixer.cached_values());
        values.map(|[per_token, state]| tokens * per_token * size + 4 * state).sum()
    }

    /// Whether RoPE turns a sequence's tokens otherwise once it has grown by `more`.
    fn is_outdated(&self, past: &Past, more: usize) -> bool {
        let (blocks, len) = (self.model.body.blocks.iter(), past.ids.len());
        let mut ropes = blocks.filter_map(|block| block.spec.attention()?.rope.as_ref());
        len > 0 && ropes.any(|rope| rope.stretched(len) != rope.stretched(len + more))
    }

    /// How many sequences keep the device busy.
    pub fn batch_size(&self) -> usize {
        if self.model.backend().device().is_cpu() { FEW_ROWS } else { 64 }
    }

    /// Whether the model's context has no room for another token.
    pub fn is_full(&self, past: &Past) -> bool {
        self.model.max_len() == Some(past.ids.len())
    }

    /// Appends tokens to each sequence, and returns for each the logits of the token after them.
    ///
    /// The CPU's kernels round one way for a few rows, and another for more. So there a few tokens
    /// always go with few others, and many only with many, but for few sequences, since the head
    /// gets a row for each. Where experts get some of the rows, many tokens go alone. A sequence's logits then do not depend on the others at all.
    pub fn feed(&self, batch: &mut [(&mut Past, &[u32])]) -> Result<Vec<Vec<f32>>> {
        let mut unread = Vec::new();
        for (past, ids) in batch.iter_mut() {
            // A sequence whose cache is outdated is read again from its start.
            let again = self.is_outdated(past, ids.len()).then(|| {
                let fresh = self.start(past.room);
                std::mem::replace(*past, fresh).ids
            });
            unread.push([&again.unwrap_or_default(), *ids].concat());
        }
        let (backend, mut logits) = (self.model.backend(), vec![Vec::new(); batch.len()]);
        let is_short = |&index: &usize| backend.is_fused() && unread[index].len() <= FEW_ROWS;
        let (short, long): (Vec<_>, Vec<_>) = (0..batch.len()).partition(is_short);
        let has_experts = self.model.body.blocks.iter().any(|it| it.spec.mlp.experts.is_some());
        let many = if has_experts { 1 } else { FEW_ROWS * (FEW_ROWS + 1) };
        for (members, most) in [(short, FEW_ROWS), (long, many)] {
            let lengths = members.iter().map(|&index| unread[index].len());
            let most = if backend.is_fused() { most } else { tokens::part_tokens(None, backend) };
            for members in tokens::parts(lengths, most).into_iter().map(|part| &members[part]) {
                let part = members.iter().map(|&index| (&*batch[index].0, &*unread[index]));
                for (&index, row) in members.iter().zip(self.read(&Vec::from_iter(part))?) {
                    logits[index] = row;
                }
            }
        }
        batch.iter_mut().zip(unread).for_each(|((past, _), ids)| past.ids.extend(ids));
        Ok(logits)
    }

    fn read(&self, part: &[(&Past, &[u32])]) -> Result<Vec<Vec<f32>>> {
        let (model, mut positions) = (self.model, Vec::new());
        for (past, ids) in part {
            model.body.check_ids(ids, past.ids.len())?;
            positions.extend((past.ids.len() as u32..).take(ids.len()));
        }
        let caches = &Vec::from_iter(part.iter().map(|(past, _)| past.caches.as_slice()));
        let tokens = Tokens::new(part.iter().map(|&(_, ids)| ids), &self.pass);
        let lengths = part.iter().map(|(past, ids)| past.ids.len() + ids.len()).collect();
        let tokens = Tokens { positions, lengths, caches, ..tokens };
        let last = Vec::from_iter(tokens.sequences.iter().map(|rows| rows.end as u32 - 1));
        let head = |pass: &Pass| model.head(pass, last.len());
        Ok(run(model.stages(&tokens, &last, head), &self.pass, model.backend())?.to_vec2()?)
    }
}
