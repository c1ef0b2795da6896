//! The gated delta rule over packed sequences, in its chunked form.
//!
//! Each head has a state `S`. A token lets it decay by `e^g`, adds `kᵀu` with `u = β (v − k S)`, and
//! reads `q S`. Within a chunk of tokens, with `γ` the running sum of `g` and `Dᵢⱼ = e^(γᵢ − γⱼ)`:
//!
//! ```text
//! (I + L) U = β (V − e^γ K S)      L = β D ⊙ K Kᵀ, below the diagonal
//! O = e^γ Q S + P U                P = D ⊙ Q Kᵀ, up to the diagonal
//! S ← e^γₙ S + Kᵀ (Dₙ ⊙ U)         n is the last token
//! ```
//!
//! One task takes one head of one sequence. The backward pass computes the state at the start of
//! each chunk again, and then each chunk from the last to the first.

use std::ops::Range;

use super::packed::Packed;
use super::parallel;
use super::tile::Write;
use super::vector::{add_scaled, dot, scale, weighted_sum};
use super::view::spans;
use super::{Buffer, View, ViewMut};

const CHUNK: usize = 48;

/// The shape and the frozen rates of a layer. Its input has rows `[queries | keys | values | b | a]`.
/// Queries and keys are brought to length 1, `β` is `sigmoid(b)`, and `g` is `−rate · softplus(a + bias)`.
pub(crate) struct DeltaHeads {
    /// Each serves `rates.len() / key_heads` value heads in a row.
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// One for each value head.
    pub rates: Vec<f32>,
    pub biases: Vec<f32>,
}

/// A small row-major matrix.
#[derive(Clone)]
struct Block {
    values: Vec<f32>,
    cols: usize,
}

impl Block {
    fn zeros(rows: usize, cols: usize) -> Self {
        Self { values: vec![0.0; rows * cols], cols }
    }

    fn of(view: View<'_>) -> Self {
        let rows = Vec::from_iter((0..view.rows()).map(|i| view.row(i)));
        Self { values: rows.concat(), cols: view.cols() }
    }

    fn view(&self) -> View<'_> {
        View::new(&self.values, self.values.len() / self.cols, self.cols)
    }

    fn view_mut(&mut self) -> ViewMut<'_> {
        let rows = self.values.len() / self.cols;
        ViewMut::new(&mut self.values, rows, self.cols)
    }

    fn row(&self, i: usize) -> &[f32] {
        &self.values[i * self.cols..][..self.cols]
    }

    fn row_mut(&mut self, i: usize) -> &mut [f32] {
        &mut self.values[i * self.cols..][..self.cols]
    }

    fn scale_rows(mut self, factors: impl IntoIterator<Item = f32>) -> Self {
        self.values.chunks_exact_mut(self.cols).zip(factors).for_each(|(row, by)| scale(row, by));
        self
    }

    /// Adds `lhs[i] · rhs` to each `out[i]`, and packs `rhs` only once.
    fn add_products<const N: usize>(
        sums: [(&mut Self, View<'_>); N],
        rhs: View<'_>,
        packed: &mut Packed,
    ) {
        packed.pack_all(rhs);
        for (out, lhs) in sums {
            packed.multiply(out.view_mut(), Write::Add, lhs);
        }
    }

    fn products<const N: usize>(
        lhs: [View<'_>; N],
        rhs: View<'_>,
        packed: &mut Packed,
    ) -> [Self; N] {
        packed.pack_all(rhs);
        lhs.map(|lhs| {
            let mut out = Self::zeros(lhs.rows(), rhs.cols());
            packed.multiply(out.view_mut(), Write::Replace, lhs);
            out
        })
    }
}

/// `e^x` for a decay. A tiny one becomes zero, because subnormals slow the products that follow.
fn decay(x: f64) -> f32 {
    if x < -40.0 { 0.0 } else { (x as f32).exp() }
}

fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// One head's inputs for some tokens, and what follows from them and from the state before them.
struct Chunk {
    /// At length 1, and the queries divided by the root of their size.
    q: Block,
    k: Block,
    /// What each row of the two was multiplied by to get to length 1.
    factors: [Vec<f32>; 2],
    beta: Vec<f32>,
    /// `e^γ`
    kept: Vec<f32>,
    d: Block,
    /// `L` without `β`.
    l: Block,
    /// `K S`, and `V − e^γ K S`.
    ks: Block,
    error: Block,
    u: Block,
}

/// One value head of one sequence.
struct Head<'a> {
    heads: &'a DeltaHeads,
    x: View<'a>,
    index: usize,
    packed: Packed,
}

impl DeltaHeads {
    /// The width of the output.
    pub fn width(&self) -> usize {
        self.rates.len() * self.value_dim
    }

    /// The columns of a value head's queries, keys and values, and those of its `b` and `a`.
    pub fn columns(&self, head: usize) -> ([Range<usize>; 3], [usize; 2]) {
        let (count, size) = (self.rates.len(), self.key_dim);
        let (key, keys) = (head / (count / self.key_heads) * size, self.key_heads * size);
        let (value, b) = (2 * keys + head * self.value_dim, 2 * keys + self.width() + head);
        (
            [key..key + size, keys + key..keys + key + size, value..value + self.value_dim],
            [b, b + count],
        )
    }

    fn head<'a>(&'a self, x: &'a Buffer, rows: Range<usize>, index: usize) -> Head<'a> {
        Head { heads: self, x: x.view().block(rows, 0..x.cols()), index, packed: Packed::default() }
    }

    /// For generation, each sequence goes on from one of the `states`, and leaves its own there.
    pub fn forward(
        &self,
        x: &Buffer,
        sequences: &[Range<usize>],
        states: Vec<&mut Vec<f32>>,
    ) -> Buffer {
        let (mut y, size) = (x.with_cols(self.width()), self.key_dim * self.value_dim);
        let mut states = states.into_iter().flat_map(|state| {
            state.resize(self.rates.len() * size, 0.0);
            state.chunks_exact_mut(size)
        });
        let tiles = y.view_mut().tiles(sequences.iter().cloned(), self.value_dim);
        let tasks = Vec::from_iter(tiles.into_iter().map(|tile| (tile, states.next())));
        parallel::for_each(tasks, |(mut tile, kept)| {
            let mut head = self.head(x, tile.rows.clone(), tile.cols.start / self.value_dim);
            let values = kept.as_deref().map_or_else(|| vec![0.0; size], Into::into);
            let mut state = Block { values, cols: self.value_dim };
            for rows in spans(tile.rows.len(), CHUNK) {
                let chunk = head.chunk(rows.clone(), &state);
                let [mut out, p] = head.reading(&chunk, &state);
                out = out.scale_rows(chunk.kept.iter().copied());
                Block::add_products([(&mut out, p.view())], chunk.u.view(), &mut head.packed);
                rows.enumerate()
                    .for_each(|(i, row)| tile.view.row(row).copy_from_slice(out.row(i)));
                head.advance(&chunk, &mut state);
            }
            if let Some(kept) = kept {
                kept.copy_from_slice(&state.values);
            }
        });
        y
    }

    /// Replaces the input `x` of [`forward`](Self::forward) by its gradient.
    pub fn backward(&self, x: &mut Buffer, sequences: &[Range<usize>], dy: &Buffer) {
        // Each value head writes its own `[dq | dk | dv | db | da]`; those that share keys are added below.
        let size = 2 * self.key_dim + self.value_dim + 2;
        let mut parts = x.with_cols(self.rates.len() * size);
        parallel::for_each(parts.view_mut().tiles(sequences.iter().cloned(), size), |mut tile| {
            let mut head = self.head(x, tile.rows.clone(), tile.cols.start / size);
            let chunks = Vec::from_iter(spans(tile.rows.len(), CHUNK));
            let mut dstate = Block::zeros(self.key_dim, self.value_dim);
            let mut states = vec![dstate.clone()];
            for rows in &chunks[..chunks.len() - 1] {
                let mut state = states[states.len() - 1].clone();
                let chunk = head.chunk(rows.clone(), &state);
                head.advance(&chunk, &mut state);
                states.push(state);
            }
            let own = head.index * self.value_dim..(head.index + 1) * self.value_dim;
            let dy = dy.view().block(tile.rows.clone(), own);
            for (rows, state) in chunks.into_iter().zip(states).rev() {
                let (dy, out) =
                    (dy.block(rows.clone(), 0..dy.cols()), tile.view.block(rows.clone(), 0..size));
                head.backward(rows, [&state, &Block::of(dy)], &mut dstate, out);
            }
        });
        x.for_each_row(|i, dx| {
            dx.fill(0.0);
            for (head, mut part) in parts.row(i).chunks_exact(size).enumerate() {
                let (wide, [b, a]) = self.columns(head);
                for cols in wide {
                    let own = part.split_off(..cols.len()).expect("it has them");
                    add_scaled(&mut dx[cols], 1.0, own);
                }
                (dx[b], dx[a]) = (part[0], part[1]);
            }
        });
    }
}

impl Head<'_> {
    fn chunk(&mut self, rows: Range<usize>, state: &Block) -> Chunk {
        let (heads, len) = (self.heads, rows.len());
        let (wide, [b, a]) = heads.columns(self.index);
        let [q, k, mut error] = wide.map(|cols| Block::of(self.x.block(rows.clone(), cols)));
        let factors = [&q, &k].map(|x| {
            Vec::from_iter((0..len).map(|i| (dot(x.row(i), x.row(i)) + 1e-6).sqrt().recip()))
        });
        let q =
            q.scale_rows(factors[0].iter().map(|factor| factor / (heads.key_dim as f32).sqrt()));
        let k = k.scale_rows(factors[1].iter().copied());
        let beta = Vec::from_iter(rows.clone().map(|i| sigmoid(self.x.row(i)[b])));
        // In f32, a large sum would swallow the digits of the differences.
        let gamma = Vec::from_iter(rows.scan(0.0, |sum, i| {
            let step = softplus(self.x.row(i)[a] + heads.biases[self.index]);
            *sum -= f64::from(heads.rates[self.index] * step);
            Some(*sum)
        }));
        let kept = Vec::from_iter(gamma.iter().copied().map(decay));

        let [mut l] = Block::products([k.view()], k.view().t(), &mut self.packed);
        let [ks] = Block::products([k.view()], state.view(), &mut self.packed);
        let (mut d, mut u) = (Block::zeros(len, len), Block::zeros(len, state.cols));
        for i in 0..len {
            for j in 0..=i {
                d.row_mut(i)[j] = decay(gamma[i] - gamma[j]);
            }
            l.row_mut(i).iter_mut().zip(d.row(i)).for_each(|(l, d)| *l *= d);
            l.row_mut(i)[i] = 0.0;
            add_scaled(error.row_mut(i), -kept[i], ks.row(i));
            let (earlier, own) = u.values.split_at_mut(i * state.cols);
            let own = &mut own[..state.cols];
            weighted_sum(own, &l.row(i)[..i], View::new(earlier, i, state.cols));
            add_scaled(own, -1.0, error.row(i));
            scale(own, -beta[i]);
        }
        Chunk { q, k, factors, beta, kept, d, l, ks, error, u }
    }

    /// `Q S` and `P`.
    fn reading(&mut self, Chunk { q, k, d, .. }: &Chunk, state: &Block) -> [Block; 2] {
        let [qs] = Block::products([q.view()], state.view(), &mut self.packed);
        let [mut p] = Block::products([q.view()], k.view().t(), &mut self.packed);
        p.values.iter_mut().zip(&d.values).for_each(|(p, d)| *p *= d);
        [qs, p]
    }

    /// Takes the state to the end of the chunk.
    fn advance(&mut self, Chunk { k, kept, d, u, .. }: &Chunk, state: &mut Block) {
        let last = kept.len() - 1;
        scale(&mut state.values, kept[last]);
        let lasting = u.clone().scale_rows(d.row(last).iter().copied());
        Block::add_products([(state, k.view().t())], lasting.view(), &mut self.packed);
    }

    /// Writes `[dq | dk | dv | db | da]` to `out`, and takes `dstate` back to the chunk's start.
    fn backward(
        &mut self,
        rows: Range<usize>,
        [state, dy]: [&Block; 2],
        dstate: &mut Block,
        mut out: ViewMut<'_>,
    ) {
        let chunk = self.chunk(rows.clone(), state);
        let [qs, p] = self.reading(&chunk, state);
        let Chunk { q, k, factors, beta, kept, d, l, ks, error, u } = &chunk;
        let (len, packed, lasts) = (rows.len(), &mut self.packed, d.row(rows.len() - 1));

        // Back through the new state and the output to U, and through the solve to its right side.
        let [dr] = Block::products([k.view()], dstate.view(), packed);
        let mut dr = dr.scale_rows(lasts.iter().copied());
        let mut dgamma = Vec::from_iter((0..len).map(|i| -f64::from(dot(u.row(i), dr.row(i)))));
        let of_state = kept[len - 1] * dot(&state.values, &dstate.values);
        dgamma[len - 1] += f64::from(of_state) - dgamma.iter().sum::<f64>();
        Block::add_products([(&mut dr, p.view().t())], dy.view(), packed);
        let mut sum = vec![0.0; dr.cols];
        for i in (0..len - 1).rev() {
            let column = Vec::from_iter((i + 1..len).map(|j| beta[j] * l.row(j)[i]));
            weighted_sum(&mut sum, &column, dr.view().block(i + 1..len, 0..dr.cols));
            add_scaled(dr.row_mut(i), -1.0, &sum);
        }

        let [mut dqk, dl] = Block::products([dy.view(), dr.view()], u.view().t(), packed);
        let (mut dkk, mut dbeta) = (Block::zeros(len, len), Vec::new());
        let dv = dr.clone().scale_rows(beta.iter().copied());
        let dks = dv.clone().scale_rows(kept.iter().map(|kept| -kept));
        let dqs = dy.clone().scale_rows(kept.iter().copied());
        for i in 0..len {
            dbeta.push(dot(dr.row(i), error.row(i)) - dot(dl.row(i), l.row(i)));
            dgamma[i] += f64::from(dot(dqs.row(i), qs.row(i)) + dot(dks.row(i), ks.row(i)));
            for j in 0..i {
                let dl = -beta[i] * dl.row(i)[j];
                let of_decay = f64::from(dqk.row(i)[j] * p.row(i)[j] + dl * l.row(i)[j]);
                (dgamma[i], dgamma[j]) = (dgamma[i] + of_decay, dgamma[j] - of_decay);
                (dkk.row_mut(i)[j], dkk.row_mut(j)[i]) = (dl * d.row(i)[j], dl * d.row(i)[j]);
            }
        }
        dqk.values.iter_mut().zip(&d.values).for_each(|(dqk, d)| *dqk *= d);

        let [mut dq, mut dk] = Block::products([dqs.view(), dks.view()], state.view().t(), packed);
        Block::add_products([(&mut dq, dqk.view()), (&mut dk, dkk.view())], k.view(), packed);
        Block::add_products([(&mut dk, dqk.view().t())], q.view(), packed);
        let lasting = u.clone().scale_rows(lasts.iter().copied());
        Block::add_products([(&mut dk, lasting.view())], dstate.view().t(), packed);
        scale(&mut dstate.values, kept[len - 1]);
        Block::add_products([(&mut *dstate, q.view().t())], dqs.view(), packed);
        Block::add_products([(dstate, k.view().t())], dks.view(), packed);

        let (heads, size, mut dg) = (self.heads, q.cols, 0.0);
        let (_, [_, a]) = heads.columns(self.index);
        for i in (0..len).rev() {
            let (row, root) = (out.row(i), (size as f32).sqrt());
            // Bringing a row to length 1 takes out the gradient's part along it.
            for (at, (dx, x, shrunk)) in [(&dq, q, root), (&dk, k, 1.0)].into_iter().enumerate() {
                let own = &mut row[at * size..][..size];
                own.copy_from_slice(dx.row(i));
                add_scaled(own, -shrunk * shrunk * dot(dx.row(i), x.row(i)), x.row(i));
                scale(own, factors[at][i] / shrunk);
            }
            let (values, gates) = row[2 * size..].split_at_mut(dv.cols);
            values.copy_from_slice(dv.row(i));
            dg += dgamma[i];
            let slope = sigmoid(self.x.row(rows.start + i)[a] + heads.biases[self.index]);
            gates[0] = dbeta[i] * beta[i] * (1.0 - beta[i]);
            gates[1] = -heads.rates[self.index] * slope * dg as f32;
        }
    }
}
