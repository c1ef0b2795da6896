//! Which experts each token goes to, and with which weights. It is worked out on the host.

/// How a router's logits choose.
#[derive(Clone, Copy)]
pub(crate) struct Routing {
    pub experts: usize,
    pub per_token: usize,
    /// Whether the softmax is over the chosen experts alone, and not over all.
    pub renormalizes: bool,
}

/// The choices for one batch.
pub(super) struct Routes {
    /// `[tokens, experts]`: the softmax, of which the chosen entries are the weights.
    shares: Vec<f32>,
    /// Those of each expert.
    tokens: Vec<Vec<u32>>,
    /// For each token in turn, its rows among those of all experts in turn.
    pub places: Vec<u32>,
}

impl Routes {
    /// Of equal logits, the first wins.
    pub fn new(
        mut logits: Vec<f32>,
        Routing { experts, per_token, renormalizes }: Routing,
    ) -> Self {
        let (mut tokens, mut order) = (vec![Vec::new(); experts], Vec::from_iter(0..experts));
        for (row, token) in logits.chunks_mut(experts).zip(0..) {
            order.select_nth_unstable_by(per_token - 1, |&a, &b| {
                row[b].total_cmp(&row[a]).then(a.cmp(&b))
            });
            let (chosen, others) = order.split_at(per_token);
            chosen.iter().for_each(|&expert| tokens[expert].push(token));
            if renormalizes {
                // A NaN stays, and spoils the row.
                others.iter().for_each(|&expert| row[expert] += f32::NEG_INFINITY);
            }
            let largest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            row.iter_mut().for_each(|logit| *logit = (*logit - largest).exp());
            let total: f32 = row.iter().sum();
            row.iter_mut().for_each(|share| *share /= total);
        }
        let owners = tokens.concat();
        let mut places = Vec::from_iter(0..owners.len() as u32);
        places.sort_by_key(|&place| owners[place as usize]);
        Self { shares: logits, tokens, places }
    }

    /// Each expert that has any tokens, with these.
    pub fn groups(&self) -> impl Iterator<Item = (usize, &[u32])> {
        self.tokens.iter().map(Vec::as_slice).enumerate().filter(|(_, tokens)| !tokens.is_empty())
    }

    /// The place in `shares` of each row of all experts.
    fn entries(&self) -> impl Iterator<Item = usize> {
        let count = self.tokens.len();
        self.groups().flat_map(move |(expert, tokens)| {
            tokens.iter().map(move |&token| token as usize * count + expert)
        })
    }

    /// One for each row of all experts.
    pub fn weights(&self) -> Vec<f32> {
        self.entries().map(|at| self.shares[at]).collect()
    }

    /// The gradient of the logits, from each of the [`weights`](Self::weights) times its gradient.
    pub fn backward(&self, products: &[f32]) -> Vec<f32> {
        let (mut all, count) = (vec![0.0; self.shares.len()], self.tokens.len());
        self.entries().zip(products).for_each(|(at, &product)| all[at] = product);
        for (row, shares) in all.chunks_mut(count).zip(self.shares.chunks(count)) {
            let total: f32 = row.iter().sum();
            row.iter_mut().zip(shares).for_each(|(slope, share)| *slope -= share * total);
        }
        all
    }
}
